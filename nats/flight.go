package nats

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq/driver"
)

const (
	// flightSize is mq's largest batch.
	flightSize = 1024
	// maxIdleFlights leaves out those that a stall has added.
	maxIdleFlights = 2 * pipeline
	// maxHeaderSize is the server's limit.
	maxHeaderSize = 1<<16 - 1
)

var errNoStream = fmt.Errorf("%w: no stream answers for the subject", driver.ErrUnavailable)

// flight publishes a batch without waiting between messages, and matches the confirms
// to them. The server may refuse one message and take the next, so those of one key go
// one at a time, or else as an atomic batch. A flight serves batch after batch, which
// spares it any allocation.
type flight struct {
	socket       *socket
	prefix       string   // of the reply subjects
	replyTo      []string // by slot
	replies      chan *natsgo.Msg
	subscription *natsgo.Subscription
	stopWatching func()
	silence      *time.Timer
	encoder      encoder

	slots   []slot
	lastOf  map[chain]int
	deep    []driver.Address // those with a long chain
	awaited int
	early   bool // each result is reported as it comes
	failed  bool // some result was an error
}

// chain is the messages that must be stored in order.
type chain struct {
	to  driver.Address
	key string
}

type slot struct {
	outgoing
	next    int    // the slot that waits for this one, or 0
	depth   int    // how many it waits for
	inBatch bool   // it has gone in an atomic batch
	batch   []int  // the slots of the atomic batch that it commits
	sentTo  string // the subject, while the confirm is awaited
}

func (s *socket) takeFlight(size int) (*flight, error) {
	s.mu.Lock()
	if last := len(s.flights) - 1; last >= 0 && size <= flightSize {
		f := s.flights[last]
		s.flights = s.flights[:last]
		s.mu.Unlock()
		for len(f.replies) > 0 {
			<-f.replies // denials that were meant for others
		}
		return f, nil
	}
	s.mu.Unlock()

	f := &flight{
		socket: s, prefix: s.NewInbox() + ".", replies: make(chan *natsgo.Msg, 2*max(size, flightSize)),
		silence: time.NewTimer(time.Hour), lastOf: map[chain]int{},
	}
	var err error
	if f.subscription, err = s.ChanSubscribe(f.prefix+"*", f.replies); err != nil {
		return nil, err
	}
	f.stopWatching = s.watchDenials(func(subject string) {
		if len(f.replies) < cap(f.replies)/2 { // the rest is for confirms
			f.replies <- &natsgo.Msg{Subject: subject}
		}
	})
	return f, nil
}

// retire keeps the flight for another batch, unless a confirm may still come for this
// one. That is so after any error: a stream's old leader may refuse what the new one stores.
func (f *flight) retire() {
	s, clean := f.socket, !f.failed
	f.silence.Stop()
	clear(f.slots)
	clear(f.lastOf)
	f.slots, f.deep, f.early, f.encoder.Data = f.slots[:0], f.deep[:0], false, nil
	s.mu.Lock()
	if clean = clean && len(s.flights) < maxIdleFlights; clean {
		s.flights = append(s.flights, f)
	}
	s.mu.Unlock()
	if !clean {
		f.stopWatching()
		_ = f.subscription.Unsubscribe()
	}
}

func (f *flight) add(m *driver.Outgoing, r *route) {
	i, added := len(f.slots), slot{outgoing: outgoing{m, r}}
	if m.Key != "" && m.DueAt.IsZero() {
		if before, follows := f.lastOf[chain{m.To, m.Key}]; follows {
			f.slots[before].next, added.depth = i, f.slots[before].depth+1
		}
		if added.depth == atomicDepth && r.atomic && !slices.Contains(f.deep, m.To) {
			f.deep = append(f.deep, m.To)
		}
		f.lastOf[chain{m.To, m.Key}] = i
	}
	f.early = f.early || added.depth > 0 || i > 0 && m.To.Topic != f.slots[0].Topic
	if f.slots = append(f.slots, added); i == len(f.replyTo) {
		f.replyTo = append(f.replyTo, f.prefix+strconv.Itoa(i))
	}
}

// run returns when every message has its result.
func (f *flight) run(ctx context.Context, c *conn, early bool) {
	f.early = f.early || early
	for _, to := range f.deep {
		f.sendAtomic(c, to)
	}
	for i := range f.slots {
		if f.slots[i].depth == 0 && !f.slots[i].inBatch {
			f.send(c, i)
		}
	}
	for f.awaited > 0 {
		if reply := f.await(ctx, c.cfg.WriteTimeout); reply != nil {
			f.take(c, reply)
		} else {
			f.failSent(c, unconfirmed(ctx, f.socket), func(string) bool { return true })
		}
	}
	f.retire()
}

