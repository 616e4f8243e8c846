package mqotel

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/semconv/v1.45.0/messagingconv"

	"github.com/mq/mq"
)

// The conventions' buckets start at 5 ms, which is above most confirms, and end
// at 10 s, which is below many handlers and backlogs.
var buckets = metric.WithExplicitBucketBoundaries(
	0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 300)

// A backlog may be a day old.
var ageBuckets = metric.WithExplicitBucketBoundaries(0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 6*3600, 24*3600)

type metrics struct {
	sent, consumed, retries, deadLetters, expired, reconnects metric.Int64Counter
	unconfirmed, inFlight, degraded                           metric.Int64UpDownCounter
	confirmTime, processTime, lateness, age                   metric.Float64Histogram
	subscriptions                                             metric.Int64ObservableUpDownCounter
}

// newMetrics returns usable instruments even with an error, as a Meter does.
func newMetrics(meter metric.Meter) (metrics, error) {
	var errs [14]error
	sent, sentErr := messagingconv.NewClientSentMessages(meter)
	consumed, consumedErr := messagingconv.NewClientConsumedMessages(meter)
	confirmTime, confirmErr := messagingconv.NewClientOperationDuration(meter, buckets)
	processTime, processErr := messagingconv.NewProcessDuration(meter, buckets)
	errs[0], errs[1], errs[2], errs[3] = sentErr, consumedErr, confirmErr, processErr
	m := metrics{sent: sent.Inst(), consumed: consumed.Inst(), confirmTime: confirmTime.Inst(), processTime: processTime.Inst()}

	messages := metric.WithUnit("{message}")
	m.unconfirmed, errs[4] = meter.Int64UpDownCounter("mq.unconfirmed", messages,
		metric.WithDescription("Messages that wait for the broker's confirm."))
	m.inFlight, errs[5] = meter.Int64UpDownCounter("mq.in_flight", messages,
		metric.WithDescription("Messages that are in a handler."))
	m.retries, errs[6] = meter.Int64Counter("mq.retries", messages,
		metric.WithDescription("Messages that were requeued at the cost of an attempt."))
	m.deadLetters, errs[7] = meter.Int64Counter("mq.dead_letters", messages,
		metric.WithDescription("Messages that were rejected or ran out of attempts."))
	m.reconnects, errs[8] = meter.Int64Counter("mq.reconnects", metric.WithUnit("{reconnect}"),
		metric.WithDescription("Lost connections that were restored."))
	m.lateness, errs[9] = meter.Float64Histogram("mq.delay.lateness", metric.WithUnit("s"), buckets,
		metric.WithDescription("Time from when a delayed or requeued message was due until its handler started."))
	m.degraded, errs[10] = meter.Int64UpDownCounter("mq.degraded", metric.WithUnit("{subscription}"),
		metric.WithDescription("Subscriptions that cannot reach some of their group's messages."))
	m.expired, errs[11] = meter.Int64Counter("mq.expired", messages,
		metric.WithDescription("Messages that were finished unseen, past their expiry."))
	m.age, errs[12] = meter.Float64Histogram("mq.message.age", metric.WithUnit("s"), ageBuckets,
		metric.WithDescription("Time from when a message was published, or fell due, until its handler started."))
	m.subscriptions, errs[13] = meter.Int64ObservableUpDownCounter("mq.subscriptions", metric.WithUnit("{subscription}"),
		metric.WithDescription("Subscriptions in each state."))
	return m, errors.Join(errs[:]...)
}

// observer is the middleware and the hooks of one client.
type observer struct {
	tracer       tracer
	meter        metric.Meter
	metrics      metrics
	destinations *destinations // set by opened
	open         atomic.Bool
}

func (o *observer) opened(client *mq.Client) (closed func()) {
	o.destinations = newDestinations(client)
	o.open.Store(true)
	o.metrics.reconnects.Add(context.Background(), 0, metric.WithAttributes(o.destinations.broker...))
	return observe(o.meter, func(_ context.Context, report metric.Observer) { o.countStates(client, report) }, o.metrics.subscriptions)
}

var liveStates = []mq.State{mq.StateRunning, mq.StatePaused, mq.StateBackingOff, mq.StateReconnecting, mq.StateDegraded, mq.StateDraining}

