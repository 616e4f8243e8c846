package consume

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/wait"
)

const (
	// defaultMaxWindow is past where any broker gains from a larger window.
	defaultMaxWindow = 2048

	// The window is sized for plannedBytes of waiting messages. Past maxWaitingBytes,
	// which leaves 8 MiB of 32 to the driver, arrivals go back.
	plannedBytes    = 20 << 20
	maxWaitingBytes = 24 << 20
	leaseBytes      = 512 // what a message takes beside its content

	// Messages that are held for a time stay outside the window up to these bounds.
	maxHeld, maxHeldBytes = 4096, 8 << 20

	// settleTime is how long after a cut of the window messages may still come for the old one.
	settleTime = time.Second
)

// flow is the part of a subscription that sizes its window. That is the handlers'
// slots, the prefetch, and headroom for the messages that are set aside because they
// wait for their time or their key, all cut to the number that fits in memory.
type flow struct {
	prefetch     prefetch
	answersLater bool // a handler has returned with its message unanswered
	limitedSlots int  // how many a limiter has let run at once

	aside, peakAside, headroom int
	bodiless                   int // of those aside
	overflowWindow             int // what was held when memory last overflowed
	waitingBytes               int
	fitting                    int // how many waiting messages fit in memory; 0 before the first

	// Times are since epoch, which spares reading the wall clock.
	epoch                    time.Time
	clock, reviewed          time.Duration
	shedUntil, overflowUntil time.Duration
	busySince                time.Duration // summed over the attempts, since the review
	finishedSince            int
	arrivedSince, bytesSince int
	reviewTimer              *time.Timer
}

// slotsLocked is how many attempts can be under way at once.
func (s *Subscription) slotsLocked() int {
	slots := s.MaxInFlight
	if !s.answersLater {
		slots = min(slots, s.Concurrency*max(s.BatchSize, 1))
	}
	return slots
}

// handlersWindowLocked is the part of the window that is for the handlers.
func (s *Subscription) handlersWindowLocked() int {
	slots := s.slotsLocked()
	if s.Limiter != nil {
		slots = min(slots, max(s.limitedSlots, 1))
	}
	return min(slots+s.prefetch.size, s.maxWindow)
}

// windowLocked is how many messages the broker may deliver.
func (s *Subscription) windowLocked() int {
	window := s.handlersWindowLocked()
	switch {
	case s.startLimitLocked() == 0:
		return 0
	case s.backoffLevel > 0 && s.Mode != driver.Ordered:
		window = 1
	}
	// Messages that run are not waiting. Counting them only where it matters, and the
	// bodiless in steps, keeps the window still.
	fitting := s.fitting + s.bodiless - s.bodiless%max(s.fitting/8, 1)
	if s.fitting == 0 || s.keyLimit == 0 && s.BatchSize == 0 && !s.answersLater {
		fitting += s.Concurrency
	} else if s.fitting < 2*s.slotsLocked() {
		fitting += s.started
	}
	if s.clock < s.overflowUntil { // or what has just gone back would come straight again
		fitting = min(fitting, s.overflowWindow)
	}
	return WithinWindow(s.broker.Caps, min(window+s.headroomLocked(window), fitting, cmp.Or(s.MaxLeases, fitting)))
}

// headroomLocked keeps three quarters of their window for the handlers, at least.
func (s *Subscription) headroomLocked(window int) int {
	if s.aside > s.headroom+window/4 {
		s.headroom = 2 * s.aside
	}
	return s.headroom
}

// advanceClockLocked is due before the number of attempts changes.
func (s *Subscription) advanceClockLocked() {
	now := time.Since(s.epoch)
	s.busySince += time.Duration(s.attempts.Len()) * (now - s.clock)
	s.clock = now
}

// finishedLocked counts an attempt that is over. A window's worth of them is reason
// to review it early, so that it grows with each round trip.
func (s *Subscription) finishedLocked() {
	s.finishedSince++
	if window := s.handlersWindowLocked(); s.clock-s.reviewed >= reviewEvery || s.finishedSince >= window && window < s.maxWindow {
		s.reviewLocked()
	}
}

func (s *Subscription) reviewLocked() {
	was := s.windowLocked()
	now := sample{
		elapsed: s.clock - s.reviewed, busy: s.busySince, finished: s.finishedSince,
		slots: s.slotsLocked(), limited: s.Limiter != nil, roundTrip: time.Duration(s.broker.roundTrip.Load()),
	}
	if next := s.ready.Front(); next != nil && !s.restingLocked() {
		now.waited = s.clock - next.readyAt
	}
	overdue := s.prefetch.review(now)
	s.prefetch.size = min(s.prefetch.size, s.maxWindow)
	if overdue && s.Mode == driver.Shared && !s.Raw || s.peakAside <= s.headroom/8 && now.elapsed >= reviewEvery {
		s.headroom = s.aside
	}
	if running := s.attempts.Len() + s.tokens; running >= s.limitedSlots {
		s.limitedSlots = min(2*running, now.slots)
	} else if overdue {
		s.limitedSlots = max(running+1, min(s.limitedSlots, 2))
	}
	s.fitSizesLocked()
	s.reviewed, s.busySince, s.finishedSince, s.peakAside = s.clock, 0, 0, s.aside

	window := s.windowLocked()
	if window != was {
		wait.Notify(s.wake)
	}
	if window < was {
		s.shedUntil = s.clock + settleTime + 3*now.horizon()
	}
	if overdue && s.clock < s.shedUntil {
		s.shedLocked(window)
	}
	s.scheduleReviewLocked()
}

