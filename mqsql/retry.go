package mqsql

import (
	"context"
	"database/sql"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq"
)

const isDue = "h.retry_at <= {now}"

// applyHolds stops the keys of b that are held, and adds the retries that are due.
func (t *term) applyHolds(ctx context.Context, b batch) error {
	var untilRetry sql.NullInt64
	if err := t.queryRow(ctx, "SELECT MIN(retry_at) - {now} FROM {holds}").Scan(&untilRetry); err != nil || !untilRetry.Valid {
		return err
	}
	if err := t.stopHeldKeys(ctx, b); err != nil {
		return err
	}
	if err := t.addOrphans(ctx, b); err != nil || untilRetry.Int64 > 0 {
		return err
	}

	closed := slices.Collect(maps.Keys(t.rejecting))
	for topic := range t.inFlight.topics {
		if t.inFlight.saturated(topic) {
			closed = append(closed, topic)
		}
	}
	if len(closed) == 0 {
		return t.addRetries(ctx, b, maxBatchRows, isDue)
	}
	return t.retrying.run(func() error {
		if err := t.addProbes(ctx, b); err != nil {
			return err
		}
		condition, args := ofTopics(closed)
		return t.addRetries(ctx, b, maxBatchRows, isDue+" AND NOT "+condition, args...)
	})
}

func (s *Store) stopHeldKeys(ctx context.Context, b batch) error {
	if len(b) == 0 {
		return nil
	}
	var names [][]byte
	for name := range b {
		names = append(names, []byte(name))
	}
	condition, args := among(s.sql, "lane", names)
	return s.query(ctx, func(rows *sql.Rows) error {
		var name string
		var h hold
		if err := rows.Scan(&name, &h.id, &h.attempts); err != nil {
			return err
		}
		k := b.of(name)
		k.hold, k.waiting, k.seqs = h, k.seqs, nil
		return nil
	}, "SELECT lane, id, attempts FROM {holds} WHERE "+condition, args...)
}

// ofTopics returns the condition that the hold h is for a row of one of the topics.
func ofTopics(topics []string) (condition string, args []any) {
	condition, args = amongTopics(topics)
	return "EXISTS (SELECT 1 FROM {outbox} WHERE {outbox}.seq = h.seq AND " + condition + ")", args
}

// addOrphans looks, now and then, for holds whose failed row has been deleted by hand.
// Their keys need not sit out its wait.
func (t *term) addOrphans(ctx context.Context, b batch) error {
	if time.Since(t.orphansSought) < t.lease {
		return nil
	}
	t.orphansSought = time.Now()
	return t.addRetries(ctx, b, maxBatchRows, "NOT EXISTS (SELECT 1 FROM {outbox} o WHERE o.seq = h.seq)")
}

// addProbes retries one message of each rejecting topic whose time has come. Every
// retry is a duplicate for the groups that have room, so the others wait for a confirm.
func (t *term) addProbes(ctx context.Context, b batch) error {
	for topic, due := range t.rejecting {
		if time.Now().Before(due) || t.inFlight.saturated(topic) {
			continue
		}
		t.rejecting[topic] = time.Now().Add(rejectedWait)
		condition, args := ofTopics([]string{topic})
		if err := t.addRetries(ctx, b, 1, isDue+" AND "+condition, args...); err != nil {
			return err
		}
	}
	return nil
}

// addRetries adds up to limit keys whose holds meet a condition.
func (t *term) addRetries(ctx context.Context, b batch, limit int, condition string, args ...any) error {
	const ofFirstRow = " FROM {outbox} o WHERE o.hold = h.id ORDER BY o.seq LIMIT 1"
	room := int64(maxBatchBytes)
	return t.query(ctx, func(rows *sql.Rows) error {
		var name string
		var h hold
		var seq, size sql.NullInt64
		if err := rows.Scan(&name, &h.id, &h.attempts, &seq, &size); err != nil || room <= 0 || limit == 0 || t.inFlight.has(name) {
			return err
		}
		room, limit = room-size.Int64, limit-1
		k := b.of(name)
		if k.hold, k.retry = h, true; seq.Valid {
			k.seqs = []int64{seq.Int64}
		}
		return nil
	}, "SELECT h.lane, h.id, h.attempts, (SELECT o.seq"+ofFirstRow+"), (SELECT LENGTH(o.headers) + LENGTH(o.body)"+ofFirstRow+")"+
		" FROM {holds} h WHERE "+condition+" ORDER BY h.retry_at LIMIT ?", append(args, limit+len(t.inFlight.keys))...)
}

// recallRejections finds the topics that were rejecting when the last relay stopped.
func (t *term) recallRejections(ctx context.Context) error {
	return t.query(ctx, func(rows *sql.Rows) error {
		var topic, reason string
		err := rows.Scan(&topic, &reason)
		if strings.Contains(reason, mq.ErrRejected.Error()) {
			t.rejecting[topic] = time.Now()
		}
		return err
	}, "SELECT o.topic, h.last_error FROM {holds} h JOIN {outbox} o ON o.seq = h.seq")
}
