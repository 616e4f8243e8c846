package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/faultnet"
	_ "github.com/mq/mq/kafka"
	_ "github.com/mq/mq/nats"
	_ "github.com/mq/mq/nsq"
	_ "github.com/mq/mq/rabbit"
	_ "github.com/mq/mq/rocket"
)

// A worker learns its job from these variables.
const (
	roleVariable     = "SOAK_ROLE"
	slotVariable     = "SOAK_SLOT"
	urlVariable      = "SOAK_URL"
	seedVariable     = "SOAK_SEED"
	databaseVariable = "SOAK_DATABASE"

	producerRole  = "producer"
	consumerRole  = "consumer"
	broadcastRole = "broadcast subscriber"
	poisonedRole  = "poisoned consumer"
)

// Each topic has one group.
const (
	mainTopic    = "soak"
	orderedTopic = "soak-ordered"
	poisonTopic  = "soak-poison"
	group        = "soak"
)

// The ledger and its workers exchange lines of a word and two numbers.
const (
	// To a worker.
	orderSend    = "send"   // first number, count
	orderInject  = "inject" // fault, milliseconds
	orderCut     = "cut"
	orderRelease = "release" // the hung handler

	// From a worker; the second number is a time unless stated.
	eventReady     = "ready"
	eventStarted   = "started"   // number
	eventConfirmed = "confirmed" // number
	eventWithheld  = "withheld"  // number, of a transaction that went well and did not commit
	eventUncertain = "uncertain" // number
	eventRefused   = "refused"   // number
	eventRequeued  = "requeued"  // number, not before
	eventFinished  = "finished"  // number
	eventKeyed     = "keyed"     // number, key
	eventHanging   = "hanging"   // number
	eventBroadcast = "broadcast" // number
	eventDying     = "dying"     // number
	eventEarly     = "early"     // number
	eventDamaged   = "damaged"   // number
	eventHealed    = "healed"    // operations that met the fault
	eventMemory    = "memory"    // bytes resident at the most

	// From the reader of the dead letters.
	eventDeadLettered = "dead-lettered"
)

// tell writes unbuffered, so that what a worker has said survives its kill -9.
func tell(event string, number int, value int64) {
	fmt.Println(event, number, value)
}

func now() int64 { return time.Now().UnixNano() }

type worker struct {
	seed     uint64
	slot     int
	client   *mq.Client
	released chan struct{} // closed when the hung handler may return
}

// runWorker obeys the orders on standard input until that closes.
func runWorker(role string) (err error) {
	ctx, w, url := context.Background(), &worker{released: make(chan struct{})}, os.Getenv(urlVariable)
	if _, err := fmt.Sscan(os.Getenv(seedVariable)+" "+os.Getenv(slotVariable), &w.seed, &w.slot); err != nil {
		return err
	}
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, nil)).With("worker", fmt.Sprint(role, " ", w.slot)))
	network := faultnet.New(new(net.Dialer).DialContext)
	options := []mq.Option{mq.WithDialer(network.Dial), clientOptions(slog.Default())}
	if role == poisonedRole && (strings.HasPrefix(url, "nsq:") || strings.HasPrefix(url, "nats:")) {
		options = append(options, mq.WithMessageTimeout(time.Second)) // each death costs a whole lease
	}
	if role == poisonedRole && strings.HasPrefix(url, "kafka:") {
		url += "?session_timeout=6s" // likewise; a stock broker allows no less
	}
	if w.client, err = mq.Open(ctx, url, options...); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, w.client.Close()) }()

	var p *producer
	switch role {
	case producerRole:
		p, err = w.startProducing(ctx)
	case consumerRole:
		err = w.startConsuming(ctx)
	case broadcastRole:
		_, err = w.client.Subscribe(ctx, mainTopic, "onlookers", mq.HandlerFunc(watch), mq.WithBroadcast())
	case poisonedRole:
		_, err = w.client.Subscribe(ctx, poisonTopic, group, mq.HandlerFunc(dieOfPoison))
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
			p.take(first, second)
		case orderRelease:
			close(w.released)
		case orderCut:
			tell(eventHealed, network.Cut(), now())
		case orderInject:
			network.Inject(faultnet.Fault(first))
			go heal(network, time.Duration(second)*time.Millisecond)
		}
	}
	return nil
}

// clientOptions has short timeouts, so that silent faults can be short.
func clientOptions(logger *slog.Logger) mq.Option {
	return mq.WithOptions(mq.WithHeartbeat(2*time.Second), mq.WithWriteTimeout(4*time.Second), mq.WithDialTimeout(4*time.Second), mq.WithLogger(logger))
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
