package rabbit

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"math"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rabbit/internal/header"
	"github.com/mq/mq/rabbit/internal/wire"
)

// attachments are the URL's names for what other applications have declared, by topic.
type attachments struct {
	theirQueues   map[string]string
	theirExchange string
	aliases       map[string]string // routing keys on theirExchange, or without it exchanges
	patterns      map[string][]string

	deadLetterExchanges, deadLetterKeys map[string]string
}

func parseAttachments(params driver.Params) (a attachments, err error) {
	for key, into := range map[string]*map[string]string{
		"queues": &a.theirQueues, driverkit.KeyTopics: &a.aliases,
		"dead_letter_exchange": &a.deadLetterExchanges, "dead_letter_routing_key": &a.deadLetterKeys,
	} {
		if *into, err = parseOneByTopic(params, key); err != nil {
			return a, err
		}
	}
	if a.patterns, err = parseByTopic(params, "bindings"); err != nil {
		return a, err
	}
	_, needsExchange := params["exchange"]
	for topic := range a.patterns {
		needsExchange = needsExchange || a.aliases[topic] == ""
	}
	if a.theirExchange = strings.TrimSpace(params.Text("exchange")); needsExchange && (a.theirExchange == "" || len(a.theirExchange) > math.MaxUint8) {
		return a, fmt.Errorf("%w: URL key exchange must name an exchange in 1 to %d bytes; bindings needs it too", driver.ErrInvalid, math.MaxUint8)
	}
	return a, a.check()
}

func (a *attachments) check() error {
	for topic, name := range a.theirQueues {
		if _, aliased := a.aliases[topic]; aliased || name == "" {
			return fmt.Errorf("%w: URL key queues must give topic %q a name, and topics must not", driver.ErrInvalid, topic)
		}
	}
	for topic, name := range a.aliases {
		if name == "" && a.theirExchange == "" {
			return fmt.Errorf("%w: URL key topics gives %q the default exchange, which leads to queues; use the key queues", driver.ErrInvalid, topic)
		}
	}
	for topic := range a.deadLetterKeys {
		if _, has := a.deadLetterExchanges[topic]; !has {
			return fmt.Errorf("%w: URL key dead_letter_routing_key needs a dead_letter_exchange for topic %q", driver.ErrInvalid, topic)
		}
	}
	for topic, name := range a.deadLetterExchanges {
		if name == "" && a.deadLetterKeys[topic] == "" { // it would go back to its queue
			return fmt.Errorf("%w: the default exchange needs a dead_letter_routing_key for topic %q", driver.ErrInvalid, topic)
		}
	}
	return nil
}

// parseByTopic reads "topic:value,topic:value". A topic alone is its own value.
func parseByTopic(params driver.Params, key string) (map[string][]string, error) {
	values := map[string][]string{}
	pairs, ok := driverkit.SplitPairs(params.Text(key))
	for _, p := range pairs {
		if p.Alone {
			p.Value = p.Name
		}
		ok = ok && driver.CheckName("topic", p.Name) == nil && len(p.Value) <= math.MaxUint8
		values[p.Name] = append(values[p.Name], p.Value)
	}
	if !ok {
		return nil, fmt.Errorf(`%w: URL key %s must list TOPIC, TOPIC:NAME or TOPIC:"NAME", where a topic has up to %d of A-Z a-z 0-9 . _ - and a name up to %d bytes`,
			driver.ErrInvalid, key, driver.MaxNameLength, math.MaxUint8)
	}
	return values, nil
}

func parseOneByTopic(params driver.Params, key string) (map[string]string, error) {
	all, err := parseByTopic(params, key)
	values := map[string]string{}
	for topic, names := range all {
		if values[topic] = names[0]; len(names) > 1 {
			return nil, fmt.Errorf("%w: URL key %s lists a topic twice", driver.ErrInvalid, key)
		}
	}
	return values, err
}

// attached returns the place of a topic that is another application's.
func (l *layout) attached(topic string) (place, bool) {
	if name, ok := l.theirQueues[topic]; ok {
		return place{
			name: "mq/queue/" + plain(name), key: name, queue: name, theirs: true,
			needs: []resource{queue{name: name, theirs: true}},
		}, true
	}
	p := place{exchange: l.theirExchange, key: topic, theirs: true, bindings: l.patterns[topic]}
	alias, aliased := l.aliases[topic]
	switch {
	case aliased && p.exchange == "":
		p.exchange, p.key = alias, ""
	case aliased:
		p.key = alias
	case p.exchange == "" || l.traits(topic).Internal:
		return place{}, false
	}
	if p.bindings == nil {
		p.bindings = []string{p.key}
	}
	p.name, p.needs = "mq/exchange/"+plain(p.exchange)+"/"+topic, theirExchange(p.exchange)
	if aliased { // another program may mean another key by this topic
		p.name += "/" + plain(p.key)
	}
	return p, true
}

