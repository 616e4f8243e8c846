package txn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/publish"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

const (
	// Most transactions are decided within holdHalf. The half of one that is not
	// waits in the broker, where it is in no other's way.
	holdHalf      = time.Second
	maxHeldHalves = 1000
	maxCheckPause = time.Minute
)

// halfOf returns what waits in the group's queue for an undecided message.
func (t *Producer) halfOf(msg *driver.Outgoing) *driver.Outgoing {
	half := &driver.Outgoing{Message: msg.Message, To: t.queue}
	half.Headers = stored.With(msg.Headers, map[string]string{stored.TxTopic: msg.To.Topic})
	if !msg.DueAt.IsZero() {
		half.Headers[stored.TxDue], half.DueAt = stored.FormatTime(msg.DueAt), time.Time{}
	}
	return half
}

// adopt stores a half that the broker has asked about. A busy broker can
// ask two members at once; a key brings both copies to one, which resolves only one.
func (t *Producer) adopt(ctx context.Context, msg *driver.Outgoing) error {
	half, mark := *msg, "1"
	if half.Key == "" {
		half.Key, mark = keyOf(&half.Message), stored.LentKey
	}
	half.Headers = stored.With(half.Headers, map[string]string{stored.TxAdopted: mark})
	return t.Publisher.Copy(ctx, t.halfOf(&half))
}

func keyOf(half *driver.Message) string { return cmp.Or(half.Headers[stored.TxKey], half.ID) }

// messageOf undoes halfOf.
func messageOf(half *driver.Message) *driver.Outgoing {
	out := &driver.Outgoing{Message: *half, To: driver.Address{Topic: half.Headers[stored.TxTopic]}}
	out.Headers, out.Attempts = stored.Without(half.Headers, driver.ReservedPrefix), 0
	if expires, ok := half.Headers[stored.Expires]; ok {
		out.Headers = stored.With(out.Headers, map[string]string{stored.Expires: expires})
	}
	out.DueAt = stored.ParseTime(half.Headers[stored.TxDue])
	return out
}

// handleHalf finishes a half once its transaction has been decided, by its
// producer or by the checker.
func (t *Producer) handleHalf(a *consume.Attempt, half *driver.Message) consume.Outcome {
	switch {
	case half.Headers[stored.TxHandover] != "":
		return reject(t.decisions.inherit(half.Body))
	case half.Headers[stored.TxTopic] == "":
		return reject(errors.New("not a prepared message"))
	}
	id := halfID{key: keyOf(half), adopted: half.Headers[stored.TxAdopted] != ""}
	if half.Headers[stored.TxAdopted] == stored.LentKey {
		half.Key = ""
	}
	if t.decisions.retire(id) {
		return consume.Outcome{}
	}

	if t.decisions.isBacklog(half) {
		return snooze(joinGrace)
	}

	// A broker may have cut the timestamp to the millisecond.
	age := time.Since(half.Timestamp) - time.Millisecond
	untilCheck := max(t.CheckAfter-age, t.decisions.untilInformed())
	hold := min(holdHalf-age, holdHalf)
	if t.CheckAfter-age <= joinGrace && t.decisions.untilInformed() <= max(t.CheckAfter-age, 0) {
		hold = untilCheck
	}
	if t.decisions.await(a, id, hold) {
		return consume.Outcome{}
	}
	if left := max(untilCheck-max(hold, 0), t.decisions.untilInformed()); left > 0 || wait.Closed(a.Draining()) || a.Err() != nil {
		// Not all the way to the check: the next member may check sooner.
		return snooze(min(left, max(age, 2*holdHalf), maxCheckPause))
	}

	err := t.resolve(a, id, half)
	age = time.Since(half.Timestamp)
	switch {
	case err == nil:
		return consume.Outcome{}
	case errors.Is(err, driver.ErrRejected), age >= t.ParkAfter && !driver.Retryable(err) && !errors.Is(err, errNotAsked):
		if errors.Is(err, driver.ErrRejected) {
			t.forget(id.key) // or a redrive would park it again untried
		}
		return reject(t.parking(half, err))
	}
	return snooze(min(max(age/4, min(t.CheckAfter, time.Second)), maxCheckPause))
}

