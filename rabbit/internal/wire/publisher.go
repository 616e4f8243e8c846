package wire

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/internal/wait"
)

// looks is how often in each timeout a publish looks whether it has made progress.
const looks = 8

// What may become of a [Publication], other than [ErrTimeout] or losing its channel.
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

// Message is what is published.
type Message struct {
	Exchange, Key string
	amqp.Publishing
}

// Publication is a message to publish, with room for the result.
type Publication struct {
	Message
	// Err is nil once the broker has confirmed the message.
	Err error

	confirm  *amqp.DeferredConfirmation
	returned bool // guarded by the publisher's mu
}

// Publisher is a channel in confirm mode. It is safe for concurrent use.
type Publisher struct {
	*Channel
	troubled atomic.Bool
	// caughtUp is read between returns, each of which amqp091 hands over before its confirm.
	caughtUp chan struct{}

	mu      sync.Mutex
	pending [][]Publication // in the order of the wire
}

// NewPublisher opens a channel for publishing.
func (c *Conn) NewPublisher(ctx context.Context) (*Publisher, error) {
	ch, err := c.open(ctx, true)
	if err != nil {
		return nil, err
	}
	p := &Publisher{Channel: ch, caughtUp: make(chan struct{})}
	returns := ch.client.NotifyReturn(make(chan amqp.Return))
	if !c.tasks.Go(func() { p.takeReturns(returns) }) {
		return nil, c.Err()
	}
	return p, nil
}

// Troubled reports whether a queue has refused a message, or kept one waiting.
func (p *Publisher) Troubled() bool { return p.troubled.Load() }

// Publish sends messages, persistent and mandatory, and returns when each has its result.
// It calls stalled if they are slow to be confirmed. Closing the connection interrupts it.
func (p *Publisher) Publish(messages []Publication, stalled func()) {
	if len(messages) == 0 {
		return
	}
	p.send(messages)
	w := confirmWait{Publisher: p, stalled: stalled, look: time.NewTicker(max(p.conn.options.Timeout/looks, 1))}
	defer w.look.Stop()
	for i := range messages {
		if m := &messages[i]; m.confirm != nil {
			m.Err = w.await(m.confirm)
		}
	}
	<-p.caughtUp
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pending = slices.DeleteFunc(p.pending, func(other []Publication) bool { return &other[0] == &messages[0] })
	for i := range messages {
		if m := &messages[i]; m.returned && m.Err == nil {
			m.Err = ErrReturned
		}
	}
}

func (p *Publisher) send(messages []Publication) {
	for i := range messages {
		m := &messages[i]
		m.DeliveryMode, m.confirm, m.returned = amqp.Persistent, nil, false
	}
	p.sending.Lock()
	defer p.sending.Unlock()
	p.mu.Lock()
	p.pending = append(p.pending, messages)
	p.mu.Unlock()
	p.conn.socket.cork()
	defer p.conn.socket.uncork()
	for i := range messages {
		m := &messages[i]
		if m.Err = p.conn.Check(&m.Message); m.Err != nil {
			continue
		}
		err := error(amqp.ErrClosed)
		if p.life.Err() == nil {
			m.confirm, err = p.client.PublishWithDeferredConfirm(m.Exchange, m.Key, true, false, m.Publishing)
		}
		if errors.Is(err, amqp.ErrClosed) {
			<-p.Done()
			err = fmt.Errorf("%w: %w", ErrNotSent, p.Err())
		}
		m.Err = err
	}
}

// confirmWait times out on lack of progress. When there is none it sends a request behind
// the messages: an answer says that their queue is at fault, and not the connection.
type confirmWait struct {
	*Publisher
	stalled  func()
	look     *time.Ticker
	quiet    int    // looks since the last confirm
	progress uint64 // the connection's, at the last look
	answered chan struct{}
}

func (w *confirmWait) await(confirm *amqp.DeferredConfirmation) error {
	for !wait.Closed(confirm.Done()) {
		if w.quiet > looks {
			return cmp.Or(w.Err(), ErrTimeout)
		}
		select {
		case <-confirm.Done():
			w.quiet = 0
		case <-w.Done():
			w.quiet = looks + 1
		case <-w.look.C:
			w.lookAgain()
		}
	}
	switch {
	case confirm.Acked():
		w.conn.progress.Add(1)
		return nil
	case w.client.IsClosed(): // amqp091 reports that as a nack
		<-w.Done()
		return w.Err()
	}
	w.troubled.Store(true)
	return ErrNacked
}

func (w *confirmWait) lookAgain() {
	c := w.conn
	moved := c.progress.Load() != w.progress
	w.progress = c.progress.Load()
	switch w.quiet++; {
	case c.Alarm() != nil:
		w.quiet = 0
	case w.quiet == 2:
		w.troubled.Store(true)
		w.stalled()
		answered := make(chan struct{})
		w.answered = answered
		c.tasks.Go(func() {
			if ch, err := c.client.Channel(); err == nil {
				close(answered)
				_ = ch.Close()
			}
		})
	case w.quiet < 2, wait.Closed(w.answered):
	case moved: // they are still behind others
		w.quiet = 2
	case w.quiet > looks:
		c.fail(ErrTimeout)
	}
}

func (p *Publisher) takeReturns(returns <-chan amqp.Return) {
	defer close(p.caughtUp)
	for {
		select {
		case r, open := <-returns:
			if !open {
				return
			}
			p.markReturned(&r)
		case p.caughtUp <- struct{}{}:
		}
	}
}

// markReturned finds the message by its content, since a return has no sequence
// number. Headers only break a tie, because the broker may have added to them.
func (p *Publisher) markReturned(r *amqp.Return) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var match *Publication
	for _, batch := range p.pending {
		for i := range batch {
			m := &batch[i]
			if m.returned || m.MessageId != r.MessageId || m.Exchange != r.Exchange || m.Key != r.RoutingKey || !bytes.Equal(m.Body, r.Body) {
				continue
			}
			if m.Type == r.Type && reflect.DeepEqual(m.Headers, r.Headers) {
				m.returned = true
				return
			}
			match = cmp.Or(match, m)
		}
	}
	if match != nil {
		match.returned = true
	}
}
