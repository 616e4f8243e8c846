package nats

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	natsgo "github.com/nats-io/nats.go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// receiver is a member of a group, or a private receiver. It ends with its socket.
type receiver struct {
	conn     *conn
	socket   *socket
	group    *group
	intake   driver.Intake
	members  consumer // nil inside for a private receiver, and for a guest of an open group
	lease    time.Duration
	longPull time.Duration // how long a request waits while nothing comes
	started  chan struct{}
	tasks    *driverkit.Tasks
	lock     *lock // nil unless the group is ordered

	inboxMu sync.Mutex
	inbox   driver.Inbox // nil after Close

	sourcesMu sync.Mutex
	sources   []*puller // none while an ordered group has another member at work
	window    int
}

// abandoned is what a receiver held when its socket broke. Answers are not tied to a
// connection, so the next one can hand it back before its lease ends.
type abandoned struct {
	subjects []string
	until    time.Time
}

func (c *conn) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	r, err := call(ctx, c, "join a group of "+intake.Topic, func(ctx context.Context, a api) (r *receiver, err error) {
		c.releaseAbandoned(a.socket)
		r = &receiver{conn: c, socket: a.socket, intake: intake, inbox: inbox, window: intake.Window, started: make(chan struct{})}
		if intake.Mode == driver.Private {
			r.group, err = a.makePrivate(ctx, intake.Address)
		} else if r.group, err = a.declare(ctx, intake.Address); err == nil {
			r.members, err = a.fixMode(ctx, r.group, intake)
		}
		return r, err
	})
	if err != nil {
		return nil, err
	}
	if r.group.first {
		c.setLease(ctx, r.group, r.members.Config.AckWait)
	}
	r.tasks, r.lease, r.longPull = driverkit.NewTasks(r.socket.life), time.Hour, lonePull
	for _, each := range append([]consumer{r.members}, r.group.consumers...) {
		if each.ConsumerInfo == nil {
			continue
		}
		if r.lease = min(r.lease, each.Config.AckWait); each.Cluster != nil && each.Cluster.Name != "" {
			r.longPull = clusterPull
		}
	}
	if !c.tasks.Go(r.run) {
		return nil, driver.ErrClosed
	}
	select {
	case <-r.started:
		return r, nil
	case <-ctx.Done():
		c.tasks.Go(func() { _ = r.Close(c.tasks.Context()) })
		r.silence()
		return nil, ctx.Err()
	}
}

func (c *conn) releaseAbandoned(s *socket) {
	c.mu.Lock()
	all := c.abandoned
	c.abandoned = nil
	c.mu.Unlock()
	for _, each := range all {
		for _, subject := range each.subjects {
			if time.Now().Before(each.until) {
				_ = s.Publish(subject, nakPayload)
			}
		}
	}
}

// run holds the receiver's goroutines until it closes or its socket breaks.
func (r *receiver) run() {
	ctx := r.tasks.Context()
	switch {
	case r.intake.Mode == driver.Private:
		r.tasks.Go(func() { r.keepPrivate(ctx) })
	case !r.intake.Guest:
		announced := make(chan struct{})
		if r.tasks.Go(func() { r.stayCounted(ctx, sync.OnceFunc(func() { close(announced) })) }) {
			<-announced
		}
	}
	if r.intake.Mode == driver.Ordered {
		r.lock = &lock{receiver: r, name: r.socket.NewInbox()}
		r.tasks.Go(func() { r.lock.run(ctx) })
	} else {
		r.startSources(0, make([]*order, len(r.group.consumers)))
	}
	close(r.started)
	<-ctx.Done()
	if r.tasks.Close(); r.socket.Broken() {
		r.tell(func(inbox driver.Inbox) { inbox.Fail(context.Cause(r.socket.life)) })
		for _, p := range r.currentSources() {
			p.stop()
		}
	}
}

func (r *receiver) startSources(first driver.Source, orders []*order) {
	r.sourcesMu.Lock()
	defer r.sourcesMu.Unlock()
	for i, c := range r.group.consumers {
		p := r.newPuller(c, first+driver.Source(i), orders[i])
		p.setWindow(r.window)
		p.tasks.Go(p.run)
		r.sources = append(r.sources, p)
	}
}

func (r *receiver) currentSources() []*puller {
	r.sourcesMu.Lock()
	defer r.sourcesMu.Unlock()
	return r.sources
}

