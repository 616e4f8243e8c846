package nats

import (
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"time"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit/envelope"
)

// The adapter's own headers. Messages wait in servers in this format, so it must never change.
const (
	headerVersion  = "mq-version" // absent for the first
	headerID       = "mq-id"
	headerKey      = "mq-key"
	headerTag      = "mq-tag"
	headerTime     = "mq-time" // microseconds since 1970
	headerDue      = "mq-due"  // likewise
	headerAttempts = "mq-attempts"
	// headerPacked is an envelope, in base64, of what cannot travel as a header of its own.
	headerPacked = "mq-packed"

	// headerSubject shows a handler the subject of a message, where a topic has many.
	headerSubject = "Nats-Subject"

	// encodingOverhead allows for packing the largest headers that mq takes.
	encodingOverhead = 10 << 10
)

func isOwnHeader(name string) bool {
	switch name {
	case headerVersion, headerID, headerKey, headerTag, headerTime, headerDue, headerAttempts, headerPacked:
		return true
	}
	return false
}

// travels reports whether a value arrives unchanged. The server obeys headers that begin
// with Nats-, and finds some of them by searching for that text.
func travels(value string) bool {
	for i := range len(value) {
		if c := value[i]; c < ' ' || c == 0x7f || c == ' ' && (i == 0 || i == len(value)-1) {
			return false
		}
	}
	return !strings.Contains(value, "Nats-")
}

// nameTravels also refuses Status, which clients take for a notice from the server.
func nameTravels(name string) bool {
	odd := func(c rune) bool { return c <= ' ' || c >= 0x7f || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, c) }
	return name != "" && name != "Status" && !strings.ContainsFunc(name, odd) && travels(name) && !isOwnHeader(name)
}

// repeated is the [driver.Native] of a message that has several values under one name.
// A handler sees them joined by commas.
type repeated natsgo.Header

func (r repeated) Size() (size int) {
	for name, values := range r {
		size += len(name) + len(join(values))
	}
	return size
}

func join(values []string) string { return strings.Join(values, ", ") }

// encoder writes one message after another, reusing its memory.
type encoder struct {
	natsgo.Msg
	values []string
	micros int64
	time   string // micros, as text
}

func (e *encoder) set(name, value string) {
	e.values = append(e.values, value)
	e.Header[name] = e.values[len(e.values)-1:]
}

func (e *encoder) encode(m *driver.Message) {
	if e.Header == nil {
		e.Header = natsgo.Header{}
	}
	clear(e.Header)
	e.values, e.Data = e.values[:0], m.Body

	var packed driver.Message
	field := func(name, value string) (rest string) {
		if !travels(value) {
			return value
		}
		if value != "" {
			e.set(name, value)
		}
		return ""
	}
	packed.ID, packed.Key, packed.Tag = field(headerID, m.ID), field(headerKey, m.Key), field(headerTag, m.Tag)
	if !m.Timestamp.IsZero() {
		if micros := m.Timestamp.UnixMicro(); micros != e.micros || e.time == "" {
			e.micros, e.time = micros, strconv.FormatInt(micros, 10)
		}
		e.set(headerTime, e.time)
	}
	if !m.DueAt.IsZero() {
		e.set(headerDue, strconv.FormatInt(m.DueAt.Add(time.Microsecond-1).UnixMicro(), 10))
	}
	if m.Attempts > 0 {
		e.set(headerAttempts, strconv.Itoa(m.Attempts))
	}
	lists, _ := m.Native.(repeated)
	for name, value := range m.Headers {
		switch {
		case !nameTravels(name) || !travels(value):
			setHeader(&packed, name, value)
		case len(lists[name]) > 1 && join(lists[name]) == value:
			e.Header[name] = lists[name]
		default:
			e.set(name, value)
		}
	}
	if packed.Size() > 0 {
		e.set(headerPacked, base64.RawStdEncoding.EncodeToString(envelope.Append(nil, &packed)))
	}
}

// shrink drops mq's own headers, or if there are none the largest of the others. It
// reports false when none is left.
func (e *encoder) shrink() bool {
	before := len(e.Header)
	maps.DeleteFunc(e.Header, func(name string, _ []string) bool { return strings.HasPrefix(name, driver.ReservedPrefix) })
	if len(e.Header) == before {
		largest, size := "", -1
		for name, values := range e.Header {
			if n := len(name) + len(join(values)); n > size {
				largest, size = name, n
			}
		}
		delete(e.Header, largest)
	}
	return before > 0
}

func setHeader(m *driver.Message, name, value string) {
	if m.Headers == nil {
		m.Headers = map[string]string{}
	}
	m.Headers[name] = value
}

// stored is a message as a stream has it.
type stored struct {
	stream   string
	sequence uint64
	at       time.Time
	header   natsgo.Header
	body     []byte
	subject  string // only if it is to be shown
}

// decode returns an error only for a newer format.
func (s *stored) decode(m *driver.Message) (unreadable error) {
	*m = driver.Message{Body: s.body, Timestamp: s.at}
	var packed string
	for name, values := range s.header {
		value := join(values)
		switch name {
		case headerID:
			m.ID = value
		case headerKey:
			m.Key = value
		case headerTag:
			m.Tag = value
		case headerTime:
			readTime(&m.Timestamp, value)
		case headerDue:
			readTime(&m.DueAt, value)
		case headerAttempts:
			n, _ := strconv.ParseInt(value, 10, 32)
			m.Attempts = max(int(n), 0)
		case headerPacked:
			packed = value
		case headerVersion:
			if version, _ := strconv.Atoi(value); version > 1 {
				unreadable = fmt.Errorf("%w: message format %d; this release reads 1", driver.ErrUnsupported, version)
			}
		case "Nats-Scheduler", "Nats-Schedule-Next", headerBatch, headerBatchSequence, headerBatchCommit: // they were for the server
		default:
			if setHeader(m, name, value); len(values) > 1 {
				m.Native = repeated(s.header)
			}
		}
	}
	if s.subject != "" {
		setHeader(m, headerSubject, s.subject)
	}
	if packed != "" {
		unreadable = errors.Join(unreadable, unpack(m, packed))
	}
	if m.ID == "" {
		if m.ID = s.header.Get(jetstream.MsgIDHeader); m.ID == "" {
			m.ID = s.stream + ":" + strconv.FormatUint(s.sequence, 10)
		}
	}
	return unreadable
}

func readTime(into *time.Time, text string) {
	if micros, err := strconv.ParseInt(text, 10, 64); err == nil {
		*into = time.UnixMicro(micros)
	}
}

func unpack(m *driver.Message, text string) error {
	data, _ := base64.RawStdEncoding.DecodeString(text) // the envelope has a checksum
	packed, err := envelope.Open(data)
	if errors.Is(err, envelope.ErrBare) {
		return nil
	}
	m.ID, m.Key, m.Tag = m.ID+packed.ID, m.Key+packed.Key, m.Tag+packed.Tag
	for name, value := range packed.Headers {
		setHeader(m, name, value)
	}
	return err
}
