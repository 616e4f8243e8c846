package mqotel_test

import (
	"context"
	"fmt"
	"log"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/mq/mq"
	"github.com/mq/mq/mqotel"
)

func ExampleInstrument() {
	traces := sdktrace.NewTracerProvider()
	ctx, checkout := traces.Tracer("shop").Start(context.Background(), "checkout")
	defer checkout.End()

	client, err := mq.Open(ctx, "mem://"+mq.NewID(), mqotel.Instrument(mqotel.WithTracerProvider(traces)))
	must(err)
	defer func() { must(client.Close()) }()

	handledIn := make(chan trace.TraceID)
	_, err = client.Subscribe(ctx, "orders", "billing", mq.HandlerFunc(func(ctx context.Context, _ *mq.Delivery) error {
		handledIn <- trace.SpanContextFromContext(ctx).TraceID()
		return nil
	}))
	must(err)

	_, err = client.Publish(ctx, "orders", mq.Message{})
	must(err)
	fmt.Println("same trace:", <-handledIn == checkout.SpanContext().TraceID())
	// Output: same trace: true
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
