package nats_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/faultnet"
	"github.com/mq/mq/internal/testbroker"
)

var update = flag.Bool("update", false, "rewrite testdata/stored.golden")

// Servers hold all this across upgrades, so a change to the golden file breaks users.
func TestWhatIsStoredNeverChanges(t *testing.T) {
	t.Parallel()
	server := testbroker.StartNATS(t, testbroker.NATSOptions{})
	js, ctx := plainClient(t, server.URL), t.Context()
	_, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "THEIRS", Subjects: []string{"theirs.*"}})
	must(t, err)
	c := open(t, server.URL)
	must(t, c.Provision(ctx, mq.Needs{Publish: []string{"no.group"}, Request: []string{"no.group"}, Subscribe: []mq.SubscriptionNeeds{
		{Topic: "orders.new", Group: "eu.billing"},
		{Topic: "theirs.paid", Group: "audit", Options: []mq.SubscribeOption{mq.WithOrdering()}},
	}}))
	member := open(t, server.URL)
	got := subscribe(t, member, "theirs.paid", "audit", nil, mq.WithOrdering())
	publish(t, member, "theirs.paid", mq.Message{ID: "finished"})
	next(t, got)
	must(t, member.Shutdown(ctx))

	at, to := time.Date(2030, 1, 2, 3, 4, 5, 678901234, time.UTC), driver.Address{Topic: "orders.new"}
	for _, m := range []*driver.Outgoing{
		{To: to, Message: driver.Message{ID: "plain", Key: "k", Tag: "t", Timestamp: at, Headers: map[string]string{"Trace": "a b"}, Body: []byte("body")}},
		{To: to, Message: driver.Message{ID: "packed\n", Key: " k", Headers: map[string]string{"Nats-Rollup": "all"}}},
		{To: to, Message: driver.Message{ID: "delayed", DueAt: at.AddDate(100, 0, 0)}},
		{To: driver.Address{Topic: to.Topic, Group: "eu.billing"}, Message: driver.Message{ID: "retry", Attempts: 2, DueAt: at.AddDate(100, 0, 0)}},
		{To: driver.Address{Topic: to.Topic, Group: "eu.billing"}, Message: driver.Message{ID: "redriven"}},
	} {
		openDriver(t, server.Addr).Publish(ctx, []*driver.Outgoing{m})
		must(t, m.Err)
	}

	text := describe(t, js)
	if *update {
		must(t, os.WriteFile("testdata/stored.golden", []byte(text), 0o600))
	}
	want, err := os.ReadFile("testdata/stored.golden")
	must(t, err)
	equal(t, "what is stored", text, string(want))
}

func describe(t *testing.T, js jetstream.JetStream) string {
	var lines []string
	for info := range js.ListStreams(t.Context()).Info() {
		cfg := info.Config
		if cfg.Name == "THEIRS" {
			continue
		}
		text := fmt.Sprintln("stream", cfg.Name, cfg.Subjects, cfg.Retention, cfg.Storage, "max_age", cfg.MaxAge, "layout", cfg.Metadata["mq.layout"])
		stream, err := js.Stream(t.Context(), cfg.Name)
		must(t, err)
		var consumers []string
		for c := range stream.ListConsumers(t.Context()).Info() {
			consumers = append(consumers, fmt.Sprintf("  consumer %s %s%v ack_wait %v max_deliver %d mode %q\n",
				c.Name, c.Config.FilterSubject, c.Config.FilterSubjects, c.Config.AckWait, c.Config.MaxDeliver, c.Config.Metadata["mq.mode"]))
		}
		slices.Sort(consumers)
		text += strings.Join(consumers, "")
		for sequence := range info.State.LastSeq {
			if m, err := stream.GetMsg(t.Context(), sequence+1); err == nil {
				text += fmt.Sprintf("  message %s %s\n", m.Subject, m.Data)
				for _, name := range slices.Sorted(maps.Keys(m.Header)) {
					if !strings.HasPrefix(name, "Nats-Expected") {
						text += fmt.Sprintf("    %s: %s\n", name, m.Header.Get(name))
					}
				}
			}
		}
		lines = append(lines, text)
	}
	slices.Sort(lines)
	text := regexp.MustCompile(`\.[A-Z2-7]{26} `).ReplaceAllString(strings.Join(lines, ""), ".RANDOM ")
	return strings.ReplaceAll(regexp.MustCompile(`"created":"[^"]*"`).ReplaceAllString(text, `"created":"TIME"`), " \n", "\n")
}

func (r *rig) stored(stream string) uint64 {
	r.Helper()
	s, err := r.js.Stream(r.Context(), stream)
	must(r.T, err)
	return s.CachedInfo().State.Msgs
}

