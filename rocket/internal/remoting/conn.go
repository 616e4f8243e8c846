package remoting

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
)

const (
	readBuffer = 64 << 10
	// keptBuffer is the largest write buffer that outlives its use.
	keptBuffer = 4 << 20
	// writeChunk is how much must be written within the timeout.
	writeChunk = 128 << 10
)

var busyPause = driverkit.Backoff{First: 20 * time.Millisecond, Max: 500 * time.Millisecond}

// ErrNotSent means that a request never left this process.
var ErrNotSent = errors.New("not sent")

// Options set up a [Conn].
type Options struct {
	// Signer is nil where requests go unsigned.
	Signer *Signer
	// Timeout bounds how long a request may make no progress, beyond [Request.Hold].
	Timeout time.Duration
	// Probe, if set, is sent when the server has been silent for Heartbeat. The
	// connection breaks if it stays silent for twice as long again.
	Probe     *Request
	Heartbeat time.Duration
	// OnRequest receives the server's own requests. It must not block.
	OnRequest func(*Command)
}

// Conn carries many requests at once on one socket. Those that are made while a
// write is under way share the next.
type Conn struct {
	// Addr is the address that was dialled.
	Addr string

	socket  net.Conn
	options Options
	queued  chan struct{}
	// life ends when the connection breaks.
	life  context.Context
	end   context.CancelFunc
	loops sync.WaitGroup

	mu       sync.Mutex
	out      []byte
	outSince time.Time
	opaque   int32
	pending  map[int32]call
	heard    time.Time
	// progressed is when the earliest request was made that has been answered, or has had
	// part of a long write, since the last look for overdue ones. Those behind it wait on.
	progressed time.Time
	err        error
}

type call struct {
	done   func(*Command, error)
	signed *Credentials
	// stalled is when it was sent, or last made progress.
	sent, stalled, overdue time.Time
}

// Dial connects as cfg says, with TLS if it asks for that.
func Dial(ctx context.Context, cfg *driver.Config, addr string, options Options) (*Conn, error) {
	if err := options.Signer.renew(ctx, time.Now()); err != nil {
		return nil, err
	}
	socket, err := cfg.Dial(ctx, "tcp", addr)
	if err == nil && cfg.TLS != nil {
		socket, err = cfg.Handshake(ctx, socket, addr)
	}
	if err != nil {
		return nil, err
	}
	c := &Conn{
		Addr: addr, socket: socket, options: options,
		queued:  make(chan struct{}, 1),
		pending: map[int32]call{}, heard: time.Now(),
	}
	c.life, c.end = context.WithCancel(context.Background())
	c.loops.Go(c.read)
	c.loops.Go(c.write)
	c.loops.Go(c.watch)
	return c, nil
}

// Go sends a copy of req without waiting. Unless it returns an error, which
// matches [ErrNotSent], done is called once, on another goroutine that it must
// not block, with a reply of any status or with the reason that none came.
func (c *Conn) Go(req *Request, done func(*Command, error)) error {
	return c.Skim(req, func(reply *Command, err error) {
		if reply != nil {
			reply.detach()
		}
		done(reply, err)
	})
}

// Skim is Go for a callback that leaves most of the reply's body to be
// overwritten by the next. It takes what it wants through [Command.Keep].
func (c *Conn) Skim(req *Request, done func(*Command, error)) error {
	signed := c.options.Signer.credentials()
	frame := Command{Code: int(req.Code), Version: ownVersion, Fields: signed.sign(req), Body: req.Body}
	now := time.Now()
	c.mu.Lock()
	if c.err != nil {
		defer c.mu.Unlock()
		return fmt.Errorf("%w: %w", ErrNotSent, c.err)
	}
	c.opaque++
	frame.opaque = c.opaque
	c.pending[c.opaque] = call{done: done, signed: signed, sent: now, stalled: now, overdue: now.Add(req.Hold + c.options.Timeout)}
	if len(c.out) == 0 {
		c.outSince = now
	}
	c.out = appendFrame(c.out, &frame)
	c.mu.Unlock()
	wait.Notify(c.queued)
	return nil
}

// Call sends req and waits. A reply other than [OK] comes with a [*Refusal]. A
// server sheds load by refusing requests unseen, so [SystemBusy] is asked again
// until the timeout.
func (c *Conn) Call(ctx context.Context, req *Request) (*Command, error) {
	began := time.Now()
	for try := 1; ; try++ {
		reply, err := c.CallOnce(ctx, req)
		if !Refused(err, SystemBusy) || time.Since(began) >= c.options.Timeout || driverkit.Sleep(ctx, busyPause.After(try)) != nil {
			return reply, err
		}
	}
}

