// Orders is a small shop on mq: orders are placed, a flaky payment is retried, a
// poison message is dead-lettered, and an unpaid order is cancelled by a delayed
// message.
//
//	go run ./examples/orders
//	MQ_URL=nsq://127.0.0.1:4150 go run ./examples/orders
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/mq/mq"
	_ "github.com/mq/mq/kafka"
	_ "github.com/mq/mq/mem"
	_ "github.com/mq/mq/nats"
	_ "github.com/mq/mq/nsq"
	_ "github.com/mq/mq/rabbit"
	_ "github.com/mq/mq/rocket"
)

const timeToPay = 3 * time.Second

type order struct {
	ID   string `json:"id"`
	Card string `json:"card"` // "good", "flaky" or "none"
}

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	err := run(ctx, cmp.Or(os.Getenv("MQ_URL"), "mem://shop"), os.Stdout)
	cancel()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, url string, out io.Writer) (err error) {
	// The shop prints what happens itself, so the library's log is left out.
	client, err := mq.Open(ctx, url, mq.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.Close()) }()

	// Topics of its own keep this run apart from earlier ones on a real broker.
	suffix := "-" + mq.NewID()[:8]
	orders, deadlines := "orders"+suffix, "deadlines"+suffix
	s := &shop{log: log.New(out, "", 0), status: map[string]string{}, settled: make(chan struct{}, 16)}
	s.log.Printf("connected to %s", client.Capabilities().Broker)

	soon := mq.WithRetryDelay(func(attempts int) time.Duration { return time.Duration(attempts) * 100 * time.Millisecond })
	if _, err := client.Subscribe(ctx, orders, "payments", mq.HandlerFunc(s.charge), soon); err != nil {
		return err
	}
	if _, err := client.Subscribe(ctx, deadlines, "expiry", mq.HandlerFunc(s.cancelIfUnpaid)); err != nil {
		return err
	}
	if _, err := client.Subscribe(ctx, mq.DeadLetterTopic(orders, "payments"), "support", mq.HandlerFunc(s.review)); err != nil {
		return err
	}

	placed := []order{{"order-1", "good"}, {"order-2", "flaky"}, {"order-3", "none"}}
	for _, o := range placed {
		body, err := json.Marshal(o)
		if err != nil {
			return err
		}
		s.log.Printf("%s: placed", o.ID)
		if _, err := client.Publish(ctx, orders, mq.Message{Key: o.ID, Body: body}); err != nil {
			return err
		}
		if _, err := client.Publish(ctx, deadlines, mq.Message{Key: o.ID, Delay: timeToPay}); err != nil {
			return err
		}
	}
	if _, err := client.Publish(ctx, orders, mq.Message{Key: "order-4", Body: []byte("<order/>")}); err != nil {
		return err
	}

	for range len(placed) + 1 {
		select {
		case <-s.settled:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	s.log.Printf("outcome: %s", s.summary())
	return nil
}

type shop struct {
	log     *log.Logger
	settled chan struct{} // one for each order that reaches its end

	mu     sync.Mutex
	status map[string]string
}

func (s *shop) charge(_ context.Context, d *mq.Delivery) error {
	var o order
	if err := json.Unmarshal(d.Body, &o); err != nil {
		return mq.Permanent(fmt.Errorf("not an order: %w", err)) // no retry would help
	}
	switch {
	case o.Card == "none":
		s.log.Printf("%s: no card; waiting for the customer", o.ID)
	case o.Card == "flaky" && d.Attempts < 3:
		s.log.Printf("%s: payment failed on attempt %d; retrying", o.ID, d.Attempts)
		return errors.New("gateway timeout") // REQ
	default:
		s.settle(o.ID, "paid", fmt.Sprintf("on attempt %d", d.Attempts))
	}
	return nil // FIN
}

func (s *shop) cancelIfUnpaid(_ context.Context, d *mq.Delivery) error {
	s.settle(d.Key, "cancelled", fmt.Sprintf("after %v unpaid", timeToPay))
	return nil
}

func (s *shop) review(_ context.Context, d *mq.Delivery) error {
	s.settle(d.Key, "dead-lettered", "("+d.DeadLetter.Error+")")
	return nil
}

// settle ignores an order that has its status already, so a duplicate does no harm.
func (s *shop) settle(id, status, detail string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.status[id] == "" {
		s.status[id] = status
		s.log.Printf("%s: %s %s", id, status, detail)
		s.settled <- struct{}{}
	}
}

func (s *shop) summary() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	count := map[string]int{}
	for _, status := range s.status {
		count[status]++
	}
	return fmt.Sprintf("%d paid, %d cancelled, %d dead-lettered", count["paid"], count["cancelled"], count["dead-lettered"])
}
