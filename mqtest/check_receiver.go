package mqtest

import (
	"slices"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/mqtest/internal/tap"
)

// bareMember joins a group at the driver's interface, where it can hand a
// message back without answering it, as a process does that dies.
type bareMember struct {
	driver.Receiver
	deliveries chan driver.Delivery
}

// openBare returns a client, and the driver's connection beneath it.
func (t *trial) openBare() (c *client, conn driver.Conn) {
	t.Helper()
	c = t.openTapped(tap.Hooks{Opened: func(opened driver.Conn, _ driver.Config) { conn = opened }})
	return c, conn
}

func (t *trial) joinBare(conn driver.Conn, topic string, window int) *bareMember {
	t.Helper()
	m := &bareMember{deliveries: make(chan driver.Delivery, 1000)}
	var err error
	m.Receiver, err = conn.Receive(t.ctx, driver.Intake{
		Address:     driver.Address{Topic: topic, Group: billing},
		Window:      window,
		DeadLetters: driver.Address{Topic: driver.Derive("dead", topic, billing), Group: "readers"},
	}, m)
	t.must(err, "Receive")
	return m
}

func (m *bareMember) Deliver(batch []driver.Delivery) {
	for _, d := range batch {
		m.deliveries <- d
	}
}

func (*bareMember) Withdraw(driver.Source) <-chan struct{} {
	settled := make(chan struct{})
	close(settled)
	return settled
}

func (*bareMember) Lost(driver.Source) {}

func (*bareMember) Degraded(error) {}
func (*bareMember) Fail(error)     {}

// Messages are acknowledged last to first, around some that never are.
func finishedMessagesStayFinished(t *trial) {
	c, conn := t.openBare()
	topic := c.newTopic(billing)
	ids := c.publish(topic, numbered("order", 100)...)
	unfinished := []string{ids[0], ids[37], ids[98]}

	m := t.joinBare(conn, topic, 2*len(ids))
	var finished []driver.Receipt
	for range ids {
		if d := next(t, m.deliveries, "a message"); !slices.Contains(unfinished, d.ID) {
			finished = append(finished, d.Receipt)
		}
	}
	slices.Reverse(finished)
	for receipts := range slices.Chunk(finished, 10) {
		m.Ack(receipts)
	}
	t.must(m.Close(t.ctx), "Receiver.Close")
	c.consume(topic, billing, nil).expect(unfinished...)
}

func noHiddenLimitOnReturns(t *trial) {
	c, conn := t.openBare()
	topic := c.newTopic(billing)
	c.publish(topic, message("order"))
	for range 25 {
		m := t.joinBare(conn, topic, 1)
		next(t, m.deliveries, "the message to come back after its member closed")
		t.must(m.Close(t.ctx), "Receiver.Close")
	}
	c.consume(topic, billing, nil).expectAttempts("order", 1)
}

func endlessRedeliveryIsDeadLettered(t *trial) {
	const limit = 100
	c, conn := t.openBare()
	topic := c.newTopic(billing)
	c.publish(topic, message("poison"))

	m := t.joinBare(conn, topic, 1)
	d := next(t, m.deliveries, "the message")
	for range limit {
		m.Release([]driver.Receipt{d.Receipt})
		d = next(t, m.deliveries, "the message to come back after Release")
	}
	t.must(m.Close(t.ctx), "Receiver.Close")

	g := c.consume(topic, billing, nil)
	if d.Redeliveries < limit {
		if t.CountsRedeliveries {
			t.Fatalf("the driver counted %d of %d redeliveries", d.Redeliveries, limit)
		}
		g.expectAttempts("poison", 1)
		return
	}
	t.until("it is a dead letter", func() bool { return slices.Contains(c.deadLetters(topic), "poison") })
	g.expect()
}
