package driver

import "time"

// ReservedPrefix starts the names of the headers that belong to the library.
// mq's own pass through a driver like any other header. A driver may use the
// prefix for the fields of [Message], and takes those out again on delivery.
const ReservedPrefix = "mq-"

// HeaderOverhead is what [Message.Size] allows for framing one header.
const HeaderOverhead = 8

// Message is what a broker stores. Every field must come back as it went in,
// byte for byte, whatever names or characters the broker keeps for itself.
//
// mq has checked what its users publish: ID, Key, Tag and header names are valid
// UTF-8 of at most 255 bytes, and headers take at most 16 KiB, plus 2 KiB of
// mq's own. A copy of a plain client's message may break those limits; one that
// the driver cannot store fails alone, with [ErrTooLarge].
type Message struct {
	// ID is never empty on the way in. For a plain client's message, the driver
	// supplies the broker's own ID if there is one.
	ID       string
	Key, Tag string
	Headers  map[string]string
	Body     []byte

	// Timestamp is when the message was first published, kept to the
	// millisecond or better. It is zero if a plain client gave none.
	Timestamp time.Time

	// DueAt is when the message may be handled; zero means at once. It may be
	// rounded up to the millisecond, never down. The driver delivers it as near
	// to then as the broker can, and never behind a message that is due later.
	// Where the choice is between early and much too late, as past a broker's
	// longest delay, it delivers early and mq defers the message again. It must
	// first have held it for a second, or until within [Capabilities.DelayMargin] of
	// DueAt, or the two would pass it back and forth without end.
	DueAt time.Time

	// Attempts is how many attempts the message has used up.
	Attempts int

	// Native is nil unless a driver set it on delivery.
	Native Native
}

// Native is what a plain client's message has beyond the fields of [Message], such as a
// priority, the types of its headers or its compression. mq never looks inside. It keeps
// it on each copy (a retry, dead letter, redrive or move), for the driver to store again.
//
// A driver ignores a type that is not its own, as after a move from another broker. Where
// the Message has come to differ, through an edit or mq's own headers, the Message wins.
// A Native is never changed once delivered.
type Native interface {
	// Size is about how many bytes of memory it holds.
	Size() int
}

// Size is the measure that [Capabilities.MaxSize] limits.
func (m *Message) Size() int {
	size := len(m.ID) + len(m.Key) + len(m.Tag) + len(m.Body)
	for name, value := range m.Headers {
		size += len(name) + len(value) + HeaderOverhead
	}
	return size
}

// Address names a topic, or with Group one group of it. Both pass [CheckName]
// or come from [Derive]. Distinct addresses never share a queue.
type Address struct {
	Topic, Group string
}

// Outgoing is a message on its way to a broker, with room for the result.
type Outgoing struct {
	Message

	// To is a topic, for all its groups, or one group alone.
	To Address

	// OwnID says that the user chose the ID, so a driver that cannot store IDs
	// must refuse the message.
	OwnID bool

	// Salvage marks a copy that matters more than its metadata, such as a dead
	// letter. If it is too large as it is, the driver stores it as a plain client
	// would, with none of mq's fields and headers that do not fit.
	Salvage bool

	// Spare marks a dead letter that a scan has seen, and sends to the back. A driver
	// that might deliver it ahead of older ones puts it in a second queue of the group,
	// and gives both their share of the window. Any other ignores this.
	Spare bool
	// Err is nil on entry, and left so only if the broker confirmed the message.
	// mq resends after [ErrUnavailable], and after [ErrUnconfirmed] unless that is
	// [ErrUnreplicated]. Any other error is final and, but for [ErrRejected], means
	// that nothing was stored.
	Err error

	// Completer, unless nil, is told of [Outgoing.Complete].
	Completer Completer
}

// Completer takes a message's result.
type Completer interface{ Complete(err error) }

// Complete passes on Err without waiting for the rest of the batch, which may be held
// up by a sick queue or server. The driver must not touch the message afterwards. It
// may be called from any goroutine, once, before [Conn.Publish] returns.
func (o *Outgoing) Complete() {
	if o.Completer != nil {
		o.Completer.Complete(o.Err)
	}
}

// Source tells apart the connections or partitions that feed one [Receiver].
// A value is not used again after [Inbox.Withdraw] or [Inbox.Lost].
type Source uint64

// Receipt identifies a delivery to the [Receiver] that made it.
type Receipt struct {
	Source Source
	Tag    uint64
}

// Delivery is a message that a broker has lent to a [Receiver]. A message with
// none of the driver's metadata, or with damaged metadata, is delivered too,
// with whatever can be read.
type Delivery struct {
	Message
	Receipt Receipt

	// Redeliveries is how often the broker has delivered this same copy before,
	// or 0 if it keeps no count. mq takes a high count for a message that kills its
	// process. It restarts a Shared message's count with a copy, but cannot restart
	// an Ordered one's, so there a clean Close or a Rewind must not raise it.
	Redeliveries int

	// OrderKey, if set, takes the place of Key in an [Ordered] group. It is for a plain
	// client's message that was kept in order by something else, such as its partition.
	OrderKey string

	// Unreadable is set when a newer release stored the message in a format
	// that this one does not know. mq leaves it in the broker.
	Unreadable error
}
