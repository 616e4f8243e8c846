package rocket

import (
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

// pullingLocked reports whether the member has a use for messages, if only to offer them.
func (m *member) pullingLocked() bool {
	r := m.receiver
	return r.window > 0 || m.sharing && !r.closing
}

// pullLocked asks for more, if there is room for it and no pull is under way.
func (q *queue) pullLocked() {
	r := q.member.receiver
	ahead := min(max(r.window/2, pullCount), pagesAhead*pullCount)
	if q.pulling || q.stopped || !q.member.pullingLocked() || len(q.waiting) >= ahead || q.waitingBytes >= pullBytes {
		return
	}
	q.pulling, q.resting, q.rechecks = true, false, 0
	if parks := q.next >= q.end; parks || len(r.blocked) == 0 && r.hasRoomLocked(q.pageBytes) {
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
	p := pull{from: q.next, count: pullCount}
	if !recheck {
		q.longParked = parks && len(q.entries) == 0 && !r.client.proxied
	}
	if parks && q.longParked {
		p.hold = quietHold
	} else if parks {
		p.hold = pullHold
	}
	if q.topic == r.topic.name {
		p.tags = r.tags
	} else if q.labelled() {
		p.tags = tagFilter([]string{r.label})
	}
	// A connection that cannot send is broken, and its member starts afresh.
	_ = s.Skim(s.pullRequest(q.queueID, r.name, p), func(reply *remoting.Command, err error) {
		room := pageRooms.Get().(*pageRoom)
		var got page
		defer room.free(&got)
		if err == nil {
			got, err = readPage(reply, p.from, room.records[:])
		}
		deliveries := q.decode(&got, room, reply)
		nothing := err != nil && !r.client.saysGone(err) || err == nil && got.next == p.from && !got.reset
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
		q.turn, q.dry = q.turn+1, nothing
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

func (room *pageRoom) free(used *page) {
	n := min(len(used.records), pullCount)
	clear(room.records[:n])
	clear(room.deliveries[:n])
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
		deliveries[i].Receipt.Tag, deliveries[i].Redeliveries = uint64(record.QueueOffset), q.member.receiver.copyCount(q.topic, record)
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
		if q.rechecks++; q.rechecks == 1 && !q.dry || r.client.proxied {
			q.timer.Reset(laterRecheck)
		}
	}
}

func (q *queue) restLocked(d time.Duration) {
	q.resting = true
	q.timer.Reset(d)
}

// saysGone reports whether err means that the topic or the group has been deleted.
func (c *conn) saysGone(err error) bool {
	return c.saysDeleted(err) || remoting.Refused(err, remoting.NoSuchGroup)
}

func (q *queue) failedLocked(err error) {
	r := q.member.receiver
	if r.client.saysGone(err) {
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
