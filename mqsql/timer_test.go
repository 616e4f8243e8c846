package mqsql_test

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/mqsql"
)

func (r *rig) setTimer(tx mqsql.Execer, name string, delay time.Duration) {
	r.Helper()
	r.must(r.store.SetTimer(r.Context(), tx, name, "orders", mq.Message{ID: name, Delay: delay}))
}

func (r *rig) wantPending(want bool) func(bool, error) {
	return func(pending bool, err error) {
		r.Helper()
		if r.must(err); pending != want {
			r.Errorf("pending is %v", pending)
		}
	}
}

func (r *rig) awaitPublished(p *recorder, n int) {
	r.Helper()
	r.eventually(fmt.Sprint(n, " are published"), func() bool { return len(p.messages()) >= n })
}

// many is n, but less on SQLite, which runs in this process and is slow under the race detector.
func (r *rig) many(n int) int {
	if r.dialect == mqsql.SQLite {
		return n / 16
	}
	return n
}

func TestTimersFollowTheTransaction(t *testing.T) {
	on(t, dialects, func(r *rig) {
		ctx, past, future := r.Context(), time.Now().Add(-time.Hour), time.Now().Add(time.Hour)
		for _, name := range []string{"cancelled", "kept", "put off", "replaced"} {
			r.setTimer(r.db, name, 0)
		}
		r.setTimer(r.db, "advanced", 3*mq.MaxDelay)

		tx := r.begin()
		r.setTimer(tx, "rolled back", 0)
		r.wantPending(true)(r.store.CancelTimer(ctx, tx, "kept"))
		r.must(tx.Rollback())

		tx = r.begin()
		r.setTimer(tx, "replaced", time.Hour)
		r.wantPending(true)(r.store.CancelTimer(ctx, tx, "cancelled"))
		r.wantPending(true)(r.store.MoveTimer(ctx, tx, "advanced", past))
		r.wantPending(true)(r.store.MoveTimer(ctx, tx, "put off", future))
		r.wantPending(true)(r.store.MoveTimer(ctx, tx, "put off", future))
		r.must(tx.Commit())

		p := &recorder{}
		r.relay(r.store, p)
		r.awaitPublished(p, 2)
		if got := slices.Sorted(slices.Values(p.ids(""))); !slices.Equal(got, []string{"advanced", "kept"}) {
			r.Errorf("published %q", got)
		}
		r.wantCount("mq_timers", 2)
		r.wantPending(false)(r.store.CancelTimer(ctx, r.db, "kept"))
		r.wantPending(false)(r.store.MoveTimer(ctx, r.db, "kept", future))
	})
}

func TestTimerArrivesWholeAndNotEarly(t *testing.T) {
	on(t, dialects, func(r *rig) {
		p, began := &recorder{}, time.Now()
		r.relay(r.store, p)
		msg := mq.Message{
			Key: "k", Tag: "t", Headers: map[string]string{"h": "ä"}, Body: []byte{0, 255},
			Delay: 300 * time.Millisecond, ExpiresAt: began.Add(time.Hour).Truncate(time.Second),
		}
		r.must(r.store.SetTimer(r.Context(), r.db, "a", "orders", msg))
		r.awaitPublished(p, 1)
		got := p.messages()[0]
		if time.Since(began) < msg.Delay || got.ID == "" || got.Key != "k" || got.Tag != "t" || got.Headers["h"] != "ä" ||
			!slices.Equal(got.Body, msg.Body) || !got.ExpiresAt.Equal(msg.ExpiresAt) {
			r.Errorf("after %v: %+v", time.Since(began), got)
		}
	})
}

func TestBacklogShowsTimersThatNoRelayFires(t *testing.T) {
	on(t, dialects, func(r *rig) {
		r.setTimer(r.db, "later", time.Hour)
		r.must(r.store.SetTimer(r.Context(), r.db, "overdue", "orders", mq.Message{DeliverAt: time.Now().Add(-time.Hour)}))
		r.enqueue("orders", mq.Message{})
		backlog, err := r.store.Backlog(r.Context())
		if r.must(err); backlog.Messages != 2 || backlog.Held != 0 || backlog.Age.Round(time.Hour) != time.Hour {
			r.Errorf("got %+v", backlog)
		}
	})
}

func TestLockedTimerHoldsUpNoOther(t *testing.T) {
	on(t, servers, func(r *rig) {
		r.setTimer(r.db, "locked", 0)
		r.setTimer(r.db, "free", 10*time.Millisecond)
		tx, p := r.begin(), &recorder{}
		r.wantPending(true)(r.store.CancelTimer(r.Context(), tx, "locked"))
		r.relay(r.store, p)
		r.awaitPublished(p, 1)
		r.must(tx.Rollback())
		r.awaitPublished(p, 2)
		r.wantIDs(p, "", "free", "locked")
	})
}

