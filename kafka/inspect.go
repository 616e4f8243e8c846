package kafka

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// backlog is what a group has yet to finish.
type backlog struct {
	*group
	checkpoints  map[partitionID]checkpoint
	oldest, ends map[partitionID]int64
}

func (c *conn) backlogOf(ctx context.Context, address driver.Address) (b backlog, err error) {
	err = c.awaitElections(ctx, func() (err error) {
		if b.group, err = c.findGroup(ctx, address); err == nil {
			b.checkpoints, err = readCheckpoints(ctx, c.client, b.id, b.topics...)
		}
		if err == nil {
			b.oldest, err = listOffsets(ctx, c.client, everywhere(earliest, b.topics...))
		}
		if err == nil {
			b.ends, err = listOffsets(ctx, c.client, everywhere(latest, b.topics...))
		}
		return err
	})
	return b, err
}

func (b backlog) count(id partitionID, end int64, matches func(fate) bool) int64 {
	c := b.checkpoints[id]
	return c.count(b.oldest[id], end, matches)
}

func (c *conn) Groups(ctx context.Context, topic string) (groups []string, err error) {
	if _, err := c.findTopic(ctx, c.specOf(topic)); err != nil {
		return nil, err
	}
	ids, err := c.listGroups(ctx)
	if err != nil {
		return nil, err
	}
	for _, id := range ids {
		if name, ok := strings.CutPrefix(id, topic+":"); ok {
			groups = append(groups, name)
		}
	}
	// Kafka forgets a group when its offsets expire, but its retries and dead letters stay.
	topics, err := c.Topics(ctx)
	for _, name := range topics {
		readable, _, _ := strings.Cut(name, driver.Marker)
		group, ok := strings.CutPrefix(readable, topic+".")
		if ok && !slices.Contains(groups, group) && name == retrySpec(driver.Address{Topic: topic, Group: group}, 0, 0).name {
			groups = append(groups, group)
		}
	}
	return groups, err
}

func (c *conn) Stats(ctx context.Context, address driver.Address) (stats driver.Stats, err error) {
	b, err := c.backlogOf(ctx, address)
	if err == nil {
		stats.Members, err = c.countMembers(ctx, b.id)
	}
	if err != nil {
		return stats, err
	}
	// A record that has lain on its rung for as long as the next one takes is due, and only
	// lacks a member to move it.
	waiting, overdueAt := awaitsMember, map[partitionID]int64{}
	if stats.Members == 0 {
		waiting = unfinished
	}
	for t, id := range partitionsOf(b.topics) {
		if int(id.index) < t.rungs-1 && b.count(id, b.ends[id], unfinished) > 0 {
			overdueAt[id] = time.Now().Add(-ladder[id.index+1]).UnixMilli()
		}
	}
	young, err := listOffsets(ctx, c.client, overdueAt)
	if err != nil {
		return stats, err
	}

	for t, id := range partitionsOf(b.topics) {
		all := b.count(id, b.ends[id], unfinished)
		ready := b.count(id, b.ends[id], waiting)
		if int(id.index) < t.rungs {
			if young[id] >= 0 {
				ready = b.count(id, young[id], waiting)
			}
			stats.Delayed += all - ready
		} else {
			stats.InFlight += all - ready
		}
		if ready == 0 {
			continue
		}
		first := cursor{backlog: b, topic: t, partition: id, matches: waiting, maxBytes: 1}
		if err := first.fill(ctx, c); err != nil {
			return stats, err
		}
		if len(first.deliveries) == 0 { // those offsets were transaction markers, or compacted away
			continue
		}
		since := later(time.UnixMilli(first.stored[0]), first.deliveries[0].DueAt)
		if stats.Ready += ready; stats.Oldest.IsZero() || since.Before(stats.Oldest) {
			stats.Oldest = since
		}
	}
	return stats, nil
}

func (c *conn) countMembers(ctx context.Context, id string) (n int64, err error) {
	ask := kmsg.DescribeGroupsRequest{Groups: []string{id}}
	answer, err := ask.RequestWith(ctx, c.client)
	if err == nil {
		for _, g := range answer.Groups {
			if n += int64(len(g.Members)); g.ErrorCode != kerr.GroupIDNotFound.Code {
				err = kerr.ErrorForCode(g.ErrorCode)
			}
		}
	}
	return n, classify(err, "describe group "+id)
}

func (c *conn) Browse(ctx context.Context, address driver.Address, yield func(*driver.Message) bool) error {
	b, err := c.backlogOf(ctx, address)
	if err != nil {
		return err
	}
	var cursors []*cursor
	for t, id := range partitionsOf(b.topics) {
		cursors = append(cursors, &cursor{backlog: b, topic: t, partition: id, matches: unfinished, maxBytes: minFetch})
	}
	for {
		for _, one := range cursors {
			if err := one.fill(ctx, c); err != nil {
				return err
			}
		}
		if cursors = slices.DeleteFunc(cursors, func(one *cursor) bool { return len(one.deliveries) == 0 }); len(cursors) == 0 {
			return nil
		}
		oldest := slices.MinFunc(cursors, func(a, b *cursor) int { return cmp.Compare(a.stored[0], b.stored[0]) })
		if !yield(&oldest.deliveries[0].Message) {
			return nil
		}
		oldest.deliveries, oldest.stored = oldest.deliveries[1:], oldest.stored[1:]
	}
}

// cursor reads those of a partition's backlog whose fate matches.
type cursor struct {
	backlog   backlog
	topic     *topic
	partition partitionID
	matches   func(fate) bool
	maxBytes  int

	next       int64
	budget     fetchBudget
	deliveries []driver.Delivery
	stored     []int64
}

// fill leaves the cursor empty only at its end.
func (cur *cursor) fill(ctx context.Context, c *conn) error {
	known, end := cur.backlog.checkpoints[cur.partition], cur.backlog.ends[cur.partition]
	for len(cur.deliveries) == 0 {
		if cur.next = known.first(max(cur.next, cur.backlog.oldest[cur.partition]), cur.matches); cur.next >= end {
			return nil
		}
		var part *fetchPart
		if err := driverkit.Retry(ctx, 8, func(ctx context.Context) (err error) {
			part, err = cur.fetch(ctx, c)
			return err
		}); err != nil {
			return err
		}
		for i, d := range part.deliveries {
			if offset := int64(d.Receipt.Tag); offset < end && known.first(offset, cur.matches) == offset {
				cur.deliveries, cur.stored = append(cur.deliveries, d), append(cur.stored, part.stored[i])
			}
		}
		cur.next = part.upTo
	}
	return nil
}

func (cur *cursor) fetch(ctx context.Context, c *conn) (*fetchPart, error) {
	id := cur.partition
	part := &fetchPart{topic: cur.topic, index: id.index, from: cur.next, maxBytes: int32(cur.maxBytes)}
	err := cmp.Or(fetchParts(ctx, c.client, cur.topic.leaders[id.index], []*fetchPart{part}, 0, cur.maxBytes, &cur.budget, ""), part.err)
	if errors.Is(err, kerr.OffsetOutOfRange) { // it has been deleted meanwhile
		var oldest map[partitionID]int64
		oldest, err = listOffsets(ctx, c.client, map[partitionID]int64{id: earliest})
		part.upTo = oldest[id]
	}
	if err == nil && part.upTo <= part.from {
		err = kerr.OffsetNotAvailable
	}
	if err != nil {
		if t, err := describeTopic(ctx, c.client, *cur.topic, id.topic); err == nil && t.id == cur.topic.id {
			cur.topic = t
		}
	}
	return part, classify(err, "read "+id.topic)
}
