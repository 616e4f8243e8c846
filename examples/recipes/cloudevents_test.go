package recipes_test

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/mq/mq"
)

type event struct {
	SpecVersion string          `json:"specversion"`
	ID          string          `json:"id"`
	Source      string          `json:"source"`
	Type        string          `json:"type"`
	Subject     string          `json:"subject,omitempty"`
	Data        json.RawMessage `json:"data,omitempty"`
}

var events = mq.Topic[event]{Name: "events"}

func publishEvent(ctx context.Context, p mq.Producer, e event) (id string, err error) {
	msg, err := events.Encode(e)
	if err != nil {
		return "", err
	}
	msg.ID, msg.Key, msg.Tag = e.Source+" "+e.ID, e.Subject, e.Type
	msg.Headers = map[string]string{"content-type": "application/cloudevents+json"}
	return p.Publish(ctx, events.Name, msg)
}

func Example_cloudEvents() {
	client, got := open(), make(chan event)
	must(events.Subscribe(ctx, client, "shipping", func(_ context.Context, e event, _ *mq.Delivery) error {
		got <- e
		return nil
	}, mq.WithTags("com.example.order.paid")))
	for _, kind := range []string{"com.example.order.placed", "com.example.order.paid"} {
		must(publishEvent(ctx, client, event{"1.0", mq.NewID(), "/shop", kind, "order-1", json.RawMessage(`{"cents":500}`)}))
	}
	e := <-got
	fmt.Println(e.Type, e.Subject, string(e.Data))
	check(client.Close())
	// Output: com.example.order.paid order-1 {"cents":500}
}
