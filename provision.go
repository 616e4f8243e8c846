package mq

import (
	"context"
	"fmt"
	"slices"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/stored"
)

// Needs is what an application will do, for a broker on which it may not create
// things itself. Elsewhere nothing has to be made beforehand.
type Needs struct {
	// Publish lists the topics that it publishes to.
	Publish []string
	// Subscribe lists its subscriptions.
	Subscribe []SubscriptionNeeds
	// Request lists the topics that it gives to [Client.Request].
	Request []string
	// Respond lists its calls to [Client.Respond].
	Respond []SubscriptionNeeds
	// ProducerGroups lists the groups that it gives to [Client.TxProducer].
	ProducerGroups []string
	// User, if set, is the application's account, which is to be granted all this.
	User string
}

// SubscriptionNeeds are the arguments of one call to [Client.Subscribe].
type SubscriptionNeeds struct {
	Topic, Group string
	Options      []SubscribeOption
}

// Resource is one thing that a broker must have, in the broker's own terms.
type Resource = driver.Resource

// Plan lists the topics, queues, groups and grants that needs call for, those
// behind retries, dead letters and transactions included. It changes nothing.
func (c *Client) Plan(ctx context.Context, needs Needs) (resources []Resource, err error) {
	usage, err := c.usageOf(needs)
	if err != nil {
		return nil, err
	}
	err = c.call(ctx, func(ctx context.Context) (err error) {
		resources, err = c.provisioner().Plan(ctx, usage)
		return err
	})
	return resources, err
}

// Provision creates whatever of the [Client.Plan] is missing. It is for a client
// that was opened with an administrator's credentials.
func (c *Client) Provision(ctx context.Context, needs Needs) error {
	usage, err := c.usageOf(needs)
	if err != nil {
		return err
	}
	for _, sub := range slices.Concat(needs.Subscribe, needs.Respond) {
		cfg, _ := subscriptionOf(sub.Topic, sub.Group, sub.Options) // usageOf has checked it
		if err := c.placeIfNew(ctx, cfg); err != nil {
			return err
		}
	}
	return c.call(ctx, func(ctx context.Context) error { return c.provisioner().Provision(ctx, usage) })
}

func (c *Client) usageOf(needs Needs) (driver.Usage, error) {
	usage := driver.Usage{User: needs.User}
	publish := func(to driver.Address) {
		if to.Topic != "" && !slices.Contains(usage.Publishes, to) {
			usage.Publishes = append(usage.Publishes, to)
		}
	}
	receive := func(cfg consume.Config) {
		intake := cfg.Intake()
		usage.Receives = append(usage.Receives, intake)
		if publish(intake.DeadLetters); intake.DeadLetters.Topic != "" && intake.DeadLetters != cfg.Queue {
			// Redrive and DeadLetters read them.
			usage.Receives = append(usage.Receives, (&consume.Config{Queue: intake.DeadLetters}).Intake())
		}
	}

	for _, topic := range slices.Concat(needs.Publish, needs.Request) {
		if err := driver.CheckName("topic", topic); err != nil {
			return usage, err
		}
		publish(driver.Address{Topic: topic})
	}
	for _, sub := range slices.Concat(needs.Subscribe, needs.Respond) {
		cfg, err := subscriptionOf(sub.Topic, sub.Group, sub.Options)
		if err != nil {
			return usage, err
		}
		if err := cfg.Fit(c.caps); err != nil {
			return usage, err
		}
		receive(cfg)
	}
	replied := slices.Clone(needs.Request)
	for _, sub := range needs.Respond {
		replied = append(replied, sub.Topic)
		publish(driver.Address{Topic: stored.Replies(sub.Topic).Topic})
	}
	slices.Sort(replied)
	for _, topic := range slices.Compact(replied) {
		receive(consume.Config{Queue: stored.Replies(topic), Mode: driver.Private})
	}
	for _, group := range needs.ProducerGroups {
		if err := driver.CheckName("producer group", group); err != nil {
			return usage, err
		}
		usage.ProducerGroups = append(usage.ProducerGroups, group)
		publish(stored.Halves(group))
		receive(consume.Config{Queue: stored.Halves(group)})
		publish(driver.Address{Topic: stored.Notices(group).Topic})
		receive(consume.Config{Queue: stored.Notices(group), Mode: driver.Private})
	}
	return usage, nil
}

func (c *Client) provisioner() driver.Provisioner {
	if own, ok := c.conn.(driver.Provisioner); ok {
		return own
	}
	return declarer{c}
}

// declarer provisions a broker on which groups are all that there is to make.
type declarer struct{ *Client }

func (d declarer) Plan(_ context.Context, usage driver.Usage) (resources []Resource, err error) {
	for _, intake := range usage.Receives {
		if intake.Mode != driver.Private {
			resources = append(resources, Resource{Kind: "group", Name: intake.Group, Detail: "of topic " + intake.Topic})
		}
	}
	return resources, d.checkUser(usage)
}

func (d declarer) Provision(ctx context.Context, usage driver.Usage) error {
	err := d.checkUser(usage)
	for _, intake := range usage.Receives {
		if err == nil && intake.Mode != driver.Private {
			err = d.conn.Declare(ctx, intake.Address)
		}
	}
	return err
}

func (d declarer) checkUser(usage driver.Usage) error {
	if usage.User != "" {
		return fmt.Errorf("%w: %s keeps no grants", ErrUnsupported, d.caps.Broker)
	}
	return nil
}
