package mq_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	"github.com/mq/mq"
	_ "github.com/mq/mq/mem"
)

// openExample opens a broker that no other example uses.
func openExample() *mq.Client {
	client, err := mq.Open(context.Background(), "mem://"+mq.NewID(), mq.WithLogger(slog.New(slog.DiscardHandler)))
	must(err)
	return client
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	ctx := context.Background()
	client, err := mq.Open(ctx, "mem://shop") // or nsq://, amqp://, rocketmq://
	must(err)
	defer func() { must(client.Close()) }()

	billed := make(chan string)
	_, err = client.Subscribe(ctx, "orders", "billing", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		billed <- string(d.Body)
		return nil
	}))
	must(err)

	_, err = client.Publish(ctx, "orders", mq.Message{Body: []byte("order 1")})
	must(err)
	fmt.Println(<-billed)
	// Output: order 1
}

func ExampleClient_PublishAsync() {
	ctx, client := context.Background(), openExample()
	defer func() { must(client.Close()) }()

	for i := range 1000 {
		client.PublishAsync(ctx, "clicks", mq.Message{Body: fmt.Append(nil, i)})
	}
	fmt.Println(client.Flush(ctx)) // reports any failure among them
	// Output: <nil>
}

func ExampleClient_PublishBatch() {
	ctx, client := context.Background(), openExample()
	defer func() { must(client.Close()) }()

	_, err := client.PublishBatch(ctx, "orders", []mq.Message{
		{Body: []byte("fine")},
		{Body: []byte("too far off"), Delay: 2 * mq.MaxDelay},
	})
	if batch, ok := errors.AsType[*mq.BatchError](err); ok {
		fmt.Println(batch.Errs[0], errors.Is(batch.Errs[1], mq.ErrInvalid))
	}
	// Output: <nil> true
}

func ExampleRetryAfter() {
	ctx, client := context.Background(), openExample()
	defer func() { must(client.Close()) }()

	paid := make(chan int)
	_, err := client.Subscribe(ctx, "payments", "gateway", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		if d.Attempts < 3 {
			return mq.RetryAfter(10*time.Millisecond, errors.New("gateway busy"))
		}
		paid <- d.Attempts
		return nil
	}))
	must(err)

	_, err = client.Publish(ctx, "payments", mq.Message{Body: []byte("12.50")})
	must(err)
	fmt.Println("paid on attempt", <-paid)
	// Output: paid on attempt 3
}

func ExampleClient_Redrive() {
	ctx, client := context.Background(), openExample()
	defer func() { must(client.Close()) }()

	seen := make(chan struct{})
	sub, err := client.Subscribe(ctx, "orders", "billing", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
		close(seen)
		return mq.Permanent(errors.New("unknown currency"))
	}))
	must(err)
	_, err = client.Publish(ctx, "orders", mq.Message{ID: "order-1"})
	must(err)
	<-seen
	must(sub.Shutdown(ctx))

	for d, err := range client.DeadLetters(ctx, "orders", "billing") {
		must(err)
		fmt.Printf("%s: %s\n", d.ID, d.DeadLetter.Error)
	}
	fmt.Println(client.Redrive(ctx, "orders", "billing"))
	// Output:
	// order-1: unknown currency
	// 1 <nil>
}

func ExampleWithOrdering() {
	ctx, client := context.Background(), openExample()
	defer func() { must(client.Close()) }()

	steps := make(chan string)
	_, err := client.Subscribe(ctx, "orders", "tracking", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		if string(d.Body) == "placed" && d.Attempts == 1 {
			return mq.RetryAfter(10*time.Millisecond, nil) // "paid" waits behind it
		}
		steps <- string(d.Body)
		return nil
	}), mq.WithOrdering())
	must(err)

	for _, step := range []string{"placed", "paid"} {
		_, err = client.Publish(ctx, "orders", mq.Message{Key: "order-1", Body: []byte(step)})
		must(err)
	}
	fmt.Println(<-steps, <-steps)
	// Output: placed paid
}

func ExampleWithBroadcast() {
	ctx, client := context.Background(), openExample()
	defer func() { must(client.Close()) }()

	evicted := make(chan string)
	for range 2 {
		_, err := client.Subscribe(ctx, "evictions", "caches", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
			evicted <- d.Key
			return nil
		}), mq.WithBroadcast())
		must(err)
	}

	_, err := client.Publish(ctx, "evictions", mq.Message{Key: "user-7"})
	must(err)
	fmt.Println(<-evicted, <-evicted)
	// Output: user-7 user-7
}

func ExampleWithTags() {
	ctx, client := context.Background(), openExample()
	defer func() { must(client.Close()) }()

	tags := make(chan string)
	_, err := client.Subscribe(ctx, "orders", "refunds", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		tags <- d.Tag
		return nil
	}), mq.WithTags("cancelled"))
	must(err)

	_, err = client.PublishBatch(ctx, "orders", []mq.Message{{Tag: "placed"}, {Tag: "cancelled"}})
	must(err)
	fmt.Println(<-tags)
	// Output: cancelled
}

func ExampleClient_TxProducer() {
	ctx, client := context.Background(), openExample()
	defer func() { must(client.Close()) }()

	shipped := make(chan string)
	_, err := client.Subscribe(ctx, "orders", "shipping", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		shipped <- string(d.Body)
		return nil
	}))
	must(err)

	// A real checker looks in the database; package mqsql has one.
	producer, err := client.TxProducer(ctx, "checkout", func(context.Context, *mq.Prepared) (mq.TxState, error) {
		return mq.TxUnknown, nil // never TxRollback while the work could still commit
	})
	must(err)

	_, err = producer.Send(ctx, "orders", mq.Message{Body: []byte("order 1")}, func(context.Context, string) error {
		fmt.Println("saving the order with the message's ID")
		return nil
	})
	must(err)
	fmt.Println("shipping", <-shipped)
	// Output:
	// saving the order with the message's ID
	// shipping order 1
}
