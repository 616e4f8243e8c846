package mqtest

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mqtest/internal/tap"
)

func alwaysFail(context.Context, *mq.Delivery) error { return errDeclined }

// upTo returns 1, 2 and so on to n.
func upTo(n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = i + 1
	}
	return numbers
}

func failureComesBackToItsGroup(t *trial) {
	const delay = 400 * time.Millisecond
	c := t.open()
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		switch {
		case d.Attempts == 3:
			return nil
		case d.ID == "panic":
			panic("out of paper")
		default:
			return errDeclined
		}
	}, mq.WithRetryDelay(func(attempts int) time.Duration { return time.Duration(attempts) * delay }))
	other := c.consume(g.topic, audit, nil)

	ids := c.publish(g.topic, message("error"), message("panic"))
	for _, id := range ids {
		tries := g.expectAttempts(id, 1, 2, 3)
		t.notBefore(tries[1], tries[0].at.Add(delay))
		t.notBefore(tries[2], tries[1].at.Add(2*delay))
	}
	g.expect(slices.Repeat(ids, 3)...)
	other.expect(ids...)
}

// There is one handler and a window of one, so a retry that waited in either
// would stop the rest.
func othersFlowPastARetry(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		if strings.HasPrefix(d.ID, "bad") {
			return errDeclined
		}
		return nil
	}, mq.WithConcurrency(1), mq.WithMaxInFlight(1), retryAfter(time.Hour))

	bad := c.publish(g.topic, numbered("bad", 20)...)
	g.await(bad...)
	good := c.publish(g.topic, numbered("good", 20)...)
	g.expect(slices.Concat(bad, good)...)
}

func everyResponseIsHonoured(t *trial) {
	const delay = 300 * time.Millisecond
	cases := map[string]struct {
		respond  func(d *mq.Delivery) error // at the first delivery
		attempts []int
		dead     bool
	}{
		"Finish":     {func(d *mq.Delivery) error { return errors.Join(d.Finish(), errDeclined) }, []int{1}, false},
		"Requeue":    {func(d *mq.Delivery) error { return d.Requeue(2 * delay) }, []int{1, 2}, false},
		"Default":    {func(d *mq.Delivery) error { return d.Requeue(mq.DefaultDelay) }, []int{1, 2}, false},
		"NoBackoff":  {func(d *mq.Delivery) error { return d.RequeueWithoutBackoff(2 * delay) }, []int{1, 2}, false},
		"Reject":     {func(d *mq.Delivery) error { return d.Reject(errDeclined) }, []int{1}, true},
		"RetryAfter": {func(*mq.Delivery) error { return mq.RetryAfter(2*delay, errDeclined) }, []int{1, 2}, false},
		"Snooze":     {func(*mq.Delivery) error { return mq.Snooze(2 * delay) }, []int{1, 1}, false},
		"Permanent":  {func(*mq.Delivery) error { return mq.Permanent(errDeclined) }, []int{1}, true},
	}
	c := t.open()
	var seen sync.Map
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		if _, again := seen.LoadOrStore(d.ID, true); again {
			return nil
		}
		return cases[d.ID].respond(d)
	}, retryAfter(delay))
	dead := c.consumeDead(g)

	var deliveries, deadLetters []string
	for id, want := range cases {
		c.publish(g.topic, message(id))
		deliveries = append(deliveries, slices.Repeat([]string{id}, len(want.attempts))...)
		if want.dead {
			deadLetters = append(deadLetters, id)
		}
	}
	for id, want := range cases {
		switch tries := g.expectAttempts(id, want.attempts...); {
		case id == "Default":
			t.notBefore(tries[1], tries[0].at.Add(delay))
		case len(tries) > 1:
			t.notBefore(tries[1], tries[0].at.Add(2*delay))
		}
	}
	g.expect(deliveries...)
	dead.await(deadLetters...)
	dead.expectNoMoreThan(deadLetters...)
}

