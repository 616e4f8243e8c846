package mq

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
)

// Confirmation is the result of a [Client.PublishAsync], which may be yet to come.
type Confirmation struct {
	publisher *publisher
	id        string
	size      int
	chain     *origin.Chain
	async     bool // its failure is for Flush to report, unless collected

	// The rest is guarded by the publisher's mutex, but for out while sending.
	out      driver.Outgoing
	body     *bufpool.Copy
	pending  list.Node[Confirmation]
	queued   list.Node[Confirmation]
	inKey    list.Node[Confirmation]
	keyQueue *keyQueue // set where its order matters
	sequence uint64
	deadline time.Time // zero if a caller's context stands for it
	sending  bool
	history

	resolved  bool
	err       error
	done      chan struct{} // made on demand
	waiter    *waiter
	callback  func(error)
	collected bool
	listedIn  *failures
}

// history is what the failed tries of one write have left behind.
type history struct {
	tries     int
	uncertain bool // one of them may have stored the message
	last      error
}

func (h *history) note(err error) {
	h.tries++
	h.uncertain = h.uncertain || errors.Is(err, ErrUnconfirmed)
	h.last = err
}

// giveUp returns the error of a write that ends for the given cause.
func (h *history) giveUp(cause error) error {
	if h.last != nil && transient(h.last) {
		cause = fmt.Errorf("%w (after %w)", cause, h.last)
	}
	if h.uncertain && !errors.Is(cause, ErrUnconfirmed) {
		return fmt.Errorf("%w: %w", ErrUnconfirmed, cause)
	}
	return cause
}

var spareConfirmations = sync.Pool{New: func() any { return new(Confirmation) }}

// newConfirmation returns one whose out is to be filled, and then sealed.
func (p *publisher) newConfirmation() *Confirmation {
	c, _ := spareConfirmations.Get().(*Confirmation)
	c.publisher = p
	return c
}

// seal copies the body, so that the caller's buffer is free even if it stops
// waiting while the driver reads the message. Nobody may change the headers.
func (c *Confirmation) seal() {
	c.id, c.size, c.body = c.out.ID, c.out.Size(), bufpool.Clone(c.out.Body)
	c.out.Body = c.body.Bytes
}

// result is the last use of a resolved Confirmation that no user has seen. After
// a failure a sender may still have it, and a callback may not have run.
func (c *Confirmation) result() error {
	if c.err != nil || c.callback != nil {
		return c.err
	}
	*c = Confirmation{}
	spareConfirmations.Put(c)
	return nil
}

// waiter lets one caller wait for any number of results.
type waiter struct {
	missing int // guarded by the publisher's mutex
	ready   chan struct{}
}

func (p *publisher) newWaiter(results int) *waiter {
	w, spare := p.spareWaiters.Get().(*waiter)
	if !spare {
		w = &waiter{ready: make(chan struct{}, 1)}
	}
	w.missing = results
	return w
}

// ID is the message's ID.
func (c *Confirmation) ID() string { return c.id }

// Done is closed when the result is known.
func (c *Confirmation) Done() <-chan struct{} {
	c.publisher.mu.Lock()
	defer c.publisher.mu.Unlock()
	if c.done == nil {
		if c.done = make(chan struct{}); c.resolved {
			close(c.done)
		}
	}
	return c.done
}

// Wait returns the result, as [Client.Publish] would. If ctx ends first, the error
// matches [ErrUnconfirmed], the publish goes on, and Wait may be called again.
func (c *Confirmation) Wait(ctx context.Context) error {
	if err := await(ctx, c.Done()); err != nil {
		return fmt.Errorf("%w: stopped waiting: %w", ErrUnconfirmed, err)
	}
	if c.err != nil {
		c.publisher.mu.Lock()
		defer c.publisher.mu.Unlock()
		c.collect()
	}
	return c.err
}

// OnDone has f called with the result: at once if that is known, and otherwise on
// another goroutine. f may publish, but must not call Flush or Shutdown, which
// wait for it.
func (c *Confirmation) OnDone(f func(err error)) {
	c.publisher.mu.Lock()
	c.collect()
	resolved := c.resolved
	if earlier := c.callback; !resolved && earlier != nil {
		c.callback = func(err error) { earlier(err); f(err) }
	} else if !resolved {
		c.callback = f
	}
	c.publisher.mu.Unlock()
	if resolved {
		f(c.err)
	}
}

// resolve fixes the result. The publisher's mutex is held.
func (c *Confirmation) resolve(err error) {
	if c.resolved, c.err = true, err; !wasStored(err) {
		c.chain.Break()
	}
	if err != nil && c.async && !c.collected {
		c.publisher.failures.add(c)
	}
	if c.done != nil {
		close(c.done)
	}
	if w := c.waiter; w != nil {
		if w.missing--; w.missing == 0 {
			w.ready <- struct{}{}
		}
	}
}

func (c *Confirmation) collect() {
	if !c.collected && c.listedIn != nil {
		c.listedIn.remove(c)
	}
	c.collected = true
}

// failures are the failed async publishes that nobody has asked about. Only the
// first few are kept, so that a long outage takes no more memory than a short one.
type failures struct {
	count int
	first []*Confirmation
	// unlisted keeps the kind of the failures beyond those.
	unlisted error
}

func (f *failures) add(c *Confirmation) {
	const listed = 16
	c.listedIn = f
	f.count++
	if len(f.first) < listed {
		f.first = append(f.first, c)
	} else if !errors.Is(f.unlisted, ErrUnconfirmed) {
		f.unlisted = c.err
	}
}

func (f *failures) remove(c *Confirmation) {
	f.count--
	f.first = slices.DeleteFunc(f.first, func(other *Confirmation) bool { return other == c })
}

func (f *failures) err() error {
	if f.count == 0 {
		return nil
	}
	var errs []error
	for _, c := range f.first {
		errs = append(errs, fmt.Errorf("message %q: %w", c.id, c.err))
	}
	if more := f.count - len(f.first); more > 0 {
		errs = append(errs, fmt.Errorf("and %d more, such as: %w", more, f.unlisted))
	}
	return fmt.Errorf("mq: %d async publishes failed: %w", f.count, errors.Join(errs...))
}
