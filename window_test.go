package mq_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

func (r *rig) put(id, key string, size int) {
	_, err := r.Publish(r.t.Context(), "jobs", mq.Message{ID: id, Key: key, Body: make([]byte, size)})
	r.ok(err)
}

func (r *rig) on(h mq.HandlerFunc, opts ...mq.SubscribeOption) {
	r.started(r.Subscribe(r.t.Context(), "jobs", "workers", h, opts...))
}

func TestBlockedKeyLeavesRoomWhenTheWindowShrinks(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.on(func(_ context.Context, d *mq.Delivery) error {
			if d.Key == "stuck" {
				return mq.Snooze(time.Hour)
			} else if d.ID == "probe" {
				r.note(d.ID)
			}
			return nil
		}, mq.WithOrdering())
		for i := range 2000 {
			r.put(fmt.Sprint(i), "", 0)
			time.Sleep(100 * time.Microsecond)
		}
		for i := range 20 {
			r.put(fmt.Sprint("s", i), "stuck", 0)
		}
		r.after(time.Minute)
		r.put("probe", "other", 0)
		r.same(r.after(30*time.Minute), "probe")
	})
}

func TestWaitingRetryLeavesRoomWhileBackingOff(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.on(func(_ context.Context, d *mq.Delivery) error {
			if d.ID == "bad" {
				return mq.RetryAfter(time.Hour, errors.New("no"))
			}
			r.note(d.ID)
			return nil
		}, mq.WithBroadcast(), mq.WithBackoff(time.Second, time.Second))
		r.send("bad")
		r.after(time.Minute)
		r.send("probe")
		r.same(r.after(30*time.Minute), "probe")
	})
}

func TestOneLargeMessageLeavesEveryKeyItsHandler(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.on(func(_ context.Context, d *mq.Delivery) error {
			r.note(d.ID)
			time.Sleep(10 * time.Second)
			return nil
		}, mq.WithKeyConcurrency(1))
		r.put("first", "k", 11<<20)
		r.after(time.Minute)
		for _, k := range []string{"a", "b", "c", "d"} {
			r.put(k, k, 0)
		}
		r.sameSet(r.after(9*time.Second), "a", "b", "c", "d")
	})
}

func TestBatchesOfLargeMessagesRunSideBySide(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.started(r.SubscribeBatch(t.Context(), "jobs", "workers", func(_ context.Context, b *mq.Batch) error {
			r.note(fmt.Sprint(len(b.Deliveries)))
			time.Sleep(5 * time.Second)
			return nil
		}))
		r.put("first", "", 1<<20)
		r.after(time.Minute)
		for i := range 64 {
			r.put(fmt.Sprint(i), "", 1<<20)
		}
		r.same(r.after(4*time.Second), "16", "16", "16", "16")
	})
}

func TestWindowRecoversFromOneLargeMessage(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.on(func(_ context.Context, d *mq.Delivery) error {
			if d.Key == "stuck" {
				return mq.Snooze(time.Hour)
			}
			r.note(d.ID)
			return nil
		}, mq.WithOrdering())
		r.put("big", "k", 3<<20)
		r.after(time.Millisecond)
		for i := range 4 {
			r.put(fmt.Sprint(i), "stuck", 0)
		}
		r.after(time.Minute)
		r.put("probe", "other", 0)
		r.same(r.after(30*time.Minute), "probe")
	})
}

// lives crashes a member whenever "poison" runs, and returns what was dead-lettered.
func lives(t *testing.T, queue []driver.Delivery, opt mq.SubscribeOption) (dead []string) {
	for life := 0; life < 400 && !slices.Contains(dead, "poison"); life++ {
		var mu sync.Mutex
		var crashed atomic.Bool
		s := &stub{caps: driver.Capabilities{Ordering: true}}
		s.publish = func(_ context.Context, b []*driver.Outgoing) {
			mu.Lock()
			defer mu.Unlock()
			for _, o := range b {
				if !crashed.Load() && o.Headers["mq-dead-topic"] != "" {
					dead = append(dead, o.ID)
				}
			}
		}
		sub := s.subscribe(t, func(_ context.Context, d *mq.Delivery) error {
			if d.ID == "poison" {
				time.Sleep(100 * time.Millisecond)
				crashed.Store(true)
			}
			time.Sleep(500 * time.Millisecond)
			return nil
		}, opt)
		sent := 0
		var acked []uint64
		for tick := 0; tick < 30000 && !crashed.Load() && len(acked) < len(queue); tick++ {
			s.mu.Lock()
			acked = slices.Clone(s.acked)
			n := max(min(s.window-sent+len(acked), len(queue)-sent), 0)
			s.mu.Unlock()
			if n > 0 {
				s.current().Deliver(slices.Clone(queue[sent : sent+n]))
				sent += n
			}
			time.Sleep(10 * time.Millisecond)
			synctest.Wait()
		}
		crashed.Store(true)
		_ = sub.Shutdown(t.Context())
		for i := range sent {
			queue[i].Redeliveries++
		}
		queue = slices.DeleteFunc(queue, func(d driver.Delivery) bool { return slices.Contains(acked, d.Receipt.Tag) })
	}
	return dead
}

func backlog(n int, key func(int) string) (q []driver.Delivery) {
	for i := range n {
		q = append(q, driver.Delivery{Message: driver.Message{ID: fmt.Sprint(i), Key: key(i), Timestamp: time.Unix(1, 0)}, Receipt: driver.Receipt{Source: 1, Tag: uint64(i + 1)}})
	}
	q[0].ID = "poison"
	return q
}

func TestInnocentsBehindAPoisonedKeyAreSpared(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if dead := lives(t, backlog(10, func(int) string { return "k" }), mq.WithKeyConcurrency(1)); len(dead) != 1 {
			t.Errorf("dead: %v", dead)
		}
	})
}

func TestInnocentsOfOtherOrderedKeysAreSpared(t *testing.T) {
	for range 2 {
		synctest.Test(t, func(t *testing.T) {
			if dead := lives(t, backlog(200, func(i int) string { return fmt.Sprint(i % 4) }), mq.WithOrdering()); len(dead) != 1 {
				t.Errorf("dead: %v", dead)
			}
		})
	}
}

func TestDueMessageStartsThoughMemoryIsFull(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		c, d := r.distant(time.Millisecond)
		r.started(c.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
			if d.ID == "bad" {
				return mq.Snooze(time.Hour)
			}
			r.note(d.ID)
			return nil
		}), mq.WithBroadcast()))
		for range 12 {
			r.put("bad", "", 2<<20)
			r.after(100 * time.Millisecond)
		}
		_, err := r.Publish(t.Context(), "jobs", mq.Message{ID: "probe", Delay: time.Millisecond})
		r.ok(err)
		r.same(r.after(2*time.Second), "probe")
		r.after(time.Minute)
		if released := d.released.Load(); released > 100 {
			t.Errorf("%d were handed back", released)
		}
	})
}

func TestStalledDeadLetterQueueLeavesRoomForOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &stub{publish: failAll(driver.ErrUnavailable)}
		sub := s.subscribe(t, func(context.Context, *mq.Delivery) error { return mq.Permanent(errors.New("no")) }, mq.WithConcurrency(1))
		s.deliver(driver.Message{ID: "a"})
		open := 0
		for range 600 {
			time.Sleep(100 * time.Millisecond)
			s.mu.Lock()
			if s.window > 1 {
				open++
			}
			s.mu.Unlock()
		}
		if open < 590 {
			t.Errorf("there was room for another message at %d of 600 looks", open)
		}
		_ = sub.Shutdown(t.Context())
	})
}
