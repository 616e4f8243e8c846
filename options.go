package mq

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/mq/mq/driver"
)

// Option configures a [Client]. Where it and the URL set the same thing, it wins.
type Option func(*settings) error

type settings struct {
	driver.Config
	maxUnconfirmed      int
	maxUnconfirmedBytes int
	middleware          []Middleware
	publishMiddleware   []PublishMiddleware
	hooks               hookList
}

func defaultSettings(cfg driver.Config) settings {
	cfg.Logger = slog.Default()
	cfg.Dial = new(net.Dialer).DialContext
	return settings{Config: cfg, maxUnconfirmed: 8192, maxUnconfirmedBytes: 16 << 20}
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
	return func(s *settings) error { return apply(s, choose(s.Scheme)) }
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
		s.Username, s.Password = user, driver.NewSecret(password)
		return nil
	}
}

// WithParam sets a URL key, to a value that needs no escaping here.
func WithParam(key, value string) Option {
	return func(s *settings) error {
		s.Params[normalKey(key)] = driver.NewSecret(value)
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
// bytes. Past either, publishers wait. The defaults are 8,192 and 16 MiB.
func WithPublishLimit(messages, bytes int) Option {
	return func(s *settings) error {
		s.maxUnconfirmed, s.maxUnconfirmedBytes = messages, bytes
		return require(messages > 0 && bytes > 0, "WithPublishLimit needs positive limits")
	}
}
