package mqsql_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/mqtest"
)

func delivery(group, id string) *mq.Delivery {
	d := mqtest.NewDelivery(mq.Message{})
	d.Topic, d.Group, d.ID = "orders", group, id
	return d
}

func (r *rig) applyEffect(ctx context.Context, tx *sql.Tx, _ *mq.Delivery) error {
	return r.effect(ctx, tx)
}

func TestInboxAppliesConcurrentDuplicatesOnce(t *testing.T) {
	on(t, dialects, func(r *rig) {
		const messages, copies = 10, 8
		inbox := r.store.Inbox(r.applyEffect)
		errs := make([]error, messages*copies)
		var handling sync.WaitGroup
		for i := range errs {
			handling.Go(func() { errs[i] = inbox.HandleMessage(r.Context(), delivery("billing", fmt.Sprint(i/copies))) })
		}
		handling.Wait()
		r.must(errors.Join(errs...))
		r.wantCount("effects", messages)
	})
}

func TestInboxTellsMessagesApart(t *testing.T) {
	on(t, dialects, func(r *rig) {
		long := strings.Repeat("x", 4000)
		ids := []string{"a", "A", "a ", "a\x00", "ä", "😀", "😁", long + "1", long + "2"}
		inbox := r.store.Inbox(r.applyEffect)
		for _, group := range []string{"billing", "Billing", "billing"} {
			for _, id := range ids {
				r.must(inbox.HandleMessage(r.Context(), delivery(group, id)))
			}
		}
		r.wantCount("effects", 2*len(ids))
		if err := inbox.HandleMessage(r.Context(), delivery("billing", "")); mq.ResponseTo(err).Action != mq.ActionReject {
			r.Errorf("with no ID: %v", err)
		}
	})
}

func TestInboxForgetsAFailedAttempt(t *testing.T) {
	on(t, dialects, func(r *rig) {
		for _, failure := range []struct {
			fail func(*mq.Delivery) error
			want mq.Action
		}{
			{func(*mq.Delivery) error { return errors.New("no") }, mq.ActionRequeue},
			{func(*mq.Delivery) error { panic("no") }, mq.ActionRequeue},
			{func(*mq.Delivery) error { return mq.Snooze(0) }, mq.ActionSnooze},
			{func(*mq.Delivery) error { return mq.Permanent(errors.New("no")) }, mq.ActionReject},
			{func(d *mq.Delivery) error { return d.Requeue(0) }, mq.ActionRequeue},
			{func(d *mq.Delivery) error { return d.Reject(nil) }, mq.ActionReject},
		} {
			response, err := mqtest.Handle(r.Context(), r.store.Inbox(func(ctx context.Context, tx *sql.Tx, d *mq.Delivery) error {
				r.must(r.effect(ctx, tx))
				return failure.fail(d)
			}), delivery("billing", "1"))
			if err != nil || response.Action != failure.want {
				r.Errorf("got %v, %v; want %v", response.Action, err, failure.want)
			}
			r.wantCount("effects", 0)
		}
		r.must(r.store.Inbox(r.applyEffect).HandleMessage(r.Context(), delivery("billing", "1")))
		r.wantCount("effects", 1)
	})
}

func TestInboxDuplicateTakesOverFromAFailingFirst(t *testing.T) {
	on(t, dialects, func(r *rig) {
		second := make(chan error, 1)
		err := r.store.Inbox(func(context.Context, *sql.Tx, *mq.Delivery) error {
			go func() { second <- r.store.Inbox(r.applyEffect).HandleMessage(r.Context(), delivery("billing", "1")) }()
			r.eventually("the duplicate has begun", func() bool { return r.db.Stats().InUse == 2 })
			return errors.New("no")
		}).HandleMessage(r.Context(), delivery("billing", "1"))
		if err == nil {
			r.Error("the first attempt's error was lost")
		}
		r.must(receive(r, second))
		r.wantCount("effects", 1)
	})
}

