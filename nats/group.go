package nats

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	// maxWaiting pull requests are enough for thousands of members.
	maxWaiting = 1 << 16

	// privateLifetime is how long a broadcast subscriber's consumer outlives it.
	privateLifetime = time.Minute

	// An idle replica answers its leader once a second.
	replicaPoll, replicaWait = 100 * time.Millisecond, 3 * time.Second
)

var modeNames = map[driver.Mode]string{driver.Shared: "shared", driver.Ordered: "ordered"}

// group is a group's or a private receiver's consumers, one for each of its topic's streams.
type group struct {
	*topic
	name      string // of each consumer
	consumers []consumer
	first     bool // this client has just fixed the mode
}

type consumer struct {
	stream jetstream.Stream
	*jetstream.ConsumerInfo
}

func (c consumer) nextSubject() string {
	return apiPrefix + "CONSUMER.MSG.NEXT." + c.Stream + "." + c.Name
}

func findConsumer(ctx context.Context, stream jetstream.Stream, name string) (consumer, error) {
	found, err := lookUp(ctx, stream.Consumer, name)
	if err != nil {
		return consumer{}, err
	}
	return consumer{stream, found.CachedInfo()}, nil
}

// ensureConsumer leaves one that exists as it is. It looks first, for users who may not create.
func ensureConsumer(ctx context.Context, stream jetstream.Stream, cfg jetstream.ConsumerConfig) (consumer, error) {
	found, err := findConsumer(ctx, stream, cfg.Durable)
	if !isMissing(err) {
		return found, err
	}
	return createConsumer(ctx, stream, cfg)
}

func createConsumer(ctx context.Context, stream jetstream.Stream, cfg jetstream.ConsumerConfig) (consumer, error) {
	made, err := stream.CreateConsumer(ctx, cfg)
	switch {
	case errors.Is(err, jetstream.ErrConsumerExists):
		return findConsumer(ctx, stream, cfg.Durable)
	case err != nil:
		return consumer{}, err
	}
	return consumer{stream, made.CachedInfo()}, nil
}

// consumerConfig has no MaxAckPending, which would be shared by all members. Each keeps
// its own window by what it pulls.
func (c *conn) consumerConfig(stream jetstream.Stream, fromStart bool, filters ...string) jetstream.ConsumerConfig {
	cfg := jetstream.ConsumerConfig{
		AckPolicy: jetstream.AckExplicitPolicy, AckWait: c.lease, MaxAckPending: -1, MaxWaiting: maxWaiting,
		Metadata: map[string]string{metaLayout: layoutVersion},
	}
	if len(filters) > 1 {
		cfg.FilterSubjects = filters
	} else {
		cfg.FilterSubject = filters[0]
	}
	if !fromStart { // not DeliverNew, which goes by a replica that may lag
		cfg.DeliverPolicy, cfg.OptStartSeq = jetstream.DeliverByStartSequencePolicy, stream.CachedInfo().State.LastSeq+1
	}
	return cfg
}

func (c *conn) Declare(ctx context.Context, address driver.Address) error {
	return c.do(ctx, "declare a group", func(ctx context.Context, a api) error {
		_, err := a.declare(ctx, address)
		return err
	})
}

func (a api) ensureTopic(ctx context.Context, name string) (*topic, error) {
	t, err := a.findTopic(ctx, name)
	if err != nil {
		return nil, err
	}
	return t, a.ensureOwn(ctx, t)
}

