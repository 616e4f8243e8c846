package nsq

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// nsqd keeps what is published to a topic with no channel, and deletes an ephemeral
// topic only when its last channel goes. So whoever publishes to a topic that has no
// groups sweeps it soon after: it makes an ephemeral channel there, and leaves.
const (
	sweepPeriod = 2 * time.Second
	// sweepTime is how long a lasting topic gets to pour out what it has kept.
	sweepTime = 100 * time.Millisecond
)

// labels is what a publisher knows of the topics that have no groups.
type labels struct {
	mu      sync.RWMutex
	unswept map[endpoint]bool // nil unless a sweep is to come
	denied  map[string]bool   // the topics whose labels or spare this account may not publish to
}

// routeTo is [settings.topicFor], but gives an account without labels the whole topic.
func (c *cluster) routeTo(to driver.Address) string {
	if to.Group != "" {
		c.labels.mu.RLock()
		defer c.labels.mu.RUnlock()
		if c.labels.denied[to.Topic] {
			return to.Topic
		}
	}
	return c.topicFor(to)
}

// spareOf returns a dead-letter group's second topic, unless this account is denied it.
func (c *cluster) spareOf(group driver.Address) string {
	c.labels.mu.RLock()
	defer c.labels.mu.RUnlock()
	if c.labels.denied[group.Topic] {
		return group.Topic
	}
	return backlogTopic(group.Topic)
}

func (l *labels) deny(topic string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.denied == nil {
		l.denied = map[string]bool{}
	}
	l.denied[topic] = true
}

func (c *cluster) sweepSoon(n *node, topic string) {
	c.labels.mu.Lock()
	defer c.labels.mu.Unlock()
	if c.labels.unswept == nil {
		c.labels.unswept = map[endpoint]bool{}
		c.tasks.Go(func() { c.sweep(c.tasks.Context()) })
	}
	c.labels.unswept[endpoint{n, queue{topic, sweepChannel}}] = true
}

func (c *cluster) sweep(ctx context.Context) {
	if driverkit.Sleep(ctx, sweepPeriod) != nil {
		return
	}
	c.labels.mu.Lock()
	unswept := slices.Collect(maps.Keys(c.labels.unswept))
	c.labels.unswept = nil
	c.labels.mu.Unlock()

	err := driverkit.Each(unswept, func(_ int, e endpoint) error {
		socket, err := e.node.subscribe(ctx, c.login(), e.queue)
		if err != nil {
			return err
		}
		defer socket.Close()
		if isEphemeral(e.queue.topic) {
			return nil
		}
		return driverkit.Sleep(ctx, sweepTime)
	})
	if err != nil && ctx.Err() == nil {
		c.Logger.Debug("mq: messages that nobody receives are left for the next sweep", "error", err)
	}
}

// Addressable reports whether messages to the receiver's label reach it.
func (r *receiver) Addressable() bool { return !r.denied.Load() }
