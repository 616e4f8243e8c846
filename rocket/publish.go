package rocket

import (
	"context"
	"fmt"
	"hash/fnv"
	"slices"
	"sync"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// spread is how many messages without a key go to one queue together. More
	// would save requests, but give them all to one member.
	spread = 64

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
	sysFlag          int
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
}

// scratch is room in which to encode a parcel.
type scratch struct{ properties, batch []byte }

var scratches = sync.Pool{New: func() any { return new(scratch) }}

func (c *conn) Publish(ctx context.Context, batch []*driver.Outgoing) {
	var parcels []parcel
	var unresolved sync.WaitGroup
	for _, messages := range byAddress(batch) {
		if t := c.topicFor(messages[0].To); t.route.Load() != nil && (!c.proxied || t.finding.Load() != nil) {
			parcels = c.pack(ctx, parcels, messages)
		} else {
			unresolved.Go(func() {
				if err := t.awaitSearch(ctx, messages[0].To); err != nil {
					fail(messages, err)
				} else {
					c.send(ctx, c.pack(ctx, nil, messages))
				}
			})
		}
	}
	c.send(ctx, parcels)
	unresolved.Wait()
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
		fail(messages, err)
		return parcels
	}
	var (
		now     = time.Now()
		limit   = min(maxBatchBytes, c.capabilities.MaxSize/2)
		open    = map[target]int{} // the parcel that each queue's next message joins
		unkeyed target
		left    int // how many more messages go to unkeyed
	)
	for i, m := range messages {
		delayed := m.DueAt.After(now)
		if m.Err = to.admit(to.allowed, delayed); m.Err != nil {
			continue
		}
		// The broker ignores a timer inside a batch, and loses a batch that has one.
		alone := delayed || to.allowed == typeDelay || len(messages) == 1 || len(m.Body) >= largeBody
		queue := unkeyed
		if m.Key != "" || alone || left == 0 {
			if queue, m.Err = to.choose(m.Key); m.Err != nil {
				continue
			}
		}
		if alone {
			parcels = append(parcels, parcel{to: to, target: queue, messages: messages[i : i+1]})
			continue
		}
		if m.Key == "" {
			unkeyed, left = queue, (left+spread-1)%spread
		}
		size := m.Size() + recordOverhead
		at, started := open[queue]
		if !started || parcels[at].size+size > limit {
			at, open[queue] = len(parcels), len(parcels)
			parcels = append(parcels, parcel{to: to, target: queue})
		}
		parcels[at].messages = append(parcels[at].messages, m)
		parcels[at].size += size
	}
	return parcels
}

// choose returns the queue for a message. A key always has the same one, since
// some group may be ordered, and hashes to it as in the stock client. A broker
// that is down is tried only if there is no other to keep waiting.
func (d *destination) choose(key string) (target, error) {
	targets := d.route.targets
	if len(targets) == 0 {
		d.current(doubtedRouteLife)
		return target{}, fmt.Errorf("%w: no broker lets topic %q be written", driver.ErrUnavailable, d.name)
	}
	var n uint32
	if key == "" {
		n = d.turn.Add(1)
	} else {
		hash := fnv.New32a()
		_, _ = hash.Write([]byte(key))
		n = hash.Sum32()
	}
	first := targets[n%uint32(len(targets))]
	if first.broker.usable() {
		return first, nil
	}
	d.current(doubtedRouteLife)
	others := slices.DeleteFunc(slices.Clone(targets), func(t target) bool { return t.broker.down.Load() })
	switch {
	case len(others) == 0:
		return first, nil
	case key == "":
		return others[n%uint32(len(others))], nil
	}
	return target{}, fmt.Errorf("%w: broker %s, which has this key's queue, is down", driver.ErrUnavailable, first.broker.name)
}

// result is how a broker answered for a parcel.
type result struct {
	*parcel
	session *session
	err     error
}

// send puts every parcel on the wire, and then waits for the replies.
func (c *conn) send(ctx context.Context, parcels []parcel) {
	results, waiting := make(chan result, len(parcels)), 0
	room := scratches.Get().(*scratch)
	// Each broker's session is fetched once, so that a batch waits for one dial at most.
	type link struct {
		session *session
		err     error
	}
	links := map[*broker]link{}
	for i := range parcels {
		p := &parcels[i]
		l, fetched := links[p.target.broker]
		if !fetched {
			l.session, l.err = p.target.broker.session(ctx)
			links[p.target.broker] = l
		}
		err := l.err
		if err == nil {
			err = p.post(ctx, l.session, room, results)
		}
		if p.settled = err != nil; p.settled {
			fail(p.messages, err)
		} else {
			waiting++
		}
	}
	scratches.Put(room)

	var singles []parcel
	for ; waiting > 0; waiting-- {
		select {
		case r := <-results:
			r.settled = true
			if r.err != nil {
				singles = r.refused(r.to.outcome(r.session, r.err), singles)
			}
		case <-ctx.Done():
			for _, p := range parcels {
				if !p.settled {
					fail(p.messages, sendError(ctx.Err(), p.to.name))
				}
			}
			waiting = 0
		}
	}
	if len(singles) > 0 {
		c.send(ctx, singles)
	}
}

