package nsq

import (
	"testing"
	"time"
)

func TestSourcesWithMessagesShareExactlyTheWindow(t *testing.T) {
	for _, size := range []int{1, 2, 3, 16, 100} {
		w, now := window{size: size}, time.Now()
		full, empty := []*share{{}, {}, {}}, &share{}
		for _, s := range full {
			w.add(s, true)
		}
		w.add(empty, false)
		taken := map[*share]int{}
		for round := range 300 {
			for range 2 { // the second time they stream
				w.divide(now)
				for _, s := range full {
					if s.limit > s.held {
						taken[s]++
						s.held, s.streaming = s.limit, true
						w.arrived(s)
					}
				}
			}
			if held := full[0].held + full[1].held + full[2].held; held != size || empty.limit != 1 {
				t.Fatalf("window %d, round %d: %d held, and room for %d from the empty source", size, round, held, empty.limit)
			}
			w.divide(now)
			now = now.Add(probeTime)
			if again := w.divide(now); again || empty.limit != 0 {
				t.Fatalf("window %d has stayed full: again is %v, and the empty source may take %d", size, again, empty.limit)
			}
			for _, s := range full {
				s.held = 0
			}
		}
		for _, s := range full {
			if taken[s] < 100 {
				t.Errorf("window %d: a source had %d turns in 300 rounds", size, taken[s])
			}
		}
	}
}

func TestASourceThatRunsDryGivesUpItsShare(t *testing.T) {
	w, now := window{size: 10}, time.Now()
	dry, busy := &share{streaming: true}, &share{streaming: true, held: 5}
	w.add(dry, true)
	w.add(busy, true)
	if again := w.divide(now); !again || busy.limit != 5 {
		t.Fatalf("again is %v, and the busy source may hold %d", again, busy.limit)
	}
	if w.divide(now.Add(probeTime)); busy.limit != 10 || dry.limit != 1 {
		t.Errorf("limits %d and %d", busy.limit, dry.limit)
	}
}
