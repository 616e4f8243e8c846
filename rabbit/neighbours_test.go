package rabbit_test

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// python runs a command of testdata/python/peer.py.
func python[Answer any](t *testing.T, url, command, queue string) (answer Answer) {
	t.Helper()
	interpreter := testbroker.Python(t, "testdata/python/requirements.txt")
	ctx, cancel := context.WithTimeout(t.Context(), waitLimit)
	defer cancel()
	peer := exec.CommandContext(ctx, interpreter, "testdata/python/peer.py", command, queue)
	peer.Env, peer.Stderr = append(os.Environ(), "AMQP_URL="+url+"%2F", "C_FORCE_ROOT=1"), t.Output()
	output, err := peer.Output()
	must(t, err)
	must(t, json.Unmarshal(output, &answer))
	return answer
}

// answerOnce answers one delivery and leaves, so that whatever copy that makes is left to others.
func answerOnce(t *testing.T, c *mq.Client, topic string, answer error) {
	t.Helper()
	seen := make(chan *mq.Delivery, 1)
	sub, err := c.Subscribe(t.Context(), topic, "g", mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		seen <- d
		<-mq.Draining(ctx)
		return answer
	}))
	must(t, err)
	next(t, seen)
	must(t, sub.Shutdown(t.Context()))
}

func redrive(t *testing.T, c *mq.Client, topic string, opts ...mq.RedriveOption) {
	t.Helper()
	if n, err := c.Redrive(t.Context(), topic, "g", opts...); n != 1 || err != nil {
		t.Fatalf("Redrive returned %d and %v", n, err)
	}
}

func TestCeleryRunsATaskThatWeFailed(t *testing.T) {
	url, queue := sharedURL(t), uniqueName()
	type result struct {
		ID            string
		Sum, Priority int
	}
	want := result{python[string](t, url, "send-task", queue), 5, 9}
	c := open(t, url, mq.WithParam("queues", queue))
	answerOnce(t, c, queue, mq.Permanent(errDeclined))
	redrive(t, c, queue)
	answerOnce(t, c, queue, mq.RetryAfter(100*time.Millisecond, errDeclined))
	if got := python[result](t, url, "run-task", queue); got != want {
		t.Errorf("the worker saw %+v, want %+v", got, want)
	}
}

func TestPikaGetsItsReplies(t *testing.T) {
	url, queue := sharedURL(t), uniqueName()
	operator := dialStock(t, url)
	operator.declare(queue, nil)
	_, err := open(t, url, mq.WithParam("queues", queue)).Respond(t.Context(), queue, "g", func(_ context.Context, d *mq.Delivery) (mq.Message, error) {
		switch {
		case d.Attempts == 1:
			return mq.Message{}, mq.RetryAfter(0, errDeclined)
		case string(d.Body) == "fail":
			return mq.Message{}, errDeclined
		}
		return mq.Message{Body: []byte(strings.ToUpper(string(d.Body)))}, nil
	})
	must(t, err)
	operator.sendKeyed("", queue, amqp.Publishing{ReplyTo: "gone." + queue})
	want := []string{"direct: HELLO", "direct: card declined", "named: HELLO", "named: card declined"}
	if got := python[[]string](t, url, "call", queue); !slices.Equal(got, want) {
		t.Errorf("pika got %q, want %q", got, want)
	}

	operator.declare(queue+".replies", nil)
	operator.sendKeyed("", queue, amqp.Publishing{ReplyTo: queue + ".replies", CorrelationId: "\xff\x00"})
	if id := operator.take(queue + ".replies").CorrelationId; id != "\xff\x00" {
		t.Errorf("the reply has the correlation ID %q", id)
	}
}

