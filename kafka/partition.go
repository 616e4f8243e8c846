package kafka

import (
	"slices"
	"time"

	"github.com/mq/mq/driver"
)

// crashingCount is the count of deliveries at which mq dead-letters a message unrun.
const crashingCount = 100

// partition is one that a receiver holds. The receiver's mutex guards it.
type partition struct {
	id    partitionID
	topic int // in the group's topics
	slot  *slot
	wait  time.Duration // for a rung of the ladder; otherwise 0

	tracker
	loaded, dirty bool
	source        driver.Source
	withdrawn     bool
	buffer        []driver.Delivery
	bytes         int // in buffer

	// A message that may kill its process is counted before it is delivered: it stays
	// staged until a commit has shown it in flight. After a crash that goes for all.
	staged       []driver.Delivery
	claimed      bool // a commit has said that it is held
	carefulUntil time.Time

	fetchedAt, restUntil time.Time
	lastStored           int64 // the timestamp of the last record fetched
	committed            int64
	failures             int
	failure              error
}

// active reports whether p is to be fetched and delivered.
func (p *partition) active() bool {
	return p.loaded && !p.withdrawn && (p.slot.phase == staying || p.slot.phase == lingering)
}

// take moves the first n buffered records into flight. The result is valid until the next fetch.
func (p *partition) take(n int) (batch []driver.Delivery, repeats bool) {
	batch, p.buffer, p.dirty = p.buffer[:n], p.buffer[n:], true
	for i := range batch {
		d := &batch[i]
		e := p.find(int64(d.Receipt.Tag))
		p.mark(e, inFlight)
		p.bytes -= d.Size()
		d.Receipt.Source, d.Redeliveries, repeats = p.source, int(e.deliveries), repeats || e.deliveries > 0
	}
	return batch, repeats
}

// deliverLocked fills the window from the partitions in turn.
func (r *receiver) deliverLocked() {
	now, room := time.Now(), r.window
	if r.closed || !r.private() && now.After(r.leaseEnd) {
		return
	}
	for _, p := range r.partitions {
		if p.prune(); p.wait == 0 {
			room -= p.counts[inFlight]
		}
	}
	for _, spare := range []bool{false, true} {
		eligible := func(p *partition) bool {
			return len(p.buffer) > 0 && p.wait == 0 && p.active() && p.slot.getsOnlySpareRoom(now) == spare
		}
		ready := 0
		for _, p := range r.partitions {
			if eligible(p) {
				ready++
			}
		}
		for room > 0 && ready > 0 {
			r.turn = (r.turn + 1) % len(r.partitions)
			if p := r.partitions[r.turn]; eligible(p) {
				n := min(max(room/ready, 1), len(p.buffer))
				r.lendLocked(p, n, now)
				if room -= n; len(p.buffer) == 0 {
					ready--
				}
			}
		}
	}
	for _, f := range r.fetchers {
		if f.full {
			f.wake.notify()
		}
	}
}

func (r *receiver) lendLocked(p *partition, n int, now time.Time) {
	batch, repeats := p.take(n)
	if !r.private() && (repeats || len(p.staged) > 0 || !p.claimed || now.Before(p.carefulUntil)) {
		p.staged = append(p.staged, batch...)
		r.wakeCommit.notify()
	} else {
		r.inbox.Deliver(batch)
	}
	clear(batch)
}

func (r *receiver) settleLocked(p *partition, e *entry, to progress) {
	p.mark(e, to)
	p.dirty = true
	switch {
	case to == returned:
		if !r.intake.Guest {
			e.deliveries++
		}
		r.interruptFetchLocked(p)
	case e.deliveries > 0:
		// The culprit is gone, and those behind it have had no turn.
		if e.deliveries >= crashingCount && r.intake.Mode == driver.Ordered {
			p.forgetDeliveries()
		}
		r.wakeCommit.notify() // before the next suspect runs
	}
	if p.slot.phase != staying {
		if e.straggler {
			e.straggler = false
			p.slot.stragglerEnded()
		}
		if p.counts[inFlight] == 0 {
			r.wakeCommit.notify()
		}
	}
}

// restartLocked has all that is unfinished in p delivered again, in order, from a new source.
func (r *receiver) restartLocked(p *partition) {
	for i := range p.entries {
		if e := &p.entries[i]; e.progress != finished {
			if p.mark(e, returned); e.straggler {
				e.straggler = false
				p.slot.stragglerEnded()
			}
		}
	}
	delete(r.sources, p.source)
	r.lastSource++
	p.source, p.buffer, p.bytes, p.staged, p.withdrawn, p.dirty = r.lastSource, nil, 0, nil, false, true
	r.sources[p.source] = p
	r.interruptFetchLocked(p)
}

// loseLocked takes back what mq has of p.
func (r *receiver) loseLocked(p *partition) {
	if !p.loaded {
		return
	}
	if !r.closed && p.wait == 0 {
		r.inbox.Lost(p.source)
	}
	r.restartLocked(p)
}

// withdrawLocked calls settled, with the mutex held, when mq is done with some partitions.
func (r *receiver) withdrawLocked(partitions []*partition, settled func()) {
	var waits []<-chan struct{}
	for _, p := range partitions {
		if p.withdrawn = true; p.loaded && p.wait == 0 {
			waits = append(waits, r.inbox.Withdraw(p.source))
		}
	}
	r.tasks.Go(func() {
		for _, done := range waits {
			select {
			case <-done:
			case <-r.tasks.Context().Done():
				return
			}
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		settled()
	})
}

// holdLocked takes a slot, or adds the partitions that it has gained.
func (r *receiver) holdLocked(number int) *slot {
	s := r.slots[number]
	if s == nil {
		s = &slot{number: number}
		r.slots[number] = s
	}
	for i, t := range r.group.topics {
		for _, index := range t.partitionsIn(number) {
			id := partitionID{t.name, index}
			if slices.ContainsFunc(s.partitions, func(p *partition) bool { return p.id == id }) {
				continue
			}
			p := &partition{id: id, topic: i, slot: s}
			if int(index) < t.rungs {
				p.wait = ladder[index]
			}
			s.partitions, r.partitions = append(s.partitions, p), append(r.partitions, p)
			r.wakeCommit.notify()
		}
	}
	return s
}

func (r *receiver) dropLocked(s *slot) {
	delete(r.slots, s.number)
	r.partitions = slices.DeleteFunc(r.partitions, func(p *partition) bool { return p.slot == s })
	for _, p := range s.partitions {
		delete(r.sources, p.source)
	}
}

// openLocked starts to read p from a checkpoint.
func (r *receiver) openLocked(p *partition, c checkpoint) {
	p.tracker, p.loaded = newTracker(c), true
	r.restartLocked(p)
}

// takePrivatelyLocked reads each partition that a private receiver lacks, from an offset or from 0.
func (r *receiver) takePrivatelyLocked(offsets map[partitionID]int64) {
	width := r.group.topics[0].width()
	for number := range width {
		if r.Addressable() && number != 0 && number != partitionOfLabel(r.intake.Group, width) {
			continue
		}
		if p := r.holdLocked(number).partitions[0]; !p.loaded {
			r.openLocked(p, checkpoint{floor: offsets[p.id]})
		}
	}
}