func TestATopicWithOnlyBroadcastSubscribersDoesNotGrow(t *testing.T) {
	for _, backlog := range []int{0, 3} {
		t.Run(fmt.Sprint("backlog ", backlog), func(t *testing.T) {
			r := newRig(t)
			publish(t, r.mq, r.name, numbered(backlog)...)
			release := make(chan struct{})
			quick := subscribe(t, r.mq, r.name, "cache", nil, mq.WithBroadcast())
			slow := subscribe(t, r.mq, r.name, "cache", func(*mq.Delivery) error { <-release; return nil }, mq.WithBroadcast(), mq.WithConcurrency(1))
			publish(t, r.mq, r.name, numbered(100)...)
			bodies(t, quick, 100)
			time.Sleep(time.Second) // time to remove what the slow one has yet to get
			close(release)
			bodies(t, slow, 100)
			eventually(t, "only the backlog is left", func() bool { return r.stored(r.name) == uint64(backlog) })
			bodies(t, subscribe(t, r.mq, r.name, "billing", nil), backlog)
		})
	}
}

func TestATopicKeepsMessagesAgainOnceItsLastGroupIsDeleted(t *testing.T) {
	r := newRig(t)
	must(t, r.mq.EnsureGroup(t.Context(), r.name, "billing"))
	publish(t, r.mq, r.name, mq.Message{Body: []byte("deleted")})
	must(t, r.mq.DeleteGroup(t.Context(), r.name, "billing"))
	publish(t, r.mq, r.name, mq.Message{Body: []byte("kept")})
	got := subscribe(t, r.mq, r.name, "audit", nil, mq.WithConcurrency(1))
	equal(t, "the first", string(next(t, got).Body), "kept")
	eventually(t, "what is finished has gone", func() bool { return r.stored(r.name) == 0 })
}

func TestBroadcastSubscribersKeepATopicFromGrowingOnceItsLastGroupIsDeleted(t *testing.T) {
	r := newRig(t)
	must(t, r.mq.EnsureGroup(t.Context(), r.name, "billing"))
	got := subscribe(t, r.mq, r.name, "cache", nil, mq.WithBroadcast())
	must(t, open(t, r.url).DeleteGroup(t.Context(), r.name, "billing"))
	publish(t, r.mq, r.name, numbered(10)...)
	bodies(t, got, 10)
	eventually(t, "nothing is left", func() bool { return r.stored(r.name) == 0 })
}

func TestATopicNamedLikeTheRetriesOfAGroupIsItsOwn(t *testing.T) {
	r := newRig(t)
	must(t, r.mq.EnsureGroup(t.Context(), r.name, "billing"))
	topic := "_MQ." + r.name + ".group.billing"
	publish(t, r.mq, topic, mq.Message{ID: "other"})
	equal(t, "ready in the group", r.stats(r.name, "billing").Ready, 0)
	equal(t, "ID", next(t, subscribe(t, r.mq, topic, "audit", nil)).ID, "other")
}

// The other group keeps the finished messages in the stream, where a reset finds them.
func (r *rig) finishAroundTheFirst(opts ...mq.SubscribeOption) {
	r.Helper()
	must(r.T, r.mq.EnsureGroup(r.Context(), r.name, "audit"))
	member := open(r.T, r.url)
	got := subscribe(r.T, member, r.name, "billing", func(d *mq.Delivery) error {
		if d.Key == "0" {
			d.DisableAutoResponse()
		}
		return nil
	}, opts...)
	msgs := numbered(20)
	for i := range msgs {
		msgs[i].Key = string(msgs[i].Body)
	}
	publish(r.T, member, r.name, msgs...)
	bodies(r.T, got, 20)
	eventually(r.T, "only the first is left", func() bool { return r.stats(r.name, "billing").InFlight == 1 })
	ctx, cancel := context.WithTimeout(r.Context(), 100*time.Millisecond)
	defer cancel()
	wantError(r.T, member.Shutdown(ctx), context.DeadlineExceeded)
	eventually(r.T, "the member has left", func() bool { return r.stats(r.name, "billing").Members == 0 })
}

func TestAnOrderedGroupRepeatsNothingThatWasFinishedPastAGap(t *testing.T) {
	r := newRig(t)
	r.finishAroundTheFirst(mq.WithOrdering())
	publish(t, r.mq, r.name, mq.Message{Body: []byte("last")})
	got := subscribe(t, r.mq, r.name, "billing", nil, mq.WithOrdering(), mq.WithConcurrency(1))
	equal(t, "deliveries", fmt.Sprint(bodies(t, got, 2)), "[0 last]")
}

func TestPeekShowsNothingThatWasFinishedPastAGap(t *testing.T) {
	r := newRig(t)
	r.finishAroundTheFirst()
	peeked, err := r.mq.Peek(t.Context(), r.name, "billing", 100)
	must(t, err)
	if len(peeked) != 1 || string(peeked[0].Body) != "0" {
		t.Errorf("Peek found %d messages, want only the first", len(peeked))
	}
	n, err := r.mq.Purge(t.Context(), r.name, "billing")
	must(t, err)
	equal(t, "purged", n, 1)
	equal(t, "ready", r.stats(r.name, "billing").Ready, 0)
	equal(t, "ready in the other group", r.stats(r.name, "audit").Ready, 20)
}

