package rocket

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/rocket/internal/remoting"
)

// changing is a cluster of two brokers that goes through one change after another.
type changing struct {
	*testbroker.RocketCluster
	admin *conn
	keys  *keyTrail
}

func TestClusterChanges(t *testing.T) {
	t.Parallel()
	cluster := testbroker.StartRocket(t, testbroker.RocketOptions{Brokers: make([]testbroker.BrokerOptions, 2)})
	c := changing{cluster, openDriver(t, testConfig(t, cluster.URL)), &keyTrail{topic: "keyed"}}
	for _, b := range c.Brokers { // by hand, so that it has no stamps
		must(t, b.CreateTopic(c.keys.topic, defaultQueues))
	}
	c.awaitBrokers(t, c.keys.topic, 2)
	c.keys.send(t, c.admin, "b0", "b1")

	c.rollingRestart(t)
	t.Run("NameServerRestarts", c.nameServerRestarts)
	c.growAndDrain(t)
	t.Run("NoKeyHasMoved", func(t *testing.T) { c.keys.check(t, c.admin) })
	t.Run("RetiringMovesOnlyItsKeys", c.retire)
}

func (c changing) newcomer(t *testing.T) *conn { return openDriver(t, testConfig(t, c.URL)) }

func (c changing) awaitBrokers(t *testing.T, topic string, n int) {
	t.Helper()
	eventually(t, fmt.Sprintf("%d brokers have topic %s", n, topic), func() bool {
		shares, err := c.admin.listShares(t.Context(), topic)
		return err == nil && len(shares) == n
	})
}

// together runs subtests side by side, and returns when they have ended.
func together(t *testing.T, tests map[string]func(*testing.T)) {
	var running sync.WaitGroup
	for name, test := range tests {
		running.Go(func() { t.Run(name, test) })
	}
	running.Wait()
}

func failsOnce(d *mq.Delivery) error {
	if d.Attempts == 1 {
		return errors.New("not yet")
	}
	return nil
}

func awaitRetries(t *testing.T, got *arrivals, msgs []mq.Message) {
	t.Helper()
	for _, m := range msgs {
		eventually(t, string(m.Body)+" is retried", func() bool {
			tries := got.of(string(m.Body))
			return len(tries) > 0 && tries[len(tries)-1].attempts > 1
		})
	}
}

var promptRetry = mq.WithRetryDelay(func(int) time.Duration { return 0 })

func (c changing) rollingRestart(t *testing.T) {
	b0, b1 := c.Brokers[0], c.Brokers[1]
	before, narrow := open(t, c.URL), open(t, c.URL+"?queues=4")
	must(t, errors.Join(before.EnsureGroup(t.Context(), "orders", "other"), before.EnsureGroup(t.Context(), "modes", "other")))
	publish(t, narrow, "narrow", text("creates it"))
	must(t, before.EnsureGroup(t.Context(), "narrow", "g")) // with twice as many queues for retries
	var onB0 []mq.Message
	for _, m := range everywhere("narrow") {
		if stockHash(m.Key)%8 < 4 {
			onB0 = append(onB0, m)
		}
	}
	publish(t, narrow, "narrow", onB0...)
	must(t, narrow.Close())
	dead := driver.Address{Topic: mq.DeadLetterTopic("orders", "other"), Group: "readers"}
	must(t, c.admin.Declare(t.Context(), dead))

	must(t, b1.Stop())
	c.awaitBrokers(t, "orders", 1)
	together(t, map[string]func(*testing.T){
		"KeysWaitInAnOutage": func(t *testing.T) { c.keys.send(t, c.newcomer(t), "b0") },
		"CopiesFailOver": func(t *testing.T) {
			awaitRetries(t, subscribe(t, before, "narrow", "g", failsOnce, promptRetry), onB0)
		},
		"DelayedMessagesFailOver": func(t *testing.T) {
			delayed := everywhere("delayed")
			for i := range delayed {
				delayed[i].Delay = time.Hour
			}
			publish(t, before, "narrow", delayed...)
		},
		"HalfOfADerivedTopicIsNotTakenForAll": func(t *testing.T) {
			_, err := c.newcomer(t).Stats(t.Context(), dead)
			wantError(t, err, driver.ErrUnavailable, "b1")
		},
		"GroupsAreMadeInAnOutage": func(t *testing.T) {
			during := open(t, c.URL)
			must(t, during.EnsureGroup(t.Context(), "orders", "new"))
			subscribe(t, during, "modes", "sorted", nil, mq.WithOrdering())
		},
	})
	must(t, errors.Join(before.Close(), b1.Start()))
	c.awaitBrokers(t, "orders", 2)
	missed := numbered("missed", 1024)
	publish(t, open(t, c.URL), "orders", missed...)

	must(t, b0.Stop())
	c.awaitBrokers(t, "orders", 1)
	after := open(t, c.URL)
	got := subscribe(t, after, "orders", "new", nil)
	t.Run("AModeOutlastsItsBroker", func(t *testing.T) {
		_, err := after.Subscribe(t.Context(), "modes", "sorted", mq.HandlerFunc(ignore))
		wantError(t, err, driver.ErrInvalid, "with ordering")
	})
	must(t, b0.Start())
	t.Run("AGroupKeepsItsStart", func(t *testing.T) { got.awaitAll(t, missed) })
	must(t, after.Close())
}

func (c changing) nameServerRestarts(t *testing.T) {
	b1 := c.Brokers[1]
	must(t, errors.Join(b1.Pause(), c.NameServers[0].Kill(), c.NameServers[0].Start()))
	defer func() {
		must(t, b1.Resume())
		c.awaitBrokers(t, c.keys.topic, 2)
	}()
	c.awaitBrokers(t, c.keys.topic, 1)
	c.keys.send(t, c.newcomer(t), "b0")
}

func (c changing) growAndDrain(t *testing.T) {
	b0 := c.Brokers[0]
	for _, topic := range []string{"grown", "stays"} {
		must(t, b0.CreateTopic(topic, 4))
		c.awaitBrokers(t, topic, 1)
	}
	client := open(t, c.URL)
	defer func() { must(t, client.Close()) }()
	failing := func(d *mq.Delivery) error {
		if string(d.Body) == "bad" {
			return errors.New("no good")
		}
		return failsOnce(d)
	}
	grown := subscribe(t, client, "grown", "growers", failing, promptRetry, mq.WithMaxAttempts(2))
	dead := subscribe(t, client, mq.DeadLetterTopic("grown", "growers"), "readers", nil)
	must(t, client.EnsureGroup(t.Context(), "stays", "stayers"))
	backlog := numbered("backlog", 20)
	publish(t, client, "stays", backlog...)

	// To these groups, b1 is a new broker.
	must(t, errors.Join(c.Brokers[1].CreateTopic("grown", 4), c.Brokers[1].CreateTopic(c.keys.topic, 2*defaultQueues), b0.SetWritable(false)))
	eventually(t, "the name server knows of the changes", func() bool {
		shares, err := c.admin.listShares(t.Context(), "grown")
		return err == nil && shares["b1"].writes > 0 && shares["b0"].writes == 0
	})
	together(t, map[string]func(*testing.T){
		"KeysWaitInADrain": func(t *testing.T) { c.keys.send(t, c.newcomer(t), "b1") },
		"AGroupFollowsItsTopic": func(t *testing.T) {
			msgs := numbered("grown", 200)
			publish(t, open(t, c.URL), "grown", append(msgs, text("bad"))...)
			awaitRetries(t, grown, msgs)
			dead.await(t, "bad")
			for _, derived := range []driver.Address{{Topic: "grown", Group: "growers"}, {Topic: mq.DeadLetterTopic("grown", "growers")}} {
				c.awaitBrokers(t, c.admin.topicFor(derived).name, 2)
			}
		},
		"RetriesLeaveADrainedBroker": func(t *testing.T) {
			awaitRetries(t, subscribe(t, open(t, c.URL), "stays", "stayers", failsOnce, promptRetry), backlog)
		},
	})
}

func (c changing) retire(t *testing.T) {
	must(t, c.admin.remember(t.Context(), record{"mq-retired", "brokers"}, " b7, b0 "))
	c.keys.retired = "b0"
	c.keys.send(t, c.newcomer(t), "b0", "b1")
	c.keys.check(t, c.admin)
}

func stockHash(key string) uint32 {
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(key))
	return hash.Sum32()
}

// keyTrail follows keys through a topic that began with 8 queues on each of b0 and b1.
type keyTrail struct {
	topic, retired string

	mu     sync.Mutex
	stored int
}

func (*keyTrail) home(key string) (broker string, queue int) {
	n := int(stockHash(key) % (2 * defaultQueues))
	return fmt.Sprint("b", n/defaultQueues), n % defaultQueues
}

// send checks that the keys of the open brokers are taken, and that the others wait.
func (k *keyTrail) send(t *testing.T, c *conn, open ...string) {
	t.Helper()
	var batch []*driver.Outgoing
	for _, m := range everywhere("keyed") {
		batch = append(batch, &driver.Outgoing{To: driver.Address{Topic: k.topic}, Message: driver.Message{ID: m.ID, Key: m.Key, Body: m.Body}})
	}
	_, err := c.resolve(t.Context(), batch[0].To)
	must(t, err)
	c.Publish(t.Context(), batch)
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, m := range batch {
		if m.Err == nil {
			k.stored++
		}
	}
	for _, m := range batch {
		if broker, _ := k.home(m.Key); broker == open[0] || broker == open[len(open)-1] {
			must(t, m.Err)
		} else {
			wantError(t, m.Err, driver.ErrUnavailable)
		}
	}
}

