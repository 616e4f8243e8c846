package contender

import (
	"bytes"
	"context"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"gocloud.dev/pubsub"
	"gocloud.dev/pubsub/mempubsub"
	"gocloud.dev/pubsub/rabbitpubsub"
)

// cdk is Go CDK, which batches sends and acks by itself.
type cdk struct {
	Config
	topics    map[string]*pubsub.Topic
	subscribe func(topic string) *pubsub.Subscription
	wrap      func(body []byte) *pubsub.Message
	hangUp    func() error
	stop      context.CancelFunc
}

func openRabbitPubSub(cfg Config) (*cdk, error) {
	rabbit, err := dialRabbit(cfg)
	if err != nil {
		return nil, err
	}
	c := &cdk{
		Config: cfg, topics: map[string]*pubsub.Topic{}, hangUp: rabbit.Close, stop: func() {},
		subscribe: func(topic string) *pubsub.Subscription {
			return rabbitpubsub.OpenSubscription(rabbit.conn, queueOf(topic), &rabbitpubsub.SubscriptionOptions{PrefetchCount: &cfg.InFlight})
		},
		wrap: func(body []byte) *pubsub.Message { return &pubsub.Message{Body: body, BeforeSend: persist} },
	}
	for _, topic := range cfg.Topics {
		c.topics[topic] = rabbitpubsub.OpenTopic(rabbit.conn, topic, nil)
	}
	return c, nil
}

func persist(as func(any) bool) error {
	var p *amqp.Publishing
	as(&p)
	p.DeliveryMode = amqp.Persistent
	return nil
}

func openMemPubSub(cfg Config) *cdk {
	c := &cdk{
		Config: cfg, topics: map[string]*pubsub.Topic{}, hangUp: func() error { return nil }, stop: func() {},
		wrap: func(body []byte) *pubsub.Message { return &pubsub.Message{Body: bytes.Clone(body)} },
	}
	c.subscribe = func(topic string) *pubsub.Subscription {
		return mempubsub.NewSubscription(c.topics[topic], time.Minute)
	}
	for _, topic := range cfg.Topics {
		c.topics[topic] = mempubsub.NewTopic()
	}
	return c
}

// Declare leaves RabbitMQ's topology to the loader, since Go CDK creates none.
func (c *cdk) Declare(context.Context) error { return nil }

func (c *cdk) Publish(ctx context.Context, topic string, m Message) error {
	return c.topics[topic].Send(ctx, c.wrap(m.Body))
}

func (c *cdk) Subscribe(ctx context.Context, h Handler) error {
	ctx, c.stop = context.WithCancel(ctx)
	for _, topic := range c.Topics {
		sub := c.subscribe(topic)
		for range c.Handlers {
			go func() {
				for m, err := sub.Receive(ctx); err == nil; m, err = sub.Receive(ctx) {
					if h(m.Body) {
						m.Ack()
					} else {
						m.Nack()
					}
				}
			}()
		}
	}
	return nil
}

func (c *cdk) Close() error {
	c.stop()
	return c.hangUp()
}
