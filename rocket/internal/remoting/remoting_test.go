package remoting

import (
	"bufio"
	"bytes"
	"compress/zlib"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"

	"github.com/mq/mq/driver"
)

func randomText(random *rand.Rand, most int) string {
	b := make([]byte, 1+random.IntN(most))
	for i := range b {
		b[i] = byte(' ' + random.IntN(95))
	}
	return string(b)
}

func sameCommand(a, b *Command) bool {
	return a.Code == b.Code && a.Version == b.Version && a.Remark == b.Remark && a.opaque == b.opaque && a.flag == b.flag &&
		slices.Equal(a.Fields, b.Fields) && bytes.Equal(a.Body, b.Body)
}

func TestFramesComeBack(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 500 {
		c := &Command{
			Code: random.IntN(5000) - 1000, Version: Version(random.IntN(600)), Remark: randomText(random, 9)[1:],
			Body: []byte(randomText(random, 50)[1:]), opaque: int32(random.Uint32()), flag: random.Int32N(4),
		}
		for range random.IntN(4) {
			c.Fields = append(c.Fields, Field{randomText(random, 5), randomText(random, 9)})
		}
		frame := appendFrame(nil, c)
		if got, err := ReadCommand(reader(frame)); err != nil || !sameCommand(got, c) {
			t.Fatalf("got %+v, %v; want %+v", got, err, c)
		}
		if _, err := ReadCommand(reader(frame[:random.IntN(len(frame))])); err == nil {
			t.Fatal("part of a frame was read as a whole")
		}
		frame[random.IntN(len(frame))] = byte(random.Uint32())
		checkFrame(t, frame)
	}
}

func jsonFrame(header string) []byte {
	return append(appendInt32(appendInt32(nil, 4+len(header)+1), len(header)), header+"b"...)
}

// reader has so small a buffer that some frames are borrowed from it, and others not.
func reader(frame []byte) *bufio.Reader { return bufio.NewReaderSize(bytes.NewReader(frame), 64) }

func TestJSONHeader(t *testing.T) {
	got, err := ReadCommand(reader(jsonFrame(`{"code":40,"extFields":{"consumerGroup":"g"},"flag":2,"language":"JAVA","opaque":7,"version":515}`)))
	want := &Command{Code: 40, Version: 515, Fields: []Field{{"consumerGroup", "g"}}, Body: []byte("b"), opaque: 7, flag: 2}
	if err != nil || !sameCommand(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	// Without a code, it would pass for a confirm.
	if _, err := ReadCommand(reader(jsonFrame(`{"flag":1,"opaque":7}`))); !errors.Is(err, ErrMalformed) {
		t.Errorf("got %v", err)
	}
}

func TestScannerAgreesWithPackageJSON(t *testing.T) {
	const usual = `{"code":0,"extFields":{"maxOffset":"9","nextBeginOffset":"5"},"flag":1,"language":"JAVA","opaque":7,` +
		`"remark":"FOUND","serializeTypeCurrentRPC":"JSON","version":515}`
	if !new(Command).scanJSON(usual) {
		t.Fatal("the usual header takes the slow way")
	}
	random := rand.New(rand.NewPCG(7, 8))
	for range 5000 {
		header := []byte(usual)
		header[random.IntN(len(header))] = "\"\\{},:-1a \xff"[random.IntN(11)]
		var quick, slow Command
		if quick.scanJSON(string(header)) {
			err := slow.unmarshalJSON(header)
			for _, c := range []*Command{&quick, &slow} {
				slices.SortFunc(c.Fields, func(a, b Field) int { return strings.Compare(a.Name, b.Name) })
			}
			if err != nil || !sameCommand(&quick, &slow) {
				t.Fatalf("%s was scanned as %+v, and unmarshalled as %+v, %v", header, quick, slow, err)
			}
		}
	}
}

// checkFrame wants a frame refused, or else read to exactly its stated end.
func checkFrame(t *testing.T, frame []byte) {
	in := reader(frame)
	c, err := ReadCommand(in)
	if err != nil {
		if !errors.Is(err, ErrMalformed) && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Fatal(err)
		}
		return
	}
	body := c.Keep(c.Body)
	rest, _ := io.ReadAll(in)
	if read := frame[:len(frame)-len(rest)]; len(read) != 4+int(binary.BigEndian.Uint32(frame)) || !bytes.HasSuffix(read, body) {
		t.Fatalf("read %q as %+v", read, c)
	}
}

