package nats_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

// ensureGroup outlasts an election.
func ensureGroup(t *testing.T, c *mq.Client, topic, group string) {
	t.Helper()
	eventually(t, "topic "+topic+" has its group", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		return c.EnsureGroup(ctx, topic, group) == nil
	})
}

func TestAClusterOutlivesTheLeaderOfAStream(t *testing.T) {
	t.Parallel()
	servers, url := startCluster(t)
	quick := []mq.Option{mq.WithWriteTimeout(3 * time.Second), mq.WithMessageTimeout(3 * time.Second)}
	c := open(t, url, quick...)
	shared := subscribe(t, c, "orders", "billing", nil)
	ordered := subscribe(t, c, "orders", "audit", nil, mq.WithOrdering())
	stream, err := plainClient(t, servers[0].URL).Stream(t.Context(), "orders")
	must(t, err)
	equal(t, "replicas", stream.CachedInfo().Config.Replicas, 3)

	const count = 400
	msgs := numbered(count)
	for i := range msgs {
		msgs[i].Key = "k"
	}
	publish(t, c, "orders", append(msgs[:count/2:count/2], mq.Message{Body: []byte("delayed"), Delay: 2 * time.Second})...)
	leader, _ := strconv.Atoi(stream.CachedInfo().Cluster.Leader[1:])
	must(t, servers[leader].Kill())
	publish(t, c, "orders", msgs[count/2:]...)

	for seen := map[string]bool{}; len(seen) <= count; {
		seen[string(next(t, shared).Body)] = true
	}
	for reached := 0; reached < count; { // a step may repeat, but none may be skipped
		if step, err := strconv.Atoi(string(next(t, ordered).Body)); step > reached {
			t.Fatalf("step %d came before step %d", step, reached)
		} else if err == nil && step == reached {
			reached++
		}
	}

	// The first host is the one that is away.
	late := open(t, fmt.Sprintf("nats://%s,%s", servers[leader].Addr, servers[(leader+1)%3].Addr), quick...)
	ensureGroup(t, late, "refunds", "billing")
	stream, err = plainClient(t, servers[(leader+1)%3].URL).Stream(t.Context(), "refunds")
	must(t, err)
	equal(t, "replicas", stream.CachedInfo().Config.Replicas, 3)
}

// Servers that restart while another is away know no more of it than that it exists.
func TestAServerThatStaysAwayThroughARestartCostsNoReplica(t *testing.T) {
	t.Parallel()
	servers, url := startCluster(t)
	must(t, errors.Join(servers[2].Kill(), servers[1].Stop(), servers[0].Stop(), servers[0].Start(), servers[1].Start()))
	conn := openDriver(t, servers[0].Addr)
	eventually(t, "the cluster has tried to place the stream", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		err := conn.Declare(ctx, driver.Address{Topic: "orders", Group: "billing"})
		return err == nil || strings.Contains(err.Error(), "miscellaneous")
	})

	must(t, servers[2].Start())
	ensureGroup(t, open(t, url), "orders", "billing")
	stream, err := plainClient(t, servers[0].URL).Stream(t.Context(), "orders")
	must(t, err)
	equal(t, "replicas", stream.CachedInfo().Config.Replicas, 3)
}

// The server's list of consumers leaves out one that does not answer, if its name comes first.
func TestBroadcastSubscribersRemoveNothingWhileAConsumerIsAway(t *testing.T) {
	t.Parallel()
	servers, url := startCluster(t)
	publish(t, open(t, url), "orders", mq.Message{})
	reader, err := plainClient(t, servers[0].URL).CreateConsumer(t.Context(), "orders", jetstream.ConsumerConfig{Durable: "0-reader", Replicas: 1})
	must(t, err)
	away, _ := strconv.Atoi(reader.CachedInfo().Cluster.Leader[1:])
	must(t, servers[away].Kill())

	other := servers[(away+1)%3]
	js := plainClient(t, other.URL)
	looks, err := js.Conn().SubscribeSync("$JS.API.STREAM.INFO.orders")
	must(t, err)
	c := open(t, other.URL)
	ensureGroup(t, c, "first", "group")
	got := subscribe(t, c, "orders", "cache", nil, mq.WithBroadcast())
	publish(t, c, "orders", numbered(10)...)
	bodies(t, got, 10)
	must(t, js.Conn().Flush())
	earlier, _, _ := looks.Pending()
	for range earlier + 2 { // each round of removing begins with one
		_, err = looks.NextMsg(patience)
		must(t, err)
	}
	stream, err := js.Stream(t.Context(), "orders")
	must(t, err)
	if kept := stream.CachedInfo().State.Msgs; kept < 11 {
		t.Errorf("%d messages are left for the reader, want 11", kept)
	}
}

// Once it thaws, the replica would remove what the first group has finished, before it hears of the second.
func TestAFurtherGroupWaitsForEveryReplica(t *testing.T) {
	t.Parallel()
	servers, url := startCluster(t)
	ensureGroup(t, open(t, url), "orders", "billing")
	stream, err := plainClient(t, servers[0].URL).Stream(t.Context(), "orders")
	must(t, err)
	leader, _ := strconv.Atoi(stream.CachedInfo().Cluster.Leader[1:])
	frozen := (leader + 1) % 3
	must(t, servers[frozen].Pause())

	conn := openDriver(t, servers[leader].Addr)
	eventually(t, "the new group has an answer", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		err = conn.Declare(ctx, driver.Address{Topic: "orders", Group: "audit"})
		return err == nil || strings.Contains(err.Error(), fmt.Sprint("server n", frozen))
	})
	wantError(t, err, mq.ErrUnavailable)
	c := open(t, servers[leader].URL)
	ensureGroup(t, c, "orders", "billing")
	must(t, servers[frozen].Resume())
	ensureGroup(t, c, "orders", "audit")
}
