package nsq_test

import (
	"context"
	"strings"
	"testing"

	"github.com/nsqio/nsq/nsqd"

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

	for name, url := range map[string]string{"blind": blind, "half-blind": blind + "?nsqd_http=" + a.HTTPAddr, "sighted": sighted} {
		step("saved-"+name, func(t *testing.T, topic string) {
			plain := []byte("\x00plain\xff")
			must(t, publishStock(a.Addr, topic, plain))
			_, _, err := tryBroadcast(t, open(t, url), topic, mq.AsGuest())
			wantError(t, err, mq.ErrUnsupported, "broadcast_only="+topic)

			sub, got, err := tryBroadcast(t, open(t, url), topic)
			must(t, err)
			publish(t, open(t, b.URL), topic, "new")
			got.expect(t, "new")
			must(t, sub.Shutdown(t.Context()))
			publish(t, open(t, b.URL), topic, "after")

			client := open(t, sighted)
			must(t, client.EnsureGroup(t.Context(), topic, "first"))
			eventually(t, "Stats counts them all, once", func() bool {
				stats, err := client.Stats(t.Context(), topic, "first")
				must(t, err)
				return stats[0].Ready == 1002
			})
			subscribe(t, client, topic, "first").expect(t, append([]string{"after", string(plain)}, backlog...)...)
		})
	}

	step("early-shutdown", func(t *testing.T, topic string) {
		sub, _, err := tryBroadcast(t, open(t, blind), topic, mq.WithMaxInFlight(1))
		must(t, err)
		must(t, sub.Shutdown(t.Context()))
		subscribe(t, open(t, blind), topic, "g").expect(t, backlog...)
	})

	step("stuck-subscriber", func(t *testing.T, topic string) {
		finish := make(chan struct{})
		defer close(finish)
		_, err := open(t, blind).Subscribe(t.Context(), topic, "label", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
			<-finish
			return nil
		}), mq.WithBroadcast(), mq.WithMaxInFlight(1))
		must(t, err)
		publish(t, open(t, a.URL), topic, "new")
		subscribe(t, open(t, b.URL), topic, "g").expect(t, backlog...)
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

func TestABacklogPastTheMemoryQueue(t *testing.T) {
	t.Parallel()
	t.Run("is refused where HTTP shows it", func(t *testing.T) {
		n := testbroker.StartNSQD(t, func(o *nsqd.Options) { o.MemQueueSize = 100 })
		client, backlog := open(t, n.URL+"?nsqd_http="+n.HTTPAddr), numbered("old", 150)
		publish(t, client, "t", backlog...)
		_, _, err := tryBroadcast(t, client, "t")
		wantError(t, err, mq.ErrUnsupported, "keeps 150 messages")
		wantError(t, err, mq.ErrUnsupported, "broadcast_only=t")
		subscribe(t, client, "t", "g").expect(t, backlog...)
	})
	t.Run("is logged elsewhere", func(t *testing.T) {
		var log tap
		client := open(t, testbroker.StartNSQD(t).URL, log.logger())
		backlog := numbered("old", 10_000)
		publish(t, client, "t", backlog...)
		sub, _, err := tryBroadcast(t, client, "t")
		must(t, err)
		must(t, sub.Shutdown(t.Context()))
		if log.count(`level=ERROR msg="mq: messages may be lost`) != 1 {
			t.Errorf("the log has %s", log.written)
		}
		subscribe(t, client, "t", "g").expect(t, backlog...)
	})
}

func TestAnAccountNeedsNoBacklogTopic(t *testing.T) {
	t.Parallel()
	n := testbroker.StartNSQD(t, demandSecret(t, `^t(\.g__mq_(retry|dead))?$`))
	client := open(t, "nsq://:"+secret+"@"+n.Addr)
	_, heard, err := tryBroadcast(t, client, "t")
	must(t, err)
	must(t, client.EnsureGroup(t.Context(), "t", "g"))
	got := subscribe(t, client, "t", "g")
	publish(t, client, "t", "m")
	got.expect(t, "m")
	heard.expect(t, "m")
}
