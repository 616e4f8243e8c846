package wire

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// trustedSize is the most that is allocated for a body before its bytes arrive.
const trustedSize = 1 << 20

// ErrCancelled means that the broker ended a consumer, as it does when the queue is
// deleted and, from 4.3, when a delivery times out.
var ErrCancelled = errors.New("RabbitMQ cancelled the consumer; its queue was deleted, or a delivery outlasted its consumer timeout")

// listener is called on the connection's reading goroutine.
type listener interface {
	delivered(*Delivery)
	returned(*Message)
	confirmed(tag uint64, multiple, stored bool)
	flush()
}

// Channel is a channel that carries messages.
type Channel struct {
	conn     *Conn
	number   uint16
	client   *amqp.Channel
	listener listener
	calling  sync.Mutex // amqp091 does not match replies to requests

	lent atomic.Bool // the broker has delivered something

	ending sync.Once
	err    error
	done   chan struct{}

	// The reading goroutine's own.
	unflushed bool
	incoming  Delivery
	arrivedBy method // 0 between messages
	missing   uint64 // bytes of the body
}

func (c *Conn) open(ctx context.Context, l listener, prepare func(*amqp.Channel) error) (*Channel, error) {
	return await(ctx, c, func() (*Channel, error) {
		client, number, err := c.openChannel()
		if err == nil {
			err = prepare(client)
		}
		if err != nil {
			return nil, err
		}
		ch := &Channel{conn: c, number: number, client: client, listener: l, done: make(chan struct{})}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.channels[number] = ch
		return ch, c.err
	}, (*Channel).Close)
}

// Done is closed when the channel, its connection or one of its consumers has been ended.
func (ch *Channel) Done() <-chan struct{} { return ch.done }

// Err is why Done was closed, or nil.
func (ch *Channel) Err() error {
	if !isClosed(ch.done) {
		return nil
	}
	return ch.err
}

// HasDelivered reports whether any message has arrived.
func (ch *Channel) HasDelivered() bool { return ch.lent.Load() }

func (ch *Channel) end(cause error) {
	ch.ending.Do(func() {
		ch.err = cause
		close(ch.done)
	})
}

// Close makes the broker take back all that is unsettled. If it does not agree
// in time, the whole connection is dropped, which has the same effect; unless
// nothing was delivered, as from a queue that has lost its quorum.
func (ch *Channel) Close() {
	ch.end(errClosed)
	c := ch.conn
	impatience := time.AfterFunc(c.options.Timeout, func() {
		if ch.HasDelivered() {
			c.fail(ErrTimeout)
		}
	})
	defer impatience.Stop()
	ch.calling.Lock()
	_ = ch.client.Close()
	ch.calling.Unlock()

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.channels[ch.number] == ch {
		delete(c.channels, ch.number)
	}
}

func (ch *Channel) call(ctx context.Context, request func(*amqp.Channel) error) error {
	_, err := await(ctx, ch.conn, func() (none struct{}, err error) {
		ch.calling.Lock()
		defer ch.calling.Unlock()
		if err := ch.Err(); err != nil {
			return none, err
		}
		return none, request(ch.client)
	}, func(struct{}) {})
	return err
}

func (ch *Channel) receive(kind byte, id method, args *cursor[[]byte]) error {
	in := &ch.incoming
	switch {
	case id == basicAck, id == basicNack:
		ch.listener.confirmed(args.uint(8), args.uint(1)&1 != 0, id == basicAck)
	case id == basicDeliver:
		intern(&in.Consumer, args.short())
		in.Tag, in.Redelivered = args.uint(8), args.uint(1)&1 != 0
		ch.begin(id, args)
	case id == basicReturn:
		args.uint(2)
		args.short()
		ch.begin(id, args)
	case ch.arrivedBy == 0:
		return errFraming
	case kind == frameHeader:
		args.uint(4)
		ch.missing = args.uint(8)
		in.Properties = readProperties(string(args.rest))
		in.Body = make([]byte, 0, min(ch.missing, trustedSize))
		ch.complete()
	case uint64(len(args.rest)) > ch.missing:
		return errFraming
	default:
		in.Body = append(in.Body, args.rest...)
		ch.missing -= uint64(len(args.rest))
		ch.complete()
	}
	if args.overrun {
		return errFraming
	}
	return nil
}

func (ch *Channel) begin(id method, args *cursor[[]byte]) {
	ch.arrivedBy, ch.missing = id, 0
	intern(&ch.incoming.Exchange, args.short())
	intern(&ch.incoming.Key, args.short())
}

func (ch *Channel) complete() {
	if ch.missing > 0 {
		return
	}
	if ch.arrivedBy == basicDeliver {
		if !ch.lent.Load() {
			ch.lent.Store(true)
		}
		ch.listener.delivered(&ch.incoming)
	} else {
		ch.listener.returned(&ch.incoming.Message)
	}
	ch.arrivedBy, ch.incoming.Body = 0, nil
}

// intern allocates only when the text has changed.
func intern(s *string, text []byte) {
	if *s != string(text) {
		*s = string(text)
	}
}
