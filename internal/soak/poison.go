package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/backoff"
)

// The poison has a topic and a consumer of its own. Among the other messages, its
// hundred crashes would excuse every duplicate.
const (
	innocents    = 100
	poisonNumber = 5 // so that innocents are running and waiting when it kills
	innocentWork = 500 * time.Millisecond

	// An outage can swallow a delivery before its handler runs, or a broker's count of it.
	poisonDeaths, poisonSlack = 100, 10
)

// dieOfPoison is the poisoned consumer's handler.
func dieOfPoison(ctx context.Context, d *mq.Delivery) error {
	number, arrived, sound := inspect(d)
	if !sound {
		return nil
	}
	if number == poisonNumber {
		tell(eventDying, number, arrived)
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
	if err := backoff.Sleep(ctx, innocentWork); err != nil {
		return err
	}
	tell(eventFinished, number, now())
	return nil
}

// poisonLedger is the account of the poison and of the innocents around it.
type poisonLedger struct {
	mu                     sync.Mutex
	deaths                 int
	finished, deadLettered [innocents + 1]bool
	first, last            int64 // when anything happened
}

func (l *poisonLedger) record(event string, number int, at int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch event {
	case eventStarted:
		l.first = at
	case eventDying:
		l.deaths++
	case eventFinished:
		l.finished[number] = true
	case eventDeadLettered:
		l.deadLettered[number] = true
	}
	l.last = max(l.last, at)
}

// settled reports whether every message has met its end, or more waiting is useless.
func (l *poisonLedger) settled() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for number, finished := range l.finished {
		if !finished && !l.deadLettered[number] {
			return l.deaths > poisonDeaths+poisonSlack || time.Duration(now()-l.last) > drainLimit
		}
	}
	return true
}

func (l *poisonLedger) judge() (summary string, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var lost, deadLettered []int
	for number, finished := range l.finished {
		note(&lost, number, number != poisonNumber && !finished && !l.deadLettered[number])
		note(&deadLettered, number, number != poisonNumber && l.deadLettered[number])
	}
	if !l.deadLettered[poisonNumber] {
		err = fmt.Errorf("the poison killed %d processes and was not dead-lettered", l.deaths)
	} else if l.deaths < poisonDeaths-poisonSlack || l.deaths > poisonDeaths+poisonSlack {
		err = fmt.Errorf("the poison was dead-lettered after killing %d processes, not about %d", l.deaths, poisonDeaths)
	}
	if len(lost)+len(deadLettered) > 0 {
		err = errors.Join(err, fmt.Errorf("beside the poison, the innocents %v were lost and %v dead-lettered", lost, deadLettered))
	}
	return fmt.Sprintf("the poison killed %d processes in %v; of %d innocents, %d were lost and %d dead-lettered",
		l.deaths, time.Duration(l.last-l.first).Round(time.Second), innocents, len(lost), len(deadLettered)), err
}

func (r *run) publishPoison(ctx context.Context) error {
	msgs := make([]mq.Message, innocents+1)
	for number := range msgs {
		msgs[number] = messageOf(number)
	}
	r.poisoned.record(eventStarted, poisonNumber, now())
	_, err := r.client.PublishBatch(ctx, poisonTopic, msgs)
	return err
}

// restartPoisoned replaces the poisoned consumer whenever it dies, until ctx ends.
func (r *run) restartPoisoned(ctx context.Context) {
	for ctx.Err() == nil {
		p, err := r.launch(ctx, poisonedRole, 0, r.poisoned.record)
		if err == nil {
			<-p.exited
		}
		if err != nil || p.cmd.ProcessState.Exited() { // it could not start
			_ = backoff.Sleep(ctx, restartPause)
		}
	}
}
