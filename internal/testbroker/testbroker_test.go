package testbroker

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"
)

// askNSQD calls nsqd's HTTP interface. A request with a body is a POST.
func askNSQD(ctx context.Context, addr, path, body string) (string, error) {
	method := http.MethodGet
	if body != "" {
		method = http.MethodPost
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://"+addr+path, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	reply, err := io.ReadAll(response.Body)
	return string(reply), errors.Join(err, response.Body.Close())
}

func awaitReply(t *testing.T, addr, path, body, want string) {
	t.Helper()
	var reply string
	var err error
	if poll(t.Context(), time.Minute, func() bool {
		reply, err = askNSQD(t.Context(), addr, path, body)
		return strings.Contains(reply, want)
	}) != nil {
		t.Fatalf("%s answered %q, %v; want %q in it", path, reply, err, want)
	}
}

func TestStopKeepsDataAndKillDoesNot(t *testing.T) {
	n := StartNSQD(t)
	awaitReply(t, n.HTTPAddr, "/pub?topic=kept", "x", "OK")
	check(t, n.Stop())
	check(t, n.Start())
	awaitReply(t, n.HTTPAddr, "/stats?format=json&topic=kept", "", `"depth":1`)

	awaitReply(t, n.HTTPAddr, "/pub?topic=kept", "only in memory", "OK")
	check(t, n.Kill())
	if pid := n.PID(); pid != 0 {
		t.Fatalf("process %d survived Kill", pid)
	}
	check(t, n.Start())
	awaitReply(t, n.HTTPAddr, "/stats?format=json&topic=kept", "", `"depth":1`)
}

func TestPausedNodeIsSilent(t *testing.T) {
	n := StartNSQD(t)
	check(t, n.Pause())
	// A signal takes effect some time after it is sent.
	check(t, poll(t.Context(), time.Minute, func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		defer cancel()
		_, err := askNSQD(ctx, n.HTTPAddr, "/ping", "")
		return errors.Is(err, context.DeadlineExceeded)
	}))
	check(t, n.Resume())
	awaitReply(t, n.HTTPAddr, "/ping", "", "OK")
	check(t, n.Pause())
	check(t, n.Stop())
}

func TestNSQDTakesOptions(t *testing.T) {
	lookupd, ca := StartLookupd(t), NewCA(t)
	var https string
	StartNSQD(t, lookupd.Register, ca.SecureNSQD, func(o *nsqd.Options) {
		o.BroadcastAddress, o.TLSClientAuthPolicy, https = FaultIP, "require-verify", o.HTTPSAddress
	})
	awaitReply(t, lookupd.HTTPAddr, "/nodes", "", `"broadcast_address":"`+FaultIP+`"`)
	check(t, handshake(https, ca.MutualConfig()))
	if handshake(https, NewCA(t).MutualConfig()) == nil {
		t.Error("a stranger's authority verified the server")
	}
}

func handshake(addr string, config *tls.Config) error {
	conn, err := tls.DialWithDialer(&net.Dialer{Timeout: time.Minute}, "tcp", addr, config)
	if err != nil {
		return err
	}
	return conn.Close()
}

func TestRunQuotesAServerThatCannotStart(t *testing.T) {
	var dir string
	err := Run(t.Context(), func(t T) error {
		StartNSQD(t, func(o *nsqd.Options) { o.MaxDeflateLevel, dir = 99, o.DataPath })
		return nil
	})
	if err == nil || !strings.Contains(err.Error(), "max-deflate-level") {
		t.Errorf("Run returned %v; want nsqd's own complaint", err)
	}
	if exists(dir) {
		t.Errorf("%s was left behind", dir)
	}
}

func TestPrivateNodeDiesWithItsProcess(t *testing.T) {
	if os.Getenv("MQ_TESTBROKER_CHILD") != "" {
		n := StartNSQD(t)
		fmt.Println(n.Addr, n.Dir())
		_, _ = io.ReadAll(os.Stdin) // until the parent kills this process
		return
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), "MQ_TESTBROKER_CHILD=1")
	_, err := child.StdinPipe()
	check(t, err)
	stdout, err := child.StdoutPipe()
	check(t, err)
	check(t, child.Start())
	line, err := bufio.NewReader(stdout).ReadString('\n')
	check(t, err)
	addr, dir, _ := strings.Cut(strings.TrimSpace(line), " ")
	if canListen(addr) || !exists(dir) {
		t.Fatalf("the child printed %q, which is no running nsqd", line)
	}
	check(t, child.Process.Kill())
	_ = child.Wait() // reports the kill
	check(t, poll(t.Context(), time.Minute, func() bool { return canListen(addr) && !exists(dir) }))
}

