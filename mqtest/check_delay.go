package mqtest

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mqtest/internal/tap"
)

var delayChecks = []check{
	{"15_NeverEarly", delayIsNeverEarly},
	{"15_NeverBehindALongerOne", delayIsNeverBehindALongerOne},
	{"15_FromThePastToAYear", delayRunsFromThePastToAYear},
	{"15_WaitsInTheBroker", delayWaitsInTheBroker},
	{"15_CostsFewDeliveries", delayCostsFewDeliveries},
	{"15_OutlivesItsClients", delayOutlivesItsClients},
}

func delayIsNeverEarly(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	other := c.consume(g.topic, audit, nil)

	due := map[string]time.Time{}
	var ids []string
	for i, msg := range numbered("order", 150) {
		// From 1 ms to 3 s, few of them round.
		delay := time.Millisecond + time.Duration(i*i)*135*time.Microsecond
		due[msg.ID] = time.Now().Add(delay)
		if i%2 == 0 {
			msg.Delay = delay
		} else {
			msg.DeliverAt = due[msg.ID]
		}
		ids = append(ids, c.PublishAsync(t.ctx, g.topic, msg).ID())
	}
	t.must(c.Flush(t.ctx), "Flush")

	for _, g := range []*group{g, other} {
		g.expect(ids...)
		g.expectFirstAttempts()
		for _, a := range g.all() {
			t.notBefore(a, due[a.ID])
		}
	}
}

func delayIsNeverBehindALongerOne(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil, mq.WithConcurrency(1))
	for i, msg := range numbered("long", 20) {
		msg.Delay = longestCheck + time.Duration(i)*time.Second
		c.publish(g.topic, msg)
	}
	due := time.Now().Add(2 * time.Second)
	c.publish(g.topic, delayed("short", 2*time.Second))
	g.expect("short")
	t.notBefore(g.of("short")[0], due)
}

func delayRunsFromThePastToAYear(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		if delay, err := time.ParseDuration(d.Tag); err == nil && d.Attempts == 1 {
			return mq.RetryAfter(delay, errDeclined)
		}
		return nil
	})

	for _, msg := range []mq.Message{{Delay: mq.MaxDelay + time.Second}, {Delay: math.MaxInt64}, {DeliverAt: time.Now().AddDate(300, 0, 0)}} {
		t.wantError(c.publishing(g.topic, msg)(t.ctx), mq.ErrInvalid, "a delay of over a year")
	}

	// These are past one broker's ceiling or another's, or overflow 32 bits of milliseconds.
	var ids []string
	for _, delay := range []time.Duration{61 * time.Minute, 4 * 24 * time.Hour, 1<<32*time.Millisecond + time.Second, mq.MaxDelay} {
		c.publish(g.topic, delayed(fmt.Sprint("published for ", delay), delay))
		ids = append(ids, c.publish(g.topic, mq.Message{ID: fmt.Sprint("requeued for ", delay), Tag: delay.String()})...)
	}
	due := time.Now().Add(7 * time.Second)
	ids = append(ids, c.publish(g.topic,
		delayed("negative", -time.Second), delayed("zero", 0), delayed("1ms", time.Millisecond), delayed("7s", 7*time.Second),
		mq.Message{ID: "yesterday", DeliverAt: time.Now().AddDate(0, 0, -1)}, mq.Message{ID: "1970", DeliverAt: time.Unix(0, 0)},
	)...)
	g.expect(ids...)
	t.notBefore(g.of("7s")[0], due)
}

func delayWaitsInTheBroker(t *trial) {
	var held gauge
	c := t.openTapped(holding(&held))
	g := c.consume(uniqueName(), billing, alwaysFail, retryAfter(time.Hour))
	msgs := numbered("delayed", 100)
	for i := range msgs {
		msgs[i].Delay = time.Hour
	}
	c.publish(g.topic, msgs...)
	g.expect(c.publish(g.topic, numbered("requeued", 100)...)...)
	t.until("the client holds no message", func() bool { return held.now.Load() == 0 })
}

func delayOutlivesItsClients(t *trial) {
	const delay = 3 * time.Second
	first := t.open()
	g := first.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		if d.ID == "requeued" && d.Attempts == 1 {
			return errDeclined
		}
		return nil
	}, retryAfter(delay))
	due := time.Now().Add(delay)
	first.publish(g.topic, delayed("delayed", delay), message("requeued"))
	g.await("requeued")
	t.shutDown(first)

	g.join(t.open())
	t.notBefore(g.expectAttempts("delayed", 1)[0], due)
	tries := g.expectAttempts("requeued", 1, 2)
	t.notBefore(tries[1], tries[0].at.Add(delay))
}

// A driver may deliver early, but not without having waited.
func delayCostsFewDeliveries(t *trial) {
	var deliveries atomic.Int64
	c := t.openTapped(tap.Hooks{Deliver: func(batch []driver.Delivery) []driver.Delivery {
		deliveries.Add(int64(len(batch)))
		return batch
	}})
	g := c.consume(uniqueName(), billing, nil)
	c.publish(g.topic, delayed("far", longestCheck), delayed("near", 3*time.Second))
	if g.await("near"); deliveries.Load() > 12 {
		t.Errorf("two delayed messages were passed back and forth %d times", deliveries.Load())
	}
}
