package rabbit_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// Every slot is busy for three times a consumer_timeout that the broker enforces,
// with more messages waiting. One handler never ends by itself.
func busyMemberBeatsTheConsumerTimeout(t *testing.T) {
	const timeout, work, slots = 15 * time.Second, time.Second, 2
	node := testbroker.StartRabbit(t, testbroker.RabbitOptions{Config: []string{fmt.Sprint("consumer_timeout = ", timeout.Milliseconds())}})
	// The broker looks for overdue deliveries once a minute, and rabbitmq.conf has no key for that.
	_, err := node.Ctl(t.Context(), "eval", "application:set_env(rabbit, channel_tick_interval, 250).")
	must(t, err)

	// A plain consumer shows what becomes of one that holds on.
	plain := dialStock(t, node.URL)
	plain.declare("held", nil)
	must(t, plain.PublishWithContext(t.Context(), "", "held", false, false, amqp.Publishing{}))
	closed := plain.NotifyClose(make(chan *amqp.Error, 1))
	_, err = plain.Consume("held", "", false, false, false, false, nil)
	must(t, err)

	c, topic := open(t, node.URL, mq.WithMessageTimeout(timeout)), uniqueName()
	plain.declare(topic+":g", amqp.Table{"x-queue-type": "quorum", "x-overflow": "reject-publish", "x-delivery-limit": math.MaxInt32}) // with the broker's timeout
	patient := outlastTheBrokersTimeout(t, node.URL, timeout)
	messages, ids := numbered(int(3 * timeout / work * slots))
	attempts := make(chan *mq.Delivery, 10*len(ids))
	var stuck sync.Once
	var stuckID string
	_, err = c.Subscribe(t.Context(), topic, "g", mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		done := time.After(work)
		stuck.Do(func() { done, stuckID = nil, d.ID })
		select {
		case <-done:
			attempts <- d
			return nil
		case <-ctx.Done():
			if done != nil || !errors.Is(context.Cause(ctx), mq.ErrLeaseLost) {
				t.Errorf("the handler of %s was cancelled: %v", d.ID, context.Cause(ctx))
			}
			return ctx.Err()
		}
	}), mq.WithConcurrency(slots), mq.WithMaxInFlight(len(ids)))
	must(t, err)
	publish(t, c, topic, messages...)

	finished := map[string]bool{}
	for range ids {
		d, want := next(t, attempts), 1
		if d.ID == stuckID { // had the broker taken it back, that would have cost no attempt
			want = 2
		}
		if finished[d.ID] || d.Attempts != want {
			t.Errorf("%s finished as attempt %d, want %d; a repeat: %v", d.ID, d.Attempts, want, finished[d.ID])
		}
		finished[d.ID] = true
	}
	patient()
	if reason := next(t, closed); reason == nil || reason.Code != amqp.PreconditionFailed {
		t.Errorf("the plain consumer's channel ended with %v, want the broker's timeout", reason)
	}
}

// outlastTheBrokersTimeout starts a handler that takes longer than a timeout which
// its client was not told of, and returns the check that it finished.
func outlastTheBrokersTimeout(t *testing.T, url string, timeout time.Duration) (check func()) {
	var log logBuffer
	c, topic := open(t, url, mq.WithLogger(slog.New(slog.NewTextHandler(&log, nil)))), uniqueName()
	finished := make(chan struct{}, 1)
	_, err := c.Subscribe(t.Context(), topic, "g", mq.HandlerFunc(func(ctx context.Context, _ *mq.Delivery) error {
		select {
		case <-time.After(timeout * 3 / 2):
			finished <- struct{}{}
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}))
	must(t, err)
	publish(t, c, topic, mq.Message{})
	return func() {
		if version := c.Capabilities().Version; strings.HasPrefix(version, "3.10.") || strings.HasPrefix(version, "3.11.") {
			until(t, "the remedy is logged, as no client can lift the timeout", func() bool { return log.mentions("msg_timeout=15000ms") })
		} else {
			next(t, finished)
		}
	}
}
