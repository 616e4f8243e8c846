package rocket

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/testbroker"
)

// A broker that has fallen behind asks about halves whose commits it has confirmed, and
// does not find them in its index. With a second broker that is not behind,
// those halves reach a member at once.
func commitsOutlastAStalledBroker(t *testing.T, cluster *testbroker.RocketCluster) {
	topic, group, stalled := unique("orders"), unique("shop"), cluster.Brokers[0]
	must(t, stalled.CreateTopic(topic, 2))
	c := open(t, cluster.URL)
	got := subscribe(t, c, topic, "billing", nil)
	must(t, c.EnsureGroup(t.Context(), topic, "idle"))

	var mu sync.Mutex
	var asked []string
	check := func(_ context.Context, p *mq.Prepared) (mq.TxState, error) {
		mu.Lock()
		defer mu.Unlock()
		asked = append(asked, string(p.Body))
		return mq.TxCommit, nil
	}
	p, err := c.TxProducer(t.Context(), group, check, mq.WithCheckAfter(time.Hour))
	must(t, err)
	_, err = open(t, cluster.URL).TxProducer(t.Context(), group, check, mq.WithCheckAfter(time.Millisecond))
	must(t, err)
	_, err = p.Send(t.Context(), topic, text("warm"), func(context.Context, string) error { return nil })
	must(t, err)
	got.await(t, "warm")

	// This member says nothing of its commits, like one that dies right after them.
	silent, _ := joinProducers(t, openDriver(t, testConfig(t, cluster.URL)), group)
	must(t, silent.Close(t.Context()))
	var halves []driver.Half
	committed := numbered("committed", 8)
	for _, m := range committed {
		h, err := silent.Prepare(t.Context(), &driver.Outgoing{To: driver.Address{Topic: topic}, Message: driver.Message{
			ID: "one ID", Headers: map[string]string{stored.TxKey: stored.NewID()}, Body: m.Body, Timestamp: time.Now(),
		}})
		must(t, err)
		halves = append(halves, h)
	}
	must(t, stalled.StallAtCommit())
	for _, h := range halves {
		must(t, h.Commit(t.Context()))
	}
	peeked := make(chan int, 1)
	go func() { // looking waits for the broker too
		found, _ := c.Peek(t.Context(), topic, "idle", 100)
		peeked <- len(found)
	}()
	time.Sleep(5 * time.Second) // the broker asks after 1.5 s, and a new member checks after 4 s
	must(t, stalled.CatchUp())
	must(t, p.Shutdown(t.Context()))

	got.awaitAll(t, committed)
	if n := <-peeked; n != len(committed)+1 {
		t.Errorf("Peek found %d messages, want %d", n, len(committed)+1)
	}
	watcher := openDriver(t, testConfig(t, cluster.URL))
	eventually(t, "no half is left", func() bool {
		stats, err := watcher.Stats(t.Context(), stored.Halves(group))
		return err == nil && stats.Ready+stats.InFlight == 0
	})
	undecided := numbered("undecided", 4)
	for _, m := range undecided {
		_, err = silent.Prepare(t.Context(), &driver.Outgoing{To: driver.Address{Topic: topic}, Message: driver.Message{
			ID: stored.NewID(), Body: m.Body, Timestamp: time.Now(),
		}})
		must(t, err)
	}
	got.awaitAll(t, undecided)
	mu.Lock()
	defer mu.Unlock()
	slices.Sort(asked)
	if want := "[undecided0 undecided1 undecided2 undecided3]"; fmt.Sprint(slices.Compact(asked)) != want {
		t.Errorf("the checker was asked about %s, want %s", asked, want)
	}
	for _, m := range append(committed, undecided...) {
		if n := len(got.of(string(m.Body))); n != 1 {
			t.Errorf("%s arrived %d times", m.Body, n)
		}
	}
}
