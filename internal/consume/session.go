package consume

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/list"
	"github.com/mq/mq/internal/wait"
)

// session is the life of one driver.Receiver. It is that receiver's Inbox, and
// gathers the answers that go back to it.
type session struct {
	sub *Subscription

	calls    sync.Mutex // makes the receiver's calls one at a time; taken before the subscription's
	receiver driver.Receiver
	window   int // as the receiver was last told
	sent     answers

	// The rest is guarded by the subscription's mutex.
	answers
	deferrer       driver.Deferrer
	reconnector    driver.Reconnector
	rewinder       driver.Rewinder
	addressable    bool
	connected      bool
	leases         list.List[lease]
	withdrawals    map[driver.Source]chan struct{}
	rewinding      map[driver.Source]bool // asked for, and not withdrawn yet
	expiring       map[driver.Source]int  // messages that are being reported
	losing         bool                   // leases are being taken away
	closing        bool
	renewBy        time.Time // when an ordered session that needs new leases stops waiting for handlers
	degraded       error
	earlierFailure error // of the session before, until this one is connected
	failure        error
	over           bool // the last answers have been flushed
}

// answers wait for the next flush.
type answers struct {
	acks, releases, renewals []driver.Receipt
	deferrals                []deferral
	rewinds                  []driver.Source
}

type deferral struct {
	receipt driver.Receipt
	until   time.Time
}

