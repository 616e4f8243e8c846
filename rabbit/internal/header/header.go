// Package header converts between mq's messages and AMQP's properties.
//
// Messages wait in brokers across upgrades. A release that changes the meaning
// of anything here must also write a higher mq-version.
package header

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
)

// The adapter's own headers.
const (
	version  = "mq-version" // absent for the first
	sentAt   = "mq-time"    // microseconds since 1970
	dueAt    = "mq-due"     // likewise
	attempts = "mq-attempts"
	key      = "mq-key"
	verbatim = "mq-headers" // a table of the headers that could not travel as they are
	foreign  = "mq-native"  // marks a copy of another client's message
)

// The headers that travel as AMQP properties.
const (
	contentType     = "content-type"
	contentEncoding = "content-encoding"
	correlationID   = "correlation-id"
	replyTo         = "reply-to"
	appID           = "app-id"
)

var propertyHeaders = [...]string{contentType, contentEncoding, correlationID, replyTo, appID}

// The headers that show what is not always a property.
const priority, routingKey = "priority", "routing-key"

const (
	// From RabbitMQ 4.3 only the second counts every return.
	deliveryCount = "x-delivery-count"
	acquiredCount = "x-acquired-count"

	// directReply as a reply-to makes the broker look for a consumer of ours.
	directReply = "amq.rabbitmq.reply-to"

	// latestSecond is in the year 5138. Larger timestamps are from JavaScript's
	// Date.now() and the like, in milliseconds.
	latestSecond = 1e11

	// longestTTL is the ten years, in milliseconds, that the broker takes.
	longestTTL = 315_360_000_000
)

func isOurs(name string) bool {
	switch name {
	case version, sentAt, dueAt, attempts, key, verbatim, foreign:
		return true
	}
	return false
}

// isBrokers reports whether RabbitMQ writes a header of this name.
func isBrokers(name string) bool {
	switch name {
	case "x-death", deliveryCount, acquiredCount, "timestamp_in_ms", "x-routed-by",
		"x-first-death-exchange", "x-first-death-queue", "x-first-death-reason",
		"x-last-death-exchange", "x-last-death-queue", "x-last-death-reason":
		return true
	}
	return false
}

// routes reports whether RabbitMQ takes a header of this name for further routing keys.
func routes(name string) bool { return name == "CC" || name == "BCC" }

func property(p *amqp.Publishing, name string) *string {
	switch name {
	case contentType:
		return &p.ContentType
	case contentEncoding:
		return &p.ContentEncoding
	case correlationID:
		return &p.CorrelationId
	case replyTo:
		return &p.ReplyTo
	case appID:
		return &p.AppId
	}
	return nil
}

// Encode returns what carries m.
func Encode(m *driver.Message) (amqp.Publishing, error) {
	table := make(amqp.Table, len(m.Headers)+2)
	p := amqp.Publishing{MessageId: m.ID, Type: m.Tag, Headers: table, Body: m.Body}
	if !m.Timestamp.IsZero() {
		table[sentAt] = m.Timestamp.UnixMicro()
	}
	if !m.DueAt.IsZero() {
		table[dueAt] = m.DueAt.Add(time.Microsecond - 1).UnixMicro()
	}
	if m.Attempts != 0 {
		table[attempts] = int64(m.Attempts)
	}
	if m.Key != "" {
		table[key] = m.Key
	}
	var aside amqp.Table
	for name, value := range m.Headers {
		switch field := property(&p, name); {
		case len(name) > math.MaxUint8:
			return p, fmt.Errorf("%w: a header's name has %d bytes; the limit is %d", driver.ErrTooLarge, len(name), math.MaxUint8)
		case isOurs(name), isBrokers(name), routes(name), !utf8.ValidString(value):
			if aside == nil {
				aside = amqp.Table{}
				table[verbatim] = aside
			}
			aside[name] = []byte(value)
		case field != nil && value != "" && len(value) <= math.MaxUint8 && value != directReply:
			*field = value
		default:
			table[name] = value
		}
	}
	if n, is := m.Native.(*native); is {
		n.restore(&p, m)
	}
	return p, nil
}

// Copy returns what carries a delivery on as it is.
func Copy(in *amqp.Delivery) amqp.Publishing {
	return amqp.Publishing{
		MessageId: in.MessageId, Type: in.Type, Timestamp: in.Timestamp, Expiration: in.Expiration, Priority: in.Priority, Headers: in.Headers, Body: in.Body,
		ContentType: in.ContentType, ContentEncoding: in.ContentEncoding, CorrelationId: in.CorrelationId, ReplyTo: in.ReplyTo, AppId: in.AppId,
	}
}

