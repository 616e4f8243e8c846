package wire

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
)

const (
	frameMethod    = 1
	frameHeader    = 2
	frameBody      = 3
	frameHeartbeat = 8
	frameEnd       = 0xCE
	frameHead      = 7 // kind, channel and size
	frameOverhead  = frameHead + 1

	// deathRoom is left in a header frame for what the broker records of each
	// queue that the message expires from.
	deathRoom = 4 << 10

	classBasic = 60
	mandatory  = 1
	persistent = 2
)

// method is a class and a method of it.
type method uint32

const (
	connectionClose     method = 10<<16 | 50
	connectionCloseOK   method = 10<<16 | 51
	connectionBlocked   method = 10<<16 | 60
	connectionUnblocked method = 10<<16 | 61
	channelOpenOK       method = 20<<16 | 11
	channelClose        method = 20<<16 | 40
	basicCancel         method = classBasic<<16 | 30
	basicPublish        method = classBasic<<16 | 40
	basicReturn         method = classBasic<<16 | 50
	basicDeliver        method = classBasic<<16 | 60
	basicAck            method = classBasic<<16 | 80
	basicNack           method = classBasic<<16 | 120
)

// The flags that say which properties follow, in the order in which they do.
const (
	hasContentType uint16 = 1 << (15 - iota)
	hasContentEncoding
	hasHeaders
	hasDeliveryMode
	hasPriority
	hasCorrelationID
	hasReplyTo
	hasExpiration
	hasMessageID
	hasTimestamp
	hasType
	hasUserID
	hasAppID
)

// Message is what is published or delivered.
type Message struct {
	Exchange, Key string
	Properties
	Body []byte
}

// Properties are those of AMQP's that the adapter uses. Empty ones are not sent.
type Properties struct {
	ContentType, ContentEncoding string
	Headers                      Table
	CorrelationID, ReplyTo       string
	Expiration, MessageID        string
	Timestamp                    int64
	Type, AppID                  string
}

// cursor reads big-endian fields. Past the end it yields zeros and sets overrun.
type cursor[T string | []byte] struct {
	rest    T
	overrun bool
}

func (c *cursor[T]) take(n uint64) (taken T) {
	if n > uint64(len(c.rest)) {
		c.rest, c.overrun = c.rest[:0], true
		return taken
	}
	taken, c.rest = c.rest[:n], c.rest[n:]
	return taken
}

func (c *cursor[T]) uint(size uint64) (n uint64) {
	field := c.take(size)
	for i := range len(field) {
		n = n<<8 | uint64(field[i])
	}
	return n
}

func (c *cursor[T]) short() T { return c.take(c.uint(1)) }
func (c *cursor[T]) long() T  { return c.take(c.uint(4)) }

func readProperties(encoded string) (p Properties) {
	c := cursor[string]{rest: encoded}
	flags := uint16(c.uint(2))
	short := func(flag uint16) string {
		if flags&flag == 0 {
			return ""
		}
		return c.short()
	}
	p.ContentType, p.ContentEncoding = short(hasContentType), short(hasContentEncoding)
	if flags&hasHeaders != 0 {
		p.Headers = Table(c.long())
	}
	if flags&hasDeliveryMode != 0 {
		c.take(1)
	}
	if flags&hasPriority != 0 {
		c.take(1)
	}
	p.CorrelationID, p.ReplyTo = short(hasCorrelationID), short(hasReplyTo)
	p.Expiration, p.MessageID = short(hasExpiration), short(hasMessageID)
	if flags&hasTimestamp != 0 {
		p.Timestamp = int64(c.uint(8))
	}
	p.Type = short(hasType)
	short(hasUserID)
	p.AppID = short(hasAppID)
	return p
}

func appendProperties(b []byte, p *Properties) (_ []byte, fits bool) {
	start, flags, fits := len(b), hasDeliveryMode, true
	b = append(b, 0, 0)
	short := func(flag uint16, value string) {
		if value != "" {
			b, flags, fits = appendShort(b, value), flags|flag, fits && len(value) <= math.MaxUint8
		}
	}
	short(hasContentType, p.ContentType)
	short(hasContentEncoding, p.ContentEncoding)
	if p.Headers != "" {
		b, flags = appendLong(b, string(p.Headers)), flags|hasHeaders
	}
	b = append(b, persistent)
	short(hasCorrelationID, p.CorrelationID)
	short(hasReplyTo, p.ReplyTo)
	short(hasExpiration, p.Expiration)
	short(hasMessageID, p.MessageID)
	if p.Timestamp != 0 {
		b, flags = binary.BigEndian.AppendUint64(b, uint64(p.Timestamp)), flags|hasTimestamp
	}
	short(hasType, p.Type)
	short(hasAppID, p.AppID)
	binary.BigEndian.PutUint16(b[start:], flags)
	return b, fits
}

// appendPublish adds nothing if the broker would answer by closing the connection.
func appendPublish(b []byte, channel uint16, m *Message, frameSize int) ([]byte, error) {
	start := len(b)
	b = append(beginMethod(b, channel, basicPublish), 0, 0)
	b = endFrame(append(appendShort(appendShort(b, m.Exchange), m.Key), mandatory), start)

	header := len(b)
	b = append(beginFrame(b, frameHeader, channel), 0, classBasic, 0, 0)
	b, fits := appendProperties(binary.BigEndian.AppendUint64(b, uint64(len(m.Body))), &m.Properties)
	b = endFrame(b, header)
	if !fits || max(len(m.Exchange), len(m.Key)) > math.MaxUint8 {
		return b[:start], fmt.Errorf("%w: an ID, tag or routing key has more than %d bytes", ErrOversize, math.MaxUint8)
	}
	if size, limit := len(b)-header, frameSize-deathRoom; size > limit {
		return b[:start], fmt.Errorf("%w: they take %d bytes, and RabbitMQ's frame_max leaves %d", ErrOversize, size, limit)
	}

	room := frameSize - frameOverhead
	b = slices.Grow(b, len(m.Body)+(len(m.Body)/room+1)*frameOverhead)
	for part := range slices.Chunk(m.Body, room) {
		b = endFrame(append(beginFrame(b, frameBody, channel), part...), len(b))
	}
	return b, nil
}

func appendSettlement(b []byte, channel uint16, s Settlement) []byte {
	id, bits := basicAck, byte(0)
	if s.Multiple {
		bits |= 1
	}
	if s.Requeue {
		id, bits = basicNack, bits|2
	}
	return endFrame(append(binary.BigEndian.AppendUint64(beginMethod(b, channel, id), s.Tag), bits), len(b))
}

func appendConnectionClose(b []byte) []byte {
	const success = 200
	return endFrame(append(beginMethod(b, 0, connectionClose), 0, success, 0, 0, 0, 0, 0), len(b))
}

func beginFrame(b []byte, kind byte, channel uint16) []byte {
	return append(b, kind, byte(channel>>8), byte(channel), 0, 0, 0, 0)
}

func beginMethod(b []byte, channel uint16, id method) []byte {
	return binary.BigEndian.AppendUint32(beginFrame(b, frameMethod, channel), uint32(id))
}

// endFrame completes the frame that begins at b[start].
func endFrame(b []byte, start int) []byte {
	binary.BigEndian.PutUint32(b[start+3:], uint32(len(b)-start-frameHead))
	return append(b, frameEnd)
}

func appendShort(b []byte, s string) []byte {
	return append(append(b, byte(len(s))), s...)
}

func appendLong(b []byte, s string) []byte {
	return append(binary.BigEndian.AppendUint32(b, uint32(len(s))), s...)
}
