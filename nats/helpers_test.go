package nats_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/nats"
)

const patience = time.Minute

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for began := time.Now(); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Since(began) > patience {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func open(t *testing.T, url string, opts ...mq.Option) *mq.Client {
	t.Helper()
	c, err := mq.Open(t.Context(), url, opts...)
	must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

// startCluster returns once the servers have a leader, and a URL that names them all.
func startCluster(t *testing.T) ([]*testbroker.NATSServer, string) {
	t.Helper()
	servers := testbroker.StartNATSCluster(t, testbroker.NATSOptions{})
	var hosts []string
	for _, server := range servers {
		hosts = append(hosts, server.Addr)
	}
	url := "nats://" + strings.Join(hosts, ",")
	c := open(t, url)
	eventually(t, "the cluster has a leader", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		return c.EnsureGroup(ctx, "first", "group") == nil
	})
	must(t, c.Close())
	return servers, url
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func wantError(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got error %v, want %v", err, want)
	}
}

func plainClient(t *testing.T, url string) jetstream.JetStream {
	t.Helper()
	nc, err := natsgo.Connect(url)
	must(t, err)
	t.Cleanup(nc.Close)
	js, err := jetstream.New(nc, jetstream.WithDefaultTimeout(patience))
	must(t, err)
	return js
}

func publish(t *testing.T, c *mq.Client, topic string, msgs ...mq.Message) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	_, err := c.PublishBatch(ctx, topic, msgs)
	must(t, err)
}

// subscribe passes on each message once handle, which may be nil, has returned.
func subscribe(t *testing.T, c *mq.Client, topic, group string, handle func(*mq.Delivery) error, opts ...mq.SubscribeOption) <-chan mq.Message {
	t.Helper()
	got := make(chan mq.Message, 10_000)
	_, err := c.Subscribe(t.Context(), topic, group, mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) (err error) {
		if handle != nil {
			err = handle(d)
		}
		got <- d.Message
		return err
	}), opts...)
	must(t, err)
	return got
}

func next[T any](t *testing.T, from <-chan T) T {
	t.Helper()
	select {
	case v := <-from:
		return v
	case <-time.After(patience):
		t.Fatal("gave up waiting")
		panic("unreachable")
	}
}

// bodies waits for n messages, and sorts their bodies.
func bodies(t *testing.T, from <-chan mq.Message, n int) (all []string) {
	t.Helper()
	for range n {
		all = append(all, string(next(t, from).Body))
	}
	slices.Sort(all)
	return all
}

func numbered(n int) (msgs []mq.Message) {
	for i := range n {
		msgs = append(msgs, mq.Message{Body: fmt.Append(nil, i)})
	}
	return msgs
}

var dial = new(net.Dialer).DialContext

func openDriver(t *testing.T, host string, changes ...func(*driver.Config)) driver.Conn {
	t.Helper()
	cfg := driver.Config{
		Hosts: []string{host}, Dial: dial, Logger: slog.Default(), DialTimeout: patience, WriteTimeout: patience, Heartbeat: patience,
	}
	for _, change := range changes {
		change(&cfg)
	}
	conn, err := nats.Driver.Open(t.Context(), cfg)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

type inbox chan driver.Delivery

func (in inbox) Deliver(batch []driver.Delivery) {
	for _, d := range batch {
		in <- d
	}
}

func (inbox) Withdraw(driver.Source) <-chan struct{} { return nil }
func (inbox) Lost(driver.Source)                     {}
func (inbox) Degraded(error)                         {}
func (inbox) Fail(error)                             {}
