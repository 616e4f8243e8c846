package nats

import (
	"slices"
	"strings"

	"github.com/mq/mq/driver"
)

// Messages wait in servers under these names, so none may ever change.
const (
	// sideSuffix names the stream that holds what mq adds to a plain client's stream.
	sideSuffix = driver.Marker + "_side"
	// membersSuffix names the consumer that fixes a group's mode and counts its members.
	membersSuffix = driver.Marker + "_members"
	// privateSuffix names a broadcast subscriber's consumer.
	privateSuffix = driver.Marker + "_private"
	// keeperName is the consumer that nobody reads. It keeps interest retention from
	// discarding schedules and locks.
	keeperName = driver.Marker + "_keeper"

	// metaLayout, in its metadata, marks a stream or consumer that mq made.
	metaLayout, layoutVersion = "mq.layout", "1"
	metaMode                  = "mq.mode"

	// internalPrefix starts the subjects that mq adds to a stream.
	internalPrefix = "_MQ."

	// everyGroup stands for a group in the subject of a schedule for the whole topic.
	everyGroup = "~"
)

var (
	escaper   = strings.NewReplacer(".", "=", "*", "+", ">", "^", "/", "|", `\`, "!")
	unescaper = strings.NewReplacer("=", ".", "+", "*", "^", ">", "|", "/", "!", `\`)
)

// escape replaces what the name of a stream or consumer cannot have.
func escape(name string) string { return escaper.Replace(name) }

func isSubject(subject string) bool {
	return !slices.Contains(strings.Split(subject, "."), "") && !strings.ContainsFunc(subject, func(c rune) bool { return c <= ' ' })
}

func isLiteral(subject string) bool { return isSubject(subject) && !strings.ContainsAny(subject, "*>") }

func isConsumerName(name string) bool { return isSubject(name) && escape(name) == name }

// subjectOf returns a topic's own subject. One like "a..b" has to be escaped. So are
// mq's own, or a stream of "orders.>" would take in the dead letters of "orders.new",
// and so is one that lies among the subjects that mq adds to a stream.
func (c *conn) subjectOf(topic string) string {
	subject := c.topics.Native(topic)
	if !isSubject(subject) || strings.HasPrefix(subject, internalPrefix) || c.cfg.TraitsOf(topic).Internal {
		return escape(subject)
	}
	return subject
}

func (c *conn) consumerOf(group string) string { return escape(c.groups.Native(group)) }

// overlap reports whether some subject matches both filters.
func overlap(a, b string) bool {
	first, second := strings.Split(a, "."), strings.Split(b, ".")
	for i := range min(len(first), len(second)) {
		switch x, y := first[i], second[i]; {
		case x == ">" || y == ">":
			return true
		case x != y && x != "*" && y != "*":
			return false
		}
	}
	return len(first) == len(second)
}

// layout names the subjects of a stream that mq made.
type layout struct {
	stream string
	all    string // the subject that every group reads
}

func (l layout) internal(rest string) string { return internalPrefix + l.stream + "." + rest }

func (l layout) subjects() []string {
	if l.all == l.internal("all") {
		return []string{l.internal(">")}
	}
	return []string{l.all, l.internal(">")}
}

func (l layout) groupSubject(consumer string) string { return l.internal("group." + consumer) }
func (l layout) filters(consumer string) []string    { return []string{l.all, l.groupSubject(consumer)} }
func (l layout) kept() string                        { return l.internal("kept.>") }
func (l layout) lock(consumer string) string         { return l.internal("kept.lock." + consumer) }

// schedules is followed by a token that is unique to each, or one would replace another.
func (l layout) schedules(consumer string) string { return l.internal("kept.due." + consumer + ".") }
