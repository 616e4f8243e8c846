package mq

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strconv"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/batch"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/stored"
)

// Delivery is one attempt at handling a message. Its methods are safe for
// concurrent use. The first response stands: a second returns [ErrResponded], one
// that comes too late returns [ErrLeaseLost], and neither settles anything.
//
// A Delivery that is built by hand, to test a handler, only records its response.
type Delivery struct {
	// Message has no delay and none of the library's headers, so it is safe to
	// publish again. It is the handler's to keep or change; a retry gets the original.
	Message
	Topic, Group string

	// Attempts counts from 1. After MaxAttempts, unless that is 0, a failure
	// dead-letters the message.
	Attempts, MaxAttempts int

	// Timestamp is when the message was first published.
	Timestamp time.Time

	// DeadLetter is set on a message read from a [DeadLetterTopic].
	DeadLetter *DeadLetter

	attempt *consume.Attempt
	slot    *batch.Slot[*Delivery] // set in a batch
}

// DeadLetter says where a message failed, and why.
type DeadLetter struct {
	Topic, Group string
	// Error is the last attempt's, cut to 1 KiB.
	Error    string
	Attempts int
	// At is when it was dead-lettered.
	At time.Time
}

func newDelivery(cfg *consume.Config, a *consume.Attempt, m *driver.Message) *Delivery {
	d := &Delivery{
		Message: fromWire(m), Topic: cfg.Queue.Topic, Group: cfg.Group,
		Attempts: m.Attempts + 1, MaxAttempts: cfg.MaxAttempts, Timestamp: m.Timestamp, attempt: a,
	}
	if topic, dead := m.Headers[stored.DeadTopic]; dead {
		attempts, _ := strconv.Atoi(m.Headers[stored.DeadAttempts])
		d.DeadLetter = &DeadLetter{topic, m.Headers[stored.DeadGroup], m.Headers[stored.DeadError], attempts, stored.ParseTime(m.Headers[stored.DeadAt])}
	}
	return d
}

func (d *Delivery) state() *consume.Attempt {
	if d.attempt == nil {
		d.attempt = consume.Detached(false)
	}
	return d.attempt
}

// Finish removes the message from the group (FIN). Called while the handler runs,
// it returns once the FIN is sent. No broker confirms one, so a fault can still repeat the message.
func (d *Delivery) Finish() error { return d.state().Answer(consume.Outcome{}, true) }

// HoldFinish is for middleware that has work left after its handler, such as a
// commit. Until release, Finish stands as the handler's answer but sends nothing.
// release says whether it was called, and leaves the delivery to be answered.
// Holds may nest.
func (d *Delivery) HoldFinish() (release func() (finished bool)) { return d.state().HoldFinish() }

// Requeue brings the message back to this group after delay (REQ), or dead-letters
// it if this was its last attempt. [DefaultDelay] is the subscription's retry delay.
func (d *Delivery) Requeue(delay time.Duration) error { return d.requeue(delay, true) }

// RequeueWithoutBackoff is [Delivery.Requeue] that does not count towards [WithBackoff].
func (d *Delivery) RequeueWithoutBackoff(delay time.Duration) error { return d.requeue(delay, false) }

func (d *Delivery) requeue(delay time.Duration, backOff bool) error {
	if err := consume.CheckDelay(delay); err != nil {
		return err
	}
	return d.state().Answer(consume.Outcome{Action: consume.Requeue, Delay: delay}, backOff)
}

// Snooze brings the message back after delay, at no cost in attempts. It is [Snooze]
// for a handler that answers after it has returned.
func (d *Delivery) Snooze(delay time.Duration) error {
	if err := consume.CheckDelay(delay); err != nil {
		return err
	}
	return d.state().Answer(consume.Outcome{Action: consume.Snooze, Delay: delay}, false)
}

// Reject dead-letters the message now, with a reason.
func (d *Delivery) Reject(reason error) error {
	return d.state().Answer(consume.Outcome{Action: consume.Reject, Err: reason}, true)
}

// Touch renews the broker's lease now, and returns nil if the message is still
// this handler's. The subscription renews leases anyway. It does not put off the
// handler timeout.
func (d *Delivery) Touch() error { return d.state().Touch() }

