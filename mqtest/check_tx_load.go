package mqtest

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq"
)

// inParallel calls do for each message from many goroutines, and returns the IDs.
func (t *trial) inParallel(what string, msgs []mq.Message, do func(i int, msg mq.Message) error) []string {
	t.Helper()
	const goroutines = 48
	failures := make(chan error, goroutines)
	var workers sync.WaitGroup
	for first := range goroutines {
		workers.Go(func() {
			for i := first; i < len(msgs); i += goroutines {
				if err := do(i, msgs[i]); err != nil {
					failures <- err
					return
				}
			}
		})
	}
	workers.Wait()
	close(failures)
	t.must(<-failures, what)

	ids := make([]string, len(msgs))
	for i, msg := range msgs {
		ids[i] = msg.ID
	}
	return ids
}

// expectNothingLeftToCheck has an impatient producer join a group whose other
// members have left, so that it would be asked about any half that they left.
func (t *trial) expectNothingLeftToCheck(topic string, book *ledger) {
	t.Helper()
	last := t.open().joinProducers(topic, book, mq.WithCheckAfter(8*checkAfter))
	book.expectChecksOnlyOf(t, last.outlastChecks(topic, book))
}

// Three producers share the work, and each restarts cleanly on the way.
func manyCommitsNeedNoCheck(t *trial) {
	const rounds = 4
	g := t.open().consume(uniqueName(), billing, nil)
	book := &ledger{otherwise: mq.TxCommit}
	clients, producers := make([]*client, 3), make([]producer, 3)
	join := func(i int) {
		clients[i] = t.open()
		producers[i] = clients[i].joinProducers(g.topic, book, unhurried())
	}
	for i := range producers {
		join(i)
	}

	var ids []string
	for round := range rounds {
		ids = append(ids, t.inParallel("Send", numbered(fmt.Sprint("order-", round), scaled(10_000)/rounds), func(i int, msg mq.Message) error {
			return producers[i%len(producers)].send(g.topic, msg, succeed)
		})...)
		if round < len(producers) {
			t.shutDown(clients[round])
			join(round)
		}
	}
	for _, c := range clients {
		t.shutDown(c)
	}
	t.expectNothingLeftToCheck(g.topic, book)
	g.expect(ids...)
}

// The local work outlasts the broker's own first check, if it has one, and another
// member comes and goes meanwhile.
func slowTransactionsNeedNoCheck(t *trial) {
	g := t.open().consume(uniqueName(), billing, nil)
	book := &ledger{otherwise: mq.TxCommit}
	join := func() producer { return t.open().joinProducers(g.topic, book, unhurried()) }
	p, leaving, staying := join(), join(), join()

	var txs []mq.Tx
	for _, msg := range numbered("order", 20) {
		txs = append(txs, p.prepare(g.topic, msg))
	}
	time.Sleep(2500 * time.Millisecond)
	t.shutDown(leaving)
	var committed []string
	for pair := range slices.Chunk(txs, 2) {
		t.must(pair[0].Commit(t.ctx), "Commit")
		t.must(pair[1].Rollback(t.ctx, "out of stock"), "Rollback")
		committed = append(committed, pair[0].ID())
	}
	t.shutDown(p)
	t.shutDown(staying)
	t.expectNothingLeftToCheck(g.topic, book)
	g.expect(committed...)
}

func openTransactionsStallNothing(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	book := new(ledger)
	p := c.joinProducers(g.topic, book, mq.WithCheckAfter(4*checkAfter))

	open := make([]mq.Tx, scaled(3000))
	ids := t.inParallel("Prepare", numbered("open", len(open)), func(i int, msg mq.Message) (err error) {
		open[i], err = p.Prepare(t.ctx, g.topic, msg)
		return err
	})
	book.decide(mq.TxCommit, "checked")
	p.prepare(g.topic, message("checked"))
	t.must(p.send(g.topic, message("sent"), succeed), "Send")
	g.expect("sent", "checked")

	t.inParallel("Commit", numbered("open", len(open)), func(i int, _ mq.Message) error { return open[i].Commit(t.ctx) })
	g.expect(append(ids, "sent", "checked")...)
}
