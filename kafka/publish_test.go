package kafka

import (
	"fmt"
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

// A broker that lags can call a topic unknown while others store its records.
func TestNothingIsLostAfterATopicIsWronglyGivenUp(t *testing.T) {
	r := newRig(t, testbroker.URL(t, testbroker.Kafka))
	r.createTopic(r.topic, 1)
	client, c := r.openConn()
	const rounds = 3
	for round := range rounds {
		_, err := client.Publish(r.ctx, r.topic, mq.Message{ID: fmt.Sprint(round)})
		r.must(err)
		route, err := c.openRoute(r.ctx, driver.Address{Topic: r.topic})
		r.must(err)
		c.forgetRoutes(route.topic)
	}
	if stored := r.offsetsTotal(latest, r.topic); stored != rounds {
		t.Errorf("%d messages were confirmed, and %d stored", rounds, stored)
	}
}
