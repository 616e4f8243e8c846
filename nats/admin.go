package nats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq/driver"
)

// Purge moves a consumer to the end of its stream. That would also drop what members
// hold, so beside them it takes the ready messages as one of them would.
func (c *conn) Purge(ctx context.Context, address driver.Address) (int, error) {
	return call(ctx, c, "purge a group", func(ctx context.Context, a api) (purged int, err error) {
		g, err := a.findGroup(ctx, address)
		if err != nil {
			return 0, err
		}
		if purged, err = a.countSchedules(ctx, g, g.name); purged > 0 {
			err = g.own.Purge(ctx, jetstream.WithPurgeSubject(g.schedules(g.name)+"*"))
		}
		members := 0
		if err == nil {
			members, err = g.countMembers(ctx)
		}
		for _, each := range g.consumers {
			n := 0
			switch {
			case err != nil:
			case members == 0 && each.Config.Metadata[metaLayout] != "":
				n = int(each.NumPending) + each.NumAckPending
				_, err = a.js.ResetConsumerToSequence(ctx, each.Stream, each.Name, each.stream.CachedInfo().State.LastSeq+1)
			default:
				n, err = a.discard(ctx, each)
			}
			purged += n
		}
		return purged, err
	})
}

func (a api) discard(ctx context.Context, c consumer) (discarded int, err error) {
	from, err := c.stream.Consumer(ctx, c.Name)
	for most, before := int(c.NumPending)+c.NumAckPending, -1; err == nil && before < discarded && discarded < most; {
		var batch jetstream.MessageBatch
		a.sending(c.nextSubject())
		if batch, err = from.FetchNoWait(min(most-discarded, 32)); err != nil {
			break
		}
		before = discarded
		for m := range batch.Messages() {
			if err = errors.Join(err, m.DoubleAck(ctx)); err == nil {
				discarded++
			}
		}
		err = errors.Join(err, batch.Error())
	}
	return discarded, err
}

func (c *conn) DeleteGroup(ctx context.Context, address driver.Address) error {
	defer c.forget(address.Topic)
	return c.do(ctx, "delete a group", func(ctx context.Context, a api) error {
		g, err := a.findGroup(ctx, address)
		if err == nil && g.own != nil {
			err = a.deleteOwn(ctx, g)
		}
		if err == nil && g.plain != nil {
			err = g.plain.DeleteConsumer(ctx, g.consumers[0].Name)
		}
		return err
	})
}

// deleteOwn takes the group's consumer last, so that a call that fails can be repeated.
func (a api) deleteOwn(ctx context.Context, g *group) error {
	groups, err := g.ownGroups(ctx)
	if err != nil {
		return err
	}
	subjects := []string{g.schedules(g.name) + "*", g.lock(g.name), g.groupSubject(g.name)}
	if slices.Equal(groups, []string{g.name}) { // the topic is to keep messages for a first group again
		subjects = append(subjects, g.all)
		err = a.setRetention(ctx, g.topic, jetstream.LimitsPolicy)
	}
	for _, subject := range subjects {
		if err == nil {
			err = g.own.Purge(ctx, jetstream.WithPurgeSubject(subject))
		}
	}
	for _, name := range []string{g.name + membersSuffix, g.name} {
		if err == nil {
			err = ifFound(g.own.DeleteConsumer(ctx, name))
		}
	}
	return err
}

// DeleteTopic leaves a plain client's stream, unless the topic is that stream by name.
func (c *conn) DeleteTopic(ctx context.Context, name string) error {
	defer c.forget(name)
	return c.do(ctx, "delete a topic", func(ctx context.Context, a api) error {
		t, err := a.existingTopic(ctx, name)
		if err == nil && t.own != nil {
			err = a.js.DeleteStream(ctx, t.stream)
		}
		if err == nil && t.plain != nil && t.plainFilter == "" {
			err = a.js.DeleteStream(ctx, t.plain.CachedInfo().Config.Name)
		}
		return err
	})
}