func (a api) declare(ctx context.Context, address driver.Address) (g *group, err error) {
	defer func() { err = stillComing(err) }()
	g = &group{name: a.consumerOf(address.Group)}
	if g.topic, err = a.ensureTopic(ctx, address.Topic); err != nil {
		return nil, err
	}
	if g.plain != nil {
		if err := a.declarePlain(ctx, g); err != nil {
			return nil, err
		}
	}
	cfg := a.consumerConfig(g.own, g.keepsBacklog(), g.filters(g.name)...)
	cfg.Durable = g.name
	own, err := findConsumer(ctx, g.own, g.name)
	if isMissing(err) {
		own, err = a.createGroup(ctx, g.own, cfg)
	}
	if err != nil {
		return nil, err
	}
	if !slices.Equal(filtersOf(&own.Config), cfg.FilterSubjects) || own.Config.AckPolicy != cfg.AckPolicy {
		return nil, fmt.Errorf("%w: consumer %s of stream %s would miss retries; it needs explicit acks and the filters %q",
			driver.ErrUnsupported, g.name, g.stream, cfg.FilterSubjects)
	}
	g.consumers = append(g.consumers, own)
	return g, a.setRetention(ctx, g.topic, jetstream.InterestPolicy)
}

// createGroup first waits to hear from each replica of a stream with interest retention.
// One that is frozen or cut off may catch up on the other groups' acks before it learns of
// this one. It then removes this group's messages, which are lost if it becomes the leader.
func (a api) createGroup(ctx context.Context, stream jetstream.Stream, cfg jetstream.ConsumerConfig) (consumer, error) {
	settings := stream.CachedInfo().Config
	for began := time.Now(); settings.Retention == jetstream.InterestPolicy && settings.Replicas > 1; {
		waited := time.Since(began)
		now, err := lookUp(ctx, a.js.Stream, settings.Name)
		if err != nil {
			return consumer{}, err
		}
		var replicas []*jetstream.PeerInfo
		if cluster := now.CachedInfo().Cluster; cluster != nil {
			replicas = cluster.Replicas
		}
		silent := slices.IndexFunc(replicas, func(p *jetstream.PeerInfo) bool { return p.Active == 0 || p.Active > waited+replicaPoll })
		if silent < 0 {
			break
		}
		if waited > replicaWait || driverkit.Sleep(ctx, replicaPoll) != nil {
			return consumer{}, fmt.Errorf("%w: a further group of stream %s needs all its replicas, and server %s is silent",
				driver.ErrUnavailable, settings.Name, replicas[silent].Name)
		}
	}
	return createConsumer(ctx, stream, cfg)
}

// stillComing is for what has just been made, and may not have reached every server.
func stillComing(err error) error {
	if isMissing(err) {
		return fmt.Errorf("%w: %s", driver.ErrUnavailable, err.Error())
	}
	return err
}

// findPlain returns the consumer that mq made for the group, or else a plain client's of its name.
func (g *group) findPlain(ctx context.Context) (consumer, error) {
	found, err := findConsumer(ctx, g.plain, g.name+g.plainSuffix())
	if isMissing(err) && g.plainSuffix() != "" {
		if found, err = findConsumer(ctx, g.plain, g.name); err == nil && g.groupOf(found.ConsumerInfo) == "" {
			err = jetstream.ErrConsumerNotFound
		}
	}
	return found, err
}

func (a api) declarePlain(ctx context.Context, g *group) error {
	found, err := g.findPlain(ctx)
	if isMissing(err) {
		var others []*jetstream.ConsumerInfo
		if others, err = g.plainConsumers(ctx); err != nil {
			return err
		}
		cfg := a.consumerConfig(g.plain, !slices.ContainsFunc(others, g.isReadBy), g.plainFilter)
		cfg.Durable = g.name + g.plainSuffix()
		found, err = a.createGroup(ctx, g.plain, cfg)
	}
	if err != nil {
		return err
	}
	if cfg := found.Config; cfg.AckPolicy != jetstream.AckExplicitPolicy || cfg.HeadersOnly || len(cfg.PriorityGroups) > 0 {
		return fmt.Errorf("%w: consumer %s of stream %s must have explicit acks, bodies and no priority groups", driver.ErrUnsupported, found.Name, found.Stream)
	}
	g.consumers = append(g.consumers, found)
	return nil
}

