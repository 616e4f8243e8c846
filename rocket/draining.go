package rocket

import (
	"context"
	"slices"
	"time"

	"github.com/mq/mq/driver"
)

const (
	// drainWait is how long a queue delivers nothing while its deliveries end.
	drainWait = time.Second
	// longRun is how long a delivery takes that is no guide to those after it.
	longRun = time.Minute
)

// drain is the first step in handing over a queue. A queue that has been withdrawn
// stands still until its last handler ends, which may be never. So one that does not
// drain soon has its deliveries turned into claims, or where members make no offers is
// served on, and handed over when those deliveries have ended.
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
	case q.claimsRunningLocked(now):
		return false
	case d.paused && full && q.overworkedLocked():
		return true
	case !d.began.IsZero() && q.floorLocked() < d.deliveredEnd:
		q.unpauseLocked()
		return false
	case waited < longRun:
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

// claimsRunningLocked reports whether the time has come for [queue.claimRunning].
func (q *queue) claimsRunningLocked(now time.Time) bool {
	return q.member.sharing && q.drain.paused && now.Sub(q.drain.began) >= drainWait && !q.stopped &&
		len(q.staged) == 0 && len(q.offers)+q.inFlight <= maxOffers && q.next <= offerableEnd
}

// claimRunning turns the deliveries of a paused queue into offers that this member has
// claimed, so that the queue can be given up without being withdrawn.
func (q *queue) claimRunning(ctx context.Context) error {
	m, r := q.member, q.member.receiver
	m.offerMu.Lock()
	defer m.offerMu.Unlock()
	var claims []*claim
	var tickets []ticket
	r.mu.Lock()
	place := 0
	for _, e := range q.entries {
		if e.progress != delivered {
			continue
		}
		for q.offers[place] != nil {
			place++
		}
		t, deliveries := newTicket(place), int(e.deliveries)
		claims = append(claims, &claim{
			member: m, queueID: q.queueID, place: place, word: t.word(e.offset).with(offerClaimed, deliveries), deliveries: deliveries + 1,
		})
		tickets, place = append(tickets, t), place+1
	}
	r.mu.Unlock()
	if err := eachOf(claims, func(c *claim) error { return c.write(ctx) }); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if q.stopped {
		return nil
	}
	for i, c := range claims {
		if offset := c.word.offset(); q.isDelivered(offset) {
			q.mark(offset, offered)
			q.addOfferLocked(tickets[i], c.word, time.Now())
			r.claims[driver.Receipt{Source: q.source, Tag: uint64(offset)}] = c
			q.inFlight--
		}
	}
	settled := make(chan struct{})
	close(settled)
	q.stopLocked()
	q.settled, q.outlived = settled, true
	return nil
}

func (q *queue) unpauseLocked() {
	if r := q.member.receiver; q.drain.paused && len(q.waiting) > 0 {
		r.ready = append(r.ready, q)
	}
	q.drain.paused = false
}
