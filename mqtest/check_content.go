package mqtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

func (t *trial) expectSame(got, want mq.Message, when string) {
	t.Helper()
	differs := func(field string, got, want any) {
		t.Helper()
		t.Errorf("%s: %s changed to %.200q, from %.200q", when, field, got, want)
	}
	if got.ID != want.ID {
		differs("ID", got.ID, want.ID)
	}
	if got.Key != want.Key {
		differs("Key", got.Key, want.Key)
	}
	if got.Tag != want.Tag {
		differs("Tag", got.Tag, want.Tag)
	}
	if !maps.Equal(got.Headers, want.Headers) {
		differs("Headers", got.Headers, want.Headers)
	}
	if !bytes.Equal(got.Body, want.Body) {
		differs("Body", got.Body, want.Body)
	}
	if got.Delay != 0 || !got.DeliverAt.IsZero() {
		t.Errorf("%s: the message still has Delay %v and DeliverAt %v", when, got.Delay, got.DeliverAt)
	}
}

// noise returns n bytes that do not compress, the same ones each time.
func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

// awkwardMessages hold what some broker or client library treats specially.
func awkwardMessages() []mq.Message {
	const controls = "\x00\x01\x02\t\r\n\x7f"
	brokersOwn := map[string]string{}
	for name := range strings.FieldsSeq(`CC BCC x-death x-delivery-count x-first-death-queue x-delay x-match
		DELAY KEYS TAGS UNIQ_KEY TRAN_MSG PGROUP TIMER_DELAY_MS TIMER_DELIVER_MS REAL_TOPIC WAIT MIN_OFFSET`) {
		brokersOwn[name] = "3"
	}
	many := map[string]string{}
	for i := range 500 {
		many[fmt.Sprint("h", i)] = fmt.Sprint(i)
	}
	return []mq.Message{
		{ID: "nil body"},
		{ID: "empty body", Body: []byte{}},
		{ID: "zero byte", Body: []byte{0}},
		{ID: "binary", Body: noise(70_000)},
		{ID: "empty value", Headers: map[string]string{"empty": "", "blank": " "}},
		{ID: "letter case", Headers: map[string]string{"name": "lower", "Name": "title", "NAME": "upper"}},
		{ID: "订单-é-🙂", Key: "клиент", Tag: "付款", Headers: map[string]string{"名前": "値\u2028\ufeff"}, Body: []byte("ñ")},
		{ID: " spaces ", Key: " two words ", Tag: " a || b ", Headers: map[string]string{" k ": " v "}},
		{ID: "wildcards", Key: "#.*", Tag: "*", Headers: map[string]string{"a=b&c": `%41%zz\x01"`}},
		{ID: controls, Key: controls, Tag: controls, Headers: map[string]string{controls: controls}},
		{ID: "the brokers' own names", Headers: brokersOwn},
		{ID: "many headers", Headers: many},
	}
}

// failThenReject takes a message through a retry to the dead letters.
func failThenReject(_ context.Context, d *mq.Delivery) error {
	if d.Attempts == 1 {
		return errDeclined
	}
	return mq.Permanent(errDeclined)
}

func arrivesByteForByte(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, failThenReject, retryAfter(50*time.Millisecond))
	dead := c.consumeDead(g)

	msgs := awkwardMessages()
	before := time.Now().Truncate(time.Millisecond)
	c.publish(g.topic, msgs...)
	after := time.Now().Add(time.Millisecond)

	for _, msg := range msgs {
		for _, a := range g.expectAttempts(msg.ID, 1, 2) {
			t.expectSame(a.Message, msg, fmt.Sprintf("%q at attempt %d", msg.ID, a.attempts))
			if a.topic != g.topic || a.group != g.name || a.deadLetter != nil {
				t.Errorf("%q came from topic %q, group %q, with DeadLetter %v", a.ID, a.topic, a.group, a.deadLetter)
			}
			if a.timestamp.Before(before) || a.timestamp.After(after) {
				t.Errorf("%q has Timestamp %v, want %v to %v", a.ID, a.timestamp, before, after)
			}
		}
		dead.await(msg.ID)
		t.expectSame(dead.of(msg.ID)[0].Message, msg, fmt.Sprintf("%q as a dead letter", msg.ID))
	}
}