func TestPurgeLeavesWhatAMemberHolds(t *testing.T) {
	r := newRig(t)
	release := make(chan struct{})
	got := subscribe(t, r.mq, r.name, "billing", func(d *mq.Delivery) error {
		<-release
		return failFirst(d)
	}, mq.WithConcurrency(1))
	publish(t, r.mq, r.name, numbered(100)...)
	eventually(t, "the member holds one", func() bool { return r.stats(r.name, "billing").InFlight == 1 })
	n, err := r.mq.Purge(t.Context(), r.name, "billing")
	must(t, err)
	equal(t, "purged", n, 99)
	close(release)
	equal(t, "deliveries", fmt.Sprint(bodies(t, got, 2)), "[0 0]")
}

// The lease is far longer than the test's patience.
func TestWhatWasHeldComesBackAtOnceAfterAReconnect(t *testing.T) {
	r := newRig(t)
	network := faultnet.New(dial)
	var deliveries atomic.Int64
	subscribe(t, open(t, r.url, mq.WithDialer(network.Dial), mq.WithMessageTimeout(time.Hour)), r.name, "billing", func(d *mq.Delivery) error {
		if deliveries.Add(1) == 1 {
			d.DisableAutoResponse()
		}
		return nil
	})
	publish(t, r.mq, r.name, mq.Message{})
	eventually(t, "it is delivered", func() bool { return deliveries.Load() == 1 })
	network.Cut()
	eventually(t, "it is delivered again", func() bool { return deliveries.Load() == 2 })
}

func TestAnOrderedGroupCountsCrashes(t *testing.T) {
	r := newRig(t)
	must(t, r.mq.EnsureGroup(t.Context(), r.name, "billing"))
	for crashes := range 4 {
		publish(t, r.mq, r.name, mq.Message{Key: "k"})
		conn, in := openDriver(t, r.host()), make(inbox, 10)
		_, err := conn.Receive(t.Context(), driver.Intake{Address: driver.Address{Topic: r.name, Group: "billing"}, Mode: driver.Ordered, Window: 10}, in)
		must(t, err)
		for i := range crashes + 1 { // each message has seen one crash fewer than the one before
			equal(t, "redeliveries", next(t, in).Redeliveries, crashes-i)
		}
		must(t, conn.Close())
		eventually(t, "the server has noticed", func() bool { return r.stats(r.name, "billing").Members == 0 })
	}
}

func TestAKeyIsNotStoredPastAMessageThatIsToBeResent(t *testing.T) {
	r := newRig(t)
	conn := openDriver(t, r.host())
	keyed := func() *driver.Outgoing {
		return &driver.Outgoing{To: driver.Address{Topic: r.name}, Message: driver.Message{ID: "order", Key: "k"}}
	}
	conn.Publish(t.Context(), []*driver.Outgoing{keyed()})
	must(t, r.js.DeleteStream(t.Context(), r.name))
	sent, err := r.js.Conn().SubscribeSync(r.name) // so that the server does not say that nobody listens
	must(t, err)
	must(t, r.js.Conn().Flush())

	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	batch := []*driver.Outgoing{keyed(), keyed(), keyed()}
	conn.Publish(ctx, batch)
	wantError(t, batch[0].Err, mq.ErrUnconfirmed)
	wantError(t, batch[2].Err, mq.ErrUnavailable)
	_, err = sent.NextMsg(patience)
	must(t, errors.Join(err, r.js.Conn().Flush()))
	more, _, _ := sent.Pending()
	equal(t, "sent behind it", more, 0)
}

func TestARunOfOneKeyIsStoredInOrderWhetherOrNotTheServerTakesItsBatch(t *testing.T) {
	t.Parallel()
	server := testbroker.StartNATS(t, testbroker.NATSOptions{})
	reconfigure(t, server, "jetstream {", "jetstream { limits { batch { max_msgs: 50 } },")
	conn, js := openDriver(t, server.Addr), plainClient(t, server.URL)
	for topic, want := range map[string]struct {
		count  int
		atomic bool
	}{"taken": {50, true}, "refused": {51, false}} {
		var batch []*driver.Outgoing
		for i := range want.count {
			batch = append(batch, &driver.Outgoing{To: driver.Address{Topic: topic}, Message: driver.Message{ID: fmt.Sprint(i), Key: "k"}})
		}
		conn.Publish(t.Context(), batch)
		stream, err := js.Stream(t.Context(), topic)
		must(t, err)
		equal(t, "stored", stream.CachedInfo().State.Msgs, uint64(want.count))
		for i, sent := range batch {
			m, err := stream.GetMsg(t.Context(), uint64(i+1))
			must(t, errors.Join(err, sent.Err))
			equal(t, "ID", m.Header.Get("mq-id"), sent.ID)
			equal(t, "in a batch", m.Header.Get("Nats-Batch-Id") != "", want.atomic)
		}
	}
}
