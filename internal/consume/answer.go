package consume

import (
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/mq/mq/driver"
)

// Action is what is to become of a message. Package mq has the same values, up to Reject.
type Action int

// The actions.
const (
	Finish Action = iota
	Requeue
	Snooze
	Reject
	// Keep leaves the message unanswered and without its body, outside the in-flight
	// limit. It goes back to the broker when the subscription ends.
	Keep
	// Rotate sends the message to the back of its queue, marked with [Config.Pass].
	Rotate
	// RotateToSpare is Rotate with [driver.Outgoing.Spare].
	RotateToSpare
)

const (
	// DefaultDelay stands for the subscription's retry delay.
	DefaultDelay time.Duration = -1
	// MaxDelay is a year, leap years too.
	MaxDelay = 366 * 24 * time.Hour
)

// Outcome is the answer to a delivery.
type Outcome struct {
	Action Action
	Delay  time.Duration
	Err    error
}

// CheckDelay refuses a delay over MaxDelay.
func CheckDelay(delay time.Duration) error {
	if delay > MaxDelay {
		return fmt.Errorf("%w: a delay of %v is over the limit of 1 year", driver.ErrInvalid, delay)
	}
	return nil
}

// DueAfter returns a DueAt, which is zero for no delay.
func DueAfter(now time.Time, delay time.Duration) time.Time {
	if delay <= 0 {
		return time.Time{}
	}
	return now.Add(delay)
}

// Detached returns an attempt that belongs to no broker, and only records its answer.
// A listed one refuses any.
func Detached(listed bool) *Attempt {
	return &Attempt{sub: &Subscription{}, times: untimed, listed: listed}
}

// Number counts a message's attempts from 1.
func (a *Attempt) Number() int { return a.number }

// IsLast reports whether a failure would dead-letter the message.
func (a *Attempt) IsLast() bool { return a.sub.isLast(a.number) }

// DueAt is when the message was due, if it was delayed.
func (a *Attempt) DueAt() time.Time { return a.dueAt }

// Log is the subscription's.
func (a *Attempt) Log() *slog.Logger { return a.sub.log }

// SetManual says whether the handler's result is to be ignored.
func (a *Attempt) SetManual(manual bool) { a.manual.Store(manual) }

// Manual reports what SetManual was last given.
func (a *Attempt) Manual() bool { return a.manual.Load() }

// Answer answers by hand. While the handler runs, a Finish is sent before it returns.
func (a *Attempt) Answer(given Outcome, backOff bool) (err error) {
	a.sub.mu.Lock()
	if a.held {
		err = ErrResponded
	} else {
		a.held = a.holding && given.Action == Finish && a.staleLocked() == nil
	}
	held, running := a.held, !a.returned
	a.sub.mu.Unlock()
	if held {
		return err
	}
	if err = a.respond(given, backOff); err == nil && given.Action == Finish && running && a.session != nil {
		_, _ = a.session.flush() // the supervisor sees to what it reports
	}
	return err
}

// Answered returns the answer as it was given, if there is one yet.
func (a *Attempt) Answered() (Outcome, bool) {
	a.sub.mu.Lock()
	defer a.sub.mu.Unlock()
	if a.response == nil {
		return Outcome{Action: Finish}, a.held
	}
	return *a.response, true
}

// HoldFinish keeps a Finish from being carried out. release says whether there was one.
func (a *Attempt) HoldFinish() (release func() (finished bool)) {
	a.sub.mu.Lock()
	defer a.sub.mu.Unlock()
	outer := a.holding
	a.holding = true
	return sync.OnceValue(func() (finished bool) {
		a.sub.mu.Lock()
		defer a.sub.mu.Unlock()
		finished, a.holding, a.held = a.held, outer, false
		return finished
	})
}

// Touch renews the lease, and returns the error that an answer would get.
func (a *Attempt) Touch() error {
	a.sub.mu.Lock()
	defer a.sub.mu.Unlock()
	stale := a.staleLocked()
	if stale == nil && a.lease != nil {
		a.session.renewLocked(a.lease)
	}
	return stale
}
