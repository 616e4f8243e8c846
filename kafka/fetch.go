package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	// A receiver fetches while it has under windowsAhead windows and readAhead bytes buffered, at
	// most maxFetch at a time. A broker always sends one whole batch.
	readAhead, minFetch, maxFetch = 3 << 20, 64 << 10, 2 << 20
	// With enough buffered it still looks every glanceEvery at the partitions that have
	// nothing, up to glanceBytes, so that slow work in one does not hide another.
	glanceEvery, glanceBytes = 250 * time.Millisecond, 512 << 10

	// windowsAhead keeps quick handlers busy for as long as a fetch takes.
	windowsAhead = 8

	longestPoll = 2 * time.Second
	// Interrupting a poll costs its connection, so one that is about to return may.
	interruptAfter = 10 * time.Millisecond
	// restAfterError lets the leaders be looked up again.
	restAfterError = 100 * time.Millisecond
)

// fetcher reads a receiver's partitions on one broker. The receiver's mutex guards it.
type fetcher struct {
	broker    int32 // -1 for the partitions that have no leader
	wake      signal
	full      bool
	glancedAt time.Time
	interrupt context.CancelFunc // of the poll under way
	failure   error
	budget    fetchBudget // only its own goroutine uses this
}

// fetchPart is one partition's part in a fetch.
type fetchPart struct {
	topic    *topic
	index    int32
	from     int64
	maxBytes int32
	source   driver.Source

	deliveries []driver.Delivery
	stored     []int64 // the timestamp of each
	upTo       int64
	err        error
}

// fetchParts reads from one broker. It returns an error if that does not answer, and leaves
// any other in its part.
func fetchParts(ctx context.Context, client *kgo.Client, broker int32, parts []*fetchPart, wait time.Duration, maxBytes int, budget *fetchBudget, label string) error {
	if broker < 0 {
		return kerr.LeaderNotAvailable
	}
	ask := kmsg.NewPtrFetchRequest()
	ask.MaxWaitMillis, ask.MinBytes, ask.MaxBytes = int32((wait + time.Millisecond - 1).Milliseconds()), 1, budget.begin(maxBytes)
	ask.IsolationLevel = readCommitted
	for _, part := range parts {
		if last := len(ask.Topics) - 1; last < 0 || ask.Topics[last].Topic != part.topic.name {
			ask.Topics = append(ask.Topics, kmsg.FetchRequestTopic{Topic: part.topic.name, TopicID: part.topic.id})
		}
		p, t := kmsg.NewFetchRequestTopicPartition(), &ask.Topics[len(ask.Topics)-1]
		p.Partition, p.FetchOffset, p.PartitionMaxBytes, part.upTo = part.index, part.from, part.maxBytes, part.from
		t.Partitions = append(t.Partitions, p)
	}
	answer, err := ask.RequestWith(ctx, client.Broker(int(broker)))
	if err != nil {
		return err
	}
	for _, t := range answer.Topics {
		for i := range t.Partitions {
			p := &t.Partitions[i]
			if p.ErrorCode == 0 && len(p.RecordBatches) == 0 {
				continue
			}
			if at := slices.IndexFunc(parts, func(part *fetchPart) bool {
				return part.index == p.Partition && (part.topic.name == t.Topic || t.Topic == "" && part.topic.id == t.TopicID)
			}); at >= 0 {
				parts[at].read(p, budget, label)
			}
		}
	}
	return kerr.ErrorForCode(answer.ErrorCode)
}

func (part *fetchPart) read(answer *kmsg.FetchResponseTopicPartition, budget *fetchBudget, label string) {
	fetched, upTo := kgo.ProcessFetchPartition(kgo.ProcessFetchPartitionOpts{
		Offset: part.from, IsolationLevel: kgo.ReadCommitted(), Topic: part.topic.name, Partition: part.index,
	}, answer, budget, nil)
	records := fetched.Records
	if label != "" {
		records = slices.DeleteFunc(records, func(r *kgo.Record) bool { return !isFor(r, label) })
	}
	if part.upTo = upTo; !errors.Is(fetched.Err, errBudgetSpent) {
		part.err = fetched.Err
	}
	part.deliveries, part.stored = make([]driver.Delivery, len(records)), make([]int64, len(records))
	for i, r := range records {
		decode(r, &part.deliveries[i])
		part.stored[i] = r.Timestamp.UnixMilli()
	}
}

