package nats

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/mq/mq/driver"
)

func (c *conn) Topics(ctx context.Context) ([]string, error) {
	return call(ctx, c, "list topics", func(ctx context.Context, a api) (topics []string, err error) {
		list := a.js.StreamNames(ctx)
		for stream := range list.Name() {
			if name, shown := c.topics.Alias(unescaper.Replace(strings.TrimSuffix(stream, sideSuffix))); shown {
				topics = append(topics, name)
			}
		}
		return topics, list.Err()
	})
}

func (c *conn) Groups(ctx context.Context, name string) ([]string, error) {
	return call(ctx, c, "list groups", func(ctx context.Context, a api) (groups []string, err error) {
		t, err := a.existingTopic(ctx, name)
		if err != nil {
			return nil, err
		}
		list := t.ownGroups
		if t.plain != nil {
			list = t.plainGroups
		}
		consumers, err := list(ctx)
		for _, consumer := range consumers {
			if group, shown := c.groups.Alias(strings.ReplaceAll(consumer, "=", ".")); shown {
				groups = append(groups, group)
			}
		}
		return groups, err
	})
}

// Stats counts what awaits an answer as ready while there is no member. The server does
// not tell a message that was handed back from one that is held.
func (c *conn) Stats(ctx context.Context, address driver.Address) (driver.Stats, error) {
	return call(ctx, c, "count a group's messages", func(ctx context.Context, a api) (stats driver.Stats, err error) {
		g, err := a.findGroup(ctx, address)
		if err != nil {
			return stats, err
		}
		members, err := g.countMembers(ctx)
		if err != nil {
			return stats, err
		}
		stats.Members = int64(members)
		for _, each := range g.consumers {
			ready, after := int64(each.NumPending), each.Delivered.Stream
			if members > 0 {
				stats.InFlight += int64(each.NumAckPending)
			} else if each.NumAckPending > 0 {
				ready, after = ready+int64(each.NumAckPending), each.AckFloor.Stream
			}
			if stats.Ready += ready; ready == 0 {
				continue
			}
			first, err := a.next(ctx, each.cursorAfter(after))
			if err != nil {
				return stats, err
			}
			if first != nil && (stats.Oldest.IsZero() || first.Time.Before(stats.Oldest)) {
				stats.Oldest = first.Time
			}
		}
		for _, reader := range []string{g.name, everyGroup} {
			n, err := a.countSchedules(ctx, g, reader)
			if stats.Delayed += int64(n); err != nil {
				return stats, err
			}
		}
		return stats, nil
	})
}

func (a api) countSchedules(ctx context.Context, g *group, reader string) (int, error) {
	if g.own == nil {
		return 0, nil
	}
	return a.countSubjects(ctx, g.stream, g.schedules(reader)+"*")
}

// cursor reads a consumer's messages straight from its stream, oldest first.
type cursor struct {
	consumer
	after   uint64
	filters []string
	heads   []*message // the next of each filter, where it has been read
}

func (c consumer) cursorAfter(sequence uint64) *cursor {
	filters := slices.Clone(filtersOf(&c.Config))
	if len(filters) == 0 {
		filters = []string{">"}
	}
	return &cursor{c, max(sequence+1, c.Config.OptStartSeq) - 1, filters, make([]*message, len(filters))}
}

// next returns nil at the end of the stream as it was when it was looked up.
func (a api) next(ctx context.Context, c *cursor) (first *message, err error) {
	for i := len(c.filters) - 1; i >= 0; i-- {
		if c.heads[i] == nil || c.heads[i].Sequence <= c.after {
			if c.heads[i], err = a.getMessage(ctx, c.Stream, fmt.Sprintf(`{"seq":%d,"next_by_subj":%q}`, c.after+1, c.filters[i])); err != nil {
				return nil, err
			}
		}
		if head := c.heads[i]; head == nil || head.Sequence > c.stream.CachedInfo().State.LastSeq {
			c.filters, c.heads = slices.Delete(c.filters, i, i+1), slices.Delete(c.heads, i, i+1)
		} else if first == nil || head.Sequence < first.Sequence {
			first = head
		}
	}
	if first != nil {
		c.after = first.Sequence
	}
	return first, nil
}

// unfinished returns a cursor for what a group has still to finish.
//
// The server does not say which of the delivered messages those are. They are known if the
// stream has no others, and can be passed over if members hold them.
func (a api) unfinished(ctx context.Context, g *group, c consumer) (*cursor, error) {
	if c.NumAckPending == 0 {
		return c.cursorAfter(c.Delivered.Stream), nil
	}
	delivered := c.cursorAfter(c.AckFloor.Stream)
	for stored := 0; stored <= c.NumAckPending; stored++ {
		if a.cfg.TraitsOf(g.topic.name).OneGroup {
			return delivered, nil
		}
		if m, err := a.next(ctx, delivered); err != nil || m == nil || m.Sequence > c.Delivered.Stream {
			return c.cursorAfter(c.AckFloor.Stream), err
		}
	}
	if members, err := g.countMembers(ctx); err != nil || members > 0 {
		return c.cursorAfter(c.Delivered.Stream), err
	}
	return nil, fmt.Errorf("%w: only a member can tell which messages were handed back", driver.ErrUnsupported)
}

func (c *conn) Browse(ctx context.Context, address driver.Address, yield func(*driver.Message) bool) error {
	type view struct {
		*group
		cursors []*cursor
	}
	v, err := call(ctx, c, "read a group's messages", func(ctx context.Context, a api) (v view, err error) {
		if v.group, err = a.findGroup(ctx, address); err != nil {
			return v, err
		}
		for _, each := range v.consumers {
			from, err := a.unfinished(ctx, v.group, each)
			if v.cursors = append(v.cursors, from); err != nil {
				return v, err
			}
		}
		return v, nil
	})
	for err == nil && len(v.cursors) > 0 {
		var found *message
		from := v.cursors[0]
		found, err = call(ctx, c, "read a group's messages", func(ctx context.Context, a api) (*message, error) { return a.next(ctx, from) })
		if found == nil {
			v.cursors = v.cursors[1:]
			continue
		}
		s, m := found.stored(from.Stream), new(driver.Message)
		if v.showsSubject(from.consumer) {
			s.subject = found.Subject
		}
		if err = s.decode(m); err == nil && !yield(m) {
			break
		}
	}
	return err
}
