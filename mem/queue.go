package mem

import (
	"bytes"
	"cmp"
	"container/heap"
	"slices"
	"time"

	"github.com/gammazero/deque"

	"github.com/mq/mq/driver"
)

// queue holds one group's messages.
type queue struct {
	mode     driver.Mode
	label    string // of a private receiver
	joined   bool   // its mode is fixed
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
	*record
	sequence     uint64
	redeliveries int
}

func (q *queue) add(r *record) {
	r.queues++
	q.sequence++
	if e := (entry{record: r, sequence: q.sequence}); r.DueAt.IsZero() {
		q.ready.PushBack(e)
	} else {
		heap.Push(&q.delayed, e)
	}
	q.dispatch()
}

// dispatch delivers ready messages to the members in turn, as far as they have room.
func (q *queue) dispatch() {
	q.promote()
	takers := q.members
	if q.mode == driver.Ordered {
		takers = takers[:min(1, len(takers))] // the rest stand by
	}
	for full := 0; full < len(takers) && q.ready.Len() > 0; {
		q.next = (q.next + 1) % len(takers)
		m := takers[q.next]
		share := min(m.room(), (q.ready.Len()+len(takers)-1)/len(takers))
		if full++; share > 0 {
			full = 0
			q.deliver(m, share)
		}
	}
}

func (q *queue) deliver(m *member, count int) {
	for range count {
		e := q.ready.PopFront()
		d := driver.Delivery{Message: e.Message, Receipt: driver.Receipt{Source: m.source, Tag: m.inFlight.add(e)}, Redeliveries: e.redeliveries}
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
