package wire

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// ErrCancelled means that the broker ended a consumer, as it does when the queue is
// deleted and, from 4.3, when a delivery times out.
var ErrCancelled = errors.New("RabbitMQ cancelled the consumer; its queue was deleted, or a delivery outlasted its consumer timeout")

// Channel is a channel that carries messages.
type Channel struct {
	conn      *Conn
	client    *amqp.Channel
	life      context.Context // its cause is why the channel ended
	end       context.CancelCauseFunc
	calling   sync.Mutex // amqp091 does not match replies to requests
	sending   sync.Mutex // keeps frames from following Close, which would end the connection
	delivered atomic.Bool
}

func (c *Conn) open(ctx context.Context, confirm bool) (*Channel, error) {
	return await(ctx, c, func() (*Channel, error) {
		client, err := c.client.Channel()
		if err == nil && confirm {
			err = client.Confirm(false)
		}
		if err != nil {
			return nil, err
		}
		ch := &Channel{conn: c, client: client}
		ch.life, ch.end = context.WithCancelCause(c.life)
		closes, cancels := client.NotifyClose(make(chan *amqp.Error, 1)), client.NotifyCancel(make(chan string, 1))
		c.tasks.Go(func() {
			for range cancels {
				ch.end(ErrCancelled)
			}
			closed := <-closes
			ch.end(cmp.Or(c.Err(), closeCause(closed))) // amqp091 may hear of the connection's end before life does
		})
		return ch, c.Err()
	}, (*Channel).Close)
}

// Done is closed when the channel, its connection or one of its consumers has been ended.
func (ch *Channel) Done() <-chan struct{} { return ch.life.Done() }

// Err is why Done was closed, or nil.
func (ch *Channel) Err() error { return context.Cause(ch.life) }

// Close makes the broker take back all that is unsettled. If it does not agree
// in time, the whole connection is dropped, which has the same effect; unless
// nothing was delivered, as from a queue that has lost its quorum.
func (ch *Channel) Close() {
	ch.sending.Lock()
	ch.end(errClosed)
	ch.sending.Unlock()
	defer time.AfterFunc(ch.conn.options.Timeout, func() {
		if ch.delivered.Load() {
			ch.conn.fail(ErrTimeout)
		}
	}).Stop()
	ch.calling.Lock()
	defer ch.calling.Unlock()
	_ = ch.client.Close()
}

func (ch *Channel) call(ctx context.Context, request func() error) error {
	_, err := await(ctx, ch.conn, func() (none struct{}, err error) {
		ch.calling.Lock()
		defer ch.calling.Unlock()
		if err = ch.Err(); err == nil {
			err = request()
		}
		if errors.Is(err, amqp.ErrClosed) {
			<-ch.Done()
			err = ch.Err()
		}
		return none, err
	}, func(struct{}) {})
	return err
}
