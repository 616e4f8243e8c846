package mqtest

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
)

// witness sets something going before the broker goes away. It returns what to
// check while the broker is away, which may be nil, and what once it is back.
type witness func(t *trial) (during, after func())

// runOnPrivateServer takes one broker through each outage in turn. Outages are
// slow, so each has many witnesses.
func (s *suite) runOnPrivateServer(t *testing.T) {
	if s.StartServer == nil || testing.Short() {
		t.Skip("needs Broker.StartServer, and no -short")
	}
	private := *s
	var server Server
	private.URL, server = s.StartServer(t)

	all := []witness{delayedMessages, storedWork, busyPublishers, idleClient, hastyPublishers}
	private.run(t, check{"Freeze", outage(server.Pause, server.Resume, busyPublishers, idleClient, departingClient)})
	private.run(t, check{"CleanRestart", outage(server.Stop, server.Start, all...)})
	if s.Limits.KillLosesMessages {
		all = []witness{idleClient, hastyPublishers}
	}
	kill := func() error {
		time.Sleep(s.Limits.NewGroupsFragileFor)
		return server.Kill()
	}
	private.run(t, check{"Kill", outage(kill, server.Start, all...)})
}

func outage(begin, end func() error, witnesses ...witness) func(*trial) {
	return func(t *trial) {
		probe := t.open()
		var during, after []func()
		for _, w := range witnesses {
			d, a := w(t)
			during, after = append(during, d), append(after, a)
		}

		t.must(begin(), "taking the broker away")
		restore := sync.OnceValue(end)
		defer func() { _ = restore() }() // for the next check, if this one fails
		if t.briefly("Publish", probe.publishing(uniqueName(), message("probe"))) == nil {
			t.Fatal("the broker still takes messages")
		}
		if t.briefly("Ping", probe.Ping) == nil {
			t.Error("Ping succeeded with the broker away")
		}
		probe.vanish()
		runAll(during)
		t.must(restore(), "bringing the broker back")
		runAll(after)
	}
}

func runAll(steps []func()) {
	for _, step := range steps {
		if step != nil {
			step()
		}
	}
}

// The delay outlasts a restart, after which a broker may have forgotten it.
func delayedMessages(t *trial) (during, after func()) {
	const delay = 20 * time.Second
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	msgs := numbered("delayed", 200)
	for i := range msgs {
		msgs[i].Delay = delay
	}
	due := time.Now().Add(delay)
	ids := c.publish(g.topic, msgs...)
	return nil, func() {
		time.Sleep(time.Until(due))
		g.await(ids...)
		g.expectFirstAttempts()
		for _, a := range g.all() {
			t.notBefore(a, due)
		}
	}
}

// A backlog, a dead letter and an open transaction wait with no client online.
func storedWork(t *trial) (during, after func()) {
	c := t.open()
	g := c.consume(uniqueName(), billing, alwaysFail, mq.WithMaxAttempts(1))
	g.await(c.publish(g.topic, message("dead"))...)
	t.shutDown(g.sub)
	ids := c.publish(g.topic, numbered("backlog", 100)...)
	c.joinProducers(g.topic, new(ledger)).prepare(g.topic, message("undecided"))
	t.shutDown(c)

	return nil, func() {
		c := t.open()
		c.joinProducers(g.topic, &ledger{otherwise: mq.TxCommit})
		c.consume(g.topic, billing, nil).await(append(ids, "undecided")...)
		c.consumeDead(g).await("dead")
	}
}

func busyPublishers(t *trial) (during, after func()) {
	g := t.open(t.shortLease()...).consume(uniqueName(), billing, nil)
	stream := t.open().startTraffic(g.topic, 50)
	stream.awaitMore(100)
	return nil, func() {
		stream.awaitMore(100)
		g.await(stream.finish()...)
		g.expectFirstAttempts()
	}
}

func idleClient(t *trial) (during, after func()) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	g.await(c.publish(g.topic, message("before"))...)
	return nil, func() {
		g.await(c.publish(g.topic, message("after"), delayed("delayed", time.Millisecond))...)
		t.must(c.Ping(t.ctx), "Ping")
	}
}

// Ten thousand publishes give up, and must leave nothing in the way of the next.
func hastyPublishers(t *trial) (during, after func()) {
	const goroutines, each, deadline = 200, 50, 10 * time.Millisecond
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	stream := &traffic{results: map[string]error{}}

	during = func() {
		var publishers sync.WaitGroup
		for publisher := range goroutines {
			publishers.Go(func() {
				for _, msg := range numbered(fmt.Sprint("hasty-", publisher), each) {
					ctx, cancel := context.WithTimeout(t.ctx, deadline)
					began := time.Now()
					stream.record(msg.ID, c.publishing(g.topic, msg)(ctx))
					cancel()
					if took := time.Since(began); took > deadline+slack {
						t.Errorf("Publish took %v with a deadline of %v", took, deadline)
						return
					}
				}
			})
		}
		publishers.Wait()
		if len(stream.confirmed) > 0 {
			t.Errorf("confirmed with the broker away: %s", some(stream.confirmed))
		}
	}
	return during, func() {
		g.await(c.publish(g.topic, numbered("after", 1000)...)...)
		g.expectAbsentUnlessUnconfirmed(stream.results)
	}
}

// It writes more than the sockets' buffers hold, and then shuts down.
func departingClient(t *trial) (during, after func()) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	c.warmUp(g)
	return func() {
		body := noise(256 << 10)
		for range 48 {
			c.PublishAsync(t.ctx, g.topic, mq.Message{Body: body})
		}
		if t.briefly("Flush", c.Flush) == nil || t.briefly("Shutdown", c.Shutdown) == nil {
			t.Error("messages were confirmed by a frozen broker")
		}
		t.until("the sockets are closed", func() bool { return c.net.Open() == 0 })
	}, nil
}
