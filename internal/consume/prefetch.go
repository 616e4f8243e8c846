package consume

import (
	"math"
	"math/bits"
	"time"
)

const (
	// reviewEvery is how often the window is looked at while it may have to shrink.
	reviewEvery = 50 * time.Millisecond
	// calmPeriod is how long a window must have been too large, with no message the
	// worse for it, before it shrinks. Changing it is costly on some brokers.
	calmPeriod = 3 * time.Second
	// recentPeriod and speedSample are how far back the rate and the speed look.
	recentPeriod = 400 * time.Millisecond
	speedSample  = 32
)

// prefetch decides how many messages to take beyond those that the handlers can run:
// as many as they get through within the horizon. That hides the round trip from quick
// handlers, and is none for slow ones, whose messages are better left to a free member.
//
// It moves in powers of two, up when twice as many are wanted and down when a quarter
// would do, so that noise does not move it.
type prefetch struct {
	size int

	busy, finished float64       // handlers' seconds, and the messages that they came to
	recent         float64       // messages finished within about recentPeriod
	surplus        time.Duration // for how long size has been too large
}

// sample is what has happened since the last review.
type sample struct {
	elapsed  time.Duration
	busy     time.Duration // summed over the attempts
	finished int
	waited   time.Duration // by the next message to start
	slots    int           // attempts that can run at once
	// limited says that a limiter sets the pace, and not the handlers.
	limited   bool
	roundTrip time.Duration
}

// horizon is long enough that a handler too slow for any prefetch loses only an
// eighth of its time to the round trip.
func (s *sample) horizon() time.Duration { return 20*time.Millisecond + 8*s.roundTrip }

// review reports whether messages are waiting for too long.
func (p *prefetch) review(s sample) (overdue bool) {
	p.recent = p.recent*math.Exp(-s.elapsed.Seconds()/recentPeriod.Seconds()) + float64(s.finished)
	p.busy, p.finished = p.busy+s.busy.Seconds(), p.finished+float64(s.finished)
	// Past a point it matters no more how slow they are, and remembering would only slow the recovery.
	horizon, want := s.horizon().Seconds(), 0.0
	each := min(p.busy/max(p.finished, 1), 3*horizon)
	p.finished = min(p.finished, speedSample)
	p.busy = each * max(p.finished, 1)

	if each < horizon || p.size > 0 && each < 2*horizon {
		// Few messages need no prefetch, however quick they are.
		want = min(float64(s.slots)*horizon/max(each, 1e-9), 2*(p.recent-2), math.MaxInt32)
	}
	if s.limited {
		want = min(want, p.recent*2*horizon/recentPeriod.Seconds())
	}

	// Handing back many is costly, so a short stall must not cause it.
	overdue = s.waited > 3*s.horizon()+time.Duration(p.size)*100*time.Microsecond
	switch size := float64(p.size); {
	case overdue:
		p.size, p.surplus = min(p.size, powerOfTwo(int(min(want, 2*float64(s.finished))))), 0
	case want >= max(2*size, 1):
		p.size, p.surplus = powerOfTwo(int(want)), 0
	case want >= size/4:
		p.surplus = 0
	case p.surplus+s.elapsed < calmPeriod:
		p.surplus += s.elapsed
	default:
		p.size, p.surplus = powerOfTwo(int(want)), 0
	}
	return overdue
}

// powerOfTwo rounds n down to one, or to 0.
func powerOfTwo(n int) int { return 1 << bits.Len(uint(max(n, 0))) >> 1 }
