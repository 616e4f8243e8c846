package main

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/mq/mq"
)

const (
	dueHeader       = "due"
	keysPerProducer = 32
)

// producer publishes the messages whose numbers it is given.
type producer struct {
	*worker
	transactions mq.TxProducer
	db           *database
	numbers      chan int
	runs         [keysPerProducer]chan []int // of keyed messages, for each key
}

func (w *worker) startProducing(ctx context.Context) (p *producer, err error) {
	p = &producer{worker: w, numbers: make(chan int, 2*maxCredit)}
	if p.db, err = openDatabase(os.Getenv(databaseVariable)); err != nil {
		return nil, err
	}
	check := func(_ context.Context, prepared *mq.Prepared) (mq.TxState, error) {
		number, err := strconv.Atoi(prepared.ID)
		if err != nil {
			return mq.TxUnknown, err
		}
		return p.db.decide(number, mq.TxRollback)
	}
	if p.transactions, err = w.client.TxProducer(ctx, group, check, mq.WithCheckAfter(5*time.Second)); err != nil {
		return nil, err
	}
	for range 64 {
		go func() {
			for number := range p.numbers {
				tell(eventStarted, number, now())
				if owed, err := p.send(ctx, number); err == nil && !owed {
					tell(eventWithheld, number, now())
				} else {
					tellResult(number, err)
				}
			}
		}()
	}
	for i := range p.runs {
		p.runs[i] = make(chan []int, 8)
		go func() {
			// A producer that replaces a killed one goes on with the same keys.
			for run := range p.runs[i] {
				p.sendRun(ctx, 1+w.slot*keysPerProducer+i, run)
			}
		}()
	}
	return p, nil
}

// take queues messages for sending.
func (p *producer) take(first, count int) {
	var run []int
	for number := first; number < first+count; number++ {
		if inKeyedRun(number) {
			run = append(run, number)
		} else {
			p.numbers <- number
		}
	}
	if len(run) > 0 {
		select {
		case p.runs[rand.N(keysPerProducer)] <- run:
		default: // the key is waiting for its broker, so these are never started
		}
	}
}

func tellResult(number int, err error) {
	event := eventRefused
	if err == nil {
		event = eventConfirmed
	} else if errors.Is(err, mq.ErrUnconfirmed) {
		event = eventUncertain
	}
	tell(event, number, now())
	if err != nil {
		slog.Warn("soak: a publish failed", "number", number, "error", err)
	}
}

func bodyOf(id string) []byte { return []byte(strings.Repeat(id+" ", 16)) }

func messageOf(number int) mq.Message {
	id := strconv.Itoa(number)
	return mq.Message{ID: id, Body: bodyOf(id)}
}

// sendRun publishes messages of one key, in one of the three ways. After
// PublishAsync, the key's next run starts while these are unconfirmed.
func (p *producer) sendRun(ctx context.Context, key int, numbers []int) {
	topic, msgs := mainTopic, make([]mq.Message, len(numbers))
	for i, number := range numbers {
		msgs[i] = messageOf(number)
		msgs[i].Key = strconv.Itoa(key)
		if p.client.Capabilities().Ordering {
			topic = orderedTopic
			tell(eventKeyed, number, int64(key))
		}
		tell(eventStarted, number, now())
	}
	switch rand.N(3) {
	case 0:
		for i, number := range numbers {
			_, err := p.client.Publish(ctx, topic, msgs[i])
			tellResult(number, err)
		}
	case 1:
		for i, number := range numbers {
			p.client.PublishAsync(ctx, topic, msgs[i]).OnDone(func(err error) { tellResult(number, err) })
		}
	default:
		_, err := p.client.PublishBatch(ctx, topic, msgs)
		batch, each := errors.AsType[*mq.BatchError](err)
		for i, number := range numbers {
			if each {
				err = batch.Errs[i]
			}
			tellResult(number, err)
		}
	}
}

// send also reports whether the message is meant to arrive.
func (p *producer) send(ctx context.Context, number int) (owed bool, err error) {
	msg := messageOf(number)
	kind, delay := traitsOf(p.seed, number)
	if isDelayed(kind, number) {
		msg.Delay, msg.Headers = delay, map[string]string{dueHeader: strconv.FormatInt(now()+int64(delay), 10)}
	}
	if !kind.transactional() {
		_, err := p.client.Publish(ctx, mainTopic, msg)
		return true, err
	}

	tx, err := p.transactions.Prepare(ctx, mainTopic, msg)
	if err != nil || kind == abandoned {
		return false, err
	}
	wanted := mq.TxCommit
	if kind == rolledBack {
		wanted = mq.TxRollback
	}
	switch outcome, err := p.db.decide(number, wanted); {
	case err != nil || kind == committedSilently:
		return outcome == mq.TxCommit, err
	case outcome == mq.TxCommit:
		return true, tx.Commit(ctx)
	default:
		return false, tx.Rollback(ctx, "the local work failed")
	}
}
