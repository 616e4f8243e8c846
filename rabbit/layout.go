package rabbit

import (
	"cmp"
	"log/slog"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rabbit/internal/ladder"
)

// Messages wait in brokers under these names, so they must never change. No
// topic or group has a "/" or a ":" in its name.
const (
	ownPrefix = "mq/"
	strays    = "mq/strays"
	// ladderName is the exchange at which delayed messages enter. A ladder with
	// other rungs or arguments needs another number.
	ladderName = "mq/delay1"
	dueName    = ladderName + "/due"

	quorum = "quorum"
	// orderedLength marks an [orderedQueue].
	orderedLength = int64(1e15)

	priorityArg            = "x-priority"
	consumerTimeoutArg     = "x-consumer-timeout"
	disconnectedTimeoutArg = "x-consumer-disconnected-timeout"
)

// layout says what a broker must have for each topic and group.
type layout struct {
	release         release
	queueType       string
	consumerTimeout time.Duration
	log             *slog.Logger
	traits          func(topic string) driver.Traits
	attachments
}

func parseLayout(cfg driver.Config) (l layout, err error) {
	l = layout{consumerTimeout: cmp.Or(cfg.MessageTimeout, defaultConsumerTimeout), log: cfg.Logger, traits: cfg.TraitsOf}
	if l.queueType, err = cfg.Params.Choice("queue_type", quorum, "classic"); err != nil {
		return l, err
	}
	l.attachments, err = parseAttachments(cfg.Params)
	return l, err
}

// place is where messages for an address are sent, and what that takes.
type place struct {
	name          string // unique, and the stem of what is made for it
	exchange, key string
	queue         string     // of a group
	theirs        bool       // the exchange or queue that is published to belongs to others
	needs         []resource // a topic's start with its exchange
	bindings      []string   // the keys that bind a queue to the topic's exchange
}

// place returns a topic's place, or a group's.
func (l *layout) place(to driver.Address) place {
	topic := l.topic(to.Topic)
	if to.Group == "" || topic.queue != "" {
		return topic
	}
	name := topic.name + ":" + to.Group
	if l.traits(to.Topic).NoGroups {
		labels := labelExchange(topic)
		return place{name: name, exchange: labels.name, key: to.Group, needs: []resource{labels}}
	}
	own := []resource{l.queue(name, amqp.Table{}), dueExchange(), binding{from: dueName, to: name, key: arrivalsAt(name)}}
	return place{name: name, key: name, queue: name, needs: slices.Concat(topic.needs, own, topic.bind(name))}
}

func (l *layout) topic(topic string) place {
	if p, theirs := l.attached(topic); theirs {
		return p
	}
	name := topic
	if strings.HasPrefix(name, "amq.") { // the broker's own
		name = "mq/topic/" + name
	}
	return place{name: name, exchange: name, bindings: []string{""}, needs: []resource{
		exchange{name: name, kind: amqp.ExchangeFanout, alternate: backlogName(name)},
		dueExchange(),
		binding{from: dueName, to: name, key: arrivalsAt(name), toExchange: true},
	}}
}

// stem is p's name with no ":", so that a policy for a group does not match what is named after it.
func (p place) stem() string { return strings.ReplaceAll(p.name, ":", "/") }

// bind returns what makes a queue receive the topic at p.
func (p place) bind(queue string) (bindings []resource) {
	for _, key := range p.bindings {
		bindings = append(bindings, binding{from: p.exchange, to: queue, key: key})
	}
	return bindings
}

// queue returns a durable queue of ours that drops nothing.
func (l *layout) queue(name string, args amqp.Table) queue {
	args["x-queue-type"], args["x-overflow"] = l.queueType, "reject-publish"
	if l.queueType == quorum {
		// 4.x drops a message after 20 deliveries unless told otherwise, and 3.x takes -1 literally.
		args["x-delivery-limit"] = int32(math.MaxInt32)
		if l.release.awaitsLostNodes() { // or a dead member keeps its messages, and its turn, for a minute
			args[disconnectedTimeoutArg] = int32(0)
		}
	}
	return queue{name: name, args: l.withTimeout(args), differences: l.log}
}

// orderedQueue returns the queue that an ordered group is created with, in place of plain.
//
// When a node comes back, a quorum queue for a moment gives messages to the consumers
// that died with it. Until then it keeps what the cancelled ones held. With a single active
// consumer it does neither. That cannot be set later, so plain is used if it exists.
//
// The length is no limit. It is the first difference that the broker reports, and one
// that every release accepts.
func orderedQueue(plain queue) queue {
	if plain.args["x-queue-type"] != quorum {
		return plain
	}
	q := plain
	q.args, q.otherwise = maps.Clone(plain.args), &plain
	q.args["x-single-active-consumer"], q.args["x-max-length"] = true, orderedLength
	return q
}

// withTimeout lifts the broker's consumer timeout, which no client can read. It
// is not set to this client's, since the queue outlives that and has other members.
func (l *layout) withTimeout(args amqp.Table) amqp.Table {
	const outOfReach = 365 * 24 * time.Hour
	if l.release.timeoutByQueue() {
		args[consumerTimeoutArg] = outOfReach.Milliseconds()
	}
	return args
}

// consumerArgs are for a consumer of a quorum queue.
func (l *layout) consumerArgs() amqp.Table {
	if !l.release.timeoutByConsumer() {
		return nil
	}
	return amqp.Table{consumerTimeoutArg: l.consumerTimeout.Milliseconds()}
}

func backlogName(topic string) string { return "mq/backlog/" + topic }

