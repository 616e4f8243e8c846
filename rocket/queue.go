package rocket

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// pullCount and pullBytes are the most that a broker answers a pull with. A
	// queue is pulled while less than that is waiting.
	pullCount, pullBytes = 32, 256 << 10
	// pagesAhead of small messages may wait for a large window, which would
	// otherwise run dry during a pull.
	pagesAhead = 3

	// inflatedPerPull is where reading a page stops, however well it was compressed.
	inflatedPerPull = 4 << 20

	// A message that lands just as a pull parks wakes nobody, so the queue is
	// looked at again. Through the proxy, which can drop a reply, that goes on.
	firstRecheck, laterRecheck = 25 * time.Millisecond, time.Second

	// pullRest follows a pull that came straight back with nothing.
	pullRest = 100 * time.Millisecond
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
	rechecks         int
	failures         int
	failure          error
	timer            *time.Timer

	// unwanted says that the queue is another member's now, and rewinding that it
	// is to be served afresh. settled is set once it has been withdrawn.
	unwanted, rewinding bool
	drain               drain
	settled             <-chan struct{}
	stopped             bool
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
	q.forgetLocked(true)
	q.member.receiver.inbox.Lost(q.source)
}

// pullLocked asks for more, if there is room for it and no pull is under way.
func (q *queue) pullLocked() {
	r := q.member.receiver
	ahead := min(max(r.window/2, pullCount), pagesAhead*pullCount)
	if q.pulling || q.stopped || r.window == 0 || len(q.waiting) >= ahead || q.waitingBytes >= pullBytes {
		return
	}
	q.pulling, q.resting, q.rechecks = true, false, 0
	if parks := q.next >= q.end; parks || len(r.blocked) == 0 && q.hasRoomLocked() {
		q.startPullLocked(parks)
	} else {
		q.timer.Stop()
		r.blocked = append(r.blocked, q)
	}
}

// cancelPullLocked forgets the pull that is under way or waits for room.
func (q *queue) cancelPullLocked() {
	r := q.member.receiver
	q.turn, q.pulling = q.turn+1, false
	q.reserveLocked(0)
	r.blocked = slices.DeleteFunc(r.blocked, func(other *queue) bool { return other == q })
}

func (q *queue) startPullLocked(parks bool) {
	r := q.member.receiver
	if !parks && q.member.pulls != nil {
		q.reserveLocked(q.pageBytes)
	}
	q.askLocked(parks, false)
	if parks {
		q.timer.Reset(firstRecheck)
	} else if r.client.proxied {
		q.timer.Reset(laterRecheck)
	}
}

func (q *queue) askLocked(parks, recheck bool) {
	r, s := q.member.receiver, q.member.pulls
	if s == nil {
		return
	}
	turn, asked := q.turn, time.Now()
	p := pull{from: q.next, count: pullCount, wait: parks}
	if q.topic == r.topic.name {
		p.tags = r.tags
	}
	// A connection that cannot send is broken, and its member starts afresh.
	_ = s.Skim(s.pullRequest(q.queueID, r.name, p), func(reply *remoting.Command, err error) {
		room := pageRooms.Get().(*pageRoom)
		defer room.free()
		var got page
		if err == nil {
			got, err = readPage(reply, p.from, room.records[:])
		}
		deliveries := q.decode(&got, room, reply)
		nothing := err != nil || got.next == p.from && !got.reset
		r.mu.Lock()
		defer r.mu.Unlock()
		// The broker tells of a reset once, to any pull, even one that has been overtaken.
		if current := q.member.queues[q.queueID]; err == nil && got.reset {
			if current != nil && r.sources[current.source] == current {
				current.restartLocked(got.next)
			}
			return
		}
		if q.turn != turn || q.stopped || recheck && nothing || s.Conn.Broken() {
			return
		}
		q.turn++
		q.reserveLocked(0)
		defer r.unblockLocked()
		switch {
		case err != nil:
			q.failedLocked(err)
		case s.replica && got.next < q.next: // it lags behind its master
			q.restLocked(laterRecheck)
		case nothing && parks && time.Since(asked) < pullRest:
			q.restLocked(pullRest)
		default:
			q.takeLocked(&got, deliveries)
		}
	})
}

// pageRoom is where a page is decoded. It is pooled, being larger than most pages.
type pageRoom struct {
	records    [pullCount]remoting.Record
	deliveries [pullCount]driver.Delivery
	sends      [pullCount]uint64
}

var pageRooms = sync.Pool{New: func() any { return new(pageRoom) }}

func (room *pageRoom) free() {
	*room = pageRoom{}
	pageRooms.Put(room)
}

// decode returns the page's messages, and cuts the page short where they grow too
// large.
func (q *queue) decode(p *page, room *pageRoom, reply *remoting.Command) []driver.Delivery {
	deliveries, size := room.deliveries[:0], 0
	p.sends = room.sends[:0]
	for i := range p.records {
		record := &p.records[i]
		if size > inflatedPerPull {
			p.next = record.QueueOffset
			break
		}
		record.Body = reply.Keep(record.Body)
		deliveries, p.sends = append(deliveries, decode(record)), append(p.sends, sendOf(record))
		deliveries[i].Receipt.Tag, deliveries[i].Redeliveries = uint64(record.QueueOffset), q.copyCount(record)
		size += len(deliveries[i].Body)
	}
	return deliveries
}

