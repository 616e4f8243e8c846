package mq_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
)

// batches subscribes h, which may be nil, and notes the IDs of each batch first.
func (r *rig) batches(h mq.BatchHandler, opts ...mq.SubscribeOption) mq.Subscription {
	r.t.Helper()
	return r.started(r.SubscribeBatch(r.t.Context(), "jobs", "workers", func(ctx context.Context, batch *mq.Batch) error {
		var ids []string
		for _, d := range batch.Deliveries {
			ids = append(ids, d.ID)
		}
		r.note(strings.Join(ids, " "))
		if h == nil {
			return nil
		}
		return h(ctx, batch)
	}, append([]mq.SubscribeOption{retryEachSecond}, opts...)...))
}

func TestBatchStartsWhenFullOrAfterItsWait(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.batches(nil, mq.WithBatchSize(3))
		r.send("a", "b", "c", "d")
		r.same(r.after(0), "a b c")
		r.same(r.after(19 * time.Millisecond))
		r.send("e")
		r.same(r.after(time.Millisecond), "d e")
		r.same(r.after(time.Hour))
	})
}

func TestBatchesAreFullByDefault(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		_, err := r.PublishBatch(t.Context(), "jobs", make([]mq.Message, 6000))
		r.ok(err)
		r.started(r.SubscribeBatch(t.Context(), "jobs", "workers", func(_ context.Context, batch *mq.Batch) error {
			r.note(fmt.Sprint(len(batch.Deliveries)))
			time.Sleep(time.Second)
			return nil
		}, mq.WithBatchSize(500)))
		r.same(r.after(0), slices.Repeat([]string{"500"}, 4)...)
		r.same(r.after(time.Hour), slices.Repeat([]string{"500"}, 8)...)
	})
}

func TestBatchRefusals(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		h := func(context.Context, *mq.Batch) error { return nil }
		for _, opt := range []mq.SubscribeOption{mq.WithMaxInFlight(99), mq.WithBatchSize(0), mq.WithBatchWait(0)} {
			_, err := r.SubscribeBatch(t.Context(), "jobs", "workers", h, opt)
			r.fails(err, mq.ErrInvalid)
		}
		_, err := r.SubscribeBatch(t.Context(), "jobs", "workers", nil)
		r.fails(err, mq.ErrInvalid)
		_, err = r.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(work), mq.WithBatchSize(5))
		r.fails(err, mq.ErrInvalid)
		_, err = r.open(mq.WithMessageTimeout(time.Minute)).SubscribeBatch(t.Context(), "jobs", "workers", h, mq.WithBatchWait(time.Minute))
		r.fails(err, mq.ErrUnsupported)
	})
}

func TestBatchResults(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.batches(func(_ context.Context, batch *mq.Batch) error {
			slices.Reverse(batch.Deliveries)
			for _, d := range batch.Deliveries {
				switch {
				case d.Attempts > 1, d.ID == "done":
					batch.SetResult(d, nil)
				case d.ID == "bad":
					batch.SetResult(d, mq.Permanent(errors.New("no such account")))
				case d.ID == "later":
					batch.SetResult(d, mq.RetryAfter(time.Minute, nil))
				case d.ID == "direct":
					_ = d.Reject(errors.New("by hand"))
				}
			}
			return errors.New("for the rest")
		})
		r.send("done", "bad", "later", "direct", "rest")
		r.same(r.after(time.Second), "done bad later direct rest")
		r.same(r.after(time.Second), "rest")
		r.same(r.after(time.Hour), "later")
		r.sameSet(r.dead(), "bad: no such account", "direct: by hand")
	})
}

func TestBatchCrashDeadLettersOnlyItsCause(t *testing.T) {
	for reason, crash := range map[string]func(){"panic: boom": func() { panic("boom") }, "the handler's goroutine exited": runtime.Goexit} {
		withRig(t, func(_ *testing.T, r *rig) {
			r.batches(func(_ context.Context, batch *mq.Batch) error {
				for _, d := range batch.Deliveries {
					if d.ID == "poison" {
						d.DisableAutoResponse()
						crash()
					}
				}
				return nil
			}, mq.WithMaxAttempts(2))
			r.send("a", "poison", "b")
			r.sameSet(r.after(time.Hour), "a poison b", "a", "poison", "b")
			r.same(r.dead(), "poison: "+reason)
		})
	}
}

