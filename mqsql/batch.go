package mqsql

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/backoff"
)

const (
	// A batch takes up to this much of new rows, and as much again of retries.
	maxBatchRows  = 1000
	maxBatchBytes = 8 << 20

	// maxLaneTime keeps a long lane from delaying the next batch.
	maxLaneTime = 500 * time.Millisecond
)

// batch is the work of one round. There is no cursor: it starts from the oldest
// row that can be seen, so one that commits late is simply in a later batch.
type batch struct {
	lanes  map[string]*lane
	outage bool // nothing was confirmed, and the broker refused nothing
}

// lane is the rows of a batch that go one after another: those of a topic and
// key, or a single row with no key.
type lane struct {
	hold    hold    // zero unless an earlier round left one
	retry   bool    // the hold is due
	seqs    []int64 // to publish
	waiting []int64 // to put behind the hold

	rows      []*row // those of seqs that still exist
	confirmed int
	failure   error // of rows[confirmed]
}

// laneName is part of the stored format.
func laneName(seq int64, topic, key string) string {
	if key == "" {
		return "#" + strconv.FormatInt(seq, 10)
	}
	return topic + "/" + key
}

func (b *batch) lane(name string) *lane {
	if b.lanes[name] == nil {
		b.lanes[name] = &lane{}
	}
	return b.lanes[name]
}

func (t *term) read(ctx context.Context) (*batch, error) {
	chosen, err := t.choose(ctx)
	if err != nil {
		return nil, err
	}
	b := &batch{lanes: map[string]*lane{}}
	for _, c := range chosen {
		l := b.lane(c.lane)
		l.seqs = append(l.seqs, c.seq)
	}
	if err := t.applyHolds(ctx, b); err != nil {
		return nil, err
	}

	var seqs []int64
	for _, l := range b.lanes {
		seqs = append(seqs, l.seqs...)
	}
	loaded, err := t.load(ctx, seqs)
	for _, l := range b.lanes {
		for _, seq := range l.seqs {
			if r := loaded[seq]; r != nil {
				l.rows = append(l.rows, r)
			}
		}
	}
	return b, err
}

// publish runs the lanes side by side, which lets the client share its writes among
// them. It returns an error only if the producer is closed.
func (b *batch) publish(ctx context.Context, stop <-chan struct{}, producer mq.Producer) (closed error) {
	until := time.Now().Add(maxLaneTime)
	var running sync.WaitGroup
	for _, l := range b.lanes {
		running.Go(func() { l.publish(ctx, stop, until, producer) })
	}
	running.Wait()

	b.outage = true
	for _, l := range b.lanes {
		if errors.Is(l.failure, mq.ErrClosed) {
			closed = mq.ErrClosed
		}
		if l.confirmed > 0 || l.failure != nil && !transient(l.failure) {
			b.outage = false
		}
	}
	return closed
}

func (l *lane) publish(ctx context.Context, stop <-chan struct{}, until time.Time, producer mq.Producer) {
	for _, r := range l.rows {
		err := r.broken
		if err == nil {
			_, err = producer.Publish(ctx, r.topic, r.msg)
		}
		if err != nil {
			if ctx.Err() == nil {
				l.failure = err
			}
			return
		}
		l.confirmed++
		select {
		case <-stop:
			return
		default:
			if time.Now().After(until) {
				return
			}
		}
	}
}

// failed reports whether the lane stopped at a message that has to wait.
func (l *lane) failed() bool { return l.failure != nil && !errors.Is(l.failure, mq.ErrClosed) }

func transient(err error) bool {
	return slices.ContainsFunc([]error{mq.ErrUnavailable, mq.ErrUnconfirmed, context.DeadlineExceeded},
		func(kind error) bool { return errors.Is(err, kind) })
}

// record deletes what was confirmed and holds what failed. It may be repeated.
func (t *term) record(ctx context.Context, b *batch) error {
	return t.transact(ctx, func(tx Execer) error {
		if err := t.renew(ctx, tx); err != nil {
			return err
		}
		var confirmed []int64
		for name, l := range b.lanes {
			for _, r := range l.rows[:l.confirmed] {
				confirmed = append(confirmed, r.seq)
			}
			if err := t.updateHold(ctx, tx, name, l, b.outage); err != nil {
				return err
			}
		}
		return deleteRows(ctx, t.Store, tx, "{outbox}", "seq", confirmed)
	})
}

// logFailures writes one line for the batch, however many failed.
func (b *batch) logFailures(log *slog.Logger) {
	var example *lane
	failed := 0
	for _, l := range b.lanes {
		if l.failed() {
			if failed++; backoff.WorthLogging(l.hold.attempts + 1) {
				example = l
			}
		}
	}
	switch {
	case failed > 0 && b.outage:
		log.Warn("mqsql: the broker confirms nothing; messages wait in the outbox", "failed", failed)
	case example != nil:
		r := example.rows[example.confirmed]
		log.Error("mqsql: a message was not published; it and the later ones of its key wait in the outbox",
			"seq", r.seq, "topic", r.topic, "id", r.msg.ID, "attempts", example.hold.attempts+1, "error", example.failure, "failed", failed)
	}
}
