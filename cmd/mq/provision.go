package main

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
)

// provisionTimeout allows for hundreds of replicated queues on a busy broker.
const provisionTimeout = 10 * time.Minute

type provisionFlags struct {
	needs                      mq.Needs
	shared, ordered, broadcast []string
	respond                    []string
	apply, all                 bool
}

func (a *app) provisionCommand() *cobra.Command {
	var f provisionFlags
	cmd := &cobra.Command{
		Use:   "provision",
		Short: "List or create the topics, groups and grants that an application needs",
		Long: `List all that a broker must have for an application that may not create things
itself, what lies behind retries, dead letters and transactions included.

Nothing changes without --apply, which creates whatever is missing and needs an
administrator's credentials in the URL. Each flag but --user may be repeated.`,
		Example: `  mq provision --publish orders --subscribe orders/billing
  mq provision --publish orders --producer-group checkout --user shop --apply`,
		Args: cobra.NoArgs,
		RunE: a.action(func(ctx context.Context, _ []string) error {
			if err := f.addSubscriptions(); err != nil {
				return err
			}
			return a.connected(ctx, func(client *mq.Client) error { return a.provision(ctx, client, &f) })
		}),
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&f.needs.Publish, "publish", nil, "it publishes to this `TOPIC`")
	flags.StringSliceVar(&f.shared, "subscribe", nil, "it subscribes to this `TOPIC/GROUP`")
	flags.StringSliceVar(&f.ordered, "ordered", nil, "it subscribes in order to this `TOPIC/GROUP`, which --apply makes an ordered group")
	flags.StringSliceVar(&f.broadcast, "broadcast", nil, "it subscribes to the broadcasts of this `TOPIC/GROUP`")
	flags.StringSliceVar(&f.needs.ProducerGroups, "producer-group", nil, "it sends transactions as this producer `GROUP`")
	flags.StringSliceVar(&f.needs.Request, "request", nil, "it sends requests to this `TOPIC`")
	flags.StringSliceVar(&f.respond, "respond", nil, "it answers requests as this `TOPIC/GROUP`")
	flags.StringVar(&f.needs.User, "user", "", "its `ACCOUNT`, which is to be granted all this")
	flags.BoolVar(&f.apply, "apply", false, "create what is missing")
	flags.BoolVar(&f.all, "all", false, "list each part of RabbitMQ's delay ladder, as --json does")
	cmd.MarkFlagsOneRequired("publish", "subscribe", "ordered", "broadcast", "producer-group", "request", "respond")
	return cmd
}

func (f *provisionFlags) addSubscriptions() error {
	for _, kind := range []struct {
		names   []string
		into    *[]mq.SubscriptionNeeds
		options []mq.SubscribeOption
	}{
		{f.shared, &f.needs.Subscribe, nil},
		{f.respond, &f.needs.Respond, nil},
		{f.ordered, &f.needs.Subscribe, []mq.SubscribeOption{mq.WithOrdering()}},
		{f.broadcast, &f.needs.Subscribe, []mq.SubscribeOption{mq.WithBroadcast()}},
	} {
		for _, name := range kind.names {
			topic, group, found := strings.Cut(name, "/")
			if !found {
				return usageError("subscription %q: write it as TOPIC/GROUP", name)
			}
			*kind.into = append(*kind.into, mq.SubscriptionNeeds{Topic: topic, Group: group, Options: kind.options})
		}
	}
	return nil
}

type resourceJSON struct {
	Kind   string `json:"kind"`
	Name   string `json:"name"`
	Detail string `json:"detail,omitempty"`
}

func (a *app) provision(ctx context.Context, client *mq.Client, f *provisionFlags) error {
	plan, err := client.Plan(ctx, f.needs)
	if err != nil {
		return err
	}
	if !f.all && !a.json {
		plan = sumUpLadder(plan)
	}
	if err := a.printPlan(plan); err != nil {
		return err
	}
	switch {
	case len(plan) == 0:
		a.console.say("This broker needs nothing made beforehand.")
	case !f.apply:
		a.console.say("Nothing was changed. Add --apply to create what is missing.")
	default:
		stopProgress := a.console.progress(func() string { return "Creating what is missing" })
		creating, cancel := context.WithTimeout(ctx, provisionTimeout)
		defer cancel()
		err = client.Provision(creating, f.needs)
		if stopProgress(); err == nil {
			a.console.say("All of it now exists.")
		}
	}
	return err
}

// ladderName starts the names in which RabbitMQ's delayed messages wait. Those under
// "/due/" belong to one topic or group, and the rest are the same for every application.
const ladderName = "mq/delay1"

// sumUpLadder puts one line in the place of hundreds.
func sumUpLadder(plan []mq.Resource) (short []mq.Resource) {
	counts, place := map[string]int{}, 0
	for _, r := range plan {
		name := r.Name
		if _, to, isBinding := strings.Cut(name, " -> "); isBinding {
			name = to
		}
		if !strings.HasPrefix(name+"/", ladderName+"/") || strings.HasPrefix(name, ladderName+"/due/") {
			short = append(short, r)
			continue
		}
		counts[r.Kind]++
		place = len(short)
	}
	if len(counts) == 0 {
		return plan
	}
	var parts []string
	for _, kind := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, plural(counts[kind], kind))
	}
	return slices.Insert(short, place, mq.Resource{Kind: "ladder", Name: ladderName, Detail: strings.Join(parts, ", ") + " for delays and retries; --all lists them"})
}

func (a *app) printPlan(plan []mq.Resource) error {
	rows := [][]string{{"KIND", "NAME", "DETAIL"}}
	for _, r := range plan {
		if !a.json {
			rows = append(rows, []string{r.Kind, r.Name, r.Detail})
		} else if err := a.printJSON(resourceJSON(r)); err != nil {
			return err
		}
	}
	if len(rows) == 1 {
		return nil
	}
	return a.printTable(rows)
}
