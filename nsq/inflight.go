package nsq

import gonsq "github.com/nsqio/go-nsq"

// inFlight holds the messages that a connection has received and not answered. A tag
// is a slot and the number of its use, so that a stale one finds nothing.
type inFlight struct {
	slots []slot
	free  []uint32
}

type slot struct {
	id  gonsq.MessageID
	use uint32 // odd while the slot is taken
}

func (l *inFlight) count() int { return len(l.slots) - len(l.free) }

func (l *inFlight) add(id gonsq.MessageID) (tag uint64) {
	if len(l.free) == 0 {
		l.free, l.slots = append(l.free, uint32(len(l.slots))), append(l.slots, slot{})
	}
	i := l.free[len(l.free)-1]
	l.free = l.free[:len(l.free)-1]
	l.slots[i] = slot{id, l.slots[i].use + 1}
	return l.tagOf(i)
}

func (l *inFlight) tagOf(slot uint32) uint64 { return uint64(l.slots[slot].use)<<32 | uint64(slot) }

// find returns nil for a stale tag.
func (l *inFlight) find(tag uint64) *gonsq.MessageID {
	if slot := uint32(tag); int(slot) < len(l.slots) && l.slots[slot].use%2 == 1 && l.tagOf(slot) == tag {
		return &l.slots[slot].id
	}
	return nil
}

// take is find, and frees the slot. The ID lasts until the next add.
func (l *inFlight) take(tag uint64) *gonsq.MessageID {
	id := l.find(tag)
	if id != nil {
		l.slots[uint32(tag)].use++
		l.free = append(l.free, uint32(tag))
	}
	return id
}

// takeAll frees every slot.
func (l *inFlight) takeAll() (ids []gonsq.MessageID) {
	for slot := range l.slots {
		if id := l.take(l.tagOf(uint32(slot))); id != nil {
			ids = append(ids, *id)
		}
	}
	return ids
}
