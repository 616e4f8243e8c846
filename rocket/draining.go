package rocket

import (
	"slices"
	"time"
)

const (
	// drainPatience is how long a queue lends nothing while its deliveries end.
	drainPatience = time.Second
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
	// lentEnd and answers are the queue's and the receiver's, when it began.
	lentEnd, answers int64
}

// drained reports whether the time has come to withdraw a queue that is another member's.
func (q *queue) drained(now time.Time) bool {
	r, d := q.member.receiver, &q.drain
	switch waited := now.Sub(d.began); {
	case !q.unwanted:
		d.began = time.Time{}
		q.unpause()
		return false
	case q.lent == 0:
		return true
	case d.paused && waited < drainPatience:
		return false
	case d.paused && q.overworked():
		return true
	case !d.began.IsZero() && q.floor() < d.lentEnd:
		q.unpause()
		return false
	case waited < longRun:
		return true
	}
	*d = drain{began: now, paused: true, lentEnd: q.lentEnd, answers: r.answers}
	r.ready = slices.DeleteFunc(r.ready, func(other *queue) bool { return other == q })
	return false
}

// overworked reports whether all handlers seem slow and taken. The queue then gains
// nothing by staying, and what has not started should go to the member that is free.
func (q *queue) overworked() bool {
	r := q.member.receiver
	return r.lent >= r.window/2 && r.answers-q.drain.answers <= int64(r.window/8) && q.frontier-q.floor() <= int64(r.window)
}

func (q *queue) unpause() {
	if r := q.member.receiver; q.drain.paused && len(q.waiting) > 0 {
		r.ready = append(r.ready, q)
	}
	q.drain.paused = false
}
