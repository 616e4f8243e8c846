package rocket

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/rocket/internal/remoting"
)

// A broker stores a group's offset for any queue number, and locks any. Numbers
// that no topic has hold the group's own facts, within reach of a user who may
// only subscribe, and through the proxy.
const (
	// modeSlot holds 1 more than the group's [driver.Mode]. Its lock guards the group's set-up.
	modeSlot = 10_000
	// joinerSlot holds the last session to join.
	joinerSlot = 10_001
	// ownerSlots, plus a queue's number, holds the last session to take that queue.
	ownerSlots = 20_000

	// setUpPatience is how long the set-up lock is waited for, as its holder may have died.
	setUpPatience = 3 * time.Second
)

// group is one of mq's groups in the broker's terms.
type group struct {
	client  *conn
	address driver.Address
	// name pulls and has the offsets; members has the list and the locks.
	name, members string
	// own holds the messages for this group alone. It may be the same as topic.
	topic, own *topic
}

func (c *conn) groupAt(address driver.Address) *group {
	return &group{
		client: c, address: address,
		name: c.namespace.group(address.Group), members: c.namespace.group(membersOf(address)),
		topic: c.topicFor(driver.Address{Topic: address.Topic}), own: c.topicFor(address),
	}
}

// listenersAt stands in for a group where a receiver is private.
func (c *conn) listenersAt(topic string) *group {
	t := c.topicFor(driver.Address{Topic: topic})
	return &group{client: c, address: driver.Address{Topic: topic}, name: c.namespace.group(listenersOf(topic)), topic: t, own: t}
}

func (g *group) topics() []*topic { return slices.Compact([]*topic{g.topic, g.own}) }

func (c *conn) Declare(ctx context.Context, address driver.Address) error {
	return c.groupAt(address).declare(ctx, onFirstUse, nil)
}

// declare creates the group's topics and fixes where it starts, and its mode if given.
func (g *group) declare(ctx context.Context, by creation, mode *driver.Mode) (err error) {
	defer func() {
		err = explain(err, fmt.Sprintf("setting up group %q, with its members in %q, on topic %q", g.name, g.members, g.topic.name))
	}()
	r, sessions, err := g.open(ctx, g.topic, nil, by)
	if err != nil {
		return err
	}
	holder, slot := newID(), queueID{g.topic.name, modeSlot}
	defer sessions[0].unlockSoon(g.members, holder, slot)
	for began := time.Now(); time.Since(began) < setUpPatience; {
		held, err := sessions[0].lock(ctx, g.members, holder, slot)
		if err == nil && !held[slot] {
			err = backoff.Sleep(ctx, 10*time.Millisecond)
		}
		if err != nil {
			return err
		}
		if held[slot] {
			break
		}
	}
	if err := g.place(ctx, r, sessions); err != nil {
		return err
	}
	if g.own != g.topic {
		if _, _, err := g.open(ctx, g.own, r, by); err != nil {
			return err
		}
	}
	if mode == nil {
		return nil
	}
	return g.fixMode(ctx, sessions, *mode)
}

// open makes sure that t exists, and that the group can pull it from the brokers that answer.
func (g *group) open(ctx context.Context, t *topic, beside *route, by creation) (*route, []*session, error) {
	r, err := t.ensure(ctx, beside, by)
	if err != nil {
		return nil, nil, err
	}
	sessions, err := reach(ctx, r.brokers())
	if err != nil {
		return nil, nil, err
	}
	// A broker that has fallen silent counts as one that is down.
	answered, failures := gather(ctx, sessions, brokerGrace, func(ctx context.Context, s *session) (*session, error) {
		if r.shareOf(s.broker).reads == 0 {
			return s, nil
		}
		if by == byAdministrator {
			if err := s.createGroups(ctx, t.name, g.name, g.members); err != nil {
				return nil, err
			}
		}
		return s, s.checkRead(ctx, t.name, g.name)
	})
	if failures != nil {
		t.heed(failures)
	}
	if len(answered) == 0 || isDenial(failures) || by == byAdministrator && failures != nil {
		return nil, nil, failures
	}
	return r, answered, nil
}

// placement is a queue for which a group has no offset.
type placement struct {
	session *session
	queue   queueID
}