// backlog returns what keeps a topic's messages while nothing is bound to it.
// Its single active consumer lets only one group take them.
func (l *layout) backlog(topic string) (name string, needs []resource) {
	p := l.topic(topic)
	if p.theirs || l.traits(topic).NoGroups {
		return "", nil
	}
	name = backlogName(p.name)
	return name, []resource{
		exchange{name: name, kind: amqp.ExchangeFanout, alternate: strays, internal: true},
		l.queue(name, amqp.Table{"x-single-active-consumer": true}),
		binding{from: name, to: name},
	}
}

// modeMarker returns an exchange that routes nothing. Its type records the
// group's mode, so the broker refuses the other one. It is deleted with the
// topic's exchange, if that is ours, which tells members to bind again.
func (l *layout) modeMarker(intake driver.Intake) (marker exchange, anchor binding) {
	group := l.place(intake.Address).queue
	marker = exchange{name: "mq/mode/" + group, kind: amqp.ExchangeFanout, internal: true, autoDelete: true}
	if intake.Mode == driver.Ordered {
		marker.kind = amqp.ExchangeDirect
	}
	if topic := l.topic(intake.Topic); !topic.theirs {
		return marker, binding{from: marker.name, to: topic.exchange, toExchange: true}
	}
	return marker, binding{from: marker.name, to: group}
}

// groupsMarker returns an exchange that routes nothing. Each of a topic's groups
// is bound to it, so it exists for as long as one does.
func groupsMarker(topic place) exchange {
	return exchange{name: "mq/groups/" + topic.name, kind: amqp.ExchangeFanout, internal: true, autoDelete: true}
}

// enrolment returns what records that a topic has a group with this queue.
func enrolment(topic place, queue string) []resource {
	if topic.theirs {
		return nil
	}
	marker := groupsMarker(topic)
	return []resource{marker, binding{from: marker.name, to: queue}}
}

// heirMarker returns an exchange that routes nothing. Its argument names the
// queue that a backlog is for, so the broker refuses another, and it goes with that queue.
func heirMarker(backlog, queue string) (marker exchange, anchor binding) {
	marker = exchange{name: backlog + "/heir", kind: amqp.ExchangeFanout, alternate: queue, internal: true, autoDelete: true}
	return marker, binding{from: marker.name, to: queue}
}

// tokenName has the word under which brokers already hold these queues.
func tokenName(group string) string { return "mq/baton/" + group }

// tokenQueue returns the queue whose active consumer has an ordered group's turn.
func (l *layout) tokenQueue(group string) queue {
	return l.queue(tokenName(group), amqp.Table{"x-single-active-consumer": true})
}

func dueExchange() exchange {
	return exchange{name: dueName, kind: amqp.ExchangeTopic, alternate: strays, internal: true}
}

func arrivalsAt(name string) string { return ladder.PatternFor(ladder.Word(name)) }

// levelName names the exchange that sends messages to a level's rungs. Those
// with no business there fall through to the next, and at last are due.
func levelName(level ladder.Level) string {
	if level == ladder.Levels {
		return dueName
	}
	return ladderName + "/" + level.String()
}

// ladderFrame returns all of the ladder but its rungs. Every way out of it ends
// in a queue, because 32 unroutable messages stop a rung for everybody.
func ladderFrame() []resource {
	// The pattern lets only delayed messages stray. Others are returned to their publisher.
	frame := []resource{
		exchange{name: strays, kind: amqp.ExchangeTopic, internal: true},
		(&layout{queueType: quorum}).queue(strays, amqp.Table{}),
		binding{from: strays, to: strays, key: ladder.PatternFor("*")},
		dueExchange(),
		exchange{name: ladderName, kind: amqp.ExchangeTopic},
	}
	for level := ladder.Level(1); level < ladder.Levels; level++ {
		frame = append(frame, exchange{name: levelName(level), kind: amqp.ExchangeTopic, alternate: levelName(level + 1), internal: true})
	}
	return frame
}

func rungName(r ladder.Rung) string { return ladderName + "/" + r.String() }

func rung(r ladder.Rung) []resource {
	name := rungName(r)
	needs := []resource{waitingRoom(name, r.TTL(), levelName(r.Level+1))}
	if r.Level > 0 {
		needs = append(needs, binding{from: levelName(r.Level), to: name, key: r.Pattern()})
	}
	return append(needs, binding{from: ladderName, to: name, key: r.FirstPattern()})
}

// relay returns the last queue on a delayed message's way, and the name under
// which the ladder leads there. If the destination refuses messages, only the
// relay waits: 32 of them would stop a rung for everybody.
func (p place) relay() (name string, needs []resource) {
	var q queue
	if p.theirs { // they expect their own routing key
		q = waitingRoom(p.name, 0, p.exchange)
		q.args["x-dead-letter-routing-key"] = p.key
	} else {
		q = waitingRoom(dueName+"/"+p.stem(), 0, dueName)
		q.args["x-dead-letter-routing-key"], q.mustBeSeen = ladder.Path{}.Key(ladder.Word(p.name)), true
	}
	return q.name, []resource{q, dueExchange(), binding{from: dueName, to: q.name, key: arrivalsAt(q.name)}}
}

func waitingRoom(name string, ttl time.Duration, exit string) queue {
	return queue{name: name, args: amqp.Table{
		"x-queue-type":           quorum,
		"x-message-ttl":          ttl.Milliseconds(),
		"x-dead-letter-exchange": exit,
		"x-dead-letter-strategy": "at-least-once",
		"x-overflow":             "reject-publish", // at-least-once needs it
	}}
}
