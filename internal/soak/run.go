package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/faultnet"
	"github.com/mq/mq/internal/testbroker"
)

const (
	faultsBetweenCalms = 25
	secondsPerFault    = 3 // roughly; it sets the pace of the traffic
	recoveryLimit      = 5 * time.Second
	// shareLimit is for a RocketMQ consumer, whose queues can rightly stay with
	// another member until that has rejoined and given them up.
	shareLimit = 15 * time.Second
	// wedgeLimit is when a worker that does nothing is given up on.
	wedgeLimit  = 30 * time.Second
	memoryLimit = 64 << 20
	memorySlack = 16 << 20 // for a fault in the second half that is worse than any in the first
	// drainLimit outlasts every broker's wait for a member that has vanished.
	drainLimit = 3 * time.Minute
)

// run is the soak of one broker.
type run struct {
	plan
	name      testbroker.Name
	url       string
	broker    *testbroker.Node
	db        *database
	ledger    *ledger
	workerLog *os.File
	random    *rand.Rand

	// The first producer and the first consumer are never killed, so their memory shows any leak.
	workers      [4]atomic.Pointer[process]
	halfwayPeak  int64
	slowestStart time.Duration
	slowestShare time.Duration
}

var roles = [...]string{consumerRole, producerRole, consumerRole, producerRole}

func soak(ctx context.Context, t testbroker.T, name testbroker.Name, p plan) (err error) {
	r := &run{plan: p, name: name, ledger: &ledger{seed: p.seed}, random: rand.New(rand.NewPCG(p.seed, 0))}
	if r.url, r.broker, err = startBroker(t, name); err != nil {
		return err
	}
	if r.db, err = openDatabase(filepath.Join(r.broker.Dir(), "soak-outcomes")); err != nil {
		return err
	}
	if r.workerLog, err = os.CreateTemp("", "mq-soak-*.log"); err != nil {
		return err
	}
	if err := r.execute(ctx); err != nil {
		return fmt.Errorf("%w\nthe workers' log is %s", err, r.workerLog.Name())
	}
	return os.Remove(r.workerLog.Name())
}

func (r *run) execute(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	began := time.Now()
	for i := range roles {
		if err := r.replace(ctx, i); err != nil {
			return err
		}
	}
	feeding, stopFeeding := context.WithCancel(ctx)
	defer stopFeeding()
	go r.feed(feeding)

	for done := 0; done < r.faults; done++ {
		if done%faultsBetweenCalms == 0 {
			log.Printf("%s: %d faults and %d confirmed messages so far", r.name, done, r.ledger.confirmedSoFar())
			_ = backoff.Sleep(ctx, r.calm)
		}
		r.awaitConfirms(ctx, r.messages/r.faults*done) // so that the faults fall among all the messages
		if done == r.faults/2 {
			r.halfwayPeak = r.peakMemory()
		}
		f := fault{from: now()}
		what, err := r.strike(ctx, &f)
		f.to = now()
		r.ledger.fault(f)
		_, _ = fmt.Fprintf(r.workerLog, "time=%s FAULT %d, from %v ago: %s\n", time.Now().Format(time.RFC3339Nano), done, time.Duration(f.to-f.from), what)
		if err := cmp.Or(ctx.Err(), err); err != nil {
			return fmt.Errorf("fault %d, %s: %w", done, what, err)
		}
		_ = backoff.Sleep(ctx, time.Duration(r.random.IntN(1000))*time.Millisecond)
	}
	r.awaitConfirms(ctx, r.messages)
	if _, err := r.awaitProgress(ctx, wedgeLimit); err != nil {
		return fmt.Errorf("after the last fault: %w", err)
	}
	stopFeeding()

	r.drain(ctx)
	peak, errs := r.peakMemory(), []error{ctx.Err()}
	for i := range r.workers {
		errs = append(errs, r.workers[i].Load().stop())
	}
	return errors.Join(append(errs, r.judge(time.Since(began), peak))...)
}

