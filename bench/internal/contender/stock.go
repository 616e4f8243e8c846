package contender

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"net/url"
	"strings"
	"time"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

// queuesPerTopic is what mq creates.
const queuesPerTopic = 8

// stock is Apache's client for RocketMQ.
type stock struct {
	Config
	servers  primitive.NsResolver
	producer rocketmq.Producer
	tx       rocketmq.TransactionProducer
	started  []interface{ Shutdown() error }
}

// nameServers must be given to every part of the stock client, or it asks a
// host on the internet for them.
func (e Endpoint) nameServers() (primitive.NsResolver, error) {
	rlog.SetLogLevel("fatal")
	u, err := url.Parse(e.URL)
	if err != nil {
		return nil, err
	}
	return primitive.NewPassthroughResolver(strings.Split(u.Host, ",")), nil
}

func openStock(cfg Config) (c *stock, err error) {
	c = &stock{Config: cfg}
	if c.servers, err = cfg.nameServers(); err != nil || cfg.Publishers == 0 {
		return c, err
	}
	opts := []producer.Option{
		producer.WithNsResolver(c.servers), producer.WithInstanceName(rand.Text()), producer.WithGroupName(cfg.Name),
		producer.WithTls(cfg.CAFile != ""), producer.WithSendMsgTimeout(30 * time.Second),
		producer.WithCompressMsgBodyOverHowmuch(math.MaxInt32), // on loopback it only costs
		producer.WithQueueSelector(keyedOrNext{producer.NewHashQueueSelector(), producer.NewRoundRobinQueueSelector()}),
	}
	if cfg.Transactional {
		if c.tx, err = rocketmq.NewTransactionProducer(committer{}, opts...); err != nil {
			return nil, err
		}
		c.started = append(c.started, c.tx)
		return c, c.tx.Start()
	}
	if c.producer, err = rocketmq.NewProducer(opts...); err != nil {
		return nil, err
	}
	c.started = append(c.started, c.producer)
	return c, c.producer.Start()
}

// keyedOrNext places messages as mq does.
type keyedOrNext struct{ keyed, next producer.QueueSelector }

func (s keyedOrNext) Select(m *primitive.Message, queues []*primitive.MessageQueue, lastBroker string) *primitive.MessageQueue {
	if m.GetShardingKey() != "" {
		return s.keyed.Select(m, queues, lastBroker)
	}
	return s.next.Select(m, queues, lastBroker)
}

type committer struct{}

func (committer) ExecuteLocalTransaction(*primitive.Message) primitive.LocalTransactionState {
	return primitive.CommitMessageState
}

func (committer) CheckLocalTransaction(*primitive.MessageExt) primitive.LocalTransactionState {
	return primitive.CommitMessageState
}

// Declare has mq create the topics, so that both have the same queues.
func (c *stock) Declare(ctx context.Context) error {
	creator, err := openMQ(ctx, Config{Endpoint: c.Endpoint, Topics: c.Topics})
	if err != nil {
		return err
	}
	return errors.Join(creator.Declare(ctx), creator.Close())
}

func (m Message) stock(topic string) *primitive.Message {
	out := primitive.NewMessage(topic, m.Body)
	if m.Key != "" {
		out.WithShardingKey(m.Key).WithKeys([]string{m.Key})
	}
	if m.Delay > 0 {
		out.WithDelayTimestamp(time.Now().Add(m.Delay))
	}
	return out
}

// stored catches the failures that the stock client returns with a nil error.
func stored(result *primitive.SendResult, err error) error {
	if err == nil && result.Status != primitive.SendOK {
		return fmt.Errorf("not stored: %v", result)
	}
	return err
}

// routed repeats a send that found a topic's queues before the stock client had
// stored their broker's address, as its first concurrent sends can.
func routed(send func() error) error {
	err := send()
	for try := 0; try < 100 && err != nil && strings.Contains(err.Error(), "route info not found"); try++ {
		time.Sleep(time.Millisecond)
		err = send()
	}
	return err
}

func (c *stock) Publish(ctx context.Context, topic string, m Message) error {
	if !c.Transactional {
		return routed(func() error { return stored(c.producer.SendSync(ctx, m.stock(topic))) })
	}
	return routed(func() error {
		result, err := c.tx.SendMessageInTransaction(ctx, m.stock(topic))
		if err != nil {
			return err
		}
		return stored(result.SendResult, nil)
	})
}

func (c *stock) PublishBatch(ctx context.Context, topic string, batch []Message) error {
	msgs := make([]*primitive.Message, len(batch))
	for i, m := range batch {
		msgs[i] = m.stock(topic)
	}
	return routed(func() error { return stored(c.producer.SendSync(ctx, msgs...)) })
}

func (c *stock) PublishAsync(ctx context.Context, topic string, m Message, done func(error)) {
	err := c.producer.SendAsync(ctx, func(_ context.Context, result *primitive.SendResult, err error) {
		done(stored(result, err))
	}, m.stock(topic))
	if err != nil {
		done(err)
	}
}

func (c *stock) Subscribe(_ context.Context, h Handler) error {
	opts := []consumer.Option{
		consumer.WithNsResolver(c.servers), consumer.WithInstance(rand.Text()), consumer.WithGroupName(c.Name),
		consumer.WithTls(c.CAFile != ""), consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset),
		consumer.WithConsumeGoroutineNums(c.Handlers), consumer.WithConsumeMessageBatchMaxSize(32),
		consumer.WithConsumeConcurrentlyMaxSpan(math.MaxUint16),
	}
	if c.SlowJobs {
		opts = append(opts, consumer.WithConsumeMessageBatchMaxSize(1))
	}
	if c.InFlight > 0 {
		// The limit for a topic, divided by the queues of all topics, replaces that for a queue.
		opts = append(opts, consumer.WithPullThresholdForQueue(int64(c.InFlight/queuesPerTopic)),
			consumer.WithPullThresholdForTopic(c.InFlight*len(c.Topics)))
	}
	push, err := rocketmq.NewPushConsumer(opts...)
	if err != nil {
		return err
	}
	for _, topic := range c.Topics {
		err := push.Subscribe(topic, consumer.MessageSelector{}, func(_ context.Context, batch ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
			result := consumer.ConsumeSuccess
			for _, m := range batch {
				if !h(m.Body) {
					result = consumer.ConsumeRetryLater
				}
			}
			return result, nil
		})
		if err != nil {
			return err
		}
	}
	c.started = append(c.started, push)
	return push.Start()
}

func (c *stock) Close() (err error) {
	for _, part := range c.started {
		err = errors.Join(err, part.Shutdown())
	}
	return err
}
