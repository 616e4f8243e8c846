package nsq_test

import (
	"context"
	"net/url"
	"os"
	"testing"
	"time"

	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/mqtest"
	"github.com/mq/mq/nsq"
)

// conformanceURL names the suite's nsqd, also to the suite's child processes. It
// is a fresh one, because nsqd's timers slow down as channels pile up.
const conformanceURL = "MQ_TEST_NSQ_CONFORMANCE"

func TestConformance(t *testing.T) {
	if os.Getenv(conformanceURL) == "" {
		n := testbroker.StartNSQD(t)
		t.Setenv(conformanceURL, "nsq://:"+secret+"@"+n.Addr+"?nsqd_http="+n.HTTPAddr)
	}
	broker, err := url.Parse(os.Getenv(conformanceURL))
	must(t, err)
	mqtest.Run(t, mqtest.Broker{
		Driver:             nsq.Driver,
		URL:                broker.String(),
		MessageTimeout:     2 * time.Second,
		CountsRedeliveries: true,
		PublishPlain: func(_ context.Context, topic string, body []byte) error {
			return publishStock(broker.Host, topic, body)
		},
		StartServer: func(t *testing.T) (string, mqtest.Server) {
			n := testbroker.StartNSQD(t)
			return n.URL, n
		},
		Limits: mqtest.Limits{
			KillLosesMessages: true,
			Takeover:          6 * time.Second, // nsqd may take 5 s to start a new channel's timers
		},
	})
}
