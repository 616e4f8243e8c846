package driverkit

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/wait"
)

// redialPause is how long a failed dial answers for the next, so that a busy publisher
// does not hammer a broker that is down.
const redialPause = 50 * time.Millisecond

// Socket is a connection that knows when it has broken.
type Socket interface {
	// Broken must not block.
	Broken() bool
	// Close frees the connection, broken or not, without waiting for the broker.
	Close() error
}

// Link keeps one connection to a server for many users, and replaces it on demand.
type Link[C Socket] struct {
	dial   func(context.Context) (C, error)
	life   context.Context
	cancel context.CancelFunc
	dials  sync.WaitGroup

	mu   sync.Mutex
	last *dialAttempt[C]
}

// dialAttempt is one dial. Its fields are set before done is closed.
type dialAttempt[C Socket] struct {
	done  chan struct{}
	conn  C
	err   error
	ended time.Time
}

// NewLink returns a Link that has not dialled yet. dial must bound itself: its
// context ends only with Close, since many callers may be waiting for it.
func NewLink[C Socket](dial func(context.Context) (C, error)) *Link[C] {
	life, cancel := context.WithCancel(context.Background())
	return &Link[C]{dial: dial, life: life, cancel: cancel}
}

// Get returns the connection, after one dial if it is missing or broken.
func (l *Link[C]) Get(ctx context.Context) (conn C, err error) {
	current := l.attempt()
	if current == nil {
		return conn, fmt.Errorf("%w: connection", driver.ErrClosed)
	}
	select {
	case <-current.done:
		return current.conn, current.err
	default:
	}
	select {
	case <-current.done:
		return current.conn, current.err
	case <-ctx.Done():
		return conn, ctx.Err()
	}
}

// Current returns the connection if Get would not have to dial.
func (l *Link[C]) Current() (conn C, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if last := l.last; last != nil && wait.Closed(last.done) && last.err == nil && !last.conn.Broken() {
		return last.conn, true
	}
	return conn, false
}

func (l *Link[C]) attempt() *dialAttempt[C] {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.life.Err() != nil {
		return nil
	}
	if previous := l.last; previous == nil || previous.spent() {
		next := &dialAttempt[C]{done: make(chan struct{})}
		l.last = next
		l.dials.Go(func() {
			defer close(next.done)
			_ = previous.close()
			next.conn, next.err = l.dial(l.life)
			next.ended = time.Now()
		})
	}
	return l.last
}

// Close interrupts a dial, closes the connection and refuses later calls to Get.
func (l *Link[C]) Close() error {
	l.mu.Lock()
	l.cancel()
	last := l.last
	l.last = nil
	l.mu.Unlock()
	l.dials.Wait()
	return last.close()
}

func (a *dialAttempt[C]) spent() bool {
	select {
	case <-a.done:
		if a.err != nil {
			return time.Since(a.ended) >= redialPause
		}
		return a.conn.Broken()
	default:
		return false
	}
}

func (a *dialAttempt[C]) close() error {
	if a == nil || a.err != nil {
		return nil
	}
	return a.conn.Close()
}
