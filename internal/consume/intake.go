package consume

import (
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

// copyBackoff spaces out the tries on a message that cannot be copied or read.
var copyBackoff = backoff.Policy{First: time.Second, Max: time.Minute}

// admitLocked decides what becomes of a message that has just arrived.
func (s *Subscription) admitLocked(l *lease, now time.Time) {
	switch se, source := l.session, l.Receipt.Source; {
	case se.leavingLocked(source), se.rewinding[source], s.Mode == driver.Shared && s.restingLocked():
		s.handBackLocked(l)
	case s.overflowsLocked(l):
		if s.handBackLocked(l); s.Mode == driver.Ordered {
			se.rewindLocked(source)
		}
	case l.Unreadable != nil:
		if s.Mode != driver.Ordered || s.Raw || s.joinKeyLocked(l) {
			s.leaveUnreadLocked(l)
		}
	case s.Raw:
		s.enqueueLocked(l)
	case s.Tags != nil && !slices.Contains(s.Tags, l.Tag):
		s.ackLocked(l)
	case s.recallLocked(l):
		if s.joinKeyLocked(l) {
			s.resumeLocked(l)
		}
	case s.dropIfExpiredLocked(l):
	case l.DueAt.After(now):
		s.postponeLocked(l, now)
	default:
		s.enqueueLocked(l)
	}
}

// resumeLocked goes on with a message that has waited here, or come back to this member.
func (s *Subscription) resumeLocked(l *lease) {
	switch now := time.Now(); {
	case l.Unreadable != nil:
		s.leaveUnreadLocked(l)
	case l.rejection != "":
		s.deadLetterLocked(l, l.rejection)
	case s.Raw, !l.DueAt.After(now):
		s.enqueueLocked(l)
	case s.retriesInPlace():
		s.waitHereLocked(l, l.DueAt)
	default:
		s.postponeLocked(l, now)
	}
}

// dropIfExpiredLocked finishes a message that is too late to start, or will be when it is due.
func (s *Subscription) dropIfExpiredLocked(l *lease) bool {
	if l.expiresAt.IsZero() || l.expiresAt.After(time.Now()) && l.expiresAt.After(l.DueAt) {
		return false
	}
	// It keeps its place in the window until it is reported, or a backlog would outrun the log.
	id, expiresAt, se, receipt := l.ID, l.expiresAt, l.session, l.Receipt
	se.expiring[receipt.Source]++
	s.goroutines.Go(func() {
		defer se.ackExpired(receipt)
		s.log.Warn("mq: message expired", "id", id, "expires_at", expiresAt)
		s.Hooks.Expired()
	})
	s.endLocked(l)
	return true
}

func (se *session) ackExpired(receipt driver.Receipt) {
	se.sub.mu.Lock()
	defer se.sub.mu.Unlock()
	if se.expiring[receipt.Source]--; se.expiring[receipt.Source] == 0 {
		delete(se.expiring, receipt.Source)
	}
	se.acks = append(se.acks, receipt)
	wait.Notify(se.sub.wake)
}

// postponeLocked deals with a message that has come before it is due: after a broker's
// restart, past its longest delay, or from a publisher whose clock is ahead.
func (s *Subscription) postponeLocked(l *lease, now time.Time) {
	se := l.session
	soon := l.DueAt.Sub(now) <= max(time.Second, s.broker.Caps.DelayMargin)
	canDefer := se.deferrer != nil && s.Mode != driver.Ordered && (l.Redeliveries < redeliveriesToCopy || s.Mode == driver.Private)
	switch {
	case soon, s.Mode == driver.Private && !canDefer:
		s.holdUntilLocked(l, l.DueAt, func() {
			// A timer and the wall clock can drift apart.
			if now := time.Now(); l.DueAt.After(now) {
				s.postponeLocked(l, now)
			} else {
				s.enqueueLocked(l)
			}
		})
	case canDefer:
		s.deferToLocked(l, l.DueAt)
	default:
		s.copyBackLocked(l)
	}
}

func (s *Subscription) deferToLocked(l *lease, until time.Time) {
	s.rememberLocked(l)
	s.endLocked(l)
	l.session.deferrals = append(l.session.deferrals, deferral{l.Receipt, until})
}

// leaveUnreadLocked keeps a message in a newer format in the broker, for a member that
// has been upgraded.
func (s *Subscription) leaveUnreadLocked(l *lease) {
	s.logErrorLocked("mq: message left in the broker: a newer release of mq stored it", l, l.Unreadable)
	until := time.Now().Add(copyBackoff.After(l.Redeliveries + 1))
	switch {
	case s.Mode == driver.Ordered, s.Raw:
		s.holdUntilLocked(l, time.Time{}, nil)
	case l.session.deferrer != nil:
		s.deferToLocked(l, until.Add(s.broker.Caps.DelayMargin))
	default:
		s.holdUntilLocked(l, until, func() { s.releaseLocked(l) })
	}
}

// handBackLocked returns an unstarted message to the group, at no cost in attempts.
func (s *Subscription) handBackLocked(l *lease) {
	s.rememberLocked(l)
	se := l.session
	switch {
	case s.Mode == driver.Ordered, se.withdrawals[l.Receipt.Source] != nil:
		s.endLocked(l) // the driver returns it with the rest of its source
	case s.needsNewCount(l):
		s.copyBackLocked(l)
	default:
		s.releaseLocked(l)
	}
}

// needsNewCount reports whether l is to go back as a copy, lest clean hand-backs add up
// to the count of a message that kills its process.
func (s *Subscription) needsNewCount(l *lease) bool {
	return l.Redeliveries >= redeliveriesToCopy && s.Mode == driver.Shared && l.copyFailures == 0 &&
		l.Unreadable == nil && !l.bodyDropped && !stored.IsDeadLetterTopic(s.Queue.Topic)
}

// windDownLocked hands back the unstarted messages of the sources that are leaving.
func (se *session) windDownLocked() {
	s := se.sub
	for _, l := range slices.Collect(se.leases.All()) {
		if l.inSession.Linked() && l.unstarted() && se.leavingLocked(l.Receipt.Source) {
			s.handBackLocked(l)
		}
	}
	s.wakeWorkerLocked()
	wait.Notify(s.wake)
}

// logErrorLocked logs an error about l without holding up the caller, who has the mutex.
func (s *Subscription) logErrorLocked(what string, l *lease, err error) {
	id, attempts := l.ID, l.Attempts
	s.goroutines.Go(func() { s.log.Error(what, "id", id, "attempts", attempts, "error", err) })
}
