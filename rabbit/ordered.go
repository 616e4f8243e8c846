package rabbit

import (
	"context"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rabbit/internal/wire"
)

// vacancyWait bounds the wait for the last member's consumer to go. One whose
// node has died is counted until the node is back, though it holds nothing.
const vacancyWait = 3 * time.Second

// ordered is a member of an ordered group. The members take turns, and only the
// one whose turn it is consumes.
type ordered struct {
	*member
	turns    *turns
	caughtUp atomic.Bool   // with the topic's backlog
	opened   chan struct{} // the window

	mu     sync.Mutex
	source *source // nil while the member does not consume
	window int
}

var _ driver.Rewinder = (*ordered)(nil)

func (m *member) joinOrdered(ctx context.Context, window int) (_ driver.Receiver, err error) {
	m.ordered = true
	o := &ordered{member: m, window: window, opened: make(chan struct{}, 1)}
	if o.turns, err = m.joinTurns(ctx, window); err != nil {
		return nil, err
	}
	m.start(o.run)
	m.start(func(ctx context.Context) error { return m.keepUp(ctx, o.caughtUp.Load) })
	return o, nil
}

// run waits for the member's turn, and then reads from one source after another.
func (o *ordered) run(ctx context.Context) error {
	if err := wait.For(ctx, o.turns.come); err != nil {
		return err
	}
	for id := driver.Source(1); ; id++ {
		for o.currentWindow() == 0 {
			if err := wait.For(ctx, o.opened); err != nil {
				return err
			}
		}
		f, err := o.newSource(o.client.tasks.Context(), id, 0)
		if err != nil {
			return err
		}
		f.crashes = &o.turns.crashes
		o.use(f)
		if err := o.read(ctx, f); err != nil {
			return err
		}
		if err := o.retire(ctx, f); err != nil {
			return err
		}
	}
}

func (o *ordered) currentWindow() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.window
}

func (o *ordered) use(f *source) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.source = f; f != nil {
		if o.life.Err() != nil {
			f.mute()
		}
		f.setGate(o.window)
	}
}

// read returns nil when the source is to be read afresh: mq has asked for that, needs
// a message that was dropped, or does not know that the consumer timeout is near.
func (o *ordered) read(ctx context.Context, f *source) error {
	own, err := o.awaitVacancy(ctx, o.queue)
	if err != nil {
		return err
	}
	var heir bool
	var backlog amqp.Queue
	if o.backlog != "" {
		if heir, err = o.inherit(ctx); heir {
			backlog, err = o.awaitVacancy(ctx, o.backlog)
		}
		if err != nil {
			return err
		}
	}
	left := o.turns.begin(ctx, max(own.Messages, backlog.Messages))
	ownLeft := min(left, own.Messages)
	if isBlank(own) || isBlank(backlog) && heir { // the count may be false
		left = o.turns.left()
		ownLeft = left
	}
	if heir {
		if err := o.readBacklog(ctx, &orderedConsumer{ordered: o, from: f, queue: o.backlog, elsewhere: ownLeft}, left, isBlank(backlog)); err != nil || o.overdue(f) {
			return err
		}
	}
	if isBlank(own) {
		if err := o.proveVacancy(ctx, f); err != nil {
			return err
		}
	}
	exposed := o.client.queueType == quorum && !o.soleConsumer // to the consumers of a dead node
	c := &orderedConsumer{ordered: o, from: f, queue: o.queue, resumes: exposed && o.client.release.resumesConsumers()}
	c.readsAhead = own.Consumers > 0 || exposed && !c.resumes
	if err := c.start(ctx, ownLeft); err != nil {
		return err
	}
	o.caughtUp.Store(true)
	for !o.overdue(f) {
		if err := c.follow(ctx, o.client.consumerTimeout/16); err != nil {
			return err
		}
	}
	return nil
}

// readBacklog consumes the topic's backlog where it lies, even if that looks
// empty: only a consumer can be sure. With doubtful set, so is its vacancy.
func (o *ordered) readBacklog(ctx context.Context, c *orderedConsumer, left int, doubtful bool) error {
	err := c.start(ctx, left)
	f, began := c.from, time.Now()
	// After two looks no delivery is on its way, to be returned out of order.
	for looks := 0; err == nil && looks < 2; {
		if o.overdue(f) {
			return nil
		}
		f.mu.Lock()
		active, full := slices.MaxFunc([]time.Time{began, f.heard}, time.Time.Compare), c.running && f.heldBy(c.name) >= c.prefetch
		f.mu.Unlock()
		var drained bool
		if drained, err = o.drained(ctx, f.Consumer, active); drained && !full {
			looks++
		} else {
			looks = 0
		}
		if err == nil && looks < 2 {
			for until := time.Now().Add(pollInterval); err == nil && time.Now().Before(until); {
				err = c.follow(ctx, time.Until(until))
			}
		}
	}
	if err == nil && c.running {
		err = f.cancel(ctx, c.name)
	}
	if err != nil || !doubtful || f.HasDelivered() {
		return err
	}
	// The consumer that was counted may have been the last member's.
	state, err := o.awaitVacancy(ctx, o.backlog)
	if err != nil || state.Messages == 0 {
		return err
	}
	return o.readBacklog(ctx, c, left, false)
}

