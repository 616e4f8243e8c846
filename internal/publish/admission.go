package publish

import (
	"context"
	"fmt"
	"maps"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/list"
	"github.com/mq/mq/internal/wait"
)

// Amount measures messages.
type Amount struct{ Count, Bytes int }

func (a Amount) plus(b Amount) Amount { return Amount{a.Count + b.Count, a.Bytes + b.Bytes} }
func (a Amount) eighth() Amount       { return Amount{a.Count / 8, a.Bytes / 8} }
func (a Amount) within(b Amount) bool { return a.Count <= b.Count && a.Bytes <= b.Bytes }

// destination is the account of one address, so that one that stalls holds up no other.
type destination struct {
	address     driver.Address
	held        Amount
	waiting     int           // publishers that wait for room
	turn        chan struct{} // lines those up, or small messages would starve a large one
	resend      list.List[Pending]
	resendTimer *time.Timer
	failing     bool
}

func (p *Publisher) destinationLocked(to driver.Address) *destination {
	if p.latest != nil && p.latest.address == to {
		return p.latest
	}
	if p.latest = p.destinations[to]; p.latest == nil {
		if len(p.destinations) >= p.sweepAt {
			maps.DeleteFunc(p.destinations, func(_ driver.Address, d *destination) bool {
				return p.sweepAt > 0 && d.held.Count+d.waiting == 0 && !d.failing
			})
			p.sweepAt = 2*len(p.destinations) + 1024
		}
		p.latest = &destination{address: to, turn: make(chan struct{}, 1)}
		p.destinations[to] = p.latest
	}
	return p.latest
}

// fitsLocked has a destination leave an eighth of what it holds free for the others,
// if there are any. One that holds nothing may overdraw the limit, which also lets a
// message go that is larger than all of it.
func (p *Publisher) fitsLocked(d *destination, more Amount) bool {
	if d.held.Count == 0 {
		return p.held.within(p.Limit.plus(p.Limit.eighth()))
	}
	total := p.held.plus(more)
	if len(p.destinations) > 1 {
		total = total.plus(d.held.eighth())
	}
	return total.within(p.Limit)
}

