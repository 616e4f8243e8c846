package txn

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/publish"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

// nativeCheckFloor is sooner than a broker asks about a half of its own, unless it has
// fallen behind. A quicker commit is not announced: [driver.CommitFinder] tells of it.
const nativeCheckFloor = 250 * time.Millisecond

// ErrAborted means that the transaction has been rolled back.
var ErrAborted = errors.New("mq: transaction rolled back")

var errCommitted = fmt.Errorf("%w: the transaction has been committed", driver.ErrInvalid)

// Tx is a transaction that this process prepared.
type Tx struct {
	producer   *Producer
	id         string
	key        string // unlike the ID, unique
	preparedAt time.Time

	// These belong to whoever has set writing.
	out    driver.Outgoing // for Commit to publish, unless there is a half
	half   driver.Half
	resent bool // the broker may have a second half

	// These are guarded by the producer's mutex.
	writing  chan struct{} // closed when the write under way ends
	verdict  Verdict
	settled  bool  // the verdict has been carried out
	rejected error // its commit reached some groups, so only its caller may repeat that
	parking  bool  // Send or a check has taken on parking it
}

// ID is the message's.
func (x *Tx) ID() string { return x.id }

// Token names the transaction.
func (x *Tx) Token() string { return x.key }

// Commit publishes the message.
func (x *Tx) Commit(ctx context.Context) error { return x.call(ctx, Commit) }

// Rollback discards the message.
func (x *Tx) Rollback(ctx context.Context, reason string) error {
	err := x.call(ctx, Rollback)
	if err == nil {
		x.producer.Log.Debug("mq: transaction rolled back", "id", x.id, "reason", reason)
	}
	return err
}

func (x *Tx) call(ctx context.Context, verdict Verdict) error {
	t := x.producer
	if err := t.enter(false); err != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		if x.settled {
			return x.agreesLocked(verdict)
		}
		return err
	}
	defer t.leave()
	t.mu.Lock()
	if x.verdict == verdict {
		x.rejected = nil
	}
	t.mu.Unlock()
	return x.decide(ctx, verdict)
}

// decide makes a decision, unless the opposite one has been made, and carries it out.
func (x *Tx) decide(ctx context.Context, verdict Verdict) error {
	t := x.producer
	t.mu.Lock()
	if x.verdict == Unknown {
		x.verdict = verdict
	}
	for x.writing != nil && x.verdict == verdict {
		writing := x.writing
		t.mu.Unlock()
		if err := wait.For(ctx, writing); err != nil {
			return fmt.Errorf("%w: %w", driver.ErrUnconfirmed, err)
		}
		t.mu.Lock()
	}
	if err := x.agreesLocked(verdict); err != nil || x.settled {
		t.mu.Unlock()
		return err
	}
	if rejected := x.rejected; rejected != nil {
		t.mu.Unlock()
		return rejected
	}
	x.writing = make(chan struct{})
	t.mu.Unlock()
	defer x.endWrite()

	var err error
	switch {
	case x.half != nil && verdict == Commit:
		_, err = publish.Persist(ctx, x.half.Commit)
	case x.half != nil:
		_, err = publish.Persist(ctx, x.half.Rollback)
	case verdict == Commit:
		err = t.Publisher.Publish(ctx, &x.out)
	}
	if errors.Is(err, driver.ErrRejected) {
		t.mu.Lock()
		x.rejected = err
		t.mu.Unlock()
	}
	if driver.Stored(err) {
		// A broker that has asked about its half has passed on a copy to retire.
		x.conclude(verdict, x.half == nil || x.resent || verdict == Rollback || time.Since(x.preparedAt) >= nativeCheckFloor)
	}
	return err
}

// keyed returns the message with what its half needs to name the transaction.
func (x *Tx) keyed() driver.Outgoing {
	out := x.out
	if x.key != x.id {
		out.Headers = stored.With(out.Headers, map[string]string{stored.TxKey: x.key})
	}
	return out
}

// park ends a transaction whose commit some group refused. Left to the checker, it
// might go to another member, which would send it to the other groups again.
func (x *Tx) park(ctx context.Context, refusal error) error {
	t := x.producer
	t.mu.Lock()
	if x.writing != nil || x.settled || x.half != nil {
		t.mu.Unlock()
		return refusal
	}
	if x.parking {
		t.mu.Unlock()
		return nil
	}
	x.writing, x.parking = make(chan struct{}), true
	t.mu.Unlock()
	defer x.endWrite()

	half := t.halfOf(new(x.keyed())).Message
	err := t.Publisher.Publish(ctx, stored.DeadLetterOf(half, t.queue, stored.ErrorText(t.parking(&half, refusal))))
	if driver.Stored(err) {
		x.conclude(Commit, true)
	} else {
		x.setParking(false)
	}
	return err
}

func (x *Tx) setParking(parking bool) (was bool) {
	x.producer.mu.Lock()
	defer x.producer.mu.Unlock()
	was, x.parking = x.parking, parking
	return was
}

func (x *Tx) agreesLocked(verdict Verdict) error {
	switch x.verdict {
	case verdict:
		return nil
	case Rollback:
		return ErrAborted
	default:
		return errCommitted
	}
}

// conclude records a verdict that has been carried out. retire says that a half
// may be waiting to hear of it.
func (x *Tx) conclude(verdict Verdict, retire bool) {
	t := x.producer
	switch {
	case retire && x.half != nil:
		t.decisions.decide(x.key, adoptedLife)
	case retire:
		t.decisions.decide(x.key, decisionLife)
	}
	x.out = driver.Outgoing{}
	t.mu.Lock()
	defer t.mu.Unlock()
	x.verdict, x.settled = verdict, true
	delete(t.open, x.key)
}

func (x *Tx) endWrite() {
	x.producer.mu.Lock()
	defer x.producer.mu.Unlock()
	close(x.writing)
	x.writing = nil
}

// openTx returns this process's unsettled transaction of a key, if any, and its
// verdict so far.
func (t *Producer) openTx(key string) (x *Tx, verdict Verdict, rejected error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if x := t.open[key]; x != nil {
		return x, x.verdict, x.rejected
	}
	return nil, Unknown, nil
}

// learn takes in what another member's checker has decided and carried out.
func (t *Producer) learn(keys []string, verdict Verdict) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, key := range keys {
		if x := t.open[key]; x != nil && (x.verdict == Unknown || x.verdict == verdict) {
			x.verdict, x.settled = verdict, true
			delete(t.open, key)
		}
	}
}

// forgetAbandoned drops transactions so old that their halves have been resolved
// or parked, although no notice of it came.
func (t *Producer) forgetAbandoned() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for key, x := range t.open {
		if time.Since(x.preparedAt)-decisionLife > max(t.CheckAfter, t.ParkAfter) {
			delete(t.open, key)
		}
	}
}

// String keeps formatting away from the client's settings.
func (x *Tx) String() string { return "mq.Tx(" + x.id + ")" }
