package contender

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"time"

	"github.com/mq/mq"
	_ "github.com/mq/mq/kafka"
	_ "github.com/mq/mq/mem"
	_ "github.com/mq/mq/nats"
	_ "github.com/mq/mq/nsq"
	_ "github.com/mq/mq/rabbit"
	_ "github.com/mq/mq/rocket"
)

var (
	errRetry    = errors.New("failed on purpose")
	errRejected = mq.Permanent(errors.New("rejected on purpose"))
)

// ours is mq through its public API, with nothing traded for speed.
type ours struct {
	Config
	client *mq.Client
	tx     mq.TxProducer
}

func openMQ(ctx context.Context, cfg Config) (*ours, error) {
	secure, err := cfg.tlsConfig()
	if err != nil {
		return nil, err
	}
	var opts []mq.Option
	if secure != nil {
		opts = append(opts, mq.WithTLS(secure))
	}
	if cfg.Quiet {
		// Each line is still formatted, as it would be for a user.
		opts = append(opts, mq.WithLogger(slog.New(slog.NewTextHandler(io.Discard, nil))))
	}
	if cfg.Dial != nil {
		opts = append(opts, mq.WithDialer(cfg.Dial))
	}
	c := &ours{Config: cfg}
	if c.client, err = mq.Open(ctx, cfg.URL, opts...); err == nil && cfg.Transactional {
		c.tx, err = c.client.TxProducer(ctx, cfg.Name, func(context.Context, *mq.Prepared) (mq.TxState, error) {
			return mq.TxUnknown, nil
		})
	}
	return c, err
}

func (c *ours) Declare(ctx context.Context) error {
	if c.Broadcast {
		return nil
	}
	for _, topic := range c.Topics {
		if err := c.client.EnsureGroup(ctx, topic, group); err != nil {
			return err
		}
	}
	return nil
}

func (m Message) ours() mq.Message { return mq.Message{Key: m.Key, Body: m.Body, Delay: m.Delay} }

func (c *ours) Publish(ctx context.Context, topic string, m Message) (err error) {
	switch {
	case c.Transactional:
		_, err = c.tx.Send(ctx, topic, m.ours(), func(context.Context, string) error { return nil })
	case c.Requests:
		_, err = c.client.Request(ctx, topic, m.ours())
	default:
		_, err = c.client.Publish(ctx, topic, m.ours())
	}
	return err
}

func allOurs(batch []Message) []mq.Message {
	msgs := make([]mq.Message, len(batch))
	for i, m := range batch {
		msgs[i] = m.ours()
	}
	return msgs
}

func (c *ours) PublishBatch(ctx context.Context, topic string, batch []Message) error {
	_, err := c.client.PublishBatch(ctx, topic, allOurs(batch))
	return err
}

func (c *ours) PublishAsync(ctx context.Context, topic string, m Message, done func(error)) {
	c.client.PublishAsync(ctx, topic, m.ours()).OnDone(done)
}

func (c *ours) Subscribe(ctx context.Context, h Handler) error {
	handle := mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		switch {
		case c.DeadLetter && d.DeadLetter == nil:
			return errRejected
		case !h(d.Body):
			return errRetry
		}
		return nil
	})
	opts := []mq.SubscribeOption{
		mq.WithConcurrency(c.Handlers), mq.WithRetryDelay(func(int) time.Duration { return 0 }),
	}
	if c.InFlight > 0 {
		opts = append(opts, mq.WithMaxInFlight(c.InFlight))
	}
	if c.Ordered {
		opts = append(opts, mq.WithOrdering())
	}
	if c.Broadcast {
		opts = append(opts, mq.WithBroadcast())
	}
	if c.Requests {
		_, err := c.client.Respond(ctx, c.Topics[0], group, func(ctx context.Context, d *mq.Delivery) (mq.Message, error) {
			return mq.Message{Body: d.Body}, handle(ctx, d)
		}, opts...)
		return err
	}
	for _, topic := range c.Topics {
		if c.DeadLetter {
			if _, err := c.client.Subscribe(ctx, mq.DeadLetterTopic(topic, group), group, handle, opts...); err != nil {
				return err
			}
		}
		if _, err := c.client.Subscribe(ctx, topic, group, handle, opts...); err != nil {
			return err
		}
	}
	return nil
}

func (c *ours) Close() error { return c.client.Close() }
