package mqtest

import (
	"time"

	"github.com/mq/mq"
)

// history publishes before and after a moment, which it returns with the later IDs.
// The pauses allow for a broker whose clock is coarse.
func (c *client) history(topic string) (moment time.Time, earlier, later []string) {
	earlier = c.publish(topic, numbered("earlier", 20)...)
	time.Sleep(50 * time.Millisecond)
	moment = time.Now()
	time.Sleep(50 * time.Millisecond)
	return moment, earlier, c.publish(topic, numbered("later", 20)...)
}

func newGroupStartsAtATime(t *trial) {
	c := t.open()
	first := c.consume(uniqueName(), audit, nil)
	moment, earlier, later := c.history(first.topic)
	first.await(later...)
	if !c.Capabilities().History {
		_, err := c.Subscribe(t.ctx, first.topic, billing, first, mq.WithStartAt(moment))
		t.wantError(err, mq.ErrUnsupported, "WithStartAt")
		return
	}
	g := c.consume(first.topic, billing, nil, mq.WithStartAt(moment))
	g.expect(later...)
	c.consume(first.topic, "archive", nil, mq.WithStartAt(time.Unix(0, 0))).expect(append(earlier, later...)...)

	// A restart with the same options repeats nothing.
	t.shutDown(g.sub)
	meanwhile := c.publish(g.topic, message("meanwhile"))
	c.consume(g.topic, billing, nil, mq.WithStartAt(moment)).expect(meanwhile...)
}

func rewindRepeatsFromATime(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	other := c.consume(g.topic, audit, nil)
	moment, earlier, later := c.history(g.topic)
	g.await(append(earlier, later...)...)
	if !c.Capabilities().History {
		t.wantError(c.Rewind(t.ctx, g.topic, billing, moment), mq.ErrUnsupported, "Rewind")
		return
	}
	t.wantError(c.Rewind(t.ctx, g.topic, billing, moment), mq.ErrInvalid, "Rewind under a member")
	t.wantError(c.Rewind(t.ctx, g.topic, "biling", moment), mq.ErrNotFound, "Rewind of a misspelt group")
	t.shutDown(g.sub)
	t.wantError(c.Rewind(t.ctx, g.topic, billing, moment.Add(time.Hour)), mq.ErrInvalid, "Rewind into the future")
	t.must(c.Rewind(t.ctx, g.topic, billing, moment), "Rewind")
	again := c.consume(g.topic, billing, nil)
	again.await(later...)
	again.expectNoMoreThan(later...)
	again.expectFirstAttempts()
	other.expect(append(earlier, later...)...)
}
