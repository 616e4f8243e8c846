package rabbit_test

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

// handled is the set of messages that a group has handled.
type handled struct {
	sync.Mutex
	ids      map[string]bool
	latest   map[string]int // by key
	disorder []string
}

func (y *handled) HandleMessage(_ context.Context, d *mq.Delivery) error {
	y.Lock()
	defer y.Unlock()
	number, _ := strconv.Atoi(string(d.Body))
	if !y.ids[d.ID] && number != y.latest[d.Key]+1 { // a fault may repeat messages, but not skip any
		y.disorder = append(y.disorder, d.ID)
	}
	y.ids[d.ID], y.latest[d.Key] = true, max(number, y.latest[d.Key])
	return nil
}

func (y *handled) count() int {
	y.Lock()
	defer y.Unlock()
	return len(y.ids)
}

func TestClusterLosesNodesButNoMessage(t *testing.T) {
	t.Parallel()
	nodes := testbroker.StartRabbitCluster(t, testbroker.RabbitOptions{})
	url := fmt.Sprintf("amqp://%s:%s@%s,%s,%s", testbroker.User, testbroker.Password, nodes[0].Addr, nodes[1].Addr, nodes[2].Addr)
	c, bystander := open(t, url), open(t, nodes[2].URL)

	groups := map[string]*handled{}
	join := func(member *mq.Client, topic, group string, opts ...mq.SubscribeOption) {
		if groups[group] == nil {
			groups[group] = &handled{ids: map[string]bool{}, latest: map[string]int{}}
		}
		_, err := member.Subscribe(t.Context(), topic, group, groups[group], opts...)
		must(t, err)
	}
	join(c, "orders", "shared")
	join(c, "orders", "ordered", mq.WithOrdering())
	join(bystander, "orders", "ordered", mq.WithOrdering())
	join(c, "reminders", "delayed")
	// This subscriber's queue goes down with its node, and stays bound.
	_, err := open(t, nodes[0].URL).Subscribe(t.Context(), "orders", "listeners", mq.HandlerFunc(nop), mq.WithBroadcast())
	must(t, err)
	leaders, err := nodes[1].Ctl(t.Context(), "list_queues", "name", "leader")
	must(t, err)
	if !strings.Contains(leaders, "orders:shared\t"+nodes[0].Name) {
		t.Fatalf("the first node does not lead the queue:\n%s", leaders)
	}

	load, stop := context.WithCancel(t.Context())
	defer stop()
	var publishers sync.WaitGroup
	confirmed := make([]int, 8)
	for p := range confirmed {
		publishers.Go(func() {
			publisher, key := []*mq.Client{c, bystander}[p%2], strconv.Itoa(p)
			for ; load.Err() == nil; confirmed[p]++ {
				number := strconv.Itoa(confirmed[p] + 1)
				m := mq.Message{ID: key + "/" + number, Key: key, Body: []byte(number)}
				_, err := publisher.Publish(context.WithoutCancel(load), "orders", m)
				if m.Delay = time.Second; err == nil {
					_, err = publisher.Publish(context.WithoutCancel(load), "reminders", m)
				}
				if err != nil {
					t.Errorf("message %s: %v", m.ID, err)
					return
				}
			}
		})
	}
	defer publishers.Wait()
	defer stop()
	flows := func() {
		t.Helper()
		for name, y := range groups {
			goal := y.count() + 300
			until(t, name+" flows", func() bool { return y.count() >= goal })
		}
	}
	flows()
	must(t, nodes[0].Kill())
	flows()
	roundTrip(t, open(t, url))
	must(t, nodes[0].Start())
	must(t, nodes[1].Stop()) // the one that c has moved to
	flows()
	stop()
	publishers.Wait()

	total := 0
	for _, count := range confirmed {
		total += count
	}
	for name, y := range groups {
		until(t, name+" has every confirmed message", func() bool { return y.count() >= total })
	}
	must(t, c.Close())
	must(t, bystander.Close())
	if disorder := groups["ordered"].disorder; len(disorder) > 0 {
		t.Errorf("out of order: %q", disorder)
	}
	must(t, nodes[1].Start())
	queueWithoutAMajorityHoldsUpNoOther(t, nodes)
	orderOutlivesAMembersNode(t, nodes)
}

