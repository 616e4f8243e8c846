package mqsql

import (
	"context"
	"database/sql"
	"fmt"
	"sync"
	"time"
)

const (
	pruneBatch   = 500
	pruneEvery   = time.Minute
	pruneTimeout = 5 * time.Second
)

// pruner deletes one batch of old rows, and says how many.
type pruner func(ctx context.Context) (int, error)

// schedule lets one caller at a time prune a table.
type schedule struct {
	mu  sync.Mutex
	due time.Time
}

// pruneIfDue is called by whoever has added a row. While there are old rows each
// call takes a batch, so pruning keeps up with any load and needs no goroutine.
func (s *Store) pruneIfDue(ctx context.Context, when *schedule, prune pruner) {
	if !when.mu.TryLock() {
		return
	}
	defer when.mu.Unlock()
	if time.Now().Before(when.due) {
		return
	}
	brief, cancel := context.WithTimeout(ctx, pruneTimeout)
	defer cancel()
	pruned, err := prune(brief)
	if ctx.Err() != nil {
		return
	}
	if err != nil {
		s.log.Warn("mqsql: old rows were not pruned; trying again later", "error", err)
	}
	if err != nil || pruned < pruneBatch {
		when.due = time.Now().Add(pruneEvery)
	}
}

// Prune deletes all of the records of the inbox, [Store.Deduplicate] and [Store.Send] that
// are older than [WithRetention], and says how many. They prune as they go, so this is only for
// tables that have fallen out of use.
func (s *Store) Prune(ctx context.Context) (int, error) {
	total := 0
	for _, prune := range []pruner{s.pruneInbox, s.pruneFences, s.pruneClaims} {
		for more := true; more; {
			pruned, err := prune(ctx)
			if err != nil {
				return total, fmt.Errorf("mqsql: prune: %w", err)
			}
			total, more = total+pruned, pruned == pruneBatch
		}
	}
	return total, nil
}

func (s *Store) pruneInbox(ctx context.Context) (int, error) { return s.pruneTable(ctx, "{inbox}") }

func (s *Store) pruneClaims(ctx context.Context) (int, error) {
	if migrated, err := s.isMigrated(ctx); !migrated {
		return 0, err
	}
	return s.pruneTable(ctx, "{claims}")
}

func (s *Store) pruneTable(ctx context.Context, table string) (int, error) {
	ids, _, err := s.expired(ctx, table)
	if err != nil || len(ids) == 0 {
		return 0, err
	}
	return len(ids), s.transact(ctx, func(tx session) error { return deleteRows(ctx, s, tx, table, "id", ids) })
}

func (s *Store) pruneFences(ctx context.Context) (int, error) {
	ids, newest, err := s.expired(ctx, "{fences}")
	if err != nil || len(ids) == 0 {
		return 0, err
	}
	return len(ids), s.transact(ctx, func(tx session) error {
		if _, err := s.exec(ctx, tx, "UPDATE {state} SET pruned_before = ? WHERE pruned_before <= ?", newest+1, newest); err != nil {
			return err
		}
		return deleteRows(ctx, s, tx, "{fences}", "id", ids)
	})
}

// expired lists a table's oldest rows past the retention, by the database's clock.
func (s *Store) expired(ctx context.Context, table string) (ids [][]byte, newest int64, err error) {
	err = s.query(ctx, func(rows *sql.Rows) error {
		ids = append(ids, nil)
		return rows.Scan(&ids[len(ids)-1], &newest)
	}, "SELECT id, created_at FROM "+table+" WHERE created_at < {now} - ? ORDER BY created_at LIMIT ?", s.retention.Milliseconds(), pruneBatch)
	return ids, newest, err
}

func deleteRows[T int64 | []byte](ctx context.Context, s *Store, tx Execer, table, primaryKey string, keys []T) error {
	if len(keys) == 0 {
		return nil
	}
	template, args := deleteByKey(s.sql, table, primaryKey, keys)
	_, err := s.exec(ctx, tx, template, args...)
	return err
}
