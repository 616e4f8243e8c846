package mqsql_test

import (
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/mqsql"
)

var update = flag.Bool("update", false, "write the golden files of a new SchemaVersion")

func goldenSchema(dialect mqsql.Dialect) string {
	return fmt.Sprintf("testdata/v%d.%s.sql", mqsql.SchemaVersion, dialect)
}

func TestSchemaIsUnchanged(t *testing.T) {
	for _, dialect := range dialects {
		got, err := mqsql.Schema(dialect)
		if err == nil && *update {
			err = os.WriteFile(goldenSchema(dialect), []byte(got), 0o644)
		}
		want, readErr := os.ReadFile(goldenSchema(dialect))
		if err := errors.Join(err, readErr); err != nil {
			t.Fatal(err)
		}
		if got != string(want) {
			t.Errorf("the %s schema has changed, which needs a new SchemaVersion:\n%s", dialect, got)
		}
	}
}

func TestSchemaServesAsAMigration(t *testing.T) {
	on(t, dialects, func(r *rig) {
		opts := r.options(mqsql.WithTablePrefix("pasted_"))
		if _, err := mqsql.Open(r.Context(), r.db, r.dialect, opts...); err == nil || !strings.Contains(err.Error(), "CreateTables") {
			r.Errorf("Open with no tables: %v", err)
		}
		script, err := mqsql.Schema(r.dialect, opts...)
		r.must(err)
		for statement := range strings.SplitSeq(strings.TrimSuffix(script, ";\n"), ";") {
			r.exec(statement)
		}
		store, err := mqsql.Open(r.Context(), r.db, r.dialect, opts...)
		r.must(err)
		_, err = store.Enqueue(r.Context(), r.db, "orders", mq.Message{})
		r.must(err)
		r.wantCount("pasted_outbox", 1)
	})
}

func TestProcessesMayCreateTheTablesTogether(t *testing.T) {
	on(t, dialects, func(r *rig) {
		errs := make([]error, 6)
		var starting sync.WaitGroup
		for i := range errs {
			starting.Go(func() {
				errs[i] = mqsql.CreateTables(r.Context(), r.db, r.dialect, r.options(mqsql.WithTablePrefix("raced_"))...)
			})
		}
		starting.Wait()
		r.must(errors.Join(errs...))
		r.wantCount("raced_state", 1)
	})
}

func TestAnotherVersionIsRefused(t *testing.T) {
	on(t, dialects, func(r *rig) {
		r.exec("UPDATE @.mq_state SET version = 99")
		_, openErr := mqsql.Open(r.Context(), r.db, r.dialect, r.options()...)
		for _, err := range []error{openErr, mqsql.CreateTables(r.Context(), r.db, r.dialect, r.options()...)} {
			if !errors.Is(err, mq.ErrUnsupported) || !strings.Contains(err.Error(), "99") {
				r.Errorf("got %v, want ErrUnsupported with the version", err)
			}
		}
	})
}

func TestTableNamesStayText(t *testing.T) {
	on(t, dialects, func(r *rig) {
		store := r.open(mqsql.WithTablePrefix("Ä \"q\" `b` 'c'; -- ? $1 {now} \\_"))
		_, err := store.Enqueue(r.Context(), r.db, "orders", mq.Message{ID: "1"})
		r.must(err)
		r.wantCount("mq_outbox", 0)
		p := &recorder{}
		r.relay(store, p)
		r.eventually("it is published and deleted", func() bool {
			backlog, err := store.Backlog(r.Context())
			r.must(err)
			return backlog.Messages == 0
		})
		r.wantIDs(p, "", "1")
	})
}

func TestBadOptionsAreRefused(t *testing.T) {
	for cause, opt := range map[string]mqsql.Option{
		"WithSchema":       mqsql.WithTablePrefix("billing.mq_"),
		"40 bytes":         mqsql.WithTablePrefix(strings.Repeat("x", 41)),
		"printable":        mqsql.WithTablePrefix("mq\x00"),
		"space":            mqsql.WithSchema("billing "),
		"an hour":          mqsql.WithRetention(time.Minute),
		"a second":         mqsql.WithRelayLease(10),
		"a millisecond":    mqsql.WithPollInterval(0),
		"needs a logger":   mqsql.WithLogger(nil),
		"Middleware was g": mqsql.WithPublishMiddleware(nil),
	} {
		if _, err := mqsql.Schema(mqsql.SQLite, opt); !errors.Is(err, mq.ErrInvalid) || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want ErrInvalid with %q", err, cause)
		}
	}
	if _, err := mqsql.Open(t.Context(), &sql.DB{}, "oracle"); !errors.Is(err, mq.ErrInvalid) {
		t.Errorf("an unknown dialect: %v", err)
	}
	if _, err := mqsql.Open(t.Context(), nil, mqsql.SQLite); !errors.Is(err, mq.ErrInvalid) {
		t.Errorf("no database: %v", err)
	}
}
