package driverkit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
)

var errSilent = errors.New("it has not answered yet")

// Worker is a presence on one server, such as a subscription with a socket of its own.
type Worker interface {
	// Connect leaves nothing open if it fails. Otherwise Serve follows.
	Connect(ctx context.Context) error
	// Serve works until the connection breaks, ctx ends or quit is closed, and then
	// closes the connection. After quit it first leaves in good order.
	Serve(ctx context.Context, quit <-chan struct{}) error
}

// Workers keeps a [Worker] connected to each of a changing set of servers, through
// outages. Set the fields, and call Start once.
type Workers[S comparable] struct {
	Config *driver.Config
	// Tasks are the client's. Stopping them drops every worker.
	Tasks *Tasks
	// New returns a server's worker, and what the log is to call it.
	New func(S) (worker Worker, name string)
	// Watch, if set, waits until the servers may have changed, and returns them.
	// An empty list changes nothing.
	Watch func(context.Context) []S
	// Grace is how long a server may take to connect before it counts as away.
	Grace time.Duration
	// Awaited, if set, reports whether Start is to wait for a server beyond Grace.
	Awaited func(S) bool
	// Fatal, if set, reports whether one server's failure is to fail Start, as
	// [driver.ErrDenied] always does.
	Fatal func(error) bool
	// Outage, if set, is told why a worker cannot connect, and then nil when it can or
	// its server has left. Calls come one at a time, from the end of Start until Close.
	Outage func(S, error)

	alive, wanted context.Context // the second ends first, when the workers are to leave
	drop, quit    context.CancelFunc
	started       chan struct{}
	running       sync.WaitGroup

	mu        sync.Mutex
	slots     map[S]*workerSlot[S]
	reporting bool
	leaveErr  error
}

type workerSlot[S comparable] struct {
	server S
	quit   context.CancelFunc
	outage error
}

type firstTry[S comparable] struct {
	server S
	err    error
}

// Start returns once a worker has connected, and the others have had their chance. Those
// that failed keep trying. After an error no worker is left.
func (w *Workers[S]) Start(ctx context.Context, servers []S) error {
	w.alive, w.drop = context.WithCancel(w.Tasks.Context())
	w.wanted, w.quit = context.WithCancel(w.alive)
	w.started, w.slots = make(chan struct{}), map[S]*workerSlot[S]{}
	tries := make(chan firstTry[S], len(servers))
	w.update(servers, func(try firstTry[S]) { tries <- try })
	if err := w.awaitFirstTries(ctx, slices.Clone(servers), tries); err != nil {
		_ = w.Close(ctx)
		return err
	}
	w.mu.Lock()
	w.reporting = w.Outage != nil
	for server, slot := range w.slots {
		if w.reporting && slot.outage != nil {
			w.Outage(server, slot.outage)
		}
	}
	w.mu.Unlock()
	close(w.started)
	if w.Watch != nil {
		w.Go(func(ctx context.Context) {
			for ctx.Err() == nil {
				if servers := w.Watch(ctx); len(servers) > 0 && ctx.Err() == nil {
					w.update(servers, func(firstTry[S]) {})
				}
			}
		})
	}
	return nil
}

func (w *Workers[S]) awaitFirstTries(ctx context.Context, pending []S, tries <-chan firstTry[S]) error {
	var (
		failures error
		grace    <-chan time.Time // nil until a worker has connected
		late     bool
	)
	for len(pending) > 0 && (!late || w.Awaited != nil && slices.ContainsFunc(pending, w.Awaited)) {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-w.alive.Done():
			return fmt.Errorf("%w: connection", driver.ErrClosed)
		case <-grace:
			late = true
		case try := <-tries:
			pending = slices.DeleteFunc(pending, func(server S) bool { return server == try.server })
			switch {
			case try.err == nil && grace == nil:
				grace = time.After(w.Grace)
			case errors.Is(try.err, driver.ErrDenied), try.err != nil && w.Fatal != nil && w.Fatal(try.err):
				return try.err
			}
			failures = errors.Join(failures, try.err)
		}
	}
	switch {
	case grace != nil:
		return nil
	case failures == nil:
		return fmt.Errorf("%w: no server is known", driver.ErrUnavailable)
	}
	return failures
}

