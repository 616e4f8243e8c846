package mq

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
)

// attempt is one run of the handler on one message. It is over when the handler
// has returned and the message is answered or taken away, in either order. It is
// also the handler's context, which costs nothing until the handler looks at it.
//
// The handler may keep it, so it cannot be reused, and its size sets the pace of
// the garbage collector. What most attempts lack is therefore behind pointers.
type attempt struct {
	delivery Delivery
	sub      *subscription
	session  *session
	source   driver.Source
	id       string // as delivered, whatever the handler does to its Delivery
	number   int
	*times
	berth    *berth // set in a batch
	realised atomic.Pointer[cancellable]
	manual   atomic.Bool

	// The rest is guarded by the subscription's mutex.
	listed   bool // it is only shown, and takes no answer
	returned bool
	overdue  bool // the message was taken from the handler
	holding  bool // between HoldFinish and its release
	held     bool // Finish was called meanwhile
	node     list.Node[attempt]
	lease    *lease // until answered or taken away
	lane     *lane
	response *Response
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
	plainFinish = &Response{Action: ActionFinish}
)

var (
	errTimedOut = fmt.Errorf("the handler ran past its timeout: %w", context.DeadlineExceeded)
	errListed   = fmt.Errorf("%w: a listed message is only a copy; use Redrive, or subscribe to its DeadLetterTopic", ErrLeaseLost)
	errExited   = errors.New("the handler's goroutine exited")
)

// run calls the handler, and answers for it unless it has done so itself.
func (a *attempt) run() {
	response, crashed := Response{Action: ActionRequeue, Delay: DefaultDelay, Err: errExited}, true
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
	// Reading the error can panic too, if it is a nil pointer.
	response, crashed = ResponseTo(a.sub.handler.HandleMessage(a, &a.delivery)), false
}

// respond takes the handler's answer. brake says that a failure counts towards WithBackoff.
func (a *attempt) respond(given Response, brake bool) error {
	if !a.deadline.IsZero() && !time.Now().Before(a.deadline) {
		a.timeOut() // whether or not its timer has fired yet
	}
	return a.answer(given, brake, false)
}

func (a *attempt) timeOut() { a.overrule(errTimedOut) }

// overrule answers in place of a handler that has taken too long.
func (a *attempt) overrule(reason error) {
	_ = a.answer(Response{Action: ActionRequeue, Delay: DefaultDelay, Err: reason}, true, true)
}

// stale returns the error that a response would get, if any.
func (a *attempt) stale() error {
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
func (a *attempt) answer(given Response, brake, overdue bool) error {
	s, outcome, reason := a.sub, given, ""
	if a.session != nil && given.Action != ActionFinish {
		if outcome = s.decide(given, a.number); outcome.Action == ActionReject {
			reason = errorText(outcome.Err) // the user's code, so not under the mutex
		}
	}

	s.mu.Lock()
	if stale := a.stale(); stale != nil {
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
		a.endContext(ErrLeaseLost)
	}
	s.settle(a.detach(), outcome, reason)
	if brake { // only now, or the message would be handed back with the unstarted ones
		s.brakeFor(given.Action)
	}
	a.concludeIfOver()
	s.mu.Unlock()

	if !s.internal {
		s.report(a, outcome)
	}
	return nil
}

// revoke takes the message away with no answer, and at no cost in attempts.
func (a *attempt) revoke(cause error) {
	a.overdue = true
	a.detach()
	a.endContext(cause)
	a.concludeIfOver()
}

func (a *attempt) detach() *lease {
	l := a.lease
	a.lease, l.attempt = nil, nil
	a.sub.started--
	a.sub.clear(l)
	return l
}

func (a *attempt) concludeIfOver() {
	s := a.sub
	if a.returned && a.lease == nil {
		stopTimer(&a.timer)
		a.endContext(context.Canceled)
		a.node.Unlink()
		if a.lane != nil {
			a.lane.busy = false
			s.advance(a.lane)
		}
		if a.session.windingDown() || s.stopping {
			nudge(s.wake)
		}
	}
	if a.returned {
		s.rouse()
	}
}

func (a *attempt) endContext(cause error) {
	a.cause = cmp.Or(a.cause, cause)
	if c := a.realised.Load(); c != nil {
		c.cancel(a.cause)
	}
}

// context makes the real context on first use.
func (a *attempt) context() context.Context {
	if c := a.realised.Load(); c != nil {
		return c.ctx
	}
	a.sub.mu.Lock()
	defer a.sub.mu.Unlock()
	if c := a.realised.Load(); c != nil {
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
	a.realised.Store(c)
	return c.ctx
}

func (a *attempt) Deadline() (time.Time, bool) { return a.deadline, !a.deadline.IsZero() }
func (a *attempt) Done() <-chan struct{}       { return a.context().Done() }
func (a *attempt) Err() error                  { return a.context().Err() }
func (a *attempt) String() string              { return "mq.handlerContext" }

func (a *attempt) Value(key any) any {
	if key == (drainingKey{}) {
		return a.sub.intakeOpen.Done()
	}
	return a.context().Value(key)
}
