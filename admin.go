package mq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/dsn"
	"github.com/mq/mq/internal/stored"
)

// GroupStats counts a group's messages. A figure is -1 where the broker does not tell.
type GroupStats struct {
	Group string
	// Ready messages wait for a member.
	Ready int64
	// InFlight messages are with a member.
	InFlight int64
	// Delayed messages are not due yet, or wait to be retried.
	Delayed int64
	// DeadLetters wait in the group's [DeadLetterTopic].
	DeadLetters int64
	// Members are connected.
	Members int64
	// OldestAge is how long the oldest ready message has waited, or 0 if none is ready.
	OldestAge time.Duration
}

// Topics lists the users' topics, without those that the library derives.
func (c *Client) Topics(ctx context.Context) (topics []string, err error) {
	err = callAs(ctx, c, func(ctx context.Context, admin driver.Administrator) (err error) {
		topics, err = admin.Topics(ctx)
		return err
	})
	return usersNames(topics), err
}

// Stats counts the messages of the named groups of a topic, or of all its groups
// where the broker can list them. It creates nothing, and a name that does not exist
// is [ErrNotFound].
func (c *Client) Stats(ctx context.Context, topic string, groups ...string) ([]GroupStats, error) {
	if len(groups) == 0 {
		var err error
		if groups, err = c.groupsOf(ctx, topic); err != nil {
			return nil, c.suggest(ctx, driver.Address{Topic: topic}, err)
		}
	}
	all := make([]GroupStats, 0, len(groups))
	for _, group := range groups {
		queue, err := stored.Queue(topic, group)
		if err != nil {
			return nil, err
		}
		live, err := c.statsOf(ctx, queue)
		if err != nil {
			return nil, c.suggest(ctx, queue, err)
		}
		dead, err := c.statsOf(ctx, stored.DeadLetters(queue))
		if err != nil {
			return nil, err
		}
		age := time.Duration(-min(live.Ready, 1))
		if live.Ready > 0 && !live.Oldest.IsZero() {
			age = max(time.Since(live.Oldest), 0)
		}
		all = append(all, GroupStats{group, live.Ready, live.InFlight, live.Delayed, dead.Ready + max(dead.InFlight, 0), live.Members, age})
	}
	return all, nil
}

// Peek returns up to n of the messages that wait in a group, and leaves them there at
// no cost in attempts. Answering one is [ErrLeaseLost].
func (c *Client) Peek(ctx context.Context, topic, group string, n int) ([]*Delivery, error) {
	queue, err := stored.Queue(topic, group)
	if err := cmp.Or(err, require(n > 0, "Peek needs a count of 1 or more")); err != nil {
		return nil, err
	}
	if _, err := c.statsOf(ctx, queue); err != nil { // joining would create it
		return nil, c.suggest(ctx, queue, err)
	}
	var found []*Delivery
	for d, err := range c.list(ctx, queue, n) {
		if err != nil {
			return nil, err
		}
		found = append(found, d)
	}
	return found, nil
}

// Purge discards the messages that wait in a group, and says how many. Its dead letters
// stay, as do those that members hold and delayed ones that the broker keeps apart.
func (c *Client) Purge(ctx context.Context, topic, group string) (purged int, err error) {
	queue, err := stored.Queue(topic, group)
	if err != nil {
		return 0, err
	}
	err = callAs(ctx, c, func(ctx context.Context, admin driver.Administrator) error {
		n, err := admin.Purge(ctx, queue)
		purged += n
		return err
	})
	return purged, c.suggest(ctx, queue, err)
}

// Rewind has a group get every message stored since a time again, as far as the broker
// has kept them. Where the group had not come that far, it skips those before. While it
// has a member that is [ErrInvalid], and without [Capabilities.History] [ErrUnsupported].
func (c *Client) Rewind(ctx context.Context, topic, group string, to time.Time) error {
	queue, err := stored.Queue(topic, group)
	if err := cmp.Or(err, require(!to.IsZero(), "Rewind needs a time; time.Unix(0, 0) takes all that the broker has")); err != nil {
		return err
	}
	return c.inHistory(ctx, queue, to, func(history driver.Historian, ctx context.Context, queue driver.Address, to time.Time) error {
		if err := c.refuseMembers(ctx, queue); err != nil {
			return err
		}
		return history.Seek(ctx, queue, to)
	})
}

// inHistory places a group at a time.
func (c *Client) inHistory(ctx context.Context, queue driver.Address, at time.Time, place func(driver.Historian, context.Context, driver.Address, time.Time) error) error {
	history, ok := c.conn.(driver.Historian)
	switch {
	case !ok:
		return fmt.Errorf("%w: %s keeps no message once it is finished, so it has no history to go back in", ErrUnsupported, c.caps.Broker)
	case stored.IsDeadLetterTopic(queue.Topic):
		return fmt.Errorf("%w: a dead-letter topic has one queue for all its readers, which none may move", ErrInvalid)
	case time.Until(at) > time.Minute: // clocks differ
		return fmt.Errorf("%w: %s is in the future", ErrInvalid, at.Format(time.RFC3339))
	case at.Unix() < 0:
		at = time.Unix(0, 0)
	}
	return c.call(ctx, func(ctx context.Context) error { return place(history, ctx, queue, at) })
}

