package rabbit_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/mq/mq"
)

func TestPurgeAndDeleteNeedNoPlugin(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c, operator := open(t, url), dialStock(t, url)
	messages, _ := numbered(5)
	publish(t, c, topic, messages[:2]...) // to the backlog
	must(t, c.EnsureGroup(t.Context(), topic, "g"))
	publish(t, c, topic, messages[2:]...)
	if n, err := c.Purge(t.Context(), topic, "g"); n != len(messages) || err != nil {
		t.Errorf("Purge returned %d and %v, want %d", n, err, len(messages))
	}
	_, err := c.Purge(t.Context(), topic, "other")
	expectError(t, err, mq.ErrNotFound, "other")
	_, err = c.Topics(t.Context())
	expectError(t, err, mq.ErrUnsupported, "management=")

	member := open(t, url)
	subscribe(t, member, topic, "g", nil, mq.WithOrdering())
	expectError(t, c.DeleteGroup(t.Context(), topic, "g"), mq.ErrInvalid, "1 connected")
	must(t, member.Close())
	until(t, "the group is deleted", func() bool { return c.DeleteGroup(t.Context(), topic, "g") == nil })
	if operator.ready(topic+":g") != -1 || operator.ready("mq/baton/"+topic+":g") != -1 {
		t.Error("a queue is left")
	}
	subscribe(t, c, topic, "g", nil) // in the other mode
}

func (s server) management(t *testing.T) {
	_, url := s.vhost(t)
	c, finish := open(t, url+"?management="+s.ManagementAddr), make(chan struct{})
	must(t, c.EnsureGroup(t.Context(), "amq.orders", "idle"))
	member := open(t, url)
	subscribe(t, member, "amq.orders", "busy", func(*mq.Delivery) error { <-finish; return nil })
	publish(t, c, "amq.orders", make([]mq.Message, 3)...)
	if topics, err := c.Topics(t.Context()); err != nil || !slices.Equal(topics, []string{"amq.orders"}) {
		t.Errorf("Topics returned %q and %v", topics, err)
	}
	until(t, "Stats has both groups", func() bool {
		stats, err := c.Stats(t.Context(), "amq.orders")
		must(t, err)
		slices.SortFunc(stats, func(a, b mq.GroupStats) int { return strings.Compare(a.Group, b.Group) })
		return len(stats) == 2 && stats[0].InFlight == 3 && stats[0].Members == 1 && stats[1].Ready == 3 && stats[1].Members == 0
	})
	expectError(t, c.DeleteTopic(t.Context(), "amq.orders"), mq.ErrInvalid, "busy")
	expectError(t, c.DeleteTopic(t.Context(), "amq.order"), mq.ErrNotFound, "did you mean")
	close(finish)
	must(t, member.Close())
	until(t, "the topic is deleted", func() bool { return c.DeleteTopic(t.Context(), "amq.orders") == nil })
	if topics, err := c.Topics(t.Context()); err != nil || len(topics) > 0 || dialStock(t, url).ready("mq/backlog/mq/topic/amq.orders") != -1 {
		t.Errorf("the topics %q are left, or a backlog: %v", topics, err)
	}
}
