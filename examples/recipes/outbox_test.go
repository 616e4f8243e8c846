package recipes_test

import (
	"context"
	"database/sql"
	"fmt"

	_ "modernc.org/sqlite"

	"github.com/mq/mq"
	"github.com/mq/mq/mqsql"
)

func payWithOutbox(ctx context.Context, db *sql.DB, store *mqsql.Store, order string) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if _, err := tx.ExecContext(ctx, "INSERT INTO payments VALUES (?)", order); err != nil {
		return err
	}
	if _, err := store.Enqueue(ctx, tx, "paid", mq.Message{Key: order}); err != nil {
		return err
	}
	return tx.Commit()
}

func payWithSend(ctx context.Context, store *mqsql.Store, producer mq.TxProducer, order string) error {
	_, err := store.Send(ctx, producer, "paid", mq.Message{Key: order}, func(ctx context.Context, tx *sql.Tx, _ string) error {
		_, err := tx.ExecContext(ctx, "INSERT INTO payments VALUES (?)", order)
		return err
	})
	return err
}

func Example_outboxOrTransaction() {
	client, db, paid := open(), must(sql.Open("sqlite", ":memory:")), make(chan string, 2)
	db.SetMaxOpenConns(1)
	must(db.ExecContext(ctx, "CREATE TABLE payments (id TEXT)"))
	check(mqsql.CreateTables(ctx, db, mqsql.SQLite))
	store := must(mqsql.Open(ctx, db, mqsql.SQLite))
	must(client.Subscribe(ctx, "paid", "shipping", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		paid <- d.Key
		return nil
	})))

	check(payWithOutbox(ctx, db, store, "order-1"))
	check(payWithSend(ctx, store, must(client.TxProducer(ctx, "checkout", store.Check)), "order-2"))
	fmt.Println("with no relay:", <-paid)

	relaying, stop := context.WithCancel(ctx)
	go func() {
		fmt.Println("from the relay:", <-paid)
		stop()
	}()
	check(store.Relay(relaying, client))
	check(client.Close())
	check(db.Close())
	// Output:
	// with no relay: order-2
	// from the relay: order-1
}
