package rocket

import (
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rocket/internal/remoting"
)

// Messages wait in brokers in this format, which docs/rocketmq.md describes.
const (
	formatVersion = 1

	// propertyMeta holds the version, timestamp, due time, attempts and framing.
	propertyMeta = driver.ReservedPrefix + "meta"
	// propertyPacked holds, in base64, the fields that no property can carry.
	propertyPacked = driver.ReservedPrefix + "packed"
	// propertyHalf tells apart the sends of half and delayed messages, whose IDs may repeat.
	propertyHalf = driver.ReservedPrefix + "half"

	propertyID = primitive.PropertyUniqueClientMessageIdKeyIndex

	// maxProperties leaves room within 32,767 bytes for what the broker adds.
	maxProperties = 30_000
	maxShortField = 255

	packedID, packedKey, packedTag, packedHeader = 'i', 'k', 't', 'h'
)

// brokerProperties mean something to a broker or to RocketMQ's own clients.
var brokerProperties = nameSet(`
	KEYS TAGS UNIQ_KEY WAIT DELAY RETRY_TOPIC ORIGIN_GROUP REAL_TOPIC REAL_QID TRAN_MSG PGROUP MIN_OFFSET MAX_OFFSET
	BUYER_ID ORIGIN_MESSAGE_ID TRANSFER_FLAG CORRECTION_FLAG MQ2_FLAG RECONSUME_TIME MSG_REGION TRACE_ON TRANS_OFFSET
	EXTEND_UNIQ_INFO MAX_RECONSUME_TIMES CONSUME_START_TIME DUP_INFO CHECK_IMMUNITY_TIME_IN_SECONDS
	TRAN_PREPARED_QUEUE_OFFSET TRANSACTION_CHECK_TIMES INSTANCE_ID CORRELATION_ID REPLY_TO_CLIENT TTL ARRIVE_TIME
	PUSH_REPLY_TIME CLUSTER MSG_TYPE POP_CK POP_CK_OFFSET 1ST_POP_TIME PROPERTY_FORWARD_QUEUE_ID REDIRECT
	INNER_NUM INNER_BASE INNER_MULTI_DISPATCH INNER_MULTI_QUEUE_OFFSET TRACE_CONTEXT BORN_TIMESTAMP
	TIMER_DELAY_SEC TIMER_DELAY_MS TIMER_DELIVER_MS TIMER_DELAY_LEVEL TIMER_ENQUEUE_MS TIMER_DEQUEUE_MS
	TIMER_ROLL_TIMES TIMER_ROLL_LABEL TIMER_OUT_MS TIMER_DEL_UNIQKEY DLQ_ORIGIN_TOPIC DLQ_ORIGIN_MESSAGE_ID
	__transactionId__ __SHARDINGKEY __LITE_TOPIC __BORNHOST __CRC32# _SYS_MSG_PRIORITY_`)

func nameSet(list string) map[string]bool {
	names := map[string]bool{}
	for name := range strings.FieldsSeq(list) {
		names[name] = true
	}
	return names
}

// isHeader reports whether a property of this name is a header of the same name.
func isHeader(name string) bool {
	return name != propertyMeta && name != propertyPacked && name != propertyHalf &&
		!brokerProperties[name] && !strings.HasPrefix(name, "__RMQ.")
}

// survives reports whether the broker gives text back unchanged from a property.
func survives(text string) bool {
	return text != "" && strings.IndexByte(text, remoting.Separators[0]) < 0 &&
		strings.IndexByte(text, remoting.Separators[1]) < 0 && utf8.ValidString(text)
}

// encode appends the properties of m to the empty scratch, and returns them with
// the body to store. That is m's own, unless it is empty, which RocketMQ cannot
// take, or the properties overflow: then the packed fields are framed before it.
func encode(scratch []byte, m *driver.Message) (properties, body []byte) {
	properties, packed := appendFields(scratch, m, false)
	overflow := len(properties)+base64.RawStdEncoding.EncodedLen(len(packed)) > maxProperties
	if overflow {
		properties, packed = appendFields(properties[:0], m, true)
	}
	framed := overflow || len(m.Body) == 0
	if body = m.Body; framed {
		body = slices.Concat(binary.AppendUvarint(nil, uint64(len(packed))), packed, m.Body)
	} else if len(packed) > 0 {
		properties = remoting.AppendProperty(properties, propertyPacked, base64.RawStdEncoding.EncodeToString(packed))
	}
	return appendMeta(properties, m, framed), body
}

func appendFields(b []byte, m *driver.Message, overflow bool) (properties, packed []byte) {
	for _, field := range [...]struct {
		property string
		kind     byte
		value    string
	}{{propertyID, packedID, m.ID}, {primitive.PropertyKeys, packedKey, m.Key}, {primitive.PropertyTags, packedTag, m.Tag}} {
		if survives(field.value) && (!overflow || len(field.value) <= maxShortField) {
			b = remoting.AppendProperty(b, field.property, field.value)
		} else if field.value != "" {
			packed = appendPacked(append(packed, field.kind), field.value)
		}
	}
	for name, value := range m.Headers {
		if !overflow && survives(name) && survives(value) && isHeader(name) {
			b = remoting.AppendProperty(b, name, value)
		} else {
			packed = appendPacked(appendPacked(append(packed, packedHeader), name), value)
		}
	}
	return b, packed
}

func appendPacked(b []byte, text string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(text))), text...)
}

