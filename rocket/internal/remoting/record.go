package remoting

import (
	"bytes"
	"compress/zlib"
	"fmt"
	"io"
	"iter"
	"sync"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

const (
	magicV1 = -626843481
	magicV2 = -626843477 // has a two-byte topic length

	bornHostV6  = 0x10
	storeHostV6 = 0x20

	algorithmBits = 0x700
	algorithmLZ4  = 0x100
	algorithmZstd = 0x200

	// MaxInflated bounds a body once it is decompressed.
	MaxInflated = 64 << 20

	// Separators end a property's name and its value. Nothing escapes them.
	Separators = "\x01\x02"
)

// Record is a message as a broker stores it. Its slices share the frame's memory.
type Record struct {
	QueueOffset int64
	LogOffset   int64
	// Born is the producer's clock and Stored the broker's, in Unix milliseconds.
	Born, Stored int64
	// Flag is the application's, and SysFlag RocketMQ's.
	Flag, SysFlag int
	Body          []byte
	Topic         []byte
	Properties    Properties

	storeHost, queue []byte
}

// NextRecord decodes the record that starts b, and returns what follows it.
func NextRecord(b []byte) (r Record, rest []byte, err error) {
	outer := cursor{rest: b}
	in := cursor{rest: outer.take(outer.int32() - 4)}
	magic := in.int32()
	in.take(4) // CRC
	r.queue, r.Flag = in.take(4), in.int32()
	r.QueueOffset, r.LogOffset = in.int64(), in.int64()
	r.SysFlag = in.int32()
	r.Born = in.int64()
	in.take(hostSize(r.SysFlag & bornHostV6))
	r.Stored = in.int64()
	r.storeHost = in.take(hostSize(r.SysFlag & storeHostV6))
	in.take(12) // the broker's own retry count, and the offset of a half message
	r.Body = in.take(in.int32())
	if magic == magicV2 {
		r.Topic = in.take(in.int16())
	} else {
		r.Topic = in.take(int(in.fixed(1)[0]))
	}
	r.Properties = Properties(in.take(in.int16()))
	if in.failed || magic != magicV1 && magic != magicV2 {
		return Record{}, nil, fmt.Errorf("%w: a record that is cut short or of an unknown kind", ErrMalformed)
	}
	return r, outer.rest, nil
}

func hostSize(v6 int) int {
	if v6 != 0 {
		return 16 + 4
	}
	return 4 + 4
}

// BrokerID is the name that the broker gives the record: its address and place in the log.
func (r *Record) BrokerID() string {
	return fmt.Sprintf("%X%016X", r.storeHost, r.LogOffset)
}

// QueueKey is the same for the records of one queue number on one broker, and is no text.
func (r *Record) QueueKey() string { return string(r.queue) + string(r.storeHost) }

// Compression returns the system flags that say how Body is compressed.
func (r *Record) Compression() int {
	return r.SysFlag & (primitive.FlagCompressed | algorithmBits)
}

// Inflate returns the body as its producer wrote it.
func (r *Record) Inflate() ([]byte, error) {
	if r.SysFlag&primitive.FlagCompressed == 0 {
		return r.Body, nil
	}
	packed := bytes.NewReader(r.Body)
	switch r.SysFlag & algorithmBits {
	case algorithmLZ4:
		return readInflated(lz4.NewReader(packed))
	case algorithmZstd:
		z, err := zstd.NewReader(packed, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(MaxInflated))
		if err != nil {
			return nil, err
		}
		defer z.Close()
		return readInflated(z)
	default:
		z, err := zlib.NewReader(packed)
		if err != nil {
			return nil, err
		}
		return readInflated(z)
	}
}

// Deflate compresses a body as the flags from [Record.Compression] say.
func Deflate(body []byte, compression int) []byte {
	var packed bytes.Buffer
	var w io.WriteCloser
	switch compression & algorithmBits {
	case algorithmLZ4:
		w = lz4.NewWriter(&packed)
	case algorithmZstd:
		return zstdEncoder().EncodeAll(body, nil)
	default:
		w = zlib.NewWriter(&packed)
	}
	_, _ = w.Write(body) // a Buffer takes everything
	_ = w.Close()
	return packed.Bytes()
}

var zstdEncoder = sync.OnceValue(func() *zstd.Encoder {
	encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1)) // only an option can be wrong
	return encoder
})

func readInflated(r io.Reader) ([]byte, error) {
	body, err := io.ReadAll(io.LimitReader(r, MaxInflated+1))
	if len(body) > MaxInflated {
		return nil, fmt.Errorf("the body inflates to more than %d bytes", MaxInflated)
	}
	return body, err
}

// AppendBatchItem appends one message to the body of a [SendBatch].
func AppendBatchItem(b, properties, body []byte) []byte {
	b = appendInt32(b, 5*4+len(body)+2+len(properties))
	b = append(b, make([]byte, 12)...) // magic, CRC and the user's flag
	b = append(appendInt32(b, len(body)), body...)
	return append(appendInt16(b, len(properties)), properties...)
}

// Properties are a message's names and values, in RocketMQ's encoding.
type Properties []byte

// AppendProperty appends a name and a value, neither of which holds a separator.
func AppendProperty(b []byte, name, value string) []byte {
	b = append(append(b, name...), Separators[0])
	return append(append(b, value...), Separators[1])
}

// All yields the properties that have a name and a value, as the broker reads them.
func (p Properties) All() iter.Seq2[[]byte, []byte] {
	return func(yield func(name, value []byte) bool) {
		for rest := []byte(p); len(rest) > 0; {
			var item []byte
			item, rest = cut(rest, Separators[1])
			name, value := cut(item, Separators[0])
			if len(name) > 0 && len(value) > 0 && !yield(name, value) {
				return
			}
		}
	}
}

func cut(b []byte, separator byte) (before, after []byte) {
	if i := bytes.IndexByte(b, separator); i >= 0 {
		return b[:i], b[i+1:]
	}
	return b, nil
}

// Get returns the value of a property, or "".
func (p Properties) Get(wanted string) string {
	for name, value := range p.All() {
		if string(name) == wanted {
			return string(value)
		}
	}
	return ""
}
