package rabbit

import (
	"context"
	"math"
	"time"

	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/rabbit/internal/wire"
)

const (
	moverName = "mq-backlog"

	// moveBatch is how many messages of a backlog are in memory at once.
	moveBatch = 128

	// moveGrace is how long a member that is leaving waits for the batch that it
	// is moving, which would otherwise be left in both queues.
	moveGrace = 2 * time.Second
)

// mover takes a topic's backlog to a group's queue.
type mover struct {
	*member
	channel *wire.Consumer
	waiting int // how many messages there were at the start
	arrived chan wire.Delivery
}

// takeBacklog moves the whole backlog, or with once set only what is there now.
func (m *member) takeBacklog(ctx context.Context, once bool) error {
	for {
		v, err := m.claimBacklog(ctx)
		if v == nil {
			return err
		}
		if once {
			return v.move(ctx, v.waiting)
		}
		if err := v.move(ctx, math.MaxInt); err != nil {
			return err
		}
	}
}

// claimBacklog returns nil if the backlog is empty, or another is taking it.
func (m *member) claimBacklog(ctx context.Context) (*mover, error) {
	if m.backlog == "" {
		return nil, nil
	}
	state, err := m.wire.Inspect(ctx, m.backlog)
	if err != nil || state.Messages == 0 || state.Consumers > 0 {
		return nil, err
	}
	v := &mover{member: m, waiting: state.Messages, arrived: make(chan wire.Delivery, moveBatch)}
	if v.channel, err = m.wire.NewConsumer(ctx, v); err != nil {
		return nil, err
	}
	if err := v.channel.Consume(ctx, m.backlog, moverName, moveBatch); err != nil {
		m.client.spawn(v.channel.Close)
		return nil, err
	}
	return v, nil
}

// Deliver implements [wire.Handler]. The prefetch keeps it from blocking.
func (v *mover) Deliver(d *wire.Delivery) { v.arrived <- *d }

// Flush implements [wire.Handler].
func (*mover) Flush() {}

// move goes on until it has moved so many messages, or none are left to it.
func (v *mover) move(ctx context.Context, limit int) error {
	defer func() { _ = waitFor(ctx, v.client.spawn(v.channel.Close)) }()
	grace, cancel := context.WithCancel(v.client.life)
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		_ = backoff.Sleep(grace, moveGrace)
		cancel()
	})()

	for moved := 0; moved < limit; {
		var last wire.Delivery
		select {
		case last = <-v.arrived:
		case <-time.After(pollInterval):
			state, err := v.wire.Inspect(ctx, v.backlog)
			if err != nil || len(v.arrived) == 0 && (state.Messages == 0 || moved == 0 && state.Consumers > 1) {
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
		moved += len(batch)
	}
	return nil
}
