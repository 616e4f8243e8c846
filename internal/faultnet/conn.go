package faultnet

import (
	"bytes"
	"errors"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"
)

// conn honours deadlines and Close while a fault holds it up, as a socket does.
type conn struct {
	net.Conn
	network *Network

	silenced, reset, closed atomic.Bool
	readBy, writeBy         atomic.Pointer[time.Time]

	withheld []byte // only Read uses it
}

func (c *conn) Read(p []byte) (int, error) {
	for len(c.withheld) == 0 {
		n, err := c.Conn.Read(p)
		if !c.deaf() || errors.Is(err, os.ErrDeadlineExceeded) {
			return n, c.explain("read", err)
		}
		c.network.hits.Add(1)
		c.withheld = bytes.Clone(p[:n])
		// The peer's close is withheld too: the next read meets it again.
		if err := c.waitWhile(c.deaf, "read", &c.readBy); err != nil {
			return 0, err
		}
	}
	if err := c.waitWhile(c.deaf, "read", &c.readBy); err != nil {
		return 0, err
	}
	n := copy(p, c.withheld)
	c.withheld = c.withheld[n:]
	return n, nil
}

func (c *conn) Write(p []byte) (int, error) {
	if c.blocked() || c.silenced.Load() {
		c.network.hits.Add(1)
	}
	if err := c.waitWhile(c.blocked, "write", &c.writeBy); err != nil {
		return 0, err
	}
	if c.silenced.Load() {
		return len(p), nil
	}
	n, err := c.Conn.Write(p)
	return n, c.explain("write", err)
}

// CloseWrite half-closes a TCP connection.
func (c *conn) CloseWrite() error {
	tcp, ok := c.Conn.(*net.TCPConn)
	if !ok {
		return errors.ErrUnsupported
	}
	if c.silenced.Load() {
		return nil
	}
	return c.explain("close", tcp.CloseWrite())
}

func (c *conn) Close() error {
	c.closed.Store(true)
	c.network.forget(c)
	if c.reset.Load() {
		return nil
	}
	return c.Conn.Close()
}

func (c *conn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.readBy.Store(&t)
	return c.explain("set", c.Conn.SetReadDeadline(t))
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	c.writeBy.Store(&t)
	return c.explain("set", c.Conn.SetWriteDeadline(t))
}

func (c *conn) deaf() bool    { return c.silenced.Load() || c.network.has(WithholdReplies) }
func (c *conn) blocked() bool { return c.network.has(StopReading) }

// cut resets the connection at both ends, and reports whether it was alive.
func (c *conn) cut() bool {
	if c.reset.Swap(true) {
		return false
	}
	if tcp, ok := c.Conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = c.Conn.Close()
	return true
}

func (c *conn) waitWhile(held func() bool, op string, deadline *atomic.Pointer[time.Time]) error {
	for {
		if c.closed.Load() || c.reset.Load() {
			return c.explain(op, net.ErrClosed)
		}
		if !held() {
			return nil
		}
		if by := deadline.Load(); by != nil && !by.IsZero() && time.Now().After(*by) {
			return &net.OpError{Op: op, Net: "tcp", Err: os.ErrDeadlineExceeded}
		}
		time.Sleep(poll)
	}
}

// explain makes a cut look like the peer's doing, not like the client's own Close.
func (c *conn) explain(op string, err error) error {
	if err != nil && c.reset.Load() && !c.closed.Load() {
		return &net.OpError{Op: op, Net: "tcp", Err: syscall.ECONNRESET}
	}
	return err
}