// Go starts a task that Close waits for, with a context that ends when Close begins.
// Call it before Close, or from a worker or another such task.
func (w *Workers[S]) Go(task func(context.Context)) bool {
	w.running.Add(1)
	started := w.Tasks.Go(func() {
		defer w.running.Done()
		task(w.wanted)
	})
	if !started {
		w.running.Done()
	}
	return started
}

// update ends and starts workers to match servers.
func (w *Workers[S]) update(servers []S, tried func(firstTry[S])) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for server, slot := range w.slots {
		if !slices.Contains(servers, server) {
			slot.quit()
			w.reportLocked(slot, nil)
			delete(w.slots, server)
		}
	}
	for _, server := range servers {
		if w.slots[server] == nil {
			wanted, quit := context.WithCancel(w.wanted)
			slot := &workerSlot[S]{server: server, quit: quit}
			w.slots[server] = slot
			w.Go(func(context.Context) { w.run(wanted, slot, tried) })
		}
	}
}

func (w *Workers[S]) run(wanted context.Context, slot *workerSlot[S], tried func(firstTry[S])) {
	worker, name := w.New(slot.server)
	connect := func(ctx context.Context) error { return w.connect(ctx, slot, worker) }
	err := connect(wanted)
	tried(firstTry[S]{slot.server, err})
	if err != nil { // no outage is logged for a start that is about to fail
		select {
		case <-w.started:
		case <-wanted.Done():
		}
	}
	for err == nil || w.Config.Reconnect(wanted, name, err, connect) == nil {
		err = worker.Serve(w.alive, wanted.Done())
		if w.wanted.Err() != nil {
			w.mu.Lock()
			w.leaveErr = errors.Join(w.leaveErr, err)
			w.mu.Unlock()
		}
		if wanted.Err() != nil {
			return
		}
		if err == nil {
			err = connect(wanted)
		}
	}
}

// connect also reports a server that is silent, which fails only after a long time.
func (w *Workers[S]) connect(ctx context.Context, slot *workerSlot[S], worker Worker) error {
	over := false
	defer time.AfterFunc(w.Grace, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if !over && slot.outage == nil {
			w.reportLocked(slot, errSilent)
		}
	}).Stop()
	err := worker.Connect(ctx)
	w.mu.Lock()
	defer w.mu.Unlock()
	over = true
	w.reportLocked(slot, err)
	return err
}

func (w *Workers[S]) reportLocked(slot *workerSlot[S], cause error) {
	if w.reporting && w.wanted.Err() == nil && w.slots[slot.server] == slot && (cause != nil || slot.outage != nil) {
		w.Outage(slot.server, cause)
	}
	slot.outage = cause
}

// Wanted ends when Close begins. Call it from a worker, or after Start.
func (w *Workers[S]) Wanted() context.Context { return w.wanted }

// Alive is for work that should finish after [Workers.Wanted] has ended. It ends when
// the workers are dropped.
func (w *Workers[S]) Alive() context.Context { return w.alive }

// Drop ends every worker without a word to its server, and does not wait. A worker may call it.
func (w *Workers[S]) Drop() { w.drop() }

// Close lets every worker leave in good order, or drops them when ctx ends. It returns
// what went wrong with leaving.
func (w *Workers[S]) Close(ctx context.Context) error {
	defer w.drop()
	defer context.AfterFunc(ctx, w.drop)()
	w.quit()
	w.running.Wait()
	w.mu.Lock() // for a report under way
	defer w.mu.Unlock()
	if w.leaveErr != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return w.leaveErr
}
