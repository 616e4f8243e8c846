package rocket

import (
	"context"
	"fmt"
	"time"

	"github.com/mq/mq/driver"
)

// searchPatience is how long a batch waits for a topic to be found or made.
const searchPatience = 3 * time.Second

// search is a resolve that goes on in the background.
type search struct {
	// impatient ends when Publish stops waiting for it, and done with the search.
	impatient context.Context
	done      chan struct{}
	err       error
}

// awaitSearch resolves an address, but fails if that takes long, since every
// other topic's messages wait meanwhile. A resend finds the outcome.
func (t *topic) awaitSearch(ctx context.Context, to driver.Address) error {
	c := t.client
	c.mu.Lock()
	s, begins := t.search, t.search == nil
	var stop context.CancelFunc
	if begins {
		s = &search{done: make(chan struct{})}
		s.impatient, stop = context.WithTimeout(c.life, searchPatience)
		t.search = s
	}
	c.mu.Unlock()
	if begins && !c.spawn(func() {
		defer stop()
		defer close(s.done)
		if _, s.err = c.resolve(c.life, to); s.err == nil {
			t.endSearch(s)
		}
	}) {
		stop()
		return errClosed
	}
	select {
	case <-s.impatient.Done():
	case <-ctx.Done():
	}
	if !isClosed(s.done) {
		return fmt.Errorf("%w: still looking for topic %q", driver.ErrUnavailable, t.name)
	}
	t.endSearch(s)
	return s.err
}

func (t *topic) endSearch(s *search) {
	t.client.mu.Lock()
	defer t.client.mu.Unlock()
	if t.search == s {
		t.search = nil
	}
}

// resolve creates whatever is missing of an address.
func (c *conn) resolve(ctx context.Context, to driver.Address) (*destination, error) {
	t := c.topicFor(to)
	r := t.current(routeLife)
	var err error
	if r == nil && storedIn(to) != to.Topic {
		// A group's own topic says that its start has been settled, so that comes first.
		if r, err = t.lookUp(ctx); r == nil && err == nil {
			err = c.Declare(ctx, to)
		}
	}
	if r == nil && err == nil {
		r, err = t.ensure(ctx, nil, onFirstUse)
	}
	if err != nil {
		return nil, err
	}
	allowed, err := t.allowedType(ctx, r)
	return &destination{t, r, allowed}, err
}
