// Package remoting speaks RocketMQ's remoting protocol: its frames, its stored
// records, and a connection that carries many requests at once.
package remoting

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// Code says what a request asks for.
type Code int

// The requests that this client sends or receives.
const (
	Pull             Code = 11
	QueryMessages    Code = 12
	QueryOffset      Code = 14
	StoreOffset      Code = 15
	CreateTopic      Code = 17
	ListTopics       Code = 21
	GetBrokerConfig  Code = 26
	GetRuntimeInfo   Code = 28
	SearchOffset     Code = 29
	GetMaxOffset     Code = 30
	GetMinOffset     Code = 31
	Heartbeat        Code = 34
	Unregister       Code = 35
	EndTransaction   Code = 37
	ListMembers      Code = 38
	CheckTransaction Code = 39
	MembersChanged   Code = 40
	LockQueues       Code = 41
	UnlockQueues     Code = 42
	GetTimerMetrics  Code = 61
	PutValue         Code = 100
	GetValue         Code = 101
	DeleteValue      Code = 102
	GetRoute         Code = 105
	GetCluster       Code = 106
	CreateGroup      Code = 200
	GetTopicStats    Code = 202
	ListConnections  Code = 203
	DeleteGroup      Code = 207
	DeleteTopic      Code = 215
	DeleteRoute      Code = 216
	ListValues       Code = 219
	ResetOffset      Code = 222
	ListGroups       Code = 300
	Send             Code = 310
	SendBatch        Code = 320
	SendReply        Code = 325
	GetTopicConfig   Code = 351
	CreateACL        Code = 3006
	GetACL           Code = 3009
)

// Status says how a request went.
type Status int

// The statuses that this client tells apart.
const (
	OK                  Status = 0
	SystemError         Status = 1
	SystemBusy          Status = 2
	NotSupported        Status = 3
	FlushTimeout        Status = 10
	NoReplica           Status = 11
	ReplicaTimeout      Status = 12
	MessageIllegal      Status = 13
	ServiceNotAvailable Status = 14
	VersionNotSupported Status = 15
	NoPermission        Status = 16
	NoSuchTopic         Status = 17
	PullEmpty           Status = 19
	PullAgain           Status = 20
	PullMoved           Status = 21
	NoSuchOffset        Status = 22
	NotFound            Status = NoSuchOffset // in a name server's store
	NoSuchGroup         Status = 26
	InvalidParameter    Status = 29
	NotOnline           Status = 206
	GoAway              Status = 1500
)

// ErrMalformed means that a server sent something that is not the protocol.
var ErrMalformed = errors.New("malformed data from the server")

// Field is one named value in a command's header.
type Field struct {
	Name, Value string
}

// Text returns a field. An empty one is not sent.
func Text(name, value string) Field { return Field{name, value} }

// Number returns a field that holds n in decimal.
func Number[N ~int | ~int32 | ~int64](name string, n N) Field {
	return Field{name, strconv.FormatInt(int64(n), 10)}
}

// Request is a command on its way to a server.
type Request struct {
	Code   Code
	Fields []Field
	Body   []byte
	// Hold is how long the server may keep the request by design, as in a long poll.
	Hold time.Duration
}

// Command is a frame from a server: a reply, or a request of its own.
type Command struct {
	// Code is a [Status] in a reply, and a [Code] in a request.
	Code    int
	Version Version
	Remark  string
	Fields  []Field
	Body    []byte

	opaque, flag int32
	borrowed     bool // Body lies in its connection's buffer
}

// Status reads the code of a reply. The older ACL, that of plain_acl.yml, denies
// a request by throwing, which the broker reports like any other exception.
func (c *Command) Status() Status {
	if Status(c.Code) == SystemError && strings.HasPrefix(c.Remark, "org.apache.rocketmq.acl.common.AclException") {
		return NoPermission
	}
	return Status(c.Code)
}

// Text returns the value of a field, or "".
func (c *Command) Text(name string) string {
	for _, f := range c.Fields {
		if f.Name == name {
			return f.Value
		}
	}
	return ""
}

// Offset returns a field that must hold a position in a queue or a log.
func (c *Command) Offset(name string) (int64, error) {
	n, err := strconv.ParseInt(c.Text(name), 10, 64)
	if err != nil {
		return 0, fmt.Errorf("%w: no number in field %s", ErrMalformed, name)
	}
	return max(n, 0), nil // some versions say -1 of a queue that was never written
}

// Err returns nil for a reply of [OK], and otherwise a [*Refusal].
func (c *Command) Err() error {
	if c.Status() == OK {
		return nil
	}
	return &Refusal{Status: c.Status(), Remark: c.Remark}
}

// Refusal is a reply other than [OK].
type Refusal struct {
	Status Status
	Remark string
}

// Error keeps the first line of the remark; the rest is links and stack traces.
func (r *Refusal) Error() string {
	line, _, _ := strings.Cut(r.Remark, "\n")
	line = strings.Map(func(c rune) rune {
		if unicode.IsPrint(c) {
			return c
		}
		return ' '
	}, line)
	return fmt.Sprintf("RocketMQ answered %d: %.400s", r.Status, strings.TrimSpace(line))
}

// Refused reports whether err holds a [*Refusal] with the given status.
func Refused(err error, status Status) bool {
	r, ok := errors.AsType[*Refusal](err)
	return ok && r.Status == status
}

// Version is a release's position in RocketMQ's list of versions, in which each
// follows its own snapshot.
type Version int

// The first snapshots of the releases that changed what a client may rely on.
const (
	Version49 Version = 392
	Version5  Version = 412
)

func (v Version) String() string {
	digits := 500 + (int(v)-int(Version5))>>1
	return fmt.Sprintf("%d.%d.%d", digits/100, digits/10%10, digits%10)
}
