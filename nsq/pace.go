package nsq

import "time"

const (
	// lull is the silence that ends a stream, and so the longest that a message
	// waits in nsqd's buffer.
	lull = time.Millisecond

	// maxTrickle is the most messages that trickle in before streaming is tried again.
	maxTrickle = 16
)

// pace chooses a connection's RDY so as to have both speed and low latency.
//
// nsqd buffers what it sends until the buffer fills, RDY is used up, or a tick of
// 250 ms comes. Streaming, with RDY at the whole share, is therefore fast under
// load and slow for a lone message. So after a lull the connection trickles
// instead: RDY stays one above what we hold, and each message uses it up.
type pace struct {
	streaming bool
	caught    int // messages since the mode last changed
	trickle   int // how many must trickle in before streaming; grows while that is fruitless
}

// ready returns the RDY for a connection that holds so many of its share.
func (p *pace) ready(held, share int) int {
	if p.streaming {
		return share
	}
	return min(held+1, share)
}

// arrived takes note of messages that came in one read.
func (p *pace) arrived(count int) {
	p.caught += count
	if count > 1 {
		p.trickle = 0
	}
	if !p.streaming && p.caught > p.trickle {
		p.streaming, p.caught = true, 0
	}
}

// lulled takes note that a stream has gone quiet with RDY to spare.
func (p *pace) lulled() {
	if p.caught > 1 {
		p.trickle = 0
	} else {
		p.trickle = min(2*p.trickle+1, maxTrickle)
	}
	p.streaming, p.caught = false, 0
}
