package consume

import (
	"bytes"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/bufpool"
	"github.com/mq/mq/internal/list"
	"github.com/mq/mq/internal/publish"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

// lease is a message that the broker has delivered, from its arrival until it is
// acknowledged, handed back or lost. It is guarded by the subscription's mutex.
type lease struct {
	driver.Delivery
	backup *bufpool.Copy // holds Body, once a handler has been given the driver's

	session                   *session
	received                  time.Time
	inSession, inQueue, inKey list.Node[lease]
	keyQueue                  *keyQueue
	tried                     bool // it has had an attempt here
	aside                     bool // it is outside the handlers' window
	waitingBytes              int
	readyAt                   time.Duration
	expiresAt                 time.Time
	bodyDropped               bool
	waited                    bool   // it has been held
	suspect                   bool   // it has been redelivered often
	isolated, hasTurn         bool   // as a suspect, it awaits its turn or has it
	copyFailures              int    // failures to copy it
	rejection                 string // why it is to be dead-lettered

	// At most one of these is set. With none, the message waits for a worker.
	attempt *Attempt
	hold    *hold // it waits for a time
	copy    *publish.Pending
}

type hold struct{ timer *time.Timer }

var spareLeases = sync.Pool{New: func() any { return new(lease) }}

func newLease(se *session, d *driver.Delivery, now time.Time) *lease {
	l, _ := spareLeases.Get().(*lease)
	l.Delivery, l.session, l.received = *d, se, now
	if s := se.sub; l.Redeliveries >= redeliveriesToSuspect {
		l.suspect = s.Mode != driver.Private && !s.Raw && !stored.IsDeadLetterTopic(s.Queue.Topic)
	}
	if len(l.Headers) > 0 {
		l.expiresAt = se.sub.expiryOf(l.Headers)
	}
	if l.ID == "" {
		l.ID = stored.NewID()
	}
	if l.Timestamp.IsZero() {
		l.Timestamp = now
	}
	return l
}

// expiryOf returns zero for a message that does not expire, as none does in the library's own queues.
func (s *Subscription) expiryOf(headers map[string]string) (at time.Time) {
	if text, expires := headers[stored.Expires]; expires && s.Hooks != nil && !stored.IsDeadLetterTopic(s.Queue.Topic) {
		at = stored.ParseTime(text)
	}
	if !s.Responds {
		return at
	}
	if text, asks := headers[stored.RequestDeadline]; asks {
		if deadline := stored.ParseTime(text); at.IsZero() || deadline.Before(at) {
			return deadline
		}
	}
	return at
}

// recycle is for a lease that has ended without ever being held or copied, so
// that no timer or callback can still refer to it.
func (l *lease) recycle() {
	*l = lease{}
	spareLeases.Put(l)
}

// footprint is the memory that l holds.
func (l *lease) footprint() int {
	if l.Native != nil {
		return l.Size() + l.Native.Size() + leaseBytes
	}
	return l.Size() + leaseBytes
}

// handlerBody returns a body that a handler may keep or change without harm to a retry.
// The backup is made only now, so that there are few and they stay in the cache.
func (l *lease) handlerBody() []byte {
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
	l.backup, l.Body, l.Native, l.bodyDropped = nil, nil, nil, true
}

func (l *lease) unstarted() bool { return l.attempt == nil && l.copy == nil }

// holdUntilLocked calls then, with the mutex held, unless l ends first. A zero time is never.
func (s *Subscription) holdUntilLocked(l *lease, until time.Time, then func()) {
	l.waited = true
	h := new(hold)
	if l.hold = h; l.bodyDropped {
		s.countBytesLocked(l, 0)
	} else {
		s.countBytesLocked(l, l.footprint())
	}
	s.setAsideLocked(l, l.bodyDropped || s.Mode == driver.Ordered || s.canHoldAsideLocked())
	if !until.IsZero() {
		h.timer = time.AfterFunc(time.Until(until), func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			if l.hold == h {
				s.advanceClockLocked()
				s.unholdLocked(l)
				then()
				s.wakeWorkerLocked()
			}
		})
	}
	if l.session.leavingLocked(l.Receipt.Source) {
		s.handBackLocked(l)
	}
}

