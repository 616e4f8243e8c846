package kafka

import (
	"cmp"
	"slices"
)

// progress is the state of a record that has been fetched.
type progress uint8

const (
	finished progress = iota
	buffered
	inFlight
	// returned ones must be fetched again, as a handler may have written to the body.
	returned
	progressKinds
)

type entry struct {
	offset     int64
	stored     int64 // the record's timestamp, or when it was fetched if that is earlier
	deliveries int32 // that ended with no answer
	progress
	// straggler marks one that has been in flight since its partition was to be given up.
	straggler bool
}

// tracker follows the records of one partition from their fetch until they are finished.
type tracker struct {
	entries []entry // by rising offset; one below next that is not here is finished
	counts  [progressKinds]int
	next    int64 // the first offset that has not been fetched
	ahead   []run // what an earlier member knew of those from next on
}

func newTracker(c checkpoint) tracker {
	t := tracker{next: c.floor, ahead: slices.Clone(c.runs)}
	for i := range t.ahead {
		if r := &t.ahead[i]; r.inFlight {
			r.inFlight, r.deliveries = false, r.deliveries+1
		}
	}
	return t
}

// position is where to fetch.
func (t *tracker) position() int64 {
	if t.counts[returned] > 0 {
		return t.entries[slices.IndexFunc(t.entries, func(e entry) bool { return e.progress == returned })].offset
	}
	return t.next
}

// admit returns the entry of a record that has been fetched, or nil if it is not wanted.
func (t *tracker) admit(offset, stored int64) *entry {
	if offset < t.next {
		e := t.find(offset)
		if e == nil || e.progress != returned {
			return nil
		}
		t.mark(e, buffered)
		return e
	}
	if t.advance(offset); offset < t.next {
		return nil
	}
	e := entry{offset: offset, stored: stored, progress: buffered}
	if len(t.ahead) > 0 {
		e.deliveries = t.ahead[0].deliveries
	}
	t.entries, t.next = append(t.entries, e), offset+1
	t.counts[buffered]++
	return &t.entries[len(t.entries)-1]
}

// advance moves next to an offset, and on past what is known to be finished.
func (t *tracker) advance(to int64) {
	t.next = max(t.next, to)
	for len(t.ahead) > 0 && (t.ahead[0].end <= t.next || t.ahead[0].finished) {
		t.next, t.ahead = max(t.next, t.ahead[0].end), t.ahead[1:]
	}
}

// covered says that all that the log has from one offset to before another has been admitted.
func (t *tracker) covered(from, to int64) {
	for i := 0; t.counts[returned] > 0 && i < len(t.entries) && t.entries[i].offset < to; i++ {
		if e := &t.entries[i]; e.progress == returned && e.offset >= from {
			t.mark(e, finished)
		}
	}
	t.advance(to)
	t.prune()
}

// find returns nil unless the offset is unfinished. The result lasts until admit or prune.
func (t *tracker) find(offset int64) *entry {
	if len(t.entries) == 0 {
		return nil
	}
	i := int(offset - t.entries[0].offset) // right unless there are gaps
	found := 0 <= i && i < len(t.entries) && t.entries[i].offset == offset
	if !found {
		i, found = slices.BinarySearchFunc(t.entries, offset, func(e entry, offset int64) int { return cmp.Compare(e.offset, offset) })
	}
	if !found || t.entries[i].progress == finished {
		return nil
	}
	return &t.entries[i]
}

func (t *tracker) mark(e *entry, to progress) {
	t.counts[e.progress]--
	t.counts[to]++
	e.progress = to
}

// prune keeps the entries few, also behind a message that takes long.
func (t *tracker) prune() {
	const slack = 1024
	for len(t.entries) > 0 && t.entries[0].progress == finished {
		t.entries = t.entries[1:]
		t.counts[finished]--
	}
	if t.counts[finished] > slack+len(t.entries)/2 {
		t.entries, t.counts[finished] = slices.DeleteFunc(t.entries, func(e entry) bool { return e.progress == finished }), 0
	}
}

// forgetDeliveries starts every count again.
func (t *tracker) forgetDeliveries() {
	for i := range t.entries {
		t.entries[i].deliveries = 0
	}
	for i := range t.ahead {
		t.ahead[i].deliveries = 0
	}
}

// checkpoint says that nothing is in flight unless the partition stays held.
func (t *tracker) checkpoint(mode groupMode, held bool) checkpoint {
	c := checkpoint{mode: mode, held: held}
	for i := range t.entries {
		if e := &t.entries[i]; e.progress != finished {
			c.extend(e.offset, fate{finished: true})
			c.extend(e.offset+1, fate{inFlight: held && e.progress == inFlight, deliveries: e.deliveries})
		}
	}
	c.extend(t.next, fate{finished: true})
	for _, r := range t.ahead {
		c.extend(r.end, r.fate)
	}
	return c
}
