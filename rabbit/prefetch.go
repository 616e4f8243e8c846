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

	name     string // empty while none runs
	prefetch int
	tried    uint64 // the latest delivery when acknowledgements last waited
}

// start begins a consumer that takes the window, and at least so many.
func (c *orderedConsumer) start(ctx context.Context, least int) (err error) {
	f := c.from
	f.mu.Lock()
	held := len(f.deliveries)
	c.prefetch = min(max(f.gate, least, 1), math.MaxUint16)
	f.mu.Unlock()
	c.turns.record(ctx, max(held+c.prefetch, c.elsewhere))
	f.prefetch.Store(int64(c.prefetch))
	c.name, err = f.consume(c.client.life, c.queue, c.prefetch)
	return err
}

// follow takes one step towards the window, or else waits for a change, for d at most.
func (c *orderedConsumer) follow(ctx context.Context, d time.Duration) error {
	f := c.from
	f.mu.Lock()
	held, own, latest := len(f.deliveries), 0, c.tried
	misfit := f.dropped > 0 || f.gate > 0 && (c.prefetch < f.gate || c.prefetch > 2*f.gate)
	if misfit && held > 0 {
		own, latest = f.heldBy(c.name), f.deliveries[held-1].tag
	}
	f.watched = misfit || c.name == ""
	hasRoom := f.dropped == 0 && held-f.finished < f.gate
	enough := f.dropped == 0 && c.prefetch < f.gate && held-own+c.prefetch >= f.gate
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
			return f.cancel(c.client.life, name)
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
