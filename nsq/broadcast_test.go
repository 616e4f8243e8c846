package nsq_test

import (
	"strings"
	"testing"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

func tryBroadcast(t *testing.T, client *mq.Client, topic string, opts ...mq.SubscribeOption) (mq.Subscription, arrivals, error) {
	got := make(arrivals, 1000)
	sub, err := client.Subscribe(t.Context(), topic, "label", got, append(opts, mq.WithBroadcast())...)
	return sub, got, err
}

func TestBroadcastAndBacklog(t *testing.T) {
	t.Parallel()
	a, b := testbroker.StartNSQD(t), testbroker.StartNSQD(t)
	// The HTTP addresses are in another order than the hosts.
	blind, sighted := a.URL+","+b.Addr, a.URL+","+b.Addr+"?nsqd_http="+b.HTTPAddr+","+a.HTTPAddr
	backlog := numbered("old", 1000)
	step := func(topic string, test func(t *testing.T, topic string)) {
		t.Run(topic, func(t *testing.T) {
			t.Parallel()
			publish(t, open(t, b.URL), topic, backlog...)
			test(t, topic)
		})
	}

	step("refused", func(t *testing.T, topic string) {
		for url, mention := range map[string]string{
			blind:                              "nsqd_http=",
			blind + "?nsqd_http=" + a.HTTPAddr: "list every nsqd's",
			sighted:                            b.Addr + " keeps 1000 messages",
		} {
			_, _, err := tryBroadcast(t, open(t, url), topic)
			wantError(t, err, mq.ErrUnsupported, mention)
			wantError(t, err, mq.ErrUnsupported, "broadcast_only="+topic)
		}
		subscribe(t, open(t, blind), topic, "g").expect(t, backlog...)
	})

	step("group-on-one-node", func(t *testing.T, topic string) {
		must(t, open(t, a.URL).EnsureGroup(t.Context(), topic, "g"))
		_, watched, err := tryBroadcast(t, open(t, sighted), topic, mq.AsGuest())
		must(t, err)
		publish(t, open(t, b.URL), topic, "new")
		watched.expect(t, "new")
		subscribe(t, open(t, blind), topic, "g").expect(t, append([]string{"new"}, backlog...)...)
	})

	step("own-group", func(t *testing.T, topic string) {
		client := open(t, blind)
		must(t, client.EnsureGroup(t.Context(), topic, "g"))
		_, _, err := tryBroadcast(t, client, topic)
		must(t, err)
		subscribe(t, client, topic, "g").expect(t, backlog...)
	})

	step("only-broadcasts", func(t *testing.T, topic string) {
		sub, got, err := tryBroadcast(t, open(t, blind+"?broadcast_only=other,only-*"), topic)
		must(t, err)
		publish(t, open(t, b.URL), topic, "new")
		got.expect(t, "new")
		must(t, sub.Shutdown(t.Context()))
		eventually(t, "nsqd deletes the channel", func() bool { return strings.Contains(b.Log(), "TOPIC("+topic+"): deleting channel label__mq_") })
	})
}
