// Command mq publishes, consumes, inspects and moves messages on NSQ, RabbitMQ,
// RocketMQ, NATS and Kafka. Run "mq help", or see docs/cli.md.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/term"

	_ "github.com/mq/mq/kafka"
	_ "github.com/mq/mq/mem"
	_ "github.com/mq/mq/nats"
	_ "github.com/mq/mq/nsq"
	_ "github.com/mq/mq/rabbit"
	_ "github.com/mq/mq/rocket"
)

// oneInterrupt is how long further signals belong to the first. timeout(1) sends
// one to the command and one to its process group, and wrappers pass on a Ctrl-C
// that the terminal has delivered already.
const oneInterrupt = time.Second

func main() {
	// A closed pipe must be a write error, so that sub can hand its messages back.
	signal.Ignore(syscall.SIGPIPE)

	ctx, interrupt := context.WithCancel(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	go func() {
		<-signals
		interrupt()
		for first := time.Now(); time.Since(first) < oneInterrupt; {
			<-signals
		}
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
