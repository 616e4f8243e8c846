package rocket

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// sweepPeriod is how often the halves that a broker gave up on are looked for.
	sweepPeriod = 2 * time.Second

	// checkBudget bounds the memory of the checks being answered, each of which
	// costs checkCost beside its body. The broker repeats one that is dropped.
	checkBudget, checkCost = 32 << 20, 8 << 10

	// adoptionMemory covers the checks that were made before a rollback took effect.
	adoptionMemory = 2 * time.Minute
)

// producers is a membership of a producer group, on every broker.
type producers struct {
	*commitFinder
	client  *conn
	workers driverkit.Workers[*broker]
	what    string // for the log
	// group is the broker's name for it, and sweepers the group that reads strandedTopic.
	group, sweepers string
	adopt           func(context.Context, *driver.Outgoing) error
	id              identity

	// token and a count make each half's propertyHalf.
	token    string
	prepared atomic.Uint64

	checking atomic.Int64
	listedAt time.Time

	mu        sync.Mutex
	adoptions map[string]*adoption
}

type adoption struct {
	began time.Time
	run   func() error
}

func (t transactor) JoinProducers(ctx context.Context, group string, adopt func(context.Context, *driver.Outgoing) error) (driver.Producers, error) {
	p := &producers{
		commitFinder: &commitFinder{client: t.conn, markers: stored.Notices(group).Topic, indexes: map[string]*indexState{}},
		client:       t.conn, group: t.namespace.group(group), sweepers: t.namespace.group(sweepersOf(group)),
		adopt: adopt, id: identity{receiver: newID()}, token: rand.Text()[:13], adoptions: map[string]*adoption{},
	}
	p.what = fmt.Sprintf("producer group %q", p.group)
	p.workers.New = func(b *broker) (driverkit.Worker, string) {
		return &guardian{producers: p, broker: b}, "broker " + b.name + " for " + p.what
	}
	if err := t.keepOn(ctx, &p.workers, p.brokers); err != nil {
		return nil, explain(err, "joining "+p.what)
	}
	return p, nil
}

func (p *producers) Close(ctx context.Context) error {
	return explain(p.workers.Close(ctx), "leaving "+p.what)
}

// brokers returns all that this client has heard of, since any may hold a half.
func (p *producers) brokers(ctx context.Context) []*broker {
	if time.Since(p.listedAt) > routeLife {
		p.listedAt = time.Now()
		_, _, _ = p.client.listBrokers(ctx) // those known so far serve while the name servers are away
	}
	return p.client.knownBrokers()
}

// handOver gives a half message to mq, once however often the broker offers it.
func (p *producers) handOver(ctx context.Context, from *broker, record *remoting.Record) error {
	realTopic := record.Properties.Get(primitive.PropertyRealTopic)
	topic, ours := p.client.namespace.plainTopic(realTopic)
	d := decode(record)
	if !ours || topic == "" {
		return fmt.Errorf("%w: half message %q is for topic %q, outside this namespace", driver.ErrInvalid, d.ID, realTopic)
	}
	if d.Unreadable != nil {
		return d.Unreadable
	}
	token := record.Properties.Get(propertyHalf)
	half := &driver.Outgoing{Message: d.Message, To: driver.Address{Topic: topic}}
	if token == "" { // a stock producer's
		return p.adopt(ctx, half)
	}
	at := origin{from.name, realTopic, token}
	setHeader(&half.Message, headerOrigin, at.String())
	adopt := func() error {
		// This only spares a copy. The answer that counts is that of HasCommitted.
		if s, err := from.session(ctx); err == nil {
			if committed, _ := s.indexesCommit(ctx, at, d.ID); committed {
				return nil
			}
		}
		return p.adopt(ctx, half)
	}
	p.mu.Lock()
	a := p.adoptions[token]
	if a == nil {
		a = &adoption{time.Now(), sync.OnceValue(adopt)}
		p.adoptions[strings.Clone(token)] = a
	}
	p.mu.Unlock()
	err := a.run()
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil && p.adoptions[token] == a {
		delete(p.adoptions, token)
	}
	return err
}

func (p *producers) forgetAdoptions() {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.adoptions, func(_ string, a *adoption) bool { return time.Since(a.began) > adoptionMemory })
}

// guardian answers for a producer group on one broker.
type guardian struct {
	*producers
	broker  *broker
	session *session
	// checks are started by the session's reader, so they are waited for once that has closed.
	checks sync.WaitGroup
}

func (g *guardian) Connect(ctx context.Context) (err error) {
	if g.session, err = g.broker.dial(ctx, g.asked); err != nil {
		return err
	}
	if g.session.replica { // its master will offer the same halves
		g.disconnect()
		return g.broker.errMasterless()
	}
	// The broker makes the topic when it first gives up on a half.
	if err = g.session.checkRead(ctx, strandedTopic, g.sweepers); err == nil || remoting.Refused(err, remoting.NoSuchTopic) {
		err = g.session.heartbeat(ctx, producer, g.group, g.id.String())
	}
	if err != nil {
		g.disconnect()
	}
	return explain(err, "joining "+g.what)
}

