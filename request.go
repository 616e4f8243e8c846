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
)

// These names are stored in brokers, and must never change.
const (
	headerRequestID       = driver.ReservedPrefix + "request-id" // on its reply too; unlike a message's ID, unique
	headerRequestDeadline = driver.ReservedPrefix + "request-deadline"
	headerReplyError      = driver.ReservedPrefix + "reply-error"
)

var errNoReply = errors.New("it gave the request up")

// Responder answers a request with a message, which can have no delay, or an error.
//
// An error or a panic goes to the requester as a [*ResponderError], and the request
// is not tried again; [Permanent] dead-letters it as well. [RetryAfter] and [Snooze]
// do bring it back, if there is time and an attempt left. ctx ends at the request's
// deadline.
type Responder func(ctx context.Context, request *Delivery) (reply Message, err error)

// ResponderError is a [Responder]'s error, as [Client.Request] returns it.
type ResponderError struct {
	// Text is the error's, cut to 1 KiB.
	Text string
}

// Error returns the text, and says whose it is.
func (e *ResponderError) Error() string { return "mq: the responder failed: " + e.Text }

// Request publishes msg and returns the first reply from a [Client.Respond] on that
// topic. It waits until ctx ends, or for 30 seconds if ctx has no deadline. The
// deadline travels with the request, and nobody starts work on it after that.
//
// An error that matches ctx's or [ErrClosed] does not say whether the work was
// done: a reply is lost if this client's connection is. Every client that uses a
// topic for requests receives all its replies, and drops those of the others.
func (c *Client) Request(ctx context.Context, topic string, msg Message) (reply Message, err error) {
	ctx, cancel := bounded(ctx)
	defer cancel()
	deadline, _ := ctx.Deadline()
	id := NewID()

	var out driver.Outgoing
	var inbox *replyInbox
	var answer <-chan replyResult
	report, err := c.compose(ctx, topic, &msg, time.Now(), &out)
	if err = cmp.Or(err, require(out.DueAt.Before(deadline), "the request is delayed past its deadline")); err == nil {
		inbox, err = c.replies.acquire(ctx, c, topic, true)
	}
	if err == nil {
		defer c.replies.release(inbox)
		answer = inbox.expect(id)
		defer inbox.forget(id)
		out.Headers = with(out.Headers, map[string]string{headerRequestID: id, headerRequestDeadline: formatTime(deadline)})
		err = c.publisher.publish(ctx, &out)
	}
	if report != nil {
		report(err)
	}
	if err != nil {
		return Message{}, err
	}

	select {
	case result := <-answer:
		return result.reply, result.err
	case <-ctx.Done():
		err = ctx.Err()
	case <-inbox.sub.Done():
		err = ErrClosed
	}
	return Message{}, fmt.Errorf("mq: no reply from %s: %w", topic, err)
}

// Respond is [Client.Subscribe] for a topic of requests. A request may be delivered
// twice, like any message. One whose deadline has passed, by this machine's clock,
// is logged and finished unseen. A message that is not a request is handled as by a
// [Handler], and its reply is dropped.
//
// [Middleware] wraps r, and its errors reach the requester too. Replies pass
// through no middleware on either side.
func (c *Client) Respond(ctx context.Context, topic, group string, r Responder, opts ...SubscribeOption) (Subscription, error) {
	queue, settings, err := resolveSubscription(topic, group, opts)
	if err := cmp.Or(err, driver.CheckName("topic", topic), settings.refuseBatches(), require(r != nil, "Respond needs a responder")); err != nil {
		return nil, err
	}
	// A topic with no receiver keeps its messages, so the replies to requesters that
	// have gone would pile up unless the responder received them too.
	inbox, err := c.replies.acquire(ctx, c, topic, false)
	if err != nil {
		return nil, err
	}
	h := &responder{client: c, replies: repliesOf(topic).Topic, work: c.settings.wrap(keepReply(r))}
	s, err := c.subscribeUser(ctx, queue, group, h, settings)
	if err != nil {
		c.replies.release(inbox)
		return nil, err
	}
	go func() {
		<-s.Done()
		c.replies.release(inbox)
	}()
	return s, nil
}

