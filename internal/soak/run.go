package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/testbroker"
)

const (
	faultsBetweenCalms = 25
	// wedgeLimit is when a worker that does nothing is given up on.
	wedgeLimit = 30 * time.Second
	// restartPause follows a worker's failure to start.
	restartPause = 500 * time.Millisecond
	// drainLimit outlasts every broker's wait for a member that has vanished.
	drainLimit = 3 * time.Minute
)

// The workers' slots. The lasting ones are never killed, so their memory shows any leak.
const (
	lastingConsumer = iota
	lastingProducer
	mortalConsumer
	mortalProducer
)

var roles = [...]string{consumerRole, producerRole, consumerRole, producerRole}

// run is the soak of one broker.
type run struct {
	plan
	t         testbroker.T
	name      testbroker.Name
	cluster   *cluster
	client    *mq.Client // makes the groups, and reads their dead letters
	db        *database
	ledger    *ledger
	poisoned  poisonLedger
	workerLog *os.File
	logger    *slog.Logger // writes to workerLog
	random    *rand.Rand
	workers   [len(roles)]atomic.Pointer[process]

	broadcastsKilled atomic.Int64
	faultsDone       int
	halfwayPeak      int64
	slowestStart     time.Duration
	slowestShare     time.Duration
}

func soak(ctx context.Context, t testbroker.T, name testbroker.Name, p plan) error {
	schedule, length, err := p.schedule(name)
	if err != nil {
		return err
	}
	r := &run{plan: p, t: t, name: name, ledger: &ledger{seed: p.seed}, random: rand.New(rand.NewPCG(p.seed, 0))}
	if r.cluster, err = startCluster(t, name); err != nil {
		return err
	}
	if r.db, err = openDatabase(filepath.Join(r.cluster.brokers[0].Dir(), "soak-outcomes")); err != nil {
		return err
	}
	if r.workerLog, err = os.CreateTemp("", "mq-soak-"+string(name)+"-*.log"); err != nil {
		return err
	}
	r.logger = slog.New(slog.NewTextHandler(r.workerLog, nil))
	if err := r.execute(ctx, schedule, length); err != nil {
		return fmt.Errorf("%w\nthe workers' log is %s", err, r.workerLog.Name())
	}
	return os.Remove(r.workerLog.Name())
}

func (r *run) execute(ctx context.Context, schedule []faultKind, length time.Duration) (err error) {
	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	began := time.Now()
	if r.client, err = mq.Open(ctx, r.cluster.url(0), clientOptions(r.logger)); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.client.Close()) }()
	if err := r.setUp(ctx); err != nil {
		return err
	}

	traffic, stopTraffic := context.WithCancel(ctx)
	defer stopTraffic()
	background.Go(func() { r.feed(traffic, length+time.Duration(1+(r.faults-1)/faultsBetweenCalms)*r.calm) })
	background.Go(func() { r.killBroadcastSubscribers(traffic) })
	if r.poison {
		background.Go(func() { r.restartPoisoned(ctx) })
	}
	// A run that cannot go on is still judged: what it did so far may say why.
	errs := []error{r.strikeAll(ctx, schedule)}
	stopTraffic()
	r.workers[lastingConsumer].Load().order(orderRelease, 0, 0)
	r.workers[mortalConsumer].Load().order(orderRelease, 0, 0)

	r.drain(ctx)
	peak := r.peakMemory()
	for i := range r.workers {
		errs = append(errs, r.workers[i].Load().stop())
	}
	return errors.Join(append(errs, ctx.Err(), r.judge(time.Since(began), peak))...)
}

// setUp starts the workers and the readers of dead letters, and lays the poison.
func (r *run) setUp(ctx context.Context) error {
	for slot := range roles {
		if err := r.replace(ctx, slot); err != nil {
			return err
		}
	}
	for topic, record := range map[string]recorder{mainTopic: r.ledger.record, orderedTopic: r.ledger.record, poisonTopic: r.poisoned.record} {
		read := func(_ context.Context, d *mq.Delivery) error {
			r.logger.Info("soak: a dead letter", "topic", topic, "id", d.ID, "cause", d.DeadLetter)
			number, err := strconv.Atoi(d.ID)
			record(eventDeadLettered, number, now())
			return err
		}
		if err := r.client.EnsureGroup(ctx, topic, group); err != nil {
			return err
		}
		if _, err := r.client.Subscribe(ctx, mq.DeadLetterTopic(topic, group), group, mq.HandlerFunc(read)); err != nil {
			return err
		}
	}
	if !r.poison {
		return nil
	}
	return r.publishPoison(ctx)
}

