package kafka

import (
	"errors"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mq/mq/driver"
)

// Messages and offsets wait in brokers across upgrades, so nothing that is pinned here may change.

func TestStoredRecords(t *testing.T) {
	published := time.UnixMilli(1_700_000_000_000)
	for want, m := range map[string]driver.Message{
		`null mq-id="a" mq-meta="1,,," ""`: {ID: "a", Body: []byte{}},
		`"k" a="1" b="" mq-id="a" mq-tag="t" mq-meta="1,1700000000000,1700000060000,3" "body"`: {
			ID: "a", Key: "k", Tag: "t", Headers: map[string]string{"b": "", "a": "1"}, Body: []byte("body"),
			Timestamp: published, DueAt: published.Add(time.Minute), Attempts: 3,
		},
	} {
		var e encoder
		if e.encode(&m, ""); spell(&e.Record) != want {
			t.Errorf("stored %s, want %s", spell(&e.Record), want)
		}
		var d driver.Delivery
		if decode(&e.Record, &d); !reflect.DeepEqual(d.Message, m) {
			t.Errorf("read %+v, want %+v", d.Message, m)
		}
	}
	if got := string(appendMeta(nil, &driver.Message{DueAt: published.Add(time.Nanosecond)})); got != "1,,1700000000001," {
		t.Errorf("a due time became %s; it must be rounded up", got)
	}
}

func TestStoredNames(t *testing.T) {
	address := driver.Address{Topic: "orders", Group: "billing"}
	got := slices.Concat([]string{groupID(address), retrySpec(address, 1, 0).name}, new(conn).spellings("a.b_c-d"), new(conn).spellings(".."))
	if want := []string{"orders:billing", "orders.billing__mq_retry", "a.b_c-d", "a-db-uc--d__mq_escaped", "-d-d__mq_escaped"}; !slices.Equal(got, want) {
		t.Errorf("names are %q, want %q", got, want)
	}
	for delay, want := range map[time.Duration]int{2 * time.Second: 0, 6 * time.Second: 1, time.Minute: 2, 5 * time.Minute: 3, time.Hour: 4, 9000 * time.Hour: 5} {
		if rung, waits := rungFor(delay); rung != want || !waits {
			t.Errorf("%v waits on rung %d (%t), want %d", delay, rung, waits, want)
		}
	}
	if got := partitionOfLabel("label", 8); got != 0x0ea750e8%8 {
		t.Errorf("a reply goes to partition %d", got)
	}
}

func TestStoredCheckpoint(t *testing.T) {
	c := checkpoint{floor: 100, mode: orderedMode, held: true, runs: []run{
		{101, fate{inFlight: true, deliveries: 2}}, {400, fate{finished: true}}, {402, fate{}}, {403, fate{deliveries: 1}},
	}}
	const want = "mq1oh-AQarAgACAQED"
	if got, whole := c.encode(); got != want || !whole {
		t.Errorf("stored %s (whole: %t), want %s", got, whole, want)
	}
	if got := decodeCheckpoint(100, want); !reflect.DeepEqual(got, c) {
		t.Errorf("read %+v, want %+v", got, c)
	}
	for _, foreign := range []string{"", "kgo-1234", "mq2oh-AQ", "mq1oh-!", "mq1oh-AQ", "mq1ohzAAAA", "mq1xh-"} {
		if got := decodeCheckpoint(100, foreign); !reflect.DeepEqual(got, checkpoint{floor: 100, mode: openMode}) {
			t.Errorf("read %q as %+v, want the offset alone", foreign, got)
		}
	}
}

func TestOtherFormatsAreKept(t *testing.T) {
	for meta, newer := range map[string]bool{"2,something,else": true, "1,x,,": false, "1,2": false, "": false, "1,99999999999999999999,,": false} {
		var d driver.Delivery
		decode(&kgo.Record{Value: []byte("v"), Headers: []kgo.RecordHeader{{Key: headerMeta, Value: []byte(meta)}}}, &d)
		if errors.Is(d.Unreadable, driver.ErrUnsupported) != newer || string(d.Body) != "v" || d.ID == "" || !d.Timestamp.IsZero() {
			t.Errorf("%q was read as %+v", meta, d)
		}
		var e encoder
		if e.encode(&d.Message, ""); newer && (len(e.Headers) != 2 || string(e.Headers[0].Value) != meta) {
			t.Errorf("a copy of a newer record is %s", spell(&e.Record))
		}
	}
}

// Members come and go, each finishing some at random. None may skip a message, nor repeat one
// while the checkpoint has room.
func TestCheckpointsLoseNothing(t *testing.T) {
	for total, fits := range map[int64]bool{50: true, 8000: true, 100_000: false} {
		random, done, overflowed := rand.New(rand.NewPCG(uint64(total), 0)), map[int64]bool{}, false
		stored := checkpoint{mode: sharedMode}
		for life := 0; stored.floor < total; life++ {
			member := newTracker(stored)
			from := member.position()
			for offset := from; offset < total; offset++ {
				if offset%97 == 0 { // compacted away
					done[offset] = true
				} else if e := member.admit(offset, 0); e != nil {
					if done[offset] && !overflowed {
						t.Fatalf("of %d, offset %d came again", total, offset)
					}
					if member.mark(e, inFlight); life > 5 || random.IntN(2) == 0 {
						member.mark(e, finished)
						done[offset] = true
					}
				}
			}
			member.covered(from, total)
			c := member.checkpoint(sharedMode, false)
			metadata, whole := c.encode()
			if stored, overflowed = decodeCheckpoint(c.floor, metadata), overflowed || !whole; len(metadata) > 4096 {
				t.Fatalf("the metadata has %d bytes", len(metadata))
			}
		}
		if int64(len(done)) != total || overflowed == fits {
			t.Errorf("%d of %d were finished; overflowed: %t", len(done), total, overflowed)
		}
	}
}
