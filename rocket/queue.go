package rocket

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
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
	ledger
	stored int64

	waiting, room []driver.Delivery // waiting lies within room
	waitingBytes  int
	lent          int
	released      []int64
	releasedAt    time.Time

	// turn numbers the pulls, so that of two answers to one only the first counts.
	turn             int
	pulling, resting bool
	rechecks         int
	failures         int
	timer            *time.Timer

	// unwanted says that the queue is another member's now, and rewinding that it
	// is to be served afresh. settled is set once it has been withdrawn.
	unwanted, rewinding bool
	settled             <-chan struct{}
	stopped             bool
}

// newQueue starts to serve a queue from an offset.
func (m *member) newQueue(id queueID, from int64) *queue {
	r := m.receiver
	r.lastSource++
	q := &queue{queueID: id, member: m, source: r.lastSource, next: from, end: from + 1, stored: from}
	q.timer = time.AfterFunc(time.Hour, q.wake)
	r.sources[q.source], m.queues[id] = q, q
	q.pull()
	return q
}

// floor is the offset to store: everything before it is finished.
func (q *queue) floor() int64 {
	if len(q.entries) > 0 {
		return q.entries[0].offset
	}
	return q.next
}

// stop ends pulling and lending, and takes the queue's messages out of the window.
func (q *queue) stop() {
	r := q.member.receiver
	q.stopped, q.waiting, q.room, q.waitingBytes = true, nil, nil, 0
	q.timer.Stop()
	r.ready = slices.DeleteFunc(r.ready, func(other *queue) bool { return other == q })
	r.lent -= q.lent
	q.lent = 0
}

// forget ends the receiver's dealings with the queue.
func (q *queue) forget() {
	q.stop()
	delete(q.member.receiver.sources, q.source)
	if q.member.queues[q.queueID] == q {
		delete(q.member.queues, q.queueID)
	}
}

// lose is forget for a queue whose deliveries can no longer be answered.
func (q *queue) lose() {
	q.forget()
	q.member.receiver.inbox.Lost(q.source)
}

// pull asks for more, if there is room for it and no pull is under way.
func (q *queue) pull() {
	r := q.member.receiver
	ahead := min(max(r.window/2, pullCount), pagesAhead*pullCount)
	if q.pulling || q.stopped || r.window == 0 || len(q.waiting) >= ahead || q.waitingBytes >= pullBytes {
		return
	}
	parks := q.next >= q.end
	q.pulling, q.resting, q.rechecks = true, false, 0
	q.ask(parks, false)
	if parks {
		q.timer.Reset(firstRecheck)
	} else if r.client.proxied {
		q.timer.Reset(laterRecheck)
	}
}

func (q *queue) ask(parks, recheck bool) {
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
		deliveries := got.decode(room.deliveries[:0], reply)
		nothing := err != nil || got.next == p.from && !got.reset
		r.mu.Lock()
		defer r.mu.Unlock()
		// The broker tells of a reset once, to any pull, even one that has been overtaken.
		if current := q.member.queues[q.queueID]; err == nil && got.reset && current != nil && !current.stopped {
			current.take(&got, nil)
			return
		}
		if q.turn != turn || q.stopped || recheck && nothing || s.Conn.Broken() {
			return
		}
		q.turn++
		switch {
		case err != nil:
			q.failed(err)
		case nothing && parks && time.Since(asked) < pullRest:
			q.rest(pullRest)
		default:
			q.take(&got, deliveries)
		}
	})
}

// pageRoom is where a page is decoded. It is pooled, being larger than most pages.
type pageRoom struct {
	records    [pullCount]remoting.Record
	deliveries [pullCount]driver.Delivery
}

var pageRooms = sync.Pool{New: func() any { return new(pageRoom) }}

func (room *pageRoom) free() {
	*room = pageRoom{}
	pageRooms.Put(room)
}

