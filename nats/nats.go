// Package nats puts NATS JetStream, from server 2.14, behind package mq. Importing it
// registers nats://.
//
//	nats://user:password@host1,host2:4223
//
// A topic is a stream that holds the subject of the same name, and a group is a durable
// pull consumer of it. docs/nats.md has the URL keys, the layout and the limits.
package nats

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	keyCreds       = "creds"
	keyTLSFirst    = "tls_first"
	keyReplicas    = "replicas"
	keyInboxPrefix = "inbox_prefix"

	defaultPort  = 4222
	defaultLease = 15 * time.Second
	minLease     = time.Second

	// pipeline keeps the server busy while one batch's confirms are on their way.
	pipeline = 4
)

// Driver opens connections to NATS. It is registered for nats://.
var Driver driver.Driver = opener{}

func init() { driver.Register("nats", Driver) }

type opener struct{}

func (opener) Keys() []string {
	return []string{keyCreds, keyTLSFirst, keyReplicas, keyInboxPrefix, driverkit.KeyTopics, driverkit.KeyGroups}
}

func (opener) Open(ctx context.Context, cfg driver.Config) (driver.Conn, error) {
	c := &conn{cfg: cfg, tasks: driverkit.NewTasks(context.Background()), lease: cmp.Or(cfg.MessageTimeout, defaultLease)}
	if err := c.readSettings(); err != nil {
		return nil, err
	}
	c.link = driverkit.NewLink(c.dial)
	s, err := c.link.Get(ctx)
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	c.version, c.maxPayload = s.ConnectedServerVersion(), int(s.MaxPayload())
	return c, nil
}

// conn does all its work over one socket at a time.
type conn struct {
	cfg            driver.Config
	hosts          []string
	tlsFirst       bool
	replicas       int // 0 is as many as there can be, up to three
	lease          time.Duration
	topics, groups driverkit.Aliases

	version    string
	maxPayload int

	tasks    *driverkit.Tasks
	link     *driverkit.Link[*socket]
	nextHost atomic.Int64
	routes   sync.Map // of destination to *route

	mu        sync.Mutex
	abandoned []abandoned
}

func (c *conn) readSettings() error {
	cfg := &c.cfg
	for _, host := range cfg.Hosts {
		c.hosts = append(c.hosts, driver.WithPort(host, defaultPort))
	}
	var errs [4]error
	c.tlsFirst, errs[0] = cfg.Params.Bool(keyTLSFirst, false)
	c.replicas, errs[1] = cfg.Params.Int(keyReplicas, 0, 1, 5)
	c.topics, errs[2] = driverkit.ReadAliases(cfg.Params, driverkit.KeyTopics, isSubject)
	c.groups, errs[3] = driverkit.ReadAliases(cfg.Params, driverkit.KeyGroups, isConsumerName)
	switch prefix := cfg.Params.Text(keyInboxPrefix); {
	case len(c.hosts) == 0:
		return fmt.Errorf("%w: the URL names no server, as in nats://localhost", driver.ErrInvalid)
	case cfg.Path != "":
		return fmt.Errorf("%w: a NATS URL has no path; the login chooses the account", driver.ErrInvalid)
	case c.tlsFirst && cfg.TLS == nil:
		return fmt.Errorf("%w: %s needs tls=true", driver.ErrInvalid, keyTLSFirst)
	case prefix != "" && !isLiteral(prefix):
		return fmt.Errorf("%w: URL key %s must be a subject without wildcards", driver.ErrInvalid, keyInboxPrefix)
	case c.lease < minLease:
		return fmt.Errorf("%w: the message timeout must be at least %v", driver.ErrInvalid, minLease)
	}
	return cmp.Or(errs[:]...)
}

func (c *conn) Capabilities() driver.Capabilities {
	return driver.Capabilities{
		Broker: "NATS", Version: c.version, MaxSize: max(c.maxPayload-encodingOverhead, c.maxPayload/2),
		Pipeline: pipeline, Ordering: true, Lease: c.lease, DelayMargin: timerStep,
	}
}

func (c *conn) Ping(ctx context.Context) error {
	return c.do(ctx, "ping", func(ctx context.Context, a api) error { return a.socket.FlushWithContext(ctx) })
}

func (c *conn) Close() error {
	c.tasks.Stop()
	err := c.link.Close()
	c.tasks.Close()
	return err
}
