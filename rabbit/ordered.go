package rabbit

import (
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/rabbit/internal/wire"
)

const (
	// orderedPrefetch is the least that an ordered member takes from the broker,
	// whatever its window. A quorum queue lines returned messages up behind those
	// returned earlier, so each member must take all that the last one left.
	orderedPrefetch = 256

	// vacancyWait bounds the wait for the last member's consumer to go. One whose
	// node has died is counted until the node is back, though it holds nothing.
	vacancyWait = 3 * time.Second

	batonInterval = 10 * time.Second
	pollInterval  = 20 * time.Millisecond
)

var errTurnLost = errors.New("RabbitMQ has given the ordered group's turn to another member")

// ordered is a member of an ordered group. The members take turns, and only the
// one whose turn it is consumes.
//
// The group's own queue cannot have a single active consumer, because it may be
// declared before its mode is known. A second queue has one instead, and holds a
// baton: a message that tells that consumer that it is the active one.
type ordered struct {
	*member
	prefetch int

	batonQueue string
	batons     *wire.Consumer
	lastBaton  atomic.Uint64 // its tag
	gotBaton   chan struct{}
	turn       chan struct{} // closed when the member's turn has come
	caughtUp   atomic.Bool   // with the topic's backlog
	opened     chan struct{} // the window

	mu     sync.Mutex
	feed   *feed // nil while the member does not consume
	window int
}

var _ driver.Rewinder = (*ordered)(nil)

func (m *member) joinOrdered(ctx context.Context, window int) (_ driver.Receiver, err error) {
	o := &ordered{
		member: m, window: window, prefetch: min(max(window, orderedPrefetch), math.MaxUint16),
		batonQueue: m.client.batonQueue(m.queue).name,
		gotBaton:   make(chan struct{}, 1), turn: make(chan struct{}), opened: make(chan struct{}, 1),
	}
	if o.batons, err = m.wire.NewConsumer(ctx, o); err != nil {
		return nil, err
	}
	if err := o.batons.Consume(ctx, o.batonQueue, "mq-baton", orderedPrefetch); err != nil {
		m.client.spawn(o.batons.Close)
		return nil, err
	}
	m.start(o.holdBaton)
	m.start(o.supplyBatons)
	m.start(o.consume)
	m.start(func(ctx context.Context) error { return m.keepUp(ctx, o.caughtUp.Load) })
	return o, nil
}

// Deliver implements [wire.Handler] for batons.
func (o *ordered) Deliver(baton *wire.Delivery) { o.lastBaton.Store(baton.Tag) }

// Flush implements [wire.Handler] for batons.
func (o *ordered) Flush() { nudge(o.gotBaton) }

// holdBaton acknowledges all batons but the latest, which the next member will get.
func (o *ordered) holdBaton(ctx context.Context) error {
	for held := uint64(1); ; {
		select {
		case <-o.gotBaton:
		case <-o.batons.Done():
			return o.batons.Err()
		case <-ctx.Done():
			return nil
		}
		latest := o.lastBaton.Load()
		if latest > 0 && !isClosed(o.turn) {
			close(o.turn)
		}
		if latest > held {
			o.batons.Settle(wire.Settlement{Tag: latest - 1, Multiple: true})
			held = latest
		}
	}
}

// supplyBatons sends one at once, in case there is none, and then fresh ones,
// so that none is held for as long as the broker's consumer timeout. They also
// show whether the turn is still ours: a partition can move it unannounced.
func (o *ordered) supplyBatons(ctx context.Context) error {
	var held uint64     // when the last one was sent
	var dueBy time.Time // when that one must have come back
	for failures := 0; ; {
		latest := o.lastBaton.Load()
		if held > 0 && latest == held && time.Now().After(dueBy) {
			return errTurnLost
		}
		pause := min(o.client.consumerTimeout/4, batonInterval)
		if _, err := o.client.forward(ctx, o.batonQueue, wire.Message{}); err == nil {
			if failures = 0; latest != held {
				held, dueBy = latest, time.Now().Add(o.client.WriteTimeout)
			}
		} else if ctx.Err() == nil {
			failures++
			pause = backoff.Reconnect.After(failures)
			if backoff.WorthLogging(failures) {
				o.client.Logger.Warn("mq: cannot renew an ordered group's baton", "queue", o.batonQueue, "error", err)
			}
		}
		if backoff.Sleep(ctx, pause) != nil {
			return nil
		}
	}
}

// consume waits for the member's turn, and then reads from one feed after another.
func (o *ordered) consume(ctx context.Context) error {
	if err := waitFor(ctx, o.turn); err != nil {
		return err
	}
	for source := driver.Source(1); ; source++ {
		for o.paused() {
			if err := waitFor(ctx, o.opened); err != nil {
				return err
			}
		}
		f, err := o.newFeed(o.client.life, source, 0)
		if err != nil {
			return err
		}
		f.fitWindow(o.prefetch)
		o.use(f)
		if err := o.read(ctx, f); err != nil {
			return err
		}
		if err := o.retire(ctx, f); err != nil {
			return err
		}
	}
}

