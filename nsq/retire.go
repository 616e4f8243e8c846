package nsq

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq/driver"
)

// An operator takes a topic off one node by setting a tombstone in nsqlookupd and
// deleting the topic there. Any SUB or PUB would bring it back.

// isRetired reports whether, by nsqlookupd's last word, the topic is leaving n or has
// left it, and lives on elsewhere. A deletion takes the tombstone with it, so what
// tells that from a node that never had the topic is the traces of its groups.
func (c *cluster) isRetired(n *node, topic string) bool {
	listed := n.listing.Load()
	if listed == nil || listed.serves(topic) || isEphemeral(topic) {
		return false
	}
	return slices.ContainsFunc(c.members(), func(other *node) bool { return other.listing.Load().serves(topic) }) &&
		(listed.topics[topic] || n.hasAnyChannel(topic) || listed.hasRetriesOf(topic))
}

// isDeleted is isRetired, once the node itself says that the topic is gone. While it
// is there a new group must be too, and nsqlookupd hears of a topic a moment late.
func (c *cluster) isDeleted(ctx context.Context, n *node, topic string) bool {
	if !c.isRetired(n, topic) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, stragglerWait)
	defer cancel()
	_, here, err := c.inspect(ctx, n, topic)
	return err == nil && here.Name == ""
}

// awaitReturn waits while the subscriber's topic is retired from its node. If somebody
// publishes it there again, nsqd makes the channels that nsqlookupd lists.
func (w *subscriber) awaitReturn(quit <-chan struct{}) {
	for w.conn.isRetired(w.node, w.queue.topic) {
		select {
		case <-time.After(w.conn.lookupdPoll / 4):
		case <-quit:
			return
		}
	}
}

// substitute returns a node that is up and from which none of the batch's topics is
// retired, if one is from n.
func (c *cluster) substitute(n *node, batch []*driver.Outgoing) *node {
	if len(c.lookupds) == 0 || !c.retiresAny(n, batch) {
		return nil
	}
	for _, other := range c.members() {
		if other.listing.Load() != nil && !other.down.Load() && !c.retiresAny(other, batch) {
			return other
		}
	}
	return nil
}

func (c *cluster) retiresAny(n *node, batch []*driver.Outgoing) bool {
	for i, m := range batch {
		if (i == 0 || m.To != batch[i-1].To) && c.isRetired(n, m.To.Topic) {
			return true
		}
	}
	return false
}

func (l *listing) has(topic string) bool {
	_, has := l.topics[topic]
	return has
}

func (l *listing) serves(topic string) bool { return l != nil && l.has(topic) && !l.topics[topic] }

// hasRetriesOf may mistake another topic's for this one's. The node is then joined
// when the topic appears there, rather than before.
func (l *listing) hasRetriesOf(topic string) bool {
	const keptOfALongName = 32
	prefix := (topic + ".")[:min(len(topic)+1, keptOfALongName)]
	for name := range l.topics {
		if strings.HasPrefix(name, prefix) && strings.Contains(name, driver.Marker+"_retry") {
			return true
		}
	}
	return false
}
