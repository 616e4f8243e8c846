package mqtest

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
)

const (
	// childVariable holds a child process's orders.
	childVariable = "MQTEST_CHILD"

	// reportPrefix starts the lines that a child means its parent to read.
	reportPrefix = "mqtest: "
)

// orders tell a child what to do until it is killed.
type orders struct{ Role, URL, Topic string }

// role is a victim's part. What it reports survives it, like a database commit.
// It returns once it has set things going, or when ctx ends.
type role func(ctx context.Context, c *client, topic string, report func(event, id string)) error

// victim is a client that is going to be killed.
type victim struct {
	t *trial

	// kill returns when the victim is dead, and all its reports are in.
	kill func()

	mu      sync.Mutex
	reports map[string][]string // IDs by event
}

// spawn runs a role in a process of its own, if the broker can be reached from one.
func (t *trial) spawn(role, topic string) *victim {
	t.Helper()
	v := &victim{t: t, reports: map[string][]string{}}
	if t.InProcess {
		v.kill = sync.OnceFunc(v.runHere(roles[role], topic))
	} else {
		v.kill = sync.OnceFunc(v.runApart(orders{role, t.URL, topic}))
	}
	t.Cleanup(v.kill)
	return v
}

func (v *victim) runHere(play role, topic string) (kill func()) {
	c := v.t.openFaulty()
	ctx, cancel := context.WithCancel(v.t.ctx)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if err := play(ctx, c, topic, v.record); err != nil && ctx.Err() == nil {
			v.t.Errorf("the victim failed: %v", err)
		}
	}()
	return func() {
		cancel()
		c.vanish()
		<-ended
	}
}

func (v *victim) runApart(o orders) (kill func()) {
	t := v.t
	t.Helper()
	encoded, err := json.Marshal(o)
	t.must(err, "encoding the child's orders")
	self, err := os.Executable()
	t.must(err, "finding the test binary")

	cmd := exec.CommandContext(t.ctx, self, "-test.run=^"+strings.ReplaceAll(regexp.QuoteMeta(t.test), "/", "$/^")+"$")
	cmd.Env = append(os.Environ(), childVariable+"="+string(encoded))
	_, err = cmd.StdinPipe() // held open, so that the child can tell if its parent dies
	t.must(err, "making a pipe")
	output, err := cmd.StdoutPipe()
	t.must(err, "making a pipe")
	cmd.Stderr = cmd.Stdout
	t.must(cmd.Start(), "starting a child process")

	stray := make(chan string, 1)
	go func() { stray <- v.readReports(output) }()
	return func() {
		_ = cmd.Process.Kill()
		if text := <-stray; text != "" {
			t.Errorf("the child wrote outside its logger:\n%s", text)
		}
		if _ = cmd.Wait(); cmd.ProcessState.Success() {
			t.Error("the child ended before it was killed")
		}
	}
}

// readReports returns whatever else the child wrote once its role had begun.
func (v *victim) readReports(output io.Reader) string {
	var stray strings.Builder
	for lines := bufio.NewScanner(output); lines.Scan(); {
		report, isReport := strings.CutPrefix(lines.Text(), reportPrefix)
		event, id, _ := strings.Cut(report, " ")
		switch {
		case !isReport:
			fmt.Fprintln(&stray, lines.Text())
		case event == "begun":
			stray.Reset()
		default:
			v.record(event, id)
		}
	}
	return stray.String()
}

func (s *suite) runAsChild(test *testing.T, encoded string) {
	t := newTrial(test, s)
	var o orders
	t.must(json.Unmarshal([]byte(encoded), &o), "reading "+childVariable)
	s.URL = o.URL

	report := func(event, id string) { _, _ = fmt.Fprintln(os.Stdout, reportPrefix+event, id) }
	report("begun", "")
	s.learnFacts(test)
	t.must(roles[o.Role](t.ctx, t.openFaulty(), o.Topic, report), o.Role)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func (v *victim) record(event, id string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.reports[event] = append(v.reports[event], id)
}

// reported returns the IDs that the victim has reported under an event.
func (v *victim) reported(event string) []string {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.Clone(v.reports[event])
}

// killAfter kills the victim once it has reported an event n times.
func (v *victim) killAfter(n int, event string) {
	v.t.Helper()
	if !v.t.reaches(n, func() int { return len(v.reported(event)) }) {
		v.t.Fatalf("the victim reported %q %d times, want %d", event, len(v.reported(event)), n)
	}
	v.kill()
}