func (r *receiver) leaderLocked(p *partition) int32 {
	return r.group.topics[p.topic].leaders[p.id.index]
}

// interruptFetchLocked has p fetched soon, from where it is now.
func (r *receiver) interruptFetchLocked(p *partition) {
	broker := r.leaderLocked(p)
	f := r.fetchers[broker]
	if f == nil {
		f = &fetcher{broker: broker, wake: make(signal, 1)}
		r.fetchers[broker] = f
		r.fetching.Go(func() { r.keepFetching(r.fetching.Context(), f) })
	}
	if f.wake.notify(); f.interrupt != nil {
		time.AfterFunc(interruptAfter, f.interrupt)
		f.interrupt = nil
	}
}

func (r *receiver) keepFetching(ctx context.Context, f *fetcher) {
	what := fmt.Sprintf("broker %d for %s", f.broker, r.intake.Topic)
	if f.broker < 0 {
		what = "a leader for " + r.intake.Topic
	}
	outage := func(err error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		f.failure = err
		r.reviewReachLocked()
	}
	for idle := time.Duration(0); idle == 0 || f.wake.wait(ctx, idle); {
		if !r.persist(ctx, what, outage, func(ctx context.Context) (err error) {
			idle, err = r.fetch(ctx, f)
			return err
		}) {
			return
		}
	}
}

