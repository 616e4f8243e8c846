package kafka

import (
	"context"
	"errors"
	"hash/crc32"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq/driver"
)

const (
	// routeLife is how long it takes to notice that a topic has gained partitions.
	routeLife = 10 * time.Second

	// The first singlesPerSecond messages without a key go to each partition in turn, so
	// that a burst of jobs reaches every member. The rest go in runs, which cost the broker less.
	singlesPerSecond = 256
	runLength        = 256
)

// javaPartitioner hashes a key as Java's client does, and keeps no state for that.
var javaPartitioner = kgo.StickyKeyPartitioner(nil).ForTopic("")

// route is where the messages of an address go.
type route struct {
	*topic
	limit    int // of a batch
	noGroups bool
	health   []partitionHealth

	checked      atomic.Int64 // in Unix seconds, like second
	second, sent atomic.Int64
	turn         atomic.Uint32
}

type partitionHealth struct {
	avoidUntil atomic.Int64 // in Unix seconds
	// abandoning counts the calls whose records the client is about to fail. No record may
	// join meanwhile, or it could outlive an earlier one of its key. It is guarded by conn.mu.
	abandoning int
}

// routeKey leaves out a group that has no topic of its own.
func (c *conn) routeKey(to driver.Address) driver.Address {
	if to.Group != "" {
		if traits := c.cfg.TraitsOf(to.Topic); traits.OneGroup || traits.NoGroups {
			to.Group = ""
		}
	}
	return to
}

// openRoute creates what an address lacks, and keeps its route up to date.
func (c *conn) openRoute(ctx context.Context, to driver.Address) (*route, error) {
	ctx, cancel := context.WithTimeout(ctx, c.cfg.WriteTimeout)
	defer cancel()
	var t *topic
	var err error
	if to.Group == "" {
		t, err = c.ensureTopic(ctx, c.specOf(to.Topic))
	} else if t, err = c.findTopic(ctx, retrySpec(to, 0, 0)); errors.Is(err, driver.ErrNotFound) {
		var g *group
		if g, err = c.declare(ctx, to, openMode, time.Time{}); err == nil {
			t = g.topics[1]
		}
	}
	if err != nil {
		return nil, err
	}
	limit, err := c.readLimit(ctx, kmsg.ConfigResourceTypeTopic, t.name, "max.message.bytes")
	if err != nil {
		return nil, classify(err, "read the settings of topic "+t.name)
	}
	c.batchLimits.Store(t.name, int32(limit))

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.routes[to] == nil {
		c.routes[to] = newRoute(t, limit, c.cfg.TraitsOf(to.Topic).NoGroups)
	}
	return c.routes[to], nil
}

func newRoute(t *topic, limit int, noGroups bool) *route {
	r := &route{topic: t, limit: limit, noGroups: noGroups, health: make([]partitionHealth, len(t.leaders))}
	r.checked.Store(time.Now().Unix())
	r.turn.Store(rand.Uint32())
	return r
}

func (c *conn) batchLimitOf(topic string) int32 {
	if limit, known := c.batchLimits.Load(topic); known {
		return limit.(int32)
	}
	return stockBatchLimit
}

// checkRoute looks in the background for new partitions or a new topic, if that is due.
func (c *conn) checkRoute(to driver.Address, r *route, now time.Time) {
	if last := r.checked.Load(); now.Sub(time.Unix(last, 0)) < routeLife || !r.checked.CompareAndSwap(last, now.Unix()) {
		return
	}
	c.tasks.Go(func() {
		t, err := describeTopic(c.tasks.Context(), c.client, *r.topic, r.name)
		switch {
		case err != nil:
		case t.id != r.id:
			c.forgetRoutes(r.topic)
		case len(t.leaders) > len(r.leaders):
			c.mu.Lock()
			defer c.mu.Unlock()
			if c.routes[to] == r {
				c.producer.ForceMetadataRefresh()
				c.routes[to] = newRoute(t, r.limit, r.noGroups)
			}
		}
	})
}

// forgetRoutes makes way for another topic of the same name, which the producer would refuse.
//
// It replaces the producer. To purge the topic from it would restart its sequence numbers under
// the same producer ID. If the topic is still there, and only a broker lagged, its leaders would
// then confirm new records as duplicates without storing them.
func (c *conn) forgetRoutes(gone *topic) {
	c.mu.Lock()
	defer c.mu.Unlock()
	routed := false
	for _, r := range c.routes {
		routed = routed || r.name == gone.name && r.id == gone.id
	}
	if !routed {
		return
	}
	old := c.producer
	fresh, err := c.newProducer()
	if err != nil { // Open has tried the same options
		return
	}
	if !c.tasks.Go(func() { c.retire(old, gone) }) {
		fresh.Close()
		return
	}
	c.producer = fresh
	clear(c.routes) // only the old producer could tell which others are stale
}

// retire lets a producer finish the records that it has.
func (c *conn) retire(producer *kgo.Client, gone *topic) {
	if _ = producer.Flush(c.tasks.Context()); producer == c.client {
		producer.PurgeTopicsFromProducing(gone.name) // or it would go on looking for it
	} else {
		producer.Close()
	}
}

// pick chooses the partition of a message and its record.
func (r *route) pick(out *driver.Outgoing, record *kgo.Record, now time.Time) int {
	if r.rungs > 0 && !out.DueAt.IsZero() {
		if rung, waits := rungFor(out.DueAt.Sub(now)); waits {
			return rung
		}
	}
	switch {
	case r.noGroups:
		return partitionOfLabel(out.To.Group, r.width())
	case len(record.Key) > 0:
		return r.rungs + javaPartitioner.Partition(record, r.width())
	}
	second := now.Unix()
	if r.second.Load() != second {
		r.second.Store(second)
		r.sent.Store(0)
	}
	turn := r.turn.Load()
	if sent := r.sent.Add(1); sent <= singlesPerSecond || sent%runLength == 0 {
		turn = r.turn.Add(1)
	}
	for range r.width() {
		if r.health[r.rungs+int(turn%uint32(r.width()))].avoidUntil.Load() < second {
			break
		}
		turn = r.turn.Add(1)
	}
	return r.rungs + int(turn%uint32(r.width()))
}

// partitionOfLabel spreads replies, so that a receiver reads few that are not its own. What
// is for every receiver goes to partition 0.
func partitionOfLabel(label string, partitions int) int {
	if label == "" {
		return 0
	}
	return int(crc32.ChecksumIEEE([]byte(label)) % uint32(partitions))
}
