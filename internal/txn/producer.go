// Package txn sends messages transactionally, with the broker as the only store.
//
// A prepared message, or half, waits in a queue that the members share. Commit
// publishes the message itself (tx.go), so all that remains is to retire the half:
// the member that receives it holds on until it learns that there was a decision
// (decisions.go), and asks the checker if it never does (halves.go). A lost notice
// so costs a check and a duplicate, never a message.
//
// A broker with halves of its own keeps them instead, until it asks about one.
// That one then moves to the same queue, and is checked in the same way.
package txn

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/publish"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

// Verdict is what is to become of a half. Package mq has the same values.
type Verdict int

// The verdicts.
const (
	Unknown Verdict = iota
	Commit
	Rollback
)

// Checker is asked about a half, whose body it may keep.
type Checker func(ctx context.Context, half *driver.Message, topic, token string) (Verdict, error)

// Config describes a member of a producer group.
type Config struct {
	Group                 string
	Check                 Checker
	CheckAfter, ParkAfter time.Duration

	Conn      driver.Conn
	Caps      driver.Capabilities
	Publisher *publish.Publisher
	Subscribe consume.SubscribeFunc
	Log       *slog.Logger
	OnClosed  func(*Producer)
}

// Producer is one member of a producer group.
type Producer struct {
	Config
	queue     driver.Address
	checks    *checkPool
	decisions *decisionSet
	halves    *consume.Subscription
	native    driver.Producers // nil unless the broker is a Transactor
	resolving sync.Map         // the keys of the halves that are being checked

	life   context.Context
	end    context.CancelFunc
	idle   chan struct{} // closed when closing, with no call under way
	closed chan struct{}

	mu      sync.Mutex
	open    map[string]*Tx // unsettled transactions whose Tx is in use, by key
	calls   int
	closing bool
}

// Join starts a Producer that its caller must shut down.
func Join(ctx context.Context, cfg Config) (*Producer, error) {
	cfg.Log = cfg.Log.With("producer_group", cfg.Group)
	t := &Producer{
		Config: cfg, queue: stored.Halves(cfg.Group), checks: newCheckPool(cfg.Check, cfg.Log),
		idle: make(chan struct{}), closed: make(chan struct{}), open: map[string]*Tx{},
	}
	t.life, t.end = context.WithCancel(context.Background())
	t.decisions = newDecisionSet(t)
	if err := t.join(ctx); err != nil {
		_ = t.Shutdown(ctx) // of the parts that did start
		return nil, fmt.Errorf("join producer group %s: %w", cfg.Group, err)
	}
	return t, nil
}

