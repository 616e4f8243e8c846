package txn

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

const (
	checksAtOnce = 16
	// A check that outlasts quickCheck gives up its place for one among the slow, or
	// else is cancelled and waits for one. So checks that hang hold up only each other.
	quickCheck = time.Second
	// maxStuckWaiters bounds the halves that wait for a place while checks hang, which
	// leaves room in the window for those that need no check.
	maxStuckWaiters = maxHeldHalves / 4
)

var (
	errUnknown  = errors.New("the checker does not know the outcome")
	errNotAsked = errors.New("the checker is busy")
)

// checkPool calls a Checker, a bounded number of times at once.
type checkPool struct {
	check       Checker
	log         *slog.Logger
	quick, slow chan struct{} // places
	waiting     atomic.Int64
	stuck       atomic.Bool // the latest check to end was cancelled
	wasSlow     sync.Map    // the keys of those, with the time
	running     sync.Map    // keys, until their Checker has returned
}

func newCheckPool(check Checker, log *slog.Logger) *checkPool {
	return &checkPool{check: check, log: log, quick: make(chan struct{}, checksAtOnce), slow: make(chan struct{}, checksAtOnce)}
}

type checkResult struct {
	verdict Verdict
	err     error
}

// ask returns errUnknown for anything but a clear answer. needed is asked once there
// is a place, since the producer may have decided meanwhile.
func (p *checkPool) ask(a *consume.Attempt, key string, half *driver.Message, needed func() bool) (Verdict, error) {
	place := p.enter(a, key)
	if place == nil {
		return Unknown, errNotAsked
	}
	defer func() { <-place }()
	if !needed() {
		return Unknown, errNotAsked
	}
	if _, hung := p.running.LoadOrStore(key, nil); hung {
		return Unknown, fmt.Errorf("%w: an earlier check has not returned", errUnknown)
	}
	limited, cancel := wait.Bounded(a)
	defer cancel()
	result := make(chan checkResult, 1)
	own := *half
	own.Body = bytes.Clone(half.Body)
	go p.call(limited, key, &own, result)

	for quickEnds := time.After(quickCheck); limited.Err() == nil; {
		select {
		case r := <-result:
			if limited.Err() == nil {
				p.stuck.Store(false)
				p.wasSlow.Delete(key)
			}
			return r.verdict, r.err
		case <-quickEnds:
			if place == p.slow {
				continue
			}
			p.wasSlow.Store(key, time.Now())
			select {
			case p.slow <- struct{}{}:
				<-place
				place = p.slow
			default:
				p.stuck.Store(true)
				cancel()
			}
		case <-a.Draining():
			cancel()
		case <-limited.Done():
		}
	}
	select {
	case r := <-result:
		return r.verdict, r.err
	case <-time.After(quickCheck): // it ignores its context
		return Unknown, fmt.Errorf("%w: %w", errUnknown, limited.Err())
	}
}

// enter returns the channel in which it took a place, or nil if there is none for now.
func (p *checkPool) enter(a *consume.Attempt, key string) chan struct{} {
	places := p.quick
	if _, slow := p.wasSlow.Load(key); slow {
		places = p.slow
	}
	limit := 2 * quickCheck
	if p.waiting.Add(1) > maxStuckWaiters && p.stuck.Load() {
		limit = 0
	}
	defer p.waiting.Add(-1)
	select {
	case places <- struct{}{}:
		return places
	case <-time.After(limit):
	case <-a.Draining():
	}
	return nil
}

// call has a goroutine of its own, which the Checker may end or keep.
func (p *checkPool) call(ctx context.Context, key string, half *driver.Message, result chan<- checkResult) {
	r := checkResult{Unknown, fmt.Errorf("%w: %w", errUnknown, consume.ErrExited)}
	defer func() {
		if cause := recover(); cause != nil {
			p.log.Error("mq: checker panicked", "id", half.ID, "panic", cause, "stack", string(debug.Stack()))
			r.err = fmt.Errorf("%w: panic: %v", errUnknown, cause)
		}
		p.running.Delete(key)
		result <- r
	}()
	verdict, err := p.check(ctx, half, half.Headers[stored.TxTopic], key)
	switch {
	case err != nil:
		p.log.Warn("mq: checker failed; asking again later", "id", half.ID, "error", err)
		r.err = fmt.Errorf("%w: %w", errUnknown, err)
	case verdict != Commit && verdict != Rollback:
		r.err = errUnknown
	default:
		r = checkResult{verdict: verdict}
	}
}

// forgetOld drops what is known of halves that other members may have resolved.
func (p *checkPool) forgetOld() {
	for key, at := range p.wasSlow.Range {
		if at, _ := at.(time.Time); time.Since(at) > time.Hour {
			p.wasSlow.Delete(key)
		}
	}
}