func (o *ordered) paused() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.window == 0
}

func (o *ordered) use(f *feed) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.feed = f; f != nil {
		if o.life.Err() != nil {
			f.mute()
		}
		f.setGate(o.window)
	}
}

// read returns nil when the consumer timeout is near. mq may say so, but it does
// not know how long the feed has held a message back.
func (o *ordered) read(ctx context.Context, f *feed) error {
	if _, err := o.awaitVacancy(ctx, o.queue); err != nil {
		return err
	}
	if err := o.readBacklog(ctx, f); err != nil || o.overdue(f) {
		return err
	}
	if err := f.Consume(ctx, o.queue, f.nextName(), o.prefetch); err != nil {
		return err
	}
	o.caughtUp.Store(true)
	for !o.overdue(f) {
		if err := f.pause(ctx, o.client.consumerTimeout/16); err != nil {
			return err
		}
	}
	return nil
}

// readBacklog consumes the topic's backlog where it lies. Moved to the group's
// queue, it would land behind newer messages.
func (o *ordered) readBacklog(ctx context.Context, f *feed) error {
	if o.backlog == "" {
		return nil
	}
	vacant, err := o.awaitVacancy(ctx, o.backlog)
	if err != nil {
		return err
	}
	began := time.Now()
	for name, wasEmpty := "", true; !o.overdue(f); {
		state, err := o.wire.Inspect(ctx, o.backlog)
		empty := state.Messages == 0
		switch {
		case err != nil, empty && name == "":
			return err
		case name == "":
			name = f.nextName()
			err = f.Consume(ctx, o.backlog, name, o.prefetch)
		case !vacant && !f.HasDelivered() && time.Since(began) > vacancyWait:
			return f.cancel(ctx, name) // that consumer is alive: another group is taking the backlog
		case empty && wasEmpty: // so no delivery is on its way, to be returned out of order
			err, name = f.cancel(ctx, name), ""
		}
		if wasEmpty = empty; err == nil {
			err = f.pause(ctx, pollInterval)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// awaitVacancy waits for a queue to take back what its last consumer left.
func (m *member) awaitVacancy(ctx context.Context, queue string) (vacant bool, err error) {
	for deadline := time.Now().Add(vacancyWait); time.Now().Before(deadline); {
		state, err := m.wire.Inspect(ctx, queue)
		if err != nil || state.Consumers == 0 {
			return err == nil, err
		}
		if err := backoff.Sleep(ctx, pollInterval); err != nil {
			return false, err
		}
	}
	return false, nil
}

func (o *ordered) overdue(f *feed) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.rewound || len(f.loans) > 0 && time.Since(f.loans[0].since) > o.client.consumerTimeout*3/4
}

// retire gives a feed's messages back in order, and keeps the member's turn.
func (o *ordered) retire(ctx context.Context, f *feed) error {
	o.caughtUp.Store(false) // some of the feed may go back to the backlog
	f.mute()
	o.failing.Lock()
	if err := ctx.Err(); err != nil {
		o.failing.Unlock()
		return err
	}
	settled := o.inbox.Withdraw(f.source)
	o.failing.Unlock()
	select {
	case <-settled:
	case <-f.Done():
		return f.Err()
	case <-ctx.Done():
		return ctx.Err()
	}
	o.use(nil)
	return o.closeFeed(o.client.life, f)
}

// closeFeed does not cancel the consumer first: deliveries that were on their
// way would be returned ahead of earlier ones.
func (o *ordered) closeFeed(ctx context.Context, f *feed) error {
	defer f.Close()
	if f.Err() != nil {
		return nil
	}
	f.acknowledgeAll()
	return f.sync(ctx, o.batonQueue)
}

func (o *ordered) current() *feed {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.feed
}

func (o *ordered) Ack(receipts []driver.Receipt) {
	if f := o.current(); f != nil {
		f.settle(receipts, nil)
	}
}

// Release does nothing, as it would break the order. Close hands everything back.
func (*ordered) Release([]driver.Receipt) {}

func (o *ordered) Rewind(source driver.Source) {
	if f := o.current(); f != nil && f.source == source {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.rewound = true
		nudge(f.wake)
	}
}

func (o *ordered) SetWindow(n int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.window = n; o.feed != nil {
		o.feed.setGate(n)
	}
	nudge(o.opened)
}

func (o *ordered) Close(ctx context.Context) error {
	o.leave()
	if f := o.current(); f != nil {
		f.mute()
		f.acknowledgeAll()
	}
	return o.quit(ctx, func(ctx context.Context) error {
		defer o.batons.Close()
		if f := o.current(); f != nil {
			return o.closeFeed(ctx, f)
		}
		return nil
	})
}
