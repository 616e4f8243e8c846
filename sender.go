package mq

import (
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
)

// A batch is large enough to spread the cost of a write, and small enough not to
// keep the next one waiting.
const (
	maxBatch      = 1024
	maxBatchBytes = 1 << 20

	// pipelineBytes lets a short pipeline take larger batches, or the broker would
	// idle between large messages. It must all be written within one timeout.
	pipelineBytes = 4 << 20
)

var errBehindFailure = errors.New("mq: not sent, since an earlier message of its key failed")

// summon calls a sender to the queue. If all are busy, the queue grows until one
// is free: that is the whole of batching, so a lone message waits for nothing.
func (p *publisher) summon() {
	if !p.summoned && p.queue.Len() > 0 {
		p.summoned = true
		p.wake <- struct{}{}
	}
}

// send is one sender.
func (p *publisher) send() {
	var batch []*Confirmation
	var wire []*driver.Outgoing
	for {
		select {
		case <-p.wake:
		case <-p.life.Done():
			return
		}
		if p.crowded.Load() {
			runtime.Gosched() // publishers that are ready to run join this batch
		}
		if batch = p.take(batch[:0]); len(batch) == 0 {
			continue
		}
		wire = wire[:0]
		for _, c := range batch {
			wire = append(wire, &c.out)
		}
		p.conn.Publish(p.life, wire)
		p.record(batch)
		clear(batch)
		clear(wire)
	}
}

func (p *publisher) take(batch []*Confirmation) []*Confirmation {
	p.mu.Lock()
	defer p.mu.Unlock()
	size := 0
	add := func(c *Confirmation) bool {
		if size += c.size; len(batch) == maxBatch || len(batch) > 0 && size > max(maxBatchBytes, pipelineBytes/p.senders) {
			return false
		}
		c.queued.Unlink()
		c.sending, c.out.Err = true, nil
		batch = append(batch, c)
		return true
	}
	for room := true; room && p.queue.Len() > 0; {
		first := p.queue.Front()
		if first.chain.Broken() {
			p.finish(first, first.giveUp(errBehindFailure))
			p.announce()
			continue
		}
		if first.keyQueue == nil {
			room = add(first)
			continue
		}
		for c := range first.keyQueue.messages.All() {
			if c != first && c.chain.Broken() {
				break
			}
			if room = add(c); !room {
				break
			}
			c.keyQueue.sending++
		}
	}
	p.crowded.Store(p.count > 1)
	p.summoned = false
	p.summon()
	return batch
}

// record takes in the driver's results, and says when an outage begins or ends.
func (p *publisher) record(batch []*Confirmation) {
	var failure error
	tries, confirmed := 0, false

	p.mu.Lock()
	for _, c := range batch {
		if c.sending = false; c.keyQueue != nil {
			c.keyQueue.sending--
		}
		switch err := c.out.Err; {
		case c.resolved:
			p.free(c)
		case err == nil:
			confirmed = true
			p.finish(c, nil)
		case transient(err):
			c.note(err)
			failure, tries = err, c.tries
			if c.keyQueue == nil || c.keyQueue.messages.Front() == c {
				p.resend.Push(&c.queued, c)
			} else {
				p.advanceKey(c.keyQueue)
			}
		default:
			c.last = nil
			p.finish(c, c.giveUp(err))
		}
	}
	p.announce()
	newRound := failure != nil && p.resendTimer == nil
	recovered := confirmed && p.outage > 0 && p.resend.Len() == 0
	if newRound {
		p.outage++
		p.resendTimer = time.AfterFunc(backoff.Reconnect.After(tries), p.requeue)
	} else if recovered {
		p.outage = 0
	}
	round := p.outage
	p.mu.Unlock()

	// The logger and the hooks are the user's, and may publish.
	if newRound && backoff.WorthLogging(round) {
		go p.settings.Logger.Warn("mq: publishing failed; reconnecting and resending", "to", p.settings.place(), "error", failure)
	} else if recovered {
		go func() {
			p.settings.Logger.Info("mq: reconnected; publishing again", "to", p.settings.place())
			p.settings.hooks.reconnected()
		}()
	}
}

// requeue ends the backoff of the messages that failed.
func (p *publisher) requeue() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.resendTimer = nil
	for c := range p.resend.All() {
		p.queue.Push(&c.queued, c)
	}
	p.summon()
}

// single is a batch of one.
type single struct {
	out   driver.Outgoing
	batch [1]*driver.Outgoing
}

var singles = sync.Pool{New: func() any { return new(single) }}

// sendAlone publishes on the caller's goroutine, to a driver that never waits.
func (p *publisher) sendAlone(out *driver.Outgoing) error {
	s, _ := singles.Get().(*single)
	s.out, s.batch[0] = *out, &s.out
	p.conn.Publish(p.life, s.batch[:])
	err := s.out.Err
	s.out = driver.Outgoing{}
	singles.Put(s)
	return err
}
