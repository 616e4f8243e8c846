package consume

import (
	"context"
	"fmt"
	"time"

	"github.com/mq/mq/internal/backoff"
)

// tokenLife is how long a start that the Limiter has allowed may stay unused, as through a
// pause. Any later, it would come on top of those that the Limiter allows then.
const tokenLife = time.Second

// throttle is the part of a subscription that waits for its Limiter. A message stays
// unstarted meanwhile, so the wait costs it nothing, and a pause hands it back.
type throttle struct {
	tokens        int // starts that the Limiter has allowed
	lastToken     time.Time
	awaitingToken bool
}

// startsLocked is how many of the ready messages the Limiter allows.
func (s *Subscription) startsLocked() int {
	if s.Limiter == nil {
		return s.ready.Len()
	}
	return min(s.ready.Len(), s.tokens)
}

// wantsTokenLocked is true only while a token would be used at once, since tokens
// that were saved up would break the limit.
func (s *Subscription) wantsTokenLocked() bool {
	return s.tokens < s.ready.Len() && s.attempts.Len()+s.tokens < min(s.slotsLocked(), s.startLimitLocked())
}

func (s *Subscription) askLimiterLocked() {
	if s.Limiter == nil {
		return
	}
	if s.tokens > 0 && s.BatchSize == 0 && time.Since(s.lastToken) > tokenLife { // a batch has to gather them
		s.tokens = 0
	}
	if s.awaitingToken || !s.wantsTokenLocked() {
		return
	}
	s.awaitingToken = true
	s.goroutines.Go(func() {
		err := ErrExited
		defer func() {
			if cause := recover(); cause != nil {
				err = fmt.Errorf("panic: %v", cause)
			}
			s.tookToken(s.intakeOpen, err)
		}()
		err = s.Limiter.Wait(s.intakeOpen)
	})
}

func (s *Subscription) tookToken(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil {
		s.log.Error("mq: the limiter failed; asking again in a second", "error", err)
		_ = backoff.Sleep(ctx, time.Second)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.awaitingToken = false; err == nil {
		s.tokens, s.lastToken = s.tokens+1, time.Now()
	}
	s.wakeWorkerLocked()
}