func appendMeta(b []byte, m *driver.Message, framed bool) []byte {
	b = append(append(b, propertyMeta...), remoting.Separators[0], '0'+formatVersion, ',')
	if !m.Timestamp.IsZero() {
		b = strconv.AppendInt(b, m.Timestamp.UnixMilli(), 10)
	}
	if b = append(b, ','); !m.DueAt.IsZero() {
		b = strconv.AppendInt(b, m.DueAt.Add(time.Millisecond-1).UnixMilli(), 10)
	}
	if b = append(b, ','); m.Attempts > 0 {
		b = strconv.AppendInt(b, int64(m.Attempts), 10)
	}
	if b = append(b, ','); framed {
		b = append(b, 'f')
	}
	return append(b, remoting.Separators[1])
}

// decode reads whatever it can of a record. A body that cannot be decompressed
// is passed on as it is.
func decode(r *remoting.Record) driver.Delivery {
	d := driver.Delivery{Message: driver.Message{Body: r.Body}}
	n := native{flag: r.Flag, compression: r.Compression()}
	if body, err := r.Inflate(); err == nil {
		d.Body = body
	} else {
		n.opaque = new(crc32.ChecksumIEEE(r.Body))
	}
	var meta, packed []byte
	for name, value := range r.Properties.All() {
		switch string(name) {
		case propertyID:
			d.ID = string(value)
		case primitive.PropertyKeys:
			d.Key = string(value)
		case primitive.PropertyTags:
			d.Tag = string(value)
		case propertyMeta:
			meta = value
		case propertyPacked:
			packed = value
		default:
			if isHeader(string(name)) {
				setHeader(&d.Message, string(name), string(value))
			} else if isClientProperty(name, value) {
				n.properties = remoting.AppendProperty(n.properties, string(name), string(value))
			}
			if string(name) == primitive.PropertyShardingKey || string(name) == propertyFIFO && string(value) != fifoMark {
				d.OrderKey = string(value)
			}
		}
	}
	text, fields, _ := strings.Cut(string(meta), ",")
	switch version := number(text); {
	case version > formatVersion:
		d.Unreadable = fmt.Errorf("%w: the message is in format %d, from a newer release of mq", driver.ErrUnsupported, version)
	case version == formatVersion:
		readMeta(&d.Message, fields, string(packed))
	default:
		d.Timestamp = instant(r.Born)
	}
	if d.Key == "" {
		d.Key, n.shardingKey = d.OrderKey, d.OrderKey
	}
	if meta == nil && d.OrderKey == "" { // a stock producer may have chosen the queue by any rule
		d.OrderKey = r.QueueKey()
	}
	if !n.isZero() {
		if n.properties.Get(primitive.PropertyMessageReplyToClient) != "" {
			n.cluster = r.Properties.Get(primitive.PropertyCluster)
		}
		d.Native = new(n)
	}
	if d.ID == "" {
		d.ID = r.BrokerID()
	}
	return d
}

func readMeta(m *driver.Message, meta, packed string) {
	var parts [4]string
	for i := range parts {
		parts[i], meta, _ = strings.Cut(meta, ",")
	}
	m.Timestamp, m.DueAt = instant(number(parts[0])), instant(number(parts[1]))
	m.Attempts = int(min(max(number(parts[2]), 0), 1<<30))
	if parts[3] == "f" {
		if fields, body, ok := cutPacked(m.Body); ok {
			m.Body = body
			unpack(m, fields)
		}
	}
	if packed != "" {
		fields, _ := base64.RawStdEncoding.DecodeString(packed) // what precedes any damage
		unpack(m, fields)
	}
}

func unpack(m *driver.Message, fields []byte) {
	for len(fields) > 0 {
		kind := fields[0]
		text, rest, ok := cutPacked(fields[1:])
		var value []byte
		if ok && kind == packedHeader {
			value, rest, ok = cutPacked(rest)
		}
		if !ok {
			return
		}
		switch fields = rest; kind {
		case packedID:
			m.ID = string(text)
		case packedKey:
			m.Key = string(text)
		case packedTag:
			m.Tag = string(text)
		case packedHeader:
			setHeader(m, string(text), string(value))
		}
	}
}

func cutPacked(b []byte) (item, rest []byte, ok bool) {
	size, n := binary.Uvarint(b)
	if n <= 0 || size > uint64(len(b)-n) {
		return nil, nil, false
	}
	return b[n:][:size], b[n:][size:], true
}

func setHeader(m *driver.Message, name, value string) {
	if m.Headers == nil {
		m.Headers = map[string]string{}
	}
	m.Headers[name] = value
}

// number is 0 for anything else.
func number(text string) int64 {
	if text == "" {
		return 0 // without the cost of an error
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return 0
	}
	return n
}

func instant(unixMilli int64) time.Time {
	if unixMilli == 0 {
		return time.Time{}
	}
	return time.UnixMilli(unixMilli)
}

// duplicate returns a record as it would be sent again, whatever its format, but
// without what the broker has added: that would disable a timer, or start a
// transaction.
func duplicate(r *remoting.Record) envelope {
	e := envelope{body: r.Body, flag: r.Flag, sysFlag: r.Compression(), born: instant(r.Born)}
	if r.Properties.Get(propertyID) == "" {
		e.properties = remoting.AppendProperty(nil, propertyID, r.BrokerID())
	}
	own := []string{propertyID, primitive.PropertyKeys, primitive.PropertyTags, propertyMeta, propertyPacked}
	for name, value := range r.Properties.All() {
		if isHeader(string(name)) || slices.Contains(own, string(name)) || isClientProperty(name, value) {
			e.properties = remoting.AppendProperty(e.properties, string(name), string(value))
		}
	}
	if len(e.body) == 0 { // a plain client can store one in a batch
		d := decode(r)
		e.properties, e.body = encode(nil, &d.Message)
		e.sysFlag = 0
	}
	return e
}
