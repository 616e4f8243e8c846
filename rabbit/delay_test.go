package rabbit_test

import (
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq"
)

// hops returns the rungs that a message has expired from.
func hops(d amqp.Delivery) (queues []string) {
	deaths, _ := d.Headers["x-death"].([]any)
	for _, death := range deaths {
		record, _ := death.(amqp.Table)
		if queue, _ := record["queue"].(string); !strings.HasPrefix(queue, "mq/delay1/due/") {
			queues = append(queues, queue)
		}
	}
	return queues
}

// A plain consumer shows what the ladder does with no help from mq's receiving side.
func TestLadderAloneIsNeverEarly(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url)
	must(t, c.EnsureGroup(t.Context(), topic, "g"))
	arrivals, err := dialStock(t, url).Consume(topic+":g", "", true, false, false, false, nil)
	must(t, err)

	batch := make([]mq.Message, 300)
	for i := range batch {
		batch[i] = mq.Message{ID: strconv.Itoa(i), DeliverAt: time.Now().Add(time.Duration(i) * 13 * time.Millisecond)}
	}
	publish(t, c, topic, batch...)
	for range batch {
		d := next(t, arrivals)
		i, _ := strconv.Atoi(d.MessageId)
		if early := time.Until(batch[i].DeliverAt); early > time.Millisecond || len(hops(d)) > 2 { // the broker's clock is no finer
			t.Errorf("message %d came %v early, through %q", i, early, hops(d))
		}
	}
}

func TestRetriesLeaveNoTraceOfEarlierTrips(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url)
	attempts := subscribe(t, c, topic, "g", func(*mq.Delivery) error { return mq.RetryAfter(100*time.Millisecond, errDeclined) }, mq.WithMaxAttempts(11))
	publish(t, c, topic, mq.Message{ID: "again"})
	expectIDs(t, attempts, slices.Repeat([]string{"again"}, 11)...)

	operator, dead := dialStock(t, url), mq.DeadLetterTopic(topic, "g")+":readers"
	until(t, "it is dead-lettered", func() bool { return operator.ready(dead) == 1 })
	for name := range operator.take(dead).Headers {
		if strings.Contains(name, "death") {
			t.Errorf("the dead letter has the header %s", name)
		}
	}
}
