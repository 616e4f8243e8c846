package nsq

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"strings"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	ephemeral = "#ephemeral"

	sweepChannel = "sweep" + driver.Marker + ephemeral

	// sizeQuestionTopic is never created. It tells an operator who finds the
	// refusal in nsqd's log what it was for.
	sizeQuestionTopic = "size-limit" + driver.Marker + ephemeral
)

// queue is a channel of a topic, on whichever node.
type queue struct {
	topic, channel string
}

// topicFor returns the NSQ topic that reaches an address. nsqd cannot publish to
// one channel, so each group has a retry topic, which it reads beside the real
// one. A dead-letter topic has only one group, and so is its own retry topic.
func (s *settings) topicFor(to driver.Address) string {
	traits := s.TraitsOf(to.Topic)
	if traits.NoGroups && to.Group != "" {
		return labelTopic(to)
	}
	return driverkit.GroupTopic(to, traits.DeadLetters)
}

// labelTopic starts like the real topic, so that a grant by prefix covers it.
func labelTopic(to driver.Address) string {
	sum := sha256.Sum256([]byte(to.Topic + "\x00" + to.Group))
	return ephemeralOf(to.Topic, hex.EncodeToString(sum[:8]))
}

// backlogTopic is where a broadcast saves what a topic kept for its first group.
func backlogTopic(topic string) string { return driver.Derive("backlog", topic) }

// queuesOf returns what a group reads, the real topic first.
func (s *settings) queuesOf(group driver.Address) []queue {
	queues := []queue{{group.Topic, group.Group}}
	if retries := s.topicFor(group); retries != group.Topic {
		queues = append(queues, queue{retries, group.Group})
	}
	if s.hasBacklogTopic(group.Topic) {
		queues = append(queues, queue{backlogTopic(group.Topic), group.Group})
	}
	return queues
}

// hasBacklogTopic reports whether an application can broadcast from a topic.
func (s *settings) hasBacklogTopic(topic string) bool {
	traits := s.TraitsOf(topic)
	return !traits.Internal || traits.DeadLetters
}

// ephemeralName returns a name that nobody else has, for a topic or channel that
// nsqd deletes when its last client leaves.
func ephemeralName(label string) string { return ephemeralOf(label, rand.Text()[:16]) }

func ephemeralOf(readable, unique string) string {
	suffix := driver.Marker + "_" + unique + ephemeral
	return readable[:min(len(readable), driver.MaxNameLength-len(suffix))] + suffix
}

func isEphemeral(name string) bool { return strings.HasSuffix(name, ephemeral) }
