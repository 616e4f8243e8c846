package mq_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/mq/mq"
)

func ExampleTopic() {
	ctx, client := context.Background(), openExample()
	defer func() { must(client.Close()) }()

	type Order struct {
		Item  string
		Cents int
	}
	orders := mq.Topic[Order]{Name: "orders"}

	billed := make(chan Order)
	_, err := orders.Subscribe(ctx, client, "billing", func(_ context.Context, order Order, _ *mq.Delivery) error {
		billed <- order
		return nil
	})
	must(err)

	_, err = orders.Publish(ctx, client, Order{Item: "tea", Cents: 350})
	must(err)
	fmt.Printf("%+v\n", <-billed)
	// Output: {Item:tea Cents:350}
}

func ExampleClient_SubscribeBatch() {
	ctx, client := context.Background(), openExample()
	defer func() { must(client.Close()) }()

	inserted := make(chan []string)
	_, err := client.SubscribeBatch(ctx, "clicks", "warehouse", func(_ context.Context, batch *mq.Batch) error {
		var rows []string
		for _, d := range batch.Deliveries {
			if d.Key == "" {
				batch.SetResult(d, mq.Permanent(errors.New("no page")))
				continue
			}
			rows = append(rows, d.Key)
		}
		inserted <- rows
		return nil // for all the others
	}, mq.WithBatchSize(3), mq.WithBatchWait(time.Minute))
	must(err)

	_, err = client.PublishBatch(ctx, "clicks", []mq.Message{{Key: "/home"}, {}, {Key: "/cart"}})
	must(err)
	fmt.Println(<-inserted)
	// Output: [/home /cart]
}

func ExampleClient_Request() {
	client := openExample()
	defer func() { must(client.Close()) }()
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()

	_, err := client.Respond(ctx, "prices", "catalogue", func(_ context.Context, request *mq.Delivery) (mq.Message, error) {
		if request.Key != "tea" {
			return mq.Message{}, fmt.Errorf("we sell no %s", request.Key)
		}
		return mq.Message{Body: []byte("3.50")}, nil
	})
	must(err)

	reply, err := client.Request(ctx, "prices", mq.Message{Key: "tea"})
	must(err)
	fmt.Println(string(reply.Body))

	_, err = client.Request(ctx, "prices", mq.Message{Key: "coffee"})
	if failure, ok := errors.AsType[*mq.ResponderError](err); ok {
		fmt.Println(failure.Text)
	}
	// Output:
	// 3.50
	// we sell no coffee
}

func ExampleWithMiddleware() {
	ctx, logged := context.Background(), make(chan string)
	logging := func(next mq.Handler) mq.Handler {
		return mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
			err := next.HandleMessage(ctx, d)
			logged <- fmt.Sprintf("%s: %v", d.ID, mq.ResponseTo(err).Action)
			return err
		})
	}
	client, err := mq.Open(ctx, "mem://"+mq.NewID(), mq.WithMiddleware(logging))
	must(err)
	defer func() { must(client.Close()) }()

	_, err = client.Subscribe(ctx, "orders", "billing", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
		return mq.Snooze(time.Hour)
	}))
	must(err)
	_, err = client.Publish(ctx, "orders", mq.Message{ID: "order-1"})
	must(err)
	fmt.Println(<-logged)
	// Output: order-1: snooze
}

func ExampleWithPublishMiddleware() {
	ctx := context.Background()
	stamp := func(_ context.Context, topic string, msg *mq.Message) (func(error), error) {
		if !strings.HasPrefix(topic, "shop.") {
			return nil, fmt.Errorf("%s is not one of the shop's topics", topic)
		}
		msg.Headers["sender"] = "checkout"
		return func(err error) { fmt.Println("confirmed:", err == nil) }, nil
	}
	client, err := mq.Open(ctx, "mem://"+mq.NewID(), mq.WithPublishMiddleware(stamp))
	must(err)
	defer func() { must(client.Close()) }()

	_, err = client.Publish(ctx, "shop.orders", mq.Message{})
	must(err)
	_, err = client.Publish(ctx, "payroll", mq.Message{})
	fmt.Println(err)
	// Output:
	// confirmed: true
	// payroll is not one of the shop's topics
}

func ExampleWithHooks() {
	ctx, alerts := context.Background(), make(chan string, 1)
	client, err := mq.Open(ctx, "mem://"+mq.NewID(), mq.WithLogger(slog.New(slog.DiscardHandler)), mq.WithHooks(mq.Hooks{
		Responded: func(d *mq.Delivery, r mq.Response) {
			if r.Action == mq.ActionReject {
				alerts <- fmt.Sprintf("dead letter in %s: %v", d.Group, r.Err)
			}
		},
	}))
	must(err)
	defer func() { must(client.Close()) }()

	_, err = client.Subscribe(ctx, "orders", "billing", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
		return errors.New("card declined")
	}), mq.WithMaxAttempts(1))
	must(err)
	_, err = client.Publish(ctx, "orders", mq.Message{})
	must(err)
	fmt.Println(<-alerts)
	// Output: dead letter in billing: card declined
}