func TestTimerIsEitherCancelledOrFiredOnce(t *testing.T) {
	on(t, dialects, func(r *rig) {
		timers := r.many(600) // more than a batch
		tx, p := r.begin(), &recorder{}
		for i := range timers {
			r.setTimer(tx, fmt.Sprint(i), 0)
		}
		r.must(tx.Commit())
		for range 3 {
			r.relay(r.open(), p)
		}
		var want []string
		for i := range timers {
			pending := false
			if i%4 == 0 {
				var err error
				pending, err = r.store.CancelTimer(r.Context(), r.db, fmt.Sprint(i))
				r.must(err)
			}
			if !pending {
				want = append(want, fmt.Sprint(i))
			}
		}
		r.eventually("all have fired", func() bool { return r.count("mq_timers") == 0 })
		r.awaitOutbox(0)
		if slices.Sort(want); !slices.Equal(slices.Sorted(slices.Values(p.ids(""))), want) {
			r.Errorf("%d were published, want the %d that were not cancelled", len(p.ids("")), len(want))
		}
	})
}

func TestPeriodicJobFiresOnceAcrossReplicas(t *testing.T) {
	on(t, dialects, func(r *rig) {
		p := &recorder{}
		for range 3 {
			store := r.open()
			r.must(store.SetPeriodic(r.Context(), r.db, "tick", "* * * * * *", "ticks", mq.Message{Key: "k"}))
			r.relay(store, p)
		}
		r.awaitPublished(p, 3)
		r.wantPending(true)(r.store.CancelTimer(r.Context(), r.db, "tick"))
		if ids := p.ids("k"); !slices.IsSorted(ids) || len(slices.Compact(slices.Clone(ids))) != len(ids) {
			r.Errorf("published %q", ids)
		}
	})
}

func TestRestartKeepsAMissedOccurrence(t *testing.T) {
	on(t, dialects, func(r *rig) {
		set := func(name, expression, body string) {
			r.must(r.store.SetPeriodic(r.Context(), r.db, name, expression, "reports", mq.Message{Body: []byte(body)}))
		}
		for _, name := range []string{"same", "changed", "unreadable"} {
			set(name, "@yearly", "old")
		}
		r.exec("UPDATE @.mq_timers SET due_at = 0")
		r.exec("UPDATE @.mq_timers SET cron = name WHERE LENGTH(name) = 10")
		set("same", " @yearly", "new")
		set("changed", "0 0 2 1 *", "new")
		p := &recorder{}
		r.relay(r.store, p)
		r.awaitPublished(p, 1)
		r.awaitOutbox(0)
		r.wantIDs(p, "", "same@1970-01-01T00:00:00Z")
		if body := string(p.messages()[0].Body); body != "new" {
			r.Errorf("the body is %q", body)
		}
		r.wantCount(fmt.Sprint("mq_timers WHERE due_at > ", time.Now().UnixMilli()), 3)
	})
}

func TestBadTimersAreRefused(t *testing.T) {
	on(t, dialects[2:], func(r *rig) {
		errs := []error{
			r.store.SetTimer(r.Context(), r.db, "", "orders", mq.Message{}),
			r.store.SetTimer(r.Context(), r.db, strings.Repeat("x", 201), "orders", mq.Message{}),
			r.store.SetTimer(r.Context(), r.db, "a", "no topic", mq.Message{}),
			r.store.SetTimer(r.Context(), r.db, "a", "orders", mq.Message{Delay: -1}),
			r.store.SetPeriodic(r.Context(), r.db, "a", "@daily", "orders", mq.Message{ID: "1"}),
		}
		for _, expression := range []string{
			"", "TZ=UTC", "CRON_TZ=Mars/Olympus @daily", "* * *", "0 0 30 2 *", "@every 10ms", "@every -1h",
			"CRON_TZ= @daily", "TZ=Local @daily", "*/90 * * * *", "0 0 */36 * * *", "TZ=Europe/Berlin 0 * 30 2 *",
		} {
			errs = append(errs, r.store.SetPeriodic(r.Context(), r.db, "a", expression, "orders", mq.Message{}))
		}
		for i, err := range errs {
			if !errors.Is(err, mq.ErrInvalid) {
				r.Errorf("%d: got %v, want ErrInvalid", i, err)
			}
		}
	})
}

