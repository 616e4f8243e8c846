package nsq

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/mq/mq/driver"
)

// feed keeps a receiver subscribed to one queue on one node.
type feed struct {
	*receiver
	node   *node
	queue  queue
	cutoff int64
}

// firstTry is how a feed's first SUB went.
type firstTry struct {
	node *node
	err  error
}

// startFeeds starts those of today's nodes, and later of the nodes that join.
func (r *receiver) startFeeds() ([]*node, <-chan firstTry) {
	nodes, joined := r.conn.watch()
	firstTries := make(chan firstTry, len(nodes)*len(r.queues))
	for _, n := range nodes {
		r.feedFrom(n, func(err error) { firstTries <- firstTry{n, err} })
	}
	if len(r.conn.lookupds) > 0 {
		r.feeds.Go(func() { r.welcome(nodes, joined) })
	}
	return nodes, firstTries
}

func (r *receiver) welcome(known []*node, joined <-chan struct{}) {
	for {
		select {
		case <-r.life.Done():
			return
		case <-joined:
		}
		var nodes []*node
		nodes, joined = r.conn.watch()
		for _, n := range nodes {
			if !slices.Contains(known, n) {
				r.feedFrom(n, func(error) {})
			}
		}
		known = nodes
	}
}

func (r *receiver) feedFrom(n *node, tried func(error)) {
	for _, q := range r.queues {
		f := &feed{receiver: r, node: n, queue: q}
		r.feeds.Go(func() { f.run(tried) })
	}
}

// awaitFirstTries returns when the group exists on every node that is up, or
// with an error if that is none. Nodes that are down are tried in the background.
func (r *receiver) awaitFirstTries(ctx context.Context, nodes []*node, firstTries <-chan firstTry) error {
	var (
		pending   = map[*node]int{}
		failures  = map[*node]error{}
		reached   bool
		impatient bool
		patience  = time.After(stragglerWait)
	)
	for _, n := range nodes {
		pending[n] = len(r.queues)
	}
	for len(pending) > 0 {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-patience:
			impatient = true
		case try := <-firstTries:
			if isRefusal(try.err) && !isTransient(try.err) || errors.Is(try.err, driver.ErrDenied) || errors.Is(try.err, driver.ErrUnsupported) {
				return try.err
			}
			if try.err != nil {
				failures[try.node] = try.err
			}
			if pending[try.node]--; pending[try.node] <= 0 {
				delete(pending, try.node)
				reached = reached || failures[try.node] == nil
			}
		}
		if reached && impatient {
			maps.DeleteFunc(pending, func(n *node, _ int) bool { return n.down.Load() })
		}
	}
	if !reached {
		return errors.Join(slices.Collect(maps.Values(failures))...)
	}
	return nil
}

func (f *feed) run(tried func(error)) {
	ctx, cancel := either(f.life, f.node.life)
	defer cancel()
	defer f.setTrouble(nil) // a node that has left is no longer missed

	var s *source
	var err error
	if f.conn.isDeleted(ctx, f.node, f.queue.topic) {
		tried(nil)
		if f.awaitReturn(ctx) != nil {
			return
		}
		s, err = f.connect(ctx)
	} else {
		s, err = f.connect(ctx)
		tried(err)
	}
	if err != nil {
		// The receiver may be about to fail as a whole, which mq reports.
		select {
		case <-f.began:
			f.setTrouble(err)
		case <-ctx.Done():
		}
	}
	reconnect := func(ctx context.Context) (err error) {
		if s != nil { // it may have ended because its topic was deleted
			f.conn.refresh(ctx)
		}
		if err = f.awaitReturn(ctx); err == nil {
			s, err = f.connect(ctx)
			f.setTrouble(err)
		}
		return err
	}
	what := fmt.Sprintf("%v, topic %s, channel %s", f.node, f.queue.topic, f.queue.channel)
	for {
		if s != nil {
			err = f.serve(s)
		}
		if f.conn.Reconnect(ctx, what, err, reconnect) != nil {
			return
		}
	}
}

// setTrouble tells mq why the feed cannot connect, or with nil that it can. A node
// that nsqlookupd lists without the topic has none of its messages.
func (f *feed) setTrouble(cause error) {
	if listed := f.node.listing.Load(); listed != nil && !listed.has(f.queue.topic) {
		cause = nil
	}
	f.troublesMu.Lock()
	defer f.troublesMu.Unlock()
	if cause == nil && f.troubles[f] == nil || f.life.Err() != nil {
		return
	}
	if f.troubles[f] = cause; cause == nil {
		delete(f.troubles, f)
		for _, cause = range f.troubles { // any that remains
			break
		}
	}
	f.inbox.Degraded(cause)
}

func (f *feed) connect(ctx context.Context) (*source, error) {
	if f.queue == f.queues[0] { // once for each node is enough
		if err := f.node.refuseBalancer(ctx); err != nil {
			return nil, err
		}
	}
	if f.private() {
		if err := f.preparePrivate(ctx); err != nil {
			return nil, err
		}
	}
	login := f.conn.login()
	login.MsgTimeout, login.OutputBuffer = f.conn.terms.lease, f.conn.outputBuffer
	socket, err := f.node.subscribe(ctx, login, f.queue)
	if err != nil {
		return nil, err
	}

	f.mu.Lock()
	defer f.mu.Unlock()
	if f.life.Err() != nil {
		socket.Close()
		return nil, errClosed
	}
	if f.private() {
		f.node.noteCutOff(f.intake.Address, false)
	}
	s := newSource(f.node, f.queue, socket, f.cutoff)
	f.lastID++
	s.id, f.sources = f.lastID, append(slices.Clip(f.sources), s)
	return s, nil
}

// serve reads a source until it ends, and tells mq if that was not our doing.
func (f *feed) serve(s *source) error {
	f.divideWindow()
	r := reader{source: s, inbox: f.inbox, hungry: f.divideWindow}
	err := s.close(r.run())
	close(s.ended)

	f.mu.Lock()
	f.sources = slices.DeleteFunc(slices.Clone(f.sources), func(other *source) bool { return other == s })
	inUse := !f.started.IsZero() && f.life.Err() == nil
	cutOff := inUse && !f.reachesTopic()
	if cutOff {
		f.stop()
	}
	f.mu.Unlock()

	if inUse && f.private() {
		f.node.noteCutOff(f.intake.Address, true)
	}
	switch {
	case cutOff:
		f.inbox.Fail(fmt.Errorf("%w: %v: %w", driver.ErrUnavailable, f.node, err))
	case inUse:
		f.inbox.Lost(s.id)
		f.divideWindow()
	}
	return err
}
