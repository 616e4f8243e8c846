package mqsql_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/mqsql"
)

// stalling is a producer that lets a test act between Prepare and the local work.
// It then dies, as far as the broker knows, without a decision.
type stalling struct {
	mq.TxProducer
	prepared func(mq.Message)
	msg      mq.Message
	result   error
}

func (p *stalling) Send(ctx context.Context, topic string, msg mq.Message, local func(context.Context, string) error) (string, error) {
	if p.msg = msg; p.TxProducer != nil {
		if _, err := p.Prepare(ctx, topic, msg); err != nil {
			return "", err
		}
	}
	if p.prepared != nil {
		p.prepared(msg)
	}
	p.result = local(ctx, msg.ID)
	return msg.ID, p.result
}

func (r *rig) work(ctx context.Context, tx *sql.Tx, _ string) error { return r.effect(ctx, tx) }

func (r *rig) wantState(msg mq.Message, want mq.TxState) {
	r.Helper()
	var got mq.TxState
	r.eventually("the checker knows", func() bool {
		var err error
		got, err = r.store.Check(r.Context(), &mq.Prepared{Message: msg, Topic: "orders"})
		r.must(err)
		return got != mq.TxUnknown
	})
	if got != want {
		r.Errorf("Check = %v, want %v", got, want)
	}
}

func TestSendCommitsOrRollsBackBoth(t *testing.T) {
	on(t, dialects, func(r *rig) {
		client := r.memClient()
		deliveries := r.subscribe(client, "orders")
		producer, err := client.TxProducer(r.Context(), "shop", r.store.Check)
		r.must(err)

		refusal := errors.New("out of stock")
		_, err = r.store.Send(r.Context(), producer, "orders", mq.Message{}, func(ctx context.Context, tx *sql.Tx, _ string) error {
			r.must(r.effect(ctx, tx))
			return refusal
		})
		if !errors.Is(err, refusal) || mq.ResponseTo(err).Action != mq.ActionRequeue {
			r.Errorf("Send = %v, want the work's error as it was", err)
		}
		id, err := r.store.Send(r.Context(), producer, "orders", mq.Message{}, r.work)
		r.must(err)
		if d := receive(r, deliveries); d.ID != id || d.Headers != nil {
			r.Errorf("delivered %+v, want %s with no headers", d.Message, id)
		}
		r.wantCount("effects", 1)
	})
}

func TestCheckResolvesWhatACrashLeft(t *testing.T) {
	on(t, dialects, func(r *rig) {
		client := r.memClient()
		deliveries := r.subscribe(client, "orders")
		first, err := client.TxProducer(r.Context(), "shop", r.store.Check, mq.WithCheckAfter(time.Hour))
		r.must(err)
		dying := &stalling{TxProducer: first}

		// The same ID twice, with opposite outcomes.
		_, _ = r.store.Send(r.Context(), dying, "orders", mq.Message{ID: "order-1", Key: "failed"},
			func(context.Context, *sql.Tx, string) error { return errors.New("no") })
		_, err = r.store.Send(r.Context(), dying, "orders", mq.Message{ID: "order-1", Key: "committed"}, r.work)
		r.must(err)
		r.must(first.Shutdown(r.Context()))

		_, err = client.TxProducer(r.Context(), "shop", r.open().Check, mq.WithCheckAfter(time.Millisecond))
		r.must(err)
		if d := receive(r, deliveries); d.ID != "order-1" || d.Key != "committed" {
			r.Errorf("delivered %+v", d.Message)
		}
		r.eventually("the failed one is fenced", func() bool { return r.count("mq_fences WHERE outcome = 'rollback'") == 1 })
	})
}

func TestCheckDoesNotMistakeASlowCommit(t *testing.T) {
	on(t, servers, func(r *rig) {
		p := &stalling{}
		_, err := r.store.Send(r.Context(), p, "orders", mq.Message{}, func(ctx context.Context, tx *sql.Tx, _ string) error {
			if state, err := r.store.Check(ctx, &mq.Prepared{Message: p.msg, Topic: "orders"}); state != mq.TxUnknown || err != nil {
				r.Errorf("while it is open, Check = %v, %v", state, err)
			}
			return r.effect(ctx, tx)
		})
		r.must(err)
		r.wantState(p.msg, mq.TxCommit)
	})
}

func TestCheckAgreesWithEveryRace(t *testing.T) {
	on(t, dialects, func(r *rig) {
		committed := 0
		for range 20 {
			verdict := make(chan mq.TxState, 1)
			p := &stalling{prepared: func(msg mq.Message) {
				go func() {
					state, _ := r.store.Check(r.Context(), &mq.Prepared{Message: msg, Topic: "orders"})
					verdict <- state
				}()
			}}
			want := mq.TxRollback
			if _, err := r.store.Send(r.Context(), p, "orders", mq.Message{}, r.work); !errors.Is(err, mq.ErrTxAborted) {
				r.must(err)
				want = mq.TxCommit
				committed++
			}
			if got := receive(r, verdict); got != want && got != mq.TxUnknown {
				r.Errorf("Check = %v, but the transaction's outcome was %v", got, want)
			}
			r.wantState(p.msg, want)
		}
		r.wantCount("effects", committed)
	})
}

