package rocket

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

// A broker confirms a commit once it is in the log. One thread then enters the log, in
// order, in the queues and the index, and the broker learns of its own outcomes from one
// of those queues. So while that thread is behind, the broker asks about halves that it
// has committed, and its index denies the commits. The index is believed only once a
// marker that was sent after the question has reached its queue.

const (
	// headerOrigin is an adopted half's [origin].
	headerOrigin = driver.ReservedPrefix + "tx-origin"

	// longestSearch is how long the checks of a broker's halves wait for it to answer.
	// It may never come back, and a duplicate is better than no message.
	longestSearch = 5 * time.Minute
)

// origin says where the commit of a half would be, and tells it from others of its ID.
type origin struct{ broker, topic, token string }

func (o origin) String() string { return o.token + " " + o.topic + " " + o.broker }

// commitFinder looks for the commits of one producer group.
type commitFinder struct {
	client *conn
	// markers is a topic that the group may write, and whose readers ignore a marker.
	markers string

	indexesMu sync.Mutex
	indexes   map[string]*indexState // by broker
}

// indexState is what is known of one broker's index.
type indexState struct {
	// marking is held while a marker is under way, and guards completeTo.
	marking    chan struct{}
	completeTo time.Time
	// The first and the latest of the failures in a row, under indexesMu.
	failingSince, failedAt time.Time
}

func (f *commitFinder) HasCommitted(ctx context.Context, half *driver.Message) (bool, error) {
	parts := strings.SplitN(half.Headers[headerOrigin], " ", 3)
	if len(parts) < 3 { // a stock producer prepared it, or an earlier release adopted it
		return false, nil
	}
	at := origin{token: parts[0], topic: parts[1], broker: parts[2]}
	committed, err := f.find(ctx, at, half.ID)
	if ctx.Err() != nil {
		return committed, err
	}
	index, now := f.indexOf(at.broker), time.Now()
	f.indexesMu.Lock()
	defer f.indexesMu.Unlock()
	switch {
	case err == nil:
		index.failedAt = time.Time{}
		return committed, nil
	case now.Sub(index.failedAt) > longestSearch:
		index.failingSince = now
		f.client.cfg.Logger.Warn("mq: checks wait for a RocketMQ broker that may have committed their messages", "broker", at.broker, "error", err)
	}
	if index.failedAt = now; now.Sub(index.failingSince) > longestSearch {
		return false, nil
	}
	return false, err
}

func (f *commitFinder) indexOf(broker string) *indexState {
	f.indexesMu.Lock()
	defer f.indexesMu.Unlock()
	if f.indexes[broker] == nil {
		f.indexes[broker] = &indexState{marking: make(chan struct{}, 1)}
	}
	return f.indexes[broker]
}

// find reports whether a commit was confirmed before this call. It says no where the
// user's grants or a deleted topic rule out any other answer.
func (f *commitFinder) find(ctx context.Context, at origin, id string) (bool, error) {
	asked := time.Now()
	ctx, cancel := context.WithTimeout(ctx, f.client.cfg.WriteTimeout)
	defer cancel()
	brokers := f.client.knownBrokers()
	i := slices.IndexFunc(brokers, func(b *broker) bool { return b.name == at.broker })
	if i < 0 {
		return false, fmt.Errorf("%w: broker %s: %w", driver.ErrUnavailable, at.broker, errAbsent)
	}
	s, err := brokers[i].master(ctx)
	if err != nil {
		return false, err
	}
	if err = f.awaitIndex(ctx, s, asked); err != nil && !isDenial(err) && !remoting.Refused(err, remoting.NoSuchTopic) {
		return false, fmt.Errorf("%w: waiting for the index of broker %s: %s", driver.ErrUnavailable, at.broker, err.Error())
	}
	committed, err := s.indexesCommit(ctx, at, id)
	if remoting.Refused(err, remoting.NoPermission) {
		return false, nil
	}
	return committed, explain(err, "searching the index of broker "+at.broker)
}

// awaitIndex returns once the index has all that the broker had confirmed at a time.
// Those who wait together share a marker.
func (f *commitFinder) awaitIndex(ctx context.Context, s *session, upTo time.Time) error {
	index := f.indexOf(s.broker.name)
	select {
	case index.marking <- struct{}{}:
		defer func() { <-index.marking }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if index.completeTo.After(upTo) {
		return nil
	}
	to, err := f.client.resolve(ctx, driver.Address{Topic: f.markers})
	if err != nil {
		return err
	}
	sent := time.Now()
	reply, err := to.sendEncoded(ctx, target{s.broker, 0}, envelope{body: []byte("marker")})
	if !driver.Stored(err) {
		return err
	}
	marker, err := reply.Offset("queueOffset")
	for try := 1; err == nil; try++ {
		var end int64
		end, err = s.bound(ctx, remoting.GetMaxOffset, queueID{to.name, 0}, f.client.namespace.group(listenersOf(f.markers)))
		if end > marker {
			index.completeTo = sent
			return nil
		}
		err = errors.Join(err, driverkit.Sleep(ctx, driverkit.Backoff{First: time.Millisecond, Max: 100 * time.Millisecond}.After(try)))
	}
	return err
}

// fewNamesakes is as many of the largest messages as a frame holds, and mostNamesakes
// as many as a broker returns.
const fewNamesakes, mostNamesakes = 3, 64

// search returns the latest records that have an ID.
func (s *session) search(ctx context.Context, topic, id string, count int) (*remoting.Command, error) {
	return s.ask(ctx, remoting.QueryMessages, remoting.Text("topic", topic), remoting.Text("key", id),
		remoting.Number("maxNum", count), remoting.Text("beginTimestamp", "0"), remoting.Number("endTimestamp", int64(math.MaxInt64)))
}

// indexesCommit reports whether the index has the message of a half yet.
func (s *session) indexesCommit(ctx context.Context, at origin, id string) (bool, error) {
	for count := fewNamesakes; ; {
		reply, err := s.search(ctx, at.topic, id, count)
		if remoting.Refused(err, remoting.NotFound) {
			return false, nil
		}
		if err != nil {
			return false, err
		}
		found := 0
		for rest := reply.Body; len(rest) > 0; found++ {
			var record remoting.Record
			if record, rest, err = remoting.NextRecord(rest); err != nil {
				return false, err
			}
			if string(record.Topic) == at.topic && record.Properties.Get(propertyHalf) == at.token {
				return true, nil
			}
		}
		fitting := min(found*s.maxSize/max(len(reply.Body), 1), mostNamesakes)
		if found < count || fitting <= count {
			return false, nil
		}
		count = fitting
	}
}

// checkSearchable refuses a half message whose commit could not be found, so that mq
// keeps the message itself.
func (t *topic) checkSearchable(ctx context.Context, b *broker) error {
	s, err := b.master(ctx)
	if err != nil {
		return err
	}
	searchable := s.indexes
	if known := t.searchable.Load(); searchable && known != nil {
		searchable = *known
	} else if searchable && t.client.signer.Signs() {
		reply, err := s.search(ctx, t.name, propertyHalf, 1)
		if reply == nil {
			return explain(err, fmt.Sprintf("checking topic %q", t.name))
		}
		searchable = !remoting.Refused(err, remoting.NoPermission)
		t.searchable.Store(new(searchable))
	}
	if !searchable {
		return fmt.Errorf("%w: a half message for topic %q, whose index cannot be read", driver.ErrUnsupported, t.name)
	}
	return nil
}
