package mqtest

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mqtest/internal/tap"
)

var modeChecks = []check{
	{"20_KeysAreStoredInOrder", ordered(keysAreStoredInOrder)},
	{"20_ResendingKeepsKeysInOrder", ordered(resendingKeepsKeysInOrder)},
	{"OrderHoldsThroughRetries", ordered(orderHoldsThroughRetries)},
	{"OrderHoldsAsMembersChange", ordered(orderHoldsAsMembersChange)},
	{"OrderHoldsThroughReconnects", ordered(orderHoldsThroughReconnects)},
	{"OrderedKeysRunInParallel", ordered(orderedKeysRunInParallel)},
	{"GroupCannotChangeMode", ordered(groupCannotChangeMode)},
	{"BroadcastReachesLiveSubscribers", broadcastReachesLiveSubscribers},
	{"BroadcastRetriesLocally", broadcastRetriesLocally},
	{"BroadcastSurvivesAReconnect", broadcastSurvivesAReconnect},
	{"RequestsGetTheirOwnReplies", requestsGetTheirOwnReplies},
	{"ExpiredMessagesNeverStart", expiredMessagesNeverStart},
	{"TagsMatchExactly", tagsMatchExactly},
	{"PauseStopsIntake", pauseStopsIntake},
	{"BackoffSlowsAFailingSubscription", backoffSlowsAFailingSubscription},
}

func broadcastReachesLiveSubscribers(t *trial) {
	c := t.open()
	steady := c.consume(uniqueName(), billing, nil, mq.WithBroadcast())
	passing := t.open().consume(steady.topic, billing, nil, mq.WithBroadcast())
	both := c.publish(steady.topic, append(numbered("both", 50), delayed("delayed", 100*time.Millisecond))...)
	passing.await(both...)

	t.shutDown(passing.sub)
	missed := c.publish(steady.topic, numbered("missed", 50)...)
	steady.await(missed...)

	passing.join(passing.client, mq.WithBroadcast())
	again := c.publish(steady.topic, numbered("again", 50)...)
	passing.expect(slices.Concat(both, again)...)
	steady.expect(slices.Concat(both, missed, again)...)
}

func broadcastRetriesLocally(t *trial) {
	const delay = 200 * time.Millisecond
	c := t.open()
	failing := c.consume(uniqueName(), billing, alwaysFail, mq.WithBroadcast(), mq.WithMaxAttempts(2), retryAfter(delay))
	healthy := c.consume(failing.topic, billing, nil, mq.WithBroadcast())
	c.publish(failing.topic, message("order"))

	tries := failing.expectAttempts("order", 1, 2)
	t.notBefore(tries[1], tries[0].at.Add(delay))
	failing.expect("order", "order")
	healthy.expect("order")
}

// What is published before the subscriber is back is rightly missed.
func broadcastSurvivesAReconnect(t *trial) {
	publisher, member := t.open(), t.openFaulty()
	g := member.consume(uniqueName(), billing, nil, mq.WithBroadcast())
	member.cut()
	t.until("the outage is logged", member.log.complains)
	t.until("broadcasts arrive again", func() bool {
		publisher.publish(g.topic, mq.Message{})
		return g.total() > 0
	})
	g.await(publisher.publish(g.topic, numbered("after", 20)...)...)
}

// Two clients ask at once, with the same IDs.
func requestsGetTheirOwnReplies(t *trial) {
	topic := uniqueName()
	_, err := t.open().Respond(t.ctx, topic, billing, func(_ context.Context, request *mq.Delivery) (mq.Message, error) {
		return mq.Message{Body: request.Body}, nil
	})
	t.must(err, "Respond")

	var replies atomic.Int64
	var broadcast atomic.Bool
	counting := tap.Hooks{Deliver: func(batch []driver.Delivery) []driver.Delivery {
		replies.Add(int64(len(batch)))
		return batch
	}}
	counting.Receive = func(ctx context.Context, conn driver.Conn, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
		r, err := conn.Receive(ctx, intake, inbox)
		addressee, ok := r.(driver.Addressee)
		broadcast.Store(!ok || !addressee.Addressable())
		return r, err
	}
	requesters := []*client{t.openTapped(counting), t.openTapped(counting)}
	defer func() {
		if n := replies.Load(); !broadcast.Load() && n != 100 {
			t.Errorf("the requesters were sent %d replies to 100 requests", n)
		}
	}()
	t.inParallel("Request", numbered("question", 100), func(i int, msg mq.Message) error {
		ctx, cancel := context.WithTimeout(t.ctx, patience)
		defer cancel()
		msg.ID = fmt.Sprint(i / len(requesters))
		reply, err := requesters[i%len(requesters)].Request(ctx, topic, msg)
		if err == nil && !bytes.Equal(reply.Body, msg.Body) {
			err = fmt.Errorf("%s got the reply to %s", msg.Body, reply.Body)
		}
		return err
	})
}

