package mqsql

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"

	"github.com/mq/mq"
)

// SchemaVersion is the version of the tables and of what is stored in them.
// Version 2 adds two tables to version 1, which serves for all but timers, periodic
// jobs and [Store.Deduplicate].
const SchemaVersion = 2

// baseVersion is what the state records: the oldest version whose programs can use the tables.
const baseVersion = 1

// The tables are a stored format: any change needs a new SchemaVersion.
//
// Times are milliseconds since 1970. Users' text is kept as bytes, since text
// columns refuse NUL or fold case. Indexes are written as UNIQUE constraints, the
// one form that every dialect has. The state comes last, so its row proves the rest.
var schema = []string{
	`CREATE TABLE IF NOT EXISTS {outbox} (
    seq         {serial},
    hold        BIGINT NOT NULL DEFAULT 0,
    enqueued_at BIGINT NOT NULL,
    deliver_at  BIGINT NOT NULL,
    topic       VARCHAR(255) NOT NULL,
    message_id  {name} NOT NULL,
    message_key {name} NOT NULL,
    tag         {name} NOT NULL,
    headers     {blob} NOT NULL,
    body        {blob} NOT NULL,
    UNIQUE (hold, seq)
) {table options}`,
	`CREATE TABLE IF NOT EXISTS {holds} (
    id         BIGINT NOT NULL PRIMARY KEY,
    lane       {name} NOT NULL UNIQUE,
    seq        BIGINT NOT NULL,
    attempts   BIGINT NOT NULL,
    retry_at   BIGINT NOT NULL,
    last_error {blob} NOT NULL,
    UNIQUE (retry_at, id)
) {table options}`,
	`CREATE TABLE IF NOT EXISTS {inbox} (
    id         {name} NOT NULL PRIMARY KEY,
    created_at BIGINT NOT NULL,
    UNIQUE (created_at, id)
) {table options}`,
	`CREATE TABLE IF NOT EXISTS {fences} (
    id         {name} NOT NULL PRIMARY KEY,
    created_at BIGINT NOT NULL,
    outcome    VARCHAR(8) NOT NULL,
    UNIQUE (created_at, id)
) {table options}`,
	`CREATE TABLE IF NOT EXISTS {claims} (
    id         {name} NOT NULL PRIMARY KEY,
    created_at BIGINT NOT NULL,
    holder     VARCHAR(32) NOT NULL,
    UNIQUE (created_at, id)
) {table options}`,
	`CREATE TABLE IF NOT EXISTS {timers} (
    name        {name} NOT NULL PRIMARY KEY,
    due_at      BIGINT NOT NULL,
    cron        {name} NOT NULL,
    topic       VARCHAR(255) NOT NULL,
    message_id  {name} NOT NULL,
    message_key {name} NOT NULL,
    tag         {name} NOT NULL,
    headers     {blob} NOT NULL,
    body        {blob} NOT NULL,
    UNIQUE (due_at, name)
) {table options}`,
	`CREATE TABLE IF NOT EXISTS {state} (
    id            INTEGER NOT NULL PRIMARY KEY,
    version       INTEGER NOT NULL,
    relay         VARCHAR(32) NOT NULL DEFAULT '',
    relay_until   BIGINT NOT NULL DEFAULT 0,
    relay_beats   BIGINT NOT NULL DEFAULT 0,
    pruned_before BIGINT NOT NULL DEFAULT 0
) {table options}`,
	fmt.Sprintf("{insert new} INTO {state} (id, version) VALUES (1, %d) {unless present}", baseVersion),
}

var errVersion = fmt.Errorf("%w: mqsql's tables are of another version", mq.ErrUnsupported)

// Schema returns the SQL that [CreateTables] runs, to paste into a migration.
// On the tables of an earlier version, it adds what they lack.
func Schema(dialect Dialect, opts ...Option) (string, error) {
	_, statements, err := configure(dialect, opts)
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("-- The tables of mqsql, version %d.\n\n%s;\n", SchemaVersion, statements.render(strings.Join(schema, ";\n\n"))), nil
}

// CreateTables creates the tables unless they are there. Every process may call it
// as it starts, at the same time too. To those of version 1 it adds the rest; if it
// cannot, as for want of a permission, it logs that and leaves them in use as they are.
func CreateTables(ctx context.Context, db *sql.DB, dialect Dialect, opts ...Option) error {
	s, err := newStore(db, dialect, opts)
	if err != nil {
		return err
	}
	if err := s.checkVersion(ctx); err == nil {
		return s.migrate(ctx)
	} else if errors.Is(err, errVersion) {
		return err
	}
	if err := s.createTables(ctx); err != nil {
		return fmt.Errorf("mqsql: create the tables: %w", err)
	}
	return s.checkVersion(ctx)
}

func (s *Store) migrate(ctx context.Context) error {
	if migrated, err := s.isMigrated(ctx); migrated || err != nil {
		return err
	}
	if err := s.createTables(ctx); err != nil {
		s.log.Warn("mqsql: the tables stay at version 1, without timers, periodic jobs and Deduplicate", "error", err)
	}
	return ctx.Err()
}

// isMigrated asks the catalog, since a query of a missing table would fill the server's log.
func (s *Store) isMigrated(ctx context.Context) (bool, error) {
	if s.migrated.Load() {
		return true, nil
	}
	var tables int
	if err := s.queryRow(ctx, s.sql.countTable, s.schema, s.prefix+"timers").Scan(&tables); err != nil {
		return false, fmt.Errorf("mqsql: look for %s: %w", s.sql.render("{timers}"), err)
	}
	if tables > 0 {
		s.migrated.Store(true)
	}
	return tables > 0, nil
}

// failedInVersion2 words the error, if any, of a statement on a table that version 1 lacks.
func (s *Store) failedInVersion2(what string, err error) error {
	if err == nil {
		return nil
	}
	if !s.migrated.Load() {
		what += " (which needs the tables of version 2, from CreateTables or Schema)"
	}
	return fmt.Errorf("mqsql: %s: %w", what, err)
}

func (s *Store) createTables(ctx context.Context) error {
	if s.sql.lockSchema == "" {
		return s.execAll(ctx, s.db, schema...)
	}
	return s.transact(ctx, func(tx session) error {
		return s.execAll(ctx, tx, append([]string{s.sql.lockSchema}, schema...)...)
	})
}

func (s *Store) checkVersion(ctx context.Context) error {
	var version int
	if err := s.queryRow(ctx, "SELECT version FROM {state} WHERE id = 1").Scan(&version); err != nil {
		return fmt.Errorf("mqsql: read %s (the tables come from CreateTables or Schema): %w", s.sql.render("{state}"), err)
	}
	if version != baseVersion {
		return fmt.Errorf("%w: they have version %d, and this program knows those up to %d", errVersion, version, SchemaVersion)
	}
	return nil
}
