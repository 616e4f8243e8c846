package mq

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
)

// headerPass marks the copies that one scan has made, so that it knows them if
// they come round again.
const headerPass = driver.ReservedPrefix + "pass"

// copyGrace is how long a scan that is cancelled waits for the copies under way.
const copyGrace = 10 * time.Second

// scan goes once through what a queue holds. No broker can browse a queue, so it
// subscribes, and keeps what it passes over unanswered until the end.
type scan struct {
	client      *Client
	queue       driver.Address
	concurrency int
	// wanted picks the messages to visit; nil is all.
	wanted func(*driver.Message) bool
	// visit reports whether it has taken the message, which then leaves the queue.
	visit func(ctx context.Context, d *Delivery, stored *driver.Message) (taken bool, err error)
	// progress is told the number taken, one call at a time.
	progress func(taken int)
	// took is told the ID of each that is taken, one call at a time.
	took func(id string)
	// follow goes on until the context ends.
	follow bool

	pass    string
	started time.Time

	reporting sync.Mutex // makes the calls of progress and took one at a time
	reported  int

	mu                        sync.Mutex
	expected                  int // messages that waited at the start, or -1
	passed                    map[identity]struct{}
	seen, kept, taken, active int
	lastActive                time.Time
	err                       error
}

// run returns the number of messages taken.
func (sc *scan) run(ctx context.Context) (int, error) {
	sc.pass, sc.started = NewID(), time.Now()
	expected, err := sc.depth(ctx)
	if err != nil || expected == 0 {
		return 0, err
	}
	sc.expected, sc.passed = expected, map[identity]struct{}{}

	var members []*subscription
	for over, disconnected := false, false; err == nil && !over; {
		// One member can keep only so many; another goes on from there.
		if most := sc.client.caps.MaxWindow; len(members) == 0 || most > 0 && sc.keptSoFar() >= most*len(members) {
			var member *subscription
			if member, err = sc.join(ctx); err != nil {
				break
			}
			members = append(members, member)
		}
		if err = backoff.Sleep(ctx, 20*time.Millisecond); err == nil && isClosed(members[0].done) {
			err = ErrClosed
		}
		disconnected = disconnected || slices.ContainsFunc(members, func(m *subscription) bool { return m.State() == StateReconnecting })
		if err == nil && sc.stalled(expected) {
			over, err = sc.checkSilence(ctx, members, expected, disconnected)
		}
	}
	err = errors.Join(err, sc.leave(ctx, members))

	sc.mu.Lock()
	defer sc.mu.Unlock()
	return sc.taken, errors.Join(sc.err, err)
}

// checkSilence tells the end of the queue from a broker that is slow or away. A
// connection that has come back proves nothing, as the broker may still hold
// messages for the old one.
func (sc *scan) checkSilence(ctx context.Context, members []*subscription, expected int, disconnected bool) (over bool, err error) {
	sc.mu.Lock()
	failed, complete, silence := sc.err != nil, expected >= 0 && sc.taken >= expected, time.Since(sc.lastActive)
	sc.mu.Unlock()
	switch {
	case failed, complete && disconnected:
		return true, nil
	case disconnected:
		return true, fmt.Errorf("%w: the connection was lost on the way, so messages may have been missed", ErrUnavailable)
	}
	if reporter, ok := members[0].receiver().(driver.EndReporter); ok {
		return sc.checkEnd(ctx, reporter, silence)
	}
	var left driver.Stats
	if err = sc.client.Ping(ctx); err == nil && expected >= 0 { // any one server answers a Ping, but counting takes them all
		left, err = sc.client.statsOf(ctx, sc.queue)
	}
	switch {
	case err != nil && !complete:
		return true, fmt.Errorf("the broker stopped answering, so messages may have been missed: %w", err)
	case err != nil, left.Ready <= 0, sc.client.caps.Log: // a log counts what the scan has kept, too
		return true, nil
	case silence >= callTimeout:
		return true, fmt.Errorf("%w: the broker has not handed over %d ready messages in %v; in an ordered group, stop the other members first",
			ErrUnavailable, left.Ready, callTimeout)
	}
	return false, backoff.Sleep(ctx, sc.lag())
}

// checkEnd is checkSilence for a broker that knows where the backlog ends.
func (sc *scan) checkEnd(ctx context.Context, reporter driver.EndReporter, silence time.Duration) (over bool, err error) {
	err = sc.client.call(ctx, func(ctx context.Context) (err error) {
		over, err = reporter.ReachedEnd(ctx)
		return err
	})
	switch {
	case err != nil:
		return true, fmt.Errorf("the broker stopped answering, so messages may have been missed: %w", err)
	case !over && silence >= callTimeout:
		return true, fmt.Errorf("%w: the broker has not handed over the rest in %v; stop the group's other members first", ErrUnavailable, callTimeout)
	}
	return over, nil
}

// lag is how far a broker's counts may trail what it has confirmed. A log's come
// from an index that is built afterwards, and a busy broker is slow to build it.
func (sc *scan) lag() time.Duration {
	if sc.client.caps.Log {
		return 3 * time.Second
	}
	return 200 * time.Millisecond
}

