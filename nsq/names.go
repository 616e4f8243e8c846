package nsq

import (
	"crypto/rand"
	"strings"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	ephemeral = "#ephemeral"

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
	return driverkit.GroupTopic(to, s.TraitsOf(to.Topic).DeadLetters)
}

// queuesOf returns what a group reads, the real topic first.
func (s *settings) queuesOf(group driver.Address) []queue {
	queues := []queue{{group.Topic, group.Group}}
	if retries := s.topicFor(group); retries != group.Topic {
		queues = append(queues, queue{retries, group.Group})
	}
	return queues
}

// ephemeralName returns a name that nobody else has, for a topic or channel that
// nsqd deletes when its last client leaves.
func ephemeralName(label string) string {
	suffix := driver.Marker + "_" + rand.Text()[:16] + ephemeral
	return label[:min(len(label), driver.MaxNameLength-len(suffix))] + suffix
}

func isEphemeral(name string) bool { return strings.HasSuffix(name, ephemeral) }
