package mqsql

import (
	"context"
	"time"

	"github.com/mq/mq/internal/backoff"
)

// A batch takes up to this much of new rows, and as much again of retries.
const (
	maxBatchRows  = 1000
	maxBatchBytes = 8 << 20
)

// batch is what one round starts, by order key. There is no cursor: it begins at
// the oldest row that can be seen, so one that commits late is simply in a later batch.
type batch map[string]*keyBatch

func (b batch) of(orderKey string) *keyBatch {
	if b[orderKey] == nil {
		b[orderKey] = &keyBatch{orderKey: orderKey}
	}
	return b[orderKey]
}

func (t *term) read(ctx context.Context) (batch, error) {
	b := batch{}
	if t.inFlight.full() {
		return b, nil
	}
	chosen, err := t.choose(ctx)
	if err != nil {
		return nil, err
	}
	for _, c := range chosen {
		k := b.of(c.orderKey)
		k.seqs = append(k.seqs, c.seq)
	}
	if err := t.applyHolds(ctx, b); err != nil {
		return nil, err
	}

	var seqs []int64
	for _, k := range b {
		seqs = append(seqs, k.seqs...)
	}
	loaded, err := t.load(ctx, seqs)
	for _, k := range b {
		for _, seq := range k.seqs {
			if r := loaded[seq]; r != nil {
				k.rows = append(k.rows, r)
			}
		}
	}
	return b, err
}

// learn takes in what the ended keys show of the broker and of their topics.
func (t *term) learn(ended []*keyBatch) {
	now := time.Now()
	for _, k := range ended {
		if k.answered() {
			t.lastAnswer = now
		}
		if k.confirmed > 0 {
			delete(t.failing, k.rows[0].topic)
		}
		if k.confirmed > 0 && k.rows[0].msg.DeliverAt.IsZero() { // a delayed one has yet to meet the queues
			delete(t.rejecting, k.rows[0].topic)
		}
	}
	for _, k := range ended {
		if k.failed() {
			t.failing[k.rows[0].topic] = true
		}
		if k.rejected() {
			t.rejecting[k.rows[0].topic] = now.Add(rejectedWait)
		}
	}
}

// metOutage reports whether the broker has answered nothing since k started.
func (t *term) metOutage(k *keyBatch) bool { return t.lastAnswer.Before(k.started) }

// record deletes what was confirmed and holds what failed. It may be repeated.
func (t *term) record(ctx context.Context, ended []*keyBatch) error {
	var confirmed []int64
	for _, k := range ended {
		for _, r := range k.rows[:k.confirmed] {
			confirmed = append(confirmed, r.seq)
		}
	}
	return t.transact(ctx, func(tx session) error {
		if err := t.renew(ctx, tx); err != nil {
			return err
		}
		if err := deleteRows(ctx, t.Store, tx, "{outbox}", "seq", confirmed); err != nil {
			return err
		}
		return t.updateHolds(ctx, tx, ended)
	})
}

// report writes one line for the keys that failed, however many they are.
func (t *term) report(ended []*keyBatch) {
	var example *keyBatch
	failed, unreplicated, outage := 0, 0, true
	for _, k := range ended {
		if unreplicated += k.unreplicated; k.failed() {
			failed, outage = failed+1, outage && t.metOutage(k)
			if backoff.WorthLogging(k.hold.attempts + 1) {
				example = k
			}
		}
	}
	if unreplicated > 0 {
		if t.unreplicatedRounds++; backoff.WorthLogging(t.unreplicatedRounds) {
			t.log.Warn("mqsql: the broker stored messages without replicating or flushing them; they count as sent", "messages", unreplicated)
		}
	}
	switch {
	case failed > 0 && outage:
		t.log.Warn("mqsql: the broker confirms nothing; messages wait in the outbox", "failed", failed)
	case example != nil:
		r := example.rows[example.confirmed]
		t.log.Error("mqsql: a message was not published; it and the later ones of its key wait in the outbox",
			"seq", r.seq, "topic", r.topic, "id", r.msg.ID, "attempts", example.hold.attempts+1, "error", example.failure, "failed", failed)
	}
}
