package kafka

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
)

// javaPartitions are what Java's BuiltInPartitioner.partitionForKey gives for 12 partitions.
var javaPartitions = map[string]int32{"a": 4, "abc": 3, "order-42": 0, "customer-1234567": 11, "клиент": 6, "21": 0}

func plainClientsReadOurs(r *rig) {
	r.topic += ".orders_v1"
	r.createTopic(r.topic, 12)
	for key := range javaPartitions {
		_, err := r.Publish(r.ctx, r.topic, mq.Message{ID: "id", Key: key, Headers: map[string]string{"h": "v"}, Body: []byte("body")})
		r.must(err)
	}
	for _, record := range r.records(r.topic, len(javaPartitions)) {
		if want := javaPartitions[string(record.Key)]; record.Partition != want {
			r.Errorf("key %s went to partition %d, want %d", record.Key, record.Partition, want)
		}
		if got := spell(record); !strings.Contains(got, ` h="v" mq-id="id" `) || !strings.HasSuffix(got, ` "body"`) {
			r.Errorf("a plain client read %s", got)
		}
	}
}

// Each record is retried through the ladder, dead-lettered, redriven and dead-lettered again.
func copiesStayNative(r *rig) {
	originals := []*kgo.Record{
		{Key: []byte{0xff, 0}, Value: []byte("binary"), Headers: []kgo.RecordHeader{
			{Key: "z", Value: []byte{0xfe}}, {Key: "twice", Value: []byte("1")}, {Key: "null"}, {Key: "twice", Value: []byte("2")},
		}},
		{Key: []byte{}},
		{Value: []byte(strings.Repeat("too large unless compressed ", 80_000))},
	}
	sub, _ := r.consume(r.Client, "g", func(context.Context, *mq.Delivery) error { return errors.New("declined") },
		mq.WithMaxAttempts(2), mq.WithRetryDelay(func(int) time.Duration { return delayMargin + 200*time.Millisecond }))
	var want []string
	for _, record := range originals {
		record.Topic, want = r.topic, append(want, spell(record))
	}
	slices.Sort(want)
	plain := plainClient(r.T, r.url, kgo.ProducerBatchCompression(kgo.ZstdCompression()), kgo.ProducerBatchMaxBytes(4<<20))
	r.must(plain.ProduceSync(r.ctx, originals...).FirstErr())

	for round := range 2 {
		var got []string
		for _, record := range r.records(mq.DeadLetterTopic(r.topic, "g"), len(want)) {
			record.Headers = slices.DeleteFunc(record.Headers, func(h kgo.RecordHeader) bool { return strings.HasPrefix(h.Key, driver.ReservedPrefix) })
			got = append(got, spell(record))
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			r.Fatalf("the dead letters are\n%.200q, want\n%.200q", got, want)
		}
		if round == 0 {
			_, err := r.Redrive(r.ctx, r.topic, "g")
			r.must(err)
		}
	}
	r.must(sub.Shutdown(r.ctx))
}

// A group takes over from plain consumers of its name or alias, and any other skips the history.
func newGroupOnAPlainTopic(r *rig) {
	r.createTopic(r.topic, 1)
	r.publish("old", 3)
	plain := plainClient(r.T, r.url, kgo.ConsumerGroup(r.topic+"/legacy"), kgo.ConsumeTopics(r.topic), kgo.DisableAutoCommit())
	first := plain.PollRecords(r.ctx, 1)
	r.must(first.Err())
	r.must(plain.CommitRecords(r.ctx, first.Records()...))

	client := r.open(r.url + "?groups=heir:" + r.topic + "/legacy")
	_, late := r.consume(client, "late", nil, mq.WithConcurrency(1))
	_, heir := r.consume(client, "heir", nil, mq.WithConcurrency(1))
	r.publish("new", 1)
	if late, heir := r.next(late).ID, r.next(heir).ID; late != "new-0" || heir != "old-1" {
		r.Errorf("the groups began with %s and %s, want new-0 and old-1", late, heir)
	}
}

func abortedRecordsStayHidden(r *rig) {
	r.createTopic(r.topic, 1)
	_, seen := r.consume(r.Client, "g", nil, mq.WithConcurrency(1))
	plain := plainClient(r.T, r.url, kgo.TransactionalID(r.topic), kgo.DefaultProduceTopic(r.topic))
	for _, body := range []string{"aborted", "committed"} {
		r.must(plain.BeginTransaction())
		r.must(plain.ProduceSync(r.ctx, kgo.StringRecord(body)).FirstErr())
		r.must(plain.EndTransaction(r.ctx, body == "committed"))
	}
	if body := string(r.next(seen).Body); body != "committed" {
		r.Errorf("the first message is %q", body)
	}
	r.until("the markers count as finished", func() bool {
		stats, err := r.Stats(r.ctx, r.topic, "g")
		r.must(err)
		return stats[0].Ready+stats[0].InFlight == 0
	})
}

func collidingNames(r *rig) {
	names := []string{r.topic + ".a", r.topic + "_a"}
	long := r.topic + strings.Repeat("n", 100)
	client := r.open(r.url + "?partitions=1&topics=" + r.topic + ":" + long)
	for _, name := range append(names, r.topic) {
		_, err := client.Publish(r.ctx, name, mq.Message{Body: []byte(name)})
		r.must(err)
	}
	topics, err := client.Topics(r.ctx)
	r.must(err)
	for native, name := range map[string]string{names[0]: names[0], escaper.Replace(names[1]) + escapedSuffix: names[1], long: r.topic} {
		if body := string(r.records(native, 1)[0].Value); body != name || !slices.Contains(topics, name) {
			r.Errorf("%s holds %q, want %q; listed: %t", native, body, name, slices.Contains(topics, name))
		}
	}
}
