package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
)

// watchLabel stands for the group of a subscription that has none.
const watchLabel = "mq-cli"

type subFlags struct {
	count     int
	idle      time.Duration
	tags      []string
	long, raw bool
	ordered   bool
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

With GROUP it consumes as a member of that group, which it creates if need be. It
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
		case watching && f.ordered:
			return usageError("--ordered needs a GROUP")
		case !watching && f.tags != nil:
			return usageError("--tag is for watching: with a GROUP it would discard that group's other messages")
		case !watching && f.count == 0 && !seesIntoPipes && asPipe(a.stdout) != nil:
			return usageError("on this system, messages left in a pipe are lost when its reader exits; redirect to a file, or say with --count how many it will read")
		}
		return a.connected(ctx, func(client *mq.Client) error {
			if !watching {
				a.stdout = handOver(a.stdout)
				return a.consume(ctx, client, args[0], args[1], &f, f.options()...)
			}
			return a.consume(ctx, client, args[0], watchLabel, &f, append(f.options(), mq.WithBroadcast())...)
		})
	})
	return cmd
}

func (f *subFlags) options() []mq.SubscribeOption {
	window := 64
	if f.count > 0 {
		window = min(window, f.count)
	}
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
	p := &printer{
		print: func(d *mq.Delivery) error { return a.printDelivery(d, f) },
		limit: f.count, idle: f.idle, done: make(chan struct{}),
	}
	p.mu.Lock() // a message may come before Subscribe has returned
	sub, err := client.Subscribe(ctx, topic, group, p, opts...)
	if p.sub = sub; err == nil {
		if a.stderrIsTerminal {
			a.console.say("Subscribed to %s; stop with Ctrl-C.", topic)
		}
		p.startIdling()
	}
	p.mu.Unlock()
	if err != nil {
		return err
	}

	select {
	case <-p.done:
		return p.err
	case <-ctx.Done():
		if f.count > 0 {
			return ctx.Err()
		}
		return nil
	}
}

// printer is the handler of sub. It pauses the subscription before its last answer,
// so that no further message starts.
type printer struct {
	print func(*mq.Delivery) error
	limit int           // 0 is none
	idle  time.Duration // 0 is none
	done  chan struct{}

	mu      sync.Mutex
	sub     mq.Subscription
	timer   *time.Timer
	printed int
	stopped bool
	err     error
}

func (p *printer) HandleMessage(_ context.Context, d *mq.Delivery) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stopped {
		return mq.Snooze(0)
	}
	if p.timer != nil {
		p.timer.Stop() // the time spent writing is not idleness
	}
	if err := p.print(d); err != nil {
		p.stop(err)
		return mq.Snooze(0)
	}
	if p.printed++; p.printed == p.limit {
		p.stop(nil)
	} else {
		p.startIdling()
	}
	return nil
}

func (p *printer) startIdling() {
	if p.idle == 0 {
		return
	}
	before := p.printed
	p.timer = time.AfterFunc(p.idle, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.stopped || p.printed != before {
			return
		}
		// Silence then says nothing about the group.
		if state := p.sub.State(); state == mq.StateReconnecting || state == mq.StateDegraded {
			p.stop(fmt.Errorf("%w: a connection was down when --idle ran out", mq.ErrUnavailable))
		} else {
			p.stop(nil)
		}
	})
}

func (p *printer) stop(err error) {
	p.sub.Pause()
	p.stopped, p.err = true, err
	close(p.done)
}

func (a *app) printDelivery(d *mq.Delivery, f *subFlags) error {
	switch {
	case a.json:
		return a.printJSON(toJSON(d))
	case f.raw:
		return a.print(string(d.Body))
	case f.long:
		return a.print(heading(d) + "\n" + printable(string(d.Body), "\t") + "\n\n")
	}
	return a.print(printable(string(d.Body), "\t") + "\n")
}

func heading(d *mq.Delivery) string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s  id=%s  attempt=%d", formatTime(d.Timestamp), d.ID, d.Attempts)
	for _, field := range [][2]string{{"key", d.Key}, {"tag", d.Tag}, {"error", cmp.Or(d.DeadLetter, &mq.DeadLetter{}).Error}} {
		if field[1] != "" {
			fmt.Fprintf(&text, "  %s=%q", field[0], field[1])
		}
	}
	for _, name := range slices.Sorted(maps.Keys(d.Headers)) {
		fmt.Fprintf(&text, "  %q=%q", name, d.Headers[name])
	}
	return printable(text.String(), "")
}
