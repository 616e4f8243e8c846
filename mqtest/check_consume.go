package mqtest

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mqtest/internal/tap"
)

var consumeChecks = []check{
	{"08_FinishedMessagesStayFinished", finishedMessagesStayFinished},
	{"08_ExactlyOnceAsMembersChange", exactlyOnceAsMembersChange},
	{"08_LimitsHoldOverABacklog", limitsHoldOverABacklog},
	{"09_FailureComesBackToItsGroup", failureComesBackToItsGroup},
	{"09_OthersFlowPastARetry", othersFlowPastARetry},
	{"09_EveryResponseIsHonoured", everyResponseIsHonoured},
	{"09_LastAttemptIsDeadLettered", lastAttemptIsDeadLettered},
	{"09_DeadLetterReadersShareOneQueue", deadLetterReadersShareOneQueue},
	{"09_NoHiddenLimitOnRetries", noHiddenLimitOnRetries},
	{"09_NoHiddenLimitOnReturns", noHiddenLimitOnReturns},
	{"09_RetriesDoNotGrowAMessage", retriesDoNotGrowAMessage},
	{"09_FailedCopyIsTriedAgain", failedCopyIsTriedAgain},
	{"09_FailedCopyKeepsTheOriginal", failedCopyKeepsTheOriginal},
	{"09_NewerFormatIsKept", newerFormatIsKept},
	{"10_TimeoutCostsAnAttempt", timeoutCostsAnAttempt},
	{"10_ShutdownCostsNoAttempt", shutdownCostsNoAttempt},
	{"10_EndlessRedeliveryIsDeadLettered", endlessRedeliveryIsDeadLettered},
	{"11_LeasesAreRenewed", leasesAreRenewed},
	{"11_HandlerIsCancelledBeforeTheCap", handlerIsCancelledBeforeTheCap},
	{"11_SecondResponseIsAnError", secondResponseIsAnError},
	{"11_StaleResponseSettlesNothing", staleResponseSettlesNothing},
	{"12_ShutdownLetsHandlersFinish", shutdownLetsHandlersFinish},
	{"12_ShutdownHandsBackUnstarted", shutdownHandsBackUnstarted},
	{"12_ShutdownAwaitsManualResponses", shutdownAwaitsManualResponses},
	{"12_ClosedClientRefusesCalls", closedClientRefusesCalls},
	{"13_ReconnectsAndSaysSo", reconnectsAndSaysSo},
}

func exactlyOnceAsMembersChange(t *trial) {
	publisher := t.open()
	g := t.newGroup(uniqueName(), billing, pace)
	members := []*client{t.open()}
	g.join(members[0])

	var ids []string
	for _, change := range []string{"join", "join", "leave", "leave", "restart", "join", "leave", "restart"} {
		handled := g.total()
		ids = append(ids, publisher.publish(g.topic, numbered(uniqueName(), 300)...)...)
		g.awaitTotal(handled + 1)
		if change != "join" {
			t.shutDown(members[0])
			members = members[1:]
		}
		if change != "leave" {
			members = append(members, t.open())
			g.join(members[len(members)-1])
		}
	}
	g.expect(ids...)
	g.expectFirstAttempts()
}

// gauge follows a number and its highest value.
type gauge struct{ now, peak atomic.Int64 }

func (g *gauge) add(n int) {
	now := g.now.Add(int64(n))
	for peak := g.peak.Load(); now > peak && !g.peak.CompareAndSwap(peak, now); {
		peak = g.peak.Load()
	}
}

// holding measures the deliveries that mq has been given and has not settled.
func holding(held *gauge) tap.Hooks {
	return tap.Hooks{
		Deliver: func(batch []driver.Delivery) []driver.Delivery { held.add(len(batch)); return batch },
		Ack:     func(r driver.Receiver, receipts []driver.Receipt) { held.add(-len(receipts)); r.Ack(receipts) },
		Release: func(r driver.Receiver, receipts []driver.Receipt) { held.add(-len(receipts)); r.Release(receipts) },
		Defer: func(r driver.Deferrer, receipt driver.Receipt, until time.Time) {
			held.add(-1)
			r.Defer(receipt, until)
		},
	}
}

// A stuck member takes no more than its share of a backlog, and a second one in
// the same process works beside it.
func limitsHoldOverABacklog(t *trial) {
	const concurrency, window = 4, 16
	publisher := t.open()
	topic := publisher.newTopic(billing)
	ids := publisher.publish(topic, numbered("order", scaled(10_000))...)

	var held, running gauge
	release := make(chan struct{})
	slow := t.openTapped(holding(&held)).consume(topic, billing, func(ctx context.Context, _ *mq.Delivery) error {
		running.add(1)
		defer running.add(-1)
		return t.hold(ctx, release)
	}, mq.WithConcurrency(concurrency), mq.WithMaxInFlight(window))
	slow.awaitTotal(concurrency)

	quick := t.open().consume(topic, billing, nil)
	// A driver with several sources may exceed the window by a small factor.
	overfull := func() bool { return held.peak.Load() > 4*window }
	if !t.facts.Log { // there, a queue stays with its member until the handlers end
		t.until("the second member is well under way", func() bool { return overfull() || quick.total() > len(ids)/2 })
	}
	if overfull() {
		t.Errorf("a member with an in-flight limit of %d held %d messages", window, held.peak.Load())
	}
	close(release)
	if !t.reaches(len(ids), func() int { return slow.total() + quick.total() }) {
		t.Fatalf("the members handled %d and %d of %d messages", slow.total(), quick.total(), len(ids))
	}
	if peak := running.peak.Load(); peak != concurrency {
		t.Errorf("%d handlers ran at once, want %d", peak, concurrency)
	}
	for _, id := range ids {
		if n := slow.count(id) + quick.count(id); n != 1 {
			t.Fatalf("%s was delivered %d times", id, n)
		}
	}
}

// One member stands for an old release, which cannot read what a new one stored.
func newerFormatIsKept(t *trial) {
	old := t.openTapped(tap.Hooks{Deliver: func(batch []driver.Delivery) []driver.Delivery {
		for i := range batch {
			if batch[i].ID == "newer" {
				batch[i].Unreadable = driver.ErrUnsupported
			}
		}
		return batch
	}})
	g := old.consume(uniqueName(), billing, nil)
	old.publish(g.topic, message("newer"), message("older"))
	t.until("the message is logged", old.log.complains)
	g.expect("older")
	t.shutDown(old)
	t.open().consume(g.topic, billing, nil).expectAttempts("newer", 1)
}

func plainMessageReachesTheHandler(t *trial) {
	if t.PublishPlain == nil {
		t.Skip("Broker.PublishPlain is not set")
	}
	c := t.open()
	g := c.consume(uniqueName(), billing, failThenReject, retryAfter(0))
	dead := c.consumeDead(g)
	bodies := []string{`{"order":1}`, "\x00", string(noise(1000))}
	for _, body := range bodies {
		t.must(t.PublishPlain(t.ctx, g.topic, []byte(body)), "PublishPlain")
	}

	var ids []string
	for _, letter := range dead.awaitTotal(len(bodies)) {
		i := slices.Index(bodies, string(letter.Body))
		if i < 0 || letter.ID == "" {
			t.Fatalf("a plain message arrived with ID %q and body %.40q", letter.ID, letter.Body)
		}
		bodies = slices.Delete(bodies, i, i+1)
		for _, a := range g.expectAttempts(letter.ID, 1, 2) {
			t.expectSame(a.Message, letter.Message, "a plain message")
		}
		ids = append(ids, letter.ID, letter.ID)
	}
	g.expect(ids...)
}
