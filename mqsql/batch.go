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

// batch is the lanes that one round starts, by name. There is no cursor: it begins at
// the oldest row that can be seen, so one that commits late is simply in a later batch.
type batch map[string]*lane

func (b batch) lane(name string) *lane {
	if b[name] == nil {
		b[name] = &lane{name: name}
	}
	return b[name]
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
		l := b.lane(c.lane)
		l.seqs = append(l.seqs, c.seq)
	}
	if err := t.applyHolds(ctx, b); err != nil {
		return nil, err
	}

	var seqs []int64
	for _, l := range b {
		seqs = append(seqs, l.seqs...)
	}
	loaded, err := t.load(ctx, seqs)
	for _, l := range b {
		for _, seq := range l.seqs {
			if r := loaded[seq]; r != nil {
				l.rows = append(l.rows, r)
			}
		}
	}
	return b, err
}

// learn takes in what the ended lanes show of the broker and of their topics.
func (t *term) learn(ended []*lane) {
	now := time.Now()
	for _, l := range ended {
		if l.answered() {
			t.lastAnswer = now
		}
		if l.confirmed > 0 {
			delete(t.failing, l.rows[0].topic)
		}
		if l.confirmed > 0 && l.rows[0].msg.DeliverAt.IsZero() { // a delayed one has yet to meet the queues
			delete(t.rejecting, l.rows[0].topic)
		}
	}
	for _, l := range ended {
		if l.failed() {
			t.failing[l.rows[0].topic] = true
		}
		if l.rejected() {
			t.rejecting[l.rows[0].topic] = now.Add(rejectedWait)
		}
	}
}

// metOutage reports whether the broker has answered nothing since l started.
func (t *term) metOutage(l *lane) bool { return t.lastAnswer.Before(l.started) }

// record deletes what was confirmed and holds what failed. It may be repeated.
func (t *term) record(ctx context.Context, ended []*lane) error {
	var confirmed []int64
	for _, l := range ended {
		for _, r := range l.rows[:l.confirmed] {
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

// report writes one line for the lanes that failed, however many they are.
func (t *term) report(ended []*lane) {
	var example *lane
	failed, unreplicated, outage := 0, 0, true
	for _, l := range ended {
		if unreplicated += l.unreplicated; l.failed() {
			failed, outage = failed+1, outage && t.metOutage(l)
			if backoff.WorthLogging(l.hold.attempts + 1) {
				example = l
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
