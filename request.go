package mq

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/rpc"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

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
// done: a reply is lost if this client's connection is.
func (c *Client) Request(ctx context.Context, topic string, msg Message) (reply Message, err error) {
	ctx, cancel := wait.Bounded(ctx)
	defer cancel()
	var out driver.Outgoing
	report, err := c.compose(ctx, topic, &msg, time.Now(), &out)
	if report == nil {
		report = func(error) {}
	}
	deadline, _ := ctx.Deadline()
	if err = cmp.Or(err, require(out.DueAt.Before(deadline), "the request is delayed past its deadline")); err != nil {
		report(err)
		return Message{}, err
	}
	m, err := c.requester.Request(ctx, &out, report)
	if text, failed := m.Headers[stored.ReplyError]; failed {
		return Message{}, &ResponderError{Text: text}
	}
	return fromWire(&m), err
}

// Respond is [Client.Subscribe] for a topic of requests. A request may be delivered
// twice, like any message. One whose deadline has passed, by this machine's clock,
// expires as by [Message.ExpiresAt]. A plain client's request, such as one with AMQP's
// reply-to, is answered in that client's way. A message that is not a request is handled
// as by a [Handler], and its reply is dropped.
//
// [Middleware] wraps r, and its errors reach the requester too. Replies pass
// through no middleware on either side.
func (c *Client) Respond(ctx context.Context, topic, group string, r Responder, opts ...SubscribeOption) (Subscription, error) {
	cfg, err := subscriptionOf(topic, group, opts)
	if err := cmp.Or(err, driver.CheckName("topic", topic), refuseBatches(&cfg), require(r != nil, "Respond needs a responder")); err != nil {
		return nil, err
	}
	h := c.settings.wrap(keepReply(r))
	responder := &rpc.Responder{Publisher: c.publisher, Topic: topic}
	responder.Work = func(ctx context.Context, a *consume.Attempt, m *driver.Message) (result rpc.Result) {
		var slot atomic.Pointer[Message]
		result.Err = h.HandleMessage(context.WithValue(ctx, replyKey{}, &slot), newDelivery(&cfg, a, m))
		result.Outcome = ResponseTo(result.Err).outcome()
		if reply := slot.Load(); reply != nil {
			var out driver.Outgoing
			reply.ID = cmp.Or(reply.ID, NewID())
			result.Refusal = cmp.Or(c.toWire(topic, reply, time.Now(), &out), require(out.DueAt.IsZero(), "a reply cannot be delayed"))
			result.Reply = &out.Message
		}
		return result
	}
	cfg.Handle, cfg.Responds = responder.Handle, true
	return c.subscribe(ctx, cfg)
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
