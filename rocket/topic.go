package rocket

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// routeLife is how long a route is used before it is looked up again, and
	// doubtedRouteLife the same after a failure.
	routeLife, doubtedRouteLife = 10 * time.Second, 500 * time.Millisecond

	// noQueue is in no topic. A request for it passes the broker's other checks,
	// and is then refused without effect.
	noQueue = 1 << 30
)

// topic is what a client knows of one of the broker's topics.
type topic struct {
	client *conn
	name   string // the broker's
	driver.Traits

	route      atomic.Pointer[route] // nil until the topic is known to exist
	looked     atomic.Int64          // in Unix nanoseconds
	refreshing atomic.Bool
	creating   chan struct{}
	search     *search // under the client's mutex
	// turn spreads messages without a key over the queues.
	turn atomic.Uint32
	// busyUntil measures the recent messages without a key. See [topic.runLength].
	busyUntil atomic.Int64
	finding   atomic.Pointer[typeFinding]
	granted   atomic.Bool
	// deniedUntil is in Unix nanoseconds. See [conn.publishLabelled].
	deniedUntil atomic.Int64
	// searchable says whether this user may look for a message by its ID.
	searchable atomic.Pointer[bool]

	// recorded is the layout that the name servers last had.
	recorded atomic.Pointer[string]
	notes    atomic.Pointer[map[string]note] // by broker
	advised  atomic.Bool

	// leader is the topic that this one serves, and cornered says that a message
	// has found no broker to take it. See [topic.follow].
	leader   atomic.Pointer[topic]
	cornered atomic.Bool
	// followFailures counts those in a row, for whoever has set refreshing.
	followFailures int
}

// serve makes one of the library's topics follow another.
func (t *topic) serve(leader *topic) {
	if t != leader && t.Internal {
		t.leader.Store(leader)
	}
}

// topicFor returns the topic that holds what is published to an address.
func (c *conn) topicFor(to driver.Address) *topic {
	c.mu.RLock()
	t := c.addresses[to]
	c.mu.RUnlock()
	if t != nil {
		return t
	}
	name := c.storedIn(to)
	c.mu.Lock()
	defer c.mu.Unlock()
	if t = c.topics[name]; t == nil {
		t = &topic{client: c, name: c.namespace.topic(name), Traits: c.cfg.TraitsOf(name), creating: make(chan struct{}, 1)}
		t.NoGroups = t.NoGroups || driver.KindOf(name) == labelsKind
		t.turn.Store(rand.Uint32())
		c.topics[name] = t
	}
	c.addresses[to] = t
	return t
}

// current returns the route without waiting, and renews it if it is older than life.
func (t *topic) current(life time.Duration) *route {
	r := t.route.Load()
	if r != nil && time.Now().UnixNano()-t.looked.Load() > int64(life) && t.refreshing.CompareAndSwap(false, true) {
		t.client.tasks.Go(func() {
			defer t.refreshing.Store(false)
			t.refresh(t.client.tasks.Context())
		})
	}
	return r
}

func (t *topic) refresh(ctx context.Context) {
	if _, err := t.lookUp(ctx); err != nil {
		return // the old route serves while the name servers are away
	}
	err := t.follow(ctx)
	if err == nil || ctx.Err() != nil {
		t.followFailures = 0
	} else if t.followFailures++; driverkit.WorthLogging(t.followFailures) {
		t.client.cfg.Logger.Warn("mq: cannot extend a RocketMQ topic to more brokers; trying again", "topic", t.name, "error", err)
	}
}

// lookUp renews the route, which is nil if the topic does not exist.
func (t *topic) lookUp(ctx context.Context) (*route, error) {
	t.looked.Store(time.Now().UnixNano())
	shares, err := t.client.listShares(ctx, t.name)
	if err != nil {
		return nil, err
	}
	if len(shares) == 0 && t.route.Load() == nil {
		return nil, nil
	}
	found, err := t.readRecords(ctx)
	if err != nil {
		return nil, err
	}
	if found.lacking && t.wasDeleted(ctx, shares) { // or this would put it on record again
		t.forget()
		return nil, nil
	}
	return t.adopt(ctx, shares, found)
}

// wasDeleted asks the brokers that are listed for the topic, and those that lately were.
func (t *topic) wasDeleted(ctx context.Context, shares map[string]share) bool {
	var brokers []*broker
	if old := t.route.Load(); old != nil {
		brokers = old.brokers()
	}
	for _, s := range shares {
		brokers = append(brokers, s.broker)
	}
	ctx, cancel := context.WithTimeout(ctx, brokerGrace) // a frozen one must not hold up the route
	defer cancel()
	return t.isDeletedFrom(ctx, brokers)
}

