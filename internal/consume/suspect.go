package consume

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/wait"
)

// A crash raises the redelivery count of every message that the process held, so a
// high count does not tell which of them kills. Suspects therefore run one at a time,
// in random order. Among n that kill, an innocent goes first once in n+1 lives, and
// is then finished: by crashesPerSuspect × n lives, only the guilty are left.
const (
	// From here on, waiting and handing back go by copy, which restarts the
	// count, so that only crashes take it further.
	redeliveriesToCopy    = 10
	redeliveriesToSuspect = 20
	redeliveriesToReject  = 100
	crashesPerSuspect     = 20

	// A suspect asks for its turn at random within turnSpread, after turnGap. That
	// lets the others arrive, and an answer reach the broker before the next crash.
	turnGap    = 20 * time.Millisecond
	turnSpread = 250 * time.Millisecond

	// longestQuarantine is how long suspects keep other messages from starting, lest
	// one that hangs stop the subscription.
	longestQuarantine = 30 * time.Second
)

// suspects is shared by a client's subscriptions, as a crash ends them all.
type suspects struct {
	waiting atomic.Int64
	running atomic.Bool
}

// quarantine is the part of a subscription that runs its suspects alone.
type quarantine struct {
	suspects        int         // waiting for a turn, or running
	turn            *lease      // the one that may start
	quarantineTimer *time.Timer // set while nothing else starts
	culpritFound    bool
	turnKey         *keyQueue // keeps the turn for its next suspects, who could not compete
}

// awaitTurnLocked holds a suspect that could otherwise start.
func (s *Subscription) awaitTurnLocked(l *lease) {
	if !l.isolated {
		if l.isolated = true; l.keyQueue != nil {
			l.keyQueue.isolated++
		}
		s.broker.suspects.waiting.Add(1)
		if s.suspects++; s.suspects == 1 {
			s.quarantineTimer = time.AfterFunc(longestQuarantine, func() {
				s.mu.Lock()
				defer s.mu.Unlock()
				s.quarantineTimer = nil
				s.wakeWorkerLocked()
			})
		}
	}
	s.holdUntilLocked(l, time.Now().Add(turnGap+rand.N(turnSpread)), func() { s.takeTurnLocked(l) })
}

func (s *Subscription) takeTurnLocked(l *lease) {
	all := &s.broker.suspects
	workerFree := s.started < s.startLimitLocked() && (s.idle > 0 || s.workers < s.Concurrency)
	switch enough := max(redeliveriesToReject, redeliveriesToSuspect+crashesPerSuspect*int(all.waiting.Load())); {
	case s.turnKey != nil && s.turnKey != l.keyQueue && s.turnKey.isolated > 0:
		s.awaitTurnLocked(l)
	case l.Redeliveries >= enough && !s.culpritFound && (s.turnKey == nil || s.turnKey != l.keyQueue):
		// Those behind it share its count, and have had no turn. A copy starts theirs
		// again, and in an ordered group the driver does so for the next process.
		if s.culpritFound = s.Mode == driver.Ordered; !s.culpritFound && l.keyQueue != nil {
			for _, behind := range slices.Collect(l.keyQueue.waiting.All()) {
				s.handBackLocked(behind)
			}
		}
		s.clearSuspectLocked(l)
		s.rejectUnrunLocked(l)
	case workerFree && all.running.CompareAndSwap(false, true):
		l.hasTurn, s.turn, s.turnKey = true, l, l.keyQueue
	default:
		s.awaitTurnLocked(l)
	}
}

// clearSuspectLocked ends the suspicion on l, which has been answered or is leaving.
func (s *Subscription) clearSuspectLocked(l *lease) {
	if !l.isolated {
		return
	}
	all := &s.broker.suspects
	if l.hasTurn {
		s.turn = nil
		time.AfterFunc(turnGap, func() { all.running.Store(false) })
	}
	l.suspect, l.isolated, l.hasTurn = false, false, false
	if all.waiting.Add(-1); l.keyQueue != nil {
		l.keyQueue.isolated--
	}
	if s.suspects--; s.suspects == 0 {
		wait.StopTimer(&s.quarantineTimer)
		s.wakeWorkerLocked()
	}
}

// rejectUnrunLocked dead-letters a message that no handler has lived to answer.
func (s *Subscription) rejectUnrunLocked(l *lease) {
	r := Outcome{Action: Reject, Err: fmt.Errorf("delivered %d times with no answer; it may be crashing the process", l.Redeliveries)}
	if id, attempts := l.ID, l.Attempts; s.Hooks != nil {
		s.goroutines.Go(func() { s.report(id, attempts, r) })
	}
	s.deadLetterLocked(l, r.Err.Error())
}
