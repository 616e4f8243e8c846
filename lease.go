package mq

import (
	"bytes"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/bufpool"
	"github.com/mq/mq/internal/list"
)

// lease is a message that the broker has lent us, from its arrival until it is
// acknowledged, handed back or lost. It is guarded by the subscription's mutex.
type lease struct {
	driver.Delivery
	backup *bufpool.Copy // holds Body, once a handler has been given the driver's

	session                    *session
	received                   time.Time
	arrival                    uint64
	inSession, inQueue, inLane list.Node[lease]
	lane                       *lane
	owed                       bool // it must run although its source is leaving
	tried                      bool // it has had an attempt here
	bodyDropped                bool
	waited                     bool   // it has been held
	suspect                    bool   // it has been redelivered often
	isolated, hasTurn          bool   // as a suspect, it awaits its turn or has it
	setbacks                   int    // failures to copy it
	rejection                  string // why it is to be dead-lettered

	// At most one of these is set. With none, the message waits for a worker.
	attempt *attempt
	hold    *hold
	copy    *Confirmation
}

// hold keeps a message in memory for a time.
type hold struct {
	timer *time.Timer
	// extra says that it is outside the in-flight limit, so that it keeps no
	// other message waiting.
	extra bool
}

var spareLeases = sync.Pool{New: func() any { return new(lease) }}

func newLease(se *session, d *driver.Delivery, now time.Time) *lease {
	l, _ := spareLeases.Get().(*lease)
	l.Delivery, l.session, l.received = *d, se, now
	if s := se.sub; l.Redeliveries >= redeliveriesToSuspect {
		l.suspect = s.mode != driver.Private && !s.verbatim && !isDeadLetterTopic(s.intake.Topic)
	}
	if l.ID == "" {
		l.ID = NewID()
	}
	if l.Timestamp.IsZero() {
		l.Timestamp = now
	}
	return l
}

// recycle is for a lease that has ended without ever being held or copied, so
// that no timer or callback can still refer to it.
func (l *lease) recycle() {
	*l = lease{}
	spareLeases.Put(l)
}

// lendBody returns a body that a handler may keep or change without harm to a retry.
// The backup is made only now, so that there are few and they stay in the cache.
func (l *lease) lendBody() []byte {
	body := l.Body
	if l.backup != nil {
		return bytes.Clone(body)
	}
	l.backup = bufpool.Clone(body)
	l.Body = l.backup.Bytes
	return body
}

func (l *lease) dropBody() {
	if l.backup != nil {
		l.backup.Free()
	}
	l.backup, l.Body, l.bodyDropped = nil, nil, true
}

func (l *lease) unstarted() bool { return l.attempt == nil && l.copy == nil }

// holdUntil calls then, with the mutex held, unless l ends first. A zero time is never.
func (s *subscription) holdUntil(l *lease, until time.Time, extra bool, then func()) {
	l.waited = true
	h := &hold{extra: extra && (l.bodyDropped || s.hasExtraRoom())}
	if l.hold = h; h.extra {
		s.widen(1, len(l.Body))
	}
	if !until.IsZero() {
		h.timer = time.AfterFunc(time.Until(until), func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			if l.hold == h {
				s.unhold(l)
				then()
				s.rouse()
			}
		})
	}
	if l.session.leaving(l.Receipt.Source) {
		l.session.windDown()
	}
}

func (s *subscription) unhold(l *lease) {
	if h := l.hold; h != nil {
		l.hold = nil
		stopTimer(&h.timer)
		if h.extra {
			s.widen(-1, -len(l.Body))
		}
	}
}

// end forgets l, which has no attempt. The broker is told nothing.
func (s *subscription) end(l *lease) {
	if !l.inSession.Linked() {
		return
	}
	s.unhold(l)
	l.inSession.Unlink()
	l.inQueue.Unlink()
	s.clear(l)
	l.dropBody()
	l.copy = nil
	if l.lane != nil {
		l.inLane.Unlink()
		s.advance(l.lane)
	}
	if se := l.session; len(se.acks) == 0 || se.windingDown() {
		nudge(s.wake)
	}
}

