// Package batch lets each message of a batch pass through middleware on a goroutine of
// its own, as it would alone, and brings them together again for one handler.
package batch

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// stragglerWait is how long a batch waits for a message that middleware is holding
// up. It cannot wait for all: middleware might let only a few through at a time.
const stragglerWait = 100 * time.Millisecond

// Item is a message that has passed the middleware. The handler sets its Result.
type Item[T any] struct {
	Ctx    context.Context
	Value  T
	Result error

	index   int
	handled chan struct{}
}

// Slot is one message's way into its batch.
type Slot[T any] struct {
	index   int
	handle  func([]*Item[T])
	arrived chan<- *Item[T]
	over    <-chan struct{}
}

// Join waits until the batch has been handled, and returns this message's result.
func (s *Slot[T]) Join(ctx context.Context, value T) error {
	item := &Item[T]{Ctx: ctx, Value: value, index: s.index, handled: make(chan struct{})}
	select {
	case s.arrived <- item:
		<-item.handled
	case <-s.over: // middleware passed it on after returning
		s.handle([]*Item[T]{item})
	}
	return item.Result
}

// Run calls pass for n messages side by side, and returns when all have. Middleware may
// drop a message or pass it on again, so handle may be called any number of times.
func Run[T any](n int, pass func(i int, slot *Slot[T]), handle func([]*Item[T])) {
	arrived, left, over := make(chan *Item[T]), make(chan struct{}), make(chan struct{})
	defer close(over)
	for i := range n {
		go func() {
			defer func() { left <- struct{}{} }()
			pass(i, &Slot[T]{i, handle, arrived, over})
		}()
	}

	var items []*Item[T]
	var timeout <-chan time.Time
	for running := n; running > 0; {
		timedOut := false
		select {
		case item := <-arrived:
			if items = append(items, item); timeout == nil {
				timeout = time.After(stragglerWait)
			}
		case <-left:
			running--
		case <-timeout:
			timedOut = true
		}
		if len(items) > 0 && (timedOut || len(items) >= running) {
			slices.SortStableFunc(items, func(a, b *Item[T]) int { return a.index - b.index })
			var call sync.WaitGroup // a handler can end its goroutine, as t.Fatal does
			call.Go(func() { handle(items) })
			call.Wait()
			for _, item := range items {
				close(item.handled)
			}
			items, timeout = nil, nil
		}
	}
}

// Context lasts as long as any of the items' contexts. It has the values of base and
// none of theirs, each of which belongs to one message.
func Context[T any](base context.Context, items []*Item[T]) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancelCause(base)
	deadline, limited := time.Time{}, true
	for _, item := range items {
		at, has := item.Ctx.Deadline()
		if limited = limited && has; at.After(deadline) {
			deadline = at
		}
	}
	stopDeadline := func() {}
	if limited {
		ctx, stopDeadline = context.WithDeadline(ctx, deadline)
	}

	var ended atomic.Int64
	stops := make([]func() bool, len(items))
	for i, item := range items {
		stops[i] = context.AfterFunc(item.Ctx, func() {
			// Past the deadline, the error is to be DeadlineExceeded.
			if int(ended.Add(1)) == len(items) && (!limited || time.Now().Before(deadline)) {
				cancel(context.Cause(item.Ctx))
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
