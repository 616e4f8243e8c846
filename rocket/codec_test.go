package rocket

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/rocket/internal/remoting"
)

func show(p remoting.Properties) string {
	return strings.NewReplacer("\x01", "=", "\x02", " ").Replace(strings.TrimSuffix(string(p), "\x02"))
}

func asStored(shown, body string) *remoting.Record {
	return &remoting.Record{Born: 42, Body: []byte(body), Properties: remoting.Properties(strings.NewReplacer("=", "\x01", " ", "\x02").Replace(shown))}
}

func same(a, b driver.Message) bool {
	return a.ID == b.ID && a.Key == b.Key && a.Tag == b.Tag && maps.Equal(a.Headers, b.Headers) && bytes.Equal(a.Body, b.Body) &&
		a.Timestamp.Equal(b.Timestamp) && a.DueAt.Equal(b.DueAt) && a.Attempts == b.Attempts
}

// Messages wait in brokers across upgrades, so none of these may change.
func TestStoredFormat(t *testing.T) {
	at := time.UnixMilli(1_700_000_000_123)
	huge := strings.Repeat("v", maxProperties)
	for _, c := range []struct {
		message          driver.Message
		properties, body string
	}{
		{
			driver.Message{ID: "id", Key: "k", Tag: "t", Headers: map[string]string{"h": "v"}, Body: []byte("b"), Timestamp: at},
			"UNIQ_KEY=id KEYS=k TAGS=t h=v mq-meta=1,1700000000123,,,", "b",
		},
		{
			driver.Message{ID: "id", Body: []byte("b"), Timestamp: at, DueAt: at.Add(time.Second), Attempts: 3},
			"UNIQ_KEY=id mq-meta=1,1700000000123,1700000001123,3,", "b",
		},
		{driver.Message{ID: "id"}, "UNIQ_KEY=id mq-meta=1,,,,f", "\x00"},
		{
			driver.Message{ID: "\x01", Key: "\x02", Tag: "a\x01", Headers: map[string]string{"DELAY": "3"}, Body: []byte("b")},
			"mq-packed=" + base64.RawStdEncoding.EncodeToString([]byte("i\x01\x01k\x01\x02t\x02a\x01h\x05DELAY\x013")) + " mq-meta=1,,,,", "b",
		},
		{driver.Message{ID: "id", Headers: map[string]string{"e": ""}}, "UNIQ_KEY=id mq-meta=1,,,,f", "\x04h\x01e\x00"},
		{
			driver.Message{ID: "id", Key: "k", Headers: map[string]string{"h": huge}, Body: []byte("b")},
			"UNIQ_KEY=id KEYS=k mq-meta=1,,,,f", "\xb6\xea\x01h\x01h\xb0\xea\x01" + huge + "b",
		},
	} {
		properties, body := encode(nil, &c.message)
		if got := show(remoting.Properties(properties)); got != c.properties || string(body) != c.body {
			t.Errorf("stored as %q with %.40q, want %q with %.40q", got, body, c.properties, c.body)
		}
		if d := decode(asStored(c.properties, c.body)); !same(d.Message, c.message) || d.Unreadable != nil {
			t.Errorf("%q was read as %.200v", c.properties, fmt.Sprintf("%+v", d))
		}
	}
}

