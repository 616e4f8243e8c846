package rabbit

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rabbit/internal/ladder"
)

func (*conn) Groups(context.Context, string) ([]string, error) {
	return nil, fmt.Errorf("%w: AMQP cannot list a topic's groups; name them, or see rabbitmqctl list_queues", driver.ErrUnsupported)
}

func (c *conn) Stats(ctx context.Context, group driver.Address) (driver.Stats, error) {
	w, err := c.control.Get(ctx)
	if err != nil {
		return driver.Stats{}, err
	}
	state, err := w.Inspect(ctx, c.place(group).queue)
	if missing(err) {
		return driver.Stats{}, nil
	}
	return driver.Stats{Ready: int64(state.Messages), InFlight: -1, Delayed: -1}, classify(err)
}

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
	w, err := c.control.Get(ctx)
	if err != nil {
		return err
	}
	if _, err := ensure(ctx, w, p.resources...); err != nil {
		return err
	}
	var declaring sync.WaitGroup
	rungs := ladder.Rungs()
	failures := make([]error, len(rungs))
	for i, r := range rungs {
		declaring.Go(func() { _, failures[i] = ensure(ctx, w, rung(r)...) })
	}
	declaring.Wait()
	if err := cmp.Or(failures...); err != nil {
		return err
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
}

func (l *layout) plan(usage driver.Usage) (*plan, error) {
	p := &plan{listed: map[driver.Resource]bool{}, configure: map[string]bool{}, write: map[string]bool{}, read: map[string]bool{}}
	p.add(ladderFrame()...)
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
	_, backlog := l.backlog(to.Topic)
	place := l.place(to)
	p.add(slices.Concat(backlog, place.needs, place.relay())...)
	allow(p.write, ladderName, place.exchange)
}

func (p *plan) receives(l *layout, intake driver.Intake) {
	if intake.Mode == driver.Private {
		topic := l.topic(intake.Topic)
		p.add(topic.needs...)
		own := regexp.QuoteMeta(privatePrefix(topic)) + ".*"
		p.configure[own], p.write[own], p.read[own] = true, true, true
		allow(p.read, topic.exchange)
		return
	}
	p.publishes(l, intake.Address)
	if intake.DeadLetters != (driver.Address{}) {
		p.publishes(l, intake.DeadLetters)
	}
	group := l.place(intake.Address)
	allow(p.read, group.queue)
	if backlog, _ := l.backlog(intake.Topic); backlog != "" {
		allow(p.read, backlog)
	}
	if group.theirs {
		return
	}
	marker, anchor := l.modeMarker(intake)
	p.add(marker, anchor)
	if intake.Mode == driver.Ordered {
		baton := l.batonQueue(group.queue)
		p.add(baton)
		allow(p.read, baton.name)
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
