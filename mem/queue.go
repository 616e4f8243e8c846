package mem

import (
	"bytes"
	"cmp"
	"container/heap"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/gammazero/deque"

	"github.com/mq/mq/driver"
)

// queue holds one group's messages.
type queue struct {
	mode     driver.Mode
	joined   bool // its mode is fixed
	members  []*member
	next     int // the member whose turn it is
	ready    deque.Deque[entry]
	delayed  schedule
	sequence uint64
	timer    *time.Timer // for the earliest delayed message, while there are members
	timerAt  time.Time
	batch    []driver.Delivery
}

type entry struct {
	*driver.Message
	sequence     uint64
	redeliveries int
}

func (q *queue) add(record *driver.Message) {
	q.sequence++
	if e := (entry{Message: record, sequence: q.sequence}); record.DueAt.IsZero() {
		q.ready.PushBack(e)
	} else {
		heap.Push(&q.delayed, e)
	}
	q.dispatch()
}

// dispatch lends ready messages to the members in turn, as far as they have room.
func (q *queue) dispatch() {
	q.promote()
	takers := q.members
	if q.mode == driver.Ordered {
		takers = takers[:min(1, len(takers))] // the rest stand by
	}
	for full := 0; full < len(takers) && q.ready.Len() > 0; {
		q.next = (q.next + 1) % len(takers)
		m := takers[q.next]
		share := min(m.window-len(m.lent), (q.ready.Len()+len(takers)-1)/len(takers))
		if full++; share > 0 {
			full = 0
			q.lend(m, share)
		}
	}
}

func (q *queue) lend(m *member, count int) {
	for range count {
		e := q.ready.PopFront()
		m.lastTag++
		m.lent[m.lastTag] = e
		d := driver.Delivery{Message: *e.Message, Receipt: driver.Receipt{Tag: m.lastTag}, Redeliveries: e.redeliveries}
		d.Body = bytes.Clone(d.Body)
		q.batch = append(q.batch, d)
	}
	m.inbox.Deliver(q.batch)
	clear(q.batch)
	q.batch = q.batch[:0]
}

// promote makes due messages ready, and sets the timer for the next.
func (q *queue) promote() {
	for len(q.delayed) > 0 && !q.delayed[0].DueAt.After(time.Now()) {
		e, _ := heap.Pop(&q.delayed).(entry)
		q.ready.PushBack(e)
	}
	if len(q.delayed) == 0 || len(q.members) == 0 || q.timer != nil && q.timerAt.Equal(q.delayed[0].DueAt) {
		return
	}
	q.stopTimer()
	b := q.members[0].conn.broker
	q.timerAt = q.delayed[0].DueAt
	q.timer = time.AfterFunc(time.Until(q.timerAt), func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		q.stopTimer()
		q.dispatch()
	})
}

func (q *queue) stopTimer() {
	if q.timer != nil {
		q.timer.Stop()
		q.timer = nil
	}
}

func (q *queue) stats() driver.Stats {
	q.dispatch()
	stats := driver.Stats{Ready: int64(q.ready.Len()), Delayed: int64(len(q.delayed))}
	for _, m := range q.members {
		stats.InFlight += int64(len(m.lent))
	}
	return stats
}

// member is a driver.Receiver.
type member struct {
	conn    *conn
	topic   *topic
	queue   *queue
	inbox   driver.Inbox
	window  int
	lent    map[uint64]entry
	lastTag uint64
}

func (m *member) Ack(receipts []driver.Receipt) {
	m.conn.mu.Lock()
	defer m.conn.mu.Unlock()
	for _, r := range receipts {
		delete(m.lent, r.Tag)
	}
	m.queue.dispatch()
}

func (m *member) Release(receipts []driver.Receipt) {
	m.conn.mu.Lock()
	defer m.conn.mu.Unlock()
	for _, r := range slices.Backward(receipts) {
		m.giveBack(r.Tag)
	}
	m.queue.dispatch()
}

func (m *member) giveBack(tag uint64) {
	if e, lent := m.lent[tag]; lent {
		delete(m.lent, tag)
		e.redeliveries++
		m.queue.ready.PushFront(e)
	}
}

func (m *member) SetWindow(n int) {
	m.conn.mu.Lock()
	defer m.conn.mu.Unlock()
	m.window = n
	m.queue.dispatch()
}

func (m *member) Close(context.Context) error {
	m.conn.mu.Lock()
	defer m.conn.mu.Unlock()
	m.leave()
	return nil
}

// leave puts what m holds back at the front of the queue, in order.
func (m *member) leave() {
	q := m.queue
	delete(m.conn.members, m)
	for _, tag := range slices.Backward(slices.Sorted(maps.Keys(m.lent))) {
		m.giveBack(tag)
	}
	if q.members = slices.DeleteFunc(q.members, func(other *member) bool { return other == m }); len(q.members) == 0 {
		q.stopTimer()
	}
	if q.mode == driver.Private {
		m.topic.queues = slices.DeleteFunc(m.topic.queues, func(other *queue) bool { return other == q })
	}
	q.dispatch()
}

// schedule is a heap of delayed messages, the earliest first.
type schedule []entry

func (s schedule) Len() int      { return len(s) }
func (s schedule) Swap(i, j int) { s[i], s[j] = s[j], s[i] }

func (s schedule) Less(i, j int) bool {
	return cmp.Or(s[i].DueAt.Compare(s[j].DueAt), cmp.Compare(s[i].sequence, s[j].sequence)) < 0
}

func (s *schedule) Push(x any) {
	e, _ := x.(entry)
	*s = append(*s, e)
}

func (s *schedule) Pop() any {
	last := len(*s) - 1
	e := (*s)[last]
	*s = slices.Delete(*s, last, last+1)
	return e
}
