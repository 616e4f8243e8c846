package rocket

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

// visit calls do for each broker's share of a topic, if that exists. A count
// that left out a broker would mislead, so all must answer.
func (t *topic) visit(ctx context.Context, do func(s *session, queues int) error) error {
	r, err := t.find(ctx)
	if r == nil {
		return err
	}
	if len(r.absent) > 0 {
		return fmt.Errorf("%w: inspecting topic %q: broker %s: %w", driver.ErrUnavailable, t.name, r.absent[0], errAbsent)
	}
	for _, share := range r.shares {
		s, err := share.broker.session(ctx)
		if err == nil {
			err = do(s, share.reads)
		}
		if err != nil {
			return explain(err, fmt.Sprintf("inspecting topic %q", t.name))
		}
	}
	return nil
}

// standing returns how far the group has come in a queue, and then the queue's bounds.
func (g *group) standing(ctx context.Context, s *session, q queueID) (c checkpoint, first, end int64, err error) {
	j, err := openJournal(ctx, s, q, g.name)
	if err == nil {
		c, _, err = j.load(ctx, s)
	}
	if err == nil {
		end, err = s.bound(ctx, remoting.GetMaxOffset, q, g.members)
	}
	if err == nil && end > c.floor {
		first, err = s.bound(ctx, remoting.GetMinOffset, q, g.members)
	}
	return c, first, end, err
}

func (c *conn) Groups(ctx context.Context, topic string) ([]string, error) {
	if c.proxied {
		return nil, fmt.Errorf("%w: the RocketMQ proxy does not list a topic's groups; name them", driver.ErrUnsupported)
	}
	t := c.topicFor(driver.Address{Topic: topic})
	var groups []string
	exists := false
	err := t.visit(ctx, func(s *session, _ int) error {
		exists = true
		names, err := s.groups(ctx, t.name)
		for _, name := range names {
			if name, ours := c.namespace.plain(name); ours && driver.CheckName("group", name) == nil {
				groups = append(groups, name)
			}
		}
		return err
	})
	if err == nil && !exists {
		return nil, fmt.Errorf("%w: topic %q", driver.ErrNotFound, topic)
	}
	slices.Sort(groups)
	return slices.Compact(groups), err
}

// Stats counts what is unfinished, and so what is in flight too.
func (c *conn) Stats(ctx context.Context, address driver.Address) (driver.Stats, error) {
	g := c.groupAt(address)
	var ready atomic.Int64
	exists := g.topic.Internal // the library's own topics are read from their start
	for _, t := range g.topics() {
		err := t.visit(ctx, func(s *session, queues int) error {
			offsets, err := g.offsetsOn(ctx, s, t.name, queues)
			if err != nil {
				return err
			}
			exists = exists || t != g.topic || slices.ContainsFunc(offsets, func(offset int64) bool { return offset >= 0 })
			return driverkit.Each(offsets, func(index int, offset int64) error {
				q := queueID{t.name, index}
				if end, err := s.bound(ctx, remoting.GetMaxOffset, q, g.members); err != nil || end <= max(offset, 0) {
					return err
				}
				c, first, end, err := g.standing(ctx, s, q)
				ready.Add(c.unfinished(first, end))
				return err
			})
		})
		if err != nil {
			return driver.Stats{}, err
		}
	}
	if !exists {
		return driver.Stats{}, fmt.Errorf("%w: group %q of topic %q", driver.ErrNotFound, address.Group, address.Topic)
	}
	return driver.Stats{Ready: ready.Load(), InFlight: -1, Delayed: -1, Members: -1}, nil
}
