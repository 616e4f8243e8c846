package envelope_test

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit/envelope"
)

var (
	sample = driver.Message{
		ID: "id-1", Key: "k", Tag: "paid", Headers: map[string]string{"lang": "é"}, Body: []byte("hello"),
		Timestamp: time.Unix(1_700_000_000, 1), DueAt: time.Unix(1_700_000_060, 0), Attempts: 3,
	}
	sampleHex = `
		896d711a 01 00000028 1b95cfef
		17979cfe362a0001 17979d0c2e715800 00000003
		04 69642d31  01 6b  04 70616964
		04 6c616e67  02 c3a9
		68656c6c6f`
)

func seal(m *driver.Message) []byte { return append(envelope.Append(nil, m), m.Body...) }

func TestVersion1NeverChanges(t *testing.T) {
	golden, err := hex.DecodeString(strings.Join(strings.Fields(sampleHex), ""))
	if err != nil {
		t.Fatal(err)
	}
	if got := seal(&sample); !bytes.Equal(got, golden) {
		t.Errorf("wrote %x\n want %x", got, golden)
	}
	if got, err := envelope.Open(golden); err != nil || !reflect.DeepEqual(got, sample) {
		t.Errorf("read %+v, %v; want %+v", got, err, sample)
	}
}

func randomMessage(r *rand.Rand) driver.Message {
	text := func(most int) string {
		b := make([]byte, r.IntN(most+1))
		for i := range b {
			b[i] = byte(r.Uint32())
		}
		return string(b)
	}
	m := driver.Message{ID: text(255), Key: text(255), Tag: text(3), Body: []byte(text(50)), Attempts: r.IntN(1 << 20)}
	if r.IntN(2) == 0 {
		m.Timestamp, m.DueAt = time.Unix(0, 1+r.Int64N(1<<62)), time.Unix(0, 1+r.Int64N(1<<62))
	}
	if headers := r.IntN(4); headers > 0 {
		m.Headers = map[string]string{}
		for range headers {
			m.Headers[text(20)] = text(400)
		}
	}
	return m
}

func TestEveryMessageComesBackAndFitsTheOverhead(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		m := randomMessage(r)
		data := seal(&m)
		if got, err := envelope.Open(data); err != nil || !reflect.DeepEqual(got, m) {
			t.Fatalf("read %+v, %v; want %+v", got, err, m)
		}
		if len(data) > m.Size()+envelope.Overhead {
			t.Fatalf("a message of size %d takes %d bytes", m.Size(), len(data))
		}
	}
}

func TestDamagedMetadataIsNeverMisread(t *testing.T) {
	const versionAt = 4
	whole := seal(&sample)
	for at := range len(whole) - len(sample.Body) {
		if _, err := envelope.Open(whole[:at]); !errors.Is(err, envelope.ErrBare) {
			t.Errorf("cut at byte %d: %v", at, err)
		}
		for bit := range 8 {
			damaged := bytes.Clone(whole)
			damaged[at] ^= 1 << bit
			want := envelope.ErrBare
			if at == versionAt && damaged[at] > 1 {
				want = driver.ErrUnsupported
			}
			if _, err := envelope.Open(damaged); !errors.Is(err, want) {
				t.Errorf("bit %d of byte %d: %v, want %v", bit, at, err, want)
			}
		}
	}
}

func TestTimesOutOfRangeAreNeverEarlier(t *testing.T) {
	got, err := envelope.Open(seal(&driver.Message{DueAt: time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC), Timestamp: time.Unix(-1<<40, 0)}))
	if err != nil || got.DueAt.Year() < 2262 || !got.Timestamp.IsZero() {
		t.Errorf("read %+v, %v", got, err)
	}
}

func FuzzOpen(f *testing.F) {
	f.Add(seal(&sample))
	f.Add(seal(&sample)[13:])
	f.Add([]byte("\x89mq\x1a\x01\xff\xff\xff\xff\x00\x00\x00\x00"))
	f.Add([]byte(`{"plain": true}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		// With a right checksum too, or the fuzzer would never get past it.
		checked := binary.BigEndian.AppendUint32([]byte("\x89mq\x1a\x01"), uint32(len(data)))
		checked = binary.BigEndian.AppendUint32(checked, crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)))
		for _, input := range [][]byte{data, append(checked, data...)} {
			m, err := envelope.Open(input)
			if err != nil {
				continue
			}
			if again, err := envelope.Open(seal(&m)); err != nil || !reflect.DeepEqual(again, m) {
				t.Fatalf("%+v came back as %+v, %v", m, again, err)
			}
		}
	})
}
