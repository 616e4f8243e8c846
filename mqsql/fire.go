package mqsql

import (
	"context"
	"database/sql"
	"time"

	"github.com/mq/mq/internal/backoff"
)

const (
	maxFired = 500 // in one transaction

	// unreadableWait puts off a periodic job whose expression this process cannot read.
	unreadableWait = time.Minute

	// These read only the front of the index, however many timers are pending.
	selectFirstDue = "SELECT MIN(due_at), {now} FROM {timers}"
	countDue       = "SELECT COUNT(*), {now} - MIN(due_at) FROM {timers} {by due} WHERE due_at <= {now}"
	selectDue      = "SELECT name, cron, due_at FROM {timers} {by due} WHERE due_at <= ? ORDER BY due_at LIMIT ? {skip locked}"
)

// fireTimers moves timers into the outbox as they come due, until ctx ends. It takes
// no lease, as the relay that holds that may be of a version without timers.
func (s *Store) fireTimers(ctx context.Context) {
	for ctx.Err() == nil {
		var wait time.Duration
		_ = s.persist(ctx, func(ctx context.Context) (err error) { // it fails only when ctx ends
			wait, err = s.fireDue(ctx)
			return err
		})
		_ = backoff.Sleep(ctx, wait)
	}
}

// fireDue fires one batch, and returns the wait for the next.
func (s *Store) fireDue(ctx context.Context) (wait time.Duration, err error) {
	if migrated, err := s.isMigrated(ctx); !migrated {
		return s.lease, err
	}
	var first sql.NullInt64
	var now int64
	if err := s.queryRow(ctx, selectFirstDue).Scan(&first, &now); err != nil || !first.Valid || first.Int64 > now {
		return s.poll, err
	}
	wait = s.poll
	err = s.transact(ctx, func(tx session) error {
		due, err := s.lockDue(ctx, tx, now)
		if err != nil {
			return err
		}
		if len(due) == maxFired && s.sql.lockAll == "" { // else the other writers need their turn
			wait = 0
		}
		var once [][]byte
		for _, t := range due {
			if t.cron == "" {
				once = append(once, []byte(t.name))
			} else if err := s.firePeriodic(ctx, tx, t, time.UnixMilli(now)); err != nil {
				return err
			}
		}
		return s.fireOnce(ctx, tx, once)
	})
	return wait, err
}

// lockDue leaves out the timers that a user's transaction or another relay has locked.
func (s *Store) lockDue(ctx context.Context, tx session, now int64) (due []timer, err error) {
	if s.sql.lockAll != "" {
		if err := s.execAll(ctx, tx, s.sql.lockAll); err != nil {
			return nil, err
		}
	}
	err = s.queryIn(ctx, tx, func(rows *sql.Rows) error {
		var t timer
		var millis int64
		err := rows.Scan(&t.name, &t.cron, &millis)
		t.due = time.UnixMilli(millis)
		due = append(due, t)
		return err
	}, selectDue, now, maxFired)
	return due, err
}

const copyToOutbox = "INSERT INTO {outbox} (enqueued_at, deliver_at, " + messageColumns + ") SELECT {now}, 0, "

func (s *Store) fireOnce(ctx context.Context, tx Execer, names [][]byte) error {
	if len(names) == 0 {
		return nil
	}
	condition, args := among(s.sql, "name", names)
	from := "{timers} WHERE " + condition
	if s.sql.lookUpByJoin {
		from = joinKeys("{timers}", "name", names)
	}
	if _, err := s.exec(ctx, tx, copyToOutbox+messageColumns+" FROM "+from+" ORDER BY due_at", args...); err != nil {
		return err
	}
	return deleteRows(ctx, s, tx, "{timers}", "name", names)
}

func (s *Store) firePeriodic(ctx context.Context, tx Execer, t timer, now time.Time) error {
	next, err := nextOccurrence(t.cron, now)
	if err != nil {
		s.log.Error("mqsql: a periodic job is put off, as this process cannot read its expression", "name", t.name, "error", err)
		next = now.Add(unreadableWait)
	} else {
		id := t.name + "@" + t.due.UTC().Format(time.RFC3339Nano)
		if _, err := s.exec(ctx, tx, copyToOutbox+"topic, ?, message_key, tag, headers, body FROM {timers} WHERE name = ?", []byte(id), []byte(t.name)); err != nil {
			return err
		}
	}
	_, err = s.exec(ctx, tx, "UPDATE {timers} SET due_at = ? WHERE name = ?", next.UnixMilli(), []byte(t.name))
	return err
}