func TestAFencedTransactionCannotCommit(t *testing.T) {
	on(t, dialects, func(r *rig) {
		headers := map[string]string{"a": "b"}
		msg := mq.Message{ID: "order-1", Headers: headers}
		p := &stalling{prepared: func(msg mq.Message) { r.wantState(msg, mq.TxRollback) }}
		if _, err := r.store.Send(r.Context(), p, "orders", msg, r.work); !errors.Is(err, mq.ErrTxAborted) {
			r.Errorf("Send = %v, want ErrTxAborted", err)
		}
		r.wantCount("effects", 0)
		if len(headers) != 1 {
			r.Errorf("the caller's headers became %v", headers)
		}

		// Neither its ID nor its header fences another try.
		for _, again := range []mq.Message{msg, p.msg, {Headers: p.msg.Headers}} {
			retry := &stalling{}
			_, err := r.store.Send(r.Context(), retry, "orders", again, r.work)
			r.must(err)
			r.wantState(retry.msg, mq.TxCommit)
		}
		r.wantState(p.msg, mq.TxRollback)
	})
}

func TestSendAsksTheDatabaseAfterAFailedCommit(t *testing.T) {
	on(t, dialects, func(r *rig) {
		// Either way the commit that Send makes reports failure.
		for end, want := range map[string]mq.Action{"commit": mq.ActionFinish, "rollback": mq.ActionReject} {
			p := &stalling{}
			_, err := r.store.Send(r.Context(), p, "orders", mq.Message{}, func(_ context.Context, tx *sql.Tx, _ string) error {
				if end == "commit" {
					return tx.Commit()
				}
				return tx.Rollback()
			})
			if got := mq.ResponseTo(p.result).Action; got != want || (err == nil) != (end == "commit") {
				r.Errorf("after a %s, Send = %v and told the producer %v", end, err, p.result)
			}
		}
	})
}

func TestSendLeavesAnUnknownOutcomeToTheChecker(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		p := &stalling{}
		_, err := r.store.Send(r.Context(), p, "orders", mq.Message{}, func(_ context.Context, tx *sql.Tx, _ string) error {
			r.must(tx.Commit())
			r.must(r.db.Close())
			return mq.Permanent(errors.New("the connection broke"))
		})
		if !errors.Is(err, mq.ErrUnconfirmed) || mq.ResponseTo(p.result).Action != mq.ActionRequeue {
			r.Errorf("Send = %v and told the producer %v", err, p.result)
		}
	})
}

func TestCheckDoesNotGuess(t *testing.T) {
	on(t, dialects, func(r *rig) {
		ago := func(d time.Duration) (mq.Message, int64) {
			at := time.Now().Add(-d).UnixMilli()
			return mq.Message{ID: fmt.Sprintf("sql-%d-%s", at, mq.NewID())}, at
		}
		pruned, at := ago(2 * time.Hour)
		r.wantState(pruned, mq.TxRollback)
		r.exec(fmt.Sprintf("UPDATE @.mq_fences SET outcome = 'commit' WHERE created_at = %d", at))
		r.wantState(pruned, mq.TxCommit)

		// A process with a shorter retention than the checker's prunes as it sends.
		_, err := r.open(mqsql.WithRetention(time.Hour)).Send(r.Context(), &stalling{}, "orders", mq.Message{}, r.work)
		r.must(err)
		r.wantCount("mq_fences", 1)

		for _, msg := range []mq.Message{pruned, pruned, {ID: mq.NewID()}} {
			if state, err := r.store.Check(r.Context(), &mq.Prepared{Message: msg, Topic: "orders"}); state != mq.TxUnknown || err == nil {
				r.Errorf("Check of %s = %v, %v; want an error", msg.ID, state, err)
			}
		}
		recent, _ := ago(time.Minute)
		r.wantState(recent, mq.TxRollback)
	})
}

func TestCheckDoesNotTakeAForwardedMessageForItsOriginal(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		otherService := r.open(mqsql.WithTablePrefix("other_"))
		for _, id := range []string{"", "order-1"} {
			original := &stalling{}
			_, err := r.store.Send(r.Context(), original, "orders", mq.Message{ID: id}, r.work)
			r.must(err)
			for _, store := range []*mqsql.Store{r.store, otherService} {
				if state, err := store.Check(r.Context(), &mq.Prepared{Message: original.msg, Topic: "invoices"}); state != mq.TxUnknown || err == nil {
					r.Errorf("Check of %s on another topic = %v, %v; want an error", original.msg.ID, state, err)
				}
			}
			r.wantState(original.msg, mq.TxCommit)
		}
	})
}
