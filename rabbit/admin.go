package rabbit

import (
	"context"
	"fmt"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rabbit/internal/wire"
)

func errNoGroup(group driver.Address) error {
	return fmt.Errorf("%w: group %q of topic %q", driver.ErrNotFound, group.Group, group.Topic)
}

// Purge also takes the topic's backlog, if that is the group's.
func (c *conn) Purge(ctx context.Context, group driver.Address) (int, error) {
	var purged atomic.Int64 // a request may outlive its caller
	err := c.auxiliary.use(ctx, func(w *wire.Conn) error {
		queues := []string{c.place(group).queue}
		inherited, err := c.countInheritance(ctx, w, group)
		if err == nil && c.place(group).theirs {
			err = c.vetQueue(ctx, w, queues[0])
		}
		if backlog, _ := c.backlog(group.Topic); inherited > 0 {
			queues = append(queues, backlog)
		}
		for _, name := range queues {
			if err == nil {
				err = w.Do(ctx, func(ch *amqp.Channel) error {
					count, err := ch.QueuePurge(name, false)
					purged.Add(int64(count))
					return err
				})
			}
		}
		return err
	})
	if missing(err) {
		return 0, errNoGroup(group)
	}
	return int(purged.Load()), classify(err)
}

func (c *conn) DeleteGroup(ctx context.Context, group driver.Address) error {
	p := c.place(group)
	if p.theirs {
		return errTheirs(group.Topic)
	}
	switch stats, err := c.Stats(ctx, group); {
	case err != nil:
		return err
	case stats.Members < 0: // which mq lets pass
		return fmt.Errorf("%w: group %q of topic %q has connected consumers; stop them first", driver.ErrInvalid, group.Group, group.Topic)
	}
	if _, err := c.Purge(ctx, group); err != nil {
		return err
	}
	relay, _ := p.relay()
	t := p.tally()
	marker, _ := c.modeMarker(driver.Intake{Address: group})
	return c.delete(ctx, []string{marker.name, t.marker.name}, []string{relay, t.queue.name, presenceQueue(p).name, tokenName(p.queue), p.queue})
}

func (c *conn) DeleteTopic(ctx context.Context, topic string) error {
	p := c.topic(topic)
	if p.theirs {
		return errTheirs(topic)
	}
	err := c.auxiliary.use(ctx, func(w *wire.Conn) error {
		if err := w.Do(ctx, exchange{name: p.exchange}.find); err != nil {
			return err
		}
		_, err := ensure(ctx, w, p.needs[0]) // which refuses another application's exchange
		return err
	})
	if missing(err) {
		return fmt.Errorf("%w: topic %q", driver.ErrNotFound, topic)
	}
	relay, _ := p.relay()
	if backlog, t := backlogName(p.name), p.tally(); err == nil {
		err = c.delete(ctx, []string{backlog, broadcastIn(p), broadcastOut(p), labelExchange(p).name, t.marker.name},
			[]string{relay, t.queue.name, backlog, broadcastName(p)})
	}
	if err == nil {
		err = c.delete(ctx, []string{p.exchange}, nil)
	}
	return classify(err)
}

func errTheirs(topic string) error {
	return fmt.Errorf("%w: topic %q is another application's queue or exchange; delete it with rabbitmqctl", driver.ErrUnsupported, topic)
}

// delete takes no offence at what is missing.
func (c *conn) delete(ctx context.Context, exchanges, queues []string) error {
	return classify(c.auxiliary.use(ctx, func(w *wire.Conn) error {
		return w.Do(ctx, func(ch *amqp.Channel) error {
			for _, name := range exchanges {
				if err := ch.ExchangeDelete(name, false, false); err != nil {
					return err
				}
			}
			for _, name := range queues {
				if _, err := ch.QueueDelete(name, false, false, false); err != nil {
					return err
				}
			}
			return nil
		})
	}))
}
