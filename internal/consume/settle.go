package consume

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/stored"
)

// slowCopy is when a message whose copy is not confirmed yet leaves the handlers' window.
const slowCopy = 200 * time.Millisecond

// decide turns an answer into what will happen. It calls the user's retry delay,
// so the mutex is not held.
func (s *Subscription) decide(r Outcome, attempts int) Outcome {
	if r.Action == Requeue && s.isLast(attempts) {
		r = Outcome{Action: Reject, Err: cmp.Or(r.Err, errors.New("requeued on its last attempt"))}
	}
	if r.Action == Reject {
		r.Err = cmp.Or(r.Err, errors.New("rejected by the handler"))
		if stored.IsDeadLetterTopic(s.Queue.Topic) {
			r.Delay = DefaultDelay // it stays where it is, and must not spin
		}
	}
	if r.Delay == DefaultDelay {
		r.Delay = s.delayAfter(attempts)
	}
	r.Delay = max(r.Delay, 0)
	if err := CheckDelay(r.Delay); err != nil {
		// Nobody is there to refuse, and a shorter delay would mistime the message.
		return Outcome{Action: Reject, Err: errors.Join(err, r.Err)}
	}
	return r
}

func (s *Subscription) isLast(attempts int) bool {
	return s.MaxAttempts > 0 && attempts >= s.MaxAttempts
}

// delayAfter survives a retry delay that panics, which would otherwise end the
// process again after every restart.
func (s *Subscription) delayAfter(attempts int) (delay time.Duration) {
	defer func() {
		if cause := recover(); cause != nil {
			s.log.Error("mq: the retry delay panicked; using the default", "attempts", attempts, "panic", cause)
			delay = defaultRetryDelay.After(attempts)
		}
	}()
	return s.RetryDelay(attempts)
}

// report logs a failure and calls the hooks.
func (s *Subscription) report(id string, attempts int, r Outcome) {
	switch {
	case r.Action == Reject && s.Mode == driver.Private:
		s.log.Error("mq: broadcast message given up", "id", id, "attempts", attempts, "error", r.Err)
	case r.Action == Reject && stored.IsDeadLetterTopic(s.Queue.Topic):
		s.log.Error("mq: dead letter rejected; it stays where it is", "id", id, "attempts", attempts, "error", r.Err)
	case r.Action == Reject: // deadLetterLocked says what came of it
	case r.Err != nil:
		s.log.Warn("mq: handler failed; message requeued", "id", id, "attempts", attempts, "delay", r.Delay, "error", r.Err)
	}
	s.Hooks.Responded(attempts, r)
}

// settleLocked carries out what decide returned. reason is the text of a rejection.
func (s *Subscription) settleLocked(l *lease, r Outcome, reason string) {
	if r.Action == Requeue || r.Action == Reject {
		l.Attempts++
	}
	switch {
	case r.Action == Finish:
		if s.ackLocked(l); !l.waited {
			l.recycle()
		}
	case r.Action == Rotate, r.Action == RotateToSpare, r.Action == Keep && s.needsNewCount(l):
		l.Headers = stored.With(l.Headers, map[string]string{stored.Pass: s.Pass})
		s.replaceLocked(l, &driver.Outgoing{Message: l.Message, To: s.Queue, Spare: r.Action == RotateToSpare})
	case r.Action == Keep:
		s.leaveKeyLocked(l)
		l.dropBody() // there may be very many
		s.holdUntilLocked(l, time.Time{}, nil)
	case r.Action == Reject && !stored.IsDeadLetterTopic(s.Queue.Topic):
		s.deadLetterLocked(l, reason)
	case s.retriesInPlace():
		if l.DueAt = DueAfter(time.Now(), r.Delay); !s.dropIfExpiredLocked(l) {
			s.waitHereLocked(l, cmp.Or(l.DueAt, time.Now()))
		}
	default:
		if l.DueAt = DueAfter(time.Now(), r.Delay); !s.dropIfExpiredLocked(l) {
			s.copyBackLocked(l)
		}
	}
}

// waitHereLocked has l resumed at the given time, with no copy in the broker. In a shared
// group it keeps no other message waiting, however many there are: past the room for
// them, it gives up its body and is fetched again.
func (s *Subscription) waitHereLocked(l *lease, until time.Time) {
	if s.Mode != driver.Ordered {
		s.leaveKeyLocked(l)
	}
	switch {
	case s.Mode != driver.Shared || s.canHoldAsideLocked():
		s.holdUntilLocked(l, until, func() { s.resumeLocked(l) })
	case l.session.deferrer != nil && !s.retriesInPlace():
		s.deferToLocked(l, until)
	default:
		s.setAsideLocked(l, false)
		l.dropBody()
		s.holdUntilLocked(l, until, func() { s.handBackLocked(l) })
	}
}

// copyBackLocked returns l to its group as a new message, since no broker keeps a
// count of attempts and a due time for us.
func (s *Subscription) copyBackLocked(l *lease) {
	s.replaceLocked(l, &driver.Outgoing{Message: l.Message, To: s.Queue})
}

// deadLetterLocked moves l to the dead letters.
func (s *Subscription) deadLetterLocked(l *lease, reason string) {
	if s.Mode == driver.Private {
		s.ackLocked(l)
		return
	}
	l.rejection = cmp.Or(reason, "no reason given")
	s.replaceLocked(l, stored.DeadLetterOf(l.Message, s.Queue, l.rejection))
}

// replaceLocked publishes out, and acknowledges l only once that is confirmed. After a
// failure l stays in the broker, and is resumed when a backoff has passed.
func (s *Subscription) replaceLocked(l *lease, out *driver.Outgoing) {
	s.unholdLocked(l)
	s.clearSuspectLocked(l)
	l.inQueue.Unlink()
	s.countBytesLocked(l, 0)
	if s.Mode != driver.Ordered {
		s.leaveKeyLocked(l)
		s.setAsideLocked(l, false)
	}
	to := out.To
	slow := time.AfterFunc(slowCopy, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if l.copy != nil && s.canHoldAsideLocked() {
			s.countBytesLocked(l, l.footprint())
			s.setAsideLocked(l, true)
		}
	})
	l.copy = s.broker.Copier.Forward(out, func(err error) {
		slow.Stop()
		s.mu.Lock()
		defer s.mu.Unlock()
		if l.copy == nil {
			return // the lease has been lost meanwhile
		}
		if l.copy = nil; !driver.Stored(err) {
			l.copyFailures++
			s.logErrorLocked("mq: message could not be copied; it stays in its group", l, fmt.Errorf("publish to %s: %w", to.Topic, err))
			s.waitHereLocked(l, time.Now().Add(copyBackoff.After(l.copyFailures)))
			return
		}
		if l.rejection != "" && s.Hooks != nil {
			s.logErrorLocked("mq: message dead-lettered", l, errors.New(l.rejection))
		}
		s.ackLocked(l)
	})
}
