package main

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq"
)

// A message is near a fault if the two meet between its publish and its last
// delivery. The fault counts from faultLead before it, since RocketMQ saves its
// offsets only every 5 s, until faultTail after it, by when a silent one is noticed.
const (
	faultLead = 6 * time.Second
	faultTail = 7 * time.Second
)

// ledger is the account of every message, by number.
type ledger struct {
	seed uint64

	mu                      sync.Mutex
	entries                 []entry
	faults                  []period
	confirmed               int
	lastConfirm, lastFinish int64
}

type period struct{ from, to int64 }

type entry struct {
	started, finished int64 // the first of each
	lastFinished      int64
	notBefore         int64 // when its retry may come
	finishes          int
	result            string // of its publish, or none if the producer died in it
	early, damaged    bool
}

func (l *ledger) record(event string, number int, at int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if missing := number + 1 - len(l.entries); missing > 0 {
		l.entries = append(l.entries, make([]entry, missing)...)
	}
	e := &l.entries[number]
	switch event {
	case eventStarted:
		e.started = at
	case eventConfirmed:
		e.result, l.lastConfirm = eventConfirmed, max(l.lastConfirm, at)
		l.confirmed++
	case eventUncertain:
		e.result = eventUncertain
	case eventRefused:
		e.result = eventRefused
	case eventRequeued:
		e.notBefore = min(cmp.Or(e.notBefore, at), at)
	case eventFinished:
		e.finished, l.lastFinish = min(cmp.Or(e.finished, at), at), max(l.lastFinish, at)
		e.lastFinished = max(e.lastFinished, at)
		e.finishes++
	case eventEarly:
		e.early = true
	case eventDamaged:
		e.damaged = true
	}
}

func (l *ledger) fault(from, to int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.faults = append(l.faults, period{from - int64(faultLead), to + int64(faultTail)})
}

func (l *ledger) confirmedSoFar() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.confirmed
}

func (l *ledger) flowedSince(t int64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return min(l.lastConfirm, l.lastFinish) > t
}

func (l *ledger) quietFor() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Duration(now() - max(l.lastConfirm, l.lastFinish))
}

// tally is the ledger added up. Its lists hold the numbers of messages.
type tally struct {
	confirmed, calm, uncertain, refused, rolledBack, duplicated int
	lost, early, wrong, unexcused                               []int
	err                                                         error
}

func (l *ledger) tally(db *database) (t tally) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for number, e := range l.entries {
		must, mustNot := e.result == eventConfirmed, e.result == eventRefused || e.started == 0
		if kind, _ := traitsOf(l.seed, number); kind.transactional() {
			// The local work decides, whatever the producer was told.
			outcome, err := db.outcome(number)
			must, mustNot, t.err = outcome == mq.TxCommit, outcome != mq.TxCommit, cmp.Or(t.err, err)
			t.rolledBack += count(outcome == mq.TxRollback)
		}
		calm := !slices.ContainsFunc(l.faults, func(f period) bool { return e.started <= f.to && f.from <= e.lastFinished })
		t.confirmed += count(e.result == eventConfirmed)
		t.calm += count(e.result == eventConfirmed && e.finishes > 0 && calm)
		t.uncertain += count(e.result == eventUncertain || e.result == "" && e.started != 0)
		t.refused += count(e.result == eventRefused)
		t.duplicated += count(e.finishes > 1)
		note(&t.lost, number, must && e.finishes == 0)
		note(&t.early, number, e.early || e.finishes > 0 && e.finished < e.notBefore)
		note(&t.wrong, number, e.damaged || mustNot && e.finishes > 0)
		note(&t.unexcused, number, e.finishes > 1 && calm)
	}
	return t
}

func count(yes bool) int {
	if yes {
		return 1
	}
	return 0
}

func note(list *[]int, number int, yes bool) {
	if yes {
		*list = append(*list, number)
	}
}

func (l *ledger) describe(number int) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	e := l.entries[number]
	kind, delay := traitsOf(l.seed, number)
	clock := func(t int64) string { return time.Unix(0, t).Format("15:04:05.000") }
	return fmt.Sprintf("%d (%v, delay %v): started %s, %s, finished %d times from %s to %s",
		number, kind, delay, clock(e.started), e.result, e.finishes, clock(e.finished), clock(e.lastFinished))
}
