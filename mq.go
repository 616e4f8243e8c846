// Package mq puts NSQ, RabbitMQ, RocketMQ, NATS, Kafka and an in-memory broker behind
// one API with one behaviour. The URL given to [Open] chooses the broker, and importing
// an adapter (mq/mem, mq/nsq, mq/rabbit, mq/rocket, mq/nats, mq/kafka) registers its
// schemes.
//
// A message is published to a topic. Every group of that topic gets it, and one
// member of each group handles it, at least once. A nil error from Publish means
// that the broker has confirmed the message. A handler that returns nil finishes
// it; one that returns an error gets it again later, until its attempts run out
// and it moves to the group's [DeadLetterTopic].
//
// Where a broker cannot do what is asked, the call fails with [ErrUnsupported]:
// no option is ever ignored.
package mq

import (
	"context"
	"time"
)

// Producer publishes messages. [*Client] is one.
type Producer interface {
	// Publish returns the message's ID once the broker has confirmed it.
	Publish(ctx context.Context, topic string, msg Message) (id string, err error)
}

// Consumer runs handlers. [*Client] is one.
type Consumer interface {
	// Subscribe joins a group, and hands its messages to h until shut down.
	Subscribe(ctx context.Context, topic, group string, h Handler, opts ...SubscribeOption) (Subscription, error)
}

// Subscription is one member of a group.
type Subscription interface {
	// Shutdown stops intake, hands unstarted messages back, and waits until
	// every started one is answered. If ctx ends first it cancels the handlers
	// and returns, and their messages come back at no cost in attempts. A handler
	// that calls it must do so on another goroutine.
	Shutdown(ctx context.Context) error

	// Done is closed when the subscription has been shut down. Nothing else ends
	// it: through an outage it keeps reconnecting.
	Done() <-chan struct{}

	// Err is nil until Done, and then says why the shutdown was not clean, if so.
	Err() error

	// Pause starts no more handlers and hands unstarted messages to the other
	// members. An ordered subscription keeps its messages and its place.
	Pause()

	// Resume undoes Pause.
	Resume()

	// State says what the subscription is doing now.
	State() State
}

// Handler handles deliveries, many at a time.
type Handler interface {
	// HandleMessage finishes the message by returning nil, and requeues it by
	// returning an error or panicking. [Permanent], [RetryAfter] and [Snooze]
	// say more. ctx ends when the message is no longer this handler's.
	HandleMessage(ctx context.Context, d *Delivery) error
}

// HandlerFunc makes a [Handler] of a function.
type HandlerFunc func(ctx context.Context, d *Delivery) error

// HandleMessage calls f.
func (f HandlerFunc) HandleMessage(ctx context.Context, d *Delivery) error { return f(ctx, d) }

// Message is what a producer publishes. Everything but the delay reaches the
// handler byte for byte.
type Message struct {
	// ID is generated when empty. It is never used to deduplicate.
	ID string
	// Key is a business key. It decides the order in an ordered subscription.
	Key string
	// Tag is what [WithTags] selects by.
	Tag string
	// Headers take up to 16 KiB. Names that start with "mq-" are the library's own.
	Headers map[string]string
	Body    []byte

	// Delay holds the message back for up to a year from the call to Publish or
	// Prepare. DeliverAt does so until a time; the past means now. Set only one.
	Delay     time.Duration
	DeliverAt time.Time

	// ExpiresAt, unless zero, is the time after which no handler starts on the
	// message, by the consumer's clock. It is then logged, counted and finished.
	ExpiresAt time.Time
}
