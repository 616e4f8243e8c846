package mq

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"math"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/dsn"
	"github.com/mq/mq/internal/publish"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

// Option configures a [Client]. Where it and the URL set the same thing, it wins.
type Option func(*settings) error

type settings struct {
	driver.Config
	openTries         int // 0 is endless
	publishLimit      publish.Amount
	middleware        []Middleware
	publishMiddleware []PublishMiddleware
	hooks             []Hooks
}

func defaultSettings(cfg driver.Config) *settings {
	cfg.Logger, cfg.Dial, cfg.Traits = slog.Default(), new(net.Dialer).DialContext, stored.Traits
	return &settings{Config: cfg, openTries: 1, publishLimit: publish.Amount{Count: 8192, Bytes: 16 << 20}}
}

// place names the broker without its credentials.
func (s *settings) place() string {
	return s.Scheme + "://" + strings.Join(s.Hosts, ",")
}

// require returns ErrInvalid with the rule that an option breaks, unless ok.
func require(ok bool, rule string) error {
	if ok {
		return nil
	}
	return fmt.Errorf("%w: %s", ErrInvalid, rule)
}

// WithOptions bundles options into one.
func WithOptions(opts ...Option) Option {
	return func(s *settings) error { return apply(s, opts...) }
}

// apply skips nil options, which lets a caller pass one conditionally.
func apply[S any, O ~func(*S) error](settings *S, opts ...O) error {
	for _, opt := range opts {
		if opt == nil {
			continue
		}
		if err := opt(settings); err != nil {
			return err
		}
	}
	return nil
}

// WithOptionsFor applies the option that choose returns for the scheme of a client's
// URL. It is called once for each client, so what it makes is that client's own.
func WithOptionsFor(choose func(scheme string) Option) Option {
	return func(s *settings) error {
		if choose == nil {
			return require(false, "WithOptionsFor needs a function")
		}
		return apply(s, choose(s.Scheme))
	}
}

// WithLogger sets where the client logs. The default is [slog.Default].
func WithLogger(logger *slog.Logger) Option {
	return func(s *settings) error {
		s.Logger = logger
		return require(logger != nil, "WithLogger needs a logger; slog.New(slog.DiscardHandler) is a silent one")
	}
}

// WithTLS connects over TLS with a copy of cfg.
func WithTLS(cfg *tls.Config) Option {
	return func(s *settings) error {
		s.TLS = cfg.Clone()
		return require(cfg != nil, "WithTLS needs a configuration")
	}
}

// WithCredentials sets the user and password, which need no escaping here. On
// RocketMQ they are the access key and secret key. On NSQ the password is the
// auth secret.
func WithCredentials(user, password string) Option {
	return func(s *settings) error {
		s.Username, s.Password, s.Credentials = user, driver.NewSecret(password), nil
		return nil
	}
}

// WithCredentialsFunc is [WithCredentials] for a password that is rotated, or a token
// that expires. get is called for every login, on RabbitMQ also at every heartbeat, and
// concurrently, so it should cache what is costly. An error, a panic or no answer within
// the dial timeout counts as an outage: the client tries again.
func WithCredentialsFunc(get func(context.Context) (user, password string, err error)) Option {
	return func(s *settings) error {
		s.Credentials = func(ctx context.Context) (string, driver.Secret, error) {
			ctx, cancel := context.WithTimeout(ctx, s.DialTimeout)
			defer cancel()
			var user, password string
			if err := wait.Call(ctx, func() (err error) { user, password, err = get(ctx); return err }); err != nil {
				return "", driver.Secret{}, fmt.Errorf("%w: getting the credentials: %w", ErrUnavailable, err)
			}
			return user, driver.NewSecret(password), nil
		}
		return require(get != nil, "WithCredentialsFunc needs a function")
	}
}

// WithWaitForBroker has [Open] keep trying until its context ends, for an application
// that may start before its broker. A refused login or a wrong URL still fails at once.
func WithWaitForBroker() Option {
	return func(s *settings) error {
		s.openTries = 0
		return nil
	}
}

// WithParam sets a URL key, to a value that needs no escaping here.
func WithParam(key, value string) Option {
	return func(s *settings) error {
		s.Params[dsn.NormalKey(key)] = driver.NewSecret(value)
		return nil
	}
}

// WithDialer opens every connection with dial, as for a tunnel or a proxy.
func WithDialer(dial func(ctx context.Context, network, address string) (net.Conn, error)) Option {
	return func(s *settings) error {
		s.Dial = dial
		return require(dial != nil, "WithDialer needs a function")
	}
}

// WithDialTimeout bounds connecting and logging in. The default is 10 s.
func WithDialTimeout(d time.Duration) Option { return WithParam("dial_timeout", d.String()) }

// WithWriteTimeout bounds a write and the wait for its reply, after which the
// connection is replaced. The default is 10 s.
func WithWriteTimeout(d time.Duration) Option { return WithParam("write_timeout", d.String()) }

// WithHeartbeat sets how often an idle connection is probed. The default is 10 s.
func WithHeartbeat(d time.Duration) Option { return WithParam("heartbeat", d.String()) }

