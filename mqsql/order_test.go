package mqsql_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/mqsql"
	_ "github.com/mq/mq/rabbit"
	_ "github.com/mq/mq/rocket"
)

func (r *rig) subscribeInOrder(client *mq.Client, topic string) <-chan string {
	r.Helper()
	ids := make(chan string, 10000)
	_, err := client.Subscribe(r.Context(), topic, topic, mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		ids <- d.ID
		return nil
	}), mq.WithOrdering())
	r.must(err)
	return ids
}

func (r *rig) wantInOrder(got <-chan string, want []string) {
	r.Helper()
	for _, want := range want {
		if id := receive(r, got); id != want {
			r.Fatalf("%s arrived in place of %s", id, want)
		}
	}
}

func TestARowThatFailsAmidItsKeyIsNotOvertaken(t *testing.T) {
	t.Parallel()
	for broker, dialect := range map[testbroker.Name]mqsql.Dialect{"mem": mqsql.SQLite, testbroker.Rocket: mqsql.Postgres, testbroker.Rabbit: mqsql.MySQL} {
		t.Run(string(broker), func(t *testing.T) {
			t.Parallel()
			r, topic, url := newRig(t, dialect), "outbox-"+mq.NewID(), "mem://"+mq.NewID()
			if broker != "mem" {
				url = testbroker.URL(t, broker)
			}
			var refused atomic.Bool
			client := r.client(url, mq.WithPublishMiddleware(func(_ context.Context, _ string, msg *mq.Message) (func(error), error) {
				if msg.ID == "k-100" && !refused.Swap(true) {
					return nil, mq.ErrDenied
				}
				return nil, nil
			}))
			got := r.subscribeInOrder(client, topic)
			msgs, ids := series("k", 400)
			msgs[50].Body = make([]byte, 100<<10) // too large to share a request
			r.enqueue(topic, msgs...)
			r.relay(r.store, client)
			r.wantInOrder(got, ids)
			r.awaitOutbox(0)
			r.must(client.Flush(r.Context())) // the relay's failures are not the user's
		})
	}
}

func TestAKeyNeedsNoRoundTripForEachRow(t *testing.T) {
	t.Parallel()
	for _, broker := range []testbroker.Name{testbroker.NSQ, testbroker.Rocket} {
		t.Run(string(broker), func(t *testing.T) {
			t.Parallel()
			r, topic := newRig(t, mqsql.SQLite), "outbox-"+mq.NewID()
			var unconfirmed atomic.Int64
			var overlapped atomic.Bool
			client := r.client(testbroker.URL(r, broker), mq.WithPublishMiddleware(func(context.Context, string, *mq.Message) (func(error), error) {
				if unconfirmed.Add(1) > 100 {
					overlapped.Store(true)
				}
				return func(error) { unconfirmed.Add(-1) }, nil
			}))
			msgs, ids := series("k", 5000)
			r.enqueue(topic, msgs...)
			if client.Capabilities().Ordering {
				defer r.wantInOrder(r.subscribeInOrder(client, topic), ids)
			}
			r.relay(r.store, client)
			if r.awaitOutbox(0); !overlapped.Load() {
				r.Error("there were never over 100 rows under way")
			}
		})
	}
}

func TestARowThatIsTooLargeIsNotOvertaken(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		client, topic := r.client(testbroker.URL(r, testbroker.Rocket)), "outbox-"+mq.NewID()
		got := r.subscribeInOrder(client, topic)
		msgs, ids := series("k", 200)
		msgs[100].Body = make([]byte, client.Capabilities().MaxMessageSize+1)
		r.enqueue(topic, msgs...)
		store, log := r.logging()
		r.relay(store, client)
		r.wantInOrder(got, ids[:100])
		r.eventually("the rest are held", func() bool { return r.count("mq_outbox WHERE hold > 0") == 100 })
		r.wantCount("mq_holds WHERE seq = 101", 1)
		if line := receive(r, log); !strings.Contains(line, "id="+ids[100]) {
			r.Errorf("an earlier row was blamed: %s", line)
		}
		r.exec("UPDATE @.mq_outbox SET body = x''")
		r.wantInOrder(got, ids[100:])
	})
}

func TestAFullRabbitQueueGetsItsKeyInOrderOnceItHasRoom(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		url, topic := testbroker.URL(r, testbroker.Rabbit), "outbox-"+mq.NewID()
		client := r.client(url)
		healthy := r.subscribeInOrder(client, topic)
		conn, err := amqp.Dial(url)
		r.must(err)
		defer conn.Close() //nolint:errcheck // it only deletes the queue
		channel, err := conn.Channel()
		r.must(err)
		full, err := channel.QueueDeclare("", false, false, true, false, amqp.Table{"x-max-length": 5, "x-overflow": "reject-publish"})
		r.must(err)
		r.must(channel.QueueBind(full.Name, "", topic, false, nil))

		msgs, ids := series("k", 9)
		r.enqueue(topic, msgs...)
		started := time.Now()
		r.relay(r.store, client)
		r.eventually("the rest are held", func() bool { return r.count("mq_outbox WHERE hold > 0") == 4 })
		r.wantCount(fmt.Sprint("mq_holds WHERE retry_at > ", started.Add(9*time.Second).UnixMilli()), 1)
		deliveries, err := channel.Consume(full.Name, "", true, false, false, false, nil)
		r.must(err)
		for _, want := range ids {
			if d := receive(r, deliveries); d.MessageId != want {
				r.Fatalf("%s arrived in place of %s", d.MessageId, want)
			}
		}
		copies := 0
		for receive(r, healthy) != ids[len(ids)-1] {
			copies++
		}
		if extra := copies + 1 - len(ids); extra > 2 { // the relay's retry, and at most one of the client's
			r.Errorf("the group with room got %d duplicates", extra)
		}
	})
}