// findGroup creates nothing. A plain client's group may lack its consumer on mq's stream.
func (a api) findGroup(ctx context.Context, address driver.Address) (g *group, err error) {
	g = &group{name: a.consumerOf(address.Group)}
	if g.topic, err = a.existingTopic(ctx, address.Topic); err != nil {
		return nil, err
	}
	if g.plain != nil {
		found, err := g.findPlain(ctx)
		if g.consumers = append(g.consumers, found); err != nil || g.own == nil {
			return g, err
		}
	}
	found, err := findConsumer(ctx, g.own, g.name)
	if err == nil {
		g.consumers = append(g.consumers, found)
	} else if g.plain != nil {
		err = ifFound(err)
	}
	return g, err
}

// membersConfig is for a consumer that never has a message. Creating it fixes the group's
// mode and lease in one step, and each member keeps one pull request waiting at it.
func (g *group) membersConfig(mode driver.Mode, lease time.Duration) jetstream.ConsumerConfig {
	return jetstream.ConsumerConfig{
		Durable: g.name + membersSuffix, FilterSubject: g.internal("none"), AckWait: lease, MaxWaiting: maxWaiting,
		Metadata: map[string]string{metaMode: modeNames[mode]},
	}
}

// fixMode returns the group's members consumer. A guest makes none, and may find none.
func (a api) fixMode(ctx context.Context, g *group, intake driver.Intake) (consumer, error) {
	cfg := g.membersConfig(intake.Mode, a.lease)
	members, err := findConsumer(ctx, g.own, cfg.Durable)
	if isMissing(err) && intake.Guest {
		return consumer{}, nil
	} else if isMissing(err) {
		members, err = createConsumer(ctx, g.own, cfg)
		g.first = true
	}
	if err == nil && members.Config.Metadata[metaMode] != modeNames[intake.Mode] {
		err = fmt.Errorf("%w: the first subscription of group %s made it %s, and this one differs", driver.ErrInvalid, intake.Group, members.Config.Metadata[metaMode])
	}
	return members, stillComing(err)
}

// setLease gives the first member's lease to consumers that a publisher or a tool made.
// Where that fails, they keep theirs, and members renew by the shorter.
func (c *conn) setLease(ctx context.Context, g *group, lease time.Duration) {
	for _, each := range g.consumers {
		cfg := each.Config
		if cfg.AckWait == lease || cfg.Metadata[metaLayout] == "" {
			continue
		}
		cfg.AckWait = lease
		if err := c.do(ctx, "set a group's lease", func(ctx context.Context, a api) error {
			_, err := a.js.UpdateConsumer(ctx, each.Stream, cfg)
			return err
		}); err != nil {
			c.cfg.Logger.Warn("mq: the group keeps its earlier message timeout", "topic", g.topic.name, "timeout", each.Config.AckWait, "error", err)
		} else {
			each.Config = cfg
		}
	}
}

// countMembers counts those whose connection is up. Guests are not among them.
func (g *group) countMembers(ctx context.Context) (int, error) {
	if g.own == nil {
		return 0, nil
	}
	members, err := findConsumer(ctx, g.own, g.name+membersSuffix)
	if err != nil {
		return 0, ifFound(err)
	}
	return members.NumWaiting, nil
}

// makePrivate makes consumers that the server removes once they have been idle.
func (a api) makePrivate(ctx context.Context, address driver.Address) (g *group, err error) {
	g = &group{name: rand.Text()[:16] + privateSuffix}
	if g.topic, err = a.ensureTopic(ctx, address.Topic); err != nil {
		return nil, stillComing(err)
	}
	add := func(stream jetstream.Stream, filters ...string) error {
		cfg := a.consumerConfig(stream, false, filters...)
		cfg.Name, cfg.MemoryStorage, cfg.InactiveThreshold = g.name, true, privateLifetime
		cfg.Replicas = stream.CachedInfo().Config.Replicas
		made, err := createConsumer(ctx, stream, cfg)
		g.consumers = append(g.consumers, made)
		return stillComing(err)
	}
	if g.plain != nil {
		if err := add(g.plain, g.plainFilter); err != nil {
			return nil, err
		}
	}
	if a.cfg.TraitsOf(address.Topic).NoGroups {
		return g, add(g.own, g.filters(a.consumerOf(address.Group))...)
	}
	return g, add(g.own, g.all)
}
