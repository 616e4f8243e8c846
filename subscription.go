package mq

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
	"github.com/mq/mq/internal/list"
)

// partingGrace is how long a shutdown that has run out of time still gives the
// driver to hand messages back, which spares them the broker's timeout.
const partingGrace = 200 * time.Millisecond

// subscription is one member of a group. A message passes through its files in
// this order: session.go takes it from the driver, intake.go decides whether it
// may start, dispatch.go finds it a worker, attempt.go runs the handler, and
// settle.go carries out the answer. This file starts and stops the whole.
type subscription struct {
	subscribeSettings
	client  *Client
	intake  driver.Intake
	group   string // as the user named it
	handler Handler
	terms   terms
	log     *slog.Logger

	intakeOpen  context.Context // ends when shutdown begins
	closeIntake context.CancelFunc
	patience    context.Context // ends when shutdown runs out of time
	giveUp      context.CancelFunc
	wake        chan struct{} // has the supervisor look again
	done        chan struct{}
	goroutines  sync.WaitGroup

	mu       sync.Mutex
	session  *session // the latest, perhaps failed
	attempts list.List[attempt]
	dispatcher
	flow
	quarantine
	progress map[string]progress
	told     chan struct{} // closed when the hooks have heard the latest news
	stopping bool
	err      error
}

// subscribe starts a subscription that its caller must shut down.
func (c *Client) subscribe(ctx context.Context, queue driver.Address, group string, h Handler, settings subscribeSettings) (*subscription, error) {
	if err := settings.fit(c.caps); err != nil {
		return nil, err
	}
	s := &subscription{
		subscribeSettings: settings,
		client:            c,
		intake:            settings.intake(queue),
		group:             group,
		handler:           h,
		terms:             termsOf(c.caps, settings.timeout),
		log:               c.settings.Logger.With("topic", queue.Topic, "group", group),
		wake:              make(chan struct{}, 1),
		done:              make(chan struct{}),
	}
	s.work.L = &s.mu
	s.intakeOpen, s.closeIntake = context.WithCancel(context.Background())
	s.patience, s.giveUp = context.WithCancel(context.Background())
	if err := c.call(ctx, s.connect); err != nil {
		s.closeIntake()
		s.giveUp()
		s.dismissWorkers()
		return nil, err
	}
	go s.supervise()
	return s, nil
}

// connect replaces the session.
func (s *subscription) connect(ctx context.Context) error {
	se := &session{sub: s, window: s.intake.Window}
	se.calls.Lock() // a handler may answer before Receive has returned
	defer se.calls.Unlock()
	s.mu.Lock()
	s.session, se.closing = se, s.stopping
	s.mu.Unlock()

	receiver, err := s.client.conn.Receive(ctx, s.intake, se)
	if err != nil {
		se.Fail(err)
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	se.receiver, se.connected = receiver, true
	se.deferrer, _ = receiver.(driver.Deferrer)
	se.rewinder, _ = receiver.(driver.Rewinder)
	se.reconnector, _ = receiver.(driver.Reconnector)
	return nil
}

// supervise serves one session after another until shutdown.
func (s *subscription) supervise() {
	var closeErr error
	for {
		cause := s.serve(s.session)
		closeErr = s.session.close(cause != nil)
		if cause == nil && s.intakeOpen.Err() == nil {
			if cause = s.connect(s.intakeOpen); cause == nil {
				continue // it was closed only to renew its leases
			}
		}
		if s.client.settings.Reconnect(s.intakeOpen, s.intake.Topic+"/"+s.group, cause, s.connect) != nil {
			break
		}
	}

	for s.hasAttempts() && s.patience.Err() == nil {
		select {
		case <-s.wake:
		case <-s.patience.Done():
		}
	}
	s.dismissWorkers()
	if !s.hasAttempts() {
		s.goroutines.Wait()
	}
	s.giveUp()
	s.client.dismiss(s)
	s.mu.Lock()
	s.err = cmp.Or(s.err, closeErr)
	s.mu.Unlock()
	close(s.done)
}

// receiver returns the driver's, or nil between sessions.
func (s *subscription) receiver() driver.Receiver {
	s.mu.Lock()
	se := s.session
	s.mu.Unlock()
	se.calls.Lock()
	defer se.calls.Unlock()
	return se.receiver
}

func (s *subscription) hasAttempts() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.attempts.Len() > 0
}

// serve passes answers to the driver and tends the leases, until the session has
// failed or has wound down. It returns the failure.
func (s *subscription) serve(se *session) error {
	var tick <-chan time.Time
	if s.terms.tick > 0 {
		ticker := time.NewTicker(s.terms.tick)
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
			s.tend(se)
		}
	}
}

// close leaves the group, and gives a broken receiver no time to do so politely.
func (se *session) close(broken bool) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	stop := context.AfterFunc(se.sub.patience, func() {
		select {
		case <-time.After(partingGrace):
			cancel()
		case <-ctx.Done():
		}
	})
	defer stop()
	limit := callTimeout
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
		return fmt.Errorf("leave %s/%s: %w", se.sub.intake.Topic, se.sub.group, err)
	}
	return nil
}

func (s *subscription) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	if !s.stopping {
		s.stopping = true
		s.closeIntake()
		stopTimer(&s.brakeTimer)
		s.session.beginClosing()
	}
	s.mu.Unlock()

	if err := await(ctx, s.done); err != nil {
		s.abort(err)
		select {
		case <-s.done:
		case <-time.After(partingGrace + partingGrace/4):
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// abort cancels the handlers and hands back all that is unsettled.
func (s *subscription) abort(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	se := s.session
	if s.attempts.Len() > 0 || se.leases.Len() > 0 {
		s.err = cmp.Or(s.err, fmt.Errorf("mq: %s/%s did not drain: %w", s.intake.Topic, s.group, cause))
	}
	shutDown := errors.Join(ErrClosed, ErrLeaseLost)
	for _, l := range slices.Collect(se.leases.All()) {
		s.takeAway(l, shutDown)
		if s.mode == driver.Shared {
			se.releases = append(se.releases, l.Receipt)
		}
	}
	for a := range s.attempts.All() {
		a.endContext(shutDown)
	}
	s.giveUp()
	nudge(s.wake)
}

func (s *subscription) Done() <-chan struct{} { return s.done }

func (s *subscription) Err() error {
	if !isClosed(s.done) {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// String keeps formatting away from the client's settings.
func (s *subscription) String() string {
	return "mq.Subscription(" + s.intake.Topic + "/" + s.group + ")"
}
