package rocket

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

// RocketMQ's ACL spells these so.
const (
	actionPub, actionSub, actionAll = "Pub", "Sub", "All"
	customPolicy, allow             = "Custom", "Allow"
)

// plan is all that a usage needs of the brokers.
type plan struct {
	topics []*topic
	// groups are to be declared, and listeners only to exist.
	groups, listeners []*group
	sweepers          []string
	// grants has the actions on each resource, as RocketMQ's ACL spells them.
	grants map[string][]string
}

func (c *conn) plan(usage driver.Usage) *plan {
	p := &plan{grants: map[string][]string{}}
	publish := func(to driver.Address) {
		if c.cfg.TraitsOf(to.Topic).Addressed {
			to.Group = ""
			p.use(c.topicFor(labelsOf(to.Topic)), actionPub)
		}
		p.use(c.topicFor(to), actionPub)
		if c.storedIn(to) != to.Topic {
			p.declare(c.groupAt(to))
		}
	}
	for _, to := range usage.Publishes {
		publish(to)
	}
	for _, intake := range usage.Receives {
		g := c.listenersAt(intake.Topic)
		if intake.Mode == driver.Private {
			p.listeners = append(p.listeners, g)
		} else {
			g = p.declare(c.groupAt(intake.Address))
			if intake.Mode == driver.Ordered {
				g.expects = &expectation{mode: driver.Ordered, fixes: true}
			}
			publish(intake.Address)
			p.grant("Group:"+g.members, actionSub)
		}
		p.grant("Group:"+g.name, actionSub)
		for _, t := range g.topics() {
			p.use(t, actionSub)
		}
		if intake.DeadLetters != (driver.Address{}) {
			publish(intake.DeadLetters)
			c.topicFor(intake.DeadLetters).serve(g.topic)
		}
	}
	for _, group := range usage.ProducerGroups {
		name := c.namespace.group(sweepersOf(group))
		p.sweepers = append(p.sweepers, name)
		p.grant("Group:"+name, actionSub)
		p.grant("Topic:"+strandedTopic, actionSub)
	}
	return p
}

func (p *plan) use(t *topic, actions ...string) {
	if !slices.Contains(p.topics, t) {
		p.topics = append(p.topics, t)
	}
	for _, action := range actions {
		p.grant("Topic:"+t.name, action)
	}
}

// declare returns the plan's own copy of the group.
func (p *plan) declare(g *group) *group {
	p.use(g.topic)
	p.use(g.own)
	if i := slices.IndexFunc(p.groups, func(other *group) bool { return other.address == g.address }); i >= 0 {
		return p.groups[i]
	}
	p.groups = append(p.groups, g)
	return g
}

func (p *plan) grant(resource string, actions ...string) {
	p.grants[resource] = slices.Compact(slices.Sorted(slices.Values(append(p.grants[resource], actions...))))
}

func (c *conn) Plan(_ context.Context, usage driver.Usage) ([]driver.Resource, error) {
	p := c.plan(usage)
	var resources []driver.Resource
	add := func(kind, name, detail string) {
		if !slices.ContainsFunc(resources, func(r driver.Resource) bool { return r.Kind == kind && r.Name == name }) {
			resources = append(resources, driver.Resource{Kind: kind, Name: name, Detail: detail})
		}
	}
	for _, t := range p.topics {
		add("topic", t.name, fmt.Sprintf("%d queues on each broker; behind the proxy, message.type=%s or %s", t.newQueues(), typeMixed, t.bestType(false)))
	}
	for _, g := range p.groups {
		add("group", g.name, "holds the offsets; without any, it starts at the oldest message")
		add("group", g.members, "holds the members and their queue locks")
	}
	for _, g := range p.listeners {
		add("group", g.name, "pulls for broadcast subscribers")
	}
	for _, name := range p.sweepers {
		add("group", name, "reads the half messages that the broker gave up on")
	}
	for _, resource := range slices.Sorted(maps.Keys(p.grants)) {
		add("grant", resource, strings.Join(p.grants[resource], ","))
	}
	return resources, nil
}

func (c *conn) Provision(ctx context.Context, usage driver.Usage) error {
	if c.proxied {
		return fmt.Errorf("%w: the RocketMQ proxy passes no administrative request; provision through the name servers", driver.ErrUnsupported)
	}
	p := c.plan(usage)
	for _, t := range p.topics {
		if err := t.catchUp(ctx); err != nil {
			return err
		}
	}
	for _, g := range p.groups { // before its own topic exists, or it would start at the oldest message
		if err := g.declare(ctx, byAdministrator); err != nil {
			return err
		}
	}
	for _, g := range p.listeners {
		if _, _, err := g.open(ctx, g.topic, nil, byAdministrator); err != nil {
			return err
		}
	}
	for _, t := range p.topics {
		if _, err := t.ensure(ctx, nil, byAdministrator); err != nil {
			return err
		}
	}
	brokers, _, err := c.listBrokers(ctx)
	if err != nil {
		return err
	}
	return driverkit.Each(brokers, func(_ int, b *broker) error {
		s, err := b.master(ctx)
		if err == nil {
			err = s.createGroups(ctx, strandedTopic, p.sweepers...)
		}
		if err == nil && usage.User != "" {
			err = s.grant(ctx, usage.User, p.grants)
		}
		return explain(err, "provisioning broker "+b.name)
	})
}

