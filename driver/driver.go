// Package driver is what a broker must supply to stand behind package mq.
//
// A driver holds a broker's wire and topology. Validation, batching, resending,
// retries, dead letters, leases and draining belong to mq, which also repeats a call
// that fails with a [Retryable] error. A driver may heal its own connections and try
// a call again, provided that it returns on time, reports any try that may have stored
// a message, and repeats or reorders no more than mq's own resending would.
//
// Package driverkit has what drivers share, and package mqtest checks a driver against
// every promise that mq makes.
package driver

import (
	"context"
	"time"
)

// Driver opens connections to one kind of broker.
type Driver interface {
	// Keys lists the URL keys that the driver reads from [Config.Params].
	// mq refuses any other key before it calls Open.
	Keys() []string

	// Open reaches the broker and logs in, so that a wrong address or password
	// fails here. ctx bounds this call alone.
	Open(ctx context.Context, cfg Config) (Conn, error)
}

// Conn is one client's access to a broker, however many sockets that takes.
// It outlives outages: a method that finds its socket gone dials again.
// Methods are called concurrently, and each returns when its context ends.
type Conn interface {
	// Capabilities describes the broker. mq calls it once, after Open.
	Capabilities() Capabilities

	// Ping makes one round trip to the broker.
	Ping(ctx context.Context) error

	// Publish stores a batch, creating any topic or group that it addresses,
	// and sets each message's Err before it returns. A batch may mix addresses
	// and delays and may repeat an ID. One message's failure must not fail
	// another, nor hold it up: where part of a batch may be slow, as for another
	// queue or server, the rest is reported with [Outgoing.Complete]. ctx ends only
	// when the client closes, so the driver gives up by itself when a message makes
	// no progress for the write timeout. It must neither change the messages nor
	// read them after it returns.
	//
	// A topic with no group keeps its messages for the first group to come.
	//
	// With [Capabilities.Ordering], undelayed messages of one address and Key are
	// stored in the order of the batch, and none is stored ahead of an earlier one
	// that mq will resend. No two calls under way share such a key.
	Publish(ctx context.Context, batch []*Outgoing)

	// Declare creates a group if it is missing, leaving its [Mode] open. The
	// group gets every message published after Declare returns.
	Declare(ctx context.Context, group Address) error

	// Receive declares the group and joins it, or makes a private queue. The
	// first Receive but for a Guest's fixes a group's Mode, and one with another
	// Mode fails with [ErrInvalid]. ctx bounds this call alone. Deliveries may
	// start before it returns.
	Receive(ctx context.Context, intake Intake, inbox Inbox) (Receiver, error)

	// Close drops every socket without waiting for the broker, interrupts the
	// calls under way, and returns when the driver's goroutines have ended.
	Close() error
}

// Capabilities are the facts about a broker that mq's policy depends on.
type Capabilities struct {
	// Broker and Version name the server, such as "RabbitMQ" and "4.2.5".
	Broker, Version string

	// MaxSize is the largest [Message.Size] that the driver can always store,
	// after what its own encoding takes.
	MaxSize int

	// Pipeline is how many Publish calls mq keeps under way; 0 means 1. Messages
	// that arrive while all are busy form the next batch. A call that takes long
	// stops counting, so there is no bound on those that wait for something sick.
	Pipeline int

	// Local says that Publish never waits for anything, so mq may call it on
	// the publisher's own goroutine, beyond the Pipeline limit.
	Local bool

	// Ordering says that Receive supports [Ordered].
	Ordering bool

	// SharesBySource says that the members of a group divide its sources among
	// themselves, and that one changes hands only when its running handlers end.
	SharesBySource bool

	// ReplaysFinished says that a receiver that cannot close in good order may have
	// its last finished messages delivered again.
	ReplaysFinished bool

	// StatsLag is how long after its confirm a message may be missing from [Stats].
	// mq allows 200 ms at least.
	StatsLag time.Duration

	// NoStats says that this [Inspector] is not set up to count, and will only
	// return [ErrUnsupported] with the remedy.
	NoStats bool

	// MaxWindow is the largest window that a Receiver takes; 0 is unlimited.
	MaxWindow int

	// Lease is how long the broker waits for an answer or an [Extender.Extend]
	// before it takes a delivery back; 0 when there is nothing to renew. See also
	// [GroupLeaser].
	Lease time.Duration

	// MaxHold is how long a delivery may stay unanswered in all; 0 is for ever.
	MaxHold time.Duration

	// DelayMargin is how long before its DueAt a message may be delivered by
	// design, because the broker's timer is no finer. mq holds a message in
	// memory for up to this long (a second at least), and defers it again in
	// the broker if it is earlier still.
	DelayMargin time.Duration
}

// Mode is how the members of a group share its messages.
type Mode int

const (
	// Shared gives each message to any one member.
	Shared Mode = iota

	// Ordered gives all messages of one Key to one member at a time, in the
	// order stored. No other member gets a message of that key until the first
	// has closed or lost its source, and what it left unacknowledged then comes
	// first. mq never releases an Ordered delivery, and a window of 0 must not
	// hand the group to another member.
	Ordered

	// Private is a queue for one receiver, which gets what is published to the
	// topic while it lives and disappears when it closes or dies. It is not a
	// group: the address's Group is only a label. What a topic keeps for its first
	// group stays kept, or else Receive fails with [ErrUnsupported] and the remedy.
	Private
)

// Intake says what a [Receiver] is to receive.
type Intake struct {
	Address
	Mode Mode

	// Guest says that the receiver is a tool's, and must not change what the
	// application gets. It leaves an open Mode open. If it is Private, a topic with
	// no group still keeps what is published, or else Receive fails with
	// [ErrUnsupported] and the remedy.
	Guest bool

	// Window is the first value of [Receiver.SetWindow], at least 1.
	Window int

	// Tags, if any, are the only ones wanted. mq filters by them itself, so a
	// driver need not.
	Tags []string

	// DeadLetters is where mq will publish this group's dead letters; zero for
	// Private. A driver that may be unable to create it then can check it now.
	DeadLetters Address
}

// Receiver is one member of a group. mq calls its methods one at a time, with
// slices that it reuses afterwards. Only Close waits for a reply. A method that
// cannot write gives up within the write timeout and reports through the
// [Inbox]; receipts from a lost source are ignored.
type Receiver interface {
	// Ack removes messages from the group for good.
	Ack(receipts []Receipt)

	// Release hands messages back, for any member to receive at once.
	Release(receipts []Receipt)

	// SetWindow bounds the deliveries that are neither acknowledged nor
	// released; 0 stops intake, and leaves a Shared group's messages to the other
	// members. A driver with several sources may exceed it by a small factor, and
	// must let no source starve. mq follows the speed of its handlers, with up to a
	// few changes a second, from 1 to thousands. A driver that reads ahead keeps at
	// most 8 MiB, or one message, and nothing from a member that could start it.
	SetWindow(n int)

	// Close leaves the group. It returns once the broker has taken in every
	// earlier Ack, and has handed back all else that was sent to this receiver,
	// so that nothing finished is delivered again and nothing unfinished has to
	// wait for a timeout. When ctx ends it drops its sockets and returns. The
	// Inbox is not used afterwards. Close is also called after [Inbox.Fail].
	Close(ctx context.Context) error
}

// Inbox is mq's side of a [Receiver]. Its methods never block or call the
// Receiver, and may be called from any goroutine.
type Inbox interface {
	// Deliver takes messages in the order of their source. The driver may reuse
	// the slice. The bodies become mq's, and handlers may write to them; the
	// header maps are only read.
	Deliver(batch []Delivery)

	// Withdraw says that a source is to be given up in good order, and will
	// deliver nothing more. mq drops its unstarted deliveries without settling
	// them, and closes the channel once each started one has been dropped or
	// passed to Ack or Release. The driver hands back what is left.
	Withdraw(source Source) (settled <-chan struct{})

	// Lost says that the broker has taken back all of one source's deliveries
	// while the Receiver goes on. The driver restores such a source by itself,
	// with [Config.Reconnect].
	Lost(source Source)

	// Degraded says that some of the group's messages are out of the Receiver's
	// reach, as on one broker of several, and why. nil says that all are back.
	Degraded(cause error)

	// Fail says that the whole Receiver is broken. mq forgets its deliveries,
	// closes it, and calls Receive again with backoff.
	Fail(err error)
}
