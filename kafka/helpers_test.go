package kafka

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

// patience is no measure of speed: only a failing test waits that long.
const patience = 90 * time.Second

// rig is a test with a broker, a client and a name of its own.
type rig struct {
	*testing.T
	*mq.Client
	ctx        context.Context
	url, topic string
}

func newRig(t *testing.T, url string) *rig {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	t.Cleanup(cancel)
	r := &rig{T: t, ctx: ctx, url: url, topic: "t-" + strings.ToLower(rand.Text()[:12])}
	r.Client = r.open(url)
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) open(url string, opts ...mq.Option) *mq.Client {
	r.Helper()
	client, err := mq.Open(r.ctx, url, append(opts, mq.WithLogger(slog.New(slog.NewTextHandler(r.Output(), nil))))...)
	r.must(err)
	r.Cleanup(func() { _ = client.Close() })
	return client
}

// watchedConn is a driver that shows the conn that it opens, and that one's receivers.
type watchedConn struct {
	opener
	*conn
	receivers chan *receiver
}

func (w *watchedConn) Open(ctx context.Context, cfg driver.Config) (driver.Conn, error) {
	c, err := w.opener.Open(ctx, cfg)
	if err != nil {
		return nil, err
	}
	w.conn = c.(*conn)
	return w, nil
}

func (w *watchedConn) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	r, err := w.conn.Receive(ctx, intake, inbox)
	if err == nil {
		w.receivers <- r.(*receiver)
	}
	return r, err
}

func (r *rig) openConn() (*mq.Client, *watchedConn) {
	r.Helper()
	w := &watchedConn{receivers: make(chan *receiver, 16)}
	client, err := mq.OpenDriver(r.ctx, w, r.url, mq.WithLogger(slog.New(slog.NewTextHandler(r.Output(), nil))))
	r.must(err)
	r.Cleanup(func() { _ = client.Close() })
	return client, w
}

// offsetsTotal adds up the latest or the earliest offsets of a topic's partitions.
func (r *rig) offsetsTotal(which int64, name string) (total int64) {
	r.Helper()
	plain := plainClient(r.T, r.url)
	t, err := describeTopic(r.ctx, plain, topic{}, name)
	r.must(err)
	offsets, err := listOffsets(r.ctx, plain, everywhere(which, t))
	r.must(err)
	for _, offset := range offsets {
		total += offset
	}
	return total
}

func (r *rig) until(what string, holds func() bool) {
	r.Helper()
	for began := time.Now(); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Since(began) > patience {
			r.Fatalf("gave up waiting until %s", what)
		}
	}
}

// consume passes on each delivery, and answers it with handle, or else finishes it.
func (r *rig) consume(client *mq.Client, group string, handle mq.HandlerFunc, opts ...mq.SubscribeOption) (mq.Subscription, <-chan mq.Message) {
	r.Helper()
	seen := make(chan mq.Message, 1<<15)
	sub, err := client.Subscribe(r.ctx, r.topic, group, mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		if seen <- d.Message; handle == nil {
			return nil
		}
		return handle(ctx, d)
	}), opts...)
	r.must(err)
	return sub, seen
}

func (r *rig) next(seen <-chan mq.Message) mq.Message {
	r.Helper()
	select {
	case m := <-seen:
		return m
	case <-time.After(patience):
		r.Fatal("gave up waiting for a message")
		panic("unreachable")
	}
}

// publish sends n messages, whose IDs and keys are prefix-0 and so on.
func (r *rig) publish(prefix string, n int) {
	r.Helper()
	msgs := make([]mq.Message, n)
	for i := range msgs {
		id := fmt.Sprint(prefix, "-", i)
		msgs[i] = mq.Message{ID: id, Key: id, Body: []byte(id)}
	}
	_, err := r.PublishBatch(r.ctx, r.topic, msgs)
	r.must(err)
}

// plainClient knows nothing of mq.
func plainClient(t *testing.T, url string, opts ...kgo.Opt) *kgo.Client {
	t.Helper()
	hosts := strings.Split(strings.TrimPrefix(url, "kafka://"), ",")
	client, err := kgo.NewClient(append(opts, kgo.SeedBrokers(hosts...), kgo.MetadataMinAge(100*time.Millisecond), kgo.UnknownTopicRetries(-1))...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(client.Close)
	return client
}

// createTopic does so as an operator would.
func (r *rig) createTopic(name string, partitions int32) {
	r.Helper()
	plain := plainClient(r.T, r.url)
	ask := kmsg.NewPtrCreateTopicsRequest()
	ask.Topics = []kmsg.CreateTopicsRequestTopic{{Topic: name, NumPartitions: partitions, ReplicationFactor: 1}}
	answer, err := ask.RequestWith(r.ctx, plain)
	r.must(err)
	r.must(kerr.ErrorForCode(answer.Topics[0].ErrorCode))
	r.until("the topic is known", func() bool {
		_, err := describeTopic(r.ctx, plain, topic{}, name)
		return err == nil
	})
}

// records reads the first n of a topic as a plain client.
func (r *rig) records(topic string, n int) (records []*kgo.Record) {
	r.Helper()
	plain := plainClient(r.T, r.url, kgo.ConsumeTopics(topic))
	for len(records) < n {
		records = append(records, plain.PollFetches(r.ctx).Records()...)
		r.must(r.ctx.Err())
	}
	return records
}

func (r *rig) setting(topic, name string) string {
	r.Helper()
	ask := kmsg.DescribeConfigsRequest{Resources: []kmsg.DescribeConfigsRequestResource{
		{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic, ConfigNames: []string{name}},
	}}
	answer, err := ask.RequestWith(r.ctx, plainClient(r.T, r.url))
	r.must(err)
	r.must(kerr.ErrorForCode(answer.Resources[0].ErrorCode))
	return *answer.Resources[0].Configs[0].Value
}

// spell shows a record's key, headers and value, and tells null from empty.
func spell(r *kgo.Record) string {
	quote := func(b []byte) string {
		if b == nil {
			return "null"
		}
		return fmt.Sprintf("%q", b)
	}
	text := quote(r.Key)
	for _, h := range r.Headers {
		text += " " + h.Key + "=" + quote(h.Value)
	}
	return text + " " + quote(r.Value)
}
