package mq

import (
	"context"
	"fmt"
	"slices"

	"github.com/mq/mq/driver"
)

// GroupStats counts a group's messages. A count is -1 where the broker does not tell.
type GroupStats struct {
	Group string
	// Ready messages wait for a member. On RocketMQ this includes those in flight.
	Ready int64
	// InFlight messages are with a member.
	InFlight int64
	// Delayed messages are not due yet.
	Delayed int64
	// DeadLetters wait in the group's [DeadLetterTopic].
	DeadLetters int64
}

// Stats counts the messages of the named groups of a topic, or of all its groups
// where the broker can list them. It creates nothing.
func (c *Client) Stats(ctx context.Context, topic string, groups ...string) ([]GroupStats, error) {
	if len(groups) == 0 {
		var err error
		if groups, err = c.groupsOf(ctx, topic); err != nil {
			return nil, err
		}
	}
	all := make([]GroupStats, 0, len(groups))
	for _, group := range groups {
		queue, err := queueOf(topic, group)
		if err != nil {
			return nil, err
		}
		live, err := c.statsOf(ctx, queue)
		if err != nil {
			return nil, err
		}
		dead, err := c.statsOf(ctx, deadLettersOf(queue))
		if err != nil {
			return nil, err
		}
		all = append(all, GroupStats{group, live.Ready, live.InFlight, live.Delayed, dead.Ready + max(dead.InFlight, 0)})
	}
	return all, nil
}

func (c *Client) groupsOf(ctx context.Context, topic string) (groups []string, err error) {
	if err := driver.CheckDerivedName("topic", topic, deadKind); err != nil {
		return nil, err
	}
	err = c.inspect(ctx, func(ctx context.Context, inspector driver.Inspector) (err error) {
		groups, err = inspector.Groups(ctx, topic)
		return err
	})
	// A broker may have groups of other programs, under names that ours cannot have.
	groups = slices.DeleteFunc(groups, func(group string) bool { return driver.CheckName("group", group) != nil })
	slices.Sort(groups)
	return groups, err
}

func (c *Client) statsOf(ctx context.Context, queue driver.Address) (stats driver.Stats, err error) {
	err = c.inspect(ctx, func(ctx context.Context, inspector driver.Inspector) (err error) {
		stats, err = inspector.Stats(ctx, queue)
		return err
	})
	return stats, err
}

func (c *Client) inspect(ctx context.Context, ask func(context.Context, driver.Inspector) error) error {
	inspector, ok := c.conn.(driver.Inspector)
	if !ok {
		return fmt.Errorf("%w: %s does not count messages", ErrUnsupported, c.caps.Broker)
	}
	return c.call(ctx, func(ctx context.Context) error { return ask(ctx, inspector) })
}
