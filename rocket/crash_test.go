package rocket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/rocket/internal/remoting"
)

// oneQueue is a group on a topic of one queue, seen through the driver.
type oneQueue struct {
	t      *testing.T
	url    string
	intake driver.Intake
	client *mq.Client
	admin  *conn
}

func newOneQueue(t *testing.T, url string, mode driver.Mode, messages int) *oneQueue {
	o := &oneQueue{
		t: t, url: url, client: open(t, url), admin: openDriver(t, testConfig(t, url)),
		intake: driver.Intake{Address: driver.Address{Topic: unique("queue"), Group: "g"}, Mode: mode, Window: 1000},
	}
	o.admin.queues = 1
	must(t, o.admin.Provision(t.Context(), driver.Usage{Receives: []driver.Intake{o.intake}}))
	o.publish("m", messages)
	return o
}

// publish stores messages in order.
func (o *oneQueue) publish(prefix string, n int) {
	msgs := numbered(prefix, n)
	for i := range msgs {
		msgs[i].Key = "k"
	}
	publish(o.t, o.client, o.intake.Topic, msgs...)
}

type bareMember struct {
	driver.Receiver
	withdrawing
	conn *conn

	socketsMu sync.Mutex
	sockets   []net.Conn
}

func (o *oneQueue) join() *bareMember {
	m, cfg := &bareMember{}, testConfig(o.t, o.url)
	cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		socket, err := new(net.Dialer).DialContext(ctx, network, address)
		if m.socketsMu.Lock(); err == nil {
			m.sockets = append(m.sockets, socket)
		}
		m.socketsMu.Unlock()
		return socket, err
	}
	m.conn = openDriver(o.t, cfg)
	var err error
	m.Receiver, err = m.conn.Receive(o.t.Context(), o.intake, m)
	must(o.t, err)
	return m
}

func (m *bareMember) crash() { _ = m.conn.Close() }

func (m *bareMember) cutLinks() {
	m.socketsMu.Lock()
	defer m.socketsMu.Unlock()
	for _, socket := range m.sockets {
		_ = socket.Close()
	}
}

// finishAllBut acknowledges deliveries, except those with the given bodies.
func (m *bareMember) finishAllBut(deliveries []driver.Delivery, bodies ...string) {
	for _, d := range deliveries {
		if !slices.Contains(bodies, string(d.Body)) {
			m.Ack([]driver.Receipt{d.Receipt})
		}
	}
}

func (o *oneQueue) awaitUnfinished(n int64) {
	o.t.Helper()
	eventually(o.t, fmt.Sprint("Stats counts ", n), func() bool {
		stats, err := o.admin.Stats(o.t.Context(), o.intake.Address)
		return err == nil && stats.Ready+stats.InFlight == n
	})
}

func (o *oneQueue) offset() int64 {
	offset, _, err := firstSession(o.t, o.admin).offset(o.t.Context(), queueID{o.intake.Topic, 0}, "g")
	must(o.t, err)
	return offset
}

// storeOffset is how an operator resets a group on RocketMQ 4.
func (o *oneQueue) storeOffset(offset int64) {
	must(o.t, firstSession(o.t, o.admin).storeOffset(o.t.Context(), queueID{o.intake.Topic, 0}, "g", offset))
}

// expect checks all that a member gets after its first skip deliveries, as body/redeliveries.
// A last message shows that there is no more.
func (o *oneQueue) expect(m *bareMember, skip int, want ...string) {
	o.t.Helper()
	m.await(o.t, skip+len(want))
	o.publish("last", 1)
	got := m.await(o.t, skip+len(want)+1)[skip:]
	var seen []string
	for _, d := range got[:len(want)] {
		seen = append(seen, fmt.Sprintf("%s/%d", d.Body, d.Redeliveries))
	}
	if last := got[len(want)]; !slices.Equal(seen, want) || string(last.Body) != "last0" {
		o.t.Fatalf("got %q and then %s, want %q and no more", seen, last.Body, want)
	}
	m.Ack([]driver.Receipt{got[len(want)].Receipt})
}

