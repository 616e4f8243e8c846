package nats_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// rig is mq and a plain client on the shared server, with a name of their own.
type rig struct {
	*testing.T
	url, name string
	mq        *mq.Client
	js        jetstream.JetStream
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	url := testbroker.URL(t, testbroker.NATS)
	return &rig{t, url, "t" + mq.NewID()[:12], open(t, url), plainClient(t, url)}
}

func (r *rig) host() string { return strings.TrimPrefix(r.url, "nats://") }

func (r *rig) plainStream(cfg jetstream.StreamConfig) jetstream.Stream {
	r.Helper()
	stream, err := r.js.CreateStream(r.Context(), cfg)
	must(r.T, err)
	return stream
}

func (r *rig) publishPlain(subject, body string, header natsgo.Header) {
	r.Helper()
	_, err := r.js.PublishMsg(r.Context(), &natsgo.Msg{Subject: subject, Data: []byte(body), Header: header})
	must(r.T, err)
}

// first waits for the oldest stored message of a subject.
func (r *rig) first(stream, subject string) (m *jetstream.RawStreamMsg) {
	r.Helper()
	eventually(r.T, subject+" has a message", func() bool {
		s, err := r.js.Stream(r.Context(), stream)
		if err == nil {
			m, err = s.GetMsg(r.Context(), 1, jetstream.WithGetMsgSubject(subject))
		}
		return err == nil
	})
	return m
}

func (r *rig) stats(topic, group string) mq.GroupStats {
	r.Helper()
	all, err := r.mq.Stats(r.Context(), topic, group)
	must(r.T, err)
	return all[0]
}

func failFirst(d *mq.Delivery) error {
	if d.Attempts == 1 {
		return mq.RetryAfter(400*time.Millisecond, errors.New("declined"))
	}
	return nil
}

func TestPlainClientsReadOurs(t *testing.T) {
	r := newRig(t)
	topic := r.name + ".created"
	live, err := r.js.Conn().SubscribeSync(topic)
	must(t, err)
	must(t, r.js.Conn().Flush())
	publish(t, r.mq, topic, mq.Message{Body: []byte("order"), Headers: map[string]string{"Content-Type": "text/plain"}})

	heard, err := live.NextMsg(patience)
	must(t, err)
	stored := r.first(r.name+"=created", topic)
	equal(t, "what a subscriber hears", string(heard.Data)+" "+heard.Header.Get("Content-Type"), "order text/plain")
	equal(t, "what is stored", string(stored.Data)+" "+stored.Header.Get("Content-Type"), "order text/plain")
}

func TestAPlainRespondersReplyIsNoConfirm(t *testing.T) {
	r := newRig(t)
	r.plainStream(jetstream.StreamConfig{Name: "FULL" + r.name, Subjects: []string{r.name}, MaxMsgs: 1, Discard: jetstream.DiscardNew})
	_, err := r.js.Conn().Subscribe(r.name, func(m *natsgo.Msg) { _ = m.Respond([]byte(`{"stream":"of consciousness"}`)) })
	must(t, err)
	must(t, r.js.Conn().Flush())
	publish(t, r.mq, r.name, mq.Message{})
	for range 50 {
		_, err = r.mq.Publish(t.Context(), r.name, mq.Message{})
		wantError(t, err, mq.ErrRejected)
	}
}

func TestTheServerObeysNoHeaderOfAUser(t *testing.T) {
	r := newRig(t)
	must(t, r.mq.EnsureGroup(t.Context(), r.name, "billing"))
	headers := map[string]string{"Nats-Rollup": "all", "Nats-Msg-Id": "same", "Nats-Expected-Stream": "other", "Status": "404", "mq": "Nats-TTL: 1s"}
	publish(t, r.mq, r.name, mq.Message{Headers: headers}, mq.Message{Headers: headers}, mq.Message{Headers: headers, Delay: 400 * time.Millisecond})
	got := subscribe(t, r.mq, r.name, "billing", nil)
	for range 3 {
		equal(t, "headers", fmt.Sprint(next(t, got).Headers), fmt.Sprint(headers))
	}
}

