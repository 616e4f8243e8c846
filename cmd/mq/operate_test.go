package main

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

func TestPing(t *testing.T) {
	s := memShell(t)
	s.run("ping").exits(exitOK, "mem 1", "Ordering             yes", "History              no")
	equal(t, "size", decode[pingJSON](s.run("ping", "--json"))[0].MaxMessageSize, s.client.Capabilities().MaxMessageSize)
}

func TestDeadLetters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memShell(t).group(numbered(4)...)
		s.run("dlq", "list", s.topic, "g").exits(exitOK, "No dead letters")
		reason, failedAt := strings.Repeat("é", 100), time.Now().UTC()
		s.deadLetter(4, reason)

		s.run("dlq", "list", s.topic, "g").exits(exitOK, "m0", "m3", " "+strings.Repeat("é", 48)+"…")
		listed := decode[messageJSON](s.run("dlq", "list", s.topic, "g", "--json", "-n", "2").exits(exitOK))
		equal(t, "listed", len(listed), 2)
		equal(t, "cause", *listed[0].DeadLetter, deadLetterJSON{Topic: s.topic, Group: "g", Error: reason, Attempts: 1, At: failedAt})
		equal(t, "after listing", s.stats().DeadLetters, 4)

		s.run("dlq", "redrive", s.topic, "g", "--id", "").exits(exitNotFound, "Redrove 0")
		s.run("dlq", "redrive", s.topic, "g", "--id", "m1", "--id", "m1").exits(exitOK, "Redrove 1 dead letter.")
		s.run("dlq", "redrive", s.topic, "g", "--id", "m1", "--id", "m2").exits(exitNotFound, "1 of 2 IDs")
		equal(t, "redriven", bodies(s.take(2)), "1|2")
		s.run("dlq", "redrive", s.topic, "g", "--json").exits(exitOK, `{"redriven":2}`)
		equal(t, "at the end", s.stats(), mq.GroupStats{Group: "g", Ready: 2})
	})
}

func TestParkedTransactions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memShell(t).group()
		var committed atomic.Bool
		producer, err := s.client.TxProducer(t.Context(), "shop", func(context.Context, *mq.Prepared) (mq.TxState, error) {
			if committed.Load() {
				return mq.TxCommit, nil
			}
			return mq.TxUnknown, nil
		}, mq.WithParkAfter(time.Minute))
		must(t, err)
		_, err = producer.Prepare(t.Context(), s.topic, mq.Message{ID: "order-1", Body: []byte("paid")})
		must(t, err)
		time.Sleep(time.Hour)

		s.run("dlq", "list", "--parked", "shop").exits(exitOK, "order-1", "paid")
		committed.Store(true)
		s.run("dlq", "redrive", "--parked", "shop").exits(exitOK, "Redrove 1 ")
		equal(t, "committed", bodies(s.take(1)), "paid")
	})
}

func TestMoveSaysWhatRemains(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		from, to := memShell(t).group(mq.Message{ID: "dead"}), memShell(t)
		to.topic = from.topic
		from.deadLetter(1, "no")
		from.group(mq.Message{ID: "now"}, mq.Message{ID: "later", Delay: 30 * time.Second})
		move := []string{"move", from.topic, "g", "--to", to.url}

		from.run(move...).exits(exitLeft, "Moved 1 message.", "1 delayed message", "--follow", "1 dead letter", "--dead-letters")
		equal(t, "moved", to.take(1)[0].ID, "now")
		from.run(append(move, "--dead-letters", "--json")...).exits(exitOK, `{"moved":1,`, `"delayed":1,"dead_letters":0,`)
		to.run("dlq", "list", to.topic, "g").exits(exitOK, "dead")

		interrupt, wait := from.start(process{}, append(move, "--follow")...)
		equal(t, "followed", to.take(1)[0].ID, "later")
		synctest.Wait()
		interrupt()
		equal(t, "notes", wait().exits(exitOK, "Moved 1 message.").stderr, "")
	})
}