// wake ends a rest, or looks again at a queue whose pull has not been answered.
func (q *queue) wake() {
	r := q.member.receiver
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case q.stopped || !q.pulling || slices.Contains(r.blocked, q):
	case q.resting:
		q.pulling = false
		q.pullLocked()
	default:
		q.askLocked(false, true)
		if q.rechecks++; q.rechecks == 1 || r.client.proxied {
			q.timer.Reset(laterRecheck)
		}
	}
}

func (q *queue) restLocked(d time.Duration) {
	q.resting = true
	q.timer.Reset(d)
}

func (q *queue) failedLocked(err error) {
	r := q.member.receiver
	if r.client.saysDeleted(err) || remoting.Refused(err, remoting.NoSuchGroup) {
		for _, t := range r.topics() {
			t.heed(err)
		}
		if !r.failed { // someone has deleted it, and the next Receive makes it again
			r.failed = true
			r.inbox.Fail(explain(err, "pulling "+r.what))
		}
		return
	}
	q.failure = err
	if q.failures++; driverkit.WorthLogging(q.failures) {
		r.client.cfg.Logger.Warn("mq: cannot pull a RocketMQ queue; trying again", q.attributes("error", err)...)
	}
	q.restLocked(driverkit.ReconnectWait(q.failures))
}

func (q *queue) attributes(more ...any) []any {
	m := q.member
	return append([]any{"topic", q.topic, "group", m.receiver.name, "broker", m.broker.name, "queue", q.index}, more...)
}

// takeLocked accepts the answer to a pull.
func (q *queue) takeLocked(got *page, deliveries []driver.Delivery) {
	m, r := q.member, q.member.receiver
	if got.next < q.next {
		if q.loseLocked(); m.private() {
			r.client.cfg.Logger.Warn("mq: a RocketMQ queue has lost messages that it had", q.attributes("from", q.next, "to", got.next)...)
			m.newQueueLocked(q.queueID, resumption{checkpoint: checkpoint{floor: got.next}})
		} else {
			m.former[q.queueID].overshot = true
		}
		wait.Notify(m.changed)
		return
	}
	pulled := len(deliveries)
	deliveries, q.last.intact = q.fitLocked(got, deliveries), time.Now()
	if n := len(deliveries); n > 0 && got.records[n-1].QueueOffset >= q.last.after {
		q.last.after, q.last.sum = got.records[n-1].QueueOffset+1, fingerprint(&got.records[n-1])
	}
	if got.moved && got.next > q.next {
		r.client.cfg.Logger.Error("mq: RocketMQ deleted messages before they were consumed; see its fileReservedTime",
			q.attributes("from", q.next, "to", got.next)...)
	}
	if got.next != q.next {
		q.touchLocked() // even what was filtered out or deleted moves the floor
	} else if pulled == 0 {
		got.end = got.next // park, whatever the broker says is there
	}
	if q.doubted > 0 && q.doubtedEnd == 0 {
		if q.doubtedEnd = got.end; got.end == 0 {
			q.doubted = 0
		}
	}
	q.addLocked(q.enterLocked(deliveries, got.sends))
	q.advanceLocked(got.next)
	q.end, q.pulling, q.failures = got.end, false, 0
	if len(deliveries) < pulled { // a pull that parked would need no room
		q.end = max(q.end, q.next+1)
	}
	r.deliverLocked()
	q.pullLocked()
}

// enterLocked starts to track deliveries, and returns those that are yet to be finished.
func (q *queue) enterLocked(deliveries []driver.Delivery, sends []uint64) []driver.Delivery {
	kept := 0
	for i := range deliveries {
		d, unanswered := &deliveries[i], 0
		offset := int64(d.Receipt.Tag)
		if sends[i] != 0 && q.sends.repeats(sends[i], offset) {
			continue
		}
		if q.inherited = spansFrom(q.inherited, offset); len(q.inherited) > 0 && q.inherited[0].from == offset {
			if q.inherited[0].finished() {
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
	q.waiting = append(q.waiting, deliveries...)
}

// putBackLocked queues a released message to be delivered again, in its place.
func (q *queue) putBackLocked(record *remoting.Record, redeliveries int) {
	if q.stopped {
		return
	}
	d := decode(record)
	d.Receipt.Tag, d.Redeliveries = uint64(record.QueueOffset), redeliveries
	if e := q.find(record.QueueOffset); e != nil && e.progress == released && !q.member.private() {
		e.deliveries = int32(max(redeliveries-q.copyCount(record), 0)) // or the next copy would not count this delivery
	}
	q.mark(record.QueueOffset, waiting)
	q.addLocked([]driver.Delivery{d})
	slices.SortFunc(q.waiting, func(a, b driver.Delivery) int { return cmp.Compare(a.Receipt.Tag, b.Receipt.Tag) })
}