func (g *guardian) disconnect() {
	_ = g.session.Close()
	g.checks.Wait()
}

func (g *guardian) Serve(ctx context.Context, quit <-chan struct{}) error {
	defer g.disconnect()
	g.broker.down.Store(false)
	s, beaten := g.session, time.Now()
	for failures := 0; ; {
		err := g.sweep(ctx, quit)
		if time.Since(beaten) >= heartbeatPeriod {
			beaten, err = time.Now(), errors.Join(err, s.heartbeat(ctx, producer, g.group, g.id.String()))
			g.forgetAdoptions()
		}
		if err == nil {
			failures = 0
		} else if failures++; driverkit.WorthLogging(failures) && !s.Broken() && ctx.Err() == nil {
			g.client.cfg.Logger.Error("mq: cannot recover the half messages that RocketMQ gave up on; trying again",
				"group", g.group, "broker", g.broker.name, "error", err)
		}
		select {
		case <-time.After(sweepPeriod):
			if s.Broken() {
				return cmp.Or(s.Err(), errMoved)
			}
		case <-s.Done():
			return s.Err()
		case <-quit:
			return nil // closing the socket ends the membership
		}
	}
}

// asked takes a request from the broker.
func (g *guardian) asked(request *remoting.Command) {
	if remoting.Code(request.Code) != remoting.CheckTransaction {
		return
	}
	cost := int64(len(request.Body) + checkCost)
	if g.checking.Add(cost) > checkBudget {
		g.checking.Add(-cost)
		return
	}
	g.checks.Go(func() {
		defer g.checking.Add(-cost)
		if err := g.answer(g.workers.Alive(), request); err != nil && g.workers.Wanted().Err() == nil {
			g.client.cfg.Logger.Warn("mq: cannot take over a half message; RocketMQ will ask again",
				"group", g.group, "broker", g.broker.name, "error", err)
		}
	})
}

func (g *guardian) answer(ctx context.Context, check *remoting.Command) error {
	record, _, err := remoting.NextRecord(check.Body)
	if err != nil {
		return err
	}
	h := half{
		broker: g.broker, topic: record.Properties.Get(primitive.PropertyRealTopic), group: g.group,
		id: cmp.Or(check.Text("msgId"), record.BrokerID()), checked: true,
	}
	var failures [2]error
	h.queueOffset, failures[0] = check.Offset("tranStateTableOffset")
	h.logOffset, failures[1] = check.Offset("commitLogOffset")
	if err := cmp.Or(failures[:]...); err != nil {
		return err
	}
	if err := g.handOver(ctx, g.broker, &record); err != nil {
		return err
	}
	return h.Rollback(ctx)
}

// rescue hands over a stranded half if it is the group's. One that never can be
// is reported and passed, so that it does not strand those behind it.
func (g *guardian) rescue(ctx context.Context, record *remoting.Record) error {
	if record.Properties.Get(primitive.PropertyProducerGroup) != g.group {
		return nil
	}
	err := g.handOver(ctx, g.broker, record)
	if blamesAMessage(err) {
		g.client.cfg.Logger.Error("mq: a half message cannot be recovered, and stays in "+strandedTopic,
			"group", g.group, "broker", g.broker.name, "id", record.Properties.Get(propertyID), "offset", record.QueueOffset, "error", err)
		return nil
	}
	return err
}

// sweep hands over the group's halves in strandedTopic, where a broker puts
// those that it has asked about too often, even if nobody was there to ask.
func (g *guardian) sweep(ctx context.Context, quit <-chan struct{}) error {
	s, stranded, holder := g.session, queueID{strandedTopic, 0}, g.id.receiver
	// unread returns the next page, which is empty if there is nothing new.
	unread := func() (p page, more bool, err error) {
		from, _, err := s.offset(ctx, stranded, g.sweepers)
		if err == nil {
			p, err = s.read(ctx, stranded, g.sweepers, from, pullCount)
		}
		if remoting.Refused(err, remoting.NoSuchTopic) {
			return p, false, nil
		}
		return p, err == nil && p.next != from, err
	}
	if _, more, err := unread(); !more {
		return err
	}
	defer func() { _ = s.unlock(ctx, g.sweepers, holder, stranded) }() // or else it expires
	for !wait.Closed(quit) {
		if held, err := s.lock(ctx, g.sweepers, holder, stranded); !held[stranded] {
			return err
		}
		p, more, err := unread()
		if !more {
			return err
		}
		if err := driverkit.Each(p.records, func(_ int, record remoting.Record) error { return g.rescue(ctx, &record) }); err != nil {
			return err
		}
		if err := s.storeOffset(ctx, stranded, g.sweepers, p.next); err != nil {
			return err
		}
	}
	return nil
}
