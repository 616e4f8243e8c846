package contender

import (
	"context"
	"errors"

	amqp "github.com/rabbitmq/amqp091-go"
)

var errNacked = errors.New("the broker did not confirm the message")

// quorum makes every peer's queue as durable as mq's.
var quorum = amqp.Table{"x-queue-type": "quorum"}

func queueOf(topic string) string { return topic + ":" + group }

// rabbitConn is a connection, and the topology that all the RabbitMQ peers
// share: a fanout exchange for each topic, with one queue.
type rabbitConn struct {
	Config
	conn *amqp.Connection
}

func dialRabbit(cfg Config) (rabbitConn, error) {
	secure, err := cfg.tlsConfig()
	if err != nil {
		return rabbitConn{}, err
	}
	conn, err := amqp.DialTLS(cfg.URL, secure)
	return rabbitConn{cfg, conn}, err
}

func (c rabbitConn) Declare(context.Context) error {
	ch, err := c.conn.Channel()
	if err != nil {
		return err
	}
	for _, topic := range c.Topics {
		if _, err := ch.QueueDeclare(queueOf(topic), true, false, false, false, quorum); err != nil {
			return err
		}
		if err := errors.Join(
			ch.ExchangeDeclare(topic, amqp.ExchangeFanout, true, false, false, false, nil),
			ch.QueueBind(queueOf(topic), "", topic, false, nil)); err != nil {
			return err
		}
	}
	return ch.Close()
}

func (c rabbitConn) Close() error { return c.conn.Close() }

// plainAMQP is amqp091-go as its examples use it: a confirm awaited for each
// message, and an ack for each from a pool of handlers. An ack that fails here
// or in tunedAMQP shows as messages that never arrive.
type plainAMQP struct {
	rabbitConn
	out *amqp.Channel
}

func openAMQP(cfg Config) (c *plainAMQP, err error) {
	c = new(plainAMQP)
	if c.rabbitConn, err = dialRabbit(cfg); err != nil || cfg.Publishers == 0 {
		return c, err
	}
	if c.out, err = c.conn.Channel(); err != nil {
		return nil, err
	}
	return c, c.out.Confirm(false)
}

func (c *plainAMQP) send(topic string, m Message) (*amqp.DeferredConfirmation, error) {
	return c.out.PublishWithDeferredConfirm(topic, "", false, false, amqp.Publishing{DeliveryMode: amqp.Persistent, Body: m.Body})
}

func await(confirm *amqp.DeferredConfirmation, err error) error {
	if err == nil && !confirm.Wait() {
		return errNacked
	}
	return err
}

func (c *plainAMQP) Publish(_ context.Context, topic string, m Message) error {
	return await(c.send(topic, m))
}

// consume gives each topic a channel, and so many goroutines that run loop.
func (c *plainAMQP) consume(goroutines int, loop func(*amqp.Channel, <-chan amqp.Delivery)) error {
	for _, topic := range c.Topics {
		ch, err := c.conn.Channel()
		if err != nil {
			return err
		}
		if err := ch.Qos(c.InFlight, 0, false); err != nil {
			return err
		}
		deliveries, err := ch.Consume(queueOf(topic), "", false, false, false, false, nil)
		if err != nil {
			return err
		}
		for range goroutines {
			go loop(ch, deliveries)
		}
	}
	return nil
}

func (c *plainAMQP) Subscribe(_ context.Context, h Handler) error {
	return c.consume(c.Handlers, func(_ *amqp.Channel, deliveries <-chan amqp.Delivery) {
		for d := range deliveries {
			if h(d.Body) {
				_ = d.Ack(false)
			} else {
				_ = d.Nack(false, true)
			}
		}
	})
}

// tunedAMQP is a loop written for speed alone. It awaits confirms only after it
// has written all it has, and one goroutine handles and acks many at a time.
type tunedAMQP struct {
	*plainAMQP
	pipeline chan func()
}

func openTunedAMQP(cfg Config) (*tunedAMQP, error) {
	plain, err := openAMQP(cfg)
	if err != nil {
		return nil, err
	}
	c := &tunedAMQP{plain, make(chan func(), cfg.InFlight)}
	go func() {
		for finish := range c.pipeline {
			finish()
		}
	}()
	return c, nil
}

func (c *tunedAMQP) PublishBatch(_ context.Context, topic string, batch []Message) (err error) {
	confirms := make([]*amqp.DeferredConfirmation, len(batch))
	for i, m := range batch {
		if confirms[i], err = c.send(topic, m); err != nil {
			return err
		}
	}
	for _, confirm := range confirms {
		err = await(confirm, err)
	}
	return err
}

func (c *tunedAMQP) PublishAsync(_ context.Context, topic string, m Message, done func(error)) {
	confirm, err := c.send(topic, m)
	c.pipeline <- func() { done(await(confirm, err)) }
}

func (c *tunedAMQP) Subscribe(_ context.Context, h Handler) error {
	return c.consume(1, func(ch *amqp.Channel, deliveries <-chan amqp.Delivery) {
		var handled, acked uint64
		for d := range deliveries {
			if !h(d.Body) {
				_ = d.Nack(false, true)
			} else if handled = d.DeliveryTag; handled-acked >= uint64(c.InFlight/4) {
				_, acked = ch.Ack(handled, true), handled
			}
		}
	})
}

func (c *tunedAMQP) Close() error {
	close(c.pipeline)
	return c.plainAMQP.Close()
}
