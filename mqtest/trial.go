package mqtest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
)

// patience is how long a check waits for something that must happen. It is no
// measure of speed, and only a failing check ever waits that long.
var patience = 30 * time.Second

const (
	// slack is how late a call may return after its context has ended. It is
	// below the default write timeout, which must not be what ends the call.
	slack = 5 * time.Second

	// moment is the deadline of a call that is meant to run out of time.
	moment = 300 * time.Millisecond

	// longestCheck bounds the calls of a check that hangs.
	longestCheck = 5 * time.Minute
)

// Two groups. Every check uses the same names, on topics of its own.
const billing, audit = "billing", "audit"

var errDeclined = errors.New("card declined")

// trial is one running check.
type trial struct {
	*testing.T
	*suite
	ctx context.Context
}

func newTrial(t *testing.T, s *suite) *trial {
	ctx, cancel := context.WithTimeout(t.Context(), longestCheck)
	t.Cleanup(cancel)
	return &trial{t, s, ctx}
}

// uniqueName returns a name that every broker takes unchanged.
func uniqueName() string { return "mqtest-" + strings.ToLower(rand.Text()[:12]) }

// scaled returns n, or a tenth of it under -short.
func scaled(n int) int {
	if testing.Short() {
		return n / 10
	}
	return n
}

// numbered returns n messages whose IDs and bodies are prefix-0 and so on.
func numbered(prefix string, n int) []mq.Message {
	msgs := make([]mq.Message, n)
	for i := range msgs {
		msgs[i] = message(fmt.Sprintf("%s-%d", prefix, i))
	}
	return msgs
}

func keyed(key string, msgs []mq.Message) []mq.Message {
	for i := range msgs {
		msgs[i].Key = key
	}
	return msgs
}

func message(id string) mq.Message { return mq.Message{ID: id, Body: []byte(id)} }

func delayed(id string, delay time.Duration) mq.Message {
	return mq.Message{ID: id, Body: []byte(id), Delay: delay}
}

func retryAfter(delay time.Duration) mq.SubscribeOption {
	return mq.WithRetryDelay(func(int) time.Duration { return delay })
}

func (t *trial) must(err error, what string) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", what, err)
	}
}

func (t *trial) wantError(err, want error, what string) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got error %v, want %v", what, err, want)
	}
}

// until waits for a condition.
func (t *trial) until(what string, holds func() bool) {
	t.Helper()
	if !t.reaches(1, func() int {
		if holds() {
			return 1
		}
		return 0
	}) {
		t.Fatalf("gave up waiting until %s", what)
	}
}

// reaches waits for count to reach n, for as long as it keeps rising.
func (t *trial) reaches(n int, count func() int) bool {
	best, rose := 0, time.Now()
	for {
		switch now := count(); {
		case now >= n:
			return true
		case now > best:
			best, rose = now, time.Now()
		case time.Since(rose) > patience+t.takeover():
			return false
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// next waits for a value from ch, or for its close.
func next[V any](t *trial, ch <-chan V, what string) V {
	t.Helper()
	select {
	case v := <-ch:
		return v
	case <-time.After(patience + t.takeover()):
		t.Fatalf("gave up waiting for %s", what)
		panic("unreachable")
	}
}

// start runs call beside the check, which does not end before it.
func (t *trial) start(call func() error) <-chan error {
	result, done := make(chan error, 1), make(chan struct{})
	go func() {
		defer close(done)
		result <- call()
	}()
	t.Cleanup(func() { next(t, done, "a call to return after its context ended") })
	return result
}

// briefly gives call a moment, and fails the check unless it returns on time.
func (t *trial) briefly(what string, call func(context.Context) error) error {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.ctx, moment)
	defer cancel()
	began := time.Now()
	err := next(t, t.start(func() error { return call(ctx) }), what+" to return")
	if took := time.Since(began); took > moment+slack {
		t.Errorf("%s took %v with a deadline of %v", what, took, moment)
	}
	return err
}

// hold keeps a handler busy until release is closed, which may be never.
func (t *trial) hold(ctx context.Context, release <-chan struct{}) error {
	select {
	case <-release:
		return nil
	case <-t.ctx.Done():
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// notBefore is the one timing check that has no tolerance.
func (t *trial) notBefore(a arrival, due time.Time) {
	t.Helper()
	if a.at.Before(due) {
		t.Errorf("%s arrived %v early", a.ID, due.Sub(a.at))
	}
}
