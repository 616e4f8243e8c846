package nsq_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// slack is well under the 5 s by which nsqd's own timers can be late.
const slack = 2 * time.Second

// These mostly wait, and t.Parallel would allow only one for each core.
func TestDelays(t *testing.T) {
	t.Parallel()
	var running sync.WaitGroup
	for name, test := range map[string]func(*testing.T){
		"ShortDelaysOnANewChannelAreOnTime":            shortDelaysOnANewChannelAreOnTime,
		"ALongDelayWaitsInNSQD":                        aLongDelayWaitsInNSQD,
		"ADelayOutlastsMaxReqTimeout":                  aDelayOutlastsMaxReqTimeout,
		"OutlastARestartWithNoMemoryQueue":             delaysOutlastARestart(0),
		"OutlastARestartWithATinyMemoryQueue":          delaysOutlastARestart(5),
		"ADelayRunsWhileTheTopicHasNoGroup":            aDelayRunsWhileTheTopicHasNoGroup,
		"MessagesInTheirLastSecondsLeaveRoomForOthers": lastSecondsLeaveRoom(100, 300, 0),
		"LargeOnesLeaveRoomToo":                        lastSecondsLeaveRoom(2500, 40, 512<<10),
	} {
		running.Go(func() { t.Run(name, test) })
	}
	running.Wait()
}

func publishAt(t *testing.T, client *mq.Client, due time.Time, count int) {
	t.Helper()
	messages := make([]mq.Message, count)
	for i := range messages {
		messages[i].DeliverAt = due
	}
	_, err := client.PublishBatch(t.Context(), "t", messages)
	must(t, err)
}

// expectAt waits for so many different messages, each on time and on its first attempt.
func (a arrivals) expectAt(t *testing.T, due time.Time, count int) {
	t.Helper()
	for seen := map[string]bool{}; len(seen) < count; {
		m := next(t, a)
		if late := m.at.Sub(due); late < 0 || late > slack || m.attempts != 1 {
			t.Fatalf("a message was %v late, on attempt %d", late, m.attempts)
		}
		seen[m.ID] = true
	}
}

// A new nsqd looks at no channel's timers for its first 5 s.
func shortDelaysOnANewChannelAreOnTime(t *testing.T) {
	client := open(t, testbroker.StartNSQD(t).URL)
	got := make(arrivals, 2)
	_, err := client.Subscribe(t.Context(), "t", "g", mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		if _ = got.HandleMessage(ctx, d); d.Attempts == 1 {
			return mq.RetryAfter(200*time.Millisecond, errors.New("once more"))
		}
		return nil
	}))
	must(t, err)
	due := time.Now().Add(200 * time.Millisecond)
	publishAt(t, client, due, 1)
	first, second := next(t, got), next(t, got)
	if first.at.Before(due) || second.at.Sub(first.at) < 200*time.Millisecond || second.at.Sub(due) > slack {
		t.Errorf("handled %v and %v after it was first due", first.at.Sub(due), second.at.Sub(due))
	}
}

func aLongDelayWaitsInNSQD(t *testing.T) {
	n := testbroker.StartNSQD(t)
	client, count := open(t, n.URL), counter(t, n)
	must(t, client.EnsureGroup(t.Context(), "t", "g"))
	publishAt(t, client, time.Now().AddDate(0, 6, 0), 3)
	eventually(t, "DPUB has deferred them", func() bool { return count("t", "g").Delayed == 3 })

	publishAt(t, open(t, n.URL), time.Now().AddDate(0, 6, 0), 2) // it knows of no channel
	subscribe(t, client, "t", "g")
	eventually(t, "REQ has deferred the rest", func() bool { return count("t", "g").Delayed == 5 })
}

func aDelayOutlastsMaxReqTimeout(t *testing.T) {
	var wire tap
	client := open(t, testbroker.StartNSQD(t, func(o *nsqd.Options) {
		o.MaxReqTimeout, o.QueueScanRefreshInterval, o.QueueScanInterval = 10*time.Millisecond, 50*time.Millisecond, 5*time.Millisecond
	}).URL, wire.option())
	got := subscribe(t, client, "t", "g")
	due := time.Now().Add(9 * time.Second) // more hops than a poison message has deliveries
	publishAt(t, client, due, 3)
	got.expectAt(t, due, 3)
	if wire.count("DPUB t 10\n") == 0 || wire.count("REQ ") == 0 {
		t.Errorf("%d DPUB at the cap, %d REQ", wire.count("DPUB t 10\n"), wire.count("REQ "))
	}
}

func delaysOutlastARestart(size int64) func(*testing.T) {
	return func(t *testing.T) {
		n := testbroker.StartNSQD(t, func(o *nsqd.Options) { o.MemQueueSize = size })
		client, count := open(t, n.URL), counter(t, n)
		got := subscribe(t, client, "t", "g")
		due := time.Now().Add(11 * time.Second)
		publishAt(t, client, due, 200)
		eventually(t, "all are deferred", func() bool { return count("t", "g").Delayed == 200 })
		must(t, n.Stop())
		must(t, n.Start())
		got.expectAt(t, due, 200)
	}
}

// DPUB would start its timer only when the group comes.
func aDelayRunsWhileTheTopicHasNoGroup(t *testing.T) {
	client := open(t, testbroker.StartNSQD(t).URL)
	due := time.Now().Add(9 * time.Second)
	publishAt(t, client, due, 1)
	time.Sleep(time.Until(due))
	subscribe(t, client, "t", "g").expectAt(t, due, 1)
}

func lastSecondsLeaveRoom(maxReady int64, count, size int) func(*testing.T) {
	return func(t *testing.T) {
		n := testbroker.StartNSQD(t, func(o *nsqd.Options) { o.MaxRdyCount = maxReady })
		client := open(t, n.URL)
		got := subscribe(t, client, "t", "g", mq.WithConcurrency(2))
		due := time.Now().Add(5400 * time.Millisecond)
		_, err := client.PublishBatch(t.Context(), "t", slices.Repeat([]mq.Message{{DeliverAt: due, Body: make([]byte, size)}}, count))
		must(t, err)
		publish(t, client, "t", "now")
		if m := next(t, got); string(m.Body) != "now" || m.at.After(due.Add(-time.Second)) {
			t.Fatalf("first came %.10q, %v before the others were due", m.Body, due.Sub(m.at))
		}
		got.expectAt(t, due, count)
	}
}
