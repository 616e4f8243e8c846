package mqtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/faultnet"
	"github.com/mq/mq/mqtest/internal/tap"
)

var publishChecks = []check{
	{"01_ConfirmedMeansStored", confirmedMeansStored},
	{"01_UncertainMeansUnconfirmed", uncertainMeansUnconfirmed},
	{"01_OnlyRejectedMessagesFail", onlyRejectedMessagesFail},
	{"02_WaitsThroughAnOutage", waitsThroughAnOutage},
	{"02_ResendsUnderTheSameID", resendsUnderTheSameID},
	{"03_BadMessageFailsAlone", badMessageFailsAlone},
	{"03_LargestMessageCanBeRetried", largestMessageCanBeRetried},
	{"04_UnconfirmedMessagesAreBounded", unconfirmedMessagesAreBounded},
	{"04_CallerKeepsItsMessage", callerKeepsItsMessage},
	{"04_UncollectedFailuresAreReported", uncollectedFailuresAreReported},
	{"05_ArrivesByteForByte", arrivesByteForByte},
	{"05_IDsNeverDeduplicate", idsNeverDeduplicate},
	{"05_DeliveryCanBePublishedAgain", deliveryCanBePublishedAgain},
}

// The publisher vanishes as soon as it has its confirmations.
func confirmedMeansStored(t *trial) {
	publisher := t.openFaulty()
	topic := publisher.newTopic(billing)

	ids := publisher.publish(topic, numbered("batch", 200)...)
	var confirmations []*mq.Confirmation
	for _, msg := range numbered("async", 200) {
		confirmations = append(confirmations, publisher.PublishAsync(t.ctx, topic, msg))
	}
	var singles sync.WaitGroup
	for _, msg := range numbered("single", 50) {
		ids = append(ids, msg.ID)
		singles.Go(func() { t.wantError(publisher.publishing(topic, msg)(t.ctx), nil, "Publish") })
	}
	singles.Wait()
	for _, confirmation := range confirmations {
		t.must(confirmation.Wait(t.ctx), "Wait")
		ids = append(ids, confirmation.ID())
	}
	publisher.net.Inject(faultnet.Refuse)

	t.open().consume(topic, billing, nil).expect(ids...)
}

func uncertainMeansUnconfirmed(t *trial) {
	g := t.open().consume(uniqueName(), billing, nil)
	publisher := t.openFaulty()
	publisher.warmUp(g)
	publisher.net.Inject(faultnet.WithholdReplies)

	ctx, cancel := context.WithCancel(t.ctx)
	defer cancel()
	result := t.start(func() error { return publisher.publishing(g.topic, message("stored"))(ctx) })
	g.await("stored")
	publisher.awaitFault()
	cancel()
	t.wantError(next(t, result, "Publish to return"), mq.ErrUnconfirmed, "Publish of a stored message, interrupted")

	confirmation := publisher.PublishAsync(t.ctx, g.topic, message("async"))
	t.wantError(t.briefly("Wait", confirmation.Wait), mq.ErrUnconfirmed, "Wait, interrupted")
	publisher.net.Heal()
	t.must(confirmation.Wait(t.ctx), "a second Wait")
	g.await("async")
}

// warmUp leaves c with nothing to set up before its next publish to g.
func (c *client) warmUp(g *group) {
	c.t.Helper()
	for _, marker := range numbered(markerPrefix+uniqueName(), 16) {
		c.publish(g.topic, marker)
	}
}

// refusing stands for a queue that rejects the messages that it picks.
func refusing(picks func(*driver.Outgoing) bool) tap.Hooks {
	return tap.Hooks{Publish: func(ctx context.Context, conn driver.Conn, batch []*driver.Outgoing) {
		var accepted []*driver.Outgoing
		for _, msg := range batch {
			if picks(msg) {
				msg.Err = driver.ErrRejected
			} else {
				accepted = append(accepted, msg)
			}
		}
		if len(accepted) > 0 {
			conn.Publish(ctx, accepted)
		}
	}}
}

func isUnwanted(msg *driver.Outgoing) bool { return strings.HasPrefix(msg.ID, "unwanted") }

func onlyRejectedMessagesFail(t *trial) {
	c := t.openTapped(refusing(isUnwanted))
	g := c.consume(uniqueName(), billing, nil)

	var msgs []mq.Message
	var wanted []string
	for _, msg := range numbered("order", 50) {
		msgs = append(msgs, msg, message("unwanted-"+msg.ID))
		wanted = append(wanted, msg.ID)
	}
	for i, err := range c.publishMixed(g.topic, msgs) {
		t.wantError(err, []error{nil, mq.ErrRejected}[i%2], msgs[i].ID)
	}
	g.expect(wanted...)
}

// publishMixed returns each message's result from a batch of which some fail.
func (c *client) publishMixed(topic string, msgs []mq.Message) []error {
	c.t.Helper()
	_, err := c.PublishBatch(c.t.ctx, topic, msgs)
	failure, ok := errors.AsType[*mq.BatchError](err)
	if !ok || len(failure.Errs) != len(msgs) {
		c.t.Fatalf("PublishBatch: got error %v, want a BatchError with %d results", err, len(msgs))
	}
	return failure.Errs
}

func waitsThroughAnOutage(t *trial) {
	g := t.open().consume(uniqueName(), billing, nil)
	publisher := t.openFaulty()
	publisher.net.Inject(faultnet.Refuse)

	patient := t.start(func() error { return publisher.publishing(g.topic, message("patient"))(t.ctx) })
	publisher.awaitFault()
	hasty := t.briefly("Publish", publisher.publishing(g.topic, message("hasty")))
	if hasty == nil {
		t.Error("Publish succeeded with no connection to the broker")
	}
	if len(patient) > 0 {
		t.Fatalf("Publish did not wait for the broker: %v", <-patient)
	}

	publisher.net.Heal()
	t.must(next(t, patient, "Publish to return"), "Publish")
	g.await("patient")
	g.expectAbsentUnlessUnconfirmed(map[string]error{"hasty": hasty})
}

