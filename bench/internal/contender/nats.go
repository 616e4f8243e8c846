package contender

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	millnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// natsGo is package jetstream on one connection, over streams with mq's storage and retention.
type natsGo struct {
	Config
	conn      *nats.Conn
	js        jetstream.JetStream
	pending   chan natsConfirm
	consumers []jetstream.ConsumeContext
}

type natsConfirm struct {
	jetstream.PubAckFuture
	done func(error)
}

func (e Endpoint) natsOptions() ([]nats.Option, error) {
	secure, err := e.tlsConfig()
	if secure == nil {
		return nil, err
	}
	return []nats.Option{nats.Secure(secure)}, err
}

func openNATSGo(cfg Config) (*natsGo, error) {
	options, err := cfg.natsOptions()
	if err != nil {
		return nil, err
	}
	c := &natsGo{Config: cfg, pending: make(chan natsConfirm, 4096)}
	if c.conn, err = nats.Connect(cfg.URL, options...); err != nil {
		return nil, err
	}
	go func() {
		for confirm := range c.pending {
			confirm.done(awaitConfirm(confirm))
		}
	}()
	c.js, err = jetstream.New(c.conn, jetstream.WithPublishAsyncMaxPending(1<<16))
	return c, err
}

func awaitConfirm(future jetstream.PubAckFuture) error {
	select {
	case <-future.Ok():
		return nil
	case err := <-future.Err():
		return err
	}
}

func (c *natsGo) Declare(ctx context.Context) error {
	for _, topic := range c.Topics {
		stream, err := c.js.CreateStream(ctx, jetstream.StreamConfig{Name: topic, Retention: jetstream.InterestPolicy})
		if err != nil {
			return err
		}
		if _, err := stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: group, MaxAckPending: -1}); err != nil {
			return err
		}
	}
	return nil
}

func (c *natsGo) Publish(ctx context.Context, topic string, m Message) error {
	_, err := c.js.Publish(ctx, topic, m.Body)
	return err
}

func (c *natsGo) PublishBatch(_ context.Context, topic string, batch []Message) (err error) {
	futures := make([]jetstream.PubAckFuture, len(batch))
	for i, m := range batch {
		if futures[i], err = c.js.PublishAsync(topic, m.Body); err != nil {
			return err
		}
	}
	for _, future := range futures {
		err = cmp.Or(err, awaitConfirm(future))
	}
	return err
}

func (c *natsGo) PublishAsync(_ context.Context, topic string, m Message, done func(error)) {
	if future, err := c.js.PublishAsync(topic, m.Body); err != nil {
		done(err)
	} else {
		c.pending <- natsConfirm{future, done}
	}
}

// Subscribe handles quick messages in Consume's own callback, which is fastest. Slow ones
// go to a pool, and slow jobs are fetched one at a time by whichever handler is free.
func (c *natsGo) Subscribe(ctx context.Context, h Handler) error {
	answer := func(m jetstream.Msg) {
		if h(m.Data()) {
			_ = m.Ack()
		} else {
			_ = m.Nak()
		}
	}
	for _, topic := range c.Topics {
		consumer, err := c.js.Consumer(ctx, topic, group)
		if err != nil {
			return err
		}
		if c.SlowJobs {
			for range c.Handlers {
				go c.takeJobs(consumer, answer)
			}
			continue
		}
		callback := answer
		if c.Pooled {
			work := make(chan jetstream.Msg)
			callback = func(m jetstream.Msg) { work <- m }
			for range c.Handlers {
				go func() {
					for m := range work {
						answer(m)
					}
				}()
			}
		}
		// The server cuts off a client for which it has 64 MB pending.
		running, err := consumer.Consume(callback, jetstream.PullMaxMessagesWithBytesLimit(cmp.Or(c.InFlight, jetstream.DefaultMaxMessages), 16<<20))
		if err != nil {
			return err
		}
		c.consumers = append(c.consumers, running)
	}
	return nil
}

func (c *natsGo) takeJobs(consumer jetstream.Consumer, answer func(jetstream.Msg)) {
	for !c.conn.IsClosed() {
		if m, err := consumer.Next(); err == nil {
			answer(m)
		}
	}
}

func (c *natsGo) Close() error {
	for _, running := range c.consumers {
		running.Stop()
	}
	close(c.pending)
	err := c.conn.Flush()
	c.conn.Close()
	return err
}

// natsMill is Watermill's JetStream adapter on the streams of [natsGo].
type natsMill struct {
	*mill
	declarer *natsGo
}

func openWatermillNATS(cfg Config) (*natsMill, error) {
	declarer, err := openNATSGo(cfg)
	if err != nil {
		return nil, err
	}
	options, _ := cfg.natsOptions()
	c := &natsMill{&mill{topics: cfg.Topics}, declarer}
	if c.publisher, err = millnats.NewPublisher(millnats.PublisherConfig{URL: cfg.URL, NatsOptions: options}, watermill.NopLogger{}); err != nil {
		return nil, err
	}
	// Its subscribers are push consumers, which share a queue group.
	c.subscriber, err = millnats.NewSubscriber(millnats.SubscriberConfig{
		URL: cfg.URL, NatsOptions: options, QueueGroupPrefix: "mill", SubscribersCount: max(cfg.Handlers, 1), CloseTimeout: time.Second,
		JetStream: millnats.JetStreamConfig{
			DurablePrefix: "mill", AckAsync: true,
			SubscribeOptions: []nats.SubOpt{nats.DeliverAll(), nats.ManualAck(), nats.MaxAckPending(cfg.InFlight)},
		},
	}, watermill.NopLogger{})
	return c, err
}

func (c *natsMill) Declare(ctx context.Context) error { return c.declarer.Declare(ctx) }

// Subscribe drops the group that kept the backlog, once Watermill's own keeps it.
func (c *natsMill) Subscribe(ctx context.Context, h Handler) error {
	err := c.mill.Subscribe(ctx, h)
	for _, topic := range c.topics {
		err = cmp.Or(err, c.declarer.js.DeleteConsumer(ctx, topic, group))
	}
	return err
}

func (c *natsMill) Close() error { return errors.Join(c.mill.Close(), c.declarer.Close()) }

func sweepNATS(ctx context.Context, cfg Config) error {
	c, err := openNATSGo(cfg)
	if err != nil {
		return err
	}
	var streams []string
	list := c.js.StreamNames(ctx)
	for name := range list.Name() {
		streams = append(streams, name)
	}
	for _, name := range streams {
		if strings.Contains(name, cfg.Name) {
			err = errors.Join(err, c.js.DeleteStream(ctx, name))
		}
	}
	return errors.Join(err, list.Err(), c.Close())
}
