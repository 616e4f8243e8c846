package mq

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mq/mq/driver"
)

// nativeCheckFloor is sooner than any broker asks about a half of its own.
const nativeCheckFloor = 250 * time.Millisecond

var errCommitted = fmt.Errorf("%w: the transaction has been committed", ErrInvalid)

// tx is a transaction that this process prepared.
type tx struct {
	producer   *txProducer
	id         string
	key        string // unlike the ID, unique
	preparedAt time.Time

	// These belong to whoever has set busy.
	out    driver.Outgoing // for Commit to publish, unless there is a half
	half   driver.Half
	resent bool // the broker may have a second half

	// These are guarded by the producer's mutex.
	busy     chan struct{} // closed when the write under way ends
	verdict  TxState
	settled  bool  // the verdict has been carried out
	rejected error // its commit reached some groups, so only its caller may repeat that
}

func (x *tx) ID() string { return x.id }

func (x *tx) Commit(ctx context.Context) error { return x.call(ctx, TxCommit) }

func (x *tx) Rollback(ctx context.Context, reason string) error {
	err := x.call(ctx, TxRollback)
	if err == nil {
		x.producer.log.Debug("mq: transaction rolled back", "id", x.id, "reason", reason)
	}
	return err
}

func (x *tx) call(ctx context.Context, verdict TxState) error {
	t := x.producer
	if err := t.enter(false); err != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		if x.settled {
			return x.agrees(verdict)
		}
		return err
	}
	defer t.leave()
	return x.decide(ctx, verdict)
}

// decide makes a decision, unless the opposite one has been made, and carries it out.
func (x *tx) decide(ctx context.Context, verdict TxState) error {
	t := x.producer
	t.mu.Lock()
	if x.verdict == TxUnknown {
		x.verdict = verdict
	}
	for x.busy != nil && x.verdict == verdict {
		busy := x.busy
		t.mu.Unlock()
		if err := await(ctx, busy); err != nil {
			return fmt.Errorf("%w: %w", ErrUnconfirmed, err)
		}
		t.mu.Lock()
	}
	if err := x.agrees(verdict); err != nil || x.settled {
		t.mu.Unlock()
		return err
	}
	x.busy = make(chan struct{})
	t.mu.Unlock()
	defer x.vacate()

	var err error
	switch {
	case x.half != nil && verdict == TxCommit:
		_, err = persist(ctx, x.half.Commit)
	case x.half != nil:
		_, err = persist(ctx, x.half.Rollback)
	case verdict == TxCommit:
		err = t.client.publisher.publish(ctx, &x.out)
	}
	if errors.Is(err, ErrRejected) {
		t.mu.Lock()
		x.rejected = err
		t.mu.Unlock()
	}
	if wasStored(err) {
		// A broker that has asked about its half has passed on a copy to retire.
		x.conclude(verdict, x.half == nil || x.resent || time.Since(x.preparedAt) >= nativeCheckFloor)
	}
	return err
}

// keyed returns the message with what its half needs to name the transaction.
func (x *tx) keyed() driver.Outgoing {
	out := x.out
	if x.key != x.id {
		out.Headers = with(out.Headers, map[string]string{headerTxKey: x.key})
	}
	return out
}

// park ends a transaction whose commit some group refused. Left to the checker, it
// might go to another member, which would send it to the other groups again.
func (x *tx) park(ctx context.Context, refusal error) error {
	t := x.producer
	t.mu.Lock()
	if x.busy != nil || x.settled || x.half != nil {
		t.mu.Unlock()
		return refusal
	}
	x.busy = make(chan struct{})
	t.mu.Unlock()
	defer x.vacate()

	parked := t.halfOf(new(x.keyed()))
	reason := t.parking(&parked.Message, refusal)
	parked.To = deadLettersOf(t.queue)
	parked.Headers = with(parked.Headers, deadLetterHeaders(t.queue, 1, errorText(reason)))
	err := t.client.publisher.publish(ctx, parked)
	if wasStored(err) {
		x.conclude(TxCommit, true)
	}
	return err
}

func (x *tx) agrees(verdict TxState) error {
	switch x.verdict {
	case verdict:
		return nil
	case TxRollback:
		return ErrTxAborted
	default:
		return errCommitted
	}
}

// conclude records a verdict that has been carried out. retire says that a half
// may be waiting to hear of it.
func (x *tx) conclude(verdict TxState, retire bool) {
	t := x.producer
	if retire {
		t.ledger.decide(x.key)
	}
	x.out = driver.Outgoing{}
	t.mu.Lock()
	defer t.mu.Unlock()
	x.verdict, x.settled = verdict, true
	delete(t.open, x.key)
}

func (x *tx) vacate() {
	x.producer.mu.Lock()
	defer x.producer.mu.Unlock()
	close(x.busy)
	x.busy = nil
}

// openTx returns this process's unsettled transaction of a key, if any, and its
// verdict so far.
func (t *txProducer) openTx(key string) (x *tx, verdict TxState, rejected error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if x := t.open[key]; x != nil {
		return x, x.verdict, x.rejected
	}
	return nil, TxUnknown, nil
}

// learn takes in what another member's checker has decided and carried out.
func (t *txProducer) learn(keys []string, verdict TxState) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, key := range keys {
		if x := t.open[key]; x != nil && (x.verdict == TxUnknown || x.verdict == verdict) {
			x.verdict, x.settled = verdict, true
			delete(t.open, key)
		}
	}
}

// forgetAbandoned drops transactions so old that their halves have been resolved
// or parked, although no notice of it came.
func (t *txProducer) forgetAbandoned() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for key, x := range t.open {
		if time.Since(x.preparedAt)-decisionLife > max(t.checkAfter, t.parkAfter) {
			delete(t.open, key)
		}
	}
}

// String keeps formatting away from the client's settings.
func (x *tx) String() string { return "mq.Tx(" + x.id + ")" }
