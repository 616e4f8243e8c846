package mqsql_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/mq/mq"
)

// BenchmarkOutbox counts messages of 256 bytes over 1,000 keys, from the first
// enqueue until the last row is deleted. The broker is mem://, so that the figure
// is the outbox's own. "relay" times the draining of a backlog alone.
func BenchmarkOutbox(b *testing.B) {
	for _, dialect := range dialects {
		for _, c := range []struct {
			name    string
			perTx   int
			backlog bool
		}{{"1-a-transaction", 1, false}, {"100-a-transaction", 100, false}, {"relay", 1000, true}} {
			b.Run(string(dialect)+"/"+c.name, func(b *testing.B) {
				r := newRig(b, dialect)
				client := r.memClient()
				var received atomic.Int64
				_, err := client.Subscribe(b.Context(), "orders", "sink", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
					received.Add(1)
					return nil
				}))
				r.must(err)
				if c.backlog {
					r.fill(b.N, c.perTx)
				}
				b.ResetTimer()
				r.relay(r.store, client)
				if !c.backlog {
					r.fill(b.N, c.perTx)
				}
				r.eventually("all have arrived", func() bool { return received.Load() >= int64(b.N) })
				r.awaitOutbox(0)
				b.StopTimer()
				b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s")
			})
		}
	}
}

// fill enqueues n messages from 8 connections.
func (r *rig) fill(n, perTx int) {
	body := make([]byte, 256)
	var next atomic.Int64
	errs := make([]error, 8)
	var writers sync.WaitGroup
	for w := range errs {
		writers.Go(func() {
			for errs[w] == nil {
				first := int(next.Add(int64(perTx))) - perTx
				if first >= n {
					return
				}
				msgs := make([]mq.Message, min(perTx, n-first))
				for i := range msgs {
					msgs[i] = mq.Message{Key: fmt.Sprint((first + i) % 1000), Body: body}
				}
				_, errs[w] = r.store.EnqueueBatch(r.Context(), r.db, "orders", msgs)
			}
		})
	}
	writers.Wait()
	r.must(errors.Join(errs...))
}
