// Package stored spells out what the library keeps in brokers: the names that it
// derives, its headers and their formats. Messages wait across upgrades, so none of
// this may ever change.
package stored

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"maps"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/mq/mq/driver"
)

// The headers of a dead letter.
const (
	DeadPrefix   = driver.ReservedPrefix + "dead-"
	DeadTopic    = DeadPrefix + "topic"
	DeadGroup    = DeadPrefix + "group"
	DeadError    = DeadPrefix + "error"
	DeadAttempts = DeadPrefix + "attempts"
	DeadAt       = DeadPrefix + "at"
	DeadNonce    = DeadPrefix + "nonce" // tells apart dead letters that are otherwise alike
)

// The headers of a half message.
const (
	TxKey   = driver.ReservedPrefix + "tx-key" // absent when the ID serves
	TxTopic = driver.ReservedPrefix + "tx-topic"
	TxDue   = driver.ReservedPrefix + "tx-due"
	// TxAdopted marks a half that came from the broker's own. Its value is LentKey
	// if the Key is not the user's.
	TxAdopted = driver.ReservedPrefix + "tx-adopted"
	LentKey   = "key"
	// TxHandover marks, among the halves, the decisions of a member that has left.
	TxHandover = driver.ReservedPrefix + "tx-handover"
)

// The headers of a request and its reply.
const (
	RequestID       = driver.ReservedPrefix + "request-id" // on both; unlike a message's ID, unique
	RequestDeadline = driver.ReservedPrefix + "request-deadline"
	RequestFrom     = driver.ReservedPrefix + "request-from" // the label of the requester's receiver
	ReplyError      = driver.ReservedPrefix + "reply-error"
)

// Expires is the time after which a message must not start.
const Expires = driver.ReservedPrefix + "expires"

// Pass marks the copies that one scan has made, so that it knows them if they come
// round again.
const Pass = driver.ReservedPrefix + "pass"

const (
	// ReservedSize is kept free in every message for the headers above.
	ReservedSize = 2 << 10
	maxErrorText = 1 << 10

	deadKind, halvesKind, noticesKind, repliesKind = "dead", "tx", "txnotes", "reply"

	deadGroup = "readers"
)

// Traits is [driver.Config.Traits].
func Traits(topic string) driver.Traits {
	kind := driver.KindOf(topic)
	return driver.Traits{
		Internal: kind != "", DeadLetters: kind == deadKind,
		OneGroup: kind == deadKind || kind == halvesKind, NoGroups: kind == noticesKind || kind == repliesKind,
		Addressed: kind == repliesKind,
	}
}

// IsDeadLetterTopic reports whether topic holds some group's dead letters.
func IsDeadLetterTopic(topic string) bool { return driver.KindOf(topic) == deadKind }

// DeadLetters is where a group's dead letters are. Those that fail again stay there.
func DeadLetters(queue driver.Address) driver.Address {
	if !IsDeadLetterTopic(queue.Topic) {
		queue.Topic = driver.Derive(deadKind, queue.Topic, queue.Group)
	}
	return driver.Address{Topic: queue.Topic, Group: deadGroup}
}

// Halves is where a producer group's undecided messages are.
func Halves(group string) driver.Address {
	return driver.Address{Topic: driver.Derive(halvesKind, group), Group: "producers"}
}

// Notices is where a producer group's members broadcast to one another.
func Notices(group string) driver.Address {
	return driver.Address{Topic: driver.Derive(noticesKind, group), Group: "producers"}
}

// Replies is where all the replies of a topic go. A topic for each client would be
// left behind by every process that dies.
func Replies(topic string) driver.Address {
	return driver.Address{Topic: driver.Derive(repliesKind, topic), Group: "requesters"}
}

// CheckTopic reports whether a user may read topic.
func CheckTopic(topic string) error { return driver.CheckDerivedName("topic", topic, deadKind) }

// Queue checks the names that a user gave, and returns the queue they stand for.
func Queue(topic, group string) (driver.Address, error) {
	err := cmp.Or(CheckTopic(topic), driver.CheckName("group", group))
	if IsDeadLetterTopic(topic) {
		group = deadGroup
	}
	return driver.Address{Topic: topic, Group: group}, err
}

// DeadLetterOf returns the dead letter for a message that failed in a group.
func DeadLetterOf(m driver.Message, from driver.Address, reason string) *driver.Outgoing {
	m.Headers = With(m.Headers, map[string]string{
		DeadTopic: from.Topic, DeadGroup: from.Group, DeadError: reason,
		DeadAttempts: strconv.Itoa(m.Attempts), DeadAt: FormatTime(time.Now()), DeadNonce: NewID()[:8],
	})
	m.Attempts, m.DueAt = 0, time.Time{}
	return &driver.Outgoing{Message: m, To: DeadLetters(from), Salvage: true}
}

// NewID returns 128 random bits in hexadecimal.
func NewID() string {
	var text [32]byte
	for i := 0; i < len(text); i += 16 {
		random := rand.Uint64()
		binary.LittleEndian.PutUint64(text[i:], hexDigits(random))
		binary.LittleEndian.PutUint64(text[i+8:], hexDigits(random>>4))
	}
	return string(text[:])
}

// hexDigits spells the low half of each byte, all eight at once.
func hexDigits(bytes uint64) uint64 {
	const each = 0x0101010101010101
	values := bytes & (15 * each)
	letters := (values + 6*each) >> 4 & each
	return values + '0'*each + letters*('a'-'0'-10)
}

// ErrorText makes an error fit in a header. It runs the user's code.
func ErrorText(err error) string {
	text := strings.ToValidUTF8(fmt.Sprint(err), "\uFFFD") // fmt survives a nil pointer
	if len(text) > maxErrorText {
		text = strings.ToValidUTF8(text[:maxErrorText], "")
	}
	return text
}

// FormatTime writes a time for a header.
func FormatTime(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }

// ParseTime returns the zero time for anything that FormatTime did not write.
func ParseTime(text string) time.Time {
	t, _ := time.Parse(time.RFC3339Nano, text)
	return t
}

// With returns a copy of headers with more added.
func With(headers, more map[string]string) map[string]string {
	all := make(map[string]string, len(headers)+len(more))
	maps.Copy(all, headers)
	maps.Copy(all, more)
	return all
}

// Without returns a copy of headers less those with a prefix, or nil for none.
func Without(headers map[string]string, prefix string) map[string]string {
	var rest map[string]string
	for name, value := range headers {
		if strings.HasPrefix(name, prefix) {
			continue
		}
		if rest == nil {
			rest = make(map[string]string, len(headers))
		}
		rest[name] = value
	}
	return rest
}
