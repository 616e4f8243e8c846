package nsq_test

import (
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/testbroker"
)

// depths returns what each topic of a node keeps.
func depths(t *testing.T, n *testbroker.NSQD) map[string]int {
	t.Helper()
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get("http://" + n.HTTPAddr + "/stats?format=json")
	must(t, err)
	defer func() { _ = response.Body.Close() }()
	var reply struct {
		Topics []struct {
			Name  string `json:"topic_name"`
			Depth int    `json:"depth"`
		}
	}
	must(t, json.NewDecoder(response.Body).Decode(&reply))
	all := map[string]int{}
	for _, topic := range reply.Topics {
		all[topic.Name] = topic.Depth
	}
	return all
}

func listenAs(t *testing.T, conn driver.Conn, topic, label string) (driver.Receiver, inbox) {
	t.Helper()
	in := make(inbox, 100)
	r, err := conn.Receive(t.Context(), driver.Intake{Address: driver.Address{Topic: topic, Group: label}, Mode: driver.Private, Window: 10}, in)
	must(t, err)
	return r, in
}

func sendTo(t *testing.T, conn driver.Conn, topic, label string) string {
	t.Helper()
	m := outgoing(topic, 1)
	m.To.Group = label
	conn.Publish(t.Context(), []*driver.Outgoing{m})
	must(t, m.Err)
	return m.ID
}

func TestALabelReachesOneReceiverAndLeavesNothing(t *testing.T) {
	t.Parallel()
	n, topic := testbroker.StartNSQD(t), stored.Replies("t").Topic
	conn := openDriver(t, n.Addr)
	one, forOne := listenAs(t, conn, topic, "one")
	two, forTwo := listenAs(t, conn, topic, "two")
	if id := sendTo(t, conn, topic, "one"); next(t, forOne).ID != id {
		t.Error("the label's receiver got something else")
	}
	if id := sendTo(t, conn, topic, ""); next(t, forOne).ID != id || next(t, forTwo).ID != id {
		t.Error("the next message is not the one for all")
	}
	must(t, errors.Join(one.Close(t.Context()), two.Close(t.Context())))

	eventually(t, "only the real topic is left", func() bool { return len(depths(t, n)) == 1 })
	sendTo(t, conn, topic, "one")
	sendTo(t, conn, topic, "")
	eventually(t, "what nobody receives is gone", func() bool {
		all := depths(t, n)
		return len(all) == 1 && all[topic] == 0
	})
}

func TestAnAccountWithoutLabelsUsesTheWholeTopic(t *testing.T) {
	t.Parallel()
	n, topic := testbroker.StartNSQD(t, demandSecret(t, "^t__mq_reply$")), stored.Replies("t").Topic
	conn := openDriver(t, n.Addr, "auth_secret="+secret)
	r, in := listenAs(t, conn, topic, "one")
	if r.(driver.Addressee).Addressable() {
		t.Error("the receiver says that its label reaches it")
	}
	if id := sendTo(t, conn, topic, "one"); next(t, in).ID != id {
		t.Error("it got something else")
	}
}

func TestADeletedGroupStaysDeletedInACluster(t *testing.T) {
	t.Parallel()
	l := testbroker.StartLookupd(t)
	a, b := testbroker.StartNSQD(t, l.Register), testbroker.StartNSQD(t, l.Register)
	awaitListed(t, l, 2)
	client := open(t, "nsq://?lookupd="+l.HTTPAddr)
	must(t, errors.Join(client.EnsureGroup(t.Context(), "t", "old"), client.EnsureGroup(t.Context(), "t", "kept")))
	publish(t, open(t, a.URL), "t", "a")
	publish(t, open(t, b.URL), "t", "b")
	eventually(t, "both are in the groups", func() bool { return depths(t, a)["t"]+depths(t, b)["t"] == 0 })
	eventually(t, "lookupd lists the groups", func() bool { return len(askLookupd(t, l, "/channels?topic=t").Channels) == 2 })
	if purged, err := client.Purge(t.Context(), "t", "old"); purged != 2 || err != nil {
		t.Errorf("Purge returned %d and %v", purged, err)
	}
	must(t, client.DeleteGroup(t.Context(), "t", "old"))
	publish(t, client, "t", "later")
	publish(t, open(t, "nsq://?lookupd="+l.HTTPAddr), "t", "later")
	_, err := client.Stats(t.Context(), "t", "old")
	wantError(t, err, mq.ErrNotFound, "old")

	must(t, client.DeleteTopic(t.Context(), "t"))
	for _, n := range []*testbroker.NSQD{a, b} {
		for topic := range depths(t, n) {
			if strings.HasPrefix(topic, "t") {
				t.Errorf("%s is left", topic)
			}
		}
	}
	_, err = open(t, a.URL).Topics(t.Context())
	wantError(t, err, mq.ErrUnsupported, "nsqd_http")
}
