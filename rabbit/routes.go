package rabbit

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rabbit/internal/ladder"
	"github.com/mq/mq/rabbit/internal/wire"
)

const (
	// safeSize is a body that every broker takes.
	safeSize = 1 << 10

	// recheckDelayed is how often the way out of the ladder is declared again.
	// No return tells a publisher that it has been deleted.
	recheckDelayed = 30 * time.Second

	// electionTime is how long after a reconnect a queue may still lack a leader.
	electionTime = 15 * time.Second
)

// publisher is the publishing connection, with what it has learnt of the broker.
type publisher struct {
	*wire.Conn
	client          *conn
	electionEnds    time.Time
	known           atomic.Pointer[routeCache]
	stock           atomic.Pointer[rungStock] // nil unless the broker has refused a rung
	urgentRefusedAt atomic.Int64              // in Unix nanoseconds

	mu    sync.Mutex
	main  *confirmChannel
	spare []*confirmChannel
}

// routeCache is replaced as a whole when any of it proves wrong.
type routeCache struct {
	largest atomic.Int64 // body that was confirmed

	mu     sync.Mutex
	routes map[destination]*route
	frame  *declaration // of the ladder
	rungs  map[ladder.Rung]*declaration
}

type destination struct {
	driver.Address
	delayed bool
	keyed   bool // and undelayed, so it has an order
	// With detoured set, the address is zero.
	detoured bool
	detour   detour
}

// route is the way to a destination.
type route struct {
	place
	*declaration
	word       atomic.Pointer[string] // names the destination in the ladder, once it is declared
	tallied    bool                   // its delayed messages are counted
	refusable  bool                   // it may lead to a queue whose refusal matters
	ifReturned []resource             // are not declared unless a message comes back
	proven     atomic.Bool            // a message has gone this way without closing its channel
	proving    chan struct{}          // holds a value while a message is trying to
	refusedAt  atomic.Int64           // when a queue last refused a message twice, in Unix nanoseconds
}

// declaration is one try at declaring resources. err is set before done is closed.
type declaration struct {
	done <-chan struct{}
	err  error
	// again is when to repeat it, or zero. It is guarded by the routeCache's mutex.
	again time.Time
}

func (c *conn) dialPublisher(ctx context.Context) (*publisher, error) {
	w, address, err := c.dial(ctx, "publishing")
	if err != nil {
		return nil, err
	}
	o := &publisher{Conn: w, client: c}
	o.forget()
	if c.hasPublished {
		c.Logger.Info("mq: reconnected", "to", "RabbitMQ at "+address+" for publishing")
		o.electionEnds = time.Now().Add(electionTime)
	}
	c.hasPublished = true
	return o, nil
}

// publisher refuses to add to what an alarm is holding up, so that the caller
// knows that its messages were not stored.
func (c *conn) publisher(ctx context.Context) (*publisher, error) {
	o, err := c.publishing.Get(ctx)
	if err == nil {
		err = o.Alarm()
	}
	return o, classify(err)
}

func (o *publisher) forget() {
	o.known.Store(&routeCache{routes: map[destination]*route{}, rungs: map[ladder.Rung]*declaration{}})
}

// route returns the way to a destination, which may still be being declared.
func (o *publisher) route(k *routeCache, to destination) *route {
	k.mu.Lock()
	defer k.mu.Unlock()
	if r := k.routes[to]; r != nil && r.stands() {
		if r.dueAgain() {
			o.declareRelayed(r)
		}
		return r
	}
	if to.detoured {
		r := &route{place: place{exchange: to.detour.exchange, theirs: true}, refusable: !to.detour.replies, proving: make(chan struct{}, 1)}
		r.declaration = o.begin(func(ctx context.Context) error { return o.ensure(ctx, theirExchange(r.exchange)) })
		k.routes[to] = r
		return r
	}
	r := &route{place: o.client.place(to.Address), refusable: !o.client.traits(to.Topic).NoGroups, proving: make(chan struct{}, 1)}
	if to.Group == "" && r.refusable {
		_, backlog := o.client.backlog(to.Topic)
		if all := slices.Concat(backlog, r.needs); to.delayed || r.theirs {
			r.needs = all
		} else { // most topics have a group, and then their exchange is enough
			r.needs, r.ifReturned = r.needs[:1], all
		}
	}
	if to.delayed {
		r.tallied = !o.client.traits(to.Topic).Internal
		r.declaration = o.declareRelayed(r)
		r.again = time.Now().Add(recheckDelayed)
	} else {
		r.declaration = o.begin(func(ctx context.Context) error {
			if to.keyed && r.ifReturned != nil { // a later message could overtake one that came back
				if err := o.ensure(ctx, r.ifReturned); !cannotCreate(err) {
					return err
				}
			}
			return o.ensure(ctx, r.needs)
		})
	}
	k.routes[to] = r
	return r
}

