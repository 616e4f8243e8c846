package rocket

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	// maxNamespace leaves room for a name within a group's 120 characters.
	maxNamespace = 120 - 1 - driver.MaxNameLength

	templateTopic  = "TBW102"
	selfTestTopic  = "SELF_TEST_TOPIC"   // on every broker
	selfTestGroup  = "SELF_TEST_C_GROUP" // likewise
	strandedTopic  = "TRANS_CHECK_MAX_TIME_TOPIC"
	heartbeatTopic = "DefaultHeartBeatSyncerTopic" // the proxy's

	// replyTopicSuffix follows the name of a cluster, in the topic for stock clients' replies.
	replyTopicSuffix = "_REPLY_TOPIC"
)

var systemTopics = []string{
	templateTopic, strandedTopic, "SCHEDULE_TOPIC_XXXX", "BenchmarkTest",
	selfTestTopic, "OFFSET_MOVED_EVENT", "CHECKPOINT_TOPIC",
}

// nativeName is what a broker allows a topic, and some a group.
var nativeName = regexp.MustCompile(`^[%|a-zA-Z0-9_-]{1,127}$`)

// namespace turns mq's names into the broker's.
type namespace struct {
	// prefix is empty, or a name and "%" as in the stock client. An alias does not get it.
	prefix         string
	topics, groups driverkit.Aliases
}

func readNamespace(params driver.Params) (n namespace, err error) {
	if name := params.Text("namespace"); name != "" {
		if len(name) > maxNamespace || strings.Contains(name, ".") || driver.CheckName("namespace", name) != nil {
			return n, fmt.Errorf("%w: URL key namespace must be at most %d of A-Z a-z 0-9 _ -", driver.ErrInvalid, maxNamespace)
		}
		n.prefix = name + "%"
	}
	if n.topics, err = driverkit.ReadAliases(params, driverkit.KeyTopics, nativeName.MatchString); err == nil {
		n.groups, err = driverkit.ReadAliases(params, driverkit.KeyGroups, nativeName.MatchString)
	}
	return n, err
}

// spell writes a dot, which RocketMQ forbids, as a bar, which mq does.
func (n namespace) spell(name string) string { return n.prefix + strings.ReplaceAll(name, ".", "|") }

func (n namespace) group(name string) string {
	if native := n.groups.Native(name); native != name {
		return native
	}
	return n.spell(name)
}

// topic steps around the broker's own topics.
func (n namespace) topic(name string) string {
	if native := n.topics.Native(name); native != name {
		return native
	}
	name = n.spell(name)
	if slices.Contains(systemTopics, name) || strings.HasPrefix(strings.ToLower(name), "rmq_sys_") {
		return "%" + name
	}
	return name
}

// plainTopic undoes topic, and plainGroup group. They fail for a name that mq cannot address.
func (n namespace) plainTopic(stored string) (string, bool) {
	return n.plain(stored, n.topics, n.topic)
}

func (n namespace) plainGroup(stored string) (string, bool) {
	return n.plain(stored, n.groups, n.group)
}

func (n namespace) plain(stored string, aliases driverkit.Aliases, store func(string) string) (string, bool) {
	name, _ := aliases.Alias(stored)
	if name == stored {
		name = strings.ReplaceAll(strings.TrimPrefix(strings.TrimPrefix(stored, "%"), n.prefix), "|", ".")
	}
	return name, store(name) == stored && !strings.Contains(name, "%")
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
