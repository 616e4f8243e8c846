package mqtest

import (
	"errors"
	"slices"

	"github.com/mq/mq"
)

// guestChecks hold broadcast subscribers and tools to leaving groups what is theirs.
var guestChecks = []check{
	{"7_BroadcastSparesABacklog", broadcastSparesABacklog},
	{"7_TopicKeepsMessagesOnceABroadcastHasLeft", topicKeepsMessagesOnceABroadcastHasLeft},
	{"7_WatchSparesATopicWithNoGroup", watchSparesATopicWithNoGroup},
	{"WatchTakesNothingFromAGroup", watchTakesNothingFromAGroup},
	{"GuestFixesNoMode", ordered(guestFixesNoMode)},
	{"MoveFixesNoMode", ordered(moveFixesNoMode)},
	{"ProvisionFixesOnlyAnOrderedMode", ordered(provisionFixesOnlyAnOrderedMode)},
}

// listen returns a broadcast subscriber, or nil if the broker refuses to have one.
func (c *client) listen(topic string, opts ...mq.SubscribeOption) *group {
	c.t.Helper()
	g := c.t.newGroup(topic, audit, nil)
	sub, err := c.Subscribe(c.t.ctx, topic, audit, g, append(opts, mq.WithBroadcast())...)
	if errors.Is(err, mq.ErrUnsupported) {
		return nil
	}
	c.t.must(err, "Subscribe")
	g.client, g.sub = c, sub
	return g
}

func broadcastSparesABacklog(t *trial) {
	c, topic := t.open(), uniqueName()
	backlog := c.publish(topic, numbered("waiting", 200)...)
	if listener := t.open().listen(topic); listener != nil {
		listener.await(c.publish(topic, message("live"))...)
		t.shutDown(listener.sub)
	}
	c.consume(topic, billing, nil).await(backlog...)
}

// The broker may be slow to notice that the subscriber has gone, so this takes a few tries.
func topicKeepsMessagesOnceABroadcastHasLeft(t *trial) {
	c := t.open()
	for range 3 {
		listener := c.consume(uniqueName(), audit, nil, mq.WithBroadcast())
		listener.await(c.publish(listener.topic, message("live"))...)
		t.shutDown(listener.sub)
		after := c.publish(listener.topic, numbered("after", 20)...)
		c.consume(listener.topic, billing, nil).await(after...)
	}
}

func watchSparesATopicWithNoGroup(t *trial) {
	c, topic := t.open(), uniqueName()
	watcher := t.open().listen(topic, mq.AsGuest())
	during := c.publish(topic, numbered("during", 20)...)
	if watcher != nil {
		watcher.await(during...)
		t.shutDown(watcher.sub)
	}
	c.consume(topic, billing, nil).expect(during...)
}

func watchTakesNothingFromAGroup(t *trial) {
	c := t.open()
	topic := c.newTopic(billing)
	before := c.publish(topic, numbered("before", 20)...)
	watcher := t.open().consume(topic, audit, nil, mq.WithBroadcast(), mq.AsGuest())
	during := c.publish(topic, numbered("during", 20)...)
	watcher.await(during...)
	t.shutDown(watcher.sub)
	c.consume(topic, billing, nil).expect(slices.Concat(before, during)...)
}

func guestFixesNoMode(t *trial) {
	c := t.open()
	for _, mode := range [][]mq.SubscribeOption{{mq.WithOrdering()}, nil} {
		g := t.newGroup(c.newTopic(billing), billing, nil)
		// The second guest finds the mode fixed, and follows it.
		for i, opts := range [][]mq.SubscribeOption{{mq.AsGuest()}, mode, {mq.AsGuest()}} {
			sub := g.join(c, opts...)
			g.await(c.publish(g.topic, numbered("order", 3)[i])...)
			t.shutDown(sub)
		}
	}
}

func moveFixesNoMode(t *trial) {
	c := t.open()
	topic := c.newTopic(billing)
	ids := c.publish(topic, message("order"))
	// The destination is the same group, so neither end may fix it.
	moved, err := c.Move(t.ctx, t.open().Client, topic, billing)
	t.must(err, "Move")
	if moved != 1 {
		t.Errorf("moved %d messages, want 1", moved)
	}
	c.consume(topic, billing, nil, mq.WithOrdering()).await(ids...)
}

func provisionFixesOnlyAnOrderedMode(t *trial) {
	c, topic := t.open(), uniqueName()
	t.must(c.Provision(t.ctx, mq.Needs{Publish: []string{topic}, Subscribe: []mq.SubscriptionNeeds{
		{Topic: topic, Group: billing, Options: []mq.SubscribeOption{mq.WithOrdering()}},
		{Topic: topic, Group: audit},
	}}), "Provision")
	ids := c.publish(topic, message("order"))

	_, err := t.open().Subscribe(t.ctx, topic, billing, t.newGroup(topic, billing, nil))
	t.wantError(err, mq.ErrInvalid, "an unordered Subscribe to a group that was provisioned as ordered")
	for _, name := range []string{billing, audit} {
		c.consume(topic, name, nil, mq.WithOrdering()).await(ids...)
	}
}
