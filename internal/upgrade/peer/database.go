package peer

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	_ "github.com/go-sql-driver/mysql" // a database under test
	_ "github.com/jackc/pgx/v5/stdlib" // likewise
	_ "modernc.org/sqlite"             // likewise

	"github.com/mq/mq"
	"github.com/mq/mq/mqsql"
)

// Tables says where a store is.
type Tables struct {
	Driver, Address, Prefix string
	Dialect                 mqsql.Dialect
}

type database struct {
	db        *sql.DB
	store     *mqsql.Store
	endRelay  context.CancelFunc
	relayDone chan error
}

// OpenStore opens the tables, which it creates unless they are there.
func (p *Peer) OpenStore(t Tables, _ *None) (err error) {
	if p.db, err = sql.Open(t.Driver, t.Address); err != nil {
		return err
	}
	opts := []mqsql.Option{mqsql.WithTablePrefix(t.Prefix), mqsql.WithLogger(p.log)}
	if err := mqsql.CreateTables(p.ctx, p.db, t.Dialect, opts...); err != nil {
		return err
	}
	p.store, err = mqsql.Open(p.ctx, p.db, t.Dialect, opts...)
	return err
}

// Enqueue writes to the outbox.
func (p *Peer) Enqueue(b Batch, _ *None) error {
	_, err := p.store.EnqueueBatch(p.ctx, p.db, b.Topic, b.Messages)
	return err
}

// Relay starts a relay. With denied, the broker seems to refuse it every message.
func (p *Peer) Relay(denied bool, _ *None) error {
	var producer mq.Producer = p.client
	if denied {
		producer = denying{}
	}
	ctx, cancel := context.WithCancel(p.ctx)
	done := make(chan error, 1)
	p.endRelay, p.relayDone = cancel, done
	go func() { done <- p.store.Relay(ctx, producer) }()
	return nil
}

func (p *Peer) stopRelay() error {
	if p.endRelay == nil {
		return nil
	}
	p.endRelay()
	p.endRelay = nil
	return <-p.relayDone
}

type denying struct{}

func (denying) Publish(context.Context, string, mq.Message) (string, error) { return "", mq.ErrDenied }

// Backlog counts the outbox.
func (p *Peer) Backlog(_ None, backlog *mqsql.Backlog) (err error) {
	*backlog, err = p.store.Backlog(p.ctx)
	return err
}

// SendUndecided runs a transaction for each message, which ends as its [Outcome]
// says, and tells the broker nothing of that.
func (p *Peer) SendUndecided(b Batch, _ *None) error {
	rollback := errors.New("rolled back as asked")
	for _, msg := range b.Messages {
		_, err := p.store.Send(p.ctx, undeciding{p.producer}, b.Topic, msg, func(context.Context, *sql.Tx, string) error {
			if msg.Headers[Outcome] != mq.TxCommit.String() {
				return rollback
			}
			return nil
		})
		if err != nil && !errors.Is(err, rollback) {
			return err
		}
	}
	return nil
}

type undeciding struct{ mq.TxProducer }

func (u undeciding) Send(ctx context.Context, topic string, msg mq.Message, local func(context.Context, string) error) (string, error) {
	tx, err := u.Prepare(ctx, topic, msg)
	if err != nil {
		return "", fmt.Errorf("prepare: %w", err)
	}
	return tx.ID(), local(ctx, tx.ID())
}

func (p *Peer) throughInbox(h mq.Handler) mq.Handler {
	return p.store.Inbox(func(ctx context.Context, _ *sql.Tx, d *mq.Delivery) error { return h.HandleMessage(ctx, d) })
}
