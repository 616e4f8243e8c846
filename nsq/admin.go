package nsq

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

var _ driver.Administrator = (*conn)(nil)

func (c *conn) Topics(ctx context.Context) ([]string, error) {
	perNode, err := askNodes(ctx, c, c.askStats(""))
	var names []string
	for _, t := range slices.Concat(perNode...) {
		if !isEphemeral(t.Name) {
			names = append(names, t.Name)
		}
	}
	return distinct(names), err
}

func (c *conn) Purge(ctx context.Context, group driver.Address) (int, error) {
	stats, err := c.Stats(ctx, group)
	if err != nil {
		return 0, err
	}
	if stats.InFlight > 0 {
		return 0, fmt.Errorf("%w: nsqd would also drop the %d messages that members hold; stop or pause them first", driver.ErrUnsupported, stats.InFlight)
	}
	for _, q := range c.queuesOf(group) {
		_, err := askNodes(ctx, c, func(ctx context.Context, server url.URL) (struct{}, error) {
			t, err := c.askAbout(q.topic)(ctx, server)
			if _, all := c.partOf(group, t); err == nil && all {
				err = c.command(ctx, server, "topic/empty", queue{topic: q.topic})
			}
			if err == nil {
				err = c.command(ctx, server, "channel/empty", q)
			}
			return struct{}{}, err
		})
		if err != nil {
			return 0, err
		}
	}
	return int(stats.Ready + stats.Delayed), nil
}

func (c *conn) DeleteGroup(ctx context.Context, group driver.Address) error {
	if _, err := c.Stats(ctx, group); err != nil {
		return err
	}
	// The real topic's channel goes last, so that a call that fails can be repeated.
	for _, q := range slices.Backward(c.queuesOf(group)) {
		if q.topic != group.Topic && q.topic == c.topicFor(group) {
			q.channel = ""
		}
		if err := c.delete(ctx, q); err != nil {
			return err
		}
	}
	return nil
}

func (c *conn) DeleteTopic(ctx context.Context, topic string) error {
	if _, err := c.Groups(ctx, topic); err != nil {
		return err
	}
	if err := c.delete(ctx, queue{topic: backlogTopic(topic)}); err != nil {
		return err
	}
	return c.delete(ctx, queue{topic: topic})
}

// delete removes a channel, or with none the topic. nsqlookupd must forget it too, or
// the next node to have the topic would make the channel again.
func (c *conn) delete(ctx context.Context, q queue) error {
	ctx, cancel := c.tasks.Bind(ctx)
	defer cancel()
	path := "channel/delete"
	if q.channel == "" {
		path = "topic/delete"
	}
	c.forget(q)
	err := driverkit.Each(c.lookupds, func(_ int, server url.URL) error {
		return ignoreNotFound(c.web.post(ctx, server, path, c.queryFor(q), c.lookupdToken))
	})
	if err != nil {
		return err
	}
	return driverkit.Each(c.webServers(), func(_ int, server url.URL) error { return c.command(ctx, server, path, q) })
}

// command has one nsqd act on a topic or channel, if it has it.
func (c *cluster) command(ctx context.Context, server url.URL, path string, q queue) error {
	return ignoreNotFound(c.web.post(ctx, server, path, c.queryFor(q), driver.Secret{}))
}

func ignoreNotFound(err error) error {
	if errors.Is(err, driver.ErrNotFound) {
		return nil
	}
	return err
}

func (s *settings) queryFor(q queue) url.Values {
	return url.Values{"topic": {s.topics.Native(q.topic)}, "channel": {q.channel}}
}
