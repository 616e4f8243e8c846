package rocket

import (
	"cmp"
	"slices"
)

// progress is the state of a message that has been pulled.
type progress uint8

const (
	finished progress = iota
	waiting
	delivered
	released
	offered
)

// offsetTracker follows the messages of one queue from their pull until they are finished.
type offsetTracker struct {
	entries []entry // by rising offset; the first is unfinished
	spent   int     // how many of them are finished
	// frontier is one past the highest offset that has been finished.
	frontier int64
}

type entry struct {
	offset int64
	progress
	// deliveries counts those that ended with no answer, in a crash or on a lost connection.
	deliveries int32
}

// pulled adds an offset that is higher than all before.
func (l *offsetTracker) pulled(offset int64, deliveries int) {
	l.entries = append(l.entries, entry{offset, waiting, int32(deliveries)})
}

// find returns nil unless the offset is unfinished.
func (l *offsetTracker) find(offset int64) *entry {
	if len(l.entries) == 0 {
		return nil
	}
	i := int(offset - l.entries[0].offset) // right unless there are gaps
	found := 0 <= i && i < len(l.entries) && l.entries[i].offset == offset
	if !found {
		i, found = slices.BinarySearchFunc(l.entries, offset, func(e entry, offset int64) int { return cmp.Compare(e.offset, offset) })
	}
	if !found || l.entries[i].progress == finished {
		return nil
	}
	return &l.entries[i]
}

func (l *offsetTracker) isDelivered(offset int64) bool {
	e := l.find(offset)
	return e != nil && e.progress == delivered
}

// mark moves an unfinished message on.
func (l *offsetTracker) mark(offset int64, to progress) {
	e := l.find(offset)
	if e == nil {
		return
	}
	if e.progress = to; to == finished {
		l.spent++
		l.frontier = max(l.frontier, offset+1)
		l.prune()
	}
}

func (l *offsetTracker) finish(offset int64) { l.mark(offset, finished) }

// prune keeps the entries few, also behind a message that takes long.
func (l *offsetTracker) prune() {
	const slack = 1024
	for len(l.entries) > 0 && l.entries[0].progress == finished {
		l.entries, l.spent = l.entries[1:], l.spent-1
	}
	if l.spent > slack+len(l.entries)/2 {
		l.entries, l.spent = slices.DeleteFunc(l.entries, func(e entry) bool { return e.progress == finished }), 0
	}
}

// holes lists the unfinished offsets that precede a finished one, but for those on offer.
func (l *offsetTracker) holes() (holes []int64) {
	for _, e := range l.entries {
		if e.progress != finished && e.progress != offered && e.offset < l.frontier {
			holes = append(holes, e.offset)
		}
	}
	return holes
}
