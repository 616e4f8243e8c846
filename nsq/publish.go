package nsq

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/driver/driverkit/envelope"
	"github.com/mq/mq/nsq/internal/wire"
)

// maxIdleRounds is how often in a row a batch is sent again without any of it
// being settled, before mq is left to resend it with backoff.
const maxIdleRounds = 4

func (c *conn) Publish(ctx context.Context, batch []*driver.Outgoing) {
	parts := c.splitSlowTopics(batch)
	if len(parts) < 2 {
		c.publish(ctx, batch)
		return
	}
	_ = driverkit.Each(parts, func(_ int, part []*driver.Outgoing) error {
		c.publish(ctx, part)
		for _, m := range part {
			m.Complete()
		}
		return nil
	})
}

// splitSlowTopics gives each topic whose groups must first be looked up a part of its
// own, and the rest one part. It returns nil if there is no such topic.
func (c *conn) splitSlowTopics(batch []*driver.Outgoing) [][]*driver.Outgoing {
	n := c.publishing.Load()
	isSlow := func(m *driver.Outgoing) bool { return m.To.Group == "" && !c.isFurnished(n, m.To.Topic) }
	for i, m := range batch {
		if (i == 0 || m.To != batch[i-1].To) && isSlow(m) {
			parts := map[string][]*driver.Outgoing{}
			for _, m := range batch {
				topic := ""
				if isSlow(m) {
					topic = m.To.Topic
				}
				parts[topic] = append(parts[topic], m)
			}
			return slices.Collect(maps.Values(parts))
		}
	}
	return nil
}

func (c *conn) publish(ctx context.Context, batch []*driver.Outgoing) {
	p := plans.Get().(*plan)
	defer plans.Put(p)

	// nsqd hangs up on a command that it refuses. Those behind it go again.
	for idle := 0; len(batch) > 0; {
		again, cause := c.send(ctx, p, batch)
		if idle++; len(again) < len(batch) {
			idle = 0
		}
		if idle == maxIdleRounds {
			driverkit.FailAll(again, driverkit.Reclassify(cause, driver.ErrUnavailable))
			return
		}
		batch = again
	}
}

// send makes one request, and returns the messages that deserve another at once.
func (c *conn) send(ctx context.Context, p *plan, batch []*driver.Outgoing) (again []*driver.Outgoing, cause error) {
	n, publisher, err := c.reach(ctx)
	if err != nil {
		if !errors.Is(err, driver.ErrUnavailable) { // even a refused login may be the auth server's outage
			err = fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
		}
		driverkit.FailAll(batch, err)
		return nil, nil
	}
	if other := c.substitute(n, batch); other != nil {
		if theirs, err := other.publisher.Get(ctx); err == nil {
			n, publisher = other, theirs
		}
	}
	defer p.reset()
	for i, m := range batch {
		if m.To.Group == "" && (i == 0 || m.To != batch[i-1].To) {
			if err := c.furnish(ctx, n, m.To.Topic); err != nil {
				c.failOver(n)
				driverkit.FailAll(batch, driverkit.Reclassify(err, driver.ErrUnavailable))
				return nil, nil
			}
		}
	}
	p.admit(c.cluster, n, batch)
	if !p.encode(n) {
		return nil, nil
	}
	result := publisher.Do(ctx, &p.request)
	if result.Err == nil {
		return nil, nil
	}
	return c.account(n, p, result), result.Err
}

// account gives each message of a request that broke its connection its due.
func (c *conn) account(n *node, p *plan, result wire.Result) (again []*driver.Outgoing) {
	cause := fmt.Errorf("%v: %w", n, result.Err)
	refusal, refused := errors.AsType[wire.Refusal](result.Err)
	nodeAtFault := !refused || driver.Retryable(refusal.Verdict())
	if nodeAtFault {
		c.failOver(n)
	}

	next := result.Confirmed
	refusedEntry := p.entries[p.commands[next]]
	switch {
	case result.Refusal == "", n.learn(result.Refusal):
	case errors.Is(result.Refusal.Verdict(), driver.ErrDenied) && refusedEntry.hasStandIn():
		c.labels.deny(refusedEntry.message.To.Topic)
	default:
		driverkit.FailAll(p.messages(next, next+1), driverkit.Reclassify(cause, result.Refusal.Verdict()))
		next++
	}
	driverkit.FailAll(p.messages(next, next+result.InDoubt), driverkit.Reclassify(cause, driver.ErrUnconfirmed))
	unexecuted := p.messages(next+result.InDoubt, len(p.commands))
	if nodeAtFault {
		driverkit.FailAll(unexecuted, driverkit.Reclassify(cause, driver.ErrUnavailable))
		return nil
	}
	return unexecuted
}

// hasStandIn reports whether e's own topic will do, if the one chosen for it is denied.
func (e *entry) hasStandIn() bool {
	return isEphemeral(e.topic) || e.message.Spare && e.topic != e.message.To.Topic
}

// reach returns the publishing connection. It tries each node once, and waits for one
// that has fallen silent only if that is the last.
func (c *cluster) reach(ctx context.Context) (*node, *wire.Publisher, error) {
	var errs error
	for others := len(c.members()) - 1; ; others-- {
		n := c.publishing.Load()
		publisher, err := n.reachPublisher(ctx, others > 0)
		if err == nil || ctx.Err() != nil {
			return n, publisher, err
		}
		c.failOver(n)
		if errs = errors.Join(errs, err); others <= 0 {
			return nil, nil, errs
		}
	}
}

// Vet refuses what a bare body cannot carry.
func (c *conn) Vet(_ context.Context, m *driver.Outgoing) error {
	if !c.goesBare(m.To) {
		return nil
	}
	return vetBare(m)
}

// goesBare reports whether messages to an address have no envelope. Those that
// only mq reads, such as retries and dead letters, always have one.
func (s *settings) goesBare(to driver.Address) bool {
	return s.bare && to.Group == "" && !s.TraitsOf(to.Topic).Internal
}

func vetBare(m *driver.Outgoing) error {
	var what string
	switch {
	case m.OwnID || m.Key != "" || m.Tag != "" || len(m.Headers) > 0:
		what = "an ID, a key, a tag or headers"
	case !m.DueAt.IsZero():
		what = "a delay"
	case len(m.Body) == 0:
		what = "an empty body"
	default:
		if _, err := envelope.Open(m.Body); errors.Is(err, envelope.ErrBare) {
			return nil
		}
		what = "a body that would be read as an envelope"
	}
	return fmt.Errorf("%w: with %s=true, a message cannot have %s", driver.ErrUnsupported, keyBare, what)
}
