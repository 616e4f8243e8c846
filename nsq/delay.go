package nsq

import (
	"time"

	"github.com/mq/mq/nsq/internal/wire"
)

// nsqd's timers are never early but can be seconds late: it looks for due
// messages in 20 random channels every 100 ms, from a list that it refreshes
// every 5 s. So it is asked to end each delay early, and mq times the rest.
const (
	// unscanned is how long a new channel's timers may stand still.
	unscanned = 5*time.Second + 200*time.Millisecond

	// lead is how early nsqd is asked to deliver.
	lead = unscanned + 300*time.Millisecond

	// delayMargin is past lead, so that what comes back on time is not sent away again.
	delayMargin = lead + 500*time.Millisecond

	// shortLead replaces lead when a connection has no room to hold more.
	shortLead = 500 * time.Millisecond
)

// brokerWait returns how long n is to keep a message that is due after wait. Past
// nsqd's cap the message comes back early, and is deferred again.
func (n *node) brokerWait(wait, lead time.Duration) time.Duration {
	longest := time.Duration(n.limits[wire.MaxReqTimeout].Load()) * time.Millisecond
	return min(max(wait, lead)-lead, longest).Truncate(time.Millisecond)
}
