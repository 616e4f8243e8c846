package mqotel_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mem"
	"github.com/mq/mq/mqotel"
)

func spanTo(seen chan<- trace.SpanContext) mq.HandlerFunc {
	return func(ctx context.Context, _ *mq.Delivery) error {
		seen <- trace.SpanContextFromContext(ctx)
		return nil
	}
}

func TestSpansFollowTheConventions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, memURL())
		r.publish(t.Context(), "jobs", mq.Message{ID: "m", Body: []byte("abc")})
		r.subscribe("jobs", func(context.Context, *mq.Delivery) error { return mq.Permanent(errors.New("bad \xff")) })
		synctest.Wait()

		spans := r.spans.Ended()
		if len(spans) != 2 {
			t.Fatalf("%d spans", len(spans))
		}
		send, process := spans[0], spans[1]
		both := []string{"messaging.system.name=mem", "messaging.destination.name=jobs", "messaging.message.id=m", "messaging.message.body.size=3"}
		if send.SpanKind() != trace.SpanKindProducer || send.Status().Code != codes.Unset ||
			!hasAll(send.Attributes(), append(both, "messaging.operation.name=send", "messaging.operation.type=send")) {
			t.Errorf("send: %v, %v, %v", send.SpanKind(), send.Status(), send.Attributes())
		}
		if process.SpanKind() != trace.SpanKindConsumer || process.Status().Description != "bad \uFFFD" ||
			!hasAll(process.Attributes(), append(both, "messaging.operation.type=process", "messaging.consumer.group.name=workers", "mq.attempt=1", "error.type=_OTHER")) {
			t.Errorf("process: %v, %v, %v", process.SpanKind(), process.Status(), process.Attributes())
		}
		if links := process.Links(); len(links) != 1 || links[0].SpanContext.SpanID() != send.SpanContext().SpanID() {
			t.Errorf("links: %v", links)
		}
	})
}

func TestRepublishedDelivery(t *testing.T) {
	r, seen := newRig(t, memURL()), make(chan trace.SpanContext, 1)
	r.subscribe("second", spanTo(seen))
	r.subscribe("first", func(ctx context.Context, d *mq.Delivery) error {
		if d.Tag == "detached" {
			ctx = context.Background()
		}
		_, err := r.Publish(ctx, "second", d.Message)
		return err
	})
	r.publish(r.root("root"), "first", mq.Message{})
	r.expect(seen, "root", "send first", "process first", "send second", "process second")
	r.publish(r.root("root"), "first", mq.Message{Tag: "detached"})
	r.expect(seen, "root", "send first", "send second", "process second")

	// A relay that is not instrumented passes on the mark of the outbox.
	msg := mq.Message{}
	done, err := mqotel.Outbox(r.options...)(r.root("root"), "first", &msg)
	r.ok(err)
	done(nil)
	url := strings.TrimSuffix(strings.TrimPrefix(r.String(), "mq.Client("), ")")
	plain, err := mq.Open(t.Context(), url)
	r.ok(err)
	defer func() { r.ok(plain.Close()) }()
	_, err = plain.Publish(t.Context(), "first", msg)
	r.ok(err)
	r.expect(seen, "root", "create first", "process first", "send second", "process second")
}

func TestEachMessageOfABatchHasItsTrace(t *testing.T) {
	r, seen := newRig(t, memURL()), make(chan trace.SpanContext, 2)
	_, err := r.SubscribeBatch(t.Context(), "jobs", "workers", func(_ context.Context, batch *mq.Batch) error {
		for _, d := range batch.Deliveries {
			seen <- trace.SpanContextFromContext(batch.Context(d))
		}
		return nil
	}, mq.WithBatchSize(2), mq.WithBatchWait(time.Minute))
	r.ok(err)
	r.publish(r.root("a"), "jobs", mq.Message{})
	r.publish(r.root("b"), "jobs", mq.Message{})
	r.expect(seen, "a", "send jobs", "process jobs")
	r.expect(seen, "b", "send jobs", "process jobs")
}

func TestTracingNeverCostsAMessage(t *testing.T) {
	r, seen := newRig(t, memURL()), make(chan trace.SpanContext, 1)
	r.subscribe("jobs", spanTo(seen))
	r.publish(r.root("root"), "jobs", mq.Message{Headers: map[string]string{"h": strings.Repeat("x", mq.MaxHeadersSize-1)}})
	r.expect(seen, "process jobs")
	r.publish(r.root("root"), "jobs", mq.Message{Headers: map[string]string{"traceparent": "rubbish"}})
	r.expect(seen, "root", "send jobs", "process jobs")
}

