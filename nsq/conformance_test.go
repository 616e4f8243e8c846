package nsq_test

import (
	"context"
	"net/url"
	"testing"
	"time"

	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/mqtest"
	"github.com/mq/mq/nsq"
)

func TestConformance(t *testing.T) {
	shared := testbroker.URL(t, testbroker.NSQ)
	parsed, err := url.Parse(shared)
	must(t, err)
	mqtest.Run(t, mqtest.Broker{
		Driver:         nsq.Driver,
		URL:            shared,
		MessageTimeout: 2 * time.Second,
		PublishPlain: func(_ context.Context, topic string, body []byte) error {
			return publishStock(parsed.Host, topic, body)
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