// check finds every message that was taken in the queue that the stock client gives its key.
func (k *keyTrail) check(t *testing.T, c *conn) {
	t.Helper()
	eventually(t, "every keyed message is found", func() bool {
		found := 0
		visitRecords(t.Context(), t, c, k.topic, func(broker string, queue int, m driver.Delivery) {
			found++
			if home, index := k.home(m.Key); home != k.retired && (home != broker || index != queue) {
				t.Fatalf("key %s is in queue %d of %s, and belongs in %d of %s", m.Key, queue, broker, index, home)
			}
		})
		return found == k.stored
	})
}

// visitRecords reads all that a topic holds, each queue in its order.
func visitRecords(ctx context.Context, t *testing.T, c *conn, topic string, visit func(broker string, queue int, m driver.Delivery)) {
	t.Helper()
	shares, err := c.listShares(ctx, topic)
	must(t, err)
	for name, share := range shares {
		s, err := share.broker.session(ctx)
		must(t, err)
		for queue := range share.reads {
			for from := int64(0); ; {
				p, err := s.read(ctx, queueID{topic, queue}, listenersOf("inspection"), from, pullCount)
				if must(t, err); len(p.records) == 0 {
					break
				}
				for i := range p.records {
					visit(name, queue, decode(&p.records[i]))
				}
				from = p.next
			}
		}
	}
}

func TestReplicas(t *testing.T) {
	t.Parallel()
	cluster := testbroker.StartRocket(t, testbroker.RocketOptions{Brokers: []testbroker.BrokerOptions{{Replica: true, Properties: []string{
		"brokerRole=SYNC_MASTER", "totalReplicas=2", "inSyncReplicas=2", "slaveReadEnable=true",
	}}}})
	b, c, admin := cluster.Brokers[0], open(t, cluster.URL), openDriver(t, testConfig(t, cluster.URL))
	must(t, c.EnsureGroup(t.Context(), "backlog", "g"))
	eventually(t, "the replica confirms", func() bool {
		_, err := c.Publish(t.Context(), "probe", text("m"))
		return err == nil
	})
	backlog := numbered("backlog", 200)
	publish(t, c, "backlog", backlog...)
	cfg := testConfig(t, cluster.URL)
	replica, err := remoting.Dial(t.Context(), &cfg, b.Replica.Addr, remoting.Options{Timeout: longWait})
	must(t, err)
	for deadline := time.Now().Add(2 * longWait); ; time.Sleep(100 * time.Millisecond) { // 4.9 copies once a minute
		_, err := replica.Call(t.Context(), &remoting.Request{Code: remoting.GetTopicStats, Fields: []remoting.Field{
			remoting.Text("topic", admin.topicFor(driver.Address{Topic: "backlog", Group: "g"}).name),
		}})
		if err == nil || time.Now().After(deadline) {
			must(t, errors.Join(err, replica.Close()))
			break
		}
	}

	must(t, b.Kill())
	t.Run("AreReadWithoutAMaster", func(t *testing.T) {
		var reader *mq.Client
		eventually(t, "Open succeeds", func() bool {
			reader, err = mq.Open(t.Context(), cluster.URL, mq.WithLogger(testLogger(t)))
			return err == nil
		})
		defer func() { must(t, reader.Close()) }()
		got := subscribe(t, reader, "backlog", "g", nil)
		got.awaitAll(t, backlog)

		must(t, b.Start())
		eventually(t, "the master takes messages again", func() bool {
			_, err := reader.Publish(t.Context(), "backlog", text("after"))
			return err == nil
		})
		must(t, b.Replica.Kill())
		if _, err := reader.Publish(t.Context(), "backlog", text("on the master alone")); !errors.Is(err, driver.ErrUnreplicated) {
			t.Fatalf("got %v, want it unreplicated", err)
		}
		got.await(t, "on the master alone")
	})

	must(t, errors.Join(b.Start(), b.Replica.Kill()))
	t.Run("AMissingOneMultipliesNothing", func(t *testing.T) {
		got := subscribe(t, c, "once", "g", failsOnce, promptRetry)
		_, err := c.Publish(t.Context(), "once", text("m"))
		wantError(t, err, mq.ErrUnconfirmed)
		awaitRetries(t, got, []mq.Message{text("m")})
		must(t, got.Shutdown(t.Context()))
		for _, to := range []driver.Address{{Topic: "once"}, {Topic: "once", Group: "g"}} {
			stored := 0
			visitRecords(t.Context(), t, admin, admin.topicFor(to).name, func(string, int, driver.Delivery) { stored++ })
			if stored != 1 {
				t.Errorf("%+v has %d messages, want 1", to, stored)
			}
		}
	})
}
