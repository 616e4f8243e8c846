package mq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/dsn"
	"github.com/mq/mq/internal/publish"
	"github.com/mq/mq/internal/rpc"
	"github.com/mq/mq/internal/running"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

// closeGrace fits inside the 30 s that Kubernetes allows a pod by default.
const closeGrace = 25 * time.Second

// Client is a connection to one broker or cluster. It is a [Producer] and a
// [Consumer], and is safe for concurrent use.
type Client struct {
	settings  *settings
	conn      driver.Conn
	caps      driver.Capabilities
	publisher *publish.Publisher
	broker    *consume.Broker
	requester *rpc.Requester

	// Shutdown stops the handlers first, as they may be using the services.
	handlers, services running.Set
	closing            atomic.Bool
	closed             chan struct{}
	onClosed           []func()
}

// Open connects to the broker that url names: mem://NAME, nsq://, amqp://,
// amqps://, rocketmq://, nats:// or kafka://. It fails if the broker cannot be
// reached or refuses the login; from then on the client reconnects by itself. ctx
// bounds this call alone.
func Open(ctx context.Context, url string, opts ...Option) (*Client, error) {
	return OpenDriver(ctx, nil, url, opts...)
}

// OpenDriver is [Open] on a driver that need not be registered.
func OpenDriver(ctx context.Context, d driver.Driver, url string, opts ...Option) (*Client, error) {
	cfg, err := dsn.Parse(url)
	if err == nil && d == nil {
		d, err = dsn.Driver(cfg.Scheme)
	}
	if err != nil {
		return nil, err
	}
	s := defaultSettings(cfg)
	if err := apply(s, opts...); err != nil {
		return nil, err
	}
	if r, ok := d.(driver.Respeller); ok {
		if err := r.Respell(s.Params); err != nil {
			return nil, err
		}
	}
	if err := cmp.Or(dsn.Resolve(&s.Config, d.Keys()), ctx.Err()); err != nil {
		return nil, err
	}
	s.OnReconnect = func() { go s.reconnected() }
	var conn driver.Conn
	tries := 0
	err = driverkit.Retry(ctx, s.openTries, func(ctx context.Context) (err error) {
		if s.Username, s.Password, err = s.Login(ctx); err == nil {
			conn, err = d.Open(ctx, s.Config)
		}
		if tries++; driver.Retryable(err) && s.openTries == 0 && backoff.WorthLogging(tries) {
			s.Logger.Warn("mq: waiting for the broker", "to", s.place(), "error", err)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", s.place(), err)
	}

	c := &Client{settings: s, conn: conn, caps: conn.Capabilities(), closed: make(chan struct{})}
	c.publisher = publish.Start(publish.Config{Conn: conn, Caps: c.caps, Limit: s.publishLimit, Log: s.Logger.With("to", s.place()), Reconnected: s.reconnected})
	c.broker = &consume.Broker{Conn: conn, Caps: c.caps, Copier: c.publisher, Log: s.Logger, Reconnect: s.Reconnect}
	c.requester = &rpc.Requester{Publisher: c.publisher, Subscribe: c.subscribeIn(&c.services)}
	c.onClosed = s.opened(c)
	return c, nil
}

// Address is the scheme and the hosts of the client's URL, as in "nsq://a:4150,b:4150".
func (c *Client) Address() string { return c.settings.place() }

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
	// History says that the broker keeps finished messages, for [WithStartAt] and [Client.Rewind].
	History bool
	// MaxHandlerTime is the longest handler timeout that the broker can hold; 0 is unlimited.
	MaxHandlerTime time.Duration
	// MaxInFlight is the largest value for [WithMaxInFlight]; 0 is unlimited.
	MaxInFlight int
}

// Capabilities describes the broker as it was at Open.
func (c *Client) Capabilities() Capabilities {
	_, native := c.conn.(driver.Transactor)
	_, stats := c.conn.(driver.Inspector)
	_, history := c.conn.(driver.Historian)
	return Capabilities{
		Broker:             c.caps.Broker,
		Version:            c.caps.Version,
		MaxMessageSize:     c.publisher.MaxSize(),
		Ordering:           c.caps.Ordering,
		NativeTransactions: native,
		Stats:              stats && !c.caps.NoStats,
		History:            history,
		MaxHandlerTime:     consume.MaxHandlerTime(c.caps),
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
	queue, err := stored.Queue(topic, group)
	if err != nil {
		return err
	}
	return c.call(ctx, func(ctx context.Context) error { return c.conn.Declare(ctx, queue) })
}

func (c *Client) call(ctx context.Context, do func(context.Context) error) error {
	if wait.Closed(c.closed) {
		return ErrClosed
	}
	return consume.Call(ctx, do)
}

// subscribeIn starts subscriptions that Shutdown stops with the rest of a set.
func (c *Client) subscribeIn(set *running.Set) consume.SubscribeFunc {
	return func(ctx context.Context, cfg consume.Config) (*consume.Subscription, error) {
		cfg.OnClosed = func(s *consume.Subscription) { set.Remove(s) }
		return running.Start(ctx, set, func() (*consume.Subscription, error) { return c.broker.Subscribe(ctx, cfg) })
	}
}

// Shutdown drains every subscription and transaction producer, while publishing
// stays open for them. Then it flushes, and closes the connection. If ctx ends
// first, it cancels the handlers, whose messages come back, fails the unconfirmed
// publishes and returns. It also reports what [Client.Flush] would.
//
// A later call waits for the first, and returns nil.
func (c *Client) Shutdown(ctx context.Context) error {
	if c.closing.Swap(true) {
		return wait.For(ctx, c.closed)
	}
	defer close(c.closed)
	for _, closed := range c.onClosed {
		defer closed()
	}
	return errors.Join(c.handlers.Shutdown(ctx), c.services.Shutdown(ctx), c.publisher.Shutdown(ctx))
}

// Close is [Client.Shutdown] with 25 seconds of grace.
func (c *Client) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	return c.Shutdown(ctx)
}
