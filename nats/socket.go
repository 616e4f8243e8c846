package nats

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	natsgo "github.com/nats-io/nats.go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// socket is one connection to a server. It never reconnects, since the client would
// then buffer publishes and hide which of them are in doubt.
type socket struct {
	*natsgo.Conn
	raw    net.Conn
	stream *dialled
	life   context.Context // ends, with the cause, when the socket breaks
	end    context.CancelCauseFunc
	ended  chan struct{} // closed when the client's last callback runs

	denials sync.Map // of *func(subject string), each told of every publish that the server forbids

	mu      sync.Mutex
	flights []*flight // idle ones
}

func (s *socket) Broken() bool { return s.life.Err() != nil }

func (s *socket) Close() error {
	s.end(fmt.Errorf("%w: the connection was closed", driver.ErrUnavailable))
	_ = s.raw.Close() // first, as the client holds its lock through a write
	s.Conn.Close()
	<-s.ended
	return nil
}

// watchDenials calls denied, which must not block, until stop is called. The server
// answers a forbidden publish only with an error for the whole connection.
func (s *socket) watchDenials(denied func(subject string)) (stop func()) {
	s.denials.Store(&denied, nil)
	return func() { s.denials.Delete(&denied) }
}

func (s *socket) onError(_ *natsgo.Conn, _ *natsgo.Subscription, err error) {
	if !errors.Is(err, natsgo.ErrPermissionViolation) && !errors.Is(err, natsgo.ErrMaxSubscriptionsExceeded) {
		return
	}
	subject, isPublish := deniedSubject(err)
	if !isPublish { // with no inbox, nothing can be confirmed
		s.end(fmt.Errorf("%w: %w", driver.ErrDenied, err))
		return
	}
	for watcher := range s.denials.Range {
		if denied, ok := watcher.(*func(string)); ok {
			(*denied)(subject)
		}
	}
}

// dial tries each host once, beginning after the one that it tried last.
func (c *conn) dial(ctx context.Context) (*socket, error) {
	var failures error
	for range c.hosts {
		host := c.hosts[int(c.nextHost.Add(1)-1)%len(c.hosts)]
		s, err := c.dialHost(ctx, host)
		if err = classify(err, "connect to "+host); !driver.Retryable(err) {
			return s, err
		}
		failures = errors.Join(failures, err)
	}
	return nil, failures
}

func (c *conn) dialHost(ctx context.Context, host string) (*socket, error) {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.DialTimeout)
	defer cancel()
	options, err := c.login(ctx)
	if err != nil {
		return nil, err
	}
	raw, err := c.cfg.Dial(ctx, "tcp", host)
	if err != nil {
		return nil, err
	}
	interrupt := context.AfterFunc(ctx, func() { _ = raw.Close() })
	defer interrupt()
	ready, err := c.secure(ctx, raw, host)
	if err != nil {
		_ = raw.Close()
		return nil, err
	}

	s := &socket{raw: raw, stream: ready, ended: make(chan struct{})}
	s.life, s.end = context.WithCancelCause(context.Background())
	options = append(options,
		natsgo.Name("mq"), natsgo.SetCustomDialer(ready), natsgo.SkipHostLookup(), natsgo.NoReconnect(), natsgo.SkipSubjectValidation(),
		natsgo.Timeout(c.cfg.DialTimeout), natsgo.FlusherTimeout(c.cfg.WriteTimeout),
		natsgo.PingInterval(c.cfg.Heartbeat), natsgo.MaxPingsOutstanding(2), natsgo.ErrorHandler(s.onError),
		natsgo.ClosedHandler(func(nc *natsgo.Conn) {
			s.end(fmt.Errorf("%w: connection to %s lost: %s", driver.ErrUnavailable, host, fmt.Sprint(nc.LastError())))
			close(s.ended)
		}))
	if prefix := c.cfg.Params.Text(keyInboxPrefix); prefix != "" {
		options = append(options, natsgo.CustomInboxPrefix(prefix))
	}
	if c.cfg.TLS != nil {
		options = append(options, natsgo.Secure())
	}
	if s.Conn, err = natsgo.Connect("nats://"+host, options...); err != nil {
		_ = raw.Close()
		return nil, err
	}
	var major, minor int
	version := s.ConnectedServerVersion()
	if n, _ := fmt.Sscanf(version, "%d.%d", &major, &minor); n == 2 && major == 2 && minor < 14 {
		_ = s.Close()
		return nil, fmt.Errorf("%w: %s runs NATS %s, and mq needs 2.14 or later", driver.ErrUnsupported, host, version)
	}
	return s, nil
}

