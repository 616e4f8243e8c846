package rocket

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
)

// A queue has one owner, but its messages should go to whoever is free. So an owner
// whose handlers are slow offers the messages that wait, and any member may claim one.
//
// Nothing is copied. An offer names an offset, in a slot of the group's offsets. The
// message stays unfinished in its queue until the owner reads there that it is done,
// so a fault on either side can repeat it, but not lose it.
//
//	the owner    writes the offer as open, names its slot in the queue's summary, and
//	             names the queue in an extra entry of the list of members, of which the
//	             broker tells them all
//	a claimant   locks the slot, marks the offer as claimed, unlocks, and pulls the
//	             message; at the end it marks the offer as done, or as open again
//	the owner    reads the slot from time to time, and opens the offer again if the
//	             claimant has left the list
//
// The queue's checkpoint says which messages are on offer, so claims outlast a handover.
const (
	// offersAtOnce is how many of a queue's offers may be open.
	offersAtOnce = 16
	// offerPeriod is how long messages wait before they are offered. It is the shortest
	// time between looks at an offer, and slowestLook the longest.
	offerPeriod, slowestLook = 10 * time.Millisecond, 500 * time.Millisecond
	// fewAnswers in an offerPeriod, or a sixteenth of the window, mean slow handlers.
	// Quicker ones would finish a message sooner than another member could claim it.
	fewAnswers = 4
	// advertLinger is how long a queue stays named after its last open offer.
	advertLinger = 100 * time.Millisecond
)

// offer is what a queue's owner knows of one. The receiver's mutex guards it.
type offer struct {
	ticket
	word offerWord
	// since is when the word last changed, or the owner last tried to claim it.
	since, lookAt time.Time
	// claimant is its word, and missed when no member was first found to match that.
	claimant int64
	missed   time.Time
}

// offering is a queue's offers. Only the holder of the member's offerMu adds or removes one.
type offering struct {
	offers    map[int]*offer // by place
	summary   summary
	summaryAt time.Time // when that last changed
	// crowded says that messages were waiting at the last round.
	crowded bool
}

func (q *queue) addOfferLocked(t ticket, word offerWord, lookAt time.Time) {
	if q.offers == nil {
		q.offers = map[int]*offer{}
	}
	q.offers[t.place()] = &offer{ticket: t, word: word, since: time.Now(), lookAt: lookAt}
}

// pulledOffersLocked lists the offers that match, by offset. It leaves out those that an
// earlier owner made of messages which are yet to be pulled.
func (q *queue) pulledOffersLocked(matches func(*offer) bool) (offers []*offer) {
	for _, o := range q.offers {
		if o.word.offset() < q.next && matches(o) {
			offers = append(offers, o)
		}
	}
	slices.SortFunc(offers, func(a, b *offer) int { return int(a.word.offset() - b.word.offset()) })
	return offers
}

func (o *offer) isOpen() bool { return o.word.state() == offerOpen }

func placesOf(offers []*offer) (places []int) {
	for _, o := range offers {
		places = append(places, o.place())
	}
	return places
}

// tendOffers is a round of the owner's part. It returns when the next is due, or 0 for never.
func (m *member) tendOffers(ctx context.Context) (due time.Duration, err error) {
	m.offerMu.Lock()
	defer m.offerMu.Unlock()
	r, now := m.receiver, time.Now()
	r.mu.Lock()
	periods := int64(max(now.Sub(m.sampledAt)/offerPeriod, 1))
	slow := (r.answers-m.sampledAnswers)/periods <= int64(max(fewAnswers, r.window/16))
	m.sampledAnswers, m.sampledAt = r.answers, now
	var active []*queue
	for _, q := range m.queues {
		if q.crowded = q.crowded && m.sharing && len(q.waiting) > 0; !q.stopped && (len(q.offers) > 0 || q.crowded && slow) {
			active = append(active, q)
		}
	}
	r.mu.Unlock()
	err = driverkit.Each(active, func(_ int, q *queue) error {
		if err := q.reviewOffers(ctx); err != nil {
			return err
		}
		if slow {
			if err := q.makeOffers(ctx); err != nil {
				return err
			}
		}
		return q.summarize(ctx)
	})

	var open []queueID
	soonest := func(d time.Duration) {
		if d = max(d, offerPeriod); due == 0 || d < due {
			due = d
		}
	}
	r.mu.Lock()
	for _, q := range m.queues {
		if q.stopped {
			continue
		}
		offers := q.pulledOffersLocked((*offer).isOpen)
		if len(offers) > 0 {
			open = append(open, q.queueID)
			soonest(min(now.Sub(q.summaryAt), slowestLook) / 8)
		}
		for _, o := range q.offers {
			soonest(o.lookAt.Sub(now))
		}
		if q.crowded = m.sharing && len(q.waiting) > 0; q.crowded && len(offers) < offersAtOnce {
			soonest(offerPeriod)
		}
	}
	if m.offersOpen = len(open) > 0; m.offersOpen || m.kept > 0 {
		wait.Notify(m.claimable)
	}
	r.mu.Unlock()
	if err = errors.Join(err, m.advertise(ctx, open)); m.advert != nil {
		soonest(advertLinger / 2)
	}
	return due, err
}

