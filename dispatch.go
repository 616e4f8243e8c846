package mq

import (
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/list"
)

// dispatcher is the part of a subscription that gives messages to workers.
type dispatcher struct {
	ready   list.List[lease]
	owed    list.List[lease] // these start even when the subscription starts nothing else
	lanes   map[string]*lane
	started int // attempts that have no answer yet

	work      sync.Cond
	workers   int
	idle      int
	rousing   bool // a worker is on its way to the queue
	dismissed bool

	batchTimer *time.Timer // set while a batch is filling
}

// lane lines up the messages of one key in an ordered subscription.
type lane struct {
	key    string
	leases list.List[lease]
	busy   bool // an attempt is not over, even if its message is gone
}

// enqueue lets l start when its turn comes. A call to rouse is due.
func (s *subscription) enqueue(l *lease) {
	if s.joinLane(l); l.lane != nil {
		s.advance(l.lane)
	} else {
		s.makeReady(l)
	}
}

func (s *subscription) joinLane(l *lease) {
	if s.mode != driver.Ordered || l.Key == "" || l.lane != nil {
		return
	}
	if l.lane = s.lanes[l.Key]; l.lane == nil {
		if s.lanes == nil {
			s.lanes = map[string]*lane{}
		}
		l.lane = &lane{key: l.Key}
		s.lanes[l.Key] = l.lane
	}
	l.lane.leases.Push(&l.inLane, l)
}

// advance readies the first message of a lane, if nothing is in its way.
func (s *subscription) advance(ln *lane) {
	switch first := ln.leases.Front(); {
	case ln.busy:
	case first == nil:
		delete(s.lanes, ln.key)
	case first.unstarted() && first.hold == nil && !first.hasTurn && !first.inQueue.Linked():
		s.makeReady(first)
		s.rouse()
	}
}

func (s *subscription) makeReady(l *lease) {
	switch {
	case l.suspect:
		s.awaitTurn(l)
	case l.owed:
		s.owed.Push(&l.inQueue, l)
	default:
		s.ready.Push(&l.inQueue, l)
	}
}

func (s *subscription) owe(l *lease) {
	if l.owed = true; l.inQueue.Linked() {
		s.makeReady(l)
	}
}

// startable returns the next message that may start now, or nil.
func (s *subscription) startable() *lease {
	switch {
	case s.turn != nil:
		return s.turn
	case s.owed.Len() > 0 && s.started < s.maxInFlight:
		return s.owed.Front()
	case s.quarantineTimer != nil:
	case s.ready.Len() > 0 && s.started < s.limit():
		return s.ready.Front()
	}
	return nil
}

// next is startable, unless that message is to wait for its batch to fill.
func (s *subscription) next() *lease {
	if s.batch.size > 0 && !s.batchIsDue() {
		return nil
	}
	return s.startable()
}

// rouse sends one more worker to the queue, which then does the same. Quick
// handlers so keep few workers awake, and slow ones soon have them all.
func (s *subscription) rouse() {
	switch {
	case s.rousing || s.dismissed || s.next() == nil:
	case s.idle > 0:
		s.rousing = true
		s.idle--
		s.work.Signal()
	case s.workers < s.concurrency:
		s.rousing = true
		s.workers++
		s.goroutines.Go(s.worker)
	}
}

func (s *subscription) worker() {
	var current *attempt
	defer func() {
		// A handler can end its goroutine, as t.Fatal does.
		s.mu.Lock()
		defer s.mu.Unlock()
		s.workers--
		if current != nil {
			current.returned = true
			current.concludeIfOver()
		}
	}()

	s.mu.Lock()
	s.rousing = false
	for !s.dismissed {
		l := s.next()
		if l == nil {
			s.idle++
			s.work.Wait()
			s.rousing = false
			continue
		}
		if s.batch.size > 0 {
			s.runBatch()
			continue
		}
		current = s.start(l)
		s.rouse()
		s.mu.Unlock()
		current.run()
		s.mu.Lock()

		// This worker takes the next message itself.
		rousing := s.rousing
		s.rousing, current.returned = true, true
		current.concludeIfOver()
		s.rousing, current = rousing, nil
	}
	s.mu.Unlock()
}

func (s *subscription) dismissWorkers() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dismissed = true
	stopTimer(&s.batchTimer)
	s.work.Broadcast()
}

// start begins an attempt on l.
func (s *subscription) start(l *lease) *attempt {
	a := &attempt{
		sub: s, session: l.session, source: l.Receipt.Source, lease: l, lane: l.lane,
		id: l.ID, number: l.Attempts + 1, times: untimed,
	}
	if !l.DueAt.IsZero() || s.timeout > 0 {
		a.times = &times{dueAt: l.DueAt}
	}
	a.delivery = Delivery{
		Message: fromWire(&l.Message, l.lendBody()),
		Topic:   s.intake.Topic, Group: s.group,
		Attempts: a.number, MaxAttempts: s.maxAttempts,
		Timestamp:  l.Timestamp,
		DeadLetter: deadLetterIn(l.Headers),
		attempt:    a,
	}
	l.inQueue.Unlink()
	if l.attempt, l.tried = a, true; l.hasTurn {
		s.turn = nil
	}
	s.attempts.Push(&a.node, a)
	s.started++
	if l.lane != nil {
		l.lane.busy = true
	}
	if se := l.session; s.mode == driver.Ordered && s.client.caps.Log {
		if se.frontier == nil {
			se.frontier = map[driver.Source]uint64{}
		}
		se.frontier[a.source] = max(se.frontier[a.source], l.arrival)
	}
	if s.timeout > 0 {
		a.deadline = time.Now().Add(s.timeout)
		a.timer = time.AfterFunc(s.timeout, a.timeOut)
	}
	return a
}
