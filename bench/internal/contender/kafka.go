package contender

import (
	"cmp"
	"context"
	"errors"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	millkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// franzGo is package kgo with mq's durability, no linger and no compression.
type franzGo struct {
	Config
	hosts      []string
	partitions int
	options    []kgo.Opt
	producer   *kgo.Client
	consumer   *kgo.Client
	stop       context.CancelFunc
	polling    sync.WaitGroup
}

func openFranzGo(cfg Config) (*franzGo, error) {
	hosts, rawQuery, _ := strings.Cut(strings.TrimPrefix(cfg.URL, "kafka://"), "?")
	query, err := url.ParseQuery(rawQuery)
	partitions, numberErr := strconv.Atoi(cmp.Or(query.Get("partitions"), "8"))
	secure, tlsErr := cfg.tlsConfig()
	if err := cmp.Or(err, numberErr, tlsErr); err != nil {
		return nil, err
	}
	c := &franzGo{Config: cfg, hosts: strings.Split(hosts, ","), partitions: partitions}
	c.options = []kgo.Opt{kgo.SeedBrokers(c.hosts...), kgo.MetadataMinAge(100 * time.Millisecond), kgo.DialTLSConfig(secure)}
	producing := []kgo.Opt{
		kgo.ProducerLinger(0), kgo.ProducerBatchCompression(kgo.NoCompression()),
		kgo.UnknownTopicRetries(-1), // a hundred new topics take a while
	}
	if cfg.SlowJobs {
		producing = append(producing, kgo.RecordPartitioner(kgo.RoundRobinPartitioner()))
	}
	c.producer, err = kgo.NewClient(slices.Concat(c.options, producing)...)
	return c, err
}

func (c *franzGo) Declare(ctx context.Context) error {
	ask := kmsg.NewPtrCreateTopicsRequest()
	for _, topic := range c.Topics {
		ask.Topics = append(ask.Topics, kmsg.CreateTopicsRequestTopic{Topic: topic, NumPartitions: int32(c.partitions), ReplicationFactor: -1})
	}
	answer, err := ask.RequestWith(ctx, c.producer)
	if err != nil {
		return err
	}
	for _, topic := range answer.Topics {
		err = cmp.Or(err, kerr.ErrorForCode(topic.ErrorCode))
	}
	return err
}

func franzRecord(topic string, m Message) *kgo.Record {
	record := &kgo.Record{Topic: topic, Value: m.Body}
	if m.Key != "" {
		record.Key = []byte(m.Key)
	}
	return record
}

func (c *franzGo) Publish(ctx context.Context, topic string, m Message) error {
	return c.producer.ProduceSync(context.WithoutCancel(ctx), franzRecord(topic, m)).FirstErr()
}

func (c *franzGo) PublishBatch(ctx context.Context, topic string, batch []Message) error {
	records := make([]*kgo.Record, len(batch))
	for i, m := range batch {
		records[i] = franzRecord(topic, m)
	}
	return c.producer.ProduceSync(context.WithoutCancel(ctx), records...).FirstErr()
}

func (c *franzGo) PublishAsync(ctx context.Context, topic string, m Message, done func(error)) {
	c.producer.Produce(context.WithoutCancel(ctx), franzRecord(topic, m), func(_ *kgo.Record, err error) { done(err) })
}

// Subscribe handles quick messages in the polling loop, which is fastest, and others in a pool.
// An offset is committed only when all that one poll returned has been handled.
func (c *franzGo) Subscribe(ctx context.Context, h Handler) (err error) {
	c.consumer, err = kgo.NewClient(append(c.options, kgo.ConsumerGroup(c.Name), kgo.ConsumeTopics(c.Topics...),
		kgo.HeartbeatInterval(500*time.Millisecond), kgo.FetchMaxWait(500*time.Millisecond),
		kgo.FetchMaxBytes(2<<20))...) // or a whole backlog would be fetched before the timing starts
	if err != nil {
		return err
	}
	ctx, c.stop = context.WithCancel(context.WithoutCancel(ctx))
	handle := func(record *kgo.Record) {
		for !h(record.Value) {
			continue
		}
	}
	var handling sync.WaitGroup
	work, take, most := make(chan *kgo.Record, max(c.InFlight, 1)), handle, 0
	if c.SlowJobs {
		most = c.Handlers
	}
	if c.Pooled || c.SlowJobs {
		take = func(record *kgo.Record) { handling.Add(1); work <- record }
		for range c.Handlers {
			go func() {
				for record := range work {
					handle(record)
					handling.Done()
				}
			}()
		}
	}
	c.polling.Go(func() {
		defer close(work)
		for ctx.Err() == nil {
			c.consumer.PollRecords(ctx, most).EachRecord(take)
			handling.Wait()
		}
	})
	return nil
}

func (c *franzGo) Close() (err error) {
	if c.producer.Close(); c.consumer != nil {
		c.stop()
		c.polling.Wait()
		err = c.consumer.CommitUncommittedOffsets(context.Background())
		c.consumer.Close()
	}
	if errors.Is(err, kerr.RebalanceInProgress) || errors.Is(err, kerr.IllegalGeneration) { // its peers are leaving too
		return nil
	}
	return err
}

// kafkaMill is Watermill's Kafka adapter, which is on Sarama, on the topics of [franzGo].
type kafkaMill struct {
	*mill
	declarer *franzGo
}

func openWatermillKafka(cfg Config) (*kafkaMill, error) {
	declarer, err := openFranzGo(cfg)
	if err != nil {
		return nil, err
	}
	c := &kafkaMill{&mill{topics: cfg.Topics}, declarer}
	publishing, subscribing := millkafka.DefaultSaramaSyncPublisherConfig(), millkafka.DefaultSaramaSubscriberConfig()
	publishing.Producer.RequiredAcks, subscribing.Consumer.Offsets.Initial = sarama.WaitForAll, sarama.OffsetOldest
	publishing.Version, subscribing.Version = sarama.V3_6_0_0, sarama.V3_6_0_0 // Kafka 4 has dropped the default's requests
	if c.publisher, err = millkafka.NewPublisher(millkafka.PublisherConfig{
		Brokers: declarer.hosts, Marshaler: millkafka.DefaultMarshaler{}, OverwriteSaramaConfig: publishing,
	}, watermill.NopLogger{}); err != nil {
		return nil, err
	}
	c.subscriber, err = millkafka.NewSubscriber(millkafka.SubscriberConfig{
		Brokers: declarer.hosts, Unmarshaler: millkafka.DefaultMarshaler{}, OverwriteSaramaConfig: subscribing, ConsumerGroup: cfg.Name,
	}, watermill.NopLogger{})
	return c, err
}

func (c *kafkaMill) Declare(ctx context.Context) error { return c.declarer.Declare(ctx) }

func (c *kafkaMill) Close() error { return errors.Join(c.mill.Close(), c.declarer.Close()) }

func sweepKafka(ctx context.Context, cfg Config) error {
	c, err := openFranzGo(cfg)
	if err != nil {
		return err
	}
	all, err := kmsg.NewPtrMetadataRequest().RequestWith(ctx, c.producer)
	if err == nil {
		ask := kmsg.NewPtrDeleteTopicsRequest()
		for _, t := range all.Topics {
			if t.Topic != nil && strings.Contains(*t.Topic, cfg.Name) {
				ask.TopicNames, ask.Topics = append(ask.TopicNames, *t.Topic), append(ask.Topics, kmsg.DeleteTopicsRequestTopic{Topic: t.Topic})
			}
		}
		_, err = ask.RequestWith(ctx, c.producer)
	}
	return errors.Join(err, c.Close())
}
