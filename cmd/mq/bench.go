package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/mq/mq"
)

const (
	// benchName is the group, and starts the topic's name so that no application's
	// topic can be flooded by mistake.
	benchName = "mq-bench"
	// A body starts with three 8-byte fields: the run, the message's index and when it was sent.
	benchHeaderSize    = 24
	maxBenchCount      = 10_000_000
	maxBenchPublishers = 8192
	benchIdleLimit     = 30 * time.Second
)

// bench is one run, in which messages are published and consumed at the same time.
type bench struct {
	topic                   string
	count, size, publishers int

	id        uint64
	start     time.Time
	published atomic.Int64
	confirms  []time.Duration // by index
	complete  chan struct{}

	mu         sync.Mutex
	deliveries []time.Duration // by index; 0 until it has come
	received   int
	duplicates int
	last       time.Duration // since start
}

func (a *app) benchCommand() *cobra.Command {
	var b bench
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure throughput and latency",
		Long: `Publish messages and consume them at the same time, and show the rate and latency
of each side. Every publisher waits for its confirm before it sends again.

The topic and its group, mq-bench, stay on the broker for the next run.`,
		Example: `  mq bench --count 100000 --size 1024
  mq bench --count 1000 --publishers 1`,
		Args: cobra.NoArgs,
		RunE: a.action(func(ctx context.Context, _ []string) error {
			switch {
			case !strings.HasPrefix(b.topic, benchName):
				return usageError("--topic must start with %s, since every group of it gets the messages", benchName)
			case b.count < 1 || b.count > maxBenchCount:
				return usageError("--count needs 1 to %d", maxBenchCount)
			case b.publishers < 1 || b.publishers > maxBenchPublishers:
				return usageError("--publishers needs 1 to %d", maxBenchPublishers)
			case b.size < benchHeaderSize:
				return usageError("--size needs %d or more", benchHeaderSize)
			}
			return a.connected(ctx, func(client *mq.Client) error { return a.bench(ctx, client, &b) })
		}),
	}
	cmd.Flags().StringVar(&b.topic, "topic", benchName, "the `TOPIC`, whose name starts with "+benchName)
	cmd.Flags().IntVarP(&b.count, "count", "n", 20_000, "publish `N` messages")
	cmd.Flags().IntVar(&b.size, "size", 256, "the `BYTES` in each body")
	cmd.Flags().IntVar(&b.publishers, "publishers", 64, "publish `N` at a time")
	return cmd
}

type benchJSON struct {
	Messages   int         `json:"messages"`
	Size       int         `json:"size"`
	Publishers int         `json:"publishers"`
	Publish    measurement `json:"publish"`
	Deliver    measurement `json:"deliver"`
	Duplicates int         `json:"duplicates"`
}

func (a *app) bench(ctx context.Context, client *mq.Client, b *bench) error {
	if caps := client.Capabilities(); b.size > caps.MaxMessageSize {
		return tooLarge("a body of this --size", caps)
	}
	// Random bytes, so that compression flatters nothing.
	body := make([]byte, b.size)
	_, _ = rand.Read(body)
	b.id, b.complete = binary.BigEndian.Uint64(body), make(chan struct{})
	b.confirms, b.deliveries = make([]time.Duration, b.count), make([]time.Duration, b.count)

	if _, err := client.Subscribe(ctx, b.topic, benchName, b, mq.WithMaxInFlight(256)); err != nil {
		return err
	}
	b.mu.Lock()
	b.start = time.Now()
	b.mu.Unlock()
	stopProgress := a.console.progress(func() string {
		return fmt.Sprintf("Published %d and received %d of %d", b.published.Load(), b.receivedSoFar(), b.count)
	})
	err := b.publish(ctx, client, body)
	publishing := time.Since(b.start)
	if err == nil {
		err = b.awaitDeliveries(ctx)
	}
	if stopProgress(); ctx.Err() != nil {
		return ctx.Err() // what became of the last few does not matter
	}
	if err != nil {
		return err
	}

	b.mu.Lock()
	result := benchJSON{b.count, b.size, b.publishers, measure(b.confirms, publishing), measure(b.deliveries, b.last), b.duplicates}
	b.mu.Unlock()
	if result.Duplicates > 0 {
		a.console.say("%s came.", plural(result.Duplicates, "duplicate"))
	}
	return a.printResult(result, []string{"STAGE", "MSG/S", "P50", "P99", "MAX"}, result.Publish.row("publish"), result.Deliver.row("deliver"))
}

func (b *bench) publish(ctx context.Context, client *mq.Client, template []byte) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var claimed atomic.Int64
	var publishers sync.WaitGroup
	for range min(b.publishers, b.count) {
		publishers.Go(func() {
			body := bytes.Clone(template)
			for index := claimed.Add(1) - 1; index < int64(b.count); index = claimed.Add(1) - 1 {
				sent := time.Since(b.start)
				binary.BigEndian.PutUint64(body[8:], uint64(index))
				binary.BigEndian.PutUint64(body[16:], uint64(sent))
				if _, err := client.Publish(ctx, b.topic, mq.Message{Body: body}); err != nil {
					fail(err)
					return
				}
				b.confirms[index] = time.Since(b.start) - sent
				b.published.Add(1)
			}
		})
	}
	publishers.Wait()
	return context.Cause(ctx)
}

func (b *bench) HandleMessage(_ context.Context, d *mq.Delivery) error {
	if len(d.Body) < benchHeaderSize || binary.BigEndian.Uint64(d.Body) != b.id {
		return nil // an interrupted run left it
	}
	index, sent := binary.BigEndian.Uint64(d.Body[8:]), time.Duration(binary.BigEndian.Uint64(d.Body[16:]))
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.deliveries[index] != 0 {
		b.duplicates++
		return nil
	}
	b.last = time.Since(b.start)
	b.deliveries[index] = max(b.last-sent, 1)
	if b.received++; b.received == b.count {
		close(b.complete)
	}
	return nil
}

func (b *bench) receivedSoFar() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.received
}

func (b *bench) awaitDeliveries(ctx context.Context) error {
	for {
		before := b.receivedSoFar()
		select {
		case <-b.complete:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(benchIdleLimit):
		}
		if b.receivedSoFar() == before {
			return fmt.Errorf("%d of %d messages came, and then none for %v; is another bench using %s?", before, b.count, benchIdleLimit, b.topic)
		}
	}
}

type measurement struct {
	PerSecond int     `json:"per_second"`
	P50       float64 `json:"p50_ms"`
	P99       float64 `json:"p99_ms"`
	Max       float64 `json:"max_ms"`
}

// measure sorts latencies.
func measure(latencies []time.Duration, total time.Duration) measurement {
	slices.Sort(latencies)
	percentile := func(p int) float64 { return milliseconds(latencies[(len(latencies)*p+99)/100-1]) }
	return measurement{int(float64(len(latencies)) / max(total, 1).Seconds()), percentile(50), percentile(99), percentile(100)}
}

func (m measurement) row(stage string) []string {
	ms := func(value float64) string { return fmt.Sprintf("%.2f ms", value) }
	return []string{stage, fmt.Sprint(m.PerSecond), ms(m.P50), ms(m.P99), ms(m.Max)}
}
