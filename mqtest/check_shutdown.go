package mqtest

import (
	"context"
	"slices"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mqtest/internal/tap"
)

// Twenty handlers are at work when Shutdown begins, and each then publishes.
func shutdownLetsHandlersFinish(t *trial) {
	const handlers = 20
	observer, member := t.open(), t.open()
	receipts := observer.consume(uniqueName(), billing, nil)
	g := member.consume(uniqueName(), billing, func(ctx context.Context, d *mq.Delivery) error {
		if err := t.hold(ctx, mq.Draining(ctx)); err != nil {
			return err
		}
		_ = pace(ctx, d)
		t.wantError(ctx.Err(), nil, "a handler's context during Shutdown")
		t.wantError(member.publishing(receipts.topic, d.Message)(ctx), nil, "Publish during Shutdown")
		return nil
	}, mq.WithConcurrency(handlers))

	ids := observer.publish(g.topic, numbered("order", 5*handlers)...)
	g.awaitTotal(handlers)
	t.shutDown(member)
	next(t, g.sub.Done(), "Done")
	t.wantError(g.sub.Err(), nil, "Err after a clean Shutdown")

	var finished []string
	for _, a := range g.all() {
		finished = append(finished, a.ID)
	}
	if len(finished) != handlers {
		t.Errorf("%d handlers started, want only the %d that ran when Shutdown began", len(finished), handlers)
	}
	receipts.expect(finished...)

	heir := observer.consume(g.topic, billing, nil)
	heir.expect(slices.DeleteFunc(ids, func(id string) bool { return slices.Contains(finished, id) })...)
	heir.expectFirstAttempts()
}

func shutdownHandsBackUnstarted(t *trial) {
	var held gauge
	member := t.openTapped(holding(&held))
	release := make(chan struct{})
	g := member.consume(uniqueName(), billing, func(ctx context.Context, _ *mq.Delivery) error {
		return t.hold(ctx, release)
	}, mq.WithKeyConcurrency(1))
	ids := member.publish(g.topic, keyed("tenant", numbered("order", 16))...)
	running := g.awaitTotal(1)[0].ID
	t.until("more messages wait in the member", func() bool { return held.now.Load() > 1 })

	stopped := t.start(func() error { return g.sub.Shutdown(t.ctx) })
	t.until("the member is draining", func() bool { return g.sub.State() == mq.StateDraining })
	heir := t.open().consume(g.topic, billing, nil)
	unstarted := slices.DeleteFunc(ids, func(id string) bool { return id == running })
	if !t.facts.SharesBySource { // there, a queue stays with its member until the handlers end
		heir.await(unstarted...)
	}
	if len(stopped) > 0 {
		t.Fatalf("Shutdown returned %v under a running handler", <-stopped)
	}

	close(release)
	t.must(next(t, stopped, "Shutdown to return"), "Shutdown")
	heir.expect(unstarted...)
	heir.expectFirstAttempts()
}

// Only one attempt is allowed, so counting this one would make a dead letter.
func shutdownCostsNoAttempt(t *trial) {
	member := t.open(t.shortLease()...)
	cancelled := make(chan error, 1)
	g := member.consume(uniqueName(), billing, func(ctx context.Context, _ *mq.Delivery) error {
		err := t.hold(ctx, nil)
		cancelled <- err
		return err
	}, mq.WithMaxAttempts(1))
	g.await(member.publish(g.topic, message("order"))...)

	t.wantError(t.briefly("Shutdown", member.Shutdown), context.DeadlineExceeded, "Shutdown under a stuck handler")
	t.wantError(next(t, cancelled, "the handler to be cancelled"), mq.ErrClosed, "the stuck handler's context")

	heir := t.open()
	heir.consume(g.topic, billing, nil, mq.WithMaxAttempts(1)).expectAttempts("order", 1)
	if ids := heir.deadLetters(g.topic); len(ids) > 0 {
		t.Errorf("Shutdown made dead letters: %s", some(ids))
	}
}

// Twenty handlers never end, and finished messages lie before and behind theirs.
func timedOutShutdownKeepsWhatIsFinished(t *trial) {
	const handlers = 20
	var held gauge
	hooks, left := holding(&held), make(chan error, 1)
	hooks.CloseReceiver = func(ctx context.Context, r driver.Receiver) error {
		err := r.Close(ctx)
		select {
		case left <- err:
		default:
		}
		return err
	}
	msgs := numbered("order", 5*handlers)
	var stuck []string
	for i := 2; i < len(msgs); i += 5 {
		stuck = append(stuck, msgs[i].ID)
	}
	member := t.openOn(tap.Driver(t.Driver, hooks), t.shortLease()...)
	g := member.consume(uniqueName(), billing, func(ctx context.Context, d *mq.Delivery) error {
		if slices.Contains(stuck, d.ID) {
			return t.hold(ctx, nil)
		}
		return nil
	}, mq.WithConcurrency(2*handlers))
	g.await(member.publish(g.topic, msgs...)...)
	t.until("the rest are finished", func() bool { return held.now.Load() == handlers })
	t.wantError(t.briefly("Shutdown", member.Shutdown), context.DeadlineExceeded, "Shutdown under stuck handlers")

	err := next(t, left, "the member to leave")
	heir := t.open().consume(g.topic, billing, nil)
	if t.facts.ReplaysFinished && err != nil {
		// The moment that mq allows was too short to copy the unfinished messages out of the way.
		t.Logf("the log is replayed as after a crash: %v", err)
		heir.await(stuck...)
	} else {
		heir.expect(stuck...)
	}
	heir.expectFirstAttempts()
}

func shutdownAwaitsManualResponses(t *trial) {
	c := t.open()
	handed := make(chan *mq.Delivery, 10)
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		d.DisableAutoResponse()
		handed <- d
		return nil
	})
	c.publish(g.topic, message("finished"), message("requeued"))
	pending := []*mq.Delivery{next(t, handed, "a message"), next(t, handed, "a message")}

	stopped := t.start(func() error { return g.sub.Shutdown(t.ctx) })
	t.until("the member is draining", func() bool { return g.sub.State() == mq.StateDraining })
	for _, d := range pending {
		if !d.IsAutoResponseDisabled() || d.HasResponded() {
			t.Errorf("%s was answered for its handler", d.ID)
		}
		if d.ID == "finished" {
			t.must(d.Finish(), "Finish")
		} else {
			t.must(d.Requeue(0), "Requeue")
		}
	}
	t.must(next(t, stopped, "Shutdown to return"), "Shutdown")

	heir := c.consume(g.topic, billing, nil)
	heir.expectAttempts("requeued", 2)
	heir.expect("requeued")
}

func closedClientRefusesCalls(t *trial) {
	c := t.open()
	topic := uniqueName()
	t.must(c.Close(), "Close")
	t.wantError(c.Close(), nil, "a second Close")

	t.wantError(c.publishing(topic, message("order"))(t.ctx), mq.ErrClosed, "Publish")
	t.wantError(c.PublishAsync(t.ctx, topic, message("order")).Wait(t.ctx), mq.ErrClosed, "PublishAsync")
	t.wantError(c.trySubscribe(topic, billing), mq.ErrClosed, "Subscribe")
	t.wantError(c.EnsureGroup(t.ctx, topic, billing), mq.ErrClosed, "EnsureGroup")
	t.wantError(c.Ping(t.ctx), mq.ErrClosed, "Ping")
}