func TestStoredNames(t *testing.T) {
	storedIn := (&conn{cfg: driver.Config{Traits: stored.Traits}}).storedIn
	group := driver.Address{Topic: "shop.orders", Group: "billing"}
	plain, prod := namespace{}, namespace{prefix: "prod%"}
	for _, c := range [][2]string{
		{plain.topic("orders"), "orders"},
		{prod.topic("shop.orders"), "prod%shop|orders"},
		{plain.topic("TBW102"), "%TBW102"},
		{plain.topic("RMQ_SYS_TRACE_TOPIC"), "%RMQ_SYS_TRACE_TOPIC"},
		{prod.topic("TBW102"), "prod%TBW102"},
		{plain.topic(storedIn(driver.Address{Topic: "orders", Group: "billing"})), "orders|billing__mq_retry"},
		{plain.topic(storedIn(group)), "shop|orders|billing__mq_retry_c242b90e57ba51b75f47"},
		{plain.topic(storedIn(driver.Address{Topic: "orders.billing__mq_dead", Group: "readers"})), "orders|billing__mq_dead"},
		{plain.topic(storedIn(driver.Address{Topic: "shop__mq_tx", Group: "producers"})), "shop__mq_tx"},
		{prod.group(membersOf(driver.Address{Topic: "orders", Group: "billing"})), "prod%orders|billing__mq_members"},
		{plain.group(listenersOf("orders")), "orders__mq_broadcast"},
		{plain.group(sweepersOf("shop")), "shop__mq_stranded"},
		{fmt.Sprint(modeSlot, joinerSlot, ownerSlots, driver.Shared+1, driver.Ordered+1), "10000 10001 20000 1 2"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
	for _, n := range []namespace{plain, prod} {
		for _, name := range []string{"a.b", "TBW102"} {
			if got, ours := n.plainTopic(n.topic(name)); got != name || !ours {
				t.Errorf("%q came back from namespace %q as %q", name, n.prefix, got)
			}
		}
		if _, ours := n.plainTopic("test%a"); ours {
			t.Errorf("namespace %q took another's name for its own", n.prefix)
		}
	}
}

func TestDueTimeIsNeverRoundedDown(t *testing.T) {
	m := driver.Message{ID: "id", DueAt: time.UnixMilli(5000).Add(1)}
	properties, body := encode(nil, &m)
	if got := decode(&remoting.Record{Properties: remoting.Properties(properties), Body: body}).DueAt; got.UnixMilli() != 5001 {
		t.Errorf("got %d ms, want 5001", got.UnixMilli())
	}
}

// checkRoundTrip also passes the message through a copy, after a broker has added to it.
func checkRoundTrip(t *testing.T, m driver.Message) {
	t.Helper()
	properties, body := encode(nil, &m)
	if len(properties) > maxProperties+200 || len(body) == 0 || len(body) > m.Size()+sizeReserve {
		t.Fatalf("%d bytes of properties and %d of body, for a size of %d", len(properties), len(body), m.Size())
	}
	own := []string{"UNIQ_KEY", "KEYS", "TAGS"}
	for name := range remoting.Properties(properties).All() {
		if name := string(name); brokerProperties[name] && !slices.Contains(own, name) {
			t.Fatalf("the broker would act on %s", name)
		}
	}
	record := remoting.Record{Properties: remoting.Properties(string(properties) + "TIMER_OUT_MS\x011\x02TRAN_MSG\x01true"), Body: body}
	copied := duplicate(&record)
	if p := remoting.Properties(copied.properties); p.Get("TIMER_OUT_MS")+p.Get("TRAN_MSG") != "" {
		t.Fatalf("the copy has %q", p)
	}
	for _, r := range []remoting.Record{record, {Properties: remoting.Properties(copied.properties), Body: copied.body}} {
		if got := decode(&r); !same(got.Message, m) || got.Unreadable != nil {
			t.Fatalf("got %.500v\nwant %.500v", fmt.Sprintf("%+v", got), fmt.Sprintf("%+v", m))
		}
	}
}

func TestEveryFieldComesBack(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pieces := []string{"", " ", "\x00", "\x01", "\x02", "\xff", "é", "a", ",", propertyMeta, propertyPacked, propertyHalf}
	pieces = append(pieces, slices.Sorted(maps.Keys(brokerProperties))[:20]...)
	word := func() (w string) {
		for range random.IntN(3) {
			w += pieces[random.IntN(len(pieces))]
		}
		return w
	}
	for range 3000 {
		m := driver.Message{
			ID: "i" + word(), Key: word(), Tag: word(), Body: []byte(word()), Headers: map[string]string{},
			Timestamp: time.UnixMilli(random.Int64N(1<<42) + 1), Attempts: random.IntN(3),
		}
		for range random.IntN(5) {
			m.Headers[word()] = word()
		}
		checkRoundTrip(t, m)
	}
	for _, value := range []string{"", "v"} {
		tiny := driver.Message{ID: "id", Body: []byte("b"), Headers: map[string]string{}}
		for i := range 9000 {
			tiny.Headers[string([]byte{byte(i / 128), byte(i % 128)})] = value
		}
		checkRoundTrip(t, tiny)
	}
}

func FuzzMessage(f *testing.F) {
	f.Add("id", "a b", "\x01", "DELAY", "", []byte{})
	f.Fuzz(func(t *testing.T, id, key, tag, name, value string, body []byte) {
		checkRoundTrip(t, driver.Message{ID: "i" + id, Key: key, Tag: tag, Headers: map[string]string{name: value}, Body: body})
	})
}

// Whatever a plain client has stored is delivered, and can be sent on.
func FuzzStored(f *testing.F) {
	for _, shown := range []string{"", "mq-meta=1,,,,f", "mq-meta=1,x,,-1, mq-packed=aP8", "mq-meta=2", "mq-meta=x KEYS=k"} {
		f.Add(string(asStored(shown, "").Properties), []byte("\xff\xff\xff\xff\x0f"))
	}
	f.Fuzz(func(t *testing.T, properties string, body []byte) {
		d := decode(&remoting.Record{Properties: remoting.Properties(properties), Body: body})
		if d.ID == "" || d.Attempts < 0 || !bytes.HasSuffix(body, d.Body) {
			t.Fatalf("got %+v", d)
		}
		checkRoundTrip(t, d.Message)
	})
}

func TestAllotGivesEachQueueToOneActiveMember(t *testing.T) {
	var queues []queueID
	for index := range defaultQueues {
		queues = append(queues, queueID{"t", index})
	}
	clients := []string{"stranger", "h@1@5", "h@2@6", "h@2@6@idle", "h@3@7@idle", "h@3@9"} // 3 has reconnected
	for n := int64(4); n < 18; n++ {
		clients = append(clients, identity{receiver: n, session: n}.String())
	}
	members := roster(clients)
	owners := map[string]int64{}
	for id := range members {
		had := len(owners)
		for _, broker := range []string{"broker-a", "broker-b"} {
			for _, q := range allot([][]queueID{queues}, broker, members, id) {
				owners[fmt.Sprint(broker, q)] = id
			}
		}
		if got, idle := len(owners)-had, id == 2; idle && got != 0 || !idle && got != 1 {
			t.Errorf("member %d of 16 active ones got %d of 16 queues", id, got)
		}
	}
}
