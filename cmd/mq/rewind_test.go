package main

import (
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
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
