package mqotel

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

const (
	// maxDestinations bounds the series of a program that makes up names as it goes.
	maxDestinations = 500
	// other is the conventions' word for a value that is left out.
	other = "_OTHER"

	attemptKey = attribute.Key("mq.attempt")
	stateKey   = attribute.Key("mq.state")
	outboxKey  = attribute.Key("mq.outbox.name")
)

// destinations makes the attributes of each topic and group once.
type destinations struct {
	broker []attribute.KeyValue

	mu    sync.RWMutex
	known map[driver.Address]*destination
}

// destination is a topic that is published to, or a group that is handled.
type destination struct {
	span   []attribute.KeyValue
	labels []attribute.KeyValue
	series metric.MeasurementOption // of the labels
}

func newDestinations(client *mq.Client) *destinations {
	return &destinations{broker: brokerOf(client), known: map[driver.Address]*destination{}}
}

// brokerOf names a cluster by the first host of its URL.
func brokerOf(client *mq.Client) []attribute.KeyValue {
	scheme, hosts, _ := strings.Cut(client.Address(), "://")
	broker := []attribute.KeyValue{semconv.MessagingSystemNameKey.String(scheme)}
	if scheme == "amqp" || scheme == "amqps" {
		broker[0] = semconv.MessagingSystemNameRabbitMQ
	}
	var server url.URL
	if server.Host, _, _ = strings.Cut(hosts, ","); server.Host != "" {
		broker = append(broker, semconv.ServerAddress(printable(server.Hostname())))
	}
	if port, err := strconv.Atoi(server.Port()); err == nil {
		broker = append(broker, semconv.ServerPort(port))
	}
	return slices.Clip(broker) // so that each append copies
}

// of takes no group for a publish.
func (ds *destinations) of(topic, group string) *destination {
	address := driver.Address{Topic: topic, Group: group}
	ds.mu.RLock()
	d := ds.known[address]
	ds.mu.RUnlock()
	if d != nil {
		return d
	}

	d = &destination{span: ds.attributes(printable(topic), group)}
	ds.mu.Lock()
	defer ds.mu.Unlock()
	// Middleware sees a publish before its topic has been checked.
	valid := group != "" || driver.CheckName("topic", topic) == nil
	switch {
	case valid && (len(ds.known) < maxDestinations || ds.known[address] != nil):
		d.labels, ds.known[address] = d.span, d
	case group == "":
		d.labels = ds.attributes(other, "")
	default:
		d.labels = ds.attributes(other, other)
	}
	d.series = metric.WithAttributes(d.labels...)
	return d
}

func (ds *destinations) attributes(topic, group string) []attribute.KeyValue {
	name := semconv.MessagingDestinationName(topic)
	if group == "" {
		return append(ds.broker, name, semconv.MessagingOperationName("send"), semconv.MessagingOperationTypeSend)
	}
	return append(ds.broker, name, semconv.MessagingOperationName("process"), semconv.MessagingOperationTypeProcess,
		semconv.MessagingConsumerGroupName(group))
}

func (d *destination) outcome(err error) metric.MeasurementOption {
	if err == nil {
		return d.series
	}
	return metric.WithAttributes(append([]attribute.KeyValue{errorType(err)}, d.labels...)...)
}

var errPanic = errors.New("the handler panicked")

// errorTypes are the only values of error.type. An error may match several, so the
// most telling come first.
var errorTypes = []struct {
	err  error
	name string
}{
	{errPanic, "panic"},
	{mq.ErrUnconfirmed, "unconfirmed"},
	{mq.ErrRejected, "rejected"},
	{mq.ErrTooLarge, "too_large"},
	{mq.ErrInvalid, "invalid"},
	{mq.ErrUnsupported, "unsupported"},
	{mq.ErrDenied, "denied"},
	{mq.ErrUnavailable, "unavailable"},
	{mq.ErrClosed, "closed"},
	{mq.ErrLeaseLost, "lease_lost"},
	{context.DeadlineExceeded, "timeout"},
	{context.Canceled, "canceled"},
}

func errorType(err error) attribute.KeyValue {
	for _, known := range errorTypes {
		if errors.Is(err, known.err) {
			return semconv.ErrorTypeKey.String(known.name)
		}
	}
	return semconv.ErrorTypeOther
}
