package rocket

import (
	"cmp"
	"context"
	"sync/atomic"

	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

// servedQueue is a queue as this receiver serves it, or with no queue as others do.
// Whoever had it before may have moved its messages to its end.
type servedQueue struct {
	broker *broker
	queueID
	queue *queue
}

func (r *receiver) firstEnd(q servedQueue, end int64) int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, asked := r.ends[q]; !asked {
		r.ends[q] = end
	}
	return min(r.ends[q], end)
}

func (r *receiver) ReachedEnd(ctx context.Context) (bool, error) {
	var short atomic.Bool
	for _, t := range r.topics() {
		err := t.visit(ctx, func(s *session, queues int) error {
			return driverkit.Each(make([]struct{}, queues), func(index int, _ struct{}) error {
				reached, err := r.reachedEndOf(ctx, s, queueID{t.name, index})
				if !reached {
					short.Store(true)
				}
				return err
			})
		})
		if err != nil || short.Load() { // the group's own topic comes last, as messages move into it
			return false, err
		}
	}
	return true, nil
}

func (r *receiver) reachedEndOf(ctx context.Context, s *session, id queueID) (bool, error) {
	at := servedQueue{broker: s.broker, queueID: id}
	r.mu.Lock()
	if q := r.queueAtLocked(s.broker, id); q != nil && !q.stopped {
		at.queue = q
	}
	r.mu.Unlock()

	if q := at.queue; q != nil {
		end, err := s.bound(ctx, remoting.GetMaxOffset, id, cmp.Or(r.members, r.name))
		if err != nil {
			return false, err
		}
		end = r.firstEnd(at, end)
		r.mu.Lock()
		defer r.mu.Unlock()
		return !q.stopped && q.undeliveredLocked() >= end, nil
	}
	if r.members == "" {
		return false, nil
	}
	c, first, end, err := r.standing(ctx, s, id)
	if err != nil {
		return false, err
	}
	if id.topic != r.own.name { // only there do the messages that others hand back or renew go
		end = r.firstEnd(at, end)
	}
	return c.unfinished(first, end) == 0, nil
}

// undeliveredLocked returns the lowest offset that is yet to be delivered.
func (q *queue) undeliveredLocked() int64 {
	switch open := q.pulledOffersLocked((*offer).isOpen); {
	case len(open) > 0:
		return open[0].word.offset()
	case len(q.staged) > 0:
		return int64(q.staged[0].Receipt.Tag)
	case len(q.waiting) > 0:
		return int64(q.waiting[0].Receipt.Tag)
	}
	return q.next
}
