package consume

import (
	"maps"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/stored"
)

// progress is what this member knows of a message that it has handed back, where
// retries wait in memory and the broker's copy knows nothing of them.
type progress struct {
	attempts     int
	copyFailures int
	rejection    string
	dueAt        time.Time
	timestamp    time.Time // tells apart messages that share an ID
}

// retriesInPlace reports whether a retry waits here, and not as a copy in the broker.
// A dead letter that waited there could not be listed or redriven meanwhile.
func (s *Subscription) retriesInPlace() bool {
	return s.Mode != driver.Shared || stored.IsDeadLetterTopic(s.Queue.Topic)
}

// rememberLocked keeps the progress of l, in case it comes back to this member.
func (s *Subscription) rememberLocked(l *lease) {
	const plenty = 10_000
	if l.copyFailures == 0 && (!l.tried || !s.retriesInPlace()) {
		return
	}
	if s.progress == nil {
		s.progress = map[string]progress{}
	} else if len(s.progress)%plenty == plenty-1 { // most have gone to other members
		longAgo := time.Now().Add(-2 * copyBackoff.Max)
		maps.DeleteFunc(s.progress, func(_ string, p progress) bool { return p.dueAt.Before(longAgo) })
	}
	s.progress[l.ID] = progress{l.Attempts, l.copyFailures, l.rejection, l.DueAt, l.Timestamp}
}

// recallLocked undoes remember, and reports whether l is in the middle of its retries.
func (s *Subscription) recallLocked(l *lease) bool {
	if len(s.progress) == 0 {
		return false
	}
	p, ok := s.progress[l.ID]
	if !ok || !p.timestamp.Equal(l.Timestamp) && !l.Timestamp.Equal(l.received) {
		return false
	}
	delete(s.progress, l.ID)
	if l.Attempts > p.attempts { // another member has taken it further
		return false
	}
	l.Attempts, l.copyFailures, l.rejection, l.DueAt, l.tried = p.attempts, p.copyFailures, p.rejection, p.dueAt, true
	l.Redeliveries, l.suspect = 0, false // this process has outlived them
	return true
}
