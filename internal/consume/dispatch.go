package consume

import (
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/list"
	"github.com/mq/mq/internal/wait"
)

// attemptsAtOnce are allocated together, which costs less than one by one.
const attemptsAtOnce = 14

// dispatcher is the part of a subscription that gives messages to workers.
type dispatcher struct {
	ready         list.List[lease]
	keys          map[string]*keyQueue
	spareAttempts []Attempt
	keyLimit      int
	started       int // attempts that have no answer yet

	work           sync.Cond
	workers        int
	idle           int
	waking         bool // a worker is on its way to the queue
	workersStopped bool

	batchTimer *time.Timer // set while a batch is filling
}

// enqueueLocked lets l start when its turn comes. A call to wakeWorkerLocked is due.
func (s *Subscription) enqueueLocked(l *lease) {
	if s.joinKeyLocked(l) {
		s.makeReadyLocked(l)
	}
}

func (s *Subscription) makeReadyLocked(l *lease) {
	if l.suspect {
		s.awaitTurnLocked(l)
	} else {
		l.readyAt = s.clock
		s.ready.Push(&l.inQueue, l)
	}
}

// startableLocked returns the next message that may start now, or nil.
func (s *Subscription) startableLocked() *lease {
	switch {
	case s.turn != nil:
		return s.turn
	case s.quarantineTimer == nil && s.startsLocked() > 0 && s.started < s.startLimitLocked():
		return s.ready.Front()
	}
	return nil
}

// nextLocked is startable, unless that message is to wait for its batch to fill.
func (s *Subscription) nextLocked() *lease {
	if s.BatchSize > 0 && !s.batchIsDueLocked() {
		return nil
	}
	return s.startableLocked()
}

// wakeWorkerLocked sends one more worker to the queue, which then does the same. Quick
// handlers so keep few workers awake, and slow ones soon have them all.
func (s *Subscription) wakeWorkerLocked() {
	switch s.askLimiterLocked(); {
	case s.waking || s.workersStopped || s.nextLocked() == nil:
	case s.idle > 0:
		s.waking = true
		s.idle--
		s.work.Signal()
	case s.workers < s.Concurrency:
		s.waking = true
		s.workers++
		s.goroutines.Go(s.worker)
	}
}

func (s *Subscription) worker() {
	var current *Attempt
	var msg driver.Message
	defer func() {
		// A handler can end its goroutine, as t.Fatal does.
		s.mu.Lock()
		defer s.mu.Unlock()
		s.workers--
		if current != nil {
			current.returned = true
			current.concludeIfOverLocked()
		}
	}()

	s.mu.Lock()
	s.waking = false
	for s.advanceClockLocked(); !s.workersStopped; {
		l := s.nextLocked()
		if l == nil {
			s.idle++
			s.work.Wait()
			s.waking = false
			s.advanceClockLocked()
			continue
		}
		if s.dropIfExpiredLocked(l) {
			continue
		}
		if s.BatchSize > 0 {
			s.runBatchLocked()
			continue
		}
		current = s.startLocked(l, &msg)
		s.wakeWorkerLocked()
		s.mu.Unlock()
		current.Run(s.Handle, &msg)
		msg = driver.Message{}
		s.mu.Lock()

		// This worker takes the next message itself.
		waking := s.waking
		s.waking, current.returned = true, true
		current.concludeIfOverLocked()
		s.waking, current = waking, nil
	}
	s.mu.Unlock()
}

func (s *Subscription) stopWorkers() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.workersStopped = true
	wait.StopTimer(&s.batchTimer)
	s.work.Broadcast()
}

// startLocked begins an attempt on l, and fills in the handler's message.
func (s *Subscription) startLocked(l *lease, msg *driver.Message) *Attempt {
	if len(s.spareAttempts) == 0 {
		s.spareAttempts = make([]Attempt, min(s.ready.Len()+1, attemptsAtOnce))
	}
	a := &s.spareAttempts[0]
	s.spareAttempts = s.spareAttempts[1:]
	a.sub, a.session, a.source, a.lease = s, l.session, l.Receipt.Source, l
	a.id, a.number, a.times = l.ID, l.Attempts+1, untimed
	if !l.DueAt.IsZero() || s.Timeout > 0 {
		a.times = &times{dueAt: l.DueAt}
	}
	*msg = l.Message
	msg.Body = l.handlerBody()
	l.inQueue.Unlink()
	s.countBytesLocked(l, 0)
	if l.attempt, l.tried = a, true; l.hasTurn {
		s.turn = nil
	} else if s.Limiter != nil {
		s.tokens--
	}
	s.attempts.Push(&a.node, a)
	if s.started++; s.fitting < 2*s.slotsLocked() {
		wait.Notify(s.wake) // it has made room for another to wait
	}
	if s.Timeout > 0 {
		a.deadline = time.Now().Add(s.Timeout)
		a.timer = time.AfterFunc(s.Timeout, a.timeOut)
	}
	return a
}

// batchIsDueLocked reports whether the waiting messages make a batch, and otherwise has
// them looked at again when they will. Until then they are unstarted, so they use
// up no handler timeout, and a pause or a shutdown hands them back.
func (s *Subscription) batchIsDueLocked() bool {
	first := s.ready.Front()
	if first == nil || s.turn != nil || s.startsLocked() >= min(s.BatchSize, s.startLimitLocked(), max(s.fitting, 1)) {
		return true
	}
	left := s.BatchWait - time.Since(first.received)
	if left > 0 && s.batchTimer == nil {
		s.batchTimer = time.AfterFunc(left, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.batchTimer = nil
			s.wakeWorkerLocked()
		})
	}
	return left <= 0
}

// runBatchLocked starts a batch and sees it through. It releases the mutex meanwhile.
func (s *Subscription) runBatchLocked() {
	var attempts []*Attempt
	msgs := make([]driver.Message, 0, min(s.BatchSize, s.ready.Len()))
	for l := s.startableLocked(); l != nil && len(attempts) < s.BatchSize; l = s.startableLocked() {
		if s.dropIfExpiredLocked(l) {
			continue
		}
		alone := l.hasTurn || l.Attempts > 0 && s.isLast(l.Attempts+1)
		if alone && len(attempts) > 0 {
			break
		}
		msgs = append(msgs, driver.Message{})
		attempts = append(attempts, s.startLocked(l, &msgs[len(attempts)]))
		if alone {
			break
		}
	}
	s.wakeWorkerLocked()

	s.mu.Unlock()
	if len(attempts) > 0 {
		s.HandleBatch(attempts, msgs)
	}
	s.mu.Lock()

	for _, a := range attempts {
		a.returned = true
		a.concludeIfOverLocked()
	}
}
