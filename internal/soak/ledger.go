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
	confirmed, repeats      int
	hangs                   int // times that the hung message's handler began
	lastConfirm, lastFinish int64
}

type entry struct {
	started   int64
	finishes  []int64 // in order
	notBefore int64   // when its retry may come
	result    string  // of its publish, or none if the producer died in it
	key       int32   // 0 unless order covers it

	early, damaged, deadLettered bool
	broadcast                    bool // a broadcast subscriber saw it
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
		l.repeats += count(len(e.finishes) > 1)
	case eventKeyed:
		e.key = int32(at)
	case eventHanging:
		l.hangs++
	case eventBroadcast:
		e.broadcast = true
	case eventDeadLettered:
		e.deadLettered = true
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

func (l *ledger) repeatsSoFar() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.repeats
}

// quietFor returns how long nothing has been confirmed or finished, and how long
// no broker's timer has had a reason for that.
func (l *ledger) quietFor() (quiet, unexplained time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	last := max(l.lastConfirm, l.lastFinish)
	return time.Duration(now() - last), time.Duration(now() - max(last, l.faults.heldUntil()))
}

// tally is the ledger added up. Its lists hold the numbers of messages.
type tally struct {
	confirmed, calm, uncertain, refused, rolledBack int
	ordered, broadcast, hangs                       int

	lost, early, overtaken, wrong, deadLettered, unexcused []int

	duplicated, duplicatedTimed int
	latestRepeat                time.Duration // after the fault that excuses it
	err                         error
}

func (l *ledger) tally(db *database) (t tally) {
	l.mu.Lock()
	defer l.mu.Unlock()
	t.hangs, t.overtaken = l.hangs, l.overtakenLocked()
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
		t.duplicatedTimed += count(len(e.finishes) > 1 && timed)
		t.ordered += count(confirmed && e.key != 0)
		t.broadcast += count(e.broadcast)
		note(&t.lost, number, must && !arrived && !e.deadLettered)
		note(&t.deadLettered, number, e.deadLettered)
		note(&t.early, number, e.early || arrived && e.finishes[0] < e.notBefore)
		note(&t.wrong, number, e.damaged || mustNot && (arrived || e.broadcast))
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

// overtakenLocked lists the confirmed messages that were first finished after a
// later one of their key. Each key's messages are published by rising number.
func (l *ledger) overtakenLocked() (numbers []int) {
	earliestLater := map[int32]int64{}
	for number, e := range slices.Backward(l.entries) {
		if e.key == 0 || e.result != eventConfirmed || len(e.finishes) == 0 {
			continue
		}
		if later, found := earliestLater[e.key]; found && later < e.finishes[0] {
			numbers = append(numbers, number)
		} else {
			earliestLater[e.key] = e.finishes[0]
		}
	}
	slices.Reverse(numbers)
	return numbers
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
	return fmt.Sprintf("%d (%v, delay %v, key %d): started %s, %s, finished at %v", number, kind, delay, e.key, clock(e.started), e.result, finishes)
}
