package mq_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
)

// These tests run in fake time, so their durations are exact on any machine.

// workload is jobs that take as long as their bodies say.
type workload struct {
	*rig
	left sync.WaitGroup
}

func (w *workload) add(key string, n int, took func() time.Duration) (jobs []time.Duration) {
	msgs := make([]mq.Message, n)
	for i := range msgs {
		jobs = append(jobs, took())
		msgs[i] = mq.Message{Key: key, Body: []byte(jobs[i].String())}
	}
	w.left.Add(n)
	_, err := w.PublishBatch(w.t.Context(), "jobs", msgs)
	w.ok(err)
	return jobs
}

func (w *workload) join(members int, roundTrip time.Duration, opts ...mq.SubscribeOption) (links []*distant) {
	for range members {
		client, link := w.distant(roundTrip)
		links = append(links, link)
		w.started(client.Subscribe(w.t.Context(), "jobs", "workers", mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
			defer w.left.Done()
			if d.Attempts != 1 {
				w.t.Errorf("a hand-back cost an attempt")
			}
			return work(ctx, d)
		}), opts...))
	}
	return links
}

// finishWithin holds the rest of the work to a multiple of its ideal time.
func (w *workload) finishWithin(ideal time.Duration, factor float64) {
	w.t.Helper()
	start := time.Now()
	w.left.Wait()
	if took := time.Since(start); took.Seconds() > factor*ideal.Seconds() {
		w.t.Errorf("took %v; the ideal is %v", took, ideal)
	}
}

func always(d time.Duration) func() time.Duration { return func() time.Duration { return d } }

// idealTime has a free handler always take the next job at once.
func idealTime(jobs []time.Duration, handlers int) time.Duration {
	free := make([]time.Duration, handlers)
	for _, job := range jobs {
		free[slices.Index(free, slices.Min(free))] += job
	}
	return slices.Max(free)
}

func TestSlowJobsSpreadOverEveryMember(t *testing.T) {
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 1))
		members, concurrency := 2+random.IntN(20), []int{1, 1, 4, 16}[random.IntN(4)]
		base := time.Duration(10+random.IntN(500)) * time.Millisecond
		t.Run(fmt.Sprint(members, "x", concurrency, "_", base), func(t *testing.T) {
			withRig(t, func(_ *testing.T, r *rig) {
				w := &workload{rig: r}
				w.join(members, 200*time.Microsecond, mq.WithConcurrency(concurrency))
				jobs := w.add("", members*concurrency*(2+random.IntN(4)), func() time.Duration {
					if seed%2 == 1 && random.IntN(10) == 0 {
						return 25 * base
					}
					return base
				})
				w.finishWithin(idealTime(jobs, members*concurrency), 1.25)
			})
		})
	}
}

func TestWindowGrowsForQuickHandlersAndThenStaysPut(t *testing.T) {
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 2))
		concurrency, roundTrip := 1<<random.IntN(3), time.Duration(1+random.IntN(40))*time.Millisecond
		mean := time.Duration(2+random.IntN(12)) * time.Millisecond / 2
		t.Run(fmt.Sprint(concurrency, "_", mean, "_", roundTrip), func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				w := &workload{rig: r}
				jobs := w.add("", concurrency*int(5*time.Second/mean), func() time.Duration {
					return time.Duration(random.ExpFloat64() * float64(mean))
				})
				link := w.join(1, roundTrip, mq.WithConcurrency(concurrency))[0]
				var settled atomic.Int64
				time.AfterFunc(1500*time.Millisecond, func() { settled.Store(link.changes.Load()) })
				w.finishWithin(idealTime(jobs, concurrency), 1.1)
				if later := link.changes.Load() - settled.Load(); later > 1 || link.released.Load() > 0 {
					t.Errorf("the window changed %d times after settling, and %d were handed back", later, link.released.Load())
				}
			})
		})
	}
}

