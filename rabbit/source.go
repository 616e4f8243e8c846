package rabbit

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rabbit/internal/header"
	"github.com/mq/mq/rabbit/internal/wire"
)

// Each acknowledgement is a write to the queue's log, however much it covers.
// So while they follow each other within ackDelay, finished deliveries wait
// for that long at most, until they make up a share of the window.
const (
	ackDelay = 4 * time.Millisecond
	ackShare = 4
	// smallWindow is one in which no delivery waits for an earlier one to finish.
	smallWindow = 16
)

// maxReadAhead bounds the bytes that a receiver keeps beyond its window.
const maxReadAhead = 8 << 20

// source is one consuming channel, and so one [driver.Source].
type source struct {
	*wire.Consumer
	member    *member
	crashes   *atomic.Int64 // if set, the most redeliveries that are reported
	id        driver.Source
	consumers int           // how many it has had
	wake      chan struct{} // cuts a pause short

	settling    sync.Mutex // keeps settlements in order; taken before mu
	settlements []wire.Settlement
	acked       time.Time    // when the last acknowledgement was sent
	prefetch    atomic.Int64 // how many deliveries the broker sends without one
	unsynced    int          // settlements since the queue last answered
	late        *time.Timer
	lateArmed   bool

	mu sync.Mutex
	unsettled
	arrived  []driver.Delivery // not yet passed on; only those dropped are later
	burst    time.Time         // when they began to arrive
	largest  int               // of all that have arrived
	bytes    int               // of those arrived
	dropped  int               // deliveries behind those arrived, for which there was no room
	withheld bool              // acknowledgements wait
	watched  bool              // each arrival and answer is to wake a pause
	gate     int               // the most that mq may hold
	muted    bool
	rewound  bool      // mq wants its deliveries afresh
	heard    time.Time // when the last delivery arrived
	probe    string    // the consumer whose one delivery is set aside
	aside    *amqp.Delivery
}

func (m *member) newSource(ctx context.Context, id driver.Source, gate int) (f *source, err error) {
	f = &source{member: m, id: id, gate: gate, wake: make(chan struct{}, 1)}
	f.late = time.AfterFunc(math.MaxInt64, f.acknowledgeAll)
	f.late.Stop()
	f.Consumer, err = m.wire.NewConsumer(ctx, f)
	return f, err
}

// consume starts another consumer on the channel, and returns its name.
func (f *source) consume(ctx context.Context, queue string, prefetch int) (string, error) {
	name := f.nextConsumer()
	return name, f.member.consume(ctx, f.Consumer, queue, name, prefetch)
}

func (f *source) nextConsumer() string {
	f.consumers++
	return consumerName(f.consumers)
}

// consumerName sorts by age, which is the order in which a quorum queue takes back
// what the consumers of a closed channel held.
func consumerName(number int) string { return fmt.Sprintf("mq-%010d", number) }

// Deliver implements [wire.Handler].
func (f *source) Deliver(in *amqp.Delivery) {
	d := driver.Delivery{Receipt: driver.Receipt{Source: f.id, Tag: in.DeliveryTag}}
	header.Decode(in, &d)
	if f.crashes != nil {
		d.Redeliveries = min(d.Redeliveries, int(f.crashes.Load()))
	}
	if in.Exchange != "" && (f.member.attached || in.Exchange == f.member.keyedBy) {
		header.SetRoutingKey(&d.Message, in.RoutingKey)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if in.ConsumerTag == f.probe {
		aside := *in
		f.aside = &aside
		return
	}
	if f.burst.IsZero() {
		f.burst = time.Now()
		f.heard = f.burst
	}
	f.deliveries = append(f.deliveries, delivery{tag: in.DeliveryTag, consumer: in.ConsumerTag, since: f.burst})
	size := d.Size()
	if f.largest = max(f.largest, size); f.bytes+size > maxReadAhead {
		f.passOnLocked()
	}
	if f.dropped > 0 || len(f.arrived) > 0 && f.bytes+size > maxReadAhead {
		f.dropped, f.watched = f.dropped+1, true
		return
	}
	f.arrived, f.bytes = append(f.arrived, d), f.bytes+size
}

// Flush implements [wire.Handler].
func (f *source) Flush() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.burst = time.Time{}
	f.passOnLocked()
}

