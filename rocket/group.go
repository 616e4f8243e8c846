package rocket

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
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
	// deletedSlot holds 1 while the group is deleted, on 4.9, which gives a blank offset as 0.
	deletedSlot = 10_009
	// ownerSlots, plus a queue's number, holds the last session to take that queue.
	ownerSlots = 20_000

	// setUpWait is how long the set-up lock is waited for, as its holder may have died.
	setUpWait = 3 * time.Second
)

// group is one of mq's groups in the broker's terms.
type group struct {
	client  *conn
	address driver.Address
	// name pulls and has the offsets; members has the list and the locks.
	name, members string
	// own holds the messages for this group alone. It may be the same as topic.
	topic, own *topic
	// expects is nil where any mode will do.
	expects *expectation
	// start, unless zero, is where in its topic the group is to begin if it is new.
	start time.Time
}

// expectation is the mode that a group must have, unless its mode is still open.
type expectation struct {
	mode  driver.Mode
	fixes bool // an open mode becomes this one
}

func (c *conn) groupAt(address driver.Address) *group {
	g := &group{
		client: c, address: address,
		name: c.namespace.group(address.Group), members: c.namespace.group(membersOf(address)),
		topic: c.topicFor(driver.Address{Topic: address.Topic}), own: c.topicFor(address),
	}
	g.own.serve(g.topic)
	return g
}

// listenersAt stands in for a group where a receiver is private.
func (c *conn) listenersAt(topic string) *group {
	t := c.topicFor(driver.Address{Topic: topic})
	g := &group{client: c, address: driver.Address{Topic: topic}, name: c.namespace.group(listenersOf(topic)), topic: t, own: t}
	if t.Addressed {
		g.own = c.topicFor(labelsOf(topic))
		g.own.serve(t)
	}
	return g
}

func (g *group) topics() []*topic { return slices.Compact([]*topic{g.topic, g.own}) }

func (c *conn) Declare(ctx context.Context, address driver.Address) error {
	return c.groupAt(address).declare(ctx, onFirstUse)
}

// declare creates the group's topics and fixes where it starts, and its mode if one is expected.
func (g *group) declare(ctx context.Context, by creation) (err error) {
	defer func() {
		err = explain(err, fmt.Sprintf("setting up group %q, with its members in %q, on topic %q", g.name, g.members, g.topic.name))
	}()
	r, sessions, err := g.open(ctx, g.topic, nil, by)
	if err != nil {
		return err
	}
	holder, slot := newID(), queueID{g.topic.name, modeSlot}
	defer sessions[0].unlockSoon(g.members, holder, slot)
	for began := time.Now(); time.Since(began) < setUpWait; {
		held, err := sessions[0].lock(ctx, g.members, holder, slot)
		if err == nil && !held[slot] {
			err = driverkit.Sleep(ctx, 10*time.Millisecond)
		}
		if err != nil {
			return err
		}
		if held[slot] {
			break
		}
	}
	return g.setUp(ctx, r, sessions, by)
}

// setUp is the part of declare that members do one at a time.
func (g *group) setUp(ctx context.Context, r *route, sessions []*session, by creation) (err error) {
	entry := record{declarations, g.own.name}
	var found holding
	if !g.topic.Internal { // the library's own topics are read from their start
		if found, err = g.client.recall(ctx, entry); err != nil {
			return err
		}
	}
	if err := g.place(ctx, r, sessions, len(found.values) > 0); err != nil {
		return err
	}
	if g.own != g.topic {
		if _, _, err := g.open(ctx, g.own, r, by); err != nil {
			return err
		}
	}
	var recorded modeMark
	for mark, name := range markNames {
		if slices.Contains(found.values, name) {
			recorded = max(recorded, mark)
		}
	}
	mark := recorded
	if g.expects != nil {
		if r.isAllIn(sessions) { // then the brokers know best: an operator may have deleted the group
			mark = 0
		}
		if mark, err = g.fixMode(ctx, sessions, mark); err != nil {
			return err
		}
	}
	if found.lacking || len(found.values) > 0 && mark != recorded {
		return g.client.remember(ctx, entry, markNames[mark])
	}
	return nil
}

// open makes sure that t exists, and that the group can pull it from the brokers that answer.
func (g *group) open(ctx context.Context, t *topic, beside *route, by creation) (*route, []*session, error) {
	r, err := t.ensure(ctx, beside, by)
	if err != nil {
		return nil, nil, err
	}
	sessions, err := reach(ctx, r.brokers(), (*broker).session)
	if err != nil {
		return nil, nil, err
	}
	// A broker that has fallen silent counts as one that is down.
	answered, failures := driverkit.AskAll(ctx, sessions, brokerGrace, func(ctx context.Context, s *session) (*session, error) {
		if r.shareOf(s.broker).reads == 0 {
			return s, nil
		}
		if by == byAdministrator && !s.replica {
			if err := s.createGroups(ctx, t.name, g.name, g.members); err != nil {
				return nil, err
			}
		}
		// The proxy goes on calling a broker missing after it has come back.
		for began := time.Now(); ; {
			err := s.checkRead(ctx, t.name, g.name)
			stale := g.client.proxied && remoting.Refused(err, remoting.NoSuchTopic) && time.Since(began) < proxyMemory
			if !stale || driverkit.Sleep(ctx, doubtedRouteLife) != nil {
				return s, err
			}
		}
	})
	if failures != nil {
		t.heed(failures)
	}
	if len(answered) == 0 && g.client.saysDeleted(failures) { // the name servers still list it
		if _, err := t.create(ctx, r, by); err != nil {
			return nil, nil, err
		}
	}
	if len(answered) == 0 || isDenial(failures) || by == byAdministrator && failures != nil {
		return nil, nil, failures
	}
	return r, answered, nil
}

// modeMark is what modeSlot holds: 0 for an open mode, or 1 more than a [driver.Mode].
type modeMark int64

func markOf(mode driver.Mode) modeMark { return modeMark(mode) + 1 }

// markNames are the values of a group's record.
var markNames = map[modeMark]string{0: "open", markOf(driver.Shared): "shared", markOf(driver.Ordered): "ordered"}

// fixMode checks the mode that is expected against the brokers' marks, or against
// presumed if they have none. It returns the mode that the group has afterwards.
func (g *group) fixMode(ctx context.Context, sessions []*session, presumed modeMark) (modeMark, error) {
	slot, mark := queueID{g.topic.name, modeSlot}, markOf(g.expects.mode)
	var unmarked []*session
	for _, s := range sessions {
		stored, _, err := s.offset(ctx, slot, g.name)
		if err != nil {
			return 0, err
		}
		if stored == 0 {
			unmarked = append(unmarked, s)
		} else if presumed = modeMark(stored); presumed != mark {
			break
		}
	}
	if presumed != 0 && presumed != mark {
		was := map[bool]string{true: "without", false: "with"}[g.expects.mode == driver.Ordered]
		return 0, fmt.Errorf("%w: group %q of topic %q was first subscribed %s ordering, and cannot change",
			driver.ErrInvalid, g.address.Group, g.address.Topic, was)
	}
	if !g.expects.fixes {
		return presumed, nil
	}
	return mark, driverkit.Each(unmarked, func(_ int, s *session) error { return s.storeOffset(ctx, slot, g.name, int64(mark)) })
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
