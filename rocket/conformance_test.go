package rocket

import (
	"testing"
	"time"

	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/mqtest"
)

// silentTakeover is how long a broker lists a member whose host has vanished.
const silentTakeover = 130 * time.Second

func TestConformance(t *testing.T) {
	url := testbroker.URL(t, testbroker.Rocket)
	mqtest.Run(t, mqtest.Broker{
		Driver: Driver, URL: url, MessageTimeout: 2 * time.Second,
		PublishPlain: newStock(t, url).sendBody,
		StartServer: func(t *testing.T) (string, mqtest.Server) {
			cluster := testbroker.StartRocket(t, testbroker.RocketOptions{})
			return cluster.URL, cluster.Brokers[0]
		},
		Limits: mqtest.Limits{Takeover: silentTakeover},
	})
}
