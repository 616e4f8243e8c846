package nsq_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"slices"
	"testing"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// consumeStock reads a channel with go-nsq.
func consumeStock(t *testing.T, address, topic, channel string) arrivals {
	t.Helper()
	config := gonsq.NewConfig()
	config.DialTimeout, config.WriteTimeout = longWait, longWait
	consumer, err := gonsq.NewConsumer(topic, channel, config)
	must(t, err)
	consumer.SetLogger(nil, gonsq.LogLevelError)
	got := make(arrivals, 1000)
	consumer.AddHandler(gonsq.HandlerFunc(func(m *gonsq.Message) error {
		got <- arrival{Message: mq.Message{Body: m.Body}}
		return nil
	}))
	must(t, consumer.ConnectToNSQD(address))
	t.Cleanup(func() {
		consumer.Stop()
		<-consumer.StopChan
	})
	return got
}

func TestBareBodiesAreSharedWithGoNSQ(t *testing.T) {
	t.Parallel()
	n := testbroker.StartNSQD(t)
	client := open(t, n.URL+"?bare=true")
	must(t, client.EnsureGroup(t.Context(), "t", "theirs"))
	theirs := consumeStock(t, n.Addr, "t", "theirs")
	ours := make(arrivals, 10)
	_, err := client.Subscribe(t.Context(), "t", "ours", mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		_ = ours.HandleMessage(ctx, d)
		return mq.RetryAfter(time.Millisecond, errors.New("no luck"))
	}), mq.WithMaxAttempts(2))
	must(t, err)
	dead := subscribe(t, client, mq.DeadLetterTopic("t", "ours"), "any")

	for body, send := range map[string]func(string){
		`{"from": "mq"}`:     func(body string) { publish(t, client, "t", body) },
		`{"from": "go-nsq"}`: func(body string) { must(t, publishStock(n.Addr, "t", []byte(body))) },
	} {
		send(body)
		first, second, dead := next(t, ours), next(t, ours), next(t, dead)
		if string(second.Body) != body || first.attempts != 1 || second.attempts != 2 || len(first.ID) != gonsq.MsgIDLength || second.ID != first.ID {
			t.Errorf("attempts: %+v, then %+v", first, second)
		}
		if string(dead.Body) != body || dead.ID != first.ID || dead.deadLetter == nil || dead.deadLetter.Error != "no luck" {
			t.Errorf("dead letter: %+v", dead)
		}
		theirs.expect(t, body)
	}
	publish(t, client, "t", "last")
	theirs.expect(t, "last") // and none of our retries
}

func TestBareBodiesRefuseWhatTheyCannotCarry(t *testing.T) {
	t.Parallel()
	client := open(t, testbroker.URL(t, testbroker.NSQ), mq.WithParam("bare", "true"))
	name, body := "bare-"+mq.NewID(), []byte("x")
	producer, err := client.TxProducer(t.Context(), name, func(context.Context, *mq.Prepared) (mq.TxState, error) { return mq.TxUnknown, nil })
	must(t, err)
	for _, m := range []mq.Message{
		{Body: body, ID: "mine"},
		{Body: body, Key: "k"},
		{Body: body, Tag: "t"},
		{Body: body, Headers: map[string]string{"a": "b"}},
		{Body: body, Delay: time.Minute},
		{Body: []byte("\x89mq\x1a\x02")},
		{},
	} {
		_, err := client.Publish(t.Context(), name, m)
		wantError(t, err, mq.ErrUnsupported, "bare=true")
		_, err = producer.Prepare(t.Context(), name, m)
		wantError(t, err, mq.ErrUnsupported, "bare=true")
	}

	got := subscribe(t, client, name, "g")
	_, err = producer.Send(t.Context(), name, mq.Message{Body: body}, func(context.Context, string) error { return nil })
	must(t, err)
	got.expect(t, "x")
}

