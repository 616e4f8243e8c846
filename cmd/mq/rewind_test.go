package main

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

func TestRewind(t *testing.T) {
	testbroker.Each(t, func(t *testing.T, url string) {
		s := newShell(t, url).group(mq.Message{Body: []byte("old")})
		if !s.client.Capabilities().History {
			s.run("rewind", s.topic, "g", "--by", "1h", "-y").exits(exitUnsupported)
			return
		}
		time.Sleep(50 * time.Millisecond)
		moment := strings.Replace(time.Now().Format(time.RFC3339Nano), "T", " ", 1)
		time.Sleep(50 * time.Millisecond)
		s.group(mq.Message{Body: []byte("new")}).take(2)

		s.run("rewind", s.topic, "g", "--to", moment).exits(exitStopped, "--yes")
		s.run("rewind", s.topic, "g", "--to", moment, "-y").exits(exitOK)
		equal(t, "since the moment", s.run("sub", s.topic, "g", "-n", "1").exits(exitOK).stdout, "new\n")
		s.run("rewind", s.topic, "g", "--by", "1d", "-y").exits(exitOK)
		s.take(2)
	})
}

func TestRewindNeedsOneClearTime(t *testing.T) {
	s := memShell(t).group()
	s.run("rewind", s.topic, "g").exits(exitUsage)
	s.run("rewind", s.topic, "g", "--by", "1h", "--to", "2030-01-31T09:00:00Z").exits(exitUsage)
	s.run("rewind", s.topic, "g", "--to", "2030-01-31 09:00").exits(exitUsage, "zone")
}

func TestRewindRefusesBeforeItAsks(t *testing.T) {
	s := memShell(t).group()
	for _, when := range []string{"--by=1h", "--to=2020-01-31T09:00:00Z"} {
		s.run("rewind", s.topic, "g", when).exits(exitUnsupported, "no history")
	}
	s.run("rewind", s.topic, "g", "--to=2999-01-31T09:00:00Z").exits(exitUsage, "future")
}

// historyConn is the in-memory broker with a history that only notes where a group is put.
type historyConn struct {
	driver.Conn
	driver.Inspector
	driver.Historian
}

var (
	soughtTimes     = make(chan time.Time, 1)
	registerHistory = disguiseMem("history", func(conn driver.Conn) driver.Conn {
		return historyConn{Conn: conn, Inspector: conn.(driver.Inspector)}
	})
)

func (historyConn) Seek(ctx context.Context, _ driver.Address, to time.Time) error {
	soughtTimes <- to
	return ctx.Err()
}

func TestRewindGoesToTheTimeGiven(t *testing.T) {
	registerHistory()
	synctest.Test(t, func(t *testing.T) {
		s := memShell(t).group()
		s.url = strings.Replace(s.url, "mem", "history", 1)
		want := time.Now().Add(-36 * time.Hour)
		for _, when := range []string{"--by=1d12h", "--to=" + want.Format("2006-01-02 15:04:05-07:00")} {
			s.run("rewind", s.topic, "g", when).exits(exitStopped, formatTime(want))
			s.run("rewind", s.topic, "g", when, "-y").exits(exitOK)
			equal(t, when, (<-soughtTimes).UTC(), want.UTC())
		}
	})
}
