package mqtest

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

var groupChecks = []check{
	{"06_BadNamesAreRefused", badNamesAreRefused},
	{"06_SimilarNamesShareNothing", similarNamesShareNothing},
	{"07_EveryGroupGetsEveryMessage", everyGroupGetsEveryMessage},
	{"07_MembersShareMessages", membersShareMessages},
	{"07_OfflineGroupCatchesUp", offlineGroupCatchesUp},
	{"07_TopicWithoutGroupsKeepsMessages", topicWithoutGroupsKeepsMessages},
	{"07_LateGroupSkipsHistory", lateGroupSkipsHistory},
	{"07_ClientsAreIndependent", clientsAreIndependent},
}

func badNamesAreRefused(t *trial) {
	c := t.open()
	topic := uniqueName()
	for _, name := range []string{"", strings.Repeat("n", driver.MaxNameLength+1), "two words", "a/b", "a#ephemeral", "%RETRY%a", "é", "a\n", "a*"} {
		what := fmt.Sprintf("%q as a name", name)
		t.wantError(c.publishing(name, message("order"))(t.ctx), mq.ErrInvalid, "Publish with "+what)
		for _, address := range [][2]string{{name, billing}, {topic, name}} {
			t.wantError(c.EnsureGroup(t.ctx, address[0], address[1]), mq.ErrInvalid, "EnsureGroup with "+what)
			t.wantError(c.trySubscribe(address[0], address[1]), mq.ErrInvalid, "Subscribe with "+what)
		}
	}
}

// trySubscribe returns the error of a Subscribe that is meant to fail.
func (c *client) trySubscribe(topic, group string, opts ...mq.SubscribeOption) error {
	_, err := c.Subscribe(c.t.ctx, topic, group, c.t.newGroup(topic, group, nil), opts...)
	return err
}

// A careless join, escape, truncation or case fold would confuse some of these,
// or the names derived from them for retries and dead letters.
func similarNamesShareNothing(t *trial) {
	c := t.open()
	stem := "amq." + uniqueName()
	long := stem + strings.Repeat("n", driver.MaxNameLength-len(stem)-1)
	addresses := [][2]string{
		{stem + ".a", "b"},
		{stem, "a.b"},
		{stem, "a_b"},
		{stem + "_a", "b"},
		{stem + ".A", "b"},
		{long + "1", long + "1"},
		{long + "1", long + "2"},
		{long + "2", long + "1"},
	}
	var groups []*group
	for _, address := range addresses {
		groups = append(groups, c.consume(address[0], address[1], failThenReject, retryAfter(0)))
	}
	published := map[string]bool{}
	for _, g := range groups {
		if !published[g.topic] {
			published[g.topic] = true
			c.publish(g.topic, message(g.topic))
		}
	}
	for _, g := range groups {
		g.expect(g.topic, g.topic)
	}
	for _, g := range groups {
		dead := c.consumeDead(g)
		if a := dead.awaitTotal(1)[0]; a.deadLetter == nil || a.deadLetter.Topic != g.topic || a.deadLetter.Group != g.name {
			t.Errorf("topic %s, group %s has the dead letter %+v", g.topic, g.name, a.deadLetter)
		}
		t.shutDown(dead.sub)
		dead.expectNoMoreThan(g.topic)
	}
}

// The topic is new, and is published to the moment that Subscribe has returned.
func everyGroupGetsEveryMessage(t *trial) {
	publisher, consumer := t.open(), t.open()
	topic := uniqueName()
	first := consumer.consume(topic, billing, nil)
	second := consumer.consume(topic, audit, nil)
	ids := publisher.publish(topic, numbered("order", 200)...)
	first.expect(ids...)
	second.expect(ids...)
	first.expectFirstAttempts()
}

func membersShareMessages(t *trial) {
	c := t.open()
	topic := uniqueName()
	one, other := c.consume(topic, billing, pace), t.open().consume(topic, billing, pace)

	var ids []string
	t.until("both members get messages", func() bool {
		ids = append(ids, c.publish(topic, numbered(uniqueName(), 100)...)...)
		t.until("the members have handled all", func() bool { return one.total()+other.total() >= len(ids) })
		return one.total() > 0 && other.total() > 0
	})
	for _, id := range ids {
		if n := one.count(id) + other.count(id); n != 1 {
			t.Fatalf("%s was delivered %d times", id, n)
		}
	}
}

// pace is a handler that takes long enough for others to overlap with it.
func pace(context.Context, *mq.Delivery) error {
	time.Sleep(5 * time.Millisecond)
	return nil
}

func offlineGroupCatchesUp(t *trial) {
	c := t.open()
	online := c.consume(uniqueName(), audit, nil)
	t.must(c.EnsureGroup(t.ctx, online.topic, billing), "EnsureGroup")
	early := c.publish(online.topic, numbered("before-first-member", 50)...)
	online.await(early...)

	// Ensuring it again must not move its place.
	t.must(c.EnsureGroup(t.ctx, online.topic, billing), "EnsureGroup")
	member := t.open()
	g := member.consume(online.topic, billing, nil)
	g.await(early...)
	t.shutDown(member)

	late := c.publish(online.topic, numbered("between-members", 50)...)
	online.await(late...)
	g.join(t.open())
	g.expect(slices.Concat(early, late)...)
}

func topicWithoutGroupsKeepsMessages(t *trial) {
	publisher := t.open()
	topic := uniqueName()
	ids := publisher.publish(topic, append(numbered("order", 50), delayed("delayed", 100*time.Millisecond))...)
	t.shutDown(publisher)
	t.open().consume(topic, billing, nil).expect(ids...)
}

func lateGroupSkipsHistory(t *trial) {
	c := t.open()
	topic := uniqueName()
	history := c.publish(topic, numbered("before-any-group", 20)...)
	first := c.consume(topic, billing, nil)
	history = append(history, c.publish(topic, numbered("history", 50)...)...)
	first.await(history...)

	late := t.open().consume(topic, audit, nil)
	news := c.publish(topic, numbered("news", 50)...)
	if t.Limits.NewGroupReplays {
		late.await(news...)
	} else {
		late.expect(news...)
	}
	first.expect(slices.Concat(history, news)...)
}

func clientsAreIndependent(t *trial) {
	steady := t.open()
	g := steady.consume(uniqueName(), billing, nil)
	var ids []string
	for _, msg := range numbered("order", 3) {
		passing := t.open()
		passing.consume(g.topic, audit, nil)
		ids = append(ids, passing.publish(g.topic, msg)...)
		t.shutDown(passing)
		t.must(steady.Ping(t.ctx), "Ping")
	}
	g.expect(ids...)
}
