package mqsql

import (
	"context"
	"database/sql"
	"strings"
	"time"

	"github.com/mq/mq/internal/backoff"
)

const maxErrorSize = 1 << 10

var holdBackoff = backoff.Policy{First: time.Second, Max: 5 * time.Minute}

// hold stops a lane whose first row failed. The lane's rows are marked with its id,
// which takes them out of the relay's way however many they are, and only the first
// is tried again. When that is confirmed, or none is left, the hold is lifted.
type hold struct {
	id       int64 // the seq of the row that first failed
	attempts int
}

// applyHolds stops the lanes of b that are held, and adds the retries that are due.
func (s *Store) applyHolds(ctx context.Context, b *batch) error {
	var untilRetry sql.NullInt64
	if err := s.queryRow(ctx, "SELECT MIN(retry_at) - {now} FROM {holds}").Scan(&untilRetry); err != nil || !untilRetry.Valid {
		return err
	}
	if err := s.stopHeldLanes(ctx, b); err != nil || untilRetry.Int64 > 0 {
		return err
	}
	return s.addRetries(ctx, b)
}

func (s *Store) stopHeldLanes(ctx context.Context, b *batch) error {
	if len(b.lanes) == 0 {
		return nil
	}
	var names [][]byte
	for name := range b.lanes {
		names = append(names, []byte(name))
	}
	condition, args := among(s.sql, "lane", names)
	return s.query(ctx, func(rows *sql.Rows) error {
		var name string
		var h hold
		if err := rows.Scan(&name, &h.id, &h.attempts); err != nil {
			return err
		}
		l := b.lane(name)
		l.hold, l.waiting, l.seqs = h, l.seqs, nil
		return nil
	}, "SELECT lane, id, attempts FROM {holds} WHERE "+condition, args...)
}

func (s *Store) addRetries(ctx context.Context, b *batch) error {
	const ofFirstRow = " FROM {outbox} o WHERE o.hold = h.id ORDER BY o.seq LIMIT 1"
	room := int64(maxBatchBytes)
	return s.query(ctx, func(rows *sql.Rows) error {
		var name string
		var h hold
		var seq, size sql.NullInt64
		if err := rows.Scan(&name, &h.id, &h.attempts, &seq, &size); err != nil || room <= 0 {
			return err
		}
		room -= size.Int64
		l := b.lane(name)
		if l.hold, l.retry = h, true; seq.Valid {
			l.seqs = []int64{seq.Int64}
		}
		return nil
	}, "SELECT h.lane, h.id, h.attempts, (SELECT o.seq"+ofFirstRow+"), (SELECT LENGTH(o.headers) + LENGTH(o.body)"+ofFirstRow+")"+
		" FROM {holds} h WHERE h.retry_at <= {now} ORDER BY h.retry_at LIMIT ?", maxBatchRows)
}

// updateHold places, prolongs or lifts the hold on a lane, as its round went.
func (s *Store) updateHold(ctx context.Context, tx Execer, name string, l *lane, outage bool) error {
	switch {
	case l.retry && l.confirmed == len(l.rows):
		if _, err := s.exec(ctx, tx, "UPDATE {outbox} {by hold} SET hold = 0 WHERE hold = ?", l.hold.id); err != nil {
			return err
		}
		return deleteRows(ctx, s, tx, "{holds}", "id", []int64{l.hold.id})
	case l.failed():
		return s.placeHold(ctx, tx, name, l, outage)
	}
	return s.putBehind(ctx, tx, l.hold, l.waiting)
}

func (s *Store) placeHold(ctx context.Context, tx Execer, name string, l *lane, outage bool) error {
	h, seq := l.hold, l.rows[l.confirmed].seq
	if h.id == 0 {
		h.id = seq
	}
	wait := holdBackoff.First
	if !outage { // which is no fault of this message, and must not delay it afterwards
		h.attempts++
		wait = holdBackoff.After(h.attempts)
	}
	reason := l.failure.Error()
	reason = strings.ToValidUTF8(reason[:min(len(reason), maxErrorSize)], "")

	if err := deleteRows(ctx, s, tx, "{holds}", "id", []int64{h.id}); err != nil {
		return err
	}
	_, err := s.exec(ctx, tx, "INSERT INTO {holds} (id, lane, seq, attempts, retry_at, last_error) VALUES (?, ?, ?, ?, {now} + ?, ?)",
		h.id, []byte(name), seq, h.attempts, wait.Milliseconds(), []byte(reason))
	if err != nil {
		return err
	}
	return s.putBehind(ctx, tx, h, append([]int64{seq}, l.waiting...))
}

func (s *Store) putBehind(ctx context.Context, tx Execer, h hold, seqs []int64) error {
	if len(seqs) == 0 {
		return nil
	}
	template, args := s.sql.setHold(h.id, seqs)
	_, err := s.exec(ctx, tx, template, args...)
	return err
}
