package rocket

import (
	"context"
	"fmt"
	"slices"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rocket/internal/remoting"
)

// visit calls do for each broker's share of a topic, if that exists. A count
// that left out a broker would mislead, so all must answer.
func (t *topic) visit(ctx context.Context, do func(s *session, queues int) error) error {
	r, err := t.find(ctx)
	if r == nil {
		return err
	}
	if len(r.absent) > 0 {
		return t.errAway(r.absent[0])
	}
	for _, share := range r.shares {
		s, err := share.broker.session(ctx)
		if err == nil {
			err = do(s, share.reads)
		}
		if err != nil {
			return explain(err, fmt.Sprintf("inspecting topic %q", t.name))
		}
	}
	return nil
}

func (t *topic) errAway(broker string) error {
	return fmt.Errorf("%w: inspecting topic %q: broker %s: %w", driver.ErrUnavailable, t.name, broker, errAbsent)
}

// exists renews the route, and believes it only as far as the brokers do. A client
// remembers a topic that the name servers have dropped, and a registration that crosses
// a topic's deletion lists it again.
func (t *topic) exists(ctx context.Context) (bool, error) {
	r, err := t.lookUp(ctx)
	if err != nil {
		if r = t.route.Load(); r == nil { // otherwise it serves while the name servers are away
			return false, err
		}
	}
	if t.client.proxied {
		return r != nil, nil
	}
	if r == nil {
		found, err := t.readRecords(ctx)
		if err != nil || found.layout == nil {
			return false, err
		}
		brokers, err := t.client.allBrokers(ctx)
		if name, away := found.layout.away(brokers); err == nil && away {
			err = t.errAway(name)
		}
		return false, err
	}
	if len(r.absent) == 0 && t.isDeletedFrom(ctx, r.brokers()) {
		t.forget()
		return false, nil
	}
	return true, nil
}

// isDeletedFrom reports whether each of the brokers says that it lacks the topic.
func (t *topic) isDeletedFrom(ctx context.Context, brokers []*broker) bool {
	for _, b := range brokers {
		if !b.usable() {
			return false
		}
		s, err := b.session(ctx)
		if err == nil {
			_, err = s.ask(ctx, remoting.GetTopicStats, remoting.Text("topic", t.name))
		}
		if !remoting.Refused(err, remoting.NoSuchTopic) {
			return false
		}
	}
	return len(brokers) > 0
}

// forget drops what is known of a topic that has been deleted.
func (t *topic) forget() {
	t.route.Store(nil)
	t.recorded.Store(nil)
}

// groupQueue is one of the queues that a group reads.
type groupQueue struct {
	*session
	queueID
	// offset is the group's, or -1 if it has none.
	offset int64
}

// queues lists those of the group's topic, and then those of its own. It creates nothing.
func (g *group) queues(ctx context.Context) (queues []groupQueue, err error) {
	exists := false
	for _, t := range g.topics() {
		found, err := t.exists(ctx)
		if found {
			exists = exists || t == g.own
			err = t.visit(ctx, func(s *session, count int) error {
				offsets, err := g.offsetsOn(ctx, s, t.name, count)
				for index, offset := range offsets {
					queues = append(queues, groupQueue{s, queueID{t.name, index}, offset})
					exists = exists || offset >= 0
				}
				return err
			})
		}
		if err != nil {
			return nil, err
		}
	}
	if !exists {
		return nil, fmt.Errorf("%w: group %q of topic %q", driver.ErrNotFound, g.address.Group, g.address.Topic)
	}
	return queues, nil
}

func sessionsOf(queues []groupQueue) (sessions []*session) {
	for _, q := range queues {
		if !slices.ContainsFunc(sessions, func(s *session) bool { return s.broker == q.broker }) {
			sessions = append(sessions, q.session)
		}
	}
	return sessions
}

// standing returns how far the group has come in a queue, and then the queue's bounds.
func (g *group) standing(ctx context.Context, s *session, q queueID) (c checkpoint, first, end int64, err error) {
	j, err := openJournal(ctx, s, q, g.name)
	if err == nil {
		c, _, err = j.load(ctx, s)
	}
	if err == nil {
		end, err = s.bound(ctx, remoting.GetMaxOffset, q, g.members)
	}
	if err == nil && end > c.floor {
		first, err = s.bound(ctx, remoting.GetMinOffset, q, g.members)
	}
	return c, first, end, err
}

// backlog is what a group has not finished of one queue.
type backlog struct {
	checkpoint
	first, end int64
}

// backlogOf is standing, but spares the requests for a queue that has been read to its end.
func (g *group) backlogOf(ctx context.Context, q groupQueue) (b backlog, err error) {
	if end, err := q.bound(ctx, remoting.GetMaxOffset, q.queueID, g.members); err != nil || end <= max(q.offset, 0) {
		return b, err
	}
	b.checkpoint, b.first, b.end, err = g.standing(ctx, q.session, q.queueID)
	b.first = max(b.first, b.floor)
	return b, err
}

// next returns the first offset from one on that is in no span that skips matches.
func (b *backlog) next(offset int64, skips func(span) bool) int64 {
	for _, s := range b.spans {
		if s.from <= offset && offset < s.to && skips(s) {
			offset = s.to
		}
	}
	return offset
}

// look pulls without a trace: under a group that every broker has, or else under one
// for which a subscriber has a grant. The group's own name would take a reset from its members.
func (g *group) look(ctx context.Context, s *session, q queueID, from int64, count int) (page, error) {
	if !g.client.looksAsMember.Load() {
		got, err := s.read(ctx, q, selfTestGroup, from, count)
		if !remoting.Refused(err, remoting.NoPermission) && !remoting.Refused(err, remoting.NoSuchGroup) {
			return got, err
		}
		g.client.looksAsMember.Store(true)
	}
	return s.read(ctx, q, g.members, from, count)
}

func (c *conn) Groups(ctx context.Context, topic string) ([]string, error) {
	if c.proxied {
		return nil, fmt.Errorf("%w: the RocketMQ proxy does not list a topic's groups; name them", driver.ErrUnsupported)
	}
	t := c.topicFor(driver.Address{Topic: topic})
	if err := t.mustExist(ctx); err != nil {
		return nil, err
	}
	var groups []string
	err := t.visit(ctx, func(s *session, queues int) error {
		listed, err := s.groups(ctx, t.name)
		for _, stored := range listed {
			name, ours := c.namespace.plainGroup(stored)
			if !ours || driver.CheckName("group", name) != nil || slices.Contains(groups, name) {
				continue
			}
			// One that was deleted is still listed, and so is a stock broadcast consumer.
			offsets, err := (&group{name: stored}).offsetsOn(ctx, s, t.name, queues)
			if remoting.Refused(err, remoting.NoPermission) || slices.ContainsFunc(offsets, func(offset int64) bool { return offset >= 0 }) {
				groups = append(groups, name)
			} else if err != nil {
				return err
			}
		}
		return err
	})
	slices.Sort(groups)
	return groups, err
}

func (t *topic) mustExist(ctx context.Context) error {
	exists, err := t.exists(ctx)
	if err == nil && !exists {
		return fmt.Errorf("%w: topic %q", driver.ErrNotFound, t.name)
	}
	return err
}
