package kafka

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq/driver"
)

func (c *conn) Topics(ctx context.Context) (topics []string, err error) {
	answer, err := kmsg.NewPtrMetadataRequest().RequestWith(ctx, c.client)
	if err != nil {
		return nil, classify(err, "list topics")
	}
	for _, t := range answer.Topics {
		if t.Topic == nil || t.IsInternal {
			continue
		}
		if name, shown := c.nameOf(*t.Topic); shown {
			topics = append(topics, name)
		}
	}
	return topics, nil
}

func (c *conn) Purge(ctx context.Context, address driver.Address) (purged int, err error) {
	b, err := c.backlogOf(ctx, address)
	if err != nil {
		return 0, err
	}
	if err := c.moveOffsets(ctx, b, b.ends); err != nil {
		return 0, err
	}
	floors := map[partitionID]int64{}
	for t, id := range partitionsOf(b.topics) {
		if purged += int(b.count(id, b.ends[id], unfinished)); t.trimmed && b.ends[id] > b.oldest[id] {
			floors[id] = b.ends[id]
		}
	}
	return purged, trim(ctx, c.client, floors)
}

func (c *conn) Seek(ctx context.Context, address driver.Address, to time.Time) error {
	b, err := c.backlogOf(ctx, address)
	if err != nil {
		return err
	}
	offsets, err := c.offsetsAt(ctx, b.topics[0], to)
	if err != nil {
		return err
	}
	return c.moveOffsets(ctx, b, offsets)
}

func (c *conn) moveOffsets(ctx context.Context, b backlog, offsets map[partitionID]int64) error {
	_, err := b.commit(ctx, c.client, outsider, checkpointsAt(offsets, modeIn(b.checkpoints)))
	if isRebalancing(err) {
		return fmt.Errorf("%w: Kafka moves the offsets only of a group without members; stop those of %s first", driver.ErrUnsupported, b.id)
	}
	return classify(err, "move the offsets of group "+b.id)
}

func (c *conn) DeleteGroup(ctx context.Context, address driver.Address) error {
	ask := kmsg.DeleteGroupsRequest{Groups: []string{groupID(address)}}
	answer, err := ask.RequestWith(ctx, c.client)
	if err == nil && len(answer.Groups) > 0 {
		err = kerr.ErrorForCode(answer.Groups[0].ErrorCode)
	}
	existed := err == nil
	if !existed && !errors.Is(err, kerr.GroupIDNotFound) {
		return classify(err, "delete group "+groupID(address))
	}
	if err = c.deleteTopic(ctx, retrySpec(address, 0, 0)); existed && errors.Is(err, driver.ErrNotFound) {
		return nil
	}
	return err
}

func (c *conn) DeleteTopic(ctx context.Context, topic string) error {
	return c.deleteTopic(ctx, c.specOf(topic))
}
