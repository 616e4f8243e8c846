package rabbit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/rabbit/internal/header"
	"github.com/mq/mq/rabbit/internal/ladder"
	"github.com/mq/mq/rabbit/internal/wire"
)

const (
	// startingTime is enough for the broker to start a queue.
	startingTime = time.Second
	// refusalTime is how long a topic counts as having a full queue.
	refusalTime = time.Minute
)

// shipment is one batch on its way.
type shipment struct {
	*outlet
	knowledge *knowledge
	parcels   []parcel
	wire      []wire.Publication // for the parcels that are being sent, in step with them
	// stopped has the keys with a message that mq will resend, which none may overtake.
	stopped map[sequence]bool
}

type parcel struct {
	*driver.Outgoing
	route   *route
	path    ladder.Path
	pending []*declaration // of what path needs
}

var shipments = sync.Pool{New: func() any { return new(shipment) }}

func (c *conn) Publish(ctx context.Context, batch []*driver.Outgoing) {
	o, err := c.outlet(ctx)
	if err != nil {
		for _, m := range batch {
			m.Err = err
		}
		return
	}
	stop := context.AfterFunc(ctx, func() { _ = o.Close() })
	defer stop()

	s, _ := shipments.Get().(*shipment)
	s.outlet, s.knowledge = o, o.known.Load()
	s.plan(batch)
	ready := s.readyFirst()
	s.send(ready)
	s.send(s.awaitDeclarations(ctx, s.parcels[len(ready):]))
	clear(s.parcels)
	*s = shipment{parcels: s.parcels[:0], wire: s.wire}
	shipments.Put(s)
}

// plan finds each message's way, and starts declaring what is missing of it.
func (s *shipment) plan(batch []*driver.Outgoing) {
	var last destination
	var way *route
	for _, m := range batch {
		p := parcel{Outgoing: m}
		if !m.DueAt.IsZero() {
			p.path = s.pathFor(s.knowledge, m)
		}
		_, keyed := p.sequence()
		to := destination{m.To, p.path != ladder.Path{}, keyed}
		if way == nil || to != last {
			way, last = s.route(s.knowledge, to), to
		}
		if p.route = way; to.delayed {
			p.pending = s.ladder(s.knowledge, p.path)
		}
		s.parcels = append(s.parcels, p)
	}
}

// readyFirst moves to the front, and returns, the parcels that need wait for no
// declaration. Each address's undelayed messages stay in order.
func (s *shipment) readyFirst() []parcel {
	var waiting []parcel
	var late map[driver.Address]bool
	ready := s.parcels[:0]
	for _, p := range s.parcels {
		if len(p.pending) == 0 && !late[p.To] && p.route.succeeded() {
			ready = append(ready, p)
			continue
		}
		if late == nil {
			late = map[driver.Address]bool{}
		}
		if waiting = append(waiting, p); p.path == (ladder.Path{}) {
			late[p.To] = true
		}
	}
	copy(s.parcels[len(ready):], waiting)
	return ready
}

// awaitDeclarations fails and drops the parcels that have no way.
func (s *shipment) awaitDeclarations(ctx context.Context, parcels []parcel) []parcel {
	return slices.DeleteFunc(parcels, func(p parcel) bool {
		p.Err = p.route.wait(ctx)
		for _, d := range p.pending {
			if p.Err == nil {
				p.Err = s.awaitRung(ctx, d, p)
			}
		}
		s.stopIfResent(&p)
		return p.Err != nil
	})
}

// send keeps the parcels in order. The broker answers a body that is too large,
// or an exchange that the user may not write to, by closing the channel, which
// would leave its other messages in doubt. So the first message of each route,
// and any that is larger than all before, goes alone.
func (s *shipment) send(rest []parcel) {
	for len(rest) > 0 {
		safe := max(safeSize, int(s.knowledge.largest.Load()))
		risky := slices.IndexFunc(rest, func(p parcel) bool { return len(p.Body) > safe || !p.route.proven.Load() })
		count := risky
		switch risky {
		case -1:
			count = len(rest)
		case 0:
			count = 1
		}
		s.sendTogether(rest[:count], risky == 0)
		rest = rest[count:]
	}
}

func (s *shipment) sendTogether(parcels []parcel, alone bool) {
	s.wire = s.wire[:0]
	for i := range parcels {
		p := &parcels[i]
		if key, ordered := p.sequence(); ordered && s.stopped[key] {
			p.Err = errBehindResend
			continue
		}
		var m wire.Message
		if m, p.Err = s.encode(p); p.Err == nil {
			s.wire = append(s.wire, wire.Publication{Message: m})
		}
	}
	if alone {
		s.publishAlone(parcels[0].route)
	} else {
		s.publish(s.wire)
	}
	s.retryNacked(parcels)
	results, failed := s.wire, false
	for _, p := range parcels {
		if p.Err != nil {
			continue
		}
		err := results[0].Err
		if results = results[1:]; err != nil {
			p.Err, failed = s.explain(p, err, alone), true
		}
		if alone && (p.Err == nil || errors.Is(p.Err, driver.ErrRejected)) {
			p.route.proven.Store(true)
			s.knowledge.largest.Store(max(s.knowledge.largest.Load(), int64(len(p.Body))))
		}
	}
	if failed {
		s.keepOrder(parcels)
	}
	clear(s.wire)
}

