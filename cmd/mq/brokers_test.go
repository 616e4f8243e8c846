//go:build unix

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// With this variable set, the test binary is the command.
const actAsCommand = "MQ_TEST_ACT_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(actAsCommand) != "" {
		main()
	}
	m.Run()
}

// child is the command in a process of its own, for real signals and pipes.
type child struct {
	t      *testing.T
	cmd    *exec.Cmd
	stderr transcript
}

func (s *shell) spawn(stdout *os.File, args ...string) *child {
	s.t.Helper()
	if !seesIntoPipes {
		s.t.Skip("on this system, sub does not stream a group into a pipe")
	}
	c := &child{t: s.t, cmd: exec.CommandContext(s.t.Context(), os.Args[0], args...)}
	c.cmd.Env = append(os.Environ(), actAsCommand+"=1", "MQ_URL="+s.url)
	c.cmd.Stdout, c.cmd.Stderr = stdout, &c.stderr
	must(s.t, c.cmd.Start())
	must(s.t, stdout.Close())
	return c
}

func (c *child) exitsSilently(code int) {
	c.t.Helper()
	_ = c.cmd.Wait()
	equal(c.t, "stderr", c.stderr.String(), "")
	equal(c.t, "exit code", c.cmd.ProcessState.ExitCode(), code)
}

func newPipe(t *testing.T) (reader, writer *os.File) {
	reader, writer, err := os.Pipe()
	must(t, err)
	must(t, reader.SetReadDeadline(time.Now().Add(time.Minute)))
	t.Cleanup(func() { _ = reader.Close() })
	return reader, writer
}

func TestOnRealBrokers(t *testing.T) {
	for _, c := range []struct {
		name   testbroker.Name
		broker string
		moveTo testbroker.Name
	}{
		{testbroker.NSQ, "NSQ", testbroker.Rabbit},
		{testbroker.Rabbit, "RabbitMQ", testbroker.Rocket},
		{testbroker.Rocket, "RocketMQ", testbroker.NSQ},
		{testbroker.NATS, "NATS", testbroker.NSQ},
		{testbroker.Kafka, "Kafka", testbroker.NSQ},
	} {
		t.Run(c.broker, func(t *testing.T) {
			t.Parallel()
			url := testbroker.URL(t, c.name)
			step := func(name string, test func(*testing.T, *shell)) {
				t.Run(name, func(t *testing.T) { test(t, newShell(t, url)) })
			}
			step("provision, pub and sub", func(t *testing.T, s *shell) {
				s.run("ping").exits(exitOK, c.broker)
				provisionPubAndSub(t, s)
			})
			step("ordered", orderedCount)
			step("watch", func(t *testing.T, s *shell) {
				if !s.client.Capabilities().Stats && c.name == testbroker.NSQ {
					nsqd := testbroker.StartNSQD(t)
					s = newShell(t, nsqd.URL+"?nsqd_http="+nsqd.HTTPAddr)
				}
				watchBesideAGroup(t, s)
			})
			step("interrupt", interruptLosesNothing)
			step("dlq", listAndRedrive)
			step("move", func(t *testing.T, s *shell) { moveBetween(t, s, newShell(t, testbroker.URL(t, c.moveTo))) })
			step("bench", func(_ *testing.T, s *shell) {
				s.run("bench", "--topic", benchName+s.topic, "-n", "200").exits(exitOK, "deliver")
			})
		})
	}
}

// firstAttempts adds the bodies of msgs to seen, which must not have them yet.
func firstAttempts(t *testing.T, seen map[string]bool, msgs []messageJSON) {
	t.Helper()
	for _, m := range msgs {
		equal(t, "attempts", m.Attempts, 1)
		equal(t, "seen before", seen[*m.Body], false)
		seen[*m.Body] = true
	}
}

