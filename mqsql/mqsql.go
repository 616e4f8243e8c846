// Package mqsql ties messages to SQL transactions, on PostgreSQL, MariaDB or
// MySQL, and SQLite. It stands on database/sql and imports no driver.
//
// A [Store] has two ways to publish a message if and only if a transaction
// commits, and one to handle it once:
//
//   - The outbox. [Store.Enqueue] writes the message in your transaction, and
//     [Store.Relay] publishes it afterwards. It works while the broker is down, and
//     keeps the order of each key.
//   - Transactional send. [Store.Send] prepares the message in the broker and then
//     runs your transaction; [Store.Check] resolves what a crash leaves undecided.
//   - The inbox. [Store.Inbox] runs a handler in a transaction that also records the
//     message's ID, so that a duplicate has no effect.
//
// It also keeps timers that a transaction can move or cancel ([Store.SetTimer]) and
// periodic jobs ([Store.SetPeriodic]), and suppresses duplicates for handlers that
// are too slow to run in a transaction ([Store.Deduplicate]).
//
// The tables come from [CreateTables], or from [Schema] in your own migrations.
package mqsql

import (
	"context"
	"database/sql"
	"fmt"
	"sync/atomic"

	"github.com/mq/mq"
)

// Store is one set of tables in a database. It is safe for concurrent use, owns no
// goroutine and needs no closing. Every process of a service opens the same
// tables; services that share a database each take a [WithTablePrefix].
type Store struct {
	settings
	db  *sql.DB
	sql statements

	inboxPruning, fencePruning, claimPruning schedule

	migrated atomic.Bool // the tables of version 2 have been seen
}

// Open returns the store in db, once it has found that the tables are there and
// of a version that it can use: see [SchemaVersion]. ctx bounds this call alone.
func Open(ctx context.Context, db *sql.DB, dialect Dialect, opts ...Option) (*Store, error) {
	s, err := newStore(db, dialect, opts)
	if err != nil {
		return nil, err
	}
	if err := s.checkVersion(ctx); err != nil {
		return nil, err
	}
	if _, err := s.isMigrated(ctx); err != nil {
		return nil, err
	}
	return s, nil
}

func newStore(db *sql.DB, dialect Dialect, opts []Option) (*Store, error) {
	if db == nil {
		return nil, fmt.Errorf("%w: mqsql needs a database", mq.ErrInvalid)
	}
	settings, statements, err := configure(dialect, opts)
	return &Store{settings: settings, db: db, sql: statements}, err
}

// String names the store, without the database's credentials.
func (s *Store) String() string { return "mqsql.Store(" + s.prefix + ")" }

// Execer is what [Store.Enqueue] needs of a transaction. *sql.Tx is one, as are
// the transactions of most libraries that are built on it.
type Execer interface {
	// ExecContext runs a statement that returns no rows.
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
}

// session is a connection or a transaction of the store's own.
type session interface {
	Execer
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// exec runs a statement template, and says how many rows it changed.
func (s *Store) exec(ctx context.Context, on Execer, template string, args ...any) (int64, error) {
	result, err := on.ExecContext(ctx, s.sql.render(template), args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

func (s *Store) queryRow(ctx context.Context, template string, args ...any) *sql.Row {
	return s.db.QueryRowContext(ctx, s.sql.render(template), args...)
}

// query runs a statement template, and calls scan on each row.
func (s *Store) query(ctx context.Context, scan func(*sql.Rows) error, template string, args ...any) error {
	return s.queryIn(ctx, s.db, scan, template, args...)
}

func (s *Store) queryIn(ctx context.Context, on session, scan func(*sql.Rows) error, template string, args ...any) error {
	rows, err := on.QueryContext(ctx, s.sql.render(template), args...)
	if err != nil {
		return err
	}
	defer rows.Close() //nolint:errcheck // Err reports the same
	for rows.Next() {
		if err := scan(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}
