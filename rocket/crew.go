package rocket

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
)

const (
	// rosterPeriod is how often a crew looks for brokers that have come or gone.
	rosterPeriod = 2 * time.Second
	// heartbeatPeriod is well inside the two minutes for which a heartbeat counts.
	heartbeatPeriod = 10 * time.Second
)

// post is a presence on one broker. It has a socket of its own, because a
// broker knows a group's members by their sockets.
type post interface {
	// join connects. If it fails, it leaves nothing open.
	join(ctx context.Context) error
	// serve works until the connection breaks, ctx ends or quit is closed, and
	// then closes the connection. After quit it first leaves in good order.
	serve(ctx context.Context, quit <-chan struct{}) error
}

// crew keeps a post on each of a changing set of brokers, through outages.
type crew struct {
	client  *conn
	what    string
	brokers func(context.Context) []*broker
	newPost func(*broker) post
	// outage, if set, is told why a post is not at work, and nil when it is no longer needed.
	outage func(*broker, error)

	life, hiring   context.Context
	abort, dismiss context.CancelFunc
	tasks          sync.WaitGroup
	posts          map[*broker]context.CancelFunc

	mu      sync.Mutex
	leaving error
}

// start returns once a post has joined, and the others have had their chance.
func (w *crew) start(ctx context.Context) error {
	w.life, w.abort = context.WithCancel(w.client.life)
	w.hiring, w.dismiss = context.WithCancel(w.life)
	w.posts = map[*broker]context.CancelFunc{}
	joined, failures := gather(ctx, w.staff(w.brokers(ctx)), brokerGrace, func(ctx context.Context, first chan error) (struct{}, error) {
		select {
		case err := <-first:
			return struct{}{}, err
		case <-ctx.Done():
			return struct{}{}, ctx.Err()
		}
	})
	if len(joined) == 0 && failures == nil {
		failures = fmt.Errorf("%w: no broker serves %s", driver.ErrUnavailable, w.what)
	}
	if len(joined) == 0 || isDenial(failures) {
		_ = w.close(ctx)
		return explain(failures, "joining "+w.what)
	}
	w.spawn(func() {
		for {
			select {
			case <-time.After(rosterPeriod):
				if brokers := w.brokers(w.hiring); len(brokers) > 0 {
					w.staff(brokers)
				}
			case <-w.hiring.Done():
				return
			}
		}
	})
	return nil
}

func (w *crew) spawn(f func()) bool {
	w.tasks.Add(1)
	started := w.client.spawn(func() {
		defer w.tasks.Done()
		f()
	})
	if !started {
		w.tasks.Done()
	}
	return started
}

// staff ends and starts posts to match brokers. It returns, for each new post,
// the outcome of its first join.
func (w *crew) staff(brokers []*broker) []chan error {
	for b, dismiss := range w.posts {
		if !slices.Contains(brokers, b) {
			dismiss()
			delete(w.posts, b)
		}
	}
	var firsts []chan error
	for _, b := range brokers {
		if w.posts[b] != nil {
			continue
		}
		hired, dismiss := context.WithCancel(w.hiring)
		first := make(chan error, 1)
		w.posts[b], firsts = dismiss, append(firsts, first)
		if !w.spawn(func() { w.keep(hired, b, first) }) {
			first <- errClosed
		}
	}
	return firsts
}

func (w *crew) keep(hired context.Context, b *broker, first chan<- error) {
	p := w.newPost(b)
	tell := func(cause error) {
		if w.outage != nil && w.hiring.Err() == nil {
			w.outage(b, cause)
		}
	}
	defer tell(nil)
	// A broker that is silent fails a join only after a long time.
	slow := time.AfterFunc(brokerGrace, func() { tell(errors.New("it has not answered yet")) })
	err := p.join(hired)
	slow.Stop()
	first <- err
	if err != nil { // no outage is logged for a start that is about to fail
		select {
		case <-time.After(100 * time.Millisecond):
		case <-hired.Done():
			return
		}
	}
	for {
		if err != nil {
			if tell(err); w.client.cfg.Reconnect(hired, fmt.Sprintf("broker %s for %s", b.name, w.what), err, p.join) != nil {
				return
			}
		}
		b.down.Store(false)
		err = p.serve(w.life, hired.Done())
		if w.hiring.Err() != nil {
			w.mu.Lock()
			w.leaving = errors.Join(w.leaving, err)
			w.mu.Unlock()
		}
		if hired.Err() != nil {
			return
		}
	}
}

// close lets every post leave in good order, or drops them when ctx ends.
func (w *crew) close(ctx context.Context) error {
	defer w.abort()
	defer context.AfterFunc(ctx, w.abort)()
	w.dismiss()
	w.tasks.Wait()
	if w.leaving != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return explain(w.leaving, "leaving "+w.what)
}

// whileConnected returns a context that also ends when a session breaks.
func whileConnected(ctx context.Context, sessions ...*session) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	for _, s := range slices.Compact(sessions) {
		watching.Go(func() {
			select {
			case <-s.Done():
				cancel(s.Err())
			case <-ctx.Done():
			}
		})
	}
	return ctx, func() {
		cancel(nil)
		watching.Wait()
	}
}
