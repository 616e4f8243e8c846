package rocket

import (
	"bytes"
	"hash/maphash"
	"strconv"
	"time"

	"github.com/mq/mq/rocket/internal/remoting"
)

// A send is remembered for sendMemory at least, or until sendsKept more have come.
const sendMemory, sendsKept = time.Minute, 8192

var sendSeed = maphash.MakeSeed()

// sendOf tells apart the sends of delayed and half messages, and is 0 for others.
// Another client may send such a message on, but not with its time of birth.
func sendOf(r *remoting.Record) uint64 {
	if !bytes.Contains(r.Properties, []byte(propertyHalf)) {
		return 0
	}
	token := r.Properties.Get(propertyHalf)
	if token == "" {
		return 0
	}
	return maphash.String(sendSeed, token+strconv.FormatInt(r.Born, 10))
}

// recentSends has the offset at which each of a queue's latest sends first came. A
// broker that is killed runs its timer again from the last checkpoint, and so puts
// the same messages in their queues a second time.
type recentSends struct {
	newer, older map[uint64]int64
	began        time.Time
}

// repeats reports whether a send has come at a lower offset, and otherwise notes it.
func (s *recentSends) repeats(send uint64, offset int64) bool {
	first, known := s.newer[send]
	if !known {
		first, known = s.older[send]
	}
	if known {
		return first < offset
	}
	if s.newer == nil || len(s.newer) >= sendsKept || time.Since(s.began) >= sendMemory {
		s.newer, s.older, s.began = map[uint64]int64{}, s.newer, time.Now()
	}
	s.newer[send] = offset
	return false
}