func TestEnvelopesPassThroughGoNSQ(t *testing.T) {
	t.Parallel()
	n := testbroker.StartNSQD(t)
	client, count := open(t, n.URL), counter(t, n)
	id, err := client.Publish(t.Context(), "in", mq.Message{Key: "k", Body: []byte("payload")})
	must(t, err)
	whole := next(t, consumeStock(t, n.Addr, "in", "relay")).Body
	got := subscribe(t, client, "out", "g")

	must(t, publishStock(n.Addr, "out", whole))
	if m := next(t, got); m.ID != id || m.Key != "k" || string(m.Body) != "payload" {
		t.Errorf("relayed: %+v", m)
	}

	damaged := whole[:20]
	must(t, publishStock(n.Addr, "out", damaged))
	got.expect(t, string(damaged))

	newer := append([]byte("\x89mq\x1a\x02"), whole[5:]...)
	must(t, publishStock(n.Addr, "out", newer))
	eventually(t, "the newer envelope is back in nsqd", func() bool { return count("out", "g").Delayed == 1 })
	if len(got) > 0 {
		t.Errorf("the handler got %+v", <-got)
	}
}

func TestMessagesTooLargeToCopyStopNothing(t *testing.T) {
	t.Parallel()
	n := testbroker.StartNSQD(t)
	var log tap
	client := open(t, n.URL+"?nsqd_http="+n.HTTPAddr, mq.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	count, large := counter(t, n), bytes.Repeat([]byte("x"), 1<<20-20)
	groups := map[string]error{"retries": errors.New("no luck"), "rejects": mq.Permanent(errors.New("no luck"))}
	small, subs := make(arrivals, 10), map[string]mq.Subscription{}
	for group, failure := range groups {
		var err error
		subs[group], err = client.Subscribe(t.Context(), "t", group, mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
			if len(d.Body) == len(large) {
				return failure
			}
			return small.HandleMessage(ctx, d)
		}), mq.WithConcurrency(1), mq.WithMaxInFlight(1))
		must(t, err)
	}
	for _, body := range append(slices.Repeat([][]byte{large}, 5), []byte("small")) {
		must(t, publishStock(n.Addr, "t", body))
	}
	for range groups {
		small.expect(t, "small")
	}
	for group, sub := range subs {
		must(t, sub.Shutdown(t.Context()))
		waiting, dead := count("t", group), count(mq.DeadLetterTopic("t", group), "readers")
		if waiting.Ready+waiting.InFlight+waiting.Delayed+dead.Ready != 5 {
			t.Errorf("%s has %+v, and the dead letters %+v; want all five kept", group, waiting, dead)
		}
	}
	if dead := log.count("message dead-lettered"); dead != 5 || log.count("stays in its group") < 5 {
		t.Errorf("the log tells of %d dead letters, and %d messages that stay", dead, log.count("stays in its group"))
	}

	if redriven, err := client.Redrive(t.Context(), "t", "rejects"); err != nil || redriven != 5 {
		t.Fatalf("redrove %d: %v", redriven, err)
	}
	again := subscribe(t, client, "t", "rejects")
	for range 5 {
		if body := next(t, again).Body; !bytes.Equal(body, large) {
			t.Errorf("%d bytes came back", len(body))
		}
	}
}

func TestAliasReachesAnEphemeralTopic(t *testing.T) {
	t.Parallel()
	n := testbroker.StartNSQD(t)
	client := open(t, n.URL+"?bare=true&topics=live:ticks%23ephemeral&nsqd_http="+n.HTTPAddr)
	ours := make(arrivals, 10)
	_, err := client.Subscribe(t.Context(), "live", "ours", mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		if d.Attempts == 1 {
			return mq.RetryAfter(time.Millisecond, errors.New("no luck"))
		}
		return ours.HandleMessage(ctx, d)
	}))
	must(t, err)
	must(t, client.EnsureGroup(t.Context(), "live", "theirs"))
	theirs := consumeStock(t, n.Addr, "ticks#ephemeral", "theirs")

	must(t, publishStock(n.Addr, "ticks#ephemeral", []byte("theirs")))
	publish(t, client, "live", "ours")
	ours.expect(t, "theirs", "ours")
	theirs.expect(t, "theirs", "ours")

	topics, err := client.Topics(t.Context())
	stats, statsErr := client.Stats(t.Context(), "live")
	if must(t, errors.Join(err, statsErr)); !slices.Equal(topics, []string{"live"}) || len(stats) != 2 {
		t.Errorf("topics %q, with groups %+v", topics, stats)
	}
}
