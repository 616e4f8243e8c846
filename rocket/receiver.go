package rocket

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
)

// receiver delivers the messages of the queues that its members have taken.
type receiver struct {
	*group
	workers driverkit.Workers[*broker]
	what    string // for the log
	inbox   driver.Inbox
	mode    driver.Mode
	tags    string // as the broker filters by them
	label   string // a private receiver's
	id      int64
	// guest says that the receiver is a tool's, which takes no work from other members.
	guest bool
	began time.Time
	// silentResets says that a broker may not tell a pull that its offset was reset.
	silentResets bool
	// joined counts the members that are connected.
	joined atomic.Int32

	// mu guards what follows, every queue, and the use of inbox.
	mu         sync.Mutex
	window     int
	inFlight   int
	kept       int       // of the window, for stale offers
	answers    int64     // how many deliveries have been acknowledged or released
	idleSince  time.Time // when a shared receiver's window closed
	lastSource driver.Source
	sources    map[driver.Source]*queue
	ready      []*queue // those with messages waiting, in the order of their turns
	batch      []driver.Delivery
	claims     map[driver.Receipt]*claim
	lastClaim  uint64
	// waitingBytes are pulled and not yet in the window, and reservedBytes are expected of
	// the pulls under way. The blocked queues wait in turn until there is room for more.
	waitingBytes, reservedBytes int
	blocked                     []*queue
	// ends has where each queue ended when it was first asked about. That is later than
	// Receive, by when the broker has indexed what it had confirmed.
	ends            map[servedQueue]int64
	attending       map[*broker]*member
	troubles        map[*broker]error
	absent          []string
	failed, closing bool
}

func (c *conn) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	r := &receiver{
		inbox: inbox, mode: intake.Mode, tags: tagFilter(intake.Tags), label: intake.Group, id: newID(), window: intake.Window, guest: intake.Guest, claims: map[driver.Receipt]*claim{},
		sources: map[driver.Source]*queue{}, attending: map[*broker]*member{}, ends: map[servedQueue]int64{}, troubles: map[*broker]error{},
		silentResets: strings.HasPrefix(c.capabilities.Version, "4."),
	}
	var err error
	if r.group, err = c.attend(ctx, intake); err != nil {
		return nil, err
	}
	r.began = time.Now()
	known := r.topic.route.Load()
	r.what = fmt.Sprintf("group %q on topic %q", r.name, r.topic.name)
	r.workers.New = func(b *broker) (driverkit.Worker, string) {
		return newMember(r, b, known), "broker " + b.name + " for " + r.what
	}
	r.workers.Outage = r.report
	if err := c.keepOn(ctx, &r.workers, r.brokers); err != nil {
		return nil, explain(err, "joining "+r.what)
	}
	if intake.DeadLetters != (driver.Address{}) && !intake.Guest {
		r.workers.Go(renewer{c.groupAt(intake.DeadLetters), r}.run)
	}
	return r, nil
}

// tagFilter returns the subscription for tags, or "" for all if the broker would
// trim, split or expand one of them. It filters by hash, and mq compares again.
func tagFilter(tags []string) string {
	for _, tag := range tags {
		if !survives(tag) || tag == "*" || strings.ContainsFunc(tag, func(c rune) bool { return c <= ' ' || c == '|' }) {
			return ""
		}
	}
	return strings.Join(tags, "||")
}

func (r *receiver) brokers(ctx context.Context) []*broker {
	var brokers []*broker
	var absent []string
	for _, t := range r.topics() {
		route, _ := t.findWithin(ctx, r.routeLife())
		if route == nil {
			return nil
		}
		absent = append(absent, route.absent...)
		for _, s := range route.shares {
			if !slices.Contains(brokers, s.broker) {
				brokers = append(brokers, s.broker)
			}
		}
	}
	r.reportRoute(brokers, absent)
	return brokers
}

// Connected stands in for Inbox.Fail, after which a new receiver would have to
// share the queues with its predecessor until the broker noticed that it had gone.
func (r *receiver) Connected() bool { return r.joined.Load() > 0 }

func (r *receiver) Ack(receipts []driver.Receipt) {
	r.settle(receipts, offerDone, func(q *queue, offset int64) {
		if q.finish(offset); offset < q.suspectEnd { // or the next crash would count against it
			q.hurryLocked()
		}
	})
}