// DisableAutoResponse makes the handler's result mean nothing, so that it can pass
// the delivery on and return. Until someone calls Finish, Requeue or Reject, the
// delivery counts as in flight, its context lives, and Shutdown waits for it.
func (d *Delivery) DisableAutoResponse() { d.state().SetManual(true) }

// IsAutoResponseDisabled reports whether [Delivery.DisableAutoResponse] was called.
func (d *Delivery) IsAutoResponseDisabled() bool { return d.state().Manual() }

// HasResponded reports whether the delivery has been answered.
func (d *Delivery) HasResponded() bool {
	_, ok := d.Response()
	return ok
}

// Response returns the answer as it was given, if there is one yet.
func (d *Delivery) Response() (Response, bool) {
	outcome, answered := d.state().Answered()
	return responseOf(outcome), answered
}

// DueAt is when a delayed or requeued message was due, and zero for any other.
func (d *Delivery) DueAt() time.Time { return d.state().DueAt() }

// Draining returns, for a handler's context, a channel that is closed when its
// subscription begins to shut down. A long handler can then stop early, with
// [Snooze]. For any other context the channel is never closed.
func Draining(ctx context.Context) <-chan struct{} {
	draining, _ := ctx.Value(consume.DrainingKey{}).(<-chan struct{})
	return draining
}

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

func responseOf(o consume.Outcome) Response { return Response{Action(o.Action), o.Delay, o.Err} }

func (r Response) outcome() consume.Outcome {
	return consume.Outcome{Action: consume.Action(r.Action), Delay: r.Delay, Err: r.Err}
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

// BatchHandler handles several deliveries in one call. What it returns, or a panic,
// is the result of each that has none from [Batch.SetResult], and means what it
// does for a [Handler]. ctx ends when none of the messages is still this handler's.
type BatchHandler func(ctx context.Context, batch *Batch) error

// Batch is the deliveries of one call to a [BatchHandler]. Its methods are safe for
// concurrent use. A test can build one by hand.
type Batch struct {
	// Deliveries is never empty, and is in the order of arrival. The handler may
	// sort or filter it.
	Deliveries []*Delivery

	contexts map[*consume.Attempt]context.Context

	mu      sync.Mutex
	results map[*consume.Attempt]error
}

// SetResult gives d a result of its own, which takes effect when the handler
// returns: nil finishes it, and an error means what it does from a [Handler].
func (b *Batch) SetResult(d *Delivery, result error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.results == nil {
		b.results = map[*consume.Attempt]error{}
	}
	b.results[d.state()] = result
}

// Result returns what [Batch.SetResult] was last given for d, if anything.
func (b *Batch) Result(d *Delivery) (set bool, result error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	result, set = b.results[d.state()]
	return set, result
}

// Context returns the context that a [Handler] would have had for d alone, with
// what middleware put in it, such as its span.
func (b *Batch) Context(d *Delivery) context.Context {
	if ctx, ok := b.contexts[d.attempt]; ok {
		return ctx
	}
	return context.Background()
}

// call gives each item its result.
func (h BatchHandler) call(items []*batch.Item[*Delivery]) {
	b := &Batch{Deliveries: make([]*Delivery, len(items)), contexts: make(map[*consume.Attempt]context.Context, len(items))}
	for i, item := range items {
		b.Deliveries[i], b.contexts[item.Value.attempt] = item.Value, item.Ctx
	}
	first := items[0].Value.attempt
	ctx, release := batch.Context(context.WithValue(context.Background(), consume.DrainingKey{}, first.Draining()), items)

	err, crashed := consume.ErrExited, true
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
			first.Log().Error("mq: batch handler panicked", "messages", len(items), "panic", cause, "stack", string(debug.Stack()))
		}
		release()
		for _, item := range items {
			set, result := b.Result(item.Value)
			if item.Result = result; !set {
				item.Result = err
			}
			if crashed {
				item.Value.attempt.SetManual(false) // nobody may be left to answer
			}
		}
	}()
	err, crashed = h(ctx, b), false
}
