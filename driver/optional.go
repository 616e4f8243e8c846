package driver

import (
	"context"
	"time"
)

// Respeller is a [Driver] whose broker's own clients have URL keys of their own.
type Respeller interface {
	// Respell rewrites those as the keys that mq and the driver read, before mq looks at
	// any. It refuses one that has no equivalent with [ErrInvalid] and the remedy.
	Respell(params Params) error
}

// Extender is a [Receiver] whose broker has a [Capabilities.Lease].
type Extender interface {
	// Extend starts each delivery's lease again.
	Extend(receipts []Receipt)
}

// GroupLeaser is an [Extender] whose lease belongs to its group, so that the member
// that created the group may have set another than this client's.
type GroupLeaser interface {
	// Lease replaces [Capabilities.Lease] for this receiver, unless it is 0.
	Lease() time.Duration
}

// Deferrer is a [Receiver] whose broker can hand a message back with a delay.
// mq then needs no copy to defer a message that arrived early.
type Deferrer interface {
	// Defer is Release under the timing rules of [Message.DueAt].
	Defer(receipt Receipt, until time.Time)
}

// Reconnector is a [Receiver] that outlives the loss of all its connections, and
// so does not tell of that through [Inbox.Fail].
type Reconnector interface {
	// Connected reports whether any is up. It may be called at any time, also
	// beside the Receiver's other methods, and must take no lock.
	Connected() bool
}

// EndReporter is a [Receiver] that can tell where its group's backlog ends. A scan
// then ends there. Otherwise it ends when nothing more comes and, on an [Inspector],
// [Stats.Ready] is 0, which must then leave out all that the scan holds.
type EndReporter interface {
	// ReachedEnd reports whether every message that the group had when Receive was
	// called has been delivered to this receiver, or finished. It may be called
	// beside the Receiver's other methods. After [ErrUnsupported], mq does without.
	ReachedEnd(ctx context.Context) (bool, error)
}

// Addressee is a [Private] [Receiver] on a topic with [Traits.NoGroups]. Without it,
// each client gets the replies of all, and drops the others'.
type Addressee interface {
	// Addressable reports whether a message addressed to its label, as the Group,
	// reaches it and no other. Once it has gone, such a message is dropped.
	Addressable() bool
}

// Replier is a [Conn] whose broker's plain clients have their own way to ask for a reply.
// Without it, only mq's requests are answered.
type Replier interface {
	// WantsReply reports whether a message says where a reply is to go.
	WantsReply(request *Message) bool

	// Reply sends reply there, with whatever ties it to the request. A requester that
	// has gone is no error, and the others mean the same as [Outgoing.Err].
	Reply(ctx context.Context, request, reply *Message) error
}

// Rewinder is an [Ordered] [Receiver] whose broker has a [Capabilities.MaxHold].
// Without it, mq gets new leases by closing the receiver, and another member may
// take over in the middle of a retry's delay.
type Rewinder interface {
	// Rewind asks the driver to give up a source soon, through [Inbox.Withdraw],
	// and then to deliver what is left of it to this same member again.
	Rewind(source Source)
}

// Vetter is a [Conn] that refuses some valid messages, such as delayed ones on
// certain topics. mq asks before it prepares a transaction that it will later
// commit through Publish.
type Vetter interface {
	// Vet returns the final error that Publish would give, and stores nothing.
	Vet(ctx context.Context, msg *Outgoing) error
}

// Transactor is a [Conn] whose broker has half messages of its own. Without
// it, and for delayed messages, mq keeps them in an ordinary topic.
type Transactor interface {
	// JoinProducers makes this client a live member of a producer group, until
	// the result is closed and through outages. ctx bounds this call alone.
	//
	// The driver calls adopt with each half message of the group that the broker
	// asks about or has given up on, whoever prepared it. When adopt returns
	// nil, mq has stored the message elsewhere and will see to its outcome, and
	// the driver discards the broker's half. Otherwise the driver sees to it that
	// the half comes up again. adopt blocks, and may be called concurrently.
	JoinProducers(ctx context.Context, group string, adopt func(context.Context, *Outgoing) error) (Producers, error)
}

// Producers is a membership of a producer group. It is safe for concurrent use,
// and its errors mean the same as [Outgoing.Err].
type Producers interface {
	// Prepare stores msg, which has no DueAt, where no consumer sees it.
	// [ErrUnsupported] says that a half would not be safe, and mq then keeps it.
	Prepare(ctx context.Context, msg *Outgoing) (Half, error)

	// Close leaves the group, and returns when no call to adopt is running.
	Close(ctx context.Context) error
}

