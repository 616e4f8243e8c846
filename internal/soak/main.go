// Soak runs producer and consumer processes against a private cluster while faults
// fall at random, and accounts for every message in a ledger outside them.
//
//	go run ./internal/soak -messages 1000000 -faults 100 nsq rabbit rocket
//
// docs/soak.md says what makes it fail.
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
	only     string // a fault's name, or none
	poison   bool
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
	flag.StringVar(&p.only, "only", "", "make every fault one of this `name`; with broker-kill on NSQ, losses are counted and do not fail the run")
	flag.BoolVar(&p.poison, "poison", true, "publish a message that kills its process, and wait until it is dead-lettered")
	flag.Parse()
	if err := runAll(p, flag.Args()); err != nil {
		log.Fatal(err)
	}
}

// runAll soaks the brokers side by side.
func runAll(p plan, brokers []string) error {
	if len(brokers) == 0 {
		return errors.New("name the brokers to soak: nsq, rabbit, rocket, nats, kafka")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	// A fault and its aftermath take a few seconds; anything far beyond that is a hang.
	ctx, cancel := context.WithTimeout(ctx, 20*time.Minute+time.Duration(p.faults)*20*time.Second+time.Duration(p.messages)*time.Millisecond)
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
