package mqsql

import (
	"context"
	"time"
)

const (
	// A topic starts no more keys while this many of its messages, or bytes, await
	// an answer. That leaves room in the client for the other topics and for the user.
	maxTopicKeys  = maxBatchRows
	maxTopicBytes = maxBatchBytes / 2

	// Nothing more is read while the keys of all topics come to this much.
	maxKeysInFlight  = 6 * maxBatchRows
	maxBytesInFlight = 8 * maxBatchBytes
)

// inFlight is the keys that are being published. A key may outlast its round, so
// that a publish with no answer holds up only its key. It is for one goroutine.
type inFlight struct {
	keys   map[string]*keyBatch
	topics map[string]load // of the first row of each key
	bytes  int             // of all rows
	ended  chan *keyBatch
}

type load struct{ keys, bytes int }

func newInFlight() *inFlight {
	return &inFlight{keys: map[string]*keyBatch{}, topics: map[string]load{}, ended: make(chan *keyBatch, maxBatchRows)}
}

func (f *inFlight) has(orderKey string) bool { return f.keys[orderKey] != nil }

func (f *inFlight) full() bool { return len(f.keys) >= maxKeysInFlight || f.bytes >= maxBytesInFlight }

func (f *inFlight) saturated(topic string) bool {
	return f.topics[topic].keys >= maxTopicKeys || f.topics[topic].bytes >= maxTopicBytes
}

// start runs publish on k, beside the other keys. That lets the client share its writes among them.
func (f *inFlight) start(k *keyBatch, publish func(*keyBatch)) {
	k.started, f.keys[k.orderKey] = time.Now(), k
	f.account(k, +1)
	go func() {
		publish(k)
		f.ended <- k
	}()
}

func (f *inFlight) account(k *keyBatch, sign int) {
	for i, r := range k.rows {
		if f.bytes += sign * r.size; i > 0 {
			continue
		}
		was := f.topics[r.topic]
		if f.topics[r.topic] = (load{was.keys + sign, was.bytes + sign*r.size}); was.keys+sign == 0 {
			delete(f.topics, r.topic)
		}
	}
}

// await returns the keys that have ended, once ctx is done or so many that started
// no earlier than since are among them.
func (f *inFlight) await(ctx context.Context, wanted int, since time.Time) (ended []*keyBatch) {
	for wanted > 0 || len(f.ended) > 0 {
		select {
		case k := <-f.ended:
			delete(f.keys, k.orderKey)
			f.account(k, -1)
			if ended = append(ended, k); !k.started.Before(since) {
				wanted--
			}
		case <-ctx.Done():
			wanted = 0
		}
	}
	return ended
}
