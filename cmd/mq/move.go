package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

type moveFlags struct {
	to, toGroup         string
	follow, deadLetters bool
	create, yes         bool
}

func (a *app) moveCommand() *cobra.Command {
	var f moveFlags
	cmd := &cobra.Command{
		Use:   "move TOPIC GROUP {--to URL | --to-group GROUP}",
		Short: "Drain a group into another broker, or into a group of another name",
		Long: `Drain a group from the broker of --url into the same group on the broker of --to.
Messages keep their IDs, headers, attempts and due times. Each leaves only once its
copy is confirmed, so this is safe to interrupt and to run again.

With --to-group and no --to or MQ_TO_URL, they go to that group on the same broker.
This asks first, and refuses while the old group has members.

Brokers give out a delayed message only when it is due, or nearly. It stays in the
source, unless --follow waits for it. Without --follow, the exit code is 9 if the
source still counts messages of the group.`,
		Example: `  mq move orders billing --url nsq://old --to amqp://new
  MQ_TO_URL=amqp://new mq move orders billing --follow
  mq move orders billing --to-group invoicing`,
		Args: cobra.ExactArgs(2),
		RunE: a.action(func(ctx context.Context, args []string) error {
			topic, group := args[0], args[1]
			mayMeanSameBroker := f.to == "" && f.toGroup != ""
			f.to = cmp.Or(f.to, a.getenv("MQ_TO_URL"))
			sameBroker := f.to == "" || f.to == a.url
			switch {
			case f.to == "" && f.toGroup == "":
				return usageError("no destination: set --to or MQ_TO_URL, or --to-group")
			case sameBroker && cmp.Or(f.toGroup, group) == group:
				return usageError("the source and the destination are the same")
			case f.toGroup != "" && f.deadLetters:
				return usageError("dead letters keep their group's name: redrive them, and then move the group")
			}
			return a.connected(ctx, func(from *mq.Client) error {
				if sameBroker {
					if err := a.confirmRename(ctx, from, topic, group, f); err != nil {
						return err
					}
					return a.move(ctx, from, from, topic, group, f)
				}
				return a.connectedTo(ctx, f.to, func(to *mq.Client) error {
					if mayMeanSameBroker {
						if err := a.confirm(ctx, f.yes, "MQ_TO_URL is set, so this moves group %s to another broker, %s.", group, to.Address()); err != nil {
							return err
						}
					}
					return a.move(ctx, from, to, topic, group, f)
				})
			})
		}),
	}
	cmd.Flags().StringVar(&f.to, "to", "", "the destination's `URL` (default $MQ_TO_URL)")
	cmd.Flags().BoolVar(&f.follow, "follow", false, "keep moving messages as they come or fall due, until Ctrl-C")
	cmd.Flags().BoolVar(&f.deadLetters, "dead-letters", false, "move the group's dead letters instead")
	cmd.Flags().StringVar(&f.toGroup, "to-group", "", "move into this `GROUP` instead of one of the same name")
	cmd.Flags().BoolVar(&f.create, "create", false, "create the group of --to-group on the same broker if it is missing")
	addYesFlag(cmd, &f.yes)
	return cmd
}

func (a *app) confirmRename(ctx context.Context, client *mq.Client, topic, group string, f moveFlags) error {
	if err := driver.CheckName("group", f.toGroup); err != nil {
		return err
	}
	stats, err := withoutMembers(ctx, client, topic, group)
	if err == nil && !f.create {
		err = requireGroup(ctx, client, topic, f.toGroup)
	}
	if err != nil {
		return err
	}
	err = a.confirm(ctx, f.yes, "This takes %s out of group %s of topic %s, and gives them to group %s, even those that it has had already.%s",
		counted(stats[0].Ready, "ready message"), group, topic, f.toGroup, doubtAboutMembers(stats...))
	if err != nil || !f.create {
		return err
	}
	return client.EnsureGroup(ctx, topic, f.toGroup)
}

