package contender

import (
	"bytes"
	"context"
	"errors"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
)

// mill uses Watermill's Publisher and Subscriber directly, without the cost of its Router.
type mill struct {
	topics     []string
	publisher  message.Publisher
	subscriber message.Subscriber
	keepsBody  bool
}

func openWatermill(cfg Config) (*mill, error) {
	settings := amqp.NewDurablePubSubConfig(cfg.URL, queueOf)
	settings.Queue.Arguments = quorum
	settings.Publish.ConfirmDelivery = true
	settings.Publish.ChannelPoolSize = cfg.Publishers
	settings.Consume.Qos.PrefetchCount = cfg.InFlight
	secure, err := cfg.tlsConfig()
	if err != nil {
		return nil, err
	}
	settings.Connection.TLSConfig = secure

	c := &mill{topics: cfg.Topics}
	if c.publisher, err = amqp.NewPublisher(settings, watermill.NopLogger{}); err != nil {
		return nil, err
	}
	c.subscriber, err = amqp.NewSubscriber(settings, watermill.NopLogger{})
	return c, err
}

func openGoChannel(cfg Config, blocking bool) *mill {
	pubsub := gochannel.NewGoChannel(gochannel.Config{
		OutputChannelBuffer: int64(cfg.InFlight), BlockPublishUntilSubscriberAck: blocking,
	}, watermill.NopLogger{})
	return &mill{topics: cfg.Topics, publisher: pubsub, subscriber: pubsub, keepsBody: true}
}

// Declare has nothing to do, since Subscribe declares.
func (c *mill) Declare(context.Context) error { return nil }

func (c *mill) wrap(m Message) *message.Message {
	if c.keepsBody {
		m.Body = bytes.Clone(m.Body)
	}
	return message.NewMessage(watermill.NewUUID(), m.Body)
}

func (c *mill) Publish(_ context.Context, topic string, m Message) error {
	return c.publisher.Publish(topic, c.wrap(m))
}

func (c *mill) PublishBatch(_ context.Context, topic string, batch []Message) error {
	msgs := make([]*message.Message, len(batch))
	for i, m := range batch {
		msgs[i] = c.wrap(m)
	}
	return c.publisher.Publish(topic, msgs...)
}

// Subscribe needs one goroutine a topic: Watermill awaits each ack before its next message.
func (c *mill) Subscribe(ctx context.Context, h Handler) error {
	for _, topic := range c.topics {
		msgs, err := c.subscriber.Subscribe(ctx, topic)
		if err != nil {
			return err
		}
		go func() {
			for m := range msgs {
				if h(m.Payload) {
					m.Ack()
				} else {
					m.Nack()
				}
			}
		}()
	}
	return nil
}

func (c *mill) Close() error { return errors.Join(c.publisher.Close(), c.subscriber.Close()) }
