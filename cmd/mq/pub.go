package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
)

type pubFlags struct {
	message      mq.Message
	headers      []string
	at           string
	file, lines  string
	keySeparator string
	fromLine     int
}

func (a *app) pubCommand() *cobra.Command {
	var f pubFlags
	cmd := &cobra.Command{
		Use:   "pub TOPIC [BODY]",
		Short: "Publish an argument, a file, or a message for each line",
		Long: `Publish BODY or --file as one message, and print its ID.

With neither, publish a message for each line of standard input or --lines. Blank
lines are skipped, and lines with the same key keep their order. At the first line
that fails it stops, and says which lines were published and which were not.`,
		Example: `  mq pub orders '{"order": 42}' --key customer-7 -H source=shop
  mq pub reports --file report.pdf --delay 2h
  mq pub orders < orders.jsonl
  mq pub orders --lines orders.tsv --key-separator '\t'`,
		Args: cobra.RangeArgs(1, 2),
	}
	flags := cmd.Flags()
	flags.StringVarP(&f.file, "file", "f", "", "publish this `FILE` as one message, byte for byte (- is standard input)")
	flags.StringVar(&f.lines, "lines", "-", "publish each line of this `FILE` (- is standard input)")
	flags.IntVar(&f.fromLine, "from-line", 1, "start at line `N`, to resume")
	flags.StringVar(&f.keySeparator, "key-separator", "", "take each line's key from before this `TEXT` (\\t is a tab)")
	flags.StringVar(&f.message.ID, "id", "", "the `ID` of a single message (default random)")
	flags.StringVarP(&f.message.Key, "key", "k", "", "the `KEY`, which decides the order in an ordered group")
	flags.StringVar(&f.message.Tag, "tag", "", "the `TAG`, by which a group may select")
	flags.StringArrayVarP(&f.headers, "header", "H", nil, "a header, as `NAME=VALUE` (repeatable)")
	flags.FuncP("delay", "d", "deliver after this `DURATION`, such as 90s or 2d", func(text string) (err error) {
		f.message.Delay, err = parseDuration(text)
		return err
	})
	flags.StringVar(&f.at, "at", "", "deliver at this `TIME`, such as 2030-01-31T09:00:00+01:00")
	cmd.MarkFlagsMutuallyExclusive("delay", "at")
	cmd.MarkFlagsMutuallyExclusive("key", "key-separator")
	for _, name := range []string{"file", "lines"} {
		_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault))
	}

	cmd.RunE = a.action(func(ctx context.Context, args []string) error {
		topic, hasBody, hasFile := args[0], len(args) == 2, flags.Changed("file")
		single := hasBody || hasFile
		switch {
		case hasBody && hasFile:
			return usageError("give BODY or --file, not both")
		case single && (flags.Changed("lines") || flags.Changed("from-line") || flags.Changed("key-separator")):
			return usageError("--lines, --from-line and --key-separator are for lines, not for BODY or --file")
		case !single && flags.Changed("id"):
			return usageError("--id is for a single message: give BODY or --file")
		case f.fromLine < 1:
			return usageError("--from-line counts from 1")
		case hasBody && args[1] == "-":
			return usageError("for standard input, leave BODY out for a message a line, or write --file - for one message")
		}
		if err := f.completeMessage(topic); err != nil {
			return err
		}
		return a.connected(ctx, func(client *mq.Client) (err error) {
			switch {
			case hasBody:
				f.message.Body = []byte(args[1])
			case hasFile:
				if f.message.Body, err = a.readBody(ctx, f.file, client.Capabilities()); err != nil {
					return err
				}
			default:
				return a.pubLines(ctx, client, topic, &f)
			}
			return a.pubOne(ctx, client, topic, f.message)
		})
	})
	return cmd
}

// completeMessage fills in and checks all but the body.
func (f *pubFlags) completeMessage(topic string) (err error) {
	if f.message.Headers, err = parseHeaders(f.headers); err != nil {
		return err
	}
	if f.message.Delay < 0 {
		return usageError("--delay is negative")
	}
	if f.at != "" {
		if f.message.DeliverAt, err = parseTime(f.at); err != nil {
			return usageError("--at %q: %v", f.at, err)
		}
	}
	return f.message.Validate(topic)
}

func parseHeaders(flags []string) (map[string]string, error) {
	headers := map[string]string{}
	for _, header := range flags {
		name, value, found := strings.Cut(header, "=")
		if !found || strings.Contains(name, ": ") {
			return nil, usageError("header %q: write it as NAME=VALUE", header)
		}
		if _, repeated := headers[name]; repeated {
			return nil, usageError("header %q is given twice", name)
		}
		headers[name] = value
	}
	return headers, nil
}

func (a *app) pubOne(ctx context.Context, client *mq.Client, topic string, msg mq.Message) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	id, err := client.Publish(a.graceCtx, topic, msg)
	if errors.Is(err, mq.ErrUnconfirmed) {
		return fmt.Errorf("%w\nThe message may have been stored. To send it again as the same message, add --id %s", err, id)
	}
	if err != nil {
		return err
	}
	return a.printResult(struct {
		ID string `json:"id"`
	}{id}, []string{id})
}

func (a *app) readBody(ctx context.Context, name string, caps mq.Capabilities) ([]byte, error) {
	input, err := a.open(ctx, name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = input.Close() }()
	body, err := io.ReadAll(io.LimitReader(input, int64(caps.MaxMessageSize)+1))
	if err == nil && len(body) > caps.MaxMessageSize {
		err = tooLarge("the file", caps)
	}
	return body, err
}

func tooLarge(what string, caps mq.Capabilities) error {
	return failure(exitRefused, "%s has more than %d bytes, the limit on this %s broker", what, caps.MaxMessageSize, caps.Broker)
}

// open returns a file, or standard input for "-", whose reads end when ctx does.
func (a *app) open(ctx context.Context, name string) (io.ReadCloser, error) {
	source := io.NopCloser(a.stdin)
	if name != "-" {
		file, err := os.Open(name)
		if err != nil {
			return nil, usageError("%v", err)
		}
		source = file
	} else if a.stdinIsTerminal {
		a.console.say("Reading standard input; end with Ctrl-D.")
	}
	return interruptible(ctx, source), nil
}

// interruptible returns source, with reads that end when ctx does.
func interruptible(ctx context.Context, source io.ReadCloser) io.ReadCloser {
	reader, writer := io.Pipe()
	stop := context.AfterFunc(ctx, func() { writer.CloseWithError(ctx.Err()) })
	go func() {
		defer stop()
		_, err := io.Copy(writer, source)
		writer.CloseWithError(errors.Join(err, source.Close()))
	}()
	return reader
}