// Deliver implements driver.Inbox.
func (se *session) Deliver(batch []driver.Delivery) {
	s, now := se.sub, time.Now()
	leases := make([]*lease, 0, 32) // on the stack
	for i := range batch {
		leases = append(leases, newLease(se, &batch[i], now))
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if se.failure != nil || se.over {
		return // closing the receiver hands them back
	}
	s.advanceClockLocked()
	for _, l := range leases {
		se.leases.Push(&l.inSession, l)
		s.admitLocked(l, now)
	}
	if s.fitting == 0 {
		s.fitSizesLocked()
		wait.Notify(s.wake)
	}
	s.scheduleReviewLocked()
	s.wakeWorkerLocked()
}

// Withdraw implements driver.Inbox.
func (se *session) Withdraw(source driver.Source) <-chan struct{} {
	s := se.sub
	s.mu.Lock()
	defer s.mu.Unlock()
	if se.over {
		settled := make(chan struct{})
		close(settled)
		return settled
	}
	settled := se.withdrawals[source]
	if settled == nil {
		settled = make(chan struct{})
		if se.withdrawals == nil {
			se.withdrawals = map[driver.Source]chan struct{}{}
		}
		se.withdrawals[source] = settled
	}
	se.windDownLocked()
	return settled
}

// Lost implements driver.Inbox.
func (se *session) Lost(source driver.Source) {
	se.sub.mu.Lock()
	defer se.sub.mu.Unlock()
	se.loseLocked(func(l *lease) bool { return l.Receipt.Source == source })
	delete(se.rewinding, source)
	se.renewBy = time.Time{}
}

// Degraded implements driver.Inbox.
func (se *session) Degraded(cause error) {
	s := se.sub
	s.mu.Lock()
	defer s.mu.Unlock()
	if !se.over && se.failure == nil {
		se.setDegradedLocked(cause)
	}
}

// setDegradedLocked tells the log and the hooks of a change.
func (se *session) setDegradedLocked(cause error) {
	s, changed := se.sub, (cause == nil) != (se.degraded == nil)
	if se.degraded = cause; !changed {
		return
	}
	earlier, told, ended := s.told, make(chan struct{}), se.over
	s.told = told
	s.goroutines.Go(func() {
		defer close(told)
		if earlier != nil {
			<-earlier
		}
		if cause != nil {
			s.log.Warn("mq: some of the group's messages are out of reach", "error", cause)
		} else if !ended {
			s.log.Info("mq: all of the group's messages are within reach again")
		}
		if s.Hooks != nil {
			s.Hooks.Degraded(cause)
		}
	})
}

// Fail implements driver.Inbox.
func (se *session) Fail(err error) {
	se.sub.mu.Lock()
	defer se.sub.mu.Unlock()
	se.failure = cmp.Or(se.failure, err, errors.New("the driver gave no reason"))
	se.loseLocked(func(*lease) bool { return true })
	se.over = true
	se.setDegradedLocked(nil)
}

// loseLocked forgets leases that the broker has taken back.
func (se *session) loseLocked(matches func(*lease) bool) {
	s := se.sub
	se.losing = true
	for _, l := range slices.Collect(se.leases.All()) {
		if matches(l) {
			s.rememberLocked(l)
			s.takeAwayLocked(l, ErrLeaseLost)
		}
	}
	se.losing = false
	for _, q := range s.keys {
		s.advanceKeyLocked(q)
	}
	wait.Notify(s.wake)
}

// rewindLocked has an ordered source delivered afresh, since only handing back all of
// it at once keeps the order.
func (se *session) rewindLocked(source driver.Source) {
	switch {
	case se.rewinder == nil:
		se.beginClosingLocked()
	case !se.rewinding[source] && !se.leavingLocked(source):
		if se.rewinding == nil {
			se.rewinding = map[driver.Source]bool{}
		}
		se.rewinding[source], se.rewinds = true, append(se.rewinds, source)
		wait.Notify(se.sub.wake)
	}
}

func (se *session) beginClosingLocked() {
	se.closing = true
	se.windDownLocked()
}

// windingDownLocked reports whether anything waits for leases to end.
func (se *session) windingDownLocked() bool { return se.closing || len(se.withdrawals) > 0 }

// leavingLocked reports whether a source is being given up.
func (se *session) leavingLocked(source driver.Source) bool {
	return se.closing || len(se.withdrawals) > 0 && se.withdrawals[source] != nil
}

// busyLocked reports whether a matching source has an unsettled message or a running handler.
func (se *session) busyLocked(matches func(driver.Source) bool) bool {
	for l := range se.leases.All() {
		if matches(l.Receipt.Source) {
			return true
		}
	}
	if se.sub.draining.Err() != nil {
		return false
	}
	for source := range se.expiring {
		if matches(source) {
			return true
		}
	}
	for a := range se.sub.attempts.All() {
		// One that has lost its message might never return, and must not hold up the rest.
		if a.session == se && matches(a.source) && !errors.Is(a.cause, ErrLeaseLost) {
			return true
		}
	}
	return false
}

func (se *session) renewLocked(l *lease) {
	if se.sub.limits.lease > 0 {
		se.renewals = append(se.renewals, l.Receipt)
		wait.Notify(se.sub.wake)
	}
}

// flush passes on the answers gathered so far. It reports whether the session is
// over, and if so whether by a failure.
func (se *session) flush() (over bool, failure error) {
	s := se.sub
	se.calls.Lock()
	defer se.calls.Unlock()

	s.mu.Lock()
	out := se.answers
	se.answers, se.sent = answers{se.sent.acks[:0], se.sent.releases[:0], se.sent.renewals[:0], se.sent.deferrals[:0], nil}, out
	window, failure := s.windowLocked(), se.failure
	over = se.over || failure != nil || se.closing && !se.busyLocked(func(driver.Source) bool { return true })
	if se.over = over; over {
		se.setDegradedLocked(nil)
	}
	var withdrawn []chan struct{}
	for source, settled := range se.withdrawals {
		if over || !se.busyLocked(func(other driver.Source) bool { return other == source }) {
			withdrawn = append(withdrawn, settled)
			delete(se.withdrawals, source)
			delete(se.rewinding, source)
			se.renewBy = time.Time{}
		}
	}
	s.mu.Unlock()

	if failure == nil && se.receiver != nil {
		se.send(window, out)
	}
	for _, settled := range withdrawn {
		close(settled)
	}
	return over, failure
}

func (se *session) send(window int, out answers) {
	// The window goes first, or what is released would come straight back.
	if window != se.window {
		se.window = window
		se.receiver.SetWindow(window)
	}
	if extender, ok := se.receiver.(driver.Extender); ok && len(out.renewals) > 0 {
		extender.Extend(out.renewals)
	}
	if len(out.acks) > 0 {
		se.receiver.Ack(out.acks)
	}
	if len(out.releases) > 0 {
		se.receiver.Release(out.releases)
	}
	for _, d := range out.deferrals {
		se.deferrer.Defer(d.receipt, d.until)
	}
	for _, source := range out.rewinds {
		se.rewinder.Rewind(source)
	}
}
