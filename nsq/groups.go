package nsq

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/nsq/internal/wire"
)

// Declare creates the group's channel on every node, since any may be published
// to, and fails if one cannot be reached. The retry topic needs no channel yet:
// it keeps its messages for the only one that it will ever have. The backlog topic
// does, or a later group that subscribes sooner would take what is this one's.
func (c *conn) Declare(ctx context.Context, group driver.Address) error {
	ctx, cancel := c.tasks.Bind(ctx)
	defer cancel()
	c.refresh(ctx)
	q := c.queuesOf(group)[0]
	err := driverkit.Each(c.members(), func(_ int, n *node) error {
		if err := n.refuseBalancer(ctx); err != nil || c.isDeleted(ctx, n, q.topic) {
			return err
		}
		if err := n.create(ctx, q); err != nil || !c.hasBacklogTopic(q.topic) {
			return err
		}
		if err := n.create(ctx, queue{backlogTopic(q.topic), q.channel}); !isDenied(err) {
			return err
		}
		return nil
	})
	if err == nil {
		c.remember(q)
	}
	return err
}

// remember has [cluster.furnish] create q on the nodes that lack it.
func (c *cluster) remember(q queue) {
	c.mu.Lock()
	defer c.mu.Unlock()
	addChannel(c.groups, q)
	for _, n := range c.nodes {
		n.mu.Lock()
		delete(n.furnished, q.topic)
		n.mu.Unlock()
	}
}

// forget undoes remember, for a channel or with none for its whole topic.
func (c *cluster) forget(q queue) {
	c.mu.Lock()
	defer c.mu.Unlock()
	removeChannel(c.groups, q)
	for _, n := range c.nodes {
		n.mu.Lock()
		removeChannel(n.channels, q)
		n.mu.Unlock()
	}
}

// furnish gives a node all of a topic's known groups before it is published to.
// nsqd does that itself only for a topic that is new to it, so a node that was
// away when a group was declared would keep that group's messages from it.
func (c *cluster) furnish(ctx context.Context, n *node, topic string) error {
	if c.isFurnished(n, topic) {
		return nil
	}
	own := c.groupsOf(topic)
	for _, channel := range distinct(append(c.learnGroups(ctx, topic), own...)) {
		q := queue{topic, channel}
		if n.surelyHas(q) {
			continue
		}
		// A publisher may well lack the right to subscribe.
		if err := n.create(ctx, q); err != nil && !isRefusal(err) {
			return err
		}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.furnished[topic] = len(own) == len(c.groups[topic])
	return nil
}

func (c *cluster) isFurnished(n *node, topic string) bool {
	if len(c.lookupds) == 0 && len(c.nsqds) == 1 && len(c.nsqdHTTP) <= 1 || c.TraitsOf(topic).NoGroups {
		return true
	}
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.furnished[topic]
}

// learnGroups returns the topic's groups that nsqlookupd knows, or else the nodes.
func (c *cluster) learnGroups(ctx context.Context, topic string) []string {
	if channels := c.listChannels(ctx, topic); len(c.lookupds) > 0 && !c.lookupdDown.Load() {
		return channels
	}
	return c.groupsOnNodes(ctx, topic)
}

// groupsOnNodes returns the topic's groups on the nodes that answer soon over HTTP.
func (c *cluster) groupsOnNodes(ctx context.Context, topic string) (groups []string) {
	ctx, cancel := context.WithTimeout(ctx, stragglerWait)
	defer cancel()
	answers, _ := driverkit.AskAll(ctx, c.webServers(), stragglerWait, c.askAbout(topic)) // none may be up
	for _, a := range answers {
		groups = append(groups, a.groups()...)
	}
	return groups
}

func distinct(names []string) []string {
	slices.Sort(names)
	return slices.Compact(names)
}

// groupsOf returns the topic's groups that this client has declared or joined.
func (c *cluster) groupsOf(topic string) []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.groups[topic]))
}

func isRefusal(err error) bool {
	_, refused := errors.AsType[wire.Refusal](err)
	return refused
}
