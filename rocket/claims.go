package rocket

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
)

const (
	// staleOffer is how long an offer is left to the others, while its owner has later
	// messages to start.
	staleOffer = time.Second

	advertMark = "offers:"
)

// claim is an offer that this receiver has claimed. The receiver's mutex guards it.
type claim struct {
	member *member
	queueID
	place int
	word  offerWord
	// answer is to be written in the word's place. It is 0 while the message is in the window.
	answer offerWord
	// deliveries is the count for the word, should the message be released.
	deliveries int
}

// advertID is the entry in the list of members that names a session's queues with open offers.
func (g *group) advertID(session identity, queues []queueID) string {
	var names []string
	for _, id := range queues {
		index := id.index
		if id.topic != g.topic.name {
			index = -1 - index
		}
		names = append(names, strconv.Itoa(index))
	}
	return session.String() + "@" + advertMark + strings.Join(names, ",")
}

// advertisedBy returns the queues that sessions other than self name.
func (g *group) advertisedBy(clients []string, self identity) (queues []queueID) {
	for _, client := range clients {
		session, names, found := strings.Cut(client, "@"+advertMark)
		if !found || session == self.String() {
			continue
		}
		for name := range strings.SplitSeq(names, ",") {
			id := queueID{g.topic.name, int(number(name))}
			if id.index < 0 {
				id = queueID{g.own.name, -1 - id.index}
			}
			queues = append(queues, id)
		}
	}
	return queues
}

// tendClaims is a round of the claimant's part. It returns when the next is due, or 0 for never.
func (m *member) tendClaims(ctx context.Context) (due time.Duration, err error) {
	err = concurrently(ctx, m.answerClaims, m.claimOffers)
	r := m.receiver
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(m.othersOffer) > 0 && r.inFlight < r.window {
		due = max(time.Until(m.searchAt), time.Millisecond)
	}
	return due, err
}

// claimOffers fills the window from this member's own offers, and then from the others'.
func (m *member) claimOffers(ctx context.Context) error {
	r := m.receiver
	defer m.keepRoom()
	for _, q := range m.served() {
		r.mu.Lock()
		own := q.pulledOffersLocked(func(o *offer) bool {
			return o.isOpen() && !q.stopped && (len(r.ready) == 0 || time.Since(o.since) > staleOffer)
		})
		r.mu.Unlock()
		tried, err := m.claimAmong(ctx, q.queueID, placesOf(own))
		r.mu.Lock()
		for _, o := range own[:tried] {
			o.since, o.lookAt = time.Now(), time.Time{}
			wait.Notify(m.offerable)
		}
		r.mu.Unlock()
		if err != nil {
			return err
		}
	}
	return m.search(ctx)
}

// keepRoom keeps later messages out of the window where this member's offers are stale.
func (m *member) keepRoom() {
	r, stale := m.receiver, 0
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, q := range m.queues {
		stale += len(q.pulledOffersLocked(func(o *offer) bool { return o.isOpen() && !q.stopped && time.Since(o.since) > staleOffer }))
	}
	r.kept += stale - m.kept
	m.kept = stale
	r.deliverLocked()
}

