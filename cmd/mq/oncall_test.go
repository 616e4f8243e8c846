package main

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

// answer runs a command on a terminal at which someone types reply.
func (s *shell) answer(reply string, args ...string) result {
	return s.runIn(s.t.Context(), process{stdin: strings.NewReader(reply), stdinIsTerminal: true}, args...)
}

func ordersShell(t *testing.T) *shell {
	s := memShell(t)
	s.topic = "orders"
	return s
}

func TestTopicsAndStats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := ordersShell(t)
		s.run("topics").exits(exitOK, "No topics")
		s.run("stats").exits(exitOK, "No topics")
		s.group(mq.Message{}).deadLetter(1, "no")
		s.group(mq.Message{}, mq.Message{}, mq.Message{Delay: time.Hour}).run("pub", "audit", "x").exits(exitOK)
		time.Sleep(90 * time.Second)

		equal(t, "topics", s.run("topics").stdout, "audit\norders\n")
		equal(t, "overview", s.run("stats").exits(exitOK).stdout, ""+
			"TOPIC   GROUP        READY  IN FLIGHT  DELAYED  DEAD LETTERS  MEMBERS  OLDEST\n"+
			"audit   (no groups)  -      -          -        -             -        -\n"+
			"orders  g            2      0          1        1             0        1m30s\n")
		const line = `{"topic":"orders","group":"g","ready":2,"in_flight":0,"delayed":1,"dead_letters":1,"members":0,"oldest_age_ms":90000}` + "\n"
		equal(t, "JSON", s.run("stats", "--json").stdout, line)
		equal(t, "JSON of a group", s.run("stats", "orders", "g", "--json").stdout, line)
	})
}

func TestAnUnknownNameSuggestsTheNearest(t *testing.T) {
	s := ordersShell(t).group()
	for _, command := range []string{
		"stats %s", "stats -w %s", "peek %s", "sub %s", "purge -y %s", "delete group -y %s", "dlq list %s",
		"dlq summary %s", "dlq redrive %s", "dlq discard %s", "dlq discard -y %s", "dlq edit --id a --body b %s", "move %s --to-group new -y", "move %s --to mem://other",
	} {
		s.run(strings.Fields(fmt.Sprintf(command, "orders gg"))...).exits(exitNotFound, `did you mean "g"`)
		s.run(strings.Fields(fmt.Sprintf(command, "odrers g"))...).exits(exitNotFound, `did you mean "orders"`)
	}
	s.run("delete", "topic", "odrers", "-y").exits(exitNotFound, `did you mean "orders"`)
	equal(t, "what exists", s.run("topics").stdout+fmt.Sprint(len(decode[statsJSON](s.run("stats", "--json")))), "orders\n1")
	s.run("sub", "odrers", "--idle", "1ms").exits(exitOK, `did you mean "orders"`)
}

func TestSubCreatesAGroupOnlyIfTold(t *testing.T) {
	s := memShell(t).group()
	s.run("sub", s.topic, "h", "--idle", "1ms").exits(exitNotFound, "--create")
	s.run("sub", s.topic, "h", "--idle", "1ms", "--url", s.fickleURL()).exits(exitUnsupported, "cannot tell", "--create")
	s.run("stats", s.topic, "h").exits(exitNotFound)
	s.run("sub", s.topic, "h", "--idle", "1ms", "--create").exits(exitOK)
	s.run("stats", s.topic, "h").exits(exitOK)
}

// readyOnlyConn is the in-memory broker with no figure but Ready.
type readyOnlyConn struct {
	driver.Conn
	driver.Inspector
}

var registerReadyOnly = disguiseMem("readyonly", func(conn driver.Conn) driver.Conn { return readyOnlyConn{conn, conn.(driver.Inspector)} })

func (c readyOnlyConn) Stats(ctx context.Context, group driver.Address) (driver.Stats, error) {
	stats, err := c.Inspector.Stats(ctx, group)
	return driver.Stats{Ready: stats.Ready, InFlight: -1, Delayed: -1, Members: -1}, err
}

func TestAnUnknownFigureIsNoZero(t *testing.T) {
	registerReadyOnly()
	s := ordersShell(t).group(mq.Message{})
	s.url = strings.Replace(s.url, "mem", "readyonly", 1)
	equal(t, "row", strings.Join(strings.Fields(strings.Split(s.run("stats", "orders").stdout, "\n")[1]), " "), "orders g 1 - - 0 - -")
	s.run("stats", "orders", "--json").exits(exitOK, `"delayed":null,"dead_letters":0,"members":null,"oldest_age_ms":null`)
	s.run("stats").exits(exitUnsupported, "mq stats TOPIC GROUP")
	s.run("delete", "group", "orders", "g").exits(exitStopped, "an unknown number of delayed messages", "does not tell whether members")
}

func TestWatchShowsRates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memShell(t).group()
		interrupt, wait := s.start(process{stdoutIsTerminal: true}, "stats", "--watch")
		interruptJSON, waitJSON := s.start(process{}, "stats", s.topic, "g", "--watch", "--json")
		time.Sleep(time.Second)
		s.group(numbered(10)...)
		time.Sleep(2 * time.Second)
		must(t, s.client.DeleteGroup(t.Context(), s.topic, "g"))
		time.Sleep(2 * time.Second)
		interrupt()
		interruptJSON()
		equal(t, "frames", strings.Count(wait().exits(exitOK, "READY/S", "+5.0").stdout, clearScreen), 3)
		lines := decode[statsJSON](waitJSON().exits(exitOK, "no group"))
		equal(t, "rates", fmt.Sprint(len(lines), lines[0].ReadyRate, *lines[1].ReadyRate), "2 <nil> 5")
	})
}

