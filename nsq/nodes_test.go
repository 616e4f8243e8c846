package nsq_test

import (
	"context"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// administer does what nsqadmin would.
func administer(t *testing.T, address, path string) {
	t.Helper()
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Post("http://"+address+path, "", nil)
	must(t, err)
	must(t, response.Body.Close())
	if response.StatusCode != http.StatusOK {
		t.Fatalf("POST %s: %s", path, response.Status)
	}
}

func TestEnsureGroupSucceedsOnAFullChannel(t *testing.T) {
	t.Parallel()
	n := testbroker.StartNSQD(t, func(o *nsqd.Options) { o.MaxChannelConsumers = 1 })
	subscribe(t, open(t, n.URL), "t", "g")
	must(t, open(t, n.URL).EnsureGroup(t.Context(), "t", "g"))
}

func TestATopicStaysRetiredFromANode(t *testing.T) {
	t.Parallel()
	l := testbroker.StartLookupd(t)
	testbroker.StartNSQD(t, l.Register)
	b := testbroker.StartNSQD(t, l.Register)
	awaitListed(t, l, 2)
	url := b.URL + "?lookupd_poll_interval=50ms&lookupd=" + l.HTTPAddr
	client, got := open(t, url), make(arrivals, 100)
	sub, err := client.Subscribe(t.Context(), "t", "g", got)
	must(t, err)
	listed := func(topic string, count int) {
		eventually(t, "lookupd has heard of "+topic, func() bool { return len(askLookupd(t, l, "/lookup?topic="+topic).Producers) == count })
	}
	listed("t", 2)
	listed("t.g__mq_retry", 2)

	administer(t, l.HTTPAddr, "/topic/tombstone?topic=t&node="+b.HTTPAddr)
	administer(t, b.HTTPAddr, "/topic/delete?topic=t")
	time.Sleep(500 * time.Millisecond) // many tries to reconnect
	later := open(t, url)
	must(t, later.EnsureGroup(t.Context(), "t", "later"))
	gotLater := subscribe(t, later, "t", "later")
	publish(t, later, "t", "goes to a")
	got.expect(t, "goes to a")
	gotLater.expect(t, "goes to a")
	if times := strings.Count(b.Log(), "TOPIC(t): created"); times != 1 || sub.State() != mq.StateRunning {
		t.Fatalf("the topic was created %d times, and the subscription is %v", times, sub.State())
	}

	eventually(t, "lookupd knows both groups", func() bool { return len(askLookupd(t, l, "/channels?topic=t").Channels) == 2 })
	must(t, publishStock(b.Addr, "t", []byte("back on b")))
	got.expect(t, "back on b")
	gotLater.expect(t, "back on b")
}

func TestAMemberIsDegradedWhileANodeIsAway(t *testing.T) {
	t.Parallel()
	a, b := testbroker.StartNSQD(t), testbroker.StartNSQD(t)
	join := func() mq.Subscription {
		sub, err := open(t, a.URL+","+b.Addr).Subscribe(t.Context(), "t", "g", make(arrivals))
		must(t, err)
		return sub
	}
	before := join()
	must(t, b.Stop())
	during := join()
	both := func(state mq.State) {
		eventually(t, "both are "+state.String(), func() bool { return before.State() == state && during.State() == state })
	}
	both(mq.StateDegraded)
	must(t, b.Start())
	both(mq.StateRunning)
}

func TestAnAddressOfSeveralNodesIsForPublishingOnly(t *testing.T) {
	t.Parallel()
	var addresses [2]string
	for i := range addresses {
		addresses[i] = testbroker.StartNSQD(t, func(o *nsqd.Options) { o.ID = int64(i) }).Addr
	}
	var dials atomic.Int64
	client := open(t, "nsq://"+addresses[0], mq.WithDialer(func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, addresses[dials.Add(1)%2])
	}))
	publish(t, client, "t", "m")
	wantError(t, client.EnsureGroup(t.Context(), "t", "g"), mq.ErrUnsupported, "several nsqd")
	_, err := client.Subscribe(t.Context(), "t", "g", make(arrivals))
	wantError(t, err, mq.ErrUnsupported, "several nsqd")
}
