package main

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

func (a *app) dlqCommand() *cobra.Command {
	return parentCommand("dlq", "List, redrive, edit or discard dead letters and parked transactions",
		a.dlqListCommand(), a.dlqSummaryCommand(), a.dlqRedriveCommand(), a.dlqEditCommand(), a.dlqDiscardCommand())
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

// selection is the dead letters that a command is to act on: those that pass every flag.
type selection struct {
	ids                  []string
	errorText            string
	olderThan, newerThan age
	limit                positive
}

func addSelectionFlags(cmd *cobra.Command) *selection {
	var s selection
	flags := cmd.Flags()
	flags.StringArrayVar(&s.ids, "id", nil, "only the dead letter with this `ID` (repeatable)")
	flags.StringVar(&s.errorText, "error", "", "only those whose error has this `TEXT`, in upper or lower case, or as summary shows it")
	flags.Var(&s.olderThan, "older-than", "only those that were dead-lettered more than this `AGE` ago, such as 90m or 7d")
	flags.Var(&s.newerThan, "newer-than", "only those that were dead-lettered less than this `AGE` ago")
	flags.VarP(&s.limit, "count", "n", "at most `N` (default all)")
	return &s
}

// picker applies a selection to one pass through the dead letters.
type picker struct {
	selection
	began    time.Time
	notAfter time.Time // unless zero, later dead letters are passed over

	seenID map[string]bool // has each of ids
	picked int
	newest time.Time // of those picked
}

func (s *selection) picker() *picker {
	p := &picker{selection: *s, began: time.Now(), seenID: map[string]bool{}}
	for _, id := range s.ids {
		p.seenID[id] = false
	}
	return p
}

func (p *picker) full() bool { return p.limit > 0 && p.picked >= int(p.limit) }

// pick passes over a dead letter of unknown age if an age was asked for.
func (p *picker) pick(d *mq.Delivery) bool {
	if _, asked := p.seenID[d.ID]; asked {
		p.seenID[d.ID] = true
	} else if len(p.ids) > 0 {
		return false
	}
	why := causeOf(d)
	switch waited := age(p.began.Sub(why.At)); {
	case p.full(),
		!p.notAfter.IsZero() && why.At.After(p.notAfter),
		p.errorText != "" && !mentions(why.Error, p.errorText),
		p.olderThan > 0 && (why.At.IsZero() || waited <= p.olderThan),
		p.newerThan > 0 && (why.At.IsZero() || waited >= p.newerThan):
		return false
	}
	if p.picked++; why.At.After(p.newest) {
		p.newest = why.At
	}
	return true
}

// mentions also takes text that was copied from a table: masked, spelt out or cut short.
func mentions(errorText, text string) bool {
	text = strings.ToLower(cmp.Or(strings.TrimSuffix(text, "…"), text))
	has := func(shown string) bool { return strings.Contains(strings.ToLower(shown), text) }
	return has(errorText) || has(printable(errorText, "")) || strings.Contains(text, "*") && has(printable(patternOf(errorText), ""))
}

// missingIDs is an error if a whole pass has not come upon each of the IDs.
func (p *picker) missingIDs() error {
	missing := slices.DeleteFunc(slices.Sorted(maps.Keys(p.seenID)), func(id string) bool { return p.seenID[id] })
	if len(missing) == 0 || p.full() {
		return nil
	}
	return failure(exitNotFound, "%d of %s not found among the dead letters: %q", len(missing), plural(len(p.seenID), "ID"), missing)
}

func causeOf(d *mq.Delivery) *mq.DeadLetter { return cmp.Or(d.DeadLetter, &mq.DeadLetter{}) }

// readDeadLetters calls visit with each that p picks, and consumes none.
func (a *app) readDeadLetters(ctx context.Context, client *mq.Client, topic, group string, p *picker, visit func(*mq.Delivery) error) error {
	var read atomic.Int64
	defer a.console.progress(func() string { return "Read " + plural(read.Load(), "dead letter") })()
	for d, err := range client.DeadLetters(ctx, topic, group) {
		if read.Add(1); err == nil && p.pick(d) {
			err = visit(d)
		}
		if err != nil || p.full() {
			return err
		}
	}
	return nil
}

func (a *app) dlqListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List dead letters, and leave them where they are",
		Long: `List a group's dead letters, or the transactions whose outcome stayed unknown.
Nothing is consumed. The table shortens errors and bodies; --json has them whole.`,
		Example: `  mq dlq list orders billing --error timeout --newer-than 2h
  mq dlq list --parked checkout --json`,
	}
	chosen := addSelectionFlags(cmd)
	return a.onDeadLetters(cmd, func(ctx context.Context, client *mq.Client, topic, group string) error {
		p := chosen.picker()
		if err := a.listDeadLetters(ctx, client, topic, group, p); err != nil {
			return err
		}
		return p.missingIDs()
	})
}

