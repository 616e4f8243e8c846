package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"github.com/mq/mq/bench/internal/report"
	"github.com/mq/mq/bench/internal/work"
	"github.com/mq/mq/internal/testbroker"
)

// childTimeout ends a contender that hangs.
const childTimeout = 5 * time.Minute

type session struct {
	*options
	machine string
	failed  []string
}

// measureAll runs one server at a time, so that an idle one takes no processor.
func measureAll(ctx context.Context, o *options, rows []row) (err error) {
	s := &session{options: o}
	if s.machine, err = describeMachine(); err != nil {
		return err
	}
	if o.profiles != "" {
		if err := os.MkdirAll(o.profiles, 0o755); err != nil {
			return err
		}
	}
	began := time.Now()
	for len(rows) > 0 {
		on := rows[0].server
		here := slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return r.server != on })
		rows = slices.DeleteFunc(rows, func(r row) bool { return r.server == on })
		if err := testbroker.Run(ctx, func(t testbroker.T) error { return s.measureOn(t, on, here) }); err != nil {
			return err
		}
	}
	log.Printf("\ntook %v", time.Since(began).Round(time.Second))
	if len(s.failed) > 0 {
		return fmt.Errorf("these failed:\n%s", strings.Join(s.failed, "\n"))
	}
	return nil
}

func (s *session) measureOn(t testbroker.T, on server, rows []row) error {
	ctx := t.Context()
	var at site
	if url := s.urls[on]; url != nil && *url != "" {
		at = given(*url)
	} else {
		at = on.start(t)
	}
	broker, err := at.describe(ctx)
	if err != nil {
		return err
	}
	if err := s.warmUp(ctx, at, rows[0]); err != nil {
		return fmt.Errorf("warm up %s: %w", on, err)
	}
	for _, r := range rows {
		if at.endpoints[r.route].URL == "" || r.spec.Pending > 0 && !at.private {
			log.Printf("\nskipped %s, which needs a broker of its own", r.Name)
			continue
		}
		began := time.Now()
		result := report.Result{Date: time.Now().UTC().Format(time.DateOnly), Machine: s.machine, Broker: broker, Entries: s.measureRow(ctx, at, r)}
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := r.Print(os.Stdout, result, time.Since(began)); err != nil {
			return err
		}
		if s.saves() {
			if err := report.Save(s.results, r.Name, result); err != nil {
				return err
			}
		}
	}
	return nil
}

// warmUp has mq and a peer publish and consume, until the broker's code is compiled.
func (s *session) warmUp(ctx context.Context, at site, first row) error {
	b := first.broker
	rows, entrants := []row{b.publishing("", "")}, []entrant{ours, b.plain}
	switch {
	case first.server == txRocketServer:
		rows, entrants = []row{first}, entrants[:1] // the stock client does not confirm its commits
	case b.isRocket:
		rows = append(rows, b.consuming("", "").with(shorter(2)))
	}
	for until := time.Now().Add(scaled(b.warmUp, min(s.scale, 1))); at.private && time.Now().Before(until); {
		for _, e := range entrants {
			for _, r := range rows {
				if _, err := runChild(ctx, s.specOf(at, r, e)); err != nil {
					return fmt.Errorf("%s: %w", e.name, err)
				}
			}
		}
	}
	return nil
}

// measureRow interleaves the contenders, and lets another go first in each round.
func (s *session) measureRow(ctx context.Context, at site, r row) []report.Entry {
	entrants := append([]entrant{r.subject}, slices.DeleteFunc(slices.Clone(r.rivals), func(e entrant) bool {
		return !s.contenders.MatchString(e.name)
	})...)
	addedLatency.Store(int64(cmp.Or(r.latency, usualLatency)))
	entries := make([]report.Entry, len(entrants))
	for i, e := range entrants {
		entries[i] = report.Entry{Name: e.name, Peer: e.isPeer()}
	}
	rounds := s.rounds
	if r.long {
		rounds = s.longRounds
	}
	for round := range rounds {
		for turn := range entrants {
			i := (round + turn) % len(entrants)
			if entries[i].Error != "" || ctx.Err() != nil {
				continue
			}
			spec := s.specOf(at, r, entrants[i])
			if i == 0 && s.profiles != "" {
				spec.CPUProfile = filepath.Join(s.profiles, fmt.Sprintf("%s.%d.prof", strings.ReplaceAll(r.Name, "/", "-"), round+1))
			}
			if sample, err := runChild(ctx, spec); err != nil {
				entries[i].Error = err.Error()
				s.failed = append(s.failed, fmt.Sprintf("%s, %s: %v", r.Name, entrants[i].name, err))
			} else {
				entries[i].Samples = append(entries[i].Samples, sample)
			}
		}
	}
	return entries
}

func (s *session) specOf(at site, r row, e entrant) work.Spec {
	spec := r.spec
	spec.Kind, spec.Endpoint, spec.Command = e.kind, at.endpoints[r.route], s.command
	if e.vary != nil {
		e.vary(&spec)
	}
	// Under a few windows' worth, a backlog is handled before the timing starts.
	fewest := 2
	if spec.Shape == work.Consume {
		fewest = 1000
	}
	spec.Count = max(scaled(spec.Count, s.scale), min(spec.Count, fewest))
	spec.Duration, spec.Pending = scaled(spec.Duration, s.scale), scaled(spec.Pending, s.scale)
	return spec
}

func scaled[N int | time.Duration](n N, by float64) N { return N(float64(n) * by) }

// runChild gives a run a process of its own, so that its processor time,
// allocations and memory are its own too, and what it leaks ends with it.
func runChild(ctx context.Context, spec work.Spec) (work.Sample, error) {
	input, specErr := json.Marshal(spec)
	self, selfErr := os.Executable()
	if err := errors.Join(specErr, selfErr); err != nil {
		return work.Sample{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, childTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, self, childArg)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(input), os.Stderr
	// An interrupted child has a moment to delete its queues.
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(os.Interrupt) }, 5*time.Second
	output, err := cmd.Output()
	var r reply
	if err == nil {
		err = json.Unmarshal(output, &r)
	}
	if r.Error != "" {
		err = errors.New(r.Error)
	}
	return r.Sample, err
}

func describeMachine() (string, error) {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return "", fmt.Errorf("the benchmarks need Linux: %w", err)
	}
	processors, processorErr := fs.CPUInfo()
	memory, memoryErr := fs.Meminfo()
	if err := errors.Join(processorErr, memoryErr); err != nil {
		return "", err
	}
	return fmt.Sprintf("%d × %s, %.0f GiB, %s %s/%s", runtime.NumCPU(), processors[0].ModelName,
		float64(*memory.MemTotalBytes)/(1<<30), runtime.Version(), runtime.GOOS, runtime.GOARCH), nil
}