// ladder returns the declarations that a path must still wait for.
func (o *publisher) ladder(k *routeCache, path ladder.Path) (pending []*declaration) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.frame.stands() {
		k.frame = o.declareDelayed(nil, ladderFrame())
		k.frame.again = time.Now().Add(recheckDelayed)
	} else if k.frame.dueAgain() {
		o.declareDelayed(nil, ladderFrame())
	}
	if !k.frame.succeeded() {
		pending = append(pending, k.frame)
	}
	for r := range path.Hops {
		d := k.rungs[r]
		if !d.stands() {
			d = o.declareDelayed(k.frame, rung(r))
			k.rungs[r] = d
		}
		if !d.succeeded() {
			pending = append(pending, d)
		}
	}
	return pending
}

func (k *routeCache) has(path ladder.Path) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	for r := range path.Hops {
		if !k.rungs[r].succeeded() {
			return false
		}
	}
	return true
}

// ensure does not use the consuming connection, where a reply may be behind many deliveries.
func (o *publisher) ensure(ctx context.Context, needs []resource) error {
	_, err := ensure(ctx, o.Conn, needs...)
	return err
}

// declareRelayed finds the word that leads from the ladder to a route's place:
// through its relay, or straight there for as long as that is not known to run.
// A rung that meets a queue which is still starting tries again only minutes later.
func (o *publisher) declareRelayed(r *route) *declaration {
	return o.begin(func(ctx context.Context) error {
		if err := o.ensure(ctx, r.needs); err != nil {
			return err
		}
		relay, needs := r.relay()
		relayed, direct := ladder.Word(relay), ladder.Word(r.name)
		err := o.client.auxiliary.ensure(ctx, needs)
		if r.tallied { // without it the count is unknown
			_ = o.client.auxiliary.ensure(ctx, r.tally().needs())
		}
		if r.theirs { // the two are the same
			r.word.Store(&relayed)
			return err
		}
		if word := r.word.Load(); err == nil && (word == nil || *word != relayed) {
			err = o.client.auxiliary.use(ctx, func(w *wire.Conn) error {
				_, _, err := o.client.inspectAsConsumer(ctx, w, relay) // what it is sent goes back, and expires
				return err
			})
		}
		if err == nil {
			r.word.Store(&relayed)
		} else {
			r.word.Store(&direct)
		}
		return nil
	})
}

// declareDelayed is for what may hold a queue that dead-letters.
func (o *publisher) declareDelayed(after *declaration, needs []resource) *declaration {
	return o.begin(func(ctx context.Context) error {
		if after != nil {
			if err := after.wait(ctx); err != nil {
				return err
			}
		}
		return o.client.auxiliary.ensure(ctx, needs)
	})
}

// begin works in the background, so that a batch waits once for all that it needs.
func (o *publisher) begin(work func(context.Context) error) *declaration {
	d := &declaration{err: fmt.Errorf("%w: connection", driver.ErrClosed)}
	d.done = o.client.spawn(func() { d.err = classify(work(o.client.tasks.Context())) })
	return d
}

func (d *declaration) succeeded() bool { return d != nil && wait.Closed(d.done) && d.err == nil }

// stands reports whether there is no need to try again.
func (d *declaration) stands() bool {
	return d != nil && (!wait.Closed(d.done) || d.err == nil)
}

// dueAgain reports true once in each period. Nobody waits for the repetition.
func (d *declaration) dueAgain() bool {
	due := !d.again.IsZero() && time.Now().After(d.again)
	if due {
		d.again = time.Now().Add(recheckDelayed)
	}
	return due
}

func (d *declaration) wait(ctx context.Context) error {
	if err := wait.For(ctx, d.done); err != nil {
		return classify(err)
	}
	return d.err
}

// forward puts messages, as they are, in a queue that exists. They go on their
// way even if ctx ends first. With an error it returns those that were stored, by index.
func (c *conn) forward(ctx context.Context, queue string, messages ...wire.Message) (stored []int, err error) {
	o, err := c.publisher(ctx)
	if err != nil {
		return nil, err
	}
	publications := make([]wire.Publication, len(messages))
	for i, m := range messages {
		m.Exchange, m.Key = "", queue
		publications[i] = wire.Publication{Message: m, Err: wire.ErrNotSent}
	}
	if err := wait.For(ctx, c.spawn(func() { o.publishApart(publications) })); err != nil {
		return nil, err
	}
	for i := range publications {
		if failure := publications[i].Err; failure != nil {
			err = classify(failure)
		} else {
			stored = append(stored, i)
		}
	}
	return stored, err
}