func idsNeverDeduplicate(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	same := message("same")
	c.publish(g.topic, same, same)
	c.publish(g.topic, same)

	generated := c.publish(g.topic, make([]mq.Message, 100)...)
	if distinct := tally(generated); len(distinct) != 100 || distinct[""] > 0 {
		t.Errorf("generated IDs are not all distinct: %s", some(generated))
	}
	g.expect(append(generated, "same", "same", "same")...)
}

func deliveryCanBePublishedAgain(t *trial) {
	c := t.open()
	onward := c.consume(uniqueName(), billing, nil)
	first := c.consume(uniqueName(), billing, func(ctx context.Context, d *mq.Delivery) error {
		if d.Attempts == 1 {
			return errDeclined
		}
		_, err := c.Publish(ctx, onward.topic, d.Message)
		return err
	}, retryAfter(time.Millisecond))

	msg := mq.Message{ID: "order", Key: "k", Tag: "t", Headers: map[string]string{"h": "v"}, Delay: time.Millisecond}
	c.publish(first.topic, msg)
	t.expectSame(onward.expectAttempts("order", 1)[0].Message, msg, "published again")
}

func badMessageFailsAlone(t *trial) {
	c := t.open()
	g := c.consume(uniqueName(), billing, nil)
	long, maxSize := strings.Repeat("x", mq.MaxFieldSize+1), c.Capabilities().MaxMessageSize
	cases := []struct {
		what  string
		msg   mq.Message
		want  error
		limit int
	}{
		{"long ID", mq.Message{ID: long}, mq.ErrTooLarge, mq.MaxFieldSize},
		{"long key", mq.Message{Key: long}, mq.ErrTooLarge, mq.MaxFieldSize},
		{"long tag", mq.Message{Tag: long}, mq.ErrTooLarge, mq.MaxFieldSize},
		{"long header name", mq.Message{Headers: map[string]string{long: "v"}}, mq.ErrTooLarge, mq.MaxFieldSize},
		{"200 KiB header", mq.Message{Headers: map[string]string{"h": strings.Repeat("x", 200<<10)}}, mq.ErrTooLarge, mq.MaxHeadersSize},
		{"oversized body", mq.Message{Body: make([]byte, maxSize+1)}, mq.ErrTooLarge, maxSize},
		{"reserved header", mq.Message{Headers: map[string]string{"mq-attempts": "9"}}, mq.ErrInvalid, 0},
		{"two delays", mq.Message{Delay: time.Second, DeliverAt: time.Now()}, mq.ErrInvalid, 0},
	}

	var batch []mq.Message
	var healthy []string
	for _, bad := range cases {
		batch = append(batch, bad.msg, mq.Message{ID: "after " + bad.what})
		healthy = append(healthy, "after "+bad.what)
	}
	results := c.publishMixed(g.topic, batch)
	for i, bad := range cases {
		for _, err := range []error{results[2*i], c.publishing(g.topic, bad.msg)(t.ctx)} {
			t.wantError(err, bad.want, bad.what)
			if bad.limit > 0 && !strings.Contains(fmt.Sprint(err), fmt.Sprint(bad.limit)) {
				t.Errorf("%s: error %q does not name the limit, %d", bad.what, err, bad.limit)
			}
		}
		t.wantError(results[2*i+1], nil, "the message after "+bad.what)
	}
	g.expect(healthy...)
}

// Every field is at its limit, in bytes that a broker may have to escape, and so
// are the names and the error that a dead letter carries.
func largestMessageCanBeRetried(t *trial) {
	c := t.open()
	pad := func(name string) string { return name + strings.Repeat("n", driver.MaxNameLength-len(name)) }
	g := c.consume(pad(uniqueName()), pad(billing), func(context.Context, *mq.Delivery) error {
		return errors.New(strings.Repeat("\x01é", 1<<16))
	}, mq.WithMaxAttempts(2), retryAfter(50*time.Millisecond))
	dead := c.consumeDead(g)

	field := strings.Repeat("\x01", mq.MaxFieldSize)
	headers := map[string]string{field: strings.Repeat("\x02", mq.MaxHeadersSize-mq.MaxFieldSize)}
	msg := mq.Message{ID: field, Key: field, Tag: field, Headers: headers}
	msg.Body = noise(c.Capabilities().MaxMessageSize - 3*mq.MaxFieldSize - mq.MaxHeadersSize - driver.HeaderOverhead)
	c.publish(g.topic, msg)

	g.expectAttempts(msg.ID, 1, 2)
	t.expectSame(dead.awaitTotal(1)[0].Message, msg, "as a dead letter")
}
