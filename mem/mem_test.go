package mem_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
)

func listen(t *testing.T, url string) (*mq.Client, <-chan struct{}) {
	t.Helper()
	client, err := mq.Open(t.Context(), url)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = client.Close() })
	handled := make(chan struct{}, 1)
	_, err = client.Subscribe(t.Context(), "t", "g", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
		handled <- struct{}{}
		return nil
	}))
	if err != nil {
		t.Fatal(err)
	}
	return client, handled
}

// A bubble fails if a goroutine outlives it, or if the next one uses its timers.
func TestBrokerOutlivesSynctestBubbles(t *testing.T) {
	url := "mem://" + mq.NewID()
	for _, wait := range []time.Duration{30 * time.Minute, mq.MaxDelay} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			client, handled := listen(t, url)
			if wait < mq.MaxDelay {
				if _, err := client.PublishBatch(t.Context(), "t", []mq.Message{{Delay: mq.MaxDelay}, {Delay: wait}}); err != nil {
					t.Fatal(err)
				}
			}
			if <-handled; time.Since(start) != wait {
				t.Errorf("delivered after %v, want %v", time.Since(start), wait)
			}
		})
	}
}
