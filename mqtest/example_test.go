package mqtest_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/mqtest"
)

func charge(_ context.Context, d *mq.Delivery) error {
	var order struct{ Paid bool }
	if err := json.Unmarshal(d.Body, &order); err != nil {
		return mq.Permanent(err)
	}
	if !order.Paid {
		return mq.Snooze(time.Minute)
	}
	return nil
}

func ExampleHandle() {
	for _, body := range []string{`{"paid":true}`, `{"paid":false}`, `{`} {
		d := mqtest.NewDelivery(mq.Message{Body: []byte(body)})
		response, err := mqtest.Handle(context.Background(), mq.HandlerFunc(charge), d)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(response.Action, response.Delay, response.Err)
	}
	// Output:
	// finish 0s <nil>
	// snooze 1m0s <nil>
	// reject 0s unexpected end of JSON input
}
