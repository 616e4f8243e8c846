package kafka

import (
	"errors"
	"testing"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// Deleting Kafka's group leaves what the expiry of its offsets does.
func TestGroupOutlastsItsOffsets(t *testing.T) {
	r := newRig(t, testbroker.URL(t, testbroker.Kafka))
	plain := plainClient(t, r.url)
	r.createTopic(r.topic, 1)
	r.createTopic(r.topic+".v1", 1)
	for _, name := range []string{r.topic, r.topic + ".v1"} { // the second's retry topic ends in a hash
		r.must(r.EnsureGroup(r.ctx, name, "g"))
		ask := kmsg.DeleteGroupsRequest{Groups: []string{name + ":g"}}
		answer, err := ask.RequestWith(r.ctx, plain)
		r.must(err)
		r.must(kerr.ErrorForCode(answer.Groups[0].ErrorCode))
	}
	for _, name := range []string{r.topic, r.topic + ".v1"} {
		if stats, err := r.Stats(r.ctx, name); err != nil || len(stats) != 1 || stats[0].Group != "g" {
			t.Errorf("the groups of %s are %+v (%v), want g", name, stats, err)
		}
	}
	r.must(r.DeleteTopic(r.ctx, r.topic))
	if _, err := describeTopic(r.ctx, plain, topic{}, r.topic+".g__mq_retry"); !errors.Is(err, mq.ErrNotFound) {
		t.Errorf("looking for the retry topic after DeleteTopic: %v", err)
	}
}
