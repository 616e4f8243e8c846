package rabbit

import (
	"context"
	"math"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rabbit/internal/header"
	"github.com/mq/mq/rabbit/internal/wire"
)

// Each acknowledgement is a write to the queue's log, however much it covers.
// So while they follow each other within ackPatience, finished deliveries wait
// for that long at most, until they make up a share of the window.
const (
	ackPatience = 4 * time.Millisecond
	ackShare    = 4
)

// feed is one consuming channel, and so one [driver.Source].
type feed struct {
	*wire.Consumer
	member    *member
	crashes   *atomic.Int64 // if set, the most redeliveries that are reported
	source    driver.Source
	consumers int           // how many it has had
	wake      chan struct{} // cuts a pause short

	settling    sync.Mutex // keeps settlements in order; taken before mu
	settlements []wire.Settlement
	acked       time.Time    // when the last acknowledgement was sent
	quota       atomic.Int64 // how many deliveries are worth one
	unsynced    int          // settlements since the queue last answered
	late        *time.Timer
	lateArmed   bool

	mu sync.Mutex
	ledger
	arrived []driver.Delivery // not yet passed on; they are the last of the ledger
	burst   time.Time         // when they began to arrive
	gate    int               // the most that mq may hold
	muted   bool
	rewound bool      // mq wants its deliveries afresh
	heard   time.Time // when the last delivery arrived
	scout   string    // the consumer whose one delivery is set aside
	aside   *wire.Delivery
}

func (m *member) newFeed(ctx context.Context, source driver.Source, gate int) (f *feed, err error) {
	f = &feed{member: m, source: source, gate: gate, wake: make(chan struct{}, 1)}
	f.late = time.AfterFunc(math.MaxInt64, f.acknowledgeAll)
	f.late.Stop()
	f.Consumer, err = m.wire.NewConsumer(ctx, f)
	return f, err
}

// consume starts another consumer on the channel, and returns its name.
func (f *feed) consume(ctx context.Context, queue string, prefetch int) (string, error) {
	f.consumers++
	name := consumerName(f.consumers)
	return name, f.member.consume(ctx, f.Consumer, queue, name, prefetch)
}

func consumerName(number int) string { return "mq-" + strconv.Itoa(number) }

// Deliver implements [wire.Handler].
func (f *feed) Deliver(in *wire.Delivery) {
	d := driver.Delivery{Receipt: driver.Receipt{Source: f.source, Tag: in.Tag}}
	header.Decode(in, &d)
	if f.crashes != nil {
		d.Redeliveries = min(d.Redeliveries, int(f.crashes.Load()))
	}
	if keyedBy := f.member.keyedBy; keyedBy != "" && in.Exchange == keyedBy {
		header.SetRoutingKey(&d.Message, in.Key)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if in.Consumer == f.scout {
		aside := *in
		f.aside = &aside
		return
	}
	if f.burst.IsZero() {
		f.burst = time.Now()
		f.heard = f.burst
	}
	f.loans = append(f.loans, loan{tag: in.Tag, consumer: in.Consumer, since: f.burst})
	f.arrived = append(f.arrived, d)
}

// Flush implements [wire.Handler].
func (f *feed) Flush() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.burst = time.Time{}
	f.passOn()
}

func (f *feed) passOn() {
	held := len(f.loans) - f.finished - len(f.arrived)
	count := min(len(f.arrived), f.gate-held)
	if count <= 0 || f.muted {
		return
	}
	f.member.inbox.Deliver(f.arrived[:count])
	clear(f.arrived[:count])
	if count == len(f.arrived) {
		f.arrived = f.arrived[:0]
	} else {
		f.arrived = f.arrived[count:]
	}
}

// fitWindow says how many deliveries the broker will send without an acknowledgement.
func (f *feed) fitWindow(n int) { f.quota.Store(int64(n / ackShare)) }

func (f *feed) setGate(n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.gate = n
	f.passOn()
}

// mute ends deliveries to mq for good.
func (f *feed) mute() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.muted = true
}

// includesOldest reports whether one of the receipts is for the oldest unanswered delivery.
func (f *feed) includesOldest(receipts []driver.Receipt) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	oldest := slices.IndexFunc(f.loans, func(l loan) bool { return !l.finished })
	return oldest >= 0 && slices.Contains(receipts, driver.Receipt{Source: f.source, Tag: f.loans[oldest].tag})
}

// settle acknowledges some deliveries and hands others back.
func (f *feed) settle(acks, releases []driver.Receipt) {
	f.settling.Lock()
	defer f.settling.Unlock()
	f.mu.Lock()
	out := f.settlements[:0]
	for _, r := range releases {
		if r.Source == f.source {
			out = f.release(out, r.Tag)
		}
	}
	for _, r := range acks {
		if r.Source == f.source {
			f.finish(r.Tag)
		}
	}
	if now := time.Now(); int64(f.finished) >= f.quota.Load() || !f.lateArmed && now.Sub(f.acked) > ackPatience {
		out, f.acked = f.acknowledge(out, false), now
	}
	if waiting := f.finished > 0; waiting && !f.lateArmed {
		f.late.Reset(ackPatience)
	} else if !waiting {
		f.late.Stop()
	}
	f.lateArmed = f.finished > 0
	f.passOn()
	f.mu.Unlock()
	f.send(out)
}

func (f *feed) acknowledgeAll() {
	f.settling.Lock()
	defer f.settling.Unlock()
	f.late.Stop()
	f.lateArmed, f.acked = false, time.Now()
	f.mu.Lock()
	out := f.acknowledge(f.settlements[:0], true)
	f.mu.Unlock()
	f.send(out)
}

func (f *feed) send(out []wire.Settlement) {
	f.settlements, f.unsynced = out, f.unsynced+len(out)
	f.Settle(out...)
}

// cancel ends a consumer. The broker answers only when the queue has.
func (f *feed) cancel(ctx context.Context, name string) error {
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
func (f *feed) sync(ctx context.Context, queue string) error {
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
func (f *feed) pause(ctx context.Context, d time.Duration) error {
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