func TestEmptyPropagatorAddsNoHeaders(t *testing.T) {
	r, msg := newRig(t, memURL()), mq.Message{}
	_, err := mqotel.Outbox(append(r.options, mqotel.WithPropagator(propagation.NewCompositeTextMapPropagator()))...)(r.root("root"), "jobs", &msg)
	if err != nil || len(msg.Headers) > 0 {
		t.Errorf("got %v, %v", msg.Headers, err)
	}
}

func TestMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, memURL())
		check := func(count float64, name string, labels ...string) {
			t.Helper()
			if got := r.total(name, labels...).count; got != count {
				t.Errorf("%s %v is %v, want %v", name, labels, got, count)
			}
		}
		for _, id := range []string{"fails", "panics", "slow", "snoozes"} {
			r.publish(t.Context(), "jobs", mq.Message{ID: id})
		}
		r.publish(t.Context(), "jobs", mq.Message{ID: "delayed", Delay: time.Second})
		_, _ = r.Publish(t.Context(), "jobs", mq.Message{Key: strings.Repeat("k", 256)})
		time.Sleep(4 * time.Second)

		r.subscribe("jobs", func(_ context.Context, d *mq.Delivery) error {
			switch d.ID {
			case "fails":
				return d.Requeue(time.Second)
			case "panics":
				panic("boom")
			case "slow":
				time.Sleep(3 * time.Second)
			case "snoozes":
				return mq.Snooze(24 * time.Hour)
			}
			return nil
		}, mq.WithMaxAttempts(2), mq.WithHandlerTimeout(2*time.Second))
		synctest.Wait()
		check(1, "mq.in_flight")
		time.Sleep(time.Hour)

		check(6, "messaging.client.sent.messages", "messaging.destination.name=jobs")
		check(6, "messaging.client.operation.duration")
		check(1, "messaging.client.operation.duration", "error.type=too_large")
		check(0, "mq.unconfirmed")
		check(0, "mq.in_flight")
		check(8, "messaging.client.consumed.messages", "messaging.consumer.group.name=workers")
		check(8, "messaging.process.duration")
		for _, kind := range []string{"_OTHER", "panic", "timeout"} {
			check(2, "messaging.process.duration", "error.type="+kind)
		}
		check(3, "mq.retries")
		check(3, "mq.dead_letters")
		if late := r.total("mq.delay.lateness"); late.count != 4 || late.sum != 3 {
			t.Errorf("%v messages were late by %v s in all, want 4 by 3 s", late.count, late.sum)
		}
	})
}

func TestSeriesAreBounded(t *testing.T) {
	const sent = "messaging.client.sent.messages"
	r := newRig(t, memURL())
	_, _ = r.Publish(t.Context(), "not \xff a name", mq.Message{})
	for i := range 700 {
		r.publish(t.Context(), fmt.Sprint("topic", i), mq.Message{})
	}
	if series, rest := len(r.points(sent)), r.total(sent, "messaging.destination.name=_OTHER").count; series != 502 || rest != 201 {
		t.Errorf("%d series, with %v messages under _OTHER", series, rest)
	}
}

// inboxes passes on the Inbox of each receiver that a driver makes.
type inboxes struct {
	driver.Driver
	driver.Conn
	made chan driver.Inbox
}

func (d inboxes) Open(ctx context.Context, cfg driver.Config) (_ driver.Conn, err error) {
	d.Conn, err = d.Driver.Open(ctx, cfg)
	return d, err
}

func (d inboxes) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	d.made <- inbox
	return d.Conn.Receive(ctx, intake, inbox)
}

func TestDegradedSubscriptionsAreCounted(t *testing.T) {
	d, scheme := inboxes{Driver: mem.Driver, made: make(chan driver.Inbox, 1)}, "m"+mq.NewID()
	driver.Register(scheme, d)
	r := newRig(t, scheme+"://"+mq.NewID())
	r.subscribe("orders", func(context.Context, *mq.Delivery) error { return nil })
	inbox := <-d.made
	for _, step := range []struct {
		cause error
		want  float64
	}{{errors.New("b1 is down"), 1}, {errors.New("b2 is too"), 1}, {nil, 0}} {
		inbox.Degraded(step.cause)
		eventually(t, "the count", func() bool { return r.total("mq.degraded", "messaging.destination.name=orders").count == step.want })
	}
}
