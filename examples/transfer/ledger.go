package main

import (
	"context"
	"database/sql"
	"errors"
	"net/url"

	_ "modernc.org/sqlite"

	"github.com/mq/mq/mqsql"
)

// ledger is a bank's database, which has a single account.
type ledger struct{ *sql.DB }

type account struct{ balance, paid, received int }

func openLedger(path string) (ledger, error) {
	db, err := sql.Open("sqlite", "file:"+url.PathEscape(path)+"?_pragma=busy_timeout(30000)&_pragma=journal_mode(wal)")
	return ledger{db}, err
}

func createLedger(ctx context.Context, path string) (ledger, error) {
	l, err := openLedger(path)
	if err != nil {
		return l, err
	}
	_, err = l.ExecContext(ctx, "CREATE TABLE account AS SELECT ? AS balance, 0 AS paid, 0 AS received", opening)
	if err == nil {
		err = mqsql.CreateTables(ctx, l.DB, mqsql.SQLite)
	}
	if err != nil {
		return l, errors.Join(err, l.Close())
	}
	return l, nil
}

func (l ledger) account(ctx context.Context) (a account, err error) {
	err = l.QueryRowContext(ctx, "SELECT balance, paid, received FROM account").Scan(&a.balance, &a.paid, &a.received)
	return a, err
}

func debit(ctx context.Context, tx *sql.Tx, cents int) error {
	_, err := tx.ExecContext(ctx, "UPDATE account SET balance = balance - ?, paid = paid + 1", cents)
	return err
}

func credit(ctx context.Context, tx *sql.Tx, cents int) error {
	_, err := tx.ExecContext(ctx, "UPDATE account SET balance = balance + ?, received = received + 1", cents)
	return err
}
