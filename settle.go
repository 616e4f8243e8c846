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
	case r.Action == ActionReject:
		s.log.Error("mq: message dead-lettered", "id", a.id, "attempts", a.number, "error", r.Err)
	case r.Err != nil:
		s.log.Warn("mq: handler failed; message requeued", "id", a.id, "attempts", a.number, "delay", r.Delay, "error", r.Err)
	}
	s.client.settings.hooks.responded(&a.delivery, r)
}

// settle carries out what decide returned.
func (s *subscription) settle(l *lease, r Response) {
	if r.Action == ActionRequeue || r.Action == ActionReject {
		l.Attempts++
	}
	switch r.Action {
	case ActionFinish:
		if s.ack(l); !l.waited {
			l.recycle()
		}
	case ActionReject:
		s.bury(l, r.Err, r.Delay)
	case actionKeep:
		l.dropBody() // there may be very many
		s.holdUntil(l, time.Time{}, true, nil)
	case ActionRequeue, ActionSnooze:
		if l.DueAt = dueAfter(time.Now(), r.Delay); s.mode == driver.Shared {
			s.copyBack(l)
		} else {
			s.retryInPlace(l, l.DueAt)
		}
	}
}

// retryInPlace runs l again at the given time, with no help from the broker.
func (s *subscription) retryInPlace(l *lease, at time.Time) {
	s.holdUntil(l, cmp.Or(at, time.Now()), s.mode != driver.Ordered, func() { s.enqueue(l) })
}

// copyBack returns l to its group as a new message, since no broker keeps a
// count of attempts and a due time for us. If it cannot, l waits here instead.
func (s *subscription) copyBack(l *lease) {
	s.replace(l, &driver.Outgoing{Message: l.Message, To: s.intake.Address}, func() {
		if now := time.Now(); l.DueAt.After(now) {
			s.postpone(l, now)
		} else {
			s.enqueue(l)
		}
	})
}

// bury moves l to the dead letters. delay is for one that is among them already.
func (s *subscription) bury(l *lease, reason error, delay time.Duration) {
	if s.mode == driver.Private {
		s.ack(l)
		return
	}
	out := &driver.Outgoing{Message: l.Message, To: s.intake.DeadLetters, Salvage: true}
	out.Attempts, out.DueAt = 0, dueAfter(time.Now(), delay)
	if !isDeadLetterTopic(s.intake.Topic) {
		out.Headers = with(out.Headers, deadLetterHeaders(s.intake.Address, l.Attempts, reason))
	}
	s.replace(l, out, func() { s.bury(l, reason, delay) })
}

// replace publishes out, and acknowledges l only once that is confirmed. After a
// failure l stays in the broker, and retry is called when a backoff has passed.
func (s *subscription) replace(l *lease, out *driver.Outgoing, retry func()) {
	s.unhold(l)
	l.inQueue.Unlink()
	to := out.To
	l.copy = s.client.publisher.forward(out, func(err error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if l.copy == nil {
			return // the lease has been lost meanwhile
		}
		if l.copy = nil; wasStored(err) {
			s.ack(l)
			return
		}
		l.setbacks++
		s.logAside("mq: message could not be copied; it stays in the broker", l, fmt.Errorf("publish to %s: %w", to.Topic, err))
		s.holdUntil(l, time.Now().Add(setbackDelay.After(l.setbacks)), false, retry)
	})
}