func (r *run) strikeAll(ctx context.Context, schedule []faultKind) error {
	for done, kind := range schedule {
		if done%faultsBetweenCalms == 0 {
			log.Printf("%s: %d faults and %d confirmed messages so far", r.name, done, r.ledger.confirmedSoFar())
			_ = backoff.Sleep(ctx, r.calm)
		}
		r.awaitConfirms(ctx, r.messages/r.faults*done) // so that the faults fall among all the messages
		if done == r.faults/2 {
			r.halfwayPeak = r.peakMemory()
		}
		r.logger.Info("soak: FAULT begins", "number", done, "kind", kind.name, "confirmed", r.ledger.confirmedSoFar(), "repeats", r.ledger.repeatsSoFar())
		if err := cmp.Or(kind.strike(r, ctx), ctx.Err()); err != nil {
			return fmt.Errorf("fault %d, %s: %w", done, kind.name, err)
		}
		r.logger.Info("soak: FAULT ends", "number", done)
		r.faultsDone++
		_ = backoff.Sleep(ctx, time.Duration(r.random.IntN(1000))*time.Millisecond)
	}
	r.awaitConfirms(ctx, r.messages)
	if _, err := r.awaitProgress(ctx, wedgeLimit); err != nil {
		return fmt.Errorf("after the last fault: %w", err)
	}
	return nil
}

func (r *run) awaitConfirms(ctx context.Context, count int) {
	for r.ledger.confirmedSoFar() < count && backoff.Sleep(ctx, 20*time.Millisecond) == nil {
	}
}

// replace starts a worker, and like a supervisor tries again while it cannot reach its brokers.
func (r *run) replace(ctx context.Context, slot int) error {
	for began := time.Now(); ; {
		p, err := r.launch(ctx, roles[slot], slot, r.ledger.record)
		if err != nil {
			return err
		}
		if p.started() {
			r.workers[slot].Store(p)
			return nil
		}
		if time.Since(began) > registerPeriod+wedgeLimit || backoff.Sleep(ctx, restartPause) != nil {
			return fmt.Errorf("a %s did not start", roles[slot])
		}
	}
}

// feed hands out numbers at a pace that spreads the messages over length.
func (r *run) feed(ctx context.Context, length time.Duration) {
	const tick = 20 * time.Millisecond
	for next, last := 0, time.Now(); backoff.Sleep(ctx, tick) == nil; last = time.Now() {
		// On a busy machine a tick takes longer.
		share := min(int(int64(r.messages)*int64(time.Since(last))/int64(length)/2)+1, maxCredit)
		for _, slot := range []int{lastingProducer, mortalProducer} {
			if p := r.workers[slot].Load(); p.credit.Load() < maxCredit {
				for number := next; number < next+share; number++ {
					p.credit.Add(int64(count(!inKeyedRun(number))))
				}
				p.order(orderSend, next, share)
				next += share
			}
		}
	}
}

// killBroadcastSubscribers lets one after another join the main topic, and kills it
// under load. That goes on through the calms, and excuses nothing.
func (r *run) killBroadcastSubscribers(ctx context.Context) {
	for slot := 0; backoff.Sleep(ctx, rand.N(4*time.Second)) == nil; slot++ {
		p, err := r.launch(ctx, broadcastRole, slot, r.ledger.record)
		if err != nil {
			continue
		}
		if p.started() {
			_ = backoff.Sleep(ctx, 500*time.Millisecond+rand.N(time.Second))
		}
		if p.kill() == nil && p.progressed.Load() != 0 {
			r.broadcastsKilled.Add(1)
		}
	}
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
	if r.expectsLoss() {
		limit = 30 * time.Second // what is lost will not come
	}
	for tries := 1; backoff.Sleep(ctx, time.Second) == nil; tries++ {
		quiet, unexplained := r.ledger.quietFor()
		if quiet <= silence || r.poison && !r.poisoned.settled() {
			continue
		}
		missing := r.ledger.tally(r.db).lost
		if len(missing) == 0 || unexplained > limit {
			return
		}
		if tries%30 == 0 {
			log.Printf("%s: waiting for %d messages, such as %s", r.name, len(missing), r.ledger.describe(missing[0]))
		}
	}
}

// expectsLoss reports whether the run kills nsqd, which confirms from memory.
func (r *run) expectsLoss() bool { return r.name == testbroker.NSQ && r.only == brokerKill }

func (r *run) peakMemory() int64 {
	return max(r.workers[lastingConsumer].Load().memory.Load(), r.workers[lastingProducer].Load().memory.Load())
}
