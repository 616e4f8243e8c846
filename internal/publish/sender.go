package publish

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
	// idle between large messages.
	pipelineBytes = 4 << 20

	// stallAfter is when a batch stops counting against the pipeline, so that a sick
	// queue or server cannot occupy every sender.
	stallAfter = 50 * time.Millisecond
)

var errBehindFailure = errors.New("mq: not sent, since an earlier message of its key failed")

// callSenderLocked calls a sender to the queue. If all are busy, the queue grows until
// one is free: that is the whole of batching, so a lone message waits for nothing.
func (p *Publisher) callSenderLocked() {
	if !p.senderCalled && p.queue.Len() > 0 {
		p.senderCalled = true
		p.wake <- struct{}{}
	}
}

// sender is one of the Pipeline. Its fields are guarded by the publisher's mutex.
type sender struct {
	busySince time.Time // zero between batches
	watchdog  *time.Timer
	replaced  bool
}

// watchLocked replaces a sender whose batch has stalled. Its timer is left to run out
// rather than set for each batch, which would cost a lone publisher a system call.
func (p *Publisher) watchLocked(s *sender) {
	s.watchdog = nil
	switch left := stallAfter - time.Since(s.busySince); {
	case s.busySince.IsZero():
	case left <= 0:
		s.replaced = true
		p.goroutines.Go(p.send)
	default:
		s.watchdog = time.AfterFunc(left, func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.watchLocked(s)
		})
	}
}

// send is one sender. It ends with the first batch that stalls, having been replaced.
func (p *Publisher) send() {
	var s sender
	var wire []*driver.Outgoing
	var batch []*Pending
	for replaced := false; !replaced; {
		for batch = batch[:0]; len(batch) == 0; batch, wire = p.take(&s, batch, wire[:0]) {
			select {
			case <-p.wake:
			case <-p.life.Done():
				return
			}
			if p.crowded.Load() {
				runtime.Gosched() // publishers that are ready to run join this batch
			}
		}
		p.Conn.Publish(p.life, wire)
		clear(wire)

		p.mu.Lock()
		for _, m := range batch {
			if m != nil {
				p.recordLocked(m, m.Out.Err)
			}
		}
		s.busySince, replaced = time.Time{}, s.replaced
		p.announceLocked()
		p.mu.Unlock()
	}
}

func (p *Publisher) take(s *sender, batch []*Pending, wire []*driver.Outgoing) ([]*Pending, []*driver.Outgoing) {
	p.mu.Lock()
	defer p.mu.Unlock()
	size := 0
	add := func(m *Pending) bool {
		if size += m.size; len(batch) == maxBatch || len(batch) > 0 && size > max(maxBatchBytes, pipelineBytes/p.Caps.Pipeline) {
			return false
		}
		m.inQueue.Unlink()
		m.Out.Err, m.Out.Completer = nil, m
		batch, wire = append(batch, m), append(wire, &m.Out)
		return true
	}
	for room := true; room && p.queue.Len() > 0; {
		switch first := p.queue.Front(); {
		case first.Chain.Broken():
			p.finishLocked(first, first.giveUp(errBehindFailure))
			p.announceLocked()
		case first.keyQueue == nil:
			room = add(first)
		default:
			for m := range first.keyQueue.messages.All() {
				if m != first && m.Chain.Broken() {
					break
				}
				if room = add(m); !room {
					break
				}
				m.keyQueue.sending++
			}
		}
	}
	for i, m := range batch {
		m.slot = &batch[i]
	}
	if len(batch) > 0 {
		if s.busySince = time.Now(); s.watchdog == nil {
			p.watchLocked(s)
		}
	}
	p.crowded.Store(p.held.Count > 1)
	p.senderCalled = false
	p.callSenderLocked()
	return batch, wire
}

// Complete implements driver.Completer.
func (m *Pending) Complete(err error) {
	p := m.publisher
	p.mu.Lock()
	defer p.mu.Unlock()
	p.recordLocked(m, err)
	p.announceLocked()
}

// recordLocked takes in the driver's result.
func (p *Publisher) recordLocked(m *Pending, err error) {
	*m.slot, m.slot = nil, nil
	if m.keyQueue != nil {
		m.keyQueue.sending--
	}
	switch d := m.destination; {
	case m.resolved:
		p.freeLocked(m)
	case err == nil:
		if d.failing && d.resend.Len() == 0 {
			p.recoverLocked(d)
		}
		p.finishLocked(m, nil)
	case !driver.Retryable(err):
		m.last = nil
		p.finishLocked(m, m.giveUp(err))
	default:
		if m.note(err); m.keyQueue == nil {
			p.resendLocked(m)
		} else {
			m.Out.Err = err
			p.advanceKeyLocked(m.keyQueue)
		}
	}
}

// resendLocked queues m again after its destination's backoff.
func (p *Publisher) resendLocked(m *Pending) {
	d := m.destination
	m.Out.Err = nil
	if d.resend.Push(&m.inQueue, m); d.resendTimer != nil || p.life.Err() != nil {
		return
	}
	if !d.failing {
		d.failing = true
		p.failing++
	}
	if p.resendRounds++; backoff.WorthLogging(p.resendRounds) { // the logger is the user's, and may publish
		go p.Log.Warn("mq: publishing failed; reconnecting and resending", "topic", d.address.Topic, "error", m.last)
	}
	d.resendTimer = time.AfterFunc(backoff.Reconnect.After(m.tries), func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		d.resendTimer = nil
		for m := range d.resend.All() {
			p.queue.Push(&m.inQueue, m)
		}
		p.callSenderLocked()
	})
}

// recoverLocked says that an outage is over, once no destination has anything to resend.
func (p *Publisher) recoverLocked(recovered *destination) {
	for _, d := range p.destinations {
		if d.failing && (d == recovered || d.held.Count == 0) {
			d.failing = false
			p.failing--
		}
	}
	if p.failing == 0 {
		p.resendRounds = 0
		go func() {
			p.Log.Info("mq: reconnected; publishing again")
			p.Reconnected()
		}()
	}
}

// single is a batch of one.
type single struct {
	out   driver.Outgoing
	batch [1]*driver.Outgoing
}

var singles = sync.Pool{New: func() any { return new(single) }}

// sendAlone publishes on the caller's goroutine, to a driver that never waits.
func (p *Publisher) sendAlone(out *driver.Outgoing) error {
	s, _ := singles.Get().(*single)
	s.out, s.batch[0] = *out, &s.out
	p.Conn.Publish(p.life, s.batch[:])
	err := s.out.Err
	s.out = driver.Outgoing{}
	singles.Put(s)
	return err
}
