package consume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/list"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

// Attempt is one run of the handler on one message. It is over when the handler
// has returned and the message is answered or taken away, in either order. It is
// also the handler's context, which costs nothing until the handler looks at it.
//
// The handler may keep it, so it cannot be reused, and its size sets the pace of
// the garbage collector. What most attempts lack is therefore behind pointers.
type Attempt struct {
	sub     *Subscription
	session *session
	source  driver.Source
	id      string
	number  int
	*times
	cancellable atomic.Pointer[cancellable]
	manual      atomic.Bool

	// The rest is guarded by the subscription's mutex.
	listed   bool // it is only shown, and takes no answer
	returned bool
	overdue  bool // the message was taken from the handler
	holding  bool // between HoldFinish and its release
	held     bool // Finish was called meanwhile
	node     list.Node[Attempt]
	lease    *lease    // until answered or taken away
	keyQueue *keyQueue // where it lingers
	response *Outcome
	cause    error // why the context has ended
}

type times struct {
	dueAt, deadline time.Time
	timer           *time.Timer // guarded by the subscription's mutex
}

type cancellable struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
}

// These are shared, and never written to.
var (
	untimed     = &times{}
	plainFinish = &Outcome{Action: Finish}
)

// Errors that package mq exports.
var (
	ErrResponded = errors.New("mq: delivery already answered")
	ErrLeaseLost = errors.New("mq: lease lost")
)

// ErrExited stands for the result of a user's function that ended its goroutine.
var ErrExited = errors.New("the handler's goroutine exited")

var (
	errTimedOut = fmt.Errorf("the handler ran past its timeout: %w", context.DeadlineExceeded)
	errListed   = fmt.Errorf("%w: a listed message is only a copy; use Redrive, or subscribe to its DeadLetterTopic", ErrLeaseLost)
)

// Run calls the handler, and answers for it unless it has done so itself.
func (a *Attempt) Run(handle Handler, m *driver.Message) {
	response, crashed := Outcome{Action: Requeue, Delay: DefaultDelay, Err: ErrExited}, true
	defer func() {
		if cause := recover(); cause != nil {
			response.Err = fmt.Errorf("panic: %v", cause)
			a.sub.log.Error("mq: handler panicked", "id", a.id, "panic", cause, "stack", string(debug.Stack()))
		}
		if crashed || !a.manual.Load() {
			_ = a.respond(response, true) // it fails if there has been an answer
		} else if response.Err != nil {
			a.sub.log.Warn("mq: handler failed after disabling auto-response", "id", a.id, "error", response.Err)
		}
	}()
	response, crashed = handle(a, m), false
}

// respond takes the handler's answer. backOff says that a failure counts towards WithBackoff.
func (a *Attempt) respond(given Outcome, backOff bool) error {
	if !a.deadline.IsZero() && !time.Now().Before(a.deadline) {
		a.timeOut() // whether or not its timer has fired yet
	}
	return a.answer(given, backOff, false)
}

func (a *Attempt) timeOut() { a.overrule(errTimedOut) }

// overrule answers in place of a handler that has taken too long.
func (a *Attempt) overrule(reason error) {
	_ = a.answer(Outcome{Action: Requeue, Delay: DefaultDelay, Err: reason}, true, true)
}

// staleLocked returns the error that a response would get, if any.
func (a *Attempt) staleLocked() error {
	switch {
	case a.listed:
		return errListed
	case a.overdue:
		return ErrLeaseLost
	case a.response != nil:
		return ErrResponded
	}
	return nil
}

