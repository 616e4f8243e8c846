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
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// routeLife is how long a route is used before it is looked up again, and
	// doubtedRouteLife the same after a failure.
	routeLife, doubtedRouteLife = 10 * time.Second, 500 * time.Millisecond

	// settling is how long another client may take to create a topic on every broker.
	settling = 250 * time.Millisecond

	// noQueue is in no topic. A request for it passes the broker's other checks,
	// and is then refused without effect.
	noQueue = 1 << 30
)

// creation says who wants a missing topic or group.
type creation int

const (
	onFirstUse creation = iota // subject to the operator's autoCreate settings
	byAdministrator
)

// topic is what a client knows of one of the broker's topics.
type topic struct {
	client *conn
	name   string // the broker's
	kind   string // see [driver.KindOf]

	route      atomic.Pointer[route] // nil until the topic is known to exist
	looked     atomic.Int64          // in Unix nanoseconds
	refreshing atomic.Bool
	creating   chan struct{}
	search     *search // under the client's mutex
	// turn spreads messages without a key over the queues.
	turn    atomic.Uint32
	finding atomic.Pointer[typeFinding]
	granted atomic.Bool
}

// topicFor returns the topic that holds what is published to an address.
func (c *conn) topicFor(to driver.Address) *topic {
	c.mu.RLock()
	t := c.addresses[to]
	c.mu.RUnlock()
	if t != nil {
		return t
	}
	name := storedIn(to)
	c.mu.Lock()
	defer c.mu.Unlock()
	if t = c.topics[name]; t == nil {
		t = &topic{client: c, name: c.namespace.topic(name), kind: driver.KindOf(name), creating: make(chan struct{}, 1)}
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
		t.client.spawn(func() {
			defer t.refreshing.Store(false)
			_, _ = t.lookUp(t.client.life) // the old route serves while the name servers are away
		})
	}
	return r
}

// lookUp renews the route, which is nil if the topic does not exist.
func (t *topic) lookUp(ctx context.Context) (*route, error) {
	t.looked.Store(time.Now().UnixNano())
	shares, err := t.client.listShares(ctx, t.name)
	if err != nil {
		return nil, err
	}
	if old := t.route.Load(); old != nil {
		for _, s := range old.shares {
			if _, listed := shares[s.broker.name]; !listed && (time.Since(s.listed) < patience || len(shares) == 0) {
				shares[s.broker.name] = s
			}
		}
	}
	if len(shares) == 0 {
		return nil, nil
	}
	r := newRoute(shares)
	t.route.Store(r)
	return r, nil
}

