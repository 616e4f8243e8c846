package main

import (
	"path/filepath"
	"slices"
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
	l.fault(stormy, stormy)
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
	lost := []int{message(plain, calm, eventConfirmed), decide(message(committed, calm), mq.TxCommit)}
	wrong := []int{message(plain, calm, eventRefused, eventFinished), decide(message(committed, calm, eventFinished), mq.TxRollback)}
	unexcused := []int{message(plain, calm, eventConfirmed, eventFinished, eventFinished)}
	early := []int{message(delayed, calm, eventEarly, eventFinished), message(retried, calm, eventFinished)}
	l.record(eventRequeued, early[1], calm+1)

	got := l.tally(db)
	if !slices.Equal(got.lost, lost) || !slices.Equal(got.wrong, wrong) || !slices.Equal(got.early, early) ||
		!slices.Equal(got.unexcused, unexcused) || got.duplicated != 2 {
		t.Errorf("got %+v; want lost %v, wrong %v, early %v, unexcused %v", got, lost, wrong, early, unexcused)
	}
}
