package nats

import (
	"crypto/rand"
	"errors"
	"strconv"

	"github.com/mq/mq/driver"
)

const (
	headerBatch         = "Nats-Batch-Id"
	headerBatchSequence = "Nats-Batch-Sequence"
	headerBatchCommit   = "Nats-Batch-Commit"

	// atomicDepth round trips cost more than the server's staging of a batch.
	atomicDepth = 4
	// maxAtomic is the server's default limit on a batch.
	maxAtomic = 1000
)

// sendAtomic sends an address's keyed messages at once, for the server to store all or none.
func (f *flight) sendAtomic(c *conn, to driver.Address) {
	var batch []int
	for i, largest := 0, c.Capabilities().MaxSize; i < len(f.slots) && len(batch) < maxAtomic; i++ {
		if m := &f.slots[i]; m.To == to && m.Key != "" && m.DueAt.IsZero() {
			if m.Size() > largest { // a plain client's, which may not fit
				break
			}
			batch = append(batch, i)
		}
	}
	id, e := rand.Text(), &f.encoder
	for n, i := range batch {
		m := &f.slots[i]
		e.encode(&m.Message)
		e.Subject, e.Reply = m.target(c), ""
		e.set(headerBatch, id)
		e.set(headerBatchSequence, strconv.Itoa(n+1))
		if n == len(batch)-1 {
			e.set(headerBatchCommit, "1")
			e.Reply, m.batch = f.replyTo[i], batch
		}
		m.inBatch, m.sentTo = true, e.Subject
		f.awaited++
		_ = f.socket.PublishMsg(&e.Msg) // the socket has broken, or the server will find the batch incomplete
	}
}

// finishAtomic sends the messages of a refused batch one at a time, so that each gets its own result.
func (f *flight) finishAtomic(c *conn, batch []int, err error) {
	if err == nil || errors.Is(err, driver.ErrUnconfirmed) {
		for _, i := range batch {
			f.finish(c, i, err)
		}
		return
	}
	f.failed = true
	for _, i := range batch {
		f.slots[i].inBatch, f.slots[i].sentTo = false, ""
		f.awaited--
	}
	for _, i := range batch {
		if f.slots[i].depth == 0 {
			f.send(c, i)
		}
	}
}
