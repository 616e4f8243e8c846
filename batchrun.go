package mq

import (
	"context"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// stragglerWait is how long a batch waits for a message that middleware is holding
// up. It cannot wait for all: middleware might let only a few through at a time.
const stragglerWait = 100 * time.Millisecond

// batchIsDue reports whether the waiting messages make a batch, and otherwise has
// them looked at again when they will. Until then they are unstarted, so they use
// up no handler timeout, and a pause or a shutdown hands them back.
func (s *subscription) batchIsDue() bool {
	first := s.ready.Front()
	if first == nil || s.turn != nil || s.owed.Len() > 0 || s.ready.Len() >= min(s.batch.size, s.limit()) {
		return true
	}
	left := s.batch.wait - time.Since(first.received)
	if left > 0 && s.batchTimer == nil {
		s.batchTimer = time.AfterFunc(left, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.batchTimer = nil
			s.rouse()
		})
	}
	return left <= 0
}

// runBatch starts a batch and sees it through. It releases the mutex meanwhile.
func (s *subscription) runBatch() {
	g := &gathering{arrived: make(chan *seat), left: make(chan struct{}), over: make(chan struct{})}
	var attempts []*attempt
	for l := s.startable(); l != nil && len(attempts) < s.batch.size; l = s.startable() {
		alone := l.hasTurn || l.Attempts > 0 && s.maxAttempts > 0 && l.Attempts+1 >= s.maxAttempts
		if alone && len(attempts) > 0 {
			break
		}
		a := s.start(l)
		a.berth = &berth{g, len(attempts)}
		attempts = append(attempts, a)
		if alone {
			break
		}
	}
	s.rouse()

	s.mu.Unlock()
	g.run(s, attempts)
	s.mu.Lock()

	for _, a := range attempts {
		a.returned = true
		a.concludeIfOver()
	}
}

// gathering lets each attempt of a batch pass through the middleware on a goroutine
// of its own, as it would alone, and brings them together again for the handler.
type gathering struct {
	arrived chan *seat
	left    chan struct{} // an attempt has come back out of the middleware
	over    chan struct{}
}

// berth is an attempt's place in its gathering.
type berth struct {
	*gathering
	place int
}

// seat is a delivery that has passed the middleware, and waits for its result.
type seat struct {
	ctx      context.Context
	delivery *Delivery
	result   chan error
}

// joinBatch is the handler that the middleware wraps.
func joinBatch(ctx context.Context, d *Delivery) error {
	a := d.state()
	if a.berth == nil {
		return fmt.Errorf("%w: middleware passed on a Delivery that is not a copy of the one it was given", ErrInvalid)
	}
	own := &seat{ctx, d, make(chan error, 1)}
	select {
	case a.berth.arrived <- own:
	case <-a.berth.over: // middleware passed it on after returning
		a.sub.callBatch([]*seat{own})
	}
	return <-own.result
}

// run returns when every attempt has. Middleware may drop a message or pass it on
// again, so the handler may be called any number of times.
func (g *gathering) run(s *subscription, attempts []*attempt) {
	defer close(g.over)
	for _, a := range attempts {
		s.goroutines.Go(func() {
			defer func() { g.left <- struct{}{} }()
			a.run()
		})
	}

	var seats []*seat
	var patience <-chan time.Time
	for running := len(attempts); running > 0; {
		impatient := false
		select {
		case arrival := <-g.arrived:
			if seats = append(seats, arrival); patience == nil {
				patience = time.After(stragglerWait)
			}
		case <-g.left:
			running--
		case <-patience:
			impatient = true
		}
		if len(seats) > 0 && (impatient || len(seats) >= running) {
			var call sync.WaitGroup // a handler can end its goroutine, as t.Fatal does
			call.Go(func() { s.callBatch(seats) })
			call.Wait()
			seats, patience = nil, nil
		}
	}
}

// callBatch calls the handler, and gives each seat its result.
func (s *subscription) callBatch(seats []*seat) {
	slices.SortStableFunc(seats, func(a, b *seat) int { return a.delivery.attempt.berth.place - b.delivery.attempt.berth.place })
	batch := &Batch{Deliveries: make([]*Delivery, len(seats)), contexts: make(map[*attempt]context.Context, len(seats))}
	for i, own := range seats {
		batch.Deliveries[i], batch.contexts[own.delivery.attempt] = own.delivery, own.ctx
	}
	ctx, release := s.batchContext(seats)

	err, crashed := errExited, true
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
			s.log.Error("mq: batch handler panicked", "messages", len(seats), "panic", cause, "stack", string(debug.Stack()))
		}
		release()
		for _, own := range seats {
			set, result := batch.Result(own.delivery)
			if !set {
				result = err
			}
			if crashed {
				own.delivery.attempt.manual.Store(false) // nobody may be left to answer
			}
			own.result <- result
		}
	}()
	err, crashed = s.batch.handle(ctx, batch), false
}

// batchContext lasts as long as any of the seats' contexts. It has none of their
// values, each of which belongs to one message.
func (s *subscription) batchContext(seats []*seat) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancelCause(context.WithValue(context.Background(), drainingKey{}, s.intakeOpen.Done()))
	deadline, limited := time.Time{}, true
	for _, own := range seats {
		at, has := own.ctx.Deadline()
		if limited = limited && has; at.After(deadline) {
			deadline = at
		}
	}
	stopDeadline := func() {}
	if limited {
		ctx, stopDeadline = context.WithDeadline(ctx, deadline)
	}

	var ended atomic.Int64
	stops := make([]func() bool, len(seats))
	for i, own := range seats {
		stops[i] = context.AfterFunc(own.ctx, func() {
			// Past the deadline, the error is to be DeadlineExceeded.
			if int(ended.Add(1)) == len(seats) && (!limited || time.Now().Before(deadline)) {
				cancel(context.Cause(own.ctx))
			}
		})
	}
	return ctx, func() {
		for _, stop := range stops {
			stop()
		}
		stopDeadline()
		cancel(nil)
	}
}
