package mqotel_test

import (
	"context"
	"database/sql"
	"errors"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/trace"
	_ "modernc.org/sqlite"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mem"
	"github.com/mq/mq/mqotel"
	"github.com/mq/mq/mqsql"
)

// is checks that a metric has one series with the labels, and its value.
func (r *rig) is(want float64, name string, labels ...string) {
	r.t.Helper()
	var got []float64
	for _, p := range r.points(name) {
		if hasAll(p.labels.ToSlice(), labels) {
			got = append(got, p.count)
		}
	}
	if len(got) != 1 || got[0] != want {
		r.t.Errorf("%s %v is %v, want %v", name, labels, got, want)
	}
}

func (r *rig) lacks(names ...string) {
	r.t.Helper()
	for _, name := range names {
		if points := r.points(name); len(points) > 0 {
			r.t.Errorf("%s is %v, want no series", name, points)
		}
	}
}

func succeed(context.Context, *mq.Delivery) error { return nil }

func TestCountersStartAtZero(t *testing.T) {
	host := mq.NewID()
	r := newRig(t, "mem://"+host+":4150")
	r.subscribe("jobs", succeed)
	for _, name := range []string{"messaging.client.consumed.messages", "mq.retries", "mq.dead_letters", "mq.expired", "mq.in_flight", "mq.reconnects"} {
		r.is(0, name, "server.address="+host, "server.port=4150")
	}
}

func TestSubscriptionStates(t *testing.T) {
	r := newRig(t, memURL())
	r.subscribe("jobs", succeed)
	r.subscribe("jobs", succeed)
	third, err := r.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(succeed))
	r.ok(err)
	third.Pause()
	r.is(2, "mq.subscriptions", "mq.state=running", "messaging.consumer.group.name=workers")
	r.is(1, "mq.subscriptions", "mq.state=paused")
	r.is(0, "mq.subscriptions", "mq.state=backing_off")
	r.ok(r.Close())
	r.lacks("mq.subscriptions")
}

func TestAgeAndExpiry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, memURL())
		for _, msg := range []mq.Message{{}, {Delay: 7 * time.Second}, {ExpiresAt: time.Now().Add(time.Second)}} {
			r.publish(t.Context(), "jobs", msg)
		}
		time.Sleep(10 * time.Second)
		r.subscribe("jobs", succeed)
		time.Sleep(time.Second)
		r.is(1, "mq.expired")
		if age := r.total("mq.message.age"); age.count != 2 || age.sum != 13 {
			t.Errorf("%v messages waited %v s in all, want 2 and 13 s", age.count, age.sum)
		}
	})
}

func TestObserveGroups(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, memURL())
		r.ok(r.EnsureGroup(t.Context(), "jobs", "idle"))
		r.subscribe("jobs", func(_ context.Context, d *mq.Delivery) error { return d.Reject(nil) })
		for _, msg := range []mq.Message{{}, {}, {Delay: time.Hour}} {
			r.publish(t.Context(), "jobs", msg)
		}
		time.Sleep(time.Minute)

		const idle, workers = "messaging.consumer.group.name=idle", "messaging.consumer.group.name=workers"
		stop := mqotel.ObserveGroups(r.Client, nil, r.options...)
		r.is(2, "mq.group.ready", idle, "messaging.destination.name=jobs")
		r.is(60, "mq.group.oldest_age", idle)
		r.is(1, "mq.group.delayed", idle)
		r.is(0, "mq.group.members", idle)
		r.is(1, "mq.group.members", workers)
		r.is(2, "mq.group.dead_letters", workers)
		r.is(1, "mq.stats.up")
		stop()
		r.lacks("mq.group.ready")

		defer mqotel.ObserveGroups(r.Client, []string{"jobs/idle", "jobs/typo"}, r.options...)()
		r.is(2, "mq.group.ready")
		r.is(1, "mq.stats.up", idle)
		r.is(0, "mq.stats.up", "messaging.consumer.group.name=typo")
	})
}

// readyOnly is a broker that tells no figure but Ready.
type readyOnly struct {
	driver.Driver
	driver.Conn
	driver.Inspector
}

func (d readyOnly) Open(ctx context.Context, cfg driver.Config) (_ driver.Conn, err error) {
	d.Conn, err = d.Driver.Open(ctx, cfg)
	return d, err
}

func (readyOnly) Stats(context.Context, driver.Address) (driver.Stats, error) {
	return driver.Stats{Ready: 3, InFlight: -1, Delayed: -1, Members: -1}, nil
}

func TestAnUnknownFigureIsLeftOut(t *testing.T) {
	scheme := "m" + mq.NewID()
	driver.Register(scheme, readyOnly{Driver: mem.Driver})
	r := newRig(t, scheme+"://"+mq.NewID())
	defer mqotel.ObserveGroups(r.Client, []string{"jobs/workers"}, r.options...)()
	r.is(3, "mq.group.ready")
	r.lacks("mq.group.in_flight", "mq.group.delayed", "mq.group.members", "mq.group.oldest_age")
}

func TestObserveOutbox(t *testing.T) {
	r := newRig(t, memURL())
	db, err := sql.Open("sqlite", filepath.Join(t.TempDir(), "db"))
	r.ok(err)
	r.ok(mqsql.CreateTables(t.Context(), db, mqsql.SQLite))
	store, err := mqsql.Open(t.Context(), db, mqsql.SQLite)
	r.ok(err)
	_, err = store.EnqueueBatch(t.Context(), db, "jobs", make([]mq.Message, 2))
	r.ok(err)
	_, err = db.Exec("UPDATE mq_outbox SET enqueued_at = enqueued_at - 60000")
	r.ok(err)

	defer mqotel.ObserveOutbox(store, "shop", r.options...)()
	r.is(2, "mq.outbox.messages", "mq.outbox.name=shop")
	r.is(0, "mq.outbox.held")
	if age := r.total("mq.outbox.oldest_age").count; age < 60 || age > 600 {
		t.Errorf("the oldest has waited %v s, want a minute", age)
	}
	r.ok(db.Close())
	r.is(0, "mq.stats.up", "mq.outbox.name=shop")
	r.lacks("mq.outbox.messages")
}

func TestEachOccurrenceOfAJobHasItsOwnTrace(t *testing.T) {
	r := newRig(t, memURL())
	db, err := sql.Open("sqlite", filepath.Join(t.TempDir(), "db")+"?_pragma=busy_timeout(30000)")
	r.ok(err)
	r.ok(mqsql.CreateTables(t.Context(), db, mqsql.SQLite))
	store, err := mqsql.Open(t.Context(), db, mqsql.SQLite, mqsql.WithPublishMiddleware(mqotel.Outbox(r.options...)), mqsql.WithLogger(quiet))
	r.ok(err)
	seen := make(chan trace.SpanContext, 1)
	r.subscribe("jobs", func(ctx context.Context, _ *mq.Delivery) error { seen <- trace.SpanContextFromContext(ctx); return nil })
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- store.Relay(ctx, r.Client) }()
	defer func() { stop(); r.ok(errors.Join(<-ended, db.Close())) }()

	r.ok(store.SetTimer(r.root("checkout"), db, "once", "jobs", mq.Message{}))
	r.expect(seen, "checkout", "create jobs", "send jobs", "process jobs")
	r.ok(store.SetPeriodic(r.root("start-up"), db, "report", "@yearly", "jobs", mq.Message{}))
	_, err = store.MoveTimer(t.Context(), db, "report", time.Now())
	r.ok(err)
	r.expect(seen, "send jobs", "process jobs")
}
