package nats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

const (
	// maxCredit bounds the messages that have been asked for and have not come.
	maxCredit = 2048
	// maxPullBytes keeps large messages from piling up in the server, which would cut us off.
	maxPullBytes = 8 << 20

	// A lone server loses no request while the connection lasts, but a cluster does.
	lonePull, clusterPull = time.Minute, 4 * time.Second
	// A request is cancelled by leaving its inbox. In a cluster that drops the messages
	// between servers, until their lease ends. So while messages flow there, requests
	// are brief, and are left to expire.
	briefPull = 250 * time.Millisecond
	// pullGrace is how long after its expiry a request counts as lost.
	pullGrace = 2 * time.Second
	// pullPause follows a request that the server has refused.
	pullPause = 250 * time.Millisecond
)

var ackPayload, nakPayload, progressPayload = []byte(nil), []byte("-NAK"), []byte("+WPI")

// puller is one source of a receiver: a consumer, from which it requests as many
// messages as the window has room for. Package jetstream can neither change the size of a
// request that is under way, nor end one without dropping messages.
type puller struct {
	*receiver
	consumer consumer
	source   driver.Source
	order    *order // nil unless the group is ordered
	tasks    *driverkit.Tasks
	arrivals chan *natsgo.Msg

	mu         sync.Mutex
	window     int
	held       map[uint64]string // the subjects that answer deliveries, by stream sequence
	pulls      []*pull
	spare      []*pull // finished, with their inboxes still open
	credit     int
	paused     bool
	lastBusy   time.Time
	lastAnswer string
}

// pull is one request, with an inbox of its own.
type pull struct {
	inbox   *natsgo.Subscription
	left    int
	bytes   int // that it may still take
	expires time.Time
}

func (r *receiver) newPuller(c consumer, source driver.Source, o *order) *puller {
	return &puller{
		receiver: r, consumer: c, source: source, order: o, tasks: driverkit.NewTasks(r.socket.life),
		arrivals: make(chan *natsgo.Msg, 2*maxCredit),
		held:     map[uint64]string{}, lastBusy: time.Now(), paused: o != nil,
	}
}

// run delivers what arrives, and makes good the requests that the server loses.
func (p *puller) run() {
	ctx := p.tasks.Context()
	defer p.socket.watchDenials(func(subject string) {
		if subject == p.consumer.nextSubject() || isAnswerTo(p.consumer, subject) {
			p.tell(func(inbox driver.Inbox) { inbox.Fail(errDenied(subject)) })
		}
	})()
	tick := time.NewTicker(p.longPull / 4)
	defer tick.Stop()
	var batch []driver.Delivery
	for healthy := p.order == nil; ctx.Err() == nil; {
		if !healthy {
			p.recover(ctx)
		}
		select {
		case m := <-p.arrivals:
			if batch, healthy = p.accept(m, batch[:0]); len(batch) > 0 {
				p.deliver(batch)
				clear(batch)
			}
		case now := <-tick.C:
			p.mu.Lock()
			healthy = !slices.ContainsFunc(p.pulls, func(pl *pull) bool { return now.Sub(pl.expires) > pullGrace })
			p.mu.Unlock()
		case <-ctx.Done():
		}
	}
}

// accept takes in m, and whatever else has arrived.
func (p *puller) accept(m *natsgo.Msg, batch []driver.Delivery) (_ []driver.Delivery, healthy bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for more := min(len(p.arrivals), 255); ; more-- {
		if m.Reply == "" {
			healthy = p.noteStatusLocked(m)
		} else {
			p.countLocked(m.Sub, 1, m.Size())
			batch, healthy = p.holdLocked(m, batch)
		}
		if more == 0 || !healthy {
			break
		}
		m = <-p.arrivals
	}
	if len(batch) > 0 {
		p.lastBusy = time.Now()
	}
	p.paused = p.paused || !healthy
	p.requestLocked()
	return batch, healthy
}

