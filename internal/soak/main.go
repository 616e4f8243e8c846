// Soak runs producer and consumer processes against a private broker while faults
// fall at random, and accounts for every message in a ledger outside them.
//
//	go run ./internal/soak -messages 1000000 -faults 100 nsq rabbit rocket
//
// It fails if a message is lost, early or wrongly delivered, if one is duplicated
// far from any fault, if memory grows, or if any worker is slow to follow a broker's return.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"sync"
	"time"

	"github.com/mq/mq/internal/testbroker"
)

// plan is what one run is to do. The seed fixes each message's kind and the
// sequence of faults, though not how they interleave.
type plan struct {
	seed     uint64
	messages int
	faults   int
	calm     time.Duration
	killNSQD bool
}

func main() {
	log.SetFlags(0)
	if role := os.Getenv(roleVariable); role != "" {
		if err := runWorker(role); err != nil {
			log.Fatal(err)
		}
		return
	}

	var p plan
	flag.Uint64Var(&p.seed, "seed", 1, "seed of the messages' kinds and of the faults")
	flag.IntVar(&p.messages, "messages", 1_000_000, "messages for each broker that are confirmed and must arrive, at least")
	flag.IntVar(&p.faults, "faults", 100, "faults for each broker")
	flag.DurationVar(&p.calm, "calm", 20*time.Second, "length of the stretches without faults, in which no duplicate is excused")
	flag.BoolVar(&p.killNSQD, "kill-nsqd", false, "make every fault a kill -9 of nsqd, and report what it loses without failing for that")
	flag.Parse()
	if err := runAll(p, flag.Args()); err != nil {
		log.Fatal(err)
	}
}

// runAll soaks the brokers side by side.
func runAll(p plan, brokers []string) error {
	if len(brokers) == 0 {
		return errors.New("name the brokers to soak: nsq, rabbit, rocket")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	// A fault and its aftermath take a few seconds; anything far beyond that is a hang.
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute+time.Duration(p.faults)*20*time.Second+time.Duration(p.messages)*time.Millisecond)
	defer cancel()

	errs := make([]error, len(brokers))
	var runs sync.WaitGroup
	for i, name := range brokers {
		runs.Go(func() {
			err := testbroker.Run(ctx, func(t testbroker.T) error { return soak(ctx, t, testbroker.Name(name), p) })
			if err != nil {
				errs[i] = fmt.Errorf("%s: %w", name, err)
			}
		})
	}
	runs.Wait()
	return errors.Join(errs...)
}

func startBroker(t testbroker.T, name testbroker.Name) (url string, node *testbroker.Node, err error) {
	switch name {
	case testbroker.NSQ:
		nsqd := testbroker.StartNSQD(t)
		return nsqd.URL, nsqd.Node, nil
	case testbroker.Rabbit:
		// As docs/rabbitmq.md advises. Otherwise a restart can hold a copy in a rung for minutes.
		rabbit := testbroker.StartRabbit(t, testbroker.RabbitOptions{DeadLetterRetry: 10 * time.Second})
		return rabbit.URL, rabbit.Node, nil
	case testbroker.Rocket:
		rocket := testbroker.StartRocket(t, testbroker.RocketOptions{})
		return rocket.URL, rocket.Brokers[0].Node, nil
	default:
		return "", nil, errors.New("not a broker")
	}
}
