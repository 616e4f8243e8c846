package rocket

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

func TestLosingABrokerAndANameServer(t *testing.T) {
	t.Parallel()
	cluster := testbroker.StartRocket(t, testbroker.RocketOptions{NameServers: 2, Brokers: make([]testbroker.BrokerOptions, 2)})
	c, topic := open(t, cluster.URL), "orders"
	got := subscribe(t, c, topic, "g", nil)
	before := numbered("before", 2000)
	publish(t, c, topic, before...)
	got.awaitAll(t, before)

	to, err := openDriver(t, testConfig(t, cluster.URL)).resolve(t.Context(), driver.Address{Topic: topic})
	must(t, err)
	keyOn := map[string]string{}
	for i := 0; len(keyOn) < 2; i++ {
		queue, err := to.choose(strconv.Itoa(i))
		if must(t, err); i > 100 {
			t.Fatal("every key is on one broker")
		}
		keyOn[queue.broker.name] = strconv.Itoa(i)
	}

	must(t, errors.Join(cluster.Brokers[0].Kill(), cluster.NameServers[0].Kill()))
	during := append(numbered("during", 2000), mq.Message{Key: keyOn["b1"], Body: []byte("keyed, on the survivor")})
	publish(t, c, topic, during...)
	got.awaitAll(t, during)

	// A key waits for its own broker, also once the name server has dropped that.
	eventually(t, "the name server drops the broker", func() bool {
		shares, err := to.client.listShares(t.Context(), topic)
		return err == nil && len(shares) == 1
	})
	if r, err := to.lookUp(t.Context()); err != nil || len(r.targets) != 2*defaultQueues {
		t.Fatalf("the route shrank to %+v: %v", r, err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if _, err := c.Publish(ctx, topic, mq.Message{Key: keyOn["b0"], Body: []byte("impatient")}); err == nil {
		t.Fatal("a keyed message failed over")
	}

	newcomer := open(t, cluster.URL)
	retriesAndDeadLetters(t, newcomer, "made-in-the-outage", "g")

	must(t, errors.Join(cluster.NameServers[0].Start(), cluster.Brokers[0].Start()))
	var after []mq.Message
	for broker, key := range keyOn {
		after = append(after, mq.Message{Key: key, Body: fmt.Append(nil, "after, on ", broker)})
	}
	publish(t, c, topic, after...)
	got.awaitAll(t, after)
}

func TestWhenABrokersAddressChanges(t *testing.T) {
	c, err := newConn(testConfig(t, "rocketmq://localhost"))
	must(t, err)
	defer func() { must(t, c.Close()) }()
	listing := func(master, replica string) brokerData {
		return brokerData{BrokerAddrs: map[string]string{masterID: master, "1": replica}}
	}
	expect := func(want, after string, listings ...brokerData) *broker {
		t.Helper()
		b, err := c.brokerAt("b", listings)
		if must(t, err); *b.addr.Load() != want {
			t.Fatalf("the address is %s after %s, want %s", *b.addr.Load(), after, want)
		}
		return b
	}
	expect("a", "the first answers", listing("a", ""), listing("b", ""))
	expect("a", "only the second server has answered", listing("b", "")).down.Store(true)
	expect("b", "it has failed", listing("a", ""), listing("b", ""))
	expect("b", "the servers still differ", listing("a", ""), listing("b", ""))
	expect("c", "it has become a replica", listing("c", "b")).listed = time.Now().Add(-2 * addressLife)
	expect("d", "nobody has listed it for long", listing("d", ""))
}
