package mq

import (
	"context"
	"fmt"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/origin"
)

// Publish sends a message to every group of a topic, and returns its ID. A nil
// error means that the broker confirmed it. [ErrUnconfirmed] means that it may or
// may not be stored, and publishing it again under the returned ID is safe for a
// handler that recognises duplicates.
//
// Through an outage Publish waits and resends until ctx ends, or for 30 seconds if
// ctx has no deadline. Concurrent calls share writes to the broker. msg is not
// changed, and its buffers are free when the call returns.
func (c *Client) Publish(ctx context.Context, topic string, msg Message) (id string, err error) {
	var out driver.Outgoing
	report, err := c.compose(ctx, topic, &msg, time.Now(), &out)
	if err == nil {
		err = c.publisher.publish(ctx, &out)
	}
	if report != nil {
		report(err)
	}
	return msg.ID, err
}

// PublishAsync is [Client.Publish] that does not wait for the confirm. It waits
// only while the client has too many unconfirmed messages, and ctx bounds that
// alone; the message then has 30 seconds. A failure that nobody collects from the
// Confirmation is reported by [Client.Flush] or [Client.Shutdown].
func (c *Client) PublishAsync(ctx context.Context, topic string, msg Message) *Confirmation {
	now := time.Now()
	confirmation, err := c.track(ctx, topic, &msg, now)
	confirmation.async = true
	if err == nil {
		err = c.publisher.admit(ctx, []*Confirmation{confirmation}, now.Add(callTimeout))
	}
	if err != nil {
		c.publisher.refuse(confirmation, err)
	}
	return confirmation
}

// PublishBatch publishes msgs in as few writes as it can, and returns their IDs.
// It is not atomic: each message has the result that [Client.Publish] would give
// it, and if any fails the error is a [*BatchError].
func (c *Client) PublishBatch(ctx context.Context, topic string, msgs []Message) (ids []string, err error) {
	if len(msgs) == 0 {
		return []string{}, nil
	}
	ctx, cancel := bounded(ctx)
	defer cancel()
	now, p := time.Now(), c.publisher
	caller := p.newWaiter(len(msgs))
	ids = make([]string, len(msgs))
	confirmations := make([]*Confirmation, len(msgs))

	// A large batch goes in parts, so that the limit on unconfirmed messages holds.
	part, size := make([]*Confirmation, 0, min(len(msgs), maxBatch)), 0
	admit := func() {
		if err := p.admit(ctx, part, time.Time{}); err != nil {
			for _, confirmation := range part {
				p.refuse(confirmation, err)
			}
		}
		part, size = part[:0], 0
	}
	for i, msg := range msgs {
		confirmation, err := c.track(ctx, topic, &msg, now)
		ids[i], confirmations[i], confirmation.waiter = msg.ID, confirmation, caller
		if err != nil {
			p.refuse(confirmation, err)
			continue
		}
		if len(part) == min(maxBatch, p.maxCount) || size+confirmation.size > min(maxBatchBytes, p.maxBytes) {
			admit()
		}
		part, size = append(part, confirmation), size+confirmation.size
	}
	admit()
	p.wait(ctx, confirmations)

	var errs []error
	for i, confirmation := range confirmations {
		if err := confirmation.result(); err != nil {
			if errs == nil {
				errs = make([]error, len(msgs))
			}
			errs[i] = err
		}
	}
	if errs != nil {
		return ids, &BatchError{Errs: errs}
	}
	return ids, nil
}

// Flush waits until every message published before it has its result, and their
// callbacks have returned. It reports the failures of [Client.PublishAsync] that
// nobody has collected, each once.
func (c *Client) Flush(ctx context.Context) error {
	return c.publisher.flush(ctx)
}

// compose gives msg its ID, passes it through the middleware and fills out.
// report, if not nil, is to be called with the result.
func (c *Client) compose(ctx context.Context, topic string, msg *Message, now time.Time, out *driver.Outgoing) (report func(error), err error) {
	generated, from := "", origin.Of(ctx, msg.ID)
	if msg.ID == "" {
		msg.ID, from.Generated = NewID(), true
	}
	if from.Generated {
		generated = msg.ID
	}
	if len(c.settings.publishMiddleware) > 0 {
		if *msg, report, err = c.settings.intercept(ctx, topic, *msg); err != nil {
			return report, err
		}
	}
	if msg.ID == "" { // a middleware has cleared it
		return report, fmt.Errorf("%w: the message has no ID", ErrInvalid)
	}
	err = c.toWire(topic, msg, now, out)
	if out.OwnID = msg.ID != generated; !from.Timestamp.IsZero() {
		out.Timestamp = from.Timestamp
	}
	return report, err
}

// track returns a Confirmation for msg, which is to be admitted or refused.
func (c *Client) track(ctx context.Context, topic string, msg *Message, now time.Time) (*Confirmation, error) {
	confirmation := c.publisher.newConfirmation()
	confirmation.chain = origin.Of(ctx, msg.ID).Chain
	report, err := c.compose(ctx, topic, msg, now, &confirmation.out)
	if err != nil {
		confirmation.out = driver.Outgoing{Message: driver.Message{ID: msg.ID}}
	}
	confirmation.callback = report
	confirmation.seal()
	return confirmation, err
}