func TestACrashRepeatsOnlyWhatIsUnfinished(t *testing.T) {
	t.Parallel()
	url := testbroker.URL(t, testbroker.Rocket)
	crashRepeatsOnlyWhatIsUnfinished(t, url, url)
}

func crashRepeatsOnlyWhatIsUnfinished(t *testing.T, adminURL, memberURL string) {
	o := newOneQueue(t, adminURL, driver.Shared, 500)
	o.url = memberURL
	m := o.join()
	m.finishAllBut(m.await(t, 500), "m3", "m4", "m250")
	for crashes := 1; crashes <= 3; crashes++ {
		o.awaitUnfinished(3)
		if offset := o.offset(); offset != 3 {
			t.Fatalf("the stored offset is %d, want that of the oldest unfinished message", offset)
		}
		m.crash()
		m = o.join()
		o.expect(m, 0, fmt.Sprint("m3/", crashes), fmt.Sprint("m4/", crashes), fmt.Sprint("m250/", crashes))
	}
}

// The member has no time to save anything once it has the message.
func TestAnInstantCrashIsCounted(t *testing.T) {
	t.Parallel()
	o := newOneQueue(t, testbroker.URL(t, testbroker.Rocket), driver.Ordered, 5)
	o.intake.Window = 1
	for crashes := range 4 {
		m := o.join()
		d := m.await(t, 1)[0]
		if m.crash(); string(d.Body) != "m0" || d.Redeliveries != crashes {
			t.Fatalf("after %d crashes got %s with %d redeliveries", crashes, d.Body, d.Redeliveries)
		}
	}
	m := o.join()
	m.finishAllBut(m.await(t, 1))
	if d := m.await(t, 2)[1]; d.Redeliveries > 1 {
		t.Errorf("%s, which was never delivered, has %d redeliveries", d.Body, d.Redeliveries)
	}
}

func TestACutLinkRepeatsNothingThatIsFinished(t *testing.T) {
	t.Parallel()
	o := newOneQueue(t, testbroker.URL(t, testbroker.Rocket), driver.Shared, 100)
	m := o.join()
	m.finishAllBut(m.await(t, 100), "m7")
	m.cutLinks()
	o.expect(m, 100, "m7/1")
}

func TestAMemberKnowsMoreThanItsUnconfirmedCheckpoint(t *testing.T) {
	const self, other = keepsJournal | 1, keepsJournal | 2
	was := recollection{checkpoint: checkpoint{floor: 7, held: true}, journal: &journal{writer: self, serial: 4}, stored: unsure}
	if !was.outranks(&journal{owner: self, serial: 5}, 0) {
		t.Error("its own last checkpoint is taken for another member's")
	}
	if was.outranks(&journal{owner: other, serial: 5}, 0) {
		t.Error("another member's checkpoint is taken for its own")
	}
}

func TestACleanCloseOfAnOrderedMemberRepeatsAndCountsNothing(t *testing.T) {
	t.Parallel()
	o := newOneQueue(t, testbroker.URL(t, testbroker.Rocket), driver.Ordered, 100)
	m := o.join()
	m.finishAllBut(m.await(t, 100), "m0", "m50")
	for range 3 {
		must(t, m.Close(t.Context()))
		m = o.join()
		o.expect(m, 0, "m0/0", "m50/0")
	}
}

