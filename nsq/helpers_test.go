package nsq_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/nsq"
)

// longWait is how long a test waits for what should happen at once.
const longWait = 30 * time.Second

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, want error, mention string) {
	t.Helper()
	if !errors.Is(err, want) || !strings.Contains(fmt.Sprint(err), mention) {
		t.Errorf("got error %v; want %v, mentioning %q", err, want, mention)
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

func next[T any](t *testing.T, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(longWait):
		t.Fatal("nothing arrived")
		panic("unreachable")
	}
}

func logger(t *testing.T) *slog.Logger { return slog.New(slog.NewTextHandler(t.Output(), nil)) }

func tryOpen(t *testing.T, url string, opts ...mq.Option) (*mq.Client, error) {
	client, err := mq.Open(t.Context(), url, append([]mq.Option{mq.WithLogger(logger(t))}, opts...)...)
	if err == nil {
		t.Cleanup(func() { _ = client.Close() }) // a test may have stopped the broker
	}
	return client, err
}

func open(t *testing.T, url string, opts ...mq.Option) *mq.Client {
	t.Helper()
	client, err := tryOpen(t, url, opts...)
	must(t, err)
	return client
}

func publish(t *testing.T, client *mq.Client, topic string, bodies ...string) {
	t.Helper()
	var messages []mq.Message
	for _, body := range bodies {
		messages = append(messages, mq.Message{Body: []byte(body)})
	}
	_, err := client.PublishBatch(t.Context(), topic, messages)
	must(t, err)
}

func numbered(prefix string, count int) (bodies []string) {
	for i := range count {
		bodies = append(bodies, fmt.Sprint(prefix, i))
	}
	return bodies
}

// arrival is a message as a handler saw it.
type arrival struct {
	mq.Message
	attempts   int
	deadLetter *mq.DeadLetter
	at         time.Time
}

type arrivals chan arrival

func (a arrivals) HandleMessage(_ context.Context, d *mq.Delivery) error {
	a <- arrival{d.Message, d.Attempts, d.DeadLetter, time.Now()}
	return nil
}

func subscribe(t *testing.T, client *mq.Client, topic, group string, opts ...mq.SubscribeOption) arrivals {
	t.Helper()
	got := make(arrivals, 20_000)
	_, err := client.Subscribe(t.Context(), topic, group, got, opts...)
	must(t, err)
	return got
}

// expect waits for these bodies in any order, and for no others.
func (a arrivals) expect(t *testing.T, bodies ...string) {
	t.Helper()
	seen := map[string]bool{}
	for _, body := range bodies {
		seen[body] = false
	}
	for missing := len(seen); missing > 0; {
		body := string(next(t, a).Body)
		before, wanted := seen[body]
		if !wanted {
			t.Fatalf("got %.80q, which was not expected", body)
		}
		if seen[body] = true; !before {
			missing--
		}
	}
}

// openDriver is for tests of what the driver tells mq.
func openDriver(t *testing.T, address string, params ...string) driver.Conn {
	t.Helper()
	cfg := driver.Config{
		Hosts: strings.Split(address, ","), Params: driver.Params{}, Logger: logger(t), Dial: new(net.Dialer).DialContext,
		DialTimeout: longWait, WriteTimeout: longWait, Heartbeat: 10 * time.Second, Traits: stored.Traits,
	}
	for _, param := range params {
		key, value, _ := strings.Cut(param, "=")
		cfg.Params[key] = driver.NewSecret(value)
	}
	conn, err := nsq.Driver.Open(t.Context(), cfg)
	must(t, err)
	t.Cleanup(func() { must(t, conn.Close()) })
	return conn
}

func outgoing(topic string, size int) *driver.Outgoing {
	return &driver.Outgoing{To: driver.Address{Topic: topic}, Message: driver.Message{ID: mq.NewID(), Body: make([]byte, size)}}
}

// counter returns a function that counts a group's messages on one node.
func counter(t *testing.T, n *testbroker.NSQD) func(topic, group string) driver.Stats {
	t.Helper()
	inspector := openDriver(t, n.Addr, "nsqd_http="+n.HTTPAddr).(driver.Inspector)
	return func(topic, group string) driver.Stats {
		t.Helper()
		stats, err := inspector.Stats(t.Context(), driver.Address{Topic: topic, Group: group})
		if !errors.Is(err, driver.ErrNotFound) { // which counts as empty
			must(t, err)
		}
		return stats
	}
}

func publishStock(address, topic string, bodies ...[]byte) error {
	config := gonsq.NewConfig()
	config.DialTimeout, config.WriteTimeout = longWait, longWait
	producer, err := gonsq.NewProducer(address, config)
	if err != nil {
		return err
	}
	defer producer.Stop()
	producer.SetLogger(nil, gonsq.LogLevelError)
	return producer.MultiPublish(topic, bodies)
}

// tap records what a client writes.
type tap struct {
	mu      sync.Mutex
	written []byte
}

func (w *tap) option() mq.Option {
	return mq.WithDialer(func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return tapped{conn, w}, nil
	})
}

// logger has the tap record a client's log instead.
func (w *tap) logger() mq.Option { return mq.WithLogger(slog.New(slog.NewTextHandler(w, nil))) }

func (w *tap) Write(b []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.written = append(w.written, b...)
	return len(b), nil
}

func (w *tap) count(text string) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return strings.Count(string(w.written), text)
}

type tapped struct {
	net.Conn
	tap *tap
}

func (c tapped) Write(b []byte) (int, error) {
	_, _ = c.tap.Write(b)
	return c.Conn.Write(b)
}
