package contender

import (
	"context"
	"errors"
	"sync/atomic"
)

// crowd is several clients, which take turns at publishing.
type crowd struct {
	Client // the first
	all    []Client
	turn   atomic.Int64
}

func openCrowd(ctx context.Context, kind Kind, cfg Config) (Client, error) {
	c, n := &crowd{}, cfg.Clients
	for cfg.Clients = 0; len(c.all) < n; {
		client, err := Open(ctx, kind, cfg)
		if err != nil {
			return nil, errors.Join(err, c.Close())
		}
		c.all = append(c.all, client)
	}
	c.Client = c.all[0]
	return c, nil
}

func (c *crowd) Publish(ctx context.Context, topic string, m Message) error {
	return c.all[c.turn.Add(1)%int64(len(c.all))].Publish(ctx, topic, m)
}

func (c *crowd) Close() (err error) {
	for _, client := range c.all {
		err = errors.Join(err, client.Close())
	}
	return err
}
