package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync/atomic"
)

// maxCredit bounds the messages that a producer has been told to send and has not started.
const maxCredit = 2000

// process is the ledger's end of a worker.
type process struct {
	role   string
	cmd    *exec.Cmd
	orders io.WriteCloser
	ready  chan struct{}
	healed chan int
	exited chan struct{}
	credit atomic.Int64
	memory atomic.Int64
	// progressed is when it last had a message confirmed, or finished one.
	progressed atomic.Int64
}

func (r *run) spawn(ctx context.Context, role string) (*process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	p := &process{role: role, cmd: exec.CommandContext(ctx, self), ready: make(chan struct{}), healed: make(chan int, 1), exited: make(chan struct{})}
	p.cmd.Env = append(os.Environ(), roleVariable+"="+role, urlVariable+"="+r.url,
		seedVariable+"="+strconv.FormatUint(r.seed, 10), databaseVariable+"="+r.db.file.Name())
	p.cmd.Stderr = r.workerLog
	events, err := p.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if p.orders, err = p.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		defer close(p.exited)
		p.listen(events, r.ledger)
		_ = p.cmd.Wait()
	}()
	select {
	case <-p.ready:
		return p, nil
	case <-p.exited:
		return nil, fmt.Errorf("a %s did not start", role)
	}
}

func (p *process) listen(events io.Reader, l *ledger) {
	for lines := bufio.NewScanner(events); lines.Scan(); {
		fields := strings.Fields(lines.Text())
		number, _ := strconv.Atoi(fields[1])
		value, _ := strconv.ParseInt(fields[2], 10, 64)
		switch fields[0] {
		case eventReady:
			close(p.ready)
		case eventHealed:
			p.healed <- number
		case eventMemory:
			p.memory.Store(int64(number))
		case eventStarted:
			p.credit.Add(-1)
			l.record(fields[0], number, value)
		case eventConfirmed, eventFinished:
			p.progressed.Store(value)
			fallthrough
		default:
			l.record(fields[0], number, value)
		}
	}
}

// order says nothing of a dead worker: whoever waits for it finds out.
func (p *process) order(word string, first, second int) {
	_, _ = fmt.Fprintln(p.orders, word, first, second)
}

// awaitHealing fails unless the fault has really fired.
func (p *process) awaitHealing() error {
	select {
	case hits := <-p.healed:
		if hits == 0 {
			return errors.New("the fault met no traffic")
		}
		return nil
	case <-p.exited:
		return fmt.Errorf("a %s died", p.role)
	}
}

func (p *process) kill() error {
	err := p.cmd.Process.Kill()
	<-p.exited
	return err
}

// stop fails if the worker had died, or does not shut down cleanly.
func (p *process) stop() error {
	_ = p.orders.Close()
	if <-p.exited; !p.cmd.ProcessState.Success() {
		return fmt.Errorf("a %s ended with %v", p.role, p.cmd.ProcessState)
	}
	return nil
}
