package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
)

// agedDeadLetters makes a and b three days old, and c and d one hour.
func agedDeadLetters(t *testing.T) *shell {
	s := ordersShell(t)
	for i, reason := range []string{"Timeout for order 10001", "no stock", "Timeout for order 20002", "status 500"} {
		if i == 2 {
			time.Sleep(71 * time.Hour)
		}
		id := string(rune('a' + i))
		s.group(mq.Message{ID: id, Body: []byte(id)}).deadLetter(1, reason)
	}
	time.Sleep(time.Hour)
	return s
}

func sortedBodies(msgs []messageJSON) string {
	slices.SortFunc(msgs, func(a, b messageJSON) int { return strings.Compare(a.ID, b.ID) })
	return bodies(msgs)
}

func (s *shell) dlq(command string) result {
	return s.run(append([]string{"dlq"}, append(strings.Fields(command), s.topic, "g")...)...)
}

func TestEveryCommandPicksTheSameDeadLetters(t *testing.T) {
	for flags, want := range map[string]string{
		"":                                "a|b|c|d",
		"--error TIMEOUT":                 "a|c",
		"--older-than 2d":                 "a|b",
		"--newer-than 90m":                "c|d",
		"--newer-than 2d23h":              "c|d",
		"--newer-than 1W":                 "a|b|c|d",
		"--id a --id d":                   "a|d",
		"--error timeout --newer-than 1d": "c",
		"--error stock -n 5":              "b",
	} {
		synctest.Test(t, func(t *testing.T) {
			s, n := agedDeadLetters(t), strings.Count(want, "|")+1
			for _, command := range []string{"list", "redrive --dry-run", "discard --dry-run"} {
				equal(t, command+" "+flags, sortedBodies(decode[messageJSON](s.dlq(command+" --json "+flags).exits(exitOK))), want)
			}
			s.dlq("discard "+flags).exits(exitStopped, "discards "+plural(n, "dead letter"), "--yes")
			equal(t, "untouched", s.stats(), mq.GroupStats{Group: "g", DeadLetters: 4})
			s.dlq("redrive "+flags).exits(exitOK, fmt.Sprint("Redrove ", n))
			equal(t, "redriven by "+flags, sortedBodies(s.take(n)), want)

			s = agedDeadLetters(t)
			s.dlq("discard --yes --json "+flags).exits(exitOK, fmt.Sprintf(`{"discarded":%d}`, n))
			equal(t, "left", s.stats(), mq.GroupStats{Group: "g", DeadLetters: int64(4 - n)})
			s.dlq("list "+strings.Replace(flags, "--id a --id d", "--error status", 1)).exits(exitOK, "No dead letters")
		})
	}
}

func TestSummaryGroupsErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := agedDeadLetters(t)
		kinds := decode[errorKind](s.dlq("summary --json").exits(exitOK))
		equal(t, "kinds", len(kinds), 3)
		equal(t, "commonest", fmt.Sprintln(kinds[0].Count, kinds[0].Error, kinds[0].Last.Sub(kinds[0].First).Round(time.Second)), "2 Timeout for order * 71h0m0s\n")
		s.dlq("summary").exits(exitOK, "no stock", "status 500")
		s.dlq("list --id d").exits(exitOK, formatTime(time.Now().Add(-time.Hour)))
	})
	kinds := errorKinds{}
	for i := range 3 * maxErrorKinds {
		kinds.add(&mq.DeadLetter{Error: strings.Repeat("x", i)})
	}
	equal(t, "kinds", len(kinds), maxErrorKinds+1)
	equal(t, "the rest", *kinds[otherErrors], errorKind{Error: otherErrors, Count: 2 * maxErrorKinds})
}

func TestAnErrorCanBeCopiedFromTheSummary(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := agedDeadLetters(t)
		s.group(mq.Message{ID: "e", Body: []byte("e")}).deadLetter(1, "two\nlines"+strings.Repeat(" and more", 30))
		rows := strings.Split(s.dlq("summary").exits(exitOK).stdout, "\n")
		for i, want := range []string{"a|c", "b", "d", "e"} {
			shown := rows[i+1][strings.Index(rows[0], "ERROR"):]
			equal(t, shown, sortedBodies(decode[messageJSON](s.run("dlq", "list", s.topic, "g", "--json", "--error", shown))), want)
		}
	})
}

func TestRepairKeepsToItsCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memShell(t).group(numbered(2500)...)
		s.deadLetter(2500, "no")
		equal(t, "pages", strings.Count(s.dlq("list").exits(exitOK).stdout, "DEAD-LETTERED"), 3)
		s.dlq("redrive -n 300").exits(exitOK, "Redrove 300 ")
		s.dlq("discard -n 200 -y").exits(exitOK, "Discarded 200 ")
		equal(t, "left", s.stats().DeadLetters, 2000)
	})
}

// This runs in real time, as the library's calls queue on a mutex while one waits.
func TestRedriveKeepsToItsRate(t *testing.T) {
	t.Parallel()
	s := memShell(t).group(numbered(200)...)
	s.deadLetter(200, "no")
	began := time.Now()
	s.dlq("redrive --rate 50 -n 51").exits(exitOK, "Redrove 51 ")
	if took := time.Since(began); took < time.Second {
		t.Errorf("it took %v, want a second or more", took)
	}

	interrupt, wait := s.start(process{}, "dlq", "redrive", s.topic, "g", "--rate", "1")
	eventually(t, "one more", func() bool { return s.stats().Ready > 51 })
	interrupt()
	wait().exits(exitInterrupted, "Redrove ")
	left := s.stats()
	equal(t, "messages", left.Ready+left.DeadLetters, 200)
	equal(t, "most are left", left.DeadLetters > 100, true)
}

func TestDiscardTakesOnlyWhatWasAgreed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := agedDeadLetters(t)
		keyboard, typist := io.Pipe()
		_, wait := s.start(process{stdin: keyboard, stdinIsTerminal: true}, "dlq", "discard", s.topic, "g")
		time.Sleep(10 * time.Second)
		s.dlq("redrive --id a").exits(exitOK)
		s.deadLetter(1, "again")
		_, err := io.WriteString(typist, "y\n")
		must(t, err)
		must(t, typist.Close())
		wait().exits(exitOK, "discards 4 ", "Discarded 3 ")
		s.dlq("list").exits(exitOK, "again")
	})
}

func TestEditReturnsOneToItsGroupAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		msg := mq.Message{ID: "a", Key: "k", Headers: map[string]string{"keep": "1", "drop": "2"}, Body: []byte("bad")}
		s := memShell(t).group(msg, msg)
		s.deadLetter(2, "no")
		must(t, s.client.EnsureGroup(t.Context(), s.topic, "other"))

		s.dlq("edit --id b --body x").exits(exitNotFound, `["b"]`)
		s.dlq("edit --id a --remove-header dorp").exits(exitUsage, "no header")
		s.dlq("edit --id a -H mq-a=1").exits(exitUsage, "library's own")
		s.pipe("good\n", "dlq", "edit", s.topic, "g", "--id", "a", "-f", "-", "-H", "by=ann", "--remove-header", "drop").exits(exitOK, "Redrove 1 ")
		got := s.take(1)[0]
		equal(t, "edited", fmt.Sprintln(got.ID, got.Key, got.Headers, *got.Body), "a k map[by:ann keep:1] good\n\n")
		equal(t, "left", s.stats(), mq.GroupStats{Group: "g", DeadLetters: 1})
		s.run("stats", s.topic, "other", "--json").exits(exitOK, `"ready":0,`)
	})
}
