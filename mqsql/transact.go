package mqsql

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"math"
	"time"
)

// transact runs the store's own work in a transaction that locks only the rows
// that it changes, so that it never waits for a user's.
//
// The server ends the transaction if it hears nothing for a lease. A host that
// vanishes would otherwise keep its locks for hours, until TCP gives up.
func (s *Store) transact(ctx context.Context, work func(tx session) error) error {
	silence := min(s.lease, time.Hour) // the servers limit the setting
	if s.sql.sessionTimeout {
		return s.transactInSession(ctx, silence, work)
	}
	tx, err := s.db.BeginTx(ctx, &sql.TxOptions{Isolation: s.sql.rowLocksOnly})
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // it fails after a commit
	if s.sql.idleTimeout != "" {
		if err := s.execAll(ctx, tx, fmt.Sprintf(s.sql.idleTimeout, silence.Milliseconds())); err != nil {
			return err
		}
	}
	if err := work(tx); err != nil {
		return err
	}
	return tx.Commit()
}

// transactInSession is transact for MySQL, where the timeout belongs to the
// connection, and must be undone before that returns to the user's pool. It uses
// no sql.Tx, since the driver's Commit and Rollback cannot be interrupted.
func (s *Store) transactInSession(ctx context.Context, silence time.Duration, work func(tx session) error) error {
	conn, err := s.db.Conn(ctx)
	if err != nil {
		return err
	}
	restored := false
	defer func() {
		if !restored { // closing it also rolls back
			_ = conn.Raw(func(any) error { return driver.ErrBadConn })
		}
		_ = conn.Close()
	}()

	err = s.execAll(ctx, conn,
		fmt.Sprintf("SET @mqsql_wait_timeout = @@SESSION.wait_timeout, SESSION wait_timeout = %.0f", math.Ceil(silence.Seconds())),
		"SET TRANSACTION ISOLATION LEVEL READ COMMITTED", "START TRANSACTION")
	if err != nil {
		return err
	}
	if err := work(conn); err != nil {
		return err
	}
	if err := s.execAll(ctx, conn, "COMMIT"); err != nil {
		return err
	}
	restored = s.execAll(ctx, conn, "SET SESSION wait_timeout = @mqsql_wait_timeout") == nil
	return nil
}

// execAll runs statement templates in turn, until one fails.
func (s *Store) execAll(ctx context.Context, on Execer, templates ...string) error {
	for _, template := range templates {
		if _, err := on.ExecContext(ctx, s.sql.render(template)); err != nil {
			return err
		}
	}
	return nil
}
