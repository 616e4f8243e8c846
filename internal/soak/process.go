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
// Keyed ones do not count, since they may rightly wait for their broker.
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
	// progressed is when it last had a message confirmed, or handled one.
	progressed atomic.Int64
}

// recorder takes what a worker tells of a message.
type recorder func(event string, number int, value int64)

// launch starts a worker. Its slot chooses the node that it prefers, and its keys.
func (r *run) launch(ctx context.Context, role string, slot int, record recorder) (*process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	p := &process{role: role, cmd: exec.CommandContext(ctx, self), ready: make(chan struct{}), healed: make(chan int, 1), exited: make(chan struct{})}
	p.cmd.Env = append(os.Environ(), roleVariable+"="+role, slotVariable+"="+strconv.Itoa(slot), urlVariable+"="+r.cluster.url(slot),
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
		p.listen(events, record)
		_ = p.cmd.Wait()
	}()
	return p, nil
}

// started waits until the worker is ready, or has given up.
func (p *process) started() bool {
	select {
	case <-p.ready:
		return true
	case <-p.exited:
		return false
	}
}

func (p *process) listen(events io.Reader, record recorder) {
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
			p.credit.Add(-int64(count(!inKeyedRun(number))))
			record(fields[0], number, value)
		case eventConfirmed, eventFinished, eventBroadcast:
			if !inKeyedRun(number) { // the ordered group would hide a stuck one
				p.progressed.Store(value)
			}
			fallthrough
		default:
			record(fields[0], number, value)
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