func snooze(d time.Duration) consume.Outcome {
	return consume.Outcome{Action: consume.Snooze, Delay: d}
}

// reject parks a half for a reason, or finishes it for none.
func reject(reason error) consume.Outcome {
	if reason == nil {
		return consume.Outcome{}
	}
	return consume.Outcome{Action: consume.Reject, Err: reason}
}

// parking logs that a half is about to be parked, and returns the reason to store.
func (t *Producer) parking(half *driver.Message, err error) error {
	what, topic := "its outcome is still unknown", half.Headers[stored.TxTopic]
	if !errors.Is(err, errUnknown) {
		what = "the broker refused its commit"
	}
	t.Log.Error("mq: transaction parked; "+what, "id", half.ID, "topic", topic, "parked_in", stored.DeadLetters(t.queue).Topic, "error", err)
	return fmt.Errorf("prepared for topic %s: %w", topic, err)
}

// resolve asks the checker, and carries out its answer.
func (t *Producer) resolve(a *consume.Attempt, id halfID, half *driver.Message) (err error) {
	key := id.key
	if _, duplicate := t.resolving.LoadOrStore(key, nil); duplicate {
		return fmt.Errorf("%w with another copy of this half", errNotAsked)
	}
	defer t.resolving.Delete(key)
	decided := false
	x, verdict, err := t.openTx(key)
	defer func() {
		if x != nil && errors.Is(err, driver.ErrRejected) && x.setParking(true) {
			err = errNotAsked // its Send is parking it
		}
	}()
	if x == nil {
		decided, err = t.isDecidedInBroker(a, id, half)
	}
	if verdict == Unknown && !decided && err == nil {
		verdict, err = t.checks.ask(a, key, half, func() bool {
			_, meanwhile, _ := t.openTx(key)
			decided = t.decisions.retire(id)
			return !decided && meanwhile == Unknown
		})
	}
	if x == nil && verdict == Commit { // its producer may have committed while the checker ran
		decided, err = t.isDecidedInBroker(a, id, half)
	}
	if decided || t.decisions.retire(id) {
		return nil
	}
	if err != nil {
		return err
	}

	switch {
	case x != nil:
		err = x.decide(a, verdict) // so that its producer and the checker cannot both publish
	case verdict == Commit:
		err = t.publishOrphan(a, messageOf(half))
	}
	switch {
	case driver.Stored(err):
		t.decisions.resolved(id, verdict)
		return nil
	case errors.Is(err, ErrAborted), errors.Is(err, errCommitted), a.Err() != nil:
		return fmt.Errorf("%w: %w", errNotAsked, err) // its producer has decided otherwise meanwhile
	case !errors.Is(err, driver.ErrRejected):
		t.Log.Warn("mq: the checker's answer was not carried out; trying again later", "id", half.ID, "error", err)
	}
	return err
}

// isDecidedInBroker asks a broker whose half this was. Notices can be late or lost,
// and their sender dead, but the broker has every commit that it confirmed.
func (t *Producer) isDecidedInBroker(a *consume.Attempt, id halfID, half *driver.Message) (bool, error) {
	finder, finds := t.native.(driver.CommitFinder)
	if !finds || !id.adopted {
		return false, nil
	}
	began := time.Now()
	committed, err := finder.HasCommitted(a, half)
	if err != nil {
		return false, fmt.Errorf("%w: %w", errNotAsked, err)
	}
	// What held up the answer has held up the notices too.
	return committed || t.decisions.await(a, id, min(time.Since(began), joinGrace)), nil
}

// publishOrphan commits a message whose Tx is not in this process.
func (t *Producer) publishOrphan(ctx context.Context, out *driver.Outgoing) error {
	half, _, err := t.prepareNative(ctx, out) // the topic may take nothing but transactional messages
	if errors.Is(err, driver.ErrUnsupported) {
		return t.Publisher.Publish(ctx, out)
	}
	if errors.Is(err, driver.ErrUnreplicated) {
		return fmt.Errorf("%w: %s", driver.ErrUnavailable, err.Error()) // only a half was stored
	}
	if err == nil {
		_, err = publish.Persist(ctx, half.Commit)
	}
	return err
}
