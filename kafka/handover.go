package kafka

import (
	"context"
	"slices"
	"time"
)

const (
	commitEvery = 200 * time.Millisecond

	// drainTime is how long a slot that is to move delivers nothing, for what is in flight to end.
	drainTime = delayMargin + 500*time.Millisecond
	// After that it gets only the room that no other slot wants, for spareTime. Under a backlog
	// it would otherwise never be idle; beside a job of hours it must not starve.
	spareTime = 30 * time.Second

	// carefulTime is how long after a crash each message is counted before it is delivered.
	carefulTime = 3 * time.Second
)

// slot is the unit that members share: a partition of the topic, and the one of the retry topic
// that has the same keys. Slot 0 also has the ladder.
type slot struct {
	number     int
	partitions []*partition
	phase
	since      time.Time
	stragglers int
}

// phase is how far a slot is on its way to another member. It moves only when nothing of it is
// in flight, so no message is repeated and no handler has a deadline.
type phase int

const (
	staying phase = iota
	draining
	// lingering slots are served again until their stragglers end, and then drain anew.
	lingering
	withdrawing
	// settled slots lack only their last commit.
	settled
)

func (t *topic) partitionsIn(slot int) (indexes []int32) {
	if slot == 0 {
		for rung := range t.rungs {
			indexes = append(indexes, int32(rung))
		}
	}
	if slot < t.width() {
		indexes = append(indexes, int32(t.rungs+slot))
	}
	return indexes
}

func (s *slot) enter(p phase) { s.phase, s.since = p, time.Now() }

func (s *slot) inFlight() (n int) {
	for _, p := range s.partitions {
		n += p.counts[inFlight]
	}
	return n
}

func (s *slot) getsOnlySpareRoom(now time.Time) bool {
	return s.phase == lingering && now.Sub(s.since) < spareTime
}

// markStragglers marks what is in flight, or with false nothing.
func (s *slot) markStragglers(mark bool) {
	s.stragglers = 0
	for _, p := range s.partitions {
		for i := range p.entries {
			e := &p.entries[i]
			if e.straggler = mark && e.progress == inFlight; e.straggler {
				s.stragglers++
			}
		}
	}
}

func (s *slot) stragglerEnded() {
	if s.stragglers--; s.stragglers == 0 && s.phase == lingering {
		s.enter(draining)
	}
}

// assignLocked takes the slots that the leader has given, and starts to give up the others.
func (r *receiver) assignLocked(share []int) {
	if r.closed {
		return
	}
	for _, number := range share {
		if s := r.holdLocked(number); s.phase == draining || s.phase == lingering {
			r.resumeLocked(s, staying)
		}
	}
	for number, s := range r.slots {
		if s.phase == staying && !slices.Contains(share, number) {
			s.enter(draining)
			r.wakeCommit.notify()
		}
	}
}

func (r *receiver) resumeLocked(s *slot, as phase) {
	s.enter(as)
	s.markStragglers(as == lingering)
	for _, p := range s.partitions {
		r.interruptFetchLocked(p)
	}
	r.wakeMover.notify()
	r.deliverLocked()
}

// advanceLocked takes each slot that is to move a step further.
func (r *receiver) advanceLocked() {
	for _, s := range r.slots {
		switch {
		case r.leaving && !r.moving:
			s.enter(settled)
		case r.closed, s.phase != draining:
		case s.inFlight() == 0:
			s.enter(withdrawing)
			r.withdrawLocked(s.partitions, func() {
				s.enter(settled)
				r.wakeCommit.notify()
			})
		case time.Since(s.since) > drainTime:
			r.resumeLocked(s, lingering)
		}
	}
}

func (r *receiver) keepCommitting(ctx context.Context) {
	for r.wakeCommit.wait(ctx, commitEvery) && r.persistWithCoordinator(ctx, r.load) && r.persistWithCoordinator(ctx, r.commit) {
		r.mu.Lock()
		if r.leaving && len(r.slots) == 0 {
			r.saved.notify()
		}
		r.mu.Unlock()
	}
}

// load reads the checkpoints of new partitions.
func (r *receiver) load(ctx context.Context) error {
	r.mu.Lock()
	g, closed := r.group, r.closed
	fresh := slices.DeleteFunc(slices.Clone(r.partitions), func(p *partition) bool { return p.loaded })
	r.mu.Unlock()
	if len(fresh) == 0 || closed {
		return nil
	}
	stored, err := readCheckpoints(ctx, r.client, g.id, g.topics...)
	if err != nil {
		return err
	}
	unknown := map[partitionID]int64{}
	for _, p := range fresh {
		if _, known := stored[p.id]; !known {
			unknown[p.id] = earliest
		}
	}
	// Without a leader the others must not wait: a fetch from 0 finds the beginning too.
	oldest, _ := listOffsets(ctx, r.client, unknown)

	r.mu.Lock()
	defer r.mu.Unlock()
	if fixed := modeIn(stored); r.mode == openMode {
		r.mode = fixed
	} else if fixed != openMode && fixed != r.mode {
		return errOtherMode
	}
	for _, p := range fresh {
		c, known := stored[p.id]
		if !known {
			c.floor = max(oldest[p.id], 0)
		}
		if c.held {
			p.carefulUntil = time.Now().Add(carefulTime)
		}
		if r.slots[p.slot.number] == p.slot {
			r.openLocked(p, c)
		}
	}
	return nil
}

// saving is one partition's part in a commit.
type saving struct {
	*partition
	was    checkpoint
	from   uint64 // its source
	staged int
}

// commit saves what has changed, and then delivers or gives up what waited for that.
func (r *receiver) commit(ctx context.Context) error {
	r.mu.Lock()
	r.advanceLocked()
	g, as, checkpoints := r.group, r.membership, map[partitionID]checkpoint{}
	var savings []saving
	var leaving []*slot
	for _, s := range r.slots {
		if s.phase == settled {
			leaving = append(leaving, s)
		}
		for _, p := range s.partitions {
			if p.loaded && (p.dirty || s.phase == settled) {
				checkpoints[p.id], p.dirty = p.checkpoint(r.mode, s.phase != settled), false
				savings = append(savings, saving{p, checkpoints[p.id], uint64(p.source), len(p.staged)})
			}
		}
	}
	r.mu.Unlock()

	whole, err := true, error(nil)
	if len(checkpoints) > 0 {
		whole, err = g.commit(ctx, r.client, as, checkpoints)
	}
	if err == nil && len(leaving) > 0 && !whole {
		r.conn.cfg.Logger.Warn("mq: too many unfinished messages lie among finished ones, so some of those will come again", "group", g.id)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range savings {
		if err != nil {
			s.dirty = true
			continue
		}
		if g.topics[s.topic].trimmed && s.was.floor != s.committed {
			r.untrimmed[s.id] = s.was.floor
		}
		s.claimed, s.committed = true, s.was.floor
		if s.staged > 0 && s.from == uint64(s.source) && r.sources[s.source] != nil && !s.withdrawn && !r.closed {
			r.inbox.Deliver(s.partition.staged[:s.staged])
			s.partition.staged = slices.Delete(s.partition.staged, 0, s.staged)
		}
	}
	if isRebalancing(err) { // the next assignment wakes it
		r.hurry.notify()
		return nil
	}
	for _, s := range leaving {
		if err == nil && r.slots[s.number] == s {
			if r.dropLocked(s); !r.closed {
				r.wakeJoin.notify()
			}
		}
	}
	return err
}
