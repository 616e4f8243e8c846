package rocket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// tick paces the storing of offsets, and the tries for a queue that is still held.
	tick = 50 * time.Millisecond
	// balancePeriod covers the changes of membership that nobody announces.
	balancePeriod = time.Second
	// memberHeartbeat is well inside the two minutes for which a heartbeat counts.
	memberHeartbeat = 30 * time.Second
	// lockTrust is how long a lock is relied on, of the lockLife that it lasts.
	lockTrust, lockLife = 45 * time.Second, time.Minute
)

var (
	errLocksLapsed = errors.New("the queue locks could not be renewed")
	errMoved       = errors.New("the broker has a new master")
)

// member is a receiver's worker on one broker. Lists and locks are each broker's
// own, so each broker's queues are divided apart.
type member struct {
	receiver *receiver
	broker   *broker
	// atStart is how many of the topic's queues the broker had when the receiver began.
	atStart int
	// changed asks for the queues to be divided again, dirty for them to be tended
	// within a tick, and urgent at once.
	changed, dirty, urgent chan struct{}
	// offerable asks for a round of offers, and claimable for one of claims.
	offerable, claimable chan struct{}

	// Under the receiver's mutex:
	queues map[queueID]*queue
	pulls  *registration
	former map[queueID]*recollection
	// vacated is a queue of dead letters that is left to the renewer for now.
	vacated queueID
	quiet   bool
	// sessions are those that were listed at listedAt. mixed says that one is of the first
	// release, and sharing that this member is to offer what waits.
	sessions       []int64
	listedAt       time.Time
	mixed, sharing bool
	// offersOpen says that some of its own are, and kept is how many of them are stale.
	offersOpen bool
	kept       int
	// othersOffer has the queues that other members name. They are next searched at searchAt.
	othersOffer       []queueID
	searchAt, foundAt time.Time
	claimSource       driver.Source

	// offerMu is held through a round of offers, and guards the next few fields.
	offerMu                 sync.Mutex
	advert                  *registration
	advertised              []queueID
	advertisedAt, sampledAt time.Time
	sampledAnswers          int64

	control *registration
	// idler is a second entry in the list, which tells the others that this member wants no queues.
	idler *registration
	self  identity
	// peers are the members as last listed. After a reconnect, those of them that are
	// not listed yet are awaited, since each knows more of its queues than the broker.
	peers, awaited map[int64]identity
	awaitedUntil   time.Time
	// suspects are sessions that may hold locks, with when each was first missed.
	suspects map[int64]time.Time
	// departed are those whose queue locks have been freed, with when.
	departed map[int64]time.Time
	// locked has the queues whose locks this session may hold, whatever the replies said.
	locked            map[queueID]bool
	renewed, enquired time.Time
	leaving           bool
	refusals          int
	lapse             *time.Timer
}

func newMember(r *receiver, b *broker, known *route) *member {
	m := &member{
		receiver: r, broker: b, changed: make(chan struct{}, 1), dirty: make(chan struct{}, 1), urgent: make(chan struct{}, 1),
		offerable: make(chan struct{}, 1), claimable: make(chan struct{}, 1),
		queues: map[queueID]*queue{}, suspects: map[int64]time.Time{},
		former: map[queueID]*recollection{}, departed: map[int64]time.Time{},
	}
	if known != nil {
		m.atStart = known.shareOf(b).reads
	}
	return m
}

func (m *member) private() bool { return m.receiver.mode == driver.Private }

func (m *member) Connect(ctx context.Context) (err error) {
	r := m.receiver
	defer func() {
		if m.atStart = 0; err == nil {
			r.joined.Add(1)
			m.broker.down.Store(false)
			return
		}
		m.disconnect()
		for _, t := range r.topics() {
			t.heed(err)
		}
	}()
	if m.control, err = m.broker.register(ctx, r.members, m.changed); err != nil {
		return err
	}
	if err := r.settleOn(ctx, m.control.session); err != nil {
		return err
	}
	pulls := m.control
	if r.client.proxied { // which drops a small reply that meets a large one
		if pulls, err = m.broker.register(ctx, "", nil); err != nil {
			return err
		}
	}
	r.mu.Lock()
	r.lastSource++
	m.pulls, m.claimSource, r.attending[m.broker] = pulls, r.lastSource, m
	for _, q := range m.queues { // a private receiver's, which go on where they were
		q.cancelPullLocked()
		q.pullLocked()
	}
	r.mu.Unlock()
	if !m.private() {
		return explain(m.enrol(ctx), fmt.Sprintf("joining group %q", r.members))
	}
	if _, err := m.control.Call(ctx, hello); err != nil {
		return err
	}
	return m.listen(ctx)
}

