package kafka

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// The URL's first host is down when the client starts, and when it creates all that it needs.
func TestSlowTopicsAreReplicatedThoughANodeIsDown(t *testing.T) {
	testbroker.Slow(t)
	cluster := testbroker.StartKafka(t, testbroker.KafkaOptions{Nodes: 3, Stock: true})
	r := newRig(t, cluster.URL)
	r.must(r.EnsureGroup(r.ctx, "first", "g")) // Kafka makes its topic of offsets only with every node up
	r.must(cluster.Nodes[0].Stop())

	r = newRig(t, cluster.URL)
	_, seen := r.consume(r.Client, "g", nil)
	r.publish("order", 50)
	for range 50 {
		r.next(seen)
	}
	for _, name := range []string{r.topic, r.topic + ".g__mq_retry", mq.DeadLetterTopic(r.topic, "g")} {
		ask := kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &name}}}
		answer, err := ask.RequestWith(r.ctx, plainClient(t, r.url))
		r.must(err)
		if replicas, inSync := answer.Topics[0].Partitions[0].Replicas, r.setting(name, "min.insync.replicas"); len(replicas) != 3 || inSync != "2" {
			t.Errorf("%s is on %v, and needs %s in sync", name, replicas, inSync)
		}
	}
}

// The node leads some of the partitions, and coordinates the group.
func TestSlowNothingIsLostWithAKilledNode(t *testing.T) {
	testbroker.Slow(t)
	cluster := testbroker.StartKafka(t, testbroker.KafkaOptions{Nodes: 3, Stock: true})
	r := newRig(t, cluster.URL)
	const perRound = 20
	finished := make(chan mq.Message, 1<<10)
	r.consume(r.Client, "g", func(_ context.Context, d *mq.Delivery) error {
		if d.Attempts == 1 {
			return mq.RetryAfter(2*time.Second, errors.New("declined"))
		}
		finished <- d.Message
		return nil
	})
	retried := map[string]bool{}
	awaitRetries := func(n int) {
		for len(retried) < n {
			retried[r.next(finished).ID] = true
		}
	}
	r.publish("first", perRound)
	awaitRetries(perRound)

	ask := kmsg.FindCoordinatorRequest{CoordinatorKeys: []string{r.topic + ":g"}}
	answer, err := ask.RequestWith(r.ctx, plainClient(t, r.url))
	r.must(err)
	r.must(kerr.ErrorForCode(answer.Coordinators[0].ErrorCode))
	r.publish("before", perRound)
	r.must(cluster.Nodes[answer.Coordinators[0].NodeID].Kill())
	r.publish("after", perRound)
	awaitRetries(3 * perRound)
	r.until("the group has committed all", func() bool {
		stats, err := r.Stats(r.ctx, r.topic, "g")
		return err == nil && stats[0].Ready+stats[0].InFlight+stats[0].Delayed+stats[0].DeadLetters == 0
	})
}
