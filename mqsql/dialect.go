package mqsql

import (
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// Dialect is the SQL that a database speaks.
type Dialect string

// The dialects.
const (
	Postgres Dialect = "postgres"
	MySQL    Dialect = "mysql" // and MariaDB
	SQLite   Dialect = "sqlite"
)

// grammar is all that differs between the databases.
type grammar struct {
	quote        string
	numbered     bool // parameters are $1, $2 and so on
	arrays       bool // a list can be one parameter, so that its length does not make a new statement
	rowLocksOnly sql.IsolationLevel
	lockSchema   string // keeps concurrent CREATE TABLE IF NOT EXISTS from colliding
	// A server ends a silent client's transaction by idleTimeout, which takes
	// milliseconds and lasts for that transaction, or by a setting of the session.
	idleTimeout    string
	sessionTimeout bool
	// lookUpByJoin finds each row to change by its key. Given IN, even with a forced
	// index, InnoDB may touch other rows too, and waits for any that is uncommitted.
	lookUpByJoin bool
	byHold       string // the same for the rows behind a hold
	byDue        string // and for the timers that are due
	// The timers that are due are locked by skipLocked, or else all at once by lockAll.
	skipLocked, lockAll string

	countTable string // takes a schema, which may be empty, and a name
	// replaceByName begins the assignments of an insert that finds its name taken.
	// In those, inserted formats the new value of a column.
	replaceByName, inserted string

	now                       string // milliseconds since 1970
	topic                     string // the column, such that its case counts
	insertNew, unlessPresent  string // around an insert that skips duplicates
	serial, name, blob, table string // column types, and table options
}

var grammars = map[Dialect]grammar{
	Postgres: {
		quote: `"`, topic: "topic", numbered: true, arrays: true, rowLocksOnly: sql.LevelReadCommitted,
		lockSchema:  "SELECT pg_advisory_xact_lock(470054826348)", // "mqsql" as a number
		idleTimeout: "SET LOCAL idle_in_transaction_session_timeout = %d",
		now:         "CAST(EXTRACT(EPOCH FROM statement_timestamp()) * 1000 AS BIGINT)",
		insertNew:   "INSERT", unlessPresent: " ON CONFLICT DO NOTHING",
		skipLocked: " FOR UPDATE SKIP LOCKED", replaceByName: "ON CONFLICT (name) DO UPDATE SET", inserted: "excluded.%s",
		countTable: "SELECT COUNT(to_regclass(CONCAT_WS('.', quote_ident(NULLIF(?, '')), quote_ident(?))))",
		serial:     "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY", name: "BYTEA", blob: "BYTEA",
	},
	MySQL: {
		quote: "`", topic: "CAST(topic AS BINARY)", sessionTimeout: true, lookUpByJoin: true, byHold: " FORCE INDEX (hold)",
		now:       "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
		insertNew: "INSERT IGNORE",
		byDue:     " FORCE INDEX (due_at)", skipLocked: " FOR UPDATE SKIP LOCKED", replaceByName: "ON DUPLICATE KEY UPDATE", inserted: "VALUES(%s)",
		countTable: "SELECT COUNT(*) FROM information_schema.tables WHERE table_schema = COALESCE(NULLIF(?, ''), DATABASE()) AND table_name = ?",
		serial:     "BIGINT AUTO_INCREMENT PRIMARY KEY", name: "VARBINARY(767)", blob: "LONGBLOB", table: " ENGINE=InnoDB",
	},
	SQLite: {
		quote: `"`, topic: "topic",
		now:       "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
		insertNew: "INSERT", unlessPresent: " ON CONFLICT DO NOTHING",
		lockAll: "UPDATE {state} SET id = id WHERE 0", replaceByName: "ON CONFLICT (name) DO UPDATE SET", inserted: "excluded.%s",
		countTable: "SELECT COUNT(*) FROM pragma_table_list WHERE ? IN ('', schema) AND name = ?",
		serial:     "INTEGER PRIMARY KEY AUTOINCREMENT", name: "BLOB", blob: "BLOB",
	},
}

// statements turns templates into one database's SQL. A template has ? for a
// parameter, and braces around a table or a word of the grammar.
type statements struct {
	grammar
	words *strings.Replacer
}

func newStatements(g grammar, schema, prefix string) statements {
	words := []string{
		" {by hold}", g.byHold, "{now}", g.now, "{insert new}", g.insertNew, " {unless present}", g.unlessPresent,
		"{topic}", g.topic, "{serial}", g.serial, "{name}", g.name, "{blob}", g.blob, " {table options}", g.table,
		" {by due}", g.byDue, " {skip locked}", g.skipLocked,
	}
	for _, table := range []string{"state", "outbox", "holds", "inbox", "fences", "claims", "timers"} {
		name := g.quoted(prefix + table)
		if schema != "" {
			name = g.quoted(schema) + "." + name
		}
		words = append(words, "{"+table+"}", name)
	}
	return statements{g, strings.NewReplacer(words...)}
}

func (g grammar) quoted(identifier string) string {
	return g.quote + strings.ReplaceAll(identifier, g.quote, g.quote+g.quote) + g.quote
}

// render puts the names in last, so that nothing in them is taken for syntax.
func (s statements) render(template string) string {
	if s.numbered {
		parts := strings.Split(template, "?")
		for i := 1; i < len(parts); i++ {
			parts[i] = "$" + strconv.Itoa(i) + parts[i]
		}
		template = strings.Join(parts, "")
	}
	return s.words.Replace(template)
}

// among returns the condition that column is one of values, and its parameters.
func among[T int64 | []byte](s statements, column string, values []T) (condition string, args []any) {
	if !s.arrays {
		for _, value := range values {
			args = append(args, value)
		}
		return column + " IN (?" + strings.Repeat(", ?", len(values)-1) + ")", args
	}
	items := make([]string, len(values))
	for i, value := range values {
		switch value := any(value).(type) {
		case int64:
			items[i] = strconv.FormatInt(value, 10)
		case []byte:
			items[i] = fmt.Sprintf(`"\\x%x"`, value)
		}
	}
	return column + " = ANY(?)", []any{"{" + strings.Join(items, ",") + "}"}
}

// deleteByKey returns a template that deletes rows by their primary keys.
func deleteByKey[T int64 | []byte](s statements, table, column string, keys []T) (template string, args []any) {
	condition, args := among(s, column, keys)
	if s.lookUpByJoin {
		return "DELETE " + table + " FROM " + joinKeys(table, column, keys), args
	}
	return "DELETE FROM " + table + " WHERE " + condition, args
}

// setHolds returns a template that puts rows of the outbox, by seq, behind holds.
func (s statements) setHolds(holdOf map[int64]int64) (template string, args []any) {
	seqs, cases := slices.Sorted(maps.Keys(holdOf)), []byte("CASE seq WHEN 0 THEN 0")
	for _, seq := range seqs {
		if holdOf[seq] != seq {
			cases = fmt.Appendf(cases, " WHEN %d THEN %d", seq, holdOf[seq])
		}
	}
	set := " SET hold = " + string(cases) + " ELSE seq END"
	condition, args := among(s, "seq", seqs)
	if s.lookUpByJoin {
		return "UPDATE " + joinKeys("{outbox}", "seq", seqs) + set, args
	}
	return "UPDATE {outbox}" + set + " WHERE " + condition, args
}

// amongTopics returns the condition that a row of the outbox is for one of the topics.
func amongTopics(topics []string) (condition string, args []any) {
	for _, topic := range topics {
		args = append(args, topic)
	}
	return "{topic} IN (?" + strings.Repeat(", ?", len(topics)-1) + ")", args
}

func joinKeys[T int64 | []byte](table, column string, keys []T) string {
	key := "SELECT CAST(? AS BINARY) AS wanted"
	if _, number := any(keys[0]).(int64); number {
		key = "SELECT CAST(? AS SIGNED) AS wanted"
	}
	list := key + strings.Repeat(" UNION ALL "+key, len(keys)-1)
	return "(" + list + ") k STRAIGHT_JOIN " + table + " FORCE INDEX (PRIMARY) ON " + column + " = wanted"
}
