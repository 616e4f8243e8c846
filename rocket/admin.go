package rocket

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

// administer runs what only an administrator can, and only through the name servers.
func (c *conn) administer(doing string, do func() error) error {
	if c.proxied {
		return fmt.Errorf("%w: %s: the RocketMQ proxy passes no administrative request; connect to the name servers", driver.ErrUnsupported, doing)
	}
	err := do()
	if remoting.Refused(err, remoting.NoPermission) {
		return fmt.Errorf("%w: %s takes an administrator's access key: %w", driver.ErrUnsupported, doing, err)
	}
	if errors.Is(err, driver.ErrNotFound) {
		return err
	}
	return explain(err, doing)
}

// Topics asks the brokers, since a name server may list a topic that has been deleted.
func (c *conn) Topics(ctx context.Context) (topics []string, err error) {
	err = c.administer("listing topics", func() error {
		brokers, clusters, err := c.listBrokers(ctx)
		if err != nil {
			return err
		}
		names, err := c.topicsAway(ctx)
		if err != nil {
			return err
		}
		for _, b := range brokers {
			s, err := b.session(ctx)
			if err != nil {
				return err
			}
			reply, err := s.ask(ctx, remoting.ListTopics)
			if err != nil {
				return err
			}
			list, err := decodeJSON[struct{ TopicConfigTable map[string]struct{} }](reply.Body)
			if err != nil {
				return err
			}
			for name := range list.TopicConfigTable {
				// A broker has topics named after itself and its cluster.
				if name != b.name && name != heartbeatTopic && !slices.Contains(clusters, strings.TrimSuffix(name, replyTopicSuffix)) {
					names = append(names, name)
				}
			}
		}
		for _, stored := range slices.Compact(slices.Sorted(slices.Values(names))) {
			if name, ours := c.namespace.plainTopic(stored); ours {
				topics = append(topics, name)
			}
		}
		return nil
	})
	return topics, err
}

// topicsAway lists the topics that are on record for a broker that is down.
func (c *conn) topicsAway(ctx context.Context) (topics []string, err error) {
	brokers, err := c.allBrokers(ctx)
	if err != nil {
		return nil, err
	}
	retired, err := c.recall(ctx, retiredBrokers)
	if err != nil {
		return nil, err
	}
	brokers = append(brokers, listItems(strings.Join(retired.values, ";"))...)
	recorded, err := c.recallAll(ctx, layouts)
	for name, text := range recorded {
		l, _ := parseLayout(text)
		if _, away := l.away(brokers); away {
			topics = append(topics, name)
		}
	}
	return topics, err
}

// DeleteGroup leaves the broker's group of that name, which other topics may share and of
// which a broker removes either all offsets or none. It blanks this topic's instead, and
// does so last, so that a call that fails halfway can be repeated.
func (c *conn) DeleteGroup(ctx context.Context, address driver.Address) error {
	g := c.groupAt(address)
	return c.administer(fmt.Sprintf("deleting group %q", g.name), func() error {
		queues, err := g.queues(ctx)
		if err != nil {
			return err
		}
		sessions := sessionsOf(queues)
		if err := c.deleteDerivedGroup(ctx, sessions, g.members); err != nil {
			return err
		}
		if g.own != g.topic {
			if err := g.blank(ctx, queues, g.own); err != nil { // 4.9 keeps the offsets of a topic that is deleted
				return err
			}
			if err := g.own.delete(ctx, sessions); err != nil {
				return err
			}
		}
		if err := c.erase(ctx, record{declarations, g.own.name}); err != nil {
			return err
		}
		return g.blank(ctx, queues, g.topic)
	})
}

// blank makes the group a stranger to a topic: without offsets, checkpoints or a mode.
func (g *group) blank(ctx context.Context, queues []groupQueue, t *topic) error {
	queues = slices.DeleteFunc(slices.Clone(queues), func(q groupQueue) bool { return q.topic != t.name || q.offset < 0 })
	for _, s := range sessionsOf(queues) {
		err := s.storeOffset(ctx, queueID{t.name, modeSlot}, g.name, 0)
		if err == nil && s.version < remoting.Version5 {
			err = s.storeOffset(ctx, queueID{t.name, deletedSlot}, g.name, 1)
		}
		if err != nil {
			return err
		}
	}
	return driverkit.Each(queues, func(_ int, q groupQueue) error {
		if err := g.moveTo(ctx, q, 0); err != nil {
			return err
		}
		return q.storeOffset(ctx, q.queueID, g.name, -1)
	})
}

// deleteDerivedGroup also deletes the retry topic that a broker adds for a group.
func (c *conn) deleteDerivedGroup(ctx context.Context, sessions []*session, name string) error {
	if err := driverkit.Each(sessions, func(_ int, s *session) error {
		if s.replica {
			return s.broker.errMasterless()
		}
		_, err := s.ask(ctx, remoting.DeleteGroup, remoting.Text("groupName", name), remoting.Text("cleanOffset", "true"), remoting.Text("removeOffset", "true"))
		return err
	}); err != nil {
		return err
	}
	return c.deleteStored(ctx, sessions, "%RETRY%"+name)
}

func (c *conn) DeleteTopic(ctx context.Context, name string) error {
	t := c.topicFor(driver.Address{Topic: name})
	if t.Addressed {
		if err := c.DeleteTopic(ctx, labelsOf(name).Topic); err != nil && !errors.Is(err, driver.ErrNotFound) {
			return err
		}
	}
	return c.administer(fmt.Sprintf("deleting topic %q", t.name), func() error {
		var sessions []*session
		err := t.mustExist(ctx)
		if err == nil {
			err = t.visit(ctx, func(s *session, _ int) error {
				sessions = append(sessions, s)
				return nil
			})
		}
		if err == nil {
			err = c.deleteDerivedGroup(ctx, sessions, c.listenersAt(name).name)
		}
		if err == nil {
			err = t.delete(ctx, sessions)
		}
		return err
	})
}

func (t *topic) delete(ctx context.Context, sessions []*session) error {
	if err := t.client.deleteStored(ctx, sessions, t.name); err != nil {
		return err
	}
	t.forget()
	return t.client.erase(ctx, t.layoutRecord())
}

// deleteStored removes a topic from the brokers, and then from the name servers.
func (c *conn) deleteStored(ctx context.Context, sessions []*session, topic string) error {
	if err := driverkit.Each(sessions, func(_ int, s *session) error {
		_, err := s.ask(ctx, remoting.DeleteTopic, remoting.Text("topic", topic))
		return err
	}); err != nil {
		return err
	}
	_, err := c.askNameServers(ctx, &remoting.Request{Code: remoting.DeleteRoute, Fields: []remoting.Field{remoting.Text("topic", topic)}})
	return err
}
