package mqsql

import (
	"context"
	"time"
)

const (
	// A topic starts no more lanes while this many of its messages, or bytes, await
	// an answer. That leaves room in the client for the other topics and for the user.
	maxTopicLanes = maxBatchRows
	maxTopicBytes = maxBatchBytes / 2

	// Nothing more is read while the lanes of all topics come to this much.
	maxLanes     = 6 * maxBatchRows
	maxLaneBytes = 8 * maxBatchBytes
)

// inFlight is the lanes that are being published. A lane may outlast its round, so
// that a publish with no answer holds up only its key. It is for one goroutine.
type inFlight struct {
	lanes  map[string]*lane
	topics map[string]load // of the first row of each lane
	bytes  int             // of all rows
	ended  chan *lane
}

type load struct{ lanes, bytes int }

func newInFlight() *inFlight {
	return &inFlight{lanes: map[string]*lane{}, topics: map[string]load{}, ended: make(chan *lane, maxBatchRows)}
}

func (f *inFlight) has(lane string) bool { return f.lanes[lane] != nil }

func (f *inFlight) full() bool { return len(f.lanes) >= maxLanes || f.bytes >= maxLaneBytes }

func (f *inFlight) saturated(topic string) bool {
	return f.topics[topic].lanes >= maxTopicLanes || f.topics[topic].bytes >= maxTopicBytes
}

// start runs publish on l, beside the other lanes. That lets the client share its writes among them.
func (f *inFlight) start(l *lane, publish func(*lane)) {
	l.started, f.lanes[l.name] = time.Now(), l
	f.account(l, +1)
	go func() {
		publish(l)
		f.ended <- l
	}()
}

func (f *inFlight) account(l *lane, sign int) {
	for i, r := range l.rows {
		if f.bytes += sign * r.size; i > 0 {
			continue
		}
		was := f.topics[r.topic]
		if f.topics[r.topic] = (load{was.lanes + sign, was.bytes + sign*r.size}); was.lanes+sign == 0 {
			delete(f.topics, r.topic)
		}
	}
}

// await returns the lanes that have ended, once ctx is done or so many that started
// no earlier than since are among them.
func (f *inFlight) await(ctx context.Context, wanted int, since time.Time) (ended []*lane) {
	for wanted > 0 || len(f.ended) > 0 {
		select {
		case l := <-f.ended:
			delete(f.lanes, l.name)
			f.account(l, -1)
			if ended = append(ended, l); !l.started.Before(since) {
				wanted--
			}
		case <-ctx.Done():
			wanted = 0
		}
	}
	return ended
}
