package mqsql_test

import (
	"context"
	"database/sql"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

func TestTheTimestampIsThatOfEnqueue(t *testing.T) {
	on(t, dialects, func(r *rig) {
		client := r.memClient()
		deliveries := r.subscribe(client, "orders")
		before := time.Now()
		r.enqueue("orders", mq.Message{}, mq.Message{ID: "named", Key: "k"}, mq.Message{Key: "k"}, mq.Message{Delay: 300 * time.Millisecond})
		after := time.Now()
		time.Sleep(100 * time.Millisecond)
		r.relay(r.store, struct{ mq.Producer }{client}) // as a user's own would wrap it
		for range 4 {
			if d := receive(r, deliveries); d.Timestamp.Before(before.Add(-2*time.Millisecond)) || d.Timestamp.After(after.Add(time.Millisecond)) {
				r.Errorf("the timestamp is %v, want from %v to %v", d.Timestamp, before, after)
			}
		}
	})
}

func TestABodyAloneGoesBare(t *testing.T) {
	on(t, dialects, func(r *rig) {
		client, topic := r.client(testbroker.URL(r, testbroker.NSQ), mq.WithParam("bare", "true")), "bare-"+mq.NewID()
		deliveries := r.subscribe(client, topic)
		// An ID of the user's would be lost, even if it looks like one of the library's.
		r.enqueue(topic, mq.Message{ID: "order-1", Body: []byte("named")}, mq.Message{ID: mq.NewID(), Body: []byte("named")}, mq.Message{Body: []byte("enqueued")})
		r.relay(r.store, client)
		if d := receive(r, deliveries); string(d.Body) != "enqueued" {
			r.Errorf("delivered %q", d.Body)
		}
		r.eventually("the others are held", func() bool { return r.count("mq_holds") == 2 })
		stuck, err := r.store.Stuck(r.Context(), 10)
		if err != nil || len(stuck) != 2 || !strings.Contains(stuck[1].Error, "bare=true") {
			r.Errorf("Stuck = %+v, %v", stuck, err)
		}

		producer, err := client.TxProducer(r.Context(), topic, r.store.Check)
		r.must(err)
		_, err = r.store.Send(r.Context(), producer, topic, mq.Message{Body: []byte("sent")}, r.work)
		r.must(err)
		if d := receive(r, deliveries); string(d.Body) != "sent" {
			r.Errorf("delivered %q", d.Body)
		}
	})
}

func TestCheckDoesNotTakeAForwardToTheSameTopicForItsOriginal(t *testing.T) {
	on(t, dialects, func(r *rig) {
		client := r.memClient()
		deliveries := r.subscribe(client, "orders")
		answers := make(chan error, 100)
		producer, err := client.TxProducer(r.Context(), "shop", func(ctx context.Context, p *mq.Prepared) (mq.TxState, error) {
			state, err := r.store.Check(ctx, p)
			if p.Tag == "forwarded" {
				answers <- err
				return mq.TxRollback, nil
			}
			return state, err
		}, mq.WithCheckAfter(time.Second))
		r.must(err)

		for _, id := range []string{"", "order-1"} {
			var token string
			_, err := r.store.Send(r.Context(), producer, "orders", mq.Message{ID: id}, func(ctx context.Context, _ *sql.Tx, id string) error {
				// The work's context does not lend its token to another transaction of that ID.
				token = mq.TxToken(ctx)
				other, err := producer.Prepare(ctx, "orders", mq.Message{ID: id})
				if r.must(err); mq.TxTokenOf(other) == token {
					r.Errorf("two transactions have the token %s", token)
				}
				return other.Rollback(ctx, "only its token was wanted")
			})
			r.must(err)

			forward := receive(r, deliveries).Message
			forward.Tag = "forwarded"
			failure := errors.New("the work failed")
			if _, err := producer.Send(r.Context(), "orders", forward, func(context.Context, string) error { return failure }); !errors.Is(err, failure) {
				r.Fatal(err)
			}
			if err := receive(r, answers); err == nil {
				r.Errorf("Check answered for a forward of %s", forward.ID)
			}
		}
	})
}
