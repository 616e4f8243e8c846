package rabbit

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rabbit/internal/ladder"
)

// maxStarting bounds the rungs that Provision creates at once. They slow each
// other, and one that takes 5 s can be the end of a node's dead-lettering.
const maxStarting = 4

func (c *conn) Plan(_ context.Context, usage driver.Usage) ([]driver.Resource, error) {
	p, err := c.plan(usage)
	if err != nil {
		return nil, err
	}
	for _, r := range ladder.Rungs() {
		p.add(rung(r)...)
	}
	var described []driver.Resource
	for _, r := range p.resources {
		described = append(described, r.describe())
	}
	if usage.User != "" {
		described = append(described, p.grant(c.vhost, usage.User))
	}
	return described, nil
}

func (c *conn) Provision(ctx context.Context, usage driver.Usage) error {
	p, err := c.plan(usage)
	if err != nil {
		return err
	}
	if err := c.auxiliary.ensure(ctx, p.resources); err != nil {
		return classify(err)
	}
	rungs := ladder.Rungs()
	err = driverkit.Each(make([]struct{}, maxStarting), func(first int, _ struct{}) (err error) {
		for i := first; i < len(rungs) && err == nil; i += maxStarting {
			err = c.auxiliary.ensure(ctx, rung(rungs[i]))
		}
		return err
	})
	if err != nil {
		return classify(err)
	}
	if usage.User != "" {
		return fmt.Errorf("%w: all else is provisioned, but AMQP cannot grant permissions; run: %s",
			driver.ErrUnsupported, p.grant(c.vhost, usage.User).Detail)
	}
	return nil
}

// plan is what a usage needs besides the rungs: resources in the order of
// declaring, and permissions as sets of regular expressions.
type plan struct {
	resources              []resource
	listed                 map[driver.Resource]bool
	configure, write, read map[string]bool
	release                release
}

func (l *layout) plan(usage driver.Usage) (*plan, error) {
	p := &plan{release: l.release, listed: map[driver.Resource]bool{}, configure: map[string]bool{}, write: map[string]bool{}, read: map[string]bool{}}
	p.add(ladderFrame()...)
	for _, intake := range usage.Receives { // first, as an ordered group has a queue of its own kind
		if group := l.place(intake.Address); intake.Mode == driver.Ordered && !group.theirs {
			marker, _ := l.modeMarker(intake)
			plain := l.queue(group.queue, amqp.Table{})
			p.add(marker, orderedQueue(plain))
			p.listed[plain.describe()] = true
		}
	}
	for _, to := range usage.Publishes {
		p.publishes(l, to)
	}
	for _, intake := range usage.Receives {
		if err := l.supports(intake); err != nil {
			return nil, err
		}
		p.receives(l, intake)
	}
	return p, nil
}

func (p *plan) add(resources ...resource) {
	for _, r := range resources {
		if d := r.describe(); !p.listed[d] {
			p.listed[d], p.resources = true, append(p.resources, r)
		}
	}
}

func (p *plan) publishes(l *layout, to driver.Address) {
	if topic := l.topic(to.Topic); l.traits(to.Topic).NoGroups {
		p.add(append(topic.needs, labelExchange(topic), bypassBacklog(topic))...)
		allow(p.write, topic.exchange, labelExchange(topic).name)
		return
	}
	_, backlog := l.backlog(to.Topic)
	place := l.place(to)
	relay, relaying := place.relay()
	p.add(slices.Concat(backlog, place.needs, relaying)...)
	if to.Group != "" {
		p.add(enrolment(l.topic(to.Topic), place.queue)...)
	}
	allow(p.write, ladderName, place.exchange)
	if !place.theirs {
		p.looksAt(relay)
	}
	if t := place.tally(); !l.traits(to.Topic).Internal {
		p.add(t.needs()...)
		p.looksAt(t.queue.name)
	}
}

func (p *plan) receives(l *layout, intake driver.Intake) {
	if intake.Mode == driver.Private {
		topic := l.topic(intake.Topic)
		p.add(topic.needs...)
		own := regexp.QuoteMeta(privatePrefix(topic)) + ".*"
		p.configure[own], p.write[own], p.read[own] = true, true, true
		allow(p.read, topic.exchange)
		if !l.traits(intake.Topic).NoGroups {
			p.add(l.broadcastRelay(topic)...)
			p.looksAt(broadcastName(topic))
			allow(p.write, broadcastName(topic))
			allow(p.read, groupsMarker(topic).name)
		}
		return
	}
	p.publishes(l, intake.Address)
	if intake.DeadLetters != (driver.Address{}) {
		p.publishes(l, intake.DeadLetters)
	}
	if name, has := l.deadLetterExchanges[intake.Topic]; has {
		p.add(theirExchange(name)...)
		allow(p.write, name)
	}
	group := l.place(intake.Address)
	if allow(p.read, group.queue); group.theirs {
		return
	}
	marker, anchor := l.modeMarker(intake)
	token := l.tokenQueue(group.queue)
	p.looksAt(group.queue, token.name)
	allow(p.read, marker.name)
	if backlog, _ := l.backlog(intake.Topic); backlog != "" {
		p.looksAt(backlog)
	}
	if intake.Mode == driver.Ordered {
		p.add(marker, anchor, token)
	}
	if q := presenceQueue(group); l.hasPresence(intake) {
		p.add(q)
		p.looksAt(q.name)
	}
	if topic := l.topic(intake.Topic); !l.traits(intake.Topic).Internal {
		p.looksAt(topic.tally().queue.name)
	}
}

// looksAt lets the user read queues, and declare them passively.
func (p *plan) looksAt(queues ...string) {
	if allow(p.read, queues...); p.release.lookingNeedsConfigure() {
		allow(p.configure, queues...)
	}
}

func allow(permission map[string]bool, names ...string) {
	for _, name := range names {
		if name == "" {
			name = "amq.default"
		}
		permission[regexp.QuoteMeta(name)] = true
	}
}

func (p *plan) grant(vhost, user string) driver.Resource {
	words := []string{"rabbitmqctl set_permissions -p", shellQuote(vhost), "--", shellQuote(user)}
	for _, permission := range []map[string]bool{p.configure, p.write, p.read} {
		words = append(words, shellQuote("^("+strings.Join(slices.Sorted(maps.Keys(permission)), "|")+")$"))
	}
	return driver.Resource{Kind: "grant", Name: user, Detail: strings.Join(words, " ")}
}

func shellQuote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }
