package mqotel

import (
	"context"
	"maps"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/mq/mq"
)

// headerStored tells a message from an outbox, whose trace is to go on, from a
// delivery that is published again, whose headers name a span that is long over.
// It waits in databases, so it must never change.
const headerStored = "mqotel-stored"

type tracer struct {
	trace.Tracer
	propagator propagation.TextMapPropagator
}

// startProducer starts a child of the current span. A message that comes from an
// outbox, or that is published outside any span, continues the trace that it carries.
func (t tracer) startProducer(ctx context.Context, name string, msg *mq.Message, attrs ...attribute.KeyValue) (context.Context, trace.Span) {
	_, stored := msg.Headers[headerStored]
	delete(msg.Headers, headerStored)

	var links []trace.Link
	carrying := t.extract(context.Background(), msg)
	if carried := trace.SpanContextFromContext(carrying); carried.IsValid() {
		other := carried
		if current := trace.SpanContextFromContext(ctx); stored || !current.IsValid() {
			ctx, other = carrying, current
		}
		if other.IsValid() {
			links = []trace.Link{{SpanContext: other}}
		}
		for _, field := range t.propagator.Fields() {
			delete(msg.Headers, field) // the new span may have no value to write over it
		}
	}
	ctx, span := t.Start(ctx, name, trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(attrs...), trace.WithLinks(links...))
	describe(span, msg)
	return ctx, span
}

// startConsumer starts a child of the span that sent d.
func (t tracer) startConsumer(ctx context.Context, d *mq.Delivery, attrs []attribute.KeyValue) (context.Context, trace.Span) {
	delete(d.Headers, headerStored) // left by a relay that is not instrumented
	ctx = t.extract(ctx, &d.Message)
	var links []trace.Link
	if sender := trace.SpanContextFromContext(ctx); sender.IsRemote() {
		links = []trace.Link{{SpanContext: sender}}
	}
	ctx, span := t.Start(ctx, "process "+d.Topic, trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(attrs...), trace.WithLinks(links...))
	describe(span, &d.Message)
	span.SetAttributes(attemptKey.Int(d.Attempts))
	return ctx, span
}

func (t tracer) extract(ctx context.Context, msg *mq.Message) context.Context {
	return t.propagator.Extract(ctx, propagation.MapCarrier(msg.Headers))
}

// inject writes the trace in msg's headers, unless that would take them past their
// limit: the message matters more.
func (t tracer) inject(ctx context.Context, msg *mq.Message, stored bool) {
	added := propagation.MapCarrier{}
	if t.propagator.Inject(ctx, added); len(added) == 0 {
		return
	}
	if stored {
		added[headerStored] = "1"
	}
	if sizeOf(msg.Headers)+sizeOf(added) > mq.MaxHeadersSize {
		trace.SpanFromContext(ctx).AddEvent("the headers have no room for the trace context")
		return
	}
	if msg.Headers == nil {
		msg.Headers = map[string]string{}
	}
	maps.Copy(msg.Headers, added)
}

func sizeOf(headers map[string]string) (size int) {
	for name, value := range headers {
		size += len(name) + len(value)
	}
	return size
}

// describe leaves out the key, the headers and the body, which may be personal data.
func describe(span trace.Span, msg *mq.Message) {
	if span.IsRecording() {
		span.SetAttributes(semconv.MessagingMessageID(printable(msg.ID)), semconv.MessagingMessageBodySize(len(msg.Body)))
	}
}

func end(span trace.Span, err error) {
	if err != nil && span.IsRecording() {
		span.SetAttributes(errorType(err))
		span.SetStatus(codes.Error, printable(err.Error()))
	}
	span.End()
}

// printable keeps one bad string from failing the export of a whole batch of spans.
func printable(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }
