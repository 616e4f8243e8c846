package contender

import (
	"context"
	"net/url"
	"time"

	"github.com/nsqio/go-nsq"
)

// goNSQ shares one Producer, which pipelines the commands of all its callers.
type goNSQ struct {
	Config
	addr      string
	settings  *nsq.Config
	producer  *nsq.Producer
	results   chan *nsq.ProducerTransaction
	consumers []*nsq.Consumer
}

func openGoNSQ(cfg Config) (*goNSQ, error) {
	u, err := url.Parse(cfg.URL)
	if err != nil {
		return nil, err
	}
	s := nsq.NewConfig()
	s.MaxInFlight, s.MaxAttempts, s.WriteTimeout = cfg.InFlight, 0, 10*time.Second
	// The largest buffer and the shortest tick that a stock nsqd grants.
	s.OutputBufferSize, s.OutputBufferTimeout = 64<<10, 25*time.Millisecond
	if cfg.InFlight == 0 {
		s = nsq.NewConfig()
		s.MaxInFlight = max(cfg.Handlers, 1) // or all handlers but one would idle
	}
	if cfg.LowLatency {
		s.OutputBufferSize, s.OutputBufferTimeout = -1, 0
	}
	if s.TlsConfig, err = cfg.tlsConfig(); err != nil {
		return nil, err
	}
	s.TlsV1 = s.TlsConfig != nil

	c := &goNSQ{Config: cfg, addr: u.Host, settings: s, results: make(chan *nsq.ProducerTransaction, cfg.InFlight)}
	if c.producer, err = nsq.NewProducer(c.addr, s); err != nil {
		return nil, err
	}
	c.producer.SetLoggerLevel(nsq.LogLevelMax + 1)
	go func() {
		for t := range c.results {
			t.Args[0].(func(error))(t.Error)
		}
	}()
	return c, nil
}

func (c *goNSQ) Declare(ctx context.Context) error {
	for _, topic := range c.Topics {
		if err := c.nsqdAPI(ctx, "POST", "/topic/create?topic="+topic, nil); err != nil {
			return err
		}
		if err := c.nsqdAPI(ctx, "POST", "/channel/create?topic="+topic+"&channel="+group, nil); err != nil {
			return err
		}
	}
	return nil
}

func (c *goNSQ) Publish(_ context.Context, topic string, m Message) error {
	if m.Delay > 0 {
		return c.producer.DeferredPublish(topic, m.Delay, m.Body)
	}
	return c.producer.Publish(topic, m.Body)
}

func (c *goNSQ) PublishBatch(_ context.Context, topic string, batch []Message) error {
	bodies := make([][]byte, len(batch))
	for i, m := range batch {
		bodies[i] = m.Body
	}
	return c.producer.MultiPublish(topic, bodies)
}

func (c *goNSQ) PublishAsync(_ context.Context, topic string, m Message, done func(error)) {
	if err := c.producer.PublishAsync(topic, m.Body, c.results, done); err != nil {
		done(err)
	}
}

func (c *goNSQ) Subscribe(_ context.Context, h Handler) error {
	for _, topic := range c.Topics {
		consumer, err := nsq.NewConsumer(topic, group, c.settings)
		if err != nil {
			return err
		}
		consumer.SetLoggerLevel(nsq.LogLevelMax + 1)
		consumer.AddConcurrentHandlers(nsq.HandlerFunc(func(m *nsq.Message) error {
			if !h(m.Body) {
				m.RequeueWithoutBackoff(0)
			}
			return nil
		}), c.Handlers)
		c.consumers = append(c.consumers, consumer)
		if err := consumer.ConnectToNSQD(c.addr); err != nil {
			return err
		}
	}
	return nil
}

func (c *goNSQ) Close() error {
	c.producer.Stop()
	close(c.results)
	for _, consumer := range c.consumers {
		consumer.Stop()
	}
	for _, consumer := range c.consumers {
		<-consumer.StopChan
	}
	return nil
}
