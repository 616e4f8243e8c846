package rabbit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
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
	// anyLabel stands for all of a topic's labels, which share a route.
	anyLabel = "*"
)

var (
	errBehindResend = fmt.Errorf("%w: an earlier message of its key must be sent again first", driver.ErrUnavailable)
	errStalled      = fmt.Errorf("%w: a queue confirms nothing; it may have lost its majority", driver.ErrUnavailable)

	longestKey = strings.Repeat("k", math.MaxUint8)
)

// batchPart is what a batch has for one destination. Parts go side by side, so that a
// sick queue holds up no other.
type batchPart struct {
	*publisher
	cache    *routeCache
	route    *route
	messages []routed
	wire     []wire.Publication // for the messages that are being sent, in step with them
	// stopped has the keys with a message that mq will resend, which none may overtake.
	stopped map[string]bool
}

type routed struct {
	*driver.Outgoing
	path    ladder.Path
	pending []*declaration // of what path needs
	key     *string        // replaces the route's
	leaves  int64          // the ladder, in Unix milliseconds
}

func (p *routed) delayed() bool { return p.path != ladder.Path{} }

// ordered reports whether the message must be stored in the order of its key.
func (p *routed) ordered() bool { return p.Key != "" && !p.delayed() }

func (c *conn) Publish(ctx context.Context, batch []*driver.Outgoing) {
	o, err := c.publisher(ctx)
	if err != nil {
		driverkit.FailAll(batch, err)
		return
	}
	defer context.AfterFunc(ctx, func() { _ = o.Close() })()
	parts := o.split(batch)
	if len(parts) == 1 {
		parts[0].send(ctx)
		return
	}
	_ = driverkit.Each(parts, func(_ int, s *batchPart) error {
		s.send(ctx)
		for _, p := range s.messages {
			p.Complete()
		}
		return nil
	})
}

// split finds each message's way, and starts declaring what is missing of it.
func (o *publisher) split(batch []*driver.Outgoing) (parts []*batchPart) {
	type partKey struct {
		destination
		waits bool // for a rung
	}
	cache, byKey := o.known.Load(), map[partKey]*batchPart{}
	var s *batchPart
	var last partKey
	for _, m := range batch {
		p := routed{Outgoing: m}
		if !m.DueAt.IsZero() {
			p.path = o.pathFor(cache, m)
		}
		if p.delayed() {
			p.pending = o.ladder(cache, p.path)
		}
		key := partKey{destination{Address: m.To, delayed: p.delayed()}, len(p.pending) > 0}
		if m.To.Group != "" && o.client.traits(m.To.Topic).NoGroups {
			key.Group = anyLabel
		}
		if way, routingKey := o.client.detourOf(m); way != nil {
			key, p.key = partKey{destination: destination{detoured: true, detour: *way}}, new(routingKey)
		}
		if key != last {
			s, last = byKey[key], key
		}
		if s == nil {
			if s = (&batchPart{publisher: o, cache: cache}); parts == nil { // most batches have one part
				s.messages = make([]routed, 0, len(batch))
			}
			byKey[key], parts = s, append(parts, s)
		}
		s.messages = append(s.messages, p)
	}
	for key, s := range byKey {
		key.keyed = slices.ContainsFunc(s.messages, func(p routed) bool { return p.ordered() })
		s.route = o.route(cache, key.destination)
	}
	return parts
}

// send keeps the messages in order. The broker answers a body that is too large,
// or an exchange that the user may not write to, by closing the channel, which
// would leave its other messages in doubt. So the first message of each route,
// and any that is larger than all before, goes alone.
func (s *batchPart) send(ctx context.Context) {
	rest, err := s.messages, s.route.wait(ctx)
	for i := range rest {
		p := &rest[i]
		for _, d := range p.pending {
			if err == nil && p.Err == nil {
				p.Err = s.awaitRung(ctx, d, p)
			}
		}
	}
	for len(rest) > 0 && err == nil {
		safe, count := max(safeSize, int(s.cache.largest.Load())), 1
		switch large := slices.IndexFunc(rest, func(p routed) bool { return len(p.Body) > safe }); {
		case !s.route.proven.Load():
			count, err = s.prove(rest[:1])
		case large == 0:
			s.sendTogether(rest[:1], true)
		default:
			if count = large; large < 0 {
				count = len(rest)
			}
			s.sendTogether(rest[:count], false)
		}
		rest = rest[count:]
	}
	for _, p := range rest {
		p.Err = err
	}
	if s.route.tallied {
		s.record(ctx)
	}
}