// find returns the route, or nil if the topic does not exist.
func (t *topic) find(ctx context.Context) (*route, error) {
	if r := t.current(routeLife); r != nil {
		return r, nil
	}
	return t.lookUp(ctx)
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

// ensure returns the route, after creating the topic if it is missing: on the
// brokers of beside if that is given, and otherwise on the whole cluster.
func (t *topic) ensure(ctx context.Context, beside *route, by creation) (*route, error) {
	if r := t.current(routeLife); r != nil {
		return r, nil
	}
	select {
	case t.creating <- struct{}{}:
		defer func() { <-t.creating }()
	case <-ctx.Done():
		return nil, explain(ctx.Err(), fmt.Sprintf("waiting for topic %q", t.name))
	}
	r, err := t.find(ctx)
	switch {
	case err != nil:
		return nil, err
	case r == nil:
		return t.create(ctx, beside, by)
	case beside == nil && !t.client.proxied && len(r.shares) < len(t.client.knownBrokers()):
		// Half a route would hash keys differently from the whole.
		if backoff.Sleep(ctx, settling) == nil {
			if whole, _ := t.lookUp(ctx); whole != nil {
				return whole, nil
			}
		}
	}
	return r, nil
}

func (t *topic) create(ctx context.Context, beside *route, by creation) (*route, error) {
	brokers, err := t.homes(ctx, beside)
	if err != nil {
		return nil, err
	}
	sessions, err := reach(ctx, brokers)
	if err != nil {
		return nil, err
	}
	if err := each(sessions, func(_ int, s *session) error { return t.createOn(ctx, s, by) }); err != nil {
		return nil, explain(err, fmt.Sprintf("creating topic %q", t.name))
	}
	ctx, cancel := context.WithTimeout(ctx, t.client.cfg.WriteTimeout)
	defer cancel()
	for try := 1; ; try++ {
		shares, err := t.client.listShares(ctx, t.name)
		unlisted := func(s *session) bool { return shares[s.broker.name].broker == nil }
		if err == nil && !slices.ContainsFunc(sessions, unlisted) {
			r := newRoute(shares)
			t.looked.Store(time.Now().UnixNano())
			t.route.Store(r)
			return r, nil
		}
		if err := backoff.Sleep(ctx, backoff.Policy{First: 2 * time.Millisecond, Max: 100 * time.Millisecond}.After(try)); err != nil {
			return nil, explain(err, fmt.Sprintf("waiting for the name servers to list topic %q", t.name))
		}
	}
}

func (t *topic) homes(ctx context.Context, beside *route) ([]*broker, error) {
	if t.client.proxied {
		// It says the same of every topic while its brokers are down.
		if shares, err := t.client.listShares(ctx, selfTestTopic); err == nil && len(shares) == 0 {
			return nil, fmt.Errorf("%w, and so no topic %q", errNoBroker, t.name)
		}
		return nil, missing("topic", t.name, "the proxy cannot create one")
	}
	if beside != nil {
		return beside.brokers(), nil
	}
	brokers, clusters, err := t.client.listBrokers(ctx)
	if len(clusters) > 1 {
		return nil, fmt.Errorf("%w: topic %q does not exist; say with URL key cluster which of %q is to have it",
			driver.ErrInvalid, t.name, clusters)
	}
	return brokers, err
}

// createOn asks the broker itself first, since a name server can lag behind it
// and creating a topic again would overwrite its queue counts.
func (t *topic) createOn(ctx context.Context, s *session, by creation) error {
	_, err := s.ask(ctx, remoting.GetTopicStats, remoting.Text("topic", t.name))
	if remoting.Refused(err, remoting.NoSuchTopic) {
		if by == onFirstUse && !s.createsTopics {
			return missing("topic", t.name, "autoCreateTopicEnable is off")
		}
		_, err = s.Call(ctx, t.createRequest(t.bestType(s.allowsMixed)))
	}
	if by == onFirstUse && remoting.Refused(err, remoting.NoPermission) {
		// A send creates the topic, where the operator allows that.
		if err = t.checkWrite(ctx, s); remoting.Refused(err, remoting.NoPermission) {
			return missing("topic", t.name, "this user may not create one")
		}
	}
	return err
}

func (t *topic) createRequest(allowed messageType) *remoting.Request {
	return &remoting.Request{Code: remoting.CreateTopic, Fields: []remoting.Field{
		remoting.Text("topic", t.name), remoting.Text("defaultTopic", templateTopic),
		remoting.Number("readQueueNums", t.client.queues), remoting.Number("writeQueueNums", t.client.queues),
		remoting.Number("perm", permRead|permWrite), remoting.Text("topicFilterType", "SINGLE_TAG"),
		remoting.Text("order", "false"), remoting.Text("attributes", "+message.type="+string(allowed)),
	}}
}

// checkGrant finds out whether this user may send to the topic, unless that is known.
func (t *topic) checkGrant(ctx context.Context, r *route) error {
	if t.client.credentials.AccessKey == "" || t.granted.Load() {
		return nil
	}
	sessions, err := reach(ctx, r.brokers())
	if err == nil {
		err = each(sessions, func(_ int, s *session) error { return t.checkWrite(ctx, s) })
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
	case remoting.Refused(err, remoting.NoSuchGroup):
		return fmt.Errorf("%w (%w)", missing("group", group, "autoCreateSubscriptionGroup is off"), err)
	case remoting.Refused(err, remoting.NoPermission):
		return explain(err, fmt.Sprintf("receiving needs Sub on topic %q and on group %q", topic, group))
	case reply == nil, remoting.Refused(err, remoting.NoSuchTopic), remoting.Refused(err, remoting.SystemBusy):
		return explain(err, fmt.Sprintf("checking topic %q", topic))
	}
	return nil
}
