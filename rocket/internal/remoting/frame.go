package remoting

import (
	"bufio"
	"bytes"
	"crypto/hmac"
	"crypto/sha1"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/mq/mq/driver"
)

const (
	// MaxFrame is four times what a broker takes by default.
	MaxFrame = 64 << 20
	// trustedLength is as much as is allocated on a server's word alone.
	trustedLength = 1 << 20

	jsonHeader   = 0
	binaryHeader = 1
	languageGo   = 9
	replyFlag    = 1

	// ownVersion is recent enough to be sent routes in standard JSON.
	ownVersion = Version5 + 1
)

// Credentials sign requests. The zero value signs nothing.
type Credentials struct {
	AccessKey        string
	SecretKey, Token driver.Secret
}

// sign returns the request's fields with the access key and the signature.
func (c Credentials) sign(req *Request) []Field {
	if c.AccessKey == "" {
		return req.Fields
	}
	fields := append(make([]Field, 0, len(req.Fields)+3), req.Fields...)
	fields = append(fields, Text("AccessKey", c.AccessKey), Text("SecurityToken", c.Token.Reveal()))
	slices.SortFunc(fields, func(a, b Field) int { return strings.Compare(a.Name, b.Name) })
	var values []byte
	for _, f := range fields {
		values = append(values, f.Value...)
	}
	mac := hmac.New(sha1.New, []byte(c.SecretKey.Reveal()))
	mac.Write(values)
	mac.Write(req.Body)
	return append(fields, Text("Signature", base64.StdEncoding.EncodeToString(mac.Sum(nil))))
}

// AppendReply appends the frame that answers request with reply, as a server would.
func AppendReply(b []byte, request, reply *Command) []byte {
	answer := *reply
	answer.opaque, answer.flag = request.opaque, replyFlag
	return appendFrame(b, &answer)
}

func appendFrame(b []byte, c *Command) []byte {
	start := len(b)
	b = append(b, make([]byte, 8)...)
	b = append(appendInt16(b, c.Code), languageGo)
	b = appendInt16(b, int(c.Version))
	b = appendInt32(appendInt32(b, int(c.opaque)), int(c.flag))
	b = append(appendInt32(b, len(c.Remark)), c.Remark...)
	b = appendInt32(b, 0)
	fields := len(b)
	for _, f := range c.Fields {
		if f.Value != "" { // the broker would read it as null, and sign that
			b = append(appendInt16(b, len(f.Name)), f.Name...)
			b = append(appendInt32(b, len(f.Value)), f.Value...)
		}
	}
	putInt32(b[fields-4:], len(b)-fields)
	putInt32(b[start+4:], binaryHeader<<24|(len(b)-start-8))
	b = append(b, c.Body...)
	putInt32(b[start:], len(b)-start-4)
	return b
}

// ReadCommand reads one frame, whose header may be binary or JSON. If it fits r's
// buffer, its Body lasts only until the next read: see [Command.Keep].
func ReadCommand(r *bufio.Reader) (c *Command, err error) {
	var prefix [8]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return nil, err
	}
	lengths := cursor{rest: prefix[:]}
	size, format, headerSize := lengths.int32()-4, prefix[4], lengths.int32()&0xffffff
	if size < headerSize || size > MaxFrame || format > binaryHeader {
		return nil, fmt.Errorf("%w: a frame that starts %q; is this RocketMQ's remoting port?", ErrMalformed, prefix[:])
	}
	var frame []byte
	borrowed := size <= r.Size()
	if borrowed {
		frame, err = r.Peek(size)
		_, _ = r.Discard(len(frame))
	} else {
		frame, err = readGrowing(r, size)
	}
	if err != nil {
		return nil, err
	}
	c = &Command{Body: frame[headerSize:], borrowed: borrowed}
	if format == jsonHeader {
		return c, c.decodeJSON(frame[:headerSize])
	}
	return c, c.decodeBinary(frame[:headerSize])
}

// Keep returns a part of the body in memory that no later frame overwrites.
func (c *Command) Keep(part []byte) []byte {
	if c.borrowed {
		return bytes.Clone(part)
	}
	return part
}

func (c *Command) detach() { c.Body, c.borrowed = c.Keep(c.Body), false }

// readGrowing reads size bytes, allocating in step with what has arrived.
func readGrowing(r io.Reader, size int) ([]byte, error) {
	var b []byte
	for len(b) < size {
		grown := make([]byte, min(size, max(trustedLength, 8*len(b))))
		if _, err := io.ReadFull(r, grown[copy(grown, b):]); err != nil {
			return nil, err
		}
		b = grown
	}
	return b, nil
}

func (c *Command) decodeBinary(header []byte) error {
	in, text := cursor{rest: header}, string(header)
	next := func(n int) string {
		at := len(header) - len(in.rest)
		return text[at : at+len(in.take(n))]
	}
	c.Code = in.int16()
	in.take(1) // the server's language
	c.Version = Version(in.int16())
	c.opaque, c.flag = int32(in.int32()), int32(in.int32())
	c.Remark = next(in.int32())
	if size := in.int32(); size != len(in.rest) {
		in.failed = true
	} else if size > 0 {
		c.Fields = make([]Field, 0, 8)
	}
	for len(in.rest) > 0 && !in.failed {
		c.Fields = append(c.Fields, Field{Name: next(in.int16()), Value: next(in.int32())})
	}
	if in.failed {
		return fmt.Errorf("%w: a header whose lengths do not add up", ErrMalformed)
	}
	return nil
}

// cursor reads Java's signed big-endian numbers. Past the end it yields zeros,
// and remembers that it failed.
type cursor struct {
	rest   []byte
	failed bool
}

func (c *cursor) take(n int) []byte {
	if n < 0 || n > len(c.rest) {
		c.rest, c.failed = nil, true
		return nil
	}
	b := c.rest[:n:n]
	c.rest = c.rest[n:]
	return b
}

func (c *cursor) fixed(n int) []byte {
	if b := c.take(n); b != nil {
		return b
	}
	return make([]byte, n)
}

func (c *cursor) int16() int   { return int(int16(binary.BigEndian.Uint16(c.fixed(2)))) }
func (c *cursor) int32() int   { return int(int32(binary.BigEndian.Uint32(c.fixed(4)))) }
func (c *cursor) int64() int64 { return int64(binary.BigEndian.Uint64(c.fixed(8))) }

func appendInt16(b []byte, n int) []byte { return binary.BigEndian.AppendUint16(b, uint16(n)) }
func appendInt32(b []byte, n int) []byte { return binary.BigEndian.AppendUint32(b, uint32(n)) }
func putInt32(b []byte, n int)           { appendInt32(b[:0], n) }