func (t *Producer) join(ctx context.Context) (err error) {
	if err := t.decisions.start(ctx); err != nil {
		return err
	}
	if transactor, ok := t.Conn.(driver.Transactor); ok {
		err = consume.Call(ctx, func(ctx context.Context) error {
			native, err := transactor.JoinProducers(ctx, t.Group, t.adopt)
			if err == nil {
				t.native = native
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	cfg := consume.NewConfig(t.queue, t.handleHalf)
	cfg.Concurrency = consume.WithinWindow(t.Caps, maxHeldHalves)
	cfg.MaxInFlight = cfg.Concurrency
	t.halves, err = t.Subscribe(ctx, cfg)
	if t.decisions.joined(); err == nil {
		t.decisions.awaitBacklog(t.life, t.halves)
	}
	return err
}

// Compose fills in a message, or refuses it. token, unless empty, is to name the
// transaction. report, unless nil, is called with the result of preparing it.
type Compose func(out *driver.Outgoing) (token string, report func(error), refusal error)

// Prepare stores a half.
func (t *Producer) Prepare(ctx context.Context, compose Compose) (*Tx, error) {
	if err := t.enter(true); err != nil {
		return nil, err
	}
	defer t.leave()
	return t.prepare(ctx, compose)
}

func (t *Producer) prepare(ctx context.Context, compose Compose) (*Tx, error) {
	x := &Tx{producer: t, preparedAt: time.Now()}
	token, report, err := compose(&x.out)
	if err == nil {
		if x.id, x.key = x.out.ID, cmp.Or(token, x.out.ID); x.out.OwnID && token == "" {
			x.key = stored.NewID() // the user's IDs may repeat
		}
		err = t.store(ctx, x)
	}
	if report != nil {
		report(err)
	}
	return x, err
}

// store writes the half of x, and opens x if that is confirmed.
func (t *Producer) store(ctx context.Context, x *Tx) (err error) {
	t.mu.Lock()
	t.open[x.key] = x
	x.writing = make(chan struct{}) // its half may come back before this returns
	t.mu.Unlock()

	half := x.keyed()
	if x.half, x.resent, err = t.prepareNative(ctx, &half); !errors.Is(err, driver.ErrUnsupported) || x.resent {
		x.out = driver.Outgoing{}
	} else if err = t.vet(ctx, &x.out); err == nil {
		err = t.Publisher.Publish(ctx, t.halfOf(&half))
		x.out.Body = bytes.Clone(x.out.Body)
	}

	if err != nil {
		x.conclude(Rollback, errors.Is(err, driver.ErrUnconfirmed)) // no local work will follow
	}
	x.endWrite()
	return err
}

// prepareNative returns ErrUnsupported where mq is to keep the half, as for a delayed
// message, which RocketMQ's halves lose.
func (t *Producer) prepareNative(ctx context.Context, out *driver.Outgoing) (half driver.Half, resent bool, err error) {
	if t.native == nil || !out.DueAt.IsZero() {
		return nil, false, driver.ErrUnsupported
	}
	resent, err = publish.Persist(ctx, func(ctx context.Context) (err error) {
		half, err = t.native.Prepare(ctx, out)
		return err
	})
	return half, resent, err
}

func (t *Producer) vet(ctx context.Context, out *driver.Outgoing) error {
	vetter, ok := t.Conn.(driver.Vetter)
	if !ok {
		return nil
	}
	_, err := publish.Persist(ctx, func(ctx context.Context) error { return vetter.Vet(ctx, out) })
	return err
}

// Send prepares a message, and carries out the verdict of the local work.
func (t *Producer) Send(ctx context.Context, compose Compose, local func(*Tx) Verdict) error {
	if err := t.enter(true); err != nil {
		return err
	}
	defer t.leave()
	x, err := t.prepare(ctx, compose)
	if err != nil {
		return err
	}
	verdict := Unknown
	defer func() {
		if verdict != Commit { // also after a panic
			t.forget(x.key)
		}
	}()
	if verdict = local(x); verdict != Unknown && t.decideSurely(ctx, x, verdict) && verdict == Commit {
		return ErrAborted
	}
	return nil
}

// decideSurely goes on in the background if ctx ends, and leaves a failure to the
// checker. It reports whether the opposite decision had been made.
func (t *Producer) decideSurely(ctx context.Context, x *Tx, verdict Verdict) (overruled bool) {
	err := x.decide(ctx, verdict)
	if err == nil || errors.Is(err, ErrAborted) || errors.Is(err, errCommitted) {
		return err != nil
	}
	if errors.Is(err, driver.ErrUnreplicated) {
		return false
	}
	if t.enter(false) == nil {
		go func() {
			defer t.leave()
			if !errors.Is(err, driver.ErrRejected) {
				err = x.decide(t.life, verdict)
			}
			if errors.Is(err, driver.ErrRejected) {
				err = x.park(t.life, err)
			}
			if !driver.Stored(err) {
				t.Log.Warn("mq: transaction left to the checker", "id", x.id, "error", err)
			}
		}()
	}
	return false
}

func (t *Producer) forget(key string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.open, key)
}

// enter counts a call. Once closing, it refuses those that start a transaction,
// and lets the others in for as long as anything is under way.
func (t *Producer) enter(starts bool) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closing && (starts || t.calls == 0) {
		return driver.ErrClosed
	}
	t.calls++
	return nil
}

func (t *Producer) leave() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.calls--; t.calls == 0 && t.closing {
		close(t.idle)
	}
}

// Shutdown waits for the calls under way and leaves the group.
func (t *Producer) Shutdown(ctx context.Context) error {
	t.mu.Lock()
	first := !t.closing
	if t.closing = true; first {
		t.calls++
	}
	t.mu.Unlock()
	if !first {
		return wait.For(ctx, t.closed)
	}
	defer close(t.closed)
	defer t.OnClosed(t)
	defer t.end()
	t.leave()

	errs := []error{wait.For(ctx, t.idle)}
	if t.halves != nil {
		t.decisions.linger(ctx)
		errs = append(errs, t.halves.Shutdown(ctx))
	}
	if t.native != nil {
		errs = append(errs, t.native.Close(ctx))
	}
	return errors.Join(append(errs, t.decisions.close(ctx))...)
}

// String keeps formatting away from the client's settings.
func (t *Producer) String() string { return "mq.TxProducer(" + t.Group + ")" }
