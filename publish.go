package mq

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/origin"
	"github.com/mq/mq/internal/publish"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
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
		err = c.publisher.Publish(ctx, &out)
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
	confirmation := new(Confirmation)
	report, err := c.composePending(ctx, topic, &msg, time.Now(), &confirmation.pending)
	c.publisher.Async(ctx, &confirmation.pending, report, err)
	return confirmation
}

// PublishBatch publishes msgs in as few writes as it can, and returns their IDs.
// It is not atomic: each message has the result that [Client.Publish] would give
// it, and if any fails the error is a [*BatchError].
func (c *Client) PublishBatch(ctx context.Context, topic string, msgs []Message) (ids []string, err error) {
	ids = make([]string, len(msgs))
	if len(msgs) == 0 {
		return ids, nil
	}
	now := time.Now()
	errs := c.publisher.Batch(ctx, len(msgs), func(i int, m *publish.Pending) (func(error), error) {
		msg := msgs[i]
		defer func() { ids[i] = msg.ID }()
		return c.composePending(ctx, topic, &msg, now, m)
	})
	if errs != nil {
		return ids, &BatchError{Errs: errs}
	}
	return ids, nil
}

// Flush waits until every message published before it has its result, and their
// callbacks have returned. It reports the failures of [Client.PublishAsync] that
// nobody has collected, each once.
func (c *Client) Flush(ctx context.Context) error {
	return c.publisher.Flush(ctx)
}

// Confirmation is the result of a [Client.PublishAsync], which may be yet to come.
type Confirmation struct{ pending publish.Pending }

// ID is the message's ID.
func (c *Confirmation) ID() string { return c.pending.ID() }

// Done is closed when the result is known.
func (c *Confirmation) Done() <-chan struct{} { return c.pending.Done() }

// Wait returns the result, as [Client.Publish] would. If ctx ends first, the error
// matches [ErrUnconfirmed], the publish goes on, and Wait may be called again.
func (c *Confirmation) Wait(ctx context.Context) error { return c.pending.Wait(ctx) }

// OnDone has f called with the result: at once if that is known, and otherwise on
// another goroutine. f may publish, but must not call Flush or Shutdown, which
// wait for it.
func (c *Confirmation) OnDone(f func(err error)) { c.pending.OnDone(f) }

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

func (c *Client) composePending(ctx context.Context, topic string, msg *Message, now time.Time, m *publish.Pending) (report func(error), err error) {
	m.Chain = origin.Of(ctx, msg.ID).Chain
	if report, err = c.compose(ctx, topic, msg, now, &m.Out); err != nil {
		m.Out = driver.Outgoing{Message: driver.Message{ID: msg.ID}}
	}
	return report, err
}

// The limits that hold on every broker.
const (
	// MaxFieldSize bounds the bytes of an ID, a key, a tag or a header's name.
	MaxFieldSize = 255
	// MaxHeadersSize bounds the bytes of a message's header names and values together.
	MaxHeadersSize = 16 << 10
	// MaxDelay is the longest delay: a year, leap years too.
	MaxDelay = consume.MaxDelay
)

// NewID returns a random message ID, such as Publish gives a message without one.
func NewID() string { return stored.NewID() }

// Validate returns the error that publishing m to topic would give on any broker.
// Only a broker's own size limit is left to check: see [Capabilities].
func (m *Message) Validate(topic string) error {
	return m.validate(topic, time.Now())
}

func (m *Message) validate(topic string, now time.Time) error {
	if err := driver.CheckName("topic", topic); err != nil {
		return err
	}
	if err := checkField("ID", m.ID); err != nil || m.Key != "" || m.Tag != "" {
		if err := cmp.Or(err, checkField("key", m.Key), checkField("tag", m.Tag)); err != nil {
			return err
		}
	}
	if len(m.Headers) > 0 {
		if err := checkHeaders(m.Headers); err != nil {
			return err
		}
	}
	if m.DeliverAt.IsZero() {
		return consume.CheckDelay(m.Delay)
	}
	return cmp.Or(require(m.Delay == 0, "a message has Delay or DeliverAt, not both"), consume.CheckDelay(m.DeliverAt.Sub(now)))
}

func checkField(what, value string) error {
	if len(value) > MaxFieldSize {
		return fmt.Errorf("%w: the %s has %d bytes; the limit is %d", ErrTooLarge, what, len(value), MaxFieldSize)
	}
	if !utf8.ValidString(value) {
		return fmt.Errorf("%w: the %s is not valid UTF-8", ErrInvalid, what)
	}
	return nil
}

func checkHeaders(headers map[string]string) error {
	size := 0
	for name, value := range headers {
		if err := checkField("header name", name); err != nil {
			return err
		}
		switch {
		case name == "":
			return fmt.Errorf("%w: a header has no name", ErrInvalid)
		case strings.HasPrefix(name, driver.ReservedPrefix):
			return fmt.Errorf("%w: header %q: names that start with %q are the library's own", ErrInvalid, name, driver.ReservedPrefix)
		case !utf8.ValidString(value):
			return fmt.Errorf("%w: the value of header %q is not valid UTF-8", ErrInvalid, name)
		}
		size += len(name) + len(value)
	}
	if size > MaxHeadersSize {
		return fmt.Errorf("%w: the headers have %d bytes; the limit is %d (16 KiB)", ErrTooLarge, size, MaxHeadersSize)
	}
	return nil
}

// toWire checks msg and fills out, which shares only its body.
func (c *Client) toWire(topic string, msg *Message, now time.Time, out *driver.Outgoing) error {
	if err := msg.validate(topic, now); err != nil {
		return err
	}
	*out = driver.Outgoing{
		To:      driver.Address{Topic: topic},
		Message: driver.Message{ID: msg.ID, Key: msg.Key, Tag: msg.Tag, Headers: maps.Clone(msg.Headers), Body: msg.Body, Timestamp: now},
	}
	if !msg.ExpiresAt.IsZero() {
		out.Headers = stored.With(out.Headers, map[string]string{stored.Expires: stored.FormatTime(msg.ExpiresAt)})
	}
	if msg.DeliverAt.After(now) {
		out.DueAt = msg.DeliverAt
	} else {
		out.DueAt = consume.DueAfter(now, msg.Delay)
	}
	if size := out.Size(); size > c.publisher.MaxSize() {
		return c.publisher.TooLarge(size)
	}
	return nil
}

// fromWire returns what a user sees of m.
func fromWire(m *driver.Message) Message {
	msg := Message{ID: m.ID, Key: m.Key, Tag: m.Tag, Body: m.Body}
	if len(m.Headers) > 0 {
		msg.Headers = stored.Without(m.Headers, driver.ReservedPrefix)
		if text, expires := m.Headers[stored.Expires]; expires {
			msg.ExpiresAt = stored.ParseTime(text)
		}
	}
	return msg
}
