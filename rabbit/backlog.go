package rabbit

import (
	"context"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/rabbit/internal/wire"
)

// A topic's backlog belongs to the first group that finds it, its heir, and stays
// where it is until that group has a member. Moved while others publish, it would
// land behind newer messages, so an ordered member reads it in place.
const (
	moverName = "mq-backlog"

	// moveBatch is how many messages of a backlog are in memory at once.
	moveBatch = 128

	// moveGrace is how long a member that is leaving waits for the batch that it
	// is moving, which would otherwise be left in both queues.
	moveGrace = 2 * time.Second

	// drainedAfter is the silence that ends a backlog which the user may not count.
	drainedAfter = time.Second
)

// inherit makes the member's group the heir, unless another is.
func (m *member) inherit(ctx context.Context) (bool, error) {
	marker, anchor := heirMarker(m.backlog, m.queue)
	if m.disinherited.Load() && m.wire.Do(ctx, marker.find) == nil {
		return false, nil
	}
	err := m.wire.Do(ctx, marker.declare)
	m.disinherited.Store(refused(err, amqp.PreconditionFailed))
	switch {
	case m.disinherited.Load():
		return false, nil
	case refused(err, amqp.AccessRefused): // such groups are provisioned together, so none is first
		return true, nil
	case err == nil:
		_, err = ensure(ctx, m.wire, anchor)
	}
	return err == nil, err
}

// reserveBacklog reports whether there is a backlog for the member's group that nobody is taking.
func (m *member) reserveBacklog(ctx context.Context) (bool, error) {
	if m.backlog == "" {
		return false, nil
	}
	state, err := m.client.inspect(ctx, m.wire, m.backlog)
	if !refused(err, amqp.AccessRefused) && (err != nil || state.Messages == 0) {
		return false, err
	}
	heir, err := m.inherit(ctx)
	return heir && state.Consumers == 0, err
}

// countInheritance counts the backlog if it is the group's.
func (c *conn) countInheritance(ctx context.Context, w *wire.Conn, group driver.Address) (int, error) {
	backlog, _ := c.backlog(group.Topic)
	if backlog == "" {
		return 0, nil
	}
	state, err := c.inspect(ctx, w, backlog)
	if err == nil && state.Messages > 0 {
		marker, _ := heirMarker(backlog, c.place(group).queue)
		if err = w.Do(ctx, marker.find); err == nil {
			err = w.Do(ctx, marker.declare) // which only compares
		}
	}
	if missing(err) || refused(err, amqp.PreconditionFailed) || refused(err, amqp.AccessRefused) {
		return 0, nil
	}
	return state.Messages, err
}

// mover takes a topic's backlog to a group's queue.
type mover struct {
	*member
	channel *wire.Consumer
	arrived chan wire.Delivery
}

func (m *member) takeBacklog(ctx context.Context) error {
	v, err := m.claimBacklog(ctx)
	if v == nil {
		return err
	}
	return v.move(ctx)
}

// claimBacklog returns nil if there is nothing for this member to move.
func (m *member) claimBacklog(ctx context.Context) (*mover, error) {
	reserved, err := m.reserveBacklog(ctx)
	if !reserved {
		return nil, err
	}
	v := &mover{member: m, arrived: make(chan wire.Delivery, moveBatch)}
	if v.channel, err = m.wire.NewConsumer(ctx, v); err != nil {
		return nil, err
	}
	if err := m.consume(ctx, v.channel, m.backlog, moverName, moveBatch); err != nil {
		m.client.spawn(v.channel.Close)
		return nil, err
	}
	return v, nil
}

// Deliver implements [wire.Handler]. The prefetch keeps it from blocking.
func (v *mover) Deliver(d *wire.Delivery) { v.arrived <- *d }

// Flush implements [wire.Handler].
func (*mover) Flush() {}

// move goes on until no messages are left to it.
func (v *mover) move(ctx context.Context) error {
	defer func() { _ = waitFor(ctx, v.client.spawn(v.channel.Close)) }()
	grace, cancel := context.WithCancel(v.client.life)
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		_ = backoff.Sleep(grace, moveGrace)
		cancel()
	})()

	for active := time.Now(); ; {
		var last wire.Delivery
		select {
		case last = <-v.arrived:
		case <-time.After(pollInterval):
			if drained, err := v.drained(ctx, v.channel, active); err != nil || drained && len(v.arrived) == 0 {
				return err
			}
			continue
		case <-v.channel.Done():
			return v.channel.Err()
		case <-ctx.Done():
			return ctx.Err()
		}
		batch, tags := []wire.Message{last.Message}, []uint64{last.Tag}
		for len(v.arrived) > 0 {
			last = <-v.arrived
			batch, tags = append(batch, last.Message), append(tags, last.Tag)
		}
		if stored, err := v.client.forward(grace, v.queue, batch...); err != nil {
			for _, i := range stored {
				v.channel.Settle(wire.Settlement{Tag: tags[i]})
			}
			if len(stored) > 0 {
				_ = v.channel.Cancel(grace, moverName) // so that closing loses none of those
			}
			return err
		}
		v.channel.Settle(wire.Settlement{Tag: last.Tag, Multiple: true})
		active = time.Now()
	}
}

// drained reports whether the backlog has nothing more for a consumer of ours
// that was last sent something, or began, at the given time.
func (m *member) drained(ctx context.Context, channel *wire.Consumer, active time.Time) (bool, error) {
	state, err := m.client.inspect(ctx, m.wire, m.backlog)
	switch {
	case refused(err, amqp.AccessRefused):
		err = backoff.Sleep(ctx, drainedAfter/4)
		return time.Since(active) > drainedAfter, err
	case err != nil || state.Consumers == 0: // a true count includes a consumer
		return false, err
	}
	// Only one consumer is served, so one that gets nothing stands behind another.
	return state.Messages == 0 || !channel.HasDelivered() && time.Since(active) > vacancyWait, nil
}
