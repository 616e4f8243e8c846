package recipes_test

import (
	"context"
	"fmt"
	"os"

	"github.com/mq/mq"
)

func storeLargeBodies(blobs *os.Root, limit int) mq.PublishMiddleware {
	return func(_ context.Context, _ string, msg *mq.Message) (func(error), error) {
		if len(msg.Body) <= limit {
			return nil, nil
		}
		name, body := mq.NewID(), msg.Body
		msg.Headers["blob"], msg.Body = name, nil
		return nil, blobs.WriteFile(name, body, 0o600)
	}
}

func loadLargeBodies(blobs *os.Root) mq.Middleware {
	return func(next mq.Handler) mq.Handler {
		return mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) (err error) {
			if name, stored := d.Headers["blob"]; stored {
				if d.Body, err = blobs.ReadFile(name); err != nil {
					return err
				}
				delete(d.Headers, "blob")
			}
			return next.HandleMessage(ctx, d)
		})
	}
}

func Example_largePayloads() {
	dir := must(os.MkdirTemp("", "blobs"))
	blobs, sizes := must(os.OpenRoot(dir)), make(chan int)
	client := must(mq.Open(ctx, "mem://"+mq.NewID(),
		mq.WithPublishMiddleware(storeLargeBodies(blobs, 256<<10)), mq.WithMiddleware(loadLargeBodies(blobs))))
	must(client.Subscribe(ctx, "scans", "archive", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		sizes <- len(d.Body)
		return nil
	})))
	must(client.Publish(ctx, "scans", mq.Message{Body: make([]byte, 20<<20)}))
	fmt.Println(<-sizes>>20, "MiB")
	check(client.Close())
	check(blobs.Close())
	check(os.RemoveAll(dir))
	// Output: 20 MiB
}