func TestRocketBrokerIsRoutedOnceStarted(t *testing.T) {
	c := StartRocket(t, RocketOptions{Brokers: []BrokerOptions{{BehindProxy: true}}})
	conn, err := net.Dial("tcp", c.NameServers[0].Addr)
	check(t, err)
	defer func() { _ = conn.Close() }()
	const listBrokers = `{"code":106,"language":"GO"}`
	frame := binary.BigEndian.AppendUint32(nil, uint32(4+len(listBrokers)))
	frame = binary.BigEndian.AppendUint32(frame, uint32(len(listBrokers)))
	_, err = conn.Write(append(frame, listBrokers...))
	check(t, err)
	var size uint32
	check(t, binary.Read(conn, binary.BigEndian, &size))
	reply, err := io.ReadAll(io.LimitReader(conn, int64(size)))
	check(t, err)
	if want := c.Brokers[0].Advertised; !strings.HasPrefix(want, FaultIP) || !strings.Contains(string(reply), want) {
		t.Errorf("the name server knows %q; want %s on %s", reply, want, FaultIP)
	}
}

// verdict records how a call ended its test.
type verdict struct {
	*testing.T
	outcome string
}

func (v *verdict) Skipf(string, ...any)  { v.outcome += "skip" }
func (v *verdict) Fatalf(string, ...any) { v.outcome += "fail" }

func TestURLWithoutASharedServer(t *testing.T) {
	for _, c := range []struct {
		name          Name
		require, want string
	}{{Rabbit, "", "skip"}, {Rabbit, "1", "fail"}, {NSQ, "1", "fail"}, {NSQ, "", ""}} {
		t.Setenv(c.name.Variable(), "")
		t.Setenv("MQ_TEST_REQUIRE", c.require)
		v := &verdict{T: t}
		url := URL(v, c.name)
		if v.outcome != c.want {
			t.Errorf("%+v: the outcome is %q", c, v.outcome)
		}
		if c.want == "" && canListen(strings.TrimPrefix(url, "nsq://")) {
			t.Errorf("nothing listens on %s", url)
		}
	}
}

func TestSharedServerLifecycle(t *testing.T) {
	t.Setenv("MQ_BROKERS_DIR", t.TempDir())
	ctx := t.Context()
	shared, err := OpenShared(ctx)
	check(t, err)
	t.Cleanup(func() { check(t, shared.Remove(context.WithoutCancel(ctx), NSQ)) })
	check(t, shared.Start(ctx, NSQ))
	first, err := shared.URL(ctx, NSQ)
	check(t, err)
	for i, step := range []struct {
		act     func(context.Context, Name) error
		running bool
		url     string
	}{
		{shared.Start, true, first},
		{shared.Stop, false, first},
		{shared.Start, true, first},
		{shared.Kill, false, first},
		{shared.Start, true, first},
		{shared.Remove, false, ""},
	} {
		check(t, step.act(ctx, NSQ))
		running, runningErr := shared.Running(ctx, NSQ)
		url, urlErr := shared.URL(ctx, NSQ)
		check(t, errors.Join(runningErr, urlErr))
		if running != step.running || url != step.url {
			t.Fatalf("after step %d it is running: %v, at %q; want %v, %q", i, running, url, step.running, step.url)
		}
	}
}

func TestComposeFileAgreesWithURLs(t *testing.T) {
	file, err := os.ReadFile("../../docker-compose.yml")
	check(t, err)
	for name, url := range composeURLs {
		port := regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(url)
		if !strings.Contains(string(file), "\n  "+string(name)+":\n") || !strings.Contains(string(file), `"`+port+":") {
			t.Errorf("docker-compose.yml has no service %s, or does not publish %s", name, port)
		}
	}
}
