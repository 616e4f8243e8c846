package mqotel_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"
	_ "modernc.org/sqlite"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/faultnet"
	"github.com/mq/mq/internal/testbroker"
	_ "github.com/mq/mq/kafka"
	"github.com/mq/mq/mqotel"
	"github.com/mq/mq/mqsql"
	_ "github.com/mq/mq/nats"
	_ "github.com/mq/mq/nsq"
	_ "github.com/mq/mq/rabbit"
	_ "github.com/mq/mq/rocket"
)

func TestOnEveryBroker(t *testing.T) {
	for _, broker := range []testbroker.Name{"mem", testbroker.NSQ, testbroker.Rabbit, testbroker.Rocket, testbroker.NATS, testbroker.Kafka} {
		t.Run(string(broker), func(t *testing.T) {
			t.Parallel()
			url := memURL()
			checks := map[string]func(t *testing.T, url, topic string){
				"Redelivery": checkRedelivery, "Transaction": checkTransaction, "Outbox": checkOutbox,
				"Request": checkRequest, "Batch": checkBatch,
			}
			if broker != "mem" {
				url, checks["Reconnect"] = testbroker.URL(t, broker), checkReconnect
			}
			for name, check := range checks {
				t.Run(name, func(t *testing.T) {
					t.Parallel()
					check(t, url, "otel-"+mq.NewID()[:12])
				})
			}
		})
	}
}

// checkRedelivery follows a trace through a delay, a retry, a dead letter and a redrive.
func checkRedelivery(t *testing.T, url, topic string) {
	r, seen := newRig(t, url), make(chan trace.SpanContext, 16)
	var calls atomic.Int32
	r.subscribe(topic, func(ctx context.Context, _ *mq.Delivery) error {
		seen <- trace.SpanContextFromContext(ctx)
		if calls.Add(1) <= 2 {
			return mq.RetryAfter(50*time.Millisecond, nil)
		}
		return nil
	}, mq.WithMaxAttempts(2))
	r.publish(r.root("root"), topic, mq.Message{Delay: 50 * time.Millisecond})
	r.expect(seen, "root", "send "+topic, "process "+topic)
	r.expect(seen, "root", "send "+topic, "process "+topic)
	eventually(t, "a redrive", func() bool {
		count, err := r.Redrive(r.root("operator"), topic, "workers")
		r.ok(err)
		return count > 0
	})
	r.expect(seen, "root", "send "+topic, "process "+topic)
}

func checkTransaction(t *testing.T, url, topic string) {
	r, seen := newRig(t, url), make(chan trace.SpanContext, 16)
	r.subscribe(topic, spanTo(seen))
	join := func(verdict mq.TxState) mq.TxProducer {
		producer, err := r.TxProducer(t.Context(), topic, func(context.Context, *mq.Prepared) (mq.TxState, error) {
			return verdict, nil
		}, mq.WithCheckAfter(500*time.Millisecond))
		r.ok(err)
		return producer
	}
	first := join(mq.TxUnknown)
	_, err := first.Send(r.root("committed"), topic, mq.Message{}, func(context.Context, string) error { return nil })
	r.ok(err)
	r.expect(seen, "committed", "send "+topic, "process "+topic)

	_, err = first.Prepare(r.root("abandoned"), topic, mq.Message{})
	r.ok(err)
	r.ok(first.Shutdown(t.Context()))
	join(mq.TxCommit)
	r.expect(seen, "abandoned", "send "+topic, "process "+topic)
}

func checkOutbox(t *testing.T, url, topic string) {
	r, seen := newRig(t, url), make(chan trace.SpanContext, 16)
	r.subscribe(topic, spanTo(seen))
	db, err := sql.Open("sqlite", filepath.Join(t.TempDir(), "outbox.db"))
	r.ok(err)
	defer func() { r.ok(db.Close()) }()
	db.SetMaxOpenConns(1)
	r.ok(mqsql.CreateTables(t.Context(), db, mqsql.SQLite))
	store, err := mqsql.Open(t.Context(), db, mqsql.SQLite, mqsql.WithLogger(quiet), mqsql.WithPublishMiddleware(mqotel.Outbox(r.options...)))
	r.ok(err)

	tx, err := db.BeginTx(t.Context(), nil)
	r.ok(err)
	_, err = store.Enqueue(r.root("root"), tx, topic, mq.Message{})
	r.ok(err)
	r.ok(tx.Commit())

	ctx, stop := context.WithCancel(r.root("relay"))
	var relay sync.WaitGroup
	defer relay.Wait()
	defer stop()
	relay.Go(func() { _ = store.Relay(ctx, r.Client) })
	r.expect(seen, "root", "create "+topic, "send "+topic, "process "+topic)
}

func checkRequest(t *testing.T, url, topic string) {
	r, other, seen := newRig(t, url), newRig(t, url), make(chan trace.SpanContext, 1)
	_, err := r.Respond(t.Context(), topic, "workers", func(ctx context.Context, d *mq.Delivery) (mq.Message, error) {
		if d.Tag == "fail" {
			seen <- trace.SpanContextFromContext(ctx)
			return mq.Message{}, errors.New("não\nsei")
		}
		return mq.Message{Body: d.Body}, nil
	})
	r.ok(err)

	var wg sync.WaitGroup
	for i := range 40 {
		wg.Go(func() {
			reply, err := []*rig{r, other}[i%2].Request(t.Context(), topic, mq.Message{Body: fmt.Append(nil, i)})
			if err != nil || string(reply.Body) != fmt.Sprint(i) {
				t.Errorf("request %d got %q, %v", i, reply.Body, err)
			}
		})
	}
	wg.Wait()

	_, err = r.Request(r.root("root"), topic, mq.Message{Tag: "fail"})
	if failure, ok := errors.AsType[*mq.ResponderError](err); !ok || failure.Text != "não\nsei" {
		t.Errorf("got %v", err)
	}
	r.expect(seen, "root", "send "+topic, "process "+topic)
}

// checkBatch waits so long that only full batches can start.
func checkBatch(t *testing.T, url, topic string) {
	r := newRig(t, url)
	var handled atomic.Int64
	_, err := r.SubscribeBatch(t.Context(), topic, "workers", func(_ context.Context, batch *mq.Batch) error {
		handled.Add(int64(len(batch.Deliveries)))
		return nil
	}, mq.WithConcurrency(1), mq.WithBatchWait(2*waitLimit))
	r.ok(err)
	_, err = r.PublishBatch(t.Context(), topic, make([]mq.Message, 600))
	r.ok(err)
	eventually(t, "six full batches", func() bool { return handled.Load() == 600 })
}

func checkReconnect(t *testing.T, url, topic string) {
	network := faultnet.New(new(net.Dialer).DialContext)
	r, responder := newRig(t, url, mq.WithDialer(network.Dial)), newRig(t, url)
	_, err := responder.Respond(t.Context(), topic, "workers", func(context.Context, *mq.Delivery) (mq.Message, error) { return mq.Message{}, nil })
	r.ok(err)
	_, err = r.Request(t.Context(), topic, mq.Message{})
	r.ok(err)

	network.Cut()
	eventually(t, "a reconnect", func() bool { return r.total("mq.reconnects").count > 0 })
	_, err = r.Request(t.Context(), topic, mq.Message{})
	r.ok(err)
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(waitLimit); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}
