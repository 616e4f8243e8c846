package rabbit_test

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

func statsOf(t *testing.T, c *mq.Client, topic, group string) mq.GroupStats {
	t.Helper()
	stats, err := c.Stats(t.Context(), topic, group)
	must(t, err)
	return stats[0]
}

func TestStatsCountDelayedMessagesAndRetries(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url)
	must(t, c.EnsureGroup(t.Context(), topic, "idle"))
	if delayed := statsOf(t, c, topic, "idle").Delayed; delayed != 0 {
		t.Errorf("a new group has %d delayed messages", delayed)
	}
	subscribe(t, c, topic, "g", func(d *mq.Delivery) error {
		if d.Attempts == 1 {
			return mq.RetryAfter(3300*time.Millisecond, errDeclined) // which goes round twice
		}
		return mq.RetryAfter(time.Hour, errDeclined)
	})
	publish(t, c, topic, slices.Repeat([]mq.Message{{Delay: 24 * time.Hour}}, 7)...)
	publish(t, c, topic, mq.Message{Delay: time.Second}) // its record expires behind theirs
	publish(t, c, topic, make([]mq.Message, 199)...)
	settled := time.Now().Add(6 * time.Second)
	until(t, "all wait", func() bool {
		delayed := statsOf(t, c, topic, "g").Delayed
		if delayed > 207 {
			t.Fatalf("%d messages are said to be delayed, of 207", delayed)
		}
		return delayed == 207 && time.Now().After(settled)
	})
	var readers sync.WaitGroup
	for range 4 {
		readers.Go(func() {
			if stats, err := c.Stats(t.Context(), topic, "idle"); err != nil || stats[0].Delayed != 7 {
				t.Errorf("the other group has %+v, %v; want 7 delayed", stats, err)
			}
		})
	}
	readers.Wait()
	operator := dialStock(t, url)
	until(t, "the expired record has gone", func() bool { return operator.ready("mq/delay1/tally/"+topic) == 1 })
	operator.delete("mq/delay1/tally/" + topic)
	if delayed := statsOf(t, c, topic, "idle").Delayed; delayed != -1 {
		t.Errorf("with the tally lost, %d messages are said to be delayed", delayed)
	}
}

func TestStatsCountEachMemberOnce(t *testing.T) {
	url := sharedURL(t)
	c, group := open(t, url), fillGroup(t, url, 10)
	expect := func(want int64) {
		t.Helper()
		until(t, "the members are counted", func() bool { return statsOf(t, c, group.Topic, "g").Members == want })
	}
	_, busy, in := receive(t, url, driver.Intake{Address: group, Window: 1})
	for window := 1; window <= 4; window++ { // each step adds a consumer
		busy.SetWindow(window)
		in.take(1)
	}
	expect(1)
	paused, err := c.Subscribe(t.Context(), group.Topic, "g", mq.HandlerFunc(nop))
	must(t, err)
	paused.Pause()
	expect(2)
	must(t, busy.Close(t.Context()))
	expect(1)
	expectError(t, c.DeleteGroup(t.Context(), group.Topic, "g"), mq.ErrInvalid, "1 connected")
	must(t, paused.Shutdown(t.Context()))
	expect(0)

	for stranger, i := dialStock(t, url), 0; i < 2; i++ {
		_, err := stranger.Consume(group.Topic+":g", "", false, false, false, false, amqp.Table{})
		must(t, err)
	}
	expect(-1)
	expectError(t, c.DeleteGroup(t.Context(), group.Topic, "g"), mq.ErrInvalid, "consumers")
}

func TestStatsShowHungHandlers(t *testing.T) {
	t.Parallel()
	c, topic := open(t, testbroker.URL(t, testbroker.Rabbit)), uniqueName()
	_, err := c.Subscribe(t.Context(), topic, "g", mq.HandlerFunc(func(ctx context.Context, _ *mq.Delivery) error {
		<-mq.Draining(ctx)
		return nil
	}), mq.WithConcurrency(8))
	must(t, err)
	publish(t, c, topic, make([]mq.Message, 200)...)
	until(t, "every message shows", func() bool {
		stats := statsOf(t, c, topic, "g")
		return stats.InFlight >= 8 && stats.Ready+stats.InFlight == 200
	})
}