// scheduleReviewLocked sees to a review even if no handler ends. An idle subscription has no timer.
func (s *Subscription) scheduleReviewLocked() {
	needed := s.prefetch.size > 0 || s.headroom > s.aside && s.ready.Len() > 0 || s.headroom > 8*s.aside ||
		s.arrivedSince > 0 && s.session.leases.Len() >= s.fitting ||
		s.clock < max(s.shedUntil, s.overflowUntil) || s.Limiter != nil && s.session.leases.Len() > 0
	if !needed || s.reviewTimer != nil || s.stopping {
		return
	}
	s.reviewTimer = time.AfterFunc(reviewEvery, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.reviewTimer = nil
		if s.clock < s.overflowUntil {
			wait.Notify(s.wake) // the clock alone may widen the window
		}
		if s.advanceClockLocked(); s.clock-s.reviewed >= reviewEvery {
			s.reviewLocked()
		}
		s.scheduleReviewLocked()
	})
}

// shedLocked hands the latest messages beyond the window to the other members.
func (s *Subscription) shedLocked(window int) {
	excess := min(s.session.leases.Len()-window, s.ready.Len())
	if excess <= 0 || s.Mode != driver.Shared || s.Raw {
		return
	}
	for _, l := range slices.Collect(s.ready.All())[s.ready.Len()-excess:] {
		s.handBackLocked(l)
	}
}

// fitSizesLocked follows the sizes that have come since it was last called.
func (s *Subscription) fitSizesLocked() {
	if s.arrivedSince == 0 {
		return
	}
	fit := max(plannedBytes/(s.bytesSince/s.arrivedSince), 1)
	if fit < s.fitting*3/4 || fit >= 2*s.fitting && s.clock >= s.overflowUntil {
		s.fitting = powerOfTwo(fit)
	}
	s.arrivedSince, s.bytesSince = 0, 0
}

// overflowsLocked counts an arrival, and reports whether it would wait with no room left.
func (s *Subscription) overflowsLocked(l *lease) bool {
	size := l.footprint()
	s.arrivedSince, s.bytesSince = s.arrivedSince+1, s.bytesSince+size
	startsNow := s.BatchSize == 0 && s.attempts.Len()+s.ready.Len() < s.slotsLocked() && !s.keyIsFullLocked(l) && !l.DueAt.After(l.received)
	if startsNow {
		return false
	}
	if s.waitingBytes > 0 && s.waitingBytes+size > maxWaitingBytes {
		s.fitting, s.overflowUntil = powerOfTwo(max(min(plannedBytes/size, s.fitting/2), 1)), s.clock+settleTime
		s.overflowWindow = max(s.session.leases.Len()-1, 1)
		return true
	}
	s.countBytesLocked(l, size)
	return false
}

// countBytesLocked says how much of the room for waiting messages l takes.
func (s *Subscription) countBytesLocked(l *lease, size int) {
	s.waitingBytes += size - l.waitingBytes
	l.waitingBytes = size
}

// canHoldAsideLocked keeps memory flat however many messages are held.
func (s *Subscription) canHoldAsideLocked() bool {
	return s.aside < max(maxHeld, s.MaxInFlight) && s.waitingBytes < maxHeldBytes
}

// setAsideLocked says whether l is outside the handlers' window, so that it keeps no
// other message waiting.
func (s *Subscription) setAsideLocked(l *lease, aside bool) {
	if l.aside == aside {
		return
	}
	step := -1
	if l.aside = aside; aside {
		step = 1
	}
	if s.aside += step; l.bodyDropped {
		s.bodiless += step
	}
	s.peakAside = max(s.peakAside, s.aside)
	if s.headroomLocked(s.handlersWindowLocked()) > 0 {
		wait.Notify(s.wake)
		s.scheduleReviewLocked()
	}
}

// measureRoundTrip keeps the best of a few tries, since a busy moment proves nothing.
func (b *Broker) measureRoundTrip(ctx context.Context) {
	const tries, longest = 3, 250 * time.Millisecond
	ctx, cancel := context.WithTimeout(ctx, 4*tries*longest)
	defer cancel()
	for b.measured.Add(1) <= 3*tries {
		began := time.Now()
		if b.Conn.Ping(ctx) != nil {
			b.measured.Add(-1)
			return
		}
		if took, best := int64(min(time.Since(began), longest)), b.roundTrip.Load(); best == 0 || took < best {
			b.roundTrip.Store(took)
		}
		if b.measured.Load()%tries == 0 {
			return
		}
	}
}
