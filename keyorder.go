package mq

import (
	"sync"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/list"
)

// orderKey names the messages that must be stored in the order of their admission.
type orderKey struct {
	to  driver.Address
	key string
}

// keyQueue holds the unresolved messages of one orderKey. Only its first waits in the
// publisher's queue, and takes the rest along, so one batch at a time has the key.
type keyQueue struct {
	key      orderKey
	messages list.List[Confirmation]
	sending  int
}

var spareKeyQueues = sync.Pool{New: func() any { return new(keyQueue) }}

func (p *publisher) keepsOrderOf(out *driver.Outgoing) bool {
	return p.ordering && out.Key != "" && out.DueAt.IsZero()
}

// joinKey lines c up behind the earlier messages of its key.
func (p *publisher) joinKey(c *Confirmation) {
	key := orderKey{c.out.To, c.out.Key}
	q := p.keys[key]
	if q == nil {
		q, _ = spareKeyQueues.Get().(*keyQueue)
		q.key, p.keys[key] = key, q
		p.keyCount.Add(1)
	}
	c.keyQueue = q
	q.messages.Push(&c.inKey, c)
	p.advanceKey(q)
}

// advanceKey queues the first message of a key, unless a batch has the key.
func (p *publisher) advanceKey(q *keyQueue) {
	switch first := q.messages.Front(); {
	case q.sending > 0:
	case first == nil:
		delete(p.keys, q.key)
		p.keyCount.Add(-1)
		q.key = orderKey{}
		spareKeyQueues.Put(q)
	case !first.queued.Linked():
		p.queue.Push(&first.queued, first)
		p.summon()
	}
}
