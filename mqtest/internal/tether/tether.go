// Package tether makes a driver that has no sockets depend on some, so that
// network faults reach it. Each call sends a byte before it takes effect and
// awaits the echo afterwards, and each receiver lives as long as its own line.
package tether

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/mqtest/internal/tap"
)

// Echo dials the only peer that a tethered driver talks to.
func Echo(context.Context, string, string) (net.Conn, error) {
	near, far := net.Pipe()
	go func() {
		_, _ = io.Copy(far, far)
		_ = far.Close()
	}()
	return near, nil
}

// Driver tethers d. The client's dialer must lead to [Echo].
func Driver(d driver.Driver) driver.Driver { return tethered{d} }

type tethered struct{ driver.Driver }

func (d tethered) Open(ctx context.Context, cfg driver.Config) (driver.Conn, error) {
	l := &line{cfg: cfg, idle: make(chan net.Conn, 1)}
	l.life, l.end = context.WithCancel(context.Background())
	l.idle <- nil
	err := l.call(ctx, func() error { return nil })
	if err != nil {
		l.close()
		return nil, err
	}
	conn, err := tap.Driver(d.Driver, l.hooks()).Open(ctx, cfg)
	if err != nil {
		l.close()
	}
	return conn, err
}

// line carries one call at a time.
type line struct {
	cfg  driver.Config
	idle chan net.Conn // holds nil when the next call must dial
	life context.Context
	end  context.CancelFunc
}

func (l *line) hooks() tap.Hooks {
	return tap.Hooks{
		Capabilities: func(caps *driver.Capabilities) { caps.Local, caps.Pipeline = false, 1 },
		Ping: func(ctx context.Context, conn driver.Conn) error {
			return l.call(ctx, func() error { return conn.Ping(ctx) })
		},
		Declare: func(ctx context.Context, conn driver.Conn, group driver.Address) error {
			return l.call(ctx, func() error { return conn.Declare(ctx, group) })
		},
		Publish: func(ctx context.Context, conn driver.Conn, batch []*driver.Outgoing) {
			if err := l.call(ctx, func() error { conn.Publish(ctx, batch); return nil }); err != nil {
				for _, msg := range batch {
					msg.Err = err
				}
			}
		},
		Receive: l.receive,
		Close: func(conn driver.Conn) error {
			l.close()
			return conn.Close()
		},
	}
}

func (l *line) call(ctx context.Context, do func() error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, l.cfg.WriteTimeout)
	defer cancel()
	defer context.AfterFunc(l.life, cancel)()

	var socket net.Conn
	select {
	case socket = <-l.idle:
		defer func() { l.idle <- socket }()
	case <-ctx.Done():
		return fmt.Errorf("%w: %w", driver.ErrUnavailable, ctx.Err())
	}
	if socket == nil {
		if socket, err = l.dial(ctx); err != nil {
			return err
		}
	}

	used, probe := socket, []byte{0}
	spare := context.AfterFunc(ctx, func() { _ = used.Close() })
	_, broken := socket.Write(probe)
	if broken == nil {
		err = do()
		_, broken = socket.Read(probe)
	}
	if !spare() || broken != nil {
		_ = socket.Close()
		socket = nil
	}
	if broken != nil {
		return fmt.Errorf("%w: %w", driver.ErrUnconfirmed, broken)
	}
	return err
}

func (l *line) dial(ctx context.Context) (net.Conn, error) {
	if l.life.Err() != nil {
		return nil, driver.ErrClosed
	}
	socket, err := l.cfg.Dial(ctx, "tcp", "tether:0")
	if err != nil {
		return nil, fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
	}
	return socket, nil
}

func (l *line) close() {
	l.end()
	if socket := <-l.idle; socket != nil {
		_ = socket.Close()
	}
	l.idle <- nil
}

func (l *line) receive(ctx context.Context, conn driver.Conn, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	socket, err := l.dial(ctx)
	if err != nil {
		return nil, err
	}
	r, err := conn.Receive(ctx, intake, inbox)
	if err != nil {
		_ = socket.Close()
		return nil, err
	}

	life, end := context.WithCancel(l.life)
	context.AfterFunc(life, func() { _ = socket.Close() })
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		if err := watch(socket, l.cfg.Heartbeat); life.Err() == nil {
			inbox.Fail(err)
		}
	}()
	return tap.Receiver(r, &tap.Hooks{CloseReceiver: func(ctx context.Context, r driver.Receiver) error {
		end()
		<-watched
		return r.Close(ctx)
	}}), nil
}

// watch returns when socket breaks, or leaves a heartbeat unanswered.
func watch(socket net.Conn, heartbeat time.Duration) error {
	probe := []byte{0}
	for {
		_ = socket.SetDeadline(time.Now().Add(heartbeat))
		if _, err := socket.Read(probe); !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		_ = socket.SetDeadline(time.Now().Add(2 * heartbeat))
		if _, err := socket.Write(probe); err != nil {
			return err
		}
		if _, err := socket.Read(probe); err != nil {
			return err
		}
	}
}