// advertise keeps the queues that have open offers named in the list of members.
func (m *member) advertise(ctx context.Context, open []queueID) (err error) {
	if len(open) > 0 {
		m.advertisedAt = time.Now()
	}
	if m.advert != nil && (m.advert.Broken() || time.Since(m.advertisedAt) > advertLinger) {
		m.advert.release()
		m.advert, m.advertised = nil, nil
	}
	if len(open) == 0 {
		return nil
	}
	if m.advert == nil {
		if m.advert, err = m.broker.register(ctx, m.receiver.members, nil); err != nil {
			return err
		}
	}
	for _, id := range open {
		if !slices.Contains(m.advertised, id) {
			m.advertised = append(m.advertised, id)
		}
	}
	return m.advert.beat(ctx, m.receiver.advertID(m.self, m.advertised))
}

// makeOffers offers the first messages that wait.
func (q *queue) makeOffers(ctx context.Context) error {
	r, words := q.member.receiver, map[int]offerWord{}
	var places []int
	r.mu.Lock()
	room := offersAtOnce - len(q.pulledOffersLocked((*offer).isOpen))
	for place := 0; q.crowded && len(q.waiting) > 0 && len(places) < room && place < maxOffers; place++ {
		if q.offers[place] != nil || q.next > offerableEnd {
			continue
		}
		d := &q.waiting[0]
		e := q.find(int64(d.Receipt.Tag))
		t := newTicket(place)
		places, words[place] = append(places, place), t.word(e.offset).with(offerOpen, int(e.deliveries))
		q.addOfferLocked(t, words[place], time.Now().Add(slowestLook))
		e.progress, q.deliveredEnd = offered, max(q.deliveredEnd, e.offset+1)
		q.countLocked(-d.Size())
		clear(q.waiting[:1])
		q.waiting = q.waiting[1:]
	}
	if len(places) > 0 {
		r.ready = slices.DeleteFunc(r.ready, func(other *queue) bool { return other == q && len(q.waiting) == 0 })
		q.touchLocked()
		q.pullLocked()
		r.unblockLocked()
	}
	r.mu.Unlock()
	return driverkit.Each(places, func(_, place int) error {
		return q.member.control.storeOffset(ctx, q.offerSlot(place), r.name, int64(words[place]))
	})
}

// summarize writes the summary, if it has changed.
func (q *queue) summarize(ctx context.Context) error {
	r := q.member.receiver
	r.mu.Lock()
	next := q.summary.next(placesOf(q.pulledOffersLocked((*offer).isOpen)))
	same := slices.Equal(next.places(), q.summary.places())
	if !same {
		q.summary, q.summaryAt = next, time.Now()
	}
	r.mu.Unlock()
	if same {
		return nil
	}
	return q.member.control.storeOffset(ctx, q.summarySlot(), r.name, int64(next))
}

// reviewOffers reads the offers that are due for it, and those that claimants have
// taken out of the summary.
func (q *queue) reviewOffers(ctx context.Context) error {
	r, now := q.member.receiver, time.Now()
	r.mu.Lock()
	written := q.summary
	r.mu.Unlock()
	var tried []int
	if places := written.places(); len(places) > 0 {
		found, _, err := q.member.control.offset(ctx, q.summarySlot(), r.name)
		if err != nil {
			return err
		}
		left := summary(found).places()
		tried, written = slices.DeleteFunc(places, func(place int) bool { return slices.Contains(left, place) }), summary(found)
	}
	r.mu.Lock()
	if written != q.summary {
		q.summary, q.summaryAt = written, now
	}
	due := q.pulledOffersLocked(func(o *offer) bool { return !now.Before(o.lookAt) || slices.Contains(tried, o.place()) })
	r.mu.Unlock()
	return q.lookAt(ctx, due)
}