// place stores an offset for each queue that has none.
func (g *group) place(ctx context.Context, r *route, sessions []*session) error {
	unplaced, fresh, err := g.unplaced(ctx, r, sessions)
	if err != nil || len(unplaced) == 0 {
		return err
	}
	bound := remoting.GetMinOffset
	if fresh && len(sessions) == len(r.shares) {
		late, err := g.joinsLate(ctx, sessions)
		if err != nil {
			return err
		}
		if late {
			bound = remoting.GetMaxOffset
		}
	}
	offsets := make([]int64, len(unplaced))
	if err := each(unplaced, func(i int, p placement) (err error) {
		offsets[i], err = p.session.bound(ctx, bound, p.queue, g.name)
		return err
	}); err != nil {
		return err
	}
	// Should another member be at work without the lock, a queue that is still
	// unplaced now shows that its Subscribe had not returned when the ends were read.
	still, _, err := g.unplaced(ctx, r, sessions)
	for i, p := range unplaced {
		if err == nil && slices.Contains(still, p) { // one by one: first stores that overlap drop each other
			err = p.session.storeOffset(ctx, p.queue, g.name, offsets[i])
		}
	}
	return err
}

// unplaced lists the queues that have no offset, and says whether that is all of them.
func (g *group) unplaced(ctx context.Context, r *route, sessions []*session) (unplaced []placement, all bool, err error) {
	all = true
	for _, s := range sessions {
		stored, err := g.offsetsOn(ctx, s, g.topic.name, r.shareOf(s.broker).reads)
		if err != nil {
			return nil, false, err
		}
		for index, offset := range stored {
			if offset < 0 {
				unplaced = append(unplaced, placement{s, queueID{g.topic.name, index}})
			}
			all = all && offset < 0
		}
	}
	return unplaced, all, nil
}

// offsetsOn returns the group's offset in each of a broker's queues, or -1.
func (g *group) offsetsOn(ctx context.Context, s *session, topic string, queues int) ([]int64, error) {
	offsets := slices.Repeat([]int64{-1}, queues)
	if s.version < remoting.Version5 { // it would say 0 for a new group
		groups, err := s.groups(ctx, topic)
		if err == nil && !slices.Contains(groups, g.name) {
			return offsets, nil
		}
		if err != nil && !remoting.Refused(err, remoting.NoPermission) {
			return nil, err
		}
	}
	return offsets, each(offsets, func(index int, _ int64) error {
		offset, stored, err := s.offset(ctx, queueID{topic, index}, g.name)
		if stored {
			offsets[index] = offset
		}
		return err
	})
}

// joinsLate reports whether the group is certainly new, on a topic that another
// consumes. A wrong yes would lose messages, and a wrong no only replays them.
func (g *group) joinsLate(ctx context.Context, sessions []*session) (bool, error) {
	if g.topic.kind != "" || g.client.proxied {
		return false, nil
	}
	// A broker that is killed forgets its latest offsets, but never a topic.
	if declared, err := g.own.find(ctx); declared != nil || err != nil {
		return false, err
	}
	for _, s := range sessions {
		groups, err := s.groups(ctx, g.topic.name)
		if err != nil && !remoting.Refused(err, remoting.NoPermission) {
			return false, err
		}
		if slices.ContainsFunc(groups, func(name string) bool { return name != g.name && !strings.Contains(name, driver.Marker) }) {
			return true, nil
		}
	}
	return false, nil
}

func (g *group) fixMode(ctx context.Context, sessions []*session, mode driver.Mode) error {
	slot, mark := queueID{g.topic.name, modeSlot}, int64(mode)+1
	var unmarked []*session
	for _, s := range sessions {
		stored, _, err := s.offset(ctx, slot, g.name)
		switch {
		case err != nil:
			return err
		case stored == 0:
			unmarked = append(unmarked, s)
		case stored != mark:
			was := map[bool]string{true: "without", false: "with"}[mode == driver.Ordered]
			return fmt.Errorf("%w: group %q of topic %q was first subscribed %s ordering, and cannot change",
				driver.ErrInvalid, g.address.Group, g.address.Topic, was)
		}
	}
	return each(unmarked, func(_ int, s *session) error { return s.storeOffset(ctx, slot, g.name, mark) })
}

var lastID atomic.Int64

// newID returns a number that no other client has, and that is greater than any
// that this process has had before.
func newID() int64 {
	for {
		last := lastID.Load()
		id := max(time.Now().UnixMilli(), last>>20+1)<<20 | rand.Int64N(1<<20)
		if lastID.CompareAndSwap(last, id) {
			return id
		}
	}
}
