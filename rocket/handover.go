package rocket

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// releaseGrace is how long a released message waits before it is copied. Mostly
	// its whole queue is given up by then, which needs no copy.
	releaseGrace = 200 * time.Millisecond

	// Waiting for a newer release is not crashing. So many redeliveries only slow the waiting down.
	mostWhileUnreadable = 8
)

// tend stores offsets, passes on released messages and gives up the queues that
// are no longer this member's. It reports whether there may soon be more to do.
func (m *member) tend(ctx context.Context) (busy bool, err error) {
	r := m.receiver
	var chores []func() error
	now := time.Now()
	r.mu.Lock()
	full := r.inFlight >= r.window-r.window/8
	watched := m.watchedLocked(now)
	for _, q := range watched {
		if q.longParked && q.pulling && !q.resting {
			q.askLocked(false, true)
		}
		if m.private() { // which has no offset to look at
			q.watchedAt = now
		}
	}
	for _, q := range m.queues {
		// An idle receiver is about to release what it has not started. Withdrawing
		// would keep those messages from the others until its handlers end.
		leaves := q.rewinding || q.queueID == m.vacated || q.drainedLocked(now, full)
		if !r.idleSince.IsZero() {
			leaves = q.inFlight == 0
		}
		if leaves && q.settled == nil {
			q.stopLocked()
			q.settled = r.inbox.Withdraw(q.source)
		}
		busy = busy || q.unwanted || q.settled != nil || len(q.released) > 0
		switch {
		case wait.Closed(q.settled):
			chores = append(chores, func() error { return m.giveUp(ctx, q) })
		case q.claimsRunningLocked(now):
			chores = append(chores, func() error { return q.claimRunning(ctx) })
		case len(q.released) > 0 && q.settled == nil && time.Since(q.releasedAt) >= releaseGrace:
			offsets := q.released
			q.released = nil
			chores = append(chores, func() error { return m.passOn(ctx, q, offsets) })
		case !m.private():
			write, soon := q.nextSaveLocked(now, slices.Contains(watched, q))
			if busy = busy || soon; write != nil {
				chores = append(chores, func() error { return write(ctx) })
			}
		}
	}
	r.deliverLocked()
	r.mu.Unlock()
	return busy || len(chores) > len(watched), driverkit.Each(chores, func(_ int, chore func() error) error { return chore() })
}

// giveUp hands over a queue that has been stopped. Its offset can pass a message that
// is unfinished only once that has been copied, which an ordered group cannot do. The
// checkpoint then says what is finished beyond it. A member of the first release reads no
// checkpoint, so while there is one, a queue with claims is kept for a later call.
func (m *member) giveUp(ctx context.Context, q *queue) error {
	r := m.receiver
	claimed, err := q.withdrawOffers(ctx)
	r.mu.Lock()
	holes, waits := q.holes(), claimed && m.mixed
	r.mu.Unlock()
	if err != nil || waits {
		return err
	}
	// This comes first, as there may be no time for the copies.
	stands, err := q.saveLast(ctx)
	if stands && r.mode == driver.Shared && len(holes) > 0 {
		if _, err := m.requeue(ctx, q, holes); err != nil && ctx.Err() == nil {
			r.client.cfg.Logger.Warn("mq: cannot copy an unfinished message, so the stored offset stays behind it", q.attributes("error", err)...)
		}
		_, err = q.saveLast(ctx)
	}
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	q.forgetLocked(false)
	wait.Notify(m.changed) // to unlock it, or take it again
	return nil
}

// leave gives up every queue and then the membership, which protects the locks.
func (m *member) leave(ctx context.Context) error {
	r := m.receiver
	m.leaving = true
	queues := m.served()
	r.mu.Lock()
	m.endClaimsLocked()
	for _, q := range queues {
		if q.unwanted = true; !r.closing && !q.outlived { // the broker has left the route
			r.inbox.Lost(q.source)
		}
		if q.stopLocked(); m.private() {
			q.forgetLocked(false)
		}
	}
	r.mu.Unlock()
	if m.private() {
		return nil
	}
	if err := m.answerClaims(ctx); err != nil {
		return err
	}
	for {
		if err := driverkit.Each(m.served(), func(_ int, q *queue) error { return m.giveUp(ctx, q) }); err != nil {
			return err
		}
		if len(m.served()) == 0 {
			break
		}
		if _, err := m.balance(ctx); err != nil {
			return err
		}
		if err := driverkit.Sleep(ctx, tick); err != nil {
			return err
		}
	}
	if err := m.control.unlock(ctx, r.members, m.self.session, slices.Collect(maps.Keys(m.locked))...); err != nil {
		return err
	}
	if err := errors.Join(m.advert.unlist(ctx), m.idler.unlist(ctx)); err != nil {
		return err
	}
	return m.control.unlist(ctx)
}

// passOn makes released messages available again.
func (m *member) passOn(ctx context.Context, q *queue, offsets []int64) error {
	unread, err := m.requeue(ctx, q, offsets)
	m.receiver.mu.Lock()
	defer m.receiver.mu.Unlock()
	if q.released = append(q.released, unread...); len(unread) > 0 {
		q.releasedAt = time.Now()
	}
	m.receiver.deliverLocked()
	return err
}

