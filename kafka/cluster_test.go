package kafka

import (
	"testing"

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
