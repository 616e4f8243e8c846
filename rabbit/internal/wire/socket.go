package wire

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver/driverkit"
)

const (
	socketBuffer = 64 << 10
	// corkSize is how much of a batch is sent ahead of the rest, for the broker to start on.
	corkSize = 8 << 10
)

var (
	errSilent  = errors.New("RabbitMQ missed its heartbeats")
	errStuck   = errors.New("RabbitMQ stopped reading")
	errFraming = errors.New("the server does not speak AMQP 0-9-1; check the port, and whether it wants amqps://")
)

// socket is what amqp091 reads and writes. It merges the writes, of which that makes
// one for each message, and passes on no header that it would drop the connection over.
type socket struct {
	conn   *Conn
	stream net.Conn

	mu      sync.Mutex
	changed sync.Cond
	unsent  []byte
	corks   int // batches that are being written

	in        *bufio.Reader
	silent    *time.Timer
	silence   atomic.Int64 // how long the broker may say nothing
	frameSize atomic.Int64
	readErr   atomic.Pointer[error]
	frame     []byte
	unread    []byte // of the latest frame
}

func newSocket(c *Conn, raw, stream net.Conn) *socket {
	s := &socket{conn: c, stream: stream}
	s.changed.L, s.in = &s.mu, bufio.NewReaderSize(watched{s}, socketBuffer)
	s.silence.Store(math.MaxInt64) // a context bounds the login
	s.silent = time.AfterFunc(math.MaxInt64, func() { c.fail(errSilent) })
	c.tasks.Go(s.send)
	c.tasks.Go(func() {
		<-c.life.Done()
		_ = raw.Close() // breaks a write, which closing TLS would wait for
		s.silent.Stop()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.changed.Broadcast()
	})
	return s
}

func (s *socket) loggedIn(frameSize int, silence time.Duration) {
	s.frameSize.Store(int64(frameSize))
	s.silence.Store(int64(silence))
	s.silent.Reset(silence)
}

// Close leaves the socket to the Conn, which is told why amqp091 has given up.
func (*socket) Close() error { return nil }

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.unsent) >= socketBuffer && !s.conn.Broken() {
		s.changed.Wait()
	}
	if s.conn.Broken() {
		return 0, s.conn.Err()
	}
	if s.unsent = append(s.unsent, p...); s.corks == 0 || len(s.unsent) >= corkSize {
		s.changed.Broadcast()
	}
	return len(p), nil
}

// cork saves a system call for each message, here and in the broker, until uncork.
func (s *socket) cork() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.corks++
}

func (s *socket) uncork() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.corks--
	s.changed.Broadcast()
}

// send outwaits an alarm: a new connection would be blocked too, and what this one
// has sent would be stored twice.
func (s *socket) send() {
	c := s.conn
	stuck := time.AfterFunc(math.MaxInt64, func() {
		if c.Alarm() == nil {
			c.fail(errStuck)
		}
	})
	for out := []byte(nil); !c.Broken(); stuck.Stop() {
		s.mu.Lock()
		for len(s.unsent) == 0 && !c.Broken() {
			s.changed.Wait()
		}
		out, s.unsent = s.unsent, out[:0]
		s.changed.Broadcast()
		s.mu.Unlock()
		stuck.Reset(c.options.Timeout)
		if _, err := s.stream.Write(out); err != nil {
			_ = driverkit.Sleep(c.life, closeTimeout) // the broker may have said why
			c.fail(err)
		} else if len(out) >= socketBuffer {
			c.progress.Add(1)
		}
	}
	stuck.Stop()
}

// watched takes any byte for a heartbeat, as one frame may be long in coming.
type watched struct{ *socket }

func (w watched) Read(p []byte) (int, error) {
	n, err := w.stream.Read(p)
	if err == nil {
		w.silent.Reset(time.Duration(w.silence.Load()))
	}
	return n, err
}

func (s *socket) Read(p []byte) (int, error) {
	if len(s.unread) == 0 {
		if err := s.readFrame(); err != nil {
			s.readErr.Store(new(err))
			return 0, err
		}
	}
	n := copy(p, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

func (s *socket) readFrame() error {
	head, err := s.in.Peek(frameHead)
	if err != nil {
		return err
	}
	kind, payload := head[0], binary.BigEndian.Uint32(head[3:])
	if payload > 8*maxFrame || kind > frameHeartbeat { // the broker adds headers to a frame that was full
		return errFraming
	}
	size := frameHead + int(payload) + 1
	if size <= s.in.Buffered() { // it stays in place until the next frame is read
		s.unread, _ = s.in.Peek(size)
		_, _ = s.in.Discard(size)
	} else {
		s.frame = slices.Grow(s.frame[:0], size)[:size]
		if _, err := io.ReadFull(s.in, s.frame); err != nil {
			return err
		}
		s.unread = s.frame
	}
	if kind == frameHeader {
		s.unread = makeReadable(s.unread, int(s.frameSize.Load()))
	}
	return nil
}
