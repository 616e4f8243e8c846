package rocket

import (
	"context"
	"fmt"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/wait"
)

// searchWait is how long a batch waits for a topic to be found or made.
const searchWait = 3 * time.Second

// search is a resolve that goes on in the background, for every batch that needs it.
type search struct {
	done chan struct{}
	err  error
}

// awaitSearch resolves an address. If that takes long it fails, so that a publisher
// whose time is up knows that nothing was stored.
func (t *topic) awaitSearch(ctx context.Context, to driver.Address) error {
	c := t.client
	c.mu.Lock()
	s := t.search
	if s == nil || wait.Closed(s.done) {
		s = &search{done: make(chan struct{})}
		t.search = s
		c.tasks.Go(func() {
			defer close(s.done)
			_, s.err = c.resolve(c.tasks.Context(), to)
		})
	}
	c.mu.Unlock()
	select {
	case <-s.done:
		return s.err
	case <-time.After(searchWait):
	case <-ctx.Done():
	}
	return fmt.Errorf("%w: still looking for topic %q", driver.ErrUnavailable, t.name)
}

// resolve creates whatever is missing of an address.
func (c *conn) resolve(ctx context.Context, to driver.Address) (*destination, error) {
	t := c.topicFor(to)
	r := t.current(routeLife)
	var err error
	if r == nil && c.storedIn(to) != to.Topic {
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
