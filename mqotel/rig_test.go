package mqotel_test

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/mq/mq"
	_ "github.com/mq/mq/mem"
	"github.com/mq/mq/mqotel"
)

const waitLimit = 30 * time.Second

var quiet = slog.New(slog.DiscardHandler)

// rig is an instrumented client, and all that it has recorded.
type rig struct {
	*mq.Client
	t       *testing.T
	options []mqotel.Option
	tracer  trace.Tracer
	spans   *tracetest.SpanRecorder
	reader  *sdkmetric.ManualReader
}

func newRig(t *testing.T, url string, opts ...mq.Option) *rig {
	t.Helper()
	r := &rig{t: t, spans: tracetest.NewSpanRecorder(), reader: sdkmetric.NewManualReader()}
	traces := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(r.spans))
	r.tracer = traces.Tracer("test")
	r.options = []mqotel.Option{mqotel.WithTracerProvider(traces), mqotel.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(r.reader)))}

	var err error
	r.Client, err = mq.Open(t.Context(), url, append(opts, mqotel.Instrument(r.options...), mq.WithLogger(quiet))...)
	r.ok(err)
	t.Cleanup(func() { r.ok(r.Close()) })
	return r
}

func memURL() string { return "mem://" + mq.NewID() }

func (r *rig) ok(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) subscribe(topic string, h mq.HandlerFunc, opts ...mq.SubscribeOption) {
	r.t.Helper()
	_, err := r.Subscribe(r.t.Context(), topic, "workers", h, opts...)
	r.ok(err)
}

func (r *rig) publish(ctx context.Context, topic string, msg mq.Message) {
	r.t.Helper()
	_, err := r.Publish(ctx, topic, msg)
	r.ok(err)
}

// root returns a context in a new trace.
func (r *rig) root(name string) context.Context {
	ctx, span := r.tracer.Start(r.t.Context(), name)
	span.End()
	return ctx
}

// lineage names a span and its ancestors, from the root down.
func (r *rig) lineage(of trace.SpanContext) string {
	var names []string
	for _, span := range slices.Backward(r.spans.Started()) {
		if span.SpanContext().SpanID() == of.SpanID() && span.SpanContext().TraceID() == of.TraceID() {
			names, of = append(names, span.Name()), span.Parent()
		}
	}
	slices.Reverse(names)
	return strings.Join(names, " > ")
}

// expect waits for a span, and checks its lineage.
func (r *rig) expect(seen <-chan trace.SpanContext, want ...string) {
	r.t.Helper()
	select {
	case span := <-seen:
		if got := r.lineage(span); got != strings.Join(want, " > ") {
			r.t.Fatalf("got %q, want %q", got, want)
		}
	case <-time.After(waitLimit):
		r.t.Fatalf("no span for %q", want)
	}
}

// point is one series of a metric. A histogram has a count and a sum.
type point struct {
	labels     attribute.Set
	count, sum float64
}

func (r *rig) points(name string) (points []point) {
	r.t.Helper()
	var collected metricdata.ResourceMetrics
	r.ok(r.reader.Collect(r.t.Context(), &collected))
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			if m.Name != name {
				continue
			}
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				for _, p := range data.DataPoints {
					points = append(points, point{p.Attributes, float64(p.Value), 0})
				}
			case metricdata.Gauge[int64]:
				for _, p := range data.DataPoints {
					points = append(points, point{p.Attributes, float64(p.Value), 0})
				}
			case metricdata.Gauge[float64]:
				for _, p := range data.DataPoints {
					points = append(points, point{p.Attributes, p.Value, 0})
				}
			case metricdata.Histogram[float64]:
				for _, p := range data.DataPoints {
					points = append(points, point{p.Attributes, float64(p.Count), p.Sum})
				}
			}
		}
	}
	return points
}

// total adds up the series of a metric that have all the labels, given as "key=value".
func (r *rig) total(name string, labels ...string) (total point) {
	r.t.Helper()
	for _, p := range r.points(name) {
		if hasAll(p.labels.ToSlice(), labels) {
			total.count, total.sum = total.count+p.count, total.sum+p.sum
		}
	}
	return total
}

func hasAll(attrs []attribute.KeyValue, labels []string) bool {
	return !slices.ContainsFunc(labels, func(label string) bool {
		return !slices.ContainsFunc(attrs, func(kv attribute.KeyValue) bool { return string(kv.Key)+"="+kv.Value.String() == label })
	})
}