// One member has grown its window on quick jobs when they turn slow, and five more start.
func TestMemberHandsBackWhatItWillNotStartSoon(t *testing.T) {
	for _, roundTrip := range []time.Duration{200 * time.Microsecond, 16 * time.Millisecond} {
		withRig(t, func(t *testing.T, r *rig) {
			w := &workload{rig: r}
			w.add("", 5000, always(50*time.Microsecond))
			first := w.join(1, roundTrip, mq.WithConcurrency(4))[0]
			w.left.Wait()
			jobs := w.add("", 96, always(2*time.Second))
			time.Sleep(roundTrip)
			w.join(5, roundTrip, mq.WithConcurrency(4))
			w.finishWithin(idealTime(jobs, 24), 1.25)
			if released := first.released.Load(); released == 0 || released > 2*96 {
				t.Errorf("%d were handed back", released)
			}

			before := first.changes.Load()
			w.finishWithin(idealTime(w.add("", 20_000, always(time.Millisecond)), 24), 1.3)
			if changes := first.changes.Load() - before; changes == 0 || changes > 10 {
				t.Errorf("the window changed %d times when the jobs turned quick again", changes)
			}
		})
	}
}

func TestBusyKeyHoldsUpNoOther(t *testing.T) {
	for name, opt := range map[string]mq.SubscribeOption{"ordered": mq.WithOrdering(), "shared": mq.WithKeyConcurrency(2)} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				w := &workload{rig: r}
				w.add("busy", 400, always(200*time.Millisecond))
				w.add("other", 1, always(0))
				client, link := r.distant(16 * time.Millisecond)
				var running, peak atomic.Int64
				r.started(client.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
					defer w.left.Done()
					if d.Key == "other" {
						r.note(d.Key)
						return nil
					}
					defer running.Add(-1)
					if n := running.Add(1); n > peak.Load() {
						peak.Store(n)
					}
					return work(ctx, d)
				}), opt))
				r.same(r.after(500*time.Millisecond), "other")
				w.left.Wait()
				if want := map[string]int64{"ordered": 1, "shared": 2}[name]; peak.Load() != want || link.delivered.Load() != 401 {
					t.Errorf("%d ran at once, want %d, of %d deliveries", peak.Load(), want, link.delivered.Load())
				}
			})
		})
	}
}

func liveBytes() int {
	runtime.GC()
	runtime.GC() // the second empties the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// Small, quick messages widen the window before the large, slow ones come.
func TestWaitingMessagesAreBoundedInBytes(t *testing.T) {
	const large, size = 40, 2 << 20
	for _, mode := range []string{"shared", "ordered", "batch", "broadcast"} {
		t.Run(mode, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				var next atomic.Int64
				release := make(chan struct{})
				handle := mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
					if len(d.Body) == size {
						<-release
					}
					if n := next.Add(1); mode == "ordered" && d.ID != fmt.Sprint(n) {
						t.Errorf("%s came as number %d", d.ID, n)
					}
					return nil
				})
				if one := mq.WithConcurrency(1); mode == "batch" {
					r.started(r.SubscribeBatch(t.Context(), "jobs", "workers", func(ctx context.Context, b *mq.Batch) error {
						for _, d := range b.Deliveries {
							_ = handle(ctx, d)
						}
						return nil
					}, one))
				} else {
					opt := map[string]mq.SubscribeOption{"ordered": mq.WithOrdering(), "broadcast": mq.WithBroadcast()}[mode]
					r.started(r.Subscribe(t.Context(), "jobs", "workers", handle, one, opt))
				}
				before := liveBytes()
				for i := range 1000 + large {
					msg := mq.Message{ID: fmt.Sprint(i + 1), Key: "k"}
					if i >= 1000 {
						synctest.Wait()
						msg.Body = make([]byte, size)
					}
					_, err := r.Publish(t.Context(), "jobs", msg)
					r.ok(err)
				}
				synctest.Wait()
				// The broker has them all, and a running handler two copies of each of its own.
				running := map[bool]int{false: 1, true: 12}[mode == "batch"]
				if waiting := liveBytes() - before - large*size - 2*running*size; waiting > 32<<20 {
					t.Errorf("%d MiB are waiting", waiting>>20)
				}
				close(release)
				if r.after(time.Minute); next.Load() != 1000+large {
					t.Errorf("%d were handled", next.Load())
				}
			})
		})
	}
}

