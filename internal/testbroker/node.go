package testbroker

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// patience bounds a start or a stop. It is generous because a JVM on a loaded
// machine is slow, while a server that fails is noticed at once.
const patience = 3 * time.Minute

// Node is one server process, with ports and data that outlast a restart.
// Its methods may be called from any goroutine, one at a time.
type Node struct {
	// Addr is the host and port on which the server takes its clients.
	Addr string

	dir        string
	argv       []string
	env        []string
	user       *syscall.Credential
	readyText  string // what it logs once it serves; if empty, an open port will do
	stopSignal syscall.Signal
}

func newNode(s site, readyText string, argv ...string) *Node {
	return &Node{Addr: s.addr(0), dir: s.dir, argv: argv, readyText: readyText, stopSignal: syscall.SIGTERM}
}

// Start runs the server, unless it is running, and returns when it is ready.
func (n *Node) Start() error { return n.start(context.Background()) }

// Stop shuts the server down cleanly, and returns when it has exited.
func (n *Node) Stop() error {
	if err := n.Resume(); err != nil {
		return err
	}
	// Only the leader: it knows in which order its children should go.
	if err := n.signal(n.stopSignal, false); err != nil {
		return err
	}
	return n.awaitExit()
}

// Kill ends the server as kill -9 does, and returns when it has exited.
func (n *Node) Kill() error {
	if err := n.signal(syscall.SIGKILL, true); err != nil {
		return err
	}
	return n.awaitExit()
}

// Pause freezes the server. Its sockets stay open, and nothing reads them.
func (n *Node) Pause() error {
	err := n.signal(syscall.SIGSTOP, true)
	for began := time.Now(); err == nil && n.hasRunningThread() && time.Since(began) < 10*time.Second; {
		time.Sleep(time.Millisecond) // on a busy machine the signal takes a while
	}
	return err
}

func (n *Node) hasRunningThread() bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", n.PID()))
	return slices.ContainsFunc(threads, func(path string) bool {
		status, err := os.ReadFile(path)
		return err == nil && !strings.Contains(string(status), "State:\tT")
	})
}

// Resume undoes [Node.Pause].
func (n *Node) Resume() error { return n.signal(syscall.SIGCONT, true) }

// Log returns what the server has printed since it last started.
func (n *Node) Log() string {
	log, _ := os.ReadFile(n.path("log")) // absent until the first start
	return string(log)
}

// Dir is the directory that holds the server's configuration, data and logs.
func (n *Node) Dir() string { return n.dir }

// PID is the server's process ID, or 0 if it is not running.
func (n *Node) PID() int {
	if !n.running() {
		return 0
	}
	text, _ := os.ReadFile(n.path("pid"))
	pid, _ := strconv.Atoi(string(text))
	return pid
}

func (n *Node) path(name string) string { return filepath.Join(n.dir, name) }

// running tests a lock that the server inherits and holds until it exits. A
// process ID alone could by now belong to a stranger.
func (n *Node) running() bool {
	f, err := os.Open(n.path("alive"))
	if err != nil {
		return false
	}
	defer func() { _ = f.Close() }()
	return errors.Is(syscall.Flock(int(f.Fd()), syscall.LOCK_SH|syscall.LOCK_NB), syscall.EWOULDBLOCK)
}

func (n *Node) signal(sig syscall.Signal, wholeGroup bool) error {
	pid := n.PID()
	if pid <= 1 {
		return nil
	}
	if wholeGroup {
		pid = -pid
	}
	if err := syscall.Kill(pid, sig); err != nil && !errors.Is(err, syscall.ESRCH) {
		return fmt.Errorf("signal %s: %w", n.dir, err)
	}
	return nil
}

func (n *Node) awaitExit() error {
	if err := poll(context.Background(), patience, func() bool { return !n.running() }); err != nil {
		return fmt.Errorf("%s did not exit: %w", n.dir, err)
	}
	return os.RemoveAll(n.path("pid"))
}

func (n *Node) start(ctx context.Context) error {
	if !n.running() {
		// The sockets of a killed server close a moment after its lock.
		if err := poll(ctx, 5*time.Second, func() bool { return canListen(n.Addr) }); err != nil {
			return fmt.Errorf("%s cannot start: another program is using %s: %w", n.dir, n.Addr, err)
		}
		if err := n.spawn(); err != nil {
			return fmt.Errorf("start %s: %w", n.dir, err)
		}
	}
	err := poll(ctx, patience, func() bool { return !n.running() || n.ready() })
	if err == nil && !n.running() {
		err = errors.New("it exited")
	}
	if err != nil {
		return errors.Join(fmt.Errorf("%s did not become ready: %w\n%s", n.dir, err, tail(n.Log())), n.Kill())
	}
	return nil
}

func (n *Node) spawn() error {
	alive, err := lockFile(n.path("alive"))
	if err != nil {
		return err
	}
	defer func() { _ = alive.Close() }()
	log, err := os.Create(n.path("log"))
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()

	// The soft limit on open files is often too low for a broker's queues.
	cmd := n.command(context.Background(), "sh",
		append([]string{"-c", `ulimit -n 65536 2>/dev/null || ulimit -n "$(ulimit -Hn)"; exec "$@"`, "sh"}, n.argv...)...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.ExtraFiles = []*os.File{alive}
	cmd.SysProcAttr.Setsid = true
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() { _ = cmd.Wait() }() // its log says why it ended
	if err := os.WriteFile(n.path("pid"), []byte(strconv.Itoa(cmd.Process.Pid)), 0o600); err != nil {
		return errors.Join(err, cmd.Process.Kill())
	}
	return nil
}

// command prepares a program to run in the server's directory, environment and account.
func (n *Node) command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir = n.dir
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + n.dir, "LANG=C.UTF-8"}, n.env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: n.user}
	return cmd
}

func (n *Node) ready() bool {
	if n.readyText != "" {
		return strings.Contains(n.Log(), n.readyText)
	}
	conn, err := net.DialTimeout("tcp", n.Addr, time.Second)
	return err == nil && conn.Close() == nil
}

func poll(ctx context.Context, limit time.Duration, done func() bool) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for !done() {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(20 * time.Millisecond):
		}
	}
	return nil
}

// output runs cmd and returns its standard output. An error quotes all it printed.
func output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return "", fmt.Errorf("%s: %w\n%s", filepath.Base(cmd.Path), err, tail(stdout.String()+stderr.String()))
	}
	return stdout.String(), nil
}

func run(cmd *exec.Cmd) error {
	_, err := output(cmd)
	return err
}

func tail(log string) string {
	lines := strings.Split(strings.TrimSpace(log), "\n")
	return strings.Join(lines[max(0, len(lines)-30):], "\n")
}
