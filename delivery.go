package mq

import (
	"context"
	"sync"
	"time"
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

	attempt *attempt
}

func (d *Delivery) state() *attempt {
	if d.attempt == nil {
		d.attempt = &attempt{sub: &subscription{}, times: untimed}
	}
	return d.attempt
}

// Finish removes the message from the group (FIN). Called while the handler runs,
// it returns once the FIN is sent. No broker confirms one, so a fault can still repeat the message.
func (d *Delivery) Finish() error {
	a := d.state()
	if held, err := a.respondByHand(Response{Action: ActionFinish}, true); held || err != nil {
		return err
	}
	a.sub.mu.Lock()
	running := !a.returned
	a.sub.mu.Unlock()
	if running && a.session != nil {
		_, _ = a.session.flush() // the supervisor sees to what it reports
	}
	return nil
}

// HoldFinish is for middleware that has work left after its handler, such as a
// commit. Until release, Finish stands as the handler's answer but sends nothing.
// release says whether it was called, and leaves the delivery to be answered.
// Holds may nest.
func (d *Delivery) HoldFinish() (release func() (finished bool)) {
	a := d.state()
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

// respondByHand is respond for a Delivery's methods, which HoldFinish may keep
// from being carried out.
func (a *attempt) respondByHand(given Response, brake bool) (held bool, err error) {
	a.sub.mu.Lock()
	if a.held {
		err = ErrResponded
	} else {
		a.held = a.holding && given.Action == ActionFinish && a.stale() == nil
	}
	held = a.held
	a.sub.mu.Unlock()
	if held {
		return true, err
	}
	return false, a.respond(given, brake)
}

// Requeue brings the message back to this group after delay (REQ), or dead-letters
// it if this was its last attempt. [DefaultDelay] is the subscription's retry delay.
func (d *Delivery) Requeue(delay time.Duration) error { return d.requeue(delay, true) }

// RequeueWithoutBackoff is [Delivery.Requeue] that does not count towards [WithBackoff].
func (d *Delivery) RequeueWithoutBackoff(delay time.Duration) error { return d.requeue(delay, false) }

func (d *Delivery) requeue(delay time.Duration, brake bool) error {
	if err := checkDelay(delay); err != nil {
		return err
	}
	_, err := d.state().respondByHand(Response{Action: ActionRequeue, Delay: delay}, brake)
	return err
}

// Reject dead-letters the message now, with a reason.
func (d *Delivery) Reject(reason error) error {
	_, err := d.state().respondByHand(Response{Action: ActionReject, Err: reason}, true)
	return err
}

// Touch renews the broker's lease now, and returns nil if the message is still
// this handler's. The subscription renews leases anyway. It does not put off the
// handler timeout.
func (d *Delivery) Touch() error {
	a := d.state()
	a.sub.mu.Lock()
	defer a.sub.mu.Unlock()
	stale := a.stale()
	if stale == nil && a.lease != nil {
		a.session.renew(a.lease)
	}
	return stale
}

// DisableAutoResponse makes the handler's result mean nothing, so that it can pass
// the delivery on and return. Until someone calls Finish, Requeue or Reject, the
// delivery counts as in flight, its context lives, and Shutdown waits for it.
func (d *Delivery) DisableAutoResponse() {
	d.state().manual.Store(true)
}

// IsAutoResponseDisabled reports whether [Delivery.DisableAutoResponse] was called.
func (d *Delivery) IsAutoResponseDisabled() bool {
	return d.state().manual.Load()
}

// HasResponded reports whether the delivery has been answered.
func (d *Delivery) HasResponded() bool {
	_, ok := d.Response()
	return ok
}

// Response returns the answer as it was given, if there is one yet.
func (d *Delivery) Response() (Response, bool) {
	a := d.state()
	a.sub.mu.Lock()
	defer a.sub.mu.Unlock()
	if a.response == nil {
		return Response{Action: ActionFinish}, a.held
	}
	return *a.response, true
}

// DueAt is when a delayed or requeued message was due, and zero for any other.
func (d *Delivery) DueAt() time.Time { return d.state().dueAt }

type drainingKey struct{}

// Draining returns, for a handler's context, a channel that is closed when its
// subscription begins to shut down. A long handler can then stop early, with
// [Snooze]. For any other context the channel is never closed.
func Draining(ctx context.Context) <-chan struct{} {
	draining, _ := ctx.Value(drainingKey{}).(<-chan struct{})
	return draining
}
