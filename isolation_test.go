package mq_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

// A stub stands for a process that dies when a poison message starts, and for a
// broker that then counts a redelivery for all that the process held.
func TestOnlyMessagesThatKillAreDeadLettered(t *testing.T) {
	for _, poisons := range []int{1, 12} {
		t.Run(fmt.Sprint(poisons), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var held []driver.Delivery
				for i := range 64 {
					id := fmt.Sprint("innocent-", i)
					if i%5 == 3 && i/5 < poisons {
						id = fmt.Sprint("poison-", i)
					}
					held = append(held, driver.Delivery{Message: driver.Message{ID: id}, Receipt: driver.Receipt{Tag: uint64(i)}})
				}
				var dead []string
				for lives := 0; len(held) > 0; lives++ {
					if lives > 400 {
						t.Fatalf("%d messages are left", len(held))
					}
					held = live(t, held, &dead)
				}
				if len(dead) != poisons || slices.ContainsFunc(dead, func(id string) bool { return !strings.HasPrefix(id, "poison") }) {
					t.Errorf("dead letters: %v", dead)
				}
			})
		})
	}
}

// live runs one process until it dies or is idle, and returns what it left.
func live(t *testing.T, held []driver.Delivery, dead *[]string) []driver.Delivery {
	s := &stub{publish: func(_ context.Context, batch []*driver.Outgoing) {
		for _, out := range batch {
			*dead = append(*dead, out.ID)
		}
	}}
	client := s.open(t)
	died := make(chan struct{})
	die := sync.OnceFunc(func() { s.current().Fail(errors.New("killed")); close(died) })
	_, err := client.Subscribe(t.Context(), "t", "g", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		if strings.HasPrefix(d.ID, "poison") {
			die()
		}
		time.Sleep(500 * time.Millisecond)
		return nil
	}))
	must(err)
	s.current().Deliver(held)
	select {
	case <-died:
	case <-time.After(time.Minute):
	}
	must(client.Close())
	held = slices.DeleteFunc(held, func(d driver.Delivery) bool { return slices.Contains(s.acked, d.Receipt.Tag) })
	for i := range held {
		held[i].Redeliveries++
	}
	return held
}

func TestSuspectThatHangsStopsNothingForLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &stub{}
		s.subscribe(t, work)
		s.current().Deliver([]driver.Delivery{{Message: job("1h"), Receipt: driver.Receipt{Tag: 9}, Redeliveries: 30}})
		s.deliver(job("1s"))
		time.Sleep(time.Minute)
		s.expect(t, "acknowledged", &s.acked, 1)
		time.Sleep(time.Hour)
	})
}

func TestLargeUncopiableMessagesGiveUpTheirBodies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var runs atomic.Int64
		s := &stub{publish: failAll(driver.ErrTooLarge)}
		s.subscribe(t, func(context.Context, *mq.Delivery) error {
			runs.Add(1)
			return mq.Permanent(errors.New("bad"))
		}, mq.WithMaxInFlight(2))
		msgs := make([]driver.Message, 12)
		for i := range msgs {
			msgs[i] = driver.Message{ID: fmt.Sprint(i), Body: make([]byte, 1<<20)}
		}
		s.deliver(msgs...)
		synctest.Wait()
		if s.currentWindow() < len(msgs)+1 {
			t.Errorf("the window is %d, with %d held", s.currentWindow(), len(msgs))
		}
		time.Sleep(2 * time.Second)
		synctest.Wait()
		if len(s.released) != 4 {
			t.Fatalf("released %v, want the 4 past the room for bodies", s.released)
		}
		s.deliver(msgs[s.released[0]-1])
		if synctest.Wait(); runs.Load() != 12 {
			t.Errorf("%d runs: a rejected message ran again", runs.Load())
		}
	})
}

func TestIdleSubscriptionIsNotBackingOff(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		sub := r.started(r.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
			if d.Attempts <= 2 {
				return errors.New("not yet")
			}
			return nil
		}), mq.WithBackoff(time.Second, time.Minute)))
		r.send("a")
		if r.after(time.Minute); sub.State() != mq.StateRunning {
			t.Errorf("it is %v", sub.State())
		}
	})
}

