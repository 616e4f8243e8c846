package mq

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/mq/mq/driver"
)

// actionKeep is for the library's own subscriptions: the message stays unanswered,
// outside the in-flight limit, and goes back to the broker when they end.
const actionKeep Action = -1

// decide turns an answer into what will happen. It calls the user's retry delay,
// so the mutex is not held.
func (s *subscription) decide(r Response, attempts int) Response {
	if r.Action == ActionRequeue && s.maxAttempts > 0 && attempts >= s.maxAttempts {
		r = Response{Action: ActionReject, Err: cmp.Or(r.Err, errors.New("requeued on its last attempt"))}
	}
	if r.Action == ActionReject {
		r.Err = cmp.Or(r.Err, errors.New("rejected by the handler"))
		if isDeadLetterTopic(s.intake.Topic) {
			r.Delay = DefaultDelay // it stays where it is, and must not spin
		}
	}
	if r.Delay == DefaultDelay {
		r.Delay = s.delayAfter(attempts)
	}
	r.Delay = max(r.Delay, 0)
	if err := checkDelay(r.Delay); err != nil {
		// Nobody is there to refuse, and a shorter delay would mistime the message.
		return Response{Action: ActionReject, Err: errors.Join(err, r.Err)}
	}
	return r
}

// delayAfter survives a retry delay that panics, which would otherwise end the
// process again after every restart.
func (s *subscription) delayAfter(attempts int) (delay time.Duration) {
	defer func() {
		if cause := recover(); cause != nil {
			s.log.Error("mq: the retry delay panicked; using the default", "attempts", attempts, "panic", cause)
			delay = defaultRetryDelay.After(attempts)
		}
	}()
	return s.retryDelay(attempts)
}

// report logs a failure and calls the hooks.
func (s *subscription) report(a *attempt, r Response) {
	switch {
	case r.Action == ActionReject && s.mode == driver.Private:
		s.log.Error("mq: broadcast message given up", "id", a.id, "attempts", a.number, "error", r.Err)
	case r.Action == ActionReject && isDeadLetterTopic(s.intake.Topic):
		s.log.Error("mq: dead letter rejected; it stays where it is", "id", a.id, "attempts", a.number, "error", r.Err)
	case r.Action == ActionReject: // bury says what came of it
	case r.Err != nil:
		s.log.Warn("mq: handler failed; message requeued", "id", a.id, "attempts", a.number, "delay", r.Delay, "error", r.Err)
	}
	s.client.settings.hooks.responded(&a.delivery, r)
}

// settle carries out what decide returned. reason is the text of a rejection.
func (s *subscription) settle(l *lease, r Response, reason string) {
	if r.Action == ActionRequeue || r.Action == ActionReject {
		l.Attempts++
	}
	switch {
	case r.Action == ActionFinish:
		if s.ack(l); !l.waited {
			l.recycle()
		}
	case r.Action == actionKeep:
		l.dropBody() // there may be very many
		s.holdUntil(l, time.Time{}, true, nil)
	case r.Action == ActionReject && !isDeadLetterTopic(s.intake.Topic):
		s.bury(l, reason)
	case s.retriesInPlace():
		l.DueAt = dueAfter(time.Now(), r.Delay)
		s.waitHere(l, cmp.Or(l.DueAt, time.Now()))
	default:
		l.DueAt = dueAfter(time.Now(), r.Delay)
		s.copyBack(l)
	}
}

// waitHere has l resumed at the given time, with no copy in the broker. In a shared
// group it keeps no other message waiting, however many there are: past the room for
// them, it gives up its body and is fetched again.
func (s *subscription) waitHere(l *lease, until time.Time) {
	switch {
	case s.mode != driver.Shared || s.hasExtraRoom():
		s.holdUntil(l, until, s.mode != driver.Ordered, func() { s.resume(l) })
	case l.session.deferrer != nil && !s.retriesInPlace():
		s.deferTo(l, until)
	default:
		l.dropBody()
		s.holdUntil(l, until, true, func() { s.handBack(l) })
	}
}

// copyBack returns l to its group as a new message, since no broker keeps a
// count of attempts and a due time for us.
func (s *subscription) copyBack(l *lease) {
	s.replace(l, &driver.Outgoing{Message: l.Message, To: s.intake.Address})
}

// bury moves l to the dead letters.
func (s *subscription) bury(l *lease, reason string) {
	if s.mode == driver.Private {
		s.ack(l)
		return
	}
	l.rejection = cmp.Or(reason, "no reason given")
	out := &driver.Outgoing{Message: l.Message, To: s.intake.DeadLetters, Salvage: true}
	out.Attempts, out.DueAt = 0, time.Time{}
	out.Headers = with(out.Headers, deadLetterHeaders(s.intake.Address, l.Attempts, l.rejection))
	s.replace(l, out)
}

// replace publishes out, and acknowledges l only once that is confirmed. After a
// failure l stays in the broker, and is resumed when a backoff has passed.
func (s *subscription) replace(l *lease, out *driver.Outgoing) {
	s.unhold(l)
	s.clear(l)
	l.inQueue.Unlink()
	to := out.To
	l.copy = s.client.publisher.forward(out, func(err error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if l.copy == nil {
			return // the lease has been lost meanwhile
		}
		if l.copy = nil; !wasStored(err) {
			l.setbacks++
			s.logAside("mq: message could not be copied; it stays in its group", l, fmt.Errorf("publish to %s: %w", to.Topic, err))
			s.waitHere(l, time.Now().Add(setbackDelay.After(l.setbacks)))
			return
		}
		if l.rejection != "" && !s.internal {
			s.logAside("mq: message dead-lettered", l, errors.New(l.rejection))
		}
		s.ack(l)
	})
}