// countStates relies on the SDK to add up the subscriptions that share a series.
func (o *observer) countStates(client *mq.Client, report metric.Observer) {
	for _, s := range client.Subscriptions() {
		series := o.destinations.of(s.Topic, s.Group).series
		for _, state := range liveStates {
			report.ObserveInt64(o.metrics.subscriptions, oneIf(state == s.State), series,
				metric.WithAttributes(stateKey.String(strings.ReplaceAll(state.String(), " ", "_"))))
		}
	}
}

// subscribed starts the counters at 0, since a series that begins at 1 shows no increase.
func (o *observer) subscribed(topic, group string) {
	series := o.destinations.of(topic, group).series
	for _, counter := range []metric.Int64Counter{o.metrics.consumed, o.metrics.retries, o.metrics.deadLetters, o.metrics.expired} {
		counter.Add(context.Background(), 0, series)
	}
	o.metrics.inFlight.Add(context.Background(), 0, series)
	o.metrics.degraded.Add(context.Background(), 0, series)
}

func (o *observer) send(ctx context.Context, topic string, msg *mq.Message) (func(error), error) {
	to, start := o.destinations.of(topic, ""), time.Now()
	ctx, span := o.tracer.startProducer(ctx, "send "+printable(topic), msg, to.span...)
	o.tracer.inject(ctx, msg, false)
	o.metrics.unconfirmed.Add(ctx, 1, to.series)

	return func(err error) {
		outcome := to.outcome(err)
		o.metrics.unconfirmed.Add(ctx, -1, to.series)
		o.metrics.sent.Add(ctx, 1, outcome)
		o.metrics.confirmTime.Record(ctx, time.Since(start).Seconds(), outcome)
		end(span, err)
	}, nil
}

var errRequeued = errors.New("the handler gave no reason")

func (o *observer) process(next mq.Handler) mq.Handler {
	return mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		from, start := o.destinations.of(d.Topic, d.Group), time.Now()
		ctx, span := o.tracer.startConsumer(ctx, d, from.span)
		o.metrics.consumed.Add(ctx, 1, from.series)
		o.metrics.inFlight.Add(ctx, 1, from.series)
		waitingSince := d.Timestamp
		if due := d.DueAt(); !due.IsZero() {
			o.metrics.lateness.Record(ctx, start.Sub(due).Seconds(), from.series)
			waitingSince = due
		}
		if !waitingSince.IsZero() {
			o.metrics.age.Record(ctx, max(start.Sub(waitingSince), 0).Seconds(), from.series) // the publisher's clock may be ahead
		}

		err := errPanic // unless the handler returns
		defer func() {
			failure := failureOf(ctx, d, err)
			o.metrics.inFlight.Add(ctx, -1, from.series)
			o.metrics.processTime.Record(ctx, time.Since(start).Seconds(), from.outcome(failure))
			end(span, failure)
		}()
		err = next.HandleMessage(ctx, d)
		return err
	})
}

// failureOf says why an attempt failed, given what its handler returned. A snooze
// is no failure, and an answer or a timeout that came first stands.
func failureOf(ctx context.Context, d *mq.Delivery, returned error) error {
	response, answered := d.Response()
	switch deadline, limited := ctx.Deadline(); {
	case answered:
	case returned == nil && limited && !time.Now().Before(deadline):
		return context.DeadlineExceeded
	default:
		response = mq.ResponseTo(returned)
	}
	if response.Action == mq.ActionFinish || response.Action == mq.ActionSnooze {
		return nil
	}
	return cmp.Or(response.Err, errRequeued)
}

func (o *observer) responded(d *mq.Delivery, r mq.Response) {
	switch r.Action {
	case mq.ActionRequeue:
		o.metrics.retries.Add(context.Background(), 1, o.destinations.of(d.Topic, d.Group).series)
	case mq.ActionReject:
		o.metrics.deadLetters.Add(context.Background(), 1, o.destinations.of(d.Topic, d.Group).series)
	}
}

func (o *observer) expired(topic, group string) {
	o.metrics.expired.Add(context.Background(), 1, o.destinations.of(topic, group).series)
}

func (o *observer) degraded(topic, group string, cause error) {
	change := int64(1)
	if cause == nil {
		change = -1
	}
	o.metrics.degraded.Add(context.Background(), change, o.destinations.of(topic, group).series)
}

func (o *observer) reconnected() {
	if o.open.Load() { // a driver may reconnect while it opens
		o.metrics.reconnects.Add(context.Background(), 1, metric.WithAttributes(o.destinations.broker...))
	}
}
