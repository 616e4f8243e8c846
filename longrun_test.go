package mq_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
)

// These tests take hours or days of a bubble's time, which no real broker can be asked for.

// diary notes each attempt on a fresh in-memory broker.
type diary struct {
	*mq.Client
	t     *testing.T
	start time.Time

	mu      sync.Mutex
	entries []string
}

func withDiary(t *testing.T, query string, test func(t *testing.T, d *diary)) {
	synctest.Test(t, func(t *testing.T) {
		client, err := mq.Open(t.Context(), "mem://"+mq.NewID()+query, mq.WithLogger(quiet), nil)
		must(err)
		defer func() { must(client.Close()) }()
		test(t, &diary{Client: client, t: t, start: time.Now()})
	})
}

func (d *diary) subscribe(result func(*mq.Delivery) error, opts ...mq.SubscribeOption) mq.Subscription {
	sub, err := d.Subscribe(d.t.Context(), "t", "g", mq.HandlerFunc(func(_ context.Context, m *mq.Delivery) error {
		d.mu.Lock()
		d.entries = append(d.entries, fmt.Sprintf("%s#%d@%v", m.Body, m.Attempts, time.Since(d.start).Round(time.Minute)))
		d.mu.Unlock()
		return result(m)
	}), opts...)
	must(err)
	return sub
}

func (d *diary) publish(bodies ...string) {
	for _, body := range bodies {
		_, err := d.Publish(d.t.Context(), "t", mq.Message{Key: "k", Body: []byte(body)})
		must(err)
	}
}

func (d *diary) after(wait time.Duration) []string {
	time.Sleep(wait)
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.entries)
}

func (d *diary) expect(wait time.Duration, want ...string) {
	d.t.Helper()
	if got := d.after(wait); !slices.Equal(got, want) {
		d.t.Errorf("attempts %v, want %v", got, want)
	}
}

func (d *diary) deadLetters() int64 {
	stats, err := d.Stats(d.t.Context(), "t", "g")
	must(err)
	return stats[0].DeadLetters
}

func failing(body string, delay time.Duration) func(*mq.Delivery) error {
	return func(m *mq.Delivery) error {
		if string(m.Body) == body {
			return mq.RetryAfter(delay, nil)
		}
		return nil
	}
}

func TestOrderedRetriesOutlastTheBrokersCap(t *testing.T) {
	withDiary(t, "?msg_timeout=30m", func(_ *testing.T, d *diary) {
		for range 2 { // the second must not take over in the middle
			d.subscribe(failing("a", time.Hour), mq.WithOrdering(), mq.WithMaxAttempts(3))
		}
		d.publish("a", "b")
		d.expect(3*time.Hour, "a#1@0s", "a#2@1h0m0s", "a#3@2h0m0s", "b#1@2h0m0s")
	})
}

func TestPausedOrderedMessagesAreNotTakenForCrashes(t *testing.T) {
	withDiary(t, "?msg_timeout=1m", func(t *testing.T, d *diary) {
		sub := d.subscribe(failing("a", time.Minute), mq.WithOrdering(), mq.WithMaxAttempts(2))
		d.publish("a", "b", "c")
		synctest.Wait()
		sub.Pause()
		time.Sleep(2 * time.Hour)
		sub.Resume()
		d.expect(time.Minute, "a#1@0s", "a#2@2h0m0s", "b#1@2h0m0s", "c#1@2h0m0s")
		if dead := d.deadLetters(); dead != 1 {
			t.Errorf("%d dead letters", dead)
		}
	})
}

func TestFailureThatStartsABackoffIsRetriedWhole(t *testing.T) {
	withDiary(t, "", func(_ *testing.T, d *diary) {
		d.subscribe(failing("a", time.Minute), mq.WithBackoff(time.Second, time.Minute), mq.WithMaxAttempts(2))
		d.publish("a")
		d.expect(time.Hour, "a#1@0s", "a#2@1m0s")
	})
}

func TestDefaultRetriesEndInADeadLetter(t *testing.T) {
	withDiary(t, "", func(t *testing.T, d *diary) {
		d.subscribe(failing("a", mq.DefaultDelay))
		d.publish("a")
		if early, all := d.after(3*time.Hour), d.after(time.Hour); len(early) == 25 || len(all) != 25 || d.deadLetters() != 1 {
			t.Errorf("attempts %v", all)
		}
	})
}

func TestBroadcastRetriesDoNotPileUpInMemory(t *testing.T) {
	withDiary(t, "", func(t *testing.T, d *diary) {
		d.subscribe(failing("", time.Hour), mq.WithBroadcast())
		d.publish(make([]string, 20_000)...)
		if held := len(d.after(time.Minute)); held > 10_000 {
			t.Errorf("%d are held", held)
		}
	})
}

type nilError struct{ text string }

func (e *nilError) Error() string { return e.text }

func TestMistakesInUsersCodeEndInADeadLetter(t *testing.T) {
	delays := []time.Duration{1, 2}
	for _, err := range []error{(*fs.PathError)(nil), (*nilError)(nil), errors.New("failed")} {
		withDiary(t, "", func(t *testing.T, d *diary) {
			d.subscribe(func(*mq.Delivery) error { return err }, mq.WithMaxAttempts(4), nil,
				mq.WithRetryDelay(func(attempts int) time.Duration { return delays[attempts] }))
			d.publish("a")
			if attempts := d.after(time.Hour); len(attempts) != 4 || d.deadLetters() != 1 {
				t.Errorf("%T: attempts %v", err, attempts)
			}
		})
	}
}

func TestCommitAfterTheCheckerRolledBack(t *testing.T) {
	withDiary(t, "", func(t *testing.T, d *diary) {
		d.subscribe(func(*mq.Delivery) error { return nil })
		producer, err := d.TxProducer(t.Context(), "p", func(context.Context, *mq.Prepared) (mq.TxState, error) {
			return mq.TxRollback, nil
		}, mq.WithParkAfter(math.MaxInt64))
		must(err)
		tx, err := producer.Prepare(t.Context(), "t", mq.Message{})
		must(err)
		time.Sleep(time.Minute)
		if err := tx.Commit(t.Context()); !errors.Is(err, mq.ErrTxAborted) {
			t.Errorf("Commit = %v", err)
		}
		d.expect(time.Hour)
	})
}
