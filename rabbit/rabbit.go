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

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	plainPort = 5672
	tlsPort   = 5671

	// defaultConsumerTimeout is RabbitMQ's, which it does not tell its clients.
	defaultConsumerTimeout = 30 * time.Minute
	// largestMessage is as far as max_message_size can be raised.
	largestMessage = 512 << 20
	// smallestFrame is the least that RabbitMQ 4.1 agrees to.
	smallestFrame = 8 << 10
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
		"queue_type", "max_message_size", "auth_mechanism", "connection_name", "channel_max", "frame_max", "management",
		"queues", "exchange", "bindings", driverkit.KeyTopics, "content_type", "dead_letter_exchange", "dead_letter_routing_key",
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
	addresses            []string
	vhost                string
	external             bool // log in by the client's certificate
	name                 string
	maxSize              int // 0 for the default of the broker's version
	contentType          string
	channelMax, frameMax int      // 0 for the broker's
	management           *url.URL // nil without the plugin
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
	if s.channelMax, err = cfg.Params.Int("channel_max", 0, 0, math.MaxUint16); err != nil {
		return nil, err
	}
	if s.frameMax, err = cfg.Params.Int("frame_max", 0, 0, math.MaxInt32); err != nil || s.frameMax > 0 && s.frameMax < smallestFrame {
		return nil, fmt.Errorf("%w: URL key frame_max must be 0, or %d bytes or more", driver.ErrInvalid, smallestFrame)
	}
	if s.management, err = parseManagement(cfg); err != nil {
		return nil, err
	}
	s.layout, err = parseLayout(cfg)
	return s, err
}
