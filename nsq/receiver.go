package nsq

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// receiver is one member of a group: a source for each of its queues on each node.
type receiver struct {
	conn    *conn
	inbox   driver.Inbox
	queues  []queue
	intake  driver.Intake
	workers driverkit.Workers[endpoint]
	denied  atomic.Bool // the account may not read its backlog or label topic

	mu      sync.Mutex // guards the sources' fields too
	sources []*source  // replaced, never changed
	lastID  driver.Source
	window  window
	started time.Time // when Receive succeeded
	over    bool      // it has failed, or is closing

	outagesMu sync.Mutex // held while mq is told, to keep the news in order
	outages   map[endpoint]error
}

func (c *conn) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	r := &receiver{conn: c, inbox: inbox, intake: intake, queues: c.queuesOf(intake.Address), outages: map[endpoint]error{}}
	switch intake.Mode {
	case driver.Shared:
	case driver.Private:
		r.queues = []queue{{intake.Topic, ephemeralName(intake.Group)}}
		if c.TraitsOf(intake.Topic).NoGroups {
			r.queues = append(r.queues, queue{labelTopic(intake.Address), r.queues[0].channel})
		}
	case driver.Ordered:
		return nil, fmt.Errorf("%w: nsqd does not keep messages in order", driver.ErrUnsupported)
	}
	ctx, cancel := c.tasks.Bind(ctx)
	defer cancel()
	c.refresh(ctx)

	nodes, changed := c.watch()
	r.workers = driverkit.Workers[endpoint]{
		Config: c.Config, Tasks: c.tasks, Grace: stragglerWait, Fatal: isFatal, Outage: r.setOutage,
		New: func(e endpoint) (driverkit.Worker, string) { return &subscriber{receiver: r, endpoint: e}, e.String() },
		// The group must exist on every node that is up.
		Awaited: func(e endpoint) bool { return !e.node.down.Load() },
		Watch: func(ctx context.Context) []endpoint {
			select {
			case <-changed:
			case <-ctx.Done():
			}
			nodes, changed = c.watch()
			return r.endpointsOn(nodes)
		},
	}
	if err := r.workers.Start(ctx, r.endpointsOn(nodes)); err != nil {
		return nil, err
	}
	if !r.start() {
		_ = r.Close(ctx)
		return nil, fmt.Errorf("%w: no nsqd holds a subscription to topic %s", driver.ErrUnavailable, intake.Topic)
	}
	if !r.private() {
		c.remember(r.queues[0])
	}
	return r, nil
}

func (r *receiver) private() bool { return r.intake.Mode == driver.Private }

func (r *receiver) endpointsOn(nodes []*node) (all []endpoint) {
	for _, q := range r.queues {
		for _, n := range nodes {
			all = append(all, endpoint{n, q})
		}
	}
	return all
}

func (r *receiver) start() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.reachesTopicLocked() {
		return false
	}
	r.started, r.window.size = time.Now(), r.intake.Window
	r.rebalanceLocked()
	return true
}

// reachesTopicLocked reports whether any source reads the real topic.
func (r *receiver) reachesTopicLocked() bool {
	return slices.ContainsFunc(r.sources, func(s *source) bool { return s.queue == r.queues[0] })
}

func (r *receiver) add(s *source) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lastID++
	s.id, r.sources = r.lastID, append(slices.Clip(r.sources), s)
	r.window.add(&s.share, s.queue == r.queues[0])
}

// remove forgets a source that has ended. If that was not our doing, it tells mq and
// returns true.
func (r *receiver) remove(s *source, cause error) (lost bool) {
	r.mu.Lock()
	r.sources = slices.DeleteFunc(slices.Clone(r.sources), func(other *source) bool { return other == s })
	r.window.remove(&s.share)
	lost = !r.started.IsZero() && !r.over && r.conn.tasks.Context().Err() == nil
	failed := lost && !r.reachesTopicLocked()
	r.over = r.over || failed
	r.mu.Unlock()

	if failed {
		r.inbox.Fail(fmt.Errorf("%w: %v: %w", driver.ErrUnavailable, s.node, cause))
	} else if lost {
		r.inbox.Lost(s.id)
		r.rebalance()
	}
	return lost
}

// setOutage tells mq why an endpoint is out of reach, or with nil that it is not. A
// node that nsqlookupd lists without the topic has none of its messages.
func (r *receiver) setOutage(e endpoint, cause error) {
	if listed := e.node.listing.Load(); listed != nil && !listed.has(e.queue.topic) {
		cause = nil
	}
	r.outagesMu.Lock()
	defer r.outagesMu.Unlock()
	if cause == nil && r.outages[e] == nil {
		return
	}
	if r.outages[e] = cause; cause == nil {
		delete(r.outages, e)
		for _, cause = range r.outages { // any that remains
			break
		}
	}
	r.inbox.Degraded(cause)
}

func (r *receiver) Ack(receipts []driver.Receipt)     { r.answer(receipts, finishLocked) }
func (r *receiver) Release(receipts []driver.Receipt) { r.answer(receipts, requeueLocked(0)) }
func (r *receiver) Extend(receipts []driver.Receipt)  { r.answer(receipts, touchLocked) }

func (r *receiver) Defer(receipt driver.Receipt, until time.Time) {
	r.answer([]driver.Receipt{receipt}, requeueLocked(time.Until(until)))
}

// answer makes one write to each source that the receipts name.
func (r *receiver) answer(receipts []driver.Receipt, with verb) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range r.sources {
		for _, receipt := range receipts {
			if receipt.Source == s.id {
				with(s, receipt.Tag)
			}
		}
	}
	r.rebalanceLocked()
}

func (r *receiver) SetWindow(n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.window.size = n
	r.rebalanceLocked()
}

func (r *receiver) rebalance() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.rebalanceLocked()
}

// rebalanceLocked divides the window anew, and writes what each source has to say. It
// lets go of mu meanwhile.
func (r *receiver) rebalanceLocked() {
	for _, s := range r.sources {
		s.share.held, s.share.streaming = s.inFlight.count(), s.pace.streaming
	}
	if r.window.divide(time.Now()) && !r.window.timed {
		r.window.timed = true
		time.AfterFunc(probeTime, func() {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.window.timed = false
			r.rebalanceLocked()
		})
	}
	for _, s := range r.sources {
		if s.saver != nil && !s.saver.draining {
			s.saver.noteRoomLocked(s.inFlight.count() >= s.share.limit)
		}
		s.flushLocked()
	}
}

func (r *receiver) Close(ctx context.Context) error {
	r.mu.Lock()
	r.over = true
	r.mu.Unlock()
	return r.workers.Close(ctx)
}