func (m *member) Serve(ctx context.Context, quit <-chan struct{}) (err error) {
	var watching sync.WaitGroup
	ctx, stop := context.WithCancelCause(ctx)
	stopSharing := m.startSharing(ctx)
	defer func() {
		stop(nil)
		stopSharing()
		watching.Wait()
		m.receiver.joined.Add(-1)
		if m.disconnect(); !wait.Closed(quit) {
			m.receiver.report(m.broker, err)
		}
	}()
	control, pulls := m.control, m.pulls
	watching.Go(func() {
		select {
		case <-control.Done():
			stop(control.Err())
		case <-pulls.Done():
			stop(pulls.Err())
		case <-ctx.Done():
		}
	})
	m.lapse = time.AfterFunc(lockTrust, func() { stop(errLocksLapsed) })
	defer m.lapse.Stop()

	timer := time.NewTimer(0)
	defer timer.Stop()
	var balanceAt time.Time
	activeAt := time.Now()
	for failures := 0; ; {
		var err error
		if !time.Now().Before(balanceAt) {
			var due time.Duration
			if due, err = m.balance(ctx); due < balancePeriod {
				activeAt = time.Now()
			}
			balanceAt = time.Now().Add(due)
		}
		m.assessQuiet(activeAt)
		busy, tending := m.tend(ctx)
		switch err = errors.Join(err, tending); {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case errors.Is(err, errUnlisted):
			return err
		case control.Broken():
			return cmp.Or(control.Err(), errMoved)
		case err != nil:
			if failures++; driverkit.WorthLogging(failures) {
				m.receiver.client.cfg.Logger.Warn("mq: cannot look after RocketMQ queues; trying again",
					"of", m.receiver.what, "broker", m.broker.name, "error", err)
			}
		default:
			failures = 0
		}
		m.assess(failures, err)
		pause, dirty := time.Until(balanceAt), m.dirty
		if busy || failures > 0 {
			activeAt = time.Now()
		}
		if m.assessQuiet(activeAt) {
			pause = max(pause, untilNext(quietPeriod))
		}
		if busy {
			pause, dirty = min(pause, max(tick, driverkit.ReconnectWait(failures))), nil
		}
		urgent := m.urgent
		if failures > 0 {
			urgent = nil
		}
		timer.Reset(pause)
		select {
		case <-urgent:
		case <-timer.C:
			continue
		case <-dirty:
		case <-m.changed:
			balanceAt = time.Time{}
		case <-quit:
			stopSharing()
			return m.leave(ctx)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		activeAt = time.Now()
	}
}

// disconnect lets go of the member's sockets. The broker then counts it out, so it
// must start nothing more from its queues.
func (m *member) disconnect() {
	r := m.receiver
	r.mu.Lock()
	pulls := m.pulls
	m.pulls, m.vacated = nil, queueID{}
	maps.DeleteFunc(r.attending, func(_ *broker, other *member) bool { return other == m })
	for _, q := range m.queues {
		if m.private() {
			q.timer.Stop()
			q.cancelPullLocked()
		} else {
			q.loseLocked()
		}
	}
	m.endClaimsLocked()
	r.deliverLocked()
	r.mu.Unlock()
	for _, reg := range slices.Compact([]*registration{m.advert, m.idler, pulls, m.control}) {
		reg.release()
	}
	m.control, m.idler, m.advert, m.advertised = nil, nil, nil, nil
}

// listed returns the broker's queues of the group's topics.
func (m *member) listed() [][]queueID {
	var topics [][]queueID
	for _, t := range m.receiver.topics() {
		var queues []queueID
		if route := t.current(m.receiver.routeLife()); route != nil {
			for index := range route.shareOf(m.broker).reads {
				queues = append(queues, queueID{t.name, index})
			}
		}
		topics = append(topics, queues)
	}
	return topics
}

// served returns the queues that the member has taken.
func (m *member) served() []*queue {
	m.receiver.mu.Lock()
	defer m.receiver.mu.Unlock()
	return slices.Collect(maps.Values(m.queues))
}

func (m *member) unserved(queues []queueID) []queueID {
	m.receiver.mu.Lock()
	defer m.receiver.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(queues), func(id queueID) bool { return m.queues[id] != nil })
}

// start serves each queue from where locate says. They begin together, so that on a
// slow broker no queue's messages come long before another's older ones.
func (m *member) start(queues []queueID, locate func(queueID) (resumption, error)) error {
	places := make([]*resumption, len(queues))
	err := driverkit.Each(queues, func(i int, id queueID) error {
		from, err := locate(id)
		if err == nil {
			places[i] = &from
		}
		return err
	})
	m.receiver.mu.Lock()
	defer m.receiver.mu.Unlock()
	for i, from := range places {
		if from != nil {
			m.newQueueLocked(queues[i], *from)
		}
	}
	return err
}

// listen takes every queue for a private receiver, from where it was when the receiver began.
func (m *member) listen(ctx context.Context) error {
	r := m.receiver
	return m.start(m.unserved(slices.Concat(m.listed()...)), func(id queueID) (from resumption, err error) {
		if id.index < m.atStart {
			// Receive waits only so long for a slow broker.
			if from.floor, err = m.control.bound(ctx, remoting.GetMaxOffset, id, r.name); err != nil || time.Since(r.began) < brokerGrace {
				return from, err
			}
		}
		from.floor, err = m.control.offsetSince(ctx, id, r.name, r.began, remoting.GetMaxOffset)
		return from, err
	})
}
