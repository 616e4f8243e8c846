package nsq

import (
	"slices"
	"time"
)

// probeTime is how long a source may leave its room unused before it counts as empty,
// and how long an empty one keeps its place in a full window.
const probeTime = 10 * time.Millisecond

// window divides a receiver's window among its sources, since RDY limits only one.
//
// Those that have messages divide the free room, or take turns if there is too little.
// One that is empty costs them nothing: it has room for one message beyond the window,
// until that has been full for a moment. A busy member then takes nothing more.
type window struct {
	size      int
	turns     []*share // the one that has waited longest comes first
	fullSince time.Time
	timed     bool // divide will be called again soon
}

// share is one source's part in a window.
type share struct {
	held      int
	streaming bool // otherwise it takes one message at a time; see [pace]
	limit     int  // what it may hold

	empty     bool
	openSince time.Time // since when it has had room, and no message
}

// add takes in a source. One that is likely to have messages waits for its turn.
func (w *window) add(s *share, likely bool) {
	s.empty, w.turns = !likely, append(w.turns, s)
}

func (w *window) remove(s *share) {
	w.turns = slices.DeleteFunc(w.turns, func(other *share) bool { return other == s })
}

// arrived takes note that s has had its turn.
func (w *window) arrived(s *share) {
	if i := slices.Index(w.turns, s); i >= 0 {
		w.turns = append(slices.Delete(w.turns, i, i+1), s)
	}
	s.empty, s.openSince = false, time.Time{}
}

// divide sets every limit, and reports whether the mere passing of time will change one.
func (w *window) divide(now time.Time) (again bool) {
	free, forStreams, streams := w.size, w.size, 0
	for _, s := range w.turns {
		s.empty = s.empty || !s.openSince.IsZero() && now.Sub(s.openSince) >= probeTime
		if free -= s.held; s.streaming && !s.empty {
			streams++
		} else {
			forStreams -= s.held
		}
	}
	if free > 0 {
		w.fullSince = time.Time{}
	} else if w.fullSince.IsZero() {
		w.fullSince = now
	}
	full := free <= 0
	probing := !full || w.size > 0 && now.Sub(w.fullSince) < probeTime

	for _, s := range w.turns {
		room := 0
		switch {
		case s.empty && probing:
			room, again = 1, again || full
		case s.empty:
		case s.streaming:
			room = max(0, min(free, (forStreams+streams-1)/streams-s.held))
		default:
			room = max(0, min(free, 1))
		}
		if s.limit = min(s.held+room, w.size); s.empty || room == 0 {
			s.openSince = time.Time{}
			continue
		}
		if free, again = free-room, true; s.openSince.IsZero() {
			s.openSince = now
		}
	}
	return again
}
