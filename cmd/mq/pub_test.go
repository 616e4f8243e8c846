package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/mem"
)

func TestPubArgumentAndFile(t *testing.T) {
	s := memShell(t).group()
	id := s.run("pub", s.topic, "hello", "-k", "k", "--tag", "t", "-H", "a=1,b=2", "-H", "empty=").exits(exitOK).stdout
	m := s.take(1)[0]
	equal(t, "message", fmt.Sprintln(m.ID, m.Key, m.Tag, m.Headers, *m.Body), strings.TrimSpace(id)+" k t map[a:1,b=2 empty:] hello\n")

	s.run("pub", s.topic, "", "--id", "own", "--json").exits(exitOK, `{"id":"own"}`)
	equal(t, "empty body", bodies(s.take(1)), "")

	const binary = byteOrderMark + "\x00\xff\r\n"
	file := filepath.Join(t.TempDir(), "body")
	must(t, os.WriteFile(file, []byte(binary), 0o600))
	s.run("pub", s.topic, "--file", file).exits(exitOK)
	s.pipe(binary, "pub", s.topic, "--file", "-").exits(exitOK)
	equal(t, "base64 body", string(s.take(1)[0].BodyBase64), binary)
	equal(t, "raw body", s.run("sub", s.topic, "g", "-n", "1", "--raw").stdout, binary)

	s.runIn(t.Context(), process{stdin: endless{}}, "pub", s.topic, "--file", "-", "--url", s.fickleURL()).exits(exitRefused, "the limit")
}

func TestPubDelays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, start := memShell(t).group(), time.Now()
		s.run("pub", s.topic, "second", "--at", start.Add(40*time.Second).Format("2006-01-02 15:04:05Z07:00")).exits(exitOK)
		s.pipe("first", "pub", s.topic, "--delay", "20s").exits(exitOK)
		s.run("pub", s.topic, "in a week", "--delay", "7d").exits(exitOK)
		for i, want := range []string{"first", "second"} {
			equal(t, "body", bodies(s.take(1)), want)
			equal(t, "wait", time.Since(start).Truncate(time.Second), time.Duration(i+1)*20*time.Second)
		}
	})
}

func TestPubLinesHoweverSaved(t *testing.T) {
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String("é\r\n b \r\nc\r\n")
	must(t, err)
	for name, input := range map[string]string{
		"LF":              "é\n b \nc\n",
		"CRLF":            "é\r\n b \r\nc\r\n",
		"CR doubled":      "é\r\r\n b \r\r\nc\r\r\n",
		"BOM":             byteOrderMark + "é\n b \nc\n",
		"joined files":    byteOrderMark + "é\n" + byteOrderMark + " b \nc\n",
		"no last newline": "é\r\n b \r\nc",
		"blank lines":     "\né\n \t\r\n b \nc\n\n",
		"UTF-16":          utf16,
	} {
		t.Run(name, func(t *testing.T) {
			s := memShell(t).group()
			s.runIn(t.Context(), process{stdin: iotest.OneByteReader(strings.NewReader(input))}, "pub", s.topic).exits(exitOK, "Published 3 messages.")
			equal(t, "bodies", bodies(s.take(3)), "é| b |c")
		})
	}
}

// endless is a line that never ends.
type endless struct{}

func (endless) Read(p []byte) (int, error) { return copy(p, strings.Repeat("x", len(p))), nil }

func TestPubStopsAtABadLine(t *testing.T) {
	limit := newShell(t, memShell(t).fickleURL()).client.Capabilities().MaxMessageSize
	for name, c := range map[string]struct{ line, cause string }{
		"oversized":             {"k=" + strings.Repeat("x", limit+100), "more than"},
		"oversized with its ID": {"k=" + strings.Repeat("x", limit-10), "the limit"},
		"no key":                {"x", `no "="`},
		"bad key":               {"\xff=x", "UTF-8"},
		"NUL":                   {"k=\x00", "NUL"},
		"CR":                    {"k=x\rk=y", "carriage return"},
	} {
		t.Run(name, func(t *testing.T) {
			s, input := memShell(t).group(), "k=1\n\nk=2=2\n"+c.line+"\nk=3\n"
			s.url = s.fickleURL()
			s.pipe(input, "pub", s.topic, "--key-separator", "=", "--json").exits(exitRefused, "line 4: ", c.cause,
				"Published: lines 1-3.", "Not published: line 4 and all after it", `{"published":2,"next_line":4}`)
			s.pipe(input, "pub", s.topic, "--key-separator", "=", "--from-line", "5").exits(exitOK, "Published 1 message.")
			equal(t, "bodies", bodies(s.take(3)), "1|2=2|3")
			equal(t, "left", s.stats().Ready, 0)
		})
	}
	s := memShell(t)
	s.runIn(t.Context(), process{stdin: endless{}}, "pub", s.topic, "--url", s.fickleURL()).exits(exitRefused, "line 1: ", "Published: no line.")
}

func TestPubInterruptedSendsNoPartOfALine(t *testing.T) {
	s := memShell(t).group()
	stdin, typing := io.Pipe()
	defer func() { must(t, typing.Close()) }()
	interrupt, wait := s.start(process{stdin: stdin}, "pub", s.topic)
	for i, text := range []string{"1\n", "2\nhalf a li"} {
		_, err := io.WriteString(typing, text)
		must(t, err)
		eventually(t, "the line", func() bool { return s.stats().Ready == int64(i+1) })
	}
	interrupt()
	wait().exits(exitInterrupted, "interrupted", "Published: lines 1-2.", "--from-line 3")
	equal(t, "published", s.stats().Ready, 2)
}

