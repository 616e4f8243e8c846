package mqtest

import (
	"context"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mqtest/internal/tap"
)

var consumeChecks = []check{
	{"10_EndlessRedeliveryIsDeadLettered", endlessRedeliveryIsDeadLettered}, // first, as it can wait longest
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
	{"11_LeasesAreRenewed", leasesAreRenewed},
	{"11_HandlerIsCancelledBeforeTheCap", handlerIsCancelledBeforeTheCap},
	{"11_SecondResponseIsAnError", secondResponseIsAnError},
	{"11_StaleResponseSettlesNothing", staleResponseSettlesNothing},
	{"12_ShutdownLetsHandlersFinish", shutdownLetsHandlersFinish},
	{"12_ShutdownHandsBackUnstarted", shutdownHandsBackUnstarted},
	{"12_TimedOutShutdownKeepsWhatIsFinished", timedOutShutdownKeepsWhatIsFinished},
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

// meteredConn counts the bytes that are read from it.
type meteredConn struct {
	net.Conn
	read *atomic.Int64
}

func (c meteredConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.read.Add(int64(n))
	return n, err
}

// openMetered is openTapped, and also sees what the driver reads and keeps from mq.
func (t *trial) openMetered(hooks tap.Hooks, read *atomic.Int64) *client {
	t.Helper()
	c := t.newClient()
	t.must(c.connect(tap.Driver(t.Driver, hooks), t.URL, mq.WithDialer(func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := c.net.Dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return meteredConn{conn, read}, nil
	})), "Open")
	return c
}

// A stuck member takes no more than its share of a backlog, and a second one in
// the same process works beside it.
func limitsHoldOverABacklog(t *trial) {
	const concurrency, window, backlog, size = 4, 16, 10_000, 512
	publisher := t.open()
	topic := publisher.newTopic(billing)
	msgs, body := numbered("order", scaled(backlog)), noise(size)
	for i := range msgs {
		msgs[i].Body = body
	}
	ids := publisher.publish(topic, msgs...)

	var held, running gauge
	var read atomic.Int64
	release, limp := make(chan struct{}), make(chan struct{})
	slow := t.openMetered(holding(&held), &read).consume(topic, billing, func(ctx context.Context, _ *mq.Delivery) error {
		running.add(1)
		defer running.add(-1)
		select {
		case <-limp:
		case <-release:
		case <-t.ctx.Done():
		}
		select {
		case <-time.After(moment):
		case <-release:
		}
		return context.Cause(ctx)
	}, mq.WithConcurrency(concurrency), mq.WithMaxInFlight(window))
	slow.awaitTotal(concurrency)
	// Once there is another member, this one may read messages to pass them on.
	if time.Sleep(3 * moment); read.Load() > backlog*size/2 {
		t.Errorf("a member that had started %d messages of %d bytes read %d bytes", slow.total(), size, read.Load())
	}

	quick := t.open().consume(topic, billing, nil)
	share := len(ids) / 2
	if t.facts.SharesBySource { // there, each member has queues, which move only when their handlers end
		share = len(ids) / 10
		close(limp)
	}
	// A driver with several sources may exceed the window by a small factor.
	overfull := func() bool { return held.peak.Load() > 4*window }
	if !t.Limits.OneSource {
		t.until("the second member is well under way", func() bool { return overfull() || quick.total() > share })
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
