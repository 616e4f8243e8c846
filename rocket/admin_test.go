package rocket

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/rocket/internal/remoting"
)

// operating is a cluster of two brokers, as an operator meets it.
type operating struct {
	*testbroker.RocketCluster
	admin *conn
}

func TestOperatingTwoBrokers(t *testing.T) {
	t.Parallel()
	cluster := testbroker.StartRocket(t, testbroker.RocketOptions{Brokers: make([]testbroker.BrokerOptions, 2)})
	o := operating{cluster, openDriver(t, testConfig(t, cluster.URL))}
	if topics, err := open(t, o.URL).Topics(t.Context()); len(topics) > 0 || err != nil {
		t.Errorf("a new cluster has the topics %q: %v", topics, err)
	}
	together(t, map[string]func(*testing.T){
		"CountsAndPurgesUnderAMember": o.countsAndPurgesUnderAMember,
		"SeekOutranksACheckpoint":     o.seekOutranksACheckpoint,
		"DeletingLeavesOnlyOthers":    o.deletingLeavesOnlyOthers,
		"AStaleListingIsNoTopic":      o.aStaleListingIsNoTopic,
	})
	t.Run("CommitsOutlastAStalledBroker", func(t *testing.T) { commitsOutlastAStalledBroker(t, cluster) })
	t.Run("NothingIsDecidedWithABrokerAway", o.nothingIsDecidedWithABrokerAway)
}

func awaitStats(t *testing.T, c *mq.Client, topic, what string, holds func(mq.GroupStats) bool) {
	t.Helper()
	var stats []mq.GroupStats
	defer func() {
		if t.Failed() {
			t.Logf("Stats last returned %+v", stats)
		}
	}()
	eventually(t, what, func() bool {
		var err error
		stats, err = c.Stats(t.Context(), topic, "g")
		must(t, err)
		return holds(stats[0])
	})
}

func (o operating) countsAndPurgesUnderAMember(t *testing.T) {
	topic, c, release := unique("stuck"), open(t, o.URL), make(chan struct{})
	got := subscribe(t, c, topic, "g", func(d *mq.Delivery) error {
		if string(d.Body) == "retried" {
			return mq.RetryAfter(time.Hour, errors.New("later"))
		}
		select {
		case <-release:
		case <-t.Context().Done():
		}
		return nil
	}, mq.WithConcurrency(3), mq.WithMaxInFlight(3))
	publish(t, c, topic, text("retried"))
	delayed := int64(-1)
	if firstSession(t, o.admin).timer {
		delayed = 1
	}
	got.await(t, "retried")
	awaitStats(t, c, topic, "it waits", func(s mq.GroupStats) bool { return s.Ready+s.InFlight == 0 && s.Delayed == delayed })
	began := time.Now()
	publish(t, c, topic, numbered("stale", 40)...)
	awaitStats(t, c, topic, "the handlers hang", func(s mq.GroupStats) bool {
		return s.Ready == 37 && s.InFlight == 3 && s.Members == 1 && s.OldestAge > 0 && s.OldestAge < time.Since(began)+time.Second
	})
	if found, err := c.Peek(t.Context(), topic, "g", 100); len(found) != 40 || err != nil {
		t.Errorf("Peek found %d of 40: %v", len(found), err)
	}

	if n, err := c.Purge(t.Context(), topic, "g"); n != 40 || err != nil {
		t.Fatalf("Purge returned %d and %v, want 40", n, err)
	}
	got.Pause()
	close(release)
	must(t, got.Shutdown(t.Context()))
	later := numbered("later", 32)
	publish(t, c, topic, later...)
	next := subscribe(t, c, topic, "g", nil)
	if next.awaitAll(t, later); next.distinct() != len(later) {
		t.Errorf("%d messages came after the purge, want %d", next.distinct(), len(later))
	}
}

// The offset stays where it was, so only the checkpoint says that the rest are finished.
func (o operating) seekOutranksACheckpoint(t *testing.T) {
	topic, c, began := unique("rewound"), open(t, o.URL+"?queues=1"), time.Now()
	msgs := make([]mq.Message, 20)
	for i := range msgs {
		msgs[i] = mq.Message{Key: fmt.Sprint(i), Body: fmt.Append(nil, "m", i)}
	}
	first := subscribe(t, c, topic, "g", func(d *mq.Delivery) error {
		if d.Key == "0" || d.Key == "1" { // one on each broker
			return mq.RetryAfter(time.Hour, errors.New("later"))
		}
		return nil
	}, mq.WithOrdering())
	publish(t, c, topic, msgs...)
	first.awaitAll(t, msgs)
	must(t, first.Shutdown(t.Context()))
	awaitStats(t, c, topic, "two are left", func(s mq.GroupStats) bool { return s.Ready == 2 })
	if found, err := c.Peek(t.Context(), topic, "g", 100); len(found) != 2 || err != nil {
		t.Errorf("Peek found %d, want the 2 that are not finished: %v", len(found), err)
	}
	must(t, c.Rewind(t.Context(), topic, "g", began.Add(-time.Second)))
	subscribe(t, c, topic, "g", nil, mq.WithOrdering()).awaitAll(t, msgs)
}

