package mem

import "slices"

// slotBits of a tag say where its delivery is. The rest count up, which puts tags in
// order and lets a stale one find nothing.
const slotBits = 24

// inFlight holds a member's unsettled deliveries, at less cost than a map.
type inFlight struct {
	slots     []slot
	free      []uint64
	delivered uint64
}

type slot struct {
	entry
	tag uint64 // 0 while it is free
}

func (f *inFlight) len() int { return len(f.slots) - len(f.free) }

func (f *inFlight) add(e entry) (tag uint64) {
	if len(f.free) == 0 {
		f.free, f.slots = append(f.free, uint64(len(f.slots))), append(f.slots, slot{})
	}
	i := f.free[len(f.free)-1]
	f.free, f.delivered = f.free[:len(f.free)-1], f.delivered+1
	f.slots[i] = slot{e, f.delivered<<slotBits | i}
	return f.slots[i].tag
}

func (f *inFlight) take(tag uint64) (e entry, held bool) {
	i := tag & (1<<slotBits - 1)
	if held = tag != 0 && i < uint64(len(f.slots)) && f.slots[i].tag == tag; held {
		e, f.slots[i], f.free = f.slots[i].entry, slot{}, append(f.free, i)
	}
	return e, held
}

// tags are in the order of delivery.
func (f *inFlight) tags() (tags []uint64) {
	for _, s := range f.slots {
		if s.tag != 0 {
			tags = append(tags, s.tag)
		}
	}
	slices.Sort(tags)
	return tags
}
