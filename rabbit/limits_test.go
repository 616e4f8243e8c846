package rabbit_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

func TestFullQueueHoldsUpOnlyItsOwnDelays(t *testing.T) {
	url, full, healthy := sharedURL(t), uniqueName(), uniqueName()
	c := open(t, url)
	dialStock(t, url).declare(full+":g", amqp.Table{"x-queue-type": "classic", "x-max-length": 1, "x-overflow": "reject-publish"})
	must(t, c.EnsureGroup(t.Context(), full, "g"))
	attempts := subscribe(t, c, healthy, "g", nil)
	delayed := slices.Repeat([]mq.Message{{ID: "delayed", Delay: 3 * time.Second}}, 50)
	for _, topic := range []string{healthy, full, healthy} { // the first declares the rung, which then all use
		publish(t, c, topic, delayed...)
	}
	expectIDs(t, attempts, slices.Repeat([]string{"delayed"}, 2*len(delayed))...)
}

// clogged is a connection whose reads can be held up.
type clogged struct {
	net.Conn
	gate *sync.RWMutex
}

func (c clogged) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.gate.RLock()
	defer c.gate.RUnlock()
	return n, err
}

// The first connection is the one that consumes, where a reply may be behind many deliveries.
func TestFirstPublishDoesNotWaitForDeliveries(t *testing.T) {
	var gate sync.RWMutex
	var dials atomic.Int64
	c := open(t, sharedURL(t), mq.WithDialer(func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err == nil && dials.Add(1) == 1 {
			conn = clogged{conn, &gate}
		}
		return conn, err
	}), mq.WithParam("heartbeat", "1m"))
	gate.Lock()
	defer gate.Unlock()
	publish(t, c, uniqueName(), mq.Message{Key: "k"})
}

func TestTopicWithoutGroupsKeepsNothing(t *testing.T) {
	url, topic := sharedURL(t), driver.Derive("reply", uniqueName())
	conn := connect(t, url)
	send := func(id, label string) {
		out := &driver.Outgoing{Message: driver.Message{ID: id}, To: driver.Address{Topic: topic, Group: label}}
		conn.Publish(t.Context(), []*driver.Outgoing{out})
		must(t, out.Err)
	}
	send("unheard", "")
	send("unheard", "a")
	inboxes := map[string]*inbox{}
	for _, label := range []string{"a", "b"} {
		_, _, inboxes[label] = receive(t, url, driver.Intake{Address: driver.Address{Topic: topic, Group: label}, Mode: driver.Private, Window: 8})
		send(label, label)
	}
	send("a", "a")
	send("all", "")
	for label, want := range map[string][]string{"a": {"a", "a", "all"}, "b": {"b", "all"}} {
		for _, id := range want {
			if d := next(t, inboxes[label].deliveries); d.ID != id {
				t.Errorf("%s got %q, want %q", label, d.ID, id)
			}
		}
	}
	if kept := dialStock(t, url).ready("mq/backlog/" + topic); kept > 0 {
		t.Errorf("the topic keeps %d messages", kept)
	}
}

func TestOversizeHeadersAreLeftOffADeadLetter(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c, operator := open(t, url), dialStock(t, url)
	subscribe(t, c, topic, "g", func(*mq.Delivery) error { return mq.Permanent(errDeclined) })
	operator.send(topic, amqp.Publishing{MessageId: "large", Body: []byte("body"), Headers: amqp.Table{
		"trace": strings.Repeat("x", 127<<10), "tenant": "acme",
	}})
	dead := mq.DeadLetterTopic(topic, "g") + ":readers"
	until(t, "it is dead-lettered", func() bool { return operator.ready(dead) == 1 })
	if d := operator.take(dead); d.MessageId != "large" || string(d.Body) != "body" || d.Headers["tenant"] != "acme" {
		t.Errorf("got message %q with the body %q and the tenant %v", d.MessageId, d.Body, d.Headers["tenant"])
	}
}