// Shrink returns a copy of m without mq's own fields and headers, or if it has
// none of those, without its largest header. It reports false if nothing is left to drop.
func Shrink(m driver.Message) (driver.Message, bool) {
	smaller := driver.Message{ID: m.ID, Tag: m.Tag, Body: m.Body, Headers: maps.Clone(m.Headers), Native: m.Native}
	maps.DeleteFunc(smaller.Headers, func(name, _ string) bool { return strings.HasPrefix(name, driver.ReservedPrefix) })
	if len(smaller.Headers) < len(m.Headers) || m.Key != "" || m.Attempts != 0 || !m.Timestamp.IsZero() || !m.DueAt.IsZero() {
		return smaller, true
	}
	if len(m.Headers) == 0 {
		return m, false
	}
	delete(smaller.Headers, slices.MaxFunc(slices.Sorted(maps.Keys(m.Headers)), func(a, b string) int {
		return len(a) + len(m.Headers[a]) - len(b) - len(m.Headers[b])
	}))
	return smaller, true
}

// Decode fills in all of out but its receipt, from a message of any client.
func Decode(in *amqp.Delivery, out *driver.Delivery) {
	out.ID, out.Tag, out.Body = valid(in.MessageId), valid(in.Type), in.Body
	if stamp := in.Timestamp.Unix(); stamp > latestSecond && stamp/1000 <= latestSecond {
		out.Timestamp = time.UnixMilli(stamp)
	} else if stamp > 0 && stamp <= latestSecond {
		out.Timestamp = time.Unix(stamp, 0)
	}
	// Only what Encode would write just so again needs no native.
	exact, stamped := in.Priority == 0 && in.Expiration == "" && in.UserId == "" && in.Timestamp.IsZero(), false
	for name, field := range in.Headers {
		number, isNumber := integer(field)
		switch {
		case name == sentAt && isNumber:
			out.Timestamp, stamped = time.UnixMicro(number), true
		case name == dueAt && isNumber:
			out.DueAt = time.UnixMicro(number)
		case name == attempts:
			out.Attempts = count(number)
		case name == key:
			out.Key = text(field)
		case name == version && number > 1:
			out.Unreadable = fmt.Errorf("the message has format %d, and this release reads format 1", number)
		case (name == deliveryCount || name == acquiredCount) && in.Redelivered: // otherwise a publisher copied it
			out.Redeliveries = max(out.Redeliveries, count(number))
		case name == foreign:
			exact = false
		case !isOurs(name) && !isBrokers(name):
			_, isText := field.(string)
			exact = exact && isText
			set(&out.Message, valid(name), text(field))
		}
	}
	for i, value := range [len(propertyHeaders)]string{in.ContentType, in.ContentEncoding, in.CorrelationId, in.ReplyTo, in.AppId} {
		if value != "" {
			set(&out.Message, propertyHeaders[i], textOrBase64(value))
		}
	}
	aside, _ := in.Headers[verbatim].(amqp.Table)
	for name, field := range aside {
		if value, ok := field.([]byte); ok {
			set(&out.Message, valid(name), string(value))
		}
	}
	if !exact || !stamped {
		out.Native = newNative(in, &out.Message)
	}
}

// SetRoutingKey tells a handler under which key an existing exchange routed m,
// unless m has a header of that name.
func SetRoutingKey(m *driver.Message, key string) {
	if _, taken := m.Headers[routingKey]; !taken {
		set(m, routingKey, textOrBase64(key))
	}
}

// RoutingKey returns what SetRoutingKey was given, or else fallback.
func RoutingKey(m *driver.Message, fallback string) string {
	if key, has := m.Headers[routingKey]; has && len(key) <= math.MaxUint8 {
		return key
	}
	return fallback
}

func set(m *driver.Message, name, value string) {
	if m.Headers == nil {
		m.Headers = map[string]string{}
	}
	m.Headers[name] = value
}

func count(n int64) int { return int(min(max(n, 0), math.MaxInt32-1)) }

// valid never lengthens s, which must still fit in 255 bytes.
func valid(s string) string {
	if utf8.ValidString(s) {
		return s
	}
	return strings.ToValidUTF8(s, "?")
}
