package rocket

import (
	"context"
	"slices"
	"time"

	"github.com/mq/mq/internal/wait"
)

const (
	// A message that stays unfinished for one or two lagPeriods holds the offset back
	// so much that what lies past it is saved, once in each detailPeriod. Each word
	// written adds wordCost to that, which bounds the load on the broker.
	lagPeriod, detailPeriod, wordCost = 100 * time.Millisecond, 150 * time.Millisecond, time.Millisecond
	// plainPeriod paces the checkpoints of a queue whose offset says all.
	plainPeriod = 2 * time.Second

	// watchPeriod is how often the stored offset is checked for a reset that no pull told of.
	watchPeriod = 5 * time.Second

	// unsure is the stored offset after a write that may have failed, and after a reset.
	unsure = -1
)

// saving is what the broker knows of a queue's progress. The receiver's mutex guards
// it, but for the journal, which only the member's goroutine uses.
type saving struct {
	journal *journal
	stored  int64
	// detailed says that the last checkpoint has spans, and so holds for one offset alone.
	detailed bool
	// changed says that there is progress since that checkpoint, and urgent that it cannot wait.
	changed, urgent              bool
	savedAt, detailAt, watchedAt time.Time

	// deliveredEnd is one past the highest offset delivered, and sample what it was at sampledAt.
	deliveredEnd, sample int64
	sampledAt            time.Time
	lagging              bool

	// A session that lost this queue may have a write in transit until strayUntil,
	// of an offset above strayFrom.
	strayFrom  int64
	strayUntil time.Time
}

// touchLocked notes progress that is to be saved.
func (q *queue) touchLocked() {
	q.changed = true
	wait.Notify(q.member.dirty)
}

// hurryLocked has the queue's progress saved at once.
func (q *queue) hurryLocked() {
	q.changed, q.urgent = true, true
	wait.Notify(q.member.urgent)
}

// checkpointLocked describes the queue. held counts the deliveries that are out as unanswered.
func (q *queue) checkpointLocked(held bool) checkpoint {
	c := checkpoint{floor: q.floorLocked(), held: held, last: q.last}
	at, tickets := c.floor, map[int64]ticket{}
	for _, o := range q.offers {
		tickets[o.word.offset()] = o.ticket
	}
	for _, e := range q.entries {
		if e.progress == finished {
			continue
		}
		c.add(span{from: at, to: e.offset})
		deliveries := int(e.deliveries)
		if held && e.progress == delivered {
			deliveries++
		}
		if at = e.offset + 1; e.progress == offered {
			c.add(span{from: e.offset, to: at, offer: tickets[e.offset]})
		} else if deliveries > 0 {
			c.add(span{from: e.offset, to: at, deliveries: deliveries})
		}
	}
	c.add(span{from: at, to: q.next})
	for _, s := range q.inherited {
		c.add(s)
	}
	return c
}

// nextSaveLocked returns the write that is due, if any, and whether another soon will be.
func (q *queue) nextSaveLocked(now time.Time, watched bool) (write func(context.Context) error, soon bool) {
	floor := q.floorLocked()
	if now.Sub(q.sampledAt) >= lagPeriod {
		q.lagging, q.sample, q.sampledAt = floor < q.sample, q.deliveredEnd, now
	}
	q.wary = q.wary && now.Before(q.waryUntil)
	detail := q.lagging || q.urgent || len(q.inherited) > 0 || len(q.offers) > 0 || floor < q.suspectEnd
	switch plain := !detail && !q.detailed; {
	case q.urgent, q.changed && !plain && !now.Before(q.detailAt), q.changed && now.Sub(q.savedAt) >= plainPeriod:
		c := checkpoint{floor: floor, held: true, last: q.last}
		if detail {
			c = q.checkpointLocked(true)
		}
		staged := len(q.staged)
		q.changed, q.urgent = !detail && len(q.entries) > 0, false
		write = func(ctx context.Context) error { return q.save(ctx, c, staged) }
	case plain && floor != q.stored:
		write = func(ctx context.Context) error { return q.store(ctx, floor) }
	case watched:
		write = func(ctx context.Context) error {
			_, err := q.heedReset(ctx)
			return err
		}
	}
	return write, q.changed && (q.detailed || detail || floor < q.deliveredEnd)
}

