package rabbit

import (
	"testing"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rabbit/internal/wire"
)

// An acknowledgement gives a consumer credit. What the queue then sends to one that is
// being cancelled goes back ahead of earlier messages.
func TestLeavingSourceKeepsWithholding(t *testing.T) {
	f := &source{Consumer: &wire.Consumer{Channel: new(wire.Channel)}, id: 1, late: time.AfterFunc(time.Hour, func() {})}
	f.deliveries, f.withheld = []delivery{{tag: 1}, {tag: 2}}, true
	f.mute()
	f.settle([]driver.Receipt{{Source: 1, Tag: 1}}, nil)
	f.acknowledgeAll()
	if f.finished != 1 || f.unsynced != 0 {
		t.Errorf("%d acknowledgements were sent, and %d wait; want 0 and 1", f.unsynced, f.finished)
	}
}
