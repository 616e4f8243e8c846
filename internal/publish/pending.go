package publish

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/bufpool"
	"github.com/mq/mq/internal/list"
	"github.com/mq/mq/internal/origin"
	"github.com/mq/mq/internal/wait"
)

// Pending is a message on its way to the broker, and then its result.
type Pending struct {
	// Out and Chain are for a [Compose] to fill.
	Out   driver.Outgoing
	Chain *origin.Chain

	publisher *Publisher
	id        string
	size      int
	async     bool // its failure is for Flush to report, unless collected

	// The rest is guarded by the publisher's mutex, as is Out but while it is being sent.
	body                      *bufpool.Copy
	inPending, inQueue, inKey list.Node[Pending]
	destination               *destination
	keyQueue                  *keyQueue // set where its order matters
	slot                      **Pending // its place in a batch, while it is being sent
	sequence                  uint64
	deadline                  time.Time // zero if a caller's context stands for it
	history

	resolved, collected bool
	err                 error
	done                chan struct{} // made on demand
	waiter              *waiter
	callback            func(error)
	listedIn            *failures
}

// history is what the failed tries of one write have left behind.
type history struct {
	tries     int
	uncertain bool // one of them may have stored the message
	last      error
}

func (h *history) note(err error) {
	h.tries++
	h.uncertain = h.uncertain || errors.Is(err, driver.ErrUnconfirmed)
	h.last = err
}

// giveUp returns the error of a write that ends for the given cause.
func (h *history) giveUp(cause error) error {
	if driver.Retryable(h.last) {
		cause = fmt.Errorf("%w (after %w)", cause, h.last)
	}
	if h.uncertain && !errors.Is(cause, driver.ErrUnconfirmed) {
		return fmt.Errorf("%w: %w", driver.ErrUnconfirmed, cause)
	}
	return cause
}

var sparePending = sync.Pool{New: func() any { return new(Pending) }}

func newPending() *Pending {
	m, _ := sparePending.Get().(*Pending)
	return m
}

// seal copies the body, so that the caller's buffer is free even if it stops
// waiting while the driver reads the message. Nobody may change the headers.
func (m *Pending) seal(p *Publisher) {
	m.publisher, m.id, m.size, m.body = p, m.Out.ID, m.Out.Size(), bufpool.Clone(m.Out.Body)
	m.Out.Body = m.body.Bytes
}

// result is the last use of a resolved message that no user has seen. After a
// failure a sender may still have it, and a callback may not have run.
func (m *Pending) result() error {
	if m.err != nil || m.callback != nil {
		return m.err
	}
	*m = Pending{}
	sparePending.Put(m)
	return nil
}

// waiter lets one caller wait for any number of results.
type waiter struct {
	missing int // guarded by the publisher's mutex
	ready   chan struct{}
}

func (p *Publisher) newWaiter(results int) *waiter {
	w, spare := p.spareWaiters.Get().(*waiter)
	if !spare {
		w = &waiter{ready: make(chan struct{}, 1)}
	}
	w.missing = results
	return w
}

// ID is the message's ID.
func (m *Pending) ID() string { return m.id }

// Done is closed when the result is known.
func (m *Pending) Done() <-chan struct{} {
	m.publisher.mu.Lock()
	defer m.publisher.mu.Unlock()
	if m.done == nil {
		if m.done = make(chan struct{}); m.resolved {
			close(m.done)
		}
	}
	return m.done
}

// Wait collects the result.
func (m *Pending) Wait(ctx context.Context) error {
	if err := wait.For(ctx, m.Done()); err != nil {
		return fmt.Errorf("%w: stopped waiting: %w", driver.ErrUnconfirmed, err)
	}
	if m.err != nil {
		m.publisher.mu.Lock()
		defer m.publisher.mu.Unlock()
		m.collectLocked()
	}
	return m.err
}

// OnDone has f collect the result.
func (m *Pending) OnDone(f func(err error)) {
	m.publisher.mu.Lock()
	m.collectLocked()
	resolved := m.resolved
	if earlier := m.callback; !resolved && earlier != nil {
		m.callback = func(err error) { earlier(err); f(err) }
	} else if !resolved {
		m.callback = f
	}
	m.publisher.mu.Unlock()
	if resolved {
		f(m.err)
	}
}

func (m *Pending) resolveLocked(err error) {
	if m.resolved, m.err = true, err; !driver.Stored(err) {
		m.Chain.Break()
	}
	if err != nil && m.async && !m.collected {
		m.publisher.failures.add(m)
	}
	if m.done != nil {
		close(m.done)
	}
	if w := m.waiter; w != nil {
		if w.missing--; w.missing == 0 {
			w.ready <- struct{}{}
		}
	}
}

func (m *Pending) collectLocked() {
	if f := m.listedIn; !m.collected && f != nil {
		f.count--
		f.first = slices.DeleteFunc(f.first, func(other *Pending) bool { return other == m })
	}
	m.collected = true
}

// failures are the failed async publishes that nobody has asked about. Only the
// first few are kept, so that a long outage takes no more memory than a short one.
type failures struct {
	count int
	first []*Pending
	// unlisted keeps the kind of the failures beyond those.
	unlisted error
}

func (f *failures) add(m *Pending) {
	const listed = 16
	m.listedIn = f
	f.count++
	if len(f.first) < listed {
		f.first = append(f.first, m)
	} else if !errors.Is(f.unlisted, driver.ErrUnconfirmed) {
		f.unlisted = m.err
	}
}

func (f *failures) err() error {
	if f.count == 0 {
		return nil
	}
	var errs []error
	for _, m := range f.first {
		errs = append(errs, fmt.Errorf("message %q: %w", m.id, m.err))
	}
	if more := f.count - len(f.first); more > 0 {
		errs = append(errs, fmt.Errorf("and %d more, such as: %w", more, f.unlisted))
	}
	return fmt.Errorf("mq: %d async publishes failed: %w", f.count, errors.Join(errs...))
}
