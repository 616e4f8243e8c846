// Package mqotel gives an [mq.Client] OpenTelemetry traces and metrics, by the
// semantic conventions for messaging.
//
//	client, err := mq.Open(ctx, url, mqotel.Instrument())
//
// The trace context travels in a message's headers, so a trace survives whatever
// the message does: a delay, a retry, a dead letter and its redrive, a transaction,
// and with [Outbox] a wait in a database.
//
// [ObserveGroups] and [ObserveOutbox] report what waits, and alerts.yml has rules
// for Prometheus.
package mqotel

import (
	"context"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/origin"
)

const scope = "github.com/mq/mq/mqotel"

// Option configures [Instrument], [Outbox], [ObserveGroups] or [ObserveOutbox].
type Option func(*settings)

type settings struct {
	traces     trace.TracerProvider
	meters     metric.MeterProvider
	propagator propagation.TextMapPropagator
}

// WithTracerProvider sets where spans go. The default is the global provider.
func WithTracerProvider(provider trace.TracerProvider) Option {
	return func(s *settings) { s.traces = provider }
}

// WithMeterProvider sets where metrics go. The default is the global provider.
func WithMeterProvider(provider metric.MeterProvider) Option {
	return func(s *settings) { s.meters = provider }
}

// WithPropagator sets how a trace is written in headers. The default is W3C Trace
// Context together with the global propagator, which is empty until it is set.
func WithPropagator(propagator propagation.TextMapPropagator) Option {
	return func(s *settings) { s.propagator = propagator }
}

func newSettings(opts []Option) settings {
	s := settings{
		traces:     otel.GetTracerProvider(),
		meters:     otel.GetMeterProvider(),
		propagator: propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, otel.GetTextMapPropagator()),
	}
	for _, opt := range opts {
		opt(&s)
	}
	return s
}

func (s settings) tracer() tracer {
	return tracer{s.traces.Tracer(scope, trace.WithSchemaURL(semconv.SchemaURL)), s.propagator}
}

func (s settings) meter() metric.Meter {
	return s.meters.Meter(scope, metric.WithSchemaURL(semconv.SchemaURL))
}

// Instrument returns the option that traces and measures a client. Give it before
// other middleware, so that their time and their errors are in its spans.
func Instrument(opts ...Option) mq.Option {
	s := newSettings(opts)
	return mq.WithOptionsFor(func(string) mq.Option {
		metrics, err := newMetrics(s.meter())
		handle(err)
		o := &observer{tracer: s.tracer(), meter: s.meter(), metrics: metrics}
		return mq.WithOptions(
			mq.WithPublishMiddleware(o.send),
			mq.WithMiddleware(o.process),
			mq.WithHooks(mq.Hooks{
				Opened: o.opened, Subscribed: o.subscribed, Responded: o.responded,
				Expired: o.expired, Reconnected: o.reconnected, Degraded: o.degraded,
			}),
		)
	})
}

// Outbox returns the middleware for an outbox, such as that of package mqsql. It
// stores the current trace with a message. An instrumented client that relays the
// message later continues that trace, whatever span the relay itself is in.
func Outbox(opts ...Option) mq.PublishMiddleware {
	t := newSettings(opts).tracer()
	return func(ctx context.Context, topic string, msg *mq.Message) (func(error), error) {
		if origin.Of(ctx, msg.ID).Periodic { // or every occurrence, for years, would join one trace
			return nil, nil
		}
		topic = printable(topic)
		ctx, span := t.startProducer(ctx, "create "+topic, msg,
			semconv.MessagingOperationName("create"), semconv.MessagingOperationTypeCreate, semconv.MessagingDestinationName(topic))
		t.inject(ctx, msg, true)
		return func(err error) { end(span, err) }, nil
	}
}
