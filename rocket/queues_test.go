package rocket

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/rocket/internal/remoting"
)

func TestRetryAndDelay(t *testing.T) {
	t.Parallel()
	c, topic := open(t, testbroker.URL(t, testbroker.Rocket)), unique("dotted.topic")
	retriesAndDeadLetters(t, c, topic, "dotted.group")
	delaysAreKept(t, c, topic, subscribe(t, c, topic, "dotted.group", nil), time.Millisecond, 1200*time.Millisecond)
}

// gate returns an answer that holds up one body until the gate is opened.
func gate(t *testing.T, body string) (answer func(*mq.Delivery) error, open func()) {
	opened := make(chan struct{})
	open = sync.OnceFunc(func() { close(opened) })
	t.Cleanup(open)
	return func(d *mq.Delivery) error {
		if string(d.Body) == body {
			<-opened
		}
		return nil
	}, open
}

// With one queue, a running handler keeps the whole topic locked.
func TestReleasedMessagesPassARunningHandler(t *testing.T) {
	t.Parallel()
	url, topic := testbroker.URL(t, testbroker.Rocket)+"?queues=1", unique("release")
	first, second := open(t, url), open(t, url)
	answer, finish := gate(t, "m0")
	slow := subscribe(t, first, topic, "g", answer, mq.WithKeyConcurrency(1))
	msgs := numbered("m", 10)
	for i := range msgs {
		msgs[i].Key = "k" // so that they wait in the member
	}
	publish(t, first, topic, msgs...)
	slow.await(t, "m0")
	slow.Pause()

	other := subscribe(t, second, topic, "g", nil)
	other.awaitAll(t, msgs[1:])
	finish()
	publish(t, first, topic, text("after"))
	other.await(t, "after")
	for _, m := range msgs {
		if n := len(slow.of(string(m.Body))) + len(other.of(string(m.Body))); n != 1 {
			t.Errorf("%s was handled %d times", m.Body, n)
		}
	}
}

func TestMembersChangeWithoutDuplicates(t *testing.T) {
	t.Parallel()
	membersChangeWithoutDuplicates(t, testbroker.URL(t, testbroker.Rocket), 20)
}

func membersChangeWithoutDuplicates(t *testing.T, url string, rounds int) {
	c, topic := open(t, url), unique("churn")
	var members []*arrivals
	var sent []mq.Message
	uneven := func(d *mq.Delivery) error {
		time.Sleep(time.Duration(d.Body[len(d.Body)-1]%4) * 3 * time.Millisecond) // so that they finish out of order
		return nil
	}
	for round := range rounds {
		members = append(members, subscribe(t, c, topic, "g", uneven))
		batch := numbered(fmt.Sprint(round, "-"), 500)
		publish(t, c, topic, batch...)
		sent = append(sent, batch...)
		if round >= 2 {
			must(t, members[round-2].Shutdown(t.Context()))
		}
	}
	count := func(m mq.Message) (n int) {
		for _, member := range members {
			n += len(member.of(string(m.Body)))
		}
		return n
	}
	for _, m := range sent {
		eventually(t, string(m.Body)+" arrives", func() bool { return count(m) > 0 })
	}
	must(t, c.Close())
	for _, m := range sent {
		if n := count(m); n != 1 {
			t.Fatalf("%s was handled %d times", m.Body, n)
		}
	}
}

