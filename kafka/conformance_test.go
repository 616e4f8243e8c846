package kafka

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/mqtest"
)

// takeover is the default session timeout, and a rebalance.
const takeover = 20 * time.Second

func TestConformance(t *testing.T) {
	url := testbroker.URL(t, testbroker.Kafka)
	alongside := map[string]func(*testing.T){"Security": security}
	for name, test := range map[string]func(*rig){
		"PlainClientsReadOurs": plainClientsReadOurs, "CopiesStayNative": copiesStayNative,
		"NewGroupOnAPlainTopic": newGroupOnAPlainTopic, "AbortedRecordsStayHidden": abortedRecordsStayHidden,
		"CollidingNames": collidingNames, "LongJobHoldsUpNoOther": longJobHoldsUpNoOther,
		"TopicGrows": topicGrows, "TopicIsMadeAgain": topicIsMadeAgain,
	} {
		alongside[name] = func(t *testing.T) { test(newRig(t, url)) }
	}
	conform(t, url, testbroker.KafkaOptions{}, alongside)
}

func TestConformanceOnThreeStockNodes(t *testing.T) {
	if os.Getenv("KAFKA_CLUSTER") != "1" {
		t.Skip("it takes many minutes; KAFKA_CLUSTER=1 runs it")
	}
	const started = "MQ_TEST_KAFKA_CLUSTER" // tells the suite's child processes to share the cluster
	options := testbroker.KafkaOptions{Nodes: 3, Stock: true}
	if os.Getenv(started) == "" {
		t.Setenv(started, testbroker.StartKafka(t, options).URL)
	}
	conform(t, os.Getenv(started), options, nil)
}

func conform(t *testing.T, url string, private testbroker.KafkaOptions, alongside map[string]func(*testing.T)) {
	// The suite makes hundreds of topics, and each partition takes the broker a file.
	const fewPartitions = "?partitions=4"
	mqtest.Run(t, mqtest.Broker{
		Driver: Driver, URL: url + fewPartitions, MessageTimeout: 2 * time.Second, CountsRedeliveries: true, OutlastsConnections: true,
		PublishPlain: func(ctx context.Context, topic string, body []byte) error {
			return plainClient(t, url).ProduceSync(ctx, &kgo.Record{Topic: topic, Value: body}).FirstErr()
		},
		StartServer: func(t *testing.T) (string, mqtest.Server) {
			cluster := testbroker.StartKafka(t, private)
			return cluster.URL + fewPartitions, everyNode(cluster.Nodes)
		},
		Alongside: alongside,
		Limits:    mqtest.Limits{Takeover: takeover},
	})
}

// everyNode disturbs a cluster's nodes together.
type everyNode []*testbroker.Node

func (all everyNode) Stop() error   { return all.do((*testbroker.Node).Stop) }
func (all everyNode) Kill() error   { return all.do((*testbroker.Node).Kill) }
func (all everyNode) Start() error  { return all.do((*testbroker.Node).Start) }
func (all everyNode) Pause() error  { return all.do((*testbroker.Node).Pause) }
func (all everyNode) Resume() error { return all.do((*testbroker.Node).Resume) }

func (all everyNode) do(step func(*testbroker.Node) error) error {
	return driverkit.Each(all, func(_ int, n *testbroker.Node) error { return step(n) })
}
