// Package tap wraps a driver, to watch or change what passes between it and mq.
package tap

import (
	"context"
	"time"

	"github.com/mq/mq/driver"
)

// Hooks each stand in for the method of the same name, and are given what they
// wrap. A nil hook changes nothing.
type Hooks struct {
	// Opened sees a new connection and its settings.
	Opened func(conn driver.Conn, cfg driver.Config)
	// Capabilities may change what the driver declared.
	Capabilities func(*driver.Capabilities)

	Ping    func(ctx context.Context, conn driver.Conn) error
	Publish func(ctx context.Context, conn driver.Conn, batch []*driver.Outgoing)
	Declare func(ctx context.Context, conn driver.Conn, group driver.Address) error
	Receive func(ctx context.Context, conn driver.Conn, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error)
	Close   func(conn driver.Conn) error

	// Deliver returns what mq is to get in place of batch.
	Deliver func(batch []driver.Delivery) []driver.Delivery

	Ack           func(r driver.Receiver, receipts []driver.Receipt)
	Release       func(r driver.Receiver, receipts []driver.Receipt)
	Defer         func(r driver.Deferrer, receipt driver.Receipt, until time.Time)
	SetWindow     func(r driver.Receiver, n int)
	CloseReceiver func(ctx context.Context, r driver.Receiver) error
}

// Driver returns d with hooks in the way. It keeps d's optional interfaces, but
// for [driver.Provisioner], [driver.Browser], [driver.Administrator] and [driver.Historian].
func Driver(d driver.Driver, hooks Hooks) driver.Driver {
	return tapped{d, &hooks}
}

type tapped struct {
	driver.Driver
	hooks *Hooks
}

func (d tapped) Open(ctx context.Context, cfg driver.Config) (driver.Conn, error) {
	inner, err := d.Driver.Open(ctx, cfg)
	if err != nil {
		return nil, err
	}
	if d.hooks.Opened != nil {
		d.hooks.Opened(inner, cfg)
	}
	c := conn{inner, d.hooks}
	if native, ok := inner.(driver.Transactor); ok {
		return struct {
			conn
			driver.Transactor
		}{c, native}, nil
	}
	return c, nil
}

type conn struct {
	driver.Conn
	hooks *Hooks
}

func (c conn) Capabilities() driver.Capabilities {
	caps := c.Conn.Capabilities()
	if c.hooks.Capabilities != nil {
		c.hooks.Capabilities(&caps)
	}
	return caps
}

func (c conn) Ping(ctx context.Context) error {
	if c.hooks.Ping != nil {
		return c.hooks.Ping(ctx, c.Conn)
	}
	return c.Conn.Ping(ctx)
}

func (c conn) Publish(ctx context.Context, batch []*driver.Outgoing) {
	if c.hooks.Publish != nil {
		for _, msg := range batch {
			msg.Completer = nil // the hook has the last word on each result
		}
		c.hooks.Publish(ctx, c.Conn, batch)
		return
	}
	c.Conn.Publish(ctx, batch)
}

func (c conn) Declare(ctx context.Context, group driver.Address) error {
	if c.hooks.Declare != nil {
		return c.hooks.Declare(ctx, c.Conn, group)
	}
	return c.Conn.Declare(ctx, group)
}

func (c conn) Receive(ctx context.Context, intake driver.Intake, box driver.Inbox) (r driver.Receiver, err error) {
	if c.hooks.Deliver != nil {
		box = inbox{box, c.hooks}
	}
	if c.hooks.Receive != nil {
		r, err = c.hooks.Receive(ctx, c.Conn, intake, box)
	} else {
		r, err = c.Conn.Receive(ctx, intake, box)
	}
	if err != nil {
		return nil, err
	}
	return Receiver(r, c.hooks), nil
}

func (c conn) Close() error {
	if c.hooks.Close != nil {
		return c.hooks.Close(c.Conn)
	}
	return c.Conn.Close()
}

func (c conn) Vet(ctx context.Context, msg *driver.Outgoing) error {
	if vetter, ok := c.Conn.(driver.Vetter); ok {
		return vetter.Vet(ctx, msg)
	}
	return nil
}

func (c conn) Groups(ctx context.Context, topic string) ([]string, error) {
	if inspector, ok := c.Conn.(driver.Inspector); ok {
		return inspector.Groups(ctx, topic)
	}
	return nil, driver.ErrUnsupported
}

func (c conn) Stats(ctx context.Context, group driver.Address) (driver.Stats, error) {
	if inspector, ok := c.Conn.(driver.Inspector); ok {
		return inspector.Stats(ctx, group)
	}
	return driver.Stats{}, driver.ErrUnsupported
}
