package wire

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"strconv"
	"time"

	gonsq "github.com/nsqio/go-nsq"
)

// Bodies of this size go to the socket from where they lie.
const uncopiedBody = 16 << 10

var nop = Append(nil, gonsq.Nop())

// Append encodes a command.
func Append(b []byte, command *gonsq.Command) []byte {
	buffer := bytes.NewBuffer(b)
	_, _ = command.WriteTo(buffer) // a Buffer takes everything
	return buffer.Bytes()
}

// AppendFinish is Append for FIN, without go-nsq's allocations.
func AppendFinish(b []byte, id *gonsq.MessageID) []byte {
	return append(append(append(b, "FIN "...), id[:]...), '\n')
}

// Request is publishing commands that share a write. Unlike go-nsq's builders,
// it copies a body once at most. The zero value is empty.
type Request struct {
	bytes    []byte
	inserts  []insert
	inserted int   // the length of all inserts
	ends     []int // where in the stream each command ends

	// The MPUB being built.
	sizeAt, bodyStart int

	// The Publisher's.
	result   Result
	answered chan struct{}
}

// insert is a body that belongs before bytes[at].
type insert struct {
	at   int
	body []byte
}

// Reset empties r, and lets go of the bodies.
func (r *Request) Reset() {
	clear(r.inserts)
	r.bytes, r.inserts, r.ends, r.inserted = r.bytes[:0], r.inserts[:0], r.ends[:0], 0
}

// Publish adds PUB, or DPUB if there is a delay, of the message head + body.
func (r *Request) Publish(topic string, delay time.Duration, head, body []byte) {
	if delay > 0 {
		r.bytes = append(append(append(r.bytes, "DPUB "...), topic...), ' ')
		r.bytes = strconv.AppendInt(r.bytes, delay.Milliseconds(), 10)
	} else {
		r.bytes = append(append(r.bytes, "PUB "...), topic...)
	}
	r.bytes = append(r.bytes, '\n')
	r.Add(head, body)
	r.ends = append(r.ends, r.length())
}

// Begin starts an MPUB, to be followed by count calls to Add and one to End.
func (r *Request) Begin(topic string, count int) {
	r.bytes = append(append(append(r.bytes, "MPUB "...), topic...), '\n', 0, 0, 0, 0)
	r.sizeAt, r.bodyStart = len(r.bytes)-4, r.length()
	r.bytes = binary.BigEndian.AppendUint32(r.bytes, uint32(count))
}

// Add puts the message head + body in the MPUB.
func (r *Request) Add(head, body []byte) {
	r.bytes = append(binary.BigEndian.AppendUint32(r.bytes, uint32(len(head)+len(body))), head...)
	if len(body) < uncopiedBody {
		r.bytes = append(r.bytes, body...)
		return
	}
	r.inserts = append(r.inserts, insert{len(r.bytes), body})
	r.inserted += len(body)
}

// End completes the MPUB.
func (r *Request) End() {
	binary.BigEndian.PutUint32(r.bytes[r.sizeAt:], uint32(r.length()-r.bodyStart))
	r.ends = append(r.ends, r.length())
}

func (r *Request) length() int { return len(r.bytes) + r.inserted }

func (r *Request) writeTo(conn io.Writer) (int, error) {
	if len(r.inserts) == 0 {
		return conn.Write(r.bytes)
	}
	pieces, from := make(net.Buffers, 0, 2*len(r.inserts)+1), 0
	for _, in := range r.inserts {
		pieces, from = append(pieces, r.bytes[from:in.at], in.body), in.at
	}
	if from < len(r.bytes) {
		pieces = append(pieces, r.bytes[from:])
	}
	n, err := pieces.WriteTo(conn)
	return int(n), err
}
