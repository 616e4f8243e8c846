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
	// contested says that the queue still counts a consumer whose node has died. As that node
	// comes back, the consumer gets for a moment whatever ours has no room for.
	contested bool

	name     string // empty while none runs
	prefetch int
	tried    uint64 // the latest delivery when acknowledgements last waited
}

// wantedLocked is the prefetch that suits the window.
func (c *orderedConsumer) wantedLocked() int {
	const perMessage = 256 // bytes beside its content
	f := c.from
	if c.contested && f.gate > 0 && f.largest > 0 {
		return max(f.gate, maxReadAhead/2/(f.largest+perMessage))
	}
	return f.gate
}

// start begins a consumer that takes the window, and at least so many.
func (c *orderedConsumer) start(ctx context.Context, least int) (err error) {
	f := c.from
	f.mu.Lock()
	held := len(f.deliveries)
	c.prefetch = min(max(c.wantedLocked(), least, 1), math.MaxUint16)
	f.mu.Unlock()
	c.turns.record(ctx, max(held+c.prefetch, c.elsewhere))
	f.prefetch.Store(int64(c.prefetch))
	c.name, err = f.consume(c.client.tasks.Context(), c.queue, c.prefetch)
	return err
}

// follow takes one step towards the window, or else waits for a change, for d at most.
func (c *orderedConsumer) follow(ctx context.Context, d time.Duration) error {
	f := c.from
	f.mu.Lock()
	held, own, latest := len(f.deliveries), 0, c.tried
	wanted := c.wantedLocked()
	misfit := f.dropped > 0 || wanted > 0 && (c.prefetch < wanted || c.prefetch > 2*wanted)
	if misfit && held > 0 {
		own, latest = f.heldBy(c.name), f.deliveries[held-1].tag
	}
	f.watched = misfit || c.name == "" || c.contested && f.largest == 0
	hasRoom := f.dropped == 0 && held-f.finished < wanted
	enough := f.dropped == 0 && c.prefetch < wanted && held-own+c.prefetch >= wanted
	f.mu.Unlock()

	switch {
	case c.name == "" && hasRoom:
		return c.start(ctx, 0)
	case c.name == "":
		c.turns.record(ctx, max(held, c.elsewhere))
	case misfit && !enough && (own >= c.prefetch || latest >= c.tried+uint64(c.prefetch)):
		c.tried = latest
		return c.stopWhenFull(ctx)
	}
	return f.pause(ctx, d)
}

// stopWhenFull leaves a consumer running that has nothing to fill its prefetch with.
func (c *orderedConsumer) stopWhenFull(ctx context.Context) error {
	f := c.from
	f.withhold(true)
	defer f.withhold(false)
	for deadline := time.Now().Add(fillWait); ; {
		f.mu.Lock()
		full := f.heldBy(c.name) >= c.prefetch
		f.rewound = f.rewound || full && f.holders() >= maxHolders
		f.mu.Unlock()
		if full {
			name := c.name
			c.name = ""
			return f.cancel(c.client.tasks.Context(), name)
		}
		if err := driverkit.Sleep(ctx, time.Millisecond); err != nil || time.Now().After(deadline) {
			return err
		}
	}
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
