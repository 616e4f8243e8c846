package rocket

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"

	"github.com/mq/mq/driver/driverkit"
)

const (
	// A queue's slots begin with its summary. Each offer then has two: itself, and its claimant.
	offerSlots, offerWidth = 1 << 29, 1 << 13
	maxOffers              = offerWidth/2 - 1
)

type offerState int64

const (
	offerOpen offerState = iota
	offerClaimed
	offerDone
	offerWithdrawn
)

// offerWord is what an offer's slot holds: from the top, the message's offset, a nonce,
// how often it has been delivered in vain, and the state. It mostly rises, since the
// broker logs a warning for each offset that falls.
type offerWord int64

const (
	stateBits, countBits, nonceBits = 2, 12, 9
	offsetShift                     = stateBits + countBits + nonceBits
	// offerableEnd is the first offset that does not fit.
	offerableEnd = 1 << (63 - offsetShift)
)

func (w offerWord) offset() int64     { return int64(w >> offsetShift) }
func (w offerWord) deliveries() int   { return int(w >> stateBits & (1<<countBits - 1)) }
func (w offerWord) state() offerState { return offerState(w & (1<<stateBits - 1)) }

// is reports whether two words are about the same offer.
func (w offerWord) is(other offerWord) bool {
	return w>>(stateBits+countBits) == other>>(stateBits+countBits)
}

func (w offerWord) with(state offerState, deliveries int) offerWord {
	const kept = stateBits + countBits
	return w>>kept<<kept | offerWord(min(deliveries, 1<<countBits-1))<<stateBits | offerWord(state)
}

// claimantOf returns the last bits of a session's number, or of a claimant's word. They
// are the name under which that session locks offers.
func claimantOf(n int64) int64 { return n & (1<<offsetShift - 1) }

// claimantWord says which session has claimed the offer.
func (w offerWord) claimantWord(session int64) int64 {
	return w.offset()<<offsetShift | claimantOf(session)
}

// ticket is an offer in a checkpoint: its place among the queue's, and a nonce that is never 0.
type ticket int

func newTicket(place int) ticket { return ticket(place<<nonceBits | (1 + rand.IntN(1<<nonceBits-1))) }

func (t ticket) place() int { return int(t >> nonceBits) }

func (t ticket) word(offset int64) offerWord {
	return offerWord(offset<<offsetShift) | offerWord(t&(1<<nonceBits-1))<<(stateBits+countBits)
}

func (id queueID) summarySlot() queueID { return queueID{id.topic, offerSlots + id.index*offerWidth} }

func (id queueID) offerSlot(place int) queueID {
	return queueID{id.topic, id.summarySlot().index + 1 + 2*place}
}

func (id queueID) claimantSlot(place int) queueID {
	return queueID{id.topic, id.offerSlot(place).index + 1}
}

func (s *session) readOffer(ctx context.Context, id queueID, group string, place int) (offerWord, error) {
	word, _, err := s.offset(ctx, id.offerSlot(place), group)
	return offerWord(word), err
}

// summary is a hint of which offers are open: a serial number, a first place, and a bit
// for each place from there. Claimants write it too, without a lock.
type summary int64

const summaryBits, placeBits = 32, 12

func (s summary) first() int { return int(s >> summaryBits & (1<<placeBits - 1)) }

func (s summary) places() (places []int) {
	for bit := range summaryBits {
		if s>>bit&1 != 0 {
			places = append(places, s.first()+bit)
		}
	}
	return places
}

// next returns the summary that follows s. It has the first of the places, and those that fit with it.
func (s summary) next(places []int) summary {
	const serialShift = summaryBits + placeBits
	next := (s>>serialShift + 1) & (1<<(63-serialShift) - 1) << serialShift
	if len(places) == 0 {
		return next
	}
	first := max(slices.Min(places), places[0]-summaryBits+1)
	for _, place := range places {
		if first <= place && place < first+summaryBits {
			next |= 1 << (place - first)
		}
	}
	return next | summary(first)<<summaryBits
}

// changeOffers calls change, under its lock, with each of some offers that is open and
// that nobody else is changing.
func (m *member) changeOffers(ctx context.Context, id queueID, places []int, holder int64, change func(int, offerWord) error) error {
	r, slots := m.receiver, make([]queueID, len(places))
	for i, place := range places {
		slots[i] = id.offerSlot(place)
	}
	held, err := m.control.lock(ctx, r.members, holder, slots...)
	if err == nil {
		err = driverkit.Each(places, func(i, place int) error {
			if !held[slots[i]] {
				return nil
			}
			word, err := m.control.readOffer(ctx, id, r.name, place)
			if err != nil || word == 0 || word.state() != offerOpen {
				return err
			}
			return change(place, word)
		})
		slots = slices.DeleteFunc(slots, func(slot queueID) bool { return !held[slot] })
	}
	return errors.Join(err, m.control.unlock(ctx, r.members, holder, slots...))
}
