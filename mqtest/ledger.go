package mqtest

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq"
)

// checkAfter is how long the suite's transactions may stay open unchecked.
const checkAfter = time.Second

// ledger stands for a producer's database, and records what its checker is asked.
type ledger struct {
	otherwise mq.TxState // the answer for what was never decided

	mu        sync.Mutex
	decisions map[string]mq.TxState
	checks    map[string][]inquiry
}

type inquiry struct {
	mq.Prepared
	at time.Time
}

func (l *ledger) decide(state mq.TxState, ids ...string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.decisions == nil {
		l.decisions = map[string]mq.TxState{}
	}
	for _, id := range ids {
		l.decisions[id] = state
	}
}

// check is an [mq.Checker].
func (l *ledger) check(_ context.Context, p *mq.Prepared) (mq.TxState, error) {
	asked := inquiry{*p, time.Now()}
	asked.Body = bytes.Clone(p.Body)

	l.mu.Lock()
	defer l.mu.Unlock()
	if l.checks == nil {
		l.checks = map[string][]inquiry{}
	}
	l.checks[p.ID] = append(l.checks[p.ID], asked)
	if state, decided := l.decisions[p.ID]; decided {
		return state, nil
	}
	return l.otherwise, nil
}

func (l *ledger) checksOf(id string) []inquiry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.checks[id])
}

// awaitChecks waits until the checker has been asked n times about each ID.
func (l *ledger) awaitChecks(t *trial, n int, ids ...string) {
	t.Helper()
	for _, id := range ids {
		if !t.reaches(n, func() int { return len(l.checksOf(id)) }) {
			t.Fatalf("the checker was asked %d times about %s, want %d", len(l.checksOf(id)), id, n)
		}
	}
}

func (l *ledger) expectChecksOnlyOf(t *trial, ids ...string) {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	others := slices.DeleteFunc(slices.Collect(maps.Keys(l.checks)), func(id string) bool { return slices.Contains(ids, id) })
	if len(others) > 0 {
		t.Errorf("the checker was asked about decided transactions: %s", some(others))
	}
}

// producer is an [mq.TxProducer] whose lower-case methods fail the check on an error.
type producer struct {
	mq.TxProducer
	t *trial
}

// joinProducers joins a producer group. The suite names each after its topic.
func (c *client) joinProducers(group string, l *ledger, opts ...mq.TxOption) producer {
	c.t.Helper()
	return c.joinProducersWith(group, l.check, opts...)
}

func (c *client) joinProducersWith(group string, check mq.Checker, opts ...mq.TxOption) producer {
	c.t.Helper()
	// The context must bound this call alone.
	ctx, cancel := context.WithCancel(c.t.ctx)
	defer cancel()
	p, err := c.TxProducer(ctx, group, check, append([]mq.TxOption{mq.WithCheckAfter(checkAfter)}, opts...)...)
	c.t.must(err, "TxProducer")
	return producer{p, c.t}
}

func (p producer) prepare(topic string, msg mq.Message) mq.Tx {
	p.t.Helper()
	tx, err := p.Prepare(p.t.ctx, topic, msg)
	p.t.must(err, "Prepare")
	return tx
}

// send returns the error of a Send whose local work is the given function.
func (p producer) send(topic string, msg mq.Message, local func() error) error {
	_, err := p.Send(p.t.ctx, topic, msg, func(context.Context, string) error { return local() })
	return err
}

// outlastChecks leaves a transaction to the checker, and waits until it has been
// asked. Any earlier one that was going to be checked has had its turn by then.
func (p producer) outlastChecks(topic string, l *ledger) (id string) {
	p.t.Helper()
	id = "sentinel-" + uniqueName()
	l.decide(mq.TxRollback, id)
	p.prepare(topic, message(id))
	l.awaitChecks(p.t, 1, id)
	return id
}
