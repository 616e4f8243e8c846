package mq

import (
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
)

// setbackDelay spaces out the tries on a message that cannot be copied or read.
var setbackDelay = backoff.Policy{First: time.Second, Max: time.Minute}

// admit decides what becomes of a message that has just arrived.
func (s *subscription) admit(l *lease, now time.Time) {
	switch {
	case l.session.leaving(l.Receipt.Source), s.mode == driver.Shared && s.resting():
		s.handBack(l)
	case l.Unreadable != nil:
		s.leaveUnread(l)
	case s.verbatim:
		s.enqueue(l)
	case s.tags != nil && !slices.Contains(s.tags, l.Tag):
		s.ack(l)
	case s.recall(l):
		s.joinLane(l)
		s.resume(l)
	case l.DueAt.After(now):
		s.postpone(l, now)
	default:
		s.enqueue(l)
	}
}

// resume goes on with a message that has waited here, or come back to this member.
func (s *subscription) resume(l *lease) {
	switch now := time.Now(); {
	case l.rejection != "":
		s.bury(l, l.rejection)
	case !l.DueAt.After(now):
		s.enqueue(l)
	case s.retriesInPlace():
		s.waitHere(l, l.DueAt)
	default:
		s.postpone(l, now)
	}
}

// postpone deals with a message that has come before it is due: after a broker's
// restart, past its longest delay, or from a publisher whose clock is ahead.
func (s *subscription) postpone(l *lease, now time.Time) {
	se := l.session
	soon := l.DueAt.Sub(now) <= max(time.Second, s.client.caps.DelayMargin)
	canDefer := se.deferrer != nil && s.mode != driver.Ordered && (l.Redeliveries < redeliveriesToCopy || s.mode == driver.Private)
	switch {
	case soon, s.mode == driver.Private && !canDefer:
		s.holdUntil(l, l.DueAt, true, func() {
			// A timer and the wall clock can drift apart.
			if now := time.Now(); l.DueAt.After(now) {
				s.postpone(l, now)
			} else {
				s.enqueue(l)
			}
		})
	case canDefer:
		s.deferTo(l, l.DueAt)
	default:
		s.copyBack(l)
	}
}

func (s *subscription) deferTo(l *lease, until time.Time) {
	s.remember(l)
	s.end(l)
	l.session.deferrals = append(l.session.deferrals, deferral{l.Receipt, until})
}

// leaveUnread keeps a message in a newer format in the broker, for a member that
// has been upgraded.
func (s *subscription) leaveUnread(l *lease) {
	s.logAside("mq: message left in the broker: a newer release of mq stored it", l, l.Unreadable)
	until := time.Now().Add(setbackDelay.After(l.Redeliveries + 1))
	switch {
	case s.mode == driver.Ordered, s.verbatim:
		s.holdUntil(l, time.Time{}, true, nil)
	case l.session.deferrer != nil:
		s.deferTo(l, until.Add(s.client.caps.DelayMargin))
	default:
		s.holdUntil(l, until, true, func() { s.release(l) })
	}
}

// handBack returns an unstarted message to the group, at no cost in attempts.
func (s *subscription) handBack(l *lease) {
	s.remember(l)
	se := l.session
	switch {
	case s.mode == driver.Ordered, se.withdrawals[l.Receipt.Source] != nil:
		s.end(l) // the driver returns it with the rest of its source
	case s.mode == driver.Shared && l.Redeliveries >= redeliveriesToCopy && l.setbacks == 0 &&
		l.Unreadable == nil && !s.verbatim && !isDeadLetterTopic(s.intake.Topic):
		s.copyBack(l)
	default:
		s.release(l)
	}
}

// windDown hands back the unstarted messages of the sources that are leaving.
//
// Where the broker keeps only a position, handing back a message replays all that
// follow it. An ordered group cannot get round that with a copy, so it still runs
// those that precede one it has started, unless a retry holds them up.
func (se *session) windDown() {
	s := se.sub
	catchUp := s.mode == driver.Ordered && s.client.caps.Log
	stuck := map[driver.Source]bool{}
	for _, l := range slices.Collect(se.leases.All()) {
		source := l.Receipt.Source
		if !l.inSession.Linked() || !l.unstarted() || !se.leaving(source) {
			continue
		}
		owed := catchUp && !stuck[source] && l.arrival < se.frontier[source]
		switch {
		case owed && l.hold == nil && (l.lane == nil || l.lane.leases.Front().Receipt.Source == source):
			s.owe(l)
		case owed && l.hold != nil && !l.tried && !l.suspect && l.setbacks == 0 && l.Unreadable == nil:
			s.copyBack(l) // it is merely early, and order does not cover delayed messages
		default:
			stuck[source] = true
			s.handBack(l)
		}
	}
	s.rouse()
	nudge(s.wake)
}

// logAside logs an error about l without holding up the caller, who has the mutex.
func (s *subscription) logAside(what string, l *lease, err error) {
	id, attempts := l.ID, l.Attempts
	s.goroutines.Go(func() { s.log.Error(what, "id", id, "attempts", attempts, "error", err) })
}
