// Package peer is a small service that the upgrade tests drive through net/rpc. It is
// built against the first release as well, so it may use only that one's public API.
package peer

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/rpc"
	"sync"
	"time"

	"github.com/mq/mq"
	_ "github.com/mq/mq/nsq"    // a broker under test
	_ "github.com/mq/mq/rabbit" // likewise
	_ "github.com/mq/mq/rocket" // likewise
)

// The headers by which a message tells a peer what to do with it.
const (
	// RetryAfter is a duration. The first attempt fails, and the next follows after it.
	RetryAfter = "retry-after"
	// Reject has a member that is [Member.Rejecting] dead-letter the message.
	Reject = "reject"
	// Outcome is "commit" or "rollback": what became of a transaction's local work.
	Outcome = "outcome"
	// Undecided has the producer leave the transaction to a checker.
	Undecided = "undecided"
)

// None stands for the argument or the result of a call that has none.
type None = bool

// Batch is messages for a topic.
type Batch struct {
	Topic    string
	Messages []mq.Message
}

// Member describes a subscription.
type Member struct {
	Topic, Group                         string
	Ordered, Broadcast, Rejecting, Inbox bool
}

func (m Member) options() []mq.SubscribeOption {
	switch {
	case m.Ordered:
		return []mq.SubscribeOption{mq.WithOrdering()}
	case m.Broadcast:
		return []mq.SubscribeOption{mq.WithBroadcast()}
	}
	return nil
}

// Event is one call of a handler or of the checker.
type Event struct {
	mq.Message
	Topic         string
	Kind          Kind
	Attempts      int
	Timestamp, At time.Time
}

// Kind says what happened in an [Event].
type Kind string

// The kinds of event.
const (
	Finished Kind = "finished"
	Failed   Kind = "failed"
	Checked  Kind = "checked"
)

// Peer is one process of a service. Its methods have the form that net/rpc asks for,
// and are called one at a time, but for Events.
type Peer struct {
	ctx      context.Context
	log      *slog.Logger
	client   *mq.Client
	members  []mq.Subscription
	producer mq.TxProducer
	database

	mu     sync.Mutex
	events []Event
}

// Serve runs a peer until conn is closed.
func Serve(conn io.ReadWriteCloser, log io.Writer) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	p := &Peer{ctx: ctx, log: slog.New(slog.NewTextHandler(log, nil))}
	server := rpc.NewServer()
	if err := server.Register(p); err != nil {
		return err
	}
	server.ServeConn(conn)
	return p.Close(false, nil)
}

// Open connects to a broker.
func (p *Peer) Open(url string, _ *None) (err error) {
	p.client, err = mq.Open(p.ctx, url, mq.WithLogger(p.log))
	return err
}

// Close stops cleanly whatever the peer runs. Its events can still be read.
func (p *Peer) Close(None, *None) error {
	err := p.stopRelay()
	if p.client != nil {
		err = errors.Join(err, p.client.Close())
	}
	if p.db != nil {
		err = errors.Join(err, p.db.Close())
	}
	return err
}

// Publish sends each message after the confirm of the one before.
func (p *Peer) Publish(b Batch, _ *None) error {
	for _, msg := range b.Messages {
		if _, err := p.client.Publish(p.ctx, b.Topic, msg); err != nil {
			return err
		}
	}
	return nil
}

// Subscribe joins a group.
func (p *Peer) Subscribe(m Member, _ *None) error {
	var handler mq.Handler = mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error { return p.handle(m, d) })
	if m.Inbox {
		handler = p.throughInbox(handler)
	}
	sub, err := p.client.Subscribe(p.ctx, m.Topic, m.Group, handler, m.options()...)
	if err == nil {
		p.members = append(p.members, sub)
	}
	return err
}

// Leave shuts down every subscription.
func (p *Peer) Leave(None, *None) (err error) {
	for _, sub := range p.members {
		err = errors.Join(err, sub.Shutdown(p.ctx))
	}
	p.members = nil
	return err
}

func (p *Peer) handle(m Member, d *mq.Delivery) (err error) {
	event := Event{Message: d.Message, Topic: d.Topic, Kind: Failed, Attempts: d.Attempts, Timestamp: d.Timestamp}
	switch wait, unset := time.ParseDuration(d.Headers[RetryAfter]); {
	case unset == nil && d.Attempts == 1:
		err = mq.RetryAfter(wait, errors.New("failed as asked"))
	case m.Rejecting && d.Headers[Reject] != "":
		err = mq.Permanent(errors.New(d.Headers[Reject]))
	default:
		event.Kind = Finished
	}
	p.record(event)
	return err
}

// Producer describes a member of a producer group.
type Producer struct {
	Group      string
	CheckAfter time.Duration
}

// JoinProducers joins a producer group, with the store's checker if there is a store.
func (p *Peer) JoinProducers(as Producer, _ *None) (err error) {
	p.producer, err = p.client.TxProducer(p.ctx, as.Group, func(ctx context.Context, half *mq.Prepared) (state mq.TxState, err error) {
		switch {
		case p.store != nil:
			state, err = p.store.Check(ctx, half)
		case half.Headers[Outcome] == mq.TxCommit.String():
			state = mq.TxCommit
		default:
			state = mq.TxRollback
		}
		if state != mq.TxUnknown {
			p.record(Event{Message: half.Message, Topic: half.Topic, Kind: Checked})
		}
		return state, err
	}, mq.WithCheckAfter(as.CheckAfter))
	return err
}

// Transact prepares each message, and decides it as its headers say.
func (p *Peer) Transact(b Batch, _ *None) error {
	for _, msg := range b.Messages {
		tx, err := p.producer.Prepare(p.ctx, b.Topic, msg)
		switch {
		case err != nil, msg.Headers[Undecided] != "":
		case msg.Headers[Outcome] == mq.TxCommit.String():
			err = tx.Commit(p.ctx)
		default:
			err = tx.Rollback(p.ctx, "as asked")
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *Peer) record(event Event) {
	p.mu.Lock()
	defer p.mu.Unlock()
	event.At = time.Now()
	p.events = append(p.events, event)
}

// Events returns what has happened since the last call.
func (p *Peer) Events(_ None, events *[]Event) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	*events, p.events = p.events, nil
	return nil
}

// Account is what a user will do: publish to topics, and join groups.
type Account struct {
	User, ProducerGroup string
	Topics              []string
	Members             []Member
}

// Provision creates what an account needs, and returns the plan.
func (p *Peer) Provision(a Account, plan *[]mq.Resource) (err error) {
	needs := mq.Needs{User: a.User, Publish: a.Topics, ProducerGroups: []string{a.ProducerGroup}}
	for _, m := range a.Members {
		needs.Subscribe = append(needs.Subscribe, mq.SubscriptionNeeds{Topic: m.Topic, Group: m.Group, Options: m.options()})
	}
	if *plan, err = p.client.Plan(p.ctx, needs); err != nil {
		return err
	}
	if p.client.Capabilities().Broker == "RabbitMQ" {
		needs.User = "" // AMQP cannot grant; the plan has the command
	}
	return p.client.Provision(p.ctx, needs)
}
