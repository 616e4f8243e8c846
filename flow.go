package mq

import (
	"fmt"
	"math/bits"
	"slices"
	"time"

	"github.com/mq/mq/driver"
)

// State is what a [Subscription] is doing.
type State int

const (
	// StateRunning means connected and taking messages.
	StateRunning State = iota
	// StatePaused follows [Subscription.Pause].
	StatePaused
	// StateBackingOff means that [WithBackoff] is waiting, or trying one message at a time.
	StateBackingOff
	// StateReconnecting means that the connection is lost.
	StateReconnecting
	// StateDraining means that Shutdown has begun.
	StateDraining
	// StateClosed means that Shutdown has ended.
	StateClosed
	// StateDegraded means running, but with some of the group's messages out of
	// reach, as when one broker of several is down. The log says why.
	StateDegraded
)

// String returns the state in lower case, such as "running".
func (s State) String() string {
	names := [...]string{"running", "paused", "backing off", "reconnecting", "draining", "closed", "degraded"}
	if s < 0 || int(s) >= len(names) {
		return fmt.Sprintf("State(%d)", int(s))
	}
	return names[s]
}

// flow is the part of a subscription that says how much it takes on.
type flow struct {
	paused     bool
	brakeLevel int         // failures that no success has undone
	brakeTimer *time.Timer // set while waiting after one
	extra      int         // held messages that are outside the in-flight limit
	extraBytes int
	headroom   int // what the window allows for them
}

func (s *subscription) State() State {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case isClosed(s.done):
		return StateClosed
	case s.stopping:
		return StateDraining
	case s.session.failure != nil, !s.session.connected, s.session.reconnector != nil && !s.session.reconnector.Connected():
		return StateReconnecting
	case s.paused:
		return StatePaused
	case s.brakeTimer != nil, s.brakeLevel > 0 && s.started+s.ready.Len() > 0:
		return StateBackingOff
	case s.session.degraded != nil:
		return StateDegraded
	}
	return StateRunning
}

func (s *subscription) Pause() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paused = true
	s.rest()
}

func (s *subscription) Resume() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paused = false
	s.rouse()
	nudge(s.wake)
}

func (s *subscription) resting() bool { return s.paused || s.brakeTimer != nil }

// rest lets the other members have what this one will not start for now.
func (s *subscription) rest() {
	if s.mode == driver.Shared {
		for _, l := range slices.Collect(s.session.leases.All()) {
			if l.inSession.Linked() && l.unstarted() {
				s.handBack(l)
			}
		}
	}
	nudge(s.wake)
}

// limit is how many attempts may be without an answer.
func (s *subscription) limit() int {
	switch {
	case s.resting() || s.session.closing:
		return 0
	case s.brakeLevel > 0:
		return 1
	}
	return s.maxInFlight
}

// window is how many messages the broker may lend.
func (s *subscription) window() int {
	limit := s.limit()
	switch {
	case limit == 0:
		return 0
	case s.mode == driver.Ordered:
		limit = s.maxInFlight // or one waiting key would fill it
	}
	return withinWindow(s.client.caps, limit+s.headroom)
}

// hasExtraRoom keeps memory flat however many messages are held. A scan has no
// choice but to hold all that it passes over.
func (s *subscription) hasExtraRoom() bool {
	const most, mostBytes = 4096, 8 << 20
	return s.verbatim || s.extra < max(most, s.maxInFlight) && s.extraBytes < mostBytes
}

// widen counts held messages, and keeps room for them in the window. It moves in
// large steps, since changing the window is costly on some brokers.
func (s *subscription) widen(messages, bytes int) {
	s.extra += messages
	s.extraBytes += bytes
	was := s.headroom
	switch {
	case s.extra == 0:
		s.headroom = 0
	case s.extra > s.headroom+s.maxInFlight/4, s.extra < s.headroom/8:
		s.headroom = 2 * s.extra
	}
	if s.headroom != was {
		nudge(s.wake)
	}
}

// brakeFor applies WithBackoff. Answers that come during a wait belong to
// attempts that started before it, so they do not count.
func (s *subscription) brakeFor(action Action) {
	switch {
	case s.brake.First == 0 || s.brakeTimer != nil || s.stopping:
	case action == ActionFinish && s.brakeLevel > 0:
		s.brakeLevel--
		nudge(s.wake)
	case action == ActionRequeue:
		// Counting on past the longest wait would only slow the recovery.
		s.brakeLevel = min(s.brakeLevel+1, bits.Len64(uint64(s.brake.Max/s.brake.First))+1)
		s.brakeTimer = time.AfterFunc(s.brake.After(s.brakeLevel), func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.brakeTimer = nil
			s.rouse()
			nudge(s.wake)
		})
		s.rest()
	}
}