func (c *conn) Provision(ctx context.Context, usage driver.Usage) error {
	if usage.User != "" {
		return fmt.Errorf("%w: NATS keeps permissions in its configuration or a JWT; copy the grants of the plan there, and provision without a user", driver.ErrUnsupported)
	}
	return c.do(ctx, "provision", func(ctx context.Context, a api) (err error) {
		for _, intake := range intakesOf(usage) {
			var g *group
			if intake.Group == "" || intake.Mode == driver.Private {
				_, err = a.ensureTopic(ctx, intake.Topic)
			} else if g, err = a.declare(ctx, intake.Address); err == nil && intake.Mode == driver.Ordered {
				_, err = a.fixMode(ctx, g, intake)
			}
			if err != nil {
				return stillComing(err)
			}
		}
		return nil
	})
}

// intakesOf counts an address that is published to as a guest, who fixes no mode.
func intakesOf(usage driver.Usage) []driver.Intake {
	intakes := slices.Clone(usage.Receives)
	for _, to := range usage.Publishes {
		intakes = append(intakes, driver.Intake{Address: to, Guest: true})
	}
	return intakes
}

func (c *conn) Plan(ctx context.Context, usage driver.Usage) ([]driver.Resource, error) {
	return call(ctx, c, "plan", func(ctx context.Context, a api) (plan []driver.Resource, err error) {
		add := func(kind, name, detail string) {
			if r := (driver.Resource{Kind: kind, Name: name, Detail: detail}); !slices.Contains(plan, r) {
				plan = append(plan, r)
			}
		}
		grant := func(subjects ...string) {
			for _, subject := range subjects {
				if usage.User != "" {
					add("grant", subject, "publish, for "+usage.User)
				}
			}
		}
		for _, intake := range intakesOf(usage) {
			t, err := a.findTopic(ctx, intake.Topic)
			if err != nil {
				return nil, err
			}
			add("stream", t.stream, "subjects "+strings.Join(t.subjects(), ", "))
			streams, name := []string{t.stream}, a.consumerOf(intake.Group)
			grant(apiPrefix+"STREAM.INFO."+t.stream, t.internal(">"))
			if t.plain != nil {
				streams = append(streams, t.plain.CachedInfo().Config.Name)
				grant(apiPrefix+"STREAM.NAMES", apiPrefix+"STREAM.INFO."+strings.TrimSuffix(t.stream, sideSuffix), apiPrefix+"STREAM.INFO."+streams[1])
			}
			if subject, err := t.publishSubject(); err == nil && intake.Guest {
				grant(subject)
			}
			if intake.Group == "" {
				continue
			}
			for _, stream := range streams {
				grant(apiPrefix+"CONSUMER.INFO."+stream+".*", apiPrefix+"CONSUMER.MSG.NEXT."+stream+".*", "$JS.ACK."+stream+".>", "$JS.ACK.*.*."+stream+".>")
				name := name
				if stream != t.stream {
					name += t.plainSuffix()
				}
				switch intake.Mode {
				case driver.Private:
					grant(apiPrefix+"CONSUMER.CREATE."+stream+".>", apiPrefix+"CONSUMER.DELETE."+stream+".*")
					continue
				case driver.Ordered:
					grant(apiPrefix + "CONSUMER.RESET." + stream + ".*")
				}
				add("consumer", name, "of stream "+stream)
			}
			switch {
			case intake.Mode == driver.Private:
				grant(apiPrefix+"CONSUMER.LIST."+t.stream, apiPrefix+"STREAM.MSG.*."+t.stream, apiPrefix+"STREAM.PURGE."+t.stream)
				continue
			case intake.Mode == driver.Ordered:
				add("consumer", name+membersSuffix, "of stream "+t.stream)
				grant(apiPrefix+"STREAM.MSG.GET."+t.stream, a.inboxes())
			case !intake.Guest:
				grant(apiPrefix+"CONSUMER.CREATE."+t.stream+"."+name+membersSuffix+".>", apiPrefix+"STREAM.MSG.GET."+t.stream)
			}
			add("consumer", keeperName, "of stream "+t.stream)
		}
		if usage.User != "" {
			add("grant", a.inboxes(), "subscribe, for "+usage.User)
		}
		return plan, nil
	})
}

func (c *conn) inboxes() string {
	return cmp.Or(c.cfg.Params.Text(keyInboxPrefix), "_INBOX") + ".>"
}
