package kafka

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// Both partitions have a job that does not end, so neither can move to the second member. The
// first must go on serving both, and give one up once it can.
func longJobHoldsUpNoOther(r *rig) {
	r.createTopic(r.topic, 2)
	release := make(chan struct{})
	_, first := r.consume(r.Client, "g", func(ctx context.Context, d *mq.Delivery) error {
		if strings.HasPrefix(d.ID, "long") {
			select {
			case <-release:
			case <-ctx.Done():
			}
		}
		return ctx.Err()
	}, mq.WithConcurrency(32))
	r.publish("long", 16)
	seen := map[string]int{}
	for len(seen) < 16 {
		seen[r.next(first).ID]++
	}

	_, second := r.consume(r.open(r.url), "g", nil)
	for round := range 30 { // they outlast drainTime
		r.publish(fmt.Sprint("short-", round), 8)
		for range 8 {
			seen[r.next(first).ID]++
		}
		time.Sleep(drainTime / 10)
	}
	close(release)
	r.until("the second member has a share", func() bool {
		r.publish(mq.NewID(), 8)
		return len(second) > 0
	})
	for len(first) > 0 || len(second) > 0 {
		select {
		case m := <-first:
			seen[m.ID]++
		case m := <-second:
			seen[m.ID]++
		}
	}
	for id, n := range seen {
		if n != 1 {
			r.Errorf("%s came %d times", id, n)
		}
	}
}

func topicGrows(r *rig) {
	r.createTopic(r.topic, 1)
	_, member := r.consume(r.Client, "g", func(_ context.Context, d *mq.Delivery) error {
		if d.Attempts == 1 {
			return mq.RetryAfter(0, errors.New("declined"))
		}
		return nil
	})
	_, listener := r.consume(r.Client, "all", nil, mq.WithBroadcast())
	plain := plainClient(r.T, r.url)
	ask := kmsg.NewPtrCreatePartitionsRequest()
	ask.Topics = []kmsg.CreatePartitionsRequestTopic{{Topic: r.topic, Count: 3}}
	answer, err := ask.RequestWith(r.ctx, plain)
	r.must(err)
	r.must(kerr.ErrorForCode(answer.Topics[0].ErrorCode))
	hasPartitions := func(name string, n int) func() bool {
		return func() bool {
			t, err := describeTopic(r.ctx, plain, topic{}, name)
			return err == nil && len(t.leaders) == n
		}
	}
	r.until("the topic has grown", hasPartitions(r.topic, 3))

	r.publish("order", 20)
	for range 20 {
		r.next(listener)
		r.next(member)
		r.next(member)
	}
	r.until("the retry topic has followed", hasPartitions(r.topic+".g__mq_retry", len(ladder)+3))
}

func topicIsMadeAgain(r *rig) {
	r.createTopic(r.topic, 1)
	_, seen := r.consume(r.Client, "g", nil)
	r.publish("before", 5)
	for range 5 {
		r.next(seen)
	}
	ask := kmsg.NewPtrDeleteTopicsRequest()
	ask.TopicNames, ask.Topics = []string{r.topic}, []kmsg.DeleteTopicsRequestTopic{{Topic: &r.topic}}
	plain := plainClient(r.T, r.url)
	was, err := describeTopic(r.ctx, plain, topic{}, r.topic)
	r.must(err)
	_, err = ask.RequestWith(r.ctx, plain)
	r.must(err)
	r.until("the topic is gone", func() bool {
		now, err := describeTopic(r.ctx, plain, topic{}, r.topic)
		return errors.Is(err, mq.ErrNotFound) || err == nil && now.id != was.id
	})

	r.publish("after", 1)
	if id := r.next(seen).ID; id != "after-0" {
		r.Errorf("got %s from the new topic", id)
	}
}

// Those that are discarded leave more gaps than a checkpoint has room for.
func TestHandledDeadLettersAreDeleted(t *testing.T) {
	r := newRig(t, testbroker.URL(t, testbroker.Kafka))
	const total = 24_000
	dead := mq.DeadLetterTopic(r.topic, "g")
	sub, _ := r.consume(r.Client, "g", nil)
	r.must(sub.Shutdown(r.ctx))
	if got := r.setting(dead, "retention.ms") + r.setting(r.topic+".g__mq_retry", "retention.ms"); got != "-1-1" {
		r.Errorf("the dead letters' and the retries' retention.ms are %s", got)
	}
	random, kept, letters := rand.New(rand.NewPCG(1, 2)), 0, make([]*kgo.Record, total)
	for i := range letters {
		if letters[i] = (&kgo.Record{Topic: dead, Value: []byte("discard")}); random.IntN(3) == 0 {
			letters[i].Value, kept = []byte("keep"), kept+1
		}
	}
	r.must(plainClient(r.T, r.url).ProduceSync(r.ctx, letters...).FirstErr())

	n, err := r.Discard(r.ctx, r.topic, "g", mq.RedriveIf(func(d *mq.Delivery) bool { return string(d.Body) == "discard" }))
	r.must(err)
	stats, err := r.Stats(r.ctx, r.topic, "g")
	r.must(err)
	if n != total-kept || stats[0].DeadLetters != int64(kept) {
		r.Errorf("discarded %d and left %d, want %d and %d", n, stats[0].DeadLetters, total-kept, kept)
	}
	for _, record := range r.records(dead, kept) {
		if string(record.Value) != "keep" {
			r.Fatalf("offset %d is still stored, and would come back if the offsets expired", record.Offset)
		}
	}
}
