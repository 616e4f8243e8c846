package mqtest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/faultnet"
)

var faultChecks = []check{
	{"CutLinksLoseNothing", cutLinksLoseNothing},
	{"CutLinksKeepTheRetryDelay", cutLinksKeepTheRetryDelay},
	{"BlackHoleIsNoticed", blackHoleIsNoticed},
	{"CallsReturnWhenNobodyReads", callsReturnUnder(faultnet.StopReading)},
	{"CallsReturnInABlackHole", callsReturnUnder(faultnet.BlackHole)},
	{"LateConfirmsAreNotMiscredited", lateConfirmsAreNotMiscredited},
	{"FailedSubscribesLeakNothing", failedSubscribesLeakNothing},
	{"ClosedClientsLeakNothing", closedClientsLeakNothing},
}

func reconnectsAndSaysSo(t *trial) {
	c := t.openFaulty()
	g := c.consume(uniqueName(), billing, nil)
	g.await(c.publish(g.topic, message("before"))...)

	c.net.Inject(faultnet.Refuse)
	t.until("the subscription says that it is reconnecting", func() bool { return g.sub.State() == mq.StateReconnecting })
	t.until("the outage is logged", c.log.complains)
	began := time.Now()
	t.until("it has tried many times", func() bool { return c.net.Hits() >= 6 && time.Since(began) > 2*time.Second })
	if dials, took := c.net.Hits(), time.Since(began); dials > 50*int(took.Seconds()) {
		t.Errorf("%d dials in %v: no backoff", dials, took)
	}
	if t.briefly("Ping", c.Ping) == nil {
		t.Error("Ping succeeded with no connection to the broker")
	}
	during := t.open().publish(g.topic, message("during"))

	c.net.Heal()
	g.await(during...)
	g.await(c.publish(g.topic, message("after"))...)
	g.expectFirstAttempts()
	t.must(c.Ping(t.ctx), "Ping")
	t.until("the subscription says that it is running", func() bool { return g.sub.State() == mq.StateRunning })
}

// traffic is a stream of publishes from many goroutines, each with its result.
type traffic struct {
	t    *trial
	stop context.CancelFunc
	done []<-chan error

	mu        sync.Mutex
	results   map[string]error
	confirmed []string
}

func (c *client) startTraffic(topic string, goroutines int) *traffic {
	running, stop := context.WithCancel(c.t.ctx)
	tr := &traffic{t: c.t, stop: stop, results: map[string]error{}}
	for publisher := range goroutines {
		tr.done = append(tr.done, c.t.start(func() error {
			for n := 0; running.Err() == nil; n++ {
				msg := message(fmt.Sprintf("order-%d-%d", publisher, n))
				tr.record(msg.ID, c.publishing(topic, msg)(c.t.ctx))
				time.Sleep(time.Duration(goroutines) * time.Millisecond) // a thousand a second in all
			}
			return nil
		}))
	}
	return tr
}

func (tr *traffic) record(id string, err error) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.results[id] = err
	if err == nil {
		tr.confirmed = append(tr.confirmed, id)
	}
}

// awaitMore waits for n further confirmations.
func (tr *traffic) awaitMore(n int) {
	tr.t.Helper()
	confirmed := func() int {
		tr.mu.Lock()
		defer tr.mu.Unlock()
		return len(tr.confirmed)
	}
	if !tr.t.reaches(confirmed()+n, confirmed) {
		tr.t.Fatal("publishing has stopped")
	}
}

// finish returns the IDs published. None may have failed, as each had time to
// wait for the broker.
func (tr *traffic) finish() []string {
	tr.t.Helper()
	tr.stop()
	for _, done := range tr.done {
		_ = next(tr.t, done, "Publish to return")
	}
	for id, err := range tr.results {
		tr.t.must(err, "Publish of "+id)
	}
	return tr.confirmed
}

func cutLinksLoseNothing(t *trial) {
	publisher, member := t.openFaulty(), t.openFaulty()
	g := member.consume(uniqueName(), billing, pace)
	stream := publisher.startTraffic(g.topic, 50)
	for range 10 {
		stream.awaitMore(50)
		publisher.cut()
		g.awaitTotal(g.total() + 1)
		member.cut()
	}
	g.await(stream.finish()...)
	g.expectFirstAttempts()
}

// A cut may repeat an attempt, but never brings the next one forward.
func cutLinksKeepTheRetryDelay(t *trial) {
	const delay, attempts = 500 * time.Millisecond, 5
	publisher, member := t.open(), t.openFaulty()
	g := member.consume(uniqueName(), billing, func(_ context.Context, d *mq.Delivery) error {
		if d.ID == "poison" {
			return errDeclined
		}
		return nil
	}, retryAfter(delay), mq.WithMaxAttempts(attempts))
	dead := publisher.consumeDead(g)

	publisher.publish(g.topic, message("poison"))
	for round := range attempts - 1 {
		g.await(slices.Repeat([]string{"poison"}, round+1)...)
		good := publisher.publish(g.topic, numbered(uniqueName(), 250)...)
		member.cut()
		g.await(good...)
	}
	dead.await("poison")

	first := map[int]time.Time{}
	for _, a := range g.of("poison") {
		if _, repeated := first[a.attempts]; !repeated {
			first[a.attempts] = a.at
		}
		t.notBefore(a, first[a.attempts-1].Add(delay))
	}
	if got := slices.Sorted(maps.Keys(first)); !slices.Equal(got, upTo(attempts)) {
		t.Errorf("poison came with Attempts %v, want 1 to %d", got, attempts)
	}
}