func theirExchange(name string) []resource {
	if name == "" {
		return nil
	}
	return []resource{exchange{name: name, theirs: true}}
}

// plain returns a foreign name if it is spelt like ours, and otherwise its hash.
func plain(name string) string {
	if driver.CheckName("", name) == nil {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return "=" + hex.EncodeToString(sum[:10])
}

// vetQueue refuses another application's queue that would lose a group's messages. AMQP
// tells a queue's kind only in a refusal, so both requests are made to be refused.
func (c *conn) vetQueue(ctx context.Context, w *wire.Conn, name string) error {
	if _, sound := c.vetted.Load(name); sound {
		return nil
	}
	err := w.Do(ctx, func(ch *amqp.Channel) error { // only a stream takes the first, and only others the second
		_, err := ch.Consume(name, "", false, false, false, false, amqp.Table{"x-stream-offset": "next", priorityArg: int32(0)})
		return err
	})
	if isStream(err) {
		return errStream(name)
	}
	for _, durable := range []bool{true, false} {
		if code, _ := wire.Refusal(err); code == 0 || missing(err) {
			return err
		}
		err = w.Do(ctx, func(ch *amqp.Channel) error { // no queue can be made with this
			_, err := ch.QueueDeclare(name, durable, false, false, false, amqp.Table{"x-message-ttl": int32(-1)})
			return err
		})
		if differingArg(err) != "durable" {
			break
		}
	}
	if differingArg(err) == "auto_delete" {
		return fmt.Errorf("%w: queue %q is auto-delete, and would go with its messages when a member pauses or leaves", driver.ErrUnsupported, name)
	}
	if code, _ := wire.Refusal(err); code == 0 {
		return err
	}
	c.vetted.Store(name, true)
	return nil
}

func isStream(err error) bool {
	code, text := wire.Refusal(err)
	return code == amqp.PreconditionFailed && strings.HasSuffix(text, "queue type rabbit_stream_queue")
}

func errStream(name string) error {
	return fmt.Errorf("%w: queue %q is a stream, which keeps no record of what a group has finished; attach to the exchange that fills it", driver.ErrUnsupported, name)
}

// detour is where a message goes in place of its address.
type detour struct {
	exchange string
	replies  bool // so nobody need be there
}

// replyTopic, which no user's can be, addresses a reply. Its Group is the queue.
const replyTopic = "/reply"

// detourOf returns nil for a message that goes to its address.
func (l *layout) detourOf(m *driver.Outgoing) (_ *detour, key string) {
	if m.To.Topic == replyTopic {
		return &detour{replies: true}, m.To.Group
	}
	if !m.Salvage || !l.traits(m.To.Topic).DeadLetters { // only a new dead letter is both
		return nil, ""
	}
	topic := m.Headers[stored.DeadTopic]
	name, has := l.deadLetterExchanges[topic]
	if !has {
		return nil, ""
	}
	key, fixed := l.deadLetterKeys[topic]
	if !fixed {
		key = header.RoutingKey(&m.Message, cmp.Or(l.theirQueues[topic], l.topic(topic).key))
	}
	return &detour{exchange: name}, key
}

func (*conn) WantsReply(request *driver.Message) bool { return header.ReplyQueue(request) != "" }

func (c *conn) Reply(ctx context.Context, request, reply *driver.Message) error {
	out := &driver.Outgoing{Message: header.Reply(request, *reply), To: driver.Address{Topic: replyTopic, Group: header.ReplyQueue(request)}}
	out.Body, out.Err = append([]byte(nil), out.Body...), driver.ErrClosed // it may outlive this call
	err := wait.For(ctx, c.spawn(func() {
		out.Err = nil
		c.Publish(c.tasks.Context(), []*driver.Outgoing{out})
	}))
	if err != nil {
		return fmt.Errorf("%w: %w", driver.ErrUnconfirmed, err)
	}
	return out.Err
}
