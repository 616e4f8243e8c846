package mqtest

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/faultnet"
)

var crashChecks = []check{
	{"Publisher", publisherCrashes},
	{"Consumer", consumerCrashes},
	{"BeforeTheLocalCommit", producerCrashes("prepare", 1)},
	{"AfterTheLocalCommit", producerCrashes("commit locally", 1)},
	{"InCommitBeforeItIsSent", producerCrashes("commit unsent", 1)},
	{"InCommitBeforeItIsConfirmed", producerCrashes("commit unconfirmed", 1)},
	{"AmidManyTransactions", producerCrashes("send", 100)},
}

// A role reports "ready" each time that it reaches a point worth dying at.
var roles = map[string]role{
	"publish":            publishEndlessly,
	"consume":            consumeAndStick,
	"send":               sendEndlessly,
	"prepare":            transactUntil(false, faultnet.None),
	"commit locally":     transactUntil(true, faultnet.None),
	"commit unsent":      transactUntil(true, faultnet.StopReading),
	"commit unconfirmed": transactUntil(true, faultnet.WithholdReplies),
}

func publishEndlessly(ctx context.Context, c *client, topic string, report func(event, id string)) error {
	for n := 0; ctx.Err() == nil; n++ {
		ids, err := c.PublishBatch(ctx, topic, numbered(fmt.Sprint("order-", n), 10))
		if err != nil {
			return err
		}
		for _, id := range ids {
			report("ready", id)
		}
		time.Sleep(time.Millisecond)
	}
	return nil
}

func publisherCrashes(t *trial) {
	g := t.open().consume(uniqueName(), billing, nil)
	v := t.spawn("publish", g.topic)
	v.killAfter(200, "ready")
	g.await(v.reported("ready")...)
}

func consumeAndStick(ctx context.Context, c *client, topic string, report func(event, id string)) error {
	_, err := c.Subscribe(ctx, topic, billing, mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		if strings.HasPrefix(d.ID, "stuck") {
			report("ready", d.ID)
			return c.t.hold(ctx, nil)
		}
		report("finished", d.ID)
		return nil
	}), mq.WithConcurrency(8), mq.WithMaxAttempts(1))
	return err
}

// The victim dies with messages finished, running and waiting.
func consumerCrashes(t *trial) {
	c := t.open()
	topic := c.newTopic(billing)
	ids := c.publish(topic, slices.Concat(numbered("order", 50), numbered("stuck", 20), numbered("later", 50))...)
	v := t.spawn("consume", topic)
	v.killAfter(8, "ready")

	finished := v.reported("finished")
	heir := c.consume(topic, billing, nil, mq.WithMaxAttempts(1))
	heir.await(slices.DeleteFunc(ids, func(id string) bool { return slices.Contains(finished, id) })...)
	heir.expectFirstAttempts()
}

// joinUnknowing joins the topic's producer group with a checker that is no help.
func joinUnknowing(ctx context.Context, c *client, topic string) (mq.TxProducer, error) {
	return c.TxProducer(ctx, topic, new(ledger).check, mq.WithCheckAfter(checkAfter))
}

// transactUntil takes one transaction as far as the local commit, if asked, and
// then into a Commit that meets a fault, if there is one.
func transactUntil(commitLocally bool, fault faultnet.Fault) role {
	return func(ctx context.Context, c *client, topic string, report func(event, id string)) error {
		producer, err := joinUnknowing(ctx, c, topic)
		if err != nil {
			return err
		}
		tx, err := producer.Prepare(ctx, topic, message("order"))
		if err != nil {
			return err
		}
		report("prepared", tx.ID())
		if commitLocally {
			report("committed", tx.ID())
		}
		if fault != faultnet.None {
			c.net.Inject(fault)
			brief, cancel := context.WithTimeout(ctx, moment)
			defer cancel()
			if err := tx.Commit(brief); err == nil {
				report("miscredited", tx.ID())
			}
			for c.net.Hits() == 0 && ctx.Err() == nil {
				time.Sleep(time.Millisecond)
			}
		}
		report("ready", tx.ID())
		return nil
	}
}

func sendEndlessly(ctx context.Context, c *client, topic string, report func(event, id string)) error {
	producer, err := joinUnknowing(ctx, c, topic)
	for n := 0; err == nil && ctx.Err() == nil; n++ {
		outcome := []error{nil, nil, errDeclined, mq.Permanent(errDeclined)}[n%4]
		_, err = producer.Send(ctx, topic, message(fmt.Sprint("order-", n)), func(_ context.Context, id string) error {
			if outcome == nil {
				report("committed", id)
			}
			report("ready", id)
			time.Sleep(time.Millisecond)
			return outcome
		})
		if outcome != nil {
			err = nil
		}
	}
	return err
}

// A new producer, which sends nothing, must deliver every order that the victim
// committed locally, and no other.
func producerCrashes(role string, reports int) func(*trial) {
	return func(t *trial) {
		c := t.open()
		g := c.consume(uniqueName(), billing, nil)
		v := t.spawn(role, g.topic)
		v.killAfter(reports, "ready")
		if len(v.reported("miscredited")) > 0 {
			t.Error("Commit returned nil without the broker's word")
		}

		committed := v.reported("committed")
		book := &ledger{otherwise: mq.TxRollback}
		book.decide(mq.TxCommit, committed...)
		c.joinProducers(g.topic, book)
		g.await(committed...)
		if len(committed) == 0 {
			book.awaitChecks(t, 1, v.reported("prepared")...)
		}

		g.catchUp(mq.Message{Delay: checkAfter})
		for _, a := range g.all() {
			if !slices.Contains(committed, a.ID) {
				t.Errorf("%s was delivered, though its local work never committed", a.ID)
			}
		}
	}
}