// catchUp fits a topic, if it exists, to a cluster that has changed.
func (t *topic) catchUp(ctx context.Context) error {
	if !t.Internal {
		return t.restamp(ctx)
	}
	if r, err := t.lookUp(ctx); r == nil {
		return err
	}
	if leader := t.leader.Load(); leader != nil {
		r, err := leader.lookUp(ctx)
		if r == nil {
			return err
		}
		return t.extend(ctx, r.brokers(), byAdministrator)
	}
	brokers, clusters, err := t.client.listBrokers(ctx)
	if err != nil || len(clusters) > 1 {
		return err
	}
	return t.extend(ctx, brokers, byAdministrator)
}

// createGroups leaves alone those that exist, whose settings it would overwrite.
func (s *session) createGroups(ctx context.Context, topic string, groups ...string) error {
	for _, name := range groups {
		if name == "" {
			continue
		}
		err := s.checkRead(ctx, topic, name)
		if remoting.Refused(err, remoting.NoSuchGroup) {
			_, err = s.Call(ctx, &remoting.Request{Code: remoting.CreateGroup, Body: mustJSON(map[string]string{"groupName": name})})
		}
		if err != nil && !remoting.Refused(err, remoting.NoSuchTopic) {
			return explain(err, fmt.Sprintf("creating group %q", name))
		}
	}
	return nil
}

// acl is a user's grants, as RocketMQ 5.3 and later keep them.
type acl struct {
	Subject  string      `json:"subject"`
	Policies []aclPolicy `json:"policies"`
}

type aclPolicy struct {
	Type    string     `json:"policyType"`
	Entries []aclEntry `json:"entries"`
}

type aclEntry struct {
	Resource  string   `json:"resource"`
	Actions   []string `json:"actions"`
	SourceIPs []string `json:"sourceIps,omitempty"`
	Decision  string   `json:"decision"`
}

// denial returns the rule that denies an action, which a grant would outrank.
// The broker obeys the closest rule that matches, and the Default policy only if
// none of the Custom one does.
func (a acl) denial(resource, action string) (rule string, denied bool) {
	allowedAt, deniedAt := -1, -1
	for _, policy := range a.Policies {
		for _, entry := range policy.Entries {
			prefix, wild := strings.CutSuffix(entry.Resource, "*")
			matches := entry.Resource == resource || wild && strings.HasPrefix(resource, prefix)
			if !matches || !slices.Contains(entry.Actions, action) && !slices.Contains(entry.Actions, actionAll) {
				continue
			}
			rank := len(prefix)
			if !wild {
				rank++
			}
			if policy.Type == customPolicy {
				rank += len(resource) + 2
			}
			// An exception for some addresses stays one only in the entry that grant carries over.
			carriedOver := policy.Type == customPolicy && !wild
			switch {
			case entry.Decision != allow && rank > deniedAt:
				rule, deniedAt = entry.Resource, rank
			case entry.Decision == allow && (len(entry.SourceIPs) == 0 || carriedOver):
				allowedAt = max(allowedAt, rank)
			}
		}
	}
	return rule, deniedAt > allowedAt
}

// grant adds to a user's grants. The broker replaces the entry for a resource,
// so what the user has there already is carried over.
func (s *session) grant(ctx context.Context, user string, grants map[string][]string) error {
	subject := remoting.Text("subject", "User:"+user)
	reply, err := s.ask(ctx, remoting.GetACL, subject)
	if remoting.Refused(err, remoting.NotSupported) {
		return fmt.Errorf("%w: RocketMQ %v keeps its grants in plain_acl.yml; add those of the plan there", driver.ErrUnsupported, s.version)
	}
	var existing acl
	if err == nil && len(reply.Body) > 0 {
		existing, err = decodeJSON[acl](reply.Body)
	}
	if err != nil {
		return fmt.Errorf("reading the grants of user %q: %w", user, err)
	}
	had := map[string]aclEntry{}
	for _, policy := range existing.Policies {
		for _, entry := range policy.Entries {
			if policy.Type == customPolicy {
				had[entry.Resource] = entry
			}
		}
	}
	policy := aclPolicy{Type: customPolicy}
	for _, resource := range slices.Sorted(maps.Keys(grants)) {
		entry, known := had[resource]
		if known && entry.Decision != allow {
			return fmt.Errorf("%w: an operator has denied %s to user %q", driver.ErrDenied, resource, user)
		}
		for _, action := range grants[resource] {
			if rule, denied := existing.denial(resource, action); denied {
				return fmt.Errorf("%w: an operator has denied %s on %s to user %q, by a rule for %s", driver.ErrDenied, action, resource, user, rule)
			}
		}
		actions := slices.Compact(slices.Sorted(slices.Values(append(entry.Actions, grants[resource]...))))
		policy.Entries = append(policy.Entries, aclEntry{resource, actions, entry.SourceIPs, allow})
	}
	if len(policy.Entries) == 0 {
		return nil
	}
	_, err = s.Call(ctx, &remoting.Request{
		Code: remoting.CreateACL, Fields: []remoting.Field{subject}, Body: mustJSON(acl{subject.Value, []aclPolicy{policy}}),
	})
	return err
}
