package mq

import (
	"maps"
	"time"

	"github.com/mq/mq/driver"
)

// progress is what this member knows of a message that it has handed back, where
// retries wait in memory and the broker's copy knows nothing of them.
type progress struct {
	tried     bool
	attempts  int
	dueAt     time.Time
	timestamp time.Time // tells apart messages that share an ID
}

// remember keeps the progress of l, in case it comes back to this member.
func (s *subscription) remember(l *lease) {
	const plenty = 10_000
	if s.mode == driver.Shared || !l.tried && !l.suspect {
		return
	}
	if s.progress == nil {
		s.progress = map[string]progress{}
	} else if len(s.progress)%plenty == plenty-1 { // most have gone to other members
		now := time.Now()
		maps.DeleteFunc(s.progress, func(_ string, p progress) bool { return p.dueAt.Before(now) })
	}
	s.progress[l.ID] = progress{l.tried, l.Attempts, l.DueAt, l.Timestamp}
}

// recall undoes remember, and reports whether l is in the middle of its retries.
func (s *subscription) recall(l *lease) bool {
	if len(s.progress) == 0 {
		return false
	}
	p, ok := s.progress[l.ID]
	if !ok || !p.timestamp.Equal(l.Timestamp) && !l.Timestamp.Equal(l.received) {
		return false
	}
	delete(s.progress, l.ID)
	l.Attempts, l.DueAt, l.tried = p.attempts, p.dueAt, p.tried
	l.Redeliveries = 0 // this process has outlived them
	return p.tried
}