func (q *queue) lookAt(ctx context.Context, offers []*offer) error {
	m, r := q.member, q.member.receiver
	return eachOf(offers, func(o *offer) error {
		word, err := m.control.readOffer(ctx, q.queueID, r.name, o.place())
		if err != nil {
			return err
		}
		r.mu.Lock()
		unclaimed := q.learnLocked(o, word) && !m.listsClaimantLocked(o)
		r.mu.Unlock()
		if unclaimed {
			return q.findClaimant(ctx, o)
		}
		return nil
	})
}

// learnLocked takes what an offer's slot holds, and reports whether the message is with a claimant.
func (q *queue) learnLocked(o *offer, word offerWord) (claimed bool) {
	now := time.Now()
	ours := word.is(o.word)
	if ours && word != o.word {
		o.word, o.since, o.claimant, o.missed = word, now, 0, time.Time{}
	}
	e := q.find(o.word.offset())
	switch {
	case e == nil: // deleted or filtered out before this owner could pull it
	case ours && word.state() == offerDone:
		q.finish(e.offset)
	case !ours, word.state() == offerWithdrawn: // a write was lost, or an owner in the middle of leaving
		e.progress, e.deliveries = waiting, int32(o.word.deliveries())
		q.released = append(q.released, e.offset)
	case o.isOpen():
		o.lookAt = now.Add(slowestLook)
		return false
	default:
		o.lookAt = now.Add(min(max(now.Sub(o.since)/4, tick), slowestLook))
		return true
	}
	delete(q.offers, o.place())
	q.touchLocked()
	return false
}

func (m *member) listsClaimantLocked(o *offer) bool {
	return slices.ContainsFunc(m.sessions, func(session int64) bool { return o.word.claimantWord(session) == o.claimant })
}

// findClaimant opens an offer again, counted, if its claimant has gone. The list must
// be later than the claim by a grace, since the claimant may have only just joined.
func (q *queue) findClaimant(ctx context.Context, o *offer) error {
	m, r := q.member, q.member.receiver
	claimant, _, err := m.control.offset(ctx, q.claimantSlot(o.place()), r.name)
	if err != nil {
		return err
	}
	r.mu.Lock()
	if claimant != o.claimant || o.missed.IsZero() {
		o.claimant, o.missed = claimant, time.Now()
	}
	listed, claimed := m.listsClaimantLocked(o), o.word
	gone := !listed && m.listedAt.Sub(o.missed) > lockGrace
	if listed {
		o.missed = time.Time{}
	} else {
		o.lookAt = time.Now().Add(2 * tick)
		wait.Notify(m.changed)
	}
	r.mu.Unlock()
	if !gone {
		return nil
	}
	// One that left in good order may have answered since the slot was read.
	word, err := m.control.readOffer(ctx, q.queueID, r.name, o.place())
	if slot := q.offerSlot(o.place()); err == nil && word == claimed {
		word = word.with(offerOpen, word.deliveries()+1)
		if err = m.control.unlock(ctx, r.members, claimantOf(claimant), slot); err == nil {
			err = m.control.storeOffset(ctx, slot, r.name, int64(word))
		}
	}
	if err == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		q.learnLocked(o, word)
	}
	return err
}

// withdrawOffers takes back the open offers of a queue that is being given up, and
// reports whether others are left.
func (q *queue) withdrawOffers(ctx context.Context) (left bool, err error) {
	m, r := q.member, q.member.receiver
	m.offerMu.Lock()
	defer m.offerMu.Unlock()
	list := func() []*offer {
		r.mu.Lock()
		defer r.mu.Unlock()
		return q.pulledOffersLocked(func(*offer) bool { return true })
	}
	// A holder of its own keeps this member's claims out too.
	err = m.changeOffers(ctx, q.queueID, placesOf(list()), newID(), func(place int, word offerWord) error {
		return m.control.storeOffset(ctx, q.offerSlot(place), r.name, int64(word.with(offerWithdrawn, word.deliveries())))
	})
	if err == nil {
		err = q.lookAt(ctx, list())
	}
	return len(list()) > 0, err
}
