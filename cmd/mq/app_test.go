package main

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq"
)

func TestWrongCommandLines(t *testing.T) {
	s := memShell(t)
	for line, want := range map[string]string{
		"pbu":                                  "Did you mean",
		"pub":                                  "Usage: mq pub TOPIC",
		"pub a/b x":                            "names are made of",
		"pub t x --file f":                     "not both",
		"pub t x --lines f":                    "for lines",
		"pub t --id 1":                         "single message",
		"pub t --lines no-such-file":           "no-such-file",
		"pub t x -H a":                         "NAME=VALUE",
		"pub t x -H a=1 -H a=2":                "twice",
		"pub t x -H mq-a=1":                    "library's own",
		"pub t x --delay -1s":                  "negative",
		"pub t x --delay 9000h":                "1 year",
		"pub t x --at 2030-01-31T09:00":        "a zone",
		"pub t x --at=":                        "empty",
		"pub t -":                              "--file -",
		"pub t --key-separator=":               "empty",
		"dlq edit t g --id a --body=":          "empty",
		"dlq discard t g -y --older-than 6M":   "months",
		"sub t g -n 0":                         "1 or more",
		"sub t g --tag a":                      "discard",
		"sub t --ordered":                      "need a GROUP",
		"sub t --raw --json":                   "excludes",
		"ping --url=":                          "--url is empty",
		"ping --url localhost":                 "scheme",
		"dlq":                                  "list, summary, redrive",
		"delete t":                             "unknown command",
		"delete group t":                       "2 arg",
		"peek t g -n 1001":                     "1 to 1000",
		"stats --interval 5s":                  "for --watch",
		"dlq discard t g -y -n 0":              "1 or more",
		"dlq discard t g -y --error=":          "empty",
		"dlq discard t g -y --older-than 7":    "with its unit",
		"dlq discard t g -y --older-than 0s":   "positive",
		"dlq redrive t g --rate -1":            "1 or more",
		"dlq edit t g --id a":                  "at least one",
		"move t g --to-group g":                "the same",
		"move t g --to-group h --dead-letters": "redrive them",
		"dlq lst":                              "unknown command",
		"dlq list t":                           "2 arg",
		"dlq list t g --parked p":              "not both",
		"dlq redrive --parked a/b":             "names are made of",
		"move t g":                             "no destination",
		"move t g --to " + s.url:               "the same",
		"bench --topic orders":                 "must start with",
		"bench --size 1":                       "24 or more",
		"provision":                            "at least one",
		"provision --subscribe t:billing":      "TOPIC/GROUP",
	} {
		t.Run(line, func(t *testing.T) {
			r := s.run(strings.Fields(line)...)
			r.t = t
			equal(t, "stdout", r.exits(exitUsage, want).stdout, "")
		})
	}
	s.url = ""
	s.run("ping").exits(exitUsage, "no broker")
}

func TestPasswordIsNeverShown(t *testing.T) {
	// A server that hangs up on every client.
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer func() { must(t, listener.Close()) }()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
	host := listener.Addr().String()

	s := memShell(t)
	mem := s.url
	for _, url := range []string{
		"amqp://user:hunter2@" + host,
		`amqp://user:"a hunter2\@` + host,
		"amqp://user:hunter2/x@" + host,
		"user:hunter2@" + host,
		"rocketmq://" + host + "?security_token=hunter2",
	} {
		s.url = url
		for _, args := range [][]string{
			{},
			{"--help"},
			{"move", "--help", "--url", url, "--to", url},
			{"ping"},
			{url},
			{"help", url},
			{"ping", url},
			{"ping", "-url=" + url},
			{"sub", "t", "--count", url},
			{"pub", "t", "--url", mem, "--file", url},
			{"provision", "--subscribe", url, "--url", mem},
			{"stats", url, "--url", mem},
			{"move", "t", "g", "--url", mem, "--to", url},
		} {
			if r := s.run(args...); strings.Contains(r.stdout+r.stderr, "hunter2") {
				t.Errorf("%q shows the password:\n%s%s", args, r.stdout, r.stderr)
			}
		}
	}
	s.run("ping", "--url", "amqp://user:hunter2@"+host).exits(exitUnavailable, host)
}

