package rocket

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// busyRun is how many messages without a key go to one queue together while a topic
	// is busy. More would save requests, but give them all to one member.
	busyRun = 64
	// A topic is busy when more than burst messages have come faster than one in each quietGap.
	burst, quietGap = 500, time.Millisecond

	// maxBatchBytes bounds a batch, where the broker's own limit is no lower. It
	// counts recordOverhead for what the broker stores around each message.
	maxBatchBytes  = 1 << 20
	recordOverhead = 384

	// largeBody is where batching a message costs the broker more in copies than it saves.
	largeBody = 64 << 10

	producerGroup = "mq"
)

// batchProperties ask that a batch be confirmed only once it is flushed, where the broker does that.
var batchProperties = string(remoting.AppendProperty(nil, primitive.PropertyWaitStoreMsgOk, "true"))

// destination is a topic that is ready to be sent to.
type destination struct {
	*topic
	route   *route
	allowed messageType
}

// envelope is the contents of a send: one message, or a batch of them.
type envelope struct {
	properties, body []byte
	batch            bool
	flag, sysFlag    int
	born             time.Time // zero means now
	producerGroup    string    // of a half message
}

// parcel is the messages that share a request.
type parcel struct {
	to       *destination
	target   target
	messages []*driver.Outgoing
	size     int
	settled  bool
	// inOrder says that it has an undelayed message with a key. A broker runs one
	// socket's requests on several threads, so the next such parcels for the same
	// queue are behind it, and go one by one as each is confirmed.
	inOrder bool
	behind  []parcel
	shrink  shrinking
}

// scratch is room in which to encode a parcel.
type scratch struct{ properties, batch []byte }

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// Publish sends to each broker, and to each topic that is yet to be found, apart from the rest.
func (c *conn) Publish(ctx context.Context, batch []*driver.Outgoing) {
	if slices.ContainsFunc(batch, c.isLabelled) {
		c.publishLabelled(ctx, batch)
		return
	}
	var parcels []parcel
	var searches sync.WaitGroup
	searching := false
	for _, messages := range byAddress(batch) {
		t := c.topicFor(messages[0].To)
		if t.route.Load() != nil && (!c.proxied || t.finding.Load() != nil) {
			parcels = c.pack(ctx, parcels, messages)
			continue
		}
		searching = true
		searches.Go(func() {
			if err := t.awaitSearch(ctx, messages[0].To); err != nil {
				driverkit.FailAll(messages, err)
				complete(messages)
			} else {
				sendApart(ctx, c.pack(ctx, nil, messages))
			}
		})
	}
	if searching || slices.ContainsFunc(parcels, func(p parcel) bool { return p.target.broker != parcels[0].target.broker }) {
		sendApart(ctx, parcels)
	} else {
		send(ctx, parcels)
	}
	searches.Wait()
}

// runLength counts n messages, and returns how many of those without a key are to share
// a queue. A burst goes one a queue in turn, as it may be slow jobs for every member.
// Sustained traffic spreads itself batch by batch, and would pay for the requests.
func (t *topic) runLength(now time.Time, n int) int {
	backlog := max(time.Duration(t.busyUntil.Load()-now.UnixNano()), 0)
	t.busyUntil.Store(now.Add(min(backlog+time.Duration(n)*quietGap, 2*burst*quietGap)).UnixNano())
	if backlog < burst*quietGap {
		return 1
	}
	return busyRun
}

func byAddress(batch []*driver.Outgoing) [][]*driver.Outgoing {
	if len(batch) > 0 && !slices.ContainsFunc(batch, func(m *driver.Outgoing) bool { return m.To != batch[0].To }) {
		return [][]*driver.Outgoing{batch}
	}
	var groups [][]*driver.Outgoing
	index := map[driver.Address]int{}
	for _, m := range batch {
		i, seen := index[m.To]
		if !seen {
			i, index[m.To] = len(groups), len(groups)
			groups = append(groups, nil)
		}
		groups[i] = append(groups[i], m)
	}
	return groups
}

// pack appends parcels for the messages to one address, or fails them.
func (c *conn) pack(ctx context.Context, parcels []parcel, messages []*driver.Outgoing) []parcel {
	to, err := c.resolve(ctx, messages[0].To)
	if err != nil {
		driverkit.FailAll(messages, err)
		return parcels
	}
	var (
		now     = time.Now()
		limit   = min(maxBatchBytes, c.capabilities.MaxSize/2)
		first   = len(parcels)
		open    = map[target]int{} // the parcel that each queue's next message joins
		failed  map[string]bool    // the keys whose later messages must not be sent
		unkeyed target
		run     = to.runLength(now, len(messages))
		left    int // how many more messages go to unkeyed
	)
	for i, m := range messages {
		delayed := m.DueAt.After(now)
		inOrder := m.Key != "" && !delayed
		// The broker ignores a timer inside a batch, and loses a batch that has one.
		alone := delayed || to.allowed == typeDelay || len(messages) == 1 || len(m.Body) >= largeBody || m.Native != nil
		queue := unkeyed
		switch m.Err = to.admit(to.allowed, delayed); {
		case m.Err != nil:
		case inOrder:
			if queue, m.Err = to.choose(m.Key); m.Err == nil && failed[m.Key] {
				m.Err = errBehind
			}
		case alone || left == 0:
			queue, m.Err = to.chooseAny(m.Key)
		}
		if m.Err != nil {
			failed = withKeys(failed, messages[i:i+1])
			continue
		}
		if alone {
			if inOrder {
				delete(open, queue)
			}
			parcels = append(parcels, parcel{to: to, target: queue, messages: messages[i : i+1], inOrder: inOrder})
			continue
		}
		if m.Key == "" {
			unkeyed, left = queue, (left+run-1)%run
		}
		size := m.Size() + recordOverhead
		at, started := open[queue]
		if !started || parcels[at].size+size > limit || c.proxied && len(parcels[at].messages) == proxyBatch {
			at, open[queue] = len(parcels), len(parcels)
			parcels = append(parcels, parcel{to: to, target: queue})
		}
		p := &parcels[at]
		p.messages, p.size, p.inOrder = append(p.messages, m), p.size+size, p.inOrder || inOrder
	}
	return parcels[:first+len(lineUp(parcels[first:]))]
}

// withKeys adds the keys of messages to a set, which may be nil.
func withKeys(keys map[string]bool, messages []*driver.Outgoing) map[string]bool {
	if keys == nil {
		keys = map[string]bool{}
	}
	for _, m := range messages {
		if m.Key != "" {
			keys[m.Key] = true
		}
	}
	return keys
}

// lineUp puts each of one topic's parcels that must keep its order behind the
// first for its queue. It returns, in the same array, those that can go at once.
func lineUp(parcels []parcel) []parcel {
	if len(parcels) < 2 {
		return parcels
	}
	front, firsts := parcels[:0], map[target]int{}
	for _, p := range parcels {
		if p.inOrder {
			if at, taken := firsts[p.target]; taken {
				front[at].behind = append(front[at].behind, p)
				continue
			}
			firsts[p.target] = len(front)
		}
		front = append(front, p)
	}
	return front
}
