package txn

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

const (
	// joinGrace is how long a new member waits to hear what has been decided,
	// before it asks the checker about anything.
	joinGrace = 1500 * time.Millisecond
	// decisionLife is how long a member answers for a decision whose half has not
	// turned up. That is several times the longest that a half waits in the broker.
	decisionLife = 10 * maxCheckPause
	// adoptedLife is the same for a half of the broker's own, where the decision always
	// lasts its whole life. It covers a broker's check and one such wait.
	adoptedLife = 3 * maxCheckPause
	// reminderEvery is how often it repeats such decisions. The others forget one
	// that they have not heard for three times as long.
	reminderEvery = 10 * time.Second
	// longestDoubt covers a name server that lists half a cluster after its restart.
	longestDoubt = 35 * time.Second
)

// decisionSet knows which transactions of a producer group have been decided while their
// halves are still about. The member that made a decision announces it until some
// member says that it has retired the half. One that leaves before then puts its
// decisions in the queue of halves, for another to answer for.
type decisionSet struct {
	producer *Producer
	notifier
	readingBacklog atomic.Bool

	mu                        sync.Mutex
	byKey                     map[string]decision
	own                       int // decisions that this member answers for
	watchers                  map[string]chan struct{}
	next                      notice               // what the next notice will say
	heardAt                   map[string]time.Time // by member
	joinedAt                  time.Time
	informedAt                time.Time
	degradedSince, doubtUntil time.Time // when notices went out of reach, and until when that matters
}

type decision struct {
	own       bool
	announced bool // other members know of it
	expires   time.Time
}

// halfID names the transaction of a half that has been received.
type halfID struct {
	key string
	// adopted says that it was the broker's own. A broker may hand out any number of
	// copies of such a half, so finishing one does not retire the decision.
	adopted bool
}

func newDecisionSet(t *Producer) *decisionSet {
	ds := &decisionSet{producer: t, heardAt: map[string]time.Time{}, byKey: map[string]decision{}, watchers: map[string]chan struct{}{}}
	ds.notifier = notifier{member: stored.NewID(), wake: make(chan struct{}, 1)}
	return ds
}

// joined starts the joinGrace.
func (ds *decisionSet) joined() {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	ds.joinedAt = time.Now()
	ds.informedAt = ds.joinedAt.Add(joinGrace)
}

// awaitBacklog puts off the checks until every queue of halves has been read to where it
// ended, if the driver can tell. A hand-over may be in one that is slow to start.
func (ds *decisionSet) awaitBacklog(ctx context.Context, halves *consume.Subscription) {
	reporter, tells := halves.Receiver().(driver.EndReporter)
	if !tells {
		return
	}
	ds.readingBacklog.Store(true)
	go func() {
		ctx, cancel := context.WithTimeout(ctx, reminderEvery) // a busy group may never get there
		defer cancel()
		for over := false; !over && backoff.Sleep(ctx, joinGrace/6) == nil; {
			reached, err := reporter.ReachedEnd(ctx)
			over = reached || errors.Is(err, driver.ErrUnsupported)
		}
		ds.mu.Lock()
		defer ds.mu.Unlock()
		ds.informedAt = time.Now().Add(joinGrace)
		ds.readingBacklog.Store(false)
	}()
}

// isBacklog reports whether a half has waited since before this member joined. A
// hand-over may be behind it in the queue, so nothing is checked while such halves
// keep coming, and each goes to the back.
func (ds *decisionSet) isBacklog(half *driver.Message) bool {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	if !ds.joinedAt.IsZero() && (!half.Timestamp.Before(ds.joinedAt.Truncate(time.Millisecond)) || half.DueAt.After(ds.joinedAt)) {
		return false
	}
	ds.informedAt = time.Now().Add(joinGrace)
	return true
}

// untilInformed is how long this member must still wait before it trusts that it has
// heard of every decision. While notices may be passing it by, that lasts until the next
// reminders, but a broker that stays away does not stop the checks for good.
func (ds *decisionSet) untilInformed() time.Duration {
	state := ds.inbox.State()
	ds.mu.Lock()
	defer ds.mu.Unlock()
	now := time.Now()
	if state != consume.Degraded {
		ds.degradedSince = time.Time{}
	} else if ds.degradedSince = cmp.Or(ds.degradedSince, now); now.Sub(ds.degradedSince) < longestDoubt {
		ds.doubtUntil = now.Add(reminderEvery + joinGrace)
	}
	if ds.informedAt.IsZero() || ds.readingBacklog.Load() {
		return joinGrace
	}
	return max(ds.informedAt.Sub(now), ds.doubtUntil.Sub(now))
}

// decide records a decision that this member has carried out.
func (ds *decisionSet) decide(key string, life time.Duration) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	ds.takeOnLocked(key, life)
}

