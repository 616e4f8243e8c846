package mem

import (
	"context"
	"slices"

	"github.com/mq/mq/driver"
)

// member is a driver.Receiver.
type member struct {
	conn     *conn
	topic    *topic
	queue    *queue
	inbox    driver.Inbox
	guest    bool
	window   int
	inFlight inFlight
	source   driver.Source
	// rewinding says that source is being withdrawn.
	rewinding bool
}

func (m *member) room() int {
	if m.rewinding {
		return 0
	}
	return m.window - m.inFlight.len()
}

func (m *member) Addressable() bool { return true }

func (m *member) Ack(receipts []driver.Receipt) {
	m.conn.mu.Lock()
	defer m.conn.mu.Unlock()
	for _, r := range receipts {
		if e, held := m.inFlight.take(r.Tag); held {
			e.acknowledge()
		}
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
	if e, held := m.inFlight.take(tag); held {
		if m.queue.mode != driver.Ordered { // only a crash counts there, and none outlives the broker
			e.redeliveries++
		}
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

func (m *member) Rewind(source driver.Source) {
	m.conn.mu.Lock()
	defer m.conn.mu.Unlock()
	if m.rewinding || source != m.source {
		return
	}
	m.rewinding = true
	settled := m.inbox.Withdraw(source)
	go func() {
		<-settled
		m.conn.mu.Lock()
		defer m.conn.mu.Unlock()
		m.giveBackAll()
		m.source++
		m.rewinding = false
		m.queue.dispatch()
	}()
}

// giveBackAll puts what m holds at the front of the queue, in order.
func (m *member) giveBackAll() {
	for _, tag := range slices.Backward(m.inFlight.tags()) {
		m.giveBack(tag)
	}
}

func (m *member) leave() {
	q := m.queue
	if _, joined := m.conn.members[m]; !joined {
		return
	}
	delete(m.conn.members, m)
	m.giveBackAll()
	if q.members = slices.DeleteFunc(q.members, func(other *member) bool { return other == m }); len(q.members) == 0 {
		q.stopTimer()
	}
	if q.mode == driver.Private {
		m.topic.remove(q)
		if m.guest {
			m.topic.guests--
		}
	}
	q.dispatch()
}
