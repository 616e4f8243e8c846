package kafka

import (
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

func TestClockThatIsAheadHoldsUpNoOtherDelay(t *testing.T) {
	r := newRig(t, testbroker.URL(t, testbroker.Kafka))
	const delay = 3 * time.Second
	r.createTopic(r.topic, 1)
	r.must(r.EnsureGroup(r.ctx, r.topic, "g"))
	plain := plainClient(t, r.url, kgo.RecordPartitioner(kgo.ManualPartitioner()))
	onTime := time.Now()
	for _, clock := range []time.Time{onTime.Add(30 * time.Minute), onTime} {
		var e encoder
		e.encode(&driver.Message{ID: mq.NewID(), DueAt: clock.Add(delay)}, "")
		rung, _ := rungFor(delay)
		e.Topic, e.Partition, e.Timestamp = r.topic+".g__mq_retry", int32(rung), clock
		r.must(plain.ProduceSync(r.ctx, &e.Record).FirstErr())
	}
	_, seen := r.consume(r.Client, "g", nil)
	if r.next(seen); time.Since(onTime) < delay {
		t.Errorf("it came after %v, want %v", time.Since(onTime), delay)
	}
}
