// Package wait has the small pieces of waiting that the engine's packages share.
package wait

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// CallTimeout bounds a call whose context has no deadline.
const CallTimeout = 30 * time.Second

// Bounded gives ctx the CallTimeout if it has no deadline.
func Bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, CallTimeout)
}

// For waits for done, and prefers it to an ended context.
func For(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
	case <-ctx.Done():
		if !Closed(done) {
			return ctx.Err()
		}
	}
	return nil
}

// Call runs a user's function on a goroutine of its own, and returns when ctx ends even if
// that does not. A panic is its error.
func Call(ctx context.Context, f func() error) error {
	err, done := errors.New("its goroutine exited"), make(chan struct{})
	go func() {
		defer close(done)
		defer func() {
			if cause := recover(); cause != nil {
				err = fmt.Errorf("panic: %v", cause)
			}
		}()
		err = f()
	}()
	if ended := For(ctx, done); ended != nil {
		return ended
	}
	return err
}

// Closed reports whether ch is closed.
func Closed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

// Notify leaves one wake-up in ch, whose capacity is 1.
func Notify(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// StopTimer stops and clears a timer, if there is one.
func StopTimer(timer **time.Timer) {
	if *timer != nil {
		(*timer).Stop()
		*timer = nil
	}
}
