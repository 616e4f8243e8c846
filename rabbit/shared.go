package rabbit

import (
	"context"
	"math"
	"slices"
	"sync"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/wait"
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
	source  *source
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
	f, err := m.newSource(ctx, 1, math.MaxInt)
	if err != nil {
		return nil, err
	}
	s := &shared{member: m, source: f, private: private, window: window, wake: make(chan struct{}, 1)}
	f.prefetch.Store(int64(window))
	var first *mover
	if err = s.add(ctx, window); err == nil {
		first, err = m.claimBacklog(ctx) // before any group that subscribes later can
	}
	if err != nil {
		f.mute()
		m.client.tasks.Go(f.Close)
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

// Addressable implements [driver.Addressee]: whoever may make a private queue may bind it to its label.
func (s *shared) Addressable() bool { return s.private }

func (s *shared) Ack(receipts []driver.Receipt) {
	s.source.settle(receipts, nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.steerIfNeededLocked()
}

func (s *shared) Release(receipts []driver.Receipt) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.prefetch > s.window {
		s.parked = append(s.parked, receipts...)
		return
	}
	s.source.settle(nil, receipts)
	s.steerIfNeededLocked()
}

func (s *shared) SetWindow(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.window = min(n, math.MaxUint16)
	s.source.prefetch.Store(int64(n))
	wait.Notify(s.wake)
}

func (s *shared) steerIfNeededLocked() {
	if s.prefetch != s.window {
		wait.Notify(s.wake)
	}
}

// steer keeps the consumers in step with the window.
func (s *shared) steer(ctx context.Context) error {
	for {
		select {
		case <-s.wake:
		case <-s.source.Done():
			return s.source.Err()
		case <-ctx.Done():
			return nil
		}
		// A request under way is seen through, so that Close knows every consumer.
		if err := s.step(s.client.tasks.Context()); err != nil {
			return err
		}
	}
}

// step adds or cancels a consumer if the window calls for it, and then asks for another step.
func (s *shared) step(ctx context.Context) error {
	s.mu.Lock()
	window, prefetch := s.window, s.prefetch
	if prefetch <= window {
		s.unparkLocked()
	}
	s.mu.Unlock()

	carried := s.carried()
	switch room := window - prefetch - carried; {
	case room < 0 && prefetch > 0:
		defer wait.Notify(s.wake)
		return s.drop(ctx)
	case room > 0 && (window != s.met || carried == 0 || prefetch == 0 || room*(s.maxShares()-2) >= window):
		// Room that comes back as carried deliveries are settled is taken in so few
		// steps that there are consumers for them all.
		defer wait.Notify(s.wake)
		return s.add(ctx, room)
	default:
		s.met = window
		return nil
	}
}

// carried counts the unsettled deliveries of cancelled consumers.
func (s *shared) carried() (count int) {
	s.source.mu.Lock()
	defer s.source.mu.Unlock()
	for _, l := range s.source.deliveries {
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
	name, err := s.source.consume(ctx, s.queue, prefetch)
	s.shares = append(s.shares, share{name, prefetch})
	return err
}

func (s *shared) maxShares() int { return int(s.client.maxConsumers.Load()) }

func (s *shared) drop(ctx context.Context) error {
	last := s.shares[len(s.shares)-1]
	s.shares = s.shares[:len(s.shares)-1]
	err := s.source.cancel(ctx, last.name)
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

func (s *shared) unparkLocked() {
	if len(s.parked) > 0 {
		s.source.settle(nil, s.parked)
		s.parked = nil
	}
}

func (s *shared) Close(ctx context.Context) error {
	s.source.mute()
	s.source.acknowledgeAll()
	return s.quit(ctx, func(ctx context.Context) (err error) {
		if s.private {
			s.source.Close()
			if s.wire.Broken() {
				return nil
			}
			return s.deleteQueue()
		}
		defer s.source.Close()
		if s.source.Err() != nil { // Fail has said so, or nothing is left to hand back
			return nil
		}
		if err = s.dropAll(ctx); err == nil {
			err = s.source.sync(ctx, s.queue)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.unparkLocked()
		return err
	})
}
