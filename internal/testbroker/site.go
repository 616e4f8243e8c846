package testbroker

import (
	"embed"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

const loopback = "127.0.0.1"

// Ports lie below the ephemeral range, so that no outgoing connection takes one
// while its server is down. Private servers keep clear of the shared ones.
const (
	firstSharedPort  = 19000
	firstPrivatePort = 20000
	endOfPorts       = 32000
	portsPerSite     = 10
)

// A site is where one node lives: a directory and a block of ports.
type site struct {
	dir      string
	basePort int
}

// A placer gives the node of this name a site. Servers are described once, and
// the placer decides whether they are private or shared.
type placer func(name string) (site, error)

// port returns the port at an offset of -2 to 6 from the main one. RocketMQ
// dictates the negative ones.
func (s site) port(offset int) string { return strconv.Itoa(s.basePort + 2 + offset) }

func (s site) addr(offset int) string { return net.JoinHostPort(loopback, s.port(offset)) }

func (s site) path(name string) string { return filepath.Join(s.dir, name) }

func (s site) write(name string, lines ...string) error {
	if err := os.MkdirAll(filepath.Dir(s.path(name)), 0o700); err != nil {
		return err
	}
	return os.WriteFile(s.path(name), []byte(strings.Join(lines, "\n")+"\n"), 0o600)
}

//go:embed config
var configFiles embed.FS

func configFile(name string) string {
	text, err := configFiles.ReadFile("config/" + name)
	if err != nil {
		panic(err)
	}
	return string(text)
}

// private places nodes that end with t.
func private(t T) placer {
	return func(name string) (site, error) {
		basePort, reservation, err := reservePorts(firstPrivatePort, endOfPorts)
		if err != nil {
			return site{}, err
		}
		t.Cleanup(func() { _ = reservation.Close() })
		dir, remove, err := scratchDir(name)
		if err != nil {
			return site{}, err
		}
		t.Cleanup(func() {
			node := &Node{dir: dir}
			if log := node.Log(); t.Failed() && log != "" {
				t.Logf("%s's log ends:\n%s", name, tail(log))
			}
			if err := errors.Join(node.Kill(), remove()); err != nil {
				t.Logf("testbroker: clean up %s: %v", name, err)
			}
		})
		return site{dir, basePort}, nil
	}
}

// startAll starts private nodes in order.
func startAll(t T, nodes ...*Node) {
	t.Helper()
	for _, n := range nodes {
		check(t, n.start(t.Context()))
	}
}

// reservePorts finds a free block of ports. Listening on its last port keeps
// other processes off the block, also while its server is stopped.
func reservePorts(first, end int) (basePort int, reservation net.Listener, err error) {
	addr := func(port int) string { return net.JoinHostPort(loopback, strconv.Itoa(port)) }
blocks:
	for _, block := range rand.Perm((end - first) / portsPerSite) {
		basePort = first + block*portsPerSite
		if reservation, err = net.Listen("tcp", addr(basePort+portsPerSite-1)); err != nil {
			continue
		}
		for port := basePort; port < basePort+portsPerSite-1; port++ {
			if !canListen(addr(port)) {
				_ = reservation.Close()
				continue blocks
			}
		}
		return basePort, reservation, nil
	}
	return 0, nil, fmt.Errorf("no free ports between %d and %d", first, end)
}

func canListen(addr string) bool {
	l, err := net.Listen("tcp", addr)
	return err == nil && l.Close() == nil
}

// janitor waits for its input to close, which even kill -9 of this process
// brings about, then ends the directory's server and deletes the directory.
const janitor = `read -r _
if [ -s "$1/pid" ]; then kill -s KILL -- "-$(cat "$1/pid")"; sleep 1; fi
rm -rf "$1"`

// scratchDir makes a directory that lasts until remove is called or this process ends.
func scratchDir(name string) (dir string, remove func() error, err error) {
	if dir, err = os.MkdirTemp("", "mq-"+name+"-"); err != nil {
		return "", nil, err
	}
	cmd := exec.Command("sh", "-c", janitor, "sh", dir)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // out of Ctrl-C's reach
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return "", nil, errors.Join(err, os.Remove(dir))
	}
	return dir, func() error { return errors.Join(input.Close(), cmd.Wait()) }, nil
}

// lockFile waits for an exclusive lock, which lasts until every copy of the file is closed.
func lockFile(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX); err != nil {
		return nil, errors.Join(fmt.Errorf("lock %s: %w", path, err), f.Close())
	}
	return f, nil
}