func lastAttemptIsDeadLettered(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, alwaysFail, mq.WithMaxAttempts(3), retryAfter(0))
	c.publish(g.topic, message("order"))
	tries := g.expectAttempts("order", 1, 2, 3)
	if tries[0].maxAttempts != 3 {
		t.Errorf("MaxAttempts is %d, want 3", tries[0].maxAttempts)
	}

	// Nobody was reading dead letters when it became one.
	t.shutDown(g.sub)
	letter := c.consumeDead(g).expectAttempts("order", 1)[0]
	want := mq.DeadLetter{Topic: g.topic, Group: billing, Error: errDeclined.Error(), Attempts: 3}
	if got := letter.deadLetter; got == nil || got.Topic != want.Topic || got.Group != want.Group || got.Error != want.Error || got.Attempts != want.Attempts {
		t.Errorf("DeadLetter is %+v, want %+v", got, want)
	}
	if !letter.timestamp.Equal(tries[0].timestamp) {
		t.Errorf("Timestamp changed from %v to %v", tries[0].timestamp, letter.timestamp)
	}
	g.join(c)
	g.expect("order", "order", "order")
}

func deadLetterReadersShareOneQueue(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, alwaysFail, mq.WithMaxAttempts(1))
	readers := t.newGroup(mq.DeadLetterTopic(g.topic, billing), "operators", nil)
	readers.join(c)
	readers.name = "auditors"
	readers.join(t.open())

	ids := c.publish(g.topic, numbered("order", 50)...)
	readers.await(ids...)
	readers.await(c.publish(g.topic, message("last"))...)
	readers.expectNoMoreThan(append(ids, "last")...)
}

// Stock clients and brokers drop a message after 5, 16 or 20 deliveries.
func noHiddenLimitOnRetries(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		if d.Attempts <= 25 {
			return errDeclined
		}
		return nil
	}, mq.WithMaxAttempts(30), retryAfter(0))
	c.publish(g.topic, message("order"))
	g.expectAttempts("order", upTo(26)...)
}

// Each retry takes the same way through the broker, which may look like a cycle.
func retriesDoNotGrowAMessage(t *trial) {
	var mu sync.Mutex
	sizes := map[int]int{} // by attempts used
	c := t.openTapped(tap.Hooks{Deliver: func(batch []driver.Delivery) []driver.Delivery {
		mu.Lock()
		defer mu.Unlock()
		for _, d := range batch {
			sizes[d.Attempts] = d.Size()
		}
		return batch
	}})
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		if d.Attempts <= 10 {
			return errDeclined
		}
		return nil
	}, retryAfter(200*time.Millisecond))
	c.publish(g.topic, message("order"))
	g.expectAttempts("order", upTo(11)...)

	mu.Lock()
	defer mu.Unlock()
	if sizes[10] > sizes[1]+8 { // a counter may gain a digit
		t.Errorf("the message grew from %d bytes at its first retry to %d at its tenth", sizes[1], sizes[10])
	}
}

func isCopy(msg *driver.Outgoing) bool { return msg.To.Group != "" }

// failedCopies has a member keep failing two messages, whose retry and dead letter the
// broker refuses for as long as refuse is set.
func (t *trial) failedCopies(refuse *atomic.Bool, base driver.Driver) *group {
	t.Helper()
	var refusals atomic.Int64
	refuse.Store(true)
	c := t.openOn(tap.Driver(base, refusing(func(msg *driver.Outgoing) bool {
		return isCopy(msg) && refuse.Load() && refusals.Add(1) > 0
	})), t.shortLease()...)
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		if d.ID == "dead" {
			return mq.Permanent(errDeclined)
		}
		return errDeclined
	}, retryAfter(0))
	c.publish(g.topic, message("retried"), message("dead"))
	g.await("retried", "dead")
	t.until("the copies have been tried again", func() bool { return refusals.Load() >= 4 })
	t.until("the failure is logged", func() bool { return c.log.mentions(mq.ErrRejected.Error()) })
	return g
}

func failedCopyIsTriedAgain(t *trial) {
	var refuse atomic.Bool
	g := t.failedCopies(&refuse, t.Driver)
	refuse.Store(false)
	g.client.consumeDead(g).await("retried", "dead")
}

func failedCopyKeepsTheOriginal(t *trial) {
	g := t.failedCopies(new(atomic.Bool), t.faultyDriver())
	g.client.vanish()
	heir := t.open().consume(g.topic, billing, nil)
	heir.await("retried", "dead")
	heir.expectFirstAttempts()
}
