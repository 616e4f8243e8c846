package mqwatermill_test

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/tests"

	"github.com/mq/mq"
	_ "github.com/mq/mq/mem"
	"github.com/mq/mq/mqwatermill"
)

func open(t *testing.T, url string, opts ...mq.Option) *mq.Client {
	client, err := mq.Open(context.Background(), url, append(opts, mq.WithLogger(slog.New(slog.DiscardHandler)))...)
	must(t, err)
	return client
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var retryAtOnce = mq.WithRetryDelay(func(int) time.Duration { return time.Millisecond })

func runSuite(t *testing.T, features tests.Features, client *mq.Client, opts ...mq.SubscribeOption) {
	t.Cleanup(func() { must(t, client.Close()) })
	features.ConsumerGroups, features.Persistent = true, true
	inGroup := func(t *testing.T, group string) (message.Publisher, message.Subscriber) {
		sub := mqwatermill.NewSubscriber(client, group, append([]mq.SubscribeOption{retryAtOnce, mq.WithMaxAttempts(0)}, opts...)...)
		t.Cleanup(func() { must(t, sub.Close()) })
		return mqwatermill.NewPublisher(client), sub
	}
	tests.TestPubSub(t, features, func(t *testing.T) (message.Publisher, message.Subscriber) { return inGroup(t, "test") }, inGroup)
}

func TestWatermillSuite(t *testing.T) {
	runSuite(t, tests.Features{}, open(t, "mem://"+mq.NewID()))
}

func TestWatermillSuiteInOrder(t *testing.T) {
	oneKey := mq.WithPublishMiddleware(func(_ context.Context, _ string, msg *mq.Message) (func(error), error) {
		msg.Key = "all"
		return nil, nil
	})
	features := tests.Features{GuaranteedOrder: true, GuaranteedOrderWithSingleSubscriber: true, ForceShort: true}
	runSuite(t, features, open(t, "mem://"+mq.NewID(), oneKey), mq.WithOrdering())
}

func TestOnlyANackCostsAnAttempt(t *testing.T) {
	client := open(t, "mem://"+mq.NewID())
	defer func() { must(t, client.Close()) }()
	receive := func(topic string) (*mqwatermill.Subscriber, *message.Message) {
		sub := mqwatermill.NewSubscriber(client, "test", mq.WithMaxAttempts(1))
		messages, err := sub.Subscribe(t.Context(), topic)
		must(t, err)
		select {
		case m := <-messages:
			return sub, m
		case <-time.After(30 * time.Second):
			t.Fatal("nothing arrived on", topic)
			return nil, nil
		}
	}
	must(t, client.EnsureGroup(t.Context(), "orders", "test"))
	sent := message.NewMessage("1", []byte("body"))
	sent.Metadata = message.Metadata{"h": "v", mqwatermill.MetadataKey: "k", mqwatermill.MetadataTag: "t"}
	must(t, mqwatermill.NewPublisher(client).Publish("orders", sent))

	first, _ := receive("orders")
	must(t, first.Close())
	if _, err := first.Subscribe(t.Context(), "orders"); !errors.Is(err, mq.ErrClosed) {
		t.Errorf("Subscribe after Close: %v", err)
	}
	second, m := receive("orders")
	m.Nack()
	third, dead := receive(mq.DeadLetterTopic("orders", "test"))
	if !dead.Equals(sent) || !maps.Equal(m.Metadata, sent.Metadata) {
		t.Errorf("got %+v", dead)
	}
	must(t, errors.Join(second.Close(), third.Close()))
}

func TestMessageContextIsTheHandlers(t *testing.T) {
	type key string
	client := open(t, "mem://"+mq.NewID(), mq.WithMiddleware(func(next mq.Handler) mq.Handler {
		return mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
			return next.HandleMessage(context.WithValue(ctx, key("span"), "middleware's"), d)
		})
	}))
	defer func() { must(t, client.Close()) }()
	sub := mqwatermill.NewSubscriber(client, "test", mq.WithHandlerTimeout(time.Hour))
	defer func() { must(t, sub.Close()) }()
	messages, err := sub.Subscribe(context.WithValue(t.Context(), key("tenant"), "caller's"), "orders")
	must(t, err)
	must(t, mqwatermill.NewPublisher(client).Publish("orders", message.NewMessage("1", nil)))

	ctx := (<-messages).Context()
	if _, limited := ctx.Deadline(); !limited || ctx.Value(key("span")) != "middleware's" || ctx.Value(key("tenant")) != "caller's" {
		t.Errorf("got a deadline: %v, and the values %v and %v", limited, ctx.Value(key("span")), ctx.Value(key("tenant")))
	}
}
