package rocket

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/redial"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// brokerGrace is how long the other brokers are waited for once one has answered.
	brokerGrace = 2 * time.Second

	// addressLife is how long a working address is used after the name servers last gave it.
	addressLife = time.Minute

	// maxSends bounds the sends under way to a broker. It refuses those that have
	// queued for 200 ms, whoever made them, so a flood would fail others too.
	maxSends = 64
)

// hello leaves a producer group that nobody has joined. Every broker and the proxy
// answer it, and check the signature, but want no grant for it.
var hello = &remoting.Request{Code: remoting.Unregister, Fields: []remoting.Field{
	remoting.Text("clientID", "mq"), remoting.Text(string(producer), driver.Derive("probe", "nobody")),
}}

// broker is a named share of the cluster's queues, served by whichever address
// is its master.
type broker struct {
	client *conn
	name   string
	addr   atomic.Pointer[string]
	listed time.Time // when addr last was, under the client's mutex
	link   *redial.Link[*session]

	// sending has an item for each send that awaits its reply.
	sending chan struct{}

	// down is set from a failure until the broker has answered again.
	down    atomic.Bool
	probing atomic.Bool
}

// session is a connection to a broker.
type session struct {
	*remoting.Conn
	settings
	broker *broker
}

// Broken makes the link follow a broker whose master has changed.
func (s *session) Broken() bool { return s.Conn.Broken() || s.Addr != *s.broker.addr.Load() }

// brokerAt returns a broker, given each name server's listing of it, or nil if
// none of them names a master.
//
// Moving to another address costs duplicates, and servers may name one broker
// differently, as each proxy names itself. So the address in use stays until it
// fails, is listed as a replica, or has long been listed by nobody.
func (c *conn) brokerAt(name string, listings []brokerData) (*broker, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		return nil, errClosed
	}
	var masters []string
	for _, listing := range listings {
		if addr := listing.BrokerAddrs[masterID]; addr != "" {
			masters = append(masters, addr)
		}
	}
	if len(masters) == 0 {
		return nil, nil
	}
	b := c.brokers[name]
	if b == nil {
		b = &broker{client: c, name: name, sending: make(chan struct{}, maxSends)}
		b.link = redial.New(b.logIn)
		b.addr.Store(&masters[0])
		c.brokers[name] = b
	}
	current := *b.addr.Load()
	if slices.Contains(masters, current) || c.proxied {
		b.listed = time.Now()
	}
	demoted := !slices.Contains(masters, current) && slices.ContainsFunc(listings, func(listing brokerData) bool {
		return slices.Contains(slices.Collect(maps.Values(listing.BrokerAddrs)), current)
	})
	other := slices.IndexFunc(masters, func(addr string) bool { return addr != current })
	if other >= 0 && (demoted || b.down.Load() || time.Since(b.listed) > addressLife) {
		b.addr.Store(&masters[other])
		b.listed = time.Now()
		b.down.Store(false)
	}
	return b, nil
}

func (c *conn) knownBrokers() []*broker {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Values(c.brokers))
}

// reach returns a session with each of the brokers that answer, in their order.
// It fails if none does.
func reach(ctx context.Context, brokers []*broker) ([]*session, error) {
	sessions, failures := gather(ctx, brokers, brokerGrace, func(ctx context.Context, b *broker) (*session, error) {
		return b.session(ctx)
	})
	if len(sessions) > 0 {
		return sessions, nil
	}
	if failures == nil {
		return nil, fmt.Errorf("%w: no RocketMQ broker has a master", driver.ErrUnavailable)
	}
	return nil, failures
}

// session returns the connection that publishers and requests share.
func (b *broker) session(ctx context.Context) (*session, error) {
	s, err := b.link.Get(ctx)
	if err != nil {
		return nil, explain(err, "connecting to broker "+b.name)
	}
	return s, nil
}

// reserve waits until another send may start. The caller then takes an item
// from b.sending when that has ended.
func (b *broker) reserve(ctx context.Context) error {
	select {
	case b.sending <- struct{}{}:
		return nil
	case <-ctx.Done():
		return explain(ctx.Err(), "waiting for broker "+b.name)
	}
}

// usable reports whether the broker is thought to be up. If not, it finds out
// in the background, so that nobody waits for a dial that may hang.
func (b *broker) usable() bool {
	if !b.down.Load() {
		return true
	}
	if b.probing.CompareAndSwap(false, true) {
		b.client.spawn(func() {
			defer b.probing.Store(false)
			select {
			case <-time.After(250 * time.Millisecond):
				if _, err := b.link.Get(b.client.life); err == nil {
					b.down.Store(false)
				}
			case <-b.client.life.Done():
			}
		})
	}
	return false
}

