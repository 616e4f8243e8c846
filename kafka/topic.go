package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	// escapedSuffix ends a name that Kafka would not take as it was. It holds "a.b" and
	// "a_b" to be the same, and whichever comes second is escaped.
	escapedSuffix = driver.Marker + "_escaped"

	safeReplicas = 3
	// copyLimit lets mq's own topics take a plain client's record that was compressed.
	copyLimit = 8 << 20
)

var (
	reservedNames = []string{".", "..", "__consumer_offsets", "__transaction_state", "__share_group_state", "__cluster_metadata"}

	escaper   = strings.NewReplacer("-", "--", ".", "-d", "_", "-u")
	unescaper = strings.NewReplacer("--", "-", "-d", ".", "-u", "_")
)

// topic is a Kafka topic as the cluster last described it.
type topic struct {
	name    string // Kafka's
	id      [16]byte
	leaders []int32 // by partition; -1 for none
	rungs   int     // how many partitions, from the first, are those of the delay ladder
	// trimmed says that it has no retention, and that its one group deletes what is finished.
	trimmed bool
}

// width is the number of partitions that messages are delivered from.
func (t *topic) width() int { return len(t.leaders) - t.rungs }

// topicSpec is a topic that mq needs.
type topicSpec struct {
	name       string // mq's
	partitions int
	rungs      int
	trimmed    bool
	configs    map[string]string
}

// specOf describes a topic that the core names.
func (c *conn) specOf(name string) topicSpec {
	switch traits := c.cfg.TraitsOf(name); {
	case traits.DeadLetters:
		return ownSpec(name, 1, 0, c.batchLimit)
	case traits.OneGroup:
		return ownSpec(name, c.partitions, len(ladder), c.batchLimit)
	case traits.NoGroups:
		return topicSpec{name: name, partitions: c.partitions, configs: map[string]string{
			"cleanup.policy": "delete", "retention.ms": "600000", "segment.ms": "600000",
		}}
	default:
		return topicSpec{name: name, partitions: c.partitions}
	}
}

// ownSpec describes a topic of one group, which keeps each message until it is finished.
// Its messages are copies from a topic with the given limit.
func ownSpec(name string, width, rungs, batchLimit int) topicSpec {
	return topicSpec{name: name, partitions: rungs + width, rungs: rungs, trimmed: true, configs: map[string]string{
		"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1",
		"max.message.bytes": strconv.Itoa(max(copyLimit, batchLimit+64<<10)),
	}}
}

// spellings lists the names that a topic may have in Kafka, in the order of creation.
func (c *conn) spellings(name string) []string {
	switch native, escaped := c.topicAliases.Native(name), escaper.Replace(name)+escapedSuffix; {
	case native != name || !strings.ContainsAny(name, "._"):
		return []string{native}
	case slices.Contains(reservedNames, name):
		return []string{escaped}
	default:
		return []string{name, escaped}
	}
}

// nameOf undoes spellings.
func (c *conn) nameOf(native string) (string, bool) {
	if escaped, ok := strings.CutSuffix(native, escapedSuffix); ok {
		return unescaper.Replace(escaped), true
	}
	return c.topicAliases.Alias(native)
}

// findTopic creates nothing. A topic that does not exist is [driver.ErrNotFound].
func (c *conn) findTopic(ctx context.Context, spec topicSpec) (*topic, error) {
	return describeTopic(ctx, c.client, topic{rungs: spec.rungs, trimmed: spec.trimmed}, c.spellings(spec.name)...)
}

// describeTopic fills in t from the last of the names that exists.
func describeTopic(ctx context.Context, client *kgo.Client, t topic, names ...string) (*topic, error) {
	ask := kmsg.NewPtrMetadataRequest()
	for _, name := range names {
		ask.Topics = append(ask.Topics, kmsg.MetadataRequestTopic{Topic: &name})
	}
	answer, err := ask.RequestWith(ctx, client)
	if err != nil {
		return nil, classify(err, "look up topic "+names[0])
	}
	for _, name := range slices.Backward(names) {
		for _, found := range answer.Topics {
			if found.Topic == nil || *found.Topic != name {
				continue
			}
			if err = kerr.ErrorForCode(found.ErrorCode); err != nil {
				break
			}
			t.name, t.id, t.leaders = name, found.TopicID, make([]int32, len(found.Partitions))
			for _, p := range found.Partitions {
				t.leaders[p.Partition] = p.Leader
			}
			if t.width() < 1 {
				return nil, fmt.Errorf("%w: topic %s needs more than %d partitions", driver.ErrInvalid, name, t.rungs)
			}
			return &t, nil
		}
	}
	if err == nil || errors.Is(err, kerr.UnknownTopicOrPartition) {
		return nil, fmt.Errorf("%w: topic %s", driver.ErrNotFound, names[0])
	}
	return nil, classify(err, "look up topic "+names[0])
}

