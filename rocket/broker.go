package rocket

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// brokerGrace is how long the other brokers are waited for once one has answered.
	brokerGrace = 2 * time.Second

	// brokersPeriod is how often a member looks for brokers that have come or gone.
	brokersPeriod = 2 * time.Second
	// heartbeatPeriod is well inside the two minutes for which a heartbeat counts.
	heartbeatPeriod = 10 * time.Second

	// addressLife is how long a working address is used after the name servers last gave it.
	addressLife = time.Minute

	// maxSends bounds the sends under way to a broker. It refuses those that have
	// queued for 200 ms, whoever made them, so a flood would fail others too.
	maxSends = 64

	// shunning is how long a broker that could not replicate a message is avoided.
	shunning = 10 * time.Second
)

// hello leaves a producer group that nobody has joined. Every broker and the proxy
// answer it, and check the signature, but want no grant for it.
var hello = &remoting.Request{Code: remoting.Unregister, Fields: []remoting.Field{
	remoting.Text("clientID", "mq"), remoting.Text(string(producer), driver.Derive("probe", "nobody")),
}}

// broker is a named share of the cluster's queues, served by whichever address
// is its master, or for reading by a replica while it has none.
type broker struct {
	client *conn
	name   string
	addr   atomic.Pointer[string]
	listed time.Time // when addr last was, under the client's mutex
	link   *driverkit.Link[*session]
	pool   socketPool
	// masterless says that addr is a replica's.
	masterless atomic.Bool
	// unreplicated is when it last stored a message without a replica, in Unix nanoseconds, or 0.
	unreplicated atomic.Int64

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
	// replica says that the server takes no messages, and that its master will
	// not learn of the offsets that are stored on it.
	replica bool
}

// Broken makes the link follow a broker whose master has changed.
func (s *session) Broken() bool {
	return s.Conn.Broken() || s.Addr != *s.broker.addr.Load() || s.replica != s.broker.masterless.Load()
}

// brokerAt returns a broker, given each name server's listing of it, or nil if
// none of them names an address.
//
// Moving to another address costs duplicates, and servers may name one broker
// differently, as each proxy names itself. So the address in use stays until it
// fails, is listed as a replica, or has long been listed by nobody.
func (c *conn) brokerAt(name string, listings []brokerData) (*broker, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.tasks.Context().Err() != nil {
		return nil, errClosed
	}
	var masters, replicas []string
	for _, listing := range listings {
		master, others := listing.addresses()
		if master != "" && !slices.Contains(masters, master) {
			masters = append(masters, master)
		}
		if !c.proxied { // which passes requests to masters alone
			replicas = append(replicas, others...)
		}
	}
	offered, masterless := masters, len(masters) == 0
	if masterless {
		offered = slices.Compact(slices.Sorted(slices.Values(replicas)))
	}
	if len(offered) == 0 {
		return nil, nil
	}
	b := c.brokers[name]
	if b == nil {
		sends := maxSends
		if c.proxied {
			sends = proxySends
		}
		b = &broker{client: c, name: name, sending: make(chan struct{}, sends)}
		b.link = driverkit.NewLink(b.logIn)
		b.moveLocked(offered[0], masterless)
		c.brokers[name] = b
	}
	current := *b.addr.Load()
	at := slices.Index(offered, current)
	if at >= 0 || c.proxied {
		b.listed = time.Now()
	}
	next := offered[(at+1)%len(offered)]
	switch {
	case at >= 0 && masterless != b.masterless.Load(): // it has changed its role
		b.moveLocked(current, masterless)
	case next == current:
	case b.down.Load(), at < 0 && slices.Contains(replicas, current), !masterless && b.masterless.Load():
		b.moveLocked(next, masterless)
	case !masterless && time.Since(b.listed) > addressLife: // a master that works is not left for a replica
		b.moveLocked(next, masterless)
	}
	return b, nil
}

func (b *broker) moveLocked(addr string, replica bool) {
	b.masterless.Store(true) // so that no dial meanwhile takes a replica for a master
	b.addr.Store(&addr)
	b.masterless.Store(replica)
	b.listed = time.Now()
	b.down.Store(false)
}

func (c *conn) knownBrokers() []*broker {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Values(c.brokers))
}