func TestAPlainMessageKeepsItsHeadersThroughARetryAndADeadLetter(t *testing.T) {
	r := newRig(t)
	got := subscribe(t, r.mq, r.name, "billing", func(d *mq.Delivery) error {
		return cmp.Or(failFirst(d), mq.Permanent(errors.New("declined")))
	})
	r.publishPlain(r.name, "order", natsgo.Header{"Accept": {"a", "b, c"}, "lower": {"case"}, "Nats-Msg-Id": {"order-1"}})
	for range 2 {
		d := next(t, got)
		equal(t, "the message", fmt.Sprint(d.ID, d.Headers), "order-1map[Accept:a, b, c Nats-Msg-Id:order-1 lower:case]")
	}
	letter := r.first(r.name+"=billing__mq_dead", r.name+"=billing__mq_dead")
	equal(t, "the dead letter", fmt.Sprintf("%s %q %q", letter.Data, letter.Header["Accept"], letter.Header["lower"]), `order ["a" "b, c"] ["case"]`)
}

func TestAPlainMessageOfTheLargestSizeIsDeadLettered(t *testing.T) {
	r := newRig(t)
	subscribe(t, r.mq, r.name, "billing", func(*mq.Delivery) error { return mq.Permanent(errors.New("declined")) })
	dead := subscribe(t, r.mq, mq.DeadLetterTopic(r.name, "billing"), "readers", nil)
	size := int(r.js.Conn().MaxPayload())
	r.publishPlain(r.name, string(make([]byte, size)), nil)
	equal(t, "size", len(next(t, dead).Body), size)
}

func TestANewerFormatStaysInTheStream(t *testing.T) {
	r := newRig(t)
	got := subscribe(t, r.mq, r.name, "billing", nil)
	r.publishPlain(r.name, "newer", natsgo.Header{"mq-version": {"2"}})
	r.publishPlain(r.name, "damaged", natsgo.Header{"mq-packed": {"!"}, "mq-time": {"x"}, "mq-attempts": {"-1"}})
	equal(t, "the first to be handled", string(next(t, got).Body), "damaged")
	equal(t, "what is kept", string(r.first(r.name, r.name).Data), "newer")
}

func TestASubjectOfAnExistingStreamIsATopic(t *testing.T) {
	for _, retention := range []jetstream.RetentionPolicy{jetstream.LimitsPolicy, jetstream.WorkQueuePolicy} {
		for mode, opts := range map[string][]mq.SubscribeOption{"shared": nil, "ordered": {mq.WithOrdering()}} {
			t.Run(retention.String()+" "+mode, func(t *testing.T) {
				r := newRig(t)
				stream := r.plainStream(jetstream.StreamConfig{Name: "ORDERS" + r.name, Subjects: []string{r.name + ".>"}, Retention: retention})
				before, topic := fmt.Sprint(stream.CachedInfo().Config), r.name+".new"
				r.publishPlain(topic, "waiting", nil)
				r.publishPlain(r.name+".paid", "other", nil)

				must(t, r.mq.EnsureGroup(t.Context(), topic, "billing"))
				publish(t, r.mq, topic, mq.Message{Body: []byte("ours")})
				equal(t, "ready", r.stats(topic, "billing").Ready, 2)
				publish(t, r.mq, topic, mq.Message{Body: []byte("delayed"), Delay: 400 * time.Millisecond})
				got := subscribe(t, r.mq, topic, "billing", failFirst, opts...)
				equal(t, "deliveries", fmt.Sprint(bodies(t, got, 6)), "[delayed delayed ours ours waiting waiting]")

				must(t, r.mq.EnsureGroup(t.Context(), mq.DeadLetterTopic(topic, "billing"), "readers"))

				must(t, r.mq.Shutdown(t.Context()))
				must(t, open(t, r.url).DeleteTopic(t.Context(), topic))
				info, err := stream.Info(t.Context())
				must(t, err)
				equal(t, "the stream", fmt.Sprint(info.Config), before)
				equal(t, "the other subject", string(r.first(info.Config.Name, r.name+".paid").Data), "other")
			})
		}
	}
}

