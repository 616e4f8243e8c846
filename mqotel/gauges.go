package mqotel

import (
	"context"
	"fmt"
	"slices"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/overview"
	"github.com/mq/mq/mqsql"
)

// countTimeout leaves room in Prometheus's default scrape timeout of 10 s.
const countTimeout = 8 * time.Second

// ObserveGroups reports the figures of [mq.Client.Stats] as gauges, until stop is
// called. Each name is TOPIC or TOPIC/GROUP, and none stands for every topic. The
// broker is asked at each collection, so one process should do this, not every member.
//
// A figure that the broker does not tell is left out. If counting fails, mq.stats.up
// is 0 and the error goes to OpenTelemetry's handler.
func ObserveGroups(client *mq.Client, names []string, opts ...Option) (stop func()) {
	g := &gauges{meter: newSettings(opts).meter()}
	var (
		ready       = g.count("mq.group.ready", "{message}", "Messages that wait for a member.")
		inFlight    = g.count("mq.group.in_flight", "{message}", "Messages that are with a member.")
		delayed     = g.count("mq.group.delayed", "{message}", "Messages that are not due yet, or wait to be retried.")
		deadLetters = g.count("mq.group.dead_letters", "{message}", "Dead letters that wait.")
		members     = g.count("mq.group.members", "{member}", "Members that are connected.")
		oldestAge   = g.age("mq.group.oldest_age", "How long the oldest ready message has waited.")
		up          = g.up()
	)
	broker := brokerOf(client)
	names = slices.Clone(names)
	return observe(g.meter, func(ctx context.Context, report metric.Observer) {
		for _, entry := range overview.Count(ctx, client, names) {
			report.ObserveInt64(up, oneIf(entry.Err == nil), seriesOf(broker, entry.Topic, entry.Group))
			if entry.Err != nil {
				otel.Handle(fmt.Errorf("mqotel: count messages: %w", entry.Err))
			}
			for _, s := range entry.Stats {
				series := seriesOf(broker, entry.Topic, s.Group)
				ifKnown := func(gauge metric.Int64Observable, count int64) {
					if count >= 0 {
						report.ObserveInt64(gauge, count, series)
					}
				}
				ifKnown(ready, s.Ready)
				ifKnown(inFlight, s.InFlight)
				ifKnown(delayed, s.Delayed)
				ifKnown(deadLetters, s.DeadLetters)
				ifKnown(members, s.Members)
				if s.OldestAge >= 0 {
					report.ObserveFloat64(oldestAge, s.OldestAge.Seconds(), series)
				}
			}
		}
	}, g.all...)
}

func seriesOf(broker []attribute.KeyValue, topic, group string) metric.MeasurementOption {
	labels := slices.Clone(broker)
	if topic != "" {
		labels = append(labels, semconv.MessagingDestinationName(printable(topic)))
	}
	if group != "" {
		labels = append(labels, semconv.MessagingConsumerGroupName(printable(group)))
	}
	return metric.WithAttributes(labels...)
}

// ObserveOutbox reports the figures of [mqsql.Store.Backlog] as gauges, until stop is
// called. name tells this outbox from others. A failure shows as in [ObserveGroups].
func ObserveOutbox(store *mqsql.Store, name string, opts ...Option) (stop func()) {
	g := &gauges{meter: newSettings(opts).meter()}
	var (
		messages  = g.count("mq.outbox.messages", "{message}", "Messages that are committed, or due on a timer, and not yet published.")
		held      = g.count("mq.outbox.held", "{message}", "Messages that failed, or wait behind one that did.")
		oldestAge = g.age("mq.outbox.oldest_age", "How long the oldest message has waited.")
		up        = g.up()
	)
	series := metric.WithAttributes(outboxKey.String(printable(name)))
	return observe(g.meter, func(ctx context.Context, report metric.Observer) {
		backlog, err := store.Backlog(ctx)
		if report.ObserveInt64(up, oneIf(err == nil), series); err != nil {
			otel.Handle(err)
			return
		}
		report.ObserveInt64(messages, backlog.Messages, series)
		report.ObserveInt64(held, backlog.Held, series)
		report.ObserveFloat64(oldestAge, backlog.Age.Seconds(), series)
	}, g.all...)
}

// gauges makes instruments, and keeps them for their callback.
type gauges struct {
	meter metric.Meter
	all   []metric.Observable
}

func (g *gauges) count(name, unit, description string) metric.Int64Observable {
	gauge, err := g.meter.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(description))
	handle(err)
	g.all = append(g.all, gauge)
	return gauge
}

func (g *gauges) age(name, description string) metric.Float64Observable {
	gauge, err := g.meter.Float64ObservableGauge(name, metric.WithUnit("s"), metric.WithDescription(description))
	handle(err)
	g.all = append(g.all, gauge)
	return gauge
}

func (g *gauges) up() metric.Int64Observable {
	return g.count("mq.stats.up", "", "1 if the messages could be counted, and otherwise 0.")
}

// observe calls collect at each collection. That returns no error, as one would cost
// the program all its other metrics.
func observe(meter metric.Meter, collect func(context.Context, metric.Observer), instruments ...metric.Observable) (stop func()) {
	registration, err := meter.RegisterCallback(func(ctx context.Context, report metric.Observer) error {
		ctx, cancel := context.WithTimeout(ctx, countTimeout)
		defer cancel()
		collect(ctx, report)
		return nil
	}, instruments...)
	handle(err)
	return func() {
		if registration != nil {
			handle(registration.Unregister())
		}
	}
}

func handle(err error) {
	if err != nil {
		otel.Handle(err)
	}
}

func oneIf(holds bool) int64 {
	if holds {
		return 1
	}
	return 0
}
