package main

import (
	"bytes"
	"context"
	"strconv"

	"github.com/mq/mq"
)

func (w *worker) startConsuming(ctx context.Context) error {
	_, err := w.client.Subscribe(ctx, mainTopic, group, mq.HandlerFunc(w.handle), mq.WithMaxInFlight(256))
	if err == nil && w.client.Capabilities().Ordering {
		_, err = w.client.Subscribe(ctx, orderedTopic, group, mq.HandlerFunc(w.handle), mq.WithMaxInFlight(256), mq.WithOrdering())
	}
	return err
}

// inspect tells of a delivery that is damaged or early.
func inspect(d *mq.Delivery) (number int, arrived int64, sound bool) {
	arrived = now()
	number, err := strconv.Atoi(d.ID)
	if err != nil || !bytes.Equal(d.Body, bodyOf(d.ID)) {
		tell(eventDamaged, number, arrived)
		return number, arrived, false
	}
	if due, _ := strconv.ParseInt(d.Headers[dueHeader], 10, 64); arrived < due {
		tell(eventEarly, number, arrived)
	}
	return number, arrived, true
}

func (w *worker) handle(ctx context.Context, d *mq.Delivery) error {
	number, arrived, sound := inspect(d)
	if !sound {
		return nil
	}
	switch kind, delay := traitsOf(w.seed, number); {
	case isRetried(kind, number) && d.Attempts == 1:
		tell(eventRequeued, number, arrived+int64(delay))
		return d.Requeue(delay)
	case kind == hung:
		tell(eventHanging, number, arrived)
		select {
		case <-w.released:
			arrived = now()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	tell(eventFinished, number, arrived)
	return nil
}

// watch is a broadcast subscriber's handler.
func watch(_ context.Context, d *mq.Delivery) error {
	if number, arrived, sound := inspect(d); sound {
		tell(eventBroadcast, number, arrived)
	}
	return nil
}