func expiredMessagesNeverStart(t *trial) {
	var expired atomic.Int64
	c := t.open(mq.WithHooks(mq.Hooks{Expired: func(string, string) { expired.Add(1) }}))
	soon, late := time.Now().Add(-time.Second), time.Now().Add(time.Hour)
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		if d.ID == "retried" {
			return mq.RetryAfter(2*time.Hour, errDeclined)
		}
		if !d.ExpiresAt.Equal(late) {
			t.Errorf("ExpiresAt is %v, want %v", d.ExpiresAt, late)
		}
		return nil
	})
	c.publish(g.topic, mq.Message{ID: "fresh", ExpiresAt: late}, mq.Message{ID: "stale", ExpiresAt: soon},
		mq.Message{ID: "delayed", ExpiresAt: time.Now().Add(moment), Delay: 2 * moment}, mq.Message{ID: "retried", ExpiresAt: late})
	t.must(c.joinProducers(g.topic, new(ledger)).send(g.topic, mq.Message{ID: "sent", ExpiresAt: soon}, succeed), "Send")
	t.until("four have expired", func() bool { return expired.Load() == 4 })
	g.expect("fresh", "retried")
}

func tagsMatchExactly(t *trial) {
	// "Aa" and "BB" have one hash in Java, and the rest are some broker's patterns.
	wanted := []string{"Aa", "*", "x || y", " padded "}
	listed := []string{"x", "y"}
	others := []string{"", "BB", "aa", "x |", "padded", "Aa.b"}
	c := t.open()
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		if d.Attempts == 1 {
			return errDeclined
		}
		return nil
	}, mq.WithTags(wanted...), retryAfter(0), mq.WithMaxInFlight(16))
	unfiltered := c.consume(g.topic, audit, nil)

	var all, matching []string
	for _, tag := range slices.Concat(others, wanted, listed) {
		msgs := numbered("tag "+tag, 20)
		for i := range msgs {
			msgs[i].Tag = tag
		}
		ids := c.publish(g.topic, msgs...)
		all = append(all, ids...)
		if !slices.Contains(others, tag) {
			matching = slices.Concat(matching, ids, ids)
		}
	}
	g.await(matching...)
	g.catchUp(mq.Message{Tag: wanted[0]})
	g.expectNoMoreThan(matching...)
	unfiltered.expect(all...)
}

func (t *trial) expectState(sub mq.Subscription, want mq.State) {
	t.Helper()
	if got := sub.State(); got != want {
		t.Errorf("State is %v, want %v", got, want)
	}
}

func pauseStopsIntake(t *trial) {
	var held gauge
	c := t.openTapped(holding(&held))
	release := make(chan struct{})
	g := c.consume(uniqueName(), billing, func(ctx context.Context, _ *mq.Delivery) error {
		return t.hold(ctx, release)
	}, mq.WithConcurrency(1), mq.WithMaxInFlight(16))
	witness := t.open().consume(g.topic, audit, nil)
	t.expectState(g.sub, mq.StateRunning)
	ids := c.publish(g.topic, numbered("before", 10)...)
	g.awaitTotal(1)

	g.sub.Pause()
	t.expectState(g.sub, mq.StatePaused)
	close(release)
	ids = append(ids, c.publish(g.topic, append(numbered("during", 50), delayed("delayed", moment))...)...)
	witness.await(ids...)
	t.until("the paused member holds no message", func() bool { return held.now.Load() == 0 })
	if n := g.total(); n != 1 {
		t.Errorf("%d handlers started while paused", n-1)
	}

	g.sub.Resume()
	t.expectState(g.sub, mq.StateRunning)
	g.expect(ids...)
	g.expectFirstAttempts()
	t.shutDown(g.sub)
	t.expectState(g.sub, mq.StateClosed)
}

func backoffSlowsAFailingSubscription(t *trial) {
	const pause = 300 * time.Millisecond
	c := t.open()
	var failing atomic.Bool
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		switch {
		case d.ID == "busy" && d.Attempts == 1:
			return d.RequeueWithoutBackoff(0)
		case failing.Load():
			return errDeclined
		}
		return nil
	}, mq.WithBackoff(pause, pause), mq.WithConcurrency(1), mq.WithMaxAttempts(0), retryAfter(0))

	c.publish(g.topic, message("busy"))
	g.expect("busy", "busy")
	t.expectState(g.sub, mq.StateRunning)

	failing.Store(true)
	ids := c.publish(g.topic, numbered("order", 20)...)
	t.until("the subscription backs off", func() bool { return g.sub.State() == mq.StateBackingOff })
	tries := g.awaitTotal(g.total() + 3)
	// Jitter may shorten each pause a little.
	t.notBefore(tries[len(tries)-1], tries[len(tries)-3].at.Add(pause))

	failing.Store(false)
	g.await(ids...)
	t.until("the subscription recovers", func() bool { return g.sub.State() == mq.StateRunning })
	for _, a := range g.all() {
		t.expectSame(a.Message, message(a.ID), a.ID+" after backing off")
	}
}
