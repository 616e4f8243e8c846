package mem_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/mq/mq"
)

// BenchmarkPublishToFinish is nearly all the core's own cost.
func BenchmarkPublishToFinish(b *testing.B) {
	for _, size := range []int{256, 256 << 10} {
		b.Run(fmt.Sprint(size, "B"), func(b *testing.B) {
			ctx, ahead := b.Context(), make(chan struct{}, 256)
			client, err := mq.Open(ctx, "mem://"+mq.NewID())
			if err != nil {
				b.Fatal(err)
			}
			defer func() { _ = client.Close() }()
			_, err = client.Subscribe(ctx, "t", "g", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
				<-ahead
				return nil
			}), mq.WithMaxInFlight(256))

			msg := mq.Message{Body: make([]byte, size)}
			b.ReportAllocs()
			for err == nil && b.Loop() {
				ahead <- struct{}{}
				_, err = client.Publish(ctx, "t", msg)
			}
			if err != nil {
				b.Fatal(err)
			}
		})
	}
}
