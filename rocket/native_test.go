package rocket

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/rocket/internal/remoting"
)

// A stock producer orders by a sharding key, or by choosing a queue. Its keys are only for searching.
func stockOrderIsKept(t *testing.T, client stock, url string) {
	const steps = 6
	topic, c := unique("sharded"), open(t, url)
	must(t, c.EnsureGroup(t.Context(), topic, "g"))
	to, err := openDriver(t, testConfig(t, url)).resolve(t.Context(), driver.Address{Topic: topic})
	must(t, err)
	var msgs []stockMessage
	for step := range steps {
		msgs = append(msgs,
			stockMessage{Body: fmt.Append(nil, "bare ", step), Properties: map[string]string{"SHARDING_KEY": "order-1"}},
			stockMessage{Body: fmt.Append(nil, "keyed ", step), Properties: map[string]string{"SHARDING_KEY": "order-2", "KEYS": fmt.Sprint("event-", step)}})
		must(t, to.sendOne(t.Context(), to.route.targets[0], envelope{
			body: fmt.Append(nil, "selected ", step), properties: remoting.AppendProperty(nil, "KEYS", fmt.Sprint("item-", step)),
		}))
	}
	must(t, client.send(t.Context(), topic, msgs...))

	var mu sync.Mutex
	finished := map[string][]int64{}
	got := subscribe(t, c, topic, "g", func(d *mq.Delivery) error {
		kind, step, _ := strings.Cut(string(d.Body), " ")
		time.Sleep(time.Duration(steps-number(step)) * 30 * time.Millisecond)
		mu.Lock()
		defer mu.Unlock()
		finished[kind] = append(finished[kind], number(step))
		return nil
	}, mq.WithOrdering(), mq.WithConcurrency(32))
	eventually(t, "all have come", func() bool { return got.distinct() == 3*steps })
	must(t, got.Shutdown(t.Context()))
	for kind, order := range finished {
		if len(order) != steps || !slices.IsSorted(order) {
			t.Errorf("the %s steps finished as %v", kind, order)
		}
	}
	if bare, keyed := got.await(t, "bare 0").Key, got.await(t, "keyed 0").Key; bare != "order-1" || keyed != "event-0" {
		t.Errorf("the keys are %q and %q", bare, keyed)
	}
}

func copiesStayTheirs(t *testing.T, client stock, url string) {
	topic, c := unique("theirs"), open(t, url)
	got := subscribe(t, c, topic, "g", func(*mq.Delivery) error { return errors.New("no good") },
		mq.WithMaxAttempts(2), mq.WithRetryDelay(func(int) time.Duration { return time.Millisecond }))
	sent := []stockMessage{
		{Body: bytes.Repeat([]byte("compressed "), 1000), Compressed: true, Properties: map[string]string{"KEYS": "k1 k2", "TAGS": "paid", "region": "eu"}},
		{Body: []byte("flagged"), Flag: 7, Properties: map[string]string{"SHARDING_KEY": "order-1", "CORRELATION_ID": "c-1", "BUYER_ID": "b-1"}},
		{Body: []byte("fifo"), Properties: map[string]string{propertyFIFO: "order-2", "KEYS": "k3"}},
	}
	must(t, client.send(t.Context(), topic, sent...))
	awaitDead := func(attempts int) {
		for _, m := range sent {
			eventually(t, "each has used its attempts", func() bool { return len(got.of(string(m.Body))) == attempts })
		}
		eventually(t, "each is dead", func() bool {
			stats, err := c.Stats(t.Context(), topic, "g")
			return err == nil && stats[0].DeadLetters == int64(len(sent))
		})
	}
	awaitDead(2)
	_, err := c.Redrive(t.Context(), topic, "g")
	must(t, err)
	awaitDead(4)

	// The first copies are those of the first death, and the last of the second.
	dead := namespace{}.topic(mq.DeadLetterTopic(topic, "g"))
	last := map[string]remoting.Record{}
	s := firstSession(t, openDriver(t, testConfig(t, url)))
	for index := range defaultQueues {
		page, err := s.read(t.Context(), queueID{dead, index}, selfTestGroup, 0, pullCount)
		must(t, err)
		for _, r := range page.records {
			if body, _ := r.Inflate(); r.LogOffset > last[string(body)].LogOffset {
				last[string(body)] = r
			}
		}
	}
	for _, want := range sent {
		r := last[string(want.Body)]
		same := r.Flag == int(want.Flag) && (r.Compression() != 0) == want.Compressed && r.Properties.Get("KEYS") == want.Properties["KEYS"]
		for name, value := range want.Properties {
			same = same && r.Properties.Get(name) == value
		}
		if !same {
			t.Errorf("%.10s came to have flag %d, system flags %#x and properties %q", want.Body, r.Flag, r.SysFlag, r.Properties)
		}
	}
}

