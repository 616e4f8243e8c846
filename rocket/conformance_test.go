package rocket

import (
	"maps"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/mqtest"
)

// silentTakeover is how long a broker lists a member whose host has vanished.
const silentTakeover = 130 * time.Second

// otherClusters can stand in for the shared broker, by name in ROCKETMQ_CLUSTER.
var otherClusters = map[string]testbroker.RocketOptions{
	"mixed":          {Version: "5.5.1", Brokers: []testbroker.BrokerOptions{{Version: "4.9.7"}, {}}},
	"default-timing": {Brokers: []testbroker.BrokerOptions{{DefaultTiming: true}, {DefaultTiming: true}}},
}

func TestConformance(t *testing.T) { conform(t, os.Getenv("ROCKETMQ_CLUSTER")) }

func TestSlowConformanceOnStockTiming(t *testing.T) {
	testbroker.Slow(t)
	conform(t, "default-timing")
}

// conform runs the suite on one of otherClusters, or else on the shared broker.
func conform(t *testing.T, name string) {
	const started = "MQ_TEST_ROCKET_STARTED" // tells the suite's child processes to share the cluster
	options, other := otherClusters[name]
	if name != "" && !other {
		t.Fatalf("ROCKETMQ_CLUSTER is %q; want one of %q", name, slices.Sorted(maps.Keys(otherClusters)))
	}
	if other && os.Getenv(started) == "" {
		t.Setenv(testbroker.Rocket.Variable(), testbroker.StartRocket(t, options).URL)
		t.Setenv(started, "1")
	}
	url := testbroker.URL(t, testbroker.Rocket)
	mqtest.Run(t, mqtest.Broker{
		Driver: Driver, URL: url, MessageTimeout: 2 * time.Second, CountsRedeliveries: true,
		PublishPlain: newStock(t, url).sendBody,
		StartServer: func(t *testing.T) (string, mqtest.Server) {
			cluster := testbroker.StartRocket(t, options)
			return cluster.URL, everyBroker(cluster.Brokers)
		},
		Alongside: map[string]func(*testing.T){
			"QueueLocks":   func(t *testing.T) { locksOutlastSlowHandlers(t, url) },
			"MixedCluster": mixedCluster,
		},
		Limits: mqtest.Limits{Takeover: silentTakeover},
	})
}

// everyBroker disturbs a cluster's brokers together.
type everyBroker []*testbroker.RocketBroker

func (all everyBroker) Stop() error   { return all.do((*testbroker.Node).Stop) }
func (all everyBroker) Kill() error   { return all.do((*testbroker.Node).Kill) }
func (all everyBroker) Start() error  { return all.do((*testbroker.Node).Start) }
func (all everyBroker) Pause() error  { return all.do((*testbroker.Node).Pause) }
func (all everyBroker) Resume() error { return all.do((*testbroker.Node).Resume) }

func (all everyBroker) do(step func(*testbroker.Node) error) error {
	return driverkit.Each(all, func(_ int, b *testbroker.RocketBroker) error { return step(b.Node) })
}
