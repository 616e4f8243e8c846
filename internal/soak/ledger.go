package main

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq"
)

// ledger is the account of every message, by number.
type ledger struct {
	seed uint64

	mu                      sync.Mutex
	entries                 []entry
	faults                  faults
	confirmed               int
	lastConfirm, lastFinish int64
}

type entry struct {
	started        int64
	finishes       []int64 // in order
	notBefore      int64   // when its retry may come
	result         string  // of its publish, or none if the producer died in it
	early, damaged bool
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
	case eventUncertain, eventRefused, eventWithheld:
		e.result = event
	case eventRequeued:
		e.notBefore = min(cmp.Or(e.notBefore, at), at)
	case eventFinished:
		e.finishes, l.lastFinish = append(e.finishes, at), max(l.lastFinish, at)
		slices.Sort(e.finishes)
	case eventEarly:
		e.early = true
	case eventDamaged:
		e.damaged = true
	}
}

func (l *ledger) fault(f fault) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.faults = append(l.faults, f)
}

func (l *ledger) confirmedSoFar() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.confirmed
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
	latestRepeat                                                time.Duration // after the fault that excuses it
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
		// Only what has to arrive counts as confirmed.
		confirmed, arrived, timed := e.result == eventConfirmed && must, len(e.finishes) > 0, isTimed(l.seed, number)
		t.confirmed += count(confirmed)
		t.calm += count(confirmed && arrived && !slices.ContainsFunc(l.faults, func(f fault) bool { return f.touches(e.started, e.finishes[0], timed) }))
		t.uncertain += count(e.result == eventUncertain || e.result == "" && e.started != 0)
		t.refused += count(e.result == eventRefused)
		t.duplicated += count(len(e.finishes) > 1)
		note(&t.lost, number, must && !arrived)
		note(&t.early, number, e.early || arrived && e.finishes[0] < e.notBefore)
		note(&t.wrong, number, e.damaged || mustNot && arrived)
		for i := 1; i < len(e.finishes); i++ {
			after, excused := l.faults.excuse(e.started, e.finishes[i-1], e.finishes[i], timed)
			if !excused {
				t.unexcused = append(t.unexcused, number)
				break
			}
			t.latestRepeat = max(t.latestRepeat, after)
		}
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
	var finishes []string
	for _, at := range e.finishes {
		finishes = append(finishes, clock(at))
	}
	return fmt.Sprintf("%d (%v, delay %v): started %s, %s, finished at %v", number, kind, delay, clock(e.started), e.result, finishes)
}