func TestBatchTimeoutCountsFromItsStart(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.batches(func(ctx context.Context, batch *mq.Batch) error {
			if batch.Deliveries[0].ID == "stuck" {
				<-ctx.Done()
				r.note(ctx.Err().Error())
			}
			time.Sleep(900 * time.Millisecond)
			return nil
		}, mq.WithHandlerTimeout(time.Second), mq.WithBatchWait(5*time.Second), mq.WithBatchSize(2), mq.WithConcurrency(1), mq.WithMaxAttempts(1))
		r.send("a", "b", "c", "d", "stuck")
		r.same(r.after(time.Hour), "a b", "c d", "stuck", "context deadline exceeded")
		r.same(r.dead(), "stuck: the handler ran past its timeout: context deadline exceeded")
	})
}

func TestBatchKeepsOrder(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		for _, id := range []string{"a1", "a2", "b1", "b2", "b3"} {
			_, err := r.Publish(t.Context(), "jobs", mq.Message{ID: id, Key: id[:1]})
			r.ok(err)
		}
		r.batches(func(_ context.Context, batch *mq.Batch) error {
			if d := batch.Deliveries[0]; d.ID == "a1" && d.Attempts == 1 {
				batch.SetResult(d, errors.New("not yet"))
			}
			return nil
		}, mq.WithOrdering())
		r.same(r.after(20*time.Millisecond), "a1 b1", "b2", "b3")
		r.same(r.after(time.Hour), "a1", "a2")
	})
}

func TestBatchDrain(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		sub := r.batches(func(ctx context.Context, _ *mq.Batch) error {
			<-mq.Draining(ctx)
			time.Sleep(time.Second)
			return ctx.Err()
		}, mq.WithBatchSize(2), mq.WithBatchWait(time.Minute))
		r.send("a", "b", "waiting")
		r.same(r.after(time.Second), "a b")
		r.ok(sub.Shutdown(t.Context()))

		sub = r.batches(func(ctx context.Context, _ *mq.Batch) error {
			<-ctx.Done()
			r.note(fmt.Sprint(errors.Is(context.Cause(ctx), mq.ErrClosed)))
			return ctx.Err()
		})
		r.same(r.after(time.Second), "waiting")
		brief, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		r.fails(sub.Shutdown(brief), context.DeadlineExceeded)
		r.same(r.after(0), "true")

		r.batches(func(_ context.Context, batch *mq.Batch) error {
			r.note(fmt.Sprint("attempt ", batch.Deliveries[0].Attempts))
			return nil
		})
		r.same(r.after(time.Hour), "waiting", "attempt 1")
	})
}

func TestBatchMiddlewareWrapsEachMessage(t *testing.T) {
	type key struct{}
	withRig(t, func(_ *testing.T, r *rig) {
		r.Client = r.open(mq.WithMiddleware(func(next mq.Handler) mq.Handler {
			return mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
				switch d.ID {
				case "dropped":
					return nil
				case "crash":
					panic("in middleware")
				}
				copied := *d
				err := next.HandleMessage(context.WithValue(ctx, key{}, d.ID), &copied)
				r.note(fmt.Sprint(d.ID, ": ", err))
				return err
			})
		}))
		r.batches(func(ctx context.Context, batch *mq.Batch) error {
			for _, d := range batch.Deliveries {
				batch.SetResult(d, fmt.Errorf("%v %v", batch.Context(d).Value(key{}), ctx.Value(key{})))
			}
			return nil
		}, mq.WithBatchSize(4), mq.WithMaxAttempts(1))
		r.send("a", "dropped", "crash", "b")
		r.sameSet(r.after(0), "a b", "a: a <nil>", "b: b <nil>")
		r.sameSet(r.dead(), "a: a <nil>", "b: b <nil>", "crash: panic: in middleware")
	})
}

func TestBatchGetsPastMiddlewareThatAdmitsOneAtATime(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		turn := make(chan struct{}, 1)
		r.Client = r.open(mq.WithMiddleware(func(next mq.Handler) mq.Handler {
			return mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
				turn <- struct{}{}
				defer func() { <-turn }()
				return next.HandleMessage(ctx, d)
			})
		}))
		r.batches(nil)
		r.send("a", "b", "c")
		r.sameSet(r.after(time.Second), "a", "b", "c")
	})
}

func TestBatchBuiltByHand(t *testing.T) {
	batch, failure := &mq.Batch{Deliveries: []*mq.Delivery{{}, {}, {}}}, errors.New("failure")
	var wg sync.WaitGroup
	for _, d := range batch.Deliveries[1:] {
		wg.Go(func() { batch.SetResult(d, failure) })
	}
	wg.Wait()
	for i, d := range batch.Deliveries {
		if set, result := batch.Result(d); set != (i > 0) || errors.Is(result, failure) != set || batch.Context(d) == nil {
			t.Errorf("delivery %d: %v, %v", i, set, result)
		}
	}
}
