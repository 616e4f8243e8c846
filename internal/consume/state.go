package consume

import (
	"cmp"
	"math/bits"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/wait"
)

// State is what a subscription is doing. Package mq has the same values.
type State int

// The states.
const (
	Running State = iota
	Paused
	BackingOff
	Reconnecting
	Draining
	Closed
	Degraded
)

// pauses is the part of a subscription that stops it, or slows it after failures.
type pauses struct {
	paused       bool
	backoffLevel int         // failures that no success has undone
	backoffTimer *time.Timer // set while waiting after one
}

// State says what the subscription is doing now.
func (s *Subscription) State() State {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case wait.Closed(s.done):
		return Closed
	case s.stopping:
		return Draining
	case s.session.failure != nil, !s.session.connected, s.session.reconnector != nil && !s.session.reconnector.Connected():
		return Reconnecting
	case s.paused:
		return Paused
	case s.backoffTimer != nil, s.backoffLevel > 0 && s.started+s.ready.Len() > 0:
		return BackingOff
	case s.session.degraded != nil:
		return Degraded
	}
	return Running
}

// Cause says why the subscription is reconnecting or degraded, if that is known.
func (s *Subscription) Cause() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return cmp.Or(s.session.failure, s.session.degraded, s.session.earlierFailure)
}

// Pause starts no more handlers.
func (s *Subscription) Pause() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paused = true
	s.restLocked()
}

// Resume undoes Pause.
func (s *Subscription) Resume() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paused = false
	s.wakeWorkerLocked()
	wait.Notify(s.wake)
}

func (s *Subscription) restingLocked() bool { return s.paused || s.backoffTimer != nil }

// restLocked lets the other members have what this one will not start for now.
func (s *Subscription) restLocked() {
	if s.Mode == driver.Shared {
		for _, l := range slices.Collect(s.session.leases.All()) {
			if l.inSession.Linked() && l.unstarted() {
				s.handBackLocked(l)
			}
		}
	}
	wait.Notify(s.wake)
}

// startLimitLocked is how many attempts may be without an answer.
func (s *Subscription) startLimitLocked() int {
	switch {
	case s.restingLocked() || s.session.closing:
		return 0
	case s.backoffLevel > 0:
		return 1
	}
	return s.MaxInFlight
}

// backOffLocked applies WithBackoff. Answers that come during a wait belong to
// attempts that started before it, so they do not count.
func (s *Subscription) backOffLocked(action Action) {
	switch {
	case s.Backoff.First == 0 || s.backoffTimer != nil || s.stopping:
	case action == Finish && s.backoffLevel > 0:
		s.backoffLevel--
		wait.Notify(s.wake)
	case action == Requeue:
		// Counting on past the longest wait would only slow the recovery.
		s.backoffLevel = min(s.backoffLevel+1, bits.Len64(uint64(s.Backoff.Max/s.Backoff.First))+1)
		s.backoffTimer = time.AfterFunc(s.Backoff.After(s.backoffLevel), func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.backoffTimer = nil
			s.wakeWorkerLocked()
			wait.Notify(s.wake)
		})
		s.restLocked()
	}
}
