package nsq

import gonsq "github.com/nsqio/go-nsq"

// loans are the messages that a connection has received and not answered. A tag
// is a slot and the number of its use, so that a stale one finds nothing.
type loans struct {
	slots []loan
	free  []uint32
}

type loan struct {
	id  gonsq.MessageID
	use uint32 // odd while the slot is taken
}

func (l *loans) count() int { return len(l.slots) - len(l.free) }

func (l *loans) add(id gonsq.MessageID) (tag uint64) {
	if len(l.free) == 0 {
		l.free, l.slots = append(l.free, uint32(len(l.slots))), append(l.slots, loan{})
	}
	slot := l.free[len(l.free)-1]
	l.free = l.free[:len(l.free)-1]
	l.slots[slot] = loan{id, l.slots[slot].use + 1}
	return l.tagOf(slot)
}

func (l *loans) tagOf(slot uint32) uint64 { return uint64(l.slots[slot].use)<<32 | uint64(slot) }

// find returns nil for a stale tag.
func (l *loans) find(tag uint64) *gonsq.MessageID {
	if slot := uint32(tag); int(slot) < len(l.slots) && l.slots[slot].use%2 == 1 && l.tagOf(slot) == tag {
		return &l.slots[slot].id
	}
	return nil
}

// take is find, and ends the loan. The ID lasts until the next add.
func (l *loans) take(tag uint64) *gonsq.MessageID {
	id := l.find(tag)
	if id != nil {
		l.slots[uint32(tag)].use++
		l.free = append(l.free, uint32(tag))
	}
	return id
}

// takeAll ends every loan.
func (l *loans) takeAll() (ids []gonsq.MessageID) {
	for slot := range l.slots {
		if id := l.take(l.tagOf(uint32(slot))); id != nil {
			ids = append(ids, *id)
		}
	}
	return ids
}
