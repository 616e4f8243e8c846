package kafka

import (
	"bytes"
	"compress/flate"
	"encoding/base64"
	"encoding/binary"
	"io"
	"slices"
	"sort"
	"strings"

	"github.com/mq/mq/driver"
)

const (
	checkpointPrefix = "mq1"
	// maxRunBytes, in base64 and with the rest, is within the default of offset.metadata.max.bytes.
	maxRunBytes = 3060
)

// groupMode is a [driver.Mode] as a checkpoint spells it.
type groupMode byte

const openMode, sharedMode, orderedMode groupMode = '-', 's', 'o'

func modeOf(intake driver.Intake) groupMode {
	switch {
	case intake.Guest:
		return openMode
	case intake.Mode == driver.Ordered:
		return orderedMode
	default:
		return sharedMode
	}
}

// checkpoint is how far a group has come in one partition: its committed offset, and
// what the offset's metadata adds to that.
type checkpoint struct {
	// floor is the offset. Everything before it is finished.
	floor int64
	mode  groupMode
	// held says that a member was serving the partition, and may have gone further.
	held bool
	// runs follow one another from the floor. A message past them has never been delivered.
	runs []run
}

// run is offsets that have fared alike, up to but without end.
type run struct {
	end int64
	fate
}

type fate struct {
	finished, inFlight bool
	// deliveries counts those that ended with no answer.
	deliveries int32
}

func (c *checkpoint) end() int64 {
	if len(c.runs) == 0 {
		return c.floor
	}
	return c.runs[len(c.runs)-1].end
}

// extend says how the offsets from the present end to a later one have fared.
func (c *checkpoint) extend(end int64, f fate) {
	switch last := len(c.runs) - 1; {
	case end <= c.end():
	case last < 0 && f.finished:
		c.floor = end
	case last >= 0 && c.runs[last].fate == f:
		c.runs[last].end = end
	default:
		c.runs = append(c.runs, run{end, f})
	}
}

// frontier is one past the last offset that is finished.
func (c *checkpoint) frontier() int64 {
	for _, r := range slices.Backward(c.runs) {
		if r.finished {
			return r.end
		}
	}
	return c.floor
}

// from returns c with all before an offset finished.
func (c *checkpoint) from(offset int64) checkpoint {
	rest := checkpoint{floor: max(offset, c.floor), mode: c.mode, held: c.held}
	for _, r := range c.runs {
		rest.extend(r.end, r.fate)
	}
	return rest
}

// count returns how many offsets from first to before end have a fate that matches.
func (c *checkpoint) count(first, end int64, matches func(fate) bool) (n int64) {
	at := c.floor
	for _, r := range c.runs {
		if matches(r.fate) {
			n += max(min(r.end, end)-max(at, first), 0)
		}
		at = r.end
	}
	if matches(fate{}) {
		n += max(end-max(at, first), 0)
	}
	return n
}

// first returns the lowest offset from the given one on whose fate matches, as that of
// a message that was never delivered must.
func (c *checkpoint) first(from int64, matches func(fate) bool) int64 {
	from = max(from, c.floor)
	i := sort.Search(len(c.runs), func(i int) bool { return c.runs[i].end > from })
	for ; i < len(c.runs) && !matches(c.runs[i].fate); i++ {
		from = c.runs[i].end
	}
	return from
}

func unfinished(f fate) bool { return !f.finished }

func awaitsMember(f fate) bool { return !f.finished && !f.inFlight }

// encode leaves out the last runs if all do not fit. Their messages will then come again.
func (c *checkpoint) encode() (metadata string, whole bool) {
	held := byte('-')
	if c.held {
		held = 'h'
	}
	runs := c.runs
	if last := len(runs) - 1; last >= 0 && runs[last].fate == (fate{}) {
		runs = runs[:last]
	}
	for n := len(runs); ; n = n * 3 / 4 {
		packing, packed := byte('-'), appendRuns(nil, c.floor, runs[:n])
		if len(packed) > maxRunBytes {
			packing, packed = 'z', deflate(packed)
		}
		if len(packed) <= maxRunBytes {
			return checkpointPrefix + string([]byte{byte(c.mode), held, packing}) + base64.RawStdEncoding.EncodeToString(packed), n == len(runs)
		}
	}
}

func appendRuns(b []byte, at int64, runs []run) []byte {
	for _, r := range runs {
		code := 1 + 2*uint64(r.deliveries)
		if r.finished {
			code = 0
		} else if r.inFlight {
			code++
		}
		b, at = binary.AppendUvarint(binary.AppendUvarint(b, uint64(r.end-at)), code), r.end
	}
	return b
}

func deflate(data []byte) []byte {
	var packed bytes.Buffer
	w, _ := flate.NewWriter(&packed, flate.DefaultCompression) // none of this can fail
	_, _ = w.Write(data)
	_ = w.Close()
	return packed.Bytes()
}

// decodeCheckpoint makes do with the offset where the metadata is another's, or damaged.
func decodeCheckpoint(offset int64, metadata string) checkpoint {
	bare := checkpoint{floor: offset, mode: openMode}
	text, ours := strings.CutPrefix(metadata, checkpointPrefix)
	if !ours || len(text) < 3 || !slices.Contains([]groupMode{openMode, sharedMode, orderedMode}, groupMode(text[0])) {
		return bare
	}
	c := checkpoint{floor: offset, mode: groupMode(text[0]), held: text[1] == 'h'}
	packed, err := base64.RawStdEncoding.DecodeString(text[3:])
	if err == nil && text[2] == 'z' {
		packed, err = io.ReadAll(flate.NewReader(bytes.NewReader(packed)))
	}
	for rest := bytes.NewReader(packed); err == nil && rest.Len() > 0; {
		var length, code uint64
		if length, err = binary.ReadUvarint(rest); err == nil {
			code, err = binary.ReadUvarint(rest)
		}
		if length > 1<<50 || code > 1<<30 {
			return bare
		}
		c.extend(c.end()+int64(length), fate{finished: code == 0, inFlight: code > 0 && code%2 == 0, deliveries: int32(max(code, 1)-1) / 2})
	}
	if err != nil {
		return bare
	}
	return c
}
