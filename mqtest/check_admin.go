package mqtest

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq"
)

// administered runs a check where the broker lists its topics, and elsewhere wants a refusal.
func administered(run func(*trial, *client)) func(*trial) {
	return func(t *trial) {
		c := t.open()
		if _, err := c.Topics(t.ctx); !errors.Is(err, mq.ErrUnsupported) {
			t.must(err, "Topics")
			run(t, c)
		}
	}
}

func (c *client) awaitStats(topic, what string, holds func(mq.GroupStats) bool) {
	c.t.Helper()
	var stats []mq.GroupStats
	defer func() {
		if c.t.Failed() {
			c.t.Logf("Stats last returned %+v", stats)
		}
	}()
	c.t.until(what, func() bool {
		var err error
		stats, err = c.Stats(c.t.ctx, topic, billing)
		c.t.must(err, "Stats")
		return holds(stats[0])
	})
}

func (c *client) hasTopic(topic string) bool {
	c.t.Helper()
	topics, err := c.Topics(c.t.ctx)
	c.t.must(err, "Topics")
	if i := slices.IndexFunc(topics, func(name string) bool { return strings.Contains(name, "__mq") }); i >= 0 {
		c.t.Errorf("Topics lists the derived %s", topics[i])
	}
	return slices.Contains(topics, topic)
}

func unknownNamesAreNotFound(t *trial, c *client) {
	topic := c.newTopic(billing)
	for range 2 { // the first round must have created nothing
		for _, names := range [][2]string{{topic, "biling"}, {topic + "x", billing}} {
			_, err := c.Stats(t.ctx, names[0], names[1])
			if t.wantError(err, mq.ErrNotFound, "Stats"); err != nil && !strings.Contains(err.Error(), "did you mean") {
				t.Errorf("%v suggests nothing", err)
			}
			_, err = c.Peek(t.ctx, names[0], names[1], 1)
			t.wantError(err, mq.ErrNotFound, "Peek")
			_, err = c.Purge(t.ctx, names[0], names[1])
			t.wantError(err, mq.ErrNotFound, "Purge")
			_, err = c.Redrive(t.ctx, names[0], names[1])
			t.wantError(err, mq.ErrNotFound, "Redrive")
			t.wantError(c.DeleteGroup(t.ctx, names[0], names[1]), mq.ErrNotFound, "DeleteGroup")
		}
		t.wantError(c.DeleteTopic(t.ctx, topic+"x"), mq.ErrNotFound, "DeleteTopic")
	}
	if !c.hasTopic(topic) || c.hasTopic(topic+"x") {
		t.Error("Topics lacks the topic, or has its misspelling")
	}
}

// It peeks more often than it takes to make a message a suspect.
func peekingChangesNothing(t *trial, c *client) {
	topic := c.newTopic(billing)
	ids := c.publish(topic, numbered("order", 8)...)
	c.awaitStats(topic, "all are ready", func(s mq.GroupStats) bool { return s.Ready == 8 })
	for round := range 22 {
		want := []int{3, 8}[min(round, 1)]
		found, err := c.Peek(t.ctx, topic, billing, want)
		t.must(err, "Peek")
		if len(found) != want || !slices.Contains(ids, string(found[0].Body)) {
			t.Fatalf("Peek found %d, want %d", len(found), want)
		}
		t.wantError(found[0].Finish(), mq.ErrLeaseLost, "Finish on what was peeked at")
	}
	var opts []mq.SubscribeOption
	if c.Capabilities().Ordering {
		opts = append(opts, mq.WithOrdering())
	}
	g := c.consume(topic, billing, nil, opts...)
	g.expect(ids...)
	g.expectFirstAttempts()
}

func statsCountMembersAndRetries(t *trial, c *client) {
	g := c.consume(uniqueName(), billing, alwaysFail, retryAfter(time.Hour))
	other := t.open()
	g.join(other, retryAfter(time.Hour))
	g.await(c.publish(g.topic, numbered("order", 5)...)...)
	told := func(got, want int64) bool { return got == want || got == -1 }
	c.awaitStats(g.topic, "the retries wait", func(s mq.GroupStats) bool {
		return s.Ready == 0 && s.OldestAge == 0 && told(s.InFlight, 0) && told(s.Delayed, 5) && told(s.Members, 2)
	})
	t.shutDown(other)
	c.awaitStats(g.topic, "one member is left", func(s mq.GroupStats) bool { return told(s.Members, 1) })
}

func purgeEmptiesOneGroup(t *trial, c *client) {
	topic := c.newTopic(billing, audit)
	ids := c.publish(topic, numbered("order", 30)...)
	c.awaitStats(topic, "all are ready", func(s mq.GroupStats) bool { return s.Ready == 30 && s.OldestAge != 0 })
	if n, err := c.Purge(t.ctx, topic, billing); n != 30 || err != nil {
		t.Fatalf("Purge returned %d and %v, want 30", n, err)
	}
	later := c.publish(topic, message("later"))
	c.consume(topic, billing, nil).expect(later...)
	c.consume(topic, audit, nil).expect(append(ids, later...)...)
}

func deletingLeavesNothing(t *trial, c *client) {
	other := c.consume(uniqueName(), audit, nil)
	g, ids := c.bury(other.topic, 3)
	ids = append(ids, c.publish(g.topic, message("waiting"))...)
	t.wantError(c.DeleteTopic(t.ctx, g.topic), mq.ErrInvalid, "DeleteTopic under a member")
	t.must(c.DeleteGroup(t.ctx, g.topic, billing), "DeleteGroup")
	_, err := c.Stats(t.ctx, g.topic, billing)
	t.wantError(err, mq.ErrNotFound, "Stats of a deleted group")
	other.expect(ids...)

	again := c.consume(g.topic, billing, nil)
	if !t.Limits.NewGroupReplays {
		again.expect()
	}
	c.expectDeadLetters(g.topic)
	t.shutDown(again.sub)
	t.shutDown(other.sub)
	t.must(c.DeleteTopic(t.ctx, g.topic), "DeleteTopic")
	t.until("the topic is gone", func() bool { return !c.hasTopic(g.topic) })
	fresh := c.consume(g.topic, billing, nil)
	fresh.expect(c.publish(g.topic, message("anew"))...)
}

func discardAndEditTakeWhatIsChosen(t *trial) {
	c, began := t.open(), time.Now()
	g, ids := c.bury(uniqueName(), 6)
	n, err := c.Discard(t.ctx, g.topic, billing, mq.RedriveIf(func(d *mq.Delivery) bool {
		return d.ID < ids[2] && d.DeadLetter.At.After(began)
	}))
	if n != 2 || err != nil {
		t.Fatalf("Discard returned %d and %v, want 2", n, err)
	}
	_, err = c.Redrive(t.ctx, g.topic, billing, mq.RedriveEdit(func(*mq.Message) error { return errDeclined }))
	t.wantError(err, errDeclined, "a redrive whose edit fails")
	c.expectRedriven(g.topic, 1, mq.RedriveIDs(ids[2]), mq.RedriveEdit(func(m *mq.Message) error {
		m.Body, m.Headers["mended"] = []byte("mended"), "yes"
		return nil
	}))
	c.expectDeadLetters(g.topic, ids[3:]...)
	mended := c.consume(g.topic, billing, nil).expectAttempts(ids[2], 1)[0]
	t.expectSame(mended.Message, mq.Message{ID: ids[2], Body: []byte("mended"), Headers: map[string]string{"mended": "yes"}}, "the edited message")
}
