package nats

import (
	"context"
	"fmt"
	"strings"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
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

// maxReadAhead is how many messages a cursor asks for at once.
const maxReadAhead = 32

// cursor reads a consumer's messages straight from its stream, oldest first.
type cursor struct {
	consumer
	filters []*filterCursor
}

type filterCursor struct {
	filter string
	from   uint64     // the first sequence that has not been read
	width  int        // of the next read; 0 at the end
	ahead  []*message // read, and not returned yet
}

func (c consumer) cursorAfter(sequence uint64) *cursor {
	filters, from := filtersOf(&c.Config), &cursor{consumer: c}
	if len(filters) == 0 {
		filters = []string{">"}
	}
	for _, filter := range filters {
		from.filters = append(from.filters, &filterCursor{filter: filter, from: max(sequence+1, c.Config.OptStartSeq), width: 1})
	}
	return from
}

// next returns nil at the end of the stream as it was when it was looked up.
func (a api) next(ctx context.Context, c *cursor) (*message, error) {
	var first *filterCursor
	for _, f := range c.filters {
		if len(f.ahead) == 0 && f.width > 0 {
			if err := a.readAhead(ctx, c.consumer, f); err != nil {
				return nil, err
			}
		}
		if len(f.ahead) > 0 && (first == nil || f.ahead[0].Sequence < first.ahead[0].Sequence) {
			first = f
		}
	}
	if first == nil {
		return nil, nil
	}
	m := first.ahead[0]
	first.ahead = first.ahead[1:]
	return m, nil
}

// readAhead asks for the next match from several sequences at once, and for more next
// time if they lie close together.
func (a api) readAhead(ctx context.Context, c consumer, f *filterCursor) error {
	found := make([]*message, f.width)
	err := driverkit.Each(found, func(i int, _ *message) (err error) {
		found[i], err = a.getMessage(ctx, c.Stream, fmt.Sprintf(`{"seq":%d,"next_by_subj":%q}`, f.from+uint64(i), f.filter))
		return err
	})
	size := 0
	for _, m := range found {
		if m != nil && m.Sequence >= f.from && m.Sequence <= c.stream.CachedInfo().State.LastSeq {
			f.ahead, f.from, size = append(f.ahead, m), m.Sequence+1, max(size, len(m.Data))
		}
	}
	f.width = min(2*len(f.ahead), maxReadAhead, max(maxPullBytes/(size+1), 1))
	return err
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
	if a.cfg.TraitsOf(g.topic.name).OneGroup {
		return delivered, nil
	}
	for range c.NumAckPending + 1 {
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
