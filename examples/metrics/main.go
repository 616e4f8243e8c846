// Metrics keeps a trickle of orders going, some of which fail, and serves the
// client's metrics to Prometheus until it is interrupted.
//
//	go run ./examples/metrics
//	curl http://127.0.0.1:9464/metrics
package main

import (
	"cmp"
	"context"
	"errors"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/mq/mq"
	_ "github.com/mq/mq/kafka"
	_ "github.com/mq/mq/mem"
	"github.com/mq/mq/mqotel"
	_ "github.com/mq/mq/nats"
	_ "github.com/mq/mq/nsq"
	_ "github.com/mq/mq/rabbit"
	_ "github.com/mq/mq/rocket"
)

type order struct {
	Number int `json:"number"`
}

var orders = mq.Topic[order]{Name: "metered-orders"}

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:9464")
	if err != nil {
		log.Fatal(err)
	}
	log.Printf("serving http://%s/metrics", listener.Addr())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err = run(ctx, cmp.Or(os.Getenv("MQ_URL"), "mem://shop"), listener)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, url string, listener net.Listener) (err error) {
	registry := prometheus.NewRegistry()
	exporter, err := otelprometheus.New(otelprometheus.WithRegisterer(registry))
	if err != nil {
		return err
	}
	meters := metric.NewMeterProvider(metric.WithReader(exporter))

	// The failures below are on purpose, so the library's log of them is left out.
	client, err := mq.Open(ctx, url, mqotel.Instrument(mqotel.WithMeterProvider(meters)), mq.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.Close()) }()
	if _, err := orders.Subscribe(ctx, client, "billing", bill); err != nil {
		return err
	}

	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 5 * time.Second}
	defer func() { err = errors.Join(err, server.Close()) }()
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()

	tick := time.Tick(50 * time.Millisecond)
	for number := 1; ; number++ {
		select {
		case <-ctx.Done():
			return nil
		case err := <-failed:
			return err
		case <-tick:
		}
		if _, err := orders.Publish(ctx, client, order{number}); err != nil && ctx.Err() == nil {
			log.Print(err)
		}
	}
}

func bill(_ context.Context, o order, d *mq.Delivery) error {
	switch {
	case o.Number%10 == 0:
		return mq.Permanent(errors.New("unknown currency"))
	case o.Number%3 == 0 && d.Attempts == 1:
		return mq.RetryAfter(100*time.Millisecond, errors.New("gateway busy"))
	}
	return nil
}
