package rocket

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// renewalCheck is how often dead letters are looked at, at the least.
	renewalCheck = 5 * time.Minute
	// soonestRenewal is a third of the shortest retention that a broker can be set to.
	soonestRenewal = 20 * time.Minute
)

// renewer keeps a group's dead letters from the broker's retention, by moving each
// that has grown old to the end of its queue. It takes a queue's lock as a reader
// does, so no reader sees a letter twice or misses one.
type renewer struct {
	// group is that of the dead letters' readers.
	*group
	of *receiver
}

// run works until the receiver closes. It finishes the page that it is moving, since
// half of that would leave duplicates.
func (n renewer) run(wanted context.Context) {
	ctx := n.of.workers.Alive()
	for wait, failures := time.Second, 0; driverkit.Sleep(wanted, wait) == nil; {
		wait = renewalCheck
		route, err := n.topic.find(wanted)
		if route != nil {
			for _, share := range route.shares {
				age, failure := n.sweep(ctx, share)
				if err = errors.Join(err, failure); age > 0 {
					wait = min(wait, age/2)
				}
			}
		}
		if err == nil || wanted.Err() != nil {
			failures = 0
		} else if failures++; driverkit.WorthLogging(failures) {
			n.client.cfg.Logger.Warn("mq: cannot renew dead letters; trying again", "topic", n.topic.name, "error", err)
		}
	}
}

// sweep renews what is due on one broker, and returns the age at which that is.
func (n renewer) sweep(ctx context.Context, share share) (age time.Duration, err error) {
	looking := n.of.workers.Wanted()
	s, err := share.broker.session(looking)
	if err != nil {
		return 0, err
	}
	// What may wait in the broker's timer is safe from its retention too.
	age = s.longestDelay / 2
	var oldest []time.Time
	for index := range share.reads {
		stored, err := n.oldestUnread(looking, s, queueID{n.topic.name, index})
		if err != nil {
			return age, err
		}
		oldest = append(oldest, stored)
	}
	if slices.ContainsFunc(oldest, func(stored time.Time) bool { return !stored.IsZero() && time.Since(stored) > soonestRenewal }) {
		age = min(age, n.observedAge(looking, s))
	}
	for index, stored := range oldest {
		if !stored.IsZero() && time.Since(stored) > age && looking.Err() == nil {
			// Taking the next to come due as well saves a turn for each.
			err = errors.Join(err, n.renew(ctx, share.broker, queueID{n.topic.name, index}, time.Now().Add(-age/2)))
		}
	}
	return age, err
}

// oldestUnread returns when that letter of a queue was stored, or zero if there is none.
func (n renewer) oldestUnread(ctx context.Context, s *session, q queueID) (time.Time, error) {
	end, err := s.bound(ctx, remoting.GetMaxOffset, q, n.members)
	if err != nil || end == 0 {
		return time.Time{}, err
	}
	from, _, err := s.offset(ctx, q, n.name)
	if err != nil || end <= from {
		return time.Time{}, err
	}
	stored, _, err := s.storedAt(ctx, q, n.members, from)
	return stored, err
}

// storedAt returns when the first message from an offset on was stored, or zero if
// there is none, and whether the broker has deleted the one at that offset.
func (s *session) storedAt(ctx context.Context, q queueID, group string, from int64) (_ time.Time, deleted bool, err error) {
	got, err := s.read(ctx, q, group, from, 1)
	if deleted = err == nil && got.first > from; deleted {
		got, err = s.read(ctx, q, group, got.first, 1)
	}
	if err != nil || len(got.records) == 0 {
		return time.Time{}, deleted, err
	}
	return time.UnixMilli(got.records[0].Stored), deleted, nil
}

// observedAge is half of how far back the broker has kept the group's topic, if it
// has deleted any. That is all there is to go by where its settings may not be read,
// and where a full disk makes it delete sooner than they say.
func (n renewer) observedAge(ctx context.Context, s *session) time.Duration {
	stored, deleted, _ := s.storedAt(ctx, queueID{n.of.topic.name, 0}, n.of.members, 0)
	if !deleted || stored.IsZero() {
		return s.longestDelay
	}
	return max(time.Since(stored)/2, soonestRenewal)
}

// renew moves the letters of a queue that were stored before a time. It joins the
// readers as one that wants no share, so that its lock is freed if it dies. It leaves
// the work to any other reader, which has a renewer too unless it is only passing.
func (n renewer) renew(ctx context.Context, b *broker, q queueID, before time.Time) error {
	reading := n.of.address == n.address
	if reading {
		if !n.of.vacate(b, q) {
			return nil
		}
		defer n.of.reoccupy()
	}
	s, err := b.dial(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = s.Close() }()
	if err := s.checkRead(ctx, q.topic, n.name); err != nil { // which creates the group
		return err
	}
	self := identity{receiver: newID(), session: newID() | keepsJournal, idle: true}
	defer func() { _ = s.unlock(ctx, n.members, self.session, q) }() // or else it expires
	hold := func() (bool, error) {
		for began := time.Now(); ; {
			wanted, err := n.wanted(ctx, s, self)
			if err != nil || wanted && !reading || n.of.workers.Wanted().Err() != nil {
				return false, err
			}
			held, err := s.lock(ctx, n.members, self.session, q)
			if err != nil || held[q] || !reading || time.Since(began) > time.Minute {
				return held[q], err
			}
			_ = driverkit.Sleep(n.of.workers.Wanted(), 4*tick) // for the reader's handlers to end
		}
	}
	if held, err := hold(); !held {
		return err
	}
	j, c, end, err := n.take(ctx, s, q, self.session)
	for more := err == nil; more; {
		if more, err = n.movePage(ctx, s, q, &c, before); err != nil {
			more = false
		}
		if _, unsaved := j.save(ctx, s, c, unsure); unsaved != nil {
			return errors.Join(err, unsaved)
		}
		if more = more && c.floor < end; more {
			more, err = hold()
		}
	}
	return err
}

