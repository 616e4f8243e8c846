package mq

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
)

const (
	// callTimeout bounds a call whose context has no deadline.
	callTimeout = 30 * time.Second
	// closeGrace fits inside the 30 s that Kubernetes allows a pod by default.
	closeGrace = 25 * time.Second
)

// Client is a connection to one broker or cluster. It is a [Producer] and a
// [Consumer], and is safe for concurrent use.
type Client struct {
	conn      driver.Conn
	caps      driver.Capabilities
	settings  *settings
	publisher *publisher
	replies   replyInboxes
	suspects  suspects
	closed    chan struct{}

	mu      sync.Mutex
	closing bool
	parts   [stages]map[part]struct{}
}

// part is something that Shutdown must stop before the connection goes.
type part interface {
	Shutdown(ctx context.Context) error
}

// stage orders the parts: handlers stop first, as they may be using the rest.
type stage int

const (
	handlerStage stage = iota
	serviceStage
	stages
)

func newClient(conn driver.Conn, s *settings) *Client {
	c := &Client{conn: conn, caps: conn.Capabilities(), settings: s, closed: make(chan struct{})}
	c.publisher = startPublisher(conn, c.caps, s)
	c.parts = [stages]map[part]struct{}{{}, {}}
	return c
}

// String names the broker, without credentials.
func (c *Client) String() string { return "mq.Client(" + c.settings.place() + ")" }

// Capabilities are what a broker can do beyond the promises that all keep.
type Capabilities struct {
	// Broker and Version name the server, such as "RabbitMQ" and "4.2.5".
	Broker, Version string
	// MaxMessageSize bounds the bytes of a message's body, ID, key, tag and headers together.
	MaxMessageSize int
	// Ordering says that [WithOrdering] is supported.
	Ordering bool
	// NativeTransactions says that the broker has half messages of its own.
	// Transactions work either way.
	NativeTransactions bool
	// Stats says that [Client.Stats] is supported.
	Stats bool
	// MaxHandlerTime is the longest handler timeout that the broker can hold; 0 is unlimited.
	MaxHandlerTime time.Duration
	// MaxInFlight is the largest value for [WithMaxInFlight]; 0 is unlimited.
	MaxInFlight int
}

// Capabilities describes the broker as it was at Open.
func (c *Client) Capabilities() Capabilities {
	_, native := c.conn.(driver.Transactor)
	_, stats := c.conn.(driver.Inspector)
	return Capabilities{
		Broker:             c.caps.Broker,
		Version:            c.caps.Version,
		MaxMessageSize:     c.maxMessageSize(),
		Ordering:           c.caps.Ordering,
		NativeTransactions: native,
		Stats:              stats && !c.caps.NoStats,
		MaxHandlerTime:     termsOf(c.caps, 0).maxHandlerTime(),
		MaxInFlight:        c.caps.MaxWindow,
	}
}

// Ping makes a round trip to the broker.
func (c *Client) Ping(ctx context.Context) error {
	return c.call(ctx, c.conn.Ping)
}

// EnsureGroup creates a group if it is missing, so that it keeps every message
// published from now on, although it has no member yet.
func (c *Client) EnsureGroup(ctx context.Context, topic, group string) error {
	queue, err := queueOf(topic, group)
	if err != nil {
		return err
	}
	return c.call(ctx, func(ctx context.Context) error { return c.conn.Declare(ctx, queue) })
}

// call makes a driver call that is not to wait out an outage. It tries a few
// times all the same, since the first may only discover a dead socket.
func (c *Client) call(ctx context.Context, do func(context.Context) error) error {
	const tries = 3
	ctx, cancel := bounded(ctx)
	defer cancel()
	for try := 1; ; try++ {
		select {
		case <-c.closed:
			return ErrClosed
		case <-ctx.Done():
			return ctx.Err()
		default:
		}
		err := do(ctx)
		if !transient(err) || try == tries {
			return err
		}
		if ended := backoff.Sleep(ctx, backoff.Reconnect.After(try)); ended != nil {
			return fmt.Errorf("%w: %w", ended, err)
		}
	}
}

// bounded gives ctx the default deadline if it has none.
func bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, callTimeout)
}

// enlist has Shutdown stop p. If that stage has passed, it stops p itself.
func (c *Client) enlist(ctx context.Context, at stage, p part) error {
	c.mu.Lock()
	parts := c.parts[at]
	if parts != nil {
		parts[p] = struct{}{}
	}
	c.mu.Unlock()
	if parts == nil {
		ctx, cancel := bounded(ctx)
		defer cancel()
		return errors.Join(ErrClosed, p.Shutdown(ctx))
	}
	return nil
}

// admits reports whether a part can still be enlisted.
func (c *Client) admits(at stage) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.parts[at] != nil
}

func (c *Client) dismiss(p part) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, parts := range c.parts {
		delete(parts, p)
	}
}

// Shutdown drains every subscription and transaction producer, while publishing
// stays open for them. Then it flushes, and closes the connection. If ctx ends
// first, it cancels the handlers, whose messages come back, fails the unconfirmed
// publishes and returns. It also reports what [Client.Flush] would.
//
// A later call waits for the first, and returns nil.
func (c *Client) Shutdown(ctx context.Context) error {
	c.mu.Lock()
	first := !c.closing
	c.closing = true
	c.mu.Unlock()
	if !first {
		return await(ctx, c.closed)
	}
	defer close(c.closed)
	handlers := c.stopParts(ctx, handlerStage)
	services := c.stopParts(ctx, serviceStage)
	return errors.Join(handlers, services, c.publisher.shutdown(ctx))
}

// Close is [Client.Shutdown] with 25 seconds of grace.
func (c *Client) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	return c.Shutdown(ctx)
}

func (c *Client) stopParts(ctx context.Context, at stage) error {
	c.mu.Lock()
	parts := slices.Collect(maps.Keys(c.parts[at]))
	c.parts[at] = nil
	c.mu.Unlock()

	errs := make([]error, len(parts))
	var wg sync.WaitGroup
	for i, p := range parts {
		wg.Go(func() { errs[i] = p.Shutdown(ctx) })
	}
	wg.Wait()
	return errors.Join(errs...)
}

// await waits for done, and prefers it to an ended context.
func await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
	case <-ctx.Done():
		if !isClosed(done) {
			return ctx.Err()
		}
	}
	return nil
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

// nudge leaves one wake-up in ch, whose capacity is 1.
func nudge(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