// save writes a checkpoint, and then delivers the staged messages that it counts.
func (q *queue) save(ctx context.Context, c checkpoint, staged int) error {
	r := q.member.receiver
	reset, err := q.heedReset(ctx)
	if reset {
		return nil
	}
	var written int
	if err == nil {
		written, err = q.journal.save(ctx, q.member.control.session, c, q.stored)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil {
		q.stored, q.detailed, q.changed, q.urgent = unsure, true, true, len(q.staged) > 0
		return err
	}
	q.stored, q.detailed, q.savedAt = c.floor, len(c.spans) > 0, time.Now()
	q.detailAt = q.savedAt.Add(detailPeriod + time.Duration(written)*wordCost)
	if staged > 0 && !q.stopped {
		r.inbox.Deliver(q.staged[:staged])
		q.staged = slices.Delete(q.staged, 0, staged)
	}
	return nil
}

// saveLast writes the checkpoint of a queue that is being given up, and reports
// whether that stands, and no reset in its place.
func (q *queue) saveLast(ctx context.Context) (stands bool, err error) {
	m, r := q.member, q.member.receiver
	offset, reset, err := q.findReset(ctx)
	r.mu.Lock()
	c, stored, served := q.checkpointLocked(false), q.stored, m.queues[q.queueID] == q
	r.mu.Unlock()
	if err != nil || !served {
		return false, err
	}
	if reset {
		c, stored = checkpoint{floor: offset}, offset
	}
	_, err = q.journal.save(ctx, m.control.session, c, stored)
	r.mu.Lock()
	defer r.mu.Unlock()
	if q.stored = c.floor; err != nil {
		q.stored = unsure
	}
	return err == nil && !reset, err
}

// store writes the offset alone. One that rode on a pull could overtake the last, and undo it.
func (q *queue) store(ctx context.Context, offset int64) error {
	r := q.member.receiver
	if reset, err := q.heedReset(ctx); reset || err != nil {
		return err
	}
	err := q.member.control.storeOffset(ctx, q.queueID, r.name, offset)
	r.mu.Lock()
	defer r.mu.Unlock()
	if q.stored = offset; err != nil {
		q.stored = unsure
	}
	return err
}

// heedReset starts the queue afresh if someone else has stored its offset. On
// RocketMQ 4 that is all that a reset does, so every write looks first.
func (q *queue) heedReset(ctx context.Context) (reset bool, err error) {
	r := q.member.receiver
	if !r.silentResets && time.Since(q.watchedAt) < watchPeriod {
		return false, nil
	}
	offset, reset, err := q.findReset(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	if reset && r.sources[q.source] == q {
		q.restartLocked(offset)
	}
	return reset, err
}

func (q *queue) findReset(ctx context.Context) (offset int64, reset bool, err error) {
	r := q.member.receiver
	offset, found, err := q.member.control.offset(ctx, q.queueID, r.name)
	r.mu.Lock()
	defer r.mu.Unlock()
	q.watchedAt = time.Now()
	if !found || q.stored == unsure || q.onReplica || offset == q.stored {
		return 0, false, err
	}
	if q.watchedAt.Before(q.strayUntil) && q.strayFrom < offset && offset <= q.floorLocked() {
		q.stored, q.changed = offset, true
		return 0, false, nil
	}
	return offset, true, nil
}

// restartLocked serves the queue from where an operator has put its offset.
func (q *queue) restartLocked(offset int64) {
	m := q.member
	m.receiver.client.cfg.Logger.Warn("mq: a RocketMQ queue's offset was reset", q.attributes("from", q.next, "to", offset)...)
	q.loseLocked()
	delete(m.former, q.queueID)
	fresh := m.newQueueLocked(q.queueID, resumption{checkpoint: checkpoint{floor: offset}, journal: q.journal})
	fresh.stored = unsure
	fresh.hurryLocked()
	wait.Notify(m.changed)
}
