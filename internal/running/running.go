// Package running keeps the subscriptions and producers that a client must shut down.
package running

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/wait"
)

// Member runs until it is shut down.
type Member interface {
	Shutdown(ctx context.Context) error
}

// Set is members that are shut down together. The zero value is empty.
type Set struct {
	mu      sync.Mutex
	members map[Member]struct{}
	closed  bool
}

// Start adds what start returns to a set, unless that has been shut down.
func Start[M Member](ctx context.Context, s *Set, start func() (M, error)) (m M, err error) {
	if !s.add(nil) {
		return m, driver.ErrClosed
	}
	if m, err = start(); err != nil || s.add(m) {
		return m, err
	}
	ctx, cancel := wait.Bounded(ctx)
	defer cancel()
	return m, errors.Join(driver.ErrClosed, m.Shutdown(ctx))
}

func (s *Set) add(m Member) (open bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.members == nil {
		s.members = map[Member]struct{}{}
	}
	if m != nil && !s.closed {
		s.members[m] = struct{}{}
	}
	return !s.closed
}

// Remove forgets a member that has ended.
func (s *Set) Remove(m Member) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.members, m)
}

// Members returns those that are running, in no order.
func (s *Set) Members() []Member {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.members))
}

// Shutdown stops the members side by side, and refuses new ones.
func (s *Set) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()

	members := s.Members()
	errs := make([]error, len(members))
	var wg sync.WaitGroup
	for i, m := range members {
		wg.Go(func() { errs[i] = m.Shutdown(ctx) })
	}
	wg.Wait()
	return errors.Join(errs...)
}
