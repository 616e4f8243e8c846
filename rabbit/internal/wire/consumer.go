package wire

import (
	"context"

	amqp "github.com/rabbitmq/amqp091-go"
)

// Delivery is a message that the broker has lent.
type Delivery struct {
	Message
	Consumer    string
	Tag         uint64
	Redelivered bool
}

// Handler is called on the connection's reading goroutine, and must not block.
type Handler interface {
	// Deliver may keep all that d holds, but not d.
	Deliver(d *Delivery)
	// Flush says that no further delivery is at hand.
	Flush()
}

// Settlement answers a delivery, or with Multiple all unsettled ones up to it.
type Settlement struct {
	Tag      uint64
	Multiple bool
	Requeue  bool // instead of acknowledging
}

// Consumer is a channel that receives.
type Consumer struct {
	*Channel
	frames []byte
}

type consuming struct{ Handler }

func (c consuming) delivered(d *Delivery)      { c.Deliver(d) }
func (c consuming) flush()                     { c.Flush() }
func (consuming) returned(*Message)            {}
func (consuming) confirmed(uint64, bool, bool) {}

// NewConsumer opens a channel whose deliveries go to h.
func (c *Conn) NewConsumer(ctx context.Context, h Handler) (*Consumer, error) {
	ch, err := c.open(ctx, consuming{h}, func(*amqp.Channel) error { return nil })
	if err != nil {
		return nil, err
	}
	return &Consumer{Channel: ch}, nil
}

// Consume asks for up to prefetch unsettled messages of a queue, under a name
// that is new to the channel.
func (c *Consumer) Consume(ctx context.Context, queue, name string, prefetch int, args amqp.Table) error {
	return c.call(ctx, func(ch *amqp.Channel) error {
		if err := ch.Qos(prefetch, 0, false); err != nil {
			return err
		}
		_, err := ch.Consume(queue, name, false, false, false, false, args)
		return err
	})
}

// Cancel undoes Consume. What was delivered stays unsettled.
func (c *Consumer) Cancel(ctx context.Context, name string) error {
	return c.call(ctx, func(ch *amqp.Channel) error { return ch.Cancel(name, false) })
}

// Settle sends its arguments in one write, and is for one goroutine at a time.
// A failure ends the channel.
func (c *Consumer) Settle(settlements ...Settlement) {
	if len(settlements) == 0 {
		return
	}
	c.frames = c.frames[:0]
	for _, s := range settlements {
		c.frames = appendSettlement(c.frames, c.number, s)
	}
	_ = c.conn.write(c.frames, c.done)
}
