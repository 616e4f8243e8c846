package kafka

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
)

// joinWait is how long Receive waits for its partitions. A stock broker keeps a group's
// first member waiting for 3 s, which a program with many subscriptions would feel.
const joinWait = 200 * time.Millisecond

// receiver is a member of a group, or reads a topic on its own.
//
// It makes the group's requests and fetches itself, through the client's Request. The
// client's own consumer gives up a partition in a callback that stalls the member, so a
// slow handler would get it expelled, and it commits nothing while it waits to join.
type receiver struct {
	conn   *conn
	client *kgo.Client // its own, since joining and fetching each occupy a connection
	intake driver.Intake
	inbox  driver.Inbox
	ends   map[partitionID]int64 // for a guest, as they were at the start

	tasks, fetching                                *driverkit.Tasks
	wakeJoin, wakeCommit, wakeMover, wakeDiscovery signal
	started, assigned, saved                       signal
	closeClient                                    sync.Once
	failed                                         chan error
	outages                                        atomic.Int32 // of the requests to the coordinator
	unreachable                                    atomic.Bool  // no leader answers

	mu         sync.Mutex
	group      *group // replaced, never changed
	mode       groupMode
	slots      map[int]*slot
	partitions []*partition
	sources    map[driver.Source]*partition
	lastSource driver.Source
	fetchers   map[int32]*fetcher    // by broker
	untrimmed  map[partitionID]int64 // committed offsets, before which records are yet to be deleted
	window     int
	turn       int
	idleSince  time.Time // when the window became 0
	typical    int       // size of a message
	moving     bool      // records are being copied, and their partition must stay
	closed     bool      // the inbox is out of bounds
	leaving    bool      // every slot is to be given up
	membershipState
}

// signal wakes a goroutine, now or when it next waits.
type signal chan struct{}

func (s signal) notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// wait returns false once ctx has ended.
func (s signal) wait(ctx context.Context, longest time.Duration) bool {
	timer := time.NewTimer(longest)
	defer timer.Stop()
	select {
	case <-s:
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

func (c *conn) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	r := &receiver{
		conn: c, intake: intake, inbox: inbox, mode: modeOf(intake), window: intake.Window, failed: make(chan error, 1),
		slots: map[int]*slot{}, sources: map[driver.Source]*partition{}, fetchers: map[int32]*fetcher{}, untrimmed: map[partitionID]int64{},
	}
	for _, s := range []*signal{&r.wakeJoin, &r.wakeCommit, &r.wakeMover, &r.wakeDiscovery, &r.started, &r.assigned, &r.saved, &r.hurry} {
		*s = make(signal, 1)
	}
	if err := c.awaitElections(ctx, func() error { return r.prepare(ctx) }); err != nil {
		return nil, err
	}
	var err error
	if r.client, err = c.newClient(min(c.cfg.WriteTimeout, c.sessionTimeout/2)); err != nil {
		return nil, err
	}
	r.start()

	select {
	case <-r.started:
		if !r.private() {
			r.assigned.wait(ctx, joinWait)
		}
		return r, nil
	case err = <-r.failed:
		_ = r.Close(ctx)
	case <-r.tasks.Context().Done():
		err = driver.ErrClosed
	case <-ctx.Done():
		err = ctx.Err()
		r.abandon()
	}
	return nil, err
}

func (r *receiver) private() bool { return r.intake.Mode == driver.Private }

// prepare creates what the receiver needs, and notes where the log ends.
func (r *receiver) prepare(ctx context.Context) (err error) {
	c := r.conn
	if r.private() {
		r.group = &group{topics: make([]*topic, 1)}
		r.group.topics[0], err = c.ensureTopic(ctx, c.specOf(r.intake.Topic))
	} else if r.group, err = c.declare(ctx, r.intake.Address, r.mode, time.Time{}); err == nil && !r.intake.Guest {
		err = c.ensureDeadLetters(ctx, r.intake.DeadLetters.Topic, r.group.topics[0])
	}
	if err == nil && (r.private() || r.intake.Guest) {
		r.ends, err = listOffsets(ctx, c.client, everywhere(latest, r.group.topics...))
	}
	return err
}

// ensureDeadLetters makes a dead-letter topic that takes whatever its source does.
func (c *conn) ensureDeadLetters(ctx context.Context, name string, source *topic) error {
	if name == "" {
		return nil
	}
	if _, err := c.findTopic(ctx, c.specOf(name)); !errors.Is(err, driver.ErrNotFound) {
		return err
	}
	limit, err := c.readLimit(ctx, kmsg.ConfigResourceTypeTopic, source.name, "max.message.bytes")
	if err == nil {
		_, err = c.ensureTopic(ctx, ownSpec(name, 1, 0, limit))
	}
	return classify(err, "create topic "+name)
}

func (r *receiver) start() {
	r.tasks = driverkit.NewTasks(r.conn.tasks.Context())
	r.fetching = driverkit.NewTasks(r.tasks.Context())
	ctx := r.tasks.Context()
	if r.private() {
		r.mu.Lock()
		r.takePrivatelyLocked(r.ends)
		r.mu.Unlock()
	} else {
		for _, task := range []func(context.Context){r.keepJoined, r.keepAlive, r.keepCommitting, r.keepMoving} {
			r.tasks.Go(func() { task(ctx) })
		}
	}
	r.fetching.Go(func() { r.keepDiscovering(r.fetching.Context()) })
	if !r.conn.tasks.Go(func() { <-r.client.Context().Done(); r.drop() }) {
		r.drop()
	}
}

// drop ends the receiver without a word to the broker.
func (r *receiver) drop() {
	r.mu.Lock()
	r.closed = true
	r.stopLeaseLocked()
	r.mu.Unlock()
	r.tasks.Stop()
	r.closeClient.Do(r.client.Close)
	r.fetching.Close()
	r.tasks.Close()
}

// abandon leaves in the background. The coordinator would hold up the whole group for a
// member that it has given an ID, and then never hears from.
func (r *receiver) abandon() {
	r.mu.Lock()
	r.closed = true
	r.mu.Unlock()
	r.conn.tasks.Go(func() {
		ctx, cancel := context.WithTimeout(r.conn.tasks.Context(), r.conn.cfg.WriteTimeout)
		defer cancel()
		if !r.private() {
			r.started.wait(ctx, r.conn.cfg.DialTimeout)
		}
		_ = r.Close(ctx)
	})
}

// fail reports what trying again cannot mend.
func (r *receiver) fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case r.failed <- err:
	default:
	}
	if !r.closed {
		r.closed = true
		r.inbox.Fail(err)
	}
}