// reach connects to each of the brokers that answer, in their order. It fails if none does.
func reach(ctx context.Context, brokers []*broker, connect func(*broker, context.Context) (*session, error)) ([]*session, error) {
	sessions, failures := driverkit.AskAll(ctx, brokers, brokerGrace, func(ctx context.Context, b *broker) (*session, error) {
		return connect(b, ctx)
	})
	if len(sessions) > 0 {
		return sessions, nil
	}
	return nil, cmp.Or(failures, errNoMaster)
}

// master is session, unless that would be with a replica.
func (b *broker) master(ctx context.Context) (*session, error) {
	if !b.masterless.Load() {
		if s, err := b.session(ctx); err != nil || !s.replica {
			return s, err
		}
	}
	return nil, b.errMasterless()
}

func (b *broker) errMasterless() error {
	return fmt.Errorf("%w: broker %s has only a replica", errNoMaster, b.name)
}

// session returns the connection that publishers and requests share.
func (b *broker) session(ctx context.Context) (*session, error) {
	s, err := b.link.Get(ctx)
	if err != nil { // the text is not built on the way of every send
		err = explain(err, "connecting to broker "+b.name)
	}
	return s, err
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

// usable reports whether the broker's master is thought to be up. If not, it finds
// out in the background, so that nobody waits for a dial that may hang.
func (b *broker) usable() bool {
	if b.masterless.Load() {
		return false
	}
	if !b.down.Load() {
		return true
	}
	if b.probing.CompareAndSwap(false, true) {
		b.client.tasks.Go(func() {
			defer b.probing.Store(false)
			if ctx := b.client.tasks.Context(); driverkit.Sleep(ctx, 250*time.Millisecond) == nil {
				if _, err := b.link.Get(ctx); err == nil {
					b.down.Store(false)
				}
			}
		})
	}
	return false
}

// replicates reports whether the broker has lately made its messages as durable as it is set to.
func (b *broker) replicates() bool {
	failed := b.unreplicated.Load()
	return failed == 0 || time.Now().UnixNano()-failed > int64(shunning)
}

// dial opens a connection of the caller's own. Its settings are not filled in.
func (b *broker) dial(ctx context.Context, onRequest func(*remoting.Command)) (*session, error) {
	c := b.client
	addr := b.addr.Load()
	s := &session{broker: b, replica: b.masterless.Load()}
	var err error
	s.Conn, err = remoting.Dial(ctx, &c.cfg, *addr, remoting.Options{
		Signer: c.signer, Timeout: c.cfg.WriteTimeout,
		Probe: hello, Heartbeat: c.cfg.Heartbeat, OnRequest: onRequest,
	})
	if err == nil && s.replica {
		if err = s.checkReadable(ctx); err != nil {
			_ = s.Close()
		}
	}
	if err != nil {
		if ctx.Err() == nil && b.addr.Load() == addr {
			b.down.Store(true)
		}
		return nil, explain(err, "connecting to broker "+b.name)
	}
	return s, nil
}

// checkReadable finds out whether a replica serves pulls. One that does not calls
// itself busy, before it looks at the request.
func (s *session) checkReadable(ctx context.Context) error {
	reply, err := s.CallOnce(ctx, s.pullRequest(queueID{selfTestTopic, noQueue}, selfTestGroup, pull{count: 1}))
	switch {
	case reply == nil:
		return err
	case reply.Status() == remoting.SystemBusy && strings.Contains(reply.Remark, "REJECTREQUEST"):
		return fmt.Errorf("%w, whose slaveReadEnable is off", s.broker.errMasterless())
	}
	return nil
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
	// indexes says that a message can be found by its ID.
	indexes bool
	// createsTopics and allowsMixed are the operator's rules for new topics.
	createsTopics, allowsMixed bool
}

// defaultSettings stand in where the configuration may not be read.
var defaultSettings = settings{
	version: remoting.Version5, maxSize: 4 << 20, timer: true, longestDelay: 24 * time.Hour, createsTopics: true, indexes: true,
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
		case key == "messageIndexEnable":
			s.indexes = value == "true"
		case key == "autoCreateTopicEnable":
			s.createsTopics = value == "true"
		case key == "enableMixedMessageType":
			s.allowsMixed = value == "true"
		}
	}
	s.dropsDue = s.dropsDue && s.timer
}
