package mem

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/mq/mq/driver"
)

func (c *conn) Plan(_ context.Context, usage driver.Usage) (resources []driver.Resource, err error) {
	if usage.User != "" {
		return nil, fmt.Errorf("%w: mem keeps no grants", driver.ErrUnsupported)
	}
	for _, intake := range usage.Receives {
		if intake.Mode != driver.Private {
			resources = append(resources, driver.Resource{Kind: "group", Name: intake.Group, Detail: "of topic " + intake.Topic})
		}
	}
	return resources, nil
}

func (c *conn) Provision(ctx context.Context, usage driver.Usage) error {
	if _, err := c.Plan(ctx, usage); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, intake := range usage.Receives {
		if intake.Mode == driver.Private {
			continue
		}
		if q := c.topic(intake.Topic).group(intake.Group); intake.Mode == driver.Ordered {
			if q.joined && q.mode != driver.Ordered {
				return errOtherMode
			}
			q.joined, q.mode = true, driver.Ordered
		}
	}
	return c.Ping(ctx)
}

func (c *conn) Topics(context.Context) ([]string, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.topics)), nil
}

func (c *conn) Groups(_ context.Context, name string) ([]string, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t := c.topics[name]; t != nil {
		return slices.Collect(maps.Keys(t.groups)), nil
	}
	return nil, driver.ErrNotFound
}

// withGroup calls do with the broker's mutex held.
func (c *conn) withGroup(group driver.Address, do func(*topic, *queue)) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.topics[group.Topic]
	if t == nil || t.groups[group.Group] == nil {
		return driver.ErrNotFound
	}
	t.groups[group.Group].dispatch()
	do(t, t.groups[group.Group])
	return nil
}

func (c *conn) Stats(_ context.Context, group driver.Address) (stats driver.Stats, err error) {
	err = c.withGroup(group, func(_ *topic, q *queue) {
		stats = driver.Stats{Ready: int64(q.ready.Len()), Delayed: int64(len(q.delayed)), Members: int64(len(q.members))}
		for _, m := range q.members {
			stats.InFlight += int64(m.inFlight.len())
		}
		if q.ready.Len() > 0 {
			stats.Oldest = cmp.Or(q.ready.Front().DueAt, q.ready.Front().Timestamp)
		}
	})
	return stats, err
}

func (c *conn) Browse(ctx context.Context, group driver.Address, yield func(*driver.Message) bool) error {
	var records []*record
	err := c.withGroup(group, func(_ *topic, q *queue) {
		for e := range q.ready.Iter() {
			e.queues++ // or a member that finishes it would free it
			records = append(records, e.record)
		}
	})
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, r := range records {
			r.acknowledge()
		}
	}()
	for _, r := range records {
		m := r.Message
		if m.Body = bytes.Clone(m.Body); ctx.Err() != nil || !yield(&m) {
			return ctx.Err()
		}
	}
	return err
}

func (c *conn) Purge(_ context.Context, group driver.Address) (purged int, err error) {
	err = c.withGroup(group, func(_ *topic, q *queue) {
		purged = q.ready.Len() + len(q.delayed)
		q.ready.Clear()
		q.delayed = nil
	})
	return purged, err
}

func (c *conn) DeleteGroup(_ context.Context, group driver.Address) error {
	return c.withGroup(group, func(t *topic, q *queue) {
		delete(t.groups, group.Group)
		t.remove(q)
	})
}

func (c *conn) DeleteTopic(_ context.Context, name string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.topics[name]
	if t == nil {
		return driver.ErrNotFound
	}
	if t.backlog = nil; len(t.queues) == 0 { // private receivers keep it
		delete(c.topics, name)
	}
	return nil
}
