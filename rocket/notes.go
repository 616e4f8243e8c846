package rocket

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"slices"

	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

// note is a [stamp] that a client of the proxy can write, for a topic that nobody
// has stamped. It is stored as an offset, of a topic and a group that every broker
// has, at a queue number that is the hash of the topic's name. Above the stamp are
// 16 bits of the layout's hash and 16 more of the name's.
type note int64

func (t *topic) noteSlot() queueID {
	return queueID{selfTestTopic, int(hashKey(t.name) & math.MaxInt32)}
}

func (t *topic) noteFor(l layout, broker string) note {
	return note(uint16(hashKey(layouts+t.name)))<<47 | note(uint16(hashKey(l.String())))<<31 | note(l.flagFor(broker))
}

func (n note) stamp() stamp { return readStamp(int(n & math.MaxInt32)) }

// notedLayout returns the layout that the brokers have notes of, and writes those
// that are missing. noted is false if this user can have none.
func (t *topic) notedLayout(ctx context.Context, shares map[string]share) (l layout, noted bool) {
	notes, blank, err := t.readNotes(ctx, shares)
	present := layoutOf(shares)
	agree := true
	for name, n := range notes {
		if n>>47 != t.noteFor(nil, "")>>47 { // another topic has the slot
			return nil, false
		}
		agree = agree && n == t.noteFor(present, name)
	}
	if len(blank) > 0 && agree && present.flagFor("") != 0 {
		err = driverkit.Each(blank, func(_ int, s *session) error {
			return s.storeOffset(ctx, t.noteSlot(), selfTestGroup, int64(t.noteFor(present, s.broker.name)))
		})
		if err == nil {
			return present, true
		}
	}
	if len(notes) == 0 {
		// The proxy reports a broker that is away as a SystemError.
		if refusal, refused := errors.AsType[*remoting.Refusal](err); err == nil || refused && refusal.Status != remoting.SystemError {
			return nil, false
		}
		return layout{{queues: 1}}, true // every key waits until it is known
	}
	shares = maps.Clone(shares)
	for name, s := range shares {
		s.stamp = notes[name].stamp()
		shares[name] = s
	}
	return stampedLayout(shares), true
}

// readNotes returns the notes by broker, and the brokers that say they have none.
func (t *topic) readNotes(ctx context.Context, shares map[string]share) (notes map[string]note, blank []*session, err error) {
	notes = map[string]note{}
	if known := t.notes.Load(); known != nil { // they never change
		maps.Copy(notes, *known)
	}
	type answer struct {
		*session
		note note
	}
	unread := slices.DeleteFunc(slices.Collect(maps.Values(shares)), func(s share) bool { return notes[s.broker.name] != 0 })
	ctx, cancel := context.WithTimeout(ctx, brokerGrace)
	defer cancel()
	answers, err := driverkit.AskAll(ctx, unread, brokerGrace, func(ctx context.Context, share share) (answer, error) {
		s, err := share.broker.master(ctx)
		if err != nil {
			return answer{}, err
		}
		offset, _, err := s.offset(ctx, t.noteSlot(), selfTestGroup)
		return answer{s, note(offset)}, err
	})
	for _, a := range answers {
		if a.note == 0 {
			blank = append(blank, a.session)
		} else {
			notes[a.broker.name] = a.note
		}
	}
	t.notes.Store(&notes)
	return notes, blank, err
}

// rememberedLayout stands in where nothing can be recorded: every queue that
// this client has seen, for as long as it runs.
func (t *topic) rememberedLayout(shares map[string]share) layout {
	l := layoutOf(shares)
	if old := t.route.Load(); old != nil {
		for _, b := range old.layout.serving() {
			if b.broker != "" && !l.has(b.broker) {
				l = append(l, b)
			}
		}
	}
	slices.SortFunc(l, func(a, b block) int { return cmp.Compare(a.broker, b.broker) })
	return l
}
