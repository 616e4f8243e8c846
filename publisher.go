package mq

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/list"
)

// publisher keeps the account of a client's unconfirmed messages: who may add
// one, when it expires, and who waits for it. sender.go moves them to the broker.
type publisher struct {
	conn               driver.Conn
	settings           *settings
	local, ordering    bool
	senders            int
	maxCount, maxBytes int

	life       context.Context
	end        context.CancelFunc
	goroutines sync.WaitGroup
	wake       chan struct{} // calls one sender to the queue
	turn       chan struct{} // lines up those who wait for room
	crowded    atomic.Bool   // the last batch was not alone
	closed     atomic.Bool   // written under mu
	keyCount   atomic.Int64  // len(keys)

	spareWaiters sync.Pool // not global, since a channel may not leave its synctest bubble

	mu           sync.Mutex
	pending      list.List[Confirmation] // from admission until the callback returns
	queue        list.List[Confirmation] // for the next batch
	resend       list.List[Confirmation] // waiting out the backoff
	answered     list.List[Confirmation] // resolved, with a callback to run
	calling      bool                    // a goroutine is on its way to those
	keys         map[orderKey]*keyQueue
	count, bytes int // of the messages that are held in memory
	sequence     uint64
	waiting      int           // publishers that wait for room
	progress     chan struct{} // closed when there is more room or less pending
	summoned     bool          // wake has been sent and not acted on
	failures     *failures
	outage       int // rounds of resending since the broker last took everything
	resendTimer  *time.Timer
	expiry       *time.Timer
	expiresAt    time.Time
}

func startPublisher(conn driver.Conn, caps driver.Capabilities, s *settings) *publisher {
	p := &publisher{
		conn: conn, settings: s, local: caps.Local, ordering: caps.Ordering, senders: max(caps.Pipeline, 1),
		maxCount: s.maxUnconfirmed, maxBytes: s.maxUnconfirmedBytes,
		wake: make(chan struct{}, 1), turn: make(chan struct{}, 1),
		failures: &failures{}, keys: map[orderKey]*keyQueue{},
	}
	p.life, p.end = context.WithCancel(context.Background())
	for range p.senders {
		p.goroutines.Go(p.send)
	}
	return p
}

// publish stores out and waits for the result.
func (p *publisher) publish(ctx context.Context, out *driver.Outgoing) error {
	var past history
	if p.local && ctx.Err() == nil && !p.closed.Load() && (out.Key == "" || p.keyCount.Load() == 0) {
		err := p.sendAlone(out)
		if err == nil || !transient(err) {
			return err
		}
		past.note(err)
	}
	c := p.newConfirmation()
	c.out, c.history, c.waiter = *out, past, p.newWaiter(1)
	c.seal()
	var deadline time.Time
	if _, ok := ctx.Deadline(); !ok {
		deadline = time.Now().Add(callTimeout)
	}
	batch := []*Confirmation{c}
	if err := p.admit(ctx, batch, deadline); err != nil {
		return c.giveUp(err)
	}
	p.wait(ctx, batch)
	return c.result()
}

// wait returns when all of batch, who share a waiter, have their results. It ends
// those that have none when ctx does.
func (p *publisher) wait(ctx context.Context, batch []*Confirmation) {
	w := batch[0].waiter
	defer p.spareWaiters.Put(w)
	select {
	case <-w.ready:
	case <-ctx.Done():
		p.abandon(ctx.Err(), batch...)
		<-w.ready
	}
}

// admit queues all of batch, once there is room, or none of it.
func (p *publisher) admit(ctx context.Context, batch []*Confirmation, deadline time.Time) error {
	if err := ctx.Err(); err != nil || len(batch) == 0 {
		return err
	}
	size := 0
	for _, c := range batch {
		size += c.size
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.waiting > 0 || !p.fits(len(batch), size) {
		if err := p.awaitRoom(ctx, len(batch), size); err != nil {
			return fmt.Errorf("mq: too many unconfirmed messages: %w", err)
		}
		if batch[0].async { // its time starts with its admission
			deadline = time.Now().Add(callTimeout)
		}
	}
	if p.closed.Load() {
		return ErrClosed
	}
	for _, c := range batch {
		p.enqueue(c, deadline)
	}
	return nil
}

// fits lets a message that is larger than the whole limit go alone.
func (p *publisher) fits(count, size int) bool {
	return p.count == 0 || p.count+count <= p.maxCount && p.bytes+size <= p.maxBytes
}

// awaitRoom serves waiters in turn, or small messages would starve a large one.
// It releases the mutex meanwhile.
func (p *publisher) awaitRoom(ctx context.Context, count, size int) error {
	ctx, cancel := bounded(ctx)
	defer cancel()
	p.waiting++
	defer func() { p.waiting-- }()

	p.mu.Unlock()
	select {
	case p.turn <- struct{}{}:
		defer func() { <-p.turn }()
		p.mu.Lock()
	case <-ctx.Done():
		p.mu.Lock()
		return ctx.Err()
	}
	return p.awaitProgress(ctx, func() bool { return p.closed.Load() || p.fits(count, size) })
}

// awaitProgress releases the mutex until ready.
func (p *publisher) awaitProgress(ctx context.Context, ready func() bool) error {
	for !ready() {
		if p.progress == nil {
			p.progress = make(chan struct{})
		}
		progress := p.progress
		p.mu.Unlock()
		err := await(ctx, progress)
		p.mu.Lock()
		if err != nil {
			return err
		}
	}
	return nil
}

// forward stores a message on the library's own behalf, and calls done with the
// result on another goroutine. It never waits for room, lest publishers hold up
// consumers: the in-flight limits bound these.
func (p *publisher) forward(out *driver.Outgoing, done func(error)) *Confirmation {
	c := p.newConfirmation()
	c.out, c.callback = *out, done
	c.seal()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.enqueue(c, time.Now().Add(callTimeout))
	if p.closed.Load() {
		p.finish(c, ErrClosed)
		p.announce()
	}
	return c
}

func (p *publisher) enqueue(c *Confirmation, deadline time.Time) {
	p.sequence++
	c.sequence, c.deadline = p.sequence, deadline
	p.count++
	p.bytes += c.size
	p.pending.Push(&c.pending, c)
	p.expireBy(deadline)
	if p.keepsOrderOf(&c.out) {
		p.joinKey(c)
		return
	}
	p.queue.Push(&c.queued, c)
	p.summon()
}

// refuse fails a message that was never admitted.
func (p *publisher) refuse(c *Confirmation, err error) {
	c.body.Free()
	c.out, c.body = driver.Outgoing{}, nil
	p.mu.Lock()
	c.resolve(err)
	p.mu.Unlock()
	if c.callback != nil {
		c.callback(err)
	}
}

// abandon fails those that have no result yet, and sends them no more.
func (p *publisher) abandon(cause error, batch ...*Confirmation) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range batch {
		p.interrupt(c, cause)
	}
	p.announce()
}

