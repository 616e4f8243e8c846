package publish

import (
	"sync"

	"github.com/mq/mq/internal/list"
)

// orderKey names the messages that must be stored in the order of their admission.
type orderKey struct {
	to  *destination
	key string
}

// keyQueue holds the unresolved messages of one orderKey. Only its first waits in the
// publisher's queue, and takes the rest along, so one batch at a time has the key.
type keyQueue struct {
	key      orderKey
	messages list.List[Pending]
	sending  int
}

var spareKeyQueues = sync.Pool{New: func() any { return new(keyQueue) }}

// joinKeyLocked lines m up behind the earlier messages of its key.
func (p *Publisher) joinKeyLocked(m *Pending) {
	key := orderKey{m.destination, m.Out.Key}
	q := p.keys[key]
	if q == nil {
		q, _ = spareKeyQueues.Get().(*keyQueue)
		q.key, p.keys[key] = key, q
		p.keyCount.Add(1)
	}
	m.keyQueue = q
	q.messages.Push(&m.inKey, m)
	p.advanceKeyLocked(q)
}

// advanceKeyLocked queues the first message of a key, unless a batch has the key.
func (p *Publisher) advanceKeyLocked(q *keyQueue) {
	switch first := q.messages.Front(); {
	case q.sending > 0:
	case first == nil:
		delete(p.keys, q.key)
		p.keyCount.Add(-1)
		q.key = orderKey{}
		spareKeyQueues.Put(q)
	case first.Out.Err != nil:
		p.resendLocked(first)
	case !first.inQueue.Linked():
		p.queue.Push(&first.inQueue, first)
		p.callSenderLocked()
	}
}