func TestPendingTimersAreNotRead(t *testing.T) {
	on(t, dialects, func(r *rig) {
		pending := r.many(1 << 14)
		r.setTimer(r.db, "seed", time.Hour)
		r.exec("INSERT INTO @.effects VALUES (0)")
		for n := 1; n < pending; n *= 2 {
			r.exec(fmt.Sprintf("INSERT INTO @.effects SELECT n + %d FROM @.effects", n))
		}
		name, explain, indexed := "CAST(n AS BINARY)", "EXPLAIN ", `range due_at due_at|optimized away`
		switch r.dialect {
		case mqsql.Postgres:
			name, indexed = "int4send(n)", `Index (Only )?Scan using mq_timers_due_at`
		case mqsql.SQLite:
			name, explain, indexed = "CAST(n AS BLOB)", "EXPLAIN QUERY PLAN ", `SEARCH \S+ USING (COVERING )?INDEX`
		}
		r.exec("INSERT INTO @.mq_timers SELECT " + name + ", due_at + n, cron, topic, message_id, message_key, tag, headers, body FROM @.mq_timers, @.effects")
		r.must(r.store.SetTimer(r.Context(), r.db, "due", "orders", mq.Message{ID: "due", DeliverAt: time.Now().Add(-time.Minute)}))
		if r.dialect == mqsql.Postgres {
			r.exec("ANALYZE @.mq_timers")
		}
		for _, plan := range []string{
			r.text(explain + r.store.SelectFirstDue()), r.text(explain + r.store.CountDue()), r.text(explain+r.store.SelectDue(), time.Now().UnixMilli(), 500),
		} {
			if !regexp.MustCompile(indexed).MatchString(plan) || regexp.MustCompile(`Sort|filesort|TEMP B-TREE`).MatchString(plan) {
				r.Errorf("the plan is %s", plan)
			}
		}
		p := &recorder{}
		r.relay(r.store, p)
		r.awaitPublished(p, 1)
		r.wantIDs(p, "", "due")
		r.wantCount("mq_timers", pending+1)
	})
}

// text returns all the values of a query's rows.
func (r *rig) text(query string, args ...any) (text string) {
	rows, err := r.db.Query(query, args...)
	r.must(err)
	columns, err := rows.Columns()
	r.must(err)
	for rows.Next() {
		values, into := make([]any, len(columns)), []any{}
		for i := range values {
			into = append(into, &values[i])
		}
		r.must(rows.Scan(into...))
		for _, value := range values {
			text += fmt.Sprintf("%s ", value)
		}
	}
	r.must(rows.Err())
	return text
}

func TestVersion1ServesAndMigrates(t *testing.T) {
	on(t, dialects, func(r *rig) {
		script, err := os.ReadFile(fmt.Sprintf("testdata/v1.%s.sql", r.dialect))
		r.must(err)
		inSchema := regexp.MustCompile("[\"`]mq_(\\w+)[\"`]").ReplaceAllString(strings.TrimSuffix(string(script), ";\n"), "@.old_$1")
		for statement := range strings.SplitSeq(inSchema, ";") {
			r.exec(statement)
		}
		opts := r.options(mqsql.WithTablePrefix("old_"), mqsql.WithRelayLease(2*time.Second))
		r.store, err = mqsql.Open(r.Context(), r.db, r.dialect, opts...)
		r.must(err)
		p := &recorder{}
		r.relay(r.store, p)
		r.enqueue("orders", mq.Message{ID: "before"})
		r.awaitPublished(p, 1)
		inbox := r.store.Inbox(r.applyEffect)
		r.must(inbox.HandleMessage(r.Context(), delivery("billing", "1")))
		_, err = r.store.Prune(r.Context())
		r.must(err)
		if err := r.store.SetTimer(r.Context(), r.db, "a", "orders", mq.Message{}); err == nil || !strings.Contains(err.Error(), "CreateTables") {
			r.Errorf("SetTimer on version 1: %v", err)
		}

		r.must(mqsql.CreateTables(r.Context(), r.db, r.dialect, opts...))
		r.setTimer(r.db, "after", 0)
		r.eventually("the running relay fires it", func() bool { return slices.Contains(p.ids(""), "after") })
		r.must(inbox.HandleMessage(r.Context(), delivery("billing", "1")))
		r.wantCount("effects", 1)
		r.wantCount("old_state WHERE version = 1", 1) // which programs of that version insist on
	})
}

func TestVersion1ServesAnAccountThatCannotMigrate(t *testing.T) {
	on(t, dialects[2:], func(r *rig) {
		r.db.SetMaxOpenConns(1)
		r.exec("DROP TABLE mq_timers")
		r.exec("DROP TABLE mq_claims")
		r.exec("PRAGMA query_only = 1")
		r.open()
		r.wantCount("sqlite_schema WHERE name = 'mq_timers'", 0)
	})
}
