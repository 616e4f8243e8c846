package rocket

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// lockGrace is how long a departed session keeps its locks. Its member may come back
	// for its queues, an ordered one needs time to stop, and proxies to share their lists.
	lockGrace = 500 * time.Millisecond
	// reunion is how long a member that has reconnected waits for the others to do so.
	reunion = 3 * time.Second

	idleMark = "idle"
)

var errUnlisted = errors.New("the broker does not list this member")

// identity is one session of one receiver. The receiver's number keeps its share
// of the queues across reconnects. Locks are taken under the session's, so that
// freeing those of a dead session can never take one from its successor.
type identity struct {
	receiver, session int64
	idle              bool
}

// hostname is only for the console to show.
var hostname = sync.OnceValue(func() string {
	host, _ := os.Hostname()
	return strings.ReplaceAll(host, "@", "")
})

func (id identity) String() string {
	text := fmt.Sprintf("%s@%d@%d", hostname(), id.receiver, id.session)
	if id.idle {
		text += "@" + idleMark
	}
	return text
}

// roster returns the latest session of each receiver among the listed clients.
// An older one may stay listed for two minutes after its link fell silent.
func roster(clients []string) map[int64]identity {
	latest := map[int64]identity{}
	for _, client := range clients {
		parts := strings.Split(client, "@")
		if len(parts) < 3 {
			continue
		}
		id := identity{number(parts[1]), number(parts[2]), parts[len(parts)-1] == idleMark}
		if known := latest[id.receiver]; id.session > known.session || id.session == known.session && id.idle {
			latest[id.receiver] = id
		}
	}
	delete(latest, 0)
	return latest
}

// allot returns self's share of one broker's queues. Dealing starts at another
// member for each broker, so that more members than one broker has queues get some.
func allot(topics [][]queueID, broker string, members map[int64]identity, self int64) []queueID {
	active := slices.DeleteFunc(slices.Sorted(maps.Keys(members)), func(id int64) bool { return members[id].idle })
	place := slices.Index(active, self)
	if place < 0 {
		return nil
	}
	rank := 0
	for _, c := range []byte(broker) {
		rank += int(c)
	}
	var share []queueID
	for _, queues := range topics {
		for _, q := range queues {
			if (rank*len(queues)+q.index)%len(active) == place {
				share = append(share, q)
			}
		}
	}
	return share
}

// enrol makes a new session a member of the group.
func (m *member) enrol(ctx context.Context) error {
	r := m.receiver
	m.self, m.locked = identity{receiver: r.id, session: newID() | keepsJournal}, map[queueID]bool{}
	for began := time.Now(); ; {
		_, _, err := m.listMembers(ctx)
		if err == nil {
			break
		}
		if !errors.Is(err, errUnlisted) {
			return err
		}
		// A heartbeat for a missing group can succeed, and the proxy goes on
		// calling a group missing after its broker has come back.
		if missing := m.control.checkRead(ctx, r.topic.name, r.members); missing != nil {
			return missing
		}
		if !r.client.proxied || time.Since(began) > proxyMemory || driverkit.Sleep(ctx, lockGrace) != nil {
			return err
		}
	}
	m.awaited, m.awaitedUntil = maps.Clone(m.peers), time.Now().Add(reunion)
	// Whoever joined last may have died with a lock that it had not yet signed for.
	for _, queues := range m.listed() {
		if len(queues) > 0 {
			slot := queueID{queues[0].topic, joinerSlot}
			if err := m.suspect(ctx, slot); err != nil {
				return err
			}
			if err := m.control.storeOffset(ctx, slot, r.name, m.self.session); err != nil {
				return err
			}
		}
	}
	return nil
}

// suspect notes the sessions that some slots name. It comes before the list
// that will judge them, since a session is listed before it signs anything.
func (m *member) suspect(ctx context.Context, slots ...queueID) error {
	sessions := make([]int64, len(slots))
	err := driverkit.Each(slots, func(i int, slot queueID) (err error) {
		sessions[i], _, err = m.control.offset(ctx, slot, m.receiver.name)
		return err
	})
	for _, session := range sessions {
		if _, noted := m.suspects[session]; session != 0 && !noted {
			m.suspects[session] = time.Now()
		}
	}
	return err
}

// listMembers keeps this member listed, and returns the group's live sessions.
// settling says that it should soon be called again.
func (m *member) listMembers(ctx context.Context) (members map[int64]identity, settling bool, err error) {
	r := m.receiver
	r.mu.Lock()
	idleSince := r.idleSince
	r.mu.Unlock()
	self, began := m.self, time.Now()
	self.idle = !idleSince.IsZero()
	// A receiver that is closing has usually gone before it would need an idler.
	settling = self.idle && time.Since(idleSince) < tick
	if m.idler != nil && (!self.idle || m.idler.Broken()) {
		m.idler.release()
		m.idler = nil
	}
	if m.idler == nil && self.idle && !settling {
		if m.idler, err = m.broker.register(ctx, r.members, nil); err != nil {
			return nil, false, err
		}
	}
	if err = m.control.beat(ctx, m.self.String()); err == nil && m.idler != nil {
		err = m.idler.beat(ctx, self.String())
	}
	if err != nil && !remoting.Refused(err, remoting.SystemError) { // after that, the list tells whether it matters
		return nil, false, err
	}
	clients, err := m.control.clients(ctx, r.members)
	if err != nil {
		return nil, false, err
	}
	if members = roster(clients); members[r.id].session != m.self.session {
		return nil, false, errUnlisted
	}
	members[r.id] = self
	m.noteMembers(members, clients, began)
	return members, settling, nil
}