func provisionPubAndSub(t *testing.T, s *shell) {
	s.run("provision", "--publish", s.topic, "--subscribe", s.topic+"/g", "--apply").exits(exitOK, s.topic)
	var input strings.Builder
	for i := range 100 {
		fmt.Fprintf(&input, "%d\r\n", i)
	}
	s.pipe(input.String(), "pub", s.topic).exits(exitOK, "Published 100 messages.")
	if s.client.Capabilities().Stats {
		eventually(t, "the count", func() bool {
			return strings.Contains(s.run("stats", s.topic, "g", "--json").exits(exitOK).stdout, `"ready":100,`)
		})
	}
	seen := map[string]bool{}
	firstAttempts(t, seen, s.take(7))

	reader, writer := newPipe(t)
	must(t, reader.Close())
	s.spawn(writer, "sub", s.topic, "g", "--create").exitsSilently(exitBrokenPipe)
	firstAttempts(t, seen, s.take(93))
}

func orderedCount(t *testing.T, s *shell) {
	provision := s.run("provision", "--ordered", s.topic+"/g")
	if !s.client.Capabilities().Ordering {
		provision.exits(exitUnsupported)
		return
	}
	provision.exits(exitOK, s.topic)
	s.run("provision", "--ordered", s.topic+"/g", "--apply").exits(exitOK)
	_, err := s.client.Subscribe(t.Context(), s.topic, "g", mq.HandlerFunc(func(context.Context, *mq.Delivery) error { return nil }))
	equal(t, "an unordered member is refused", errors.Is(err, mq.ErrInvalid), true)
	s.pipe("1\n2\n3\n4\n5\n", "pub", s.topic, "--key", "k").exits(exitOK)
	equal(t, "first", bodies(s.take(2, "--ordered")), "1|2")
	equal(t, "rest", bodies(s.take(3)), "3|4|5")
}

func watchBesideAGroup(t *testing.T, s *shell) {
	var watched transcript
	interrupt, wait := s.group().start(process{stdout: &watched}, "sub", s.topic)
	published := 0
	eventually(t, "the watcher", func() bool {
		s.run("pub", s.topic, "hello").exits(exitOK)
		published++
		return watched.String() != ""
	})
	interrupt()
	wait().exits(exitOK)
	s.take(published)
}

func interruptLosesNothing(t *testing.T, s *shell) {
	// More than a pipe holds, so that the interrupt comes in the middle.
	msgs := numbered(100)
	for i := range msgs {
		msgs[i].Body = fmt.Appendf(nil, "%2000d", i)
	}
	reader, writer := newPipe(t)
	sub := s.group(msgs...).spawn(writer, "sub", s.topic, "g", "--create", "--json")
	output := bufio.NewReader(reader)
	_, err := output.Peek(1)
	must(t, err)
	// One request to stop may come as several signals. These differ, so that none merge.
	for _, signal := range []os.Signal{os.Interrupt, syscall.SIGTERM, syscall.SIGHUP} {
		must(t, sub.cmd.Process.Signal(signal))
	}
	printed, err := io.ReadAll(output)
	must(t, err)
	sub.exitsSilently(exitOK)

	seen := map[string]bool{}
	firstAttempts(t, seen, decode[messageJSON](result{t: t, stdout: string(printed)}))
	if left := len(msgs) - len(seen); left > 0 {
		firstAttempts(t, seen, s.take(left))
	}
}

func listAndRedrive(t *testing.T, s *shell) {
	s.group(numbered(2)...).deadLetter(2, "no stock")
	s.run("dlq", "list", s.topic, "g").exits(exitOK, "m0", "m1", "no stock")
	s.run("dlq", "redrive", s.topic, "g", "--id", "m1").exits(exitOK, "Redrove 1 ")
	equal(t, "redriven", s.take(1)[0].ID, "m1")
}

