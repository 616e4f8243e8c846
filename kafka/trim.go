package kafka

import (
	"context"
	"maps"
	"slices"
	"time"
)

// copiesAtOnce bounds the dead letters that a failure in closeGaps can double.
const copiesAtOnce = 256

// commitTime is what closeGaps leaves of its deadline.
const commitTime = 5 * time.Second

// trimTime is how long a leader that does not answer may hold up a shutdown.
const trimTime = time.Second

// closeGaps copies to the end of their partition the dead letters that lie before one that has
// been handled. A log is deleted only from its beginning, and a checkpoint has room for only
// so many gaps.
func (r *receiver) closeGaps(ctx context.Context) error {
	r.mu.Lock()
	g, partitions := r.group, slices.Clone(r.partitions)
	r.mu.Unlock()
	for _, p := range partitions {
		r.mu.Lock()
		known := p.checkpoint(r.mode, false)
		r.mu.Unlock()
		left := backlog{checkpoints: map[partitionID]checkpoint{p.id: known}, ends: map[partitionID]int64{p.id: known.frontier()}}
		gaps := cursor{backlog: left, topic: g.topics[p.topic], partition: p.id, matches: unfinished, maxBytes: maxFetch}
		for {
			if err := gaps.fill(ctx, r.conn); err != nil {
				return err
			}
			n := min(len(gaps.deliveries), copiesAtOnce)
			if deadline, bounded := ctx.Deadline(); n == 0 || bounded && time.Until(deadline) < commitTime {
				break // the rest of the time is for the last commit
			}
			for _, out := range r.publishAgain(ctx, gaps.deliveries[:n]) {
				if out.Err != nil {
					return out.Err
				}
			}
			r.mu.Lock()
			p.tracker, p.dirty = newTracker(known.from(int64(gaps.deliveries[n-1].Receipt.Tag)+1)), true
			r.mu.Unlock()
			gaps.deliveries, gaps.stored = gaps.deliveries[n:], gaps.stored[n:]
		}
	}
	return nil
}

// trimOnLeaving keeps finished messages from coming back when their idle group's offsets
// expire. A member may also leave before it has ever trimmed.
func (r *receiver) trimOnLeaving(ctx context.Context) {
	if !r.conn.cfg.TraitsOf(r.intake.Topic).DeadLetters { // those may have no other member for long
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, trimTime)
		defer cancel()
	}
	r.trimFinished(ctx)
}

// trimFinished deletes what is finished from the topics that have no retention.
func (r *receiver) trimFinished(ctx context.Context) {
	r.mu.Lock()
	floors := maps.Clone(r.untrimmed)
	r.mu.Unlock()
	if err := trim(ctx, r.client, floors); err != nil {
		if ctx.Err() == nil {
			r.conn.cfg.Logger.Warn("mq: finished messages stay on the broker's disk", "group", groupID(r.intake.Address), "error", err)
		}
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.untrimmed, func(id partitionID, floor int64) bool { return floors[id] == floor })
}
