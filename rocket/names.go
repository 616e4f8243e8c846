package rocket

import (
	"fmt"
	"slices"
	"strings"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	// maxNamespace leaves room for a name within a group's 120 characters.
	maxNamespace = 120 - 1 - driver.MaxNameLength

	templateTopic = "TBW102"
	selfTestTopic = "SELF_TEST_TOPIC"   // on every broker
	selfTestGroup = "SELF_TEST_C_GROUP" // likewise
	strandedTopic = "TRANS_CHECK_MAX_TIME_TOPIC"
)

var systemTopics = []string{
	templateTopic, strandedTopic, "SCHEDULE_TOPIC_XXXX", "BenchmarkTest",
	selfTestTopic, "OFFSET_MOVED_EVENT", "CHECKPOINT_TOPIC",
}

// namespace turns mq's names into the broker's. It is the prefix that they get:
// empty, or a name and "%" as in the stock client.
type namespace string

func parseNamespace(name string) (namespace, error) {
	if name == "" {
		return "", nil
	}
	if len(name) > maxNamespace || strings.Contains(name, ".") || driver.CheckName("namespace", name) != nil {
		return "", fmt.Errorf("%w: URL key namespace must be at most %d of A-Z a-z 0-9 _ -", driver.ErrInvalid, maxNamespace)
	}
	return namespace(name + "%"), nil
}

// group spells a dot, which RocketMQ forbids, as a bar, which mq does.
func (n namespace) group(name string) string {
	return string(n) + strings.ReplaceAll(name, ".", "|")
}

// topic is like group, but steps around the broker's own topics.
func (n namespace) topic(name string) string {
	name = n.group(name)
	if slices.Contains(systemTopics, name) || strings.HasPrefix(strings.ToLower(name), "rmq_sys_") {
		return "%" + name
	}
	return name
}

// plain undoes group and topic. It fails for a name from another namespace.
func (n namespace) plain(name string) (string, bool) {
	name, ours := strings.CutPrefix(strings.TrimPrefix(name, "%"), string(n))
	return strings.ReplaceAll(name, "|", "."), ours && !strings.Contains(name, "%")
}

// storedIn names the topic that holds what is published to an address.
func (c *conn) storedIn(to driver.Address) string {
	return driverkit.GroupTopic(to, c.cfg.TraitsOf(to.Topic).OneGroup)
}

// membersOf names the group under which members are listed and queues locked.
// RocketMQ keeps one list for a group, whatever its topics.
func membersOf(group driver.Address) string {
	return driver.Derive("members", group.Topic, group.Group)
}

// listenersOf names the group under which private receivers pull a topic.
func listenersOf(topic string) string { return driver.Derive("broadcast", topic) }

// sweepersOf names the group under which a producer group reads strandedTopic.
func sweepersOf(producerGroup string) string { return driver.Derive("stranded", producerGroup) }
