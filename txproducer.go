package mq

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
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/origin"
)

// TxOption configures a [TxProducer].
type TxOption func(*txSettings) error

type txSettings struct {
	checkAfter, parkAfter time.Duration
}

// WithCheckAfter sets how old an undecided message must be before this producer's
// checker is asked about it. The default is 30 s.
func WithCheckAfter(d time.Duration) TxOption {
	return func(s *txSettings) error {
		s.checkAfter = d
		return require(0 < d && d <= MaxDelay, "WithCheckAfter needs a positive time of at most a year")
	}
}

// WithParkAfter sets the age at which a message whose outcome the checker still
// does not know is logged and moved to the [ParkedTopic]. The default is 24 hours.
func WithParkAfter(d time.Duration) TxOption {
	return func(s *txSettings) error {
		s.parkAfter = d
		return require(d > 0, "WithParkAfter needs a positive time")
	}
}

// txProducer is one member of a producer group, with the broker as its only store.
//
// A prepared message, or half, waits in a queue that the members share. Commit
// publishes the message itself (tx.go), so all that remains is to retire the half:
// the member that receives it holds on until it learns that there was a decision
// (txledger.go), and asks the checker if it never does (txcheck.go). A lost notice
// so costs a check and a duplicate, never a message.
//
// A broker with halves of its own keeps them instead, until it asks about one.
// That one then moves to the same queue, and is checked in the same way.
type txProducer struct {
	txSettings
	client *Client
	group  string
	checks *checkPool
	log    *slog.Logger
	queue  driver.Address

	ledger    *ledger
	halves    *subscription
	native    driver.Producers // nil unless the broker is a Transactor
	resolving sync.Map         // the keys of the halves that are being checked

	life   context.Context
	end    context.CancelFunc
	idle   chan struct{} // closed when closing, with no call under way
	closed chan struct{}

	mu      sync.Mutex
	open    map[string]*tx // unsettled transactions whose Tx is in use, by key
	calls   int
	closing bool
}

// TxProducer joins a producer group, whose members resolve one another's undecided
// messages with check. Start one when the process starts, even if it may send
// nothing, so that what an earlier process left is resolved. ctx bounds this call alone.
func (c *Client) TxProducer(ctx context.Context, group string, check Checker, opts ...TxOption) (TxProducer, error) {
	settings := txSettings{checkAfter: 30 * time.Second, parkAfter: 24 * time.Hour}
	err := cmp.Or(driver.CheckName("producer group", group), require(check != nil, "TxProducer needs a checker"), apply(&settings, opts...))
	if err != nil {
		return nil, err
	}
	if !c.admits(serviceStage) {
		return nil, ErrClosed
	}
	t := &txProducer{
		txSettings: settings, client: c, group: group,
		log: c.settings.Logger.With("producer_group", group), queue: halvesOf(group),
		idle: make(chan struct{}), closed: make(chan struct{}),
		open: map[string]*tx{},
	}
	t.life, t.end = context.WithCancel(context.Background())
	t.ledger, t.checks = newLedger(t), newCheckPool(check, t.log)
	if err := t.join(ctx); err != nil {
		_ = t.Shutdown(ctx) // of the parts that did start
		return nil, fmt.Errorf("join producer group %s: %w", group, err)
	}
	if err := c.enlist(ctx, serviceStage, t); err != nil {
		return nil, err
	}
	return t, nil
}

