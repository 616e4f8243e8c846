package mq_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

func TestGroupCommit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sizes []int
		client := (&stub{publish: func(_ context.Context, batch []*driver.Outgoing) {
			sizes = append(sizes, len(batch))
			time.Sleep(time.Millisecond)
		}}).open(t)

		start := time.Now()
		client.PublishAsync(t.Context(), "t", mq.Message{})
		synctest.Wait()
		for range 50 {
			client.PublishAsync(t.Context(), "t", mq.Message{})
		}
		if err := client.Flush(t.Context()); err != nil || !slices.Equal(sizes, []int{1, 50}) || time.Since(start) != 2*time.Millisecond {
			t.Errorf("batches of %v in %v, %v; want the first alone at once, and the rest together", sizes, time.Since(start), err)
		}
	})
}

func TestPublishWithoutDeadlineGivesUpAfter30Seconds(t *testing.T) {
	for name, tc := range map[string]struct {
		publish     func(context.Context, []*driver.Outgoing)
		unconfirmed bool
	}{
		"refused":   {failAll(driver.ErrUnavailable), false},
		"cut short": {failAll(driver.ErrUnconfirmed), true},
		"stuck":     {func(ctx context.Context, _ []*driver.Outgoing) { <-ctx.Done() }, true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client, start := (&stub{publish: tc.publish}).open(t), time.Now()
				id, err := client.Publish(context.Background(), "t", mq.Message{})
				if id == "" || !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, mq.ErrUnconfirmed) != tc.unconfirmed || time.Since(start) != 30*time.Second {
					t.Errorf("got %q, %v after %v", id, err, time.Since(start))
				}
			})
		})
	}
}

func TestFinalErrorAfterAnUncertainWriteIsUnconfirmed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		results := []error{driver.ErrUnconfirmed, driver.ErrDenied}
		client := (&stub{publish: func(_ context.Context, batch []*driver.Outgoing) {
			batch[0].Err, results = results[0], results[1:]
		}}).open(t)
		if _, err := client.Publish(t.Context(), "t", mq.Message{}); !errors.Is(err, mq.ErrUnconfirmed) || !errors.Is(err, mq.ErrDenied) {
			t.Errorf("got %v", err)
		}
	})
}

func TestFlushReportsOnlyWhatNobodyCollected(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, client := t.Context(), (&stub{publish: failAll(driver.ErrRejected)}).open(t)
		called := false
		client.PublishAsync(ctx, "t", mq.Message{}).OnDone(func(error) { time.Sleep(time.Second); called = true })
		_ = client.PublishAsync(ctx, "t", mq.Message{}).Wait(ctx)
		if err := client.Flush(ctx); err != nil || !called {
			t.Errorf("Flush = %v, callback done: %v", err, called)
		}

		for range 100 {
			client.PublishAsync(ctx, "t", mq.Message{})
		}
		client.PublishAsync(ctx, "no such name", mq.Message{})
		if err := client.Flush(ctx); !errors.Is(err, mq.ErrRejected) || !strings.Contains(err.Error(), "101 async publishes failed") {
			t.Errorf("Flush = %v", err)
		}
		if err := client.Flush(ctx); err != nil {
			t.Errorf("a second Flush = %v", err)
		}
	})
}

func TestBatchLargerThanThePublishLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sent []string
		client := (&stub{publish: func(_ context.Context, batch []*driver.Outgoing) {
			if len(batch) > 3 {
				t.Errorf("%d messages were unconfirmed at once", len(batch))
			}
			for _, out := range batch {
				sent = append(sent, out.ID)
			}
		}}).open(t, mq.WithPublishLimit(3, 1000))

		msgs := make([]mq.Message, 20)
		msgs[7].Body = make([]byte, 5000)
		if ids, err := client.PublishBatch(t.Context(), "t", msgs); err != nil || !slices.Equal(ids, sent) {
			t.Errorf("PublishBatch = %v, %v; sent %v", ids, err, sent)
		}
	})
}

func TestAsyncTimeStartsWithAdmission(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		client := (&stub{publish: func(ctx context.Context, batch []*driver.Outgoing) {
			if time.Since(start) < 35*time.Second {
				failAll(driver.ErrUnavailable)(ctx, batch)
			}
		}}).open(t, mq.WithPublishLimit(1, 1000))

		client.PublishAsync(t.Context(), "t", mq.Message{})
		time.Sleep(time.Second)
		if err := client.PublishAsync(t.Context(), "t", mq.Message{}).Wait(t.Context()); err != nil {
			t.Error(err)
		}
	})
}

// One topic's messages get no answer for 10 s at a time, whatever shares their batch.
func TestStalledTopicHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := (&stub{publish: func(_ context.Context, batch []*driver.Outgoing) {
			var stalled []*driver.Outgoing
			for _, out := range batch {
				if out.To.Topic == "sick" {
					out.Err, stalled = driver.ErrUnconfirmed, append(stalled, out)
				} else {
					out.Complete()
				}
			}
			if stalled != nil {
				time.Sleep(10 * time.Second)
			}
		}}).open(t, mq.WithPublishLimit(800, 1<<20))

		ctx, stop := context.WithTimeout(t.Context(), time.Minute)
		defer stop()
		go func() {
			for ctx.Err() == nil {
				client.PublishAsync(ctx, "sick", mq.Message{}).OnDone(func(error) {})
			}
		}()
		for ctx.Err() == nil {
			start := time.Now()
			if _, err := client.PublishBatch(t.Context(), "healthy", make([]mq.Message, 50)); err != nil || time.Since(start) > 100*time.Millisecond {
				t.Fatalf("got %v after %v", err, time.Since(start))
			}
			time.Sleep(100 * time.Millisecond)
		}
	})
}