func (a *app) listDeadLetters(ctx context.Context, client *mq.Client, topic, group string, p *picker) error {
	if a.stdoutIsTerminal {
		a.stdout = a.console.sharedWith(a.stdout)
	}
	list := listing{app: a, heading: []string{"ID", "DEAD-LETTERED", "PUBLISHED", "ATTEMPTS", "ERROR", "BODY"}}
	err := a.readDeadLetters(ctx, client, topic, group, p, func(d *mq.Delivery) error {
		why := causeOf(d)
		return list.add(toJSON(d), d.ID, formatTime(why.At), formatTime(d.Timestamp), strconv.Itoa(why.Attempts),
			shorten([]byte(why.Error), cellWidth), shorten(d.Body, cellWidth))
	})
	if err != nil {
		return errors.Join(err, list.flush())
	}
	return list.end("No dead letters found.")
}

// maxErrorKinds keeps a summary's memory flat when every error is different.
const maxErrorKinds, otherErrors = 1000, "(other errors)"

type errorKind struct {
	Error string    `json:"error"`
	Count int       `json:"count"`
	First time.Time `json:"first,omitzero"`
	Last  time.Time `json:"last,omitzero"`
}

// errorKinds are keyed by their pattern.
type errorKinds map[string]*errorKind

var wordWithDigit = regexp.MustCompile(`[[:alnum:]]*\d[[:alnum:]]*(-[[:alnum:]]+)*`)

// patternOf masks IDs, ports and the like. Short numbers stay, as they may be a status.
func patternOf(text string) string {
	return wordWithDigit.ReplaceAllStringFunc(text, func(word string) string {
		if len(word) > 3 {
			return "*"
		}
		return word
	})
}

func (kinds errorKinds) add(why *mq.DeadLetter) {
	text, pattern := why.Error, patternOf(why.Error)
	if kinds[pattern] == nil && len(kinds) >= maxErrorKinds {
		text, pattern = otherErrors, otherErrors
	}
	kind := kinds[pattern]
	if kind == nil {
		kind = &errorKind{Error: text}
		kinds[pattern] = kind
	}
	if kind.Count++; kind.Error != text {
		kind.Error = pattern
	}
	if !why.At.IsZero() && (kind.First.IsZero() || why.At.Before(kind.First)) {
		kind.First = why.At
	}
	if why.At.After(kind.Last) {
		kind.Last = why.At
	}
}

func (a *app) dlqSummaryCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "summary",
		Short: "Count dead letters by their error",
		Long: `Count dead letters by their error, the commonest first. Errors that differ only in
an ID or a long number count as one, with * in its place. Nothing is consumed.`,
		Example: `  mq dlq summary orders billing --newer-than 1d`,
	}
	chosen := addSelectionFlags(cmd)
	return a.onDeadLetters(cmd, func(ctx context.Context, client *mq.Client, topic, group string) error {
		kinds, p := errorKinds{}, chosen.picker()
		err := a.readDeadLetters(ctx, client, topic, group, p, func(d *mq.Delivery) error { kinds.add(causeOf(d)); return nil })
		if err != nil {
			return err
		}
		list := listing{app: a, heading: []string{"COUNT", "FIRST", "LAST", "ERROR"}}
		commonestFirst := func(a, b *errorKind) int { return cmp.Or(b.Count-a.Count, strings.Compare(a.Error, b.Error)) }
		for _, kind := range slices.SortedFunc(maps.Values(kinds), commonestFirst) {
			if err := list.add(kind, strconv.Itoa(kind.Count), formatTime(kind.First), formatTime(kind.Last), shorten([]byte(kind.Error), 3*cellWidth)); err != nil {
				return err
			}
		}
		return cmp.Or(list.end("No dead letters found."), p.missingIDs())
	})
}