// prove sends a message on a route that is new or has stalled, unless another batch
// proves it first, and says how many it sent. Only one is under way at a time, as the
// broker stops reading a connection that has sent a stalled queue a few hundred.
func (s *batchPart) prove(first []routed) (int, error) {
	select {
	case s.route.proving <- struct{}{}:
		defer func() { <-s.route.proving }()
	case <-time.After(s.client.WriteTimeout):
		return 0, errStalled
	}
	if s.route.proven.Load() {
		return 0, nil
	}
	if s.sendTogether(first, true); errors.Is(first[0].Err, wire.ErrTimeout) {
		return 1, errStalled
	}
	return 1, nil
}

func (s *batchPart) sendTogether(messages []routed, alone bool) {
	s.wire = make([]wire.Publication, 0, len(messages))
	sent := make([]*routed, 0, len(messages)) // in step with s.wire
	for i := range messages {
		p := &messages[i]
		if p.ordered() && s.stopped[p.Key] {
			p.Err = errBehindResend
		}
		if p.Err != nil {
			continue
		}
		var m wire.Message
		if m, p.Err = s.encode(p); p.Err == nil {
			s.wire, sent = append(s.wire, wire.Publication{Message: m}), append(sent, p)
		}
	}
	if len(sent) == 0 {
		return
	}
	if alone {
		s.publishAlone()
	} else {
		s.publish(s.wire, func() { s.route.proven.Store(false) })
	}
	s.retryNacked(sent)
	for i, p := range sent {
		if err := s.wire[i].Err; err != nil {
			p.Err = s.explain(p, err, alone)
		}
		if alone && (p.Err == nil || errors.Is(p.Err, driver.ErrRejected)) {
			s.route.proven.Store(true)
			s.cache.largest.Store(max(s.cache.largest.Load(), int64(len(p.Body))))
		}
	}
	s.keepOrder(messages)
}

func (s *batchPart) publishAlone() {
	s.publishApart(s.wire)
	if s.route.ifReturned == nil || !errors.Is(s.wire[0].Err, wire.ErrReturned) {
		return
	}
	if _, err := ensure(s.client.tasks.Context(), s.Conn, s.route.ifReturned...); err != nil {
		s.wire[0].Err = fmt.Errorf("%w: %w", wire.ErrNotSent, err)
		return
	}
	s.publishApart(s.wire)
}

// keepOrder is for messages that went together. One that was not stored, while a
// later one of its key may have been, must not be resent.
func (s *batchPart) keepOrder(messages []routed) {
	if !slices.ContainsFunc(messages, func(p routed) bool { return p.Err != nil }) {
		return
	}
	if s.stopped == nil {
		s.stopped = map[string]bool{}
	}
	overtaken := map[string]bool{}
	for _, p := range slices.Backward(messages) {
		switch {
		case !p.ordered():
			continue
		case overtaken[p.Key] && driver.Retryable(p.Err) && (errors.Is(p.Err, wire.ErrReturned) || errors.Is(p.Err, wire.ErrNacked)):
			p.Err = fmt.Errorf("%w: a queue was missing, and later messages of the key have gone ahead", driver.ErrRejected)
		case p.Err == nil, errors.Is(p.Err, driver.ErrUnconfirmed):
			overtaken[p.Key] = true
		}
		if driver.Retryable(p.Err) {
			s.stopped[p.Key] = true
		}
	}
}

// retryNacked gives messages a second try, because a queue refuses them until it
// runs, and of those who declare it at once, all but one are answered, and bind
// it, before then. A topic's other queues get them twice, so a destination whose
// refusals have proved real gets no such try. Nor does a message that was overtaken.
func (s *batchPart) retryNacked(sent []*routed) {
	if !slices.ContainsFunc(s.wire, func(m wire.Publication) bool { return errors.Is(m.Err, wire.ErrNacked) }) ||
		sent[0].delayed() || !s.route.refusable || time.Since(time.Unix(0, s.route.refusedAt.Load())) < refusalTime {
		return
	}
	var indexes []int
	overtaken := map[string]bool{}
	for i, p := range slices.Backward(sent) {
		if !errors.Is(s.wire[i].Err, wire.ErrNacked) {
			overtaken[p.Key] = p.ordered()
		} else if !overtaken[p.Key] {
			indexes = append(indexes, i)
		}
	}
	if indexes == nil || driverkit.Sleep(s.client.tasks.Context(), startingTime) != nil {
		return
	}
	slices.Reverse(indexes)
	again := make([]wire.Publication, len(indexes))
	for j, i := range indexes {
		again[j].Message = s.wire[i].Message
	}
	s.publishApart(again)
	for j, i := range indexes {
		if err := again[j].Err; errors.Is(err, wire.ErrNacked) {
			s.route.refusedAt.Store(time.Now().UnixNano())
		} else if !errors.Is(err, wire.ErrNotSent) {
			s.wire[i].Err = err
		}
	}
}

