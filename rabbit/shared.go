package rabbit

import (
	"context"
	"math"
	"slices"
	"sync"

	"github.com/mq/mq/driver"
)

// maxShares bounds the consumers that a window which keeps growing leaves behind.
// Hosted brokers allow as few as 10 on a channel, and drop the connection past that.
const maxShares = 6

// shared is a member of an ordinary group, or the reader of a private queue.
//
// A consumer's prefetch is fixed when it starts, and a quorum queue has no limit
// for a whole channel. So the window is the sum of several consumers: it grows
// by adding one, and shrinks by cancelling the latest.
type shared struct {
	*member
	feed    *feed
	private bool
	wake    chan struct{}

	// These are steer's own while it runs.
	shares []share
	met    int // the window that it last caught up with

	mu       sync.Mutex
	window   int
	prefetch int // the sum of shares
	// parked are releases that wait for a consumer to be cancelled, which would get them back.
	parked []driver.Receipt
}

type share struct {
	name     string
	prefetch int
}

func (m *member) joinShared(ctx context.Context, window int, private bool) (driver.Receiver, error) {
	f, err := m.newFeed(ctx, 1, math.MaxInt)
	if err != nil {
		return nil, err
	}
	s := &shared{member: m, feed: f, private: private, window: window, wake: make(chan struct{}, 1)}
	f.fitWindow(window)
	var first *mover
	if err = s.add(ctx, window); err == nil {
		first, err = m.claimBacklog(ctx) // before any group that subscribes later can
	}
	if err != nil {
		f.mute()
		m.client.spawn(f.Close)
		return nil, err
	}
	if m.start(s.steer); private {
		return s, nil
	}
	m.start(func(ctx context.Context) error {
		if first != nil {
			_ = first.move(ctx) // keepUp tries again, and reports
		}
		return m.keepUp(ctx, func() bool { return true })
	})
	return s, nil
}

func (s *shared) Ack(receipts []driver.Receipt) {
	s.feed.settle(receipts, nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.steerIfNeeded()
}

func (s *shared) Release(receipts []driver.Receipt) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.prefetch > s.window {
		s.parked = append(s.parked, receipts...)
		return
	}
	s.feed.settle(nil, receipts)
	s.steerIfNeeded()
}

func (s *shared) SetWindow(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.window = min(n, math.MaxUint16)
	s.feed.fitWindow(n)
	nudge(s.wake)
}

func (s *shared) steerIfNeeded() {
	if s.prefetch != s.window {
		nudge(s.wake)
	}
}

// steer keeps the consumers in step with the window.
func (s *shared) steer(ctx context.Context) error {
	for {
		select {
		case <-s.wake:
		case <-s.feed.Done():
			return s.feed.Err()
		case <-ctx.Done():
			return nil
		}
		// A request under way is seen through, so that Close knows every consumer.
		if err := s.step(s.client.life); err != nil {
			return err
		}
	}
}

// step adds or cancels a consumer if the window calls for it, and then asks for another step.
func (s *shared) step(ctx context.Context) error {
	s.mu.Lock()
	window, prefetch := s.window, s.prefetch
	if prefetch <= window {
		s.unpark()
	}
	s.mu.Unlock()

	carried := s.carried()
	switch room := window - prefetch - carried; {
	case room < 0 && prefetch > 0:
		defer nudge(s.wake)
		return s.drop(ctx)
	case room > 0 && (window != s.met || carried == 0 || prefetch == 0 || room*(s.maxShares()-2) >= window):
		// Room that comes back as carried deliveries are settled is taken in so few
		// steps that there are consumers for them all.
		defer nudge(s.wake)
		return s.add(ctx, room)
	default:
		s.met = window
		return nil
	}
}

// carried counts the unsettled deliveries of cancelled consumers.
func (s *shared) carried() (count int) {
	s.feed.mu.Lock()
	defer s.feed.mu.Unlock()
	for _, l := range s.feed.loans {
		if !l.finished && !slices.ContainsFunc(s.shares, func(s share) bool { return s.name == l.consumer }) {
			count++
		}
	}
	return count
}

func (s *shared) add(ctx context.Context, prefetch int) error {
	if len(s.shares) >= s.maxShares() { // start afresh
		return s.dropAll(ctx)
	}
	s.mu.Lock()
	s.prefetch += prefetch
	s.mu.Unlock()
	name, err := s.feed.consume(ctx, s.queue, prefetch)
	s.shares = append(s.shares, share{name, prefetch})
	return err
}

func (s *shared) maxShares() int { return int(s.client.maxConsumers.Load()) }

func (s *shared) drop(ctx context.Context) error {
	last := s.shares[len(s.shares)-1]
	s.shares = s.shares[:len(s.shares)-1]
	err := s.feed.cancel(ctx, last.name)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.prefetch -= last.prefetch
	return err
}

func (s *shared) dropAll(ctx context.Context) (err error) {
	for len(s.shares) > 0 && err == nil {
		err = s.drop(ctx)
	}
	return err
}

func (s *shared) unpark() {
	if len(s.parked) > 0 {
		s.feed.settle(nil, s.parked)
		s.parked = nil
	}
}

func (s *shared) Close(ctx context.Context) error {
	s.feed.mute()
	s.feed.acknowledgeAll()
	return s.quit(ctx, func(ctx context.Context) (err error) {
		if s.private {
			s.feed.Close()
			if s.wire.Broken() {
				return nil
			}
			return s.deleteQueue()
		}
		defer s.feed.Close()
		if s.feed.Err() != nil { // Fail has said so, or nothing is left to hand back
			return nil
		}
		if err = s.dropAll(ctx); err == nil {
			err = s.feed.sync(ctx, s.queue)
		}
		s.unpark()
		return err
	})
}