func (r *run) awaitConfirms(ctx context.Context, count int) {
	for r.ledger.confirmedSoFar() < count && backoff.Sleep(ctx, 20*time.Millisecond) == nil {
	}
}

func (r *run) replace(ctx context.Context, i int) error {
	p, err := r.spawn(ctx, roles[i])
	if err == nil {
		r.workers[i].Store(p)
	}
	return err
}

// feed hands out numbers at a pace that spreads the messages over the faults.
func (r *run) feed(ctx context.Context) {
	const tick = 20 * time.Millisecond
	length := time.Duration(r.faults)*secondsPerFault*time.Second + time.Duration(1+r.faults/faultsBetweenCalms)*r.calm
	share := min(int(int64(r.messages)*int64(tick)/int64(length)/2)+1, maxCredit)
	for next := 0; backoff.Sleep(ctx, tick) == nil; {
		for i := range r.workers {
			if p := r.workers[i].Load(); p.role == producerRole && p.credit.Load() < maxCredit {
				p.credit.Add(int64(share))
				p.order(orderSend, next, share)
				next += share
			}
		}
	}
}

// strike causes one fault, notes in f what it does to the broker, and returns when it is over.
func (r *run) strike(ctx context.Context, f *fault) (what string, err error) {
	choice, target := r.random.IntN(20), r.random.IntN(len(roles))
	length := time.Duration(200+r.random.IntN(2500)) * time.Millisecond
	worker := r.workers[target].Load()
	inject := func(fault faultnet.Fault) error {
		worker.order(orderInject, int(fault), int(length.Milliseconds()))
		return worker.awaitHealing()
	}
	kill := func() error {
		err := r.broker.Kill()
		if r.name == testbroker.Rocket {
			f.timerLead = timerLead(r.broker.Dir(), f.from)
			_, _ = fmt.Fprintf(r.workerLog, "the broker's timer goes back by up to %v\n", f.timerLead)
		}
		return err
	}
	switch {
	case r.killNSQD, choice == 0 && r.name != testbroker.NSQ:
		return "kill -9 of the broker", r.interrupt(ctx, f, kill, r.broker.Start)
	case choice <= 1:
		return "restart of the broker", r.interrupt(ctx, f, r.broker.Stop, r.broker.Start)
	case choice <= 3:
		return "frozen broker", r.interrupt(ctx, f, r.broker.Pause, func() error { time.Sleep(length); return r.broker.Resume() })
	case choice <= 8:
		victim := len(roles)/2 + target%2
		return "kill -9 of a " + roles[victim], errors.Join(r.workers[victim].Load().kill(), r.replace(ctx, victim))
	case choice <= 11:
		return "cut links of a " + worker.role, r.cut(ctx, worker)
	case choice <= 13:
		return "refused connections of a " + worker.role, inject(faultnet.Refuse)
	case choice <= 15:
		return "black hole before a " + worker.role, inject(faultnet.BlackHole)
	case choice <= 17:
		return "unread writes of a " + worker.role, inject(faultnet.StopReading)
	default:
		return "withheld replies to a " + worker.role, inject(faultnet.WithholdReplies)
	}
}

// cut waits, if need be, for a worker to have links again after an earlier fault.
func (r *run) cut(ctx context.Context, worker *process) (err error) {
	for range 100 {
		worker.order(orderCut, 0, 0)
		if err = worker.awaitHealing(); err == nil || backoff.Sleep(ctx, 100*time.Millisecond) != nil {
			break
		}
	}
	return err
}

// interrupt takes the broker away, brings it back, and times the return of traffic.
func (r *run) interrupt(ctx context.Context, f *fault, away, back func() error) error {
	f.outage = true
	if err := away(); err != nil {
		return err
	}
	if err := back(); err != nil {
		return err
	}
	waits, err := r.awaitProgress(ctx, wedgeLimit)
	_, _ = fmt.Fprintf(r.workerLog, "the workers followed the broker's return after %v\n", waits)
	if r.name == testbroker.Rocket {
		// One consumer must be prompt; the other may wait for its share.
		r.slowestShare = max(r.slowestShare, waits[0], waits[2])
		waits[0] = min(waits[0], waits[2])
		waits[2] = waits[0]
	}
	r.slowestStart = max(r.slowestStart, slices.Max(waits[:]))
	return err
}

