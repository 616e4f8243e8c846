package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/overview"
)

const clearScreen = "\x1b[H\x1b[2J"

func (a *app) statsCommand() *cobra.Command {
	var watch bool
	var interval time.Duration
	cmd := &cobra.Command{
		Use:   "stats [TOPIC [GROUP...]]",
		Short: "Count the messages and members of each group",
		Long: `Count the messages of the named groups, of a topic's, or of every topic's. A figure
that the broker does not tell is "-", and null in JSON. Nothing is created.

--watch counts again and again, and adds by how much the ready messages and the dead
letters change in a second.`,
		Example: `  mq stats
  mq stats orders billing --watch`,
	}
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "keep counting, until Ctrl-C")
	cmd.Flags().DurationVar(&interval, "interval", 2*time.Second, "the pause between counts, with --watch")
	cmd.RunE = a.action(func(ctx context.Context, args []string) error {
		switch {
		case cmd.Flags().Changed("interval") && !watch:
			return usageError("--interval is for --watch")
		case interval < 100*time.Millisecond:
			return usageError("--interval needs 100ms or more")
		}
		names := args
		if len(args) > 1 {
			names = nil
			for _, group := range args[1:] {
				names = append(names, args[0]+"/"+group)
			}
		}
		return a.connected(ctx, func(client *mq.Client) error {
			if watch {
				return a.watchStats(ctx, client, names, interval)
			}
			now, err := takeSnapshot(ctx, client, names)
			if err != nil && len(now.groups) == 0 {
				return err
			}
			return cmp.Or(a.printStats(now, nil), err)
		})
	})
	return cmd
}

// snapshot is the counts at one time.
type snapshot struct {
	at     time.Time
	groups []groupCounts
}

// groupCounts has no Group for a topic that has none.
type groupCounts struct {
	topic string
	mq.GroupStats
}

func unknownStats(group string) mq.GroupStats {
	return mq.GroupStats{Group: group, Ready: -1, InFlight: -1, Delayed: -1, DeadLetters: -1, Members: -1, OldestAge: -1}
}

// takeSnapshot returns what it could count, and the first error.
func takeSnapshot(ctx context.Context, client *mq.Client, names []string) (s snapshot, err error) {
	for _, entry := range overview.Count(ctx, client, names) {
		switch {
		case errors.Is(entry.Err, mq.ErrUnsupported) && entry.Group == "" && client.Capabilities().Stats:
			entry.Err = fmt.Errorf("%w\nOr name the groups: mq stats %s GROUP [GROUP...]", entry.Err, cmp.Or(entry.Topic, "TOPIC"))
		case entry.Err != nil && entry.Topic != "" && len(names) == 0:
			entry.Err = fmt.Errorf("topic %s: %w", entry.Topic, entry.Err)
		case entry.Err == nil && len(entry.Stats) == 0:
			entry.Stats = []mq.GroupStats{unknownStats("")}
		}
		err = cmp.Or(err, entry.Err)
		for _, stats := range entry.Stats {
			s.groups = append(s.groups, groupCounts{entry.Topic, stats})
		}
	}
	s.at = time.Now()
	return s, err
}

// watchStats outlasts an outage, once it has counted something.
func (a *app) watchStats(ctx context.Context, client *mq.Client, names []string, interval time.Duration) error {
	var before snapshot
	for {
		now, countErr := takeSnapshot(ctx, client, names)
		switch {
		case ctx.Err() != nil:
			return nil
		case countErr != nil && before.at.IsZero() && len(now.groups) == 0:
			return countErr
		}
		if err := a.printFrame(now, &before, countErr); err != nil {
			return err
		}
		if before = now; backoff.Sleep(ctx, interval) != nil {
			return nil
		}
	}
}

func (a *app) printFrame(now snapshot, before *snapshot, countErr error) (err error) {
	if !a.json {
		start := "\n"
		if a.stdoutIsTerminal {
			start = clearScreen
		}
		err = a.print(start + formatTime(now.at) + "\n")
	}
	if err == nil && (countErr == nil || len(now.groups) > 0) {
		err = a.printStats(now, before)
	}
	if countErr != nil {
		a.console.say("%v", countErr)
	}
	return err
}

type statsJSON struct {
	Topic       string   `json:"topic"`
	Group       string   `json:"group"`
	Ready       *int64   `json:"ready"`
	InFlight    *int64   `json:"in_flight"`
	Delayed     *int64   `json:"delayed"`
	DeadLetters *int64   `json:"dead_letters"`
	Members     *int64   `json:"members"`
	OldestAge   *float64 `json:"oldest_age_ms"`

	// These are for --watch.
	Time            time.Time `json:"time,omitzero"`
	ReadyRate       *float64  `json:"ready_per_second,omitempty"`
	DeadLettersRate *float64  `json:"dead_letters_per_second,omitempty"`
}

func statsToJSON(topic string, s mq.GroupStats) statsJSON {
	value := statsJSON{
		Topic: topic, Group: s.Group, Ready: known(s.Ready), InFlight: known(s.InFlight),
		Delayed: known(s.Delayed), DeadLetters: known(s.DeadLetters), Members: known(s.Members),
	}
	if s.OldestAge >= 0 {
		value.OldestAge = new(milliseconds(s.OldestAge))
	}
	return value
}

// printStats adds the rates since before, unless that is nil.
func (a *app) printStats(now snapshot, before *snapshot) error {
	list := listing{app: a, heading: []string{"TOPIC", "GROUP", "READY", "IN FLIGHT", "DELAYED", "DEAD LETTERS", "MEMBERS", "OLDEST"}}
	earlier := map[driver.Address]mq.GroupStats{}
	if before != nil {
		list.heading = append(list.heading, "READY/S", "DEAD/S")
		for _, g := range before.groups {
			earlier[driver.Address{Topic: g.topic, Group: g.Group}] = g.GroupStats
		}
	}
	for _, g := range now.groups {
		if g.Group == "" && a.json {
			continue
		}
		value := statsToJSON(g.topic, g.GroupStats)
		row := []string{
			g.topic, cmp.Or(g.Group, "(no groups)"), formatCount(g.Ready), formatCount(g.InFlight),
			formatCount(g.Delayed), formatCount(g.DeadLetters), formatCount(g.Members), formatAge(g.OldestAge),
		}
		if before != nil {
			if was, ok := earlier[driver.Address{Topic: g.topic, Group: g.Group}]; ok {
				elapsed := now.at.Sub(before.at)
				value.ReadyRate, value.DeadLettersRate = rate(was.Ready, g.Ready, elapsed), rate(was.DeadLetters, g.DeadLetters, elapsed)
			}
			value.Time, row = now.at.UTC(), append(row, formatRate(value.ReadyRate), formatRate(value.DeadLettersRate))
		}
		if err := list.add(value, row...); err != nil {
			return err
		}
	}
	return list.end("No topics.")
}

// rate is nil if either count is unknown.
func rate(from, to int64, elapsed time.Duration) *float64 {
	if from < 0 || to < 0 {
		return nil
	}
	return new(float64(to-from) / elapsed.Seconds())
}

func formatRate(perSecond *float64) string {
	if perSecond == nil {
		return "-"
	}
	return fmt.Sprintf("%+.1f", *perSecond)
}