// Every queue of an ordered group has a handler that runs for longer than its lock lasts, while a
// second member keeps asking for half of them.
func locksOutlastSlowHandlers(t *testing.T, url string) {
	const slots = 32
	topic, release := unique("locks"), make(chan struct{})
	first, second := open(t, url), open(t, url)
	slow := &arrivals{byBody: map[string][]arrival{}}
	_, err := first.Subscribe(t.Context(), topic, "g", mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		_ = slow.HandleMessage(ctx, d)
		select {
		case <-release:
		case <-ctx.Done():
			t.Errorf("a slow handler was cancelled: %v", context.Cause(ctx))
		}
		return nil
	}), mq.WithConcurrency(slots), mq.WithOrdering())
	must(t, err)
	finish := sync.OnceFunc(func() { close(release) })
	defer finish()
	msgs := numbered("m", 3*slots)
	for i := range msgs {
		msgs[i].Key = fmt.Sprint(i % slots)
	}
	publish(t, first, topic, msgs[:slots]...)
	slow.awaitAll(t, msgs[:slots])
	publish(t, first, topic, msgs[slots:]...)

	other := subscribe(t, second, topic, "g", nil, mq.WithOrdering())
	time.Sleep(lockLife + 3*time.Second)
	if n := other.distinct(); n > 0 {
		t.Errorf("the second member got %d messages from queues whose handlers were running", n)
	}
	finish()
	eventually(t, "the rest arrive", func() bool { return slow.distinct()+other.distinct() >= len(msgs) })
	must(t, errors.Join(first.Close(), second.Close()))
	for _, m := range msgs {
		if n := len(slow.of(string(m.Body))) + len(other.of(string(m.Body))); n != 1 {
			t.Errorf("%s was handled %d times", m.Body, n)
		}
	}
	if other.distinct() == 0 {
		t.Error("the second member never got its share")
	}
}

// inbox is an Inbox that answers nothing.
type inbox struct {
	mu         sync.Mutex
	deliveries []driver.Delivery
}

func (in *inbox) Deliver(batch []driver.Delivery) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.deliveries = append(in.deliveries, batch...)
}

func (*inbox) Withdraw(driver.Source) <-chan struct{} { return make(chan struct{}) }
func (*inbox) Degraded(error)                         {}
func (*inbox) Lost(driver.Source)                     {}
func (*inbox) Fail(error)                             {}

func (in *inbox) await(t *testing.T, n int) (got []driver.Delivery) {
	t.Helper()
	eventually(t, fmt.Sprint(n, " messages arrive"), func() bool {
		in.mu.Lock()
		defer in.mu.Unlock()
		got = in.deliveries
		return len(got) >= n
	})
	return got
}

// A lock lasts a minute, which is longer than this test waits.
func TestLocksOfADeadMemberAreFreedWithoutASurvivor(t *testing.T) {
	t.Parallel()
	url := testbroker.URL(t, testbroker.Rocket)
	intake := driver.Intake{Address: driver.Address{Topic: unique("orphan"), Group: "g"}, Mode: driver.Ordered, Window: 10}
	publish(t, open(t, url), intake.Topic, text("m"))
	for range 2 {
		c, in, began := openDriver(t, testConfig(t, url)), &inbox{}, time.Now()
		_, err := c.Receive(t.Context(), intake, in)
		must(t, err)
		if in.await(t, 1); time.Since(began) > lockTrust {
			t.Fatal("the queue was free only when its lock had expired")
		}
		must(t, c.Close())
	}
}

// withdrawing is an inbox that has started nothing.
type withdrawing struct{ inbox }

func (*withdrawing) Withdraw(driver.Source) <-chan struct{} {
	settled := make(chan struct{})
	close(settled)
	return settled
}

func TestRewindDeliversTheRestAgain(t *testing.T) {
	t.Parallel()
	url := testbroker.URL(t, testbroker.Rocket)
	intake, in := driver.Intake{Address: driver.Address{Topic: unique("rewind"), Group: "g"}, Mode: driver.Ordered, Window: 10}, &withdrawing{}
	publish(t, open(t, url+"?queues=1"), intake.Topic, numbered("m", 2)...)
	r, err := openDriver(t, testConfig(t, url)).Receive(t.Context(), intake, in)
	must(t, err)
	first := in.await(t, 2)[0].Receipt
	r.Ack([]driver.Receipt{first})
	r.(driver.Rewinder).Rewind(first.Source)
	if again := in.await(t, 3)[2]; string(again.Body) != "m1" || again.Receipt.Source == first.Source {
		t.Errorf("got %+v, want m1 from a new source", again)
	}
}