func (p *puller) holdLocked(m *natsgo.Msg, batch []driver.Delivery) (_ []driver.Delivery, inOrder bool) {
	meta, err := m.Metadata()
	if err != nil {
		return batch, true // it is not from JetStream
	}
	sequence, redeliveries := meta.Sequence.Stream, int(meta.NumDelivered)-1
	if p.order != nil && !p.order.follows(meta.Sequence.Consumer) {
		return batch, false
	}
	_, again := p.held[sequence]
	if p.order != nil && !again {
		if !p.order.take(sequence) {
			p.answerLocked(m.Reply, ackPayload)
			return batch, true
		}
		redeliveries = p.order.crashesOf(sequence)
	}
	if p.held[sequence] = m.Reply; again { // its handler may be running
		return batch, true
	}
	s := stored{stream: meta.Stream, sequence: sequence, at: meta.Timestamp, header: m.Header, body: m.Data}
	if p.group.showsSubject(p.consumer) {
		s.subject = m.Subject
	}
	batch = append(batch, driver.Delivery{Receipt: driver.Receipt{Source: p.source, Tag: sequence}, Redeliveries: redeliveries})
	d := &batch[len(batch)-1]
	d.Unreadable = s.decode(&d.Message)
	return batch, true
}

// noteStatusLocked reports whether a request has merely run out of time or bytes.
func (p *puller) noteStatusLocked(m *natsgo.Msg) bool {
	unused, err := strconv.Atoi(m.Header.Get("Nats-Pending-Messages"))
	if err == nil {
		p.countLocked(m.Sub, unused, 0)
	}
	return err == nil || !slices.ContainsFunc(p.pulls, func(pl *pull) bool { return pl.inbox == m.Sub })
}

// countLocked takes n messages, of so many bytes, off a request.
func (p *puller) countLocked(inbox *natsgo.Subscription, n, bytes int) {
	for i, pl := range p.pulls {
		if pl.inbox == inbox {
			if pl.bytes -= bytes; n > pl.left || pl.bytes == 0 { // the server sends no status after the last byte
				n = pl.left
			}
			if pl.left, p.credit = pl.left-n, p.credit-n; pl.left == 0 {
				p.pulls, p.spare = slices.Delete(p.pulls, i, i+1), append(p.spare, pl)
			}
			return
		}
	}
}

// requestLocked fills the window. While requests are waiting it adds only large ones.
func (p *puller) requestLocked() {
	cfg := &p.consumer.Config
	n := min(p.window-len(p.held), maxCredit) - p.credit
	if p.paused || n <= 0 || p.credit > 0 && n < min(p.window, maxCredit)/4 {
		return
	}
	var pl *pull
	if last := len(p.spare) - 1; last >= 0 {
		pl, p.spare = p.spare[last], p.spare[:last]
	} else if inbox, err := p.socket.ChanSubscribe(p.socket.NewInbox(), p.arrivals); err == nil {
		pl = &pull{inbox: inbox}
	} else {
		return // the socket has broken
	}
	now, wait := time.Now(), p.longPull
	if wait == clusterPull && now.Sub(p.lastBusy) < wait {
		wait = briefPull
	}
	// A plain client's consumer may have limits.
	n, wait = min(n, cmp.Or(cfg.MaxRequestBatch, n)), min(wait, cmp.Or(cfg.MaxRequestExpires, wait))
	bytes := cmp.Or(cfg.MaxRequestMaxBytes, max(maxPullBytes, 2*p.conn.maxPayload))
	pl.left, pl.bytes, pl.expires = n, bytes, now.Add(wait)
	p.pulls, p.credit = append(p.pulls, pl), p.credit+n
	_ = p.socket.PublishRequest(p.consumer.nextSubject(), pl.inbox.Subject, fmt.Appendf(nil, `{"batch":%d,"expires":%d,"max_bytes":%d}`, n, wait, bytes))
}

// cancelLocked ends every request. What the server has already sent still arrives.
func (p *puller) cancelLocked() {
	for _, pl := range slices.Concat(p.pulls, p.spare) {
		_ = pl.inbox.Drain()
	}
	p.pulls, p.spare, p.credit = nil, nil, 0
}

func (p *puller) hasLongPullLocked() bool {
	return slices.ContainsFunc(p.pulls, func(pl *pull) bool { return time.Until(pl.expires) > briefPull })
}