func (s *Subscription) unholdLocked(l *lease) {
	if h := l.hold; h != nil {
		l.hold = nil
		wait.StopTimer(&h.timer)
		s.setAsideLocked(l, false)
	}
}

// endLocked forgets l, which has no attempt. The broker is told nothing.
func (s *Subscription) endLocked(l *lease) {
	if !l.inSession.Linked() {
		return
	}
	s.unholdLocked(l)
	l.inSession.Unlink()
	l.inQueue.Unlink()
	s.clearSuspectLocked(l)
	s.setAsideLocked(l, false)
	s.countBytesLocked(l, 0)
	l.dropBody()
	l.copy = nil
	s.leaveKeyLocked(l)
	if se := l.session; len(se.acks) == 0 || se.windingDownLocked() {
		wait.Notify(s.wake)
	}
}

func (s *Subscription) ackLocked(l *lease) {
	s.endLocked(l)
	l.session.acks = append(l.session.acks, l.Receipt)
}

func (s *Subscription) releaseLocked(l *lease) {
	s.endLocked(l)
	l.session.releases = append(l.session.releases, l.Receipt)
}

// takeAwayLocked ends l whatever it is doing. The broker will deliver it again, so a
// copy of it would only be a duplicate.
func (s *Subscription) takeAwayLocked(l *lease, cause error) {
	if l.attempt != nil {
		l.attempt.revokeLocked(cause)
	}
	if l.copy != nil {
		s.broker.Copier.Abandon(cause, l.copy)
	}
	s.endLocked(l)
}

// leaseLimits are a broker's rules on leases, as times since a message arrived.
type leaseLimits struct {
	lease     time.Duration // between renewals, at the most
	runUntil  time.Duration // when a running handler is stopped
	waitUntil time.Duration // when a waiting message is handed back, as it could no longer run for long
	tick      time.Duration // how often these are checked; 0 is never
}

func limitsOf(caps driver.Capabilities, handlerTimeout time.Duration) leaseLimits {
	t := leaseLimits{lease: caps.Lease, tick: caps.Lease / 4}
	if caps.MaxHold > 0 {
		if tick := max(min(caps.MaxHold/20, 5*time.Second), 1); t.tick == 0 || tick < t.tick {
			t.tick = tick
		}
		t.runUntil = caps.MaxHold - min(caps.MaxHold/5, 30*time.Second)
		t.waitUntil = min(caps.MaxHold/2, t.runUntil-handlerTimeout-t.tick)
	}
	return t
}

// MaxHandlerTime is the longest handler timeout that a broker can hold; 0 is unlimited.
func MaxHandlerTime(caps driver.Capabilities) time.Duration {
	t := limitsOf(caps, 0)
	return max(t.runUntil-2*t.tick, 0)
}

var errOutOfTime = fmt.Errorf("%w: the handler ran into the broker's time limit", ErrLeaseLost)

// renewLeases renews leases, and ends those that the broker is about to take back.
func (s *Subscription) renewLeases(se *session) {
	var overdue []*Attempt
	now := time.Now()

	s.mu.Lock()
	for _, l := range slices.Collect(se.leases.All()) {
		age, limited := now.Sub(l.received), s.limits.runUntil > 0
		switch {
		case !l.inSession.Linked():
		case limited && l.attempt != nil && age >= s.limits.runUntil:
			overdue = append(overdue, l.attempt)
		case limited && l.unstarted() && age >= s.limits.waitUntil:
			s.refreshLocked(l)
		case age >= s.limits.tick:
			se.renewLocked(l)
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
		se.loseLocked(func(*lease) bool { return true })
	}
}

// refreshLocked hands back a waiting message, to get it again on a new lease.
func (s *Subscription) refreshLocked(l *lease) {
	se := l.session
	if s.Mode != driver.Ordered {
		s.handBackLocked(l)
	} else if se.renewBy.IsZero() && !se.leavingLocked(l.Receipt.Source) {
		se.renewBy = l.received.Add(s.limits.runUntil)
		se.rewindLocked(l.Receipt.Source)
	}
}
