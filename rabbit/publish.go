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
	"github.com/mq/mq/driver/driverkit"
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

// batchPart is one batch on its way.
type batchPart struct {
	*publisher
	routeCache *routeCache
	messages   []routed
	wire       []wire.Publication // for the messages that are being sent, in step with them
	// stopped has the keys with a message that mq will resend, which none may overtake.
	stopped map[sequence]bool
}

type routed struct {
	*driver.Outgoing
	route   *route
	path    ladder.Path
	pending []*declaration // of what path needs
}

var batchParts = sync.Pool{New: func() any { return new(batchPart) }}

func (c *conn) Publish(ctx context.Context, batch []*driver.Outgoing) {
	o, err := c.publisher(ctx)
	if err != nil {
		for _, m := range batch {
			m.Err = err
		}
		return
	}
	stop := context.AfterFunc(ctx, func() { _ = o.Close() })
	defer stop()

	s, _ := batchParts.Get().(*batchPart)
	s.publisher, s.routeCache = o, o.known.Load()
	s.plan(batch)
	ready := s.readyFirst()
	s.send(ready)
	s.send(s.awaitDeclarations(ctx, s.messages[len(ready):]))
	clear(s.messages)
	*s = batchPart{messages: s.messages[:0], wire: s.wire}
	batchParts.Put(s)
}

// plan finds each message's way, and starts declaring what is missing of it.
func (s *batchPart) plan(batch []*driver.Outgoing) {
	var last destination
	var way *route
	for _, m := range batch {
		p := routed{Outgoing: m}
		if !m.DueAt.IsZero() {
			p.path = s.pathFor(s.routeCache, m)
		}
		_, keyed := p.sequence()
		to := destination{m.To, p.path != ladder.Path{}, keyed}
		if way == nil || to != last {
			way, last = s.route(s.routeCache, to), to
		}
		if p.route = way; to.delayed {
			p.pending = s.ladder(s.routeCache, p.path)
		}
		s.messages = append(s.messages, p)
	}
}

// readyFirst moves to the front, and returns, the messages that need wait for no
// declaration. Each address's undelayed messages stay in order.
func (s *batchPart) readyFirst() []routed {
	var waiting []routed
	var late map[driver.Address]bool
	ready := s.messages[:0]
	for _, p := range s.messages {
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
	copy(s.messages[len(ready):], waiting)
	return ready
}

// awaitDeclarations fails and drops the messages that have no way.
func (s *batchPart) awaitDeclarations(ctx context.Context, messages []routed) []routed {
	return slices.DeleteFunc(messages, func(p routed) bool {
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

// send keeps the messages in order. The broker answers a body that is too large,
// or an exchange that the user may not write to, by closing the channel, which
// would leave its other messages in doubt. So the first message of each route,
// and any that is larger than all before, goes alone.
func (s *batchPart) send(rest []routed) {
	for len(rest) > 0 {
		safe := max(safeSize, int(s.routeCache.largest.Load()))
		risky := slices.IndexFunc(rest, func(p routed) bool { return len(p.Body) > safe || !p.route.proven.Load() })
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

func (s *batchPart) sendTogether(messages []routed, alone bool) {
	s.wire = s.wire[:0]
	for i := range messages {
		p := &messages[i]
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
		s.publishAlone(messages[0].route)
	} else {
		s.publish(s.wire)
	}
	s.retryNacked(messages)
	results, failed := s.wire, false
	for _, p := range messages {
		if p.Err != nil {
			continue
		}
		err := results[0].Err
		if results = results[1:]; err != nil {
			p.Err, failed = s.explain(p, err, alone), true
		}
		if alone && (p.Err == nil || errors.Is(p.Err, driver.ErrRejected)) {
			p.route.proven.Store(true)
			s.routeCache.largest.Store(max(s.routeCache.largest.Load(), int64(len(p.Body))))
		}
	}
	if failed {
		s.keepOrder(messages)
	}
	clear(s.wire)
}

func (s *batchPart) publishAlone(way *route) {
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
func (s *batchPart) retryNacked(messages []routed) {
	if !slices.ContainsFunc(s.wire, func(m wire.Publication) bool { return errors.Is(m.Err, wire.ErrNacked) }) {
		return
	}
	sent := slices.DeleteFunc(slices.Clone(messages), func(p routed) bool { return p.Err != nil }) // in step with s.wire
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
	if indexes == nil || driverkit.Sleep(s.client.life, startingTime) != nil {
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

func (s *batchPart) encode(p *routed) (m wire.Message, err error) {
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
		if shorter := ladder.For(left); shorter != p.path && s.routeCache.has(shorter) {
			p.path = shorter
		}
		m.Exchange, m.Key, m.Expiration = ladderName, p.path.Key(*p.route.word.Load()), p.path.Expiration(left)
	}
	return m, nil
}

// properties leaves out what does not fit, if the message is one to salvage.
func (s *batchPart) properties(p *routed) (wire.Properties, error) {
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
func (s *batchPart) explain(p routed, err error, alone bool) error {
	code, text := wire.Refusal(err)
	returned := errors.Is(err, wire.ErrReturned)
	verdict := driver.ErrUnconfirmed
	switch {
	case errors.Is(err, wire.ErrOversize):
		verdict = driver.ErrTooLarge
	case errors.Is(err, wire.ErrNacked) && p.path != ladder.Path{}:
		// A rung is never full. Of those who declare it at once, all but one are answered before it runs.
		verdict = driver.ErrUnavailable
	case (returned || errors.Is(err, wire.ErrNacked)) && !p.route.refusable:
		return nil // nobody listens, or a listener has died and the others have it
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
func (s *batchPart) doubt() {
	if s.known.Load() == s.routeCache {
		s.forget()
	}
}
