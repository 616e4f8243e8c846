package mqsql_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log"
	"strings"

	"github.com/mq/mq"
	"github.com/mq/mq/mqsql"
)

// The outbox takes a message with no broker in sight. A relay publishes it later.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	db, store := openShop(ctx)

	tx, err := db.BeginTx(ctx, nil)
	check(err)
	_, err = tx.ExecContext(ctx, "INSERT INTO orders VALUES ('order-1')")
	check(err)
	_, err = store.Enqueue(ctx, tx, "orders", mq.Message{Key: "order-1", Body: []byte("placed")})
	check(err)
	check(tx.Commit())

	client, err := mq.Open(ctx, "mem://outbox")
	check(err)
	_, err = client.Subscribe(ctx, "orders", "shipping", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		fmt.Printf("%s %s\n", d.Key, d.Body)
		stop()
		return nil
	}))
	check(err)

	check(store.Relay(ctx, client)) // until ctx ends
	check(errors.Join(client.Close(), db.Close()))
	// Output: order-1 placed
}

func ExampleStore_Send() {
	ctx := context.Background()
	db, store := openShop(ctx)
	client, err := mq.Open(ctx, "mem://send")
	check(err)
	delivered := make(chan string)
	_, err = client.Subscribe(ctx, "orders", "shipping", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		delivered <- string(d.Body)
		return nil
	}))
	check(err)

	producer, err := client.TxProducer(ctx, "shop", store.Check)
	check(err)
	for _, try := range []string{"first", "second"} {
		_, err := store.Send(ctx, producer, "orders", mq.Message{Body: []byte(try)}, func(ctx context.Context, tx *sql.Tx, _ string) error {
			_, err := tx.ExecContext(ctx, "INSERT INTO orders VALUES ('order-1')") // a primary key
			return err
		})
		fmt.Println(try, "committed:", err == nil)
	}
	fmt.Println("delivered:", <-delivered)
	check(errors.Join(client.Close(), db.Close()))
	// Output:
	// first committed: true
	// second committed: false
	// delivered: first
}

func ExampleStore_Inbox() {
	ctx := context.Background()
	db, store := openShop(ctx)
	client, err := mq.Open(ctx, "mem://inbox")
	check(err)
	for _, id := range []string{"order-1", "order-1", "order-2"} {
		_, err := client.Publish(ctx, "orders", mq.Message{ID: id})
		check(err)
	}

	saved := make(chan string)
	_, err = client.Subscribe(ctx, "orders", "billing", store.Inbox(func(ctx context.Context, tx *sql.Tx, d *mq.Delivery) error {
		saved <- d.ID
		_, err := tx.ExecContext(ctx, "INSERT INTO orders VALUES (?)", d.ID)
		return err
	}), mq.WithConcurrency(1))
	check(err)
	fmt.Println(<-saved, <-saved)
	check(errors.Join(client.Close(), db.Close()))
	// Output: order-1 order-2
}

func ExampleSchema() {
	script, err := mqsql.Schema(mqsql.Postgres, mqsql.WithSchema("billing"))
	check(err)
	for line := range strings.Lines(script) {
		if strings.HasPrefix(line, "CREATE") {
			fmt.Print(line)
		}
	}
	// Output:
	// CREATE TABLE IF NOT EXISTS "billing"."mq_outbox" (
	// CREATE TABLE IF NOT EXISTS "billing"."mq_holds" (
	// CREATE TABLE IF NOT EXISTS "billing"."mq_inbox" (
	// CREATE TABLE IF NOT EXISTS "billing"."mq_fences" (
	// CREATE TABLE IF NOT EXISTS "billing"."mq_claims" (
	// CREATE TABLE IF NOT EXISTS "billing"."mq_timers" (
	// CREATE TABLE IF NOT EXISTS "billing"."mq_state" (
}

func openShop(ctx context.Context) (*sql.DB, *mqsql.Store) {
	db, err := sql.Open("sqlite", ":memory:")
	check(err)
	db.SetMaxOpenConns(1) // each connection to :memory: is a database of its own
	_, err = db.ExecContext(ctx, "CREATE TABLE orders (id TEXT PRIMARY KEY)")
	check(err)

	check(mqsql.CreateTables(ctx, db, mqsql.SQLite))
	store, err := mqsql.Open(ctx, db, mqsql.SQLite)
	check(err)
	return db, store
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
