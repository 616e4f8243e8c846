package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
)

// watchLabel stands for the group of a subscription that has none.
const watchLabel = "mq-cli"

type subFlags struct {
	count           int
	idle            time.Duration
	tags            []string
	long, raw       bool
	ordered, create bool
}

func (a *app) subCommand() *cobra.Command {
	var f subFlags
	cmd := &cobra.Command{
		Use:   "sub TOPIC [GROUP]",
		Short: "Watch a topic, or consume a group's messages",
		Long: `Print messages, one body a line, with control characters spelt out.

Without GROUP it watches: it sees copies of what is published while it runs, takes
nothing from any group, and leaves nothing behind. Where that cannot be had, as on
an NSQ topic with no group, it refuses.

With GROUP it consumes as a member of that group, which only --create creates. It
keeps order if the group does, and never decides that for a new one. A message is
finished only once it has been written out; the rest go back to the group at no
cost in attempts.`,
		Example: `  mq sub orders
  mq sub orders billing --count 10 --json
  mq sub reports archive --count 1 --raw > report.pdf`,
		Args: cobra.RangeArgs(1, 2),
	}
	flags := cmd.Flags()
	flags.IntVarP(&f.count, "count", "n", 0, "stop after exactly `N` messages")
	flags.DurationVar(&f.idle, "idle", 0, "stop when no message has come for this long, such as 5s")
	flags.BoolVarP(&f.long, "long", "l", false, "print the ID, key, tag and headers above each body")
	flags.BoolVar(&f.raw, "raw", false, "write the bodies' bytes with nothing changed or added (not to a terminal)")
	flags.BoolVar(&f.ordered, "ordered", false, "consume in order even if no application has made the group an ordered one yet")
	flags.BoolVar(&f.create, "create", false, "create GROUP if it is missing; it then collects the topic's messages until it is deleted")
	flags.StringArrayVar(&f.tags, "tag", nil, "watch only messages with this `TAG` (repeatable)")

	cmd.RunE = a.action(func(ctx context.Context, args []string) error {
		watching := len(args) == 1
		switch {
		case flags.Changed("count") && f.count < 1:
			return usageError("--count needs 1 or more")
		case f.idle < 0:
			return usageError("--idle is negative")
		case f.raw && (f.long || a.json):
			return usageError("--raw excludes --long and --json")
		case f.raw && a.stdoutIsTerminal:
			return usageError("--raw would let a message control the terminal; redirect it to a file or a pipe")
		case watching && (f.ordered || f.create):
			return usageError("--ordered and --create each need a GROUP")
		case !watching && f.tags != nil:
			return usageError("--tag is for watching: with a GROUP it would discard that group's other messages")
		case !watching && f.count == 0 && !seesIntoPipes && asPipe(a.stdout) != nil:
			return usageError("on this system, messages left in a pipe are lost when its reader exits; redirect to a file, or say with --count how many it will read")
		}
		return a.connected(ctx, func(client *mq.Client) error {
			topic, opts := args[0], f.options(client.Capabilities())
			if watching {
				a.noteUnknownTopic(ctx, client, topic)
				return a.consume(ctx, client, topic, watchLabel, &f, append(opts, mq.WithBroadcast())...)
			}
			if !f.create {
				if err := requireGroup(ctx, client, topic, args[1]); err != nil {
					return err
				}
			}
			a.stdout = handOver(a.stdout)
			return a.consume(ctx, client, topic, args[1], &f, opts...)
		})
	})
	return cmd
}

// noteUnknownTopic is only a hint, so it does not wait for a broker that is slow to count.
func (a *app) noteUnknownTopic(ctx context.Context, client *mq.Client, topic string) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if _, err := client.Stats(ctx, topic); errors.Is(err, mq.ErrNotFound) {
		a.console.say("%v\nWatching all the same, in case it is yet to come.", err)
	}
}

// requireGroup keeps a typo from creating a group, which would fill for ever.
func requireGroup(ctx context.Context, client *mq.Client, topic, group string) error {
	switch _, err := client.Stats(ctx, topic, group); {
	case err == nil, errors.Is(err, mq.ErrInvalid), ctx.Err() != nil:
		return err
	case errors.Is(err, mq.ErrNotFound):
		return fmt.Errorf("%w\nTo create the group, add --create", err)
	default:
		return fmt.Errorf("cannot tell whether group %q exists: %w\nOr add --create, which creates it if it is missing", group, err)
	}
}

func (f *subFlags) options(caps mq.Capabilities) []mq.SubscribeOption {
	// The library keeps the window below this until the printer batches.
	window := min(4*maxBatch, cmp.Or(f.count, math.MaxInt), cmp.Or(caps.MaxInFlight, math.MaxInt))
	opts := []mq.SubscribeOption{mq.AsGuest(), mq.WithConcurrency(1), mq.WithMaxAttempts(0)}
	if f.ordered {
		// Keys that overtake one another would be replayed on a broker that keeps only a position.
		opts, window = append(opts, mq.WithOrdering()), 1
	}
	if f.tags != nil {
		opts = append(opts, mq.WithTags(f.tags...))
	}
	return append(opts, mq.WithMaxInFlight(window))
}

// asPipe returns nil unless w is a pipe.
func asPipe(w io.Writer) *os.File {
	if file, ok := w.(*os.File); ok {
		if info, err := file.Stat(); err == nil && info.Mode()&os.ModeNamedPipe != 0 {
			return file
		}
	}
	return nil
}

func (a *app) consume(ctx context.Context, client *mq.Client, topic, group string, f *subFlags, opts ...mq.SubscribeOption) error {
	p := newPrinter(a, f)
	sub, err := client.Subscribe(ctx, topic, group, p, opts...)
	if err != nil {
		return err
	}
	if a.stderrIsTerminal {
		a.console.say("Subscribed to %s; stop with Ctrl-C.", topic)
	}
	go p.run(ctx, sub)

	select {
	case <-p.done:
		return p.err
	case <-ctx.Done():
		return f.interrupted(ctx)
	}
}

// interrupted is the result after Ctrl-C, which is the normal end without --count.
func (f *subFlags) interrupted(ctx context.Context) error {
	if f.count > 0 {
		return ctx.Err()
	}
	return nil
}

func (a *app) appendDelivery(out []byte, d *mq.Delivery, f *subFlags) ([]byte, error) {
	switch {
	case a.json:
		return appendJSON(out, toJSON(d))
	case f.raw:
		return append(out, d.Body...), nil
	case f.long:
		return fmt.Appendf(out, "%s\n%s\n\n", heading(d), printable(string(d.Body), "\t")), nil
	}
	return append(append(out, printable(string(d.Body), "\t")...), '\n'), nil
}

func heading(d *mq.Delivery) string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s  id=%s  attempt=%d", formatTime(d.Timestamp), d.ID, d.Attempts)
	for _, field := range [][2]string{{"key", d.Key}, {"tag", d.Tag}, {"error", causeOf(d).Error}} {
		if field[1] != "" {
			fmt.Fprintf(&text, "  %s=%q", field[0], field[1])
		}
	}
	for _, name := range slices.Sorted(maps.Keys(d.Headers)) {
		fmt.Fprintf(&text, "  %q=%q", name, d.Headers[name])
	}
	return printable(text.String(), "")
}
