// Service is the program of docs/tutorial.md: it bills orders, has a readiness probe,
// and finishes its work on SIGTERM.
//
//	MQ_URL=nsq://127.0.0.1:4150 go run ./examples/service
package main

import (
	"cmp"
	"context"
	"errors"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/mq/mq"
	_ "github.com/mq/mq/kafka"
	_ "github.com/mq/mq/mem"
	_ "github.com/mq/mq/nats"
	_ "github.com/mq/mq/nsq"
	_ "github.com/mq/mq/rabbit"
	_ "github.com/mq/mq/rocket"
)

type order struct {
	ID    string `json:"id"`
	Cents int    `json:"cents"`
	Card  string `json:"card"`
}

var orders = mq.Topic[order]{Name: cmp.Or(os.Getenv("TOPIC"), "orders")}

func bill(_ context.Context, o order, d *mq.Delivery) error {
	if o.Cents <= 0 {
		return mq.Permanent(errors.New("nothing to bill")) // a dead letter
	}
	if o.Card == "flaky" && d.Attempts == 1 {
		return errors.New("the bank did not answer") // REQ
	}
	log.Printf("billed %s on attempt %d", o.ID, d.Attempts)
	return nil // FIN
}

func ready(sub mq.Subscription) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if state := sub.State(); state != mq.StateRunning && state != mq.StateDegraded {
			http.Error(w, state.String(), http.StatusServiceUnavailable)
		}
	}
}

func run() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	client, err := mq.Open(ctx, cmp.Or(os.Getenv("MQ_URL"), "mem://shop"), mq.WithWaitForBroker())
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.Close()) }() // waits for the handlers

	sub, err := orders.Subscribe(ctx, client, "billing", bill, mq.WithHandlerTimeout(20*time.Second))
	if err != nil {
		return err
	}

	listener, err := net.Listen("tcp", cmp.Or(os.Getenv("LISTEN"), "127.0.0.1:8080"))
	if err != nil {
		return err
	}
	http.Handle("GET /ready", ready(sub))
	failed := make(chan error, 1)
	go func() { failed <- http.Serve(listener, nil) }()
	log.Printf("ready at http://%s/ready", listener.Addr())

	select {
	case <-ctx.Done():
		return nil
	case err := <-failed:
		return err
	}
}

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
	log.Print("stopped")
}