// Nothing tells the clients that their connections are dead.
func blackHoleIsNoticed(t *trial) {
	alert := []mq.Option{mq.WithHeartbeat(time.Second), mq.WithWriteTimeout(3 * time.Second)}
	publisher, member := t.openFaulty(alert...), t.openFaulty(alert...)
	g := member.consume(uniqueName(), billing, nil)
	publisher.warmUp(g)

	publisher.net.Inject(faultnet.BlackHole)
	member.net.Inject(faultnet.BlackHole)
	swallowed := publisher.PublishAsync(t.ctx, g.topic, message("swallowed"))
	publisher.awaitFault()
	member.awaitFault()
	t.until("the member notices", member.log.complains)
	publisher.net.Heal()
	member.net.Heal()

	next(t, swallowed.Done(), "the publish to be sent again")
	t.must(swallowed.Wait(t.ctx), "Wait")
	g.await("swallowed")
	g.await(publisher.publish(g.topic, numbered("after", 50)...)...)
	g.expectFirstAttempts()
}

func callsReturnUnder(fault faultnet.Fault) func(*trial) {
	return func(t *trial) {
		c := t.openFaulty()
		g := c.consume(uniqueName(), billing, nil)
		c.warmUp(g)
		c.net.Inject(fault)
		abandoned := c.PublishAsync(t.ctx, g.topic, message("abandoned"))
		c.awaitFault()

		for what, call := range map[string]func(context.Context) error{
			"Publish":     c.publishing(g.topic, mq.Message{Body: make([]byte, 256<<10)}),
			"Flush":       c.Flush,
			"Ping":        c.Ping,
			"EnsureGroup": func(ctx context.Context) error { return c.EnsureGroup(ctx, g.topic, audit) },
		} {
			if t.briefly(what, call) == nil {
				t.Errorf("%s succeeded, though nothing reaches the broker", what)
			}
		}
		_ = t.briefly("Subscribe", func(ctx context.Context) error {
			_, err := c.Subscribe(ctx, g.topic, audit, g)
			return err
		})
		if t.briefly("Shutdown", c.Shutdown) == nil {
			t.Error("Shutdown reported nothing, with a message unconfirmed")
		}
		next(t, abandoned.Done(), "the publish to fail")
		if abandoned.Wait(t.ctx) == nil {
			t.Error("a message that never reached the broker was confirmed")
		}
		t.until("the sockets are closed", func() bool { return c.net.Open() == 0 })
	}
}

// The confirmations of five abandoned publishes arrive while a sixth message is
// kept from the broker.
func lateConfirmsAreNotMiscredited(t *trial) {
	g := t.open().consume(uniqueName(), billing, nil)
	publisher := t.openFaulty()
	publisher.warmUp(g)

	publisher.net.Inject(faultnet.WithholdReplies)
	results := map[string]error{}
	for _, msg := range numbered("abandoned", 5) {
		if results[msg.ID] = t.briefly("Publish", publisher.publishing(g.topic, msg)); results[msg.ID] == nil {
			t.Errorf("%s was confirmed with every reply withheld", msg.ID)
		}
	}
	publisher.awaitFault()

	publisher.net.Inject(faultnet.StopReading)
	sixth := publisher.PublishAsync(t.ctx, g.topic, message("sixth"))
	publisher.awaitFault()
	if t.briefly("Wait", sixth.Wait) == nil {
		t.Error("a message was confirmed before it reached the broker")
	}

	publisher.net.Heal()
	t.must(sixth.Wait(t.ctx), "Wait")
	g.await("sixth")
	g.await(publisher.publish(g.topic, numbered("after", 20)...)...)
	g.expectAbsentUnlessUnconfirmed(results)
}

// The deadlines grow, so that Subscribe is interrupted at every step of its way.
func failedSubscribesLeakNothing(t *trial) {
	c := t.openFaulty()
	g := t.newGroup(c.newTopic(billing), billing, nil)
	t.shutDown(g.join(c))
	baseline := c.net.Open()

	failures := 0
	for i := range scaled(200) {
		if i%4 == 0 {
			c.net.Inject(faultnet.Refuse)
		}
		ctx, cancel := context.WithTimeout(t.ctx, time.Duration(i)*50*time.Microsecond)
		sub, err := c.Subscribe(ctx, g.topic, g.name, g)
		cancel()
		c.net.Heal()
		if err != nil {
			failures++
		} else {
			t.shutDown(sub)
		}
	}
	if failures == 0 {
		t.Error("no Subscribe failed")
	}
	const pooled = 2 // a driver may open some sockets on first use, and keep them
	t.until("the sockets are closed", func() bool { return c.net.Open() <= baseline+pooled })

	// No member was left behind to take a share.
	g.join(c)
	g.await(c.publish(g.topic, numbered("order", 100)...)...)
}

// Each client's sockets are counted as it ends, and all goroutines after the run.
func closedClientsLeakNothing(t *trial) {
	topic := t.open().newTopic(billing)
	for i := range scaled(200) {
		c := t.open()
		if i%10 == 0 {
			c.consume(topic, billing, nil).await(c.publish(topic, mq.Message{})...)
		}
		t.must(errors.Join(c.Ping(t.ctx), c.Close()), "Ping and Close")
	}
}
