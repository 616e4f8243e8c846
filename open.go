package mq

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq/driver"
)

// adapters says which of our packages registers each scheme.
var adapters = map[string]string{"mem": "mem", "nsq": "nsq", "amqp": "rabbit", "amqps": "rabbit", "rocketmq": "rocket"}

// commonKeys are the URL keys that mean the same on every broker.
var commonKeys = []string{
	"dial_timeout", "write_timeout", "heartbeat", "msg_timeout",
	"tls", "tls_ca", "tls_cert", "tls_key", "tls_server_name",
}

// Open connects to the broker that url names: mem://NAME, nsq://, amqp://,
// amqps:// or rocketmq://. It fails if the broker cannot be reached or refuses
// the login; from then on the client reconnects by itself. ctx bounds this call
// alone.
func Open(ctx context.Context, url string, opts ...Option) (*Client, error) {
	cfg, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	d, ok := driver.Lookup(cfg.Scheme)
	if !ok {
		return nil, unknownScheme(cfg.Scheme)
	}
	return open(ctx, d, cfg, opts)
}

// OpenDriver is [Open] on a driver that need not be registered.
func OpenDriver(ctx context.Context, d driver.Driver, url string, opts ...Option) (*Client, error) {
	cfg, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	return open(ctx, d, cfg, opts)
}

func unknownScheme(scheme string) error {
	if pkg, ours := adapters[scheme]; ours {
		return fmt.Errorf(`%w: no driver for %s://; add import _ "github.com/mq/mq/%s"`, ErrInvalid, scheme, pkg)
	}
	likely := "amqp"
	if !strings.HasPrefix(scheme, "rabbit") {
		likely = nearest(scheme, append(driver.Schemes(), slices.Sorted(maps.Keys(adapters))...))
	}
	hint := likely + "://"
	if pkg, ours := adapters[likely]; ours {
		hint += fmt.Sprintf(`, with import _ "github.com/mq/mq/%s"`, pkg)
	}
	return fmt.Errorf("%w: unknown scheme %s://; did you mean %s?", ErrInvalid, scheme, hint)
}

func open(ctx context.Context, d driver.Driver, cfg driver.Config, opts []Option) (*Client, error) {
	s := defaultSettings(cfg)
	if err := apply(&s, opts...); err != nil {
		return nil, err
	}
	if err := checkKeys(s.Params, slices.Concat(commonKeys, d.Keys())); err != nil {
		return nil, err
	}
	if err := cmp.Or(s.readTimeouts(), s.readTLS(), ctx.Err()); err != nil {
		return nil, err
	}
	for _, key := range commonKeys {
		delete(s.Params, key)
	}
	dial, timeout := s.Dial, s.DialTimeout
	s.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		return dial(ctx, network, address)
	}
	s.OnReconnect = func() { go s.hooks.reconnected() }

	conn, err := d.Open(ctx, s.Config)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", s.place(), err)
	}
	return newClient(conn, &s), nil
}

// place names the broker without its credentials.
func (s *settings) place() string {
	return s.Scheme + "://" + strings.Join(s.Hosts, ",")
}

func (s *settings) readTimeouts() error {
	read := func(into *time.Duration, key string, fallback time.Duration) (err error) {
		*into, err = s.Params.Duration(key, fallback)
		return err
	}
	return errors.Join(
		read(&s.DialTimeout, "dial_timeout", 10*time.Second),
		read(&s.WriteTimeout, "write_timeout", 10*time.Second),
		read(&s.Heartbeat, "heartbeat", 10*time.Second),
		read(&s.MessageTimeout, "msg_timeout", 0),
	)
}

// readTLS turns TLS on if anything at all asks for it.
func (s *settings) readTLS() error {
	ca, cert, key := s.Params.Text("tls_ca"), s.Params.Text("tls_cert"), s.Params.Text("tls_key")
	serverName := s.Params.Text("tls_server_name")
	implied := s.TLS != nil || s.Scheme == "amqps" || ca+cert+key+serverName != ""
	wanted, err := s.Params.Bool("tls", implied)
	switch {
	case err != nil:
		return err
	case implied && !wanted:
		return fmt.Errorf("%w: the URL says tls=false, but its scheme, another key or an option asks for TLS", ErrInvalid)
	case !wanted:
		return nil
	case s.TLS == nil:
		s.TLS = &tls.Config{}
	}
	s.TLS.ServerName = cmp.Or(serverName, s.TLS.ServerName)
	if ca != "" {
		pem, err := os.ReadFile(ca)
		if err != nil {
			return fmt.Errorf("%w: tls_ca: %w", ErrInvalid, err)
		}
		if s.TLS.RootCAs = x509.NewCertPool(); !s.TLS.RootCAs.AppendCertsFromPEM(pem) {
			return fmt.Errorf("%w: tls_ca: %s holds no PEM certificate", ErrInvalid, ca)
		}
	}
	if cert != "" || key != "" {
		if strings.Contains(cert+key, "PRIVATE KEY") { // the error below would show it
			return fmt.Errorf("%w: tls_cert and tls_key name files; give a key in memory with WithTLS", ErrInvalid)
		}
		pair, err := tls.LoadX509KeyPair(cert, cmp.Or(key, cert))
		if err != nil {
			return fmt.Errorf("%w: tls_cert and tls_key: %w", ErrInvalid, err)
		}
		s.TLS.Certificates = []tls.Certificate{pair}
	}
	return nil
}
