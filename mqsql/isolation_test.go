package mqsql_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

func tagged(tag string, n int) []mq.Message { return slices.Repeat([]mq.Message{{Tag: tag}}, n) }

func TestRefusedRowsHoldUpNoOtherTopic(t *testing.T) {
	on(t, dialects, func(r *rig) {
		const refused = 8000
		r.enqueue("orders", tagged("refused", refused)...)
		r.enqueue("Orders", mq.Message{}) // which MariaDB takes for the same text
		var tries atomic.Int64
		triesBefore := make(chan int64, 1)
		r.relay(r.store, &recorder{before: func(_ context.Context, msg mq.Message) error {
			if msg.Tag == "" {
				triesBefore <- tries.Load()
				return nil
			}
			tries.Add(1)
			return mq.ErrDenied
		}})
		if tries := receive(r, triesBefore); tries >= refused/2 {
			r.Errorf("the healthy topic waited for %d refusals", tries)
		}
	})
}

func TestAPublishWithNoAnswerHoldsUpOnlyItsKey(t *testing.T) {
	on(t, dialects, func(r *rig) {
		answer := make(chan struct{})
		var hung atomic.Int64
		p := &recorder{before: func(ctx context.Context, msg mq.Message) error {
			if msg.Tag == "hangs" {
				hung.Add(1)
				select {
				case <-answer:
				case <-ctx.Done():
				}
			}
			return ctx.Err()
		}}
		// Too many keys to look past one by one, which together fill more than a page.
		const keys, each, keyless = 100, 12, 2500
		var msgs []mq.Message
		for i := range keys * each {
			msgs = append(msgs, mq.Message{ID: fmt.Sprintf("%d-%d", i%keys, i/keys), Key: fmt.Sprint(i % keys), Tag: "hangs"})
		}
		r.enqueue("orders", msgs...)
		r.enqueue("stalled", tagged("hangs", keyless)...)
		r.relay(r.store, p)
		r.eventually("they hang", func() bool { return hung.Load() >= keys })

		r.enqueue("orders", mq.Message{ID: "same topic", Key: "free"})
		r.enqueue("refunds", mq.Message{ID: "other topic", Key: "other"})
		r.awaitOutbox(keys*each + keyless)
		r.wantIDs(p, "free", "same topic")
		r.wantIDs(p, "other", "other topic")

		close(answer)
		r.awaitOutbox(0)
		_, ids := series("7", each)
		r.wantIDs(p, "7", ids...)
		if sent := hung.Load(); sent != keys*each+keyless {
			r.Errorf("%d publishes for %d messages", sent, keys*each+keyless)
		}
	})
}

func TestAFullQueueDoesNotMultiplyMessagesForTheOtherGroups(t *testing.T) {
	on(t, dialects, func(r *rig) {
		const rows = 20
		var room atomic.Bool
		var copies atomic.Int64
		p := &recorder{before: func(context.Context, mq.Message) error {
			if copies.Add(1); !room.Load() {
				return mq.ErrRejected
			}
			return nil
		}}
		r.enqueue("orders", tagged("", rows)...)
		started := time.Now()
		stop := r.relay(r.store, p)
		r.eventually("all are held", func() bool { return r.count("mq_holds") == rows })
		r.wantCount("mq_holds WHERE retry_at < "+fmt.Sprint(started.Add(9*time.Second).UnixMilli()), 0)
		stop()

		// Even when all are due, and under another relay, one alone finds out whether there is room.
		r.exec("UPDATE @.mq_holds SET retry_at = 0")
		r.relay(r.open(), p)
		r.eventually("one has been tried again", func() bool { return r.count("mq_holds WHERE attempts = 2") > 0 })
		time.Sleep(500 * time.Millisecond)
		if again, most := copies.Load()-rows, 1+int64(time.Since(started)/(10*time.Second)); again > most {
			r.Errorf("%d were sent again, want at most %d", again, most)
		}

		room.Store(true)
		r.enqueue("orders", mq.Message{})
		r.eventually("those that are due have gone", func() bool { return r.count("mq_outbox") == r.count("mq_holds WHERE attempts > 1") })
		stuck, err := r.store.Stuck(r.Context(), rows)
		r.must(err)
		for _, m := range stuck {
			r.must(r.store.Retry(r.Context(), m.Seq))
		}
		r.awaitOutbox(0)
		if err := r.store.Retry(r.Context(), 1); !errors.Is(err, mq.ErrInvalid) {
			r.Errorf("Retry of a message that has gone: %v", err)
		}
	})
}

func TestAnUnreplicatedMessageCountsAsSent(t *testing.T) {
	on(t, sqlite, func(r *rig) {
		var copies atomic.Int64
		msgs, _ := series("k", 3)
		r.enqueue("orders", msgs...)
		store, log := r.logging()
		r.relay(store, &recorder{before: func(context.Context, mq.Message) error {
			copies.Add(1)
			return driver.ErrUnreplicated
		}})
		r.Log(receive(r, log))
		if r.awaitOutbox(0); copies.Load() != 3 {
			r.Errorf("%d publishes for 3 messages", copies.Load())
		}
	})
}