func TestNewerFormatIsKeptAsItIs(t *testing.T) {
	t.Parallel()
	c := openDriver(t, testConfig(t, testbroker.URL(t, testbroker.Rocket)))
	intake, in := driver.Intake{Address: driver.Address{Topic: unique("newer"), Group: "g"}, Window: 10}, &inbox{}
	r, err := c.Receive(t.Context(), intake, in)
	must(t, err)
	to, err := c.resolve(t.Context(), driver.Address{Topic: intake.Topic})
	must(t, err)
	err = to.sendOne(t.Context(), to.route.targets[0], envelope{properties: remoting.AppendProperty(nil, propertyMeta, "2,?"), body: []byte("future")})
	must(t, err)

	r.Release([]driver.Receipt{in.await(t, 1)[0].Receipt})
	got := in.await(t, 2)
	for _, d := range got {
		if !errors.Is(d.Unreadable, driver.ErrUnsupported) || string(d.Body) != "future" || d.ID != got[0].ID {
			t.Errorf("got %+v", d)
		}
	}
	must(t, r.Close(t.Context()))
}

func TestExistingTopicKeepsItsQueues(t *testing.T) {
	t.Parallel()
	url, address := testbroker.URL(t, testbroker.Rocket), driver.Address{Topic: unique("three")}
	publish(t, open(t, url+"?queues=3"), address.Topic, text("m"))

	// As when a name server has not yet heard of the topic.
	r, err := openDriver(t, testConfig(t, url)).topicFor(address).create(t.Context(), nil, onFirstUse)
	must(t, err)
	if len(r.targets) != 3 {
		t.Errorf("the topic has %d queues, want 3", len(r.targets))
	}
}

// This is how a user with Pub alone gets a topic, where the operator allows it.
func TestCheckingAWriteCreatesTheTopic(t *testing.T) {
	t.Parallel()
	c := openDriver(t, testConfig(t, testbroker.URL(t, testbroker.Rocket)))
	topic := c.topicFor(driver.Address{Topic: unique("by-send")})
	must(t, topic.checkWrite(t.Context(), firstSession(t, c)))
	eventually(t, "the topic has a route", func() bool {
		r, _ := topic.lookUp(t.Context())
		return r != nil
	})
}

const deleteTopic, resetOffset remoting.Code = 215, 222

func TestOperatorsInterfere(t *testing.T) {
	t.Parallel()
	url, topic := testbroker.URL(t, testbroker.Rocket), unique("operated")
	c, admin := open(t, url+"?queues=1"), openDriver(t, testConfig(t, url))
	s := firstSession(t, admin)
	got := subscribe(t, c, topic, "g", nil)
	publish(t, c, topic, text("first"), text("second"))
	got.await(t, "first")
	got.await(t, "second")

	if s.version >= remoting.Version5 {
		_, err := s.ask(t.Context(), resetOffset, remoting.Text("topic", topic), remoting.Text("group", "g"),
			remoting.Text("timestamp", "0"), remoting.Text("isForce", "true"), remoting.Text("queueId", "0"), remoting.Text("offset", "0"))
		must(t, err)
		publish(t, c, topic, text("wakes the pull"))
		eventually(t, "the reset replays the topic", func() bool { return len(got.of("first")) == 2 })
	}

	_, err := s.ask(t.Context(), deleteTopic, remoting.Text("topic", topic))
	must(t, err)
	publish(t, c, topic, text("after"))
	got.await(t, "after")
}

func TestSystemTopicNamesAreOrdinary(t *testing.T) {
	t.Parallel()
	c := open(t, testbroker.URL(t, testbroker.Rocket))
	for _, topic := range []string{"TBW102", "SCHEDULE_TOPIC_XXXX", "rmq_sys_wheel_timer"} {
		body := unique("m")
		got := subscribe(t, c, topic, unique("g"), nil)
		publish(t, c, topic, text(body))
		got.await(t, body)
	}
}
