package rocket

import (
	"context"
	"fmt"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rocket/internal/remoting"
)

func (c *conn) DeclareAt(ctx context.Context, address driver.Address, start time.Time) error {
	g := c.groupAt(address)
	g.start = start
	return g.declare(ctx, onFirstUse)
}

// Seek leaves the group's own topic as it is, since a retry that waits there may be of a
// message that will not come again.
func (c *conn) Seek(ctx context.Context, address driver.Address, to time.Time) error {
	g := c.groupAt(address)
	queues, err := g.queues(ctx)
	if err != nil {
		return err
	}
	for _, q := range queues { // one by one: first stores that overlap drop each other
		if q.topic != g.topic.name {
			continue
		}
		offset, err := g.firstSince(ctx, q.session, q.queueID, to)
		if err == nil {
			err = g.moveTo(ctx, q, offset)
		}
		if err != nil {
			return explain(err, fmt.Sprintf("moving group %q in topic %q", g.name, q.topic))
		}
	}
	return nil
}

// firstSince returns the offset of the first message stored at or after a time, or the
// end of the queue. The broker's own search needs a grant that a subscriber lacks, and on
// 4.9 it finds the nearest message, which may be an earlier one or one of several.
func (g *group) firstSince(ctx context.Context, s *session, q queueID, since time.Time) (int64, error) {
	bounds, err := g.look(ctx, s, q, 0, 1)
	low, high := bounds.first, bounds.end
	for err == nil && low < high {
		middle := low + (high-low)/2
		var got page
		if got, err = g.look(ctx, s, q, middle, 1); len(got.records) > 0 && got.records[0].Stored < since.UnixMilli() {
			low = middle + 1
		} else if got.first > middle { // the broker has deleted it meanwhile
			low = got.first
		} else {
			high = middle
		}
	}
	return low, err
}

// moveTo has a group with no members go on from an offset, with nothing after it finished.
func (g *group) moveTo(ctx context.Context, q groupQueue, offset int64) error {
	if q.replica {
		return q.broker.errMasterless()
	}
	// The broker stores no offset while it lacks the group, or has a reset to tell a pull of.
	if _, err := q.read(ctx, q.queueID, g.name, offset, 1); err != nil {
		return err
	}
	j, err := openJournal(ctx, q.session, q.queueID, g.name)
	if err == nil {
		_, err = j.save(ctx, q.session, checkpoint{floor: offset}, unsure)
	}
	return err
}

// Purge moves the group to the end of each of its queues.
func (c *conn) Purge(ctx context.Context, address driver.Address) (purged int, err error) {
	g := c.groupAt(address)
	queues, backlogs, err := g.backlogs(ctx)
	if err != nil {
		return 0, err
	}
	doing := fmt.Sprintf("purging group %q", g.name)
	members, err := g.countMembers(ctx, sessionsOf(queues))
	if err != nil {
		return 0, explain(err, doing)
	}
	for i, q := range queues {
		b := &backlogs[i]
		n := b.unfinished(b.first, b.end)
		switch {
		case n == 0:
		case members > 0:
			err = g.resetTo(ctx, q, b.end)
		default:
			err = g.moveTo(ctx, q, b.end)
		}
		if err != nil {
			return purged, explain(err, doing)
		}
		purged += int(n)
	}
	return purged, nil
}

// resetTo moves a group under its members, as an operator's reset does. RocketMQ 5 keeps
// that until a member's pull has heard of it; on 4.9 members look before each write.
func (g *group) resetTo(ctx context.Context, q groupQueue, offset int64) error {
	if q.replica {
		return q.broker.errMasterless()
	}
	if q.version < remoting.Version5 {
		return q.storeOffset(ctx, q.queueID, g.name, offset)
	}
	_, err := q.ask(ctx, remoting.ResetOffset, remoting.Text("topic", q.topic), remoting.Text("group", g.name),
		remoting.Number("queueId", q.index), remoting.Number("offset", offset), remoting.Text("timestamp", "-1"), remoting.Text("isForce", "true"))
	if remoting.Refused(err, remoting.NoPermission) || remoting.Refused(err, remoting.NotSupported) || remoting.Refused(err, remoting.NotOnline) {
		return fmt.Errorf("%w: group %q has members, and the broker will not reset it for this client; stop them first: %w", driver.ErrUnsupported, g.name, err)
	}
	return err
}
