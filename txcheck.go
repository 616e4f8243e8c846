package mq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mq/mq/driver"
)

// These names are stored in brokers, and must never change.
const (
	txPrefix      = driver.ReservedPrefix + "tx-"
	headerTxKey   = txPrefix + "key" // absent when the ID serves
	headerTxTopic = txPrefix + "topic"
	headerTxDue   = txPrefix + "due"
	// headerTxAdopted marks a half that came from the broker's own. Its value is
	// lentKey if the Key is not the user's.
	headerTxAdopted = txPrefix + "adopted"
	lentKey         = "key"
	// headerTxHandover marks, among the halves, the decisions of a member that has left.
	headerTxHandover = txPrefix + "handover"

	txGroup = "producers"
)

const (
	// Most transactions are decided within holdHalf. The half of one that is not
	// waits in the broker, where it is in no other's way.
	holdHalf      = time.Second
	maxHeldHalves = 1000
	maxCheckPause = time.Minute
)

func halvesOf(group string) driver.Address {
	return driver.Address{Topic: driver.Derive("tx", group), Group: txGroup}
}

func noticesOf(group string) driver.Address {
	return driver.Address{Topic: driver.Derive("txnotes", group), Group: txGroup}
}

// ParkedTopic names the dead-letter topic that holds the messages of a producer
// group whose outcome stayed unknown past [WithParkAfter]. [Client.DeadLetters]
// lists them, and [Client.Redrive] has the checker asked again.
func ParkedTopic(producerGroup string) string {
	return deadLettersOf(halvesOf(producerGroup)).Topic
}

// storeHalf puts an undecided message in the group's queue.
func (t *txProducer) storeHalf(ctx context.Context, msg *driver.Outgoing) error {
	return t.client.publisher.publish(ctx, t.halfOf(msg))
}

func (t *txProducer) halfOf(msg *driver.Outgoing) *driver.Outgoing {
	half := &driver.Outgoing{Message: msg.Message, To: t.queue}
	half.Headers = with(msg.Headers, map[string]string{headerTxTopic: msg.To.Topic})
	if !msg.DueAt.IsZero() {
		half.Headers[headerTxDue], half.DueAt = formatTime(msg.DueAt), time.Time{}
	}
	return half
}

// adopt is storeHalf for a half that the broker has asked about. A busy broker can
// ask two members at once; a key brings both copies to one, which resolves only one.
func (t *txProducer) adopt(ctx context.Context, msg *driver.Outgoing) error {
	half, mark := *msg, "1"
	if half.Key == "" {
		half.Key, mark = keyOf(&half.Message), lentKey
	}
	half.Headers = with(half.Headers, map[string]string{headerTxAdopted: mark})
	if err := t.storeHalf(ctx, &half); !wasStored(err) {
		return err
	}
	return nil
}

func keyOf(half *driver.Message) string { return cmp.Or(half.Headers[headerTxKey], half.ID) }

// messageOf undoes storeHalf.
func messageOf(half *driver.Message) *driver.Outgoing {
	out := &driver.Outgoing{Message: *half, To: driver.Address{Topic: half.Headers[headerTxTopic]}}
	out.Headers, out.Attempts = without(half.Headers, driver.ReservedPrefix), 0
	out.DueAt = parseTime(half.Headers[headerTxDue])
	return out
}