func TestCopiesKeepEachCompression(t *testing.T) {
	body := bytes.Repeat([]byte("text "), 100)
	for _, algorithm := range []int{0, 0x100, 0x200, 0x300} {
		flags := primitive.FlagCompressed | algorithm
		for _, stored := range [][]byte{remoting.Deflate(body, flags), []byte("damaged")} {
			d := decode(&remoting.Record{Body: stored, SysFlag: flags})
			if e := encodeWhole(nil, &d.Message, typeMixed); e.sysFlag != flags || !bytes.Equal(e.body, stored) {
				t.Errorf("flags %#x and body %q became %#x and %q", flags, stored, e.sysFlag, e.body)
			}
			d.Body = []byte("edited")
			e := encodeWhole(nil, &d.Message, typeMixed)
			if again := decode(&remoting.Record{Body: e.body, SysFlag: e.sysFlag, Properties: e.properties}); string(again.Body) != "edited" {
				t.Errorf("with flags %#x an edit came back as %q", flags, again.Body)
			}
		}
	}
}

func stockRequestsAreAnswered(t *testing.T, client stock, url string) {
	topic := unique("asked")
	_, err := open(t, url).Respond(t.Context(), topic, "g", func(_ context.Context, d *mq.Delivery) (mq.Message, error) {
		if d.Attempts == 1 {
			return mq.Message{}, mq.RetryAfter(time.Millisecond, errors.New("not yet"))
		}
		return text("re: " + string(d.Body)), nil
	})
	must(t, err)
	reply, err := client.ask(t.Context(), topic, stockMessage{Body: []byte("price"), Ask: true})
	if string(reply) != "re: price" || err != nil {
		t.Errorf("the stock client got %q, %v", reply, err)
	}
}

func aliasesReachWhatExists(t *testing.T, client stock, url string) {
	long, group := unique(strings.Repeat("t", 59)), unique(strings.Repeat("g", 59))
	dlq, orders, dead := "%DLQ%"+unique("billing"), unique("orders"), unique("dead")
	aliases := fmt.Sprintf("%s:%s,%s:%s", orders, long, dead, strings.ReplaceAll(dlq, "%", "%25"))
	c, inspector := open(t, url+"?topics="+aliases+"&groups=billing:"+group), openDriver(t, testConfig(t, url))
	s := firstSession(t, inspector)
	for _, name := range []string{long, dlq} {
		_, err := s.Call(t.Context(), (&topic{client: inspector, name: name}).createRequest(typeNormal))
		must(t, err)
		eventually(t, "it is listed", func() bool {
			shares, _ := inspector.listShares(t.Context(), name)
			return len(shares) > 0
		})
		must(t, client.send(t.Context(), name, stockMessage{Body: []byte(name)}))
	}
	subscribe(t, c, dead, "billing", nil).await(t, dlq)
	got := subscribe(t, c, orders, "billing", failsOnce)
	awaitRetries(t, got, []mq.Message{text(long)})

	groups, err := s.groups(t.Context(), long)
	must(t, err)
	stats, err := c.Stats(t.Context(), orders)
	must(t, err)
	topics, err := c.Topics(t.Context())
	must(t, err)
	if !slices.Contains(groups, group) || len(stats) != 1 || stats[0].Group != "billing" || !slices.Contains(topics, orders) || !slices.Contains(topics, dead) {
		t.Errorf("the broker has the groups %q, and the client %+v and the topics %q", groups, stats, topics)
	}
}
