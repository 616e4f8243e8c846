package work

import (
	"context"
	"math/rand/v2"
	"strconv"
	"sync"
	"time"

	"github.com/mq/mq/bench/internal/contender"
)

// sender publishes until it has sent count messages and duration has passed.
// A failure is the ledger's fault, which ends the run.
type sender struct {
	*run
	client     contender.Client
	goroutines int
	batch      int
	count      int
	duration   time.Duration

	perSecond     int
	delay, jitter time.Duration
	window        chan struct{} // handlers take from it
	timed         bool          // whether to record the latency of calls

	first int64
	began time.Duration
}

func (s sender) send(ctx context.Context) {
	s.first, s.began = s.issued.Load(), s.now()
	var wg sync.WaitGroup
	for range s.goroutines {
		wg.Go(func() {
			if s.Async && s.Shape == Publish {
				s.pipeline(ctx)
			} else {
				s.loop(ctx)
			}
		})
	}
	wg.Wait()
}

func (s *sender) more(ctx context.Context, now time.Duration) bool {
	return (s.issued.Load()-s.first < int64(s.count) || now-s.began < s.duration) && s.fault() == nil && ctx.Err() == nil
}

// fill makes m the message with this number.
func (s *sender) fill(m *contender.Message, number int64, now time.Duration) {
	if m.Delay = s.delay; s.jitter > 0 {
		m.Delay += rand.N(s.jitter)
	}
	if s.Keys > 0 {
		m.Key = strconv.FormatInt(number%int64(s.Keys), 36)
	}
	stamp(m.Body, number, now+m.Delay)
}

func (s *sender) topicOf(number int64) string {
	return s.Topics[number/int64(max(1, s.batch))%int64(len(s.Topics))]
}

// admit waits for the message's turn, and returns the time.
func (s *sender) admit(ctx context.Context, number int64, now time.Duration) time.Duration {
	switch {
	case s.perSecond > 0:
		time.Sleep(s.began + time.Duration(number-s.first+1)*time.Second/time.Duration(s.perSecond) - now)
	case s.window != nil:
		select {
		case s.window <- struct{}{}:
		case <-ctx.Done():
		}
	default:
		return now
	}
	return s.now()
}

func (s *sender) loop(ctx context.Context) {
	msgs := make([]contender.Message, max(1, s.batch))
	for i := range msgs {
		msgs[i].Body = s.newBody()
	}
	for now := s.now(); s.more(ctx, now); {
		number := s.issue(len(msgs))
		called := s.admit(ctx, number, now)
		for i := range msgs {
			s.fill(&msgs[i], number+int64(i), called)
		}
		if s.batch > 0 {
			s.fail(s.client.(contender.Batcher).PublishBatch(ctx, s.topicOf(number), msgs))
		} else {
			s.fail(s.client.Publish(ctx, s.topicOf(number), msgs[0]))
		}
		if now = s.now(); s.timed {
			s.latencies.add(now - called)
		}
	}
}

// pipeline keeps InFlight messages unconfirmed.
func (s *sender) pipeline(ctx context.Context) {
	type slot struct {
		contender.Message
		called time.Duration
		done   func(error)
	}
	free := make(chan *slot, s.InFlight)
	for range s.InFlight {
		m := &slot{Message: contender.Message{Body: s.newBody()}}
		m.done = func(err error) {
			if s.fail(err); s.timed {
				s.latencies.add(s.now() - m.called)
			}
			free <- m
		}
		free <- m
	}
	for now := s.now(); s.more(ctx, now); {
		m, number := <-free, s.issue(1)
		now = s.now()
		m.called = now
		s.fill(&m.Message, number, now)
		s.client.(contender.Pipeliner).PublishAsync(ctx, s.topicOf(number), m.Message, m.done)
	}
	for range s.InFlight {
		<-free
	}
}
