package rocket

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

// settling is how long another client may take to create a topic on every broker.
const settling = 250 * time.Millisecond

// creation says who wants a missing topic or group.
type creation int

const (
	onFirstUse creation = iota // subject to the operator's autoCreate settings
	byAdministrator
)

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
		if driverkit.Sleep(ctx, settling) == nil {
			if whole, _ := t.lookUp(ctx); whole != nil {
				return whole, nil
			}
		}
	}
	return r, nil
}

func (t *topic) create(ctx context.Context, beside *route, by creation) (*route, error) {
	brokers, err := t.hosts(ctx, beside)
	if err != nil {
		return nil, err
	}
	sessions, err := reach(ctx, brokers, (*broker).master)
	if err != nil {
		return nil, err
	}
	found, err := t.readRecords(ctx)
	if err != nil {
		return nil, err
	}
	var planned layout
	for _, s := range sessions {
		if !slices.Contains(found.retired, s.broker.name) {
			planned = append(planned, block{broker: s.broker.name, queues: t.newQueues()})
		}
	}
	// A topic whose brokers are all away looks missing too, and its keys stay theirs.
	away := slices.ContainsFunc(found.layout.serving(), func(s block) bool { return !planned.has(s.broker) })
	if away {
		planned = found.layout
	}
	shares, existed, err := t.createOnAll(ctx, sessions, planned, by)
	if err != nil {
		return nil, err
	}
	if len(planned) > 0 && !away && !existed { // any record is that of a topic that was deleted
		if l := slices.DeleteFunc(layoutOf(shares), func(s block) bool { return !planned.has(s.broker) }); len(l) > 0 {
			found = records{layout: l, lacking: true, retired: found.retired}
		}
	}
	return t.adopt(ctx, shares, found)
}

func (t *topic) hosts(ctx context.Context, beside *route) ([]*broker, error) {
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

// createOnAll returns once the name servers list the topic on each of the brokers.
// existed says that one had it already.
func (t *topic) createOnAll(ctx context.Context, sessions []*session, l layout, by creation) (shares map[string]share, existed bool, err error) {
	had := make([]bool, len(sessions))
	if err := driverkit.Each(sessions, func(i int, s *session) (err error) {
		flag := 0
		if !t.Internal {
			flag = l.flagFor(s.broker.name)
		}
		had[i], err = t.createOn(ctx, s, flag, by)
		return err
	}); err != nil {
		return nil, false, explain(err, fmt.Sprintf("creating topic %q", t.name))
	}
	ctx, cancel := context.WithTimeout(ctx, t.client.cfg.WriteTimeout)
	defer cancel()
	for try := 1; ; try++ {
		shares, err := t.client.listShares(ctx, t.name)
		unlisted := func(s *session) bool { return shares[s.broker.name].broker == nil }
		if err == nil && !slices.ContainsFunc(sessions, unlisted) {
			return shares, slices.Contains(had, true), nil
		}
		if err := driverkit.Sleep(ctx, driverkit.Backoff{First: 2 * time.Millisecond, Max: 100 * time.Millisecond}.After(try)); err != nil {
			return nil, false, explain(err, fmt.Sprintf("waiting for the name servers to list topic %q", t.name))
		}
	}
}

// createOn asks the broker itself first, since a name server can lag behind it
// and creating a topic again would overwrite its queue counts.
func (t *topic) createOn(ctx context.Context, s *session, flag int, by creation) (existed bool, err error) {
	_, err = s.ask(ctx, remoting.GetTopicStats, remoting.Text("topic", t.name))
	if err == nil {
		return true, nil
	}
	if remoting.Refused(err, remoting.NoSuchTopic) {
		if by == onFirstUse && !s.createsTopics {
			return false, missing("topic", t.name, "autoCreateTopicEnable is off")
		}
		req := t.createRequest(t.bestType(s.allowsMixed))
		req.Fields = append(req.Fields, remoting.Number("topicSysFlag", flag))
		_, err = s.Call(ctx, req)
	}
	if by == onFirstUse && remoting.Refused(err, remoting.NoPermission) {
		// A send creates the topic, where the operator allows that.
		if err = t.checkWrite(ctx, s); remoting.Refused(err, remoting.NoPermission) {
			return false, missing("topic", t.name, "this user may not create one")
		}
	}
	return false, err
}

func (t *topic) createRequest(allowed messageType) *remoting.Request {
	return &remoting.Request{Code: remoting.CreateTopic, Fields: []remoting.Field{
		remoting.Text("topic", t.name), remoting.Text("defaultTopic", templateTopic),
		remoting.Number("readQueueNums", t.newQueues()), remoting.Number("writeQueueNums", t.newQueues()),
		remoting.Number("perm", permRead|permWrite), remoting.Text("topicFilterType", "SINGLE_TAG"),
		remoting.Text("order", "false"), remoting.Text("attributes", "+message.type="+string(allowed)),
	}}
}

// follow extends one of the library's topics to the brokers of the topic that it
// serves. If that leaves it nowhere to be written, it goes to the whole cluster.
// A user's topic is the operator's to extend.
func (t *topic) follow(ctx context.Context) error {
	if !t.Internal || t.client.proxied {
		return nil
	}
	var failure error
	if leader := t.leader.Load(); leader != nil {
		if r := leader.current(routeLife); r != nil {
			failure = t.extend(ctx, r.brokers(), onFirstUse)
		}
	}
	if r := t.route.Load(); !t.cornered.Swap(false) || r == nil || slices.ContainsFunc(r.targets, target.isUp) {
		return failure
	}
	brokers, err := t.hosts(ctx, nil)
	if err != nil {
		return err
	}
	return t.extend(ctx, brokers, onFirstUse)
}

// extend creates an existing topic on those of the brokers that are up and lack it.
func (t *topic) extend(ctx context.Context, brokers []*broker, by creation) error {
	r := t.route.Load()
	if r == nil {
		return nil
	}
	lacking := slices.DeleteFunc(slices.Clone(brokers), func(b *broker) bool { return r.shareOf(b).broker != nil || !b.usable() })
	if len(lacking) == 0 {
		return nil
	}
	sessions, err := reach(ctx, lacking, (*broker).master)
	if err != nil {
		return err
	}
	if _, _, err = t.createOnAll(ctx, sessions, nil, by); err == nil {
		_, err = t.lookUp(ctx)
	}
	return err
}