// depth returns how many messages wait, or -1 if the broker does not say. A scan
// that follows waits for the first, since joining would create a mistyped group.
func (sc *scan) depth(ctx context.Context) (int, error) {
	for answered := false; ; answered = true {
		stats, err := sc.client.statsOf(ctx, sc.queue)
		outage := answered && sc.follow && (transient(err) || errors.Is(err, context.DeadlineExceeded))
		switch {
		case err != nil && !outage:
			return -1, ctx.Err() // the scan can do without
		case err == nil && (stats.Ready > 0 || !sc.follow && time.Since(sc.started) >= sc.lag()):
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

func (sc *scan) join(ctx context.Context) (*subscription, error) {
	settings := internalSettings()
	settings.verbatim, settings.guest = true, true
	settings.maxInFlight = withinWindow(sc.client.caps, 256)
	settings.concurrency = sc.concurrency
	member, err := sc.client.subscribeAt(ctx, handlerStage, sc.queue, sc.queue.Group, sc, settings)
	sc.mu.Lock()
	defer sc.mu.Unlock()
	sc.lastActive = time.Now()
	return member, err
}

// leave lets the copies under way finish even after ctx has ended, as each that
// is cut short may become a duplicate.
func (sc *scan) leave(ctx context.Context, members []*subscription) error {
	patient, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		grace := copyGrace
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			grace = time.Second // the caller has no more time to give
		}
		_ = backoff.Sleep(patient, grace)
		cancel()
	})()
	for _, member := range members {
		member.Pause() // or each would get what the others hand back
	}
	var errs []error
	for _, member := range members {
		errs = append(errs, member.Shutdown(patient))
	}
	return errors.Join(errs...)
}

func (sc *scan) keptSoFar() int {
	sc.mu.Lock()
	defer sc.mu.Unlock()
	return sc.kept
}

// stalled reports a failure, or a silence that may be the end: a short one once all
// that the broker counted has come, and otherwise a long one.
func (sc *scan) stalled(expected int) bool {
	sc.mu.Lock()
	defer sc.mu.Unlock()
	silence := 3 * time.Second
	if expected >= 0 && sc.seen >= expected {
		silence = sc.lag()
	}
	return sc.err != nil || !sc.follow && !sc.lastActive.IsZero() && sc.active == 0 && time.Since(sc.lastActive) >= silence
}

func (sc *scan) HandleMessage(ctx context.Context, d *Delivery) error {
	stored, ours := d.stored()
	if !ours {
		return nil
	}
	id := identify(&stored)
	sc.mu.Lock()
	_, repeat := sc.passed[id] // the broker took it back, and has sent it again
	skip := repeat || stored.Headers[headerPass] == sc.pass
	late := !skip && sc.isLate(&stored)
	failed := sc.err != nil
	if !skip && !late {
		sc.seen++
		sc.active++
	}
	sc.mu.Unlock()

	var taken bool
	var err error
	if !skip && !failed && (sc.wanted == nil || sc.wanted(&stored)) {
		taken, err = sc.visit(ctx, d, &stored)
	}
	if taken {
		sc.report(stored.ID)
	}

	sc.mu.Lock()
	defer sc.mu.Unlock()
	if !skip && !late {
		sc.active--
		sc.lastActive = time.Now()
	}
	if sc.err == nil && ctx.Err() == nil {
		sc.err = err
	}
	if taken {
		sc.taken++
		return nil
	}
	sc.kept++
	sc.passed[id] = struct{}{}
	return &responseError{action: actionKeep}
}

// isLate reports whether a dead letter came after the start. Those can keep coming,
// so the scan visits them but does not wait for their end. Its time may be by a clock
// that is ahead, so the broker's count has the first word.
func (sc *scan) isLate(m *driver.Message) bool {
	beyondCount := sc.expected >= 0 && sc.seen >= sc.expected || sc.expected < 0 && time.Since(sc.started) > callTimeout
	return beyondCount && !sc.follow && parseTime(m.Headers[headerDeadAt]).After(sc.started)
}

func (sc *scan) report(id string) {
	sc.reporting.Lock()
	defer sc.reporting.Unlock()
	if sc.reported++; sc.progress != nil {
		sc.progress(sc.reported)
	}
	if sc.took != nil {
		sc.took(id)
	}
}

// identity tells apart the messages of a queue, whose IDs may repeat, in little memory.
type identity [16]byte

func identify(m *driver.Message) identity {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %d %d", m.ID, m.Headers[headerDeadAt], m.Timestamp.UnixNano(), m.Attempts))
	return identity(sum[:])
}

// copyTo publishes a visited message through a client, which may be another broker's.
func (sc *scan) copyTo(ctx context.Context, to *Client, out *driver.Outgoing) (taken bool, err error) {
	out.Headers = with(out.Headers, map[string]string{headerPass: sc.pass})
	if size := out.Size(); size > to.caps.MaxSize && !out.Salvage {
		return false, to.tooLarge(size)
	}
	if err = to.publisher.publish(ctx, out); wasStored(err) {
		return true, nil
	}
	return false, err
}

// stored returns the message with the library's headers, unless it has been taken away.
func (d *Delivery) stored() (_ driver.Message, ours bool) {
	a := d.attempt
	a.sub.mu.Lock()
	defer a.sub.mu.Unlock()
	if a.lease == nil {
		return driver.Message{}, false
	}
	stored := a.lease.Message
	stored.Body = d.Body
	return stored, true
}
