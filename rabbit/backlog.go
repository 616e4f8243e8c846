package rabbit

import (
	"context"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rabbit/internal/header"
	"github.com/mq/mq/rabbit/internal/wire"
)

// A topic's backlog belongs to the first group that finds it, its heir, and stays
// where it is until that group has a member. Moved while others publish, it would
// land behind newer messages, so an ordered member reads it in place.
const (
	// moveBatch is the most messages of a backlog that are moved at once.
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
	channel             *wire.Consumer
	arrived             chan backlogged
	bytes               atomic.Int64 // of the bodies in memory
	consumers, prefetch int
}

// backlogged is a message to move, or only its tag if there was no room for it.
type backlogged struct {
	tag     uint64
	size    int
	message *wire.Message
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
	v := &mover{member: m, arrived: make(chan backlogged, 2*moveBatch)}
	if v.channel, err = m.wire.NewConsumer(ctx, v); err != nil {
		return nil, err
	}
	if err := v.take(ctx, 1); err != nil {
		m.client.tasks.Go(v.channel.Close)
		return nil, err
	}
	return v, nil
}

// Deliver implements [wire.Handler]. The prefetch keeps it from blocking.
func (v *mover) Deliver(d *amqp.Delivery) {
	in := backlogged{tag: d.DeliveryTag, size: len(d.Body)}
	if held := v.bytes.Load(); held == 0 || held+int64(in.size) <= maxReadAhead {
		v.bytes.Add(int64(in.size))
		in.message = &wire.Message{Publishing: header.Copy(d)}
	}
	v.arrived <- in
}

func (v *mover) take(ctx context.Context, prefetch int) error {
	v.consumers, v.prefetch = v.consumers+1, prefetch
	return v.consume(ctx, v.channel, v.backlog, consumerName(v.consumers), prefetch)
}

// Flush implements [wire.Handler].
func (*mover) Flush() {}

// move goes on until no messages are left to it.
func (v *mover) move(ctx context.Context) error {
	defer func() { _ = wait.For(ctx, v.client.spawn(v.channel.Close)) }()
	grace, cancel := context.WithCancel(v.client.tasks.Context())
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		_ = driverkit.Sleep(grace, moveGrace)
		cancel()
	})()

	for active := time.Now(); ; {
		var batch []backlogged
		select {
		case first := <-v.arrived:
			batch = append(batch, first)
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
		for len(v.arrived) > 0 {
			batch = append(batch, <-v.arrived)
		}
		if err := v.moveBatch(grace, batch); err != nil {
			return err
		}
		active = time.Now()
	}
}

// moveBatch also fits the prefetch to the sizes that it has seen.
func (v *mover) moveBatch(ctx context.Context, batch []backlogged) error {
	var messages []wire.Message
	var tags []uint64
	var answers []wire.Settlement
	largest, bytes := 1, 0
	for _, in := range batch {
		if largest = max(largest, in.size); in.message == nil {
			answers = append(answers, wire.Settlement{Tag: in.tag, Requeue: true})
		} else {
			messages, tags, bytes = append(messages, *in.message), append(tags, in.tag), bytes+in.size
		}
	}
	stored, err := v.client.forward(ctx, v.queue, messages...)
	v.bytes.Add(-int64(bytes))
	if err != nil {
		for _, i := range stored {
			v.channel.Settle(wire.Settlement{Tag: tags[i]})
		}
		if len(stored) > 0 {
			_ = v.channel.Cancel(ctx, consumerName(v.consumers)) // so that closing loses none of those
		}
		return err
	}
	if len(tags) > 0 {
		answers = append(answers, wire.Settlement{Tag: tags[len(tags)-1], Multiple: true})
	}
	fitting := min(max(maxReadAhead/2/largest, 1), moveBatch)
	if fitting < 4*v.prefetch && 2*fitting >= v.prefetch {
		v.channel.Settle(answers...)
		return nil
	}
	err = v.channel.Cancel(ctx, consumerName(v.consumers))
	if v.channel.Settle(answers...); err != nil {
		return err
	}
	return v.take(ctx, fitting)
}

// drained reports whether the backlog has nothing more for a consumer of ours
// that was last sent something, or began, at the given time.
func (m *member) drained(ctx context.Context, channel *wire.Consumer, active time.Time) (bool, error) {
	state, err := m.client.inspect(ctx, m.wire, m.backlog)
	switch {
	case refused(err, amqp.AccessRefused):
		err = driverkit.Sleep(ctx, drainedAfter/4)
		return time.Since(active) > drainedAfter, err
	case err != nil || state.Consumers == 0: // a true count includes a consumer
		return false, err
	}
	// Only one consumer is served, so one that gets nothing stands behind another.
	return state.Messages == 0 || !channel.HasDelivered() && time.Since(active) > vacancyWait, nil
}
