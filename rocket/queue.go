package rocket

import (
	"cmp"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rocket/internal/remoting"
)

// queue is one of a broker's queues while this receiver serves it. The
// receiver's mutex guards it.
type queue struct {
	queueID
	member *member
	source driver.Source

	// next is the offset to pull from, and end where the queue was last seen to end.
	next, end int64
	offsetTracker
	saving
	offering
	last  landmark
	sends recentSends
	// onReplica says that it is served from a replica, whose offsets never reach the master.
	onReplica bool
	// inherited is what earlier members left of the offsets that are yet to be pulled.
	inherited []span
	// After a crash, this many more of the messages before doubtedEnd may have been delivered.
	doubted    int
	doubtedEnd int64

	// A delivery is staged until a checkpoint has counted it, if it precedes suspectEnd
	// or the queue is wary. It is in the window meanwhile.
	staged     []driver.Delivery
	suspectEnd int64
	wary       bool
	waryUntil  time.Time

	waiting, room []driver.Delivery // waiting lies within room
	// pageBytes is the size of the last page, and reservedBytes the room that is kept for the next.
	waitingBytes, pageBytes, reservedBytes int
	inFlight                               int
	released                               []int64
	releasedAt                             time.Time

	// turn numbers the pulls, so that of two answers to one only the first counts.
	turn             int
	pulling, resting bool
	// longParked says that the pull has a quietHold, and dry that the last one ended with nothing.
	longParked, dry bool
	rechecks        int
	failures        int
	failure         error
	timer           *time.Timer

	// unwanted says that the queue is another member's now, and rewinding that it
	// is to be served afresh. settled is set once it has been withdrawn.
	unwanted, rewinding bool
	drain               drain
	settled             <-chan struct{}
	stopped             bool
	// outlived says that its deliveries have become claims, which are not lost with it.
	outlived bool
}

// newQueueLocked starts to serve a queue.
func (m *member) newQueueLocked(id queueID, from resumption) *queue {
	r, now := m.receiver, time.Now()
	r.lastSource++
	q := &queue{
		queueID: id, member: m, source: r.lastSource,
		last: from.last, sends: from.sends, onReplica: m.pulls != nil && m.pulls.replica, inherited: slices.Clone(from.spans),
		saving: saving{journal: from.journal, stored: from.floor, detailed: len(from.spans) > 0, savedAt: now, watchedAt: now},
	}
	if from.interrupted {
		q.strayFrom, q.strayUntil = from.found, now.Add(strayLife)
	}
	if from.crashed {
		q.doubted, q.wary, q.waryUntil = max(r.window, 1), true, now.Add(waryPeriod)
	}
	for _, s := range from.spans {
		if s.offer != 0 {
			q.addOfferLocked(s.offer, s.offer.word(s.from), now)
			wait.Notify(m.offerable)
		}
	}
	q.advanceLocked(from.floor)
	q.end = q.next + 1
	q.timer = time.AfterFunc(time.Hour, q.wake)
	r.sources[q.source], m.queues[id] = q, q
	delete(m.former, id)
	q.pullLocked()
	return q
}

// advanceLocked moves the next pull to an offset, or past the finished messages there.
func (q *queue) advanceLocked(offset int64) {
	q.next, q.inherited = offset, spansFrom(q.inherited, offset)
	if len(q.inherited) > 0 && q.inherited[0].from == offset && q.inherited[0].finished() {
		q.next, q.inherited = q.inherited[0].to, q.inherited[1:]
	}
}

// floorLocked is the offset to store: everything before it is finished.
func (q *queue) floorLocked() int64 {
	if len(q.entries) > 0 {
		return q.entries[0].offset
	}
	return q.next
}

// stopLocked ends pulling and delivering, and takes the queue's messages out of the window.
func (q *queue) stopLocked() {
	r := q.member.receiver
	q.stopped, q.waiting, q.room = true, nil, nil
	q.countLocked(-q.waitingBytes)
	q.cancelPullLocked()
	for i := range q.staged {
		q.mark(int64(q.staged[i].Receipt.Tag), waiting)
	}
	q.staged = nil
	q.timer.Stop()
	r.ready = slices.DeleteFunc(r.ready, func(other *queue) bool { return other == q })
	r.inFlight -= q.inFlight
	q.inFlight = 0
}

