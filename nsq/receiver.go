package nsq

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
)

// receiver is one member of a group: a source for each of its queues on each node.
type receiver struct {
	conn   *conn
	inbox  driver.Inbox
	queues []queue
	intake driver.Intake
	began  chan struct{} // closed when Receive has succeeded

	life  context.Context // bounds dialling, not the sources
	stop  context.CancelFunc
	feeds sync.WaitGroup

	mu      sync.Mutex
	sources []*source // replaced, never changed
	lastID  driver.Source
	window  int
	started time.Time // when began was closed

	// groupless has the HTTP server of each node where a private channel is all
	// that its topic has.
	groupless map[*node]url.URL

	troublesMu sync.Mutex      // held while mq is told, to keep the news in order
	troubles   map[*feed]error // why each feed that is down cannot connect
}

func (c *conn) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	r := &receiver{
		conn: c, inbox: inbox, intake: intake, queues: queuesOf(intake.Address), began: make(chan struct{}),
		groupless: map[*node]url.URL{}, troubles: map[*feed]error{},
	}
	switch intake.Mode {
	case driver.Shared:
	case driver.Private:
		r.queues = []queue{{intake.Topic, ephemeralName(intake.Group)}}
	case driver.Ordered:
		return nil, fmt.Errorf("%w: nsqd does not keep messages in order", driver.ErrUnsupported)
	}
	r.life, r.stop = context.WithCancel(c.life)
	ctx, cancel := c.bind(ctx)
	defer cancel()
	c.refresh(ctx)

	c.receiversMu.Lock()
	if c.receivers == nil {
		c.receiversMu.Unlock()
		r.stop()
		return nil, errClosed
	}
	c.receivers[r] = true
	nodes, firstTries := r.startFeeds()
	c.receiversMu.Unlock()

	err := r.awaitFirstTries(ctx, nodes, firstTries)
	if err == nil {
		err = r.start(intake.Window)
	}
	if err != nil {
		r.drop() // RDY is still 0, so there is nothing to hand back
		return nil, err
	}
	if !r.private() {
		c.remember(r.queues[0])
	}
	return r, nil
}

func (r *receiver) private() bool { return r.intake.Mode == driver.Private }

func (r *receiver) start(window int) error {
	r.mu.Lock()
	reached := r.reachesTopic()
	if reached {
		r.started = time.Now()
	}
	r.mu.Unlock()
	if !reached {
		return fmt.Errorf("%w: nsqd hung up after SUB", driver.ErrUnavailable)
	}
	close(r.began)
	r.SetWindow(window)
	return nil
}

// reachesTopic reports whether any source reads the real topic. It is called under mu.
func (r *receiver) reachesTopic() bool {
	return slices.ContainsFunc(r.sources, func(s *source) bool { return s.queue == r.queues[0] })
}

func (r *receiver) current() []*source {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.sources
}

func (r *receiver) Ack(receipts []driver.Receipt)     { r.answer(receipts, finish) }
func (r *receiver) Release(receipts []driver.Receipt) { r.answer(receipts, requeue(0)) }
func (r *receiver) Extend(receipts []driver.Receipt)  { r.answer(receipts, touch) }

func (r *receiver) Defer(receipt driver.Receipt, until time.Time) {
	r.answer([]driver.Receipt{receipt}, requeue(time.Until(until)))
}

// answer makes one write to each source that the receipts name.
func (r *receiver) answer(receipts []driver.Receipt, with verb) {
	for _, s := range r.current() {
		if first := slices.IndexFunc(receipts, func(receipt driver.Receipt) bool { return receipt.Source == s.id }); first >= 0 {
			s.answer(receipts[first:], with)
		}
	}
}

func (r *receiver) SetWindow(n int) {
	r.mu.Lock()
	r.window = n
	r.mu.Unlock()
	r.divideWindow()
}

// divideWindow gives each source an even share, never 0, so that none starves.
// Those that fill theirs divide one more window, so that a single busy node can
// keep every handler busy. With one node, both sources have the whole window.
func (r *receiver) divideWindow() {
	r.mu.Lock()
	sources, window := r.sources, r.window
	hungry := slices.DeleteFunc(slices.Clone(sources), func(s *source) bool { return !s.isHungry() })
	for _, s := range sources {
		share := ceilDiv(window*len(r.queues), len(sources))
		if slices.Contains(hungry, s) {
			share += window / len(hungry)
		}
		s.setShare(min(share, window))
	}
	r.mu.Unlock()
	for _, s := range sources {
		s.send(nil)
	}
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func (r *receiver) Close(ctx context.Context) error {
	defer r.drop()
	r.stop()
	ctx, cancel := context.WithTimeout(ctx, r.conn.WriteTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, r.closeSockets)()

	sources := r.current()
	errs := make([]error, len(sources))
	var leaving sync.WaitGroup
	for i, s := range sources {
		leaving.Go(func() {
			if errs[i] = s.leave(ctx); errs[i] == nil {
				r.deletePrivateChannel(ctx, s)
			}
		})
	}
	leaving.Wait()
	return errors.Join(errs...)
}

// drop ends the receiver without a word to nsqd.
func (r *receiver) drop() {
	r.stop()
	r.closeSockets()
	r.feeds.Wait()
	r.conn.receiversMu.Lock()
	defer r.conn.receiversMu.Unlock()
	delete(r.conn.receivers, r)
}

func (r *receiver) closeSockets() {
	for _, s := range r.current() {
		_ = s.close(errClosed)
	}
}
