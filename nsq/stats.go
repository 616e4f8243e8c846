package nsq

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

var errNoHTTP = fmt.Errorf("%w: nsqd counts, lists and deletes only over HTTP; add the URL key %s=HOST:%d, or %s",
	driver.ErrUnsupported, keyNSQDHTTP, stockHTTPPort, keyLookupd)

// topicStats is one node's account of a topic.
type topicStats struct {
	Name     string         `json:"topic_name"` // empty if the node lacks the topic
	Depth    int64          `json:"depth"`
	Channels []channelStats `json:"channels"`
}

type channelStats struct {
	Name     string `json:"channel_name"`
	Depth    int64  `json:"depth"`
	InFlight int64  `json:"in_flight_count"`
	Deferred int64  `json:"deferred_count"`
	Clients  int64  `json:"client_count"`
}

func (c *conn) Groups(ctx context.Context, topic string) ([]string, error) {
	perNode, err := askNodes(ctx, c, c.askAbout(topic))
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(perNode, func(t topicStats) bool { return t.Name != "" }) {
		return nil, fmt.Errorf("%w: topic %s", driver.ErrNotFound, topic)
	}
	var groups []string
	for _, t := range perNode {
		groups = append(groups, t.groups()...)
	}
	return distinct(groups), nil
}

func (t topicStats) groups() (names []string) {
	for _, channel := range t.Channels {
		if !isEphemeral(channel.Name) && gonsq.IsValidChannelName(channel.Name) {
			names = append(names, channel.Name)
		}
	}
	return names
}

func (c *conn) Stats(ctx context.Context, group driver.Address) (driver.Stats, error) {
	var stats driver.Stats
	exists := false
	for _, q := range c.queuesOf(group) {
		perNode, err := askNodes(ctx, c, c.askAbout(q.topic))
		if err != nil {
			return driver.Stats{}, err
		}
		for _, t := range perNode {
			channel, all := c.partOf(group, t)
			stats.Ready += channel.Depth
			stats.InFlight += channel.InFlight
			stats.Delayed += channel.Deferred
			if all || channel.Name != "" { // what the topic has not handed on yet is the group's too
				stats.Ready += t.Depth
			}
			if q.topic == group.Topic { // a member is connected to every node
				exists, stats.Members = exists || all || channel.Name != "", max(stats.Members, channel.Clients)
			}
		}
	}
	if !exists {
		return driver.Stats{}, fmt.Errorf("%w: group %s of topic %s", driver.ErrNotFound, group.Group, group.Topic)
	}
	return stats, nil
}

// partOf returns a group's channel in one of its topics, if it has one. all says that
// what the topic itself holds is for this group alone.
func (c *conn) partOf(group driver.Address, t topicStats) (channel channelStats, all bool) {
	if i := slices.IndexFunc(t.Channels, func(channel channelStats) bool { return channel.Name == group.Group }); i >= 0 {
		channel = t.Channels[i]
	}
	return channel, t.Name == c.topicFor(group) || t.Name == backlogTopic(group.Topic) && len(t.Channels) == 0
}

// askNodes needs every node's answer, since a count that left one out would be wrong.
func askNodes[A any](ctx context.Context, c *conn, ask func(context.Context, url.URL) (A, error)) ([]A, error) {
	ctx, cancel := c.tasks.Bind(ctx)
	defer cancel()
	if !c.knowsHTTP() {
		return nil, errNoHTTP
	}
	servers := c.webServers()
	if len(servers) == 0 {
		return nil, fmt.Errorf("%w: no nsqlookupd has listed an nsqd", driver.ErrUnavailable)
	}
	answers, err := driverkit.AskAll(ctx, servers, driverkit.Forever, ask)
	if err != nil {
		return nil, err
	}
	return answers, nil
}

// askStats returns the question that gets an nsqd's account of a topic, or with "" of all.
func (c *cluster) askStats(topic string) func(context.Context, url.URL) ([]topicStats, error) {
	type reply struct {
		Topics []topicStats `json:"topics"`
	}
	query := url.Values{"format": {"json"}, "topic": {c.topics.Native(topic)}, "include_clients": {"false"}, "include_mem": {"false"}}
	return func(ctx context.Context, server url.URL) ([]topicStats, error) {
		r, err := getJSON[reply](ctx, c.web, server, "stats", query, driver.Secret{})
		var topics []topicStats
		for _, t := range r.Topics {
			if name, reachable := c.topics.Alias(t.Name); reachable {
				topics = append(topics, topicStats{name, t.Depth, t.Channels})
			}
		}
		return topics, err
	}
}

func (c *cluster) askAbout(topic string) func(context.Context, url.URL) (topicStats, error) {
	return func(ctx context.Context, server url.URL) (topicStats, error) {
		topics, err := c.askStats(topic)(ctx, server)
		if len(topics) == 0 {
			return topicStats{}, err
		}
		return topics[0], err
	}
}

// inspect returns one node's HTTP server, and its account of a topic.
func (c *cluster) inspect(ctx context.Context, n *node, topic string) (url.URL, topicStats, error) {
	server, err := c.webServerOf(ctx, n)
	if err != nil {
		return server, topicStats{}, err
	}
	stats, err := c.askAbout(topic)(ctx, server)
	return server, stats, err
}

// webServerOf finds n among the HTTP servers. Addresses prove nothing behind a
// proxy, so it makes a topic on n, and sees which of them has it.
func (c *cluster) webServerOf(ctx context.Context, n *node) (url.URL, error) {
	servers, listed := c.webServers(), n.listing.Load()
	switch {
	case !c.knowsHTTP():
		return url.URL{}, errNoHTTP
	case len(c.nsqdHTTP) == 0 && listed != nil:
		return *listed.http, nil
	case len(servers) == 1 && len(c.members()) == 1:
		return servers[0], nil
	}
	q := probeQueue()
	socket, err := n.subscribe(ctx, c.login(), q)
	if err != nil {
		return url.URL{}, err
	}
	defer socket.Close()
	errOther := errors.New("another nsqd")
	found, err := driverkit.AskAll(ctx, servers, 0, func(ctx context.Context, server url.URL) (url.URL, error) {
		stats, err := c.askAbout(q.topic)(ctx, server)
		if err == nil && stats.Name == "" {
			err = errOther
		}
		return server, err
	})
	if len(found) > 0 {
		return found[0], nil
	}
	if driver.Retryable(err) || errors.Is(err, driver.ErrDenied) {
		return url.URL{}, fmt.Errorf("find the HTTP address of %v: %w", n, err)
	}
	return url.URL{}, fmt.Errorf("%w: no HTTP address is known for %v; list every nsqd's in the URL key %s", driver.ErrUnsupported, n, keyNSQDHTTP)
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
