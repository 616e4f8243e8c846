package scan

// firstStretch is several times what a broker may deliver out of turn.
const firstStretch = 32 << 10

// rotation chooses where a scan sends the messages that it cannot keep. A broker such
// as nsqd delivers the newest first, so those could keep the unseen ones waiting for
// ever. They go to one of the group's two queues while the other drains, and change
// sides when that yields little.
type rotation struct {
	main          bool // they go to the spare queue first
	turns         int
	copies, fresh int // in this stretch
	barrenTurns   int // in a row, with no fresh message
}

// arrived counts a message that the scan has not seen before.
func (r *rotation) arrived() { r.fresh, r.barrenTurns = r.fresh+1, 0 }

// next reports whether one more copy goes to the spare queue.
func (r *rotation) next() (spare bool) {
	// Stretches grow, in case the broker has more out of turn than usual.
	if r.copies++; r.copies >= firstStretch<<(r.turns/2) {
		if r.fresh == 0 {
			r.barrenTurns++
		}
		if r.fresh < r.copies/8 {
			r.main, r.turns = !r.main, r.turns+1
		}
		r.copies, r.fresh = 0, 0
	}
	return !r.main
}

// exhausted reports whether both queues have had their turn, and given nothing new.
func (r *rotation) exhausted() bool { return r.barrenTurns >= 2 }