func (ds *decisionSet) takeOnLocked(key string, life time.Duration) {
	ds.setLocked(key, decision{own: true, announced: ds.byKey[key].announced, expires: time.Now().Add(life)})
	ds.next.Decided = append(ds.next.Decided, key)
	wait.Notify(ds.wake)
}

func (ds *decisionSet) setLocked(key string, d decision) {
	ds.dropLocked(key)
	if ds.byKey[key] = d; d.own {
		ds.own++
	}
	if watcher := ds.watchers[key]; watcher != nil {
		close(watcher)
		delete(ds.watchers, key)
	}
}

func (ds *decisionSet) dropLocked(key string) {
	if ds.byKey[key].own {
		ds.own--
	}
	delete(ds.byKey, key)
}

// retire reports whether a half has been decided. If so, the caller finishes it.
func (ds *decisionSet) retire(id halfID) bool {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	d, decided := ds.byKey[id.key]
	if id.adopted {
		return decided
	}
	if ds.dropLocked(id.key); d.announced {
		ds.next.Retired = append(ds.next.Retired, id.key)
		wait.Notify(ds.wake)
	}
	return decided
}

// await is retire that waits for the decision, for as long as a handler should.
func (ds *decisionSet) await(a *consume.Attempt, id halfID, limit time.Duration) bool {
	key := id.key
	ds.mu.Lock()
	_, decided := ds.byKey[key]
	if decided || limit <= 0 {
		ds.mu.Unlock()
		return ds.retire(id)
	}
	watcher := ds.watchers[key]
	if watcher == nil {
		watcher = make(chan struct{})
		ds.watchers[key] = watcher
	}
	ds.mu.Unlock()

	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case <-watcher:
		ds.retire(id) // unless a second copy of the half has got there first
		return true
	case <-timer.C:
	case <-a.Draining():
	}
	ds.mu.Lock()
	delete(ds.watchers, key)
	ds.mu.Unlock()
	return ds.retire(id)
}

// resolved records what the checker decided about a half that is now finished.
func (ds *decisionSet) resolved(id halfID, verdict Verdict) {
	key := id.key
	ds.decide(key, adoptedLife)
	ds.retire(id)
	ds.mu.Lock()
	defer ds.mu.Unlock()
	if verdict == Commit {
		ds.next.Committed = append(ds.next.Committed, key)
	} else {
		ds.next.Aborted = append(ds.next.Aborted, key)
	}
	wait.Notify(ds.wake)
}

// receive takes in another member's notice.
func (ds *decisionSet) receive(n *notice) {
	ds.producer.learn(n.Committed, Commit)
	ds.producer.learn(n.Aborted, Rollback)

	ds.mu.Lock()
	defer ds.mu.Unlock()
	ds.heardAt[n.From] = time.Now()
	for _, keys := range [][]string{n.Retired, n.Committed, n.Aborted} {
		for _, key := range keys {
			ds.dropLocked(key)
		}
	}
	expires := time.Now().Add(3 * reminderEvery)
	for _, key := range n.Decided {
		if !ds.byKey[key].own {
			ds.setLocked(key, decision{announced: true, expires: expires})
		}
	}
	if n.Hello {
		ds.remindLocked()
	}
}

// remindLocked has this member's decisions announced again, and drops the expired ones.
func (ds *decisionSet) remindLocked() {
	now := time.Now()
	for key, d := range ds.byKey {
		if now.After(d.expires) {
			ds.dropLocked(key)
		} else if d.own && d.announced {
			ds.next.Decided = append(ds.next.Decided, key)
			wait.Notify(ds.wake)
		}
	}
}

// takeNotice leaves out the decisions whose halves were retired here meanwhile,
// which for a lone member is nearly all.
func (ds *decisionSet) takeNotice() notice {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	next, candidates := ds.next, ds.next.Decided
	ds.next, next.Decided = notice{}, nil
	for _, key := range candidates {
		if d, pending := ds.byKey[key]; pending {
			d.announced = true
			ds.byKey[key] = d
			next.Decided = append(next.Decided, key)
		}
	}
	return next
}

// linger waits, before this member leaves, for as long as its decisions keep
// being retired. That is less work for the others than taking them over.
func (ds *decisionSet) linger(ctx context.Context) {
	const poll, limit = 10 * time.Millisecond, 300 * time.Millisecond
	fewest, since := -1, time.Now()
	for ctx.Err() == nil && time.Since(since) < limit {
		ds.mu.Lock()
		own := ds.own
		ds.mu.Unlock()
		if own == 0 {
			return
		}
		if fewest < 0 || own < fewest {
			fewest, since = own, time.Now()
		}
		time.Sleep(poll)
	}
}
