package contender

import (
	"context"
	"database/sql"
	"errors"

	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/mq/mq/mqsql"
)

// outbox commits each call as a SQL transaction, and relays in the background.
type outbox struct {
	*ours
	db      *sql.DB
	store   *mqsql.Store
	stop    context.CancelFunc
	relayed chan error
}

func openOutbox(ctx context.Context, cfg Config) (c *outbox, err error) {
	c = &outbox{relayed: make(chan error, 1)}
	if c.db, err = sql.Open("pgx", cfg.Database); err != nil {
		return nil, err
	}
	c.db.SetMaxIdleConns(cfg.Publishers + 4)
	prefix := mqsql.WithTablePrefix(cfg.Name)
	if err := mqsql.CreateTables(ctx, c.db, mqsql.Postgres, prefix); err != nil {
		return nil, err
	}
	if c.store, err = mqsql.Open(ctx, c.db, mqsql.Postgres, prefix); err != nil {
		return nil, err
	}
	if c.ours, err = openMQ(ctx, cfg); err != nil {
		return nil, err
	}
	ctx, c.stop = context.WithCancel(ctx)
	go func() { c.relayed <- c.store.Relay(ctx, c.client) }()
	return c, nil
}

func (c *outbox) Publish(ctx context.Context, topic string, m Message) error {
	return c.PublishBatch(ctx, topic, []Message{m})
}

func (c *outbox) PublishBatch(ctx context.Context, topic string, batch []Message) error {
	tx, err := c.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if _, err := c.store.EnqueueBatch(ctx, tx, topic, allOurs(batch)); err != nil {
		return errors.Join(err, tx.Rollback())
	}
	return tx.Commit()
}

func (c *outbox) Close() error {
	c.stop()
	return errors.Join(<-c.relayed, c.ours.Close(), c.db.Close())
}
