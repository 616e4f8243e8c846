package rocket

import (
	"encoding/binary"
	"hash/crc32"
	"time"

	"github.com/mq/mq/rocket/internal/remoting"
)

const checkpointVersion = 1

// checkpoint is how far a group has come in one queue, in more detail than its
// offset can say.
type checkpoint struct {
	// floor is the group's offset: everything before it is finished.
	floor int64
	// spans rise from the floor. A message in none of them has never been delivered.
	spans []span
	// held says that a member was serving the queue, and may have gone further.
	held bool
	last landmark
}

// span is a run of offsets that are finished, or else were each delivered so often
// with no answer, or one offset that is on offer.
type span struct {
	from, to   int64
	deliveries int
	offer      ticket
}

func (s span) finished() bool { return s.deliveries == 0 && s.offer == 0 }

// landmark is a message that was pulled. A queue that has another in its place has
// lost its tail or been made again, so what was known of its offsets is void.
type landmark struct {
	// after is one past the message's offset, or 0 if there has been none.
	after int64
	sum   uint32
	// intact is when the queue was last seen to hold all that had been pulled.
	intact time.Time
}

func fingerprint(r *remoting.Record) uint32 {
	return crc32.ChecksumIEEE([]byte(r.Properties.Get(propertyID))) ^ uint32(r.Born)
}

// add appends a span that lies past all others.
func (c *checkpoint) add(s span) {
	switch last := len(c.spans) - 1; {
	case s.from >= s.to:
	case last >= 0 && c.spans[last].to == s.from && c.spans[last].deliveries == s.deliveries && c.spans[last].offer == s.offer:
		c.spans[last].to = s.to
	default:
		c.spans = append(c.spans, s)
	}
}

// unfinished counts the messages from first to before end that are not finished.
func (c *checkpoint) unfinished(first, end int64) int64 {
	first = max(first, c.floor)
	n := max(end-first, 0)
	for _, s := range c.spans {
		if s.finished() {
			n -= max(min(s.to, end)-max(s.from, first), 0)
		}
	}
	return n
}

// spansFrom drops from spans what precedes an offset.
func spansFrom(spans []span, offset int64) []span {
	for len(spans) > 0 && spans[0].to <= offset {
		spans = spans[1:]
	}
	if len(spans) > 0 {
		spans[0].from = max(spans[0].from, offset)
	}
	return spans
}

// encode leaves out the spans that would take it past limit bytes.
func (c *checkpoint) encode(limit int) []byte {
	b := []byte{checkpointVersion << 1}
	if c.held {
		b[0] |= 1
	}
	var minute int64
	if !c.last.intact.IsZero() {
		minute = c.last.intact.Unix() / 60
	}
	for _, n := range [...]int64{minute, c.floor, c.last.after - c.floor, int64(c.last.sum)} {
		b = binary.AppendVarint(b, n)
	}
	at := c.floor
	for _, s := range c.spans {
		longer := binary.AppendVarint(binary.AppendVarint(binary.AppendVarint(b, s.from-at), s.to-s.from), int64(s.deliveries-int(s.offer)))
		if len(longer) > limit {
			break
		}
		b, at = longer, s.to
	}
	return b
}

func decodeCheckpoint(b []byte) (c checkpoint, ok bool) {
	if len(b) == 0 || b[0]>>1 != checkpointVersion {
		return c, false
	}
	var numbers []int64
	for rest := b[1:]; len(rest) > 0; {
		n, size := binary.Varint(rest)
		if size <= 0 {
			return c, false
		}
		numbers, rest = append(numbers, n), rest[size:]
	}
	if len(numbers) < 4 || (len(numbers)-4)%3 != 0 {
		return c, false
	}
	c = checkpoint{floor: numbers[1], held: b[0]&1 != 0, last: landmark{
		after: numbers[1] + numbers[2], sum: uint32(numbers[3]), intact: instant(numbers[0] * time.Minute.Milliseconds()),
	}}
	for at, rest := c.floor, numbers[4:]; len(rest) > 0; rest = rest[3:] {
		s := span{at + rest[0], at + rest[0] + rest[1], int(max(rest[2], 0)), ticket(max(-rest[2], 0))}
		if s.from < at || s.to <= s.from || s.offer.place() >= maxOffers {
			return checkpoint{}, false
		}
		c.spans, at = append(c.spans, s), s.to
	}
	return c, true
}
