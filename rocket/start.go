package rocket

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

// placement is a queue for which a group has no offset.
type placement struct {
	session *session
	queue   queueID
}

// place stores an offset for each queue that has none.
//
// known says that the group is on record. It may then have its offsets, and its
// own topic, only on brokers that are away.
func (g *group) place(ctx context.Context, r *route, sessions []*session, known bool) error {
	sessions = slices.DeleteFunc(slices.Clone(sessions), func(s *session) bool { return s.replica })
	unplaced, fresh, err := g.unplaced(ctx, r, sessions)
	if err != nil || len(unplaced) == 0 {
		return err
	}
	locate := func(p placement) (int64, error) { return p.session.bound(ctx, remoting.GetMinOffset, p.queue, g.name) }
	if fresh && !known && !g.start.IsZero() {
		if !r.isAllIn(sessions) { // the queues of a broker that is away would start at the oldest
			return fmt.Errorf("%w: a group can start at a time only while all its topic's brokers are up", driver.ErrUnavailable)
		}
		locate = func(p placement) (int64, error) { return g.firstSince(ctx, p.session, p.queue, g.start) }
	} else if fresh && !known && r.isAllIn(sessions) {
		late, err := g.joinsLate(ctx, r, sessions)
		if err != nil {
			return err
		}
		if late {
			locate = func(p placement) (int64, error) { return p.session.bound(ctx, remoting.GetMaxOffset, p.queue, g.name) }
		}
	}
	offsets := make([]int64, len(unplaced))
	if err := driverkit.Each(unplaced, func(i int, p placement) (err error) {
		offsets[i], err = locate(p)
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
	for _, s := range sessions {
		if err == nil && s.version < remoting.Version5 && r.shareOf(s.broker).reads > 0 {
			err = s.storeOffset(ctx, queueID{g.topic.name, deletedSlot}, g.name, 0)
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
	var deleted int64
	if s.version < remoting.Version5 { // it would say 0 for a new group
		groups, err := s.groups(ctx, topic)
		if err == nil && !slices.Contains(groups, g.name) {
			return offsets, nil
		}
		if err != nil && !remoting.Refused(err, remoting.NoPermission) {
			return nil, err
		}
		if deleted, _, err = s.offset(ctx, queueID{topic, deletedSlot}, g.name); err != nil {
			return nil, err
		}
	}
	return offsets, driverkit.Each(offsets, func(index int, _ int64) error {
		offset, stored, err := s.offset(ctx, queueID{topic, index}, g.name)
		if stored && (deleted == 0 || offset > 0) {
			offsets[index] = offset
		}
		return err
	})
}

// joinsLate reports whether the group is certainly new, on a topic that another
// consumes. A wrong yes would lose messages, and a wrong no only replays them.
func (g *group) joinsLate(ctx context.Context, r *route, sessions []*session) (bool, error) {
	if g.topic.Internal || g.client.proxied {
		return false, nil
	}
	// A broker that is killed forgets its latest offsets, but never a topic.
	if declared, err := g.own.exists(ctx); declared || errors.Is(err, errAbsent) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	for _, s := range sessions {
		groups, err := s.groups(ctx, g.topic.name)
		if err != nil && !remoting.Refused(err, remoting.NoPermission) {
			return false, err
		}
		for _, name := range groups {
			if name == g.name || strings.Contains(name, driver.Marker) {
				continue
			}
			// A stock broadcast consumer is listed too, but keeps nothing for anybody.
			offsets, err := (&group{name: name}).offsetsOn(ctx, s, g.topic.name, r.shareOf(s.broker).reads)
			if remoting.Refused(err, remoting.NoPermission) || slices.ContainsFunc(offsets, func(offset int64) bool { return offset >= 0 }) {
				return true, nil
			}
			if err != nil {
				return false, err
			}
		}
	}
	return false, nil
}