func TestCopiesKeepTheSendersProperties(t *testing.T) {
	url, queue := sharedURL(t), uniqueName()
	c, operator := open(t, url, mq.WithParam("queues", queue), mq.WithParam("content_type", "ours")), dialStock(t, url)
	operator.declare(queue, nil)
	sent := amqp.Publishing{
		MessageId: "id\xff", Type: "created", ContentEncoding: "gzip", CorrelationId: "\xfe", AppId: "shop", UserId: testbroker.User,
		Priority: 9, Expiration: "600000", Timestamp: time.Unix(1_700_000_000_123, 0), Body: []byte("body"),
		Headers: amqp.Table{
			"void": nil, "bool": true, "int16": int16(-16), "float32": float32(0.1), "decimal": amqp.Decimal{Scale: 2, Value: 1205},
			"time": time.Unix(1_700_000_000, 0), "bytes": []byte("text"), "bad\xffname": "\xfe", "app-id": int32(1), "reply-to": "a header",
			"array": []any{int32(1), "two", nil}, "table": amqp.Table{"a": amqp.Table{"b": false}}, "edited": int32(1),
		},
	}
	expect := func(step, queue, expiration string) {
		t.Helper()
		peeker := dialStock(t, url)
		d := peeker.get(queue, false)
		must(t, d.Nack(false, true))
		got, want := amqp.Publishing{
			MessageId: d.MessageId, Type: d.Type, ContentType: d.ContentType, ContentEncoding: d.ContentEncoding, CorrelationId: d.CorrelationId,
			ReplyTo: d.ReplyTo, AppId: d.AppId, UserId: d.UserId, Priority: d.Priority, Expiration: d.Expiration, Timestamp: d.Timestamp,
			Body: d.Body, Headers: amqp.Table{},
		}, sent
		for name, value := range d.Headers {
			if !strings.HasPrefix(name, "mq-") && !strings.HasPrefix(name, "x-") {
				got.Headers[name] = value
			}
		}
		if want.Expiration = expiration; !reflect.DeepEqual(got, want) {
			t.Fatalf("after %s it is\n%#v, want\n%#v", step, got, want)
		}
	}
	operator.sendKeyed("", queue, sent)
	answerOnce(t, c, queue, mq.RetryAfter(0, errDeclined))
	expect("a retry", queue, sent.Expiration)
	answerOnce(t, c, queue, mq.RetryAfter(1100*time.Millisecond, errDeclined))
	expect("a delay", queue, "") // the broker takes it off what has expired from a rung
	answerOnce(t, c, queue, mq.Permanent(errDeclined))
	expect("dead-lettering", mq.DeadLetterTopic(queue, "g")+":readers", "")
	redrive(t, c, queue, mq.RedriveEdit(func(m *mq.Message) error { m.Headers["edited"] = "yes"; return nil }))
	sent.Headers["edited"] = "yes"
	expect("a redrive", queue, sent.Expiration)
}

func TestRoutingKeysOfAnySpelling(t *testing.T) {
	url, name := sharedURL(t), uniqueName()
	operator := dialStock(t, url)
	must(t, operator.ExchangeDeclare(name, amqp.ExchangeDirect, true, false, false, false, nil))
	operator.declare(name, nil)
	attempts := subscribe(t, open(t, url, mq.WithParam("queues", name)), name, "g", failOnce)
	c := open(t, url+"?exchange="+name+`&topics=paid:order:paid,list:"a, b",none:""`)
	for topic, key := range map[string]string{"paid": "order:paid", "list": "a, b", "none": ""} {
		must(t, operator.QueueBind(name, key, name, false, nil))
		group := subscribe(t, c, topic, "g", nil)
		publish(t, c, topic, mq.Message{}, mq.Message{Delay: 100 * time.Millisecond})
		for _, from := range []<-chan *mq.Delivery{attempts, attempts, attempts, attempts, group, group} {
			if got, has := next(t, from).Headers["routing-key"]; got != key || !has {
				t.Errorf("the handler saw the key %q (%v), want %q", got, has, key)
			}
		}
	}
}

func TestAliasReachesAnExchangeOfAnyName(t *testing.T) {
	url, name := sharedURL(t), uniqueName()+" "+strings.Repeat("é", 70)
	must(t, dialStock(t, url).ExchangeDeclare(name, amqp.ExchangeFanout, true, false, false, false, nil))
	c := open(t, url, mq.WithParam("topics", "events:"+name))
	attempts := subscribe(t, c, "events", "g", failOnce)
	publish(t, c, "events", mq.Message{ID: "aliased", Delay: 100 * time.Millisecond})
	expectIDs(t, attempts, "aliased", "aliased")
	expectRefusal(t, url+"?groups=g:Billing%20Team", mq.ErrInvalid, "queues=TOPIC:NAME")
}

