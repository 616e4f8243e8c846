package rocket

import (
	"slices"
	"time"
)

// A member to which nothing happens asks its broker for little, and at the same moments
// as the client's other members, so that their requests share writes and wake-ups.
const (
	// quietAfter is how long nothing must have happened, and quietPeriod then paces the member's rounds.
	quietAfter, quietPeriod = time.Second, 10 * time.Second
	// quietRouteLife stands in for routeLife.
	quietRouteLife = 20 * time.Second
	// quietHold is how long a pull is parked when all that came before it is finished.
	quietHold = 3 * time.Minute
)

var epoch = time.Now()

// untilNext returns the time to the next multiple of a period, which all members share.
func untilNext(period time.Duration) time.Duration { return period - time.Since(epoch)%period }

// assessQuiet says whether the member is quiet, given when it last had something to do.
// Through the proxy none is, since that may not pass on a change of members.
func (m *member) assessQuiet(activeAt time.Time) bool {
	r := m.receiver
	r.mu.Lock()
	defer r.mu.Unlock()
	m.quiet = time.Since(activeAt) >= quietAfter && !r.client.proxied
	for _, q := range m.queues {
		m.quiet = m.quiet && (!q.changed || m.private()) && q.failures == 0 && len(q.offers) == 0
	}
	return m.quiet
}

// routeLife is how long the receiver's routes may serve.
func (r *receiver) routeLife() time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	quiet := len(r.attending) > 0 && len(r.troubles) == 0
	for _, m := range r.attending {
		quiet = quiet && m.quiet
	}
	if quiet {
		return quietRouteLife
	}
	return routeLife
}

// watchedLocked returns the queues to look at for a reset or a deletion, of which a parked pull
// is not told. A quiet member takes one in turn, and if that has changed, is quiet no more.
func (m *member) watchedLocked(now time.Time) (due []*queue) {
	for _, q := range m.queues {
		if q.next > 0 && !q.stopped && now.Sub(q.watchedAt) >= watchPeriod {
			due = append(due, q)
		}
	}
	if !m.quiet || len(due) == 0 {
		return due
	}
	inOwnTopic := func(q *queue) bool { return q.topic != m.receiver.topic.name }
	if others := slices.DeleteFunc(slices.Clone(due), inOwnTopic); len(others) > 0 {
		due = others
	}
	return []*queue{slices.MinFunc(due, func(a, b *queue) int { return a.watchedAt.Compare(b.watchedAt) })}
}