// admit queues all of batch, which has one address, once there is room, or none of it.
func (p *Publisher) admit(ctx context.Context, batch []*Pending, deadline time.Time) error {
	if err := ctx.Err(); err != nil || len(batch) == 0 {
		return err
	}
	more := Amount{Count: len(batch)}
	for _, m := range batch {
		more.Bytes += m.size
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	d := p.destinationLocked(batch[0].Out.To)
	if d.waiting > 0 || !p.fitsLocked(d, more) {
		if err := p.awaitRoomLocked(ctx, d, more); err != nil {
			return fmt.Errorf("mq: too many unconfirmed messages: %w", err)
		}
		if batch[0].async { // its time starts with its admission
			deadline = time.Now().Add(wait.CallTimeout)
		}
	}
	if p.closed.Load() {
		return driver.ErrClosed
	}
	for _, m := range batch {
		p.enqueueLocked(m, d, deadline)
	}
	return nil
}

// awaitRoomLocked releases the mutex meanwhile.
func (p *Publisher) awaitRoomLocked(ctx context.Context, d *destination, more Amount) error {
	ctx, cancel := wait.Bounded(ctx)
	defer cancel()
	d.waiting++
	defer func() { d.waiting-- }()

	p.mu.Unlock()
	select {
	case d.turn <- struct{}{}:
		defer func() { <-d.turn }()
		p.mu.Lock()
	case <-ctx.Done():
		p.mu.Lock()
		return ctx.Err()
	}
	return p.awaitProgressLocked(ctx, func() bool { return p.closed.Load() || p.fitsLocked(d, more) })
}

// awaitProgressLocked releases the mutex until ready.
func (p *Publisher) awaitProgressLocked(ctx context.Context, ready func() bool) error {
	for !ready() {
		if p.progress == nil {
			p.progress = make(chan struct{})
		}
		progress := p.progress
		p.mu.Unlock()
		err := wait.For(ctx, progress)
		p.mu.Lock()
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *Publisher) enqueueLocked(m *Pending, d *destination, deadline time.Time) {
	p.sequence++
	m.sequence, m.destination, m.deadline = p.sequence, d, deadline
	p.held, d.held = p.held.plus(Amount{1, m.size}), d.held.plus(Amount{1, m.size})
	p.pending.Push(&m.inPending, m)
	p.expireByLocked(deadline)
	if (p.Caps.Ordering || m.Chain != nil) && m.Out.Key != "" && m.Out.DueAt.IsZero() {
		p.joinKeyLocked(m)
		return
	}
	p.queue.Push(&m.inQueue, m)
	p.callSenderLocked()
}

// refuse fails a message that was never admitted.
func (p *Publisher) refuse(m *Pending, err error) {
	m.body.Free()
	m.Out, m.body = driver.Outgoing{}, nil
	p.mu.Lock()
	m.resolveLocked(err)
	p.mu.Unlock()
	if m.callback != nil {
		m.callback(err)
	}
}

func (p *Publisher) interruptLocked(m *Pending, cause error) {
	if !m.resolved {
		m.uncertain = m.uncertain || m.slot != nil
		p.finishLocked(m, m.giveUp(cause))
	}
}

// finishLocked gives m its result. A call to announceLocked is due.
func (p *Publisher) finishLocked(m *Pending, err error) {
	m.inQueue.Unlink()
	m.inKey.Unlink()
	if m.slot == nil {
		p.freeLocked(m)
	}
	if m.callback == nil {
		m.inPending.Unlink()
	} else {
		p.answered.Push(&m.inQueue, m)
	}
	m.resolveLocked(err)
}

func (p *Publisher) freeLocked(m *Pending) {
	less := Amount{-1, -m.size}
	p.held, m.destination.held = p.held.plus(less), m.destination.held.plus(less)
	m.body.Free()
	m.body, m.Out.Body, m.Out.Headers = nil, nil, nil
	if m.keyQueue != nil {
		p.advanceKeyLocked(m.keyQueue)
		m.keyQueue = nil
	}
}

// announceLocked wakes the waiters, and has the callbacks run.
func (p *Publisher) announceLocked() {
	if p.progress != nil {
		close(p.progress)
		p.progress = nil
	}
	if !p.calling && p.answered.Len() > 0 {
		p.calling = true
		go p.runCallbacks()
	}
}

// runCallbacks sends for another goroutine before each callback, in case that one
// blocks. Quick callbacks so share a few goroutines.
func (p *Publisher) runCallbacks() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.calling = false
	for m := p.answered.Front(); m != nil; m = p.answered.Front() {
		m.inQueue.Unlink()
		p.announceLocked()
		p.runCallbackLocked(m)
	}
}

// runCallbackLocked releases the mutex meanwhile.
func (p *Publisher) runCallbackLocked(m *Pending) {
	p.mu.Unlock()
	defer func() { // also if it ends its goroutine
		p.mu.Lock()
		m.inPending.Unlink()
		p.announceLocked()
	}()
	m.callback(m.err)
}

// expireByLocked has the one expiry timer fire no later than deadline.
func (p *Publisher) expireByLocked(deadline time.Time) {
	if deadline.IsZero() || p.expiry != nil && !deadline.Before(p.expiresAt) || p.life.Err() != nil {
		return
	}
	wait.StopTimer(&p.expiry)
	p.expiresAt = deadline
	p.expiry = time.AfterFunc(time.Until(deadline), p.expire)
}

func (p *Publisher) expire() {
	const step = 50 * time.Millisecond // between sweeps, while many expire in a row
	p.mu.Lock()
	defer p.mu.Unlock()
	wait.StopTimer(&p.expiry)
	now := time.Now()
	for m := range p.pending.All() {
		switch {
		case m.resolved || m.deadline.IsZero():
		case m.deadline.After(now):
			p.expireByLocked(now.Add(max(m.deadline.Sub(now), step)))
		default:
			p.interruptLocked(m, fmt.Errorf("no confirm within %v: %w", wait.CallTimeout, context.DeadlineExceeded))
		}
	}
	p.announceLocked()
}