// A quorum queue keeps what a cancelled consumer holds for as long as its node is down.
func orderOutlivesAMembersNode(t *testing.T, nodes []*testbroker.RabbitNode) {
	c := open(t, nodes[0].URL)
	ensured, created := fillGroup(t, nodes[0].URL, 100), driver.Address{Topic: uniqueName(), Group: "g"}
	_, creator, _ := receive(t, nodes[0].URL, driver.Intake{Address: created, Mode: driver.Ordered, Window: 1})
	must(t, creator.Close(t.Context()))
	messages, ids := numbered(100)
	publish(t, c, created.Topic, messages...)
	groups := []driver.Address{created, ensured}
	if version := c.Capabilities().Version; strings.HasPrefix(version, "3.10.") || version == "3.11.0" {
		groups = groups[:1] // see docs/rabbitmq.md
	}
	for _, group := range groups {
		_, r, doomed := receive(t, nodes[2].URL, driver.Intake{Address: group, Mode: driver.Ordered, Window: 1})
		held := doomed.take(1)
		r.SetWindow(40)
		doomed.take(39)
		r.SetWindow(2)
		r.Ack(held)
		doomed.doomed.Store(true)
	}
	time.Sleep(3 * time.Second) // a quorum queue may not survive a kill just after its creation
	must(t, nodes[2].Kill())

	attempts := map[string]<-chan *mq.Delivery{}
	for _, group := range groups {
		attempts[group.Topic] = subscribe(t, c, group.Topic, "g", nil, mq.WithOrdering())
		expectIDs(t, attempts[group.Topic], ids[1:]...)
	}

	// The node comes back, and its consumers with it, while messages flow.
	started := make(chan error, 1)
	go func() { started <- nodes[2].Start() }()
	for after := 0; after < 20; after += len(started) {
		for topic, handled := range attempts {
			publish(t, c, topic, messages[:50]...)
			expectIDs(t, handled, ids[:50]...)
		}
	}
	must(t, <-started)
}

func queueWithoutAMajorityHoldsUpNoOther(t *testing.T, nodes []*testbroker.RabbitNode) {
	const timeout = 4 * time.Second
	var dials atomic.Int64
	c := open(t, nodes[0].URL, mq.WithWriteTimeout(timeout), mq.WithDialer(func(ctx context.Context, network, address string) (net.Conn, error) {
		dials.Add(1)
		return new(net.Dialer).DialContext(ctx, network, address)
	}))
	for _, topic := range []string{"sick", "healthy"} {
		must(t, open(t, nodes[0].URL).EnsureGroup(t.Context(), topic, "g"))
		publish(t, c, topic, mq.Message{})
	}
	onFollowers := func(call string) {
		_, err := nodes[0].Ctl(t.Context(), "eval", `[rpc:call(N, sys, `+call+`, ['%2F_sick:g']) || N <- nodes()].`)
		must(t, err)
	}
	onFollowers("suspend")

	before := dials.Load()
	var waiting []*mq.Confirmation
	for end := time.Now().Add(2 * timeout); time.Now().Before(end); time.Sleep(200 * time.Millisecond) {
		waiting = append(waiting, c.PublishAsync(t.Context(), "sick", mq.Message{}))
		ctx, cancel := context.WithTimeout(t.Context(), waitLimit)
		_, err := c.PublishBatch(ctx, "healthy", make([]mq.Message, 50))
		cancel()
		must(t, err)
	}
	brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if waiting[0].Wait(brief) == nil || dials.Load() != before {
		t.Errorf("the sick queue confirmed a message, or cost %d connections", dials.Load()-before)
	}
	onFollowers("resume")
	for _, result := range waiting {
		must(t, result.Wait(t.Context()))
	}
}
