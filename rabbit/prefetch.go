package rabbit

import (
	"context"
	"math"
	"time"

	"github.com/mq/mq/driver/driverkit"
)

const (
	// fillWait is how long acknowledgements wait for a consumer to use up its prefetch.
	fillWait = 100 * time.Millisecond

	// maxHolders keeps a queue's consumers below the 32 that it takes messages back from in order.
	maxHolders = 24
)

// orderedConsumer keeps an ordered member's prefetch in step with its window.
//
// A prefetch is fixed, and two consumers at once would get messages out of order, so
// one is cancelled and another started. That is safe only when the first has used up
// its prefetch: a quorum queue takes back what is on its way to a cancelled consumer,
// and would later line the earlier messages up behind those.
type orderedConsumer struct {
	*ordered
	from      *source
	queue     string
	elsewhere int // how many messages may have been handed back to another of the member's queues

	// resumes says that the queue takes a consumer of the same name for the same one. Then
	// none stays cancelled, whose messages the queue would keep if their node died.
	resumes bool
	// readsAhead keeps room to spare, so that the consumer is seldom replaced, and that
	// of a dead node gets nothing in the moment when the node comes back.
	readsAhead bool

	name     string
	running  bool
	prefetch int
	ceiling  int    // the most that it should come to hold
	tried    uint64 // the latest delivery when acknowledgements last waited
}

// wantedLocked is the prefetch that suits the window.
func (c *orderedConsumer) wantedLocked() int {
	const perMessage = 256 // bytes beside its content
	f := c.from
	if c.readsAhead && f.gate > 0 && f.largest > 0 {
		return max(f.gate, maxReadAhead/2/(f.largest+perMessage))
	}
	return f.gate
}

// start begins a consumer that takes the window, and at least so many. While it holds more
// than that, acknowledgements wait for its next replacement, or each would bring a message.
func (c *orderedConsumer) start(ctx context.Context, least int) error {
	f := c.from
	if !c.resumes || c.name == "" {
		c.name = f.nextConsumer()
	}
	f.mu.Lock()
	held, own := len(f.deliveries), f.heldBy(c.name)
	c.prefetch = min(max(c.wantedLocked(), least, 1), math.MaxUint16)
	c.ceiling, f.withheld = max(own, c.prefetch), own > c.prefetch
	f.mu.Unlock()
	c.running = true
	c.turns.record(ctx, max(held-own+c.ceiling, c.elsewhere))
	f.prefetch.Store(int64(c.prefetch))
	return c.consume(c.client.tasks.Context(), f.Consumer, c.queue, c.name, c.prefetch)
}

// follow takes one step towards the window, or else waits for a change, for d at most.
func (c *orderedConsumer) follow(ctx context.Context, d time.Duration) error {
	f := c.from
	f.mu.Lock()
	held, own, latest, wanted := len(f.deliveries), 0, c.tried, c.wantedLocked()
	misfit := wanted > 0 && (c.prefetch < wanted || c.prefetch > 2*wanted || f.dropped > 0 && c.prefetch > wanted)
	if misfit && held > 0 {
		own, latest = f.heldBy(c.name), f.deliveries[held-1].tag
	}
	f.watched = misfit || !c.running || f.withheld || f.dropped > 0 || f.largest == 0
	hasRoom := f.dropped == 0 && held-f.finished < wanted
	enough := c.prefetch < wanted && held-own+c.prefetch >= wanted
	owed := f.withheld && f.finished > 0
	f.mu.Unlock()

	switch {
	case !c.running && hasRoom:
		return c.start(ctx, 0)
	case !c.running:
		c.turns.record(ctx, max(held, c.elsewhere))
	case owed, misfit && !enough && (own >= c.prefetch || latest >= c.tried+uint64(c.prefetch)):
		c.tried = latest
		return c.replaceWhenFull(ctx, wanted)
	}
	return f.pause(ctx, d)
}

// replaceWhenFull leaves a consumer alone that has nothing to fill its prefetch with.
func (c *orderedConsumer) replaceWhenFull(ctx context.Context, wanted int) error {
	f := c.from
	f.withhold(true)
	own := 0
	for deadline := time.Now().Add(fillWait); ; {
		f.mu.Lock()
		own = f.heldBy(c.name)
		f.rewound = f.rewound || f.holders() >= maxHolders
		f.mu.Unlock()
		if own >= c.prefetch {
			break
		}
		if err := driverkit.Sleep(ctx, time.Millisecond); err != nil || time.Now().After(deadline) {
			f.withhold(false)
			return err
		}
	}
	c.running, c.resumes = false, c.resumes && own <= c.ceiling // an operator may have made it a classic queue
	if c.resumes && wanted > c.ceiling {                        // before the consumer is cancelled, to keep that brief
		c.turns.record(ctx, max(wanted, c.turns.left()))
	}
	err := f.cancel(c.client.tasks.Context(), c.name)
	if f.withhold(false); err != nil || !c.resumes {
		return err
	}
	return c.start(ctx, 0)
}

// holders counts the consumers that hold deliveries, given that they ran one after another.
func (l *unsettled) holders() (count int) {
	for i := range l.deliveries {
		if i == 0 || l.deliveries[i].consumer != l.deliveries[i-1].consumer {
			count++
		}
	}
	return count
}