func (s *subscription) ack(l *lease) {
	s.end(l)
	l.session.acks = append(l.session.acks, l.Receipt)
}

func (s *subscription) release(l *lease) {
	s.end(l)
	l.session.releases = append(l.session.releases, l.Receipt)
}

// takeAway ends l whatever it is doing. The broker will deliver it again, so a
// copy of it would only be a duplicate.
func (s *subscription) takeAway(l *lease, cause error) {
	if l.attempt != nil {
		l.attempt.revoke(cause)
	}
	if l.copy != nil {
		s.client.publisher.abandon(cause, l.copy)
	}
	s.end(l)
}

// terms are a broker's rules on leases, as times since a message arrived.
type terms struct {
	lease     time.Duration // between renewals, at the most
	runUntil  time.Duration // when a running handler is stopped
	waitUntil time.Duration // when a waiting message is handed back, as it could no longer run for long
	tick      time.Duration // how often these are checked; 0 is never
}

func termsOf(caps driver.Capabilities, handlerTimeout time.Duration) terms {
	t := terms{lease: caps.Lease, tick: caps.Lease / 4}
	if caps.MaxHold > 0 {
		if tick := max(min(caps.MaxHold/20, 5*time.Second), 1); t.tick == 0 || tick < t.tick {
			t.tick = tick
		}
		t.runUntil = caps.MaxHold - min(caps.MaxHold/5, 30*time.Second)
		t.waitUntil = min(caps.MaxHold/2, t.runUntil-handlerTimeout-t.tick)
	}
	return t
}

func (t terms) maxHandlerTime() time.Duration { return max(t.runUntil-2*t.tick, 0) }

var errOutOfTime = fmt.Errorf("%w: the handler ran into the broker's time limit", ErrLeaseLost)

// tend renews leases, and ends those that the broker is about to take back.
func (s *subscription) tend(se *session) {
	var overdue []*attempt
	now := time.Now()

	s.mu.Lock()
	for _, l := range slices.Collect(se.leases.All()) {
		age, limited := now.Sub(l.received), s.terms.runUntil > 0
		switch {
		case !l.inSession.Linked():
		case limited && l.attempt != nil && age >= s.terms.runUntil:
			overdue = append(overdue, l.attempt)
		case limited && l.unstarted() && age >= s.terms.waitUntil:
			s.refresh(l)
		case age >= s.terms.tick:
			se.renew(l)
		}
	}
	s.mu.Unlock()

	if len(overdue) == 0 {
		se.expire(now)
		return
	}
	s.goroutines.Go(func() { // an answer runs the user's retry delay and hooks
		var answers sync.WaitGroup
		for _, a := range overdue {
			answers.Go(func() { a.overrule(errOutOfTime) })
		}
		answers.Wait()
		se.expire(now)
	})
}

// expire gives up the leases of an ordered session that could not renew them in time.
func (se *session) expire(now time.Time) {
	se.sub.mu.Lock()
	defer se.sub.mu.Unlock()
	if !se.renewBy.IsZero() && !now.Before(se.renewBy) {
		se.lose(func(*lease) bool { return true })
	}
}

// refresh hands back a waiting message, to get it again on a new lease. In an
// ordered group, only handing back everything at once keeps the order.
func (s *subscription) refresh(l *lease) {
	se := l.session
	switch {
	case s.mode != driver.Ordered:
		s.handBack(l)
	case !se.renewBy.IsZero() || se.leaving(l.Receipt.Source):
	case se.rewinder != nil:
		se.renewBy = l.received.Add(s.terms.runUntil)
		se.rewinds = append(se.rewinds, l.Receipt.Source)
	default:
		se.renewBy = l.received.Add(s.terms.runUntil)
		se.beginClosing()
	}
}
