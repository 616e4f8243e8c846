package wire

import (
	"context"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"
)

// Handler gets a channel's deliveries one at a time, by rising tag, and must not block.
type Handler interface {
	// Deliver may keep all that d holds, but not d.
	Deliver(d *amqp.Delivery)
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
	handler Handler
	drained map[string]chan struct{} // by consumer; guarded by calling

	// Each consumer's deliveries come by a way of their own. One that has overtaken
	// waits, or acknowledging up to it would cover a message that nobody has seen.
	mu    sync.Mutex
	last  uint64
	early map[uint64]*amqp.Delivery
}

// NewConsumer opens a channel whose deliveries go to h.
func (c *Conn) NewConsumer(ctx context.Context, h Handler) (*Consumer, error) {
	ch, err := c.open(ctx, false)
	if err != nil {
		return nil, err
	}
	return &Consumer{Channel: ch, handler: h, drained: map[string]chan struct{}{}, early: map[uint64]*amqp.Delivery{}}, nil
}

// HasDelivered reports whether any message has arrived.
func (c *Consumer) HasDelivered() bool { return c.delivered.Load() }

// Consume asks for up to prefetch unsettled messages of a queue, under a name
// that is new to the channel.
func (c *Consumer) Consume(ctx context.Context, queue, name string, prefetch int, args amqp.Table) error {
	return c.call(ctx, func() error {
		if err := c.client.Qos(prefetch, 0, false); err != nil {
			return err
		}
		deliveries, err := c.client.Consume(queue, name, false, false, false, false, args)
		if drained := make(chan struct{}); err == nil && c.conn.tasks.Go(func() { c.receive(deliveries, drained) }) {
			c.drained[name] = drained
		}
		return err
	})
}

func (c *Consumer) receive(deliveries <-chan amqp.Delivery, drained chan<- struct{}) {
	const maxBurst = 64
	defer close(drained)
	var d amqp.Delivery
	for d = range deliveries {
		c.delivered.Store(true)
		c.mu.Lock()
		for count, more := 1, true; more && c.life.Err() == nil; count++ {
			if c.deliverLocked(&d); count == maxBurst {
				break
			}
			select {
			case d, more = <-deliveries:
			default:
				more = false
			}
		}
		c.handler.Flush()
		c.mu.Unlock()
	}
}

func (c *Consumer) deliverLocked(d *amqp.Delivery) {
	if d.DeliveryTag != c.last+1 {
		c.early[d.DeliveryTag] = new(*d)
		return
	}
	for ; d != nil; d = c.early[c.last+1] {
		c.last++
		delete(c.early, c.last)
		c.handler.Deliver(d)
	}
}

// Cancel undoes Consume, and returns after its last delivery. Those stay unsettled.
func (c *Consumer) Cancel(ctx context.Context, name string) error {
	return c.call(ctx, func() error {
		err := c.client.Cancel(name, false)
		if drained := c.drained[name]; err == nil && drained != nil {
			<-drained
			delete(c.drained, name)
		}
		return err
	})
}

// Settle waits for no reply. A failure ends the channel.
func (c *Consumer) Settle(settlements ...Settlement) {
	c.sending.Lock()
	defer c.sending.Unlock()
	for _, s := range settlements {
		switch {
		case c.life.Err() != nil:
		case s.Requeue:
			_ = c.client.Nack(s.Tag, s.Multiple, true)
		default:
			_ = c.client.Ack(s.Tag, s.Multiple)
		}
	}
}
