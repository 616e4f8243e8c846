package header

import (
	"maps"
	"strconv"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
)

// What the header mq-native keeps, where the property cannot travel.
const keptExpiration, keptPriority = "expiration", "priority"

// native is another client's message as it arrived, less its body.
type native struct {
	amqp.Publishing
	// shown is what Decode made of it. A header that still has this value is the sender's.
	shown map[string]string
}

// Size counts the headers again, as their text is a second copy of most.
func (n *native) Size() int {
	const fixed, perField = 256, 64
	return fixed + perField*len(n.Headers) + (&driver.Message{Headers: n.shown}).Size()
}

func newNative(in *amqp.Delivery, m *driver.Message) *native {
	n := &native{Publishing: Copy(in)}
	n.UserId, n.Body = in.UserId, nil
	kept, _ := in.Headers[foreign].(amqp.Table)
	if ms, ok := integer(kept[keptExpiration]); ok && ms >= 0 && ms <= longestTTL {
		n.Expiration = strconv.FormatInt(ms, 10)
	}
	if level, ok := kept[keptPriority].(byte); ok {
		n.Priority = level
	}
	if _, taken := m.Headers[priority]; n.Priority > 0 && !taken {
		set(m, priority, strconv.Itoa(int(n.Priority)))
	}
	n.shown = m.Headers
	return n
}

func (n *native) unchanged(m *driver.Message, name string) bool {
	was, had := n.shown[name]
	is, has := m.Headers[name]
	return had && has && was == is
}

// restore puts the sender's own properties and header types in p, which carries m.
func (n *native) restore(p *amqp.Publishing, m *driver.Message) {
	p.Timestamp, p.UserId, p.Expiration, p.Priority = n.Timestamp, n.UserId, n.Expiration, n.Priority
	if m.ID == valid(n.MessageId) {
		p.MessageId = n.MessageId
	}
	if m.Tag == valid(n.Type) {
		p.Type = n.Type
	}
	for _, name := range propertyHeaders {
		if n.unchanged(m, name) {
			*property(p, name) = *property(&n.Publishing, name)
			delete(p.Headers, name)
		}
	}
	if _, own := n.Headers[priority]; n.Priority > 0 && !own {
		if n.unchanged(m, priority) {
			delete(p.Headers, priority)
		} else {
			p.Priority = 0
			Prioritize(p)
		}
	}
	for name, field := range n.Headers {
		shownAs := valid(name)
		if !n.unchanged(m, shownAs) || isOurs(name) || isBrokers(name) || routes(name) {
			continue
		}
		if _, own := n.Headers[shownAs]; !own {
			delete(p.Headers, shownAs)
		}
		p.Headers[name] = field
	}
	p.Headers[foreign] = amqp.Table{}
}

// IsForeign reports whether m is a copy of another client's message.
func IsForeign(m *driver.Message) bool {
	_, is := m.Native.(*native)
	return is
}

// Prioritize turns the header priority into the property, if that can hold it exactly.
func Prioritize(p *amqp.Publishing) {
	given, _ := p.Headers[priority].(string)
	if level := parsePriority(given); level > 0 {
		p.Priority = level
		delete(p.Headers, priority)
	}
}

// Priority is the most that m's property may come to be.
func Priority(m *driver.Message) uint8 {
	level := parsePriority(m.Headers[priority])
	if n, is := m.Native.(*native); is {
		return max(level, n.Priority)
	}
	return level
}

func parsePriority(given string) uint8 {
	if given == "" || given[0] == '0' {
		return 0
	}
	if level, err := strconv.ParseUint(given, 10, 8); err == nil {
		return uint8(level)
	}
	return 0
}

// SetAsideExpiration keeps p from expiring. A later copy gets the property back.
func SetAsideExpiration(p *amqp.Publishing) {
	if ms, err := strconv.ParseInt(p.Expiration, 10, 64); err == nil {
		setAside(p, keptExpiration, ms)
	}
	p.Expiration = ""
}

// CapPriority lowers p's priority to most. A later copy gets the property back.
func CapPriority(p *amqp.Publishing, most uint8) {
	if p.Priority > most {
		setAside(p, keptPriority, p.Priority)
		p.Priority = most
	}
}

func setAside[T int64 | uint8](p *amqp.Publishing, name string, value T) {
	earlier, _ := p.Headers[foreign].(amqp.Table)
	kept := amqp.Table{name: value}
	maps.Copy(kept, earlier)
	p.Headers[foreign] = kept
}

// ReplyQueue returns the queue that a request names for its reply, or "".
func ReplyQueue(request *driver.Message) string { return original(request, replyTo) }

// Reply returns reply as the answer to request, whose correlation ID may be any bytes.
func Reply(request *driver.Message, reply driver.Message) driver.Message {
	id := original(request, correlationID)
	if id == "" {
		return reply
	}
	shown := map[string]string{correlationID: textOrBase64(id)}
	headers := maps.Clone(shown)
	maps.Copy(headers, reply.Headers)
	maps.Copy(headers, shown)
	reply.Headers, reply.Native = headers, &native{amqp.Publishing{CorrelationId: id}, shown}
	return reply
}

func original(m *driver.Message, name string) string {
	if n, is := m.Native.(*native); is && n.unchanged(m, name) {
		return *property(&n.Publishing, name)
	}
	return m.Headers[name]
}