// wanted keeps self listed among the readers, and reports whether any of them wants queues.
func (n renewer) wanted(ctx context.Context, s *session, self identity) (bool, error) {
	if err := s.heartbeat(ctx, consumer, n.members, self.String()); err != nil {
		return false, err
	}
	clients, err := s.clients(ctx, n.members)
	return slices.ContainsFunc(slices.Collect(maps.Values(roster(clients))), func(id identity) bool { return !id.idle }), err
}

// take signs for a locked queue, and finds what is unread in it and where it ends.
func (n renewer) take(ctx context.Context, s *session, q queueID, session int64) (j *journal, c checkpoint, end int64, err error) {
	j, c, _, err = takeJournal(ctx, s, q, n.name, session)
	var sound bool
	if err == nil {
		sound, err = s.stillHas(ctx, q, n.members, c.last)
	}
	if err != nil {
		return nil, c, 0, err
	}
	if !sound { // nothing says which are finished, and a repeat is better than a loss
		c = checkpoint{}
	}
	// The broker stores no offset while it has a reset to tell of.
	got, err := s.read(ctx, q, n.name, c.floor, 1)
	if got.reset {
		c = checkpoint{floor: got.next}
	}
	return j, c, got.end, err
}

// vacate has the receiver give up a queue until reoccupy, and reports whether it has it.
func (r *receiver) vacate(b *broker, id queueID) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	q := r.queueAtLocked(b, id)
	if q != nil {
		q.member.vacated = id
		wait.Notify(q.member.changed)
	}
	return q != nil
}

func (r *receiver) reoccupy() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, m := range r.attending {
		m.vacated = queueID{}
		wait.Notify(m.changed)
	}
}

// movePage copies the old letters of the page at c's floor, and moves c past them.
func (n renewer) movePage(ctx context.Context, s *session, q queueID, c *checkpoint, before time.Time) (more bool, err error) {
	got, err := s.read(ctx, q, n.members, c.floor, pullCount)
	if err != nil || got.next <= c.floor {
		return false, err
	}
	var copies []envelope
	var offsets []int64
	next := got.next
	for i := range got.records {
		record := &got.records[i]
		if record.Stored >= before.UnixMilli() {
			next = record.QueueOffset
			break
		}
		if c.unfinished(record.QueueOffset, record.QueueOffset+1) > 0 {
			copies, offsets = append(copies, duplicate(record)), append(offsets, record.QueueOffset)
		}
	}
	if got.moved {
		n.client.cfg.Logger.Error("mq: RocketMQ deleted dead letters before they were renewed; see its fileReservedTime",
			"topic", q.topic, "broker", s.broker.name, "queue", q.index, "from", c.floor, "to", next)
	}
	copied := make([]bool, len(copies))
	if len(copies) > 0 {
		err = n.append(ctx, s, q, got.end, copies, copied)
	}
	rest := checkpoint{floor: next, last: c.last}
	if failed := slices.Index(copied, false); failed >= 0 {
		rest.floor = offsets[failed]
		at := rest.floor
		for i := failed; i < len(offsets); i++ {
			if !copied[i] {
				rest.add(span{from: at, to: offsets[i]})
				at = offsets[i] + 1
			}
		}
		rest.add(span{from: at, to: next})
	}
	for _, s := range spansFrom(c.spans, next) {
		rest.add(s)
	}
	*c = rest
	return next == got.next, err
}

// append stores copies in a queue that ended at end, and waits until a reader would
// find them there. If its broker takes no more, they go to another.
func (n renewer) append(ctx context.Context, s *session, q queueID, end int64, copies []envelope, copied []bool) error {
	to, err := n.client.resolve(ctx, n.address)
	if err != nil {
		return err
	}
	queue := target{s.broker, q.index}
	if !slices.Contains(to.route.targets, queue) {
		if queue, err = to.choose(""); err != nil {
			return err
		}
		return to.sendCopies(ctx, queue, copies, copied)
	}
	if err := to.sendCopies(ctx, queue, copies, copied); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, n.client.cfg.WriteTimeout)
	defer cancel()
	for try := 1; ; try++ {
		indexed, err := s.bound(ctx, remoting.GetMaxOffset, q, n.members)
		if err == nil && indexed >= end+int64(len(copies)) {
			return nil
		}
		if err == nil {
			err = driverkit.Sleep(ctx, driverkit.Backoff{First: time.Millisecond, Max: tick}.After(try))
		}
		if err != nil {
			return fmt.Errorf("waiting for the copies to show: %w", err)
		}
	}
}
