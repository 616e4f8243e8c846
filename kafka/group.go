package kafka

import (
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

// group is what Kafka holds for one of mq's groups.
type group struct {
	id string
	// topics are the topic itself and then, unless that has only this group, the retry topic.
	topics []*topic
}

// groupID names the topic too, or groups of one name would rebalance together.
func groupID(address driver.Address) string { return address.Topic + ":" + address.Group }

func retrySpec(address driver.Address, width, batchLimit int) topicSpec {
	return ownSpec(driverkit.GroupTopic(address, false), width, len(ladder), batchLimit)
}

func (c *conn) Declare(ctx context.Context, address driver.Address) error {
	return c.DeclareAt(ctx, address, time.Time{})
}

func (c *conn) DeclareAt(ctx context.Context, address driver.Address, start time.Time) error {
	return c.awaitElections(ctx, func() error {
		_, err := c.declare(ctx, address, openMode, start)
		return err
	})
}

// findGroup creates nothing. A group exists while its retry topic does, which outlasts its offsets.
func (c *conn) findGroup(ctx context.Context, address driver.Address) (*group, error) {
	main, err := c.findTopic(ctx, c.specOf(address.Topic))
	if err != nil {
		return nil, err
	}
	g := &group{id: groupID(address), topics: []*topic{main}}
	if c.cfg.TraitsOf(address.Topic).OneGroup {
		return g, nil
	}
	retries, err := c.findTopic(ctx, retrySpec(address, 0, 0))
	g.topics = append(g.topics, retries)
	return g, err
}

// declare creates what a group lacks, and fixes its mode unless that is open. A new group
// begins at start, unless that is zero.
func (c *conn) declare(ctx context.Context, address driver.Address, mode groupMode, start time.Time) (*group, error) {
	main, err := c.ensureTopic(ctx, c.specOf(address.Topic))
	if err != nil {
		return nil, err
	}
	g := &group{id: groupID(address), topics: []*topic{main}}
	if c.cfg.TraitsOf(address.Topic).OneGroup {
		return g, c.fixMode(ctx, g, mode)
	}
	retries, err := c.findTopic(ctx, retrySpec(address, 0, 0))
	if errors.Is(err, driver.ErrNotFound) {
		retries, err = c.createGroup(ctx, g, address, mode, start)
	}
	if err != nil {
		return nil, err
	}
	if retries.width() < main.width() {
		c.widen(ctx, retries, main.width())
	}
	g.topics = append(g.topics, retries)
	return g, c.fixMode(ctx, g, mode)
}

// createGroup commits a group's first offsets, and then makes its retry topic.
//
// A commit cannot be made conditional, so a slower caller may overwrite a quicker one's. Each
// therefore chooses its offsets before it looks whether the group has any: they are then older
// than every message published after the other returned, and none of those is skipped.
func (c *conn) createGroup(ctx context.Context, g *group, address driver.Address, mode groupMode, start time.Time) (*topic, error) {
	main := g.topics[0]
	offsets, err := c.firstOffsets(ctx, main, address, start)
	if err != nil {
		return nil, err
	}
	stored, err := readCheckpoints(ctx, c.client, g.id, main)
	if err == nil && len(stored) == 0 {
		if _, err = g.commit(ctx, c.client, outsider, checkpointsAt(offsets, mode)); isRebalancing(err) {
			err = nil // another caller has made it, and joined
		}
	}
	limit := 0
	if err == nil {
		limit, err = c.readLimit(ctx, kmsg.ConfigResourceTypeTopic, main.name, "max.message.bytes")
	}
	if err != nil {
		return nil, classify(err, "create group "+g.id)
	}
	return c.ensureTopic(ctx, retrySpec(address, main.width(), limit))
}

func checkpointsAt(offsets map[partitionID]int64, mode groupMode) map[partitionID]checkpoint {
	checkpoints := make(map[partitionID]checkpoint, len(offsets))
	for id, offset := range offsets {
		checkpoints[id] = checkpoint{floor: offset, mode: mode}
	}
	return checkpoints
}

// firstOffsets says where a new group begins: where plain consumers of its name left off,
// or else at start, or else at the end of a topic in use and the beginning of any other.
func (c *conn) firstOffsets(ctx context.Context, main *topic, address driver.Address, start time.Time) (map[partitionID]int64, error) {
	ends, err := listOffsets(ctx, c.client, everywhere(latest, main))
	written := false
	for _, end := range ends {
		written = written || end > 0
	}
	if err != nil || !written {
		return ends, err
	}
	oldest, err := listOffsets(ctx, c.client, everywhere(earliest, main))
	if err != nil {
		return nil, err
	}
	plain, err := readCheckpoints(ctx, c.client, c.groupAliases.Native(address.Group), main)
	switch {
	case err != nil && !errors.Is(err, driver.ErrDenied):
		return nil, err
	case len(plain) > 0:
		for id, left := range plain {
			oldest[id] = left.floor
		}
		return oldest, nil
	case !start.IsZero():
		return c.offsetsAt(ctx, main, start)
	}
	if used, err := c.hasOtherGroup(ctx, main, address); err != nil || used {
		return ends, err
	}
	return oldest, nil
}

func (c *conn) offsetsAt(ctx context.Context, t *topic, at time.Time) (map[partitionID]int64, error) {
	offsets, err := listOffsets(ctx, c.client, everywhere(latest, t))
	if err != nil {
		return nil, err
	}
	found, err := listOffsets(ctx, c.client, everywhere(max(at.UnixMilli(), 0), t))
	for id, offset := range found {
		if offset >= 0 {
			offsets[id] = offset
		}
	}
	return offsets, err
}

// hasOtherGroup counts the groups of plain consumers too, as far as this user may see them.
func (c *conn) hasOtherGroup(ctx context.Context, main *topic, address driver.Address) (bool, error) {
	ids, err := c.listGroups(ctx)
	if err != nil {
		return false, err
	}
	if slices.ContainsFunc(ids, func(id string) bool { return strings.HasPrefix(id, address.Topic+":") && id != groupID(address) }) {
		return true, nil
	}
	for _, id := range ids {
		if topic, name, _ := strings.Cut(id, ":"); legalTopic.MatchString(topic) && legalTopic.MatchString(name) {
			continue // one of mq's
		}
		if stored, err := readCheckpoints(ctx, c.client, id, main); len(stored) > 0 || driver.Retryable(err) {
			return err == nil, err
		}
	}
	return false, nil
}

func (c *conn) listGroups(ctx context.Context) (ids []string, err error) {
	answer, err := kmsg.NewPtrListGroupsRequest().RequestWith(ctx, c.client)
	if err == nil {
		err = kerr.ErrorForCode(answer.ErrorCode)
		for _, g := range answer.Groups {
			ids = append(ids, g.Group)
		}
	}
	return ids, classify(err, "list groups")
}

// fixMode writes a mode into one checkpoint of a group that has neither a mode nor members.
// Members write theirs into all, and the coordinator admits none beside one of another mode.
func (c *conn) fixMode(ctx context.Context, g *group, mode groupMode) error {
	if mode == openMode {
		return nil
	}
	stored, err := readCheckpoints(ctx, c.client, g.id, g.topics...)
	if fixed := modeIn(stored); err != nil || fixed == mode {
		return err
	} else if fixed != openMode {
		return errOtherMode
	}
	for id, one := range stored {
		one.mode = mode
		if _, err = g.commit(ctx, c.client, outsider, map[partitionID]checkpoint{id: one}); !isRebalancing(err) {
			return classify(err, "fix the mode of group "+g.id)
		}
		break
	}
	return nil
}

func modeIn(checkpoints map[partitionID]checkpoint) groupMode {
	for _, c := range checkpoints {
		if c.mode != openMode {
			return c.mode
		}
	}
	return openMode
}

// widen has a retry topic follow its topic, so that a key's messages in both reach the same member.
func (c *conn) widen(ctx context.Context, retries *topic, width int) {
	ask := kmsg.CreatePartitionsRequest{
		Topics:        []kmsg.CreatePartitionsRequestTopic{{Topic: retries.name, Count: int32(retries.rungs + width)}},
		TimeoutMillis: c.timeoutMillis(),
	}
	answer, err := ask.RequestWith(ctx, c.client)
	if err == nil && len(answer.Topics) > 0 {
		err = refusal(answer.Topics[0].ErrorCode, answer.Topics[0].ErrorMessage)
	}
	if err != nil && !errors.Is(err, kerr.InvalidPartitions) { // another member was quicker
		c.cfg.Logger.Warn("mq: could not add partitions to a retry topic", "topic", retries.name, "want", retries.rungs+width, "error", err)
	}
}
