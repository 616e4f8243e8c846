package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
)

// shell runs commands in this process, with MQ_URL set to a broker on which it
// also has a client and a topic of its own.
type shell struct {
	t          *testing.T
	url, topic string
	client     *mq.Client
	env        map[string]string // besides MQ_URL
}

func memShell(t *testing.T) *shell { return newShell(t, "mem://"+mq.NewID()) }

func newShell(t *testing.T, url string) *shell {
	t.Helper()
	client, err := mq.Open(t.Context(), url, mq.WithLogger(slog.New(slog.DiscardHandler)))
	must(t, err)
	t.Cleanup(func() { must(t, client.Close()) })
	return &shell{t: t, url: url, topic: "cli-" + mq.NewID()[:12], client: client}
}

type result struct {
	t              *testing.T
	code           int
	stdout, stderr string
}

func (s *shell) run(args ...string) result { return s.runIn(s.t.Context(), process{}, args...) }

func (s *shell) pipe(input string, args ...string) result {
	return s.runIn(s.t.Context(), process{stdin: strings.NewReader(input)}, args...)
}

// runIn fills in what p leaves out.
func (s *shell) runIn(ctx context.Context, p process, args ...string) result {
	var stdout, stderr transcript
	p.args, p.stderr = args, &stderr
	p.getenv = func(name string) string { return cmp.Or(s.env[name], map[string]string{"MQ_URL": s.url}[name]) }
	if p.stdin == nil {
		p.stdin = strings.NewReader("")
	}
	if p.stdout == nil {
		p.stdout = &stdout
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	code := run(ctx, p)
	return result{s.t, code, stdout.String(), stderr.String()}
}

// start runs a command until it ends or is interrupted.
func (s *shell) start(p process, args ...string) (interrupt func(), wait func() result) {
	ctx, interrupt := context.WithCancel(s.t.Context())
	ended := make(chan result, 1)
	go func() { ended <- s.runIn(ctx, p, args...) }()
	return interrupt, func() result { return <-ended }
}

// exits checks the code, and that each of the texts was printed.
func (r result) exits(code int, texts ...string) result {
	r.t.Helper()
	if r.code != code {
		r.t.Fatalf("exit code %d, want %d\nstdout: %.500s\nstderr: %s", r.code, code, r.stdout, r.stderr)
	}
	for _, text := range texts {
		if !strings.Contains(r.stdout+r.stderr, text) {
			r.t.Fatalf("output lacks %q\nstdout: %.500s\nstderr: %s", text, r.stdout, r.stderr)
		}
	}
	return r
}

func decode[T any](r result) (all []T) {
	r.t.Helper()
	for line := range strings.Lines(r.stdout) {
		var value T
		must(r.t, json.Unmarshal([]byte(line), &value))
		all = append(all, value)
	}
	return all
}

// group creates the group "g", and publishes to it.
func (s *shell) group(msgs ...mq.Message) *shell {
	s.t.Helper()
	must(s.t, s.client.EnsureGroup(s.t.Context(), s.topic, "g"))
	_, err := s.client.PublishBatch(s.t.Context(), s.topic, msgs)
	must(s.t, err)
	return s
}

// take consumes n messages of the group "g".
func (s *shell) take(n int, flags ...string) []messageJSON {
	s.t.Helper()
	got := decode[messageJSON](s.run(append([]string{"sub", s.topic, "g", "--create", "--json", "-n", fmt.Sprint(n)}, flags...)...).exits(exitOK))
	equal(s.t, "messages", len(got), n)
	return got
}

// deadLetter dead-letters the next n messages of the group "g".
func (s *shell) deadLetter(n int, reason string) {
	s.t.Helper()
	var rejected transcript
	sub, err := s.client.Subscribe(s.t.Context(), s.topic, "g", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
		_, _ = io.WriteString(&rejected, ".")
		return mq.Permanent(errors.New(reason))
	}))
	must(s.t, err)
	eventually(s.t, "dead letters", func() bool { return len(rejected.String()) >= n })
	must(s.t, sub.Shutdown(s.t.Context()))
}

// stats leaves out the age.
func (s *shell) stats() mq.GroupStats {
	s.t.Helper()
	stats, err := s.client.Stats(s.t.Context(), s.topic, "g")
	must(s.t, err)
	stats[0].OldestAge = 0
	return stats[0]
}

func numbered(n int) []mq.Message {
	msgs := make([]mq.Message, n)
	for i := range msgs {
		msgs[i] = mq.Message{ID: fmt.Sprint("m", i), Body: fmt.Append(nil, i)}
	}
	return msgs
}

func bodies(msgs []messageJSON) string {
	var all []string
	for _, m := range msgs {
		all = append(all, *m.Body)
	}
	return strings.Join(all, "|")
}

// transcript is output that a test may read while it is written.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (w *transcript) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.Write(p)
}

func (w *transcript) String() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.String()
}

type writerFunc func(p []byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %#v, want %#v", what, got, want)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}
