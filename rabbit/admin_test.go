package rabbit_test

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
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

// Past 10,000, a scan goes on through a second member, which sends what it passes over to the back.
func TestSlowScansGetThroughManyDeadLetters(t *testing.T) {
	testbroker.Slow(t)
	const letters = 25_000
	c, topic := open(t, sharedURL(t), mq.WithLogger(slog.New(slog.DiscardHandler))), uniqueName()
	_, err := c.Subscribe(t.Context(), topic, "g", mq.HandlerFunc(func(context.Context, *mq.Delivery) error { return mq.Permanent(errDeclined) }))
	must(t, err)
	messages, _ := numbered(letters)
	publish(t, c, topic, messages...)
	until(t, "all are dead", func() bool { return statsOf(t, c, topic, "g").DeadLetters == letters })

	discarded, err := c.Discard(t.Context(), topic, "g", mq.RedriveIf(func(d *mq.Delivery) bool { return strings.HasSuffix(d.ID, "7") }))
	must(t, err)
	listed, lines := map[string]bool{}, 0
	for d, err := range c.DeadLetters(t.Context(), topic, "g") {
		must(t, err)
		listed[d.ID], lines = true, lines+1
	}
	if discarded != letters/10 || len(listed) != letters-discarded || lines != len(listed) {
		t.Errorf("of %d, %d were discarded, and then %d listed in %d lines", letters, discarded, len(listed), lines)
	}
}
