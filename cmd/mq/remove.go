package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/backoff"
)

// removalTimeout allows for a topic with many groups on a busy broker.
const removalTimeout = 10 * time.Minute

func (a *app) purgeCommand() *cobra.Command {
	return a.removalCommand(&cobra.Command{
		Use:   "purge TOPIC GROUP",
		Short: "Discard the messages that wait in a group",
		Long:  "Discard the messages that wait in a group. The group and its dead letters stay.",
		Args:  cobra.ExactArgs(2),
	}, removal{loss: func(topic string, stats []mq.GroupStats) string {
		loss := fmt.Sprintf("This discards %s of group %s of topic %s", counted(stats[0].Ready, "ready message"), stats[0].Group, topic)
		if stats[0].Delayed != 0 {
			loss += ", and " + counted(stats[0].Delayed, "delayed message") + " if the broker keeps those by group"
		}
		return loss + "."
	}, remove: func(ctx context.Context, client *mq.Client, args []string) error {
		n, err := client.Purge(ctx, args[0], args[1])
		if err != nil {
			return err
		}
		return a.printResult(map[string]int{"purged": n}, []string{"Purged " + plural(n, "message") + "."})
	}})
}

func (a *app) rewindCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rewind TOPIC GROUP",
		Short: "Have a group get its messages since some time again",
		Long: `Have a group get every message stored since some time again, on a broker that keeps
history. Where the group had not come that far, it skips those before.`,
		Example: `  mq rewind orders billing --by 2h
  mq rewind orders billing --to 2030-01-31T09:00:00+01:00 --yes`,
		Args: cobra.ExactArgs(2),
	}
	var by age
	var to time.Time
	cmd.Flags().Var(&by, "by", "go back this far, such as 90m or 2d")
	toText := cmd.Flags().String("to", "", "go back to this `TIME`, with its zone")
	cmd.MarkFlagsMutuallyExclusive("by", "to")
	cmd.MarkFlagsOneRequired("by", "to")
	return a.removalCommand(cmd, removal{
		check: func(client *mq.Client) (err error) {
			if by > 0 {
				to = time.Now().Add(-time.Duration(by))
			} else if to, err = parseTime(*toText); err != nil {
				return usageError("--to %q: %v", *toText, err)
			}
			switch caps := client.Capabilities(); {
			case to.After(time.Now()):
				return usageError("--to %s is in the future", formatTime(to))
			case !caps.History:
				return failure(exitUnsupported, "%s keeps no message once it is finished, so it has no history to go back in", caps.Broker)
			}
			return nil
		},
		loss: func(topic string, stats []mq.GroupStats) string {
			return fmt.Sprintf("This has group %s of topic %s handle all since %s again. It has %s, and skips those of them that came before.",
				stats[0].Group, topic, formatTime(to), counted(stats[0].Ready, "ready message"))
		},
		remove: func(ctx context.Context, client *mq.Client, args []string) error {
			if err := client.Rewind(ctx, args[0], args[1], to); err != nil {
				return err
			}
			return a.printResult(map[string]time.Time{"rewound_to": to}, []string{"Rewound group " + args[1] + " to " + formatTime(to) + "."})
		},
	})
}

// deleteCommand has the kind spelt out, so that a script's missing argument cannot widen it.
func (a *app) deleteCommand() *cobra.Command {
	group := a.removalCommand(&cobra.Command{
		Use:   "group TOPIC GROUP",
		Short: "Delete a group with its messages, retries and dead letters",
		Long:  "Delete a group with its messages, retries and dead letters.",
		Args:  cobra.ExactArgs(2),
	}, removal{loss: func(topic string, stats []mq.GroupStats) string {
		return fmt.Sprintf("This deletes group %s of topic %s, with %s.", stats[0].Group, topic, contents(stats[0]))
	}, remove: func(ctx context.Context, client *mq.Client, args []string) error {
		if err := client.DeleteGroup(ctx, args[0], args[1]); err != nil {
			return err
		}
		return a.printResult(map[string]string{"topic": args[0], "group": args[1]}, []string{"Deleted group " + args[1] + " of topic " + args[0] + "."})
	}})

	topic := a.removalCommand(&cobra.Command{
		Use:   "topic TOPIC",
		Short: "Delete a topic with all its groups",
		Long:  "Delete a topic with all its groups, and their messages, retries and dead letters.",
		Args:  cobra.ExactArgs(1),
	}, removal{loss: func(topic string, stats []mq.GroupStats) string {
		if len(stats) == 0 {
			return fmt.Sprintf("This deletes topic %s, with any messages that wait for its first group.", topic)
		}
		lines := []string{fmt.Sprintf("This deletes topic %s and its %s:", topic, plural(len(stats), "group"))}
		for _, s := range stats {
			lines = append(lines, fmt.Sprintf("  %s, with %s", s.Group, contents(s)))
		}
		return strings.Join(lines, "\n")
	}, remove: func(ctx context.Context, client *mq.Client, args []string) error {
		if err := client.DeleteTopic(ctx, args[0]); err != nil {
			return err
		}
		return a.printResult(map[string]string{"topic": args[0]}, []string{"Deleted topic " + args[0] + "."})
	}})
	return parentCommand("delete", "Delete a group or a topic", group, topic)
}