func (f *source) passOnLocked() {
	if f.watched {
		wait.Notify(f.wake)
	}
	count := min(len(f.arrived), f.gate-f.passedOnLocked())
	if count <= 0 || f.muted {
		return
	}
	for i := range count {
		f.bytes -= f.arrived[i].Size()
	}
	f.member.inbox.Deliver(f.arrived[:count])
	clear(f.arrived[:count])
	if count == len(f.arrived) {
		f.arrived = f.arrived[:0]
	} else {
		f.arrived = f.arrived[count:]
	}
}

// passedOnLocked counts the deliveries that mq holds.
func (f *source) passedOnLocked() int {
	return len(f.deliveries) - f.finished - len(f.arrived) - f.dropped
}

// withhold stops acknowledgements, or sends those that have waited.
func (f *source) withhold(on bool) {
	f.mu.Lock()
	f.withheld = on
	f.mu.Unlock()
	f.acknowledgeAll()
}

func (f *source) setGate(n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.gate = n
	f.passOnLocked()
}

// mute ends deliveries to mq for good.
func (f *source) mute() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.muted = true
}

// includesOldest reports whether one of the receipts is for the oldest unanswered delivery.
func (f *source) includesOldest(receipts []driver.Receipt) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	oldest := slices.IndexFunc(f.deliveries, func(l delivery) bool { return !l.finished })
	return oldest >= 0 && slices.Contains(receipts, driver.Receipt{Source: f.id, Tag: f.deliveries[oldest].tag})
}

// settle acknowledges some deliveries and hands others back.
func (f *source) settle(acks, releases []driver.Receipt) {
	f.settling.Lock()
	defer f.settling.Unlock()
	f.mu.Lock()
	out := f.settlements[:0]
	for _, r := range releases {
		if r.Source == f.id {
			out = f.release(out, r.Tag)
		}
	}
	for _, r := range acks {
		if r.Source == f.id {
			f.finish(r.Tag)
		}
	}
	moving := int(f.prefetch.Load()) - f.overtaken
	if now := time.Now(); !f.withheld && (f.finished >= moving/ackShare || !f.lateArmed && now.Sub(f.acked) > ackDelay) {
		out, f.acked = f.acknowledge(out, moving <= smallWindow), now
	}
	if waiting := f.finished > 0; waiting && !f.lateArmed {
		f.late.Reset(ackDelay)
	} else if !waiting {
		f.late.Stop()
	}
	f.lateArmed = f.finished > 0
	f.passOnLocked()
	f.mu.Unlock()
	f.send(out)
}

func (f *source) acknowledgeAll() {
	f.settling.Lock()
	defer f.settling.Unlock()
	f.late.Stop()
	f.lateArmed, f.acked = false, time.Now()
	f.mu.Lock()
	out := f.settlements[:0]
	if !f.withheld { // even when leaving: a consumer that is being cancelled must get no credit
		out = f.acknowledge(out, true)
	}
	f.mu.Unlock()
	f.send(out)
}

func (f *source) send(out []wire.Settlement) {
	f.settlements, f.unsynced = out, f.unsynced+len(out)
	f.Settle(out...)
}

// cancel ends a consumer. The broker answers only when the queue has.
func (f *source) cancel(ctx context.Context, name string) error {
	f.settling.Lock()
	covered := f.unsynced
	f.settling.Unlock()
	if err := f.Cancel(ctx, name); err != nil {
		return err
	}
	f.settling.Lock()
	defer f.settling.Unlock()
	f.unsynced -= covered
	return nil
}

// sync makes sure that closing the channel loses no acknowledgement. A channel
// with 32 commands pending at a quorum queue holds further ones back, and drops
// them if it closes; starting and ending a consumer outlasts those commands.
func (f *source) sync(ctx context.Context, queue string) error {
	const surelySent = 16
	f.settling.Lock()
	unsynced := f.unsynced
	f.settling.Unlock()
	if unsynced <= surelySent {
		return f.Err()
	}
	name, err := f.consume(ctx, queue, 1)
	if err != nil {
		return err
	}
	return f.cancel(ctx, name)
}

// pause waits for d, unless ctx or the channel ends first.
func (f *source) pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-f.wake:
		return nil
	case <-f.Done():
		return f.Err()
	case <-ctx.Done():
		return ctx.Err()
	}
}
