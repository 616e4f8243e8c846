package main

import (
	"context"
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
	History            bool    `json:"history"`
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
			Ordering: caps.Ordering, NativeTransactions: caps.NativeTransactions, Stats: caps.Stats, History: caps.History,
			MaxHandlerTime: milliseconds(caps.MaxHandlerTime), MaxInFlight: caps.MaxInFlight,
		},
		[]string{"Broker", strings.TrimSpace(caps.Broker + " " + caps.Version)},
		[]string{"Round trip", took.Round(time.Microsecond).String()},
		[]string{"Largest message", plural(caps.MaxMessageSize, "byte")},
		[]string{"Ordering", yesNo[caps.Ordering]},
		[]string{"Native transactions", yesNo[caps.NativeTransactions]},
		[]string{"Stats", yesNo[caps.Stats]},
		[]string{"History", yesNo[caps.History]},
		[]string{"Longest handler", handlerTime},
		[]string{"Most in flight", inFlight},
	)
}

func (a *app) topicsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "topics",
		Short: "List the topics, without those that mq derives",
		Args:  cobra.NoArgs,
		RunE: a.action(func(ctx context.Context, _ []string) error {
			return a.connected(ctx, func(client *mq.Client) error {
				topics, err := client.Topics(ctx)
				if err != nil {
					return err
				}
				for _, topic := range topics {
					if err := a.printResult(map[string]string{"topic": topic}, []string{topic}); err != nil {
						return err
					}
				}
				if len(topics) == 0 && !a.json {
					a.console.say("No topics.")
				}
				return nil
			})
		}),
	}
}

// maxPeek bounds the messages that peek holds in memory.
const maxPeek = 1000

func (a *app) peekCommand() *cobra.Command {
	var count int
	cmd := &cobra.Command{
		Use:   "peek TOPIC GROUP",
		Short: "Show messages that wait in a group, and leave them there",
		Long: `Show the first messages that wait in a group. They stay there, at no cost in
attempts. The table shortens bodies; --json has them whole.`,
		Args: cobra.ExactArgs(2),
		RunE: a.action(func(ctx context.Context, args []string) error {
			if count < 1 || count > maxPeek {
				return usageError("--count needs 1 to %d", maxPeek)
			}
			return a.connected(ctx, func(client *mq.Client) error { return a.peek(ctx, client, args[0], args[1], count) })
		}),
	}
	cmd.Flags().IntVarP(&count, "count", "n", 10, "show at most `N` messages")
	return cmd
}

func (a *app) peek(ctx context.Context, client *mq.Client, topic, group string, count int) error {
	waiting, err := client.Peek(ctx, topic, group, count)
	if err != nil {
		return err
	}
	list := listing{app: a, heading: []string{"ID", "PUBLISHED", "ATTEMPT", "KEY", "TAG", "BODY"}}
	for _, d := range waiting {
		err := list.add(toJSON(d), d.ID, formatTime(d.Timestamp), strconv.Itoa(d.Attempts), d.Key, d.Tag, shorten(d.Body, cellWidth))
		if err != nil {
			return err
		}
	}
	return list.end("No message is ready.")
}
