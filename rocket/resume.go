package rocket

import (
	"context"
	"time"

	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// clockSkew is allowed for between this host and a broker.
	clockSkew = time.Minute
	// strayLife outlasts the two minutes for which a broker keeps a silent socket.
	strayLife = 150 * time.Second
	// waryPeriod is how long after a crash every delivery is counted before it is
	// made. A message that kills at once leaves no time to do that afterwards.
	waryPeriod = 2 * time.Second
)

// resumption is where a queue is to be served from.
type resumption struct {
	checkpoint
	journal *journal // nil for a private receiver
	sends   recentSends
	// interrupted says that the last session to serve it did not give it up, and
	// crashed that nobody knows how far it came.
	interrupted, crashed bool
	// found is the offset that the broker had.
	found int64
}

// recollection is what a member knew of a queue when it stopped serving it. That is
// more than the broker knows after a cut link, or when it was killed and has gone
// back to the offsets that it last wrote to disk.
type recollection struct {
	checkpoint
	journal *journal
	stored  int64
	sends   recentSends
	// overshot says that the queue ended before the offset that was pulled.
	overshot  bool
	onReplica bool
}

// outranks reports whether nobody has served the queue or reset its offset since.
func (was *recollection) outranks(j *journal, offset int64) bool {
	switch {
	case offset > was.floor:
		return false
	case was.onReplica:
		return true
	case !was.held, j.owner != 0 && !j.kept():
		return false
	case j.serial < was.journal.serial: // the broker has forgotten
		return true
	}
	// The link may have been cut between this member's last save and its reply.
	unconfirmed := j.serial == was.journal.serial+1 && j.owner == was.journal.writer
	return (j.serial == was.journal.serial || unconfirmed) && offset >= was.stored
}

// resume signs for a queue that has been locked, and finds where to serve it from.
func (m *member) resume(ctx context.Context, id queueID) (from resumption, err error) {
	r, s := m.receiver, m.control.session
	j, saved, reset, err := takeJournal(ctx, s, id, r.name, m.self.session)
	if err != nil {
		return from, err
	}
	from = resumption{checkpoint: saved, journal: j, interrupted: saved.held, crashed: saved.held, found: saved.floor}

	r.mu.Lock()
	was := m.former[id]
	r.mu.Unlock()
	var recalled bool // the queue still has what this member pulled from it
	if was != nil && !was.overshot {
		if recalled, err = s.stillHas(ctx, id, r.members, was.last); err != nil {
			return from, err
		}
	}
	if recalled {
		from.sends = was.sends
	}
	last, sound := saved.last, true
	switch {
	case was != nil && !recalled && (was.overshot || was.held):
		last, sound, from.floor = was.last, false, min(from.floor, was.floor)
	case recalled && !reset && was.outranks(j, saved.floor):
		from.checkpoint, from.interrupted, from.crashed = was.checkpoint, true, false
	default:
		sound, err = s.stillHas(ctx, id, r.members, last)
	}
	if err == nil && !sound {
		from.checkpoint, err = m.goBack(ctx, id, from.floor, last.intact)
	}
	if err != nil {
		return from, err
	}
	from.held = true // before anything is delivered, so that a crash shows
	_, err = j.save(ctx, s, from.checkpoint, saved.floor)
	return from, err
}

// stillHas reports whether a queue is the one that a landmark was taken from. If
// the broker has deleted that message for its age, or is a replica that has yet to get
// it, it is taken to be.
func (s *session) stillHas(ctx context.Context, id queueID, group string, last landmark) (bool, error) {
	if last.after == 0 {
		return true, nil
	}
	got, err := s.read(ctx, id, group, last.after-1, 1)
	if err != nil || len(got.records) == 0 {
		return got.end >= last.after || s.replica, err
	}
	return fingerprint(&got.records[0]) == last.sum, nil
}

// goBack finds where to serve a queue that has lost its tail in a fail-over, or has
// been deleted and made again. Some of what it holds below the floor may be new. That
// was written after the queue was last intact, or at any time if it never was.
func (m *member) goBack(ctx context.Context, id queueID, floor int64, intact time.Time) (c checkpoint, err error) {
	r := m.receiver
	if intact.IsZero() {
		c.floor, err = m.control.bound(ctx, remoting.GetMinOffset, id, r.members)
	} else {
		c.floor, err = m.control.offsetSince(ctx, id, r.members, intact.Add(-clockSkew), remoting.GetMinOffset)
	}
	if c.floor = min(c.floor, floor); err == nil {
		r.client.cfg.Logger.Warn("mq: a RocketMQ queue has lost messages that it had, so some before them will be repeated",
			"topic", id.topic, "group", r.name, "broker", m.broker.name, "queue", id.index, "from", floor, "to", c.floor)
	}
	return c, err
}
