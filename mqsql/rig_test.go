package mqsql_test

import (
	"context"
	"database/sql"
	"flag"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	_ "github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
	_ "modernc.org/sqlite"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
	_ "github.com/mq/mq/mem"
	"github.com/mq/mq/mqsql"
)

const waitLimit = 30 * time.Second

var (
	dialects = []mqsql.Dialect{mqsql.Postgres, mqsql.MySQL, mqsql.SQLite}
	// servers can have several writing transactions open, unlike SQLite.
	servers = dialects[:2]
)

// These tests mostly wait for timers and servers, so by default more run at once
// than a small machine has cores.
func TestMain(m *testing.M) {
	check(flag.Set("test.parallel", "8"))
	m.Run()
}

// rig is a store in a schema of its own, beside a table that stands for the user's.
type rig struct {
	testing.TB
	dialect mqsql.Dialect
	db      *sql.DB
	schema  string
	store   *mqsql.Store
}

func on(t *testing.T, dialects []mqsql.Dialect, test func(r *rig)) {
	t.Parallel()
	for _, dialect := range dialects {
		t.Run(string(dialect), func(t *testing.T) {
			t.Parallel()
			test(newRig(t, dialect))
		})
	}
}

func newRig(t testing.TB, dialect mqsql.Dialect) *rig {
	r := &rig{TB: t, dialect: dialect, schema: "test_" + mq.NewID()}
	switch dialect {
	case mqsql.Postgres:
		r.connect("pgx", testbroker.URL(t, testbroker.Postgres), "DROP SCHEMA @ CASCADE")
	case mqsql.MySQL:
		r.connect("mysql", testbroker.URL(t, testbroker.MariaDB), "DROP SCHEMA @")
	case mqsql.SQLite:
		r.schema = "main"
		r.connect("sqlite", filepath.Join(t.TempDir(), "db")+"?_pragma=busy_timeout(30000)&_pragma=journal_mode(wal)&_pragma=synchronous(off)", "")
	}
	r.exec("CREATE TABLE @.effects (n INTEGER)")
	r.store = r.open()
	return r
}

func (r *rig) connect(driver, address, drop string) {
	var err error
	r.db, err = sql.Open(driver, address)
	r.must(err)
	r.db.SetMaxOpenConns(10)
	r.db.SetMaxIdleConns(10)
	r.Cleanup(func() { r.must(r.db.Close()) })
	if drop != "" {
		r.exec("CREATE SCHEMA @")
		r.Cleanup(func() { r.exec(drop) })
	}
}

func (r *rig) options(more ...mqsql.Option) []mqsql.Option {
	return append([]mqsql.Option{
		mqsql.WithSchema(r.schema), mqsql.WithPollInterval(20 * time.Millisecond), mqsql.WithLogger(slog.New(slog.DiscardHandler)),
	}, more...)
}

// open returns another store, as another process would have.
func (r *rig) open(opts ...mqsql.Option) *mqsql.Store {
	r.Helper()
	r.must(mqsql.CreateTables(r.Context(), r.db, r.dialect, r.options(opts...)...))
	store, err := mqsql.Open(r.Context(), r.db, r.dialect, r.options(opts...)...)
	r.must(err)
	return store
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// in puts the schema in place of @.
func (r *rig) in(statement string) string { return strings.ReplaceAll(statement, "@", r.schema) }

func (r *rig) exec(statement string) {
	r.Helper()
	_, err := r.db.Exec(r.in(statement))
	r.must(err)
}

func (r *rig) count(from string) (n int) {
	r.Helper()
	r.must(r.db.QueryRow(r.in("SELECT COUNT(*) FROM @." + from)).Scan(&n))
	return n
}

func (r *rig) wantCount(from string, want int) {
	r.Helper()
	if got := r.count(from); got != want {
		r.Errorf("%s has %d rows, want %d", from, got, want)
	}
}

func (r *rig) effect(ctx context.Context, tx *sql.Tx) error {
	_, err := tx.ExecContext(ctx, r.in("INSERT INTO @.effects VALUES (1)"))
	return err
}

func (r *rig) begin() *sql.Tx {
	r.Helper()
	tx, err := r.db.BeginTx(r.Context(), nil)
	r.must(err)
	return tx
}

func (r *rig) eventually(what string, holds func() bool) {
	r.Helper()
	for deadline := time.Now().Add(waitLimit); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("still waiting until %s", what)
		}
	}
}

func (r *rig) enqueue(topic string, msgs ...mq.Message) {
	r.Helper()
	_, err := r.store.EnqueueBatch(r.Context(), r.db, topic, msgs)
	r.must(err)
}

func (r *rig) awaitOutbox(rows int) {
	r.Helper()
	r.eventually(fmt.Sprintf("the outbox has %d rows", rows), func() bool { return r.count("mq_outbox") == rows })
}

// relay runs a relay until stop is called or the test ends.
func (r *rig) relay(store *mqsql.Store, producer mq.Producer) (stop func()) {
	ctx, cancel := context.WithCancel(r.Context())
	ended := make(chan error, 1)
	go func() { ended <- store.Relay(ctx, producer) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			r.Errorf("Relay: %v", err)
		}
	})
	r.Cleanup(stop)
	return stop
}

func (r *rig) client(url string, opts ...mq.Option) *mq.Client {
	r.Helper()
	client, err := mq.Open(r.Context(), url, append(opts, mq.WithLogger(slog.New(slog.DiscardHandler)))...)
	r.must(err)
	r.Cleanup(func() { r.must(client.Close()) })
	return client
}

func (r *rig) memClient() *mq.Client { return r.client("mem://" + mq.NewID()) }

func (r *rig) subscribe(client *mq.Client, topic string) <-chan *mq.Delivery {
	r.Helper()
	deliveries := make(chan *mq.Delivery, 100)
	_, err := client.Subscribe(r.Context(), topic, "test", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		deliveries <- d
		return nil
	}), mq.WithConcurrency(1))
	r.must(err)
	return deliveries
}

func receive[T any](r *rig, from <-chan T) T {
	r.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(waitLimit):
		r.Fatal("nothing arrived")
		panic("unreachable")
	}
}

// recorder is a producer that keeps what it confirms.
type recorder struct {
	before func(ctx context.Context, msg mq.Message) error // may delay or refuse

	mu        sync.Mutex
	confirmed []mq.Message
}

func (p *recorder) Publish(ctx context.Context, _ string, msg mq.Message) (string, error) {
	if p.before != nil {
		if err := p.before(ctx, msg); err != nil {
			return msg.ID, err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.confirmed = append(p.confirmed, msg)
	return msg.ID, nil
}

func (p *recorder) messages() []mq.Message {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.confirmed)
}

func (p *recorder) ids(key string) (ids []string) {
	for _, msg := range p.messages() {
		if msg.Key == key {
			ids = append(ids, msg.ID)
		}
	}
	return ids
}

func (r *rig) wantIDs(p *recorder, key string, want ...string) {
	r.Helper()
	if got := p.ids(key); !slices.Equal(got, want) {
		r.Errorf("key %q was published as %v, want %v", key, got, want)
	}
}

// series returns n messages of a key, and their IDs.
func series(key string, n int) (msgs []mq.Message, ids []string) {
	for i := range n {
		ids = append(ids, fmt.Sprintf("%s-%d", key, i))
		msgs = append(msgs, mq.Message{ID: ids[i], Key: key})
	}
	return msgs, ids
}
