package mqsql

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/backoff"
)

const (
	// stopGrace is how long a relay that is told to stop waits for its confirms, and
	// then again for the database.
	stopGrace = 2 * time.Second

	// maxRoundWait is how long a round waits for its keys. A later round records the rest.
	maxRoundWait = 250 * time.Millisecond
)

var errDeposed = errors.New("another relay has taken over")

// Relay publishes the outbox through producer, usually an [*mq.Client], until ctx
// ends, and then returns nil. It outlasts outages of the broker and the database;
// its only errors are [mq.ErrClosed] from producer, and [mq.ErrInvalid] for none.
//
// Run one in every process: one of them works, and the others stand by. A row is
// deleted only after its confirm, so a crash repeats messages and loses none.
//
// A message that fails stays in the outbox, and is retried with backoff. Like one that
// gets no answer, it holds up the later messages of its topic and key: see [Store.Stuck].
//
// Every relay, also one that stands by, moves the timers that are due into the outbox.
func (s *Store) Relay(ctx context.Context, producer mq.Producer) error {
	if err := require(producer != nil, "Relay needs a producer"); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	var firing sync.WaitGroup
	defer firing.Wait()
	defer stop()
	firing.Go(func() { s.fireTimers(ctx) })

	for failures := 0; ctx.Err() == nil; {
		t := &term{
			Store: s, producer: producer, name: mq.NewID(),
			inFlight: newInFlight(), failing: map[string]bool{}, rejecting: map[string]time.Time{},
		}
		won, err := t.win(ctx)
		if won {
			if err := t.serve(ctx); errors.Is(err, mq.ErrClosed) {
				return fmt.Errorf("mqsql: relay: %w", err)
			} else if err != nil {
				s.log.Warn("mqsql: the relay stands by", "error", err)
			}
		}
		if failures++; err == nil {
			failures = 0
		}
		s.logFailure(ctx, failures, err)
		_ = backoff.Sleep(ctx, min(s.lease/4, 5*s.poll))
	}
	return nil
}

func (s *Store) logFailure(ctx context.Context, failures int, err error) {
	if err != nil && ctx.Err() == nil && backoff.WorthLogging(failures) {
		s.log.Warn("mqsql: cannot use the database; trying again", "failures", failures, "error", err)
	}
}

// term is one relay's time as the working one.
//
// Its lease only saves duplicates. Order does not rest on it: even a relay that
// has been deposed unawares stores a message only after the one
// before it, and it can record nothing.
type term struct {
	*Store
	producer mq.Producer
	name     string

	inFlight     *inFlight
	rowsInFlight int // among those last seen; a page is longer by as many

	lastAnswer time.Time            // when the broker last confirmed or refused a message
	failing    map[string]bool      // the topics whose last publish failed
	rejecting  map[string]time.Time // those with a full queue, and when one retry may go

	lookingPast, retrying throttle
	orphansSought         time.Time
	unreplicatedRounds    int
}

// The beats make every renewal a change, as MySQL counts only changed rows.
const takeLease = "UPDATE {state} SET relay = ?, relay_until = {now} + ?, relay_beats = relay_beats + 1 WHERE "

func (t *term) win(ctx context.Context) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, t.lease)
	defer cancel()
	won, err := t.exec(ctx, t.db, takeLease+"relay_until < {now}", t.name, t.lease.Milliseconds())
	return won == 1, err
}

// renew, in a transaction, also keeps any other relay out until that ends.
func (t *term) renew(ctx context.Context, on Execer) error {
	held, err := t.exec(ctx, on, takeLease+"relay = ?", t.name, t.lease.Milliseconds(), t.name)
	if err == nil && held == 0 {
		return errDeposed
	}
	return err
}

