package mq_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
)

// eachSeed runs a property in a bubble, on a fresh in-memory broker for each seed.
func eachSeed(t *testing.T, seeds uint64, query string, property func(t *testing.T, client *mq.Client, random *rand.Rand)) {
	for seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			withDiary(t, query, func(t *testing.T, d *diary) { property(t, d.Client, rand.New(rand.NewPCG(seed, 1))) })
		})
	}
}

// churnHandler fails half of the messages once, and checks each attempt against those before.
type churnHandler struct {
	t       *testing.T
	ordered bool

	mu       sync.Mutex
	retryAt  map[int]time.Time
	finished map[int]int
	last     map[string]int
	running  map[string]bool
}

func (h *churnHandler) HandleMessage(_ context.Context, d *mq.Delivery) error {
	const retryDelay = 50 * time.Millisecond
	number, _ := strconv.Atoi(d.ID)
	h.mu.Lock()
	defer h.mu.Unlock()
	retryAt, failed := h.retryAt[number]
	switch {
	case string(d.Body) != d.ID:
		h.t.Errorf("message %d has the body %q", number, d.Body)
	case h.ordered && (h.running[d.Key] || number < h.last[d.Key]):
		h.t.Errorf("message %d is out of turn", number)
	case !h.ordered && (failed != (d.Attempts == 2) || time.Now().Before(retryAt)):
		h.t.Errorf("message %d is on attempt %d, %v after it was due", number, d.Attempts, time.Since(retryAt))
	}

	h.running[d.Key], h.last[d.Key] = true, number
	h.mu.Unlock()
	time.Sleep(time.Duration(number%3) * 10 * time.Millisecond)
	h.mu.Lock()
	h.running[d.Key] = false
	if number%4 >= 2 && !failed {
		h.retryAt[number] = time.Now().Add(retryDelay)
		return mq.RetryAfter(retryDelay, errors.New("failed"))
	}
	h.finished[number]++
	return nil
}

func (h *churnHandler) handleBatch(ctx context.Context, batch *mq.Batch) error {
	for _, d := range batch.Deliveries {
		batch.SetResult(d, h.HandleMessage(ctx, d))
	}
	return nil
}

func TestExactlyOnceWhileMembersPauseAndRestart(t *testing.T) {
	eachSeed(t, 24, "?msg_timeout=2s", func(t *testing.T, client *mq.Client, random *rand.Rand) {
		const messages = 150
		ctx := t.Context()
		h := &churnHandler{
			t: t, ordered: random.IntN(2) == 0,
			retryAt: map[int]time.Time{}, finished: map[int]int{}, last: map[string]int{}, running: map[string]bool{},
		}
		join := func() (sub mq.Subscription) {
			opts := []mq.SubscribeOption{mq.WithConcurrency(1 + random.IntN(4))}
			if h.ordered {
				opts = append(opts, mq.WithOrdering())
			}
			if random.IntN(2) == 0 {
				opts = append(opts, mq.WithBackoff(time.Millisecond, 20*time.Millisecond))
			}
			var err error
			if random.IntN(3) == 0 {
				sub, err = client.SubscribeBatch(ctx, "t", "g", h.handleBatch, append(opts, mq.WithBatchSize(4))...)
			} else {
				sub, err = client.Subscribe(ctx, "t", "g", h, opts...)
			}
			must(err)
			return sub
		}

		members := []mq.Subscription{join(), join(), join()}
		for number := range messages {
			id := strconv.Itoa(number)
			_, err := client.Publish(ctx, "t", mq.Message{ID: id, Key: strconv.Itoa(number % 7), Body: []byte(id)})
			must(err)
			switch i := random.IntN(len(members)); random.IntN(4) {
			case 0:
				members[i].Pause()
			case 1:
				members[i].Resume()
			case 2:
				go func(leaving mq.Subscription) { must(leaving.Shutdown(context.Background())) }(members[i])
				members[i] = join()
			default:
				time.Sleep(10 * time.Millisecond)
			}
		}
		for _, member := range members {
			member.Resume()
		}
		time.Sleep(time.Minute)
		synctest.Wait()
		for number := range messages {
			if h.finished[number] != 1 {
				t.Errorf("message %d was finished %d times", number, h.finished[number])
			}
		}
	})
}

func TestNoCheckWhileProducersRestartWithSlowTransactions(t *testing.T) {
	eachSeed(t, 4, "", func(t *testing.T, client *mq.Client, random *rand.Rand) {
		ctx := t.Context()
		var prepared, delivered, checked atomic.Int64
		_, err := client.Subscribe(ctx, "t", "g", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
			delivered.Add(1)
			return nil
		}))
		must(err)
		join := func() mq.TxProducer {
			producer, err := client.TxProducer(ctx, "p", func(context.Context, *mq.Prepared) (mq.TxState, error) {
				checked.Add(1)
				return mq.TxCommit, nil
			})
			must(err)
			return producer
		}
		live := func(count int, work, stay time.Duration) {
			producer, open := join(), make([]mq.Tx, count)
			for i := range open {
				var err error
				open[i], err = producer.Prepare(ctx, "t", mq.Message{})
				must(err)
				prepared.Add(1)
			}
			time.Sleep(work)
			for _, tx := range open {
				must(tx.Commit(ctx))
			}
			time.Sleep(stay)
			must(producer.Shutdown(ctx))
		}

		for range 3 {
			var producers sync.WaitGroup
			for range 1 + random.IntN(3) {
				count := []int{5, 50, 1300}[random.IntN(3)]
				work, stay := time.Duration(random.IntN(4))*1100*time.Millisecond, time.Duration(random.IntN(3))*time.Second
				producers.Go(func() { live(count, work, stay) })
			}
			producers.Wait()
			time.Sleep(time.Duration(random.IntN(2)) * time.Minute)
		}
		join()
		time.Sleep(5 * time.Minute)
		if delivered.Load() != prepared.Load() || checked.Load() != 0 {
			t.Errorf("%d commits gave %d deliveries and %d checks", prepared.Load(), delivered.Load(), checked.Load())
		}
	})
}
