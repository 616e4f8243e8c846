// Package upgrade tests that the present code reads all that the first release
// stored, and works beside it during a rolling deploy.
package upgrade

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync"
	"testing"

	"github.com/mq/mq/internal/upgrade/peer"
)

const firstRelease = "a7c7da37a654d273b7cb29575ecf18e012df3696"

var errNoHistory = errors.New("the first release is not in this copy's history; use a full git clone")

// releasedPeer builds the peer against the first release, and returns the program's path.
var releasedPeer func() (string, error)

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "mq-upgrade-")
	// The tests mostly wait, so all run at once.
	if err := errors.Join(err, flag.Set("test.parallel", "32")); err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir) //nolint:errcheck // it is temporary
	releasedPeer = sync.OnceValues(func() (string, error) { return buildReleasedPeer(dir) })
	m.Run()
}

func buildReleasedPeer(dir string) (string, error) {
	if err := run("../..", "git", "archive", "--output", filepath.Join(dir, "release.tar"), firstRelease); err != nil {
		return "", fmt.Errorf("%w: %w", errNoHistory, err)
	}
	if err := run(dir, "tar", "-xf", "release.tar"); err != nil {
		return "", err
	}
	if err := os.CopyFS(filepath.Join(dir, "internal", "upgrade", "peer"), os.DirFS("peer")); err != nil {
		return "", err
	}
	// Built as this test was, it finds its dependencies in the build cache.
	info, _ := debug.ReadBuildInfo()
	race := slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
	return filepath.Join(dir, "peer"),
		run(dir, "go", "build", fmt.Sprint("-race=", race), "-buildvcs=false", "-ldflags=-s", "-o", "peer", "./internal/upgrade/peer/serve")
}

func run(dir, name string, args ...string) error {
	cmd := exec.Command(name, args...)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%v: %w\n%s", cmd, err, out)
	}
	return nil
}

// process is a peer of either version.
type process struct {
	t       *testing.T
	version version
	rpc     *rpc.Client
}

type version string

const (
	released version = "released"
	present  version = "present"
)

func start(t *testing.T, v version) *process {
	t.Helper()
	logs := &syncBuffer{}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("a %s peer logged:\n%s", v, logs)
		}
	})
	connect := map[version]func(*testing.T, io.Writer) (io.ReadWriteCloser, func() error){released: startProgram, present: startGoroutine}[v]
	conn, wait := connect(t, logs)
	p := &process{t: t, version: v, rpc: rpc.NewClient(conn)}
	t.Cleanup(func() {
		if err := errors.Join(p.rpc.Close(), wait()); err != nil {
			t.Errorf("a %s peer ended with: %v", v, err)
		}
	})
	return p
}

func startProgram(t *testing.T, logs io.Writer) (conn io.ReadWriteCloser, wait func() error) {
	t.Helper()
	program, err := releasedPeer()
	if errors.Is(err, errNoHistory) && os.Getenv("MQ_TEST_REQUIRE") != "1" {
		t.Skip(err)
	}
	must(t, err)
	cmd := exec.Command(program)
	cmd.Stderr = logs
	in, err := cmd.StdinPipe()
	must(t, err)
	out, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	return struct {
		io.Reader
		io.WriteCloser
	}{out, in}, cmd.Wait
}

func startGoroutine(_ *testing.T, logs io.Writer) (conn io.ReadWriteCloser, wait func() error) {
	ours, theirs := net.Pipe()
	ended := make(chan error, 1)
	go func() { ended <- peer.Serve(theirs, logs) }()
	return ours, func() error { return <-ended }
}

// do calls a method of [peer.Peer] that has no result.
func (p *process) do(method string, arg any) {
	p.t.Helper()
	p.ask(method, arg, nil)
}

func (p *process) ask(method string, arg, result any) {
	p.t.Helper()
	if err := p.rpc.Call("Peer."+method, arg, result); err != nil {
		p.t.Fatalf("%s on a %s peer: %v", method, p.version, err)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type syncBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}
