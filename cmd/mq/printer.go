package main

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/mq/mq"
)

const (
	// The first messages are written one by one, so that head takes just what it shows.
	singleWrites = 1000
	// After those, batches grow while each message is taken within quickWrite.
	quickWrite = time.Millisecond
	maxBatch   = 256
	// A larger body gains little from a batch, and is not left waiting in memory.
	maxBatchedBody = 16 << 10
)

// printer is the handler of sub. It answers each message once that is written, or cannot be.
type printer struct {
	app   *app
	flags *subFlags

	queue    chan queued
	batching atomic.Bool

	done chan struct{}
	err  error // set before done is closed

	// The rest is run's alone.
	sub       mq.Subscription
	printed   int
	batchSize int
	text      []byte
}

// queued is a message to write. Its handler waits for answered, unless that is nil.
type queued struct {
	*mq.Delivery
	answered chan error
}

func newPrinter(a *app, f *subFlags) *printer {
	return &printer{app: a, flags: f, queue: make(chan queued, maxBatch), done: make(chan struct{}), batchSize: 1}
}

// HandleMessage returns early only for a quick reader. A slow one thus keeps the
// window small, and leaves the backlog to the group's other members.
func (p *printer) HandleMessage(ctx context.Context, d *mq.Delivery) error {
	q := queued{Delivery: d}
	if p.batching.Load() && len(d.Body) <= maxBatchedBody {
		d.DisableAutoResponse()
	} else {
		q.answered = make(chan error, 1)
	}
	select {
	case p.queue <- q:
	case <-ctx.Done():
		return q.Snooze(0)
	}
	if q.answered == nil {
		return nil
	}
	select {
	case result := <-q.answered:
		return result
	case <-p.app.graceCtx.Done():
		return mq.Snooze(0)
	}
}

// answer ignores a lost lease, as the broker then delivers the message again.
func (q queued) answer(written bool) {
	switch {
	case q.answered != nil && written:
		q.answered <- nil
	case q.answered != nil:
		q.answered <- mq.Snooze(0)
	case written:
		_ = q.Finish()
	default:
		_ = q.Snooze(0)
	}
}

// run writes until it is done, and then hands back what still comes.
func (p *printer) run(ctx context.Context, sub mq.Subscription) {
	p.sub = sub
	p.err = p.writeAll(ctx)
	sub.Pause()
	close(p.done)
	for {
		select {
		case q := <-p.queue:
			q.answer(false)
		case <-p.app.graceCtx.Done():
			return
		}
	}
}

func (p *printer) writeAll(ctx context.Context) error {
	var batch []queued
	for ctx.Err() == nil {
		var idle <-chan time.Time
		if p.flags.idle > 0 {
			idle = time.After(p.flags.idle) // the time spent writing is not idleness
		}
		select {
		case <-ctx.Done():
		case <-idle:
			// Silence then says nothing about the group.
			if state := p.sub.State(); state == mq.StateReconnecting || state == mq.StateDegraded {
				return fmt.Errorf("%w: a connection was down when --idle ran out", mq.ErrUnavailable)
			}
			return nil
		case first := <-p.queue:
			batch = append(batch[:0], first)
			for len(batch) < p.batchSize && len(p.queue) > 0 && p.printed+len(batch) != p.flags.count {
				batch = append(batch, <-p.queue)
			}
			if over, err := p.writeBatch(batch); over {
				return err
			}
		}
	}
	return p.flags.interrupted(ctx)
}

func (p *printer) writeBatch(batch []queued) (over bool, err error) {
	began := time.Now()
	err = p.write(batch)
	p.printed += len(batch)
	if time.Since(began) > time.Duration(len(batch))*quickWrite {
		p.batchSize = max(p.batchSize/2, 1)
	} else if p.printed >= singleWrites {
		p.batchSize = min(2*p.batchSize, maxBatch)
	}
	p.batching.Store(p.batchSize > 1)

	if over = err != nil || p.printed == p.flags.count; over {
		p.sub.Pause() // before the last answer, so that no further message starts
	}
	for _, q := range batch {
		q.answer(err == nil)
	}
	return over, err
}

// write sends the last message apart. A reader may discard what it has read ahead, and
// only its coming back for more shows that it has used the rest.
func (p *printer) write(batch []queued) (err error) {
	last := 0
	p.text = p.text[:0]
	for _, q := range batch {
		start := len(p.text)
		if p.text, err = p.app.appendDelivery(p.text, q.Delivery, p.flags); err != nil {
			return err
		}
		if len(p.text) > start {
			last = start
		}
	}
	if last > 0 {
		if err := p.app.write(p.text[:last]); err != nil {
			return err
		}
	}
	return p.app.write(p.text[last:])
}
