package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	trimEvery = time.Minute
	// missingTime allows for a broker that has not heard of a new topic yet.
	missingTime = 3 * time.Second
)

// keepDiscovering follows the leaders and the number of partitions, and trims now and then.
func (r *receiver) keepDiscovering(ctx context.Context) {
	seen, trimmed := time.Now(), time.Now()
	var missing time.Time
	for r.wakeDiscovery.wait(ctx, routeLife) && driverkit.Sleep(ctx, time.Until(seen.Add(restAfterError))) == nil {
		err := r.discover(ctx)
		switch seen = time.Now(); {
		case !errors.Is(err, driver.ErrNotFound):
			missing = time.Time{}
		case missing.IsZero():
			missing = seen
		case seen.Sub(missing) > missingTime:
			r.fail(driverkit.Reclassify(err, driver.ErrUnavailable)) // the next receiver makes it again
			return
		}
		if err == nil && seen.Sub(trimmed) > trimEvery { // never in another topic of the same name
			r.trimFinished(ctx)
			trimmed = seen
		}
	}
}

func (r *receiver) discover(ctx context.Context) error {
	r.mu.Lock()
	was := r.group
	r.mu.Unlock()
	now, grown := &group{id: was.id}, false
	for _, old := range was.topics {
		t, err := describeTopic(ctx, r.client, *old, old.name)
		switch {
		case err != nil:
			return err
		case t.id != old.id:
			return fmt.Errorf("%w: topic %s was deleted and made again", driver.ErrNotFound, t.name)
		case len(t.leaders) < len(old.leaders): // from a broker that lags
			t = old
		}
		now.topics, grown = append(now.topics, t), grown || len(t.leaders) > len(old.leaders)
	}
	if grown && len(now.topics) > 1 && now.topics[1].width() < now.topics[0].width() {
		r.conn.widen(ctx, now.topics[1], now.topics[0].width())
		r.wakeDiscovery.notify()
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	r.group = now
	switch {
	case r.closed, !grown:
	case r.private():
		r.takePrivatelyLocked(nil)
	default:
		for number := range r.slots {
			r.holdLocked(number)
		}
		r.wakeJoin.notify()
	}
	for _, p := range r.partitions {
		if old := was.topics[p.topic].leaders; int(p.id.index) < len(old) && old[p.id.index] != r.leaderLocked(p) {
			r.interruptFetchLocked(p)
		}
	}
	if !slices.EqualFunc(was.topics, now.topics, func(a, b *topic) bool { return slices.Equal(a.leaders, b.leaders) }) {
		r.reviewReachLocked()
	}
	return nil
}
