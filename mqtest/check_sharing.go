package mqtest

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

var sharingChecks = []check{
	{"22_PausedMemberKeepsNoShare", pausedMemberKeepsNoShare},
	{"22_ReleaseReachesAnotherMember", releaseReachesAnotherMember},
	{"22_SlowJobsReachEveryMember", slowJobsReachEveryMember},
	{"22_MoreMembersThanSources", moreMembersThanSources},
	{"22_WaitingJobsReachLatecomers", waitingJobsReachLatecomers},
	{"21_BusyKeyHoldsUpNoOther", ordered(busyKeyHoldsUpNoOther)},
	{"11_MembersMayHaveDifferentTimeouts", membersMayHaveDifferentTimeouts},
}

func pausedMemberKeepsNoShare(t *trial) {
	c := t.open()
	paused := c.consume(uniqueName(), billing, nil)
	paused.catchUp(mq.Message{})
	paused.sub.Pause()
	peer := t.open().consume(paused.topic, billing, nil)
	peer.expect(c.publish(peer.topic, numbered("order", 200)...)...)
	paused.expectNoMoreThan()
}

func releaseReachesAnotherMember(t *trial) {
	c, conn := t.openBare()
	topic := c.newTopic(billing)
	c.publish(topic, message("order"))
	m := t.joinBare(conn, topic, 1)
	d := next(t, m.deliveries, "the message")
	m.SetWindow(0)
	m.Release([]driver.Receipt{d.Receipt})
	t.open().consume(topic, billing, nil).expectAttempts("order", 1)
	t.must(m.Close(t.ctx), "Receiver.Close")
}

// The jobs come in one batch, and none ends until every member has started one.
func slowJobsReachEveryMember(t *trial) {
	c, release := t.open(), make(chan struct{})
	topic, members := c.newTopic(billing), make([]*group, 4)
	if t.Limits.OneSource {
		members = members[:1]
	}
	for i := range members {
		members[i] = t.open().consume(topic, billing, func(ctx context.Context, _ *mq.Delivery) error {
			return t.hold(ctx, release)
		}, mq.WithConcurrency(1))
	}
	// Where members divide the sources, that takes a moment, and a running job would hold it up.
	t.until("every member has its share", func() bool {
		markers := numbered(markerPrefix+uniqueName(), markerCount)
		for i := range markers {
			markers[i].Key = markers[i].ID
		}
		ids := c.publish(topic, markers...)
		got := func(g *group) (n int) {
			for _, id := range ids {
				n += g.count(id)
			}
			return n
		}
		t.until("the markers have come", func() bool { return sum(members, got) >= len(ids) })
		return !slices.ContainsFunc(members, func(g *group) bool { return got(g) == 0 })
	})
	time.Sleep(4 * time.Second) // the windows that the markers widened shrink again

	ids := c.publish(topic, numbered("job", 16)...)
	for _, g := range members {
		g.awaitTotal(1)
	}
	close(release)
	t.until("all are done", func() bool { return sum(members, (*group).total) >= len(ids) })
	if n := sum(members, (*group).total); n != len(ids) {
		t.Errorf("%d jobs ran, want %d", n, len(ids))
	}
}

// The jobs have one key, so a broker with several sources puts them all in one.
func moreMembersThanSources(t *trial) { shareJobs(t, 10, 0) }

func waitingJobsReachLatecomers(t *trial) { shareJobs(t, 1, 3) }

// shareJobs has members of one handler join before and after a batch. No job ends until
// each of them has started one.
func shareJobs(t *trial, early, late int) {
	if t.facts.SharesBySource {
		t.Skip("members share by source")
	}
	c, release := t.open(), make(chan struct{})
	topic := c.newTopic(billing)
	var members []*group
	join := func(n int) {
		for range n {
			members = append(members, t.open().consume(topic, billing, func(ctx context.Context, _ *mq.Delivery) error {
				return t.hold(ctx, release)
			}, mq.WithConcurrency(1)))
		}
	}
	join(early)
	ids := c.publish(topic, keyed("tenant", numbered("job", 4*(early+late)))...)
	members[0].awaitTotal(1)
	join(late)
	for _, g := range members {
		g.awaitTotal(1)
	}
	close(release)
	t.until("all are done", func() bool { return sum(members, (*group).total) >= len(ids) })
	for _, id := range ids {
		if n := sum(members, func(g *group) int { return g.count(id) }); n != 1 {
			t.Errorf("%s ran %d times", id, n)
		}
	}
}

func sum(groups []*group, count func(*group) int) (n int) {
	for _, g := range groups {
		n += count(g)
	}
	return n
}

// Some of the other keys share the busy one's queue, on any broker.
func busyKeyHoldsUpNoOther(t *trial) {
	c, release := t.open(), make(chan struct{})
	g := c.consume(uniqueName(), billing, func(ctx context.Context, d *mq.Delivery) error {
		if strings.HasPrefix(d.ID, "busy") {
			return t.hold(ctx, release)
		}
		return nil
	}, mq.WithOrdering())
	ids := c.publish(g.topic, keyed("busy", numbered("busy", 400))...)
	g.expect(ids[0])
	close(release)
	g.expect(ids...)
	for i, a := range g.all() {
		if a.ID != ids[i] {
			t.Fatalf("%s came in the place of %s", a.ID, ids[i])
		}
	}
}

// On some brokers the timeout belongs to the group, and the last member to come sets it.
func membersMayHaveDifferentTimeouts(t *trial) {
	short := max(t.MessageTimeout, time.Second)
	c, release := t.open(), make(chan struct{})
	g := c.consume(uniqueName(), billing, func(ctx context.Context, _ *mq.Delivery) error { return t.hold(ctx, release) })
	g.await(c.publish(g.topic, message("slow"))...)

	hasty := t.newClient()
	err := hasty.connect(t.Driver, t.URL, mq.WithMessageTimeout(short))
	if errors.Is(err, mq.ErrUnsupported) || errors.Is(err, mq.ErrInvalid) {
		close(release) // this broker takes no such timeout
		return
	}
	t.must(err, "Open")
	g.join(hasty)
	time.Sleep(2*short + moment)
	close(release)
	g.expect("slow")
}