func (a *app) move(ctx context.Context, from, to *mq.Client, topic, group string, f moveFlags) error {
	source := topic
	if f.deadLetters {
		if err := new(mq.Message).Validate(topic); err != nil {
			return err
		}
		source = mq.DeadLetterTopic(topic, group)
		if _, err := from.Stats(ctx, topic, group); errors.Is(err, mq.ErrNotFound) {
			if dead, deadErr := from.Stats(ctx, source, group); deadErr != nil || dead[0].Ready == 0 { // they may outlive their group
				return err
			}
		}
	}
	var soFar atomic.Int64
	opts := []mq.MoveOption{mq.MoveProgress(func(n int) { soFar.Store(int64(n)) })}
	if f.follow {
		opts = append(opts, mq.MoveFollow())
	}
	if f.toGroup != "" {
		opts = append(opts, mq.MoveToGroup(f.toGroup))
	}
	stopProgress := a.console.progress(func() string { return "Moved " + plural(soFar.Load(), "message") })
	moved, err := from.Move(ctx, to, source, group, opts...)
	stopProgress()
	interrupted := errors.Is(err, context.Canceled)
	if err != nil && !interrupted && moved == 0 {
		return err
	}
	if interrupted && f.follow {
		err = nil // that is how it ends
	}

	left, countErr := countLeft(a.graceCtx, from, topic, group)
	err = cmp.Or(err, a.printResult(struct {
		Moved int       `json:"moved"`
		Left  statsJSON `json:"left"`
	}{moved, statsToJSON(topic, left)}, []string{"Moved " + plural(moved, "message") + "."}))
	notes := leftBehind(left, f)
	if moved == 0 && !f.deadLetters && !from.Capabilities().Stats {
		notes = append(notes, "The source cannot say whether it had this group. If the name is mistyped, delete that group there: it now collects the topic's messages.")
	}
	if to == from {
		notes = append(notes, fmt.Sprintf("The old group goes on filling until you run: mq delete group %s %s", topic, group))
	}
	if len(notes) > 0 {
		a.console.say("%s", strings.Join(notes, "\n"))
	}

	remaining := max(left.Ready, 0) + max(left.InFlight, 0) + max(left.Delayed, 0)
	if f.deadLetters {
		remaining = left.DeadLetters
	}
	switch {
	case err != nil || f.follow:
		return err
	case remaining > 0:
		return failure(exitLeft, "the move is not complete")
	}
	return countErr
}

// countLeft returns an error only if the source should have been able to count.
func countLeft(ctx context.Context, from *mq.Client, topic, group string) (mq.GroupStats, error) {
	stats, err := from.Stats(ctx, topic, group)
	unknown := unknownStats(group)
	switch {
	case errors.Is(err, mq.ErrUnsupported), errors.Is(err, mq.ErrDenied), errors.Is(err, mq.ErrNotFound): // dead letters may outlive their group
		return unknown, nil
	case err != nil:
		return unknown, fmt.Errorf("count what is left in the source: %w", err)
	}
	return stats[0], nil
}

// leftBehind says what would be lost with the source.
func leftBehind(left mq.GroupStats, f moveFlags) (notes []string) {
	note := func(count int64, noun, advice string) {
		if count > 0 {
			notes = append(notes, "Still in the source: "+plural(count, noun)+". "+advice)
		}
	}
	const follow = "Run move with --follow to take each as it falls due."
	deadLetters := "Run move with --dead-letters."
	if f.toGroup != "" {
		deadLetters = "Run dlq redrive on the old group, and then move again."
	}
	note(left.Ready, "ready message", "Run move again.")
	note(left.InFlight, "unanswered message", "Stop the group's members, and run move again.")
	note(left.Delayed, "delayed message", follow)
	if left.Delayed < 0 {
		notes = append(notes, "The source does not count delayed messages and retries, so some may remain. "+follow)
	}
	note(left.DeadLetters, "dead letter", deadLetters)
	if left.DeadLetters < 0 && !f.deadLetters {
		notes = append(notes, "The source did not count the dead letters, so some may remain. "+deadLetters)
	}
	return notes
}
