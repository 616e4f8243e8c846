package wire

import (
	"context"
	"errors"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	// maxRequests keeps a burst of declarations far below the broker's limit on channels.
	maxRequests     = 16
	maxIdleChannels = 4
	// maxUnanswered bounds the channels that requests to a hung queue leave behind.
	maxUnanswered = 256
)

// Do makes a request on a channel that nothing else is using, since a refusal closes it.
func (c *Conn) Do(ctx context.Context, request func(*amqp.Channel) error) error {
	_, err := ask(ctx, c, func(ch *amqp.Channel) (struct{}, error) { return struct{}{}, request(ch) })
	return err
}

// Inspect counts a queue's ready messages and its consumers.
func (c *Conn) Inspect(ctx context.Context, queue string) (amqp.Queue, error) {
	return ask(ctx, c, func(ch *amqp.Channel) (amqp.Queue, error) {
		return ch.QueueDeclarePassive(queue, true, false, false, false, nil)
	})
}

// refusal is the reason that the broker gave for closing a channel or connection.
type refusal struct {
	code int
	text string
}

func (r refusal) Error() string { return "RabbitMQ says " + strconv.Quote(r.text) }

func asRefusal(err error) error {
	if e, ok := errors.AsType[*amqp.Error](err); ok && e.Server {
		return refusal{e.Code, e.Reason}
	}
	return err
}

// Refusal returns the code and text with which the broker refused something,
// or 0 if err is anything else.
func Refusal(err error) (code int, text string) {
	r, _ := errors.AsType[refusal](err)
	return r.code, r.text
}

func ask[T any](ctx context.Context, c *Conn, request func(*amqp.Channel) (T, error)) (none T, err error) {
	select {
	case c.turns <- struct{}{}:
		defer func() { <-c.turns }()
	case <-ctx.Done():
		return none, ctx.Err()
	}
	return await(ctx, c, func() (none T, err error) {
		defer c.unanswered.Add(-1)
		if c.unanswered.Add(1) > maxUnanswered {
			c.fail(ErrTimeout)
		}
		var ch *amqp.Channel
		select {
		case ch = <-c.idle:
		default:
		}
		if ch == nil || ch.IsClosed() { // a publish is refused only after it has returned
			if ch, err = c.client.Channel(); err != nil {
				return none, err
			}
		}
		reply, err := request(ch)
		if err != nil {
			_ = ch.Close()
			return none, err
		}
		select {
		case c.idle <- ch:
		default:
			_ = ch.Close()
		}
		return reply, nil
	}, func(T) {})
}

// await gives amqp091's blocking calls a context and a timeout. A reply that
// comes too late goes to discard.
func await[T any](ctx context.Context, c *Conn, request func() (T, error), discard func(T)) (none T, err error) {
	type result struct {
		reply T
		err   error
	}
	results, gone := make(chan result), make(chan struct{})
	defer close(gone)
	started := c.tasks.Go(func() {
		reply, err := request()
		select {
		case results <- result{reply, err}:
		case <-gone:
			if err == nil {
				discard(reply)
			}
		}
	})
	if !started {
		return none, c.Err()
	}
	select {
	case r := <-results:
		err = asRefusal(r.err)
		if code, _ := Refusal(err); err != nil && code == 0 && c.client.IsClosed() {
			<-c.life.Done()
			err = c.Err()
		}
		return r.reply, err
	case <-time.After(c.options.Timeout):
		return none, ErrTimeout
	case <-ctx.Done():
		return none, ctx.Err()
	}
}
