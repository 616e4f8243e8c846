package mqsql

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/mq/mq"
)

// Backlog is what waits in the outbox, and in timers that are due.
type Backlog struct {
	// Messages have been committed, or have fallen due, and are not yet published.
	Messages int64
	// Held are those among them that failed, or wait behind one that did.
	Held int64
	// Age is how long the oldest has waited. It is the figure to alert on.
	Age time.Duration
}

// Backlog counts the outbox, by reading all of it. With the timers that are due, it
// also shows that no relay runs for a service that has only those.
func (s *Store) Backlog(ctx context.Context) (Backlog, error) {
	var b Backlog
	var due int64
	var age, dueAge sql.NullInt64
	hasTimers, err := s.isMigrated(ctx)
	if hasTimers { // first, so that one that fires meanwhile is not missed
		err = s.queryRow(ctx, countDue).Scan(&due, &dueAge)
	}
	if err == nil {
		err = s.queryRow(ctx, "SELECT COUNT(*), COUNT(NULLIF(hold, 0)), {now} - MIN(enqueued_at) FROM {outbox}").Scan(&b.Messages, &b.Held, &age)
	}
	if err != nil {
		return Backlog{}, fmt.Errorf("mqsql: count the outbox: %w", err)
	}
	b.Messages += due
	b.Age = time.Duration(max(age.Int64, dueAge.Int64, 0)) * time.Millisecond
	return b, nil
}

// StuckMessage is a message in the outbox whose last publish failed.
type StuckMessage struct {
	// Seq is its row in the outbox table, and what [Store.Retry] and [Store.Discard] take.
	Seq            int64
	Topic, ID, Key string
	// Attempts leaves out those made while the broker was down.
	Attempts int
	// Error is the last attempt's, cut to 1 KiB.
	Error   string
	RetryAt time.Time
}

// Stuck lists up to limit messages whose last publish failed, the oldest first. The
// relay keeps trying each, so mending the cause is enough: a permission, say, or a
// full queue. The waits double from 1 s to 5 minutes. After [mq.ErrRejected] they grow
// fourfold from 10 s to a day, since the other groups get the message at every try.
func (s *Store) Stuck(ctx context.Context, limit int) ([]StuckMessage, error) {
	if err := require(limit > 0, "Stuck needs a positive limit"); err != nil {
		return nil, err
	}
	var stuck []StuckMessage
	err := s.query(ctx, func(rows *sql.Rows) error {
		var m StuckMessage
		var retryAt int64
		err := rows.Scan(&m.Seq, &m.Topic, &m.ID, &m.Key, &m.Attempts, &m.Error, &retryAt)
		m.RetryAt = time.UnixMilli(retryAt)
		stuck = append(stuck, m)
		return err
	}, "SELECT o.seq, o.topic, o.message_id, o.message_key, h.attempts, h.last_error, h.retry_at"+
		" FROM {holds} h JOIN {outbox} o ON o.seq = h.seq ORDER BY h.id LIMIT ?", limit)
	if err != nil {
		return nil, fmt.Errorf("mqsql: list stuck messages: %w", err)
	}
	return stuck, nil
}

// Retry ends the wait of a [StuckMessage], once its cause has been mended. A seq that
// is not stuck, or no longer, is [mq.ErrInvalid].
func (s *Store) Retry(ctx context.Context, seq int64) error {
	// The time is one that it cannot have already, as MySQL counts only changed rows.
	if err := s.changeStuck(ctx, seq, "retry_at = CASE retry_at WHEN 0 THEN 1 ELSE 0 END", nil); err != nil {
		return fmt.Errorf("mqsql: retry row %d: %w", seq, err)
	}
	return nil
}

// Discard deletes a [StuckMessage] for good, which lets the rest of its key go. A
// seq that is not stuck, or no longer, is [mq.ErrInvalid].
func (s *Store) Discard(ctx context.Context, seq int64) error {
	if err := s.changeStuck(ctx, seq, "seq = 0, attempts = 0, retry_at = 0", []int64{seq}); err != nil {
		return fmt.Errorf("mqsql: discard row %d: %w", seq, err)
	}
	return nil
}

// changeStuck makes assignments in the hold of a stuck row, and deletes rows with it.
func (s *Store) changeStuck(ctx context.Context, seq int64, assignments string, deleted []int64) error {
	return s.transact(ctx, func(tx session) error {
		stuck, err := s.exec(ctx, tx, "UPDATE {holds} SET "+assignments+" WHERE seq = ? AND seq > 0", seq)
		if err != nil {
			return err
		}
		if stuck == 0 {
			return fmt.Errorf("%w: it is not a stuck message", mq.ErrInvalid)
		}
		return deleteRows(ctx, s, tx, "{outbox}", "seq", deleted)
	})
}
