package mq_test

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mem"
)

// distant is mem behind a network, for one client. It notes what passes.
type distant struct {
	driver.Conn
	roundTrip time.Duration

	changes, delivered, released atomic.Int64 // of the window; of messages
}

func (r *rig) distant(roundTrip time.Duration) (*mq.Client, *distant) {
	d := &distant{roundTrip: roundTrip}
	client, err := mq.OpenDriver(r.t.Context(), d, r.url, mq.WithLogger(quiet))
	r.ok(err)
	r.t.Cleanup(func() { r.ok(client.Close()) })
	return client, d
}

func (d *distant) Keys() []string { return nil }

func (d *distant) Open(ctx context.Context, cfg driver.Config) (_ driver.Conn, err error) {
	d.Conn, err = mem.Driver.Open(ctx, cfg)
	return d, err
}

func (d *distant) Capabilities() driver.Capabilities {
	caps := d.Conn.Capabilities()
	caps.Local = false
	return caps
}

func (d *distant) Ping(context.Context) error {
	time.Sleep(d.roundTrip)
	return nil
}

func (d *distant) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	m := &distantMember{distant: d, Inbox: inbox, up: newLink(d.roundTrip / 2), down: newLink(d.roundTrip / 2)}
	var err error
	m.inner, err = d.Conn.Receive(ctx, intake, m)
	return m, err
}

// link runs functions in order, each after the same delay.
type link struct {
	delay time.Duration
	calls chan func()
}

func newLink(delay time.Duration) link {
	l := link{delay, make(chan func(), 1<<14)}
	go func() {
		for call := range l.calls {
			call()
		}
	}()
	return l
}

func (l link) send(call func()) {
	due := time.Now().Add(l.delay)
	l.calls <- func() { time.Sleep(time.Until(due)); call() }
}

type distantMember struct {
	*distant
	driver.Inbox
	inner    driver.Receiver
	up, down link
}

func (m *distantMember) Deliver(batch []driver.Delivery) {
	batch = slices.Clone(batch)
	m.down.send(func() {
		m.delivered.Add(int64(len(batch)))
		m.Inbox.Deliver(batch)
	})
}

func (m *distantMember) Withdraw(source driver.Source) <-chan struct{} {
	settled := make(chan struct{})
	m.down.send(func() {
		withdrawn := m.Inbox.Withdraw(source)
		go func() { <-withdrawn; m.up.send(func() { close(settled) }) }()
	})
	return settled
}

func (m *distantMember) Ack(receipts []driver.Receipt) {
	receipts = slices.Clone(receipts)
	m.up.send(func() { m.inner.Ack(receipts) })
}

func (m *distantMember) Release(receipts []driver.Receipt) {
	receipts = slices.Clone(receipts)
	m.released.Add(int64(len(receipts)))
	m.up.send(func() { m.inner.Release(receipts) })
}

func (m *distantMember) SetWindow(n int) {
	m.changes.Add(1)
	m.up.send(func() { m.inner.SetWindow(n) })
}

func (m *distantMember) Close(ctx context.Context) error {
	closed := make(chan error)
	m.up.send(func() { closed <- m.inner.Close(ctx) })
	defer close(m.down.calls)
	defer close(m.up.calls)
	return <-closed
}
