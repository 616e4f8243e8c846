package mem

import (
	"maps"
	"slices"
	"sync"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/bufpool"
)

// broker is a set of topics. Its one mutex guards everything in them.
type broker struct {
	mu     sync.Mutex
	topics map[string]*topic
}

type topic struct {
	groups  map[string]*queue
	queues  []*queue // of groups and of private receivers
	guests  int      // the private receivers that only watch
	backlog []*record
}

// record is the copy of a message that all of a topic's queues share.
type record struct {
	driver.Message
	body   *bufpool.Copy
	queues int // that have yet to acknowledge it
}

var spareRecords = sync.Pool{New: func() any { return new(record) }}

func newRecord(m *driver.Message) *record {
	r, _ := spareRecords.Get().(*record)
	r.Message, r.body = *m, bufpool.Clone(m.Body)
	r.Body, r.Headers = r.body.Bytes, maps.Clone(m.Headers)
	// As on a real broker, times are the wall clock's.
	r.Timestamp, r.DueAt = m.Timestamp.Round(0), m.DueAt.Round(0)
	return r
}

func (r *record) acknowledge() {
	if r.queues--; r.queues == 0 {
		r.body.Free()
		*r = record{}
		spareRecords.Put(r)
	}
}

func (b *broker) topic(name string) *topic {
	t := b.topics[name]
	if t == nil {
		t = &topic{groups: map[string]*queue{}}
		b.topics[name] = t
	}
	return t
}

func (b *broker) storeLocked(to driver.Address, noGroups bool, r *record) {
	t := b.topic(to.Topic)
	if to.Group != "" && !noGroups {
		t.group(to.Group).add(r)
		return
	}
	if len(t.queues) == t.guests && !noGroups {
		r.queues++
		t.backlog = append(t.backlog, r)
	}
	for _, q := range t.queues {
		if to.Group == "" || to.Group == q.label {
			q.add(r)
		}
	}
}

func (t *topic) group(name string) *queue {
	q := t.groups[name]
	if q == nil {
		q = t.private()
		t.groups[name] = q
		for _, r := range t.backlog {
			q.add(r)
			r.queues--
		}
		t.backlog = nil
	}
	return q
}

func (t *topic) private() *queue {
	q := &queue{}
	t.queues = append(t.queues, q)
	return q
}

func (t *topic) remove(q *queue) {
	t.queues = slices.DeleteFunc(t.queues, func(other *queue) bool { return other == q })
}
