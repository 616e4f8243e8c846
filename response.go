package mq

import (
	"errors"
	"fmt"
	"time"
)

// DefaultDelay stands for the subscription's retry delay in a requeue.
const DefaultDelay time.Duration = -1

// Action is what is to become of a delivered message.
type Action int

const (
	// ActionFinish removes the message from its group (FIN).
	ActionFinish Action = iota
	// ActionRequeue brings it back later, at the cost of an attempt (REQ).
	ActionRequeue
	// ActionSnooze brings it back later, at no cost.
	ActionSnooze
	// ActionReject moves it to the dead-letter topic.
	ActionReject
)

// String returns "finish", "requeue", "snooze" or "reject".
func (a Action) String() string {
	switch a {
	case ActionFinish:
		return "finish"
	case ActionRequeue:
		return "requeue"
	case ActionSnooze:
		return "snooze"
	case ActionReject:
		return "reject"
	}
	return fmt.Sprintf("Action(%d)", int(a))
}

// Response is the answer to a delivery.
type Response struct {
	Action Action
	// Delay is the wait before a requeued or snoozed message returns, or [DefaultDelay].
	Delay time.Duration
	// Err is why it was requeued or rejected, if a reason was given.
	Err error
}

// ResponseTo says what a handler means by returning err. It is how tests and
// middleware recognise [Permanent], [RetryAfter] and [Snooze], however wrapped.
func ResponseTo(err error) Response {
	if err == nil {
		return Response{Action: ActionFinish}
	}
	marked, ok := errors.AsType[*responseError](err)
	if !ok {
		return Response{Action: ActionRequeue, Delay: DefaultDelay, Err: err}
	}
	if marked.action == ActionSnooze {
		err = nil
	}
	return Response{Action: marked.action, Delay: marked.delay, Err: err}
}

// Permanent marks an error as one that no retry can mend. Returned by a handler,
// it dead-letters the message at once. Permanent(nil) is nil, so that it can wrap
// the result of a call.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return &responseError{action: ActionReject, cause: err}
}

// RetryAfter is a handler's result that requeues the message with the given delay
// instead of the subscription's. err may be nil.
func RetryAfter(d time.Duration, err error) error {
	return &responseError{action: ActionRequeue, delay: d, cause: err}
}

// Snooze is a handler's result that brings the message back after d. It is not a
// failure, and costs no attempt.
func Snooze(d time.Duration) error {
	return &responseError{action: ActionSnooze, delay: d}
}

type responseError struct {
	action Action
	delay  time.Duration
	cause  error
}

func (e *responseError) Error() string {
	if e.cause == nil {
		return fmt.Sprintf("mq: %v for %v", e.action, e.delay)
	}
	return e.cause.Error()
}

func (e *responseError) Unwrap() error { return e.cause }
