package rocket

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
)

// noteMembers takes from the list what offers and claims depend on.
func (m *member) noteMembers(members map[int64]identity, clients []string, listedAt time.Time) {
	r := m.receiver
	var sessions []int64
	var mixed, helped bool
	for receiver, id := range members {
		sessions = append(sessions, id.session)
		mixed, helped = mixed || id.session&keepsJournal == 0, helped || receiver != r.id && !id.idle
	}
	// Dead letters are moved under their readers, and undecided transactions are no work to share.
	shares := r.mode == driver.Shared && !r.guest && !r.topic.Internal
	advertised := r.advertisedBy(clients, m.self)
	r.mu.Lock()
	defer r.mu.Unlock()
	was := m.sharing
	m.sessions, m.listedAt, m.mixed, m.sharing = sessions, listedAt, mixed, shares && helped && !mixed
	if m.sharing && !was {
		wait.Notify(m.offerable)
		for _, q := range m.queues {
			q.pullLocked()
		}
	}
	if !shares {
		return
	}
	if slices.ContainsFunc(advertised, func(id queueID) bool { return !slices.Contains(m.othersOffer, id) }) {
		m.searchAt, m.foundAt = time.Time{}, time.Now()
		wait.Notify(m.claimable)
	}
	m.othersOffer = advertised
}

// freeOfferLocks frees those that a session may have died with, in the middle of a claim.
func (m *member) freeOfferLocks(ctx context.Context) error {
	r := m.receiver
	maps.DeleteFunc(m.departed, func(_ int64, at time.Time) bool { return time.Since(at) > lockLife })
	var slots []queueID
	r.mu.Lock()
	for _, q := range m.queues {
		for place := range q.offers {
			slots = append(slots, q.offerSlot(place))
		}
	}
	r.mu.Unlock()
	return eachOf(slices.Collect(maps.Keys(m.departed)), func(session int64) error {
		return m.control.unlock(ctx, r.members, claimantOf(session), slots...)
	})
}

// startSharing tends offers and claims until stop is called, which lets a round finish.
func (m *member) startSharing(ctx context.Context) (stop func()) {
	if m.receiver.mode != driver.Shared {
		return func() {}
	}
	var running sync.WaitGroup
	stopped := make(chan struct{})
	wait.Notify(m.claimable) // for the answers that an outage has held up
	running.Go(func() { m.repeat(ctx, stopped, m.offerable, true, m.tendOffers) })
	running.Go(func() { m.repeat(ctx, stopped, m.claimable, false, m.tendClaims) })
	return sync.OnceFunc(func() {
		close(stopped)
		running.Wait()
	})
}

// repeat runs a step when it is woken and when the step asks for it, until stop is
// closed. A paced step is not woken within an offerPeriod of its last round.
func (m *member) repeat(ctx context.Context, stop, wake <-chan struct{}, paced bool, step func(context.Context) (time.Duration, error)) {
	timer := time.NewTimer(driverkit.Forever)
	defer timer.Stop()
	for failures := 0; ; {
		select {
		case <-wake:
		case <-timer.C:
		case <-stop:
			return
		}
		due, err := step(ctx)
		var rest time.Duration
		if err == nil {
			failures = 0
		} else if failures++; driverkit.WorthLogging(failures) && !errors.Is(err, context.Canceled) && !m.control.Broken() {
			m.receiver.client.cfg.Logger.Warn("mq: cannot share waiting messages with other members; trying again",
				"of", m.receiver.what, "broker", m.broker.name, "error", err)
		}
		switch {
		case err != nil:
			rest, due = driverkit.ReconnectWait(failures), 0
		case due == 0:
			due = driverkit.Forever
		case paced:
			rest = offerPeriod
		}
		if rest > 0 {
			timer.Reset(rest)
			select {
			case <-timer.C:
			case <-stop:
				return
			}
		}
		timer.Reset(due - rest)
	}
}