func TestRedriveNamesAnAbsentIDBesideARepeatedOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memShell(t).group(mq.Message{ID: "a"}, mq.Message{ID: "a"})
		s.deadLetter(2, "no")
		s.run("dlq", "redrive", s.topic, "g", "--id", "a", "--id", "b").exits(exitNotFound, "Redrove 2", `["b"]`)
	})
}

func TestMoveOfDeadLettersRefusesAnUnknownGroup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		from, to := memShell(t).group(), memShell(t)
		from.run("move", from.topic, "h", "--dead-letters", "--to", to.url).exits(exitNotFound, `did you mean "g"`)
		from.run("move", from.topic, "g", "--dead-letters", "--to", to.url).exits(exitOK, "Moved 0")
	})
}

func TestMoveFailsWhileAMemberHoldsAMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		from, release := memShell(t).group(mq.Message{}), make(chan struct{})
		defer close(release)
		_, err := from.client.Subscribe(t.Context(), from.topic, "g", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
			<-release
			return nil
		}))
		must(t, err)
		from.run("move", from.topic, "g", "--to", memShell(t).url).exits(exitLeft, "1 unanswered message")
	})
}

func TestMoveFromASourceThatCannotCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		from, to := memShell(t).group(mq.Message{}), memShell(t)
		move := func(url string) result { return from.run("move", from.topic, "g", "--url", url, "--to", to.url) }
		move(from.fickleURL()).exits(exitOK, "Moved 1 message.", "--follow", "--dead-letters")
		move(from.fickleURL()).exits(exitOK, "Moved 0 messages.", "mistyped")

		registerStatsDown()
		move(strings.Replace(from.url, "mem", "statsdown", 1)).exits(exitUnavailable, "count what is left")
	})
}

// statsDownConn is the in-memory broker with counts that cannot be reached.
type statsDownConn struct{ driver.Conn }

var registerStatsDown = disguiseMem("statsdown", func(conn driver.Conn) driver.Conn { return statsDownConn{conn} })

func (statsDownConn) Groups(context.Context, string) ([]string, error) { return nil, mq.ErrUnavailable }

func (statsDownConn) Stats(context.Context, driver.Address) (driver.Stats, error) {
	return driver.Stats{}, mq.ErrUnavailable
}

func TestProvision(t *testing.T) {
	s := memShell(t)
	args := []string{"provision", "--publish", s.topic, "--subscribe", s.topic + "/g", "--producer-group", "shop"}
	s.run(args...).exits(exitOK, "KIND", mq.DeadLetterTopic(s.topic, "g"), mq.ParkedTopic("shop"), "Add --apply")
	s.run("stats", s.topic).exits(exitNotFound)

	created := decode[resourceJSON](s.run(append(args, "--apply", "--json")...).exits(exitOK))
	equal(t, "first", created[0], resourceJSON{"group", "g", "of topic " + s.topic})
	s.run("stats", s.topic, "--json").exits(exitOK, `"group":"g"`)
	s.run("provision", "--request", "ask", "--respond", "quote/r", "--ordered", "ledger/o").exits(exitOK, "of topic quote", "of topic ledger")
	s.run(append(args, "--user", "shop")...).exits(exitUnsupported, "grants")
}

func TestBenchCountsOnlyItsOwnMessages(t *testing.T) {
	s := memShell(t)
	s.topic = benchName
	s.group(mq.Message{}, mq.Message{Body: make([]byte, 100)})
	got := decode[benchJSON](s.run("bench", "-n", "500", "--json").exits(exitOK))[0]
	equal(t, "counts", fmt.Sprint(got.Messages, got.Duplicates), "500 0")
	s.run("stats", benchName, benchName, "--json").exits(exitOK, `"ready":0,"in_flight":0`)
	s.run("bench", "-n", "1").exits(exitOK, "MSG/S", "deliver")
}

func TestMeasure(t *testing.T) {
	var latencies []time.Duration
	for ms := 200; ms > 0; ms-- {
		latencies = append(latencies, time.Duration(ms)*time.Millisecond)
	}
	equal(t, "measurement", measure(latencies, 4*time.Second), measurement{PerSecond: 50, P50: 100, P99: 198, Max: 200})
}
