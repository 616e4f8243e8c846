package main

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
)

// A soak that passes proves something only if its ledger can fail.
func TestLedgerFindsEachWrong(t *testing.T) {
	db, err := openDatabase(filepath.Join(t.TempDir(), "outcomes"))
	if err != nil {
		t.Fatal(err)
	}
	l, number := &ledger{seed: 1}, -1
	const calm, stormy = int64(time.Minute), int64(time.Hour)
	l.fault(fault{from: stormy, to: stormy})
	message := func(want kind, at int64, events ...string) int {
		for number++; ; number++ {
			if kind, _ := traitsOf(l.seed, number); kind == want {
				break
			}
		}
		for _, event := range append(events, eventStarted) {
			l.record(event, number, at)
		}
		return number
	}
	decide := func(number int, outcome mq.TxState) int {
		if _, err := db.decide(number, outcome); err != nil {
			t.Fatal(err)
		}
		return number
	}

	message(plain, calm, eventConfirmed, eventFinished)
	message(plain, calm, eventUncertain)
	message(plain, stormy, eventConfirmed, eventFinished, eventFinished)
	decide(message(rolledBack, calm, eventConfirmed), mq.TxRollback)
	message(abandoned, calm, eventWithheld)
	lost := []int{message(plain, calm, eventConfirmed), decide(message(committed, calm), mq.TxCommit)}
	wrong := []int{message(plain, calm, eventRefused, eventFinished), decide(message(committed, calm, eventFinished), mq.TxRollback)}
	unexcused := []int{message(plain, calm, eventConfirmed, eventFinished, eventFinished)}
	early := []int{message(delayed, calm, eventEarly, eventFinished), message(retried, calm, eventFinished)}
	l.record(eventRequeued, early[1], calm+1)

	got := l.tally(db)
	if !slices.Equal(got.lost, lost) || !slices.Equal(got.wrong, wrong) || !slices.Equal(got.early, early) ||
		!slices.Equal(got.unexcused, unexcused) || got.duplicated != 2 || got.confirmed != 4 {
		t.Errorf("got %+v; want lost %v, wrong %v, early %v, unexcused %v and 4 confirmed", got, lost, wrong, early, unexcused)
	}
}

func TestWhichRepeatsAFaultExcuses(t *testing.T) {
	const s = int64(time.Second)
	all := faults{
		{from: 100 * s, to: 101 * s},
		{from: 120 * s, to: 150 * s, outage: true},
		{from: 500 * s, to: 510 * s, outage: true, timerLead: 15 * time.Second},
	}
	for name, c := range map[string]struct {
		started, finished, again int64
		timed, excused           bool
	}{
		"finished just before":                {94, 95, 102, false, true},
		"unfinished at it":                    {50, 103, 104, false, true},
		"started before it was noticed":       {107, 107, 108, false, true},
		"finished long before":                {50, 51, 102, false, false},
		"repeated before it":                  {96, 97, 98, false, false},
		"started long after":                  {200, 201, 202, false, false},
		"held up by a later outage":           {99, 100, 185, false, true},
		"repeated long after":                 {99, 100, 195, false, false},
		"timed, after the timer's checkpoint": {484, 486, 511, true, true},
		"timed, before it":                    {480, 484, 511, true, false},
		"not timed":                           {484, 486, 511, false, false},
		"timed, at another fault":             {84, 86, 102, true, false},
	} {
		if _, excused := all.excuse(c.started*s, c.finished*s, c.again*s, c.timed); excused != c.excused {
			t.Errorf("%s: excused is %v", name, excused)
		}
	}
}

func TestOneStuckWorkerIsNoticed(t *testing.T) {
	for stuck := range len(roles) + 1 {
		r := &run{ledger: &ledger{}}
		for i, role := range roles {
			event, at := eventFinished, time.Now().Add(time.Hour)
			if role == producerRole {
				event = eventConfirmed
			}
			if i == stuck {
				at = time.Now().Add(-time.Second)
			}
			p := &process{role: role}
			p.listen(strings.NewReader(fmt.Sprintln(event, i, at.UnixNano())), r.ledger)
			r.workers[i].Store(p)
		}
		if _, err := r.awaitProgress(t.Context(), 0); (err != nil) != (stuck < len(roles)) {
			t.Errorf("with worker %d of %d stuck: %v", stuck, len(roles), err)
		}
	}
}
