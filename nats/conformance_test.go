package nats_test

import (
	"context"
	"os"
	"strings"
	"testing"
	"time"

	natsgo "github.com/nats-io/nats.go"

	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/mqtest"
	"github.com/mq/mq/nats"
)

// clusterURL names the cluster to the suite's child processes.
const clusterURL = "MQ_TEST_NATS_CONFORMANCE"

func TestConformance(t *testing.T) {
	b := brokerAt(testbroker.URL(t, testbroker.NATS))
	b.StartServer = func(t *testing.T) (string, mqtest.Server) {
		server := testbroker.StartNATS(t, testbroker.NATSOptions{})
		return server.URL, server
	}
	mqtest.Run(t, b)
}

func TestSlowConformanceOnThreeNodes(t *testing.T) {
	testbroker.Slow(t)
	if os.Getenv(clusterURL) == "" {
		_, url := startCluster(t)
		t.Setenv(clusterURL, url)
	}
	mqtest.Run(t, brokerAt(os.Getenv(clusterURL)))
}

func brokerAt(url string) mqtest.Broker {
	return mqtest.Broker{
		Driver:             nats.Driver,
		URL:                url,
		MessageTimeout:     3 * time.Second,
		CountsRedeliveries: true,
		PublishPlain: func(ctx context.Context, topic string, body []byte) error {
			first, _, _ := strings.Cut(url, ",")
			nc, err := natsgo.Connect(first)
			if err != nil {
				return err
			}
			defer nc.Close()
			_, err = nc.RequestWithContext(ctx, topic, body)
			return err
		},
	}
}
