package mqsql_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/mqsql"
)

// runs reports whether a delivery of the ID reaches a handler that succeeds.
func (r *rig) runs(id string) (ran bool, err error) {
	err = r.store.Deduplicate(mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
		ran = true
		return nil
	})).HandleMessage(r.Context(), delivery("billing", id))
	return ran, err
}

func TestDeduplicateRecordsOnlySuccess(t *testing.T) {
	on(t, dialects, func(r *rig) {
		var cancel context.CancelFunc
		for id, failure := range map[string]func(*mq.Delivery) error{
			"error":   func(*mq.Delivery) error { return errors.New("no") },
			"panic":   func(*mq.Delivery) error { panic("no") },
			"snooze":  func(*mq.Delivery) error { return mq.Snooze(0) },
			"requeue": func(d *mq.Delivery) error { return d.Requeue(0) },
			"reject":  func(d *mq.Delivery) error { return d.Reject(errors.New("no")) },
			"timeout": func(*mq.Delivery) error { cancel(); return nil },
		} {
			func() {
				var ctx context.Context
				ctx, cancel = context.WithCancel(r.Context())
				defer func() { _ = recover(); cancel() }()
				_ = r.store.Deduplicate(mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error { return failure(d) })).HandleMessage(ctx, delivery("billing", id))
			}()
			for _, want := range []bool{true, false} {
				if ran, err := r.runs(id); ran != want || err != nil {
					r.Errorf("after %s: ran %v, %v; want %v", id, ran, err, want)
				}
			}
		}
		r.exec("UPDATE @.mq_claims SET created_at = 0")
		_, err := r.store.Prune(r.Context())
		r.must(err)
		r.wantCount("mq_claims", 0)
	})
}

func TestDeduplicateHoldsItsClaimButNoConnection(t *testing.T) {
	on(t, dialects, func(r *rig) {
		r.db.SetMaxOpenConns(1)
		r.must(r.store.Deduplicate(mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
			claimed := r.text(r.in("SELECT created_at FROM @.mq_claims"))
			r.eventually("the claim is renewed", func() bool { return r.text(r.in("SELECT created_at FROM @.mq_claims")) != claimed })
			if ran, err := r.runs("1"); ran || mq.ResponseTo(err).Action != mq.ActionSnooze {
				r.Errorf("the duplicate: ran %v, %v", ran, err)
			}
			return nil
		})).HandleMessage(r.Context(), delivery("billing", "1")))
	})
}

func TestLapsedClaimIsTakenOver(t *testing.T) {
	on(t, dialects, func(r *rig) {
		err := r.open(mqsql.WithRelayLease(4*time.Second)).Deduplicate(mq.HandlerFunc(func(ctx context.Context, _ *mq.Delivery) error {
			r.eventually("a duplicate takes over", func() bool {
				r.exec("UPDATE @.mq_claims SET created_at = 0")
				ran, _ := r.runs("1")
				return ran
			})
			receive(r, ctx.Done())
			return nil
		})).HandleMessage(r.Context(), delivery("billing", "1"))
		if !errors.Is(err, mq.ErrLeaseLost) {
			r.Errorf("the first holder: %v", err)
		}
		r.wantCount("mq_claims WHERE holder = ''", 1)
	})
}

func TestDeduplicateAwaitsALateAnswer(t *testing.T) {
	on(t, dialects, func(r *rig) {
		client, deliveries := r.memClient(), make(chan *mq.Delivery, 2)
		_, err := client.Subscribe(r.Context(), "orders", "billing", r.store.Deduplicate(mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
			d.DisableAutoResponse()
			deliveries <- d
			return nil
		})))
		r.must(err)
		_, err = client.Publish(r.Context(), "orders", mq.Message{})
		r.must(err)
		for _, answer := range []func(*mq.Delivery) error{func(d *mq.Delivery) error { return d.Requeue(0) }, (*mq.Delivery).Finish} {
			d := receive(r, deliveries)
			r.wantCount("mq_claims WHERE holder = ''", 0)
			r.must(answer(d))
		}
		r.eventually("it is done", func() bool { return r.count("mq_claims WHERE holder = ''") == 1 })
	})
}