func TestOtherKeysFlowPastOneThatIsRetrying(t *testing.T) {
	t.Parallel()
	c, topic := open(t, testbroker.URL(t, testbroker.Rocket)+"?queues=2"), unique("retrying")
	var members []*arrivals
	var sent []mq.Message
	for round := range 5 {
		members = append(members, subscribe(t, c, topic, "g", func(d *mq.Delivery) error {
			if d.Key == "stuck-0" || d.Key == "stuck-1" { // one in each queue
				return errors.New("not yet")
			}
			return nil
		}, mq.WithOrdering(), mq.WithRetryDelay(func(int) time.Duration { return time.Hour })))
		if round >= 2 {
			must(t, members[round-2].Shutdown(t.Context()))
		}
		batch := numbered(fmt.Sprint(round, "-"), 600)
		for i := range batch {
			if batch[i].Key = fmt.Sprint("key-", i%50); i%20 < 2 {
				batch[i].Key = fmt.Sprint("stuck-", i%20)
			}
		}
		publish(t, c, topic, batch...)
		sent = append(sent, batch...)
		for i, m := range sent {
			count := func() (n int) {
				for _, member := range members {
					n += len(member.of(string(m.Body)))
				}
				return n
			}
			stuck := i%20 < 2
			if eventually(t, string(m.Body)+" arrives", func() bool { return stuck || count() > 0 }); !stuck && count() > 1 || stuck && i > 1 && count() > 0 {
				t.Fatalf("%s of %s was handled %d times", m.Body, m.Key, count())
			}
		}
	}
}

func TestAResetOutranksTheCheckpoint(t *testing.T) {
	t.Parallel()
	url := testbroker.URL(t, testbroker.Rocket)
	// Each begins with m2 alone unfinished of m0 to m4.
	for name, run := range map[string]func(*testing.T, *oneQueue, *bareMember){
		"back, with no member": func(t *testing.T, o *oneQueue, m *bareMember) {
			must(t, m.Close(t.Context()))
			o.storeOffset(1)
			o.expect(o.join(), 0, "m1/0", "m2/0", "m3/0", "m4/0")
		},
		"forward, after a crash": func(_ *testing.T, o *oneQueue, m *bareMember) {
			m.crash()
			o.storeOffset(4)
			o.expect(o.join(), 0, "m4/0")
		},
		"under a running member": func(_ *testing.T, o *oneQueue, m *bareMember) {
			o.storeOffset(3)
			o.expect(m, 5, "m3/0", "m4/0")
		},
		"as the link is cut": func(_ *testing.T, o *oneQueue, m *bareMember) {
			m.cutLinks()
			o.storeOffset(1)
			o.expect(m, 5, "m1/0", "m2/0", "m3/0", "m4/0")
		},
		"to the same offset": func(t *testing.T, o *oneQueue, m *bareMember) {
			s := firstSession(t, o.admin)
			if s.version < remoting.Version5 {
				t.Skip("RocketMQ 4 keeps no trace of such a reset")
			}
			must(t, m.Close(t.Context()))
			_, err := s.ask(t.Context(), resetOffset, remoting.Text("topic", o.intake.Topic), remoting.Text("group", "g"),
				remoting.Text("timestamp", "0"), remoting.Text("isForce", "true"), remoting.Text("queueId", "0"), remoting.Text("offset", "2"))
			must(t, err)
			o.expect(o.join(), 0, "m2/0", "m3/0", "m4/0")
		},
		"that a member with no journal may have obeyed": func(t *testing.T, o *oneQueue, m *bareMember) {
			must(t, m.Close(t.Context()))
			must(t, firstSession(t, o.admin).storeOffset(t.Context(), queueID{o.intake.Topic, ownerSlots}, "g", newID()))
			o.expect(o.join(), 0, "m2/0", "m3/0", "m4/0")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			o := newOneQueue(t, url, driver.Ordered, 5)
			m := o.join()
			m.finishAllBut(m.await(t, 5), "m2")
			o.awaitUnfinished(1)
			run(t, o, m)
		})
	}
}

