package kafka

import (
	"context"
	"fmt"
	"testing"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// The whole backlog fits one fetch until it is decompressed.
func TestReadAheadIsBoundedAfterDecompression(t *testing.T) {
	r := newRig(t, testbroker.URL(t, testbroker.Kafka))
	const partitions, total, allowed = 2, 400, 8 << 20
	r.createTopic(r.topic, partitions)
	records, body := make([]*kgo.Record, total), make([]byte, 100<<10)
	for i := range records {
		records[i] = &kgo.Record{Topic: r.topic, Partition: int32(i % partitions), Key: fmt.Append(nil, i), Value: body}
	}
	plain := plainClient(t, r.url, kgo.ProducerBatchCompression(kgo.ZstdCompression()), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	r.must(plain.ProduceSync(r.ctx, records...).FirstErr())

	client, c := r.openConn()
	proceed := make(chan struct{})
	_, seen := r.consume(client, "g", func(ctx context.Context, _ *mq.Delivery) error {
		select {
		case <-proceed:
		case <-ctx.Done():
		}
		return ctx.Err()
	}, mq.WithConcurrency(1))
	member, keys, most := <-c.receivers, map[string]bool{}, 0
	for range total {
		keys[r.next(seen).Key] = true
		member.mu.Lock()
		buffered := 0
		for _, p := range member.partitions {
			buffered += p.bytes
		}
		member.mu.Unlock()
		most = max(most, buffered)
		proceed <- struct{}{}
	}
	if most > allowed || len(keys) != total {
		t.Errorf("read ahead %d KiB and delivered %d different messages, want at most %d and %d", most>>10, len(keys), allowed>>10, total)
	}
}
