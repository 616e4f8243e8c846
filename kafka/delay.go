package kafka

import (
	"context"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// ladder is how long a record waits in each of the first partitions of a group's retry topic.
// All in one wait alike, so none is behind a later one. Each goes to the longest rung that it
// has time for, and from there to the next, until it is within delayMargin. Records wait on
// these rungs across upgrades, so they must never change.
var ladder = [...]time.Duration{time.Second, 6 * time.Second, 36 * time.Second, 216 * time.Second, 1296 * time.Second, 7776 * time.Second}

const (
	delayMargin = time.Second
	rungFetch   = 256 << 10
)

func rungFor(remaining time.Duration) (rung int, waits bool) {
	for rung+1 < len(ladder) && ladder[rung+1] <= remaining {
		rung++
	}
	return rung, remaining > delayMargin
}

// ripeAt is when a rung's i-th buffered record is to move on, which is when it is due at the latest.
func (p *partition) ripeAt(i int) time.Time {
	d := &p.buffer[i]
	ripe := time.UnixMilli(p.find(int64(d.Receipt.Tag)).stored).Add(p.wait)
	if d.DueAt.Before(ripe) && d.Unreadable == nil {
		return d.DueAt
	}
	return ripe
}

// keepMoving publishes ripe records to the group again. That takes no handler and no room in the
// window, and the last step spreads them over the members.
func (r *receiver) keepMoving(ctx context.Context) {
	for idle, failures := driverkit.Forever, 0; r.wakeMover.wait(ctx, idle); {
		var ripe []driver.Delivery
		if ripe, idle = r.takeRipe(); len(ripe) == 0 {
			continue
		}
		if err := r.finishMoves(ripe, r.publishAgain(ctx, ripe)); err == nil {
			failures = 0
		} else if failures++; driverkit.WorthLogging(failures) && ctx.Err() == nil {
			r.conn.cfg.Logger.Error("mq: delayed messages could not be moved on; trying again", "topic", r.intake.Topic, "group", r.intake.Group, "error", err)
		}
	}
}

func (r *receiver) publishAgain(ctx context.Context, deliveries []driver.Delivery) []*driver.Outgoing {
	batch := make([]*driver.Outgoing, len(deliveries))
	for i, d := range deliveries {
		batch[i] = &driver.Outgoing{Message: d.Message, To: r.intake.Address}
	}
	r.conn.Publish(ctx, batch)
	return batch
}

// takeRipe also says when to look again.
func (r *receiver) takeRipe() (ripe []driver.Delivery, idle time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now, idle := time.Now(), driverkit.Forever
	for _, p := range r.partitions {
		if p.wait == 0 || !p.active() || r.closed || now.After(r.leaseEnd) {
			continue
		}
		n := 0
		for n < len(p.buffer) && !p.ripeAt(n).After(now) {
			n++
		}
		if n > 0 {
			batch, _ := p.take(n)
			ripe = append(ripe, batch...)
			clear(batch)
		}
		if len(p.buffer) > 0 {
			idle = min(idle, time.Until(p.ripeAt(0)))
		} else if f := r.fetchers[r.leaderLocked(p)]; n > 0 && f != nil {
			f.glancedAt = now.Add(-glanceEvery)
			f.wake.notify()
		}
	}
	if r.moving = len(ripe) > 0; r.moving {
		idle = 0
	}
	return ripe, idle
}

func (r *receiver) finishMoves(moved []driver.Delivery, results []*driver.Outgoing) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	failed := map[*partition]bool{}
	for i, d := range moved {
		if p := r.sources[d.Receipt.Source]; p != nil && results[i].Err == nil {
			r.settleLocked(p, p.find(int64(d.Receipt.Tag)), finished)
		} else if p != nil {
			failed[p], err = true, results[i].Err
		}
	}
	for p := range failed {
		p.restUntil = time.Now().Add(time.Second)
		r.restartLocked(p)
	}
	if r.moving = false; r.closed {
		r.wakeCommit.notify()
	}
	r.deliverLocked()
	return err
}
