package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/backoff"
)

// repair is one pass that takes dead letters out of their queue.
type repair struct {
	*selection
	rate   positive // a second
	dryRun bool

	verb, past, jsonKey string
	call                func(*mq.Client, context.Context, string, string, ...mq.RedriveOption) (int, error)
}

func redriveOf(chosen *selection) *repair {
	return &repair{selection: chosen, verb: "redrive", past: "Redrove", jsonKey: "redriven", call: (*mq.Client).Redrive}
}

func (r *repair) addFlags(cmd *cobra.Command) {
	cmd.Flags().Var(&r.rate, "rate", "at most `N` a second (default unlimited)")
	cmd.Flags().BoolVar(&r.dryRun, "dry-run", false, "list those that it would "+r.verb+", and change nothing")
}

func (a *app) dlqRedriveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "redrive",
		Short: "Return dead letters to their group",
		Long: `Return dead letters to their group alone, with their attempts starting again: all,
or those that pass every flag. Parked transactions go back to their checker. Each
leaves only once its copy is confirmed, so this is safe to interrupt.`,
		Example: `  mq dlq redrive orders billing --id order-41 --id order-42
  mq dlq redrive orders billing --error timeout --rate 100 --dry-run
  mq dlq redrive --parked checkout`,
	}
	r := redriveOf(addSelectionFlags(cmd))
	r.addFlags(cmd)
	return a.onDeadLetters(cmd, func(ctx context.Context, client *mq.Client, topic, group string) error {
		return a.repair(ctx, client, topic, group, r)
	})
}

func (a *app) dlqDiscardCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "discard",
		Short: "Remove dead letters for good",
		Long: `Remove dead letters for good: all, or those that pass every flag. It counts them
and asks first, and then removes no more than that many.`,
		Example: `  mq dlq discard orders billing --id order-41
  mq dlq discard orders billing --older-than 30d --yes`,
	}
	r := &repair{selection: addSelectionFlags(cmd), verb: "discard", past: "Discarded", jsonKey: "discarded", call: (*mq.Client).Discard}
	r.addFlags(cmd)
	var yes bool
	addYesFlag(cmd, &yes)
	return a.onDeadLetters(cmd, func(ctx context.Context, client *mq.Client, topic, group string) error {
		if yes || r.dryRun {
			return a.repair(ctx, client, topic, group, r)
		}
		counter := r.picker()
		if err := a.readDeadLetters(ctx, client, topic, group, counter, func(*mq.Delivery) error { return nil }); err != nil {
			return err
		}
		if counter.picked == 0 {
			return cmp.Or(a.reportRepair(r, 0), counter.missingIDs())
		}
		if err := a.confirm(ctx, false, "This discards %s for good.", plural(counter.picked, "dead letter")); err != nil {
			return err
		}
		// The answer was for these alone, however long it took.
		agreed := r.picker()
		agreed.began, agreed.notAfter, agreed.limit = counter.began, counter.newest, positive(counter.picked)
		return cmp.Or(a.take(ctx, client, topic, group, r, agreed), counter.missingIDs())
	})
}

func (a *app) repair(ctx context.Context, client *mq.Client, topic, group string, r *repair, opts ...mq.RedriveOption) error {
	p := r.picker()
	if !r.dryRun {
		return a.take(ctx, client, topic, group, r, p, opts...)
	}
	if err := a.listDeadLetters(ctx, client, topic, group, p); err != nil {
		return err
	}
	a.console.say("Nothing was changed. Without --dry-run, this would %s %s.", r.verb, plural(p.picked, "dead letter"))
	return p.missingIDs()
}

