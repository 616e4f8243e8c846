package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

func (a *app) dlqCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dlq COMMAND",
		Short: "List or redrive dead letters and parked transactions",
		Args:  cobra.NoArgs,
		RunE:  func(*cobra.Command, []string) error { return errors.New("dlq needs a command: list or redrive") },
	}
	cmd.AddCommand(a.dlqListCommand(), a.dlqRedriveCommand())
	return cmd
}

// onDeadLetters has cmd take TOPIC GROUP or --parked, and run body on what they name.
func (a *app) onDeadLetters(cmd *cobra.Command, body func(ctx context.Context, client *mq.Client, topic, group string) error) *cobra.Command {
	parked := cmd.Flags().String("parked", "", "act on the parked transactions of this `PRODUCER_GROUP`")
	cmd.Use += " {TOPIC GROUP | --parked PRODUCER_GROUP}"
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if !cmd.Flags().Changed("parked") {
			return cobra.ExactArgs(2)(cmd, args)
		}
		if len(args) > 0 {
			return errors.New("give TOPIC GROUP or --parked, not both")
		}
		return driver.CheckName("producer group", *parked)
	}
	cmd.RunE = a.action(func(ctx context.Context, args []string) error {
		if *parked != "" {
			args = []string{mq.ParkedTopic(*parked), *parked}
		}
		return a.connected(ctx, func(client *mq.Client) error { return body(ctx, client, args[0], args[1]) })
	})
	return cmd
}

func (a *app) dlqListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List dead letters, and leave them where they are",
		Long: `List a group's dead letters, or the transactions whose outcome stayed unknown.
Nothing is consumed. The table shortens errors and bodies; --json has them whole.`,
		Example: `  mq dlq list orders billing
  mq dlq list --parked checkout --json`,
	}
	limit := cmd.Flags().UintP("count", "n", 0, "list at most `N` (default all)")
	return a.onDeadLetters(cmd, func(ctx context.Context, client *mq.Client, topic, group string) error {
		var listed atomic.Int64
		stopProgress := func() {}
		if !a.json || !a.stdoutIsTerminal {
			stopProgress = a.console.progress(func() string { return "Read " + plural(listed.Load(), "dead letter") })
		}
		rows := [][]string{{"ID", "PUBLISHED", "ATTEMPTS", "ERROR", "BODY"}}
		var err error
		for d, listErr := range client.DeadLetters(ctx, topic, group) {
			if err = listErr; err != nil {
				break
			}
			if a.json {
				err = a.printJSON(toJSON(d))
			} else {
				why := cmp.Or(d.DeadLetter, &mq.DeadLetter{})
				rows = append(rows, []string{d.ID, formatTime(d.Timestamp), strconv.Itoa(why.Attempts), shorten([]byte(why.Error)), shorten(d.Body)})
			}
			if listed.Add(1) == int64(*limit) || err != nil {
				break
			}
		}
		stopProgress()
		if len(rows) > 1 {
			return errors.Join(err, a.printTable(rows))
		}
		if err == nil && !a.json {
			a.console.say("No dead letters.")
		}
		return err
	})
}

func shorten(text []byte) string {
	const width = 48
	start := fmt.Sprintf("%.*s", width, text) // counts characters
	if len(start) < len(text) {
		return start + "…"
	}
	return start
}

func (a *app) dlqRedriveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "redrive",
		Short: "Return dead letters to their group",
		Long: `Return dead letters to their group alone, with their attempts starting again: all,
or those named with --id. Parked transactions go back to their checker. Each leaves
only once its copy is confirmed, so this is safe to interrupt.`,
		Example: `  mq dlq redrive orders billing
  mq dlq redrive orders billing --id order-41 --id order-42
  mq dlq redrive --parked checkout`,
	}
	ids := cmd.Flags().StringArray("id", nil, "redrive only the dead letter with this `ID` (repeatable)")
	return a.onDeadLetters(cmd, func(ctx context.Context, client *mq.Client, topic, group string) error {
		var soFar atomic.Int64
		opts := []mq.RedriveOption{mq.RedriveProgress(func(n int) { soFar.Store(int64(n)) })}
		wanted := slices.Compact(slices.Sorted(slices.Values(*ids)))
		missing := map[string]bool{}
		for _, id := range wanted {
			missing[id] = true
		}
		if len(wanted) > 0 {
			opts = append(opts, mq.RedriveIDs(wanted...), mq.RedriveEach(func(id string) { delete(missing, id) }))
		}
		stopProgress := a.console.progress(func() string { return "Redrove " + plural(soFar.Load(), "dead letter") })
		n, err := client.Redrive(ctx, topic, group, opts...)
		stopProgress()
		if err != nil && n == 0 {
			return err
		}
		if err == nil && len(missing) > 0 {
			err = failure(exitNotFound, "%d of %s not found among the dead letters: %q",
				len(missing), plural(len(wanted), "ID"), slices.Sorted(maps.Keys(missing)))
		}
		return cmp.Or(err, a.printResult(struct {
			Redriven int `json:"redriven"`
		}{n}, []string{"Redrove " + plural(n, "dead letter") + "."}))
	})
}
