package mq_test

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

// work takes as long as the message's body says.
func work(_ context.Context, d *mq.Delivery) error {
	took, err := time.ParseDuration(string(d.Body))
	time.Sleep(took)
	return err
}

func job(took string) driver.Message { return driver.Message{Body: []byte(took)} }

func TestWithdrawWaitsForStartedMessagesOnly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &stub{}
		s.subscribe(t, work, mq.WithConcurrency(1))
		s.deliver(job("1s"), job("1s"))
		synctest.Wait()

		start := time.Now()
		<-s.current().Withdraw(1)
		s.expect(t, "acknowledged", &s.acked, 1)
		s.expect(t, "released", &s.released)
		if took := time.Since(start); took != time.Second {
			t.Errorf("took %v", took)
		}
	})
}

func TestLeaseOfTheGroupIsRenewedInTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &stub{caps: driver.Capabilities{Lease: time.Hour}, groupLease: 4 * time.Second}
		s.subscribe(t, work)
		s.deliver(job("10s"))
		time.Sleep(3 * time.Second)
		s.expect(t, "extended", &s.extended, 1)
	})
}

func TestLeasesAreRenewedAndEndBeforeTheCap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var copied atomic.Int64
		s := &stub{caps: driver.Capabilities{Lease: time.Minute, MaxHold: 15 * time.Minute}}
		s.publish = func(_ context.Context, batch []*driver.Outgoing) { copied.Add(int64(batch[0].Attempts)) }
		ended := make(chan error)
		s.subscribe(t, func(ctx context.Context, d *mq.Delivery) error {
			<-ctx.Done()
			ended <- context.Cause(ctx)
			ended <- d.Finish()
			return nil
		}, mq.WithConcurrency(1))
		start := time.Now()
		s.deliver(job(""), job(""))

		time.Sleep(30 * time.Second)
		s.expect(t, "extended", &s.extended, 1, 2)
		time.Sleep(8 * time.Minute)
		s.expect(t, "released", &s.released, 2)

		cause, late := <-ended, <-ended
		if took := time.Since(start); !errors.Is(cause, mq.ErrLeaseLost) || !errors.Is(late, mq.ErrLeaseLost) || took < 14*time.Minute || took >= 15*time.Minute {
			t.Errorf("after %v the cause is %v and Finish gives %v", took, cause, late)
		}
		synctest.Wait()
		s.expect(t, "acknowledged", &s.acked, 1)
		if copied.Load() != 1 {
			t.Errorf("the copy has used %d attempts, want 1", copied.Load())
		}
	})
}

func TestEarlyArrivalsKeepNoOtherMessageWaiting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, due := &stub{caps: driver.Capabilities{DelayMargin: 5 * time.Second}}, time.Now().Add(4*time.Second)
		s.subscribe(t, func(context.Context, *mq.Delivery) error {
			if now := time.Now(); !now.Equal(due) {
				t.Errorf("handled at %v, due at %v", now, due)
			}
			return nil
		}, mq.WithMaxInFlight(2))
		s.deliver(driver.Message{DueAt: due}, driver.Message{DueAt: due})
		synctest.Wait()
		if s.currentWindow() < 4 {
			t.Errorf("the window is %d, with 2 held", s.currentWindow())
		}

		time.Sleep(5 * time.Second)
		s.expect(t, "acknowledged", &s.acked, 1, 2)
		if s.currentWindow() != 2 {
			t.Errorf("the window stays at %d", s.currentWindow())
		}
	})
}

func TestUnreadableMessageStaysInTheBroker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &stub{}
		s.subscribe(t, func(context.Context, *mq.Delivery) error { t.Error("it reached the handler"); return nil })
		s.current().Deliver([]driver.Delivery{{Receipt: driver.Receipt{Tag: 1}, Redeliveries: 500, Unreadable: errors.New("version 9")}})
		synctest.Wait()
		s.expect(t, "released at once", &s.released)
		time.Sleep(time.Hour)
		s.expect(t, "released", &s.released, 1)
		s.expect(t, "acknowledged", &s.acked)
	})
}

func TestOriginalIsKeptWhileItsCopyFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tries atomic.Int64
		s := &stub{publish: func(_ context.Context, batch []*driver.Outgoing) {
			if tries.Add(1) < 4 {
				batch[0].Err = driver.ErrRejected
			}
		}}
		s.subscribe(t, func(context.Context, *mq.Delivery) error { return mq.Permanent(errors.New("bad")) })
		s.deliver(driver.Message{})
		time.Sleep(6 * time.Second) // backoff: 1 s, 2 s, 4 s
		s.expect(t, "acknowledged early", &s.acked)
		time.Sleep(3 * time.Second)
		s.expect(t, "acknowledged", &s.acked, 1)
	})
}

func TestHandlerThatEndsItsGoroutineIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &stub{}
		s.subscribe(t, func(_ context.Context, d *mq.Delivery) error {
			if d.Attempts == 1 {
				runtime.Goexit()
			}
			return nil
		}, mq.WithConcurrency(1), mq.WithBroadcast())
		s.deliver(driver.Message{})
		time.Sleep(2 * time.Second)
		s.expect(t, "acknowledged", &s.acked, 1)
	})
}

func TestRetryGetsTheOriginalWhateverTheHandlerDid(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		copies := make(chan string, 1)
		s := &stub{publish: func(_ context.Context, batch []*driver.Outgoing) {
			copies <- batch[0].ID + string(batch[0].Body) + batch[0].Headers["h"]
		}}
		s.subscribe(t, func(_ context.Context, d *mq.Delivery) error {
			d.ID, d.Body[0], d.Headers["h"] = "x", 'x', "x"
			return errors.New("failed")
		})
		s.deliver(driver.Message{ID: "a", Body: []byte("b"), Headers: map[string]string{"h": "c"}})
		if got := <-copies; got != "abc" {
			t.Errorf("the copy has %q", got)
		}
	})
}

func TestBackoffDoublesAndRecovers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var starts []time.Duration
		s, begin := &stub{}, time.Now()
		sub := s.subscribe(t, func(context.Context, *mq.Delivery) error {
			if starts = append(starts, time.Since(begin).Round(10*time.Second)); len(starts) <= 2 {
				return mq.RetryAfter(0, nil)
			}
			return nil
		}, mq.WithBackoff(10*time.Second, time.Hour), mq.WithBroadcast(), mq.WithConcurrency(1))
		s.deliver(driver.Message{}, driver.Message{})
		synctest.Wait()
		if state := sub.State(); state != mq.StateBackingOff {
			t.Errorf("after a failure it is %v", state)
		}
		time.Sleep(time.Minute)
		if state := sub.State(); state != mq.StateRunning || len(starts) != 4 || starts[1] != 10*time.Second || starts[2] < 30*time.Second {
			t.Errorf("it is %v after starts at %v", state, starts)
		}
	})
}

func TestBadOptionsAreRefused(t *testing.T) {
	client := (&stub{caps: driver.Capabilities{MaxWindow: 100, MaxHold: time.Minute}}).open(t)
	for want, options := range map[error][][]mq.SubscribeOption{
		mq.ErrInvalid: {
			{mq.WithConcurrency(0)},
			{mq.WithMaxInFlight(0)},
			{mq.WithMaxAttempts(-1)},
			{mq.WithRetryDelay(nil)},
			{mq.WithHandlerTimeout(-1)},
			{mq.WithTags()},
			{mq.WithBackoff(2, 1)},
			{mq.WithOrdering(), mq.WithBroadcast()},
		},
		mq.ErrUnsupported: {{mq.WithOrdering()}, {mq.WithMaxInFlight(101)}, {mq.WithHandlerTimeout(time.Minute)}},
	} {
		for i, opts := range options {
			if _, err := client.Subscribe(t.Context(), "t", "g", mq.HandlerFunc(work), opts...); !errors.Is(err, want) {
				t.Errorf("case %d: got %v, want %v", i, err, want)
			}
		}
	}
}

func TestDeliveryDuringCloseIsLeftToTheDriver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &stub{publish: func(context.Context, []*driver.Outgoing) { t.Error("it was copied, and can no longer be acknowledged") }}
		s.closing = func() { s.current().Deliver([]driver.Delivery{{Redeliveries: 50}}) }
		must(s.subscribe(t, work).Shutdown(t.Context()))
		synctest.Wait()
	})
}

func TestUnreadableMessageKeepsItsPlaceInItsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &stub{caps: driver.Capabilities{Ordering: true}}
		s.subscribe(t, func(context.Context, *mq.Delivery) error { return nil }, mq.WithOrdering())
		batch := make([]driver.Delivery, 4)
		for i, key := range []string{"k", "k", "k", "other"} {
			batch[i] = driver.Delivery{Message: driver.Message{Key: key}, Receipt: driver.Receipt{Tag: uint64(i + 1)}}
		}
		batch[1].Unreadable = errors.New("version 9")
		s.current().Deliver(batch)
		time.Sleep(time.Hour)
		s.expect(t, "acknowledged", &s.acked, 1, 4)
	})
}
