package driver

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/mq/mq/internal/backoff"
)

// Config is a URL and the client's options, parsed and checked. A driver returns
// [ErrUnsupported] or [ErrInvalid] for a setting that it cannot honour.
type Config struct {
	// Scheme is in lower case.
	Scheme string
	// Hosts are the URL's comma-separated hosts, each with a port if it had one.
	// There may be none. See [WithPort].
	Hosts []string
	// Path is what follows the slash after the hosts, unescaped.
	Path string
	// Username and Password are the login as it was at Open. See [Config.Login].
	Username string
	Password Secret
	// Credentials, if set, gives a login that may have changed since.
	Credentials func(context.Context) (user string, password Secret, err error)
	// Params holds the URL's values for the driver's own Keys.
	Params Params

	// TLS is nil unless the user asked for TLS. The driver must then refuse to
	// go on without it. See [Config.Handshake].
	TLS *tls.Config
	// ReloadTLS, if set, gives TLS anew from files that may have been renewed.
	ReloadTLS func() (*tls.Config, error)

	// DialTimeout bounds connecting and logging in.
	DialTimeout time.Duration
	// WriteTimeout bounds a write, and the wait for the reply to a request.
	WriteTimeout time.Duration
	// Heartbeat is how often an idle connection is probed. One that stays silent
	// for two or three times as long is dead.
	Heartbeat time.Duration
	// MessageTimeout is how long the broker is to wait for the answer to a
	// delivery, or 0 for the driver's default. It becomes [Capabilities.Lease]
	// where that can be renewed, and [Capabilities.MaxHold] elsewhere.
	MessageTimeout time.Duration

	// Dial opens a connection within DialTimeout. Every socket of a driver comes
	// from it, HTTP included.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Traits says what a driver may need to know of a topic. See [Config.TraitsOf].
	Traits func(topic string) Traits
	// Logger is the only place where a driver may write.
	Logger *slog.Logger
	// OnReconnect, if set, is called when [Config.Reconnect] succeeds.
	OnReconnect func()
}

// Traits are how mq uses a topic. A user's topic has none.
type Traits struct {
	// Internal says that the topic is mq's own, and no plain client's.
	Internal bool
	// OneGroup says that it has exactly one group, so that a message for that group
	// may go to the topic itself.
	OneGroup bool
	// DeadLetters says that its messages must be kept until they are handled, however long.
	DeadLetters bool
	// NoGroups says that it never has a group, only [Private] receivers. It need keep
	// nothing for later, and must not grow while nobody receives.
	NoGroups bool
	// Addressed says that, besides, messages are sent to single receivers. See [Addressee].
	Addressed bool
}

// TraitsOf returns the traits of a topic.
func (c *Config) TraitsOf(topic string) Traits {
	if c.Traits == nil {
		return Traits{}
	}
	return c.Traits(topic)
}

// Login returns the user and password of the moment. A driver calls it whenever it logs in.
func (c *Config) Login(ctx context.Context) (user string, password Secret, err error) {
	if c.Credentials == nil {
		return c.Username, c.Password, nil
	}
	return c.Credentials(ctx)
}

// Handshake starts TLS on conn, with the certificate files as they are now, and
// verifies the server as the host of address, unless the user named another. It closes
// conn if that fails. Every TLS connection of a driver goes through it, HTTP included.
func (c *Config) Handshake(ctx context.Context, conn net.Conn, address string) (net.Conn, error) {
	settings := c.TLS.Clone()
	if c.ReloadTLS != nil {
		var err error
		if settings, err = c.ReloadTLS(); err != nil {
			_ = conn.Close()
			return nil, fmt.Errorf("%w: %s", ErrUnavailable, err.Error()) // a renewal may be half written
		}
	}
	if settings.ServerName == "" {
		settings.ServerName, _, _ = net.SplitHostPort(address)
	}
	ctx, cancel := context.WithTimeout(ctx, c.DialTimeout)
	defer cancel()
	secure := tls.Client(conn, settings)
	if err := secure.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("TLS handshake with %s: %w", address, err)
	}
	return secure, nil
}

// DialTLS is Dial and then [Config.Handshake].
func (c *Config) DialTLS(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := c.Dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return c.Handshake(ctx, conn, address)
}

// Reconnect logs that the connection to what was lost through cause, and calls
// connect with backoff until it succeeds. It fails only when ctx ends.
func (c *Config) Reconnect(ctx context.Context, what string, cause error, connect func(context.Context) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	c.Logger.Warn("mq: connection lost; reconnecting", "to", what, "error", cause)
	for try := 1; ; try++ {
		if err := backoff.Sleep(ctx, backoff.Reconnect.After(try)); err != nil {
			return err
		}
		err := connect(ctx)
		if err == nil {
			c.Logger.Info("mq: reconnected", "to", what, "tries", try)
			if c.OnReconnect != nil {
				c.OnReconnect()
			}
			return nil
		}
		if backoff.WorthLogging(try) && ctx.Err() == nil {
			c.Logger.Warn("mq: still reconnecting", "to", what, "tries", try, "error", err)
		}
	}
}

// WithPort returns host with the given port, unless it has one.
func WithPort(host string, port int) string {
	if _, _, err := net.SplitHostPort(host); err == nil {
		return host
	}
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(port))
}

// Secret is a string that no formatting or logging reveals, not even from an
// unexported field. The zero value is empty.
type Secret struct {
	reveal func() string // fmt prints a func as an address
}

// NewSecret hides s.
func NewSecret(s string) Secret {
	return Secret{func() string { return s }}
}

// Reveal returns the string, to be sent to the broker.
func (s Secret) Reveal() string {
	if s.reveal == nil {
		return ""
	}
	return s.reveal()
}

// String returns a placeholder.
func (Secret) String() string { return "[secret]" }