// handleHalf finishes a half once its transaction has been decided, by its
// producer or by the checker.
func (t *txProducer) handleHalf(ctx context.Context, d *Delivery) error {
	half, ours := d.stored()
	switch {
	case !ours:
		return nil
	case half.Headers[headerTxHandover] != "":
		return t.ledger.inherit(half.Body)
	case half.Headers[headerTxTopic] == "":
		return Permanent(errors.New("not a prepared message"))
	}
	key, adopted := keyOf(&half), half.Headers[headerTxAdopted]
	if adopted == lentKey {
		half.Key = ""
	}
	if adopted != "" {
		t.ledger.expectTwin(key)
	}
	if t.ledger.retire(key) {
		return nil
	}

	if t.ledger.isBacklog(&half) {
		return Snooze(joinGrace)
	}

	// A broker may have cut the timestamp to the millisecond.
	age := time.Since(half.Timestamp) - time.Millisecond
	untilCheck := max(t.checkAfter-age, t.ledger.untilInformed())
	hold := min(holdHalf-age, holdHalf)
	if t.checkAfter-age <= joinGrace && t.ledger.untilInformed() <= max(t.checkAfter-age, 0) {
		hold = untilCheck
	}
	if t.ledger.await(ctx, key, hold) {
		return nil
	}
	if left := max(untilCheck-max(hold, 0), t.ledger.untilInformed()); left > 0 || isClosed(Draining(ctx)) || ctx.Err() != nil {
		// Not all the way to the check: the next member may check sooner.
		return Snooze(min(left, max(age, 2*holdHalf), maxCheckPause))
	}

	err := t.resolve(ctx, key, &half)
	age = time.Since(half.Timestamp)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrRejected), age >= t.parkAfter && !transient(err) && !errors.Is(err, errNotAsked):
		if errors.Is(err, ErrRejected) {
			t.forget(key) // or a redrive would park it again untried
		}
		return Permanent(t.parking(&half, err))
	}
	return Snooze(min(max(age/4, min(t.checkAfter, time.Second)), maxCheckPause))
}

// parking logs that a half is about to be parked, and returns the reason to store.
func (t *txProducer) parking(half *driver.Message, err error) error {
	what, topic := "its outcome is still unknown", half.Headers[headerTxTopic]
	if !errors.Is(err, errUnknown) {
		what = "the broker refused its commit"
	}
	t.log.Error("mq: transaction parked; "+what, "id", half.ID, "topic", topic, "parked_in", ParkedTopic(t.group), "error", err)
	return fmt.Errorf("prepared for topic %s: %w", topic, err)
}

// resolve asks the checker, and carries out its answer.
func (t *txProducer) resolve(ctx context.Context, key string, half *driver.Message) error {
	if _, twin := t.resolving.LoadOrStore(key, nil); twin {
		return fmt.Errorf("%w with another copy of this half", errNotAsked)
	}
	defer t.resolving.Delete(key)
	decided := false
	x, verdict, err := t.openTx(key)
	if verdict == TxUnknown {
		verdict, err = t.checks.ask(ctx, key, half, func() bool {
			_, meanwhile, _ := t.openTx(key)
			decided = t.ledger.retire(key)
			return !decided && meanwhile == TxUnknown
		})
	}
	if decided || t.ledger.retire(key) {
		return nil
	}
	if err != nil {
		return err
	}

	switch {
	case x != nil:
		err = x.decide(ctx, verdict) // so that its producer and the checker cannot both publish
	case verdict == TxCommit:
		err = t.publishOrphan(ctx, messageOf(half))
	}
	switch {
	case wasStored(err):
		t.ledger.resolved(key, verdict)
		return nil
	case errors.Is(err, ErrTxAborted), errors.Is(err, errCommitted), ctx.Err() != nil:
		return fmt.Errorf("%w: %w", errNotAsked, err) // its producer has decided otherwise meanwhile
	case !errors.Is(err, ErrRejected):
		t.log.Warn("mq: the checker's answer was not carried out; trying again later", "id", half.ID, "error", err)
	}
	return err
}

// publishOrphan commits a message whose Tx is not in this process.
func (t *txProducer) publishOrphan(ctx context.Context, out *driver.Outgoing) error {
	if !t.isNative(out) {
		return t.client.publisher.publish(ctx, out)
	}
	// The topic may take nothing but transactional messages.
	half, _, err := t.prepareNative(ctx, out)
	if err == nil {
		_, err = persist(ctx, half.Commit)
	}
	return err
}
