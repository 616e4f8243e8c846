// Transfer moves money between two banks, each a process with a database of its
// own, while both are killed again and again with SIGKILL. No cent is lost or made.
//
//	MQ_URL=nsq://127.0.0.1:4150 go run ./examples/transfer
//
// North pays through the outbox and south by transactional send. Both receive
// through the inbox. It needs a real broker, since processes do not share mem://.
// What a killed process held comes back when the broker notices, which on NSQ
// takes the message timeout and on RocketMQ up to a minute.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"time"

	"github.com/mq/mq"
	_ "github.com/mq/mq/kafka"
	_ "github.com/mq/mq/nats"
	_ "github.com/mq/mq/nsq"
	_ "github.com/mq/mq/rabbit"
	_ "github.com/mq/mq/rocket"
)

const (
	north, south = "north", "south"

	opening   = 100_000 // cents in each bank
	transfers = 100     // by each bank
	kills     = 3       // of each bank

	// These tell a child process which bank it is.
	envBank, envDir, envRun = "TRANSFER_BANK", "TRANSFER_DIR", "TRANSFER_RUN"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	var err error
	if name := os.Getenv(envBank); name != "" {
		err = runBank(ctx, name)
	} else {
		err = run(ctx, os.Getenv("MQ_URL"), os.Stdout)
	}
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, url string, out io.Writer) (err error) {
	if url = strings.TrimSpace(url); url == "" || strings.HasPrefix(strings.ToLower(url), "mem:") {
		return errors.New("this example runs several processes, so it needs a real broker: " +
			"set MQ_URL to an nsq://, amqp://, rocketmq://, nats:// or kafka:// URL (scripts/brokers up starts some)")
	}
	ctx, cancel := context.WithTimeoutCause(ctx, 5*time.Minute, errors.New("the transfers did not arrive within 5 minutes"))
	defer cancel()

	id := mq.NewID()[:8] // keeps this run apart from earlier ones in the broker
	if err := createGroups(ctx, url, id); err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "transfer-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()

	report := log.New(out, "", 0)
	var banks []*child
	for _, name := range []string{north, south} {
		db, openErr := createLedger(ctx, filepath.Join(dir, name+".db"))
		if openErr != nil {
			return openErr
		}
		c := &child{name: name, ledger: db, env: []string{"MQ_URL=" + url, envBank + "=" + name, envDir + "=" + dir, envRun + "=" + id}}
		defer func() { err = errors.Join(err, c.kill(), db.Close()) }()
		if err := c.start(); err != nil {
			return err
		}
		banks = append(banks, c)
	}
	report.Printf("each bank has %d cents, and pays the other %d times", opening, transfers)

	if err := harass(ctx, banks, report); err != nil {
		return err
	}
	return audit(ctx, banks, report)
}

func createGroups(ctx context.Context, url, id string) error {
	client, err := mq.Open(ctx, url)
	if err != nil {
		return err
	}
	return errors.Join(
		client.EnsureGroup(ctx, topicOf(north, id), groupOf(north, id)),
		client.EnsureGroup(ctx, topicOf(south, id), groupOf(south, id)),
		client.Close())
}

// harass kills and restarts the banks as they work, until every transfer has arrived.
func harass(ctx context.Context, banks []*child, report *log.Logger) error {
	for done := false; !done; time.Sleep(5 * time.Millisecond) {
		done = true
		for _, c := range banks {
			a, err := c.ledger.account(ctx)
			switch {
			case ctx.Err() != nil:
				return context.Cause(ctx)
			case err != nil:
				return err
			case c.hasExited():
				return fmt.Errorf("%s stopped by itself: %v", c.name, c.cmd.ProcessState)
			case c.kills < kills && a.paid > (c.kills+1)*transfers/(kills+1):
				report.Printf("kill -9 %s, which has paid %d times and been paid %d", c.name, a.paid, a.received)
				if err := errors.Join(c.kill(), c.start()); err != nil {
					return err
				}
				c.kills++
			}
			done = done && c.kills == kills && a.paid >= transfers && a.received >= transfers
		}
	}
	return nil
}

func audit(ctx context.Context, banks []*child, report *log.Logger) error {
	total := 0
	for _, c := range banks {
		got, err := c.ledger.account(ctx)
		if err != nil {
			return err
		}
		want := account{balance: opening, paid: transfers, received: transfers}
		for n := range transfers {
			want.balance += amount(peerOf(c.name), n) - amount(c.name, n)
		}
		if got != want {
			return fmt.Errorf("%s has %+v, and should have %+v", c.name, got, want)
		}
		report.Printf("%s: paid %d times, was paid %d times, has %d cents", c.name, got.paid, got.received, got.balance)
		total += got.balance
	}
	report.Printf("balanced: %d cents, as at the start", total)
	return nil
}

// child is a bank's process, which is this program again.
type child struct {
	name   string
	env    []string
	ledger ledger
	kills  int

	cmd    *exec.Cmd
	exited chan struct{}
}

func (c *child) start() error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(program)
	cmd.Env, cmd.Stderr = append(os.Environ(), c.env...), os.Stderr
	if _, err := cmd.StdinPipe(); err != nil { // its end tells the child that we are gone
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	c.cmd, c.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // ProcessState has the result
		close(exited)
	}()
	return nil
}

func (c *child) hasExited() bool {
	select {
	case <-c.exited:
		return true
	default:
		return false
	}
}

func (c *child) kill() error {
	if c.cmd == nil {
		return nil
	}
	if err := c.cmd.Process.Kill(); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	<-c.exited
	return nil
}
