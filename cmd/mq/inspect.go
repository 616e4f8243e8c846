package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
)

func (a *app) pingCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "ping",
		Short: "Reach the broker, and show its version and capabilities",
		Args:  cobra.NoArgs,
		RunE: a.action(func(ctx context.Context, _ []string) error {
			return a.connected(ctx, func(client *mq.Client) error { return a.ping(ctx, client) })
		}),
	}
}

type pingJSON struct {
	Broker             string  `json:"broker"`
	Version            string  `json:"version"`
	RoundTrip          float64 `json:"round_trip_ms"`
	MaxMessageSize     int     `json:"max_message_size"`
	Ordering           bool    `json:"ordering"`
	NativeTransactions bool    `json:"native_transactions"`
	Stats              bool    `json:"stats"`
	MaxHandlerTime     float64 `json:"max_handler_time_ms"`
	MaxInFlight        int     `json:"max_in_flight"`
}

func (a *app) ping(ctx context.Context, client *mq.Client) error {
	start := time.Now()
	if err := client.Ping(ctx); err != nil {
		return err
	}
	took, caps := time.Since(start), client.Capabilities()
	yesNo := map[bool]string{true: "yes", false: "no"}
	handlerTime, inFlight := "unlimited", "unlimited"
	if caps.MaxHandlerTime > 0 {
		handlerTime = caps.MaxHandlerTime.String()
	}
	if caps.MaxInFlight > 0 {
		inFlight = strconv.Itoa(caps.MaxInFlight)
	}
	return a.printResult(
		pingJSON{
			Broker: caps.Broker, Version: caps.Version, RoundTrip: milliseconds(took), MaxMessageSize: caps.MaxMessageSize,
			Ordering: caps.Ordering, NativeTransactions: caps.NativeTransactions, Stats: caps.Stats,
			MaxHandlerTime: milliseconds(caps.MaxHandlerTime), MaxInFlight: caps.MaxInFlight,
		},
		[]string{"Broker", strings.TrimSpace(caps.Broker + " " + caps.Version)},
		[]string{"Round trip", took.Round(time.Microsecond).String()},
		[]string{"Largest message", plural(caps.MaxMessageSize, "byte")},
		[]string{"Ordering", yesNo[caps.Ordering]},
		[]string{"Native transactions", yesNo[caps.NativeTransactions]},
		[]string{"Stats", yesNo[caps.Stats]},
		[]string{"Longest handler", handlerTime},
		[]string{"Most in flight", inFlight},
	)
}

func (a *app) statsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "stats TOPIC [GROUP...]",
		Short: "Count the messages of a topic's groups",
		Long: `Count the messages of the named groups, or of all where the broker can list them.
A count that the broker does not tell is "-", and null in JSON. Nothing is created.`,
		Args: cobra.MinimumNArgs(1),
		RunE: a.action(func(ctx context.Context, args []string) error {
			return a.connected(ctx, func(client *mq.Client) error { return a.stats(ctx, client, args[0], args[1:]) })
		}),
	}
}

type statsJSON struct {
	Group       string `json:"group"`
	Ready       *int64 `json:"ready"`
	InFlight    *int64 `json:"in_flight"`
	Delayed     *int64 `json:"delayed"`
	DeadLetters *int64 `json:"dead_letters"`
}

func statsToJSON(s mq.GroupStats) statsJSON {
	return statsJSON{s.Group, known(s.Ready), known(s.InFlight), known(s.Delayed), known(s.DeadLetters)}
}

func (a *app) stats(ctx context.Context, client *mq.Client, topic string, groups []string) error {
	all, err := client.Stats(ctx, topic, groups...)
	switch {
	case errors.Is(err, mq.ErrUnsupported) && len(groups) == 0 && client.Capabilities().Stats:
		return fmt.Errorf("%w\nUsage: mq stats %s GROUP [GROUP...]", err, topic)
	case err != nil:
		return err
	case len(all) == 0:
		a.console.say("%s has no groups.", topic)
		return nil
	case a.json:
		for _, s := range all {
			if err := a.printJSON(statsToJSON(s)); err != nil {
				return err
			}
		}
		return nil
	}
	rows := [][]string{{"GROUP", "READY", "IN FLIGHT", "DELAYED", "DEAD LETTERS"}}
	for _, s := range all {
		rows = append(rows, []string{s.Group, formatCount(s.Ready), formatCount(s.InFlight), formatCount(s.Delayed), formatCount(s.DeadLetters)})
	}
	return a.printTable(rows)
}