// CommitFinder is a [Producers] whose broker may ask about a half that it has committed.
// mq asks it before the checker, and again before it publishes on the checker's word.
type CommitFinder interface {
	// HasCommitted reports whether a commit of an adopted half was confirmed before this
	// call, to any member. After an error, mq asks again later. The half still has any
	// header under [ReservedPrefix] that the driver gave it.
	HasCommitted(ctx context.Context, half *Message) (bool, error)
}

// Half is a prepared message. mq calls only one of its methods, again after an
// error, and nil means that the broker confirmed the outcome.
type Half interface {
	// Commit publishes the message, even if it has been adopted meanwhile.
	Commit(ctx context.Context) error
	// Rollback discards the message.
	Rollback(ctx context.Context) error
}

// Inspector is a [Conn] that can count messages. It creates nothing, and
// returns [ErrUnsupported] for what the broker does not tell.
type Inspector interface {
	// Groups lists a topic's groups, without private queues. A topic that does not
	// exist is [ErrNotFound].
	Groups(ctx context.Context, topic string) ([]string, error)

	// Stats counts a group's messages. A group that does not exist is [ErrNotFound];
	// a count that is in doubt, as with a server away, is an error too.
	Stats(ctx context.Context, group Address) (Stats, error)
}

// Stats are a group's counts, each -1 where the broker does not tell.
type Stats struct {
	// Ready messages wait for a member. Every Inspector knows this count. Where the
	// broker cannot tell them from those in flight, the receiver is an [EndReporter].
	Ready int64
	// InFlight messages are with a member.
	InFlight int64
	// Delayed messages are not due yet, retries included.
	Delayed int64
	// Members are connected, whether or not they are taking messages.
	Members int64
	// Oldest is when the first of the Ready messages was stored or fell due. It is
	// zero if there is none, or the broker does not tell.
	Oldest time.Time
}

// Browser is a [Conn] that can read a group's messages without taking them. Without
// it, mq joins the group as a guest and hands them back.
type Browser interface {
	// Browse calls yield with each message that the group has not finished, the
	// oldest first, until that returns false. It changes nothing.
	Browse(ctx context.Context, group Address, yield func(*Message) bool) error
}

// Administrator is a [Conn] that can list and remove what a broker holds. A method
// that this broker or URL does not allow returns [ErrUnsupported] with the remedy,
// and a name that does not exist is [ErrNotFound]. mq checks for members beforehand.
type Administrator interface {
	// Topics lists the topics under the names that mq gave them, derived ones too.
	Topics(ctx context.Context) ([]string, error)

	// Purge removes a group's ready messages, and its delayed ones where the broker
	// keeps those by group. It says how many.
	Purge(ctx context.Context, group Address) (int, error)

	// DeleteGroup removes a group with its messages, its mode and whatever else the
	// driver made for it. Its dead letters are a topic of their own.
	DeleteGroup(ctx context.Context, group Address) error

	// DeleteTopic removes a topic whose groups have been deleted, with its backlog
	// and whatever else the driver made for it.
	DeleteTopic(ctx context.Context, topic string) error
}

// Historian is a [Conn] whose broker keeps messages that have been finished. Where the
// history begins later than the time given, it is read from its beginning.
type Historian interface {
	// DeclareAt is Declare, but a group that it creates starts at the first message
	// stored at or after start. One that exists is left as it is.
	DeclareAt(ctx context.Context, group Address, start time.Time) error

	// Seek has a group go on from the first message stored at or after a time, whether
	// finished or not. mq checks for members beforehand. A group that does not exist
	// is [ErrNotFound].
	Seek(ctx context.Context, group Address, to time.Time) error
}

// Provisioner is a [Conn] for a broker on which an application may lack the
// right to create what it uses. Without it, mq declares each group.
type Provisioner interface {
	// Plan lists all that the broker must have for usage, and changes nothing.
	Plan(ctx context.Context, usage Usage) ([]Resource, error)

	// Provision creates whatever of the Plan is missing. It fixes the Mode of an
	// [Ordered] group, and leaves any other's open.
	Provision(ctx context.Context, usage Usage) error
}

// Usage is what an application will ask of a broker, derived topics included.
type Usage struct {
	// Publishes are the addresses that it publishes to, with or without a delay.
	Publishes []Address
	// Receives are its subscriptions. It also publishes to each one's own
	// group, with delays, unless that is Private.
	Receives []Intake
	// ProducerGroups are those that it joins through [Transactor].
	ProducerGroups []string
	// User, if set, is the account that is to be granted all this.
	User string
}

// Resource is one thing that a broker must have, in the broker's own terms.
type Resource struct {
	// Kind is such as "topic", "queue", "group" or "grant".
	Kind string
	Name string
	// Detail is what else an operator needs to create it by hand.
	Detail string
}
