// Package scan goes once through what a queue holds. Not every broker can browse one, so
// a scan subscribes, and keeps what it passes over unanswered until the end.
package scan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/publish"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

const (
	// copyGrace is how long a scan that is cancelled waits for the copies under way.
	copyGrace = 10 * time.Second
	// Past maxKept, dead letters that are passed over go to the back of their queue,
	// so that memory stays flat.
	maxKept = 10_000
)

// Scan is one pass through a queue.
type Scan struct {
	Caps      driver.Capabilities
	Subscribe consume.SubscribeFunc
	Ping      func(context.Context) error
	Stats     func(context.Context, driver.Address) (driver.Stats, error)

	Queue driver.Address
	// Visit reports whether a message is to be taken from the queue. It is called one at
	// a time, in the order of arrival, and no more once the scan has failed or been cancelled.
	Visit func(*driver.Outgoing) (take bool, err error)
	// To, if set, stores each message that is taken, as Visit has left it.
	To *publish.Publisher
	// Progress is told the number taken, and Took the ID of each, one call at a time.
	Progress func(taken int)
	Took     func(id string)
	// Follow goes on until the context ends.
	Follow bool

	limit   int // of the messages that a listing wants
	pass    string
	started time.Time
	stop    <-chan struct{}

	visiting, reporting sync.Mutex // make the calls of the user's code one at a time
	reported            int

	mu                        sync.Mutex
	expected                  int // messages that waited at the start, or -1
	passed                    map[identity]struct{}
	seen, kept, taken, active int
	lastActive, lastRotated   time.Time
	rotation                  rotation
	err                       error
}

// Run returns the number of messages taken.
func (sc *Scan) Run(ctx context.Context) (int, error) {
	sc.pass, sc.started, sc.stop = stored.NewID(), time.Now(), ctx.Done()
	expected, err := sc.depth(ctx)
	if err != nil || expected == 0 {
		return 0, err
	}
	sc.expected, sc.passed = expected, map[identity]struct{}{}

	var members []*consume.Subscription
	for over, disconnected := false, false; err == nil && !over; {
		// One member can keep only so many; another goes on from there.
		if most := sc.keptByOne(); len(members) == 0 || most > 0 && sc.keptSoFar() >= most*len(members) {
			var member *consume.Subscription
			if member, err = sc.join(ctx); err != nil {
				break
			}
			members = append(members, member)
		}
		if err = backoff.Sleep(ctx, 20*time.Millisecond); err == nil && wait.Closed(members[0].Done()) {
			err = driver.ErrClosed
		}
		disconnected = disconnected || slices.ContainsFunc(members, func(m *consume.Subscription) bool {
			state := m.State()
			return state == consume.Reconnecting || state == consume.Degraded
		})
		if err == nil && sc.stalled(expected) {
			over, err = sc.checkSilence(ctx, members, expected, disconnected)
		}
	}
	err = errors.Join(err, sc.leave(ctx, members))

	sc.mu.Lock()
	defer sc.mu.Unlock()
	return sc.taken, errors.Join(sc.err, err)
}

// List shows up to limit messages, or with 0 all, on the caller's goroutine and until
// show returns false. It takes none.
func (sc *Scan) List(ctx context.Context, limit int, show func(*driver.Message) bool) error {
	ctx, stop := context.WithCancel(ctx)
	found, ended := make(chan driver.Message), make(chan struct{})
	var failure error
	sc.limit = limit
	sc.Visit = func(m *driver.Outgoing) (bool, error) {
		select {
		case found <- m.Message:
		case <-ctx.Done():
		}
		return false, nil
	}
	go func() {
		defer close(ended)
		_, failure = sc.Run(ctx)
	}()
	defer func() { stop(); <-ended }()
	for {
		select {
		case m := <-found:
			if !show(&m) {
				return nil
			}
		case <-ended:
			return failure
		}
	}
}

// checkSilence tells the end of the queue from a broker that is slow or away. A
// connection that has come back proves nothing, as the broker may still hold
// messages for the old one.
func (sc *Scan) checkSilence(ctx context.Context, members []*consume.Subscription, expected int, disconnected bool) (over bool, err error) {
	sc.mu.Lock()
	failed, complete, silence := sc.err != nil, expected >= 0 && sc.taken >= expected, time.Since(sc.lastActive)
	// The queue is never empty then, and only what has been seen comes round.
	rotating := sc.lastRotated.After(sc.lastActive) && time.Since(sc.lastRotated) < sc.lag()
	allSeen := expected >= 0 && sc.seen >= expected && sc.lastRotated.Sub(sc.lastActive) > silence/2 || sc.rotation.exhausted()
	sc.mu.Unlock()
	switch {
	case failed, complete && disconnected, rotating && allSeen && !disconnected:
		return true, nil
	case disconnected:
		return true, fmt.Errorf("%w: a broker was out of reach on the way, so messages may have been missed", driver.ErrUnavailable)
	case rotating:
		return false, nil
	}
	if reporter, ok := members[0].Receiver().(driver.EndReporter); ok {
		if over, err = sc.checkEnd(ctx, reporter, silence); !errors.Is(err, driver.ErrUnsupported) {
			return over && (err != nil || members[0].Idle()), err
		}
	}
	var left driver.Stats
	if err = sc.Ping(ctx); err == nil && expected >= 0 { // any one server answers a Ping, but counting takes them all
		left, err = sc.Stats(ctx, sc.Queue)
	}
	switch {
	case err != nil && !complete:
		return true, fmt.Errorf("the broker stopped answering, so messages may have been missed: %w", err)
	case err != nil, left.Ready <= 0:
		return true, nil
	case silence >= wait.CallTimeout:
		return true, fmt.Errorf("%w: the broker has not handed over %d ready messages in %v; in an ordered group, stop the other members first",
			driver.ErrUnavailable, left.Ready, wait.CallTimeout)
	}
	return false, backoff.Sleep(ctx, sc.lag())
}

