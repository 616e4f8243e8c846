package mqtest

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/faultnet"
	"github.com/mq/mq/mqtest/internal/tap"
)

func timeoutCostsAnAttempt(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, func(ctx context.Context, _ *mq.Delivery) error {
		return t.hold(ctx, nil)
	}, mq.WithHandlerTimeout(moment), mq.WithMaxAttempts(2), retryAfter(0))
	c.publish(g.topic, message("slow"))
	g.expectAttempts("slow", 1, 2)
	c.consumeDead(g).await("slow")
}

// Every handler is busy for three times the broker's timeout, with more
// messages waiting behind them.
func leasesAreRenewed(t *trial) {
	if t.facts.Lease > 0 && t.MessageTimeout == 0 {
		t.Skip("Broker.MessageTimeout is not set")
	}
	busy := 3 * time.Second
	if t.facts.Lease > 0 {
		busy = 3 * t.MessageTimeout
	}
	c := t.open(t.shortLease()...)
	release := make(chan struct{})
	g := c.consume(uniqueName(), billing, func(ctx context.Context, d *mq.Delivery) error {
		err := errors.Join(t.hold(ctx, release), d.Touch())
		t.wantError(err, nil, "a slow handler")
		return err
	}, mq.WithKeyConcurrency(2))

	ids := c.publish(g.topic, keyed("tenant", numbered("order", 20))...)
	g.awaitTotal(2)
	time.Sleep(busy)
	close(release)
	g.expect(ids...)
	g.expectFirstAttempts()
	if c.log.mentions("connection lost") {
		t.Error("the connection was lost under busy handlers")
	}
}

// Real caps are a quarter of an hour or more, so the driver is made to declare a
// short one.
func handlerIsCancelledBeforeTheCap(t *trial) {
	const limit = 4 * time.Second
	c := t.openTapped(tap.Hooks{Capabilities: func(caps *driver.Capabilities) { caps.MaxHold = limit }})
	topic := uniqueName()
	t.wantError(c.trySubscribe(topic, billing, mq.WithHandlerTimeout(2*limit)), mq.ErrUnsupported, "a handler timeout past the cap")

	cause := make(chan error, 1)
	var first sync.Once
	g := c.consume(topic, billing, func(ctx context.Context, _ *mq.Delivery) (err error) {
		first.Do(func() {
			err = t.hold(ctx, nil)
			cause <- err
		})
		return err
	}, mq.WithConcurrency(1), retryAfter(0))
	c.publish(topic, message("slow"))
	g.await("slow")
	c.publish(topic, message("waiting"))

	t.wantError(next(t, cause, "the handler to be cancelled"), mq.ErrLeaseLost, "the cause")
	g.expectAttempts("slow", 1, 2)
	g.expectAttempts("waiting", 1)
}

func secondResponseIsAnError(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		if d.HasResponded() {
			t.Error("HasResponded before any response")
		}
		t.wantError(d.Finish(), nil, "Finish")
		if !d.HasResponded() {
			t.Error("not HasResponded after Finish")
		}
		t.wantError(d.Finish(), mq.ErrResponded, "a second Finish")
		t.wantError(d.Requeue(0), mq.ErrResponded, "Requeue after Finish")
		t.wantError(d.Reject(errDeclined), mq.ErrResponded, "Reject after Finish")
		t.wantError(d.Touch(), mq.ErrResponded, "Touch after Finish")
		return errDeclined
	}, retryAfter(0))
	g.expect(c.publish(g.topic, numbered("order", 10)...)...)
	t.shutDown(g.sub)
	if ids := c.deadLetters(g.topic); len(ids) > 0 {
		t.Errorf("finished messages became dead letters: %s", some(ids))
	}
}

// A new connection numbers its deliveries afresh, so an old answer could settle
// somebody else's message.
func staleResponseSettlesNothing(t *trial) {
	member := t.openFaulty()
	type lent struct {
		ctx context.Context
		d   *mq.Delivery
	}
	handed := make(chan lent, 100)
	release := make(chan struct{})
	g := member.consume(uniqueName(), billing, func(ctx context.Context, d *mq.Delivery) error {
		handed <- lent{ctx, d}
		_ = t.hold(context.WithoutCancel(ctx), release)
		return errDeclined
	}, retryAfter(0))
	member.publish(g.topic, message("order"))
	stale := next(t, handed, "the message")

	if member.cut(); t.OutlastsConnections {
		member.net.Inject(faultnet.Refuse)
	}
	next(t, stale.ctx.Done(), "the handler's context to end")
	member.net.Heal()
	t.wantError(context.Cause(stale.ctx), mq.ErrLeaseLost, "the cause")
	next(t, handed, "the message to come back")
	t.wantError(stale.d.Finish(), mq.ErrLeaseLost, "Finish after a reconnect")

	member.vanish()
	close(release)
	t.open().consume(g.topic, billing, nil).expectAttempts("order", 1)
}