// take ends at the limit, rather than reading all the dead letters behind it.
func (a *app) take(ctx context.Context, client *mq.Client, topic, group string, r *repair, p *picker, opts ...mq.RedriveOption) error {
	taking, stop := context.WithCancel(ctx)
	defer stop()
	var soFar atomic.Int64
	pace := pacer{rate: int(r.rate)}
	opts = append(opts,
		mq.RedriveIf(func(d *mq.Delivery) bool { return p.pick(d) && pace.wait(taking) == nil }),
		mq.RedriveProgress(func(n int) {
			if soFar.Store(int64(n)); n == int(p.limit) {
				stop()
			}
		}))
	stopProgress := a.console.progress(func() string { return r.past + " " + plural(soFar.Load(), "dead letter") })
	n, err := r.call(client, taking, topic, group, opts...)
	stopProgress()
	switch {
	case err != nil && n == 0:
		return err
	case err == nil, n == int(p.limit) && errors.Is(err, context.Canceled):
		err = p.missingIDs()
	}
	return cmp.Or(a.reportRepair(r, n), err)
}

func (a *app) reportRepair(r *repair, n int) error {
	return a.printResult(map[string]int{r.jsonKey: n}, []string{r.past + " " + plural(n, "dead letter") + "."})
}

// pacer spaces calls out to a rate, or with 0 not at all.
type pacer struct {
	rate int
	next time.Time
}

// pacerSlack is how far a pacer catches up, since sleeps run long.
const pacerSlack = 10 * time.Millisecond

func (p *pacer) wait(ctx context.Context) error {
	if p.rate == 0 {
		return nil
	}
	if time.Since(p.next) > pacerSlack {
		p.next = time.Now()
	}
	due := p.next
	p.next = due.Add(time.Second / time.Duration(p.rate))
	return cmp.Or(ctx.Err(), backoff.Sleep(ctx, time.Until(due)))
}

func (a *app) dlqEditCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "edit",
		Short: "Change one dead letter, and return it to its group",
		Long: `Change the dead letter with an ID, and return it to its own group alone. What no
flag names stays as it was. If several have that ID, this takes one of them.`,
		Example: `  mq dlq edit orders billing --id order-41 --body '{"currency": "EUR"}'
  mq dlq edit orders billing --id order-41 --file fixed.json -H fixed-by=ann`,
	}
	flags := cmd.Flags()
	var (
		id      = flags.String("id", "", "the dead letter's `ID`")
		body    = flags.String("body", "", "its new `BODY`")
		file    = flags.StringP("file", "f", "", "take its new body from this `FILE` (- is standard input)")
		key     = flags.StringP("key", "k", "", "its new `KEY`")
		tag     = flags.String("tag", "", "its new `TAG`")
		set     = flags.StringArrayP("header", "H", nil, "set a header, as `NAME=VALUE` (repeatable)")
		removed = flags.StringArray("remove-header", nil, "remove the header with this `NAME` (repeatable)")
	)
	_ = cmd.MarkFlagRequired("id")
	_ = cmd.RegisterFlagCompletionFunc("file", cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault))
	cmd.MarkFlagsMutuallyExclusive("body", "file")
	cmd.MarkFlagsOneRequired("body", "file", "key", "tag", "header", "remove-header")

	return a.onDeadLetters(cmd, func(ctx context.Context, client *mq.Client, topic, group string) error {
		headers, err := parseHeaders(*set)
		newBody := []byte(*body)
		if err == nil && flags.Changed("file") {
			newBody, err = a.readBody(ctx, *file, client.Capabilities())
		}
		if err != nil {
			return err
		}
		return a.repair(ctx, client, topic, group, redriveOf(&selection{ids: []string{*id}, limit: 1}), mq.RedriveEdit(func(m *mq.Message) error {
			if flags.Changed("body") || flags.Changed("file") {
				m.Body = newBody
			}
			if flags.Changed("key") {
				m.Key = *key
			}
			if flags.Changed("tag") {
				m.Tag = *tag
			}
			for _, name := range *removed {
				if _, has := m.Headers[name]; !has {
					return fmt.Errorf("%w: it has no header %q", mq.ErrInvalid, name)
				}
			}
			for _, name := range *removed {
				delete(m.Headers, name)
			}
			maps.Copy(m.Headers, headers)
			return nil
		}))
	})
}