// adopt makes the route from the shares that are listed and those that lately were.
func (t *topic) adopt(ctx context.Context, shares map[string]share, found records) (*route, error) {
	old, unlisted := t.route.Load(), len(shares) == 0
	if old != nil {
		for _, s := range old.shares {
			awaited := time.Since(s.listed) < unlistedLife && !slices.Contains(found.retired, s.broker.name)
			if _, listed := shares[s.broker.name]; !listed && (awaited || unlisted) {
				shares[s.broker.name] = s
			}
		}
	}
	if len(shares) == 0 {
		return nil, nil
	}
	l, err := t.settleLayout(ctx, shares, found)
	unrecorded := errors.Is(err, errUnrecorded)
	if err != nil && !unrecorded {
		return nil, err
	}
	r := newRoute(shares, l)
	r.garbled, r.unrecorded = found.garbled, unrecorded
	t.looked.Store(time.Now().UnixNano())
	t.route.Store(r)
	return r, nil
}

// find returns the route, or nil if the topic does not exist.
func (t *topic) find(ctx context.Context) (*route, error) { return t.findWithin(ctx, routeLife) }

func (t *topic) findWithin(ctx context.Context, life time.Duration) (*route, error) {
	r := t.current(life)
	if r == nil {
		return t.lookUp(ctx)
	}
	if len(r.absent) > 0 { // it may have been seen in the middle of its creation
		if fresh, _ := t.lookUp(ctx); fresh != nil {
			return fresh, nil
		}
	}
	return r, nil
}

// saysDeleted reports whether err means that a topic has gone. The proxy says the
// same while the topic's broker is down.
func (c *conn) saysDeleted(err error) bool {
	return !c.proxied && remoting.Refused(err, remoting.NoSuchTopic)
}

// heed learns what it can about the topic from the failure of a request.
func (t *topic) heed(err error) {
	if _, mismatch := expectedType(err); mismatch {
		t.finding.Store(nil)
	}
	if t.client.saysDeleted(err) {
		t.route.Store(nil)
	}
	t.current(doubtedRouteLife)
}

// checkGrant finds out whether this user may send to the topic, unless that is known.
func (t *topic) checkGrant(ctx context.Context, r *route) error {
	if !t.client.signer.Signs() || t.granted.Load() {
		return nil
	}
	sessions, err := reach(ctx, r.brokers(), (*broker).master)
	if err == nil {
		err = driverkit.Each(sessions, func(_ int, s *session) error { return t.checkWrite(ctx, s) })
	}
	t.granted.Store(err == nil)
	return err
}

// checkWrite finds out whether the topic can be sent to, and stores nothing.
func (t *topic) checkWrite(ctx context.Context, s *session) error {
	reply, err := s.Call(ctx, t.sendRequest(target{s.broker, noQueue}, envelope{body: []byte{0}}))
	switch {
	case remoting.Refused(err, remoting.NoSuchTopic):
		t.heed(err)
		return missing("topic", t.name, "this user may not create one")
	case errors.Is(sendError(err, t.name), driver.ErrDenied):
		return sendError(err, t.name)
	case reply == nil:
		return explain(err, fmt.Sprintf("checking topic %q", t.name))
	}
	return nil
}

// checkRead finds out whether group may pull a topic. The broker creates the
// group meanwhile, where the operator allows that.
func (s *session) checkRead(ctx context.Context, topic, group string) error {
	reply, err := s.Call(ctx, s.pullRequest(queueID{topic, noQueue}, group, pull{count: 1}))
	switch {
	case s.replica && remoting.Refused(err, remoting.NoSuchTopic), s.replica && remoting.Refused(err, remoting.NoSuchGroup):
		return fmt.Errorf("%w: the replica of broker %s has not copied topic %q and group %q", driver.ErrUnavailable, s.broker.name, topic, group)
	case remoting.Refused(err, remoting.NoSuchGroup):
		return fmt.Errorf("%w (%w)", missing("group", group, "autoCreateSubscriptionGroup is off"), err)
	case remoting.Refused(err, remoting.NoPermission):
		return explain(err, fmt.Sprintf("receiving needs Sub on topic %q and on group %q", topic, group))
	case reply == nil, remoting.Refused(err, remoting.NoSuchTopic), remoting.Refused(err, remoting.SystemBusy):
		return explain(err, fmt.Sprintf("checking topic %q", topic))
	}
	return nil
}
