package kafka

import (
	"cmp"
	"context"
	"iter"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// What to ask listOffsets for, in place of a time.
const latest, earliest int64 = -1, -2

const readCommitted = 1

// partitionID names a partition.
type partitionID struct {
	topic string
	index int32
}

func partitionsOf(topics []*topic) iter.Seq2[*topic, partitionID] {
	return func(yield func(*topic, partitionID) bool) {
		for _, t := range topics {
			for index := range t.leaders {
				if !yield(t, partitionID{t.name, int32(index)}) {
					return
				}
			}
		}
	}
}

// everywhere asks the same of each partition of some topics.
func everywhere(millis int64, topics ...*topic) map[partitionID]int64 {
	times := map[partitionID]int64{}
	for _, id := range partitionsOf(topics) {
		times[id] = millis
	}
	return times
}

// listOffsets returns each partition's first offset at or after its time, or -1 if there is none.
func listOffsets(ctx context.Context, client *kgo.Client, times map[partitionID]int64) (map[partitionID]int64, error) {
	offsets := make(map[partitionID]int64, len(times))
	if len(times) == 0 {
		return offsets, nil
	}
	byTopic := map[string][]kmsg.ListOffsetsRequestTopicPartition{}
	for id, millis := range times {
		p := kmsg.NewListOffsetsRequestTopicPartition()
		p.Partition, p.Timestamp = id.index, millis
		byTopic[id.topic] = append(byTopic[id.topic], p)
	}
	ask := kmsg.NewPtrListOffsetsRequest()
	ask.IsolationLevel, ask.TimeoutMillis = readCommitted, 5000
	for name, partitions := range byTopic {
		ask.Topics = append(ask.Topics, kmsg.ListOffsetsRequestTopic{Topic: name, Partitions: partitions})
	}
	answer, err := ask.RequestWith(ctx, client)
	if err != nil {
		return nil, classify(err, "list offsets")
	}
	for _, t := range answer.Topics {
		for _, p := range t.Partitions {
			offsets[partitionID{t.Topic, p.Partition}], err = p.Offset, cmp.Or(err, kerr.ErrorForCode(p.ErrorCode))
		}
	}
	if err == nil && len(offsets) < len(times) {
		err = kerr.LeaderNotAvailable
	}
	return offsets, classify(err, "list offsets")
}

// readCheckpoints leaves out the partitions in which a group has no offset.
func readCheckpoints(ctx context.Context, client *kgo.Client, groupID string, topics ...*topic) (map[partitionID]checkpoint, error) {
	wanted := kmsg.NewOffsetFetchRequestGroup()
	wanted.Group = groupID
	for _, t := range topics {
		all := kmsg.OffsetFetchRequestGroupTopic{Topic: t.name, TopicID: t.id}
		for index := range t.leaders {
			all.Partitions = append(all.Partitions, int32(index))
		}
		wanted.Topics = append(wanted.Topics, all)
	}
	ask := kmsg.OffsetFetchRequest{Groups: []kmsg.OffsetFetchRequestGroup{wanted}}
	answer, err := ask.RequestWith(ctx, client)
	if err != nil {
		return nil, classify(err, "read the offsets of group "+groupID)
	}
	found := map[partitionID]checkpoint{}
	for _, g := range answer.Groups {
		err = cmp.Or(err, kerr.ErrorForCode(g.ErrorCode))
		for _, t := range g.Topics {
			for _, p := range t.Partitions {
				if err = cmp.Or(err, kerr.ErrorForCode(p.ErrorCode)); p.Offset >= 0 {
					found[partitionID{t.Topic, p.Partition}] = decodeCheckpoint(p.Offset, *cmp.Or(p.Metadata, new("")))
				}
			}
		}
	}
	return found, classify(err, "read the offsets of group "+groupID)
}

// membership is what the coordinator knows a member by.
type membership struct {
	id         string
	generation int32
}

// outsider may commit only while the group has no member.
var outsider = membership{generation: -1}

// commit stores checkpoints, and reports whether each fitted. Its error is not classified.
func (g *group) commit(ctx context.Context, client *kgo.Client, as membership, checkpoints map[partitionID]checkpoint) (whole bool, err error) {
	ask := kmsg.NewPtrOffsetCommitRequest()
	ask.Group, ask.MemberID, ask.Generation, whole = g.id, as.id, as.generation, true
	for _, t := range g.topics {
		changed := kmsg.OffsetCommitRequestTopic{Topic: t.name, TopicID: t.id}
		for _, id := range partitionsOf([]*topic{t}) {
			if c, ok := checkpoints[id]; ok {
				metadata, fits := c.encode()
				p := kmsg.NewOffsetCommitRequestTopicPartition()
				p.Partition, p.Offset, p.Metadata, whole = id.index, c.floor, &metadata, whole && fits
				changed.Partitions = append(changed.Partitions, p)
			}
		}
		if len(changed.Partitions) > 0 {
			ask.Topics = append(ask.Topics, changed)
		}
	}
	answer, err := ask.RequestWith(ctx, client)
	if err != nil {
		return false, err
	}
	for _, t := range answer.Topics {
		for _, p := range t.Partitions {
			err = cmp.Or(err, kerr.ErrorForCode(p.ErrorCode))
		}
	}
	return whole, err
}

// isRebalancing reports whether a commit was refused for who made it, or when.
func isRebalancing(err error) bool {
	return isAny(err, kerr.UnknownMemberID, kerr.IllegalGeneration, kerr.RebalanceInProgress)
}

// trim deletes each partition's records before an offset, without waiting for the replicas.
func trim(ctx context.Context, client *kgo.Client, floors map[partitionID]int64) error {
	if len(floors) == 0 {
		return nil
	}
	byTopic := map[string][]kmsg.DeleteRecordsRequestTopicPartition{}
	for id, floor := range floors {
		byTopic[id.topic] = append(byTopic[id.topic], kmsg.DeleteRecordsRequestTopicPartition{Partition: id.index, Offset: floor})
	}
	ask := kmsg.DeleteRecordsRequest{TimeoutMillis: 1}
	for name, partitions := range byTopic {
		ask.Topics = append(ask.Topics, kmsg.DeleteRecordsRequestTopic{Topic: name, Partitions: partitions})
	}
	answer, err := ask.RequestWith(ctx, client)
	if err == nil {
		for _, t := range answer.Topics {
			for _, p := range t.Partitions {
				if p.ErrorCode != kerr.RequestTimedOut.Code {
					err = cmp.Or(err, kerr.ErrorForCode(p.ErrorCode))
				}
			}
		}
	}
	return classify(err, "delete finished records")
}
