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
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/redial"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	nameServerPort = 9876
	defaultQueues  = 8
	maxQueues      = 1024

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
	return []string{"cluster", "namespace", "queues", "security_token"}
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
	credentials  remoting.Credentials
	namespace    namespace
	cluster      string
	queues       int
	nameServers  []*redial.Link[*remoting.Conn]
	proxied      bool
	capabilities driver.Capabilities

	life  context.Context
	end   context.CancelFunc
	tasks sync.WaitGroup

	mu        sync.RWMutex
	brokers   map[string]*broker
	topics    map[string]*topic
	addresses map[driver.Address]*topic
}

func newConn(cfg driver.Config) (*conn, error) {
	c := &conn{
		cfg:         cfg,
		credentials: remoting.Credentials{AccessKey: cfg.Username, SecretKey: cfg.Password, Token: cfg.Params["security_token"]},
		cluster:     cfg.Params.Text("cluster"),
		brokers:     map[string]*broker{},
		topics:      map[string]*topic{},
		addresses:   map[driver.Address]*topic{},
	}
	// RocketMQ's own settings separate name servers with semicolons.
	hosts := strings.FieldsFunc(strings.Join(cfg.Hosts, ";"), func(c rune) bool { return c == ';' || c == ' ' })
	switch {
	case len(hosts) == 0:
		return nil, fmt.Errorf("%w: the URL names no name server or proxy, as in rocketmq://localhost:9876", driver.ErrInvalid)
	case cfg.Path != "":
		return nil, fmt.Errorf("%w: a RocketMQ URL has no path; a namespace goes in ?namespace=", driver.ErrInvalid)
	case (cfg.Username == "") != (cfg.Password.Reveal() == ""):
		return nil, fmt.Errorf("%w: RocketMQ needs both an access key and a secret key, as the user and the password", driver.ErrInvalid)
	}
	var err error
	if c.namespace, err = parseNamespace(cfg.Params.Text("namespace")); err != nil {
		return nil, err
	}
	if c.queues, err = cfg.Params.Int("queues", defaultQueues, 1, maxQueues); err != nil {
		return nil, err
	}
	c.life, c.end = context.WithCancel(context.Background())
	for _, host := range hosts {
		addr := driver.WithPort(host, nameServerPort)
		c.nameServers = append(c.nameServers, redial.New(func(ctx context.Context) (*remoting.Conn, error) {
			return remoting.Dial(ctx, &c.cfg, addr, remoting.Options{Credentials: c.credentials, Timeout: cfg.WriteTimeout})
		}))
	}
	return c, nil
}

// greet logs in to the brokers, and takes the capabilities that all of them have.
func (c *conn) greet(ctx context.Context) error {
	c.capabilities = driver.Capabilities{
		Broker: "RocketMQ", Version: "proxy", MaxSize: defaultSettings.maxSize - sizeReserve,
		Pipeline: pipeline, Ordering: true, SharesBySource: true, ReplaysFinished: true, StatsLag: 3 * time.Second, MaxHold: c.cfg.MessageTimeout,
	}
	brokers, _, err := c.listBrokers(ctx)
	if c.proxied = remoting.Refused(err, remoting.NotSupported); c.proxied {
		return c.logInToProxy(ctx)
	}
	if err != nil {
		return err
	}
	sessions, failures := gather(ctx, brokers, brokerGrace, func(ctx context.Context, b *broker) (*session, error) {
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
	answers, failures := gather(ctx, c.knownBrokers(), 0, func(ctx context.Context, b *broker) (*remoting.Command, error) {
		s, err := b.session(ctx)
		if err != nil {
			return nil, err
		}
		return s.Call(ctx, hello)
	})
	if len(answers) > 0 {
		return nil
	}
	return explain(failures, "ping")
}

func (c *conn) Close() error {
	c.mu.Lock()
	c.end()
	c.mu.Unlock()
	var failures error
	for _, link := range c.nameServers {
		failures = errors.Join(failures, link.Close())
	}
	for _, b := range c.knownBrokers() {
		failures = errors.Join(failures, b.link.Close())
	}
	c.tasks.Wait()
	return failures
}

// spawn runs f on a goroutine that Close waits for, unless Close has begun.
func (c *conn) spawn(f func()) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.life.Err() != nil {
		return false
	}
	c.tasks.Go(f)
	return true
}

// gather asks every item at once. Once one has answered, the rest have grace to
// do so. It returns the answers in the order of the items, and the failures.
func gather[T, A any](ctx context.Context, items []T, grace time.Duration, ask func(context.Context, T) (A, error)) ([]A, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	impatience := time.AfterFunc(time.Hour, cancel)
	defer impatience.Stop()
	answered := sync.OnceFunc(func() { impatience.Reset(grace) })

	all, failures := make([]A, len(items)), make([]error, len(items))
	var asking sync.WaitGroup
	for i, item := range items {
		asking.Go(func() {
			if all[i], failures[i] = ask(ctx, item); failures[i] == nil {
				answered()
			}
		})
	}
	asking.Wait()
	answers := all[:0]
	for i, answer := range all {
		if failures[i] == nil {
			answers = append(answers, answer)
		}
	}
	return answers, errors.Join(failures...)
}

// each runs do for every item at once, so that their requests share a round trip.
func each[T any](items []T, do func(i int, item T) error) error {
	failures := make([]error, len(items))
	var running sync.WaitGroup
	for i, item := range items {
		running.Go(func() { failures[i] = do(i, item) })
	}
	running.Wait()
	for _, err := range failures {
		if err != nil {
			return err
		}
	}
	return nil
}
