package consume

import (
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/list"
)

// keyQueue bounds how many messages of one key are under way, and lines up the rest.
// In an ordered group the bound is one, and a message keeps its place through retries.
type keyQueue struct {
	key      string
	waiting  list.List[lease]
	placed   int // messages that have a place
	isolated int // of those, suspects
	// lingering attempts have lost or answered their message, and keep its place until they return.
	lingering int
}

// keyOf returns "" where keys do not matter.
func (s *Subscription) keyOf(l *lease) string {
	switch {
	case s.keyLimit == 0:
		return ""
	case s.Mode == driver.Ordered && l.OrderKey != "":
		return l.OrderKey
	}
	return l.Key
}

func (s *Subscription) keyIsFullLocked(l *lease) bool {
	q := s.keys[s.keyOf(l)]
	return q != nil && q.placed+q.lingering >= s.keyLimit
}

// joinKeyLocked reports whether l has a place. If not, it is resumed when it gets one.
func (s *Subscription) joinKeyLocked(l *lease) bool {
	key := s.keyOf(l)
	if key == "" {
		return true
	}
	if l.keyQueue == nil {
		if l.keyQueue = s.keys[key]; l.keyQueue == nil {
			l.keyQueue = &keyQueue{key: key}
			s.keys[key] = l.keyQueue
		}
	} else if q := l.keyQueue; q.placed+q.lingering <= s.keyLimit {
		return true
	} else { // its last attempt has yet to return
		q.placed--
		q.waiting.PushFront(&l.inKey, l)
		s.setAsideLocked(l, true)
		return false
	}
	q := l.keyQueue
	if q.waiting.Len() == 0 && q.placed+q.lingering < s.keyLimit {
		q.placed++
		return true
	}
	q.waiting.Push(&l.inKey, l)
	s.setAsideLocked(l, true)
	return false
}

// leaveKeyLocked gives up the place of l, or its wait for one.
func (s *Subscription) leaveKeyLocked(l *lease) {
	q := l.keyQueue
	if q == nil {
		return
	}
	if l.keyQueue = nil; l.inKey.Linked() {
		l.inKey.Unlink()
	} else {
		q.placed--
	}
	s.advanceKeyLocked(q)
}

// advanceKeyLocked gives the free places of a key to the messages that wait.
func (s *Subscription) advanceKeyLocked(q *keyQueue) {
	for l := q.waiting.Front(); l != nil && q.placed+q.lingering < s.keyLimit; l = q.waiting.Front() {
		// One that is about to be handed back must not start, or be copied, on its way.
		if l.session.losing || l.session.leavingLocked(l.Receipt.Source) {
			break
		}
		l.inKey.Unlink()
		q.placed++
		s.setAsideLocked(l, false)
		s.resumeLocked(l)
		s.wakeWorkerLocked()
	}
	if q.placed+q.lingering+q.waiting.Len() == 0 {
		delete(s.keys, q.key)
	}
}

// keyLimitOf returns 0 where keys do not matter.
func keyLimitOf(cfg *Config) int {
	if cfg.Mode == driver.Ordered {
		return 1
	}
	return cfg.KeyConcurrency
}
