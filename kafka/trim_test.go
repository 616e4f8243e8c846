package kafka

import (
	"context"
	"errors"
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// They would stay for good behind members that live for under trimEvery, and come
// back when the offsets expire.
func TestFinishedRetriesAreDeletedOnLeaving(t *testing.T) {
	r := newRig(t, testbroker.URL(t, testbroker.Kafka))
	const total = 5
	r.createTopic(r.topic, 1)
	sub, seen := r.consume(r.Client, "g", func(_ context.Context, d *mq.Delivery) error {
		if d.Attempts == 1 {
			return mq.RetryAfter(0, errors.New("declined"))
		}
		return nil
	})
	r.publish("order", total)
	for range 2 * total {
		r.next(seen)
	}
	r.must(sub.Shutdown(r.ctx))
	r.until("the retries are deleted", func() bool { return r.offsetsTotal(earliest, r.topic+".g__mq_retry") == total })
	if deleted := r.offsetsTotal(earliest, r.topic); deleted != 0 {
		t.Errorf("%d messages were deleted from the topic itself", deleted)
	}
}
