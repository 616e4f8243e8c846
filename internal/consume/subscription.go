package consume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/list"
	"github.com/mq/mq/internal/wait"
)

// closeGrace is how long a shutdown that has run out of time still gives the
// driver to hand messages back, which spares them the broker's timeout.
const closeGrace = 200 * time.Millisecond

// Subscription is one member of a group.
type Subscription struct {
	Config
	broker *Broker
	limits leaseLimits
	log    *slog.Logger

	intakeOpen   context.Context // ends when shutdown begins
	closeIntake  context.CancelFunc
	draining     context.Context // ends when shutdown runs out of time
	stopDraining context.CancelFunc
	wake         chan struct{} // has the supervisor look again
	done         chan struct{}
	goroutines   sync.WaitGroup

	mu       sync.Mutex
	session  *session // the latest, perhaps failed
	attempts list.List[Attempt]
	dispatcher
	flow
	pauses
	throttle
	quarantine
	progress map[string]progress
	told     chan struct{} // closed when the hooks have heard the latest news
	stopping bool
	err      error
}

// Subscribe starts a subscription that its caller must shut down.
func (b *Broker) Subscribe(ctx context.Context, cfg Config) (*Subscription, error) {
	if err := cfg.Fit(b.Caps); err != nil {
		return nil, err
	}
	s := &Subscription{
		Config: cfg, broker: b, limits: limitsOf(b.Caps, cfg.Timeout),
		log:  b.Log.With("topic", cfg.Queue.Topic, "group", cfg.Group),
		wake: make(chan struct{}, 1), done: make(chan struct{}),
	}
	s.work.L, s.epoch, s.keys, s.keyLimit = &s.mu, time.Now(), map[string]*keyQueue{}, keyLimitOf(&cfg)
	s.intakeOpen, s.closeIntake = context.WithCancel(context.Background())
	s.draining, s.stopDraining = context.WithCancel(context.Background())
	if err := Call(ctx, s.connect); err != nil {
		s.closeIntake()
		s.stopDraining()
		s.stopWorkers()
		if errors.Is(err, driver.ErrInvalid) && cfg.Guest && cfg.Mode == driver.Shared && b.Caps.Ordering {
			cfg.Mode = driver.Ordered // the group's own
			return b.Subscribe(ctx, cfg)
		}
		return nil, err
	}
	if !b.Caps.Local {
		s.goroutines.Go(func() { b.measureRoundTrip(s.intakeOpen) })
	}
	go s.supervise()
	return s, nil
}

// Call makes a driver call that is not to wait out an outage. It tries a few times
// all the same, since the first may only discover a dead socket.
func Call(ctx context.Context, do func(context.Context) error) error {
	ctx, cancel := wait.Bounded(ctx)
	defer cancel()
	return driverkit.Retry(ctx, 3, do)
}

// connect replaces the session.
func (s *Subscription) connect(ctx context.Context) error {
	intake := s.Intake()
	se := &session{sub: s, expiring: map[driver.Source]int{}}
	se.calls.Lock() // a handler may answer before Receive has returned
	defer se.calls.Unlock()
	s.mu.Lock()
	if s.session != nil {
		se.earlierFailure = s.session.failure
	}
	s.session, se.closing = se, s.stopping
	intake.Window = max(s.windowLocked(), 1)
	se.window = intake.Window
	s.mu.Unlock()

	receiver, err := s.broker.Conn.Receive(ctx, intake, se)
	if err != nil {
		se.Fail(err)
		return err
	}
	addressee, addressable := receiver.(driver.Addressee)
	addressable = addressable && addressee.Addressable()
	s.mu.Lock()
	defer s.mu.Unlock()
	se.addressable = addressable
	se.receiver, se.connected, se.earlierFailure = receiver, true, nil
	if group, ok := receiver.(driver.GroupLeaser); ok {
		caps := s.broker.Caps
		caps.Lease = cmp.Or(group.Lease(), caps.Lease)
		s.limits = limitsOf(caps, s.Timeout)
	}
	se.deferrer, _ = receiver.(driver.Deferrer)
	se.rewinder, _ = receiver.(driver.Rewinder)
	se.reconnector, _ = receiver.(driver.Reconnector)
	return nil
}