func (c *conn) ensureTopic(ctx context.Context, spec topicSpec) (*topic, error) {
	t, err := c.findTopic(ctx, spec)
	if !errors.Is(err, driver.ErrNotFound) {
		return t, err
	}
	for _, name := range c.spellings(spec.name) {
		if err = c.createTopic(ctx, name, spec); !errors.Is(err, kerr.InvalidTopicException) {
			break
		}
	}
	if err != nil && !errors.Is(err, kerr.TopicAlreadyExists) {
		return nil, classify(err, "create topic "+spec.name)
	}
	return c.awaitTopic(ctx, spec, true)
}

// awaitTopic waits for a broker to hear from the controller that a topic has come or gone.
func (c *conn) awaitTopic(ctx context.Context, spec topicSpec, exists bool) (*topic, error) {
	for try, began := 1, time.Now(); time.Since(began) < c.cfg.WriteTimeout; try++ {
		t, err := c.findTopic(ctx, spec)
		if missing := errors.Is(err, driver.ErrNotFound); err != nil && !missing {
			return nil, err
		} else if missing != exists {
			return t, nil
		}
		_ = driverkit.Sleep(ctx, electionBackoff.After(try))
	}
	return nil, fmt.Errorf("%w: the brokers have not heard of the change to topic %s", driver.ErrUnavailable, spec.name)
}

// createTopic lets the controller say how many replicas there can be, since it also
// counts the brokers that are down.
func (c *conn) createTopic(ctx context.Context, name string, spec topicSpec) error {
	for replicas := cmp.Or(c.replicas, safeReplicas); ; replicas-- {
		t := kmsg.CreateTopicsRequestTopic{Topic: name, NumPartitions: int32(spec.partitions), ReplicationFactor: int16(replicas)}
		for setting, value := range spec.configs {
			t.Configs = append(t.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: setting, Value: &value})
		}
		if replicas >= safeReplicas {
			t.Configs = append(t.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: "min.insync.replicas", Value: new("2")})
		}
		ask := kmsg.CreateTopicsRequest{Topics: []kmsg.CreateTopicsRequestTopic{t}, TimeoutMillis: c.timeoutMillis()}
		answer, err := ask.RequestWith(ctx, c.client)
		if err == nil && len(answer.Topics) > 0 {
			err = refusal(answer.Topics[0].ErrorCode, answer.Topics[0].ErrorMessage)
		}
		if !errors.Is(err, kerr.InvalidReplicationFactor) || c.replicas > 0 || replicas == 1 {
			return err
		}
	}
}

func (c *conn) timeoutMillis() int32 { return int32(requestTimeout(c.cfg.WriteTimeout).Milliseconds()) }

func (c *conn) deleteTopic(ctx context.Context, spec topicSpec) error {
	t, err := c.findTopic(ctx, spec)
	if err != nil {
		return err
	}
	ask := kmsg.DeleteTopicsRequest{TopicNames: []string{t.name}, Topics: []kmsg.DeleteTopicsRequestTopic{{Topic: &t.name}}, TimeoutMillis: c.timeoutMillis()}
	answer, err := ask.RequestWith(ctx, c.client)
	if err == nil && len(answer.Topics) > 0 {
		err = refusal(answer.Topics[0].ErrorCode, answer.Topics[0].ErrorMessage)
	}
	if err != nil && !errors.Is(err, kerr.UnknownTopicOrPartition) {
		return classify(err, "delete topic "+t.name)
	}
	c.forgetRoutes(t)
	_, err = c.awaitTopic(ctx, spec, false)
	return err
}
