package mem

import (
	"bytes"
	"maps"
	"sync"

	"github.com/mq/mq/driver"
)

// broker is a set of topics. Its one mutex guards everything in them.
type broker struct {
	mu     sync.Mutex
	topics map[string]*topic
}

type topic struct {
	groups  map[string]*queue
	queues  []*queue // of groups and of private receivers
	backlog []*driver.Message
}

// newRecord makes the copy that all of a topic's queues share.
func newRecord(m *driver.Message) *driver.Message {
	record := *m
	record.Body, record.Headers = bytes.Clone(m.Body), maps.Clone(m.Headers)
	// As on a real broker, times are the wall clock's.
	record.Timestamp, record.DueAt = m.Timestamp.Round(0), m.DueAt.Round(0)
	return &record
}

func (b *broker) topic(name string) *topic {
	t := b.topics[name]
	if t == nil {
		t = &topic{groups: map[string]*queue{}}
		b.topics[name] = t
	}
	return t
}

func (b *broker) store(to driver.Address, record *driver.Message) {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.topic(to.Topic)
	if to.Group != "" {
		t.group(to.Group).add(record)
		return
	}
	if len(t.queues) == 0 {
		t.backlog = append(t.backlog, record)
	}
	for _, q := range t.queues {
		q.add(record)
	}
}

func (t *topic) group(name string) *queue {
	q := t.groups[name]
	if q == nil {
		q = t.private()
		t.groups[name] = q
		for _, record := range t.backlog {
			q.add(record)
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
