package dsn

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
var adapters = map[string]string{"mem": "mem", "nsq": "nsq", "amqp": "rabbit", "amqps": "rabbit", "rocketmq": "rocket", "nats": "nats", "kafka": "kafka"}

// commonKeys are the URL keys that mean the same on every broker.
var commonKeys = []string{
	"dial_timeout", "write_timeout", "heartbeat", "msg_timeout",
	"tls", "tls_ca", "tls_cert", "tls_key", "tls_server_name",
}

// Driver returns the one that is registered for a scheme.
func Driver(scheme string) (driver.Driver, error) {
	if d, ok := driver.Lookup(scheme); ok {
		return d, nil
	}
	return nil, unknownScheme(scheme)
}

func unknownScheme(scheme string) error {
	if pkg, ours := adapters[scheme]; ours {
		return fmt.Errorf(`%w: no driver for %s://; add import _ "github.com/mq/mq/%s"`, driver.ErrInvalid, scheme, pkg)
	}
	if isWeb(scheme) {
		return errWebURL
	}
	likely := "amqp"
	if !strings.HasPrefix(scheme, "rabbit") {
		likely = Nearest(scheme, append(driver.Schemes(), slices.Sorted(maps.Keys(adapters))...))
	}
	hint := likely + "://"
	if pkg, ours := adapters[likely]; ours {
		hint += fmt.Sprintf(`, with import _ "github.com/mq/mq/%s"`, pkg)
	}
	return fmt.Errorf("%w: unknown scheme %s://; did you mean %s?", driver.ErrInvalid, scheme, hint)
}

// Resolve carries out the common keys, and leaves only the driver's own.
func Resolve(s *driver.Config, driverKeys []string) error {
	if err := checkKeys(s.Params, slices.Concat(commonKeys, driverKeys)); err != nil {
		return err
	}
	if err := cmp.Or(readTimeouts(s), readTLS(s)); err != nil {
		return err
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
	return nil
}

func readTimeouts(s *driver.Config) error {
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
func readTLS(s *driver.Config) error {
	ca, cert, key := s.Params.Text("tls_ca"), s.Params.Text("tls_cert"), s.Params.Text("tls_key")
	serverName := s.Params.Text("tls_server_name")
	implied := s.TLS != nil || s.Scheme == "amqps" || ca+cert+key+serverName != ""
	wanted, err := s.Params.Bool("tls", implied)
	switch {
	case err != nil:
		return err
	case implied && !wanted:
		return fmt.Errorf("%w: the URL says tls=false, but its scheme, another key or an option asks for TLS", driver.ErrInvalid)
	case !wanted:
		return nil
	case s.TLS == nil:
		s.TLS = &tls.Config{}
	}
	given := s.TLS
	given.ServerName = cmp.Or(serverName, given.ServerName)
	s.ReloadTLS = func() (*tls.Config, error) {
		settings := given.Clone()
		return settings, loadTLSFiles(settings, ca, cert, key)
	}
	s.TLS, err = s.ReloadTLS()
	return err
}

func loadTLSFiles(into *tls.Config, ca, cert, key string) error {
	if ca != "" {
		pem, err := os.ReadFile(ca)
		if err != nil {
			return fmt.Errorf("%w: tls_ca: %w", driver.ErrInvalid, err)
		}
		if into.RootCAs = x509.NewCertPool(); !into.RootCAs.AppendCertsFromPEM(pem) {
			return fmt.Errorf("%w: tls_ca: %s holds no PEM certificate", driver.ErrInvalid, ca)
		}
	}
	if cert != "" || key != "" {
		if strings.Contains(cert+key, "PRIVATE KEY") { // the error below would show it
			return fmt.Errorf("%w: tls_cert and tls_key name files; give a key in memory with WithTLS", driver.ErrInvalid)
		}
		pair, err := tls.LoadX509KeyPair(cert, cmp.Or(key, cert))
		if err != nil {
			return fmt.Errorf("%w: tls_cert and tls_key: %w", driver.ErrInvalid, err)
		}
		into.Certificates = []tls.Certificate{pair}
	}
	return nil
}