func TestAnExistingStreamAndConsumerAreATopicAndAGroup(t *testing.T) {
	r := newRig(t)
	stream := r.plainStream(jetstream.StreamConfig{Name: r.name, Subjects: []string{r.name + "-events.>"}})
	_, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "Worker:1", AckWait: 2 * time.Second, MaxRequestBatch: 2})
	must(t, err)
	_, err = stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "hasty", AckPolicy: jetstream.AckNonePolicy})
	must(t, err)
	for i := range 5 {
		r.publishPlain(fmt.Sprint(r.name, "-events.", i), fmt.Sprint(i), nil)
	}
	c := open(t, r.url+"?groups=worker:Worker:1&topics=some:"+r.name+"-events.*")
	peeked, err := c.Peek(t.Context(), r.name, "worker", 10)
	must(t, err)
	equal(t, "peeked", len(peeked), 5)

	got := subscribe(t, c, r.name, "worker", func(d *mq.Delivery) error {
		equal(t, "subject", d.Headers["Nats-Subject"], r.name+"-events."+string(d.Body))
		return failFirst(d)
	})
	equal(t, "deliveries", fmt.Sprint(bodies(t, got, 10)), "[0 0 1 1 2 2 3 3 4 4]")
	groups, err := c.Stats(t.Context(), r.name)
	must(t, err)
	equal(t, "groups", fmt.Sprint(len(groups), groups[1].Group), "2worker")

	byWildcard := subscribe(t, c, "some", "audit", nil)
	r.publishPlain(r.name+"-events.5", "5", nil)
	equal(t, "a new group's first", string(next(t, byWildcard).Body), "5")

	_, err = c.Publish(t.Context(), r.name, mq.Message{})
	wantError(t, err, mq.ErrInvalid)
	wantError(t, c.EnsureGroup(t.Context(), r.name, "hasty"), mq.ErrUnsupported)
}

// Two subjects of one stream would otherwise share the consumer of a group's name.
func TestAGroupOnTwoSubjectsOfOneStreamIsTwoGroups(t *testing.T) {
	r := newRig(t)
	stream := r.plainStream(jetstream.StreamConfig{Name: "ORDERS" + r.name, Subjects: []string{r.name + ".*"}})
	_, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "billing"}) // it reads both, so it is neither
	must(t, err)
	topics := []string{r.name + ".new", r.name + ".paid"}
	var got []<-chan mq.Message
	for _, topic := range topics {
		got = append(got, subscribe(t, r.mq, topic, "billing", nil))
	}
	for i, topic := range topics {
		r.publishPlain(topic, topic, nil)
		equal(t, "body", string(next(t, got[i]).Body), topic)
		all, err := r.mq.Stats(t.Context(), topic)
		must(t, err)
		equal(t, "groups", fmt.Sprint(len(all), all[0].Group, all[0].Members), "1billing1")
	}
}

func TestAConsumerThatWouldMissRetriesIsNotJoined(t *testing.T) {
	r := newRig(t)
	publish(t, r.mq, r.name, mq.Message{})
	_, err := r.js.CreateConsumer(t.Context(), r.name, jetstream.ConsumerConfig{Durable: "billing", FilterSubject: r.name})
	must(t, err)
	wantError(t, r.mq.EnsureGroup(t.Context(), r.name, "billing"), mq.ErrUnsupported)
}

func TestTopicsThatAreNoSubjectsWork(t *testing.T) {
	r := newRig(t)
	for _, topic := range []string{"." + r.name, r.name + ".", r.name + "..a"} {
		got := subscribe(t, r.mq, topic, ".", failFirst)
		publish(t, r.mq, topic, mq.Message{Body: []byte(topic)})
		equal(t, "deliveries", fmt.Sprint(bodies(t, got, 2)), fmt.Sprint([]string{topic, topic}))
		topics, err := r.mq.Topics(t.Context())
		must(t, err)
		equal(t, "listed", slices.Contains(topics, topic), true)
	}
}

func TestWhatAnOperatorDeletesIsMadeAgain(t *testing.T) {
	r := newRig(t)
	got := subscribe(t, r.mq, r.name, "billing", nil)
	publish(t, r.mq, r.name, mq.Message{Body: []byte("before")})
	next(t, got)
	must(t, r.js.DeleteStream(t.Context(), r.name))
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	_, err := r.mq.Publish(ctx, r.name, mq.Message{Body: []byte("after")})
	must(t, err)
	equal(t, "body", string(next(t, got).Body), "after")
}