// expectAbsentUnlessUnconfirmed holds failed publishes to their word: any error
// but ErrUnconfirmed means that nothing was stored.
func (g *group) expectAbsentUnlessUnconfirmed(results map[string]error) {
	g.t.Helper()
	g.catchUp(mq.Message{})
	for id, err := range results {
		if err != nil && !errors.Is(err, mq.ErrUnconfirmed) && g.count(id) > 0 {
			g.t.Fatalf("%s was delivered, though Publish failed with %q", id, err)
		}
	}
}

func resendsUnderTheSameID(t *trial) {
	g := t.open().consume(uniqueName(), billing, nil)
	publisher := t.openFaulty()
	publisher.warmUp(g)
	publisher.net.Inject(faultnet.WithholdReplies)

	confirmation := publisher.PublishAsync(t.ctx, g.topic, mq.Message{Body: []byte("no ID of its own")})
	g.awaitTotal(1)
	publisher.awaitFault()
	publisher.cut()
	publisher.net.Heal()
	t.must(confirmation.Wait(t.ctx), "Wait")

	g.catchUp(mq.Message{})
	for _, a := range g.all() {
		if a.ID != confirmation.ID() {
			t.Errorf("message %s arrived as %s", confirmation.ID(), a.ID)
		}
	}
}

func unconfirmedMessagesAreBounded(t *trial) {
	const limit, size = 8, 8 << 10
	g := t.open().consume(uniqueName(), billing, nil)
	for name, bound := range map[string]mq.Option{
		"count": mq.WithPublishLimit(limit, 1<<30),
		"bytes": mq.WithPublishLimit(1<<20, limit*size+size/2),
	} {
		publisher := t.openFaulty(bound)
		publisher.net.Inject(faultnet.StopReading)
		msgs := numbered(name, limit+1)
		var admitted []string
		for _, msg := range msgs[:limit] {
			msg.Body = make([]byte, size)
			// The context bounds admission only.
			ctx, cancel := context.WithTimeout(t.ctx, patience)
			admitted = append(admitted, publisher.PublishAsync(ctx, g.topic, msg).ID())
			cancel()
		}
		publisher.awaitFault()

		excess := msgs[limit]
		excess.Body = make([]byte, size)
		var refused *mq.Confirmation
		_ = t.briefly("PublishAsync", func(ctx context.Context) error {
			refused = publisher.PublishAsync(ctx, g.topic, excess)
			return nil
		})
		publisher.net.Heal()
		err := refused.Wait(t.ctx)
		if !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, mq.ErrUnconfirmed) {
			t.Errorf("past the limit in %s: got error %v, want a plain timeout", name, err)
		}
		t.must(publisher.Flush(t.ctx), "Flush")
		g.await(admitted...)
		g.expectAbsentUnlessUnconfirmed(map[string]error{excess.ID: err})
	}
}

func callerKeepsItsMessage(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)

	batch := []mq.Message{{Headers: map[string]string{"n": "0"}, Body: []byte("0")}, {Headers: map[string]string{"n": "1"}, Body: []byte("1")}}
	ids := c.publish(g.topic, batch...)
	for i, msg := range batch {
		t.expectSame(msg, mq.Message{Headers: map[string]string{"n": fmt.Sprint(i)}, Body: fmt.Append(nil, i)}, "after PublishBatch")
	}

	// One buffer and one map serve every message.
	reused := mq.Message{Headers: map[string]string{}}
	var callbacks atomic.Int64
	for i := range 500 {
		reused.Body = fmt.Appendf(reused.Body[:0], "%04d", i)
		reused.Headers["n"] = string(reused.Body)
		confirmation := c.PublishAsync(t.ctx, g.topic, reused)
		confirmation.OnDone(func(error) { callbacks.Add(1) })
		ids = append(ids, confirmation.ID())
		clear(reused.Body)
	}
	t.must(c.Flush(t.ctx), "Flush")
	g.expect(ids...)

	for _, a := range g.all() {
		i := slices.Index(ids, a.ID) - len(batch)
		if want := fmt.Appendf(nil, "%04d", i); i >= 0 && (!bytes.Equal(a.Body, want) || a.Headers["n"] != string(want)) {
			t.Fatalf("message %s arrived with body %q and headers %q", want, a.Body, a.Headers)
		}
	}
	t.until("each callback has run once", func() bool { return callbacks.Load() == 500 })
}

func uncollectedFailuresAreReported(t *trial) {
	c := t.openTapped(refusing(isUnwanted))
	topic := c.newTopic(billing)

	t.wantError(c.PublishAsync(t.ctx, topic, message("unwanted-1")).Wait(t.ctx), mq.ErrRejected, "Wait")
	t.wantError(c.Flush(t.ctx), nil, "Flush after a failure was collected")

	c.PublishAsync(t.ctx, topic, message("unwanted-2"))
	t.wantError(c.Flush(t.ctx), mq.ErrRejected, "Flush")

	c.PublishAsync(t.ctx, topic, message("unwanted-3"))
	c.PublishAsync(t.ctx, topic, message("last"))
	t.wantError(c.Shutdown(t.ctx), mq.ErrRejected, "Shutdown")
	t.open().consume(topic, billing, nil).expect("last")
}