func (r *receiver) Release(receipts []driver.Receipt) {
	now := time.Now()
	r.settle(receipts, offerOpen, func(q *queue, offset int64) {
		if len(q.released) == 0 {
			q.releasedAt = now
		}
		q.mark(offset, released)
		q.released = append(q.released, offset)
	})
}

func (r *receiver) settle(receipts []driver.Receipt, claimed offerState, mark func(q *queue, offset int64)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.answers += int64(len(receipts))
	var q *queue
	for _, receipt := range receipts {
		if q == nil || q.source != receipt.Source {
			if q = r.sources[receipt.Source]; q == nil {
				r.settleClaimLocked(receipt, claimed)
				continue
			}
			q.touchLocked()
		}
		if offset := int64(receipt.Tag); q.isDelivered(offset) {
			mark(q, offset)
			if !q.stopped { // otherwise it has left the window already
				q.inFlight--
				r.inFlight--
			}
		} else {
			r.settleClaimLocked(receipt, claimed)
		}
	}
	r.refillLocked()
}

// refillLocked uses new room in the window, for offers if the receiver's own messages leave any.
func (r *receiver) refillLocked() {
	if r.deliverLocked(); r.inFlight < r.window {
		for _, m := range r.attending {
			if m.offersOpen || len(m.othersOffer) > 0 {
				wait.Notify(m.claimable)
			}
		}
	}
}

func (r *receiver) SetWindow(n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	toggled := (n == 0) != (r.window == 0)
	r.window = n
	r.refillLocked()
	if !toggled {
		return
	}
	for _, q := range r.sources {
		q.pullLocked()
	}
	if r.mode == driver.Shared {
		if r.idleSince = (time.Time{}); n == 0 {
			r.idleSince = time.Now()
		}
		for _, m := range r.attending {
			wait.Notify(m.changed)
		}
	}
}

func (r *receiver) Rewind(source driver.Source) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if q := r.sources[source]; q != nil {
		q.rewinding = true
		wait.Notify(q.member.dirty)
	}
}

func (r *receiver) Close(ctx context.Context) error {
	r.mu.Lock()
	r.window, r.closing = 0, true
	r.mu.Unlock()
	err := r.workers.Close(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, q := range r.sources { // a private receiver's, on a broker that is away
		q.forgetLocked(false)
	}
	return explain(err, "leaving "+r.what)
}

// deliverLocked fills the window from the waiting messages, each queue in its turn.
func (r *receiver) deliverLocked() {
	for r.inFlight+r.kept < r.window && len(r.ready) > 0 {
		q := r.ready[0]
		n := min(len(q.waiting), max((r.window-r.inFlight-r.kept)/len(r.ready), 1))
		for i := range q.waiting[:n] {
			q.mark(int64(q.waiting[i].Receipt.Tag), delivered)
			q.countLocked(-q.waiting[i].Size())
		}
		if q.wary || len(q.staged) > 0 || int64(q.waiting[0].Receipt.Tag) < q.suspectEnd {
			q.staged = append(q.staged, q.waiting[:n]...)
			q.hurryLocked()
		} else {
			r.batch = append(r.batch, q.waiting[:n]...)
		}
		if q.deliveredEnd = max(q.deliveredEnd, int64(q.waiting[n-1].Receipt.Tag)+1); !q.changed {
			q.touchLocked()
		}
		clear(q.waiting[:n])
		q.waiting = q.waiting[n:]
		q.inFlight += n
		r.inFlight += n
		if r.ready = slices.Delete(r.ready, 0, 1); len(q.waiting) > 0 {
			r.ready = append(r.ready, q)
		}
		q.pullLocked()
	}
	r.unblockLocked()
	if len(r.batch) > 0 {
		r.inbox.Deliver(r.batch)
		clear(r.batch)
		r.batch = r.batch[:0]
	}
}

// queueAtLocked returns nil unless the receiver has taken that queue.
func (r *receiver) queueAtLocked(b *broker, id queueID) *queue {
	if m := r.attending[b]; m != nil {
		return m.queues[id]
	}
	return nil
}
