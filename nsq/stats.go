package nsq

import (
	"context"
	"fmt"
	"net/url"
	"slices"

	"github.com/mq/mq/driver"
)

var errNoHTTP = fmt.Errorf("%w: nsqd counts messages only over HTTP; add the URL key %s=HOST:%d, or %s",
	driver.ErrUnsupported, keyNSQDHTTP, stockHTTPPort, keyLookupd)

// topicStats is one node's account of a topic.
type topicStats struct {
	Depth    int64          `json:"depth"`
	Channels []channelStats `json:"channels"`
}

type channelStats struct {
	Name     string `json:"channel_name"`
	Depth    int64  `json:"depth"`
	InFlight int64  `json:"in_flight_count"`
	Deferred int64  `json:"deferred_count"`
}

func (c *conn) Groups(ctx context.Context, topic string) ([]string, error) {
	perNode, err := c.topicStats(ctx, topic)
	if err != nil {
		return nil, err
	}
	var groups []string
	for _, t := range perNode {
		for _, channel := range t.Channels {
			if !isEphemeral(channel.Name) {
				groups = append(groups, channel.Name)
			}
		}
	}
	slices.Sort(groups)
	return slices.Compact(groups), nil
}

func (c *conn) Stats(ctx context.Context, group driver.Address) (driver.Stats, error) {
	var stats driver.Stats
	for _, q := range queuesOf(group) {
		perNode, err := c.topicStats(ctx, q.topic)
		if err != nil {
			return driver.Stats{}, err
		}
		for _, t := range perNode {
			i := slices.IndexFunc(t.Channels, func(channel channelStats) bool { return channel.Name == q.channel })
			if i >= 0 {
				stats.Ready += t.Channels[i].Depth
				stats.InFlight += t.Channels[i].InFlight
				stats.Delayed += t.Channels[i].Deferred
			}
			// What the topic has not handed on yet is the group's too.
			if i >= 0 || q.topic == topicFor(group) {
				stats.Ready += t.Depth
			}
		}
	}
	return stats, nil
}

// topicStats asks every node, since a count that left one out would be wrong.
func (c *conn) topicStats(ctx context.Context, topic string) ([]topicStats, error) {
	ctx, cancel := c.bind(ctx)
	defer cancel()
	if !c.knowsHTTP() {
		return nil, errNoHTTP
	}
	type reply struct {
		Topics []topicStats `json:"topics"`
	}
	query := url.Values{"format": {"json"}, "topic": {topic}, "include_clients": {"false"}, "include_mem": {"false"}}
	replies, err := census(ctx, c.webServers(), func(ctx context.Context, server url.URL) (reply, error) {
		return getJSON[reply](ctx, c.web, server, "stats", query, driver.Secret{})
	})
	var perNode []topicStats
	for _, r := range replies {
		perNode = append(perNode, r.Topics...)
	}
	return perNode, err
}

func (s *settings) knowsHTTP() bool { return len(s.nsqdHTTP)+len(s.lookupds) > 0 }

func (c *cluster) webServers() []url.URL {
	if len(c.nsqdHTTP) > 0 {
		return c.nsqdHTTP
	}
	var servers []url.URL
	for _, n := range c.members() {
		n.mu.RLock()
		if n.http != nil {
			servers = append(servers, *n.http)
		}
		n.mu.RUnlock()
	}
	return servers
}
