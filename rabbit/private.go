package rabbit

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// A private queue refuses messages while it dies, and for as long as its node is
// down, and the publisher is told that the whole topic did. So it is not bound to
// the topic, but to the way out of a relay, which asks for no confirms:
//
//	(topic) ─▶ (gate) ┄▶ (in) ─▶ [relay] ┄▶ (out) ─▶ [private queue]
//
// The gate is bound to the private queues under keys that no message has, and
// so passes everything to its alternate exchange. It is deleted with the last of
// them, and a topic with no group then keeps its messages again.
const (
	privateStem = "mq/private/"

	// A subscriber that falls further behind loses its oldest messages.
	privateLength = 100_000
	privateBytes  = 256 << 20

	// groupPoll is how often a guest looks whether its topic has a group.
	groupPoll = 500 * time.Millisecond
)

// labelExchange leads to one private queue of a topic that never has a group. Such a
// topic needs no relay, as no refusal matters there.
func labelExchange(topic place) exchange {
	return exchange{name: privatePrefix(topic) + "labels", kind: amqp.ExchangeDirect}
}

// bypassBacklog makes a topic match every message, so that none reaches its alternate exchange.
func bypassBacklog(topic place) binding {
	return binding{from: topic.exchange, to: labelExchange(topic).name, toExchange: true}
}

func privatePrefix(topic place) string { return privateStem + topic.name + "/" }

func (l *layout) privateQueue(name string) queue {
	return queue{name: name, exclusive: true, args: l.withTimeout(amqp.Table{
		"x-queue-type": "classic", "x-overflow": "drop-head",
		"x-max-length": int32(privateLength), "x-max-length-bytes": int32(privateBytes),
	})}
}

func broadcastName(topic place) string { return "mq/broadcast/" + topic.name }
func broadcastIn(topic place) string   { return privatePrefix(topic) + "in" }
func broadcastOut(topic place) string  { return privatePrefix(topic) + "out" }

func (l *layout) broadcastRelay(topic place) []resource {
	relay := queue{name: broadcastName(topic), differences: l.log, mustBeSeen: true, args: amqp.Table{
		"x-queue-type": l.queueType, "x-message-ttl": int32(0), "x-dead-letter-exchange": broadcastOut(topic),
	}}
	if l.queueType == quorum {
		relay.args["x-dead-letter-strategy"] = "at-most-once"
	}
	return []resource{
		relay,
		exchange{name: broadcastOut(topic), kind: amqp.ExchangeFanout, internal: true},
		exchange{name: broadcastIn(topic), kind: amqp.ExchangeFanout, internal: true},
		binding{from: broadcastIn(topic), to: relay.name},
	}
}

// gate leads from an exchange into a topic's relay.
type gate struct {
	exchange
	pin    binding    // keeps it for as long as one private queue lasts
	inputs []resource // the bindings that bring it messages
}

func newGate(topic place, name, queue, from string) gate {
	g := gate{exchange: exchange{
		name: privatePrefix(topic) + name, kind: amqp.ExchangeDirect, alternate: broadcastIn(topic),
		internal: true, autoDelete: true, transient: true,
	}}
	g.pin = binding{from: g.name, to: queue, key: queue}
	for _, key := range topic.bindings {
		g.inputs = append(g.inputs, binding{from: from, to: g.name, key: key, toExchange: true})
	}
	return g
}

func (m *member) open(ctx context.Context, g gate) error {
	for tries := 1; ; tries++ {
		_, err := ensure(ctx, m.wire, g.exchange, g.pin)
		if err == nil {
			_, err = ensure(ctx, m.wire, g.inputs...)
			return err
		}
		if !missing(err) || tries == 5 { // the last subscriber may have taken it along just then
			return err
		}
	}
}

// private is the topology of one private receiver.
type private struct {
	*member
	topic    place
	gate     gate // from the topic
	direct   bool // the queue is bound to the topic itself
	bound    bool // so that choice has been made
	guest    bool // it must leave the topic's backlog working
	backlog  []resource
	labelled []resource // bring it what is addressed to its label
	grouped  bool       // the guest has found that the topic has a group
}

