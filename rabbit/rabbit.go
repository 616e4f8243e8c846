// Package rabbit connects mq to RabbitMQ 3.10 and later, with no plugin.
// Importing it registers amqp:// and amqps://:
//
//	import _ "github.com/mq/mq/rabbit"
//
//	client, err := mq.Open(ctx, "amqp://user:password@host1,host2/vhost")
//
// A topic is a fanout exchange, a group is a quorum queue, and a delayed message
// waits in a ladder of queues with fixed TTLs. docs/rabbitmq.md has the URL keys,
// the topology, and how to attach to queues and exchanges that already exist.
package rabbit

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/url"
	"os"
	"path/filepath"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
)

const (
	plainPort = 5672
	tlsPort   = 5671

	// defaultConsumerTimeout is RabbitMQ's, which it does not tell its clients.
	defaultConsumerTimeout = 30 * time.Minute
	// largestMessage is as far as max_message_size can be raised.
	largestMessage = 512 << 20
)

// Driver is the RabbitMQ driver, for [mq.OpenDriver] and package mqtest.
//
// [mq.OpenDriver]: https://pkg.go.dev/github.com/mq/mq#OpenDriver
var Driver driver.Driver = rabbitDriver{}

func init() {
	driver.Register("amqp", Driver)
	driver.Register("amqps", Driver)
}

type rabbitDriver struct{}

func (rabbitDriver) Keys() []string {
	return []string{
		"queue_type", "max_message_size", "auth_mechanism", "connection_name",
		"queues", "exchange", "bindings", "content_type", "management",
	}
}

func (rabbitDriver) Open(ctx context.Context, cfg driver.Config) (driver.Conn, error) {
	s, err := parseSettings(cfg)
	if err != nil {
		return nil, err
	}
	return open(ctx, s)
}

// settings are a Config with the adapter's own keys read.
type settings struct {
	driver.Config
	layout
	addresses   []string
	vhost       string
	external    bool // log in by the client's certificate
	name        string
	maxSize     int // 0 for the default of the broker's version
	contentType string
	management  *url.URL // nil without the plugin
}

func parseSettings(cfg driver.Config) (*settings, error) {
	s := &settings{
		Config:      cfg,
		vhost:       cmp.Or(cfg.Path, "/"),
		name:        cmp.Or(cfg.Params.Text("connection_name"), filepath.Base(os.Args[0])),
		contentType: cfg.Params.Text("content_type"),
	}
	if max(len(s.vhost), len(s.name), len(s.contentType)) > math.MaxUint8 {
		return nil, fmt.Errorf("%w: the virtual host, connection_name and content_type may have %d bytes each", driver.ErrInvalid, math.MaxUint8)
	}
	port, hosts := plainPort, cfg.Hosts
	if cfg.TLS != nil {
		port = tlsPort
	}
	if len(hosts) == 0 {
		hosts = []string{"localhost"}
	}
	for _, host := range hosts {
		s.addresses = append(s.addresses, driver.WithPort(host, port))
	}
	var err error
	if s.external, err = wantsExternal(cfg); err != nil {
		return nil, err
	}
	if s.maxSize, err = cfg.Params.Int("max_message_size", 0, 1, largestMessage); err != nil {
		return nil, err
	}
	if s.management, err = parseManagement(cfg); err != nil {
		return nil, err
	}
	s.layout, err = parseLayout(cfg)
	return s, err
}

func wantsExternal(cfg driver.Config) (bool, error) {
	certified := cfg.TLS != nil && (len(cfg.TLS.Certificates) > 0 || cfg.TLS.GetClientCertificate != nil)
	if _, chosen := cfg.Params["auth_mechanism"]; !chosen {
		return certified && cfg.Username == "" && cfg.Password.Reveal() == "", nil
	}
	mechanism, err := cfg.Params.Choice("auth_mechanism", "plain", "external")
	if mechanism == "external" && !certified {
		return false, fmt.Errorf("%w: auth_mechanism=external needs TLS with a client certificate (tls_cert and tls_key)", driver.ErrInvalid)
	}
	return mechanism == "external", err
}

func (s *settings) login() amqp.Authentication {
	if s.external {
		return &amqp.ExternalAuth{}
	}
	return plainLogin{s.Username, s.Password}
}

// plainLogin is SASL PLAIN with a password that no formatting reveals.
type plainLogin struct {
	user     string
	password driver.Secret
}

func (plainLogin) Mechanism() string { return "PLAIN" }

func (l plainLogin) Response() string {
	user, password := l.account()
	return "\x00" + user + "\x00" + password
}

func (l plainLogin) account() (user, password string) {
	if l.user == "" && l.password.Reveal() == "" {
		return "guest", "guest" // as every AMQP client reads a URL with no account
	}
	return l.user, l.password.Reveal()
}
