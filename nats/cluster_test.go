package nats_test

import (
	"context"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/mq/mq"
)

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
	eventually(t, "a topic is made with a server away", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		return late.EnsureGroup(ctx, "refunds", "billing") == nil
	})
	stream, err = plainClient(t, servers[(leader+1)%3].URL).Stream(t.Context(), "refunds")
	must(t, err)
	equal(t, "replicas", stream.CachedInfo().Config.Replicas, 3)
}