func (p *publisher) interrupt(c *Confirmation, cause error) {
	if !c.resolved {
		c.uncertain = c.uncertain || c.sending
		p.finish(c, c.giveUp(cause))
	}
}

// finish gives c its result. A call to announce is due.
func (p *publisher) finish(c *Confirmation, err error) {
	c.queued.Unlink()
	c.inKey.Unlink()
	if !c.sending {
		p.free(c)
	}
	if c.callback == nil {
		c.pending.Unlink()
	} else {
		p.answered.Push(&c.queued, c)
	}
	c.resolve(err)
}

func (p *publisher) free(c *Confirmation) {
	p.count--
	p.bytes -= c.size
	c.body.Free()
	c.body, c.out.Body, c.out.Headers = nil, nil, nil
	if c.keyQueue != nil {
		p.advanceKey(c.keyQueue)
		c.keyQueue = nil
	}
}

// announce wakes the waiters, and runs callbacks where they cannot hold up a sender.
func (p *publisher) announce() {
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
func (p *publisher) runCallbacks() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.calling = false
	for c := p.answered.Front(); c != nil; c = p.answered.Front() {
		c.queued.Unlink()
		p.announce()
		p.runCallback(c)
	}
}

func (p *publisher) runCallback(c *Confirmation) {
	p.mu.Unlock()
	defer func() { // also if it ends its goroutine
		p.mu.Lock()
		c.pending.Unlink()
		p.announce()
	}()
	c.callback(c.err)
}

// expireBy has the one expiry timer fire no later than deadline.
func (p *publisher) expireBy(deadline time.Time) {
	if deadline.IsZero() || p.life.Err() != nil || p.expiry != nil && !deadline.Before(p.expiresAt) {
		return
	}
	stopTimer(&p.expiry)
	p.expiresAt = deadline
	p.expiry = time.AfterFunc(time.Until(deadline), p.expire)
}

func (p *publisher) expire() {
	const step = 50 * time.Millisecond // between sweeps, while many expire in a row
	p.mu.Lock()
	defer p.mu.Unlock()
	stopTimer(&p.expiry)
	now := time.Now()
	for c := range p.pending.All() {
		switch {
		case c.resolved || c.deadline.IsZero():
		case c.deadline.After(now):
			p.expireBy(now.Add(max(c.deadline.Sub(now), step)))
		default:
			p.interrupt(c, fmt.Errorf("no confirm within %v: %w", callTimeout, context.DeadlineExceeded))
		}
	}
	p.announce()
}

func stopTimer(timer **time.Timer) {
	if *timer != nil {
		(*timer).Stop()
		*timer = nil
	}
}

func (p *publisher) flush(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	err := p.awaitPending(ctx)
	return errors.Join(err, p.takeFailures())
}

// awaitPending waits for what is pending now, not for what follows.
func (p *publisher) awaitPending(ctx context.Context) error {
	last := p.sequence
	err := p.awaitProgress(ctx, func() bool {
		oldest := p.pending.Front()
		return oldest == nil || oldest.sequence > last
	})
	if err != nil {
		return fmt.Errorf("%w: %d messages have no result yet: %w", ErrUnconfirmed, p.pending.Len(), err)
	}
	return nil
}

func (p *publisher) takeFailures() error {
	failed := p.failures
	p.failures = &failures{}
	return failed.err()
}

// shutdown flushes, fails what is left when ctx ends, and closes the connection.
func (p *publisher) shutdown(ctx context.Context) error {
	p.mu.Lock()
	p.closed.Store(true)
	p.announce()
	err := p.awaitPending(ctx)
	for c := range p.pending.All() {
		p.interrupt(c, ErrClosed)
	}
	p.announce()
	p.end()
	stopTimer(&p.expiry)
	stopTimer(&p.resendTimer)
	failed := p.takeFailures()
	p.mu.Unlock()

	closeErr := p.conn.Close()
	p.goroutines.Wait()
	return errors.Join(err, failed, closeErr)
}
