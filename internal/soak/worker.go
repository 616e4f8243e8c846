package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/faultnet"
	_ "github.com/mq/mq/nsq"
	_ "github.com/mq/mq/rabbit"
	_ "github.com/mq/mq/rocket"
)

// A worker learns its job from these variables.
const (
	roleVariable     = "SOAK_ROLE"
	urlVariable      = "SOAK_URL"
	seedVariable     = "SOAK_SEED"
	databaseVariable = "SOAK_DATABASE"

	producerRole = "producer"
	consumerRole = "consumer"

	topic, group = "soak", "soak"
)

// The ledger and its workers exchange lines of a word and two numbers.
const (
	// To a worker.
	orderSend   = "send"   // first number, count
	orderInject = "inject" // fault, milliseconds
	orderCut    = "cut"

	// From a worker; the second number is a time unless stated.
	eventReady     = "ready"
	eventStarted   = "started"   // number
	eventConfirmed = "confirmed" // number
	eventWithheld  = "withheld"  // number, of a transaction that went well and did not commit
	eventUncertain = "uncertain" // number
	eventRefused   = "refused"   // number
	eventRequeued  = "requeued"  // number, not before
	eventFinished  = "finished"  // number
	eventEarly     = "early"     // number
	eventDamaged   = "damaged"   // number
	eventHealed    = "healed"    // operations that met the fault
	eventMemory    = "memory"    // bytes resident at the most
)

// tell writes unbuffered, so that what a worker has said survives its kill -9.
func tell(event string, number int, value int64) {
	fmt.Println(event, number, value)
}

func now() int64 { return time.Now().UnixNano() }

type worker struct {
	seed     uint64
	client   *mq.Client
	producer mq.TxProducer
	db       *database
}

// runWorker obeys the orders on standard input until that closes.
func runWorker(role string) (err error) {
	ctx, w := context.Background(), &worker{}
	if w.seed, err = strconv.ParseUint(os.Getenv(seedVariable), 10, 64); err != nil {
		return err
	}
	network := faultnet.New(new(net.Dialer).DialContext)
	// Timeouts are short so that silent faults can be.
	w.client, err = mq.Open(ctx, os.Getenv(urlVariable), mq.WithDialer(network.Dial),
		mq.WithHeartbeat(2*time.Second), mq.WithWriteTimeout(4*time.Second), mq.WithDialTimeout(4*time.Second),
		mq.WithLogger(slog.New(slog.NewTextHandler(os.Stderr, nil))))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, w.client.Close()) }()

	numbers := make(chan int, 2*maxCredit)
	if role == consumerRole {
		_, err = w.client.Subscribe(ctx, topic, group, mq.HandlerFunc(w.handle), mq.WithMaxInFlight(256))
	} else {
		err = w.startProducing(ctx, numbers)
	}
	if err != nil {
		return err
	}
	go reportMemory()
	tell(eventReady, 0, now())

	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); {
		var order string
		var first, second int
		if _, err := fmt.Sscan(orders.Text(), &order, &first, &second); err != nil {
			return err
		}
		switch order {
		case orderSend:
			for i := range second {
				numbers <- first + i
			}
		case orderCut:
			tell(eventHealed, network.Cut(), now())
		case orderInject:
			network.Inject(faultnet.Fault(first))
			go heal(network, time.Duration(second)*time.Millisecond)
		}
	}
	return nil
}

// heal ends a fault after its time, or later if nothing has met it yet.
func heal(network *faultnet.Network, after time.Duration) {
	time.Sleep(after)
	for tries := 0; network.Hits() == 0 && tries < 100; tries++ {
		time.Sleep(100 * time.Millisecond)
	}
	hits := network.Hits()
	network.Heal()
	tell(eventHealed, hits, now())
}

func (w *worker) startProducing(ctx context.Context, numbers <-chan int) (err error) {
	if w.db, err = openDatabase(os.Getenv(databaseVariable)); err != nil {
		return err
	}
	check := func(_ context.Context, p *mq.Prepared) (mq.TxState, error) {
		number, err := strconv.Atoi(p.ID)
		if err != nil {
			return mq.TxUnknown, err
		}
		return w.db.decide(number, mq.TxRollback)
	}
	if w.producer, err = w.client.TxProducer(ctx, group, check, mq.WithCheckAfter(5*time.Second)); err != nil {
		return err
	}
	for range 64 {
		go func() {
			for number := range numbers {
				tell(eventStarted, number, now())
				switch owed, err := w.send(ctx, number); {
				case err == nil && owed:
					tell(eventConfirmed, number, now())
				case err == nil:
					tell(eventWithheld, number, now())
				case errors.Is(err, mq.ErrUnconfirmed):
					tell(eventUncertain, number, now())
				default:
					tell(eventRefused, number, now())
				}
			}
		}()
	}
	return nil
}

const dueHeader = "due"

func bodyOf(id string) []byte { return []byte(strings.Repeat(id+" ", 16)) }

// send also reports whether the message is meant to arrive.
func (w *worker) send(ctx context.Context, number int) (owed bool, err error) {
	id := strconv.Itoa(number)
	msg := mq.Message{ID: id, Body: bodyOf(id)}
	kind, delay := traitsOf(w.seed, number)
	if isDelayed(kind, number) {
		msg.Delay, msg.Headers = delay, map[string]string{dueHeader: strconv.FormatInt(now()+int64(delay), 10)}
	}
	if !kind.transactional() {
		_, err := w.client.Publish(ctx, topic, msg)
		return true, err
	}

	tx, err := w.producer.Prepare(ctx, topic, msg)
	if err != nil || kind == abandoned {
		return false, err
	}
	wanted := mq.TxCommit
	if kind == rolledBack {
		wanted = mq.TxRollback
	}
	switch outcome, err := w.db.decide(number, wanted); {
	case err != nil || kind == committedSilently:
		return outcome == mq.TxCommit, err
	case outcome == mq.TxCommit:
		return true, tx.Commit(ctx)
	default:
		return false, tx.Rollback(ctx, "the local work failed")
	}
}

func (w *worker) handle(_ context.Context, d *mq.Delivery) error {
	arrived := now()
	number, err := strconv.Atoi(d.ID)
	if err != nil || !bytes.Equal(d.Body, bodyOf(d.ID)) {
		tell(eventDamaged, number, arrived)
		return nil
	}
	if due, _ := strconv.ParseInt(d.Headers[dueHeader], 10, 64); arrived < due {
		tell(eventEarly, number, arrived)
	}
	if kind, delay := traitsOf(w.seed, number); kind == retried && d.Attempts == 1 {
		tell(eventRequeued, number, arrived+int64(delay))
		return d.Requeue(delay)
	}
	tell(eventFinished, number, arrived)
	return nil
}

func reportMemory() {
	for range time.Tick(time.Second) {
		var usage syscall.Rusage
		_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
		if runtime.GOOS == "linux" {
			usage.Maxrss <<= 10
		}
		tell(eventMemory, int(usage.Maxrss), now())
	}
}
