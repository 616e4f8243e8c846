package mqtest

import (
	"context"
	"strings"
	"sync/atomic"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/faultnet"
)

var transactionChecks = []check{
	{"ManyCommitsNeedNoCheck", manyCommitsNeedNoCheck},
	{"OpenTransactionsStallNothing", openTransactionsStallNothing},
	{"SlowTransactionsNeedNoCheck", slowTransactionsNeedNoCheck},
	{"16_InvisibleUntilCommit", invisibleUntilCommit},
	{"16_FirstDecisionStands", firstDecisionStands},
	{"16_CommitCanBeRepeatedAfterAnError", commitCanBeRepeatedAfterAnError},
	{"16_BadMessageFailsAtPrepare", badMessageFailsAtPrepare},
	{"17_NewProducerResolvesOrphans", newProducerResolvesOrphans},
	{"17_CheckerIsAskedAgain", checkerIsAskedAgain},
	{"17_CheckerSeesTheWholeMessage", checkerSeesTheWholeMessage},
	{"18_SendFollowsTheLocalWork", sendFollowsTheLocalWork},
	{"18_SendNeverInvitesARepeat", sendNeverInvitesARepeat},
	{"DelayRunsFromPrepare", delayRunsFromPrepare},
	{"UnknownForTooLongIsParked", unknownForTooLongIsParked},
}

func succeed() error { return nil }

// unhurried keeps the checker out of a check that counts deliveries.
func unhurried() mq.TxOption { return mq.WithCheckAfter(longestCheck) }

func invisibleUntilCommit(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	book := new(ledger)
	p := c.joinProducers(g.topic, book)

	commit, rollback := p.prepare(g.topic, mq.Message{}), p.prepare(g.topic, mq.Message{})
	book.awaitChecks(t, 1, commit.ID(), rollback.ID())
	g.expect()

	t.must(rollback.Rollback(t.ctx, "out of stock"), "Rollback")
	t.must(commit.Commit(t.ctx), "Commit")
	p.outlastChecks(g.topic, book)
	g.expect(commit.ID())
	g.expectFirstAttempts()
}

func firstDecisionStands(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	p := c.joinProducers(g.topic, new(ledger), unhurried())

	committed := p.prepare(g.topic, message("committed"))
	racing := []<-chan error{
		t.start(func() error { return committed.Commit(t.ctx) }),
		t.start(func() error { return committed.Commit(t.ctx) }),
	}
	for _, result := range racing {
		t.must(next(t, result, "Commit to return"), "Commit")
	}
	t.wantError(committed.Commit(t.ctx), nil, "a further Commit")
	if committed.Rollback(t.ctx, "too late") == nil {
		t.Error("Rollback after Commit reported success")
	}

	rolledBack := p.prepare(g.topic, message("rolled back"))
	t.must(rolledBack.Rollback(t.ctx, "out of stock"), "Rollback")
	t.wantError(rolledBack.Rollback(t.ctx, "again"), nil, "a second Rollback")
	t.wantError(rolledBack.Commit(t.ctx), mq.ErrTxAborted, "Commit after Rollback")
	g.expect("committed")
}

func commitCanBeRepeatedAfterAnError(t *trial) {
	g := t.open().consume(uniqueName(), billing, nil)
	c := t.openFaulty()
	tx := c.joinProducers(g.topic, new(ledger), unhurried()).prepare(g.topic, message("order"))

	c.net.Inject(faultnet.Refuse)
	if t.briefly("Commit", tx.Commit) == nil {
		t.Error("Commit succeeded with no connection to the broker")
	}
	c.awaitFault()
	c.net.Heal()
	t.must(tx.Commit(t.ctx), "a second Commit")
	g.await("order")
}

// A message that could not be committed must fail before the local work runs.
func badMessageFailsAtPrepare(t *trial) {
	c := t.open()
	topic := uniqueName()
	p := c.joinProducers(topic, new(ledger))
	never := func() error {
		t.Error("the local work ran for a bad message")
		return nil
	}
	t.wantError(p.send("two words", message("order"), never), mq.ErrInvalid, "a bad topic")
	t.wantError(p.send(topic, delayed("order", 2*mq.MaxDelay), never), mq.ErrInvalid, "a delay of two years")
	t.wantError(p.send(topic, mq.Message{Body: make([]byte, c.Capabilities().MaxMessageSize+1)}, never), mq.ErrTooLarge, "an oversized body")
	t.shutDown(p)
	t.wantError(p.send(topic, message("order"), never), mq.ErrClosed, "Send after Shutdown")
}

func newProducerResolvesOrphans(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	strangers := &ledger{otherwise: mq.TxRollback}
	c.joinProducers(uniqueName(), strangers)

	first := t.open()
	p := first.joinProducers(g.topic, new(ledger))
	earliest := time.Now().Add(checkAfter)
	p.prepare(g.topic, message("committed"))
	p.prepare(g.topic, message("rolled back"))
	t.shutDown(first)

	book := &ledger{otherwise: mq.TxRollback}
	book.decide(mq.TxCommit, "committed")
	c.joinProducers(g.topic, book)
	book.awaitChecks(t, 1, "committed", "rolled back")
	g.expect("committed")
	if at := book.checksOf("committed")[0].at; at.Before(earliest) {
		t.Errorf("the checker was asked %v early", earliest.Sub(at))
	}
	strangers.expectChecksOnlyOf(t)
}

