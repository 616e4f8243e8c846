package rocket

import (
	"slices"

	"github.com/mq/mq/driver"
)

// readAhead bounds what a receiver keeps beyond its window over all its queues, unless
// that is one message.
const readAhead = 8 << 20

// countLocked changes the size of what waits for the window.
func (q *queue) countLocked(bytes int) {
	q.waitingBytes += bytes
	q.member.receiver.waitingBytes += bytes
}

// reserveLocked sets the room that is kept for the queue's pull.
func (q *queue) reserveLocked(bytes int) {
	q.member.receiver.reservedBytes += bytes - q.reservedBytes
	q.reservedBytes = bytes
}

// hasRoomLocked reports whether so much more may wait. A queue's next page is taken to be like its last.
func (r *receiver) hasRoomLocked(bytes int) bool {
	taken := r.waitingBytes + r.reservedBytes
	return taken == 0 || taken+bytes <= readAhead
}

// unblockLocked pulls the queues that have waited for room, the longest first.
func (r *receiver) unblockLocked() {
	for len(r.blocked) > 0 && r.blocked[0].member.pullingLocked() && r.hasRoomLocked(r.blocked[0].pageBytes) {
		q := r.blocked[0]
		r.blocked = slices.Delete(r.blocked, 0, 1)
		q.startPullLocked(false)
	}
}

// fitLocked returns those of a page's messages for which there is room, and cuts the
// page there. Nobody knows the size of what a parked pull will bring.
func (q *queue) fitLocked(got *page, deliveries []driver.Delivery) []driver.Delivery {
	r := q.member.receiver
	fitting, free, taken := len(deliveries), r.window-r.inFlight-r.kept, r.waitingBytes+r.reservedBytes
	if q.drain.paused {
		free = 0
	}
	q.pageBytes = 0
	for i := range deliveries {
		size := deliveries[i].Size()
		if q.pageBytes += size; i < free || i > fitting {
			continue
		}
		if taken > 0 && taken+size > readAhead {
			fitting, got.next = i, int64(deliveries[i].Receipt.Tag)
		}
		taken += size
	}
	return deliveries[:fitting]
}
