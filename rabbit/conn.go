package rabbit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rabbit/internal/wire"
)

// pipeline lets the broker take in the next batches while it syncs one to disk.
const pipeline = 8

// conn publishes on a connection apart, because an alarm stops the broker reading
// from any that does, and consumers must go on acknowledging to end the alarm.
type conn struct {
	*settings
	product, version string

	control      *driverkit.Link[*wire.Conn] // declares and consumes
	publishing   *driverkit.Link[*publisher]
	auxiliary    auxiliary
	hasPublished bool         // its dials' own
	preferred    atomic.Int64 // the index of the address that answered last

	// What the broker's refusals have taught.
	maxConsumers atomic.Int64 // on a channel
	vetted       sync.Map     // other applications' queues that can serve a group
	untimed      sync.Map     // the queues whose consumers may not name a timeout

	tasks *driverkit.Tasks
}

var (
	_ driver.Inspector     = (*conn)(nil)
	_ driver.Administrator = (*conn)(nil)
	_ driver.Replier       = (*conn)(nil)
	_ driver.Provisioner   = (*conn)(nil)
)

func open(ctx context.Context, s *settings) (driver.Conn, error) {
	c := &conn{settings: s, tasks: driverkit.NewTasks(context.Background())}
	c.publishing = driverkit.NewLink(c.dialPublisher)
	c.control, c.auxiliary.Link = c.link("consuming"), c.link("declaring")
	c.maxConsumers.Store(maxShares)
	w, err := c.control.Get(ctx)
	if err == nil {
		c.product, c.version = w.Server()
		c.release, err = parseRelease(c.product, c.version)
	}
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

func (c *conn) link(role string) *driverkit.Link[*wire.Conn] {
	return driverkit.NewLink(func(ctx context.Context) (*wire.Conn, error) {
		w, _, err := c.dial(ctx, role)
		return w, err
	})
}

func (c *conn) Capabilities() driver.Capabilities {
	return driver.Capabilities{
		Broker:    c.product,
		Version:   c.version,
		MaxSize:   cmp.Or(c.maxSize, c.release.defaultMaxSize()),
		Pipeline:  pipeline,
		Ordering:  true,
		MaxWindow: math.MaxUint16,
		MaxHold:   c.consumerTimeout,
	}
}

func (c *conn) Ping(ctx context.Context) error {
	w, err := c.control.Get(ctx)
	if err != nil {
		return err
	}
	return classify(ping(ctx, w))
}

func ping(ctx context.Context, w *wire.Conn) error {
	return w.Do(ctx, func(ch *amqp.Channel) error { return ch.Qos(1, 0, false) })
}

func (c *conn) Close() error {
	c.tasks.Stop()
	err := errors.Join(c.publishing.Close(), c.auxiliary.Close(), c.control.Close())
	c.tasks.Close()
	c.auxiliary.stopTimer()
	return err
}

// spawn starts a task that Close waits for, and returns a channel that is closed
// when it is over. After Close it starts nothing.
func (c *conn) spawn(task func()) <-chan struct{} {
	done := make(chan struct{})
	if !c.tasks.Go(func() { defer close(done); task() }) {
		close(done)
	}
	return done
}

// dial tries each address once. It starts with the one that answered last, so
// that all connections tend to use one node.
func (c *conn) dial(ctx context.Context, role string) (w *wire.Conn, address string, err error) {
	login, err := c.authentication(ctx)
	if err != nil {
		return nil, "", err
	}
	var failures []error
	first := int(c.preferred.Load())
	for i := range c.addresses {
		index := (first + i) % len(c.addresses)
		address = c.addresses[index]
		if w, err = c.connect(ctx, address, role, login); err == nil {
			if current, ok := login.(account); ok && c.Credentials != nil {
				c.tasks.Go(func() { c.renewSecret(w, current) })
			}
			c.preferred.Store(int64(index))
			return w, address, nil
		}
		code, text := wire.Refusal(err)
		if errors.Is(err, amqp.ErrSASL) || code == amqp.AccessRefused {
			return nil, "", fmt.Errorf("%w: RabbitMQ at %s refused the %s: %w", driver.ErrDenied, address, c.credentials(), err)
		}
		if code == amqp.NotAllowed && !strings.Contains(text, "limit") {
			return nil, "", fmt.Errorf("%w: RabbitMQ at %s refused the virtual host: %w", driver.ErrDenied, address, err)
		}
		failures = append(failures, fmt.Errorf("RabbitMQ at %s: %w", address, err))
	}
	return nil, "", fmt.Errorf("%w: %w", driver.ErrUnavailable, errors.Join(failures...))
}

func (c *conn) credentials() string {
	if c.external {
		return "client certificate (SASL EXTERNAL)"
	}
	return "user name or password"
}

func (c *conn) connect(ctx context.Context, address, role string, login amqp.Authentication) (*wire.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, c.DialTimeout)
	defer cancel()
	socket, err := c.Dial(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	stream := socket
	if c.TLS != nil {
		if stream, err = c.Handshake(ctx, socket, address); err != nil {
			return nil, err
		}
	}
	named, _ := login.(account)
	return wire.Open(ctx, socket, stream, wire.Options{
		Login: login, User: named.user, Vhost: c.vhost, Name: c.name + " (mq, " + role + ")",
		Heartbeat: c.Heartbeat, Timeout: c.WriteTimeout, ChannelMax: c.channelMax, FrameMax: c.frameMax,
		OnAlarm: func(blocked bool, reason string) {
			if blocked {
				c.Logger.Warn("mq: RabbitMQ has blocked publishing", "address", address, "reason", reason)
			} else {
				c.Logger.Info("mq: RabbitMQ has unblocked publishing", "address", address)
			}
		},
	})
}

// classify says what the failure of a request means, if nothing has yet.
func classify(err error) error {
	kind := driver.ErrUnavailable
	switch code, _ := wire.Refusal(err); code {
	case amqp.AccessRefused:
		kind = driver.ErrDenied
	case amqp.PreconditionFailed:
		kind = driver.ErrInvalid
	}
	return driverkit.Classify(err, kind, "RabbitMQ")
}

func refused(err error, code int) bool {
	got, _ := wire.Refusal(err)
	return got == code
}

// missing tells something that does not exist from a queue whose node is down,
// which has the same code.
func missing(err error) bool {
	code, text := wire.Refusal(err)
	return code == amqp.NotFound && strings.HasPrefix(text, "NOT_FOUND - no ")
}

// atQueueLimit reports whether the virtual host or the cluster may have no more queues.
func atQueueLimit(err error) bool {
	code, text := wire.Refusal(err)
	return code == amqp.PreconditionFailed && strings.Contains(text, "queue limit")
}

// cannotCreate reports whether a queue is missing and trying again will not help.
func cannotCreate(err error) bool { return errors.Is(err, driver.ErrDenied) || atQueueLimit(err) }