func TestHandlerThatAnswersLaterKeepsItsDeliveries(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		(&workload{rig: r}).add("", 100, always(0))
		r.started(r.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
			d.DisableAutoResponse()
			r.note(d.ID)
			time.AfterFunc(time.Second, func() { _ = d.Finish() })
			return nil
		})))
		if got := len(r.after(time.Second / 2)); got != 64 {
			t.Errorf("it has %d deliveries, want four times the concurrency", got)
		}
		r.after(time.Minute)
	})
}

// everyTick is a limiter that allows one start in each period.
type everyTick struct{ *time.Ticker }

func (l everyTick) Wait(ctx context.Context) error {
	select {
	case <-l.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func TestLimiterCostsNothingAndHoardsNothing(t *testing.T) {
	for _, period := range []time.Duration{time.Second, 5 * time.Millisecond} {
		withRig(t, func(t *testing.T, r *rig) {
			limiter := everyTick{time.NewTicker(period)}
			defer limiter.Stop()
			w := &workload{rig: r}
			w.add("", 400, always(period/10))
			links := w.join(2, time.Millisecond, mq.WithLimiter(limiter), mq.WithHandlerTimeout(period/2))
			start := time.Now()
			time.Sleep(10 * period)
			if held := links[0].delivered.Load() + links[1].delivered.Load() - 10; held > 4+int64(100*time.Millisecond/period) {
				t.Errorf("%d messages wait for the limiter", held)
			}
			w.finishWithin(390*period, 1.05)
			if took := time.Since(start); took < 400*period {
				t.Errorf("400 starts in %v", took)
			}
		})
	}
}

func TestGenerousLimiterLeavesEveryHandlerBusy(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		limiter := everyTick{time.NewTicker(time.Millisecond)}
		defer limiter.Stop()
		w := &workload{rig: r}
		jobs := w.add("", 160, always(time.Second))
		w.join(1, time.Millisecond, mq.WithLimiter(limiter))
		w.finishWithin(idealTime(jobs, 16), 1.1)
	})
}

func TestStartThatALimiterAllowedIsNotSavedUp(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		limiter := everyTick{time.NewTicker(time.Minute)}
		defer limiter.Stop()
		sub := r.started(r.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
			r.note(d.ID)
			return nil
		}), mq.WithLimiter(limiter)))
		r.send("a", "b")
		r.same(r.after(time.Second))
		sub.Pause()
		r.after(time.Hour)
		sub.Resume()
		r.same(r.after(time.Second), "a")
		r.same(r.after(time.Minute), "b")
	})
}

func TestExpiredBacklogGoesNoFasterThanItIsReported(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		const backlog = 5000
		_, err := r.PublishBatch(t.Context(), "jobs", slices.Repeat([]mq.Message{{ExpiresAt: time.Now()}}, backlog))
		r.ok(err)
		client := r.open(mq.WithHooks(mq.Hooks{Expired: func(_, _ string) { r.note(""); time.Sleep(time.Second) }}))
		sub := r.started(client.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(work)))
		reporting := len(r.after(0))
		if reporting > 100 {
			t.Errorf("%d reports are under way at once", reporting)
		}
		r.ok(sub.Shutdown(t.Context()))
		r.started(client.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(work)))
		if reported := reporting + len(r.after(time.Hour)); reported != backlog {
			t.Errorf("%d reports of %d messages", reported, backlog)
		}
	})
}
