package main

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
)

func TestSubCountCostsTheRestNothing(t *testing.T) {
	for _, flags := range [][]string{nil, {"--ordered"}} {
		s := memShell(t).group(numbered(200)...)
		seen := map[string]bool{}
		for _, n := range []int{1, 3, 100, 96} {
			for _, m := range s.take(n, flags...) {
				equal(t, "attempts", m.Attempts, 1)
				seen[m.ID] = true
			}
			equal(t, "left", s.stats(), mq.GroupStats{Group: "g", Ready: int64(200 - len(seen))})
		}
		equal(t, "distinct", len(seen), 200)
	}
}

func TestSubFollowsAGroupsModeAndFixesNone(t *testing.T) {
	for _, c := range []struct {
		flags       []string
		application mq.SubscribeOption
	}{{nil, mq.WithOrdering()}, {[]string{"--ordered"}, mq.WithConcurrency(1)}} {
		s := memShell(t).group(numbered(1)...)
		s.take(1, c.flags...)
		sub, err := s.client.Subscribe(t.Context(), s.topic, "g", mq.HandlerFunc(func(context.Context, *mq.Delivery) error { return nil }), c.application)
		must(t, err)
		must(t, sub.Shutdown(t.Context()))
		s.group(numbered(1)...).take(1)
	}
}

func TestSubLosesNothingWhenItCannotWrite(t *testing.T) {
	for failure, code := range map[error]int{syscall.EPIPE: exitBrokenPipe, syscall.ENOSPC: exitFailure} {
		s, written := memShell(t).group(numbered(10)...), 0
		stdout := writerFunc(func(p []byte) (int, error) {
			if written++; written > 3 {
				return 0, failure
			}
			return len(p), nil
		})
		r := s.runIn(t.Context(), process{stdout: stdout}, "sub", s.topic, "g").exits(code)
		equal(t, "silent", r.stderr == "", code == exitBrokenPipe)
		for _, m := range s.take(7) {
			equal(t, "attempts", m.Attempts, 1)
		}
		equal(t, "left", s.stats(), mq.GroupStats{Group: "g"})
	}
}

func TestSubWithoutAGroupOnlyWatches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memShell(t).group(mq.Message{Tag: "a", Body: []byte("before")})
		interrupt, wait := s.start(process{}, "sub", s.topic, "--tag", "a")
		synctest.Wait()
		s.group(mq.Message{Tag: "a", Body: []byte("during")}, mq.Message{Tag: "b"})
		synctest.Wait()
		interrupt()
		equal(t, "stdout", wait().exits(exitOK).stdout, "during\n")

		groups, err := s.client.Stats(t.Context(), s.topic)
		must(t, err)
		equal(t, "groups", fmt.Sprint(groups), fmt.Sprint([]mq.GroupStats{{Group: "g", Ready: 3}}))
	})
}

func TestSubIdleLeavesOutASlowReader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, start := memShell(t).group(numbered(3)...), time.Now()
		var out strings.Builder
		stdout := writerFunc(func(p []byte) (int, error) {
			time.Sleep(5 * time.Second)
			return out.Write(p)
		})
		s.runIn(t.Context(), process{stdout: stdout}, "sub", s.topic, "g", "--idle", "1s").exits(exitOK)
		equal(t, "stdout", out.String(), "0\n1\n2\n")
		equal(t, "time", time.Since(start), 16*time.Second)
	})
}

func TestSubInterruptedShortOfItsCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memShell(t).group(numbered(1)...)
		interrupt, wait := s.start(process{}, "sub", s.topic, "g", "-n", "2")
		synctest.Wait()
		interrupt()
		equal(t, "stdout", wait().exits(exitInterrupted).stdout, "0\n")
	})
}

func TestSubBatchesForAQuickReaderAlone(t *testing.T) {
	const total, count = 6000, 5000
	for _, pause := range []time.Duration{0, 10 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			s := memShell(t).group(numbered(total)...)
			var out, want strings.Builder
			writes, held := 0, int64(0)
			stdout := writerFunc(func(p []byte) (int, error) {
				time.Sleep(pause + time.Microsecond) // until more messages wait
				writes, held = writes+1, max(held, s.stats().InFlight)
				return out.Write(p)
			})
			s.runIn(t.Context(), process{stdout: stdout}, "sub", s.topic, "g", "-n", fmt.Sprint(count)).exits(exitOK)
			for i := range count {
				fmt.Fprintln(&want, i)
			}
			equal(t, "in order", out.String() == want.String(), true)
			if pause == 0 && writes > singleWrites+100 || pause > 0 && (writes != count || held > 16) {
				t.Errorf("a reader that takes %v had %d writes, with %d messages in flight", pause, writes, held)
			}
			equal(t, "left", s.stats(), mq.GroupStats{Group: "g", Ready: total - count})
			for _, m := range s.take(total - count) {
				equal(t, "attempts", m.Attempts, 1)
			}
		})
	}
}