func (t *txProducer) join(ctx context.Context) (err error) {
	if err := t.ledger.start(ctx); err != nil {
		return err
	}
	if transactor, ok := t.client.conn.(driver.Transactor); ok {
		err = t.client.call(ctx, func(ctx context.Context) error {
			native, err := transactor.JoinProducers(ctx, t.group, t.adopt)
			if err == nil {
				t.native = native
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	settings := internalSettings()
	settings.concurrency = withinWindow(t.client.caps, maxHeldHalves)
	settings.maxInFlight = settings.concurrency
	t.halves, err = t.client.subscribe(ctx, t.queue, t.queue.Group, HandlerFunc(t.handleHalf), settings)
	t.ledger.joined()
	return err
}

func (t *txProducer) Prepare(ctx context.Context, topic string, msg Message) (Tx, error) {
	if err := t.enter(true); err != nil {
		return nil, err
	}
	defer t.leave()
	x, err := t.prepare(ctx, topic, &msg)
	if err != nil {
		return nil, err
	}
	return x, nil
}

func (t *txProducer) prepare(ctx context.Context, topic string, msg *Message) (*tx, error) {
	x := &tx{producer: t, preparedAt: time.Now()}
	token := origin.Of(ctx, msg.ID).Token
	report, err := t.client.compose(ctx, topic, msg, x.preparedAt, &x.out)
	if err == nil {
		if x.id, x.key = x.out.ID, x.out.ID; x.out.OwnID {
			x.key = NewID() // the user's IDs may repeat
		}
		x.key = cmp.Or(token, x.key)
		err = t.store(ctx, x)
	}
	if report != nil {
		report(err)
	}
	return x, err
}

// store writes the half of x, and opens x if that is confirmed.
func (t *txProducer) store(ctx context.Context, x *tx) (err error) {
	t.mu.Lock()
	t.open[x.key] = x
	x.busy = make(chan struct{}) // its half may come back before this returns
	t.mu.Unlock()

	half := x.keyed()
	if t.isNative(&half) {
		x.half, x.resent, err = t.prepareNative(ctx, &half)
		x.out = driver.Outgoing{}
	} else if err = t.vet(ctx, &x.out); err == nil {
		err = t.storeHalf(ctx, &half)
		x.out.Body = bytes.Clone(x.out.Body)
	}

	if err != nil {
		x.conclude(TxRollback, errors.Is(err, ErrUnconfirmed)) // no local work will follow
	}
	x.vacate()
	return err
}

// isNative leaves out delayed messages, which RocketMQ's halves lose.
func (t *txProducer) isNative(out *driver.Outgoing) bool {
	return t.native != nil && out.DueAt.IsZero()
}

func (t *txProducer) prepareNative(ctx context.Context, out *driver.Outgoing) (half driver.Half, resent bool, err error) {
	resent, err = persist(ctx, func(ctx context.Context) (err error) {
		half, err = t.native.Prepare(ctx, out)
		return err
	})
	return half, resent, err
}

func (t *txProducer) vet(ctx context.Context, out *driver.Outgoing) error {
	vetter, ok := t.client.conn.(driver.Vetter)
	if !ok {
		return nil
	}
	_, err := persist(ctx, func(ctx context.Context) error { return vetter.Vet(ctx, out) })
	return err
}

// persist makes a write as Publish would, again and again through an outage.
// resent says that an earlier try may have been stored as well.
func persist(ctx context.Context, write func(context.Context) error) (resent bool, err error) {
	ctx, cancel := bounded(ctx)
	defer cancel()
	var past history
	for ctx.Err() == nil {
		if err = write(ctx); err == nil {
			return past.uncertain, nil
		}
		if past.note(err); !transient(err) {
			return past.uncertain, past.giveUp(err)
		}
		_ = backoff.Sleep(ctx, backoff.Reconnect.After(past.tries))
	}
	return past.uncertain, past.giveUp(ctx.Err())
}

func (t *txProducer) Send(ctx context.Context, topic string, msg Message, local func(ctx context.Context, id string) error) (string, error) {
	if err := require(local != nil, "Send needs the local work"); err != nil {
		return "", err
	}
	if err := t.enter(true); err != nil {
		return "", err
	}
	defer t.leave()
	x, err := t.prepare(ctx, topic, &msg)
	if err != nil {
		return msg.ID, err
	}

	committed := false
	defer func() {
		if !committed { // also after a panic
			t.forget(x.key)
		}
	}()
	if err := local(context.WithValue(ctx, txTokenKey{}, x.key), x.id); err != nil {
		if ResponseTo(err).Action == ActionReject {
			t.decideSurely(ctx, x, TxRollback)
		}
		return x.id, err
	}
	committed = true
	if aborted := t.decideSurely(ctx, x, TxCommit); aborted {
		return x.id, ErrTxAborted
	}
	return x.id, nil
}

// decideSurely goes on in the background if ctx ends, and leaves a failure to the
// checker. It reports whether the opposite decision had been made.
func (t *txProducer) decideSurely(ctx context.Context, x *tx, verdict TxState) (overruled bool) {
	err := x.decide(ctx, verdict)
	if err == nil || errors.Is(err, ErrTxAborted) || errors.Is(err, errCommitted) {
		return err != nil
	}
	if errors.Is(err, driver.ErrUnreplicated) {
		return false
	}
	if t.enter(false) == nil {
		go func() {
			defer t.leave()
			if !errors.Is(err, ErrRejected) {
				err = x.decide(t.life, verdict)
			}
			if errors.Is(err, ErrRejected) {
				err = x.park(t.life, err)
			}
			if !wasStored(err) {
				t.log.Warn("mq: transaction left to the checker", "id", x.id, "error", err)
			}
		}()
	}
	return false
}

func (t *txProducer) forget(key string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.open, key)
}

// enter counts a call. Once closing, it refuses those that start a transaction,
// and lets the others in for as long as anything is under way.
func (t *txProducer) enter(starts bool) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closing && (starts || t.calls == 0) {
		return ErrClosed
	}
	t.calls++
	return nil
}

func (t *txProducer) leave() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.calls--; t.calls == 0 && t.closing {
		close(t.idle)
	}
}

func (t *txProducer) Shutdown(ctx context.Context) error {
	t.mu.Lock()
	first := !t.closing
	if t.closing = true; first {
		t.calls++
	}
	t.mu.Unlock()
	if !first {
		return await(ctx, t.closed)
	}
	defer close(t.closed)
	defer t.client.dismiss(t)
	defer t.end()
	t.leave()

	errs := []error{await(ctx, t.idle)}
	if t.halves != nil {
		t.ledger.linger(ctx)
		errs = append(errs, t.halves.Shutdown(ctx))
	}
	if t.native != nil {
		errs = append(errs, t.native.Close(ctx))
	}
	return errors.Join(append(errs, t.ledger.close(ctx))...)
}

// String keeps formatting away from the client's settings.
func (t *txProducer) String() string { return "mq.TxProducer(" + t.group + ")" }
