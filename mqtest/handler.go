package mqtest

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/mq/mq"
)

// defaultMaxAttempts is a subscription's, unless [mq.WithMaxAttempts] is given.
const defaultMaxAttempts = 25

// NewDelivery returns msg as a subscription with default settings would deliver it
// for the first time. It belongs to no broker, and only records its response. Set
// its fields to test a later attempt or a dead letter.
func NewDelivery(msg mq.Message) *mq.Delivery {
	msg.ID = cmp.Or(msg.ID, mq.NewID())
	msg.Delay, msg.DeliverAt = 0, time.Time{}
	return &mq.Delivery{
		Message: msg, Topic: "topic", Group: "group",
		Attempts: 1, MaxAttempts: defaultMaxAttempts, Timestamp: time.Now(),
	}
}

// Handle runs h on d and returns its response, whether it answered by a call, by
// its return value or by panicking. The response is as given: a requeue at the
// last attempt, which a subscription would dead-letter, is still a requeue.
//
// If h has called [mq.Delivery.DisableAutoResponse], Handle waits for the answer,
// and fails only if ctx ends first.
func Handle(ctx context.Context, h mq.Handler, d *mq.Delivery) (mq.Response, error) {
	d.HasResponded() // a delivery built by hand is safe to share only after its first use
	panicked, result := recovering(ctx, h, d)
	for {
		if response, responded := d.Response(); responded {
			return response, nil
		}
		if panicked || !d.IsAutoResponseDisabled() {
			return mq.ResponseTo(result), nil
		}
		select {
		case <-time.After(time.Millisecond):
		case <-ctx.Done():
			return mq.Response{}, fmt.Errorf("mqtest: the delivery was never answered: %w", ctx.Err())
		}
	}
}

func recovering(ctx context.Context, h mq.Handler, d *mq.Delivery) (panicked bool, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			panicked, err = true, fmt.Errorf("panic: %v", cause)
		}
	}()
	return false, h.HandleMessage(ctx, d)
}
