package rocket

import (
	"slices"
	"time"
)

const (
	// drainWait is how long a queue delivers nothing while its deliveries end.
	drainWait = time.Second
	// longRun is how long a delivery takes that is no guide to those after it.
	longRun = time.Minute
)

// drain is the first step in handing over a queue. A queue that has been withdrawn
// stands still until its last handler ends, which may be never. So one that does not
// drain soon is served on, and handed over when those deliveries have ended.
type drain struct {
	began time.Time // zero unless the queue is to be handed over
	// paused keeps the queue out of the receiver's turns.
	paused bool
	// deliveredEnd and answers are the queue's and the receiver's, when it began.
	deliveredEnd, answers int64
}

// drainedLocked reports whether the time has come to withdraw a queue that is another member's.
// full says that the receiver has little room left in its window.
func (q *queue) drainedLocked(now time.Time, full bool) bool {
	r, d := q.member.receiver, &q.drain
	switch waited := now.Sub(d.began); {
	case !q.unwanted:
		d.began = time.Time{}
		q.unpauseLocked()
		return false
	case q.inFlight == 0:
		return true
	case d.paused && waited < drainWait:
		return false
	case d.paused && full && q.overworkedLocked():
		return !q.member.sharing // offers need no handler to end
	case !d.began.IsZero() && q.floorLocked() < d.deliveredEnd:
		q.unpauseLocked()
		return false
	case waited < longRun && !q.member.sharing:
		return true
	}
	*d = drain{began: now, paused: true, deliveredEnd: q.deliveredEnd, answers: r.answers}
	r.ready = slices.DeleteFunc(r.ready, func(other *queue) bool { return other == q })
	return false
}

// overworkedLocked reports whether the handlers that fill the window seem slow. The queue then gains
// nothing by staying, and what has not started should go to the member that is free.
func (q *queue) overworkedLocked() bool {
	r := q.member.receiver
	return r.answers-q.drain.answers <= int64(r.window/8) && q.frontier-q.floorLocked() <= int64(r.window)
}

func (q *queue) unpauseLocked() {
	if r := q.member.receiver; q.drain.paused && len(q.waiting) > 0 {
		r.ready = append(r.ready, q)
	}
	q.drain.paused = false
}