func TestQueuesThatWouldLoseMessagesAreRefused(t *testing.T) {
	url, name := sharedURL(t), uniqueName()
	operator, stream := dialStock(t, url), amqp.Table{"x-queue-type": "stream"}
	operator.declare(name+".stream", stream)
	operator.declare(name+":g", stream)
	defer operator.delete(name+".stream", name+":g")
	_, err := operator.QueueDeclare(name+".auto-delete", true, true, false, false, nil)
	must(t, err)
	_, err = operator.QueueDeclare(name+".exclusive", false, false, true, false, nil)
	must(t, err)
	for _, kind := range []string{"stream", "auto-delete", "exclusive"} {
		c := open(t, url, mq.WithParam("queues", "jobs:"+name+"."+kind))
		_, err := c.Subscribe(t.Context(), "jobs", "g", mq.HandlerFunc(nop))
		expectError(t, err, mq.ErrUnsupported, "is ")
		expectError(t, c.EnsureGroup(t.Context(), "jobs", "g"), mq.ErrUnsupported, kind)
		if kind != "exclusive" && operator.ready(name+"."+kind) != 0 {
			t.Errorf("the %s queue has gone", kind)
		}
	}
	_, err = open(t, url).Subscribe(t.Context(), name, "g", mq.HandlerFunc(nop))
	expectError(t, err, mq.ErrUnsupported, "is a stream")
}

func TestTheirDeadLetterExchange(t *testing.T) {
	url, name := sharedURL(t), uniqueName()
	operator := dialStock(t, url)
	for _, suffix := range []string{"", ".dead"} {
		must(t, operator.ExchangeDeclare(name+suffix, amqp.ExchangeDirect, true, false, false, false, nil))
		operator.declare(name+suffix, nil)
		must(t, operator.QueueBind(name+suffix, "order.paid", name+suffix, false, nil))
	}
	for _, keys := range []string{name + ".dead", `""&dead_letter_routing_key=jobs:` + name + ".dead"} {
		c := open(t, url+"?queues=jobs:"+name+"&dead_letter_exchange=jobs:"+keys)
		subscribe(t, c, "jobs", "g", func(*mq.Delivery) error { return mq.RetryAfter(0, errDeclined) }, mq.WithMaxAttempts(2))
		operator.sendKeyed(name, "order.paid", amqp.Publishing{Headers: amqp.Table{"count": int32(1)}})
		if d := operator.take(name + ".dead"); d.Headers["count"] != int32(1) || d.Headers["mq-dead-error"] == nil {
			t.Errorf("their dead letter has the headers %v", d.Headers)
		}
		must(t, c.Close())
	}
}

func TestTheirPriorities(t *testing.T) {
	url, name := sharedURL(t), uniqueName()
	c, operator := open(t, url, mq.WithParam("queues", name)), dialStock(t, url)
	operator.declare(name, amqp.Table{"x-queue-type": "classic", "x-max-priority": 10})
	ranked := func(priority string, delay time.Duration) mq.Message {
		return mq.Message{ID: priority, Headers: map[string]string{"priority": priority}, Delay: delay}
	}
	publish(t, c, name, ranked("high", 0), ranked("2", 0), ranked("7", 0), ranked("9", 2*time.Second))
	until(t, "all are ready", func() bool { return operator.ready(name) == 4 })
	attempts := subscribe(t, c, name, "g", nil, mq.WithConcurrency(1))
	for _, want := range []string{"9", "7", "2", "high"} {
		if d := next(t, attempts); d.ID != want || d.Headers["priority"] != want {
			t.Errorf("got message %s with %v, want %s", d.ID, d.Headers, want)
		}
	}

	// On the rung of the others, it would keep them from expiring.
	publish(t, open(t, url, mq.WithParam("queues", name)), name, ranked("9", 11*24*time.Hour+time.Hour))
	if operator.ready("mq/delay1/11d-urgent") < 1 {
		t.Error("an urgent message waits among the others")
	}
}

func TestURLsOfRabbitMQsOwnClients(t *testing.T) {
	url := sharedURL(t)
	for _, query := range []string{
		"heartbeat=30&connection_timeout=30000&channel_max=100&frame_max=8192", "heartbeat=0&socket_timeout=30.5", "heartbeat=5s",
		"auth_mechanism=external&auth_mechanism=amqplain",
	} {
		roundTrip(t, open(t, url+"?"+query))
	}
	for query, remedy := range map[string]string{
		"verify=verify_none": "tls_ca", "connection_attempts=3": "WithWaitForBroker", "cacertfile=a&tls_ca=b": "set too", "frame_max=1": "8192",
	} {
		expectRefusal(t, url+"?"+query, mq.ErrInvalid, remedy)
	}
}
