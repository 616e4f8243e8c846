package rabbit

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rabbit/internal/header"
	"github.com/mq/mq/rabbit/internal/ladder"
	"github.com/mq/mq/rabbit/internal/wire"
)

const (
	// heldByMember is how early a message may arrive for mq to hold it, and not send it round again.
	heldByMember = time.Second

	// stockLife is how long a broker counts as having no room for another rung.
	stockLife = time.Minute
)

// rungStock is the rungs that a broker has, taken when it would create no more.
type rungStock struct {
	*declaration
	until time.Time
	rungs map[ladder.Rung]bool // once the declaration has succeeded
}

// pathFor chooses a delayed message's rungs. Hosted brokers limit the number of
// queues, and jitter would have retries use every rung. Only mq reads a retry,
// and it defers what comes early, so those make do with a few.
func (o *publisher) pathFor(k *routeCache, m *driver.Outgoing) ladder.Path {
	delay := time.Until(m.DueAt)
	path := ladder.For(delay)
	_, theirQueue := o.client.theirQueues[m.To.Topic]
	if m.To.Group != "" && !theirQueue && !o.client.traits(m.To.Topic).Internal {
		path = ladder.Within(delay, ladder.Rung.IsCoarse)
	}
	stock := o.stock.Load()
	if header.Priority(&m.Message) > ladder.UsualPriority && (header.IsForeign(&m.Message) || o.client.place(m.To).theirs) && !o.lacksUrgentRungs() {
		return path.Urgent()
	}
	if !stock.current() || !stock.succeeded() || k.has(path) || o.client.place(m.To).theirs {
		return path
	}
	if makeshift := ladder.Within(delay, func(r ladder.Rung) bool { return stock.rungs[r] }); makeshift != (ladder.Path{}) || delay <= heldByMember {
		return makeshift
	}
	return path
}

func (o *publisher) lacksUrgentRungs() bool {
	return time.Since(time.Unix(0, o.urgentRefusedAt.Load())) < stockLife
}

func (s *rungStock) current() bool { return s != nil && s.stands() && time.Now().Before(s.until) }

// awaitRung has a message sent again if the broker has no room for one of its
// rungs, but has others that will do.
func (s *batchPart) awaitRung(ctx context.Context, d *declaration, p *routed) error {
	err := d.wait(ctx)
	if p.path.IsUrgent() && cannotCreate(err) {
		s.urgentRefusedAt.Store(time.Now().UnixNano())
		s.client.Logger.Warn("mq: delayed messages have their priority lowered, as their queue cannot be created", "to", ladder.UsualPriority, "error", err)
		return fmt.Errorf("%w: the broker will create no rung for high priorities", driver.ErrUnavailable)
	}
	if !atQueueLimit(err) {
		return err
	}
	if err := s.takeStock().wait(ctx); err != nil {
		return err
	}
	if !s.cache.framed() || !s.stock.Load().covers(s.pathFor(s.cache, p.Outgoing)) {
		return fmt.Errorf("%w; raise the broker's max-queues, or delete queues", err)
	}
	return fmt.Errorf("%w: the broker has no room for another rung", driver.ErrUnavailable)
}

func (k *routeCache) framed() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.frame.succeeded()
}

func (s *rungStock) covers(path ladder.Path) bool {
	for r := range path.Hops {
		if s.succeeded() && !s.rungs[r] {
			return false
		}
	}
	return true
}

func (o *publisher) takeStock() *rungStock {
	o.mu.Lock()
	defer o.mu.Unlock()
	if stock := o.stock.Load(); stock.current() {
		return stock
	}
	stock := &rungStock{until: time.Now().Add(stockLife), rungs: map[ladder.Rung]bool{}}
	stock.declaration = o.begin(func(ctx context.Context) error {
		return o.client.auxiliary.use(ctx, func(w *wire.Conn) error {
			var mu sync.Mutex
			return driverkit.Each(ladder.Rungs(), func(_ int, r ladder.Rung) error {
				err := w.Do(ctx, queue{name: rungName(r)}.find)
				mu.Lock()
				defer mu.Unlock()
				if stock.rungs[r] = err == nil; missing(err) {
					return nil
				}
				return err
			})
		})
	})
	o.stock.Store(stock)
	return stock
}
