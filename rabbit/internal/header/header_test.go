package header

import (
	"encoding/json"
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
)

func decode(p amqp.Publishing) (d driver.Delivery) {
	Decode(&amqp.Delivery{
		MessageId: p.MessageId, Type: p.Type, Timestamp: p.Timestamp, Headers: p.Headers,
		ContentType: p.ContentType, ContentEncoding: p.ContentEncoding, CorrelationId: p.CorrelationId, ReplyTo: p.ReplyTo, AppId: p.AppId,
	}, &d)
	return d
}

func TestFormatNeverChanges(t *testing.T) {
	m := driver.Message{
		ID: "id", Key: "k", Tag: "tag", Attempts: 3, Timestamp: time.UnixMicro(0x0102), DueAt: time.UnixMicro(0x0304),
		Headers: map[string]string{
			"h": "v", "CC": "cc", "content-type": "a/b", "content-encoding": "gzip", "correlation-id": "c", "reply-to": "r", "app-id": "app",
		},
	}
	want := amqp.Publishing{
		MessageId: "id", Type: "tag", ContentType: "a/b", ContentEncoding: "gzip", CorrelationId: "c", ReplyTo: "r", AppId: "app",
		Headers: amqp.Table{
			"mq-time": int64(0x0102), "mq-due": int64(0x0304), "mq-attempts": int64(3), "mq-key": "k", "h": "v",
			"mq-headers": amqp.Table{"CC": []byte("cc")},
		},
	}
	if got, err := Encode(&m); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %#v, %v\nwant %#v", got, err, want)
	}
	if got := decode(want).Message; !reflect.DeepEqual(got, m) {
		t.Errorf("got %+v\nwant %+v", got, m)
	}
}

func TestDueTimeIsRoundedUp(t *testing.T) {
	p, _ := Encode(&driver.Message{DueAt: time.Unix(1, 1)})
	if got, want := decode(p).DueAt, time.Unix(1, 1000); !got.Equal(want) {
		t.Errorf("due at %v, want %v", got, want)
	}
}

func TestLongNameIsRefused(t *testing.T) {
	if _, err := Encode(&driver.Message{Headers: map[string]string{strings.Repeat("n", 256): ""}}); !errors.Is(err, driver.ErrTooLarge) {
		t.Errorf("got %v, want ErrTooLarge", err)
	}
}

func TestOnlyANewerFormatIsUnreadable(t *testing.T) {
	for format, unreadable := range map[int64]bool{1: false, 2: true} {
		if got := decode(amqp.Publishing{Headers: amqp.Table{"mq-version": format}}).Unreadable; (got != nil) != unreadable {
			t.Errorf("format %d: %v", format, got)
		}
	}
}

// From RabbitMQ 4.3 a release raises only the count of acquisitions.
func TestTheHigherCountIsTaken(t *testing.T) {
	in := amqp.Delivery{Redelivered: true}
	in.Headers = amqp.Table{"x-acquired-count": int64(7), "x-delivery-count": int64(2)}
	var d driver.Delivery
	if Decode(&in, &d); d.Redeliveries != 7 || d.Headers != nil {
		t.Errorf("got %d and %v, want 7 and no headers", d.Redeliveries, d.Headers)
	}
}

func TestOnlyTheBrokersCountIsBelieved(t *testing.T) {
	for redelivered, want := range map[bool]int{true: 7, false: 0} {
		in := amqp.Delivery{Redelivered: redelivered}
		in.Headers = amqp.Table{"x-delivery-count": int64(7)}
		var d driver.Delivery
		if Decode(&in, &d); d.Redeliveries != want || d.Headers != nil {
			t.Errorf("redelivered %v: got %d and %v, want %d and no headers", redelivered, d.Redeliveries, d.Headers, want)
		}
	}
}