// contextError reads its handler's context when it is printed.
type contextError struct{ context.Context }

func (e contextError) Error() string { return fmt.Sprint("context: ", e.Err()) }

func TestErrorMayReadItsContext(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.started(r.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(func(ctx context.Context, _ *mq.Delivery) error {
			return mq.Permanent(contextError{ctx})
		})))
		r.send("a")
		r.same(r.dead(), "a: context: <nil>")
	})
}

func TestCallbackThatBlocksHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &stub{publish: func(context.Context, []*driver.Outgoing) { time.Sleep(time.Second) }}
		client := s.open(t)
		_, err := client.Subscribe(t.Context(), "t", "g", mq.HandlerFunc(func(context.Context, *mq.Delivery) error { return errors.New("failed") }))
		must(err)
		client.PublishAsync(t.Context(), "t", mq.Message{})
		synctest.Wait()

		// These share the next batch.
		var called atomic.Bool
		client.PublishAsync(t.Context(), "t", mq.Message{}).OnDone(func(error) { time.Sleep(time.Hour) })
		client.PublishAsync(t.Context(), "t", mq.Message{}).OnDone(func(error) { runtime.Goexit() })
		client.PublishAsync(t.Context(), "t", mq.Message{}).OnDone(func(error) { called.Store(true) })
		s.deliver(driver.Message{})
		time.Sleep(time.Minute)
		if s.expect(t, "acknowledged", &s.acked, 1); !called.Load() {
			t.Error("a later callback is still waiting")
		}
		must(client.Flush(t.Context()))
	})
}

func TestHealthyTransactionsOutlastBrokenChecks(t *testing.T) {
	for name, broken := range map[string]func(context.Context){
		"hang":            func(ctx context.Context) { <-ctx.Done() },
		"ignore deadline": func(context.Context) { time.Sleep(20 * time.Minute) },
		"exit":            func(context.Context) { runtime.Goexit() },
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				r.started(r.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error { r.note(d.ID); return nil })))
				producer, err := r.TxProducer(t.Context(), "shop", func(ctx context.Context, p *mq.Prepared) (mq.TxState, error) {
					if p.Key != "broken" {
						return mq.TxCommit, nil
					}
					broken(ctx)
					return mq.TxUnknown, nil
				})
				r.ok(err)
				for range 1500 {
					_, err := producer.Prepare(t.Context(), "jobs", mq.Message{Key: "broken"})
					r.ok(err)
				}
				var want []string
				for i := range 80 {
					id, _ := producer.Send(t.Context(), "jobs", mq.Message{}, func(context.Context, string) error {
						return []error{nil, errors.New("it committed, but could not say so")}[i%2]
					})
					want = append(want, id)
					time.Sleep(10 * time.Second)
				}
				r.sameSet(r.after(2*time.Minute), want...)
				r.ok(producer.Shutdown(t.Context()))
				time.Sleep(time.Hour)
			})
		})
	}
}

func TestTagListsAreUnderstood(t *testing.T) {
	for given, want := range map[string][]string{
		"paid || refunded": {"paid", "refunded"},
		"paid, refunded":   {"paid", "refunded"},
		"*":                {"new", "paid", "refunded"},
	} {
		withRig(t, func(t *testing.T, r *rig) {
			noting := mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error { r.note(d.Tag); return nil })
			r.started(r.Subscribe(t.Context(), "jobs", "workers", noting, mq.WithTags(given)))
			_, err := r.PublishBatch(t.Context(), "jobs", []mq.Message{{Tag: "new"}, {Tag: "paid"}, {Tag: "refunded"}})
			r.ok(err)
			r.sameSet(r.after(0), want...)
			_, err = r.Subscribe(t.Context(), "jobs", "workers", noting, mq.WithTags("order.*"))
			r.fails(err, mq.ErrInvalid)
		})
	}
}
