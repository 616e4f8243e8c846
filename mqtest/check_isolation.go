package mqtest

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/mqtest/internal/tap"
)

var isolationChecks = []check{
	{"21_SuspectsRunAlone", suspectsRunAlone},
	{"21_UncopiableMessagesHoldUpNoOther", uncopiableMessagesHoldUpNoOther},
	{"21_RefusedCommitIsParked", refusedCommitIsParked},
	{"21_HangingChecksHoldUpNoOther", hangingChecksHoldUpNoOther},
	{"17_HandOverOutrunsItsHalves", handOverOutrunsItsHalves},
	{"17_TokenTellsAttemptsApart", tokenTellsAttemptsApart},
}

// Every message seems to have been in a process that died 30 times.
func suspectsRunAlone(t *trial) {
	c := t.openTapped(tap.Hooks{Deliver: func(batch []driver.Delivery) []driver.Delivery {
		for i := range batch {
			batch[i].Redeliveries = 30
		}
		return batch
	}})
	var running atomic.Int64
	alone := func(context.Context, *mq.Delivery) error {
		defer running.Add(-1)
		if running.Add(1) > 1 {
			t.Error("two suspects ran at once, so one that kills would take the other with it")
		}
		time.Sleep(50 * time.Millisecond)
		return nil
	}
	topic := c.newTopic(billing, audit)
	ids := c.publish(topic, numbered("order", 10)...)
	first, second := c.consume(topic, billing, alone), c.consume(topic, audit, alone)
	first.await(ids...)
	second.await(ids...)
}

func uncopiableMessagesHoldUpNoOther(t *trial) {
	c := t.openTapped(refusing(isCopy))
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		if strings.HasPrefix(d.ID, "bad") {
			return mq.Permanent(errDeclined)
		}
		return nil
	}, mq.WithConcurrency(1))
	bad := c.publish(g.topic, numbered("bad", 20)...)
	g.await(bad...)
	g.expect(slices.Concat(bad, c.publish(g.topic, numbered("good", 20)...))...)
	if c.log.mentions("message dead-lettered") {
		t.Error("the log speaks of a dead letter that was never stored")
	}
}

// The broker stores the message, and says that some other group's queue refused it.
func refusedCommitIsParked(t *trial) {
	topic := uniqueName()
	c := t.openTapped(tap.Hooks{Publish: func(ctx context.Context, conn driver.Conn, batch []*driver.Outgoing) {
		conn.Publish(ctx, batch)
		for _, msg := range batch {
			if msg.Err == nil && msg.To.Topic == topic && !strings.HasPrefix(msg.ID, markerPrefix) {
				msg.Err = driver.ErrRejected
			}
		}
	}})
	g := c.consume(topic, billing, nil)
	parked := c.consume(mq.ParkedTopic(topic), audit, nil)
	asked, refused := make(chan struct{}), make(chan struct{})
	announce := sync.OnceFunc(func() { close(asked) })
	p := c.joinProducersWith(topic, func(ctx context.Context, half *mq.Prepared) (mq.TxState, error) {
		if half.ID == "raced" {
			announce()
			return mq.TxCommit, t.hold(ctx, refused)
		}
		return mq.TxCommit, nil
	})

	// With a delay, no broker uses half messages of its own.
	t.must(p.send(topic, delayed("sent", time.Millisecond), succeed), "Send")
	t.wantError(p.prepare(topic, delayed("committed", time.Millisecond)).Commit(t.ctx), mq.ErrRejected, "Commit")
	p.prepare(topic, delayed("checked", time.Millisecond))

	// This commit is refused while the checker is making up its mind.
	raced := p.prepare(topic, delayed("raced", time.Millisecond))
	t.until("the checker is asked", func() bool { return wait.Closed(asked) })
	t.wantError(raced.Commit(t.ctx), mq.ErrRejected, "Commit")
	close(refused)

	ids := []string{"sent", "committed", "checked", "raced"}
	parked.await(ids...)
	g.expect(ids...)
	parked.expectNoMoreThan(ids...)
}

func hangingChecksHoldUpNoOther(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	var hanging atomic.Int64
	p := c.joinProducersWith(g.topic, func(ctx context.Context, half *mq.Prepared) (mq.TxState, error) {
		if half.ID == "healthy" {
			return mq.TxCommit, nil
		}
		hanging.Add(1)
		return mq.TxUnknown, t.hold(ctx, nil)
	})
	t.inParallel("Prepare", numbered("hanging", 64), func(_ int, msg mq.Message) error {
		_, err := p.Prepare(t.ctx, g.topic, msg)
		return err
	})
	t.until("checks hang", func() bool { return hanging.Load() >= 16 })
	p.prepare(g.topic, message("healthy"))
	g.await("healthy")
}

// The halves wait in the broker when they are committed, and are all overdue, and
// ahead of the decisions, when the next member starts.
func handOverOutrunsItsHalves(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	book := &ledger{otherwise: mq.TxCommit}
	p := c.joinProducers(g.topic, book, unhurried())
	open := make([]mq.Tx, scaled(3000))
	ids := t.inParallel("Prepare", numbered("order", len(open)), func(i int, msg mq.Message) (err error) {
		open[i], err = p.Prepare(t.ctx, g.topic, msg)
		return err
	})
	time.Sleep(1500 * time.Millisecond)
	t.inParallel("Commit", numbered("order", len(open)), func(i int, _ mq.Message) error { return open[i].Commit(t.ctx) })
	t.shutDown(p)
	time.Sleep(2 * time.Second)

	last := t.open().joinProducers(g.topic, book)
	book.expectChecksOnlyOf(t, last.outlastChecks(g.topic, book))
	g.expect(ids...)
}

func tokenTellsAttemptsApart(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	book := &ledger{otherwise: mq.TxRollback}
	var checks atomic.Int64
	p := c.joinProducersWith(g.topic, func(ctx context.Context, half *mq.Prepared) (mq.TxState, error) {
		defer checks.Add(1)
		half.ID = half.Token
		return book.check(ctx, half)
	})
	for _, outcome := range []error{errDeclined, nil} {
		_, err := p.Send(t.ctx, g.topic, mq.Message{ID: "order"}, func(ctx context.Context, _ string) error {
			if outcome == nil {
				book.decide(mq.TxCommit, mq.TxToken(ctx))
			}
			return outcome
		})
		t.wantError(err, outcome, "Send")
	}
	t.until("the first is checked", func() bool { return checks.Load() > 0 })
	book.decide(mq.TxCommit, mq.TxTokenOf(p.prepare(g.topic, message("prepared"))))
	g.expect("order", "prepared")
}