// search looks through the queues that others have named, less often while it finds nothing.
func (m *member) search(ctx context.Context) error {
	r := m.receiver
	r.mu.Lock()
	queues := slices.Clone(m.othersOffer)
	if len(queues) == 0 || time.Now().Before(m.searchAt) {
		r.mu.Unlock()
		return nil
	}
	r.mu.Unlock()
	rand.Shuffle(len(queues), func(i, j int) { queues[i], queues[j] = queues[j], queues[i] })
	for _, id := range queues {
		if r.room() == 0 {
			break
		}
		found, _, err := m.control.offset(ctx, id.summarySlot(), r.name)
		places, tried := summary(found).places(), 0
		if err == nil {
			tried, err = m.claimAmong(ctx, id, places)
		}
		if err == nil && tried > 0 {
			err = m.control.storeOffset(ctx, id.summarySlot(), r.name, int64(summary(found).next(places[tried:])))
		}
		if err != nil {
			return err
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.inFlight < r.window {
		m.searchAt = time.Now().Add(min(max(time.Since(m.foundAt), offerPeriod), slowestLook/2))
	}
	return nil
}

// room is how many more messages the window takes.
func (r *receiver) room() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return max(r.window-r.inFlight, 0)
}

// claimAmong tries offers in turn until the window is full, and returns how many.
func (m *member) claimAmong(ctx context.Context, id queueID, places []int) (tried int, err error) {
	r := m.receiver
	for tried < len(places) && err == nil {
		r.mu.Lock()
		n := max(min(r.window-r.inFlight, len(places)-tried), 0)
		r.inFlight += n // so that what is claimed can start at once
		r.mu.Unlock()
		if n == 0 {
			break
		}
		unused := n // under the mutex
		err = m.changeOffers(ctx, id, places[tried:][:n], claimantOf(m.self.session), func(place int, word offerWord) error {
			c := &claim{member: m, queueID: id, place: place, word: word.with(offerClaimed, word.deliveries())}
			d, err := c.fetch(ctx)
			r.mu.Lock()
			defer r.mu.Unlock()
			r.lastClaim++
			receipt := driver.Receipt{Source: m.claimSource, Tag: r.lastClaim}
			r.claims[receipt] = c
			switch {
			case err != nil, r.closing:
				c.answer = word
			case d == nil: // the owner finds out what became of it
				c.answer = word.with(offerWithdrawn, word.deliveries())
			default:
				unused, m.foundAt, d.Receipt = unused-1, time.Now(), receipt
				r.inbox.Deliver([]driver.Delivery{*d})
				return nil
			}
			wait.Notify(m.claimable)
			return err
		})
		tried += n
		r.mu.Lock()
		r.inFlight -= unused
		r.mu.Unlock()
	}
	return tried, err
}

func concurrently(ctx context.Context, steps ...func(context.Context) error) error {
	return driverkit.Each(steps, func(_ int, step func(context.Context) error) error { return step(ctx) })
}

func (c *claim) write(ctx context.Context) error {
	m := c.member
	words := map[queueID]int64{c.offerSlot(c.place): int64(c.word), c.claimantSlot(c.place): c.word.claimantWord(m.self.session)}
	return eachOf(slices.Collect(maps.Keys(words)), func(slot queueID) error {
		return m.control.storeOffset(ctx, slot, m.receiver.name, words[slot])
	})
}

// read asks again through the proxy, which can drop a reply.
func (c *claim) read(ctx context.Context) (page, error) {
	m, limit := c.member, driverkit.Forever
	if m.receiver.client.proxied {
		limit = laterRecheck
	}
	for ; ; limit *= 2 {
		bounded, cancel := context.WithTimeout(ctx, limit)
		got, err := m.pulls.read(bounded, c.queueID, m.receiver.members, c.word.offset(), 1)
		if cancel(); ctx.Err() != nil || !errors.Is(err, context.DeadlineExceeded) {
			return got, err
		}
	}
}

// fetch writes the claim and reads its message, which is nil if the queue no longer has it.
func (c *claim) fetch(ctx context.Context) (*driver.Delivery, error) {
	r := c.member.receiver
	var got page
	err := concurrently(ctx, c.write, func(ctx context.Context) (err error) {
		got, err = c.read(ctx)
		return err
	})
	if err != nil || len(got.records) == 0 || got.records[0].QueueOffset != c.word.offset() {
		return nil, err
	}
	d, copied := decode(&got.records[0]), r.copyCount(c.topic, &got.records[0])
	d.Redeliveries, c.deliveries = copied+c.word.deliveries(), c.word.deliveries()
	if d.Unreadable == nil || d.Redeliveries < mostWhileUnreadable {
		c.deliveries++
	}
	return &d, nil
}

// settleClaimLocked takes the answer to a delivery that no queue is waiting for.
func (r *receiver) settleClaimLocked(receipt driver.Receipt, state offerState) {
	if c := r.claims[receipt]; c != nil && c.answer == 0 {
		c.answer = c.word.with(state, c.deliveries)
		r.inFlight--
		wait.Notify(c.member.claimable)
	}
}

// answerClaims writes the answers that have come.
func (m *member) answerClaims(ctx context.Context) error {
	r := m.receiver
	var answered []driver.Receipt
	r.mu.Lock()
	for receipt, c := range r.claims {
		if c.member == m && c.answer != 0 {
			answered = append(answered, receipt)
		}
	}
	r.mu.Unlock()
	return eachOf(answered, func(receipt driver.Receipt) error {
		r.mu.Lock()
		c := r.claims[receipt]
		r.mu.Unlock()
		// An owner that took over after a crash may have put another offer there.
		word, err := m.control.readOffer(ctx, c.queueID, r.name, c.place)
		if err == nil && word == c.word {
			err = m.control.storeOffset(ctx, c.offerSlot(c.place), r.name, int64(c.answer))
		}
		if err == nil {
			r.mu.Lock()
			defer r.mu.Unlock()
			delete(r.claims, receipt)
		}
		return err
	})
}

// endClaimsLocked takes the member's unanswered claims out of the window, to be open
// again.
func (m *member) endClaimsLocked() {
	r, lost := m.receiver, map[driver.Source]bool{}
	for receipt, c := range r.claims {
		if c.member == m && c.answer == 0 {
			c.answer, lost[receipt.Source] = c.word.with(offerOpen, c.word.deliveries()), true
			r.inFlight--
		}
	}
	for source := range lost {
		if !r.closing {
			r.inbox.Lost(source)
		}
	}
	r.kept -= m.kept
	m.kept, m.othersOffer = 0, nil
}
