package recipes_test

import (
	"context"
	"fmt"

	"github.com/mq/mq"
)

func Example_priorities() {
	client, sent := open(), make(chan string)
	send := mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		if d.Topic == "mail.bulk" {
			<-mq.Draining(ctx) // a backlog that does not move
			return mq.Snooze(0)
		}
		sent <- string(d.Body)
		return nil
	})

	must(client.Subscribe(ctx, "mail.urgent", "sender", send, mq.WithConcurrency(12)))
	must(client.Subscribe(ctx, "mail.bulk", "sender", send, mq.WithConcurrency(4)))

	must(client.PublishBatch(ctx, "mail.bulk", make([]mq.Message, 1000)))
	must(client.Publish(ctx, "mail.urgent", mq.Message{Body: []byte("password reset")}))
	fmt.Println(<-sent)
	check(client.Close())
	// Output: password reset
}