func (s *shipment) publishAlone(way *route) {
	s.publishApart(s.wire)
	if len(s.wire) == 0 || way.ifReturned == nil || !errors.Is(s.wire[0].Err, wire.ErrReturned) {
		return
	}
	if err := s.declare(way.ifReturned).wait(s.client.life); err != nil {
		s.wire[0].Err = fmt.Errorf("%w: %w", wire.ErrNotSent, err)
		return
	}
	s.publishApart(s.wire)
}

// retryNacked gives messages a second try, because a queue refuses them until it
// runs, and of those who declare it at once, all but one are answered, and bind
// it, before then. A topic's other queues get them twice, so a destination whose
// refusals have proved real gets no such try. Nor does a message that was overtaken.
func (s *shipment) retryNacked(parcels []parcel) {
	if !slices.ContainsFunc(s.wire, func(m wire.Publication) bool { return errors.Is(m.Err, wire.ErrNacked) }) {
		return
	}
	sent := slices.DeleteFunc(slices.Clone(parcels), func(p parcel) bool { return p.Err != nil }) // in step with s.wire
	var indexes []int
	overtaken := map[sequence]bool{}
	for i, p := range slices.Backward(sent) {
		key, ordered := p.sequence()
		switch {
		case !errors.Is(s.wire[i].Err, wire.ErrNacked):
			overtaken[key] = overtaken[key] || ordered
		case p.path != ladder.Path{}, !p.route.refusable, ordered && overtaken[key]:
		case time.Since(time.Unix(0, p.route.refusedAt.Load())) > refusalTime:
			indexes = append(indexes, i)
		}
	}
	if indexes == nil || backoff.Sleep(s.client.life, startingTime) != nil {
		return
	}
	slices.Reverse(indexes)
	again := make([]wire.Publication, len(indexes))
	for j, i := range indexes {
		again[j] = s.wire[i]
	}
	s.publishApart(again)
	for j, i := range indexes {
		if err := again[j].Err; errors.Is(err, wire.ErrNacked) {
			sent[i].route.refusedAt.Store(time.Now().UnixNano())
		} else if !errors.Is(err, wire.ErrNotSent) {
			s.wire[i].Err = err
		}
	}
}

func (s *shipment) encode(p *parcel) (m wire.Message, err error) {
	m = wire.Message{Exchange: p.route.exchange, Key: p.route.key, Body: p.Body}
	if m.Properties, err = s.properties(p); err != nil {
		return m, err
	}
	if p.route.theirs && !p.Timestamp.IsZero() {
		m.Timestamp = p.Timestamp.Unix()
	}
	if p.path != (ladder.Path{}) {
		// Declaring took time. If the shorter path needs more of that, the
		// planned one is cut short instead.
		left := max(time.Until(p.DueAt), 1)
		if shorter := ladder.For(left); shorter != p.path && s.knowledge.has(shorter) {
			p.path = shorter
		}
		m.Exchange, m.Key, m.Expiration = ladderName, p.path.Key(*p.route.word.Load()), p.path.Expiration(left)
	}
	return m, nil
}

// properties leaves out what does not fit, if the message is one to salvage.
func (s *shipment) properties(p *parcel) (wire.Properties, error) {
	for m := &p.Message; ; {
		properties, err := header.Encode(m)
		properties.ContentType = cmp.Or(properties.ContentType, s.client.contentType)
		if !p.Salvage || err == nil && s.Fits(&properties) {
			return properties, err
		}
		smaller, shrunk := header.Shrink(*m)
		if !shrunk {
			return properties, err
		}
		m = &smaller
	}
}

// explain says what became of a message that was not confirmed.
func (s *shipment) explain(p parcel, err error, alone bool) error {
	code, text := wire.Refusal(err)
	returned := errors.Is(err, wire.ErrReturned)
	verdict := driver.ErrUnconfirmed
	switch {
	case errors.Is(err, wire.ErrOversize):
		verdict = driver.ErrTooLarge
	case errors.Is(err, wire.ErrNacked) && p.path != ladder.Path{}:
		// A rung is never full. Of those who declare it at once, all but one are answered before it runs.
		verdict = driver.ErrUnavailable
	case errors.Is(err, wire.ErrNacked) && !p.route.refusable:
		return nil // by a listener that has died; the others have it
	case errors.Is(err, wire.ErrNacked):
		// A queue with no leader refuses a new channel's messages, as a full one does.
		if p.route.proven.Load() || time.Now().After(s.electionEnds) {
			verdict = driver.ErrRejected
		}
	case returned && p.route.theirs && p.route.queue == "" && p.path == ladder.Path{}:
		return fmt.Errorf("%w: exchange %q, routing key %q: %w", driver.ErrRejected, p.route.exchange, p.route.key, err)
	case errors.Is(err, wire.ErrNotSent) && (errors.Is(err, driver.ErrDenied) || errors.Is(err, driver.ErrInvalid)):
		return err // from declaring
	case returned, alone && code == amqp.NotFound:
		s.doubt()
		verdict = driver.ErrUnavailable
	case errors.Is(err, wire.ErrNotSent):
		verdict = driver.ErrUnavailable
	case alone && code == amqp.AccessRefused:
		verdict = driver.ErrDenied
	case alone && code == amqp.PreconditionFailed && strings.Contains(text, "message size"):
		verdict = driver.ErrTooLarge
	case alone && code == amqp.PreconditionFailed:
		verdict = driver.ErrInvalid
	default:
		s.doubt() // on the resend, whichever message closed the channel goes alone
	}
	return fmt.Errorf("%w: %w", verdict, err)
}

// doubt makes later batches declare and prove their routes again.
func (s *shipment) doubt() {
	if s.known.Load() == s.knowledge {
		s.forget()
	}
}
