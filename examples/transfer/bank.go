package main

import (
	"context"
	"database/sql"
	"errors"
	"io"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/mq/mq"
	"github.com/mq/mq/mqsql"
)

func topicOf(bank, run string) string { return "credits-" + bank + "-" + run }
func groupOf(bank, run string) string { return bank + "-" + run }

func peerOf(bank string) string {
	if bank == north {
		return south
	}
	return north
}

// amount is the cents of a bank's nth payment.
func amount(bank string, n int) int {
	if bank == north {
		return 100 + 7*n
	}
	return 50 + 3*n
}

type bank struct {
	name, run string
	ledger    ledger
	store     *mqsql.Store
}

// runBank is the whole of one service. It has no recovery code: after a crash it
// just starts again.
func runBank(ctx context.Context, name string) (err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()

	b := &bank{name: name, run: os.Getenv(envRun)}
	if b.ledger, err = openLedger(filepath.Join(os.Getenv(envDir), name+".db")); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.ledger.Close()) }()
	if b.store, err = mqsql.Open(ctx, b.ledger.DB, mqsql.SQLite, mqsql.WithRelayLease(time.Second)); err != nil {
		return err
	}
	client, err := mq.Open(ctx, os.Getenv("MQ_URL"))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.Close()) }()

	// SQLite has one writer at a time, so more handlers would only wait.
	if _, err := client.Subscribe(ctx, topicOf(name, b.run), groupOf(name, b.run), b.store.Inbox(receive), mq.WithConcurrency(2)); err != nil {
		return err
	}

	jobs, ctx := errgroup.WithContext(ctx)
	pay := b.payByOutbox
	if name == north {
		jobs.Go(func() error { return b.store.Relay(ctx, client) })
	} else {
		producer, err := client.TxProducer(ctx, "payer-"+b.run, b.store.Check, mq.WithCheckAfter(time.Second))
		if err != nil {
			return err
		}
		pay = func(ctx context.Context, cents int) error { return b.payBySend(ctx, producer, cents) }
	}
	jobs.Go(func() error { return b.payAll(ctx, pay) })
	<-ctx.Done()
	return jobs.Wait()
}

// receive credits the account. The inbox sees to it that a duplicate does not.
func receive(ctx context.Context, tx *sql.Tx, d *mq.Delivery) error {
	cents, err := strconv.Atoi(string(d.Body))
	if err != nil {
		return mq.Permanent(err)
	}
	return credit(ctx, tx, cents)
}

// payAll asks the ledger which payment is next, so it is right after any failure.
func (b *bank) payAll(ctx context.Context, pay func(ctx context.Context, cents int) error) error {
	for {
		a, err := b.ledger.account(ctx)
		if err != nil || a.paid == transfers {
			return err
		}
		if err := pay(ctx, amount(b.name, a.paid)); err != nil && ctx.Err() == nil {
			log.Printf("%s: payment %d: %v", b.name, a.paid, err)
		}
		time.Sleep(10 * time.Millisecond) // spreads the payments among the kills
	}
}

func (b *bank) payByOutbox(ctx context.Context, cents int) error {
	tx, err := b.ledger.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // it fails after a commit
	if err := debit(ctx, tx, cents); err != nil {
		return err
	}
	if _, err := b.store.Enqueue(ctx, tx, topicOf(peerOf(b.name), b.run), payment(cents)); err != nil {
		return err
	}
	return tx.Commit()
}

func (b *bank) payBySend(ctx context.Context, producer mq.TxProducer, cents int) error {
	_, err := b.store.Send(ctx, producer, topicOf(peerOf(b.name), b.run), payment(cents),
		func(ctx context.Context, tx *sql.Tx, _ string) error { return debit(ctx, tx, cents) })
	return err
}

func payment(cents int) mq.Message { return mq.Message{Body: []byte(strconv.Itoa(cents))} }
