// Command mq publishes, consumes, inspects and moves messages on NSQ, RabbitMQ and
// RocketMQ. Run "mq help", or see docs/cli.md.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/term"

	_ "github.com/mq/mq/mem"
	_ "github.com/mq/mq/nsq"
	_ "github.com/mq/mq/rabbit"
	_ "github.com/mq/mq/rocket"
)

func main() {
	// A closed pipe must be a write error, so that sub can hand its messages back.
	signal.Ignore(syscall.SIGPIPE)

	ctx, interrupt := context.WithCancel(context.Background())
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		<-signals
		interrupt()
		<-signals
		os.Exit(exitInterrupted)
	}()

	os.Exit(run(ctx, process{
		args:   os.Args[1:],
		getenv: os.Getenv,
		stdin:  os.Stdin, stdout: os.Stdout, stderr: os.Stderr,
		stdinIsTerminal: isTerminal(os.Stdin), stdoutIsTerminal: isTerminal(os.Stdout), stderrIsTerminal: isTerminal(os.Stderr),
	}))
}

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }
