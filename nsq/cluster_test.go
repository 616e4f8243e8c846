package nsq_test

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

func askLookupd(t *testing.T, l *testbroker.Lookupd, path string) (reply struct{ Producers, Channels []json.RawMessage }) {
	t.Helper()
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get("http://" + l.HTTPAddr + path)
	must(t, err)
	defer func() { _ = response.Body.Close() }()
	must(t, json.NewDecoder(response.Body).Decode(&reply))
	return reply
}

// awaitListed returns once a lookupd lists so many nsqd.
func awaitListed(t *testing.T, l *testbroker.Lookupd, count int) {
	t.Helper()
	eventually(t, "lookupd lists the nodes", func() bool { return len(askLookupd(t, l, "/nodes").Producers) == count })
}

func TestNoNodeStarvesAtAWindowOfOne(t *testing.T) {
	t.Parallel()
	a, b := testbroker.StartNSQD(t), testbroker.StartNSQD(t)
	fromA, fromB := numbered("a", 300), numbered("b", 300)
	publish(t, open(t, a.URL), "t", fromA...)
	publish(t, open(t, b.URL), "t", fromB...)

	got := subscribe(t, open(t, a.URL+","+b.Addr), "t", "g", mq.WithConcurrency(1), mq.WithMaxInFlight(1))
	handled := map[byte]int{}
	for range 600 {
		if handled[next(t, got).Body[0]]++; len(handled) == 1 && handled['a']+handled['b'] == 300 {
			t.Fatalf("one node was drained before the other got a turn: %v", handled)
		}
	}
}

func TestOneBusyNodeOfManyFillsTheWindow(t *testing.T) {
	t.Parallel()
	a, b, c := testbroker.StartNSQD(t), testbroker.StartNSQD(t), testbroker.StartNSQD(t)
	r, in := receive(t, openDriver(t, a.Addr+","+b.Addr+","+c.Addr), "t", 30)
	publish(t, open(t, b.URL), "t", numbered("m", 100)...)
	for range 30 {
		next(t, in)
	}
	if got := counter(t, b)("t", "g"); got.InFlight != 30 {
		t.Errorf("%+v; want the window in flight", got)
	}
	must(t, r.Close(t.Context()))
}

func TestPublishersFailOverAndARestartedNodeDrains(t *testing.T) {
	t.Parallel()
	a, b := testbroker.StartNSQD(t), testbroker.StartNSQD(t)
	client := open(t, a.URL+","+b.Addr)
	must(t, client.EnsureGroup(t.Context(), "t", "g"))
	publish(t, client, "t", "left on a")
	must(t, a.Stop())
	publish(t, client, "t", "sent to b")
	must(t, client.Ping(t.Context()))

	got := subscribe(t, open(t, a.URL+","+b.Addr), "t", "g")
	got.expect(t, "sent to b")
	must(t, a.Start())
	got.expect(t, "left on a")

	must(t, b.Stop())
	publish(t, client, "t", "back on a")
	got.expect(t, "back on a")
}

func TestPublishersLeaveAFrozenNode(t *testing.T) {
	t.Parallel()
	a, b := testbroker.StartNSQD(t), testbroker.StartNSQD(t)
	client := open(t, a.URL+","+b.Addr+"?write_timeout=2s&dial_timeout=2s")
	publish(t, client, "t", "to a")
	must(t, a.Pause())
	publish(t, client, "t", "to b")
	subscribe(t, open(t, a.URL+","+b.Addr), "t", "g").expect(t, "to b")
	must(t, a.Resume())
}

func TestEnsureGroupFailsUnlessEveryNodeHasIt(t *testing.T) {
	t.Parallel()
	a, b := testbroker.StartNSQD(t), testbroker.StartNSQD(t)
	client := open(t, a.URL+","+b.Addr)
	must(t, b.Stop())
	wantError(t, client.EnsureGroup(t.Context(), "t", "g"), mq.ErrUnavailable, b.Addr)
}

func TestAGroupReachesANodeThatWasAwayBeforeAnyMessageDoes(t *testing.T) {
	t.Parallel()
	for _, through := range []string{"the same client", "lookupd", "nsqd_http"} {
		t.Run(through, func(t *testing.T) {
			t.Parallel()
			l := testbroker.StartLookupd(t)
			a, b := testbroker.StartNSQD(t, l.Register), testbroker.StartNSQD(t, l.Register)
			client := open(t, a.URL+","+b.Addr)
			must(t, client.EnsureGroup(t.Context(), "t", "old"))
			must(t, b.Stop())
			sub, err := client.Subscribe(t.Context(), "t", "new", make(arrivals))
			must(t, err)
			must(t, sub.Shutdown(t.Context()))
			eventually(t, "lookupd knows both groups", func() bool { return len(askLookupd(t, l, "/channels?topic=t").Channels) == 2 })
			must(t, a.Stop())
			must(t, b.Start())

			switch through {
			case "lookupd":
				awaitListed(t, l, 1)
				client = open(t, "nsq://?lookupd="+l.HTTPAddr)
			case "nsqd_http":
				must(t, a.Start())
				client = open(t, b.URL+","+a.Addr+"?nsqd_http="+a.HTTPAddr+","+b.HTTPAddr)
			}
			publish(t, client, "t", "for both")
			subscribe(t, client, "t", "old").expect(t, "for both")
			subscribe(t, client, "t", "new").expect(t, "for both")
		})
	}
}

func TestNodesJoinAndLeaveThroughSeveralLookupds(t *testing.T) {
	t.Parallel()
	l1, l2 := testbroker.StartLookupd(t), testbroker.StartLookupd(t)
	a, b := testbroker.StartNSQD(t, l1.Register), testbroker.StartNSQD(t, l2.Register)
	awaitListed(t, l1, 1)
	awaitListed(t, l2, 1)
	url := "nsq://?lookupd=" + l1.HTTPAddr + ",http://" + l2.HTTPAddr + "/lookup"
	client := open(t, url)

	// Two groups on an unused topic, and at once a message on each node.
	one, two := subscribe(t, open(t, url), "t", "one"), subscribe(t, open(t, url), "t", "two")
	must(t, publishStock(a.Addr, "t", []byte("a")))
	must(t, publishStock(b.Addr, "t", []byte("b")))
	publish(t, client, "t", "ours")
	one.expect(t, "a", "b", "ours")
	two.expect(t, "a", "b", "ours")

	must(t, l1.Kill())
	c := testbroker.StartNSQD(t, l2.Register)
	awaitListed(t, l2, 2)
	eventually(t, "lookupd knows both groups", func() bool { return len(askLookupd(t, l2, "/channels?topic=t").Channels) == 2 })
	must(t, publishStock(c.Addr, "t", []byte("c")))
	must(t, publishStock(a.Addr, "t", []byte("a, which no lookupd lists")))
	one.expect(t, "c", "a, which no lookupd lists")
	two.expect(t, "c", "a, which no lookupd lists")

	must(t, a.Kill())
	must(t, b.Kill())
	publish(t, client, "t", "only c is left")
	one.expect(t, "only c is left")
	two.expect(t, "only c is left")
	eventually(t, "the client forgets the nodes that left", func() bool { return client.EnsureGroup(t.Context(), "t", "three") == nil })

	must(t, l2.Kill())
	publish(t, client, "t", "no lookupd at all")
	one.expect(t, "no lookupd at all")
}

func TestStatsAddUpTheNodesThatLookupdLists(t *testing.T) {
	t.Parallel()
	l := testbroker.StartLookupd(t)
	a, b := testbroker.StartNSQD(t, l.Register), testbroker.StartNSQD(t, l.Register)
	awaitListed(t, l, 2)
	conn, group := openDriver(t, a.Addr, "lookupd="+l.HTTPAddr), driver.Address{Topic: "t", Group: "g"}
	must(t, conn.Declare(t.Context(), group))
	publish(t, open(t, a.URL), "t", "1", "2")
	publish(t, open(t, b.URL), "t", "3")
	eventually(t, "three are counted", func() bool {
		stats, err := conn.(driver.Inspector).Stats(t.Context(), group)
		return err == nil && stats == driver.Stats{Ready: 3}
	})
}

func TestLookupdGetsItsTokenAndNotTheAuthSecret(t *testing.T) {
	t.Parallel()
	l := testbroker.StartLookupd(t)
	testbroker.StartNSQD(t, l.Register)
	awaitListed(t, l, 1)
	var sawSecret, redirected atomic.Bool
	lookupd := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: l.HTTPAddr})
	guard := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch bearer := r.Header.Get("Authorization"); {
		case r.URL.Path == "/elsewhere":
			redirected.Store(true)
		case bearer == "Bearer right":
			lookupd.ServeHTTP(w, r)
		case bearer == "Bearer moved":
			http.Redirect(w, r, "/elsewhere", http.StatusFound)
		default:
			sawSecret.CompareAndSwap(false, bearer == "Bearer "+secret)
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	t.Cleanup(guard.Close)

	base := "nsq://?auth_secret=" + secret + "&lookupd=" + guard.URL
	client := open(t, base+"&lookupd_token=right")
	got := subscribe(t, client, "t", "g")
	publish(t, client, "t", "found")
	got.expect(t, "found")

	_, err := tryOpen(t, base)
	wantError(t, err, mq.ErrDenied, "401")
	_, err = tryOpen(t, base+"&lookupd_token=moved")
	wantError(t, err, mq.ErrUnavailable, "302")
	if sawSecret.Load() || redirected.Load() {
		t.Errorf("lookupd saw the auth secret: %v; a redirect was followed: %v", sawSecret.Load(), redirected.Load())
	}
}

func TestOpenSaysWhatIsWrongWithTheURL(t *testing.T) {
	t.Parallel()
	l, n := testbroker.StartLookupd(t), testbroker.StartNSQD(t)
	for _, c := range []struct {
		url     string
		want    error
		mention string
	}{
		{"nsq://", mq.ErrInvalid, "names no server"},
		{n.URL + "/orders", mq.ErrInvalid, "no path"},
		{"nsq://" + secret + "@" + n.Addr, mq.ErrInvalid, "is the password"},
		{"nsq://:" + secret + "@" + n.Addr + "?auth_secret=other", mq.ErrInvalid, "differ"},
		{n.URL + "?lookupd_token=" + secret, mq.ErrInvalid, "need the key lookupd"},
		{"nsq://?tls=true&lookupd_token=" + secret + "&lookupd=" + l.HTTPAddr, mq.ErrInvalid, "plaintext"},
		{"nsq://?lookupd=ftp://" + l.HTTPAddr, mq.ErrInvalid, "lookupd must list"},
		{n.URL + "?broadcast_only=a[", mq.ErrInvalid, "broadcast_only"},
		{n.URL + "?max_msg_size=lots", mq.ErrInvalid, "max_msg_size"},
		{n.URL + "?heartbeat=100ms", mq.ErrUnsupported, "under 1s"},
		{n.URL + "?heartbeat=2m", mq.ErrUnsupported, "heartbeat interval"},
		{n.URL + "?msg_timeout=100ms", mq.ErrUnsupported, "under 1s"},
		{"nsq://" + n.HTTPAddr, mq.ErrUnavailable, "nsqd's TCP addresses"},
		{"nsq://" + l.Addr, mq.ErrUnavailable, "lookupd key"},
		{"nsq://?lookupd=" + l.HTTPAddr, mq.ErrUnavailable, "no nsqd has registered"},
	} {
		_, err := tryOpen(t, c.url)
		wantError(t, err, c.want, c.mention)
		wantNoSecret(t, err)
	}
}

func TestABusyMemberLeavesItsOtherSourcesToAnIdleOne(t *testing.T) {
	t.Parallel()
	a, b := testbroker.StartNSQD(t), testbroker.StartNSQD(t)
	var busy tap
	finish := make(chan struct{})
	defer close(finish)
	started := make(arrivals, 10)
	_, err := open(t, a.URL+","+b.Addr, busy.option()).Subscribe(t.Context(), "t", "g", mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		_ = started.HandleMessage(ctx, d)
		<-finish
		return nil
	}), mq.WithConcurrency(1), mq.WithMaxInFlight(1))
	must(t, err)
	publish(t, open(t, a.URL), "t", "long")
	started.expect(t, "long")
	eventually(t, "only the source of that message has RDY 1", func() bool {
		return busy.count("RDY 1\n")-busy.count("RDY 1\nPUB clock")-busy.count("RDY 0\n") == 1
	})

	publish(t, open(t, b.URL), "t", "other node")
	retry := outgoing("t", 0)
	retry.To.Group, retry.Body = "g", []byte("retry")
	openDriver(t, a.Addr).Publish(t.Context(), []*driver.Outgoing{retry})
	subscribe(t, open(t, a.URL+","+b.Addr), "t", "g").expect(t, "other node", "retry")
}
