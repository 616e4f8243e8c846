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

	wrong = append(wrong, decide(message(rolledBack, calm, eventBroadcast), mq.TxRollback))
	deadLettered := []int{message(plain, calm, eventConfirmed, eventDeadLettered)}

	got := l.tally(db)
	if !slices.Equal(got.lost, lost) || !slices.Equal(got.wrong, wrong) || !slices.Equal(got.early, early) ||
		!slices.Equal(got.unexcused, unexcused) || !slices.Equal(got.deadLettered, deadLettered) || got.duplicated != 2 || got.confirmed != 5 {
		t.Errorf("got %+v; want lost %v, wrong %v, early %v, unexcused %v, dead-lettered %v and 5 confirmed",
			got, lost, wrong, early, unexcused, deadLettered)
	}
}

func TestLedgerFindsWhatWasOvertaken(t *testing.T) {
	l := &ledger{}
	for number, m := range []struct {
		key      int64
		result   string
		finishes []int64
	}{
		{1, eventConfirmed, []int64{10, 50}}, // a repeat is not disorder
		{1, eventUncertain, []int64{60}},     // nor is one that was reported as failed
		{1, eventConfirmed, []int64{20, 51}},
		{2, eventConfirmed, []int64{5}},
		{1, eventConfirmed, []int64{41}},
		{1, eventConfirmed, []int64{42}},
		{1, eventConfirmed, []int64{30, 43}},
		{0, eventConfirmed, []int64{2}},
		{0, eventConfirmed, []int64{1}},
	} {
		l.record(eventKeyed, number, m.key)
		l.record(m.result, number, 0)
		for _, at := range m.finishes {
			l.record(eventFinished, number, at)
		}
	}
	if got := l.overtakenLocked(); !slices.Equal(got, []int{4, 5}) {
		t.Errorf("overtaken: %v; want 4 and 5", got)
	}
}

func TestThePoisonMustGoAlone(t *testing.T) {
	const innocent = poisonNumber + 1
	for name, c := range map[string]struct {
		deaths, unfinished int
		deadLettered       []int
		right              bool
	}{
		"alone":             {100, poisonNumber, []int{poisonNumber}, true},
		"too soon":          {20, poisonNumber, []int{poisonNumber}, false},
		"too late":          {200, poisonNumber, []int{poisonNumber}, false},
		"never":             {100, poisonNumber, nil, false},
		"with an innocent":  {100, innocent, []int{poisonNumber, innocent}, false},
		"an innocent stuck": {100, innocent, []int{poisonNumber}, false},
	} {
		var l poisonLedger
		for range c.deaths {
			l.record(eventDying, poisonNumber, 0)
		}
		for number := range innocents + 1 {
			if number != poisonNumber && number != c.unfinished {
				l.record(eventFinished, number, 0)
			}
		}
		for _, number := range c.deadLettered {
			l.record(eventDeadLettered, number, 0)
		}
		if _, err := l.judge(); (err == nil) != c.right {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestEverySeedStartsWithAnOutageAndDealsEveryShare(t *testing.T) {
	for name, column := range columns {
		for seed := range uint64(20) {
			schedule, _, err := plan{seed: seed, faults: 100}.schedule(name)
			if err != nil || schedule[0].name != "broker-restart" {
				t.Fatalf("%s, seed %d: %v, or the first fault is no restart", name, seed, err)
			}
			dealt := map[string]int{}
			for _, kind := range schedule {
				dealt[kind.name]++
			}
			for _, kind := range faultKinds {
				if dealt[kind.name] != kind.share[column] {
					t.Errorf("%s, seed %d: %d of %s, want %d", name, seed, dealt[kind.name], kind.name, kind.share[column])
				}
			}
		}
	}
}

func TestWhichRepeatsAFaultExcuses(t *testing.T) {
	const s = int64(time.Second)
	all := faults{
		{from: 100 * s, to: 101 * s},
		{from: 120 * s, to: 150 * s, outage: true},
		{from: 500 * s, to: 510 * s, outage: true, timerLead: 15 * time.Second},
		{from: 1000 * s, to: 1010 * s, outage: true, timerLag: deadLetterRetry},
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
		"timed, in a rung at a restart":       {999, 1001, 1370, true, true},
		"timed, past the rung's retry":        {999, 1001, 1440, true, false},
		"timed, in a rung after it":           {1020, 1021, 1370, true, false},
		"in no rung at a restart":             {999, 1001, 1370, false, false},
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
			p.listen(strings.NewReader(fmt.Sprintln(event, i, at.UnixNano())), r.ledger.record)
			r.workers[i].Store(p)
		}
		if _, err := r.awaitProgress(t.Context(), 0); (err != nil) != (stuck < len(roles)) {
			t.Errorf("with worker %d of %d stuck: %v", stuck, len(roles), err)
		}
	}
}
