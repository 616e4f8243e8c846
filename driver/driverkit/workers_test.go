package driverkit_test

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// fleet is servers that each answer Connect with an error, nil or silence.
type fleet struct {
	mu      sync.Mutex
	answers map[string]error
	serving map[string]bool
	outages map[string]bool
	changes chan []string
}

var errNoAnswer = errors.New("silence")

type fleetWorker struct {
	*fleet
	name string
}

func (w fleetWorker) Connect(ctx context.Context) error {
	w.mu.Lock()
	err := w.answers[w.name]
	w.mu.Unlock()
	if errors.Is(err, errNoAnswer) {
		return errors.Join(err, driverkit.Sleep(ctx, time.Minute))
	}
	return err
}

func (w fleetWorker) Serve(_ context.Context, quit <-chan struct{}) error {
	w.mark(w.serving, w.name, true)
	<-quit
	w.mark(w.serving, w.name, false)
	return nil
}

func (f *fleet) mark(set map[string]bool, name string, in bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if set[name] = in; !in {
		delete(set, name)
	}
}

func (f *fleet) expect(t *testing.T, serving, outages []string) {
	t.Helper()
	synctest.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	if s, o := slices.Sorted(maps.Keys(f.serving)), slices.Sorted(maps.Keys(f.outages)); !slices.Equal(s, serving) || !slices.Equal(o, outages) {
		t.Fatalf("serving %v with outages %v, want %v and %v", s, o, serving, outages)
	}
}

func newFleet(t *testing.T, answers map[string]error) (*fleet, *driverkit.Workers[string]) {
	f := &fleet{answers: answers, serving: map[string]bool{}, outages: map[string]bool{}, changes: make(chan []string)}
	tasks := driverkit.NewTasks(t.Context())
	t.Cleanup(tasks.Close)
	return f, &driverkit.Workers[string]{
		Config: &driver.Config{Logger: slog.New(slog.DiscardHandler)}, Tasks: tasks, Grace: time.Second,
		New:    func(name string) (driverkit.Worker, string) { return fleetWorker{f, name}, name },
		Outage: func(name string, cause error) { f.mark(f.outages, name, cause != nil) },
		Watch: func(ctx context.Context) (servers []string) {
			select {
			case servers = <-f.changes:
			case <-ctx.Done():
			}
			return servers
		},
	}
}

func TestWorkersFollowTheirServers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, workers := newFleet(t, map[string]error{"down": driver.ErrUnavailable, "silent": errNoAnswer})
		began := time.Now()
		if err := workers.Start(t.Context(), []string{"up", "down", "silent"}); err != nil || time.Since(began) != time.Second {
			t.Fatalf("Start returned %v after %v", err, time.Since(began))
		}
		f.expect(t, []string{"up"}, []string{"down", "silent"})

		f.mu.Lock()
		f.answers["down"] = nil
		f.mu.Unlock()
		f.changes <- []string{"down", "new"}
		time.Sleep(5 * time.Second)
		f.expect(t, []string{"down", "new"}, nil)

		if err := workers.Close(t.Context()); err != nil {
			t.Fatal(err)
		}
		f.expect(t, nil, nil)
	})
}

func TestOneDenialFailsTheStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, workers := newFleet(t, map[string]error{"strict": driver.ErrDenied})
		if err := workers.Start(t.Context(), []string{"up", "strict"}); !errors.Is(err, driver.ErrDenied) {
			t.Fatal(err)
		}
		f.expect(t, nil, nil)
	})
}

func TestAskAllGivesGraceAfterTheFirstAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		takes := []time.Duration{6 * time.Second, time.Hour, 5 * time.Second}
		answers, err := driverkit.AskAll(t.Context(), takes, 2*time.Second, func(ctx context.Context, d time.Duration) (time.Duration, error) {
			return d, driverkit.Sleep(ctx, d)
		})
		if !slices.Equal(answers, []time.Duration{takes[0], takes[2]}) || !errors.Is(err, context.Canceled) {
			t.Fatal(answers, err)
		}
	})
}