func moveBetween(t *testing.T, from, to *shell) {
	to.topic = from.topic
	msgs := numbered(50)
	for i := range msgs {
		msgs[i].Key, msgs[i].Headers = "key-"+msgs[i].ID, map[string]string{"of": msgs[i].ID}
	}
	from.group(msgs...).run("move", from.topic, "g", "--to", to.url).exits(exitOK, "Moved 50 messages.")
	moved := to.take(len(msgs))
	firstAttempts(t, map[string]bool{}, moved)
	for _, m := range moved {
		equal(t, "message", fmt.Sprintln(m.ID, m.Key, m.Headers), fmt.Sprintf("m%s key-m%[1]s map[of:m%[1]s]\n", *m.Body))
	}
}

func TestWatchingSparesAnNSQBacklog(t *testing.T) {
	t.Parallel()
	nsqd := testbroker.StartNSQD(t)
	plain, _, _ := strings.Cut(nsqd.URL, "?")
	s := newShell(t, plain+"?nsqd_http="+nsqd.HTTPAddr)
	s.run("pub", s.topic, "waiting").exits(exitOK)
	s.run("sub", s.topic, "--idle", "1ms").exits(exitUnsupported, "no group yet")
	s.run("sub", s.topic, "--idle", "1ms", "--url", plain).exits(exitUnsupported, "nsqd_http=", "broadcast_only=")
	equal(t, "kept", bodies(s.take(1)), "waiting")
	s.run("sub", s.topic, "--idle", "1ms").exits(exitOK)
}

func TestALaterInterruptEndsAtOnce(t *testing.T) {
	t.Parallel()
	// Nobody reads the rest of this body, so the first interrupt cannot finish.
	s := newShell(t, testbroker.URL(t, testbroker.NSQ)).group(mq.Message{Body: []byte(strings.Repeat("x", 512<<10))})
	reader, writer := newPipe(t)
	sub := s.spawn(writer, "sub", s.topic, "g", "--create")
	_, err := reader.Read(make([]byte, 1))
	must(t, err)
	go func() {
		for sub.cmd.Process.Signal(os.Interrupt) == nil {
			time.Sleep(100 * time.Millisecond)
		}
	}()
	sub.exitsSilently(exitInterrupted) // had it waited out its grace, it would say so
}

func TestOnCallOnNSQ(t *testing.T) {
	t.Parallel()
	nsqd := testbroker.StartNSQD(t)
	plain, _, _ := strings.Cut(nsqd.URL, "?")
	s := newShell(t, plain+"?nsqd_http="+nsqd.HTTPAddr)
	s.topic = "orders"
	s.group(numbered(3)...).deadLetter(3, "no stock")
	s.dlq("summary").exits(exitOK, "3 ", "no stock")
	s.dlq("discard --id m0 --yes").exits(exitOK, "Discarded 1 ")
	s.dlq("edit --id m1 --body mended").exits(exitOK, "Redrove 1 ")
	s.run("peek", "orders", "g").exits(exitOK, "m1", "mended")
	s.run("sub", "orders", "g", "--url", plain).exits(exitUnsupported, "nsqd_http", "--create")
	s.run("move", "orders", "g", "--to-group", "new", "--create", "--yes").exits(exitOK, "Moved 1 ", "1 dead letter")

	// Enough for batches.
	s.group(numbered(3 * singleWrites)...)
	firstAttempts(t, map[string]bool{}, s.take(3*singleWrites))

	s.run("sub", "orders", "gg").exits(exitNotFound, `did you mean "g"`)
	equal(t, "topics", s.run("topics").exits(exitOK).stdout, "orders\n")
	s.run("purge", "orders", "new", "--yes").exits(exitOK, "Purged 3001 ")
	s.run("delete", "group", "orders", "g", "--yes").exits(exitOK, "1 dead letter")
	equal(t, "groups", len(decode[statsJSON](s.run("stats", "--json").exits(exitOK))), 1)
	s.run("delete", "topic", "orders", "--yes").exits(exitOK)
	s.run("topics").exits(exitOK, "No topics")
}