// checkEnd is checkSilence for a broker that knows where the backlog ends.
func (sc *Scan) checkEnd(ctx context.Context, reporter driver.EndReporter, silence time.Duration) (over bool, err error) {
	err = consume.Call(ctx, func(ctx context.Context) (err error) {
		over, err = reporter.ReachedEnd(ctx)
		return err
	})
	switch {
	case err != nil:
		return true, fmt.Errorf("the broker stopped answering, so messages may have been missed: %w", err)
	case !over && silence >= wait.CallTimeout:
		return true, fmt.Errorf("%w: the broker has not handed over the rest in %v; stop the group's other members first", driver.ErrUnavailable, wait.CallTimeout)
	}
	return over, nil
}

func (sc *Scan) lag() time.Duration { return max(sc.Caps.StatsLag, 200*time.Millisecond) }

// depth returns how many messages wait, or -1 if the broker does not say. A scan
// that follows waits for the first, since joining would create a mistyped group.
func (sc *Scan) depth(ctx context.Context) (int, error) {
	for answered := false; ; answered = true {
		stats, err := sc.Stats(ctx, sc.Queue)
		if errors.Is(err, driver.ErrNotFound) {
			err = nil
		}
		outage := answered && sc.Follow && (driver.Retryable(err) || errors.Is(err, context.DeadlineExceeded))
		switch {
		case err != nil && !outage:
			return -1, ctx.Err() // the scan can do without
		case err == nil && (stats.Ready > 0 || !sc.Follow && time.Since(sc.started) >= sc.lag()):
			return int(stats.Ready), nil
		}
		pause := 100 * time.Millisecond
		if time.Since(sc.started) > sc.lag() {
			pause = 500 * time.Millisecond // this may go on for days
		}
		if err := backoff.Sleep(ctx, pause); err != nil {
			return -1, err
		}
	}
}

// keptByOne is how many messages a member keeps, or 0 where the broker sets it no bound.
// Those that rotate get a member of their own, since RabbitMQ looks through all that a
// channel holds for each acknowledgement.
func (sc *Scan) keptByOne() int { return min(sc.Caps.MaxWindow, maxKept) }

func (sc *Scan) join(ctx context.Context) (*consume.Subscription, error) {
	cfg := consume.NewConfig(sc.Queue, sc.handle)
	cfg.Raw, cfg.Guest, cfg.Concurrency, cfg.MaxInFlight = true, true, 1, consume.WithinWindow(sc.Caps, min(cmp.Or(sc.limit, 256), 256))
	cfg.Pass, cfg.MaxLeases = sc.pass, sc.keptByOne()
	member, err := sc.Subscribe(ctx, cfg)
	sc.mu.Lock()
	defer sc.mu.Unlock()
	sc.lastActive = time.Now()
	return member, err
}

// leave lets the copies under way finish even after ctx has ended, as each that
// is cut short may become a duplicate.
func (sc *Scan) leave(ctx context.Context, members []*consume.Subscription) error {
	leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), wait.CallTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		grace := copyGrace
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			grace = time.Second // the caller has no more time to give
		}
		_ = backoff.Sleep(leaving, grace)
		cancel()
	})()
	for _, member := range members {
		member.Pause() // or each would get what the others hand back
	}
	var errs []error
	for _, member := range members {
		errs = append(errs, member.Shutdown(leaving))
	}
	return errors.Join(errs...)
}

func (sc *Scan) keptSoFar() int {
	sc.mu.Lock()
	defer sc.mu.Unlock()
	return sc.kept
}

// stalled reports a failure, or a silence that may be the end: a short one once all
// that the broker counted has come, and otherwise a long one.
func (sc *Scan) stalled(expected int) bool {
	sc.mu.Lock()
	defer sc.mu.Unlock()
	silence := 3 * time.Second
	if expected >= 0 && sc.seen >= expected {
		silence = sc.lag()
	}
	return sc.err != nil || !sc.Follow && !sc.lastActive.IsZero() && sc.active == 0 && time.Since(sc.lastActive) >= silence
}
