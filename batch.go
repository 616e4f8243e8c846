package mq

import (
	"cmp"
	"context"
	"fmt"
	"runtime/debug"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/batch"
	"github.com/mq/mq/internal/consume"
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

// WithBatchSize sets the most deliveries in a batch of [Client.SubscribeBatch].
// The default is 100.
func WithBatchSize(n int) SubscribeOption {
	return func(s *consume.Config) error {
		s.BatchSize = n
		return require(n > 0, "WithBatchSize needs 1 or more")
	}
}

// WithBatchWait sets how long a message waits for others to fill its batch in
// [Client.SubscribeBatch]. The default is 20 ms.
func WithBatchWait(d time.Duration) SubscribeOption {
	return func(s *consume.Config) error {
		s.BatchWait = d
		return require(d > 0, "WithBatchWait needs a positive time")
	}
}

// SubscribeBatch is [Client.Subscribe] for a handler that takes many messages at
// once. A batch starts when it is full, or when its first message has waited
// [WithBatchWait]; the handler timeout counts from then. [Middleware] still wraps
// each message, and sees that message's result.
//
// [WithConcurrency] counts batches, and is 4 by default. [WithMaxInFlight] counts
// messages, and must allow a full batch. Large messages make smaller batches. With [WithOrdering] a batch has one message of each key
// at most. A message that has failed before has its last attempt alone, so that one
// that spoils whole batches is the only one to be dead-lettered.
func (c *Client) SubscribeBatch(ctx context.Context, topic, group string, h BatchHandler, opts ...SubscribeOption) (Subscription, error) {
	defaults := []SubscribeOption{WithConcurrency(4), WithBatchSize(100), WithBatchWait(20 * time.Millisecond)}
	cfg, err := subscriptionOf(topic, group, append(defaults, opts...))
	if err := cmp.Or(err, require(h != nil, "SubscribeBatch needs a handler")); err != nil {
		return nil, err
	}
	join := c.settings.wrap(HandlerFunc(func(ctx context.Context, d *Delivery) error {
		if d.slot == nil {
			return fmt.Errorf("%w: middleware passed on a Delivery that is not a copy of the one it was given", ErrInvalid)
		}
		return d.slot.Join(ctx, d)
	}))
	cfg.HandleBatch = func(attempts []*consume.Attempt, msgs []driver.Message) {
		batch.Run(len(attempts), func(i int, slot *batch.Slot[*Delivery]) {
			attempts[i].Run(func(a *consume.Attempt, m *driver.Message) consume.Outcome {
				d := newDelivery(&cfg, a, m)
				d.slot = slot
				return ResponseTo(join.HandleMessage(a, d)).outcome()
			}, &msgs[i])
		}, h.call)
	}
	return c.subscribe(ctx, cfg)
}

func refuseBatches(cfg *consume.Config) error {
	return require(cfg.BatchSize == 0 && cfg.BatchWait == 0, "WithBatchSize and WithBatchWait are for SubscribeBatch")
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
