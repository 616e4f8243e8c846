// Transaction shows the four phases of a transactional send: prepare, the local
// work, commit or rollback, and the check-back that resolves what a producer left
// undecided.
//
//	go run ./examples/transaction
//	MQ_URL=rocketmq://127.0.0.1:9876 go run ./examples/transaction
//
// On a RocketMQ broker with default settings the check-back takes half a minute.
package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log"
	"os"
	"slices"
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

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	err := run(ctx, cmp.Or(os.Getenv("MQ_URL"), "mem://shop"), os.Stdout)
	cancel()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, url string, out io.Writer) (err error) {
	client, err := mq.Open(ctx, url)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.Close()) }()

	// Names of its own keep this run apart from earlier ones on a real broker.
	suffix := "-" + mq.NewID()[:8]
	c := &checkout{log: log.New(out, "", 0), client: client, topic: "orders" + suffix, group: "checkout" + suffix}

	delivered := make(chan string, 16)
	_, err = client.Subscribe(ctx, c.topic, "shipping", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		c.log.Printf("%s: delivered", d.Key)
		delivered <- d.Key
		return nil
	}))
	if err != nil {
		return err
	}
	if err := c.takeOrders(ctx); err != nil {
		return err
	}

	c.log.Print("a new producer starts, and sends nothing")
	if _, err := c.join(ctx); err != nil {
		return err
	}
	var shipped []string
	for !slices.Contains(shipped, "order-1") || !slices.Contains(shipped, "order-3") {
		select {
		case key := <-delivered:
			shipped = append(shipped, key)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	slices.Sort(shipped)
	c.log.Printf("outcome: shipped %v", shipped)
	return nil
}

type checkout struct {
	log          *log.Logger
	client       *mq.Client
	topic, group string

	// outcomes stands for the database: the result of the local work, by the token of its transaction.
	outcomes sync.Map
}

func (c *checkout) join(ctx context.Context) (mq.TxProducer, error) {
	return c.client.TxProducer(ctx, c.group, c.check, mq.WithCheckAfter(time.Second))
}

// takeOrders commits one order, rolls one back, and stops before deciding the third.
func (c *checkout) takeOrders(ctx context.Context) error {
	producer, err := c.join(ctx)
	if err != nil {
		return err
	}

	// Send is the usual way: phases 1 to 3 in one call.
	_, err = producer.Send(ctx, c.topic, mq.Message{Key: "order-1"}, func(ctx context.Context, _ string) error {
		c.log.Print("order-1: 1. prepared; 2. saved locally; 3. committing")
		c.outcomes.Store(mq.TxToken(ctx), mq.TxCommit)
		return nil
	})
	if err != nil {
		return err
	}

	tx, err := producer.Prepare(ctx, c.topic, mq.Message{Key: "order-2"})
	if err != nil {
		return err
	}
	c.log.Print("order-2: 1. prepared; 2. out of stock; 3. rolling back")
	c.outcomes.Store(mq.TxTokenOf(tx), mq.TxRollback)
	if err := tx.Rollback(ctx, "out of stock"); err != nil {
		return err
	}

	if tx, err = producer.Prepare(ctx, c.topic, mq.Message{Key: "order-3"}); err != nil {
		return err
	}
	c.log.Print("order-3: 1. prepared; 2. saved locally; the producer stops before phase 3")
	c.outcomes.Store(mq.TxTokenOf(tx), mq.TxCommit)
	return producer.Shutdown(ctx)
}

// check is phase 4. Finding no record does not prove a rollback, since the local
// work may be about to commit; package mqsql has a checker that settles that case.
func (c *checkout) check(_ context.Context, p *mq.Prepared) (mq.TxState, error) {
	record, _ := c.outcomes.Load(p.Token)
	outcome, found := record.(mq.TxState)
	if !found {
		return mq.TxUnknown, nil
	}
	c.log.Printf("%s: 4. checked back; the database says %v", p.Key, outcome)
	return outcome, nil
}