// supervise serves one session after another until shutdown.
func (s *Subscription) supervise() {
	var closeErr error
	for {
		cause := s.serve(s.session)
		closeErr = s.session.close(cause != nil)
		if cause == nil && s.intakeOpen.Err() == nil {
			if cause = s.connect(s.intakeOpen); cause == nil {
				continue // it was closed only to renew its leases
			}
		}
		if s.broker.Reconnect(s.intakeOpen, s.Queue.Topic+"/"+s.Group, cause, s.connect) != nil {
			break
		}
	}

	for s.hasAttempts() && s.draining.Err() == nil {
		select {
		case <-s.wake:
		case <-s.draining.Done():
		}
	}
	s.stopWorkers()
	if !s.hasAttempts() {
		s.goroutines.Wait()
	}
	s.stopDraining()
	if s.OnClosed != nil {
		s.OnClosed(s)
	}
	s.mu.Lock()
	s.err = cmp.Or(s.err, closeErr)
	s.mu.Unlock()
	close(s.done)
}

// Receiver returns the driver's, or nil between sessions.
func (s *Subscription) Receiver() driver.Receiver {
	s.mu.Lock()
	se := s.session
	s.mu.Unlock()
	se.calls.Lock()
	defer se.calls.Unlock()
	return se.receiver
}

// Addressable is [driver.Addressee.Addressable].
func (s *Subscription) Addressable() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.session.addressable
}

// Idle reports whether no message is running or waiting for a worker.
func (s *Subscription) Idle() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.started+s.ready.Len() == 0
}

func (s *Subscription) hasAttempts() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.attempts.Len() > 0
}

// serve passes answers to the driver and renews the leases, until the session has
// failed or has wound down. It returns the failure.
func (s *Subscription) serve(se *session) error {
	var tick <-chan time.Time
	if s.limits.tick > 0 {
		ticker := time.NewTicker(s.limits.tick)
		defer ticker.Stop()
		tick = ticker.C
	}
	for {
		if over, err := se.flush(); over {
			return err
		}
		select {
		case <-s.wake:
			runtime.Gosched() // answers that are about to come share this write
		case <-tick:
			s.renewLeases(se)
		}
	}
}

// close leaves the group, and gives a broken receiver no time to do so politely.
func (se *session) close(broken bool) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	stop := context.AfterFunc(se.sub.draining, func() {
		select {
		case <-time.After(closeGrace):
			cancel()
		case <-ctx.Done():
		}
	})
	defer stop()
	limit := wait.CallTimeout
	if broken {
		limit = time.Second
	}
	limited, release := context.WithTimeout(ctx, limit)
	defer release()

	se.calls.Lock()
	receiver := se.receiver
	se.receiver = nil
	se.calls.Unlock()
	if err := receiver.Close(limited); err != nil && !broken {
		return fmt.Errorf("leave %s/%s: %w", se.sub.Queue.Topic, se.sub.Group, err)
	}
	return nil
}

// Shutdown drains the subscription, or aborts it when ctx ends.
func (s *Subscription) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	if !s.stopping {
		s.stopping = true
		s.closeIntake()
		wait.StopTimer(&s.backoffTimer)
		wait.StopTimer(&s.reviewTimer)
		s.session.beginClosingLocked()
	}
	s.mu.Unlock()

	if err := wait.For(ctx, s.done); err != nil {
		s.abort(err)
		select {
		case <-s.done:
		case <-time.After(closeGrace + closeGrace/4):
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// abort cancels the handlers and hands back all that is unsettled.
func (s *Subscription) abort(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	se := s.session
	if s.attempts.Len() > 0 || se.leases.Len() > 0 {
		s.err = cmp.Or(s.err, fmt.Errorf("mq: %s/%s did not drain: %w", s.Queue.Topic, s.Group, cause))
	}
	shutDown := errors.Join(driver.ErrClosed, ErrLeaseLost)
	for _, l := range slices.Collect(se.leases.All()) {
		s.takeAwayLocked(l, shutDown)
		if s.Mode == driver.Shared {
			se.releases = append(se.releases, l.Receipt)
		}
	}
	for a := range s.attempts.All() {
		a.endContextLocked(shutDown)
	}
	s.stopDraining()
	wait.Notify(s.wake)
}

// Done is closed when the subscription has ended.
func (s *Subscription) Done() <-chan struct{} { return s.done }

// Err says why the shutdown was not clean, once Done.
func (s *Subscription) Err() error {
	if !wait.Closed(s.done) {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// String keeps formatting away from the client's settings.
func (s *Subscription) String() string {
	return "mq.Subscription(" + s.Queue.Topic + "/" + s.Group + ")"
}