func TestInboxPrunesAsItGoes(t *testing.T) {
	on(t, dialects, func(r *rig) {
		const day = 24 * 3600 * 1000
		inbox := r.store.Inbox(r.applyEffect)
		r.must(inbox.HandleMessage(r.Context(), delivery("billing", "six days old")))
		r.exec(fmt.Sprintf("UPDATE @.mq_inbox SET created_at = created_at - %d", 6*day))
		var old []string
		for i := range 700 {
			old = append(old, fmt.Sprintf("('old-%d', %d)", i, i))
		}
		r.exec("INSERT INTO @.mq_inbox VALUES " + strings.Join(old, ", "))
		if r.dialect == "sqlite" {
			r.exec("UPDATE mq_inbox SET id = CAST(id AS BLOB)")
		}

		inbox = r.open().Inbox(r.applyEffect)
		for _, id := range []string{"1", "2", "six days old"} {
			r.must(inbox.HandleMessage(r.Context(), delivery("billing", id)))
		}
		r.wantCount("mq_inbox", 3)
		r.wantCount("effects", 3)

		r.exec(fmt.Sprintf("UPDATE @.mq_inbox SET created_at = created_at - %d", 2*day))
		if pruned, err := r.store.Prune(r.Context()); pruned != 1 || err != nil {
			r.Errorf("Prune = %d, %v; want 1", pruned, err)
		}
		r.wantCount("mq_inbox", 2)
	})
}

func TestPruningDoesNotWaitForAHandler(t *testing.T) {
	on(t, servers, func(r *rig) {
		for _, id := range []string{"a", "c", "\xff\x00"} {
			r.must(r.store.Inbox(r.applyEffect).HandleMessage(r.Context(), delivery("billing", id)))
		}
		r.exec("UPDATE @.mq_inbox SET created_at = 1")
		r.must(r.store.Inbox(func(ctx context.Context, _ *sql.Tx, _ *mq.Delivery) error {
			ctx, cancel := context.WithTimeout(ctx, waitLimit)
			defer cancel()
			_, err := r.store.Prune(ctx)
			return err
		}).HandleMessage(r.Context(), delivery("billing", "b")))
		r.wantCount("mq_inbox", 1)
	})
}

func TestInboxSendsAFinishOnlyAfterTheCommit(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		for _, manual := range []bool{false, true} {
			for _, want := range []mq.Action{mq.ActionRequeue, mq.ActionFinish} {
				response, err := mqtest.Handle(r.Context(), r.store.Inbox(func(ctx context.Context, tx *sql.Tx, d *mq.Delivery) error {
					if manual {
						d.DisableAutoResponse()
					}
					if r.must(r.effect(ctx, tx)); want == mq.ActionRequeue {
						r.must(tx.Rollback()) // so that the commit fails
					}
					if r.must(d.Finish()); !d.HasResponded() || !errors.Is(d.Requeue(0), mq.ErrResponded) {
						r.Error("the Finish does not stand as the handler's answer")
					}
					return nil
				}), delivery("billing", fmt.Sprint(manual)))
				if err != nil || response.Action != want {
					r.Errorf("manual %v: got %v, %v; want %v", manual, response.Action, err, want)
				}
			}
		}
		r.wantCount("effects", 2)
	})
}

func TestInboxRefusesALateFinishAfterAFailedCommit(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		d := delivery("billing", "passed on")
		err := r.store.Inbox(func(_ context.Context, tx *sql.Tx, d *mq.Delivery) error {
			d.DisableAutoResponse()
			return tx.Rollback() // so that the commit fails
		}).HandleMessage(r.Context(), d)
		late := d.Finish()
		if response, _ := d.Response(); err == nil || !errors.Is(late, mq.ErrResponded) || response.Action != mq.ActionRequeue {
			r.Errorf("got %v, %v and then %v; want an error, a requeue and ErrResponded", err, response.Action, late)
		}
	})
}

func TestInboxLeavesAFinishToAnOuterHold(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		d := delivery("billing", "nested")
		release := d.HoldFinish()
		r.must(r.store.Inbox(func(_ context.Context, _ *sql.Tx, d *mq.Delivery) error { return d.Finish() }).HandleMessage(r.Context(), d))
		if !release() || d.HasResponded() {
			r.Error("the Finish did not wait for the outer hold")
		}
	})
}