// awaitVacancy waits for a queue to take back what its last consumer left.
func (o *ordered) awaitVacancy(ctx context.Context, queue string) (amqp.Queue, error) {
	state, err := o.client.inspectUntil(ctx, o.wire, queue, vacancyWait, func(state amqp.Queue) bool { return state.Consumers == 0 })
	if refused(err, amqp.AccessRefused) { // a user who may not look must assume the worst
		return amqp.Queue{Messages: math.MaxInt}, driverkit.Sleep(ctx, vacancyWait)
	}
	return state, err
}

// proveVacancy waits again, as a consumer of one message, which is set aside. If
// that has been delivered before, the last member had gone and it is the oldest,
// so it is kept. A new one goes back, behind all that that member left.
func (o *ordered) proveVacancy(ctx context.Context, f *source) error {
	f.mu.Lock()
	f.probe = consumerName(f.consumers + 1)
	f.mu.Unlock()
	name, err := f.consume(ctx, o.queue, 1)
	if err != nil {
		return err
	}
	state, err := o.client.inspectUntil(ctx, o.wire, o.queue, o.client.WriteTimeout, func(state amqp.Queue) bool { return state.Consumers > 0 })
	if err == nil && state.Consumers > 1 {
		state, err = o.client.inspectUntil(ctx, o.wire, o.queue, vacancyWait, func(state amqp.Queue) bool { return state.Consumers == 1 })
	}
	if err == nil && state.Consumers == 0 {
		err = errUncounted(o.queue)
	}
	if err == nil {
		err = f.cancel(ctx, name)
	}
	f.mu.Lock()
	aside := f.aside
	f.probe, f.aside = "", nil
	f.mu.Unlock()
	switch {
	case err != nil || aside == nil:
		return err
	case aside.Redelivered:
		f.Deliver(aside)
		f.Flush()
		return nil
	}
	f.settling.Lock()
	defer f.settling.Unlock()
	f.send([]wire.Settlement{{Tag: aside.DeliveryTag, Requeue: true}})
	return nil
}

func (o *ordered) overdue(f *source) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	starved := f.dropped > 0 && len(f.arrived) == 0 && f.gate > 0 && f.passedOnLocked() <= f.gate/2
	return f.rewound || starved || len(f.deliveries) > 0 && time.Since(f.deliveries[0].since) > o.client.consumerTimeout*3/4
}

// retire gives a source's messages back in order, and keeps the member's turn.
func (o *ordered) retire(ctx context.Context, f *source) error {
	o.caughtUp.Store(false) // some of the source may go back to the backlog
	f.mute()
	o.failing.Lock()
	if err := ctx.Err(); err != nil {
		o.failing.Unlock()
		return err
	}
	settled := o.inbox.Withdraw(f.id)
	o.failing.Unlock()
	select {
	case <-settled:
	case <-f.Done():
		return f.Err()
	case <-ctx.Done():
		return ctx.Err()
	}
	o.use(nil)
	return o.closeSource(o.client.tasks.Context(), f)
}

// closeSource does not cancel the consumer first: deliveries that were on their
// way would be returned ahead of earlier ones.
func (o *ordered) closeSource(ctx context.Context, f *source) error {
	defer f.Close()
	if f.Err() != nil {
		return nil
	}
	f.withhold(false)
	return f.sync(ctx, o.turns.queue)
}

func (o *ordered) current() *source {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.source
}

func (o *ordered) Ack(receipts []driver.Receipt) {
	f := o.current()
	if f == nil {
		return
	}
	// The count goes first, lest a crash leave it to the next message.
	progress := o.turns.crashes.Load() > 0 && f.includesOldest(receipts)
	if progress {
		o.turns.clearCrashes()
	}
	if f.settle(receipts, nil); progress {
		f.acknowledgeAll()
	}
}

// Release does nothing, as it would break the order. Close hands everything back.
func (*ordered) Release([]driver.Receipt) {}

func (o *ordered) Rewind(id driver.Source) {
	if f := o.current(); f != nil && f.id == id {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.rewound = true
		wait.Notify(f.wake)
	}
}

func (o *ordered) SetWindow(n int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.window = n; o.source != nil {
		o.source.setGate(n)
		wait.Notify(o.source.wake)
	}
	wait.Notify(o.opened)
}

func (o *ordered) Close(ctx context.Context) error {
	o.leave()
	if f := o.current(); f != nil {
		f.mute()
		f.acknowledgeAll()
	}
	crashes := o.turns.dropCounter() // now, in case the client does not wait for the rest
	return o.quit(ctx, func(ctx context.Context) error {
		defer o.turns.pass(ctx, crashes)
		if f := o.current(); f != nil {
			return o.closeSource(ctx, f)
		}
		return nil
	})
}
