package nats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// timerStep is how often the server's timer runs at most. Messages are scheduled that
// much early, and mq waits out the rest, so that they are not late.
const timerStep = 250 * time.Millisecond

// destination is what decides a message's route.
type destination struct {
	driver.Address
	scheduled bool
	// addressed stands for any one private receiver, in place of the group. They come and
	// go, so a route for each would pile up.
	addressed bool
}

func (c *conn) destinationOf(m *driver.Outgoing) destination {
	to := destination{Address: m.To, scheduled: !m.DueAt.IsZero() && time.Until(m.DueAt) > timerStep}
	if (to.scheduled || to.Group != "") && c.cfg.TraitsOf(to.Topic).NoGroups {
		return destination{Address: driver.Address{Topic: to.Topic}, addressed: to.Group != ""}
	}
	return to
}

// route is the subject of a destination that is known to exist.
type route struct {
	destination
	subject   string // for an addressed one, its start
	confirm   []byte // how the stream's confirm begins
	atomic    bool   // the stream takes atomic batches
	schedules string // for a scheduled one, the start of the subject that it waits under
}

// outgoing is a message with its route.
type outgoing struct {
	*driver.Outgoing
	*route
}

func (m outgoing) target(c *conn) string {
	if m.addressed {
		return m.subject + c.consumerOf(m.To.Group)
	}
	return m.subject
}

func (c *conn) Publish(ctx context.Context, batch []*driver.Outgoing) {
	s, err := c.link.Get(ctx)
	if err != nil {
		driverkit.FailAll(batch, err)
		return
	}
	f, err := s.takeFlight(len(batch))
	if err != nil {
		driverkit.FailAll(batch, classify(err, "publish"))
		return
	}

	var last *route
	var unknown map[destination][]*driver.Outgoing
	for _, m := range batch {
		to := c.destinationOf(m)
		if last == nil || last.destination != to {
			cached, _ := c.routes.Load(to)
			last, _ = cached.(*route)
		}
		if last != nil && unknown[to] == nil {
			f.add(m, last)
			continue
		}
		if unknown == nil {
			unknown = map[destination][]*driver.Outgoing{}
		}
		unknown[to] = append(unknown[to], m)
	}
	if unknown == nil {
		f.run(ctx, c, false)
		return
	}
	var others sync.WaitGroup
	for to, msgs := range unknown {
		others.Go(func() { c.createAndPublish(ctx, s, to, msgs) })
	}
	f.run(ctx, c, true)
	others.Wait()
}

func (c *conn) createAndPublish(ctx context.Context, s *socket, to destination, msgs []*driver.Outgoing) {
	r, err := call(ctx, c, "prepare topic "+to.Topic, func(ctx context.Context, a api) (*route, error) { return a.makeRoute(ctx, to) })
	var f *flight
	if err == nil {
		c.routes.Store(to, r)
		f, err = s.takeFlight(len(msgs))
	}
	for _, m := range msgs {
		if err == nil {
			f.add(m, r)
		} else {
			m.Err = classify(err, "publish")
			m.Complete()
		}
	}
	if err == nil {
		f.run(ctx, c, true)
	}
}

// makeRoute creates what a destination needs.
func (a api) makeRoute(ctx context.Context, to destination) (*route, error) {
	var t *topic
	var g *group
	var err error
	if to.Group != "" {
		if g, err = a.declare(ctx, to.Address); err == nil {
			t = g.topic
		}
	} else if t, err = a.findTopic(ctx, to.Topic); err == nil && (t.plain == nil || to.scheduled) {
		err = stillComing(a.ensureOwn(ctx, t))
	}
	if err != nil {
		return nil, err
	}

	r, stream, reader := &route{destination: to, subject: t.all}, t.own, everyGroup
	if to.addressed || to.Group != "" && !a.cfg.TraitsOf(to.Topic).OneGroup {
		reader = a.consumerOf(to.Group)
		r.subject = t.groupSubject(reader)
	} else if subject, err := t.publishSubject(); err != nil {
		return nil, err
	} else if t.plain != nil && !to.scheduled {
		r.subject, stream = subject, t.plain
	}
	cfg := stream.CachedInfo().Config
	r.confirm, r.atomic = fmt.Appendf(nil, `{"stream":%q,`, cfg.Name), cfg.AllowAtomicPublish
	if to.scheduled {
		r.schedules = t.schedules(reader)
	}
	return r, nil
}

// forget has the next message look again for what may have been deleted.
func (c *conn) forget(topic string) {
	for key := range c.routes.Range {
		if to, _ := key.(destination); to.Topic == topic {
			c.routes.Delete(key)
		}
	}
}

// unconfirmed is the result of a message that has been written, and will get no answer.
func unconfirmed(ctx context.Context, s *socket) error {
	cause := cmp.Or(context.Cause(s.life), ctx.Err(), errNoReply)
	if errors.Is(cause, driver.ErrDenied) {
		return errors.Join(driver.ErrUnconfirmed, cause)
	}
	return driverkit.Reclassify(cause, driver.ErrUnconfirmed)
}
