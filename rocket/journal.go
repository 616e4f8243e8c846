package rocket

import (
	"context"
	"encoding/binary"
	"hash/crc32"
	"slices"

	"github.com/mq/mq/driver/driverkit"
)

// A queue's checkpoints are kept in the group's offsets for spare queue numbers: a
// serial number, and two banks that are written in turn, so that a crash leaves
// one whole. A bank is a length and a checksum, and then the bytes.
const (
	journalSlots = 1_000_000
	journalWidth = 10_000
	bankWords    = 4096

	// A word has wordBytes of content under the serial number of its writing, since
	// the broker logs a warning for each offset that falls.
	wordBytes  = 5
	wordMask   = 1<<(8*wordBytes) - 1
	serialMask = 1<<(63-8*wordBytes) - 1
	sumBits    = 24

	// wordsAtOnce bounds the requests that one queue has under way.
	wordsAtOnce = 64

	// keepsJournal marks the number of a session. One without it moves offsets and
	// obeys resets with no regard for the checkpoint.
	keepsJournal = 1 << 62
)

// journal reads and writes the checkpoints of one queue. Only the holder of the
// queue's lock may write.
type journal struct {
	queueID
	group string
	// owner is the last session to take the queue before the writer, if any.
	owner, writer int64
	serial        int64
	// banks has the words that are known to be in the broker.
	banks [2][]int64
}

func (j *journal) ownerSlot() queueID  { return queueID{j.topic, ownerSlots + j.index} }
func (j *journal) serialSlot() queueID { return queueID{j.topic, journalSlots + j.index*journalWidth} }

func (j *journal) wordSlot(serial int64, word int) queueID {
	return queueID{j.topic, j.serialSlot().index + 1 + int(serial%2)*bankWords + word}
}

func openJournal(ctx context.Context, s *session, q queueID, group string) (*journal, error) {
	j := &journal{queueID: q, group: group}
	into := []*int64{&j.owner, &j.serial}
	return j, driverkit.Each([]queueID{j.ownerSlot(), j.serialSlot()}, func(i int, slot queueID) (err error) {
		*into[i], _, err = s.offset(ctx, slot, group)
		return err
	})
}

// kept reports whether the journal has followed the queue.
func (j *journal) kept() bool { return j.owner&keepsJournal != 0 }

// takeJournal names the session that has locked a queue, and then does [journal.load].
func takeJournal(ctx context.Context, s *session, q queueID, group string, owner int64) (j *journal, c checkpoint, reset bool, err error) {
	if j, err = openJournal(ctx, s, q, group); err == nil && !j.kept() && j.serial > 0 {
		j.serial += 4 // past any that a bank can have, so neither is believed again
		err = s.storeOffset(ctx, j.serialSlot(), group, j.serial)
	}
	if j.writer = owner; err == nil {
		err = s.storeOffset(ctx, j.ownerSlot(), group, owner)
	}
	if err == nil {
		c, reset, err = j.load(ctx, s)
	}
	return j, c, reset, err
}

// load returns the group's offset with what the journal adds to it. It adds nothing
// if the offset was reset, which shows in that it is not the checkpoint's.
func (j *journal) load(ctx context.Context, s *session) (c checkpoint, reset bool, err error) {
	offset, err := s.position(ctx, j.queueID, j.group)
	if err != nil || !j.kept() {
		return checkpoint{floor: offset}, false, err
	}
	// The second is one whose writer got no further than the offset.
	for _, serial := range [...]int64{j.serial, j.serial + 1} {
		c, found, err := j.read(ctx, s, serial)
		if err != nil {
			return c, false, err
		}
		// The offset moves on alone while there are no spans.
		if found && (c.floor == offset || c.floor < offset && len(c.spans) == 0) {
			c.floor, j.serial = offset, serial
			return c, false, j.addDoneOffers(ctx, s, c.spans)
		}
		reset = reset || found
	}
	return checkpoint{floor: offset}, reset, nil
}

// addDoneOffers marks as finished what claimants have finished since the checkpoint.
func (j *journal) addDoneOffers(ctx context.Context, s *session, spans []span) error {
	var offers []int
	for i := range spans {
		if spans[i].offer != 0 {
			offers = append(offers, i)
		}
	}
	return eachOf(offers, func(i int) error {
		word, err := s.readOffer(ctx, j.queueID, j.group, spans[i].offer.place())
		if word.is(spans[i].offer.word(spans[i].from)) && word.state() == offerDone {
			spans[i].offer = 0
		}
		return err
	})
}

func (j *journal) read(ctx context.Context, s *session, serial int64) (c checkpoint, found bool, err error) {
	header, _, err := s.offset(ctx, j.wordSlot(serial, 0), j.group)
	size := int(header & wordMask >> sumBits)
	if err != nil || size > (bankWords-1)*wordBytes || header>>(8*wordBytes) != serial&serialMask {
		return c, false, err
	}
	content := make([]byte, (size+wordBytes-1)/wordBytes*wordBytes)
	var words []int
	for i := range len(content) / wordBytes {
		words = append(words, i)
	}
	err = eachOf(words, func(i int) error {
		word, _, err := s.offset(ctx, j.wordSlot(serial, 1+i), j.group)
		copy(content[i*wordBytes:][:wordBytes], binary.LittleEndian.AppendUint64(nil, uint64(word)))
		return err
	})
	if err != nil || bankHeader(serial, content[:size]) != header&wordMask {
		return c, false, err
	}
	c, found = decodeCheckpoint(content[:size])
	return c, found, nil
}

func bankHeader(serial int64, content []byte) int64 {
	return int64(len(content))<<sumBits | (int64(crc32.ChecksumIEEE(content))^serial)&(1<<sumBits-1)
}

// save writes a checkpoint, and its floor as the group's offset unless that is
// stored already. It returns how many words that took.
func (j *journal) save(ctx context.Context, s *session, c checkpoint, stored int64) (written int, err error) {
	serial := j.serial + 1
	content := c.encode((bankWords - 1) * wordBytes)
	words := []int64{bankHeader(serial, content)}
	for chunk := range slices.Chunk(content, wordBytes) {
		var word [8]byte
		copy(word[:], chunk)
		words = append(words, int64(binary.LittleEndian.Uint64(word[:])))
	}
	bank := &j.banks[serial%2]
	var changed []int
	for i, word := range words {
		if i == 0 || i >= len(*bank) || (*bank)[i] != word {
			changed = append(changed, i)
		}
	}
	*bank = nil
	err = eachOf(changed, func(i int) error {
		return s.storeOffset(ctx, j.wordSlot(serial, i), j.group, serial&serialMask<<(8*wordBytes)|words[i])
	})
	if err == nil && c.floor != stored {
		err = s.storeOffset(ctx, j.queueID, j.group, c.floor)
	}
	if err == nil {
		err = s.storeOffset(ctx, j.serialSlot(), j.group, serial)
	}
	if err == nil {
		j.serial, *bank = serial, words
	}
	return len(changed), err
}

// eachOf calls do for every item, wordsAtOnce at a time.
func eachOf[T any](items []T, do func(T) error) error {
	for some := range slices.Chunk(items, wordsAtOnce) {
		if err := driverkit.Each(some, func(_ int, item T) error { return do(item) }); err != nil {
			return err
		}
	}
	return nil
}
