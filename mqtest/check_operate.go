package mqtest

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/mq/mq"
)

var operateChecks = []check{
	{"09_RedriveReturnsToOneGroup", redriveReturnsToOneGroup},
	{"RedriveTakesChosenIDs", redriveTakesChosenIDs},
	{"RedriveEndsThoughMessagesFailAgain", redriveEndsThoughMessagesFailAgain},
	{"ListingConsumesNothing", listingConsumesNothing},
	{"FailedReaderHidesNoDeadLetter", failedReaderHidesNoDeadLetter},
	{"DiscardAndEditTakeWhatIsChosen", discardAndEditTakeWhatIsChosen},
	{"24_UnknownNamesAreNotFound", administered(unknownNamesAreNotFound)},
	{"24_PeekingChangesNothing", administered(peekingChangesNothing)},
	{"24_StatsCountMembersAndRetries", administered(statsCountMembersAndRetries)},
	{"PurgeEmptiesOneGroup", administered(purgeEmptiesOneGroup)},
	{"DeletingLeavesNothing", administered(deletingLeavesNothing)},
	{"NewGroupStartsAtATime", newGroupStartsAtATime},
	{"RewindRepeatsFromATime", rewindRepeatsFromATime},
	{"ProvisionMakesGroups", provisionMakesGroups},
	{"StatsCountABacklog", statsCountABacklog},
}

// bury returns a group with no member, and the sorted IDs of its n dead letters.
func (c *client) bury(topic string, n int) (*group, []string) {
	c.t.Helper()
	g := c.consume(topic, billing, alwaysFail, mq.WithMaxAttempts(1))
	ids := c.publish(topic, numbered("order", n)...)
	g.await(ids...)
	c.t.shutDown(g.sub)
	slices.Sort(ids)
	return g, ids
}

func (c *client) expectRedriven(topic string, want int, opts ...mq.RedriveOption) {
	c.t.Helper()
	if n, err := c.Redrive(c.t.ctx, topic, billing, opts...); n != want || err != nil {
		c.t.Fatalf("Redrive returned %d and %v, want %d", n, err, want)
	}
}

func (c *client) expectDeadLetters(topic string, want ...string) {
	c.t.Helper()
	if got := c.deadLetters(topic); !slices.Equal(got, want) {
		c.t.Errorf("%d dead letters, %s; want %d, %s", len(got), some(got), len(want), some(want))
	}
}

func redriveReturnsToOneGroup(t *trial) {
	c := t.open()
	other := c.consume(uniqueName(), audit, nil)
	_, ids := c.bury(other.topic, scaled(1500))

	var progress atomic.Int64
	c.expectRedriven(other.topic, len(ids), mq.RedriveProgress(func(n int) { progress.Store(int64(n)) }))
	if n := progress.Load(); n != int64(len(ids)) {
		t.Errorf("progress ended at %d, want %d", n, len(ids))
	}
	c.expectRedriven(other.topic, 0)

	g := c.consume(other.topic, billing, nil)
	g.expect(ids...)
	g.expectFirstAttempts()
	if a := g.of(ids[0])[0]; a.deadLetter != nil || len(a.Headers) > 0 {
		t.Errorf("a redriven message has DeadLetter %+v and headers %q", a.deadLetter, a.Headers)
	}
	other.expect(ids...)
}

func redriveTakesChosenIDs(t *trial) {
	c := t.open()
	g, ids := c.bury(uniqueName(), 20)
	c.expectRedriven(g.topic, 2, mq.RedriveIDs(ids[0], ids[19], "no such message"))
	c.expectDeadLetters(g.topic, ids[1:19]...)
	c.consume(g.topic, billing, nil).expect(ids[0], ids[19])
}

func redriveEndsThoughMessagesFailAgain(t *trial) {
	c := t.open()
	g, ids := c.bury(uniqueName(), 20)
	g.join(c, mq.WithMaxAttempts(1))
	c.expectRedriven(g.topic, len(ids))
	g.expect(slices.Repeat(ids, 2)...)
	t.shutDown(g.sub)
	c.expectDeadLetters(g.topic, ids...)
}

// There are more dead letters than a listing's first window holds.
func listingConsumesNothing(t *trial) {
	c := t.open()
	g, ids := c.bury(uniqueName(), scaled(1500))
	for d, err := range c.DeadLetters(t.ctx, g.topic, billing) {
		t.must(err, "DeadLetters")
		if d.DeadLetter == nil || d.DeadLetter.Error != errDeclined.Error() || string(d.Body) != d.ID {
			t.Errorf("listed %q with body %q and DeadLetter %+v", d.ID, d.Body, d.DeadLetter)
		}
		t.wantError(d.Finish(), mq.ErrLeaseLost, "Finish on a listed dead letter")
		break
	}
	c.expectDeadLetters(g.topic, ids...)
	c.expectDeadLetters(g.topic, ids...)
}

func failedReaderHidesNoDeadLetter(t *trial) {
	c := t.open()
	g, ids := c.bury(uniqueName(), 3)
	reader := c.consume(mq.DeadLetterTopic(g.topic, billing), audit, alwaysFail, retryAfter(time.Hour))
	reader.await(ids...)
	t.shutDown(reader.sub)
	c.expectDeadLetters(g.topic, ids...)
}

// The other group makes sure that the topic does not merely keep the messages.
func provisionMakesGroups(t *trial) {
	c := t.open()
	other := c.consume(uniqueName(), audit, nil)
	needs := mq.Needs{Publish: []string{other.topic}, Subscribe: []mq.SubscriptionNeeds{{Topic: other.topic, Group: billing}}}
	if plan, err := c.Plan(t.ctx, needs); len(plan) == 0 || err != nil {
		t.Errorf("Plan returned %v and %v", plan, err)
	}
	t.must(c.Provision(t.ctx, needs), "Provision")
	ids := c.publish(other.topic, numbered("order", 20)...)
	other.await(ids...)
	t.must(c.Provision(t.ctx, needs), "a second Provision")
	c.consume(other.topic, billing, nil).expect(ids...)
}

func statsCountABacklog(t *trial) {
	c := t.open()
	topic := c.newTopic(billing, audit)
	if !c.Capabilities().Stats {
		_, err := c.Stats(t.ctx, topic, billing)
		t.wantError(err, mq.ErrUnsupported, "Stats")
		return
	}
	awaitStats := func(group string, ready, dead int64) {
		t.Helper()
		var stats []mq.GroupStats
		defer func() {
			if t.Failed() {
				t.Logf("Stats last returned %+v, want %d ready and %d dead", stats, ready, dead)
			}
		}()
		t.until("Stats agree", func() bool {
			var err error
			stats, err = c.Stats(t.ctx, topic, group)
			t.must(err, "Stats")
			return len(stats) == 1 && stats[0].Group == group && stats[0].Ready == ready && stats[0].DeadLetters == dead
		})
	}
	awaitStats(billing, 0, 0)
	c.bury(topic, 30)
	awaitStats(billing, 0, 30)
	awaitStats(audit, 30, 0)
}
