package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"runtime/debug"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
)

// grace is how long a command that is ending waits for the work under way.
const grace = 10 * time.Second

// process is all that a run takes from its surroundings.
type process struct {
	args           []string
	getenv         func(name string) string
	stdin          io.Reader
	stdout, stderr io.Writer

	stdinIsTerminal, stdoutIsTerminal, stderrIsTerminal bool
}

// app is what the commands share.
type app struct {
	process
	console *console
	url     string
	json    bool
	parsed  bool // cobra has accepted the command line

	// graceCtx ends a grace period after Ctrl-C. All that waits shares that one period.
	graceCtx context.Context
}

// run carries out a command line, and returns its exit code. Ending ctx is Ctrl-C.
func run(ctx context.Context, p process) int {
	secrets := secretsIn(p.args)
	graceCtx, cancel := withGrace(ctx)
	defer cancel()
	a := &app{process: p, graceCtx: graceCtx, console: &console{out: redactor{p.stderr, secrets}, terminal: p.stderrIsTerminal}}
	root := a.root()
	root.SetArgs(append([]string{}, p.args...)) // nil would mean os.Args
	root.SetOut(redactor{p.stdout, secrets})
	root.SetErr(a.console)

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return exitOK
	}
	code := exitCode(err)
	if !a.parsed {
		code = exitUsage
	}
	if code != exitBrokenPipe {
		a.console.say("mq: %s", strings.TrimPrefix(secrets.Replace(describe(err)), "mq: "))
	}
	if !a.parsed {
		a.console.say("Usage: %s\nRun '%s --help' for more.", cmd.UseLine(), cmd.CommandPath())
	}
	return code
}

func (a *app) root() *cobra.Command {
	root := &cobra.Command{
		Use:   "mq",
		Short: "Publish, consume, inspect and move messages on NSQ, RabbitMQ, RocketMQ, NATS and Kafka",
		Long: `Publish, consume, inspect and move messages on NSQ, RabbitMQ, RocketMQ, NATS and Kafka.

Name the broker with MQ_URL or --url. Other users of a machine can see a flag,
so a URL with a password belongs in MQ_URL.

` + exitCodeHelp,
		Example: `  export MQ_URL=nsq://localhost:4150    # or amqp://…, rocketmq://…, nats://…, kafka://…
  mq pub orders '{"order": 42}'
  mq sub orders billing --create --count 1
  mq stats --watch`,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	if build, ok := debug.ReadBuildInfo(); ok {
		root.Version = build.Main.Version
	}
	// MQ_URL is not the flag's default, since help would show that.
	root.PersistentFlags().StringVar(&a.url, "url", "", "the broker's `URL` (default $MQ_URL)")
	root.PersistentFlags().BoolVar(&a.json, "json", false, "print one JSON object a line")
	root.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	root.AddCommand(a.pubCommand(), a.subCommand(), a.pingCommand(), a.topicsCommand(), a.statsCommand(), a.peekCommand(),
		a.dlqCommand(), a.purgeCommand(), a.rewindCommand(), a.deleteCommand(), a.moveCommand(), a.exporterCommand(), a.benchCommand(), a.provisionCommand())
	return root
}

// action adapts the body of a command to cobra.
func (a *app) action(body func(ctx context.Context, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		a.parsed = true
		// An unset variable in a script must not send it to the environment's broker, or widen a choice.
		for _, name := range []string{"url", "to", "to-group", "error", "listen", "at", "key-separator", "body"} {
			if flag := cmd.Flags().Lookup(name); flag != nil && flag.Changed && flag.Value.String() == "" {
				return usageError("--%s is empty", name)
			}
		}
		a.url = cmp.Or(a.url, a.getenv("MQ_URL"))
		return body(cmd.Context(), args)
	}
}

// parentCommand only holds others.
func parentCommand(name, short string, children ...*cobra.Command) *cobra.Command {
	var names []string
	for _, child := range children {
		names = append(names, child.Name())
	}
	cmd := &cobra.Command{
		Use:   name + " COMMAND",
		Short: short,
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return fmt.Errorf("%s needs a command: %s", name, strings.Join(names, ", "))
		},
	}
	cmd.AddCommand(children...)
	return cmd
}

// connected calls use with a client for the broker of --url.
func (a *app) connected(ctx context.Context, use func(*mq.Client) error) error {
	if a.url == "" {
		return usageError("no broker: set MQ_URL or --url, as in nsq://localhost:4150, amqp://localhost, rocketmq://localhost, nats://localhost or kafka://localhost")
	}
	return a.connectedTo(ctx, a.url, use)
}

func (a *app) connectedTo(ctx context.Context, url string, use func(*mq.Client) error) error {
	client, err := mq.Open(ctx, url, mq.WithLogger(slog.New(slog.NewTextHandler(a.console, nil))))
	if err != nil {
		return err
	}
	err = use(client)

	closing, cancel := context.WithTimeout(a.graceCtx, grace)
	defer cancel()
	closeErr := client.Shutdown(closing)
	if closeErr != nil && ctx.Err() != nil {
		closeErr = failure(exitInterrupted, "interrupted: %s", strings.ReplaceAll(closeErr.Error(), context.Canceled.Error(), "out of time"))
	}
	// What a failed command left unfinished, it has reported itself.
	return cmp.Or(err, closeErr)
}

// withGrace returns a context that outlives ctx by the grace period.
func withGrace(ctx context.Context) (context.Context, context.CancelFunc) {
	graceCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		select {
		case <-ctx.Done():
		case <-graceCtx.Done():
		}
		select {
		case <-time.After(grace):
			cancel()
		case <-graceCtx.Done():
		}
	}()
	return graceCtx, cancel
}

// describe words an error for people, to whom a cancelled context is Ctrl-C.
func describe(err error) string {
	if errors.Is(err, context.Canceled) {
		return strings.ReplaceAll(err.Error(), context.Canceled.Error(), "interrupted")
	}
	return err.Error()
}