// fetch makes one request, or says for how long none is needed.
func (r *receiver) fetch(ctx context.Context, f *fetcher) (idle time.Duration, err error) {
	poll, cancel := context.WithCancel(ctx)
	defer cancel()
	r.mu.Lock()
	parts, wait, maxBytes := r.planLocked(f)
	if f.interrupt = nil; len(parts) > 0 && wait > 0 {
		f.interrupt = cancel
	}
	r.mu.Unlock()
	if len(parts) == 0 {
		return max(wait, time.Millisecond), nil
	}

	label := ""
	if r.Addressable() {
		label = r.intake.Group
	}
	if err := fetchParts(poll, r.client, f.broker, parts, wait, maxBytes, &f.budget, label); poll.Err() != nil {
		return 0, nil
	} else if err != nil {
		r.wakeDiscovery.notify()
		return 0, err
	}
	for _, part := range parts {
		if errors.Is(part.err, kerr.OffsetOutOfRange) {
			part.err = r.reposition(ctx, part)
		} else if errors.Is(part.err, kerr.TopicAuthorizationFailed) {
			return 0, classify(part.err, "read "+part.topic.name)
		}
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	f.interrupt = nil
	for _, part := range parts {
		if p := r.sources[part.source]; p != nil {
			r.admitLocked(p, part)
		}
	}
	if r.private() {
		r.started.notify()
	}
	r.deliverLocked()
	return 0, nil
}

// planLocked chooses what to fetch, and how long the broker may wait for it. With nothing
// chosen, that is how long the fetcher may.
func (r *receiver) planLocked(f *fetcher) (parts []*fetchPart, wait time.Duration, maxBytes int) {
	now, count, bytes, brokers := time.Now(), 0, 0, len(r.fetchers)
	var mine []*partition
	for _, p := range r.partitions {
		if p.active() && r.leaderLocked(p) == f.broker {
			if mine = append(mine, p); p.wait == 0 && p.slot.phase == staying {
				count += len(p.buffer)
			}
			bytes += p.bytes
		}
	}
	slices.SortStableFunc(mine, func(a, b *partition) int { return a.fetchedAt.Compare(b.fetchedAt) })
	maxBytes = max(min(2*windowsAhead*r.window*r.typical, maxFetch/brokers), minFetch)
	f.full = count >= windowsAhead*r.window || count > 0 && bytes >= readAhead/brokers

	if wait = longestPoll; f.glancedAt.IsZero() || f.failure != nil {
		wait = 0 // to know soon that the broker answers
	}
	if f.full {
		if wait = time.Until(f.glancedAt.Add(glanceEvery)); wait > 0 {
			return nil, wait, 0
		}
	}
	for _, p := range mine {
		part := &fetchPart{topic: r.group.topics[p.topic], index: p.id.index, from: p.position(), maxBytes: int32(maxBytes), source: p.source}
		wantedAt := p.restUntil
		switch {
		case p.wait > 0:
			if part.maxBytes = rungFetch; len(p.buffer) > 0 {
				wantedAt = later(p.ripeAt(len(p.buffer)-1).Add(time.Millisecond), now.Add(interruptAfter))
			}
		case f.full && (len(p.buffer) > 0 || r.window == 0 || bytes >= glanceBytes/brokers):
			continue
		case p.slot.phase == lingering && len(p.buffer) > 0:
			wantedAt = now.Add(restAfterError)
		}
		if wantedAt.After(now) {
			wait = min(wait, wantedAt.Sub(now))
		} else {
			parts = append(parts, part)
		}
	}
	if f.glancedAt = now; f.full {
		wait = 0
	}
	if len(parts) == 0 && (wait <= 0 || len(mine) == 0) {
		wait = glanceEvery
		if len(mine) == 0 {
			wait = driverkit.Forever
		}
	}
	return parts, wait, maxBytes
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func (r *receiver) admitLocked(p *partition, part *fetchPart) {
	if part.err != nil {
		p.restUntil, p.failures = time.Now().Add(restAfterError), p.failures+1
		r.wakeDiscovery.notify()
	} else {
		p.failures = 0
	}
	if lasting := p.failures >= 20; lasting != (p.failure != nil) {
		if p.failure = nil; lasting {
			p.failure = fmt.Errorf("partition %d of %s: %w", p.id.index, p.id.topic, part.err)
		}
		r.reviewReachLocked()
	}
	if part.upTo <= part.from {
		return
	}
	wanted, bytes, now := part.deliveries[:0], 0, time.Now()
	for i := range part.deliveries {
		// A record from a clock that is ahead must not hold up a rung for that long.
		if d := &part.deliveries[i]; p.admit(int64(d.Receipt.Tag), min(part.stored[i], now.UnixMilli())) != nil {
			bytes, p.lastStored = bytes+d.Size(), part.stored[i]
			if len(wanted) < i {
				part.deliveries[len(wanted)] = *d
			}
			wanted = wanted[:len(wanted)+1]
		}
	}
	p.covered(part.from, part.upTo)
	p.dirty, p.fetchedAt, p.bytes = true, now, p.bytes+bytes
	if len(p.buffer) == 0 {
		p.buffer = wanted
	} else {
		p.buffer = append(p.buffer, wanted...)
	}
	if p.wait > 0 {
		r.wakeMover.notify()
	} else if len(wanted) > 0 {
		r.typical = bytes/len(wanted) + 64
	}
}

// reposition goes on in a partition that does not have the offset that was asked for.
func (r *receiver) reposition(ctx context.Context, part *fetchPart) error {
	id, log := partitionID{part.topic.name, part.index}, r.conn.cfg.Logger
	r.mu.Lock()
	var lastStored int64
	if p := r.sources[part.source]; p != nil {
		lastStored = p.lastStored
	}
	r.mu.Unlock()
	var found [3]int64
	for i, millis := range []int64{earliest, latest, max(lastStored-time.Minute.Milliseconds(), 0)} {
		offsets, err := listOffsets(ctx, r.client, map[partitionID]int64{id: millis})
		if err != nil {
			return err
		}
		found[i] = offsets[id]
	}
	switch oldest, end, recent := found[0], found[1], found[2]; {
	case part.from < oldest:
		if part.upTo = oldest; !part.topic.trimmed {
			log.Error("mq: the broker deleted messages before they were handled", "topic", id.topic, "partition", id.index, "from", part.from, "to", oldest)
		}
	case part.from > end:
		if recent < 0 {
			recent = end
		}
		log.Error("mq: a partition has lost its last messages; reading on from earlier", "topic", id.topic, "partition", id.index, "was", part.from, "now", recent)
		r.mu.Lock()
		defer r.mu.Unlock()
		if p := r.sources[part.source]; p != nil {
			r.loseLocked(p)
			r.openLocked(p, checkpoint{floor: recent})
		}
	}
	return nil
}

// reviewReachLocked tells mq whether some partition cannot be read.
func (r *receiver) reviewReachLocked() {
	var cause error
	reached := false
	for _, p := range r.partitions {
		if f := r.fetchers[r.leaderLocked(p)]; f != nil {
			cause, reached = cmp.Or(cause, f.failure, p.failure), reached || f.failure == nil
		}
	}
	if r.unreachable.Store(cause != nil && !reached); !r.closed {
		r.inbox.Degraded(cause)
	}
}