// DeleteGroup removes a group with its messages, retries and dead letters. While it has
// a member, which would only create it again, that is [ErrInvalid].
func (c *Client) DeleteGroup(ctx context.Context, topic, group string) error {
	queue := driver.Address{Topic: topic, Group: group}
	if err := cmp.Or(driver.CheckName("topic", topic), driver.CheckName("group", group)); err != nil {
		return err
	}
	if err := c.refuseMembers(ctx, queue); err != nil {
		return err
	}
	return callAs(ctx, c, func(ctx context.Context, admin driver.Administrator) error { return deleteGroup(ctx, admin, queue) })
}

// DeleteTopic removes a topic, after [Client.DeleteGroup] on each of its groups. If one
// of those has a member, it removes nothing.
func (c *Client) DeleteTopic(ctx context.Context, topic string) error {
	if err := driver.CheckName("topic", topic); err != nil {
		return err
	}
	groups, err := c.groupsOf(ctx, topic)
	err = c.suggest(ctx, driver.Address{Topic: topic}, err)
	for _, group := range groups {
		if err == nil {
			err = c.refuseMembers(ctx, driver.Address{Topic: topic, Group: group})
		}
	}
	if err != nil {
		return err
	}
	return callAs(ctx, c, func(ctx context.Context, admin driver.Administrator) error {
		for _, group := range groups {
			if err := deleteGroup(ctx, admin, driver.Address{Topic: topic, Group: group}); err != nil {
				return err
			}
		}
		if err := ifFound(admin.DeleteTopic(ctx, stored.Replies(topic).Topic)); err != nil {
			return err
		}
		return ifFound(admin.DeleteTopic(ctx, topic))
	})
}

// deleteGroup takes the group last, so that a call that fails halfway can be repeated.
func deleteGroup(ctx context.Context, admin driver.Administrator, queue driver.Address) error {
	dead := stored.DeadLetters(queue)
	err := ifFound(admin.DeleteGroup(ctx, dead))
	if err == nil {
		err = ifFound(admin.DeleteTopic(ctx, dead.Topic))
	}
	if err == nil {
		err = ifFound(admin.DeleteGroup(ctx, queue))
	}
	return err
}

// refuseMembers gives a broker a moment to notice those that have just left.
func (c *Client) refuseMembers(ctx context.Context, queue driver.Address) error {
	for began := time.Now(); ; {
		stats, err := c.statsOf(ctx, queue)
		switch {
		case err != nil || stats.Members <= 0:
			return c.suggest(ctx, queue, err)
		case time.Since(began) > 2*time.Second:
			return fmt.Errorf("%w: group %q of topic %q has %d connected members; stop them first", ErrInvalid, queue.Group, queue.Topic, stats.Members)
		}
		_ = backoff.Sleep(ctx, 100*time.Millisecond)
	}
}

// suggest names the nearest that does exist, if err says that a name does not.
func (c *Client) suggest(ctx context.Context, queue driver.Address, err error) error {
	if !errors.Is(err, ErrNotFound) {
		return err
	}
	what, name := fmt.Sprintf("topic %q has no group %q", queue.Topic, queue.Group), queue.Group
	others, listErr := c.groupsOf(ctx, queue.Topic)
	if queue.Group == "" || errors.Is(listErr, ErrNotFound) {
		what, name = fmt.Sprintf("there is no topic %q", queue.Topic), queue.Topic
		others, _ = c.Topics(ctx)
	}
	if len(others) > 0 {
		what += fmt.Sprintf("; did you mean %q?", dsn.Nearest(name, others))
	}
	return fmt.Errorf("%w: %s", ErrNotFound, what)
}

func (c *Client) groupsOf(ctx context.Context, topic string) (groups []string, err error) {
	if err := stored.CheckTopic(topic); err != nil {
		return nil, err
	}
	err = callAs(ctx, c, func(ctx context.Context, inspector driver.Inspector) (err error) {
		groups, err = inspector.Groups(ctx, topic)
		return err
	})
	return usersNames(groups), err
}

func (c *Client) statsOf(ctx context.Context, queue driver.Address) (stats driver.Stats, err error) {
	err = callAs(ctx, c, func(ctx context.Context, inspector driver.Inspector) (err error) {
		stats, err = inspector.Stats(ctx, queue)
		return err
	})
	if stored.IsDeadLetterTopic(queue.Topic) { // its queue may come only with the first dead letter
		err = ifFound(err)
	}
	return stats, err
}

// callAs calls one of the driver's optional interfaces.
func callAs[Optional any](ctx context.Context, c *Client, do func(context.Context, Optional) error) error {
	optional, ok := c.conn.(Optional)
	if !ok {
		return fmt.Errorf("%w: the %s driver is no %v", ErrUnsupported, c.caps.Broker, reflect.TypeFor[Optional]())
	}
	return c.call(ctx, func(ctx context.Context) error { return do(ctx, optional) })
}

// usersNames leaves out derived names, and other programs' that ours cannot have.
func usersNames(names []string) []string {
	slices.Sort(names)
	return slices.Compact(slices.DeleteFunc(names, func(name string) bool { return driver.CheckName("", name) != nil }))
}

func ifFound(err error) error {
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}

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
		if err := cmp.Or(err, cfg.Fit(c.caps)); err != nil {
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
