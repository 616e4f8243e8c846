package rabbit_test

import (
	"errors"
	"maps"
	"strconv"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

func TestHeadersOfEveryTypeSurviveARetry(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	attempts := subscribe(t, open(t, url), topic, "g", failOnce)
	dialStock(t, url).send(topic, amqp.Publishing{
		ContentType: "text/plain", CorrelationId: "c", Type: "created", Priority: 3, UserId: "mq", Expiration: "600000",
		Headers: amqp.Table{
			"bool": true, "byte": byte(200), "int8": int8(-8), "int16": int16(-16), "int32": int32(-32), "int64": int64(-1 << 40),
			"uint16": uint16(65535), "uint32": uint32(1 << 31), "float32": float32(0.1), "float64": 1e9, "void": nil,
			"decimal": amqp.Decimal{Scale: 2, Value: 1205}, "time": time.Unix(1_700_000_000, 0),
			"bytes": []byte("text"), "binary": []byte{0xff, 0}, "bad\xffname": "\xfe",
			"array": []any{1, "two", nil}, "table": amqp.Table{"a": amqp.Table{"b": false}}, "CC": []any{"elsewhere"},
			"mq-attempts": "many", "mq-due": []any{}, "mq-headers": 1,
		},
	})
	want := map[string]string{
		"content-type": "text/plain", "correlation-id": "c", "priority": "3",
		"bool": "true", "byte": "200", "int8": "-8", "int16": "-16", "int32": "-32", "int64": "-1099511627776",
		"uint16": "65535", "uint32": "2147483648", "float32": "0.1", "float64": "1000000000", "void": "",
		"decimal": "12.05", "time": "2023-11-14T22:13:20Z", "bytes": "text", "binary": "/wA=", "bad?name": "/g==",
		"array": `[1,"two",null]`, "table": `{"a":{"b":false}}`, "CC": `["elsewhere"]`,
	}
	for attempt := 1; attempt <= 2; attempt++ {
		if d := next(t, attempts); d.Attempts != attempt || d.Tag != "created" || !maps.Equal(d.Headers, want) {
			t.Errorf("attempt %d has tag %q and\n%q, want attempt %d with\n%q", d.Attempts, d.Tag, d.Headers, attempt, want)
		}
	}
}

// amqp091-go drops its connection over each of these, every time that it is delivered.
func TestHeadersPastTheLibrarysLimitsReachTheHandler(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c, operator := open(t, url), dialStock(t, url)
	attempts := subscribe(t, c, topic, "g", failOnce)
	deep, many := amqp.Table{}, amqp.Table{}
	for range 100 {
		deep = amqp.Table{"in": deep}
	}
	for i := range 8200 {
		many[strconv.Itoa(i)] = nil
	}
	for id, headers := range map[string]amqp.Table{"deep": deep, "long": {"list": make([]any, 9000)}} {
		operator.send(topic, amqp.Publishing{MessageId: id, Headers: headers})
		expectIDs(t, attempts, id, id)
	}

	topic = uniqueName()
	must(t, c.EnsureGroup(t.Context(), topic, "g"))
	operator.send(topic, amqp.Publishing{MessageId: "full", Headers: amqp.Table{"h": strings.Repeat("x", 128<<10-45)}})
	_, r, in := receive(t, url, driver.Intake{Address: driver.Address{Topic: topic, Group: "g"}, Window: 1})
	in.take(1)
	must(t, r.Close(t.Context())) // the broker adds its count to a frame that was full
	attempts = subscribe(t, c, topic, "g", nil)
	expectIDs(t, attempts, "full")
	operator.send(topic, amqp.Publishing{MessageId: "many", Headers: many})
	expectIDs(t, attempts, "many")
}

func TestTheBrokersHeaderNamesAreTheUsersToo(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c := open(t, url)
	attempts := subscribe(t, c, topic, "g", failOnce)
	want := map[string]string{
		"CC": "a", "BCC": "b", "x-death": "c", "x-delivery-count": "500", "x-first-death-queue": "d", "x-last-death-reason": "",
		"reply-to": "amq.rabbitmq.reply-to", "content-type": "", "app-id": strings.Repeat("a", 300), "x-request-id": "e",
	}
	publish(t, c, topic, mq.Message{Headers: want, Delay: 1100 * time.Millisecond})
	for range 2 {
		if d := next(t, attempts); !maps.Equal(d.Headers, want) {
			t.Errorf("attempt %d has %q, want %q", d.Attempts, d.Headers, want)
		}
	}
}

func TestNewerFormatStaysAsItIs(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c, operator := open(t, url), dialStock(t, url)
	publish(t, c, topic, mq.Message{ID: "old"})
	operator.send(topic, amqp.Publishing{MessageId: "new", Headers: amqp.Table{"mq-version": 2, "mq-due": 1.5}})
	publish(t, c, topic, mq.Message{ID: "old"})
	attempts := subscribe(t, c, topic, "g", nil)
	expectIDs(t, attempts, "old", "old")
	must(t, c.Close())
	if d := operator.take(topic + ":g"); d.MessageId != "new" || d.Headers["mq-due"] != 1.5 || len(attempts) > 0 {
		t.Errorf("the queue holds %+v, and the handler ran %d times too many", d, len(attempts))
	}
}

func TestExactlyTheRejectedMessagesFail(t *testing.T) {
	url, topic := sharedURL(t), uniqueName()
	c, operator := open(t, url), dialStock(t, url)
	const room = 100
	operator.declare(topic+":g", amqp.Table{"x-queue-type": "classic", "x-max-length-bytes": room * 3, "x-overflow": "reject-publish"})
	must(t, c.EnsureGroup(t.Context(), topic, "g"))

	batch := make([]mq.Message, 2*room)
	for i := range batch { // the odd ones can never fit
		batch[i] = mq.Message{ID: "same", Body: []byte(strconv.Itoa(100+i) + strings.Repeat(".", i%2*room*3))}
	}
	_, err := c.PublishBatch(t.Context(), topic, batch)
	failures, ok := errors.AsType[*mq.BatchError](err)
	if !ok {
		t.Fatalf("got %v, want a BatchError", err)
	}
	for i, err := range failures.Errs {
		if i%2 == 1 {
			expectError(t, err, mq.ErrRejected, "full")
		} else if body := operator.take(topic + ":g").Body; err != nil || string(body) != string(batch[i].Body) {
			t.Fatalf("message %d: %v, and the queue has %q", i, err, body)
		}
	}
}