// WithMessageTimeout sets how long the broker waits for the answer to a delivery.
// On NSQ the client renews that lease while a handler runs. Elsewhere it cannot be
// renewed, so it limits handlers: see [Capabilities.MaxHandlerTime].
func WithMessageTimeout(d time.Duration) Option { return WithParam("msg_timeout", d.String()) }

// WithPublishLimit bounds the messages that await a confirm, in number and in
// bytes. Past either, publishers wait. The defaults are 8,192 and 16 MiB. A topic
// leaves a share of both to the client's other topics, in case it stalls.
func WithPublishLimit(messages, bytes int) Option {
	return func(s *settings) error {
		s.publishLimit = publish.Amount{Count: min(messages, math.MaxInt/2), Bytes: min(bytes, math.MaxInt/2)} // sums must not overflow
		return require(messages > 0 && bytes > 0, "WithPublishLimit needs positive limits")
	}
}

// Middleware wraps a handler.
type Middleware func(next Handler) Handler

// PublishMiddleware sees each message of Publish, PublishAsync, PublishBatch,
// Request and Prepare before it is checked. msg is a copy that has its ID and a
// header map of its own; the middleware may change it, but must replace Body rather
// than write to it. An error stops the publish. done, if not nil, is called with
// the result.
type PublishMiddleware func(ctx context.Context, topic string, msg *Message) (done func(error), err error)

// Hooks observe a client. Each may be nil, is called concurrently, and must be quick.
type Hooks struct {
	// Opened is called before Open returns c, and closed, unless nil, when c has shut down.
	Opened func(c *Client) (closed func())

	// Subscribed is called when a subscription has started.
	Subscribed func(topic, group string)

	// Responded is called once for each delivery that was answered, with what
	// the answer came to: the real delay, and [ActionReject] after the last
	// attempt. Of d, only Topic, Group and Attempts are set.
	Responded func(d *Delivery, r Response)

	// Expired is called for each message that was finished unseen, past its ExpiresAt.
	Expired func(topic, group string)

	// Reconnected is called when a lost connection has been restored.
	Reconnected func()

	// Degraded is called with the cause when a subscription enters [StateDegraded],
	// and with nil when that is over, also by a reconnect or a shutdown.
	Degraded func(topic, group string, cause error)
}

// WithMiddleware wraps the handler of every subscription, the first outermost.
func WithMiddleware(middleware ...Middleware) Option {
	return func(s *settings) error {
		s.middleware = append(s.middleware, middleware...)
		return require(!slices.ContainsFunc(middleware, func(m Middleware) bool { return m == nil }), "WithMiddleware was given nil")
	}
}

// WithPublishMiddleware passes every message through middleware, in order.
func WithPublishMiddleware(middleware ...PublishMiddleware) Option {
	return func(s *settings) error {
		s.publishMiddleware = append(s.publishMiddleware, middleware...)
		return require(!slices.ContainsFunc(middleware, func(m PublishMiddleware) bool { return m == nil }), "WithPublishMiddleware was given nil")
	}
}

// WithHooks adds hooks to those already set.
func WithHooks(hooks Hooks) Option {
	return func(s *settings) error {
		s.hooks = append(s.hooks, hooks)
		return nil
	}
}

// opened returns what is to be called when c has shut down.
func (s *settings) opened(c *Client) (onClosed []func()) {
	for _, h := range s.hooks {
		if h.Opened == nil {
			continue
		}
		if closed := h.Opened(c); closed != nil {
			onClosed = append(onClosed, closed)
		}
	}
	return onClosed
}

func (s *settings) subscribed(topic, group string) {
	for _, h := range s.hooks {
		if h.Subscribed != nil {
			h.Subscribed(topic, group)
		}
	}
}

func (s *settings) reconnected() {
	for _, h := range s.hooks {
		if h.Reconnected != nil {
			h.Reconnected()
		}
	}
}

// hooksFor returns the hooks of one subscription.
func (s *settings) hooksFor(topic, group string) *consume.Hooks {
	return &consume.Hooks{
		Responded: func(attempts int, outcome consume.Outcome) {
			for _, h := range s.hooks {
				if h.Responded != nil {
					h.Responded(&Delivery{Topic: topic, Group: group, Attempts: attempts}, responseOf(outcome))
				}
			}
		},
		Expired: func() {
			for _, h := range s.hooks {
				if h.Expired != nil {
					h.Expired(topic, group)
				}
			}
		},
		Degraded: func(cause error) {
			for _, h := range s.hooks {
				if h.Degraded != nil {
					h.Degraded(topic, group, cause)
				}
			}
		},
	}
}

func (s *settings) wrap(h Handler) Handler {
	for _, middleware := range slices.Backward(s.middleware) {
		h = middleware(h)
	}
	return h
}

// intercept runs the publish middleware. report is due even after an error.
func (s *settings) intercept(ctx context.Context, topic string, msg Message) (_ Message, report func(error), err error) {
	msg.Headers = stored.With(msg.Headers, nil)

	var waiting []func(error)
	for _, middleware := range s.publishMiddleware {
		var done func(error)
		if done, err = middleware(ctx, topic, &msg); done != nil {
			waiting = append(waiting, done)
		}
		if err != nil {
			break
		}
	}
	if len(waiting) == 0 {
		return msg, nil, err
	}
	return msg, func(err error) {
		for _, done := range slices.Backward(waiting) {
			done(err)
		}
	}, err
}