// replyKey finds the slot that carries a reply out through the middleware.
type replyKey struct{}

func keepReply(r Responder) HandlerFunc {
	return func(ctx context.Context, d *Delivery) error {
		reply, err := r(ctx, d)
		if slot, ok := ctx.Value(replyKey{}).(*atomic.Pointer[Message]); ok && err == nil {
			slot.Store(&reply)
		}
		return err
	}
}

// responder is the handler of a Respond subscription.
type responder struct {
	client  *Client
	replies string
	work    Handler
}

func (r *responder) HandleMessage(held context.Context, d *Delivery) error {
	a := d.attempt
	request, ours := d.stored()
	if !ours {
		return ErrLeaseLost
	}
	id, deadline := request.Headers[headerRequestID], parseTime(request.Headers[headerRequestDeadline])
	if id == "" {
		return r.work.HandleMessage(held, d)
	}
	if late := time.Since(deadline); late >= 0 {
		a.sub.log.Warn("mq: request dropped; its deadline has passed", "id", a.id, "late", late)
		return nil
	}
	ctx, cancel := context.WithDeadline(held, deadline)
	defer cancel()

	reply, err := r.ask(ctx, d)
	outcome := ResponseTo(err)
	if given, answered := d.Response(); answered && given.Action != ActionFinish {
		outcome = given
	}
	if held.Err() != nil || comesBack(d, outcome, deadline) {
		return err
	}

	var failure error
	switch {
	case !time.Now().Before(deadline): // nobody is waiting
	case outcome.Action != ActionFinish:
		failure = r.sendError(ctx, id, cmp.Or(outcome.Err, err, errNoReply))
	case reply != nil: // middleware may have dropped a duplicate
		failure = r.sendReply(ctx, id, reply)
	}
	if failure != nil {
		a.sub.log.Error("mq: reply not sent", "id", a.id, "error", failure)
	}
	if outcome.Action == ActionReject {
		return err
	}
	if err != nil {
		a.sub.log.Warn("mq: responder failed", "id", a.id, "error", err)
	}
	return nil
}

// comesBack reports whether the responder has asked for another attempt, and will
// get it in time.
func comesBack(d *Delivery, outcome Response, deadline time.Time) bool {
	a := d.attempt
	switch outcome.Action {
	case ActionRequeue:
		plainError := outcome.Delay == DefaultDelay && !d.HasResponded()
		if plainError || a.sub.maxAttempts > 0 && a.number >= a.sub.maxAttempts {
			return false
		}
	case ActionFinish, ActionReject:
		return false
	}
	return outcome.Delay < time.Until(deadline)
}

func (r *responder) ask(ctx context.Context, d *Delivery) (reply *Message, err error) {
	a := d.attempt
	defer func() {
		if cause := recover(); cause != nil {
			a.sub.log.Error("mq: responder panicked", "id", a.id, "panic", cause, "stack", string(debug.Stack()))
			a.manual.Store(false)
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	var slot atomic.Pointer[Message]
	err = r.work.HandleMessage(context.WithValue(ctx, replyKey{}, &slot), d)
	return slot.Load(), err
}

func (r *responder) sendReply(ctx context.Context, id string, reply *Message) error {
	var out driver.Outgoing
	reply.ID = cmp.Or(reply.ID, NewID())
	// toWire takes only the names that users may choose.
	err := r.client.toWire("reply", reply, time.Now(), &out)
	if err = cmp.Or(err, require(out.DueAt.IsZero(), "a reply cannot be delayed")); err != nil {
		_ = r.sendError(ctx, id, fmt.Errorf("its reply was refused: %w", err))
		return err
	}
	out.Headers = with(out.Headers, map[string]string{headerRequestID: id})
	return r.send(ctx, out.Message)
}

func (r *responder) sendError(ctx context.Context, id string, err error) error {
	headers := map[string]string{headerRequestID: id, headerReplyError: errorText(err)}
	return r.send(ctx, driver.Message{ID: NewID(), Headers: headers, Timestamp: time.Now()})
}

func (r *responder) send(ctx context.Context, msg driver.Message) error {
	return r.client.publisher.publish(ctx, &driver.Outgoing{Message: msg, To: driver.Address{Topic: r.replies}})
}
