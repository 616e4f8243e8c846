package mqtest

import (
	"context"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

// Broker tells [Run] what to test. Only Driver and URL are required.
type Broker struct {
	// Driver and URL open every client. The suite leaves the topics and groups
	// that it made, so the broker should be a disposable one.
	Driver driver.Driver
	URL    string

	// Options go to every client, before the suite's own.
	Options []mq.Option

	// InProcess says that the driver uses no sockets. Faults are then injected at
	// the driver's interface, and a crash is a client cut off without warning.
	InProcess bool

	// MessageTimeout is a short value of [mq.WithMessageTimeout] that the driver
	// takes. Without it the tests of leases are skipped, unless the broker has none.
	MessageTimeout time.Duration

	// PublishPlain publishes body as a client that knows nothing of mq would, to
	// a topic that has a group. Without it that promise is skipped.
	PublishPlain func(ctx context.Context, topic string, body []byte) error

	// StartServer starts a broker that the suite may disturb, which ends with t.
	// Without it the tests that stop, kill or freeze the broker are skipped.
	StartServer func(t *testing.T) (url string, server Server)

	// CountsRedeliveries says that the driver sets [driver.Delivery.Redeliveries].
	// Without it, a driver that reports no count is not held to keeping one.
	CountsRedeliveries bool

	// OutlastsConnections says that a member keeps its deliveries through a reconnect, and
	// loses them only when it has been out of reach for [Limits.Takeover].
	OutlastsConnections bool

	// Alongside are tests of your own, by name, that mostly wait. They run beside
	// the suite's checks, must not be parallel, and must leave no goroutine.
	Alongside map[string]func(*testing.T)

	// Limits are the promises that the broker itself cannot keep.
	Limits Limits
}

// Server is a broker's process. Each method returns once it has taken effect,
// and the broker keeps its address and its data throughout.
type Server interface {
	// Stop shuts the broker down cleanly.
	Stop() error
	// Kill ends it as kill -9 does.
	Kill() error
	// Start runs it again, and returns when it takes clients.
	Start() error
	// Pause freezes it with its sockets open.
	Pause() error
	// Resume undoes Pause.
	Resume() error
}

// Limits are a broker's own shortcomings. Each one relaxes only the checks that
// it makes impossible.
type Limits struct {
	// KillLosesMessages says that the broker confirms from memory.
	KillLosesMessages bool

	// NewGroupsFragileFor is how long a group must have existed for the broker
	// to recover it after kill -9.
	NewGroupsFragileFor time.Duration

	// NewGroupReplays says that a new group starts at the topic's oldest message.
	NewGroupReplays bool

	// OneSource says that a topic has one source under
	// [driver.Capabilities.SharesBySource], so that a second member only stands by.
	OneSource bool

	// Takeover is how long the broker may keep what a vanished member held, on
	// top of the driver's [driver.Capabilities.Lease].
	Takeover time.Duration
}
