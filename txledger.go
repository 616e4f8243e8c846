package mq

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/mq/mq/driver"
)

const (
	// joinGrace is how long a new member waits to hear what has been decided,
	// before it asks the checker about anything.
	joinGrace = 1500 * time.Millisecond
	// decisionLife is how long a member answers for a decision whose half has not
	// turned up. That is several times the longest that a half waits in the broker.
	decisionLife = 10 * maxCheckPause
	// reminderEvery is how often it repeats such decisions. The others forget one
	// that they have not heard for three times as long.
	reminderEvery = 10 * time.Second
)

// ledger knows which transactions of a producer group have been decided while their
// halves are still about. The member that made a decision announces it until some
// member says that it has retired the half. One that leaves before then puts its
// decisions in the queue of halves, for another to answer for.
type ledger struct {
	producer *txProducer
	noticeboard

	mu         sync.Mutex
	decisions  map[string]decision
	own        int // decisions that this member answers for
	twins      map[string]twin
	watchers   map[string]chan struct{}
	news       notice // what the next notice will say
	joinedAt   time.Time
	informedAt time.Time
}

type decision struct {
	own       bool
	announced bool // other members know of it
	expires   time.Time
}

// twin is what is known of a half that may come a second time.
type twin struct {
	retired bool
	expires time.Time
}

func newLedger(t *txProducer) *ledger {
	l := &ledger{producer: t, decisions: map[string]decision{}, twins: map[string]twin{}, watchers: map[string]chan struct{}{}}
	l.noticeboard = noticeboard{member: NewID(), wake: make(chan struct{}, 1)}
	return l
}

// joined starts the joinGrace.
func (l *ledger) joined() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.joinedAt = time.Now()
	l.informedAt = l.joinedAt.Add(joinGrace)
}

// isBacklog reports whether a half has waited since before this member joined. A
// hand-over may be behind it in the queue, so nothing is checked while such halves
// keep coming, and each goes to the back.
func (l *ledger) isBacklog(half *driver.Message) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.joinedAt.IsZero() && (!half.Timestamp.Before(l.joinedAt.Truncate(time.Millisecond)) || half.DueAt.After(l.joinedAt)) {
		return false
	}
	l.informedAt = time.Now().Add(joinGrace)
	return true
}

func (l *ledger) untilInformed() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.informedAt.IsZero() {
		return joinGrace
	}
	return time.Until(l.informedAt)
}

// decide records a decision that this member has carried out.
func (l *ledger) decide(key string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.takeOn(key, decisionLife)
}

func (l *ledger) takeOn(key string, life time.Duration) {
	l.set(key, decision{own: true, announced: l.decisions[key].announced, expires: time.Now().Add(life)})
	l.news.Decided = append(l.news.Decided, key)
	nudge(l.wake)
}

func (l *ledger) set(key string, d decision) {
	l.drop(key)
	if l.decisions[key] = d; d.own {
		l.own++
	}
	if watcher := l.watchers[key]; watcher != nil {
		close(watcher)
		delete(l.watchers, key)
	}
}

func (l *ledger) drop(key string) {
	if l.decisions[key].own {
		l.own--
	}
	delete(l.decisions, key)
}

// retire reports whether key has been decided. If so, the caller finishes its half.
func (l *ledger) retire(key string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	d, decided := l.decisions[key]
	if l.drop(key); d.announced {
		l.news.Retired = append(l.news.Retired, key)
		nudge(l.wake)
	}
	if tw, expected := l.twins[key]; expected {
		decided = decided || tw.retired
		l.twins[key] = twin{decided, tw.expires}
	}
	return decided
}

// expectTwin has the retirement of key remembered, for as long as another copy of
// its half could wait in the broker.
func (l *ledger) expectTwin(key string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.twins[key] = twin{l.twins[key].retired, time.Now().Add(3 * maxCheckPause)}
}

// await is retire that waits for the decision, for as long as a handler should.
func (l *ledger) await(ctx context.Context, key string, patience time.Duration) bool {
	l.mu.Lock()
	_, decided := l.decisions[key]
	if decided || patience <= 0 {
		l.mu.Unlock()
		return l.retire(key)
	}
	watcher := l.watchers[key]
	if watcher == nil {
		watcher = make(chan struct{})
		l.watchers[key] = watcher
	}
	l.mu.Unlock()

	timer := time.NewTimer(patience)
	defer timer.Stop()
	select {
	case <-watcher:
		l.retire(key) // unless a second copy of the half has got there first
		return true
	case <-timer.C:
	case <-Draining(ctx):
	}
	l.mu.Lock()
	delete(l.watchers, key)
	l.mu.Unlock()
	return l.retire(key)
}

// resolved records what the checker decided about a half that is now finished.
func (l *ledger) resolved(key string, verdict TxState) {
	l.decide(key)
	l.retire(key)
	l.mu.Lock()
	defer l.mu.Unlock()
	if verdict == TxCommit {
		l.news.Committed = append(l.news.Committed, key)
	} else {
		l.news.Aborted = append(l.news.Aborted, key)
	}
	nudge(l.wake)
}

// hear takes in another member's notice.
func (l *ledger) hear(n *notice) {
	l.producer.learn(n.Committed, TxCommit)
	l.producer.learn(n.Aborted, TxRollback)

	l.mu.Lock()
	defer l.mu.Unlock()
	expires := time.Now().Add(3 * reminderEvery)
	for _, key := range n.Decided {
		if !l.decisions[key].own {
			l.set(key, decision{announced: true, expires: expires})
		}
	}
	for _, keys := range [][]string{n.Retired, n.Committed, n.Aborted} {
		for _, key := range keys {
			l.drop(key)
		}
	}
	if n.Hello {
		l.remind()
	}
}

// remind has this member's decisions announced again, and drops the expired ones.
func (l *ledger) remind() {
	now := time.Now()
	maps.DeleteFunc(l.twins, func(_ string, tw twin) bool { return now.After(tw.expires) })
	for key, d := range l.decisions {
		if now.After(d.expires) {
			l.drop(key)
		} else if d.own && d.announced {
			l.news.Decided = append(l.news.Decided, key)
			nudge(l.wake)
		}
	}
}

// takeNews leaves out the decisions whose halves were retired here meanwhile,
// which for a lone member is nearly all.
func (l *ledger) takeNews() notice {
	l.mu.Lock()
	defer l.mu.Unlock()
	news, candidates := l.news, l.news.Decided
	l.news, news.Decided = notice{}, nil
	for _, key := range candidates {
		if d, pending := l.decisions[key]; pending {
			d.announced = true
			l.decisions[key] = d
			news.Decided = append(news.Decided, key)
		}
	}
	return news
}

// linger waits, before this member leaves, for as long as its decisions keep
// being retired. That is less work for the others than taking them over.
func (l *ledger) linger(ctx context.Context) {
	const poll, patience = 10 * time.Millisecond, 300 * time.Millisecond
	fewest, since := -1, time.Now()
	for ctx.Err() == nil && time.Since(since) < patience {
		l.mu.Lock()
		own := l.own
		l.mu.Unlock()
		if own == 0 {
			return
		}
		if fewest < 0 || own < fewest {
			fewest, since = own, time.Now()
		}
		time.Sleep(poll)
	}
}
