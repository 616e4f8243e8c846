// Package rocket is mq's driver for Apache RocketMQ 4.9 and 5, reached through
// its name servers or its proxy. Importing it registers rocketmq:// URLs:
//
//	rocketmq://ACCESS_KEY:SECRET_KEY@ns1:9876,ns2:9876?namespace=prod&tls=true
//
// docs/rocketmq.md gives the URL keys, the topology and the stored format.
//
// The driver takes RocketMQ's property names and flags from package primitive of
// apache/rocketmq-client-go, and is tested against that client, but has its own
// connection. The stock producer and consumer cannot keep mq's promises: they
// duplicate messages whenever a member joins or leaves, leave goroutines behind,
// never verify a TLS server, keep TLS and timeouts process-wide, report a flush
// timeout as success and discard the error of a commit. Their remoting layer is
// internal, and their decoder accepts truncated records and inflates only zlib.
package rocket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	defaultQueues = 8
	maxQueues     = 1024

	// pipeline is small, because a request costs a broker far more than a message.
	pipeline = 2

	// sizeReserve is what encoding and the broker may add to a message.
	sizeReserve = 16 << 10
)

// Driver opens rocketmq:// URLs, for use with mq.OpenDriver.
var Driver driver.Driver = rocketDriver{}

func init() { driver.Register("rocketmq", Driver) }

type rocketDriver struct{}

func (rocketDriver) Keys() []string {
	return []string{"cluster", "namespace", "queues", "security_token", keyAddressServer, driverkit.KeyTopics, driverkit.KeyGroups}
}

func (rocketDriver) Open(ctx context.Context, cfg driver.Config) (driver.Conn, error) {
	c, err := newConn(cfg)
	if err != nil {
		return nil, err
	}
	if err := c.greet(ctx); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	if c.proxied {
		return c, nil // the proxy confirms no commit, so mq keeps half messages itself
	}
	return transactor{c}, nil
}

// conn is one client's view of a cluster.
type conn struct {
	cfg          driver.Config
	signer       *remoting.Signer
	namespace    namespace
	cluster      string
	queues       int
	nameServers  *nameServers
	proxied      bool
	capabilities driver.Capabilities

	// looksAsMember says that this user may not pull as selfTestGroup. See [group.look].
	looksAsMember atomic.Bool

	tasks *driverkit.Tasks

	mu        sync.RWMutex
	brokers   map[string]*broker
	topics    map[string]*topic
	addresses map[driver.Address]*topic
}

func newConn(cfg driver.Config) (*conn, error) {
	c := &conn{
		cfg:       cfg,
		cluster:   cfg.Params.Text("cluster"),
		brokers:   map[string]*broker{},
		topics:    map[string]*topic{},
		addresses: map[driver.Address]*topic{},
	}
	c.signer = remoting.NewSigner(&c.cfg, cfg.Params["security_token"])
	switch {
	case cfg.Path != "":
		return nil, fmt.Errorf("%w: a RocketMQ URL has no path; a namespace goes in ?namespace=, and an address server in ?address_server=http://HOST/PATH", driver.ErrInvalid)
	case (cfg.Username == "") != (cfg.Password.Reveal() == ""):
		return nil, fmt.Errorf("%w: RocketMQ needs both an access key and a secret key, as the user and the password", driver.ErrInvalid)
	}
	var err error
	if c.namespace, err = readNamespace(cfg.Params); err != nil {
		return nil, err
	}
	if c.queues, err = cfg.Params.Int("queues", defaultQueues, 1, maxQueues); err != nil {
		return nil, err
	}
	if c.nameServers, err = newNameServers(c); err != nil {
		return nil, err
	}
	c.tasks = driverkit.NewTasks(context.Background())
	return c, nil
}

// greet logs in to the brokers, and takes the capabilities that all of them have.
func (c *conn) greet(ctx context.Context) error {
	c.capabilities = driver.Capabilities{
		Broker: "RocketMQ", Version: "proxy", MaxSize: defaultSettings.maxSize - sizeReserve,
		Pipeline: pipeline, Ordering: true, ReplaysFinished: true, StatsLag: 3 * time.Second, MaxHold: c.cfg.MessageTimeout,
	}
	if err := c.nameServers.fetch(ctx); err != nil {
		return err
	}
	brokers, _, err := c.listBrokers(ctx)
	if c.proxied = remoting.Refused(err, remoting.NotSupported); c.proxied {
		return c.logInToProxy(ctx)
	}
	if err != nil {
		return err
	}
	sessions, failures := driverkit.AskAll(ctx, brokers, brokerGrace, func(ctx context.Context, b *broker) (*session, error) {
		return b.session(ctx)
	})
	if len(sessions) == 0 || errors.Is(failures, driver.ErrUnsupported) || errors.Is(failures, driver.ErrDenied) {
		return failures
	}
	version, maxSize := sessions[0].version, sessions[0].maxSize
	for _, s := range sessions {
		version, maxSize = min(version, s.version), min(maxSize, s.maxSize)
		c.capabilities.DelayMargin = max(c.capabilities.DelayMargin, s.delayMargin())
		if s.dropsDue {
			c.cfg.Logger.Warn("mq: this RocketMQ broker drops a delayed message that it fails to store when due; "+
				"set timerEnableRetryUntilSuccess=true", "broker", s.broker.name)
		}
	}
	c.capabilities.Version, c.capabilities.MaxSize = version.String(), maxSize-min(sizeReserve, maxSize/2)
	return nil
}

func (c *conn) Capabilities() driver.Capabilities { return c.capabilities }

// Ping succeeds if any broker answers.
func (c *conn) Ping(ctx context.Context) error {
	if c.proxied {
		return c.pingThroughProxy(ctx)
	}
	return explain(c.askAnyBroker(ctx, hello.Code, hello.Fields...), "ping")
}

func (c *conn) askAnyBroker(ctx context.Context, code remoting.Code, fields ...remoting.Field) error {
	answers, failures := driverkit.AskAll(ctx, c.knownBrokers(), 0, func(ctx context.Context, b *broker) (*remoting.Command, error) {
		s, err := b.session(ctx)
		if err != nil {
			return nil, err
		}
		return s.ask(ctx, code, slices.Clip(fields)...)
	})
	if len(answers) > 0 {
		return nil
	}
	return cmp.Or(failures, errNoBroker)
}

func (c *conn) Close() error {
	c.tasks.Stop()
	failures := c.nameServers.close()
	for _, b := range c.knownBrokers() {
		failures = errors.Join(failures, b.link.Close())
	}
	c.tasks.Close()
	return failures
}

// keepOn starts a worker on each of the brokers, and follows that list as it changes.
// Each worker has a socket of its own, because a broker knows a group's members by theirs.
func (c *conn) keepOn(ctx context.Context, w *driverkit.Workers[*broker], brokers func(context.Context) []*broker) error {
	w.Config, w.Tasks, w.Grace = &c.cfg, c.tasks, brokerGrace
	w.Watch = func(ctx context.Context) []*broker {
		if driverkit.Sleep(ctx, untilNext(brokersPeriod)) != nil {
			return nil
		}
		return brokers(ctx)
	}
	return w.Start(ctx, brokers(ctx))
}