// traces lists the topics, groups and records that have a name in theirs.
func (o operating) traces(t *testing.T, name string) (found []string) {
	const listGroups = 201
	note := func(where string, reply *remoting.Command, err error) {
		must(t, err)
		for word := range strings.SplitSeq(string(reply.Body), `"`) {
			if strings.Contains(word, name) {
				found = append(found, where+" "+word)
			}
		}
	}
	for _, b := range o.admin.knownBrokers() {
		s, err := b.session(t.Context())
		must(t, err)
		for _, code := range []remoting.Code{remoting.ListTopics, listGroups} {
			reply, err := s.ask(t.Context(), code)
			note(b.name, reply, err)
		}
	}
	for _, namespace := range []string{layouts, declarations} {
		replies, err := o.admin.askNameServers(t.Context(), &remoting.Request{Code: remoting.ListValues, Fields: []remoting.Field{remoting.Text("namespace", namespace)}})
		must(t, err)
		note(namespace, replies[0], nil)
	}
	return slices.Compact(found)
}

func (o operating) deletingLeavesOnlyOthers(t *testing.T) {
	topic, other, c := unique("doomed"), unique("spared"), open(t, o.URL)
	must(t, c.EnsureGroup(t.Context(), other, "g"))
	publish(t, c, other, numbered("kept", 10)...)
	must(t, subscribe(t, c, topic, "live", nil, mq.WithBroadcast()).Shutdown(t.Context()))
	retriesAndDeadLetters(t, c, topic, "g")
	must(t, c.EnsureGroup(t.Context(), topic, "audit"))
	must(t, c.Close())

	c, operator := open(t, o.URL), open(t, o.URL)
	awaitStats(t, c, topic, "another client knows the group", func(mq.GroupStats) bool { return true })
	must(t, operator.DeleteGroup(t.Context(), topic, "g"))
	_, err := c.Stats(t.Context(), topic, "g")
	wantError(t, err, driver.ErrNotFound)
	if stats, err := c.Stats(t.Context(), topic); err != nil || len(stats) != 1 || stats[0].Group != "audit" {
		t.Errorf("the topic's groups are %+v: %v", stats, err)
	}
	again := subscribe(t, c, topic, "g", nil, mq.WithOrdering()) // its mode has gone too
	publish(t, c, topic, text("anew"))
	if again.await(t, "anew"); again.distinct() != 1 {
		t.Errorf("the new group got %d messages, want 1", again.distinct())
	}
	must(t, again.Shutdown(t.Context()))

	publisher, err := o.admin.resolve(t.Context(), driver.Address{Topic: topic})
	must(t, err)
	must(t, operator.DeleteTopic(t.Context(), topic))
	if r, err := publisher.lookUp(t.Context()); r != nil || err != nil { // it would restore the layout
		t.Errorf("a client that knew the topic still has a route: %v", err)
	}
	if left := o.traces(t, topic); len(left) > 0 {
		t.Errorf("the topic has left %q", left)
	}
	awaitStats(t, c, other, "the group keeps its other topic", func(s mq.GroupStats) bool { return s.Ready == 10 })
}

// A registration that crosses a deletion leaves the name servers so.
func (o operating) aStaleListingIsNoTopic(t *testing.T) {
	topic, c := unique("stale"), open(t, o.URL)
	publish(t, c, topic, text("old"))
	for _, b := range o.admin.knownBrokers() {
		s, err := b.session(t.Context())
		must(t, err)
		_, err = s.ask(t.Context(), remoting.DeleteTopic, remoting.Text("topic", topic))
		must(t, err)
	}
	_, err := c.Stats(t.Context(), topic)
	wantError(t, err, driver.ErrNotFound)
	got := subscribe(t, c, topic, "g", nil)
	publish(t, c, topic, text("new"))
	got.await(t, "new")
}

func (o operating) nothingIsDecidedWithABrokerAway(t *testing.T) {
	topic, hidden, c := unique("halved"), unique("hidden"), open(t, o.URL)
	must(t, c.EnsureGroup(t.Context(), topic, "g"))
	must(t, o.Brokers[1].CreateTopic(hidden, 1))
	changing{RocketCluster: o.RocketCluster, admin: o.admin}.awaitBrokers(t, hidden, 1)
	publish(t, c, hidden, text("m"))
	must(t, o.Brokers[1].Kill())
	changing{RocketCluster: o.RocketCluster, admin: o.admin}.awaitBrokers(t, hidden, 0)

	fresh, group := openDriver(t, testConfig(t, o.URL)), driver.Address{Topic: topic, Group: "g"}
	_, counted := fresh.Stats(t.Context(), group)
	_, purged := fresh.Purge(t.Context(), group)
	_, listed := fresh.Groups(t.Context(), hidden)
	for _, err := range []error{
		counted, purged, listed, fresh.DeleteGroup(t.Context(), group), fresh.DeleteTopic(t.Context(), topic), fresh.DeleteTopic(t.Context(), hidden),
		fresh.Seek(t.Context(), group, time.Now()), fresh.Browse(t.Context(), group, func(*driver.Message) bool { return true }),
		fresh.DeclareAt(t.Context(), driver.Address{Topic: topic, Group: "new"}, time.Now()),
	} {
		wantError(t, err, driver.ErrUnavailable)
	}
	if topics, err := fresh.Topics(t.Context()); err != nil || !slices.Contains(topics, hidden) {
		t.Errorf("the topics are %q, want %s among them: %v", topics, hidden, err)
	}
}
