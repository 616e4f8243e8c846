// Package publish takes messages to the broker: it admits them within a limit, sends
// them in batches, resends them through an outage, and gives each its result.
//
// A message passes through admission.go, waits in a queue or behind its key
// (keyorder.go), and is sent by sender.go. One mutex guards all of it, and is never
// held while calling a driver or a user's code.
package publish

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/list"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

// Config is what a [Publisher] needs of its client.
type Config struct {
	Conn        driver.Conn
	Caps        driver.Capabilities
	Limit       Amount // of unconfirmed messages
	Log         *slog.Logger
	Reconnected func()
}

// Publisher keeps the account of a client's unconfirmed messages.
type Publisher struct {
	Config
	life       context.Context
	end        context.CancelFunc
	goroutines sync.WaitGroup // the senders
	wake       chan struct{}  // calls one sender to the queue
	crowded    atomic.Bool    // the last batch was not alone
	closed     atomic.Bool    // written under mu
	keyCount   atomic.Int64   // len(keys)

	spareWaiters sync.Pool // not global, since a channel may not leave its synctest bubble

	mu           sync.Mutex
	pending      list.List[Pending] // from admission until the callback returns
	queue        list.List[Pending] // for the next batch
	answered     list.List[Pending] // resolved, with a callback to run
	keys         map[orderKey]*keyQueue
	destinations map[driver.Address]*destination
	latest       *destination // spares most messages the map
	sweepAt      int          // the number of destinations at which idle ones are dropped
	held         Amount       // in memory
	sequence     uint64
	progress     chan struct{} // closed when there is more room or less pending
	senderCalled bool          // wake has been sent and not acted on
	calling      bool          // a goroutine is on its way to the callbacks
	failures     *failures
	failing      int // destinations that are resending
	resendRounds int // since none was
	expiry       *time.Timer
	expiresAt    time.Time
}

// Start returns a Publisher, which owns cfg.Conn until its Shutdown.
func Start(cfg Config) *Publisher {
	p := &Publisher{
		Config: cfg, wake: make(chan struct{}, 1), failures: &failures{},
		keys: map[orderKey]*keyQueue{}, destinations: map[driver.Address]*destination{},
	}
	p.Caps.Pipeline = max(p.Caps.Pipeline, 1)
	p.life, p.end = context.WithCancel(context.Background())
	for range p.Caps.Pipeline {
		p.goroutines.Go(p.send)
	}
	return p
}

// MaxSize is the largest message that a user may publish.
func (p *Publisher) MaxSize() int { return p.Caps.MaxSize - stored.ReservedSize }

// TooLarge returns the error for a message over MaxSize.
func (p *Publisher) TooLarge(size int) error {
	return fmt.Errorf("%w: the message has %d bytes; the limit on this %s broker is %d", driver.ErrTooLarge, size, p.Caps.Broker, p.MaxSize())
}

// Publish stores out and waits for the result.
func (p *Publisher) Publish(ctx context.Context, out *driver.Outgoing) error {
	var past history
	if p.Caps.Local && ctx.Err() == nil && !p.closed.Load() && (out.Key == "" || p.keyCount.Load() == 0) {
		err := p.sendAlone(out)
		if err == nil || !driver.Retryable(err) {
			return err
		}
		past.note(err)
	}
	m := newPending()
	m.Out, m.history, m.waiter = *out, past, p.newWaiter(1)
	m.seal(p)
	var deadline time.Time
	if _, ok := ctx.Deadline(); !ok {
		deadline = time.Now().Add(wait.CallTimeout)
	}
	batch := []*Pending{m}
	if err := p.admit(ctx, batch, deadline); err != nil {
		return m.giveUp(err)
	}
	p.await(ctx, batch)
	return m.result()
}

// Copy is Publish for a message whose original is dropped if this returns nil.
func (p *Publisher) Copy(ctx context.Context, out *driver.Outgoing) error {
	if err := p.Publish(ctx, out); !driver.Stored(err) {
		return err
	}
	return nil
}

// Async publishes m in the background, or fails it with a refusal. callback may be nil.
func (p *Publisher) Async(ctx context.Context, m *Pending, callback func(error), refusal error) {
	m.async, m.callback = true, callback
	if m.seal(p); refusal == nil {
		refusal = p.admit(ctx, []*Pending{m}, time.Now().Add(wait.CallTimeout))
	}
	if refusal != nil {
		p.refuse(m, refusal)
	}
}

// Compose fills in the i-th message of a batch, or refuses it. callback may be nil.
type Compose func(i int, m *Pending) (callback func(error), refusal error)