func (p *puller) setWindow(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// An ordered group's messages are of no use to the other members.
	if p.window = n; p.order == nil && len(p.held)+p.credit > n && p.hasLongPullLocked() {
		p.cancelLocked()
	}
	p.requestLocked()
}

func (p *puller) answerLocked(subject string, payload []byte) {
	p.lastAnswer = subject
	_ = p.socket.Publish(subject, payload) // a broken socket fails the receiver
}

// answer tells the server of those receipts that are this source's. If final, they leave the window.
func (p *puller) answer(receipts []driver.Receipt, payload []byte, final bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, receipt := range receipts {
		if subject, held := p.held[receipt.Tag]; held && receipt.Source == p.source {
			if p.answerLocked(subject, payload); final {
				delete(p.held, receipt.Tag)
			}
			if final && p.order != nil {
				p.order.finished(receipt.Tag)
			}
		}
	}
	p.requestLocked()
}

// recover waits until the consumer answers, as after an election, and starts afresh.
func (p *puller) recover(ctx context.Context) {
	p.mu.Lock()
	p.paused = true
	p.cancelLocked()
	p.mu.Unlock()
	for ctx.Err() == nil {
		err := p.conn.do(ctx, "look up group "+p.group.name, p.resume)
		if errors.Is(err, driver.ErrNotFound) || errors.Is(err, driver.ErrDenied) {
			p.tell(func(inbox driver.Inbox) { inbox.Fail(err) })
			p.tasks.Stop()
		} else if ctx.Err() == nil {
			p.tell(func(inbox driver.Inbox) { inbox.Degraded(err) })
		}
		if err != nil || p.order == nil { // an ordered source also begins here
			_ = driverkit.Sleep(ctx, pullPause)
		}
		if err == nil {
			break
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.paused, p.lastBusy = ctx.Err() != nil, time.Now()
	p.requestLocked()
}

func (p *puller) resume(ctx context.Context, a api) error {
	find := func(ctx context.Context, name string) (jetstream.Consumer, error) {
		return a.js.Consumer(ctx, p.consumer.Stream, name)
	}
	found, err := lookUp(ctx, find, p.consumer.Name)
	if err != nil || p.order == nil {
		return err
	}
	return p.rewind(ctx, a, found.CachedInfo())
}

// leave hands back all that was sent here, and returns once the server has read every answer.
func (p *puller) leave(ctx context.Context) error {
	p.setWindow(0)
	for p.order == nil && p.awaitsExpiry() && driverkit.Sleep(ctx, 5*time.Millisecond) == nil {
	}
	p.stop()
	if err := p.socket.flush(ctx, p.conn.cfg.WriteTimeout); err != nil {
		return err
	}
	p.mu.Lock()
	barrier := p.lastAnswer
	p.mu.Unlock()
	if p.order == nil { // an ordered group's next member rewinds instead
		for _, subject := range p.unanswered() {
			_ = p.socket.Publish(subject, nakPayload)
			barrier = subject
		}
	}
	if barrier == "" {
		return nil
	}
	// A consumer takes answers in turn. This one changes nothing.
	return p.conn.do(ctx, "leave group "+p.group.name, func(ctx context.Context, a api) error {
		_, err := a.request(ctx, barrier, string(progressPayload))
		return err
	})
}

func (p *puller) awaitsExpiry() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(p.pulls, func(pl *pull) bool { return time.Since(pl.expires) < briefPull }) && !p.socket.Broken()
}

// stop ends the deliveries.
func (p *puller) stop() {
	p.tasks.Close()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.paused = true
	p.cancelLocked()
}

// unanswered takes, after stop, the subjects of what is held or has arrived since.
func (p *puller) unanswered() (subjects []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, sequence := range slices.Sorted(maps.Keys(p.held)) {
		subjects = append(subjects, p.held[sequence])
	}
	for clear(p.held); len(p.arrivals) > 0; {
		if m := <-p.arrivals; m.Reply != "" {
			subjects = append(subjects, m.Reply)
		}
	}
	return subjects
}
