package mq

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/mq/mq/driver"
)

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

	contexts map[*attempt]context.Context

	mu      sync.Mutex
	results map[*attempt]error
}

// SetResult gives d a result of its own, which takes effect when the handler
// returns: nil finishes it, and an error means what it does from a [Handler].
func (b *Batch) SetResult(d *Delivery, result error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.results == nil {
		b.results = map[*attempt]error{}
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

// batchSettings are zero but for SubscribeBatch.
type batchSettings struct {
	size   int
	wait   time.Duration
	handle BatchHandler
}

// WithBatchSize sets the most deliveries in a batch of [Client.SubscribeBatch].
// The default is 100.
func WithBatchSize(n int) SubscribeOption {
	return func(s *subscribeSettings) error {
		s.batch.size = n
		return require(n > 0, "WithBatchSize needs 1 or more")
	}
}

// WithBatchWait sets how long a message waits for others to fill its batch in
// [Client.SubscribeBatch]. The default is 20 ms.
func WithBatchWait(d time.Duration) SubscribeOption {
	return func(s *subscribeSettings) error {
		s.batch.wait = d
		return require(d > 0, "WithBatchWait needs a positive time")
	}
}

// SubscribeBatch is [Client.Subscribe] for a handler that takes many messages at
// once. A batch starts when it is full, or when its first message has waited
// [WithBatchWait]; the handler timeout counts from then. [Middleware] still wraps
// each message, and sees that message's result.
//
// [WithConcurrency] counts batches, and is 4 by default. [WithMaxInFlight] counts
// messages, must allow a full batch, and by default allows twice as many batches as
// can run, and two more. With [WithOrdering] a batch has one message of each key
// at most. A message that has failed before has its last attempt alone, so that one
// that spoils whole batches is the only one to be dead-lettered.
func (c *Client) SubscribeBatch(ctx context.Context, topic, group string, h BatchHandler, opts ...SubscribeOption) (Subscription, error) {
	defaults := []SubscribeOption{WithConcurrency(4), WithBatchSize(100), WithBatchWait(20 * time.Millisecond)}
	queue, settings, err := resolveSubscription(topic, group, append(defaults, opts...))
	if err := cmp.Or(err, require(h != nil, "SubscribeBatch needs a handler")); err != nil {
		return nil, err
	}
	settings.batch.handle = h
	if err := settings.fitBatches(c.caps); err != nil {
		return nil, err
	}
	return c.subscribeUser(ctx, queue, group, c.settings.wrap(HandlerFunc(joinBatch)), settings)
}

func (s *subscribeSettings) refuseBatches() error {
	return require(s.batch.size == 0 && s.batch.wait == 0, "WithBatchSize and WithBatchWait are for SubscribeBatch")
}

// fitBatches makes room for full batches, and refuses settings that rule them out.
func (s *subscribeSettings) fitBatches(caps driver.Capabilities) error {
	size, hold := s.batch.size, termsOf(caps, s.timeout).waitUntil
	switch {
	case s.maxInFlight > 0 && s.maxInFlight < size:
		return fmt.Errorf("%w: WithMaxInFlight(%d) leaves no room for a batch of %d; raise it, or lower WithBatchSize", ErrInvalid, s.maxInFlight, size)
	case caps.MaxWindow > 0 && size > caps.MaxWindow:
		return fmt.Errorf("%w: a batch of %d; this %s broker allows %d messages in flight", ErrUnsupported, size, caps.Broker, caps.MaxWindow)
	case hold > 0 && s.batch.wait >= hold:
		return fmt.Errorf("%w: a batch wait of %v; this %s broker can hold a waiting message for %v", ErrUnsupported, s.batch.wait, caps.Broker, hold)
	}
	roomy := min(2*(float64(s.concurrency)+1)*float64(size), math.MaxInt32)
	s.maxInFlight = cmp.Or(s.maxInFlight, withinWindow(caps, int(roomy)))
	return nil
}
