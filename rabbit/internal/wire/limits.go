package wire

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	frameHeader    = 2
	frameHeartbeat = 8
	frameHead      = 7 // kind, channel and size
	// maxFrame is RabbitMQ's default, and the most that we agree to.
	maxFrame = 128 << 10
	// deathRoom is left in a header frame for what the broker records of each
	// queue that the message expires from.
	deathRoom = 4 << 10

	// The most that amqp091 reads of a table or an array.
	maxDepth    = 32
	maxElements = 8192
)

// makeReadable changes a header frame, in place, that RabbitMQ delivers and amqp091 answers
// by dropping the connection, so that the message would jam its queue. What is nested too
// deeply becomes a byte array, and headers that do not fit in frameSize are left out.
// TestHeadersPastTheLibrarysLimitsReachTheHandler shows each.
func makeReadable(frame []byte, frameSize int) []byte {
	const flagsAt, hasContentType, hasContentEncoding, hasHeaders = frameHead + 12, 0x80, 0x40, 0x20
	at := flagsAt + 2
	if len(frame) < at || frame[flagsAt]&hasHeaders == 0 {
		return frame
	}
	for _, flag := range [...]byte{hasContentType, hasContentEncoding} {
		if frame[flagsAt]&flag != 0 && at < len(frame) {
			at += 1 + int(frame[at])
		}
	}
	table, ok := long(frame, at)
	if !ok {
		return frame
	}
	kept, room := table[:0], len(table)-max(len(frame)-frameSize, 0)
	for rest, count := table, 0; len(rest) > 0 && count < maxElements; count++ {
		size, ok := readableField(rest, true, 0)
		if !ok {
			break
		}
		if len(kept)+size <= room {
			kept = append(kept, rest[:size]...)
		}
		rest = rest[size:]
	}
	frame = slices.Delete(frame, at+4+len(kept), at+4+len(table))
	binary.BigEndian.PutUint32(frame[at:], uint32(len(kept)))
	binary.BigEndian.PutUint32(frame[3:], uint32(len(frame)-frameHead-1))
	return frame
}

// readableField returns the size of the field at the start of b.
func readableField(b []byte, named bool, depth int) (size int, ok bool) {
	if named {
		size = 1 + int(b[0])
	}
	if size >= len(b) {
		return 0, false
	}
	kind := &b[size]
	switch size++; *kind {
	case 'V':
	case 't', 'b', 'B':
		size++
	case 's', 'u':
		size += 2
	case 'f', 'I', 'i':
		size += 4
	case 'D':
		size += 5
	case 'L': // some clients' letter for the next
		*kind = 'l'
		fallthrough
	case 'l', 'd', 'T':
		size += 8
	case 'S', 'x', 'A', 'F':
		content, ok := long(b, size)
		for rest, count := content, 0; (*kind == 'A' || *kind == 'F') && (len(rest) > 0 || depth == maxDepth); count++ {
			n, readable := 0, depth < maxDepth && count < maxElements
			if readable {
				n, readable = readableField(rest, *kind == 'F', depth+1)
			}
			if !readable {
				*kind = 'x'
				break
			}
			rest = rest[n:]
		}
		return size + 4 + len(content), ok
	default:
		return 0, false
	}
	return size, size <= len(b)
}

// long returns the content of the long string at b[at].
func long(b []byte, at int) ([]byte, bool) {
	if at+4 > len(b) || int64(binary.BigEndian.Uint32(b[at:])) > int64(len(b)-at-4) {
		return nil, false
	}
	return b[at+4:][:binary.BigEndian.Uint32(b[at:])], true
}

// Check returns [ErrOversize] for a message that would end the connection, now or once
// the broker has added to its headers.
func (c *Conn) Check(m *Message) error {
	size := 64 + fieldSize(m.Headers)
	for _, s := range [...]string{m.Exchange, m.Key, m.ContentType, m.ContentEncoding, m.CorrelationId, m.ReplyTo, m.MessageId, m.Type, m.AppId, m.UserId} {
		if size += len(s); len(s) > math.MaxUint8 {
			return fmt.Errorf("%w: an ID, tag or routing key has more than %d bytes", ErrOversize, math.MaxUint8)
		}
	}
	if limit := c.client.Config.FrameSize - deathRoom; size > limit {
		return fmt.Errorf("%w: they take %d bytes, and RabbitMQ's frame_max leaves %d", ErrOversize, size, limit)
	}
	return nil
}

// fieldSize is the most that a value of a table takes.
func fieldSize(value any) int {
	size := 5
	switch v := value.(type) {
	case string:
		size += len(v)
	case []byte:
		size += len(v)
	case []any:
		for _, element := range v {
			size += fieldSize(element)
		}
	case amqp.Table:
		for name, element := range v {
			size += 1 + len(name) + fieldSize(element)
		}
	default:
		size += 4
	}
	return size
}