func checkerIsAskedAgain(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	book := new(ledger)
	p := c.joinProducersWith(g.topic, func(ctx context.Context, half *mq.Prepared) (mq.TxState, error) {
		_, _ = book.check(ctx, half)
		switch {
		case len(book.checksOf(half.ID)) > 1:
			return mq.TxCommit, nil
		case half.ID == "error":
			return mq.TxRollback, errDeclined
		case half.ID == "panic":
			panic("database gone")
		default:
			return mq.TxUnknown, nil
		}
	})
	ids := []string{"unknown", "error", "panic"}
	for _, id := range ids {
		p.prepare(g.topic, message(id))
	}
	book.awaitChecks(t, 2, ids...)
	g.expect(ids...)
	g.expectFirstAttempts()
}

func checkerSeesTheWholeMessage(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	book := &ledger{otherwise: mq.TxCommit}
	p := c.joinProducers(g.topic, book)

	msgs := awkwardMessages()
	msgs = append(msgs, mq.Message{ID: "64 KiB", Body: []byte(strings.Repeat("compress", 8<<10))})
	before := time.Now().Truncate(time.Millisecond)
	for _, msg := range msgs {
		p.prepare(g.topic, msg)
	}
	after := time.Now().Add(time.Millisecond)

	for _, msg := range msgs {
		t.expectSame(g.expectAttempts(msg.ID, 1)[0].Message, msg, "in the handler")
		asked := book.checksOf(msg.ID)[0]
		t.expectSame(asked.Message, msg, "in the checker")
		if asked.Topic != g.topic || asked.PreparedAt.Before(before) || asked.PreparedAt.After(after) {
			t.Errorf("the checker saw topic %q and PreparedAt %v", asked.Topic, asked.PreparedAt)
		}
	}
}

func sendFollowsTheLocalWork(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	book := new(ledger)
	p := c.joinProducers(g.topic, book)

	var given string
	id, err := p.Send(t.ctx, g.topic, mq.Message{}, func(_ context.Context, id string) error {
		given = id
		return nil
	})
	if err != nil || id == "" || id != given {
		t.Fatalf("Send returned %q and %v, having given %q to the local work", id, err, given)
	}

	// The checker would commit this one, if it were left to the checker.
	t.wantError(p.send(g.topic, message("refused"), func() error { return mq.Permanent(errDeclined) }), errDeclined, "Send")
	book.decide(mq.TxCommit, "refused")

	for id, truth := range map[string]mq.TxState{"committed after all": mq.TxCommit, "failed indeed": mq.TxRollback} {
		book.decide(truth, id)
		t.wantError(p.send(g.topic, message(id), func() error { return errDeclined }), errDeclined, "Send")
	}
	book.awaitChecks(t, 1, "committed after all", "failed indeed")
	g.expect(id, "committed after all")
}

// The broker goes away, and the caller's context ends, just as the local work commits.
func sendNeverInvitesARepeat(t *trial) {
	g := t.open().consume(uniqueName(), billing, nil)
	c := t.openFaulty()
	book := new(ledger)
	p := c.joinProducers(g.topic, book)

	ctx, cancel := context.WithCancel(t.ctx)
	defer cancel()
	sent := t.start(func() error {
		_, err := p.Send(ctx, g.topic, message("order"), func(_ context.Context, id string) error {
			c.net.Inject(faultnet.Refuse)
			book.decide(mq.TxCommit, id)
			cancel()
			return nil
		})
		return err
	})
	t.wantError(next(t, sent, "Send to return"), nil, "Send after the local commit")
	c.awaitFault()
	c.net.Heal()
	g.await("order")
}

func delayRunsFromPrepare(t *trial) {
	const delay = 3 * time.Second
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	book := new(ledger)
	book.decide(mq.TxCommit, "checked")
	p := c.joinProducers(g.topic, book)

	due := time.Now().Add(delay)
	t.must(p.prepare(g.topic, delayed("rolled back", delay)).Rollback(t.ctx, "out of stock"), "Rollback")
	t.must(p.send(g.topic, delayed("committed", delay), succeed), "Send")
	t.must(p.send(g.topic, delayed("next year", mq.MaxDelay), succeed), "Send")
	p.prepare(g.topic, delayed("checked", delay))
	latest := time.Now().Add(delay + time.Millisecond)

	g.expect("committed", "checked")
	g.expectFirstAttempts()
	for _, a := range g.all() {
		t.notBefore(a, due)
		if a.dueAt.After(latest) {
			t.Errorf("the delay of %s began %v after Prepare", a.ID, a.dueAt.Sub(latest))
		}
	}
}

func unknownForTooLongIsParked(t *trial) {
	const parkAfter = 2 * checkAfter
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	var checks atomic.Int64
	p := c.joinProducersWith(g.topic, func(context.Context, *mq.Prepared) (mq.TxState, error) {
		checks.Add(1)
		return mq.TxUnknown, nil
	}, mq.WithParkAfter(parkAfter))

	msg := mq.Message{ID: "forgotten", Key: "k", Headers: map[string]string{"h": "v"}, Body: []byte("body")}
	due := time.Now().Add(parkAfter)
	p.prepare(g.topic, msg)

	parked := c.consume(mq.ParkedTopic(g.topic), audit, nil).awaitTotal(1)[0]
	t.expectSame(parked.Message, msg, "parked")
	t.notBefore(parked, due)
	if checks.Load() == 0 {
		t.Error("it was parked without a check")
	}
	t.until("the parking is logged", func() bool { return c.log.mentions(msg.ID) && c.log.complains() })
	g.expect()
}