// requeue copies messages to the group's own topic, for any member. One that
// cannot be copied is put back for this receiver. They are read again, since a
// handler may have written to the body; unread are those that could not be, or
// for which there is no room yet.
func (m *member) requeue(ctx context.Context, q *queue, offsets []int64) (unread []int64, err error) {
	r := m.receiver
	slices.Sort(offsets)
	for len(offsets) > 0 {
		got, failure := m.control.read(ctx, q.queueID, cmp.Or(r.members, r.name), offsets[0], int(min(offsets[len(offsets)-1]-offsets[0]+1, pullCount)))
		if failure == nil && got.next <= offsets[0] {
			r.mu.Lock()
			defer r.mu.Unlock()
			if got.moved && !q.stopped {
				q.takeLocked(&got, nil)
			}
			return append(unread, offsets...), errors.Join(err, errors.New("the queue no longer has the offset of an unfinished message"))
		}
		if failure != nil {
			return append(unread, offsets...), failure
		}
		n, _ := slices.BinarySearch(offsets, got.next)
		covered := offsets[:n]
		records := slices.DeleteFunc(got.records, func(record remoting.Record) bool { return !slices.Contains(covered, record.QueueOffset) })
		copied, counts := make([]bool, len(records)), q.redeliveries(records)
		if !m.private() && len(records) > 0 {
			copies := make([]envelope, len(records))
			for i := range records {
				copies[i] = countedCopy(&records[i], counts[i])
			}
			err = cmp.Or(r.copy(ctx, copies, copied), err)
		}
		r.mu.Lock()
		for _, offset := range covered {
			i := slices.IndexFunc(records, func(record remoting.Record) bool { return record.QueueOffset == offset })
			if i < 0 {
				r.client.cfg.Logger.Error("mq: RocketMQ deleted a message before it was finished; see its fileReservedTime", q.attributes("offset", offset)...)
			}
			if i < 0 || copied[i] {
				q.finish(offset)
			} else if !q.putBackLocked(&records[i], counts[i]) {
				unread = append(unread, offset)
			}
		}
		q.touchLocked()
		r.mu.Unlock()
		if offsets = offsets[n:]; len(unread) > 0 && m.private() {
			break
		}
	}
	return append(unread, offsets...), err
}

// redeliveries returns the count that each of the unfinished records is to come back with.
func (q *queue) redeliveries(records []remoting.Record) []int {
	r := q.member.receiver
	r.mu.Lock()
	defer r.mu.Unlock()
	counts := make([]int, len(records))
	for i := range records {
		counts[i] = r.copyCount(q.topic, &records[i])
		if e := q.find(records[i].QueueOffset); e != nil {
			if counts[i] += int(e.deliveries); e.progress == released {
				counts[i]++
			}
		}
		if counts[i] > mostWhileUnreadable && decode(&records[i]).Unreadable != nil {
			counts[i] = mostWhileUnreadable
		}
	}
	return counts
}

// countedCopy carries a count in the property that RocketMQ's own clients have for one.
func countedCopy(record *remoting.Record, redeliveries int) envelope {
	e := duplicate(record)
	if redeliveries > 0 {
		e.properties = remoting.AppendProperty(e.properties, primitive.PropertyReconsumeTime, strconv.Itoa(redeliveries))
	}
	return e
}

// copyCount returns the count of a copy. Those are only in the group's own topic.
func (g *group) copyCount(topic string, record *remoting.Record) int {
	if topic != g.own.name {
		return 0
	}
	return int(min(max(number(record.Properties.Get(primitive.PropertyReconsumeTime)), 0), 1<<30))
}

// copy deals a page of copies among the queues of the group's own topic, and marks
// those that the brokers confirm. If it can, it avoids the queues that a running
// handler of this receiver is holding up.
func (r *receiver) copy(ctx context.Context, copies []envelope, copied []bool) error {
	to, err := r.client.resolve(ctx, r.address)
	if err != nil {
		return err
	}
	size := 1 + (len(copies)-1)/max(len(to.route.targets), 1)
	parts := slices.Collect(slices.Chunk(copies, size))
	queues := make([]target, len(parts))
	for i := range queues {
		for tries := max(len(to.route.targets), 1); tries > 0; tries-- {
			if queues[i], err = to.choose(""); err != nil {
				return err
			}
			if !r.holdsUp(to.name, queues[i]) {
				break
			}
		}
	}
	return driverkit.Each(parts, func(i int, part []envelope) error {
		return to.sendCopies(ctx, queues[i], part, copied[i*size:][:len(part)])
	})
}

// sendCopies sends a page of copies to one queue, and marks those that it stores.
func (d *destination) sendCopies(ctx context.Context, queue target, copies []envelope, copied []bool) error {
	// A batch has one compression and one timestamp, which ours do not depend on.
	foreign := func(e envelope) bool {
		return e.sysFlag != 0 || remoting.Properties(e.properties).Get(propertyMeta) == ""
	}
	if len(copies) > 1 && d.allowed != typeDelay && !slices.ContainsFunc(copies, foreign) {
		batch := envelope{properties: []byte(batchProperties), batch: true}
		for _, e := range copies {
			batch.body = remoting.AppendBatchItem(batch.body, e.properties, e.body)
		}
		if err := d.sendOne(ctx, queue, batch); !blamesAMessage(err) {
			for i := range copied {
				copied[i] = err == nil
			}
			return err
		}
	}
	return driverkit.Each(copies, func(i int, e envelope) error {
		err := d.sendOne(ctx, queue, e)
		copied[i] = err == nil
		return err
	})
}

func (r *receiver) holdsUp(topic string, to target) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	q := r.queueAtLocked(to.broker, queueID{topic, to.queue})
	return q != nil && (q.unwanted || !r.idleSince.IsZero())
}