// forgetLocked ends the receiver's dealings with the queue, and leaves its member a
// recollection. held says that the broker has not been told all.
func (q *queue) forgetLocked(held bool) {
	m := q.member
	q.stopLocked()
	delete(m.receiver.sources, q.source)
	if m.queues[q.queueID] != q {
		return
	}
	delete(m.queues, q.queueID)
	if !m.private() {
		m.former[q.queueID] = &recollection{
			checkpoint: q.checkpointLocked(held), journal: q.journal, stored: q.stored, sends: q.sends, onReplica: q.onReplica,
		}
	}
}

// loseLocked is forget for a queue whose deliveries can no longer be answered.
func (q *queue) loseLocked() {
	if q.forgetLocked(true); !q.outlived {
		q.member.receiver.inbox.Lost(q.source)
	}
}

func (q *queue) attributes(more ...any) []any {
	m := q.member
	return append([]any{"topic", q.topic, "group", m.receiver.name, "broker", m.broker.name, "queue", q.index}, more...)
}

// enterLocked starts to track deliveries, and returns those that are yet to be finished.
func (q *queue) enterLocked(deliveries []driver.Delivery, sends []uint64) []driver.Delivery {
	kept, labelled := 0, q.labelled()
	for i := range deliveries {
		d, unanswered := &deliveries[i], 0
		offset := int64(d.Receipt.Tag)
		if sends[i] != 0 && q.sends.repeats(sends[i], offset) || labelled && !q.member.receiver.unlabel(d) {
			continue
		}
		if q.inherited = spansFrom(q.inherited, offset); len(q.inherited) > 0 && q.inherited[0].from == offset {
			if q.inherited[0].finished() {
				continue
			}
			if q.inherited[0].offer != 0 {
				q.pulled(offset, 0)
				q.mark(offset, offered)
				continue
			}
			unanswered = q.inherited[0].deliveries
		}
		if q.doubted > 0 && offset < q.doubtedEnd {
			q.doubted, unanswered = q.doubted-1, max(unanswered, 1)
		}
		if unanswered > 0 {
			d.Redeliveries, q.suspectEnd = d.Redeliveries+unanswered, offset+1
		}
		if q.pulled(offset, unanswered); kept < i {
			deliveries[kept] = *d
		}
		kept++
	}
	return deliveries[:kept]
}

// addLocked queues messages for the window.
func (q *queue) addLocked(deliveries []driver.Delivery) {
	if len(deliveries) == 0 {
		return
	}
	for i := range deliveries {
		d := &deliveries[i]
		d.Receipt.Source = q.source
		q.countLocked(d.Size())
	}
	if len(q.waiting) == 0 && !q.drain.paused {
		q.member.receiver.ready = append(q.member.receiver.ready, q)
	}
	if cap(q.waiting)-len(q.waiting) < len(deliveries) { // delivery has eaten into it from the front
		q.room = slices.Grow(q.room[:0], len(q.waiting)+len(deliveries))
		q.room = append(q.room, q.waiting...)
		clear(q.room[len(q.room):cap(q.room)])
		q.waiting = q.room
	}
	if q.waiting = append(q.waiting, deliveries...); q.member.sharing && !q.crowded {
		wait.Notify(q.member.offerable)
	}
}

// putBackLocked queues a released message to be delivered again, in its place, and
// reports false if there is no room for it.
func (q *queue) putBackLocked(record *remoting.Record, redeliveries int) bool {
	if q.stopped {
		return true
	}
	r, d := q.member.receiver, decode(record)
	if !r.hasRoomLocked(d.Size()) {
		return false
	}
	if q.labelled() {
		r.unlabel(&d)
	}
	d.Receipt.Tag, d.Redeliveries = uint64(record.QueueOffset), redeliveries
	if e := q.find(record.QueueOffset); e != nil && e.progress == released && !q.member.private() {
		e.deliveries = int32(max(redeliveries-r.copyCount(q.topic, record), 0)) // or the next copy would not count this delivery
	}
	q.mark(record.QueueOffset, waiting)
	q.addLocked([]driver.Delivery{d})
	slices.SortFunc(q.waiting, func(a, b driver.Delivery) int { return cmp.Compare(a.Receipt.Tag, b.Receipt.Tag) })
	return true
}
