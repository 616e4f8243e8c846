package mqsql

import (
	"cmp"
	"database/sql"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/mq/mq"
)

const (
	// maxIdentifier is PostgreSQL's limit, past which it cuts a name silently.
	maxIdentifier = 63
	maxPrefix     = 40
	minRetention  = time.Hour
)

// Option configures a [Store]. Those that name the tables apply to [Schema] and
// [CreateTables] too, which accept the others, so that one list serves all three.
type Option func(*settings) error

type settings struct {
	schema, prefix string
	log            *slog.Logger
	middleware     []mq.PublishMiddleware
	isolation      sql.IsolationLevel
	retention      time.Duration
	poll, lease    time.Duration
}

func configure(dialect Dialect, opts []Option) (settings, statements, error) {
	s := settings{
		prefix: "mq_", log: slog.Default(),
		retention: 7 * 24 * time.Hour, poll: 100 * time.Millisecond, lease: 10 * time.Second,
	}
	grammar, known := grammars[dialect]
	err := require(known, "the dialect must be mqsql.Postgres, mqsql.MySQL or mqsql.SQLite")
	for _, opt := range opts {
		err = cmp.Or(err, opt(&s))
	}
	return s, newStatements(grammar, s.schema, s.prefix), err
}

// WithTablePrefix sets how the tables' names begin, in up to 40 bytes. The default
// is "mq_". Names are quoted, so their case counts.
func WithTablePrefix(prefix string) Option {
	return func(s *settings) error {
		s.prefix = prefix
		return cmp.Or(
			checkIdentifier("table prefix", prefix, maxPrefix),
			require(!strings.Contains(prefix, "."), "a table prefix has no dot; name a schema with WithSchema"))
	}
}

// WithSchema puts the tables in an existing schema, which MySQL calls a database.
// The default is the connection's own.
func WithSchema(name string) Option {
	return func(s *settings) error {
		s.schema = name
		return checkIdentifier("schema", name, maxIdentifier)
	}
}

// WithLogger sets where the store logs. The default is [slog.Default].
func WithLogger(logger *slog.Logger) Option {
	return func(s *settings) error {
		s.log = logger
		return require(logger != nil, "WithLogger needs a logger")
	}
}

// WithPublishMiddleware passes each message of [Store.Enqueue] through middleware,
// in order, with the context of that call. That is how the enqueuing request's
// trace gets into the headers. The result that it hears is the insert's.
func WithPublishMiddleware(middleware ...mq.PublishMiddleware) Option {
	return func(s *settings) error {
		s.middleware = append(s.middleware, middleware...)
		missing := slices.ContainsFunc(middleware, func(m mq.PublishMiddleware) bool { return m == nil })
		return require(!missing, "WithPublishMiddleware was given nil")
	}
}

// WithIsolation sets the level of the transactions that [Store.Send] and
// [Store.Inbox] begin. The default is the database's.
func WithIsolation(level sql.IsolationLevel) Option {
	return func(s *settings) error {
		s.isolation = level
		return nil
	}
}

// WithRetention sets how long the inbox and [Store.Deduplicate] remember a message, and
// [Store.Check] a transaction. The default is 7 days, and the least is an hour. Among processes
// that share the tables, the shortest counts.
func WithRetention(d time.Duration) Option {
	return func(s *settings) error {
		s.retention = d
		return require(d >= minRetention, "WithRetention needs at least an hour")
	}
}

// WithPollInterval sets the longest that an idle relay waits before it looks for
// new messages. The default is 100 ms.
func WithPollInterval(d time.Duration) Option {
	return func(s *settings) error {
		s.poll = d
		return require(d >= time.Millisecond, "WithPollInterval needs at least a millisecond")
	}
}

// WithRelayLease sets how long after a relay has died another takes over. The
// default is 10 s, and the least is 1 s. A relay that stops cleanly hands over
// without that wait. The claims of [Store.Deduplicate] last as long.
func WithRelayLease(d time.Duration) Option {
	return func(s *settings) error {
		s.lease = d
		return require(d >= time.Second, "WithRelayLease needs at least a second")
	}
}

func checkIdentifier(what, name string, limit int) error {
	printable := utf8.ValidString(name) && !strings.ContainsFunc(name, unicode.IsControl)
	return require(printable && name != "" && len(name) <= limit && name == strings.TrimSpace(name),
		fmt.Sprintf("the %s %q must be 1 to %d bytes of printable text, with no space at either end", what, name, limit))
}

func require(ok bool, rule string) error {
	if ok {
		return nil
	}
	return fmt.Errorf("%w: %s", mq.ErrInvalid, rule)
}
