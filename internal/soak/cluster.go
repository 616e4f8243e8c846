package main

import (
	"errors"
	"slices"
	"strings"

	"github.com/mq/mq/internal/testbroker"
)

// cluster is the servers of one run, all on their stock timing.
type cluster struct {
	scheme  string   // with the account, if any
	hosts   []string // what clients are given
	query   string
	brokers []*testbroker.Node
	rocket  *testbroker.RocketCluster // nil for the others
}

var stockRocketBroker = testbroker.BrokerOptions{DefaultTiming: true}

func startCluster(t testbroker.T, name testbroker.Name) (*cluster, error) {
	c := &cluster{}
	switch name {
	case testbroker.NSQ:
		c.scheme = "nsq://"
		var httpAddrs []string
		for range 3 {
			nsqd := testbroker.StartNSQD(t)
			c.hosts, c.brokers = append(c.hosts, nsqd.Addr), append(c.brokers, nsqd.Node)
			httpAddrs = append(httpAddrs, nsqd.HTTPAddr)
		}
		c.query = "?nsqd_http=" + strings.Join(httpAddrs, ",") // shows a broadcast subscriber that the topic has a group
	case testbroker.Rabbit:
		c.scheme = "amqp://" + testbroker.User + ":" + testbroker.Password + "@"
		for _, node := range testbroker.StartRabbitCluster(t, testbroker.RabbitOptions{}) {
			c.hosts, c.brokers = append(c.hosts, node.Addr), append(c.brokers, node.Node)
		}
	case testbroker.Rocket:
		c.rocket = testbroker.StartRocket(t, testbroker.RocketOptions{Brokers: []testbroker.BrokerOptions{stockRocketBroker, stockRocketBroker}})
		c.scheme, c.hosts = "rocketmq://", []string{c.rocket.NameServers[0].Addr}
		for _, broker := range c.rocket.Brokers {
			c.brokers = append(c.brokers, broker.Node)
		}
	case testbroker.NATS:
		c.scheme = "nats://"
		for _, server := range testbroker.StartNATSCluster(t, testbroker.NATSOptions{}) {
			c.hosts, c.brokers = append(c.hosts, server.Addr), append(c.brokers, server.Node)
		}
	case testbroker.Kafka:
		c.scheme, c.brokers = "kafka://", testbroker.StartKafka(t, testbroker.KafkaOptions{Nodes: 3, Stock: true}).Nodes
		for _, node := range c.brokers {
			c.hosts = append(c.hosts, node.Addr)
		}
	default:
		return nil, errors.New("not a broker")
	}
	return c, nil
}

// url names every host, from a different one for each slot, so that all have clients.
func (c *cluster) url(slot int) string {
	first := slot % len(c.hosts)
	return c.scheme + strings.Join(slices.Concat(c.hosts[first:], c.hosts[:first]), ",") + c.query
}