// persist calls step until it succeeds, and reports whether it did. It tells outage when
// one begins and ends.
func (r *receiver) persist(ctx context.Context, what string, outage func(error), step func(context.Context) error) bool {
	var final error
	try := func(ctx context.Context) error {
		err := classify(step(ctx), "reach "+what)
		if driver.Retryable(err) {
			return err
		}
		final = err
		return nil
	}
	if err := try(ctx); err != nil && ctx.Err() == nil {
		outage(err)
		_ = r.conn.cfg.Reconnect(ctx, what, err, try)
		outage(nil)
	}
	if final != nil && ctx.Err() == nil {
		r.fail(final)
	}
	return final == nil && ctx.Err() == nil
}

func (r *receiver) Connected() bool { return r.outages.Load() == 0 && !r.unreachable.Load() }

func (r *receiver) Addressable() bool {
	return r.private() && r.conn.cfg.TraitsOf(r.intake.Topic).NoGroups
}

func (r *receiver) Ack(receipts []driver.Receipt) { r.settle(receipts, finished) }

func (r *receiver) Release(receipts []driver.Receipt) { r.settle(receipts, returned) }

func (r *receiver) settle(receipts []driver.Receipt, to progress) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var p *partition
	for _, receipt := range receipts {
		if p == nil || p.source != receipt.Source {
			if p = r.sources[receipt.Source]; p == nil {
				continue
			}
		}
		if e := p.find(int64(receipt.Tag)); e != nil && e.progress == inFlight {
			r.settleLocked(p, e, to)
		}
	}
	r.deliverLocked()
}

func (r *receiver) SetWindow(n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if n == 0 && r.window > 0 {
		r.idleSince = time.Now()
	}
	if r.window = n; n > 0 && r.claimedPause {
		r.wakeJoin.notify()
	}
	r.deliverLocked()
}

func (r *receiver) Rewind(source driver.Source) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p := r.sources[source]; p != nil && !p.withdrawn && !r.closed {
		r.withdrawLocked([]*partition{p}, func() {
			if r.sources[source] == p {
				r.restartLocked(p)
			}
		})
	}
}

func (r *receiver) ReachedEnd(ctx context.Context) (bool, error) {
	if r.ends == nil || r.private() {
		return false, driver.ErrUnsupported
	}
	r.mu.Lock()
	g, reached := r.group, map[partitionID]bool{}
	for _, p := range r.partitions {
		if p.loaded {
			reached[p.id] = p.next >= r.ends[p.id] && len(p.staged) == 0 && (len(p.buffer) == 0 || int64(p.buffer[0].Receipt.Tag) >= r.ends[p.id])
		}
	}
	r.mu.Unlock()
	stored, err := readCheckpoints(ctx, r.conn.client, g.id, g.topics...)
	oldest, listErr := listOffsets(ctx, r.conn.client, everywhere(earliest, g.topics...))
	if err = cmp.Or(err, listErr); err != nil {
		return false, err
	}
	for t, id := range partitionsOf(g.topics) {
		if c := stored[id]; int(id.index) >= t.rungs && !reached[id] && c.count(oldest[id], r.ends[id], unfinished) > 0 {
			return false, nil
		}
	}
	return true, nil
}

func (r *receiver) Close(ctx context.Context) error {
	defer r.drop()
	r.mu.Lock()
	broken := len(r.failed) > 0
	r.closed = true
	r.mu.Unlock()
	if r.fetching.Close(); r.private() {
		return nil
	}
	if !broken && r.conn.cfg.TraitsOf(r.intake.Topic).DeadLetters {
		if err := r.closeGaps(ctx); err != nil {
			r.conn.cfg.Logger.Warn("mq: handled dead letters stay on the broker's disk, and some others may be doubled", "topic", r.intake.Topic, "error", err)
		}
	}
	r.mu.Lock()
	r.leaving = true
	r.mu.Unlock()

	saving, cancel := context.WithTimeout(ctx, r.conn.cfg.WriteTimeout)
	defer cancel()
	var err error
	if r.wakeCommit.notify(); !broken {
		select {
		case <-r.saved:
		case err = <-r.failed:
		case <-r.tasks.Context().Done():
			err = driver.ErrClosed
		case <-saving.Done():
			err = classify(saving.Err(), "commit offsets")
		}
	}
	r.tasks.Close()
	if err = cmp.Or(err, r.leave(saving)); err == nil && !broken {
		r.trimOnLeaving(saving)
	}
	return err
}
