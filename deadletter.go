package mq

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/mq/mq/driver"
)

// DeadLetter says where a message failed, and why.
type DeadLetter struct {
	Topic, Group string
	// Error is the last attempt's, cut to 1 KiB.
	Error    string
	Attempts int
}

// These names are stored in brokers, and must never change.
const (
	deadKind  = "dead"
	deadGroup = "readers"

	deadPrefix         = driver.ReservedPrefix + "dead-"
	headerDeadTopic    = deadPrefix + "topic"
	headerDeadGroup    = deadPrefix + "group"
	headerDeadError    = deadPrefix + "error"
	headerDeadAttempts = deadPrefix + "attempts"
	headerDeadAt       = deadPrefix + "at"
)

const maxDeadLetterError = 1 << 10

// DeadLetterTopic names the topic that holds a group's dead letters. Subscribe to
// it under any group: it has one queue, which all its readers share. A message
// that fails there as well stays there.
func DeadLetterTopic(topic, group string) string {
	if isDeadLetterTopic(topic) {
		return topic
	}
	return driver.Derive(deadKind, topic, group)
}

func isDeadLetterTopic(topic string) bool { return driver.KindOf(topic) == deadKind }

func deadLettersOf(queue driver.Address) driver.Address {
	return driver.Address{Topic: DeadLetterTopic(queue.Topic, queue.Group), Group: deadGroup}
}

// queueOf checks the names that a user gave, and returns the queue they stand for.
func queueOf(topic, group string) (driver.Address, error) {
	err := cmp.Or(driver.CheckDerivedName("topic", topic, deadKind), driver.CheckName("group", group))
	if isDeadLetterTopic(topic) {
		group = deadGroup
	}
	return driver.Address{Topic: topic, Group: group}, err
}

// errorText makes an error fit in a header.
func errorText(err error) string {
	text := strings.ToValidUTF8(fmt.Sprint(err), "\uFFFD") // fmt survives a nil pointer
	if len(text) > maxDeadLetterError {
		text = strings.ToValidUTF8(text[:maxDeadLetterError], "")
	}
	return text
}

func deadLetterHeaders(from driver.Address, attempts int, reason string) map[string]string {
	return map[string]string{
		headerDeadTopic:    from.Topic,
		headerDeadGroup:    from.Group,
		headerDeadError:    reason,
		headerDeadAttempts: strconv.Itoa(attempts),
		headerDeadAt:       formatTime(time.Now()),
	}
}

func deadLetterIn(headers map[string]string) *DeadLetter {
	topic, dead := headers[headerDeadTopic]
	if !dead {
		return nil
	}
	attempts, _ := strconv.Atoi(headers[headerDeadAttempts])
	return &DeadLetter{Topic: topic, Group: headers[headerDeadGroup], Error: headers[headerDeadError], Attempts: attempts}
}

func formatTime(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }

// parseTime returns the zero time for anything that formatTime did not write.
func parseTime(text string) time.Time {
	t, _ := time.Parse(time.RFC3339Nano, text)
	return t
}