func TestSlowBroadcastSubscriberThatNeverReadsIsBounded(t *testing.T) {
	testbroker.Slow(t)
	const limit = 100_000
	url, topic := sharedURL(t), uniqueName()
	var log logBuffer
	c := open(t, url, mq.WithParam("queue_type", "classic"), mq.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	sub, err := c.Subscribe(t.Context(), topic, "g", mq.HandlerFunc(nop), mq.WithBroadcast())
	must(t, err)
	sub.Pause()
	publish(t, c, topic, make([]mq.Message, 100)...)

	// The rest go round the relay and the disk, which would take minutes.
	operator, shortcut := dialStock(t, url), uniqueName()
	must(t, operator.ExchangeDeclare(shortcut, amqp.ExchangeFanout, false, true, false, false, nil))
	must(t, operator.ExchangeBind("mq/private/"+topic+"/out", "", shortcut, false, nil))
	for range limit {
		must(t, operator.Publish(shortcut, "", false, false, amqp.Publishing{}))
	}
	operator.send(shortcut, amqp.Publishing{})
	until(t, "the loss is logged", func() bool { return log.mentions("oldest messages are being dropped") })
}

func (s server) queueLimit(t *testing.T) {
	vhost, url := s.vhost(t)
	s.put(t, "vhost-limits/"+escapeVhost(vhost)+"/max-queues", `{"value": 25}`)
	c := open(t, url)
	attempts := subscribe(t, c, "orders", "g", func(d *mq.Delivery) error {
		if d.Attempts < 3 {
			return errDeclined
		}
		return nil
	})
	messages, _ := numbered(200)
	publish(t, c, "orders", messages...)
	for range 3 * len(messages) {
		next(t, attempts)
	}
	arrivals := subscribe(t, c, "reminders", "g", nil)

	// These would take more rungs than there is room for.
	due := time.Now().Add(3 * time.Second)
	for i := range messages {
		messages[i].DeliverAt = due.Add(time.Duration(i) * 10 * time.Millisecond)
	}
	publish(t, c, "reminders", messages...)
	for range messages {
		if next(t, arrivals); time.Now().Before(due) {
			t.Fatal("a message came early")
		}
	}
}

// TestPrivateServer allows 10 consumers on a channel.
func (s server) consumerLimit(t *testing.T) {
	r, in, _ := receiveAt(t, s.URL, driver.Shared, 100, 1)
	for window := 1; window <= 40; window++ {
		r.SetWindow(window)
		in.take(1)
	}
}

// A queue that is stalled, or has no leader, is said to have no messages and no consumers.
func (s server) blankCounts(t *testing.T) {
	vhost, url := s.vhost(t)
	c := open(t, url)
	messages, ids := numbered(10)
	publish(t, c, "orders", messages[:5]...)
	must(t, c.EnsureGroup(t.Context(), "orders", "g"))
	publish(t, c, "orders", messages[5:]...)

	// during calls f once the queue has been disturbed, which lasts for 2 s.
	during := func(queue, disturb, restore string, f func()) {
		s.ctl(t, "eval", fmt.Sprintf(`{ok, Q} = rabbit_amqqueue:lookup(rabbit_misc:r(<<%q>>, queue, <<%q>>)),
			{Name, _} = Id = amqqueue:get_pid(Q), %s, spawn(fun() -> timer:sleep(2000), %s end), {Name, Id}.`, vhost, queue, disturb, restore))
		f()
	}
	expectCount := func() {
		ctx, cancel := context.WithTimeout(t.Context(), waitLimit)
		defer cancel()
		if stats, err := c.Stats(ctx, "orders", "g"); err != nil {
			t.Log(err) // an error is no false count
		} else if stats[0].Ready != int64(len(ids)) {
			t.Errorf("Stats counts %d messages, want %d", stats[0].Ready, len(ids))
		}
	}
	const stall, resume = "sys:suspend(Name)", "sys:resume(Name)"
	during("orders:g", stall, resume, expectCount)
	during("orders:g", "ra:stop_server(quorum_queues, Id)", "ra:restart_server(quorum_queues, Id)", expectCount)
	operator := dialStock(t, url)
	until(t, "the queue is back", func() bool { return operator.ready("orders:g") == 5 })
	during("mq/backlog/orders", stall, resume, func() {
		expectIDs(t, subscribe(t, c, "orders", "g", nil, mq.WithOrdering()), ids...)
	})
}

// What led to a broadcast subscriber's queue must not outlive it, or the topic would keep nothing.
func (s server) broadcastEndsWithTheBroker(t *testing.T) {
	c, topic := open(t, s.URL), uniqueName()
	attempts := subscribe(t, c, topic, "g", nil, mq.WithBroadcast())
	publish(t, c, topic, mq.Message{ID: "live"})
	expectIDs(t, attempts, "live")
	time.Sleep(3 * time.Second) // a quorum queue may not survive a kill just after its creation
	must(t, s.Kill())
	must(t, c.Close())
	must(t, s.Start())

	c = open(t, s.URL)
	publish(t, c, topic, mq.Message{ID: "kept"})
	expectIDs(t, subscribe(t, c, topic, "g", nil), "kept")
}