func TestPeekLeavesMessagesAsTheyWere(t *testing.T) {
	s := memShell(t).group()
	s.run("peek", s.topic, "g").exits(exitOK, "No message")
	s.group(numbered(20)...).run("peek", s.topic, "g").exits(exitOK, "ATTEMPT", "m0", "m9")
	equal(t, "peeked", bodies(decode[messageJSON](s.run("peek", s.topic, "g", "-n", "3", "--json"))), "0|1|2")
	for _, m := range s.take(20) {
		equal(t, "attempts", m.Attempts, 1)
	}
}

func TestRemovalsAskFirst(t *testing.T) {
	for _, c := range []struct {
		command, loss, done string
		statsAfter          int
	}{
		{"purge orders g", "3 ready messages", "Purged 3 messages.", exitOK},
		{"delete group orders g", "3 ready messages, 0 delayed messages and 1 dead letter", "Deleted group g", exitNotFound},
		{"delete topic orders", "  g, with 3 ready messages", "Deleted topic orders", exitNotFound},
		{"move orders g --to-group new --create", "3 ready messages", "Moved 3 messages.", exitOK},
	} {
		for _, agree := range []string{"--yes", " Y\r\n"} {
			synctest.Test(t, func(t *testing.T) {
				s, args := ordersShell(t).group(mq.Message{}), strings.Fields(c.command)
				s.deadLetter(1, "no")
				member, err := s.client.Subscribe(t.Context(), s.topic, "g", mq.HandlerFunc(func(context.Context, *mq.Delivery) error { return nil }))
				must(t, err)
				member.Pause()
				synctest.Wait()
				s.group(numbered(3)...).run(append(args, "--yes")...).exits(exitStopped, "1 connected member")
				must(t, member.Shutdown(t.Context()))

				s.pipe("y\n", args...).exits(exitStopped, c.loss, "--yes")
				for _, reply := range []string{"", "\n", "n\n", "yes please\n"} {
					s.answer(reply, args...).exits(exitStopped, c.loss, "[y/N]")
				}
				silent, typist := io.Pipe()
				interrupt, wait := s.start(process{stdin: silent, stdinIsTerminal: true}, args...)
				synctest.Wait()
				interrupt()
				wait().exits(exitInterrupted)
				must(t, typist.Close())
				equal(t, "before", s.stats(), mq.GroupStats{Group: "g", Ready: 3, DeadLetters: 1})

				if agree == "--yes" {
					s.run(append(args, agree)...).exits(exitOK, c.loss, c.done)
				} else {
					s.answer(agree, args...).exits(exitOK, c.done)
				}
				if s.run("stats", "orders", "g").exits(c.statsAfter); c.statsAfter == exitOK {
					equal(t, "after", s.stats(), mq.GroupStats{Group: "g", DeadLetters: 1})
				}
			})
		}
	}
}

func TestMoveToAnotherGroup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := ordersShell(t).group(numbered(2)...)
		must(t, s.client.EnsureGroup(t.Context(), s.topic, "invoicing"))
		s.run("move", "orders", "g", "--to-group", "invoicng", "-y").exits(exitNotFound, `did you mean "invoicing"`, "--create")
		s.run("move", "orders", "g", "--to-group", "invoicing", "-y").exits(exitOK, "Moved 2", "mq delete group orders g")
		s.run("stats", "orders", "invoicing", "--json").exits(exitOK, `"ready":2,`)
	})
}

func TestRenameAsksBeforeItLeavesTheBroker(t *testing.T) {
	s, other := memShell(t).group(numbered(2)...), memShell(t)
	s.env = map[string]string{"MQ_TO_URL": other.url}
	s.run("move", s.topic, "g", "--to-group", "h").exits(exitStopped, "MQ_TO_URL", other.url)
	equal(t, "ready", s.stats().Ready, 2)
	s.run("move", s.topic, "g", "--to-group", "h", "-y").exits(exitOK, "Moved 2")
	other.run("stats", s.topic, "h", "--json").exits(exitOK, `"ready":2,`)
}

func TestProvisionSumsUpTheLadder(t *testing.T) {
	var plan []mq.Resource
	for _, r := range [][2]string{
		{"queue", "orders:g"},
		{"exchange", "mq/delay1"},
		{"queue", "mq/delay1/due/orders/g"},
		{"binding", "mq/delay1/due -> mq/delay1/due/orders/g"},
		{"queue", "mq/delay1/2s"},
		{"binding", "mq/delay1 -> mq/delay1/2s"},
		{"queue", "mq/delay1/2m"},
		{"grant", "shop"},
	} {
		plan = append(plan, mq.Resource{Kind: r[0], Name: r[1]})
	}
	ladder := mq.Resource{Kind: "ladder", Name: "mq/delay1", Detail: "1 binding, 1 exchange, 2 queues for delays and retries; --all lists them"}
	equal(t, "plan", fmt.Sprint(sumUpLadder(plan)), fmt.Sprint([]mq.Resource{plan[0], plan[2], plan[3], ladder, plan[7]}))
}
