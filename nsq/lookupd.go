package nsq

import (
	"context"
	"net/url"
	"slices"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/driver/driverkit"
)

// lookupdGrace is how long a silent lookupd is waited for once another, which
// most likely knows the same, has answered.
const lookupdGrace = 250 * time.Millisecond

// lookupdReply holds what we use of /nodes and /channels.
type lookupdReply struct {
	Producers []struct {
		Host     string `json:"broadcast_address"`
		TCPPort  int    `json:"tcp_port"`
		HTTPPort int    `json:"http_port"`

		Topics     []string `json:"topics"`
		Tombstones []bool   `json:"tombstones"` // of each in Topics
	} `json:"producers"`
	Channels []string `json:"channels"`
}

// askLookupds merges the answers, as the lookupds do not talk to each other.
func (c *cluster) askLookupds(ctx context.Context, path string, query url.Values) (all lookupdReply, err error) {
	answers, err := driverkit.AskAll(ctx, c.lookupds, lookupdGrace, func(ctx context.Context, server url.URL) (lookupdReply, error) {
		return getJSON[lookupdReply](ctx, c.web, server, path, query, c.lookupdToken)
	})
	for _, a := range answers {
		err = nil
		all.Producers = append(all.Producers, a.Producers...)
		all.Channels = append(all.Channels, a.Channels...)
	}
	return all, err
}

// listing is what nsqlookupd says of one nsqd.
type listing struct {
	http   *url.URL
	topics map[string]bool // true with a tombstone
}

// listNodes returns each nsqd by its TCP address.
func (c *cluster) listNodes(ctx context.Context) (map[string]*listing, error) {
	reply, err := c.askLookupds(ctx, "nodes", nil)
	nodes := map[string]*listing{}
	for _, p := range reply.Producers {
		if p.Host == "" || p.TCPPort <= 0 {
			continue
		}
		address := hostPort(p.Host, p.TCPPort)
		if nodes[address] == nil {
			nodes[address] = &listing{&url.URL{Scheme: "http", Host: hostPort(p.Host, p.HTTPPort)}, map[string]bool{}}
		}
		topics := nodes[address].topics
		for i, native := range p.Topics {
			if topic, reachable := c.topics.Alias(native); reachable {
				topics[topic] = topics[topic] || i < len(p.Tombstones) && p.Tombstones[i]
			}
		}
	}
	return nodes, err
}

// listChannels returns a topic's lasting channels, or none if no lookupd answers soon.
func (c *cluster) listChannels(ctx context.Context, topic string) []string {
	if len(c.lookupds) == 0 || c.lookupdDown.Load() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, stragglerWait)
	defer cancel()
	reply, err := c.askLookupds(ctx, "channels", url.Values{"topic": {c.topics.Native(topic)}})
	if err != nil {
		c.lookupdDown.Store(true) // until poll, which also reports it, finds otherwise
	}
	return slices.DeleteFunc(reply.Channels, func(name string) bool {
		return isEphemeral(name) || !gonsq.IsValidChannelName(name)
	})
}
