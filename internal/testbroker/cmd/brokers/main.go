// Command brokers manages the servers that the tests share. Run it as scripts/brokers.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/mq/mq/internal/testbroker"
)

const usage = `usage: scripts/brokers COMMAND

  up [NAME...]               start servers, and print the names of those that were not running
  down [NAME...]             end servers and delete their data
  env [NAME...]              print an export line for each server that is up
  stop|kill|start NAME       stop cleanly, kill -9 or restart, keeping address and data
  run [NAME...] -- PROGRAM   up, run PROGRAM with env, then down whatever this started

The names are nsq, rabbit, rocket, nats, kafka, postgres and mariadb; none means all.

  RABBITMQ_VERSION=3.10.8    use this version, not 4.2.5
  ROCKETMQ_VERSION=4.9.7     use this version, not 5.5.1
  MQ_BROKERS_DIR=DIR         keep a separate set of servers in DIR, never in Docker`

var errUsage = errors.New(usage)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := dispatch(ctx, os.Args[1:])
	stop()
	if err == nil {
		return
	}
	fmt.Fprintln(os.Stderr, err)
	if errors.Is(err, errUsage) {
		os.Exit(2)
	}
	os.Exit(1)
}

func dispatch(ctx context.Context, args []string) error {
	if len(args) == 0 {
		return errUsage
	}
	command, args := args[0], args[1:]
	if slices.Contains([]string{"help", "-h", "--help"}, command) {
		fmt.Println(usage)
		return nil
	}
	var program []string
	if i := slices.Index(args, "--"); command == "run" && i >= 0 {
		args, program = args[:i], args[i+1:]
	}
	names, err := parseNames(args)
	if err != nil {
		return err
	}
	shared, err := testbroker.OpenShared(ctx)
	if err != nil {
		return err
	}
	s := servers{shared}
	single := map[string]action{"stop": s.Stop, "kill": s.Kill, "start": s.Start}[command]
	switch {
	case command == "up":
		started, err := s.up(ctx, names)
		for _, name := range started {
			fmt.Println(name)
		}
		return err
	case command == "down":
		return each(ctx, names, s.Remove)
	case command == "env":
		return s.eachURL(ctx, names, func(variable, url string) { fmt.Printf("export %s='%s'\n", variable, url) })
	case command == "run" && len(program) > 0:
		return s.run(ctx, names, program)
	case single != nil && len(args) == 1:
		return each(ctx, names, single)
	default:
		return errUsage
	}
}

func parseNames(args []string) ([]testbroker.Name, error) {
	if len(args) == 0 {
		return testbroker.Names(), nil
	}
	var names []testbroker.Name
	for _, arg := range args {
		name := testbroker.Name(arg)
		if !slices.Contains(testbroker.Names(), name) {
			return nil, fmt.Errorf("no server is named %q\n\n%w", arg, errUsage)
		}
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names, nil
}

type action func(context.Context, testbroker.Name) error

// each acts on all the servers side by side.
func each(ctx context.Context, names []testbroker.Name, act action) error {
	errs := make([]error, len(names))
	var wg sync.WaitGroup
	for i, name := range names {
		wg.Go(func() {
			if err := act(ctx, name); err != nil {
				errs[i] = fmt.Errorf("%s: %w", name, err)
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

type servers struct{ testbroker.Shared }

// up returns the servers that it started or tried to.
func (s servers) up(ctx context.Context, names []testbroker.Name) (started []testbroker.Name, err error) {
	for _, name := range names {
		running, err := s.Running(ctx, name)
		if err != nil {
			return nil, err
		}
		if !running {
			started = append(started, name)
		}
	}
	begin := time.Now()
	return started, each(ctx, names, func(ctx context.Context, name testbroker.Name) error {
		err := s.Start(ctx, name)
		if err == nil && slices.Contains(started, name) {
			fmt.Fprintf(os.Stderr, "%s is ready after %.1f s\n", name, time.Since(begin).Seconds())
		}
		return err
	})
}

func (s servers) eachURL(ctx context.Context, names []testbroker.Name, use func(variable, url string)) error {
	for _, name := range names {
		url, err := s.URL(ctx, name)
		if err != nil {
			return err
		}
		if url != "" {
			use(name.Variable(), url)
		}
	}
	return nil
}

func (s servers) run(ctx context.Context, names []testbroker.Name, program []string) (err error) {
	started, err := s.up(ctx, names)
	defer func() { err = errors.Join(err, each(context.WithoutCancel(ctx), started, s.Remove)) }()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, program[0], program[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	cmd.WaitDelay = 10 * time.Second
	cmd.Env = os.Environ()
	if err := s.eachURL(ctx, names, func(variable, url string) { cmd.Env = append(cmd.Env, variable+"="+url) }); err != nil {
		return err
	}
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s: %w", program[0], err)
	}
	return nil
}