func (m *member) joinPrivate(ctx context.Context, intake driver.Intake) (r driver.Receiver, err error) {
	p := &private{member: m, topic: m.client.topic(intake.Topic), direct: m.client.traits(intake.Topic).NoGroups}
	m.queue = privatePrefix(p.topic) + rand.Text()
	if labels := labelExchange(p.topic); p.direct {
		p.labelled = []resource{labels, bypassBacklog(p.topic), binding{from: labels.name, to: m.queue, key: intake.Group}}
	}
	p.gate = newGate(p.topic, "gate", m.queue, p.topic.exchange)
	_, p.backlog = m.client.backlog(intake.Topic)
	if p.guest = intake.Guest && !p.direct && !p.topic.theirs; p.guest {
		if err := p.admitGuest(ctx, intake.Topic); err != nil {
			return nil, err
		}
	}
	if _, err = ensure(ctx, m.wire, m.client.privateQueue(m.queue)); err != nil {
		return nil, err
	}
	if err = p.bind(ctx); err == nil {
		if p.topic.theirs && p.direct {
			m.keyedBy = p.topic.exchange
		} else if p.topic.theirs {
			m.keyedBy = broadcastOut(p.topic)
		}
		r, err = m.joinShared(ctx, intake.Window, true)
	}
	if err != nil {
		m.client.tasks.Go(func() { _ = m.deleteQueue() })
		return nil, err
	}
	m.start(p.keepUp)
	if p.guest {
		m.start(p.followGroups)
	}
	return r, nil
}

func (p *private) bind(ctx context.Context) (err error) {
	if !p.guest {
		if _, err = ensure(ctx, p.wire, p.topic.needs...); err != nil {
			return err
		}
	}
	if !p.direct {
		out := binding{from: broadcastOut(p.topic), to: p.queue}
		_, err = ensure(ctx, p.wire, append(p.client.broadcastRelay(p.topic), out)...)
		p.direct = !p.guest && !p.bound && cannotCreate(err)
	}
	switch {
	case p.direct:
		_, err = ensure(ctx, p.wire, append(p.topic.bind(p.queue), p.labelled...)...)
	case err == nil && p.guest:
		err = p.attachGuest(ctx)
	case err == nil:
		err = p.open(ctx, p.gate)
	}
	p.bound = true
	return err
}

// keepUp binds again now and then, since the broker does not tell of a deleted
// exchange, and tells of lost messages, since it does not do that either.
func (p *private) keepUp(ctx context.Context) error {
	for round, wasFull := 1, false; driverkit.Sleep(ctx, upkeep.After(round)) == nil; round++ {
		if round%rebindEvery == 0 && !p.guest {
			if err := p.bind(ctx); missing(err) {
				return err
			}
		}
		state, _ := p.wire.Inspect(ctx, p.queue)
		full := state.Messages >= privateLength
		if full && !wasFull {
			p.client.Logger.Warn("mq: a broadcast subscriber is too far behind, and its oldest messages are being dropped", "queue", p.queue)
		}
		wasFull = full
	}
	return nil
}

// admitGuest refuses a topic that may or may not have a group. AMQP cannot list
// bindings; a guest at the topic would rob the backlog, and one at the backlog see nothing.
func (p *private) admitGuest(ctx context.Context, topic string) (err error) {
	if p.grouped, err = p.exists(ctx, groupsMarker(p.topic)); err != nil || p.grouped {
		return err
	}
	if used, err := p.exists(ctx, exchange{name: p.topic.exchange}); err != nil || !used {
		return err
	}
	if broadcasting, err := p.exists(ctx, p.gate.exchange); err != nil || broadcasting {
		return err
	}
	state, err := p.client.inspect(ctx, p.wire, backlogName(p.topic.name))
	if state.Messages > 0 || err != nil && !missing(err) {
		return err
	}
	return fmt.Errorf("%w: topic %q has no group on record, and watching it could take messages from its first one; run EnsureGroup or Provision for a group, or subscribe as one",
		driver.ErrUnsupported, topic)
}

func (m *member) exists(ctx context.Context, e exchange) (bool, error) {
	err := m.wire.Do(ctx, e.find)
	if missing(err) {
		return false, nil
	}
	return err == nil, err
}

// attachGuest listens at the topic while that has a group, and otherwise beside its backlog.
func (p *private) attachGuest(ctx context.Context) error {
	if p.grouped {
		return p.open(ctx, p.gate)
	}
	if _, err := ensure(ctx, p.wire, p.backlog...); err != nil {
		return err
	}
	return p.open(ctx, newGate(p.topic, "backlog", p.queue, backlogName(p.topic.name)))
}

func (p *private) followGroups(ctx context.Context) error {
	for driverkit.Sleep(ctx, groupPoll) == nil {
		grouped, err := p.exists(ctx, groupsMarker(p.topic))
		if err != nil || grouped == p.grouped {
			continue // the receiver hears of a lost connection by itself
		}
		if p.grouped = grouped; !grouped {
			err = p.wire.Do(ctx, func(ch *amqp.Channel) error { return ch.QueueUnbind(p.queue, p.gate.pin.key, p.gate.name, nil) })
		}
		if err := errors.Join(err, p.attachGuest(ctx)); err != nil {
			return err
		}
	}
	return nil
}

func (m *member) deleteQueue() error {
	return m.wire.Do(m.client.tasks.Context(), func(ch *amqp.Channel) error {
		_, err := ch.QueueDelete(m.queue, false, false, false)
		return err
	})
}