// As after a fail-over that lost the queue's tail: other messages have the offsets
// that the group has finished.
func TestAQueueThatHasGrownAgainIsNotSkipped(t *testing.T) {
	t.Parallel()
	url := testbroker.URL(t, testbroker.Rocket)
	before, after := newOneQueue(t, url, driver.Ordered, 3), newOneQueue(t, url, driver.Ordered, 4)
	m := before.join()
	m.finishAllBut(m.await(t, 3))
	must(t, m.Close(t.Context()))

	ctx, s := t.Context(), firstSession(t, before.admin)
	from, err := openJournal(ctx, s, queueID{before.intake.Topic, 0}, "g")
	must(t, err)
	c, _, err := from.load(ctx, s)
	must(t, err)
	to := &journal{queueID: queueID{after.intake.Topic, 0}, group: "g"}
	_, err = to.save(ctx, s, c, unsure)
	must(t, errors.Join(err, s.storeOffset(ctx, to.ownerSlot(), "g", from.owner)))
	after.expect(after.join(), 0, "m0/0", "m1/0", "m2/0", "m3/0")
}

func TestAHalfWrittenCheckpointLeavesOneWhole(t *testing.T) {
	t.Parallel()
	o := newOneQueue(t, testbroker.URL(t, testbroker.Rocket), driver.Shared, 1)
	ctx, s := t.Context(), firstSession(t, o.admin)
	j := &journal{queueID: queueID{o.intake.Topic, 0}, group: "g", owner: keepsJournal}
	first, second := checkpoint{floor: 1, spans: []span{{from: 2, to: 9}}}, checkpoint{floor: 9}
	for i := range int64(1000) {
		second.add(span{from: 10 + 2*i, to: 11 + 2*i, deliveries: int(i % 3)})
	}
	for _, c := range []checkpoint{first, second} {
		_, err := j.save(ctx, s, c, unsure)
		must(t, err)
	}
	expect := func(when string, want checkpoint) {
		t.Helper()
		reader := *j
		reader.serial = 1
		got, _, err := reader.load(ctx, s)
		if must(t, err); got.floor != want.floor || !slices.Equal(got.spans, want.spans) {
			t.Errorf("%s, loaded floor %d and %d spans", when, got.floor, len(got.spans))
		}
	}
	expect("without the serial number", second)
	must(t, s.storeOffset(ctx, j.wordSlot(2, 7), "g", 0))
	expect("with a damaged word", checkpoint{floor: 9})
	o.storeOffset(1)
	expect("without the offset", first)
}

// Each queue has a handler that hangs, so the one that is to move has too.
func TestAQueueFlowsWhileItsHandOverWaitsForAHandler(t *testing.T) {
	t.Parallel()
	for name, opts := range map[string][]mq.SubscribeOption{"shared": nil, "ordered": {mq.WithOrdering()}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, topic := open(t, testbroker.URL(t, testbroker.Rocket)+"?queues=2"), unique("hung")
			answer, finish := gate(t, "hangs")
			opts = append(opts, mq.WithConcurrency(8))
			first := subscribe(t, c, topic, "g", answer, opts...)
			publish(t, c, topic, mq.Message{Key: "stuck-0", Body: []byte("hangs")}, mq.Message{Key: "stuck-1", Body: []byte("hangs")})
			eventually(t, "both hang", func() bool { return len(first.of("hangs")) == 2 })

			second, round := subscribe(t, c, topic, "g", nil, opts...), 0
			exchange := func() {
				round++
				msgs := numbered(fmt.Sprint(round, "-"), 10)
				for i := range msgs {
					msgs[i].Key = fmt.Sprint(i)
				}
				publish(t, c, topic, msgs...)
				eventually(t, "the others arrive", func() bool { return first.distinct()+second.distinct() == 1+10*round })
			}
			for began := time.Now(); time.Since(began) < 3*drainWait; time.Sleep(100 * time.Millisecond) {
				exchange()
			}
			finish()
			eventually(t, "the second member has its share", func() bool {
				exchange()
				return second.distinct() > 0
			})
			if n := len(first.of("hangs")) + len(second.of("hangs")); n != 2 {
				t.Errorf("the two that hung were handled %d times", n)
			}
		})
	}
}