// stayCounted keeps one request waiting at the group's members consumer. The server
// forgets it when the connection goes.
func (r *receiver) stayCounted(ctx context.Context, announced func()) {
	defer announced()
	for ctx.Err() == nil {
		notices := make(chan *natsgo.Msg, 4)
		inbox, err := r.socket.ChanSubscribe(r.socket.NewInbox(), notices)
		if err != nil {
			return
		}
		_ = r.socket.PublishRequest(r.members.nextSubject(), inbox.Subject,
			fmt.Appendf(nil, `{"batch":1,"expires":%d,"idle_heartbeat":%d}`, 24*time.Hour, r.longPull))
		announced()
		for counted := true; counted; {
			select {
			case notice := <-notices:
				counted = notice.Header.Get("Status") == "100"
			case <-time.After(r.longPull + pullGrace):
				counted = false
			case <-ctx.Done():
				counted = false
			}
		}
		_ = inbox.Unsubscribe()
		_ = driverkit.Sleep(ctx, pullPause)
	}
}

func (r *receiver) tell(what func(driver.Inbox)) {
	r.inboxMu.Lock()
	defer r.inboxMu.Unlock()
	if r.inbox != nil {
		what(r.inbox)
	}
}

func (r *receiver) deliver(batch []driver.Delivery) {
	r.tell(func(inbox driver.Inbox) { inbox.Deliver(batch) })
}

func (r *receiver) silence() {
	r.inboxMu.Lock()
	defer r.inboxMu.Unlock()
	r.inbox = nil
}

func isAnswerTo(c consumer, subject string) bool {
	return strings.HasPrefix(subject, "$JS.ACK.") && strings.Contains(subject, "."+c.Stream+"."+c.Name+".")
}

func (g *group) showsSubject(c consumer) bool {
	return c.stream == g.plain && (g.plainFilter == "" || strings.ContainsAny(g.plainFilter, "*>"))
}

func (r *receiver) answer(receipts []driver.Receipt, payload []byte, final bool) {
	for _, p := range r.currentSources() {
		p.answer(receipts, payload, final)
	}
}

func (r *receiver) Ack(receipts []driver.Receipt)     { r.answer(receipts, ackPayload, true) }
func (r *receiver) Release(receipts []driver.Receipt) { r.answer(receipts, nakPayload, true) }
func (r *receiver) Extend(receipts []driver.Receipt)  { r.answer(receipts, progressPayload, false) }
func (r *receiver) Lease() time.Duration              { return r.lease }
func (r *receiver) Addressable() bool                 { return r.conn.cfg.TraitsOf(r.intake.Topic).NoGroups }

func (r *receiver) SetWindow(n int) {
	r.sourcesMu.Lock()
	defer r.sourcesMu.Unlock()
	r.window = n
	for _, p := range r.sources {
		p.setWindow(n)
	}
}

// ReachedEnd is needed since the server counts released messages as delivered. With no
// member about, all that awaits an answer must therefore be here.
func (r *receiver) ReachedEnd(ctx context.Context) (bool, error) {
	return call(ctx, r.conn, "count a group's messages", func(ctx context.Context, a api) (bool, error) {
		g, err := a.findGroup(ctx, r.intake.Address)
		if err != nil {
			return false, err
		}
		members, err := g.countMembers(ctx)
		sources := r.currentSources()
		if err != nil || len(sources) != len(g.consumers) {
			return false, err
		}
		for i, p := range sources {
			p.mu.Lock()
			held := len(p.held)
			p.mu.Unlock()
			now, end := g.consumers[i], p.consumer.stream.CachedInfo().State.LastSeq
			if now.NumPending > 0 && now.Delivered.Stream < end || members == 0 && now.NumAckPending > held {
				return false, nil
			}
		}
		return true, nil
	})
}

func (r *receiver) Close(ctx context.Context) error {
	r.silence()
	done := make(chan error, 1)
	if !r.conn.tasks.Go(func() { done <- r.leave(ctx) }) {
		return driver.ErrClosed
	}
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (r *receiver) leave(ctx context.Context) error {
	<-r.started
	r.tasks.Close()
	sources := r.currentSources()
	if r.intake.Mode == driver.Private {
		for _, p := range sources {
			p.stop()
		}
		return r.deletePrivate(ctx)
	}
	err := driverkit.Each(sources, func(_ int, p *puller) error { return p.leave(ctx) })
	if r.lock != nil {
		return errors.Join(err, r.lock.release(ctx))
	}
	for _, p := range sources {
		if subjects := p.unanswered(); len(subjects) > 0 {
			// Leases are renewed each quarter, so three were left when the server was last heard.
			until := r.socket.stream.lastRead().Add(r.lease * 3 / 4)
			r.conn.mu.Lock()
			r.conn.abandoned = append(r.conn.abandoned, abandoned{subjects, until})
			r.conn.mu.Unlock()
		}
	}
	if !r.socket.Broken() {
		r.conn.releaseAbandoned(r.socket)
	}
	return err
}