func FuzzFrame(f *testing.F) {
	f.Add(appendFrame(nil, &Command{Code: 1, Remark: "r", Fields: []Field{{"a", "b"}}, Body: []byte("body")}))
	f.Add(jsonFrame(`{"code":0,"extFields":{"a":"b"}}`))
	f.Fuzz(checkFrame)
}

func TestAClaimedLengthAllocatesLittle(t *testing.T) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := ReadCommand(reader(append(appendInt32(nil, MaxFrame), 1, 0, 0, 21, 0)))
	runtime.ReadMemStats(&after)
	if took := after.TotalAlloc - before.TotalAlloc; err == nil || took > 2*trustedLength {
		t.Errorf("allocated %d bytes, and got %v", took, err)
	}
	large := &Command{Body: bytes.Repeat([]byte("0123456789"), trustedLength)}
	if got, err := ReadCommand(reader(appendFrame(nil, large))); err != nil || !sameCommand(got, large) {
		t.Errorf("a large frame did not come back: %v", err)
	}
}

// storedRecord writes r as a broker would.
func storedRecord(r Record, magic int) []byte {
	b := append(appendInt32(make([]byte, 4), magic), make([]byte, 12)...)
	b = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(b, uint64(r.QueueOffset)), uint64(r.LogOffset))
	b = binary.BigEndian.AppendUint64(appendInt32(b, r.SysFlag), uint64(r.Born))
	b = append(b, make([]byte, hostSize(r.SysFlag&bornHostV6)+8)...)
	b = append(b, bytes.Repeat([]byte{1}, hostSize(r.SysFlag&storeHostV6)-4)...)
	b = append(appendInt32(b, 10911), make([]byte, 12)...)
	b = append(appendInt32(b, len(r.Body)), r.Body...)
	if magic == magicV2 {
		b = append(b, 0)
	}
	b = append(append(b, byte(len(r.Topic))), r.Topic...)
	b = append(appendInt16(b, len(r.Properties)), r.Properties...)
	putInt32(b, len(b))
	return b
}

func TestRecordsAgreeWithTheStockDecoder(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	for range 500 {
		want := Record{
			QueueOffset: random.Int64(), LogOffset: random.Int64(), Born: random.Int64(), SysFlag: random.IntN(4) << 4,
			Body: []byte(randomText(random, 99)), Topic: []byte(randomText(random, 127)),
		}
		for i := range random.IntN(4) {
			want.Properties = AppendProperty(want.Properties, fmt.Sprint("name", i), randomText(random, 9))
		}
		v1 := storedRecord(want, magicV1)
		stock := primitive.DecodeMessage(bytes.Clone(v1))[0]
		for _, b := range [][]byte{v1, storedRecord(want, magicV2)} {
			got, rest, err := NextRecord(append(b, "next"...))
			if err != nil || string(rest) != "next" || got.QueueOffset != stock.QueueOffset || got.LogOffset != stock.CommitLogOffset ||
				got.Born != stock.BornTimestamp || string(got.Topic) != stock.Topic || !bytes.Equal(got.Body, stock.Body) ||
				!maps.Equal(collect(got.Properties), stock.GetProperties()) ||
				got.SysFlag&storeHostV6 == 0 && got.BrokerID() != stock.OffsetMsgId {
				t.Fatalf("got %+v, %v; the stock decoder has %v", got, err, stock)
			}
			if _, _, err := NextRecord(b[:random.IntN(len(b))]); !errors.Is(err, ErrMalformed) {
				t.Fatalf("part of a record gave %v", err)
			}
			b[random.IntN(len(b))] = byte(random.Uint32())
			checkRecord(t, b)
		}
	}
}

