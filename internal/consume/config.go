// Package consume runs subscriptions. A delivery passes through its files in this
// order: session.go takes it from the driver as a lease, intake.go decides whether it
// may start, dispatch.go finds it a worker, attempt.go runs the handler, and settle.go
// carries out the answer. flow.go says how much is taken on.
//
// One mutex guards a subscription's state, and is never held while waiting for a driver
// or calling a user's code. docs/architecture.md has the lock order and the goroutines.
package consume

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/publish"
	"github.com/mq/mq/internal/stored"
)

// Broker is what the subscriptions of one client share.
type Broker struct {
	Conn   driver.Conn
	Caps   driver.Capabilities
	Copier Copier
	Log    *slog.Logger
	// Reconnect is [driver.Config.Reconnect].
	Reconnect func(ctx context.Context, what string, cause error, connect func(context.Context) error) error

	suspects            suspects
	roundTrip, measured atomic.Int64 // the best, and how often
}

// Copier publishes retries and dead letters.
type Copier interface {
	Forward(out *driver.Outgoing, done func(error)) *publish.Pending
	Abandon(cause error, batch ...*publish.Pending)
}

// Handler makes one attempt. It may keep m's body, but not m.
type Handler func(a *Attempt, m *driver.Message) Outcome

// SubscribeFunc starts a subscription.
type SubscribeFunc func(context.Context, Config) (*Subscription, error)

// Config describes one subscription.
type Config struct {
	Queue driver.Address
	Group string // as the user named it
	Mode  driver.Mode
	Guest bool
	Tags  []string
	// StartAt is where the group starts if it is new.
	StartAt time.Time
	// MaxLeases, if set, bounds the whole window, with what is kept or set aside.
	MaxLeases int
	// Raw has every message handed over as it comes, due or not.
	Raw  bool
	Pass string
	// Responds has a request expire at its deadline.
	Responds bool

	Concurrency int
	// MaxInFlight bounds the attempts without an answer, and the window too unless
	// Fit has filled it in.
	MaxInFlight    int
	maxWindow      int
	KeyConcurrency int
	Limiter        interface{ Wait(context.Context) error }
	MaxAttempts    int
	RetryDelay     func(attempts int) time.Duration
	Timeout        time.Duration
	Backoff        backoff.Policy // zero for none

	Handle Handler
	// With a BatchSize, HandleBatch is called instead. It calls Run of each attempt.
	HandleBatch func(attempts []*Attempt, msgs []driver.Message)
	BatchSize   int
	BatchWait   time.Duration

	// Hooks are nil for the library's own subscriptions, which log no failures either.
	Hooks *Hooks
	// OnClosed, if set, is called when the subscription has ended.
	OnClosed func(*Subscription)
}

// Hooks observe a subscription.
type Hooks struct {
	Responded func(attempts int, outcome Outcome)
	Degraded  func(cause error)
	Expired   func()
}

var defaultRetryDelay = backoff.Policy{First: time.Second, Max: 15 * time.Minute}

// NewConfig returns the defaults.
func NewConfig(queue driver.Address, handle Handler) Config {
	return Config{Queue: queue, Group: queue.Group, Handle: handle, Concurrency: 16, MaxAttempts: 25, RetryDelay: defaultRetryDelay.After}
}

// Fit fills in the defaults that depend on the broker, and refuses what it cannot do.
func (c *Config) Fit(caps driver.Capabilities) error {
	c.MaxInFlight, c.BatchSize = min(c.MaxInFlight, math.MaxInt32), min(c.BatchSize, math.MaxInt32) // sums must not overflow
	wanted := max(cmp.Or(c.MaxInFlight, c.Concurrency), c.BatchSize)
	longest, hold := MaxHandlerTime(caps), limitsOf(caps, c.Timeout).waitUntil
	switch {
	case c.Mode == driver.Ordered && !caps.Ordering:
		return fmt.Errorf("%w: %s cannot keep messages in order", driver.ErrUnsupported, caps.Broker)
	case c.Mode == driver.Private && !c.StartAt.IsZero():
		return fmt.Errorf("%w: WithStartAt needs a group, and WithBroadcast makes none", driver.ErrInvalid)
	case c.Mode == driver.Ordered && c.KeyConcurrency > 1:
		return fmt.Errorf("%w: WithOrdering runs one message of a key at a time, so it takes no higher WithKeyConcurrency", driver.ErrInvalid)
	case c.MaxInFlight > 0 && c.MaxInFlight < c.BatchSize:
		return fmt.Errorf("%w: WithMaxInFlight(%d) leaves no room for a batch of %d; raise it, or lower WithBatchSize", driver.ErrInvalid, c.MaxInFlight, c.BatchSize)
	case caps.MaxWindow > 0 && wanted > caps.MaxWindow:
		return fmt.Errorf("%w: %d messages in flight; this %s broker allows %d", driver.ErrUnsupported, wanted, caps.Broker, caps.MaxWindow)
	case longest > 0 && c.Timeout > longest:
		return fmt.Errorf("%w: a handler timeout of %v; this %s broker can hold %v", driver.ErrUnsupported, c.Timeout, caps.Broker, longest)
	case hold > 0 && c.BatchWait >= hold:
		return fmt.Errorf("%w: a batch wait of %v; this %s broker can hold a waiting message for %v", driver.ErrUnsupported, c.BatchWait, caps.Broker, hold)
	}
	roomy := 4 * float64(c.Concurrency)
	if c.BatchSize > 0 {
		roomy = 2 * (float64(c.Concurrency) + 1) * float64(c.BatchSize)
	}
	c.maxWindow = cmp.Or(c.maxWindow, c.MaxInFlight, WithinWindow(caps, int(min(max(roomy, defaultMaxWindow), math.MaxInt32))))
	c.MaxInFlight = cmp.Or(c.MaxInFlight, WithinWindow(caps, int(min(roomy, math.MaxInt32))))
	c.Concurrency = min(c.Concurrency, c.MaxInFlight)
	return nil
}

// WithinWindow cuts n to the largest window that a broker takes.
func WithinWindow(caps driver.Capabilities, n int) int {
	return min(n, cmp.Or(caps.MaxWindow, n))
}

// Intake is what the driver is asked for.
func (c *Config) Intake() driver.Intake {
	intake := driver.Intake{Address: c.Queue, Mode: c.Mode, Guest: c.Guest, Window: max(c.Concurrency, 1), Tags: c.Tags}
	if c.Mode != driver.Private {
		intake.DeadLetters = stored.DeadLetters(c.Queue)
	}
	return intake
}