// answer settles the message, unless that has been done. overdue says that the
// answer is not the handler's.
func (a *Attempt) answer(given Outcome, backOff, overdue bool) error {
	s, outcome, reason := a.sub, given, ""
	if a.session != nil && given.Action != Finish {
		if outcome = s.decide(given, a.number); outcome.Action == Reject {
			reason = stored.ErrorText(outcome.Err) // the user's code, so not under the mutex
		}
	}

	s.mu.Lock()
	if stale := a.staleLocked(); stale != nil {
		s.mu.Unlock()
		return stale
	}
	if a.response, a.overdue = plainFinish, overdue; given != *plainFinish {
		a.response = new(given)
	}
	if a.session == nil {
		s.mu.Unlock()
		return nil
	}
	if overdue && errors.Is(given.Err, ErrLeaseLost) {
		a.endContextLocked(ErrLeaseLost)
	}
	s.settleLocked(a.detachLocked(), outcome, reason)
	if backOff { // only now, or the message would be handed back with the unstarted ones
		s.backOffLocked(given.Action)
	}
	a.concludeIfOverLocked()
	s.mu.Unlock()

	if s.Hooks != nil {
		s.report(a.id, a.number, outcome)
	}
	return nil
}

// revokeLocked takes the message away with no answer, and at no cost in attempts.
func (a *Attempt) revokeLocked(cause error) {
	a.overdue = true
	a.detachLocked()
	a.endContextLocked(cause)
	a.concludeIfOverLocked()
}

func (a *Attempt) detachLocked() *lease {
	l := a.lease
	a.lease, l.attempt = nil, nil
	a.sub.started--
	if a.keyQueue = l.keyQueue; a.keyQueue != nil {
		a.keyQueue.lingering++
	}
	a.sub.clearSuspectLocked(l)
	return l
}

func (a *Attempt) concludeIfOverLocked() {
	s := a.sub
	if a.returned && a.lease == nil {
		wait.StopTimer(&a.timer)
		a.endContextLocked(context.Canceled)
		s.advanceClockLocked()
		a.node.Unlink()
		s.finishedLocked()
		if a.keyQueue != nil {
			a.keyQueue.lingering--
			s.advanceKeyLocked(a.keyQueue)
		}
		if a.session.windingDownLocked() || s.stopping {
			wait.Notify(s.wake)
		}
	}
	if a.returned && a.lease != nil && !s.answersLater {
		s.answersLater = true
		wait.Notify(s.wake)
	}
	if a.returned {
		s.wakeWorkerLocked()
	}
}

func (a *Attempt) endContextLocked(cause error) {
	a.cause = cmp.Or(a.cause, cause)
	if c := a.cancellable.Load(); c != nil {
		c.cancel(a.cause)
	}
}

// context makes the real context on first use.
func (a *Attempt) context() context.Context {
	if c := a.cancellable.Load(); c != nil {
		return c.ctx
	}
	a.sub.mu.Lock()
	defer a.sub.mu.Unlock()
	if c := a.cancellable.Load(); c != nil {
		return c.ctx
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	c := &cancellable{ctx, cancel}
	if a.cause != nil {
		cancel(a.cause)
	} else if !a.deadline.IsZero() {
		limited, release := context.WithDeadline(ctx, a.deadline)
		c.ctx, c.cancel = limited, func(cause error) { cancel(cause); release() }
	}
	a.cancellable.Store(c)
	return c.ctx
}

// Deadline implements context.Context.
func (a *Attempt) Deadline() (time.Time, bool) { return a.deadline, !a.deadline.IsZero() }

// Done implements context.Context.
func (a *Attempt) Done() <-chan struct{} { return a.context().Done() }

// Err implements context.Context.
func (a *Attempt) Err() error { return a.context().Err() }

// Value implements context.Context.
func (a *Attempt) Value(key any) any {
	if key == (DrainingKey{}) {
		return a.Draining()
	}
	return a.context().Value(key)
}

// DrainingKey finds [Attempt.Draining] in a context.
type DrainingKey struct{}

// Draining is closed when the subscription begins to shut down.
func (a *Attempt) Draining() <-chan struct{} { return a.sub.intakeOpen.Done() }

func (a *Attempt) String() string { return "mq.handlerContext" }
