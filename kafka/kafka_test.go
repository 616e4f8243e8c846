package kafka

import (
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

// A publisher keeps the limit that it first reads, so a broker that has not heard of the
// topic yet must not leave it with the default.
func TestLimitOfAnUnknownTopicIsAskedAgain(t *testing.T) {
	r := newRig(t, testbroker.URL(t, testbroker.Kafka))
	_, c := r.openConn()
	limit, err := c.readLimit(r.ctx, kmsg.ConfigResourceTypeTopic, r.topic, "max.message.bytes")
	if !driver.Retryable(classify(err, "read the limit")) {
		t.Errorf("got the limit %d and the error %v", limit, err)
	}
}