// fickleConn is the in-memory broker as a network might show it. It takes only small
// messages, fails the bodies "deny", "reject" and "lose",
// and takes as long over a body such as "5s" as that says.
type fickleConn struct{ driver.Conn }

var registerFickle = disguiseMem("fickle", func(conn driver.Conn) driver.Conn { return fickleConn{conn} })

// disguiseMem returns a function that registers the in-memory broker under another scheme.
func disguiseMem(scheme string, wrap func(driver.Conn) driver.Conn) (register func()) {
	return sync.OnceFunc(func() { driver.Register(scheme, disguised{mem.Driver, wrap}) })
}

type disguised struct {
	driver.Driver
	wrap func(driver.Conn) driver.Conn
}

func (d disguised) Open(ctx context.Context, cfg driver.Config) (driver.Conn, error) {
	conn, err := d.Driver.Open(ctx, cfg)
	return d.wrap(conn), err
}

func (c fickleConn) Capabilities() driver.Capabilities {
	caps := c.Conn.Capabilities()
	caps.MaxSize, caps.Local = 128<<10, false
	return caps
}

func (c fickleConn) Publish(ctx context.Context, batch []*driver.Outgoing) {
	time.Sleep(time.Millisecond) // in a synctest bubble: until the sender can go no further
	for i := range batch {
		if slow, err := time.ParseDuration(string(batch[i].Body)); err == nil {
			_ = backoff.Sleep(ctx, slow)
		}
		failures := map[string]error{"deny": mq.ErrDenied, "reject": mq.ErrRejected, "lose": mq.ErrUnconfirmed}
		if batch[i].Err = failures[string(batch[i].Body)]; batch[i].Err == nil {
			c.Conn.Publish(ctx, batch[i:i+1])
		}
	}
}

func (s *shell) fickleURL() string {
	registerFickle()
	return strings.Replace(s.url, "mem", "fickle", 1)
}

func TestPubKeepsTheOrderOfEachKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const lines, keys = 200, 10
		s := memShell(t).group()
		var input strings.Builder
		for i := range lines {
			fmt.Fprintf(&input, "k%d\t%03d\n", i%keys, i)
		}
		start := time.Now()
		s.pipe(input.String(), "pub", s.topic, "--key-separator", `\t`, "--url", s.fickleURL()).exits(exitOK)
		if roundTrips := time.Since(start) / time.Millisecond; roundTrips >= lines/keys {
			t.Errorf("%d round trips, for %d lines of each key", roundTrips, lines/keys)
		}
		last := map[string]string{}
		for _, m := range s.take(lines) {
			if *m.Body <= last[m.Key] {
				t.Fatalf("key %s: %s came after %s", m.Key, *m.Body, last[m.Key])
			}
			last[m.Key] = *m.Body
		}
		equal(t, "keys", len(last), keys)
	})
}

func TestPubAccountsForEveryLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := memShell(t).group()
		s.pipe("a\ndeny\ndeny\nb\nreject\nc\n", "pub", s.topic, "--url", s.fickleURL()).exits(exitRefused,
			"Published: line 1, line 4, line 6.", "Perhaps published: line 5.", "Not published: lines 2-3.")
		equal(t, "published", s.stats().Ready, 3)

		// The second line comes while the first is on its way, and must not take its place.
		stdin, typing := io.Pipe()
		_, wait := s.start(process{stdin: stdin}, "pub", s.topic, "--key", "k", "--json", "--url", s.fickleURL())
		for _, line := range []string{"deny\n", "b\n"} {
			_, err := io.WriteString(typing, line)
			must(t, err)
			synctest.Wait()
		}
		must(t, typing.Close())
		wait().exits(exitDenied, `{"published":0,"failed_lines":[{"first":1,"last":2}]}`)
		equal(t, "published", s.stats().Ready, 3)

		s.pipe("deny\nlose\n", "pub", s.topic, "--url", s.fickleURL()).exits(exitUnconfirmed, "Perhaps published: line 2.")
		s.run("pub", s.topic, "lose", "--url", s.fickleURL()).exits(exitUnconfirmed, "add --id ")
	})
}

func TestInterruptWaitsOneGraceForConfirms(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		interrupted := func(s *shell, args ...string) result {
			interrupt, wait := s.start(process{}, args...)
			time.Sleep(time.Second)
			interrupt()
			since := time.Now()
			r := wait()
			if waited := time.Since(since); waited > grace+time.Second {
				t.Errorf("%s waited %v", args[0], waited)
			}
			return r
		}
		s := memShell(t).group()
		interrupted(s, "pub", s.topic, "9s", "--url", s.fickleURL()).exits(exitOK)
		interrupted(s, "move", s.topic, "g", "--to", memShell(t).fickleURL()).exits(exitInterrupted, "Moved 1 message.")
		equal(t, "left", s.stats(), mq.GroupStats{Group: "g"})

		interrupted(s, "pub", s.topic, "1h", "--url", s.fickleURL()).exits(exitUnconfirmed, "add --id ")
		s.group(mq.Message{Body: []byte("1h")})
		interrupted(s, "move", s.topic, "g", "--to", memShell(t).fickleURL()).exits(exitInterrupted, "Moved 0 messages.")
	})
}
