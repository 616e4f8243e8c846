package wire

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/driver"
)

const (
	// lastWords is how long the reader gets after a write fails: nsqd may have hung
	// up because of a command, and said which.
	lastWords = 100 * time.Millisecond

	// Small requests seldom fill the socket's buffer, so their writes are left for
	// Close or the watchdog to interrupt.
	smallRequest = 2 << 10

	// pageTime is how long 4 KiB may take to reach nsqd. The network's buffers hide how
	// far a command has got, so a long one is allowed for by its size.
	pageTime = 64 * time.Millisecond
)

// Result splits a [Request]'s commands into four runs, any of them empty: those
// confirmed, one refused, those in doubt, and those that nsqd never executed.
type Result struct {
	Confirmed int
	Refusal   Refusal
	InDoubt   int

	// Err is why the connection ended, unless every command was confirmed. It is
	// a [Refusal] if nsqd hung up because of a command, even another request's.
	Err error
}

// Publisher pipelines requests on a connection. Replies name no command, so
// they are credited in order, and any doubt about that ends the connection.
type Publisher struct {
	conn    *Conn
	stopped chan struct{}
	writing sync.Mutex

	mu      sync.Mutex
	waiting []*Request
	err     error
	due     time.Time // when the oldest unanswered command should have reached nsqd

	// watchdog times that command. A timer for each would slow a lone publish.
	watchdog *time.Timer
}

// NewPublisher takes over conn. lost is called if it ends other than by Close.
func NewPublisher(conn *Conn, lost func(error)) *Publisher {
	p := &Publisher{conn: conn, stopped: make(chan struct{})}
	go func() {
		defer close(p.stopped)
		err := p.failWaiting(p.read())
		conn.Close()
		if !errors.Is(err, driver.ErrClosed) {
			lost(err)
		}
	}()
	return p
}

// Do sends r, which has at least one command, and waits for its replies. If ctx
// ends first, or the write timeout passes with no reply to any, the connection ends.
func (p *Publisher) Do(ctx context.Context, r *Request) Result {
	if r.answered == nil {
		r.answered = make(chan struct{}, 1)
	}
	if r.length() > smallRequest {
		defer context.AfterFunc(ctx, func() { p.drop(driver.ErrClosed) })()
	}
	written, queued, err := p.send(r)
	if !queued {
		return Result{Err: err}
	}
	if err != nil {
		defer time.AfterFunc(lastWords, p.conn.Close).Stop()
	}
	select {
	case <-r.answered:
	case <-ctx.Done():
		p.drop(driver.ErrClosed)
		<-r.answered
	}

	// nsqd executes no command that it has only in part.
	whole, _ := slices.BinarySearch(r.ends, written+1)
	result := r.result
	result.InDoubt = max(0, min(result.InDoubt, whole-result.Confirmed))
	return result
}

func (p *Publisher) send(r *Request) (written int, queued bool, err error) {
	p.writing.Lock()
	defer p.writing.Unlock()

	p.mu.Lock()
	if err = p.err; err == nil {
		r.result, p.waiting = Result{}, append(p.waiting, r)
		if len(p.waiting) == 1 {
			p.startClockLocked()
		}
		if p.watchdog == nil {
			p.watchdog = time.AfterFunc(p.conn.login.WriteTimeout, p.checkOldest)
		}
	}
	p.mu.Unlock()
	if err != nil {
		return 0, false, err
	}
	_ = p.conn.socket.SetWriteDeadline(time.Time{}) // the watchdog bounds the write
	if written, err = r.writeTo(p.conn.stream); err != nil {
		p.condemn(err)
	}
	return written, true, err
}

// startClockLocked times the command that has just become the oldest.
func (p *Publisher) startClockLocked() {
	r := p.waiting[0]
	size := r.ends[r.result.Confirmed]
	if r.result.Confirmed > 0 {
		size -= r.ends[r.result.Confirmed-1]
	}
	p.due = time.Now().Add(time.Duration(size>>12) * pageTime)
}

// Overdue returns how long nsqd has owed a reply.
func (p *Publisher) Overdue() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.waiting) == 0 {
		return 0
	}
	return max(0, time.Since(p.due))
}

func (p *Publisher) checkOldest() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.waiting) == 0 {
		p.watchdog = nil
	} else if left := time.Until(p.due) + p.conn.login.WriteTimeout; left > 0 {
		p.watchdog.Reset(min(left, p.conn.login.WriteTimeout))
	} else {
		p.err = cmp.Or(p.err, fmt.Errorf("no reply within %v", p.conn.login.WriteTimeout))
		p.conn.Close()
	}
}

func (p *Publisher) read() error {
	for {
		frame, err := p.conn.Next()
		switch {
		case err != nil:
			return err
		case frame.Type == gonsq.FrameTypeError:
			return Refusal(frame.Data)
		case frame.IsHeartbeat():
			// A command that is under way will do for an answer.
			if p.writing.TryLock() {
				if p.isIdle() {
					err = p.conn.Write(nop)
				}
				p.writing.Unlock()
			}
			if err != nil {
				return err
			}
		case !frame.Is("OK") || !p.confirm():
			return frame.Unexpected()
		}
	}
}

// isIdle is false after a failed write too, when a NOP could complete half a command.
func (p *Publisher) isIdle() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.waiting) == 0 && p.err == nil
}

func (p *Publisher) confirm() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.waiting) == 0 {
		return false
	}
	oldest := p.waiting[0]
	if oldest.result.Confirmed++; oldest.result.Confirmed == len(oldest.ends) {
		p.waiting = slices.Delete(p.waiting, 0, 1)
		oldest.answered <- struct{}{}
	}
	if len(p.waiting) > 0 {
		p.startClockLocked()
	}
	return true
}

// failWaiting answers every request after the reader stopped through cause, and
// returns the best explanation.
func (p *Publisher) failWaiting(cause error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	refusal, refused := errors.AsType[Refusal](cause)
	if p.err == nil || refused {
		p.err = cause
	}
	for i, r := range p.waiting {
		r.result.Err = p.err
		switch {
		case !refused || !refusal.isFatal():
			r.result.InDoubt = len(r.ends) - r.result.Confirmed
		case i == 0:
			r.result.Refusal = refusal
		}
		r.answered <- struct{}{}
	}
	p.waiting = nil
	if p.watchdog != nil {
		p.watchdog.Stop()
	}
	return p.err
}

// isFatal reports whether nsqd is known to read no further command after r.
func (r Refusal) isFatal() bool {
	return r.Code() == "E_MPUB_FAILED" || !errors.Is(r.Verdict(), driver.ErrUnconfirmed)
}

func (p *Publisher) condemn(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.err = cmp.Or(p.err, cause)
}

func (p *Publisher) drop(cause error) {
	p.condemn(cause)
	p.conn.Close()
}

// Broken reports whether the connection takes no more requests.
func (p *Publisher) Broken() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err != nil
}

// Close drops the connection, and waits for its reader.
func (p *Publisher) Close() error {
	p.drop(driver.ErrClosed)
	<-p.stopped
	return nil
}
