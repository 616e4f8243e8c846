package rabbit_test

import (
	"log/slog"
	"net"
	"net/url"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/rabbit"
)

// inbox is mq's side of a receiver, for tests that settle by hand.
type inbox struct {
	driver.Inbox
	t          *testing.T
	doomed     atomic.Bool
	deliveries chan driver.Delivery
}

func (in *inbox) Deliver(batch []driver.Delivery) {
	for i := range batch {
		in.deliveries <- batch[i]
	}
}

func (in *inbox) Fail(err error) {
	if !in.doomed.Load() {
		in.t.Error(err)
	}
}

func (*inbox) Withdraw(driver.Source) <-chan struct{} {
	settled := make(chan struct{})
	close(settled)
	return settled
}

func (in *inbox) take(count int) (receipts []driver.Receipt) {
	in.t.Helper()
	for range count {
		receipts = append(receipts, next(in.t, in.deliveries).Receipt)
	}
	return receipts
}

// receiveBacklog joins a new group that has so many messages waiting.
func receiveBacklog(t *testing.T, mode driver.Mode, count, window int) (_ driver.Receiver, _ *inbox, ready func() int) {
	return receiveAt(t, sharedURL(t), mode, count, window)
}

func receiveAt(t *testing.T, address string, mode driver.Mode, count, window int) (_ driver.Receiver, _ *inbox, ready func() int) {
	group := fillGroup(t, address, count)
	_, r, in := receive(t, address, driver.Intake{Address: group, Mode: mode, Window: window})
	operator := dialStock(t, address)
	return r, in, func() int { return operator.ready(group.Topic + ":g") }
}

func fillGroup(t *testing.T, address string, count int) driver.Address {
	c, group := open(t, address), driver.Address{Topic: uniqueName(), Group: "g"}
	must(t, c.EnsureGroup(t.Context(), group.Topic, group.Group))
	messages, _ := numbered(count)
	publish(t, c, group.Topic, messages...)
	return group
}