// CallOnce is Call without asking again.
func (c *Conn) CallOnce(ctx context.Context, req *Request) (*Command, error) {
	if err := ctx.Err(); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotSent, err)
	}
	type outcome struct {
		reply *Command
		err   error
	}
	result := make(chan outcome, 1)
	if err := c.Go(req, func(reply *Command, err error) { result <- outcome{reply, err} }); err != nil {
		return nil, err
	}
	select {
	case r := <-result:
		if r.err != nil {
			return nil, r.err
		}
		return r.reply, r.reply.Err()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Done is closed when the connection has broken.
func (c *Conn) Done() <-chan struct{} { return c.life.Done() }

// Err says why the connection broke, or is nil.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// Broken reports whether Done is closed.
func (c *Conn) Broken() bool { return wait.Closed(c.life.Done()) }

// Break drops the socket without waiting, and fails every request with cause.
func (c *Conn) Break(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.err = fmt.Errorf("connection to %s: %w", c.Addr, cause)
		c.end()
	}
}

// Close breaks the connection, and returns when every callback has.
func (c *Conn) Close() error {
	c.Break(net.ErrClosed)
	c.loops.Wait()
	return nil
}

func (c *Conn) read() {
	in := bufio.NewReaderSize(c.socket, readBuffer)
	for {
		command, err := ReadCommand(in)
		if err != nil {
			c.Break(err)
			return
		}
		var waiting call
		c.mu.Lock()
		c.heard = time.Now()
		if command.flag&replyFlag != 0 {
			waiting = c.pending[command.opaque]
			delete(c.pending, command.opaque)
			c.progressLocked(waiting.sent)
		}
		c.mu.Unlock()
		switch {
		case waiting.done != nil && command.Status() == NoPermission && c.options.Signer.renewable():
			c.reconsider(waiting, command)
		case waiting.done != nil:
			waiting.done(command, nil)
		case command.flag&replyFlag == 0 && c.options.OnRequest != nil:
			command.detach()
			c.options.OnRequest(command)
		}
	}
}

func (c *Conn) write() {
	var batch []byte
	crowded := false
	for {
		select {
		case <-c.queued:
		case <-c.life.Done():
			return
		}
		if crowded {
			runtime.Gosched() // requests that are ready to be made join this write
		}
		c.mu.Lock()
		crowded = len(c.pending) > 1
		since := c.outSince
		batch, c.out = c.out, batch[:0]
		c.mu.Unlock()
		for chunk := range slices.Chunk(batch, writeChunk) {
			err := c.socket.SetWriteDeadline(time.Now().Add(c.options.Timeout))
			if err == nil {
				_, err = c.socket.Write(chunk)
			}
			if err != nil {
				c.Break(err)
				return
			}
			if len(batch) > writeChunk {
				c.mu.Lock()
				c.progressLocked(since)
				c.mu.Unlock()
			}
		}
		if cap(batch) > keptBuffer {
			batch = nil
		}
	}
}

func (c *Conn) progressLocked(sent time.Time) {
	if !sent.IsZero() && (c.progressed.IsZero() || sent.Before(c.progressed)) {
		c.progressed = sent
	}
}

// watch times requests out, probes a silent server, and cleans up at the end.
func (c *Conn) watch() {
	period := c.options.Timeout
	if c.options.Probe != nil {
		period = min(period, c.options.Heartbeat)
	}
	ticker := time.NewTicker(max(period/4, time.Millisecond))
	defer ticker.Stop()
	var probed time.Time
	for {
		select {
		case now := <-ticker.C:
			heard := c.expire(now)
			switch silence := now.Sub(heard); {
			case c.options.Probe == nil || silence < c.options.Heartbeat:
			case probed.Before(heard):
				probed = now
				_ = c.Go(c.options.Probe, func(*Command, error) {}) // a break shows in done
			case now.Sub(probed) >= 2*c.options.Heartbeat:
				c.Break(fmt.Errorf("silent for %v", silence.Round(time.Millisecond)))
			}
		case <-c.life.Done():
			c.abandon()
			return
		}
	}
}

// expire fails the overdue requests, and returns when the server last spoke.
// The connection survives if it has spoken since, as the proxy drops replies
// while its buffer is full.
func (c *Conn) expire(now time.Time) (heard time.Time) {
	var late []call
	c.mu.Lock()
	heard = c.heard
	for opaque, waiting := range c.pending {
		if renewed := now.Add(c.options.Timeout); !c.progressed.IsZero() && !waiting.sent.Before(c.progressed) && renewed.After(waiting.overdue) {
			waiting.overdue, waiting.stalled = renewed, now
			c.pending[opaque] = waiting
		} else if now.After(waiting.overdue) {
			late = append(late, waiting)
			delete(c.pending, opaque)
		}
	}
	c.progressed = time.Time{}
	c.mu.Unlock()
	for _, waiting := range late {
		err := fmt.Errorf("no reply from %s within %v", c.Addr, waiting.overdue.Sub(waiting.stalled))
		if heard.Before(waiting.stalled) {
			c.Break(err)
		}
		waiting.done(nil, err)
	}
	return heard
}

func (c *Conn) abandon() {
	socket := c.socket
	if secure, ok := socket.(interface{ NetConn() net.Conn }); ok {
		socket = secure.NetConn() // a TLS farewell could wait on a server that does not read
	}
	_ = socket.Close()
	c.mu.Lock()
	pending, err := c.pending, c.err
	c.pending, c.out = nil, nil
	c.mu.Unlock()
	for _, waiting := range pending {
		waiting.done(nil, err)
	}
}
