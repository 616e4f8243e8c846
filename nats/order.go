package nats

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// crashLimit is the count at which mq dead-letters a message that kills its process.
const crashLimit = 100

// progress is how far an ordered group has come with one consumer. The lock carries it
// from each member to the next.
//
// The server redelivers in no useful order, so a member that takes over, or finds a
// delivery missing, resets the consumer to its first unfinished message. A reset forgets
// which later ones were finished, and how often each was delivered. This remembers both.
type progress struct {
	Created    time.Time `json:"created"` // tells the consumer from a later one of its name
	Seen       uint64    `json:"seen"`    // all up to here is finished, but for Unfinished
	Unfinished []uint64  `json:"unfinished,omitempty"`
	Crashes    []uint64  `json:"crashes,omitempty"` // the last message of each member that vanished
}

// order is an ordered source's progress while this member has it. Its puller's mutex guards it.
type order struct {
	created time.Time
	seen    uint64
	due     map[uint64]struct{} // unfinished, and not delivered here yet
	crashes []uint64
	next    uint64 // the consumer sequence of the next delivery
}

func newOrder(p progress, info *jetstream.ConsumerInfo, afterCrash bool) *order {
	if !p.Created.Equal(info.Created) {
		p = progress{Created: info.Created}
	}
	o := &order{created: p.Created, seen: p.Seen, due: map[uint64]struct{}{}, crashes: p.Crashes}
	for _, sequence := range p.Unfinished {
		if sequence > info.AckFloor.Stream {
			o.due[sequence] = struct{}{}
		}
	}
	if afterCrash {
		o.crashes = append(o.crashes, info.Delivered.Stream)
	}
	o.crashes = slices.DeleteFunc(o.crashes, func(last uint64) bool { return last <= info.AckFloor.Stream })
	return o
}

// follows reports whether no delivery is missing before this one.
func (o *order) follows(delivery uint64) bool {
	o.next++
	return delivery == o.next-1
}

// take reports whether a message that is not held is still to be handled.
func (o *order) take(sequence uint64) bool {
	_, due := o.due[sequence]
	delete(o.due, sequence)
	fresh := sequence > o.seen
	o.seen = max(o.seen, sequence)
	return fresh || due
}

func (o *order) crashesOf(sequence uint64) (n int) {
	for _, last := range o.crashes {
		if sequence <= last {
			n++
		}
	}
	return n
}

// finished restarts the count once the message to blame has gone, for those behind it.
func (o *order) finished(sequence uint64) {
	if o.crashesOf(sequence) >= crashLimit {
		o.crashes = nil
	}
}

func (o *order) progress(held map[uint64]string) progress {
	unfinished := slices.AppendSeq(slices.Collect(maps.Keys(held)), maps.Keys(o.due))
	slices.Sort(unfinished)
	return progress{o.created, o.seen, unfinished, slices.Clone(o.crashes)}
}

// rewind has the next delivery be the first unfinished message.
func (p *puller) rewind(ctx context.Context, a api, info *jetstream.ConsumerInfo) error {
	if err := p.socket.flush(ctx, a.cfg.WriteTimeout); err != nil {
		return err
	}
	next := info.Delivered.Consumer + 1
	if info.NumAckPending > 0 {
		// A reset renumbers the deliveries, which could hide a missing one from a new owner.
		if err := p.lock.check(ctx); err != nil {
			return err
		}
		if _, err := a.js.ResetConsumer(ctx, info.Stream, info.Name); err != nil {
			return err
		}
		next = 1
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if ctx.Err() == nil { // or the puller has gone on without this call
		p.order.next = next
		for len(p.arrivals) > 0 {
			<-p.arrivals
		}
	}
	return ctx.Err()
}