// dial opens a connection of the caller's own. Its settings are not filled in.
func (b *broker) dial(ctx context.Context, onRequest func(*remoting.Command)) (*session, error) {
	c := b.client
	conn, err := remoting.Dial(ctx, &c.cfg, *b.addr.Load(), remoting.Options{
		Credentials: c.credentials, Timeout: c.cfg.WriteTimeout,
		Probe: hello, Heartbeat: c.cfg.Heartbeat, OnRequest: onRequest,
	})
	if err != nil {
		if ctx.Err() == nil {
			b.down.Store(true)
		}
		return nil, explain(err, "connecting to broker "+b.name)
	}
	return &session{Conn: conn, broker: b}, nil
}

func (b *broker) logIn(ctx context.Context) (*session, error) {
	ctx, cancel := context.WithTimeout(ctx, b.client.cfg.DialTimeout)
	defer cancel()
	s, err := b.dial(ctx, nil)
	if err == nil {
		if err = s.readSettings(ctx); err != nil {
			_ = s.Close()
		}
	}
	b.down.Store(err != nil)
	return s, explain(err, "logging in to broker "+b.name)
}

// ask sends a request about this broker's queues. The proxy routes it by name.
func (s *session) ask(ctx context.Context, code remoting.Code, fields ...remoting.Field) (*remoting.Command, error) {
	return s.Call(ctx, &remoting.Request{Code: code, Fields: append(fields, remoting.Text("bname", s.broker.name))})
}

// settings are what a broker's configuration means for its clients.
type settings struct {
	version remoting.Version
	maxSize int
	// timer says that any delay up to longestDelay can be had; otherwise there are only levels.
	timer        bool
	levels       []time.Duration
	longestDelay time.Duration
	dropsDue     bool
	// createsTopics and allowsMixed are the operator's rules for new topics.
	createsTopics, allowsMixed bool
}

// defaultSettings stand in where the configuration may not be read.
var defaultSettings = settings{
	version: remoting.Version5, maxSize: 4 << 20, timer: true, longestDelay: 24 * time.Hour, createsTopics: true,
	levels: parseLevels("1s 5s 10s 30s 1m 2m 3m 4m 5m 6m 7m 8m 9m 10m 20m 30m 1h 2h"),
}

func (s *session) readSettings(ctx context.Context) error {
	reply, err := s.Call(ctx, hello)
	if err != nil {
		return err
	}
	s.settings = defaultSettings
	if s.broker.client.proxied {
		return nil
	}
	if reply.Version < remoting.Version49 {
		return fmt.Errorf("%w: broker %s is RocketMQ %v, and mq needs 4.9 or later", driver.ErrUnsupported, s.broker.name, reply.Version)
	}
	s.version, s.timer = reply.Version, reply.Version >= remoting.Version5
	reply, err = s.ask(ctx, remoting.GetBrokerConfig)
	if remoting.Refused(err, remoting.NoPermission) {
		return nil
	}
	if err == nil {
		s.apply(string(reply.Body))
	}
	return err
}

// apply reads key=value lines.
func (s *settings) apply(config string) {
	for line := range strings.Lines(config) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		n, _ := strconv.ParseInt(value, 10, 32)
		switch {
		case key == "maxMessageSize" && n > 0:
			s.maxSize = int(min(n, 15<<20)) // a frame holds 16 MiB
		case key == "fileReservedTime" && n > 0: // hours; a waiting message is deleted with its file
			s.longestDelay = min(s.longestDelay, time.Duration(min(n, 1000))*time.Hour/2)
		case key == "timerMaxDelaySec" && n > 0:
			s.longestDelay = min(s.longestDelay, time.Duration(n)*time.Second)
		case key == "timerWheelEnable":
			s.timer = s.timer && value == "true"
		case key == "timerEnableRetryUntilSuccess":
			s.dropsDue = value == "false"
		case key == "messageDelayLevel":
			s.levels = parseLevels(value)
		case key == "autoCreateTopicEnable":
			s.createsTopics = value == "true"
		case key == "enableMixedMessageType":
			s.allowsMixed = value == "true"
		}
	}
	s.dropsDue = s.dropsDue && s.timer
}
