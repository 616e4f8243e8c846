// Package kafka is the Apache Kafka driver of package mq. Importing it registers
//
//	kafka://[USER:PASSWORD@]HOST[:PORT][,HOST...][?KEY=VALUE]
//
// A topic is a Kafka topic of the same name. A group is a classic consumer group, with a
// topic of its own for retries and delays. docs/kafka.md has the URL keys, the topology
// and the limits.
package kafka

import (
	"context"
	"fmt"
	"math"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// stockBatchLimit is the default of message.max.bytes, for a user who may not read it.
const stockBatchLimit = 1_048_588

// Driver opens connections to Kafka. It is registered for kafka://.
var Driver driver.Driver = opener{}

func init() { driver.Register("kafka", Driver) }

type opener struct{}

func (opener) Keys() []string { return urlKeys }

func (opener) Open(ctx context.Context, cfg driver.Config) (driver.Conn, error) {
	s, err := readSettings(&cfg)
	if err != nil {
		return nil, err
	}
	c := &conn{cfg: cfg, settings: s, tasks: driverkit.NewTasks(context.Background()), routes: map[driver.Address]*route{}}
	if c.client, err = c.newProducer(); err != nil {
		return nil, err
	}
	c.producer = c.client
	ctx, cancel := context.WithTimeout(ctx, cfg.DialTimeout*time.Duration(len(s.seeds)))
	defer cancel()
	if err := c.learnCluster(ctx); err != nil {
		_ = c.Close()
		return nil, classify(err, "connect to Kafka")
	}
	return c, nil
}

type conn struct {
	cfg driver.Config
	settings
	tasks *driverkit.Tasks
	// client makes the requests that never wait for messages or members.
	client *kgo.Client

	version     string
	batchLimit  int      // the brokers' message.max.bytes
	batchLimits sync.Map // each topic's own, as an int32 under its name in Kafka

	mu       sync.RWMutex // also read-locked while a batch is handed to the producer
	producer *kgo.Client  // client, until it is first replaced
	routes   map[driver.Address]*route
}

func requestTimeout(d time.Duration) time.Duration {
	return min(max(d, 100*time.Millisecond), 15*time.Minute) // all that the client takes
}

// newClient returns a client that has not dialled yet, and ends with c at the latest.
func (c *conn) newClient(timeout time.Duration, more ...kgo.Opt) (*kgo.Client, error) {
	opts := []kgo.Opt{
		kgo.WithContext(c.tasks.Context()), kgo.SeedBrokers(c.seeds...), kgo.Dialer(c.dial), kgo.SASL(c.sasl...),
		kgo.ClientID(c.clientID), kgo.DisableClientMetrics(), kgo.MetadataMinAge(100 * time.Millisecond),
		kgo.RequestTimeoutOverhead(requestTimeout(timeout)), kgo.RequestRetries(3), kgo.RetryTimeout(timeout),
		kgo.WithHooks(&reconnects{cfg: &c.cfg}),
		kgo.RetryBackoffFn(driverkit.Backoff{First: 20 * time.Millisecond, Max: time.Second}.After),
	}
	client, err := kgo.NewClient(append(opts, more...)...)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", driver.ErrInvalid, err)
	}
	return client, nil
}

func (c *conn) newProducer() (*kgo.Client, error) {
	return c.newClient(c.cfg.WriteTimeout,
		kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0), kgo.ProducerBatchCompression(c.compression),
		kgo.ProducerBatchMaxBytesFn(c.batchLimitOf), kgo.MaxBufferedRecords(math.MaxInt32), // mq bounds them
		kgo.ProduceRequestTimeout(requestTimeout(c.cfg.WriteTimeout/2)), kgo.AllowIdempotentProduceCancellation())
}

func (c *conn) dial(ctx context.Context, network, address string) (net.Conn, error) {
	socket, err := c.cfg.Dial(ctx, network, address)
	if err != nil || c.cfg.TLS == nil {
		return socket, err
	}
	return c.cfg.Handshake(ctx, socket, address)
}

func (c *conn) learnCluster(ctx context.Context) error {
	if err := c.client.Ping(ctx); err != nil { // it tries every host
		return err
	}
	ask := kmsg.NewPtrApiVersionsRequest()
	ask.ClientSoftwareName, ask.ClientSoftwareVersion = "mq", "1"
	shards := c.client.RequestSharded(ctx, ask)
	versions, answered := shards[0].Resp.(*kmsg.ApiVersionsResponse)
	if !answered {
		return shards[0].Err
	}
	c.version = strings.ReplaceAll(kversion.FromApiVersionsResponse(versions).VersionGuess(), " v", " ")
	c.version, c.batchLimit = strings.TrimPrefix(c.version, "v"), stockBatchLimit
	var err error
	if broker := shards[0].Meta.NodeID; broker >= 0 {
		c.batchLimit, err = c.readLimit(ctx, kmsg.ConfigResourceTypeBroker, strconv.Itoa(int(broker)), "message.max.bytes")
	}
	return err
}

// readLimit returns a setting of a broker or topic that bounds a batch, or the wider
// default where it is not shown.
func (c *conn) readLimit(ctx context.Context, kind kmsg.ConfigResourceType, name, setting string) (int, error) {
	const most = 64 << 20 // within what the client writes and a broker reads in one request
	ask := kmsg.NewPtrDescribeConfigsRequest()
	ask.Resources = []kmsg.DescribeConfigsRequestResource{{ResourceType: kind, ResourceName: name, ConfigNames: []string{setting}}}
	answer, err := ask.RequestWith(ctx, c.client)
	if err != nil {
		return 0, err
	}
	for _, resource := range answer.Resources {
		if err := kerr.ErrorForCode(resource.ErrorCode); kerr.IsRetriable(err) { // as from a broker that has not heard of a new topic
			return 0, err
		}
		for _, config := range resource.Configs {
			if config.Name != setting || config.Value == nil {
				continue
			}
			if limit, err := strconv.Atoi(*config.Value); err == nil {
				return min(max(limit, 2*recordOverhead), most), nil
			}
		}
	}
	return c.batchLimit, nil
}

func (c *conn) Capabilities() driver.Capabilities {
	return driver.Capabilities{
		Broker: "Kafka", Version: c.version, MaxSize: c.batchLimit - recordOverhead, Pipeline: 2,
		Ordering: true, SharesBySource: true, ReplaysFinished: true, MaxHold: c.cfg.MessageTimeout, DelayMargin: delayMargin,
	}
}

func (c *conn) Ping(ctx context.Context) error { return classify(c.client.Ping(ctx), "ping") }

func (c *conn) Close() error {
	c.tasks.Stop()
	c.mu.RLock()
	producer := c.producer
	c.mu.RUnlock()
	if c.client.Close(); producer != c.client {
		producer.Close()
	}
	c.tasks.Close()
	return nil
}