// Batch publishes n messages to one address. It returns their errors, or nil for none.
func (p *Publisher) Batch(ctx context.Context, n int, compose Compose) (errs []error) {
	ctx, cancel := wait.Bounded(ctx)
	defer cancel()
	caller, all := p.newWaiter(n), make([]*Pending, n)

	// A large batch goes in parts, so that the limit on unconfirmed messages holds.
	part, size := make([]*Pending, 0, min(n, maxBatch)), 0
	admit := func() {
		if err := p.admit(ctx, part, time.Time{}); err != nil {
			for _, m := range part {
				p.refuse(m, err)
			}
		}
		part, size = part[:0], 0
	}
	for i := range all {
		m := newPending()
		callback, refusal := compose(i, m)
		all[i], m.waiter, m.callback = m, caller, callback
		if m.seal(p); refusal != nil {
			p.refuse(m, refusal)
			continue
		}
		if len(part) == min(maxBatch, p.Limit.Count) || size+m.size > min(maxBatchBytes, p.Limit.Bytes) {
			admit()
		}
		part, size = append(part, m), size+m.size
	}
	admit()
	p.await(ctx, all)

	for i, m := range all {
		if err := m.result(); err != nil {
			if errs == nil {
				errs = make([]error, n)
			}
			errs[i] = err
		}
	}
	return errs
}

// await returns when all of batch, who share a waiter, have their results. It ends
// those that have none when ctx does.
func (p *Publisher) await(ctx context.Context, batch []*Pending) {
	w := batch[0].waiter
	defer p.spareWaiters.Put(w)
	select {
	case <-w.ready:
	case <-ctx.Done():
		p.Abandon(ctx.Err(), batch...)
		<-w.ready
	}
}

// Forward stores a message on the library's own behalf, and calls done with the
// result on another goroutine. It never waits for room, lest publishers hold up
// consumers: the in-flight limits bound these.
func (p *Publisher) Forward(out *driver.Outgoing, done func(error)) *Pending {
	m := newPending()
	m.Out, m.callback = *out, done
	m.seal(p)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.enqueueLocked(m, p.destinationLocked(out.To), time.Now().Add(wait.CallTimeout))
	if p.closed.Load() {
		p.finishLocked(m, driver.ErrClosed)
		p.announceLocked()
	}
	return m
}

// Abandon fails those that have no result yet, and sends them no more.
func (p *Publisher) Abandon(cause error, batch ...*Pending) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, m := range batch {
		p.interruptLocked(m, cause)
	}
	p.announceLocked()
}

// Persist makes a write of the driver's as Publish would, again and again through an
// outage. resent says that an earlier try may have been stored as well.
func Persist(ctx context.Context, write func(context.Context) error) (resent bool, err error) {
	ctx, cancel := wait.Bounded(ctx)
	defer cancel()
	var past history
	for ctx.Err() == nil {
		if err = write(ctx); err == nil {
			return past.uncertain, nil
		}
		if past.note(err); !driver.Retryable(err) {
			return past.uncertain, past.giveUp(err)
		}
		_ = backoff.Sleep(ctx, backoff.Reconnect.After(past.tries))
	}
	return past.uncertain, past.giveUp(ctx.Err())
}

// Flush waits for what is pending now, and reports the async failures that nobody collected.
func (p *Publisher) Flush(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	err := p.awaitPendingLocked(ctx)
	return errors.Join(err, p.takeFailuresLocked())
}

func (p *Publisher) awaitPendingLocked(ctx context.Context) error {
	last := p.sequence
	err := p.awaitProgressLocked(ctx, func() bool {
		oldest := p.pending.Front()
		return oldest == nil || oldest.sequence > last
	})
	if err != nil {
		return fmt.Errorf("%w: %d messages have no result yet: %w", driver.ErrUnconfirmed, p.pending.Len(), err)
	}
	return nil
}

func (p *Publisher) takeFailuresLocked() error {
	failed := p.failures
	p.failures = &failures{}
	return failed.err()
}

// Shutdown flushes, fails what is left when ctx ends, and closes the connection.
func (p *Publisher) Shutdown(ctx context.Context) error {
	p.mu.Lock()
	p.closed.Store(true)
	p.announceLocked()
	err := p.awaitPendingLocked(ctx)
	for m := range p.pending.All() {
		p.interruptLocked(m, driver.ErrClosed)
	}
	p.announceLocked()
	p.end()
	wait.StopTimer(&p.expiry)
	for _, d := range p.destinations {
		wait.StopTimer(&d.resendTimer)
	}
	failed := p.takeFailuresLocked()
	p.mu.Unlock()

	closeErr := p.Conn.Close()
	p.goroutines.Wait()
	return errors.Join(err, failed, closeErr)
}