// serve relays until ctx ends, the lease is lost or the producer is closed.
func (t *term) serve(ctx context.Context) error {
	ctx, end := context.WithCancelCause(ctx)
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for backoff.Sleep(ctx, t.lease/4) == nil {
			// The rounds meet and report any other failure of the database.
			brief, cancel := context.WithTimeout(ctx, t.lease/2)
			if err := t.renew(brief, t.db); errors.Is(err, errDeposed) {
				end(err)
			}
			cancel()
		}
	})
	defer t.resign(ctx)
	defer renewing.Wait()
	defer end(nil)

	// What is under way when ctx ends is seen through, so that a clean stop repeats nothing.
	publishing, cancel := outlast(ctx, stopGrace)
	defer cancel()
	recording, cancel := outlast(ctx, 2*stopGrace)
	defer cancel()
	publish := func(k *keyBatch) { k.publish(publishing, ctx.Done(), t.producer) }

	err := t.persist(ctx, t.recallRejections)
	quiet := backoff.Policy{First: min(2*time.Millisecond, t.poll), Max: t.poll}
	for idle := 1; err == nil && ctx.Err() == nil; idle++ {
		ended := t.round(ctx, publish, quiet.After(idle))
		if err = t.settle(recording, ended); len(ended) > 0 {
			idle = 0
		}
	}
	end(err)
	last := t.settle(recording, t.inFlight.await(context.WithoutCancel(ctx), len(t.inFlight.keys), time.Time{}))
	if errors.Is(err, mq.ErrClosed) || errors.Is(last, mq.ErrClosed) {
		return mq.ErrClosed
	}
	if cause := context.Cause(ctx); errors.Is(cause, errDeposed) {
		return cause
	}
	return nil
}

func (t *term) resign(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopGrace)
	defer cancel()
	// If this fails, the lease runs out.
	_, _ = t.exec(ctx, t.db, "UPDATE {state} SET relay = '', relay_until = 0 WHERE relay = ?", t.name)
}

// round starts a batch, and returns the keys, of any round, that have ended. With
// nothing to start, it waits for the idle time or until a key ends.
func (t *term) round(ctx context.Context, publish func(*keyBatch), idle time.Duration) (ended []*keyBatch) {
	var b batch
	err := t.persist(ctx, func(ctx context.Context) (err error) {
		b, err = t.read(ctx)
		return err
	})
	if err != nil { // ctx has ended
		return nil
	}
	wait, wanted, since := idle, 1, time.Time{}
	if len(b) > 0 {
		wait, wanted, since = maxRoundWait, len(b), time.Now()
	}
	for _, k := range b {
		t.inFlight.start(k, publish)
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	return t.inFlight.await(ctx, wanted, since)
}

// settle records the results of keys. It returns [mq.ErrClosed] if they met that.
func (t *term) settle(ctx context.Context, ended []*keyBatch) error {
	if len(ended) == 0 {
		return nil
	}
	t.learn(ended)
	if err := t.persist(ctx, func(ctx context.Context) error { return t.record(ctx, ended) }); err != nil {
		return err
	}
	t.report(ended)
	if slices.ContainsFunc(ended, func(k *keyBatch) bool { return errors.Is(k.failure, mq.ErrClosed) }) {
		return mq.ErrClosed
	}
	return nil
}

// persist repeats a step until the database takes it. A try that hangs is given up
// after a lease, and the next gets twice as long, in case the step is merely slow.
func (s *Store) persist(ctx context.Context, step func(context.Context) error) error {
	limit := s.lease
	for failures := 1; ; failures++ {
		try, cancel := context.WithTimeout(ctx, limit)
		err := step(try)
		if try.Err() != nil {
			limit *= 2
		}
		cancel()
		if err == nil || errors.Is(err, errDeposed) {
			return err
		}
		s.logFailure(ctx, failures, err)
		if err := backoff.Sleep(ctx, backoff.Reconnect.After(failures)); err != nil {
			return err
		}
	}
}

// outlast returns a context that ends some time after ctx.
func outlast(ctx context.Context, by time.Duration) (context.Context, context.CancelFunc) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		_ = backoff.Sleep(longer, by)
		cancel()
	})
	return longer, func() { stop(); cancel() }
}
