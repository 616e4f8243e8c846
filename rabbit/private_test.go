package rabbit_test

import (
	"testing"

	"github.com/mq/mq"
)

func TestBroadcastKeepsItsOrder(t *testing.T) {
	c, topic := open(t, sharedURL(t)), uniqueName()
	attempts := subscribe(t, c, topic, "g", nil, mq.WithBroadcast(), mq.WithConcurrency(1))
	messages, ids := numbered(500)
	publish(t, c, topic, messages...)
	expectIDs(t, attempts, ids...)
}

func TestWatchFollowsATopicsFirstGroup(t *testing.T) {
	c, topic := open(t, sharedURL(t)), uniqueName()
	watched := subscribe(t, c, topic, "tool", nil, mq.WithBroadcast(), mq.AsGuest())
	publish(t, c, topic, mq.Message{ID: "before"})
	expectIDs(t, watched, "before")
	expectIDs(t, subscribe(t, c, topic, "g", nil), "before")
	until(t, "the watch sees what the group gets", func() bool {
		publish(t, c, topic, mq.Message{ID: "after"})
		return len(watched) > 0
	})
}

func TestWatchIsRefusedWhereGroupsAreUnknown(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url)
	must(t, c.EnsureGroup(t.Context(), topic, "g"))
	must(t, dialStock(t, url).ExchangeDelete("mq/groups/"+topic, false, false))
	_, err := c.Subscribe(t.Context(), topic, "tool", mq.HandlerFunc(nop), mq.WithBroadcast(), mq.AsGuest())
	expectError(t, err, mq.ErrUnsupported, "EnsureGroup")
}
