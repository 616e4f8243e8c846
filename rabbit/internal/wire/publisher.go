package wire

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// maxPooled keeps one huge message from pinning its buffer.
const maxPooled = 4 << 20

// What may become of a [Publication], other than losing its channel.
var (
	// ErrNacked means that a queue refused the message.
	ErrNacked = errors.New("a queue is full or unavailable")
	// ErrReturned means that the message matched no queue.
	ErrReturned = errors.New("no queue is bound to receive the message")
	// ErrNotSent means that the channel had ended beforehand.
	ErrNotSent = errors.New("not sent")
	// ErrOversize means that the message's properties do not fit in a frame.
	ErrOversize = errors.New("headers too large")
)

var framePool = sync.Pool{New: func() any { return new([]byte) }}

// Publication is a message to publish, with room for the result.
type Publication struct {
	Message
	// Err is nil once the broker has confirmed the message.
	Err error

	batch *batch // nil unless a confirm is awaited
}

type batch struct {
	unconfirmed int
	done        chan struct{}
}

// Publisher is a channel in confirm mode. It is safe for concurrent use.
type Publisher struct {
	*Channel
	sending sync.Mutex // keeps pending in the order of the wire
	nacked  atomic.Bool

	mu         sync.Mutex
	pending    []*Publication // nil once confirmed
	first      uint64         // the sequence number of pending[0]
	lastReturn uint64
}

// NewPublisher opens a channel for publishing.
func (c *Conn) NewPublisher(ctx context.Context) (*Publisher, error) {
	p := &Publisher{first: 1}
	ch, err := c.open(ctx, p, func(ch *amqp.Channel) error { return ch.Confirm(false) })
	if err != nil {
		return nil, err
	}
	p.Channel = ch
	return p, nil
}

// Fits reports whether properties leave room in a frame for what the broker adds.
func (c *Conn) Fits(p *Properties) bool {
	const later = 32 // for an expiration and a timestamp
	_, err := appendPublish(nil, 0, &Message{Properties: *p}, c.client.Config.FrameSize-later)
	return err == nil
}

// HasNacked reports whether a queue has refused any message.
func (p *Publisher) HasNacked() bool { return p.nacked.Load() }

// Publish sends messages in one write, persistent and mandatory, and returns
// when each has its result. Closing the connection interrupts it.
func (p *Publisher) Publish(messages []Publication) {
	b := &batch{done: make(chan struct{})}
	frames, _ := framePool.Get().(*[]byte)
	*frames = (*frames)[:0]
	for i := range messages {
		m := &messages[i]
		if *frames, m.Err = appendPublish(*frames, p.number, &m.Message, p.conn.client.Config.FrameSize); m.Err == nil {
			m.batch = b
			b.unconfirmed++
		}
	}
	count := b.unconfirmed
	err := p.send(*frames, messages)
	if cap(*frames) <= maxPooled {
		framePool.Put(frames)
	}
	if count == 0 || err == nil && p.wait(b, count) {
		return
	}
	cause := p.Err()
	if errors.Is(err, errClosed) {
		cause = fmt.Errorf("%w: %w", ErrNotSent, cause)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pending = nil
	for i := range messages {
		if m := &messages[i]; m.batch != nil {
			m.Err, m.batch = cause, nil
		}
	}
}

func (p *Publisher) send(frames []byte, messages []Publication) error {
	p.sending.Lock()
	defer p.sending.Unlock()
	p.mu.Lock()
	if isClosed(p.done) {
		p.mu.Unlock()
		return errClosed
	}
	for i := range messages {
		if m := &messages[i]; m.batch != nil {
			p.pending = append(p.pending, m)
		}
	}
	p.mu.Unlock()
	err := p.conn.write(frames, p.done)
	if err != nil {
		<-p.done
	}
	return err
}

// wait reports whether the batch was confirmed before the channel ended. It
// drops the connection after a whole timeout with no confirm and no alarm.
func (p *Publisher) wait(b *batch, unconfirmed int) bool {
	patience := time.NewTimer(p.conn.options.Timeout)
	defer patience.Stop()
	p.mu.Lock()
	first := p.first
	p.mu.Unlock()
	for excused := false; ; patience.Reset(p.conn.options.Timeout) {
		select {
		case <-b.done:
			return true
		case <-p.done:
			return false
		case <-patience.C:
		}
		p.mu.Lock()
		progress := b.unconfirmed < unconfirmed || p.first > first // an earlier batch's counts too
		unconfirmed, first = b.unconfirmed, p.first
		p.mu.Unlock()
		blocked := p.conn.Alarm() != nil
		if !progress && !blocked && !excused {
			p.conn.fail(ErrTimeout)
		}
		excused = blocked // the alarm may end just before the next look
	}
}

func (p *Publisher) confirmed(tag uint64, multiple, stored bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if tag < p.first || tag-p.first >= uint64(len(p.pending)) {
		return
	}
	covered := p.pending[:tag-p.first+1]
	if !multiple {
		covered = covered[len(covered)-1:]
	}
	for i, m := range covered {
		if m == nil {
			continue
		}
		if !stored {
			m.Err = ErrNacked
			p.nacked.Store(true)
		}
		b := m.batch
		m.batch, covered[i] = nil, nil
		if b.unconfirmed--; b.unconfirmed == 0 {
			close(b.done)
		}
	}
	for len(p.pending) > 0 && p.pending[0] == nil {
		p.pending, p.first = p.pending[1:], p.first+1
	}
}

// returned finds the message by its content, since a return has no sequence
// number. Returns come in order, each before its confirm. Properties only break
// a tie, because the broker may have added to them.
func (p *Publisher) returned(r *Message) {
	p.mu.Lock()
	defer p.mu.Unlock()
	match := -1
	for i := int(max(p.lastReturn+1, p.first) - p.first); i < len(p.pending); i++ {
		m := p.pending[i]
		if m == nil || m.MessageID != r.MessageID || m.Exchange != r.Exchange || m.Key != r.Key || !bytes.Equal(m.Body, r.Body) {
			continue
		}
		if m.Properties == r.Properties {
			match = i
			break
		}
		if match < 0 {
			match = i
		}
	}
	if match >= 0 {
		p.pending[match].Err, p.lastReturn = ErrReturned, p.first+uint64(match)
	}
}

func (*Publisher) delivered(*Delivery) {}
func (*Publisher) flush()              {}