// freeDeadLocks frees the locks of the sessions that have gone, which would otherwise
// outlive them by a minute. It reports whether some are still within their grace.
func (m *member) freeDeadLocks(ctx context.Context, members map[int64]identity, queues []queueID) (graced bool, err error) {
	r := m.receiver
	live := map[int64]bool{}
	for _, id := range members {
		live[id.session], m.suspects[id.session] = true, time.Time{}
	}
	for session, missed := range m.suspects {
		switch {
		case live[session]:
		case missed.IsZero() || time.Since(missed) < lockGrace:
			if graced = true; missed.IsZero() {
				m.suspects[session] = time.Now()
			}
		default:
			if err := m.control.unlock(ctx, r.members, session, queues...); err != nil {
				return false, err
			}
			m.departed[session] = time.Now()
			if err := m.freeOfferLocks(ctx); err != nil {
				return false, err
			}
			delete(m.suspects, session)
		}
	}
	return graced, nil
}

// balance renews the member's locks, takes the free queues of its share and
// marks those that it must give up. It returns when it is next due.
func (m *member) balance(ctx context.Context) (time.Duration, error) {
	r := m.receiver
	if m.private() {
		m.lapse.Stop()
		return balancePeriod, m.listen(ctx)
	}
	members, settling, err := m.listMembers(ctx)
	if err != nil {
		return balancePeriod, err
	}
	topics := m.listed()
	graced, err := m.freeDeadLocks(ctx, members, slices.Concat(topics...))
	if err != nil {
		return balancePeriod, err
	}
	maps.DeleteFunc(m.awaited, func(receiver int64, _ identity) bool {
		_, listed := members[receiver]
		return listed || time.Now().After(m.awaitedUntil)
	})
	maps.Copy(members, m.awaited)
	m.peers = members
	refused, err := m.takeShare(ctx, allot(topics, m.broker.name, members, r.id))
	if err != nil {
		return balancePeriod, err
	}
	if len(refused) == 0 {
		if m.refusals = 0; settling || graced {
			return tick, nil
		}
		return balancePeriod, nil
	}
	if time.Since(m.enquired) >= lockGrace {
		m.enquired = time.Now()
		for i := range refused {
			refused[i].index += ownerSlots
		}
		err = m.suspect(ctx, refused...)
	}
	m.refusals++
	return tick * time.Duration(min(1+m.refusals/20, 5)), err // a handler may run for long
}

// takeShare locks the queues that are served or wanted, and returns the wanted ones
// that another session still holds.
func (m *member) takeShare(ctx context.Context, wanted []queueID) (refused []queueID, err error) {
	r := m.receiver
	r.mu.Lock()
	wanted = slices.DeleteFunc(wanted, func(id queueID) bool { return id == m.vacated || m.leaving })
	for id, q := range m.queues {
		q.unwanted = !slices.Contains(wanted, id)
	}
	r.mu.Unlock()
	fresh := m.unserved(wanted)
	asked := slices.Clone(fresh)
	for _, q := range m.served() {
		asked = append(asked, q.queueID)
	}
	// A queue that was given up, or asked for in vain, may still be locked in this name.
	stray := slices.DeleteFunc(slices.Collect(maps.Keys(m.locked)), func(id queueID) bool { return slices.Contains(asked, id) })
	if len(fresh)+len(stray) == 0 && time.Since(m.renewed) < balancePeriod/2 {
		return nil, nil
	}
	if err := m.control.unlock(ctx, r.members, m.self.session, stray...); err != nil {
		return nil, err
	}
	clear(m.locked)
	for _, id := range asked {
		m.locked[id] = true
	}
	began := time.Now()
	held, err := m.control.lock(ctx, r.members, m.self.session, asked...)
	if err != nil {
		return nil, err
	}
	m.renewed = began
	m.lapse.Reset(lockTrust - time.Since(began))

	r.mu.Lock()
	for id, q := range m.queues {
		if !held[id] {
			r.client.cfg.Logger.Warn("mq: another member has taken a RocketMQ queue; its unfinished messages will be repeated", q.attributes()...)
			q.loseLocked()
		}
	}
	r.deliverLocked()
	r.mu.Unlock()

	var taken []queueID
	for _, id := range fresh {
		if held[id] {
			taken = append(taken, id)
		} else {
			refused = append(refused, id)
		}
	}
	if err = m.start(taken, func(id queueID) (resumption, error) { return m.resume(ctx, id) }); err == nil && len(taken) > 0 {
		err = m.freeOfferLocks(ctx)
	}
	return refused, err
}