// removal is a change to TOPIC [GROUP] that loses messages.
type removal struct {
	check  func(*mq.Client) error // unless nil, refuses before anything is asked
	loss   func(topic string, stats []mq.GroupStats) string
	remove func(ctx context.Context, client *mq.Client, args []string) error
}

// removalCommand has cmd say what would be lost, ask, and then remove.
func (a *app) removalCommand(cmd *cobra.Command, r removal) *cobra.Command {
	var yes bool
	addYesFlag(cmd, &yes)
	cmd.Long += "\nIt says what would be lost and asks first, and refuses while members are connected."
	cmd.RunE = a.action(func(ctx context.Context, args []string) error {
		return a.connected(ctx, func(client *mq.Client) error {
			if r.check != nil {
				if err := r.check(client); err != nil {
					return err
				}
			}
			stats, err := withoutMembers(ctx, client, args[0], args[1:]...)
			if err == nil {
				err = a.confirm(ctx, yes, "%s%s", r.loss(args[0], stats), doubtAboutMembers(stats...))
			}
			if err == nil && !yes { // the question may have been open for long
				_, err = withoutMembers(ctx, client, args[0], args[1:]...)
			}
			if err != nil {
				return err
			}
			removing, cancel := context.WithTimeout(ctx, removalTimeout)
			defer cancel()
			return r.remove(removing, client, args)
		})
	})
	return cmd
}

// withoutMembers counts groups, and refuses if one has a member. It gives the broker
// a moment to notice those that have just left.
func withoutMembers(ctx context.Context, client *mq.Client, topic string, groups ...string) ([]mq.GroupStats, error) {
	for began := time.Now(); ; {
		stats, err := client.Stats(ctx, topic, groups...)
		busy := slices.IndexFunc(stats, func(s mq.GroupStats) bool { return s.Members > 0 })
		if busy < 0 {
			return stats, err
		}
		if s := stats[busy]; time.Since(began) > 2*time.Second {
			return nil, failure(exitStopped, "group %s of topic %s has %s; stop its consumers first", s.Group, topic, plural(s.Members, "connected member"))
		}
		if err := backoff.Sleep(ctx, 200*time.Millisecond); err != nil {
			return nil, err
		}
	}
}

func doubtAboutMembers(stats ...mq.GroupStats) string {
	if slices.ContainsFunc(stats, func(s mq.GroupStats) bool { return s.Members < 0 }) {
		return "\nThis broker does not tell whether members are connected."
	}
	return ""
}

func contents(s mq.GroupStats) string {
	text := counted(s.Ready, "ready message")
	if s.InFlight > 0 {
		text += ", " + plural(s.InFlight, "unanswered message")
	}
	return text + ", " + counted(s.Delayed, "delayed message") + " and " + counted(s.DeadLetters, "dead letter")
}

func counted(count int64, noun string) string {
	if count < 0 {
		return "an unknown number of " + noun + "s"
	}
	return plural(count, noun)
}

func addYesFlag(cmd *cobra.Command, yes *bool) {
	cmd.Flags().BoolVarP(yes, "yes", "y", false, "do not ask first")
}

// confirm says what is about to happen, and returns nil if that may go ahead.
func (a *app) confirm(ctx context.Context, yes bool, format string, args ...any) error {
	a.console.say(format, args...)
	switch {
	case yes:
		return nil
	case !a.stdinIsTerminal:
		return failure(exitStopped, "nothing was changed: there is no terminal to ask on, so add --yes to go ahead")
	}
	_, _ = io.WriteString(a.console, "Go ahead? [y/N] ")
	input := interruptible(ctx, io.NopCloser(a.stdin))
	defer func() { _ = input.Close() }()
	line, err := bufio.NewReader(input).ReadString('\n')
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if answer := strings.ToLower(strings.TrimSpace(line)); answer != "y" && answer != "yes" {
		return failure(exitStopped, "nothing was changed")
	}
	return nil
}
