package rocket

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

// result is how a broker answered for a parcel.
type result struct {
	*parcel
	err error
}

// sendApart completes each broker's messages as soon as that broker has answered.
func sendApart(ctx context.Context, parcels []parcel) {
	byBroker := map[*broker][]parcel{}
	for _, p := range parcels {
		byBroker[p.target.broker] = append(byBroker[p.target.broker], p)
	}
	var sending sync.WaitGroup
	for _, parcels := range byBroker {
		sending.Go(func() {
			var messages []*driver.Outgoing
			for _, p := range parcels {
				messages = append(messages, p.messages...)
				for _, later := range p.behind {
					messages = append(messages, later.messages...)
				}
			}
			send(ctx, parcels)
			complete(messages)
		})
	}
	sending.Wait()
}

func complete(messages []*driver.Outgoing) {
	for _, m := range messages {
		m.Complete()
	}
}

// send gives the messages of one broker's parcels their outcomes.
func send(ctx context.Context, parcels []parcel) {
	for len(parcels) > 0 {
		parcels = sendRound(ctx, parcels)
	}
}

// sendRound puts every parcel on the wire, waits for the replies, and returns
// the parcels that can go next.
func sendRound(ctx context.Context, parcels []parcel) (next []parcel) {
	results, waiting := make(chan result, len(parcels)), 0
	s, unreachable := parcels[0].target.broker.master(ctx)
	room := scratches.Get().(*scratch)
	for i := range parcels {
		err := unreachable
		if err == nil {
			err = parcels[i].start(ctx, s, room, results)
		}
		if err != nil {
			next = parcels[i].settle(err, next)
		} else {
			waiting++
		}
	}
	scratches.Put(room)

	for ; waiting > 0; waiting-- {
		select {
		case r := <-results:
			next = r.settle(r.to.outcome(s, r.err), next)
		case <-ctx.Done():
			for i := range parcels {
				if p := &parcels[i]; !p.settled {
					p.settle(sendError(ctx.Err(), p.to.name), nil)
				}
			}
			for _, p := range next {
				p.settle(explain(ctx.Err(), "waiting to send"), nil)
			}
			return nil
		}
	}
	return next
}

// start sends the parcel without waiting. Unless it fails, a result will follow.
func (p *parcel) start(ctx context.Context, s *session, room *scratch, results chan<- result) error {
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
			results <- result{p, err}
		}), p.to.name)
	}
	if err != nil {
		<-s.broker.sending
	}
	return err
}

// settle gives the parcel's messages their outcome, or tries them in another
// form if one may have been the cause. It appends to next what can go now.
func (p *parcel) settle(err error, next []parcel) []parcel {
	p.settled = true
	line := p.behind
	switch {
	case driver.Stored(err):
		driverkit.FailAll(p.messages, err)
	case driver.Retryable(err):
		driverkit.FailAll(p.messages, err)
		for _, later := range line {
			driverkit.FailAll(later.messages, errBehind)
		}
		return next
	case len(p.messages) > 1 && blamesAMessage(err):
		singles := make([]parcel, len(p.messages))
		for i := range singles {
			singles[i] = parcel{to: p.to, target: p.target, messages: p.messages[i : i+1], inOrder: p.inOrder}
		}
		if !p.inOrder {
			return append(next, singles...)
		}
		line = append(singles, line...)
	case p.messages[0].Salvage && p.shrink < stripped && errors.Is(err, driver.ErrTooLarge):
		smaller := *p
		smaller.settled, smaller.shrink = false, p.shrink+1
		return append(next, smaller)
	default:
		driverkit.FailAll(p.messages, err)
		line = withoutKeys(line, withKeys(nil, p.messages))
	}
	if len(line) > 0 {
		line[0].behind = line[1:]
		next = append(next, line[0])
	}
	return next
}

// withoutKeys fails the messages that have one of the keys, and returns the rest.
func withoutKeys(line []parcel, keys map[string]bool) (rest []parcel) {
	for _, p := range line {
		messages := p.messages
		p.messages = nil
		for _, m := range messages {
			if keys[m.Key] {
				m.Err = errBehind
			} else {
				p.messages = append(p.messages, m)
			}
		}
		if len(p.messages) > 0 {
			rest = append(rest, p)
		}
	}
	return rest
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
	if err = sendError(err, d.name); driver.Stored(err) {
		s.broker.unreplicated.Store(time.Now().UnixNano())
	}
	return err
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
	if p.shrink == whole {
		e = encodeWhole(room.properties[:0], &m.Message, p.to.allowed)
	} else {
		e = shrink(&m.Message, p.shrink)
	}
	room.properties = e.properties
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

// sendOne sends a copy, which counts as made once consumers will get it.
func (d *destination) sendOne(ctx context.Context, to target, e envelope) error {
	if _, err := d.sendEncoded(ctx, to, e); !driver.Stored(err) {
		return err
	}
	return nil
}

// sendEncoded sends what is encoded already, and waits for the reply.
func (d *destination) sendEncoded(ctx context.Context, to target, e envelope) (*remoting.Command, error) {
	s, err := to.broker.master(ctx)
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
		e.producerGroup = t.client.namespace.prefix + producerGroup
	}
	code, batch := remoting.Send, "false"
	if e.batch {
		code, batch = remoting.SendBatch, "true"
	}
	return &remoting.Request{Code: code, Body: e.body, Fields: []remoting.Field{
		remoting.Text("a", e.producerGroup), remoting.Text("b", t.name),
		remoting.Text("c", templateTopic), remoting.Number("d", t.newQueues()),
		remoting.Number("e", to.queue), remoting.Number("f", e.sysFlag), remoting.Number("g", e.born.UnixMilli()),
		remoting.Number("h", e.flag), remoting.Text("i", string(e.properties)), remoting.Text("j", "0"),
		remoting.Text("m", batch), remoting.Text("n", to.broker.name),
	}}
}