func TestPlainTimestamps(t *testing.T) {
	for stamp, want := range map[int64]time.Time{
		1_700_000_000: time.Unix(1_700_000_000, 0), 1_700_000_000_123: time.UnixMilli(1_700_000_000_123), 0: {}, -1: {}, 1 << 62: {},
	} {
		if got := decode(amqp.Publishing{Timestamp: time.Unix(stamp, 0)}).Timestamp; !got.Equal(want) {
			t.Errorf("%d reads as %v, want %v", stamp, got, want)
		}
	}
}

// checkRoundTrip also checks that the broker sees no header that it would act on.
func checkRoundTrip(t *testing.T, m driver.Message) {
	p, err := Encode(&m)
	if err != nil {
		t.Fatal(err)
	}
	for name := range p.Headers {
		if isBrokers(name) || routes(name) {
			t.Fatalf("the broker would see %q", name)
		}
	}
	got := decode(p)
	if got.ID != m.ID || got.Key != m.Key || got.Tag != m.Tag || got.Attempts != m.Attempts || got.Unreadable != nil ||
		!got.Timestamp.Equal(m.Timestamp) || !got.DueAt.Equal(m.DueAt) || !maps.Equal(got.Headers, m.Headers) {
		t.Fatalf("got %+v\nwant %+v", got, m)
	}
}

var awkward = []string{
	"", "CC", "BCC", "x-death", "x-delivery-count", "x-first-death-queue", "mq-key", "mq-version", "mq-headers", "mq-dead-error",
	"content-type", "reply-to", "amq.rabbitmq.reply-to", "ключ\x00", strings.Repeat("n", 255),
}

func TestAnyMessageComesBackTheSame(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	pick := func(more ...string) string {
		choices := slices.Concat(awkward, more)
		return choices[random.IntN(len(choices))]
	}
	for range 2000 {
		m := driver.Message{
			ID: pick(), Key: pick(), Tag: pick(), Attempts: random.IntN(1000),
			Timestamp: time.UnixMicro(random.Int64N(1 << 52)), Headers: map[string]string{},
		}
		for range random.IntN(6) {
			m.Headers[pick()] = pick("\xff\xfe", strings.Repeat("v", 256))
		}
		checkRoundTrip(t, m)
	}
}

func FuzzRoundTrip(f *testing.F) {
	for _, s := range awkward {
		f.Add(s, s, s)
	}
	f.Fuzz(func(t *testing.T, id, name, value string) {
		if len(name) <= 255 && utf8.ValidString(name) && utf8.ValidString(id) {
			checkRoundTrip(t, driver.Message{ID: id, Key: id, Tag: id, Headers: map[string]string{name: value}})
		}
	})
}

func randomField(random *rand.Rand, depth int) any {
	bits := random.Uint64()
	raw := []byte{byte(bits), byte(bits >> 8), byte(bits >> 16)}
	fields := []any{
		nil, bits&1 == 0, int8(bits), byte(bits), int16(bits), uint16(bits), int32(bits), uint32(bits), int64(bits),
		math.Float32frombits(uint32(bits)), math.Float64frombits(bits), math.NaN(), time.Unix(int64(bits), 0),
		amqp.Decimal{Scale: byte(bits), Value: int32(bits)},
		string(raw), raw,
	}
	if depth > 0 {
		fields = append(fields, []any{randomField(random, depth-1), randomField(random, depth-1)}, amqp.Table{string(raw): randomField(random, depth-1)})
	}
	return fields[random.IntN(len(fields))]
}

// The text must then survive a retry.
func TestAnyTableBecomesText(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	for range 3000 {
		field := randomField(random, 2)
		if converted := text([]any{field}); !utf8.ValidString(text(field)) || !json.Valid([]byte(converted)) {
			t.Fatalf("%#v converts to %q", field, converted)
		}
		d := decode(amqp.Publishing{MessageId: "\xff", Headers: amqp.Table{awkward[random.IntN(len(awkward))]: field, "\xff": field}})
		for name := range d.Headers {
			if !utf8.ValidString(name) {
				t.Fatalf("a header is named %q", name)
			}
		}
		d.DueAt = time.Time{} // mq sets it anew, within a year
		checkRoundTrip(t, d.Message)
	}
}
