// Package envelope stores a message's fields in front of its body, for a broker
// that has no headers. Messages wait in brokers in this format, which docs/nsq.md
// describes, so version 1 must never change.
package envelope

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"time"

	"github.com/mq/mq/driver"
)

const (
	magic   = "\x89mq\x1a" // not UTF-8, so no text starts like this
	version = 1

	lengthAt   = len(magic) + 1
	checksumAt = lengthAt + 4
	metadataAt = checksumAt + 4

	fixedFields = 8 + 8 + 4 // Timestamp, DueAt and Attempts

	// Overhead is the most that an envelope adds to [driver.Message.Size].
	Overhead = metadataAt + fixedFields + 3*binary.MaxVarintLen32
)

var (
	// ErrBare means that the data is not an envelope, or a damaged one.
	ErrBare = errors.New("no envelope")

	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	latest     = time.Unix(0, math.MaxInt64)
)

// Append appends all of m's envelope but the body, which must follow it.
func Append(b []byte, m *driver.Message) []byte {
	start := len(b)
	b = append(b, magic...)
	b = append(b, version, 0, 0, 0, 0, 0, 0, 0, 0)
	b = appendTime(b, m.Timestamp)
	b = appendTime(b, m.DueAt)
	b = binary.BigEndian.AppendUint32(b, uint32(min(m.Attempts, math.MaxInt32)))
	b = appendText(b, m.ID)
	b = appendText(b, m.Key)
	b = appendText(b, m.Tag)
	for name, value := range m.Headers {
		b = appendText(appendText(b, name), value)
	}
	metadata := b[start+metadataAt:]
	binary.BigEndian.PutUint32(b[start+lengthAt:], uint32(len(metadata)))
	binary.BigEndian.PutUint32(b[start+checksumAt:], crc32.Checksum(metadata, castagnoli))
	return b
}

func appendTime(b []byte, t time.Time) []byte {
	var nanoseconds int64
	switch {
	case t.After(latest):
		nanoseconds = math.MaxInt64
	case t.Unix() >= 0:
		nanoseconds = t.UnixNano()
	}
	return binary.BigEndian.AppendUint64(b, uint64(nanoseconds))
}

func appendText(b []byte, text string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(text))), text...)
}

// Open reads an envelope. Only the Body of the result refers to data. Any error
// but [ErrBare] means that a newer release wrote it.
func Open(data []byte) (driver.Message, error) {
	if len(data) < lengthAt || string(data[:len(magic)]) != magic {
		return driver.Message{}, ErrBare
	}
	found := data[len(magic)]
	if found > version {
		return driver.Message{}, fmt.Errorf("%w: envelope version %d; this release reads up to %d", driver.ErrUnsupported, found, version)
	}
	if found < version || len(data) < metadataAt {
		return driver.Message{}, ErrBare
	}
	length, rest := binary.BigEndian.Uint32(data[lengthAt:]), data[metadataAt:]
	if length < fixedFields || uint64(length) > uint64(len(rest)) {
		return driver.Message{}, ErrBare
	}
	metadata := rest[:length]
	if crc32.Checksum(metadata, castagnoli) != binary.BigEndian.Uint32(data[checksumAt:]) {
		return driver.Message{}, ErrBare
	}

	texts := texts{raw: metadata[fixedFields:], all: string(metadata[fixedFields:])}
	m := driver.Message{
		Timestamp: readTime(metadata),
		DueAt:     readTime(metadata[8:]),
		Attempts:  int(min(binary.BigEndian.Uint32(metadata[16:]), math.MaxInt32)),
		ID:        texts.next(),
		Key:       texts.next(),
		Tag:       texts.next(),
		Body:      rest[length:],
	}
	for len(texts.raw) > 0 {
		if m.Headers == nil {
			m.Headers = map[string]string{}
		}
		name := texts.next()
		m.Headers[name] = texts.next()
	}
	if texts.damaged {
		return driver.Message{}, ErrBare
	}
	return m, nil
}

func readTime(b []byte) time.Time {
	nanoseconds := int64(binary.BigEndian.Uint64(b))
	if nanoseconds <= 0 {
		return time.Time{}
	}
	return time.Unix(0, nanoseconds)
}

// texts cuts every string of an envelope out of one allocation.
type texts struct {
	raw     []byte
	all     string // a copy of raw
	damaged bool
}

func (t *texts) next() string {
	length, width := binary.Uvarint(t.raw)
	if width <= 0 || length > uint64(len(t.raw)-width) {
		*t = texts{damaged: true}
		return ""
	}
	end := width + int(length)
	text := t.all[width:end]
	t.raw, t.all = t.raw[end:], t.all[end:]
	return text
}
