package rocket

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/rocket/internal/remoting"
)

// The labels have the same hash in Java, which is all that the broker compares.
func TestAReplyReachesItsLabelAlone(t *testing.T) {
	t.Parallel()
	c, topic := openDriver(t, testConfig(t, testbroker.URL(t, testbroker.Rocket))), stored.Replies(unique("asked")).Topic
	inboxes := map[string]*inbox{"Aa": {}, "BB": {}, "other": {}}
	var receivers []driver.Receiver
	for label, in := range inboxes {
		r, err := c.Receive(t.Context(), driver.Intake{Address: driver.Address{Topic: topic, Group: label}, Mode: driver.Private, Window: 10}, in)
		must(t, err)
		receivers = append(receivers, r)
		if addressee, ok := r.(driver.Addressee); !ok || !addressee.Addressable() {
			t.Fatal("the receiver is not addressable")
		}
	}
	send := func(label, tag string) {
		m := &driver.Outgoing{To: driver.Address{Topic: topic, Group: label}, Message: driver.Message{ID: unique("m"), Tag: tag, Body: []byte(label)}}
		c.Publish(t.Context(), []*driver.Outgoing{m})
		must(t, m.Err)
	}
	send("", "all") // as the first release replies
	for _, tag := range []string{"", "own"} {
		for label := range inboxes {
			send(label, tag)
		}
	}
	for label, in := range inboxes {
		var got []string
		for _, d := range in.await(t, 3) {
			if got = append(got, string(d.Body)+"/"+d.Tag); len(d.Headers) > 0 {
				t.Errorf("the headers are %v", d.Headers)
			}
		}
		if slices.Sort(got); !slices.Equal(got, []string{"/all", label + "/", label + "/own"}) {
			t.Errorf("%s got %q", label, got)
		}
	}
	for _, r := range receivers {
		must(t, r.Close(t.Context()))
	}
	must(t, c.DeleteTopic(t.Context(), topic))
	wantError(t, c.topicFor(labelsOf(topic)).mustExist(t.Context()), driver.ErrNotFound)
}

// An account that was provisioned for the first release has no grant for labelled replies.
func (l lockedDown) replies(t *testing.T) {
	admin := open(t, l.url, mq.WithCredentials(testbroker.User, testbroker.Password))
	for _, labels := range []struct{ requester, responder bool }{{true, true}, {true, false}, {false, true}} {
		topic := unique("asked")
		needs := mq.Needs{Request: []string{topic}, Respond: []mq.SubscriptionNeeds{{Topic: topic, Group: "g"}}}
		must(t, admin.Provision(t.Context(), needs))
		plan, err := admin.Plan(t.Context(), needs)
		must(t, err)
		account := func(labels bool) *mq.Client {
			user, grants := l.newUser(t), map[string][]string{}
			for _, r := range plan {
				if r.Kind == "grant" && (labels || driver.KindOf(r.Name) != labelsKind) {
					grants[r.Name] = strings.Split(r.Detail, ",")
				}
			}
			must(t, firstSession(t, l.admin).grant(t.Context(), user, grants))
			return l.open(t, user)
		}
		_, err = account(labels.responder).Respond(t.Context(), topic, "g", func(context.Context, *mq.Delivery) (mq.Message, error) {
			return mq.Message{Tag: "answer"}, nil
		})
		must(t, err)
		if reply, err := account(labels.requester).Request(t.Context(), topic, text("m")); err != nil || reply.Tag != "answer" {
			t.Fatalf("with labels %+v: got %+v, %v", labels, reply, err)
		}
		toAll := queueID{topic: stored.Replies(topic).Topic}
		var broadcast int64
		for toAll.index = range defaultQueues {
			end, err := firstSession(t, l.admin).bound(t.Context(), remoting.GetMaxOffset, toAll, "")
			must(t, err)
			broadcast += end
		}
		if (broadcast == 0) != (labels.requester && labels.responder) {
			t.Errorf("with labels %+v, %d replies went to all", labels, broadcast)
		}
	}
}