// awaitProgress returns how long each worker takes from now to have a message
// confirmed or to finish one. The others' traffic would hide one that is stuck.
func (r *run) awaitProgress(ctx context.Context, limit time.Duration) (waits [len(roles)]time.Duration, err error) {
	began := time.Now()
	for {
		stuck := -1
		for i := range r.workers {
			if waits[i] == 0 {
				if waits[i] = max(time.Duration(r.workers[i].Load().progressed.Load()-began.UnixNano()), 0); waits[i] == 0 {
					stuck = i
				}
			}
		}
		if stuck < 0 {
			return waits, nil
		}
		if time.Since(began) > limit {
			return waits, fmt.Errorf("worker %d, a %s, did nothing for %v", stuck, roles[stuck], limit)
		}
		if err := backoff.Sleep(ctx, 10*time.Millisecond); err != nil {
			return waits, err
		}
	}
}

// drain waits for all that must arrive, and then for anything that must not.
func (r *run) drain(ctx context.Context) {
	const silence = 8 * time.Second // longer than a delay or the wait for a check
	limit := drainLimit
	if r.killNSQD {
		limit = 30 * time.Second // what is lost will not come
	}
	for backoff.Sleep(ctx, time.Second) == nil {
		if quiet := r.ledger.quietFor(); quiet > limit || quiet > silence && len(r.ledger.tally(r.db).lost) == 0 {
			return
		}
	}
}

func (r *run) peakMemory() int64 {
	return max(r.workers[0].Load().memory.Load(), r.workers[1].Load().memory.Load())
}

func (r *run) judge(took time.Duration, peak int64) error {
	t := r.ledger.tally(r.db)
	log.Printf("%s: seed %d, %d faults in %v\n"+
		"  confirmed %d (%d of them far from any fault), unconfirmed %d, refused %d, rolled back %d\n"+
		"  lost %d, early %d, wrongly delivered %d, duplicated %d (%d unexcused; the others within %v of their fault)\n"+
		"  every worker back within %v; peak memory %d MiB halfway, %d MiB at the end",
		r.name, r.seed, r.faults, took.Round(time.Second),
		t.confirmed, t.calm, t.uncertain, t.refused, t.rolledBack,
		len(t.lost), len(t.early), len(t.wrong), t.duplicated, len(t.unexcused), t.latestRepeat.Round(100*time.Millisecond),
		max(r.slowestStart, r.slowestShare).Round(10*time.Millisecond), r.halfwayPeak>>20, peak>>20)

	errs := []error{t.err, r.complain("early", t.early), r.complain("wrongly delivered", t.wrong), r.complain("duplicated with no fault to excuse it", t.unexcused)}
	if !r.killNSQD {
		errs = append(errs, r.complain("lost", t.lost))
	}
	if r.slowestStart > recoveryLimit {
		errs = append(errs, fmt.Errorf("traffic took %v to follow the broker's return", r.slowestStart))
	}
	if r.slowestShare > shareLimit {
		errs = append(errs, fmt.Errorf("a consumer took %v to get its share after the broker's return", r.slowestShare))
	}
	if t.confirmed < r.messages {
		errs = append(errs, fmt.Errorf("only %d messages were confirmed and had to arrive", t.confirmed))
	}
	if peak > min(memoryLimit, r.halfwayPeak+memorySlack) {
		errs = append(errs, fmt.Errorf("a worker grew from %d to %d MiB", r.halfwayPeak>>20, peak>>20))
	}
	return errors.Join(errs...)
}

func (r *run) complain(what string, numbers []int) error {
	if len(numbers) == 0 {
		return nil
	}
	text := fmt.Sprintf("%d messages %s, such as:", len(numbers), what)
	for _, number := range numbers[:min(len(numbers), 8)] {
		text += "\n  " + r.ledger.describe(number)
	}
	return errors.New(text)
}
