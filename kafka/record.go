package kafka

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mq/mq/driver"
)

// Messages wait in brokers with these headers, so version 1 must never change.
const (
	headerID   = driver.ReservedPrefix + "id"
	headerTag  = driver.ReservedPrefix + "tag"
	headerTo   = driver.ReservedPrefix + "to"   // the label of the one receiver that a reply is for
	headerMeta = driver.ReservedPrefix + "meta" // VERSION,PUBLISHED,DUE,ATTEMPTS

	formatVersion = 1

	// recordOverhead is more than a batch of one record adds to [driver.Message.Size].
	recordOverhead = 512
)

// native is what the fields of a message cannot say about a plain client's record.
type native struct {
	headers             []kgo.RecordHeader // in their order, with repeats and nulls
	emptyKey, tombstone bool
}

func (n *native) Size() (size int) {
	for _, h := range n.headers {
		size += len(h.Key) + len(h.Value) + driver.HeaderOverhead
	}
	return size
}

// encoder makes records, each valid until the next.
type encoder struct {
	kgo.Record
	text []byte // what the key and the headers' values point to
}

// encode leaves the topic, the partition and the timestamp to the caller.
func (e *encoder) encode(m *driver.Message, to string) {
	e.Record, e.text = kgo.Record{Headers: e.Headers[:0], Value: m.Body}, e.text[:0]
	original, _ := m.Native.(*native)
	if m.Key != "" || original != nil && original.emptyKey {
		e.Key = e.copyOf(m.Key)
	}
	if len(m.Body) == 0 {
		if e.Value = []byte{}; original != nil && original.tombstone {
			e.Value = nil
		}
	}
	if len(m.Headers) > 0 {
		e.addHeaders(m.Headers, original)
	}
	e.add(headerID, m.ID)
	if m.Tag != "" {
		e.add(headerTag, m.Tag)
	}
	if to != "" {
		e.add(headerTo, to)
	}
	if _, newerFormat := m.Headers[headerMeta]; !newerFormat {
		start := len(e.text)
		e.text = appendMeta(e.text, m)
		e.Headers = append(e.Headers, kgo.RecordHeader{Key: headerMeta, Value: e.text[start:]})
	}
}

// addHeaders puts first, as they were, those of the original that are unchanged.
func (e *encoder) addHeaders(headers map[string]string, original *native) {
	var unchanged map[string]bool
	if original != nil {
		unchanged = map[string]bool{}
		for _, h := range original.headers {
			value, kept := headers[h.Key]
			unchanged[h.Key] = kept && value == string(h.Value) // the last of a name decides
		}
		for _, h := range original.headers {
			if unchanged[h.Key] {
				e.Headers = append(e.Headers, h)
			}
		}
	}
	first := len(e.Headers)
	for name, value := range headers {
		if !unchanged[name] {
			e.add(name, value)
		}
	}
	slices.SortFunc(e.Headers[first:], func(a, b kgo.RecordHeader) int { return strings.Compare(a.Key, b.Key) })
}

func (e *encoder) add(name, value string) {
	e.Headers = append(e.Headers, kgo.RecordHeader{Key: name, Value: e.copyOf(value)})
}

// copyOf never returns nil, which Kafka tells from empty.
func (e *encoder) copyOf(s string) []byte {
	if s == "" {
		return []byte{}
	}
	e.text = append(e.text, s...)
	return e.text[len(e.text)-len(s):]
}

func appendMeta(b []byte, m *driver.Message) []byte {
	b = append(b, '0'+formatVersion, ',')
	if !m.Timestamp.IsZero() {
		b = strconv.AppendInt(b, m.Timestamp.UnixMilli(), 10)
	}
	if b = append(b, ','); !m.DueAt.IsZero() {
		b = strconv.AppendInt(b, m.DueAt.Add(time.Millisecond-1).UnixMilli(), 10)
	}
	if b = append(b, ','); m.Attempts > 0 {
		b = strconv.AppendInt(b, int64(m.Attempts), 10)
	}
	return b
}

// decode fills d, which shares no memory with r: one message that waits for long must
// not keep a whole fetch alive.
func decode(r *kgo.Record, d *driver.Delivery) {
	d.Key, d.Body, d.Receipt.Tag = string(r.Key), bytes.Clone(r.Value), uint64(r.Offset)
	if r.Timestamp.UnixMilli() > 0 {
		d.Timestamp = r.Timestamp
	}
	unusual, previous := r.Value == nil || r.Key != nil && len(r.Key) == 0, ""
	for _, h := range r.Headers {
		switch h.Key {
		case headerID:
			d.ID = string(h.Value)
		case headerTag:
			d.Tag = string(h.Value)
		case headerTo:
		case headerMeta:
			if d.Unreadable = readMeta(h.Value, &d.Message); d.Unreadable == nil {
				break
			}
			fallthrough // a copy keeps it
		default:
			if d.Headers == nil {
				d.Headers = make(map[string]string, len(r.Headers))
			}
			d.Headers[strings.Clone(h.Key)] = string(h.Value)
			unusual, previous = unusual || h.Value == nil || h.Key <= previous, h.Key
		}
	}
	if d.ID == "" { // the time tells it from one in an earlier topic of the same name
		d.ID = fmt.Sprintf("%.200s:%d:%d:%d", r.Topic, r.Partition, r.Offset, r.Timestamp.UnixMilli())
		if d.Key == "" { // its producer could rely only on the partition for order
			d.OrderKey = fmt.Sprint(r.Topic, ":", r.Partition)
		}
	}
	if unusual {
		original := &native{emptyKey: r.Key != nil && len(r.Key) == 0, tombstone: r.Value == nil}
		for _, h := range r.Headers {
			original.headers = append(original.headers, kgo.RecordHeader{Key: strings.Clone(h.Key), Value: bytes.Clone(h.Value)})
		}
		d.Native = original
	}
}

// readMeta ignores a value that is damaged, and fails only for a newer format.
func readMeta(text []byte, m *driver.Message) error {
	var fields [4]int64
	at := 0
	for _, c := range text {
		switch {
		case c == ',' && fields[0] > formatVersion:
			return fmt.Errorf("%w: record format %d; this release reads up to %d", driver.ErrUnsupported, fields[0], formatVersion)
		case c == ',' && at < len(fields)-1:
			at++
		case '0' <= c && c <= '9' && fields[at] < 1e15:
			fields[at] = 10*fields[at] + int64(c-'0')
		default:
			return nil
		}
	}
	if fields[0] == formatVersion && at == len(fields)-1 {
		m.Timestamp, m.DueAt, m.Attempts = instant(fields[1]), instant(fields[2]), int(min(fields[3], 1<<31-1))
	}
	return nil
}

func instant(millis int64) time.Time {
	if millis <= 0 {
		return time.Time{}
	}
	return time.UnixMilli(millis)
}

// isFor reports whether a record is for every receiver, or for the one with this label.
func isFor(r *kgo.Record, label string) bool {
	return !slices.ContainsFunc(r.Headers, func(h kgo.RecordHeader) bool { return h.Key == headerTo && string(h.Value) != label })
}