// post sends the parcel without waiting. Unless it fails, a result will follow.
func (p *parcel) post(ctx context.Context, s *session, room *scratch, results chan<- result) error {
	if err := s.broker.reserve(ctx); err != nil {
		return err
	}
	e, err := p.encode(room, s) // only now, as it fixes the delay
	if err == nil {
		err = sendError(s.Go(p.to.sendRequest(p.target, e), func(reply *remoting.Command, err error) {
			<-s.broker.sending
			if err == nil {
				err = reply.Err()
			}
			results <- result{p, s, err}
		}), p.to.name)
	}
	if err != nil {
		<-s.broker.sending
	}
	return err
}

// refused fails the parcel's messages, or appends each to singles if one of
// them may have been the cause.
func (p *parcel) refused(err error, singles []parcel) []parcel {
	if len(p.messages) == 1 || !blamesAMessage(err) {
		fail(p.messages, err)
		return singles
	}
	for i := range p.messages {
		singles = append(singles, parcel{to: p.to, target: p.target, messages: p.messages[i : i+1]})
	}
	return singles
}

// outcome is sendError, and steers later messages away from the failure.
func (d *destination) outcome(s *session, err error) error {
	if err == nil {
		return nil
	}
	d.heed(err)
	if s.Broken() || remoting.Refused(err, remoting.ServiceNotAvailable) || remoting.Refused(err, remoting.GoAway) {
		s.broker.down.Store(true)
	}
	return sendError(err, d.name)
}

func fail(messages []*driver.Outgoing, err error) {
	for _, m := range messages {
		m.Err = err
	}
}

func (p *parcel) encode(room *scratch, s *session) (e envelope, err error) {
	if len(p.messages) > 1 {
		room.batch = room.batch[:0]
		for _, m := range p.messages {
			room.properties, e.body = encode(room.properties[:0], &m.Message)
			room.batch = remoting.AppendBatchItem(room.batch, room.properties, e.body)
		}
		room.properties = append(room.properties[:0], batchProperties...)
		return envelope{properties: p.to.allowed.appendMark(room.properties), body: room.batch, batch: true}, nil
	}
	m := p.messages[0]
	room.properties, e.body = encode(room.properties[:0], &m.Message)
	if len(e.body) > s.maxSize {
		return e, fmt.Errorf("%w: the message takes %d bytes, and the maxMessageSize of broker %s is %d",
			driver.ErrTooLarge, len(e.body), s.broker.name, s.maxSize)
	}
	if wait := time.Until(m.DueAt); !m.DueAt.IsZero() && wait > 0 {
		e.properties, err = s.appendDelay(room.properties, wait, p.to.client.capabilities.DelayMargin)
	} else {
		e.properties = p.to.allowed.appendMark(room.properties)
	}
	return e, err
}

// sendOne sends what is encoded already, and waits for the reply.
func (d *destination) sendOne(ctx context.Context, to target, e envelope) (*remoting.Command, error) {
	s, err := to.broker.session(ctx)
	if err == nil {
		err = to.broker.reserve(ctx)
	}
	if err != nil {
		return nil, err
	}
	defer func() { <-to.broker.sending }()
	e.properties = d.allowed.appendMark(e.properties)
	reply, err := s.Call(ctx, d.sendRequest(to, e))
	return reply, d.outcome(s, err)
}

// sendRequest fills in the fields of RocketMQ's SendMessageRequestHeaderV2.
func (t *topic) sendRequest(to target, e envelope) *remoting.Request {
	if e.born.IsZero() {
		e.born = time.Now()
	}
	if e.producerGroup == "" {
		e.producerGroup = string(t.client.namespace) + producerGroup
	}
	code, batch := remoting.Send, "false"
	if e.batch {
		code, batch = remoting.SendBatch, "true"
	}
	return &remoting.Request{Code: code, Body: e.body, Fields: []remoting.Field{
		remoting.Text("a", e.producerGroup), remoting.Text("b", t.name),
		remoting.Text("c", templateTopic), remoting.Number("d", t.client.queues),
		remoting.Number("e", to.queue), remoting.Number("f", e.sysFlag), remoting.Number("g", e.born.UnixMilli()),
		remoting.Text("h", "0"), remoting.Text("i", string(e.properties)), remoting.Text("j", "0"),
		remoting.Text("m", batch), remoting.Text("n", to.broker.name),
	}}
}