func (s *batchPart) encode(p *routed) (m wire.Message, err error) {
	m = wire.Message{Exchange: s.route.exchange, Key: s.route.key}
	if p.key != nil {
		m.Key = *p.key
	} else if m.Key == anyLabel && !s.route.refusable {
		m.Key = p.To.Group
	}
	if m.Publishing, err = s.properties(p); err != nil {
		return m, err
	}
	if p.Native != nil || s.route.theirs {
		s.adapt(&m.Publishing, p)
	}
	if p.delayed() {
		// Declaring took time. If the shorter path needs more of that, the
		// planned one is cut short instead.
		left := max(time.Until(p.DueAt), 1)
		if shorter := ladder.For(left); shorter != p.path && !p.path.IsUrgent() && s.cache.has(shorter) {
			p.path = shorter
		}
		m.Exchange, m.Key, m.Expiration = ladderName, p.path.Key(*s.route.word.Load()), p.path.Expiration(left)
		p.leaves = time.Now().Add(min(left, p.path.Duration())).UnixMilli()
	}
	return m, nil
}

// adapt sets the properties that only other applications' messages have.
func (s *batchPart) adapt(m *amqp.Publishing, p *routed) {
	if s.route.theirs && !header.IsForeign(&p.Message) {
		m.Timestamp = p.Timestamp
	}
	if s.route.theirs && p.To.Group == "" {
		header.Prioritize(m)
	}
	if m.UserId != s.User() { // the broker refuses any other
		m.UserId = ""
	}
	if p.delayed() || s.client.traits(p.To.Topic).DeadLetters {
		header.SetAsideExpiration(m)
	}
	if p.delayed() && !p.path.IsUrgent() {
		header.CapPriority(m, ladder.UsualPriority)
	}
}

// properties leaves out what does not fit, if the message is one to salvage.
func (s *batchPart) properties(p *routed) (amqp.Publishing, error) {
	for m := &p.Message; ; {
		properties, err := header.Encode(m)
		if !header.IsForeign(m) {
			properties.ContentType = cmp.Or(properties.ContentType, s.client.contentType)
		}
		if !p.Salvage || err == nil && s.Check(&wire.Message{Key: longestKey, Publishing: properties}) == nil {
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
func (s *batchPart) explain(p *routed, err error, alone bool) error {
	code, text := wire.Refusal(err)
	returned := errors.Is(err, wire.ErrReturned)
	verdict := driver.ErrUnconfirmed
	switch {
	case errors.Is(err, wire.ErrOversize):
		verdict = driver.ErrTooLarge
	case errors.Is(err, wire.ErrNacked) && p.delayed():
		// A rung is never full. Of those who declare it at once, all but one are answered before it runs.
		verdict = driver.ErrUnavailable
	case (returned || errors.Is(err, wire.ErrNacked)) && !s.route.refusable:
		return nil // nobody listens, or a listener has died and the others have it
	case errors.Is(err, wire.ErrNacked):
		// A queue with no leader refuses a new channel's messages, as a full one does.
		if s.route.proven.Load() || time.Now().After(s.electionEnds) {
			verdict = driver.ErrRejected
		}
	case returned && s.route.theirs && s.route.queue == "" && !p.delayed():
		return fmt.Errorf("%w: exchange %q, routing key %q: %w", driver.ErrRejected, s.route.exchange, *cmp.Or(p.key, &s.route.key), err)
	case errors.Is(err, wire.ErrNotSent) && (errors.Is(err, driver.ErrDenied) || errors.Is(err, driver.ErrInvalid)):
		return err // from declaring
	case returned, alone && code == amqp.NotFound:
		s.doubt()
		verdict = driver.ErrUnavailable
	case errors.Is(err, wire.ErrNotSent):
		verdict = driver.ErrUnavailable
	case errors.Is(err, wire.ErrTimeout):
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
	if s.known.Load() == s.cache {
		s.forget()
	}
}