func checkRecord(t *testing.T, b []byte) {
	r, rest, err := NextRecord(b)
	if err != nil {
		return
	}
	// A handler that appends to its body must not write into the next message.
	if len(rest) >= len(b) || cap(r.Body) != len(r.Body) || len(r.Body)+len(r.Topic)+len(r.Properties)+len(rest) > len(b) {
		t.Fatalf("read %q as %+v", b, r)
	}
	if body, _ := r.Inflate(); len(body) > max(MaxInflated, len(b)) {
		t.Fatalf("inflated to %d bytes", len(body))
	}
}

func FuzzRecord(f *testing.F) {
	for flag := range compressors {
		f.Add(storedRecord(compressed(flag, []byte("body")), magicV1))
	}
	f.Add(storedRecord(Record{SysFlag: bornHostV6 | storeHostV6, Properties: Properties("a\x01b")}, magicV2))
	f.Fuzz(checkRecord)
}

func TestBatchItemAgreesWithTheStockEncoder(t *testing.T) {
	stock := primitive.NewMessage("t", []byte("body")).WithTag("paid")
	if got := AppendBatchItem(nil, AppendProperty(nil, primitive.PropertyTags, "paid"), stock.Body); !bytes.Equal(got, stock.Marshal()) {
		t.Errorf("got %q, want %q", got, stock.Marshal())
	}
}

var compressors = map[int]func(io.Writer) io.WriteCloser{
	0:            func(w io.Writer) io.WriteCloser { return zlib.NewWriter(w) },
	0x300:        func(w io.Writer) io.WriteCloser { return zlib.NewWriter(w) },
	algorithmLZ4: func(w io.Writer) io.WriteCloser { return lz4.NewWriter(w) },
	algorithmZstd: func(w io.Writer) io.WriteCloser {
		z, _ := zstd.NewWriter(w)
		return z
	},
}

func compressed(algorithm int, body []byte) Record {
	var packed bytes.Buffer
	w := compressors[algorithm](&packed)
	_, _ = w.Write(body)
	_ = w.Close()
	return Record{SysFlag: primitive.FlagCompressed | algorithm, Body: packed.Bytes()}
}

func TestInflate(t *testing.T) {
	body := bytes.Repeat([]byte("order "), 1000)
	for algorithm := range compressors {
		r := compressed(algorithm, body)
		if got, err := r.Inflate(); err != nil || !bytes.Equal(got, body) {
			t.Errorf("algorithm %#x: %v", algorithm, err)
		}
		r.Body = r.Body[:len(r.Body)/2]
		if _, err := r.Inflate(); err == nil {
			t.Errorf("algorithm %#x took half a body", algorithm)
		}
	}
	bomb := compressed(algorithmLZ4, make([]byte, MaxInflated+1))
	if _, err := bomb.Inflate(); err == nil {
		t.Error("a body past the limit was inflated")
	}
}

func TestSignature(t *testing.T) {
	credentials := Credentials{AccessKey: "key", SecretKey: driver.NewSecret("secret")}
	fields := credentials.sign(&Request{Fields: []Field{{"b", "2"}, {"empty", ""}, {"a", "1"}}, Body: []byte("body")})
	// printf key12body | openssl dgst -sha1 -hmac secret -binary | base64
	if got := (&Command{Fields: fields}).Text("Signature"); got != "RO+2E9a0n4A4OVx5POCCEy+V7cw=" {
		t.Errorf("got %s", got)
	}
}

func TestVersionNames(t *testing.T) {
	if got := fmt.Sprint(Version49, Version(407), Version(413), Version(515)); got != "4.9.0 4.9.7 5.0.0 5.5.1" {
		t.Errorf("got %s", got)
	}
}

func collect(p Properties) map[string]string {
	all := map[string]string{}
	for name, value := range p.All() {
		all[string(name)] = string(value)
	}
	return all
}