func connect(t *testing.T, address string) driver.Conn {
	u, err := url.Parse(address)
	must(t, err)
	password, _ := u.User.Password()
	conn, err := rabbit.Driver.Open(t.Context(), driver.Config{
		Hosts: []string{u.Host}, Username: u.User.Username(), Password: driver.NewSecret(password),
		DialTimeout: waitLimit, WriteTimeout: waitLimit, Heartbeat: waitLimit, Dial: new(net.Dialer).DialContext, Logger: slog.Default(),
		Traits: stored.Traits,
	})
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// receive joins a group on a connection of its own.
func receive(t *testing.T, address string, intake driver.Intake) (driver.Conn, driver.Receiver, *inbox) {
	conn := connect(t, address)
	in := &inbox{t: t, deliveries: make(chan driver.Delivery, 10_000)}
	r, err := conn.Receive(t.Context(), intake, in)
	must(t, err)
	return conn, r, in
}

func TestOnlyCrashesCountAgainstOrderedMessages(t *testing.T) {
	address := sharedURL(t)
	intake := driver.Intake{Address: fillGroup(t, address, 2), Mode: driver.Ordered, Window: 2}
	expect := func(in *inbox, id string, count int) driver.Receipt {
		t.Helper()
		d := next(t, in.deliveries)
		if d.ID != id || d.Redeliveries != count {
			t.Fatalf("got message %s with %d redeliveries, want %s with %d", d.ID, d.Redeliveries, id, count)
		}
		return d.Receipt
	}
	const crashes = 3
	for count := range crashes {
		conn, _, in := receive(t, address, intake)
		expect(in, "0", count)
		in.doomed.Store(true)
		must(t, conn.Close())
	}

	_, r, in := receive(t, address, intake)
	first := expect(in, "0", crashes)
	expect(in, "1", crashes)
	r.(driver.Rewinder).Rewind(first.Source)
	expect(in, "0", crashes)
	must(t, r.Close(t.Context()))

	_, r, in = receive(t, address, intake)
	r.Ack([]driver.Receipt{expect(in, "0", crashes)})
	must(t, r.Close(t.Context()))
	_, _, in = receive(t, address, intake)
	expect(in, "1", 0)
}

// A quorum queue puts returned messages behind those that were returned earlier.
func TestOrderedMemberTakesAllThatAWiderOneLeft(t *testing.T) {
	address := sharedURL(t)
	group := fillGroup(t, address, 600)
	for _, window := range []int{500, 1, 600} {
		_, r, in := receive(t, address, driver.Intake{Address: group, Mode: driver.Ordered, Window: window})
		for want := range window {
			if d := next(t, in.deliveries); d.ID != strconv.Itoa(want) {
				t.Fatalf("with a window of %d, got message %s, want %d", window, d.ID, want)
			}
		}
		must(t, r.Close(t.Context()))
	}
}

func TestOrderedWindowGrowsAndIsHandedBackInOrder(t *testing.T) {
	t.Run("Group", func(t *testing.T) {
		address := sharedURL(t)
		growOrderedWindow(t, address, fillGroup(t, address, 600))
	})
	t.Run("Backlog", func(t *testing.T) {
		address, group := sharedURL(t), driver.Address{Topic: uniqueName(), Group: "g"}
		messages, _ := numbered(600)
		publish(t, open(t, address), group.Topic, messages...)
		growOrderedWindow(t, address, group)
	})
}

func growOrderedWindow(t *testing.T, address string, group driver.Address) {
	intake := driver.Intake{Address: group, Mode: driver.Ordered, Window: 1}
	for range 2 {
		_, r, in := receive(t, address, intake)
		for window, want := 1, 0; window <= 512; window *= 2 {
			for r.SetWindow(window); want < window; want++ {
				if d := next(t, in.deliveries); d.ID != strconv.Itoa(want) {
					t.Fatalf("with a window of %d, got message %s, want %d", window, d.ID, want)
				}
			}
		}
		must(t, r.Close(t.Context()))
	}
}

func TestOrderedPrefetchShrinksWithTheWindow(t *testing.T) {
	const total, wide = 200, 64
	address := sharedURL(t)
	group := fillGroup(t, address, 0)
	messages, _ := numbered(total)
	messages[0].Body = make([]byte, 1<<20) // so that no version reads ahead
	publish(t, open(t, address), group.Topic, messages...)
	_, r, in := receive(t, address, driver.Intake{Address: group, Mode: driver.Ordered, Window: wide})
	held := in.take(wide)
	r.SetWindow(4)
	operator := dialStock(t, address)
	for _, receipt := range held {
		time.Sleep(10 * time.Millisecond)
		r.Ack([]driver.Receipt{receipt})
	}
	in.take(4)
	if ready := operator.ready(group.Topic + ":g"); ready < total-wide-wide/2 {
		t.Errorf("with a window of 4 the member holds %d messages", total-wide-ready)
	}
}

// They take more than the adapter may keep, so it drops some and reads them again.
func TestLargeMessagesLeftByAWiderMemberComeInOrder(t *testing.T) {
	address := sharedURL(t)
	group := fillGroup(t, address, 0)
	messages, ids := numbered(8)
	for i := range messages {
		messages[i].Body = make([]byte, 3<<20)
	}
	publish(t, open(t, address), group.Topic, messages...)
	_, r, in := receive(t, address, driver.Intake{Address: group, Mode: driver.Ordered, Window: len(ids)})
	in.take(len(ids))
	must(t, r.Close(t.Context()))

	_, r, in = receive(t, address, driver.Intake{Address: group, Mode: driver.Ordered, Window: 1})
	for _, id := range ids {
		d := next(t, in.deliveries)
		if d.ID != id || len(d.Body) != 3<<20 {
			t.Fatalf("got message %s with %d bytes, want %s", d.ID, len(d.Body), id)
		}
		r.Ack([]driver.Receipt{d.Receipt})
	}
}

func TestWindowMovesBothWays(t *testing.T) {
	const total = 500
	r, in, ready := receiveBacklog(t, driver.Shared, total, 4)
	var held []driver.Receipt
	acked := 0
	expectHeld := func(want int) {
		t.Helper()
		held = append(held, in.take(want-len(held))...)
		until(t, "the rest is ready", func() bool { return ready() == total-acked-want })
	}
	for window := 4; window <= 50; window++ { // more steps than it keeps consumers
		r.SetWindow(window)
		expectHeld(window)
	}

	r.SetWindow(0)
	r.Release(held[30:])
	held = held[:30]
	expectHeld(30)

	r.SetWindow(10)
	r.Ack(held[5:])
	held, acked = held[:5], 25
	expectHeld(10)

	r.Ack(held)
	held, acked = nil, 35
	expectHeld(10)
}

func TestSlowDeliveryHoldsBackNoAcknowledgement(t *testing.T) {
	r, in, _ := receiveBacklog(t, driver.Shared, 200, 4)
	in.take(1)
	for range 199 {
		r.Ack(in.take(1))
	}
}

// A channel holds back what it cannot yet send to a quorum queue, and would drop that as it closes.
func TestCloseLosesNoAcknowledgement(t *testing.T) {
	for name, c := range map[string]struct {
		mode   driver.Mode
		paused bool
	}{"shared": {driver.Shared, false}, "paused": {driver.Shared, true}, "ordered": {driver.Ordered, false}} {
		t.Run(name, func(t *testing.T) {
			const total = 2000
			r, in, ready := receiveBacklog(t, c.mode, total, total)
			held := in.take(total)
			if c.paused {
				r.SetWindow(0)
				r.Release(held[:1])
				until(t, "the consumer is cancelled", func() bool { return ready() == 1 })
			}
			r.Ack(held[2:]) // one at a time, behind the second
			must(t, r.Close(t.Context()))
			var left int
			until(t, "the rest is back", func() bool { left = ready(); return left >= 2 })
			if left != 2 {
				t.Errorf("%d messages came back, want 2", left)
			}
		})
	}
}

// A plain consumer stands for one that died with its node, which a quorum queue revives
// for a moment when that node comes back.
func TestRevivedConsumerTakesNoOrderedMessage(t *testing.T) {
	url, group := sharedURL(t), driver.Address{Topic: uniqueName(), Group: "g"}
	_, r, in := receive(t, url, driver.Intake{Address: group, Mode: driver.Ordered, Window: 1})
	c := open(t, url)
	must(t, c.EnsureGroup(t.Context(), group.Topic, group.Group))
	messages, ids := numbered(12)
	for i := range messages {
		messages[i].Body = make([]byte, 1<<20) // so that reading ahead does not cover them
	}
	publish(t, c, group.Topic, messages...)
	d := next(t, in.deliveries)
	revived := dialStock(t, url)
	must(t, revived.Qos(2, 0, false))
	_, err := revived.Consume(group.Topic+":g", "", false, false, false, false, nil)
	must(t, err)
	for _, id := range ids[1:] {
		r.Ack([]driver.Receipt{d.Receipt})
		if d = next(t, in.deliveries); d.ID != id {
			t.Fatalf("got message %s, want %s", d.ID, id)
		}
	}

	must(t, r.Close(t.Context()))
	must(t, revived.ExchangeDelete("mq/mode/"+group.Topic+":g", false, false))
	_, err = c.Subscribe(t.Context(), group.Topic, "g", mq.HandlerFunc(nop))
	expectError(t, err, mq.ErrInvalid, "is ordered")
}
