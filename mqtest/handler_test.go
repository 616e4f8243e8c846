package mqtest_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
	_ "github.com/mq/mq/mem"
	"github.com/mq/mq/mqtest"
)

func TestHandle(t *testing.T) {
	declined := errors.New("declined")
	for name, c := range map[string]struct {
		handler func(d *mq.Delivery) error
		want    mq.Response
	}{
		"nil":   {func(*mq.Delivery) error { return nil }, mq.Response{Action: mq.ActionFinish}},
		"error": {func(*mq.Delivery) error { return declined }, mq.Response{Action: mq.ActionRequeue, Delay: mq.DefaultDelay, Err: declined}},
		"a call beats the result": {
			func(d *mq.Delivery) error { return d.Reject(declined) },
			mq.Response{Action: mq.ActionReject, Err: declined},
		},
		"answered later": {func(d *mq.Delivery) error {
			d.DisableAutoResponse()
			time.AfterFunc(time.Second, func() { _ = d.Requeue(time.Hour) })
			return nil
		}, mq.Response{Action: mq.ActionRequeue, Delay: time.Hour}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				got, err := mqtest.Handle(t.Context(), withoutContext(c.handler), mqtest.NewDelivery(mq.Message{}))
				if got != c.want || err != nil {
					t.Errorf("got %+v and %v, want %+v", got, err, c.want)
				}
			})
		})
	}
}

func TestHandleTakesAPanicForARequeue(t *testing.T) {
	got, err := mqtest.Handle(t.Context(), withoutContext(func(d *mq.Delivery) error {
		d.DisableAutoResponse()
		panic("out of paper")
	}), mqtest.NewDelivery(mq.Message{}))
	if err != nil || got.Action != mq.ActionRequeue || !strings.Contains(got.Err.Error(), "out of paper") {
		t.Errorf("got %+v and %v, want a requeue that names the panic", got, err)
	}
}

func TestHandleGivesUpWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	_, err := mqtest.Handle(ctx, withoutContext(func(d *mq.Delivery) error {
		d.DisableAutoResponse()
		cancel()
		return nil
	}), mqtest.NewDelivery(mq.Message{}))
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the context's error", err)
	}
}

func TestNewDeliveryIsLikeARealOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, err := mq.Open(t.Context(), "mem://"+mq.NewID())
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = client.Close() }()
		got := make(chan *mq.Delivery, 1)
		if _, err := client.Subscribe(t.Context(), "topic", "group", withoutContext(func(d *mq.Delivery) error {
			got <- d
			return nil
		})); err != nil {
			t.Fatal(err)
		}

		msg := mq.Message{ID: "order", Delay: 30 * time.Minute}
		made := mqtest.NewDelivery(msg)
		if _, err := client.Publish(t.Context(), "topic", msg); err != nil {
			t.Fatal(err)
		}
		d := <-got
		if d.ID != made.ID || d.Delay != made.Delay || d.Attempts != made.Attempts || d.MaxAttempts != made.MaxAttempts || !d.Timestamp.Equal(made.Timestamp) {
			t.Errorf("NewDelivery made %+v, and the broker delivered %+v", made, d)
		}
	})
}

func withoutContext(handle func(*mq.Delivery) error) mq.HandlerFunc {
	return func(_ context.Context, d *mq.Delivery) error { return handle(d) }
}
