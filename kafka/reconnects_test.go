package kafka

import (
	"net"
	"sync/atomic"
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/faultnet"
	"github.com/mq/mq/internal/testbroker"
)

func TestReportsAConnectionThatTheClientReplaced(t *testing.T) {
	t.Parallel()
	url := testbroker.URL(t, testbroker.Kafka)
	r, network := newRig(t, url), faultnet.New(new(net.Dialer).DialContext)
	var reported atomic.Bool
	client := r.open(url, mq.WithDialer(network.Dial), mq.WithHooks(mq.Hooks{Reconnected: func() { reported.Store(true) }}))
	_, err := client.Publish(t.Context(), r.topic, mq.Message{})
	r.must(err)

	network.Cut()
	_, err = client.Publish(t.Context(), r.topic, mq.Message{})
	r.must(err)
	r.until("the reconnect is reported", reported.Load)
}