func (f *flight) await(ctx context.Context, timeout time.Duration) *natsgo.Msg {
	select {
	case reply := <-f.replies:
		return reply
	default:
	}
	f.silence.Reset(timeout)
	select {
	case reply := <-f.replies:
		return reply
	case <-f.silence.C:
	case <-f.socket.life.Done():
	case <-ctx.Done():
	}
	return nil
}

func (f *flight) send(c *conn, i int) {
	m, e := &f.slots[i], &f.encoder
	e.encode(&m.Message)
	e.Subject, e.Reply = m.target(c), f.replyTo[i]
	if m.scheduled {
		e.Subject = m.schedules + rand.Text()
		e.set("Nats-Schedule", "@at "+m.DueAt.Add(-timerStep).UTC().Format(time.RFC3339Nano))
		e.set("Nats-Schedule-Target", m.subject)
	}
	for m.Salvage && !m.scheduled && !fits(&e.Msg, int(f.socket.MaxPayload())) && e.shrink() {
	}
	switch err := f.socket.PublishMsg(&e.Msg); {
	case err == nil:
		m.sentTo = e.Subject
		f.awaited++
	case errors.Is(err, natsgo.ErrMaxPayload):
		f.finish(c, i, fmt.Errorf("%w: with its headers the message passes the server's max_payload of %d bytes", driver.ErrTooLarge, f.socket.MaxPayload()))
	case errors.Is(err, natsgo.ErrConnectionClosed):
		f.finish(c, i, classify(err, "publish"))
	default:
		f.finish(c, i, fmt.Errorf("%w: %w", driver.ErrUnconfirmed, err))
	}
}

func fits(m *natsgo.Msg, maxPayload int) bool {
	size := m.Size() - len(m.Subject) - len(m.Reply)
	return size <= maxPayload && size-len(m.Data) <= maxHeaderSize
}

func (f *flight) take(c *conn, reply *natsgo.Msg) {
	if reply.Sub == nil {
		f.failSent(c, errDenied(reply.Subject), func(subject string) bool { return subject == reply.Subject })
		return
	}
	i, err := strconv.Atoi(reply.Subject[len(f.prefix):])
	if err != nil || i < 0 || i >= len(f.slots) || f.slots[i].sentTo == "" {
		return
	}
	if isConfirm, err := readConfirm(reply, f.slots[i].confirm); isConfirm && f.slots[i].inBatch {
		f.finishAtomic(c, f.slots[i].batch, err)
	} else if isConfirm {
		f.finish(c, i, err)
	}
}

// readConfirm reports false for the reply of a plain subscriber to the same subject.
func readConfirm(reply *natsgo.Msg, success []byte) (isConfirm bool, result error) {
	if bytes.HasPrefix(reply.Data, success) {
		return true, nil
	}
	if len(reply.Data) == 0 && reply.Header.Get("Status") == "503" {
		return true, errNoStream
	}
	var answer struct {
		Error  *jetstream.APIError
		Stream *string
	}
	if json.Unmarshal(reply.Data, &answer) != nil || answer.Error == nil || answer.Stream == nil {
		return false, nil
	}
	result = classify(answer.Error, "publish")
	if errors.Is(result, driver.ErrNotFound) || driver.Retryable(result) && answer.Error.Code != 429 {
		result = fmt.Errorf("%w: %w", driver.ErrUnconfirmed, answer.Error)
	}
	return true, result
}

func (f *flight) failSent(c *conn, err error, matches func(subject string) bool) {
	for i := range f.slots {
		if subject := f.slots[i].sentTo; subject != "" && matches(subject) {
			f.finish(c, i, err)
		}
	}
}

// finish gives a message its result, and sends the next of its key unless mq is to resend this one.
func (f *flight) finish(c *conn, i int, err error) {
	m := &f.slots[i]
	if m.sentTo != "" {
		m.sentTo = ""
		f.awaited--
	}
	f.failed = f.failed || err != nil
	resent := err != nil && driver.Retryable(err)
	if resent && c.routes.CompareAndDelete(m.destination, m.route) {
		c.forget(m.Topic)
	}
	for {
		if m.Err = err; f.early {
			m.Complete()
		}
		switch {
		case m.next == 0 || f.slots[m.next].inBatch:
			return
		case !resent:
			f.send(c, m.next)
			return
		}
		m, err = &f.slots[m.next], fmt.Errorf("%w: an earlier message of its key is to be sent again", driver.ErrUnavailable)
	}
}
