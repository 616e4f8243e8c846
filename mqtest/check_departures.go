package mqtest

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

// departureChecks hold a subscriber's leaving to costing the others nothing.
var departureChecks = []check{
	{"10_LeavingAnOrderedGroupIsNoCrash", ordered(leavingAnOrderedGroupIsNoCrash)},
	{"21_DyingBroadcastSubscribersHarmNoGroup", dyingBroadcastSubscribersHarmNoGroup},
}

func leavingAnOrderedGroupIsNoCrash(t *trial) {
	c, conn := t.openBare()
	topic := c.newTopic(billing)
	c.publish(topic, mq.Message{ID: "order", Key: "customer"})
	for left := range 4 {
		m := &bareMember{deliveries: make(chan driver.Delivery, 16)}
		r, err := conn.Receive(t.ctx, driver.Intake{
			Address: driver.Address{Topic: topic, Group: billing}, Mode: driver.Ordered, Window: 8,
			DeadLetters: driver.Address{Topic: driver.Derive("dead", topic, billing), Group: "readers"},
		}, m)
		t.must(err, "Receive")
		if d := next(t, m.deliveries, "the message"); d.Redeliveries != 0 {
			t.Errorf("Redeliveries is %d after %d members have left cleanly", d.Redeliveries, left)
		}
		t.must(r.Close(t.ctx), "Receiver.Close")
	}
}

func dyingBroadcastSubscribersHarmNoGroup(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	var ids []string
	var batches atomic.Int64
	load, stop := context.WithCancel(t.ctx)
	defer stop()
	published := t.start(func() error {
		for load.Err() == nil {
			batch, err := c.PublishBatch(t.ctx, g.topic, numbered(fmt.Sprint("batch ", batches.Add(1)), 5))
			if err != nil {
				return err
			}
			ids = append(ids, batch...)
			time.Sleep(time.Millisecond)
		}
		return nil
	})
	for range 8 {
		doomed := t.openFaulty()
		doomed.consume(g.topic, audit, nil, mq.WithBroadcast()).awaitTotal(1)
		doomed.vanish()
	}
	last := batches.Load() + 3
	t.until("publishing has outlasted the last subscriber", func() bool { return batches.Load() >= last || len(published) > 0 })
	stop()
	t.must(next(t, published, "the publisher to stop"), "PublishBatch")
	g.expect(ids...)
}