// decode fills the empty deliveries with the page's messages, and cuts the page
// short where they grow too large.
func (p *page) decode(deliveries []driver.Delivery, reply *remoting.Command) []driver.Delivery {
	size := 0
	for i := range p.records {
		record := &p.records[i]
		if size > inflatedPerPull {
			p.next = record.QueueOffset
			break
		}
		record.Body = reply.Keep(record.Body)
		deliveries = append(deliveries, decode(record))
		deliveries[i].Receipt.Tag = uint64(record.QueueOffset)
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
	case q.stopped || !q.pulling:
	case q.resting:
		q.pulling = false
		q.pull()
	default:
		q.ask(false, true)
		if q.rechecks++; q.rechecks == 1 || r.client.proxied {
			q.timer.Reset(laterRecheck)
		}
	}
}

func (q *queue) rest(d time.Duration) {
	q.resting = true
	q.timer.Reset(d)
}

func (q *queue) failed(err error) {
	r := q.member.receiver
	if r.client.saysDeleted(err) || remoting.Refused(err, remoting.NoSuchGroup) {
		for _, t := range r.topics() {
			t.heed(err)
		}
		if !r.failed { // someone has deleted it, and the next Receive makes it again
			r.failed = true
			r.inbox.Fail(explain(err, "pulling "+r.crew.what))
		}
		return
	}
	if q.failures++; backoff.WorthLogging(q.failures) {
		r.client.cfg.Logger.Warn("mq: cannot pull a RocketMQ queue; trying again", q.attributes("error", err)...)
	}
	q.rest(backoff.Reconnect.After(q.failures))
}

func (q *queue) attributes(more ...any) []any {
	m := q.member
	return append([]any{"topic", q.topic, "group", m.receiver.name, "broker", m.broker.name, "queue", q.index}, more...)
}

// take accepts the answer to a pull.
func (q *queue) take(got *page, deliveries []driver.Delivery) {
	m, r := q.member, q.member.receiver
	if got.reset || got.next < q.next {
		r.client.cfg.Logger.Warn("mq: a RocketMQ queue's offset was reset, or lies past its end", q.attributes("from", q.next, "to", got.next)...)
		if q.lose(); got.reset || m.private() {
			m.newQueue(q.queueID, got.next).stored = -1
		} else {
			m.overshot[q.queueID] = q.floor()
		}
		signal(m.changed)
		return
	}
	m.intact[q.queueID] = time.Now()
	if got.moved && got.next > q.next {
		r.client.cfg.Logger.Error("mq: RocketMQ deleted messages before they were consumed; see its fileReservedTime",
			q.attributes("from", q.next, "to", got.next)...)
	}
	if len(deliveries) == 0 {
		if got.next == q.next {
			got.end = got.next // park, whatever the broker says is there
		}
		signal(m.dirty) // what was filtered out or deleted moves the floor
	}
	q.next, q.end, q.pulling, q.failures = got.next, got.end, false, 0
	for i := range deliveries {
		q.pulled(int64(deliveries[i].Receipt.Tag))
	}
	q.add(deliveries)
	r.lend()
	q.pull()
}

// add queues messages to be lent.
func (q *queue) add(deliveries []driver.Delivery) {
	if len(deliveries) == 0 {
		return
	}
	for i := range deliveries {
		d := &deliveries[i]
		d.Receipt.Source = q.source
		q.waitingBytes += len(d.Body)
	}
	if len(q.waiting) == 0 {
		q.member.receiver.ready = append(q.member.receiver.ready, q)
	}
	if cap(q.waiting)-len(q.waiting) < len(deliveries) { // lending has eaten into it from the front
		q.room = slices.Grow(q.room[:0], len(q.waiting)+len(deliveries))
		q.room = append(q.room, q.waiting...)
		clear(q.room[len(q.room):cap(q.room)])
		q.waiting = q.room
	}
	q.waiting = append(q.waiting, deliveries...)
}

// putBack queues a released message to be lent again, in its place.
func (q *queue) putBack(record *remoting.Record) {
	if q.stopped {
		return
	}
	d := decode(record)
	d.Receipt.Tag = uint64(record.QueueOffset)
	q.mark(record.QueueOffset, waiting)
	q.add([]driver.Delivery{d})
	slices.SortFunc(q.waiting, func(a, b driver.Delivery) int { return cmp.Compare(a.Receipt.Tag, b.Receipt.Tag) })
}