// login takes a lone user name or password for a token, as NATS's own URLs do the first.
func (c *conn) login(ctx context.Context) ([]natsgo.Option, error) {
	user, secret, err := c.cfg.Login(ctx)
	if err != nil {
		return nil, err
	}
	options := []natsgo.Option{natsgo.Token(user + secret.Reveal())}
	if user != "" && secret.Reveal() != "" {
		options[0] = natsgo.UserInfo(user, secret.Reveal())
	}
	if file := c.cfg.Params.Text(keyCreds); file != "" {
		if _, err := os.Stat(file); err != nil { // whose text would show a credential given in place of a name
			return nil, fmt.Errorf("%w: URL key %s must name a credentials file: %w", driver.ErrInvalid, keyCreds, errors.Unwrap(err))
		}
		options = append(options, natsgo.UserCredentials(file))
	}
	return options, nil
}

// secure starts TLS where it is wanted. A server first says in plain text whether it has
// TLS, so that line is read here and shown to the client afterwards.
func (c *conn) secure(ctx context.Context, raw net.Conn, host string) (*dialled, error) {
	if c.tlsFirst {
		secured, err := c.cfg.Handshake(ctx, raw, host)
		return &dialled{Conn: secured, in: secured}, err
	}
	greeting, err := bufio.NewReaderSize(raw, 64<<10).ReadSlice('\n')
	if err != nil {
		return nil, fmt.Errorf("read the server's greeting: %w", err)
	}
	var offer struct {
		Required  bool `json:"tls_required"`
		Available bool `json:"tls_available"`
	}
	switch text, isNATS := bytes.CutPrefix(greeting, []byte("INFO ")); {
	case !isNATS || json.Unmarshal(text, &offer) != nil:
		return nil, fmt.Errorf("it greets with %.40q, which NATS does not", greeting)
	case c.cfg.TLS == nil && offer.Required:
		return nil, fmt.Errorf("%w: %s requires TLS; add tls=true to the URL", driver.ErrInvalid, host)
	case c.cfg.TLS != nil && !offer.Required && !offer.Available:
		return nil, fmt.Errorf("%w: %s does not offer TLS", driver.ErrUnsupported, host)
	case c.cfg.TLS != nil:
		if raw, err = c.cfg.Handshake(ctx, raw, host); err != nil {
			return nil, err
		}
	}
	return &dialled{Conn: raw, in: io.MultiReader(bytes.NewReader(greeting), raw)}, nil
}

// dialled is a connection that is ready, and the client's dialer that returns it.
type dialled struct {
	net.Conn
	in     io.Reader
	readAt atomic.Int64
}

func (d *dialled) Dial(string, string) (net.Conn, error) { return d, nil }
func (d *dialled) SkipTLSHandshake() bool                { return true }
func (d *dialled) lastRead() time.Time                   { return time.Unix(0, d.readAt.Load()) }

func (d *dialled) Read(p []byte) (int, error) {
	n, err := d.in.Read(p)
	if n > 0 {
		d.readAt.Store(time.Now().UnixNano())
	}
	return n, err
}

// Write ends the connection when it fails. The client would go on after half a message.
func (d *dialled) Write(p []byte) (int, error) {
	n, err := d.Conn.Write(p)
	if err != nil {
		_ = d.Close()
	}
	return n, err
}

// flush waits until the server has read all that was written.
func (s *socket) flush(ctx context.Context, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return driverkit.Classify(s.FlushWithContext(ctx), driver.ErrUnavailable, "flush")
}
