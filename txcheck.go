package mq

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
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
	half := driver.Outgoing{Message: msg.Message, To: t.queue}
	half.Headers = with(msg.Headers, map[string]string{headerTxTopic: msg.To.Topic})
	if !msg.DueAt.IsZero() {
		half.Headers[headerTxDue], half.DueAt = formatTime(msg.DueAt), time.Time{}
	}
	return t.client.publisher.publish(ctx, &half)
}

// adopt is storeHalf for a half that the broker has asked about. A busy broker can
// ask two members at once; a key brings both copies to one, which resolves only one.
func (t *txProducer) adopt(ctx context.Context, msg *driver.Outgoing) error {
	half, mark := *msg, "1"
	if half.Key == "" {
		half.Key, mark = keyOf(&half.Message), lentKey
	}
	half.Headers = with(half.Headers, map[string]string{headerTxAdopted: mark})
	return t.storeHalf(ctx, &half)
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

	// A broker may have cut the timestamp to the millisecond.
	age := time.Since(half.Timestamp) - time.Millisecond
	untilCheck := max(t.checkAfter-age, t.ledger.untilInformed())
	hold := min(holdHalf-age, holdHalf)
	if untilCheck <= joinGrace {
		hold = untilCheck
	}
	if t.ledger.await(ctx, key, hold) {
		return nil
	}
	if hold < untilCheck || isClosed(Draining(ctx)) || ctx.Err() != nil {
		// Not all the way to the check: the next member may check sooner.
		return Snooze(min(untilCheck-hold, max(age, 2*holdHalf), maxCheckPause))
	}

	err := t.resolve(ctx, key, &half)
	if err == nil {
		return nil
	}
	if age = time.Since(half.Timestamp); age >= t.parkAfter && errors.Is(err, errUnknown) {
		t.log.Error("mq: transaction parked; its outcome is still unknown", "id", half.ID,
			"topic", half.Headers[headerTxTopic], "parked_in", ParkedTopic(t.group), "error", err)
		return Permanent(fmt.Errorf("prepared for topic %s: %w", half.Headers[headerTxTopic], err))
	}
	return Snooze(min(max(age/4, min(t.checkAfter, time.Second)), maxCheckPause))
}

var errUnknown = errors.New("the checker does not know the outcome")

// resolve asks the checker, and carries out its answer.
func (t *txProducer) resolve(ctx context.Context, key string, half *driver.Message) error {
	if _, twin := t.resolving.LoadOrStore(key, nil); twin {
		return errors.New("another copy of this half is being resolved")
	}
	defer t.resolving.Delete(key)
	select {
	case t.checking <- struct{}{}:
	case <-Draining(ctx):
		return ErrClosed
	}
	x, verdict := t.openTx(key)
	decided, err := t.ledger.retire(key), error(nil)
	if !decided && verdict == TxUnknown {
		verdict, err = t.ask(ctx, half)
	}
	<-t.checking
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
	if err != nil {
		t.log.Warn("mq: the checker's answer was not carried out; trying again later", "id", half.ID, "error", err)
		return err
	}
	t.ledger.resolved(key, verdict)
	return nil
}

// ask returns errUnknown for anything but a clear answer.
func (t *txProducer) ask(ctx context.Context, half *driver.Message) (verdict TxState, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			t.log.Error("mq: checker panicked", "id", half.ID, "panic", cause, "stack", string(debug.Stack()))
			err = fmt.Errorf("%w: panic: %v", errUnknown, cause)
		}
	}()
	ctx, cancel := bounded(ctx)
	defer cancel()
	prepared := &Prepared{Message: fromWire(half, bytes.Clone(half.Body)), Topic: half.Headers[headerTxTopic], PreparedAt: half.Timestamp}
	switch verdict, err = t.check(ctx, prepared); {
	case err != nil:
		t.log.Warn("mq: checker failed; asking again later", "id", half.ID, "error", err)
		return TxUnknown, fmt.Errorf("%w: %w", errUnknown, err)
	case verdict != TxCommit && verdict != TxRollback:
		return TxUnknown, errUnknown
	}
	return verdict, nil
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
