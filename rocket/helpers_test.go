package rocket

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"net"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/stored"
)

// TestMain runs more tests at once than there are cores, as most wait for a broker's timers.
func TestMain(m *testing.M) {
	if err := flag.Set("test.parallel", strconv.Itoa(max(runtime.GOMAXPROCS(0), 6))); err != nil {
		log.Fatal(err)
	}
	m.Run() // which reads the command line
}

// longWait only ends a test that has failed.
const longWait = 60 * time.Second

func unique(prefix string) string { return prefix + "-" + strings.ToLower(rand.Text()[:10]) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError checks an error's kind, and that it names each of the words.
func wantError(t *testing.T, err, kind error, words ...string) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("got %v, want %v", err, kind)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Fatalf("%q does not name %q", err, word)
		}
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(longWait); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func testLogger(t *testing.T) *slog.Logger { return slog.New(slog.NewTextHandler(t.Output(), nil)) }

func open(t *testing.T, url string, opts ...mq.Option) *mq.Client {
	t.Helper()
	c, err := mq.Open(t.Context(), url, append([]mq.Option{mq.WithLogger(testLogger(t))}, opts...)...)
	must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func testConfig(t *testing.T, url string) driver.Config {
	return driver.Config{
		Hosts: strings.Split(strings.TrimPrefix(url, "rocketmq://"), ","), Logger: testLogger(t), Dial: new(net.Dialer).DialContext,
		DialTimeout: 10 * time.Second, WriteTimeout: 10 * time.Second, Heartbeat: 10 * time.Second, Traits: stored.Traits,
	}
}

// openDriver returns the driver's own connection, for what mq does not show.
func openDriver(t *testing.T, cfg driver.Config) *conn {
	t.Helper()
	c, err := newConn(cfg)
	must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	must(t, c.greet(t.Context()))
	return c
}

func firstSession(t *testing.T, c *conn) *session {
	t.Helper()
	s, err := c.knownBrokers()[0].session(t.Context())
	must(t, err)
	return s
}

func publish(t *testing.T, c *mq.Client, topic string, msgs ...mq.Message) {
	t.Helper()
	_, err := c.PublishBatch(t.Context(), topic, msgs)
	must(t, err)
}

func text(body string) mq.Message { return mq.Message{Body: []byte(body)} }

func numbered(prefix string, n int) []mq.Message {
	msgs := make([]mq.Message, n)
	for i := range msgs {
		msgs[i] = text(fmt.Sprint(prefix, i))
	}
	return msgs
}

type arrival struct {
	mq.Message
	attempts int
	at       time.Time
}

// arrivals records deliveries by body, and answers them as answer does.
type arrivals struct {
	mq.Subscription
	answer func(*mq.Delivery) error

	mu     sync.Mutex
	byBody map[string][]arrival
}

func subscribe(t *testing.T, c *mq.Client, topic, group string, answer func(*mq.Delivery) error, opts ...mq.SubscribeOption) *arrivals {
	t.Helper()
	a := &arrivals{answer: answer, byBody: map[string][]arrival{}}
	var err error
	a.Subscription, err = c.Subscribe(t.Context(), topic, group, a, opts...)
	must(t, err)
	return a
}

func (a *arrivals) HandleMessage(_ context.Context, d *mq.Delivery) error {
	a.mu.Lock()
	a.byBody[string(d.Body)] = append(a.byBody[string(d.Body)], arrival{d.Message, d.Attempts, time.Now()})
	a.mu.Unlock()
	if a.answer == nil {
		return nil
	}
	return a.answer(d)
}

func (a *arrivals) of(body string) []arrival {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.byBody[body]
}

func (a *arrivals) distinct() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.byBody)
}

// await returns the first arrival of a body.
func (a *arrivals) await(t *testing.T, body string) arrival {
	t.Helper()
	eventually(t, fmt.Sprintf("%.40q arrives", body), func() bool { return len(a.of(body)) > 0 })
	return a.of(body)[0]
}

func (a *arrivals) awaitAll(t *testing.T, msgs []mq.Message) {
	t.Helper()
	for _, m := range msgs {
		a.await(t, string(m.Body))
	}
}

func ignore(context.Context, *mq.Delivery) error { return nil }

// retriesAndDeadLetters checks that a failing message is retried and then dead-lettered.
func retriesAndDeadLetters(t *testing.T, c *mq.Client, topic, group string) {
	t.Helper()
	got := subscribe(t, c, topic, group, func(d *mq.Delivery) error {
		if string(d.Body) == "bad" {
			return errors.New("no good")
		}
		return nil
	}, mq.WithMaxAttempts(3), mq.WithRetryDelay(func(attempts int) time.Duration { return time.Duration(attempts-1) * 300 * time.Millisecond }))
	dead := subscribe(t, c, mq.DeadLetterTopic(topic, group), "readers", nil)
	good := numbered("good", 20)
	publish(t, c, topic, append(good, text("bad"))...)
	got.awaitAll(t, good)
	dead.await(t, "bad")
	tries := got.of("bad")
	if len(tries) != 3 || tries[2].attempts != 3 || tries[2].at.Sub(tries[1].at) < 300*time.Millisecond {
		t.Fatalf("the attempts were %+v; want three, the last after 300 ms", tries)
	}
	must(t, errors.Join(got.Shutdown(t.Context()), dead.Shutdown(t.Context())))
}

// delaysAreKept checks that no delay is cut short, and returns the worst lateness.
func delaysAreKept(t *testing.T, c *mq.Client, topic string, got *arrivals, delays ...time.Duration) (latest time.Duration) {
	t.Helper()
	var msgs []mq.Message
	for i, delay := range delays {
		msgs = append(msgs, mq.Message{Body: fmt.Appendf(nil, "delayed %d by %v", i, delay), DeliverAt: time.Now().Add(delay)})
	}
	publish(t, c, topic, msgs...)
	for _, m := range msgs {
		first := got.await(t, string(m.Body))
		if first.at.Before(m.DeliverAt) || first.attempts != 1 {
			t.Errorf("%s came %v early, as attempt %d", m.Body, m.DeliverAt.Sub(first.at), first.attempts)
		}
		latest = max(latest, first.at.Sub(m.DeliverAt))
	}
	return latest
}

func alwaysCommit(context.Context, *mq.Prepared) (mq.TxState, error) { return mq.TxCommit, nil }

// transactionsResolve checks a commit by the producer, and one by the checker.
func transactionsResolve(t *testing.T, c *mq.Client, topic, group string, got *arrivals) {
	t.Helper()
	p, err := c.TxProducer(t.Context(), group, alwaysCommit, mq.WithCheckAfter(time.Second))
	must(t, err)
	_, err = p.Send(t.Context(), topic, text("committed"), func(context.Context, string) error { return nil })
	must(t, err)
	_, err = p.Prepare(t.Context(), topic, text("undecided"))
	must(t, err)
	got.await(t, "committed")
	got.await(t, "undecided")
	must(t, p.Shutdown(t.Context()))
}

// subscription is what mq needs of a broker to subscribe, and to read the dead letters.
func subscription(topic, group string) driver.Usage {
	dead := driver.Address{Topic: mq.DeadLetterTopic(topic, group), Group: "readers"}
	return driver.Usage{
		Publishes: []driver.Address{{Topic: topic}},
		Receives:  []driver.Intake{{Address: driver.Address{Topic: topic, Group: group}, DeadLetters: dead}, {Address: dead}},
	}
}
