package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"
	"go.opentelemetry.io/otel"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/overview"
	"github.com/mq/mq/mqotel"
)

// maxScrapes bounds the load that scrapers can put on the broker.
const maxScrapes = 4

func (a *app) exporterCommand() *cobra.Command {
	var listen string
	cmd := &cobra.Command{
		Use:   "exporter [TOPIC | TOPIC/GROUP]...",
		Short: "Serve the figures of stats to Prometheus",
		Long: `Serve the figures of stats at /metrics, for every topic or for those named. Each
scrape asks the broker. A figure that the broker does not tell is left out.

It asks for no password, so it listens on loopback unless --listen says otherwise.`,
		Example: `  mq exporter
  mq exporter orders payments/shop --listen 0.0.0.0:9464`,
		RunE: a.action(func(ctx context.Context, names []string) error {
			return a.connected(ctx, func(client *mq.Client) error { return a.export(ctx, client, names, listen) })
		}),
	}
	cmd.Flags().StringVar(&listen, "listen", "127.0.0.1:9464", "serve on this `HOST:PORT`")
	return cmd
}

func (a *app) export(ctx context.Context, client *mq.Client, names []string, listen string) error {
	// An outage is for the metrics to show, as is trouble with a topic that nobody named.
	// A mistake in a name or in the URL will not pass by itself.
	for _, entry := range overview.Count(ctx, client, names) {
		if asked := len(names) > 0 || entry.Topic == ""; asked && entry.Err != nil && exitCode(entry.Err) != exitUnavailable {
			return entry.Err
		}
	}
	metrics, meters, err := newPrometheusMeters()
	if err != nil {
		return err
	}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { a.console.say("%v", err) }))
	defer mqotel.ObserveGroups(client, names, mqotel.WithMeterProvider(meters))()

	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return usageError("--listen needs a free HOST:PORT of this machine: %v", err)
	}
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", metrics)
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 5 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	url := fmt.Sprintf("http://%s/metrics", listener.Addr())
	if err := a.printResult(map[string]string{"url": url}, []string{"Serving " + url}); err != nil {
		return cmp.Or(err, listener.Close())
	}
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// newPrometheusMeters returns a handler that serves what the meters collect.
func newPrometheusMeters() (http.Handler, *metric.MeterProvider, error) {
	registry := prometheus.NewRegistry()
	reader, err := otelprometheus.New(otelprometheus.WithRegisterer(registry), otelprometheus.WithoutScopeInfo(), otelprometheus.WithoutTargetInfo())
	if err != nil {
		return nil, nil, err
	}
	// The SDK's limit on series would merge the groups of a large broker.
	meters := metric.NewMeterProvider(metric.WithReader(reader), metric.WithCardinalityLimit(0))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}), meters, nil
}