func TestMessagesCannotSteerTheTerminal(t *testing.T) {
	const controls = "\x1b\a\r\b\x7f\u009b\u202e\u2028"
	const text = "a\x1b]0;title\a\r\b\x7f\u009b2J\u202e\u2028\nb"
	msg := mq.Message{ID: text, Key: text, Tag: text, Headers: map[string]string{text: text}, Body: []byte(text)}
	s := memShell(t).group(msg, msg, msg, mq.Message{Key: text, Body: []byte("\x9b\xff")}, msg)

	plain := s.run("sub", s.topic, "g", "-n", "1").exits(exitOK)
	equal(t, "line", plain.stdout, `a\x1b]0;title\a\r\b\x7f\u009b2J\u202e\u2028\nb`+"\n")
	long := s.run("sub", s.topic, "g", "-n", "1", "--long").exits(exitOK, "attempt=1", "key=")
	lossless := s.run("sub", s.topic, "g", "-n", "1", "--json").exits(exitOK)
	m := decode[messageJSON](lossless)[0]
	equal(t, "fields", [...]string{m.ID, m.Key, m.Tag, m.Headers[text], *m.Body}, [...]string{text, text, text, text, text})
	equal(t, "bytes", s.run("sub", s.topic, "g", "-n", "1").stdout, `\x9b\xff`+"\n")
	peeked := s.run("peek", s.topic, "g").exits(exitOK, "title")
	s.deadLetter(1, text)

	for _, r := range []result{
		long, lossless, peeked,
		s.run("dlq", "summary", s.topic, "g").exits(exitOK, "title"),
		s.run("dlq", "list", s.topic, "g").exits(exitOK, "title"),
		s.run("dlq", "list", s.topic, "g", "--json").exits(exitOK, "title"),
		s.run("pub", s.topic, "x", "--id", text).exits(exitOK, "title"),
		s.run("pub", s.topic, "--file", text).exits(exitUsage, "title"),
	} {
		if strings.ContainsAny(r.stdout+r.stderr, controls) {
			t.Errorf("a control character in %q", r.stdout+r.stderr)
		}
	}
	s.runIn(t.Context(), process{stdoutIsTerminal: true}, "sub", s.topic, "g", "--raw").exits(exitUsage, "terminal")
}

func TestProgressShowsOnATerminalAlone(t *testing.T) {
	for terminal, want := range map[bool]string{
		false: "note\n",
		true:  eraseLine + "busy (0s)" + eraseLine + "note\n" + eraseLine + "busy (1s)" + eraseLine,
	} {
		synctest.Test(t, func(t *testing.T) {
			var out transcript
			c := &console{out: &out, terminal: terminal}
			stop := c.progress(func() string { return "busy" })
			time.Sleep(300 * time.Millisecond)
			c.say("note")
			time.Sleep(300 * time.Millisecond)
			stop()
			equal(t, "stderr", out.String(), want)
		})
	}
}

func TestCompletion(t *testing.T) {
	s := memShell(t)
	for _, shell := range []string{"bash", "zsh", "fish", "powershell"} {
		s.run("completion", shell).exits(exitOK, "__complete")
	}
	s.run("__complete", "dlq", "re").exits(exitOK, "redrive")
	s.run("__complete", "move", "--fo").exits(exitOK, "--follow")
}

func TestManualListsTheExitCodes(t *testing.T) {
	manual, err := os.ReadFile("../../docs/cli.md")
	must(t, err)
	for _, line := range strings.Split(exitCodeHelp, "\n")[1:] {
		code, meaning, _ := strings.Cut(strings.TrimSpace(line), "  ")
		if row := fmt.Sprintf("| %s | %s |", code, meaning); !strings.Contains(string(manual), row) {
			t.Errorf("docs/cli.md lacks %q", row)
		}
	}
}
