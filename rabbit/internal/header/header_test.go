package header

import (
	"encoding/json"
	"errors"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rabbit/internal/wire"
)

func decode(p wire.Properties) (d driver.Delivery) {
	Decode(&wire.Delivery{Message: wire.Message{Properties: p}}, &d)
	return d
}

func TestFormatNeverChanges(t *testing.T) {
	m := driver.Message{
		ID: "id", Key: "k", Tag: "tag", Attempts: 3, Timestamp: time.UnixMicro(0x0102), DueAt: time.UnixMicro(0x0304),
		Headers: map[string]string{
			"h": "v", "CC": "cc", "content-type": "a/b", "content-encoding": "gzip", "correlation-id": "c", "reply-to": "r", "app-id": "app",
		},
	}
	want := wire.Properties{
		MessageID: "id", Type: "tag", ContentType: "a/b", ContentEncoding: "gzip", CorrelationID: "c", ReplyTo: "r", AppID: "app",
		Headers: "\x07mq-timel\x00\x00\x00\x00\x00\x00\x01\x02" +
			"\x06mq-duel\x00\x00\x00\x00\x00\x00\x03\x04" +
			"\x0bmq-attemptsl\x00\x00\x00\x00\x00\x00\x00\x03" +
			"\x06mq-keyS\x00\x00\x00\x01k" +
			"\x01hS\x00\x00\x00\x01v" +
			"\x0amq-headersF\x00\x00\x00\x0a\x02CCx\x00\x00\x00\x02cc",
	}
	if got, err := Encode(&m); err != nil || got != want {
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
		if got := decode(wire.Properties{Headers: wire.Table(wire.AppendInt(nil, "mq-version", format))}).Unreadable; (got != nil) != unreadable {
			t.Errorf("format %d: %v", format, got)
		}
	}
}

// From RabbitMQ 4.3 a release raises only the count of acquisitions.
func TestTheHigherCountIsTaken(t *testing.T) {
	in := wire.Delivery{Redelivered: true}
	in.Headers = wire.Table(wire.AppendInt(wire.AppendInt(nil, "x-acquired-count", 7), "x-delivery-count", 2))
	var d driver.Delivery
	if Decode(&in, &d); d.Redeliveries != 7 || d.Headers != nil {
		t.Errorf("got %d and %v, want 7 and no headers", d.Redeliveries, d.Headers)
	}
}

func TestOnlyTheBrokersCountIsBelieved(t *testing.T) {
	for redelivered, want := range map[bool]int{true: 7, false: 0} {
		in := wire.Delivery{Redelivered: redelivered}
		in.Headers = wire.Table(wire.AppendInt(nil, "x-delivery-count", 7))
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
		if got := decode(wire.Properties{Timestamp: stamp}).Timestamp; !got.Equal(want) {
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
	for name := range p.Headers.All() {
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

// checkForeign checks that any table becomes text, which then survives a retry.
func checkForeign(t *testing.T, table string) {
	for _, field := range wire.Table(table).All() {
		converted := text(field)
		if !utf8.ValidString(converted) || (field.Kind == wire.Array || field.Kind == wire.Nested) && !json.Valid([]byte(converted)) {
			t.Fatalf("%q converts to %q", field, converted)
		}
	}
	d := decode(wire.Properties{Headers: wire.Table(table), MessageID: table[:min(len(table), 255)]})
	for name := range d.Headers {
		if !utf8.ValidString(name) {
			t.Fatalf("a header is named %q", name)
		}
	}
	d.DueAt = time.Time{} // mq sets it anew, within a year
	checkRoundTrip(t, d.Message)
}

func randomField(random *rand.Rand, depth int) []byte {
	sizes := map[byte]int{'V': 0, 't': 1, 'b': 1, 'B': 1, 's': 2, 'u': 2, 'I': 4, 'i': 4, 'f': 4, 'D': 5, 'l': 8, 'd': 8, 'T': 8}
	const kinds = "VtbBsuIifDldTSxAF"
	kind := kinds[random.IntN(len(kinds))]
	size, fixed := sizes[kind]
	if kind == 'S' || kind == 'x' {
		size = random.IntN(5)
	}
	var data []byte
	for range size {
		data = append(data, byte(random.Uint32()))
	}
	if fixed {
		return append([]byte{kind}, data...)
	}
	for i := 0; (kind == 'A' || kind == 'F') && i < 3-depth; i++ {
		if kind == 'F' {
			data = append(data, 1, byte(random.Uint32()))
		}
		data = append(data, randomField(random, depth+1)...)
	}
	return wire.AppendField(nil, "", wire.Kind(kind), string(data))[1:]
}

func TestAnyTableBecomesText(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	for range 3000 {
		name := awkward[random.IntN(len(awkward))]
		table := string(byte(len(name)&0x7f)) + name[:len(name)&0x7f] + string(randomField(random, 0))
		checkForeign(t, table)
		checkForeign(t, table[:random.IntN(len(table))])
	}
}

func FuzzForeign(f *testing.F) {
	random := rand.New(rand.NewPCG(7, 8))
	for range 30 {
		f.Add("\x01h" + string(randomField(random, 0)))
	}
	f.Fuzz(checkForeign)
}
