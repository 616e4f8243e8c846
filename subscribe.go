package mq

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/internal/batch"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/rpc"
	"github.com/mq/mq/internal/stored"
)

// Subscribe joins a group of a topic, creating both if need be, and hands its
// messages to h. The group gets every message published after its first Subscribe
// has returned, also while it has no member. ctx bounds this call alone.
func (c *Client) Subscribe(ctx context.Context, topic, group string, h Handler, opts ...SubscribeOption) (Subscription, error) {
	cfg, err := subscriptionOf(topic, group, opts)
	f, isFunc := h.(HandlerFunc)
	if err := cmp.Or(err, refuseBatches(&cfg), require(h != nil && (!isFunc || f != nil), "Subscribe needs a handler")); err != nil {
		return nil, err
	}
	h = c.settings.wrap(h)
	cfg.Handle = func(a *consume.Attempt, m *driver.Message) consume.Outcome {
		return ResponseTo(h.HandleMessage(a, newDelivery(&cfg, a, m))).outcome()
	}
	return c.subscribe(ctx, cfg)
}

// SubscribeBatch is [Client.Subscribe] for a handler that takes many messages at
// once. A batch starts when it is full, or when its first message has waited
// [WithBatchWait]; the handler timeout counts from then. [Middleware] still wraps
// each message, and sees that message's result.
//
// [WithConcurrency] counts batches, and is 4 by default. [WithMaxInFlight] counts
// messages, and must allow a full batch. Large messages make smaller batches. With
// [WithOrdering] a batch has one message of each key at most. A message that has
// failed before has its last attempt alone, so that one that spoils whole batches is
// the only one to be dead-lettered.
func (c *Client) SubscribeBatch(ctx context.Context, topic, group string, h BatchHandler, opts ...SubscribeOption) (Subscription, error) {
	defaults := []SubscribeOption{WithConcurrency(4), WithBatchSize(100), WithBatchWait(20 * time.Millisecond)}
	cfg, err := subscriptionOf(topic, group, append(defaults, opts...))
	if err := cmp.Or(err, require(h != nil, "SubscribeBatch needs a handler")); err != nil {
		return nil, err
	}
	join := c.settings.wrap(HandlerFunc(func(ctx context.Context, d *Delivery) error {
		if d.slot == nil {
			return fmt.Errorf("%w: middleware passed on a Delivery that is not a copy of the one it was given", ErrInvalid)
		}
		return d.slot.Join(ctx, d)
	}))
	cfg.HandleBatch = func(attempts []*consume.Attempt, msgs []driver.Message) {
		batch.Run(len(attempts), func(i int, slot *batch.Slot[*Delivery]) {
			attempts[i].Run(func(a *consume.Attempt, m *driver.Message) consume.Outcome {
				d := newDelivery(&cfg, a, m)
				d.slot = slot
				return ResponseTo(join.HandleMessage(a, d)).outcome()
			}, &msgs[i])
		}, h.call)
	}
	return c.subscribe(ctx, cfg)
}

func refuseBatches(cfg *consume.Config) error {
	return require(cfg.BatchSize == 0 && cfg.BatchWait == 0, "WithBatchSize and WithBatchWait are for SubscribeBatch")
}

// Responder answers a request with a message, which can have no delay, or an error.
//
// An error or a panic goes to the requester as a [*ResponderError], and the request
// is not tried again; [Permanent] dead-letters it as well. [RetryAfter] and [Snooze]
// do bring it back, if there is time and an attempt left. ctx ends at the request's
// deadline.
type Responder func(ctx context.Context, request *Delivery) (reply Message, err error)

// Respond is [Client.Subscribe] for a topic of requests. A request may be delivered
// twice, like any message. One whose deadline has passed, by this machine's clock,
// expires as by [Message.ExpiresAt]. A plain client's request, such as one with AMQP's
// reply-to, is answered in that client's way. A message that is not a request is handled
// as by a [Handler], and its reply is dropped.
//
// [Middleware] wraps r, and its errors reach the requester too. Replies pass
// through no middleware on either side.
func (c *Client) Respond(ctx context.Context, topic, group string, r Responder, opts ...SubscribeOption) (Subscription, error) {
	cfg, err := subscriptionOf(topic, group, opts)
	if err := cmp.Or(err, driver.CheckName("topic", topic), refuseBatches(&cfg), require(r != nil, "Respond needs a responder")); err != nil {
		return nil, err
	}
	h := c.settings.wrap(keepReply(r))
	responder := &rpc.Responder{Publisher: c.publisher, Topic: topic}
	responder.Work = func(ctx context.Context, a *consume.Attempt, m *driver.Message) (result rpc.Result) {
		var slot atomic.Pointer[Message]
		result.Err = h.HandleMessage(context.WithValue(ctx, replyKey{}, &slot), newDelivery(&cfg, a, m))
		result.Outcome = ResponseTo(result.Err).outcome()
		if reply := slot.Load(); reply != nil {
			var out driver.Outgoing
			reply.ID = cmp.Or(reply.ID, NewID())
			result.Refusal = cmp.Or(c.toWire(topic, reply, time.Now(), &out), require(out.DueAt.IsZero(), "a reply cannot be delayed"))
			result.Reply = &out.Message
		}
		return result
	}
	cfg.Handle, cfg.Responds = responder.Handle, true
	return c.subscribe(ctx, cfg)
}

// replyKey finds the slot that carries a reply out through the middleware.
type replyKey struct{}

func keepReply(r Responder) HandlerFunc {
	return func(ctx context.Context, d *Delivery) error {
		reply, err := r(ctx, d)
		if slot, ok := ctx.Value(replyKey{}).(*atomic.Pointer[Message]); ok && err == nil {
			slot.Store(&reply)
		}
		return err
	}
}

func (c *Client) subscribe(ctx context.Context, cfg consume.Config) (Subscription, error) {
	cfg.Hooks = c.settings.hooksFor(cfg.Queue.Topic, cfg.Group)
	var s *consume.Subscription
	err := c.placeIfNew(ctx, cfg)
	if err == nil {
		s, err = c.subscribeIn(&c.handlers)(ctx, cfg)
	}
	if err != nil {
		return nil, fmt.Errorf("subscribe to %s as %s: %w", cfg.Queue.Topic, cfg.Group, err)
	}
	c.settings.subscribed(cfg.Queue.Topic, cfg.Group)
	return subscription{s}, nil
}

// placeIfNew carries out WithStartAt. A subscription that will be refused makes no group.
func (c *Client) placeIfNew(ctx context.Context, cfg consume.Config) error {
	if err := cfg.Fit(c.caps); err != nil || cfg.StartAt.IsZero() {
		return err
	}
	return c.inHistory(ctx, cfg.Queue, cfg.StartAt, driver.Historian.DeclareAt)
}

func subscriptionOf(topic, group string, opts []SubscribeOption) (consume.Config, error) {
	queue, nameErr := stored.Queue(topic, group)
	cfg := consume.NewConfig(queue, nil)
	optionErr := apply(&cfg, opts...)
	if cfg.Group = group; slices.Equal(cfg.Tags, []string{"*"}) {
		cfg.Tags = nil
	}
	return cfg, cmp.Or(nameErr, optionErr, require(!stored.IsDeadLetterTopic(topic) || cfg.Mode == driver.Shared && cfg.Tags == nil,
		"a dead-letter topic has one queue for all its readers, so it takes no ordering, broadcast or tags"))
}

// SubscriptionStatus is what one of a client's subscriptions is doing.
type SubscriptionStatus struct {
	Topic, Group string
	State        State
	// Cause says why it is reconnecting or degraded.
	Cause error
}

// Subscriptions lists the client's subscriptions that have not ended, by topic and group.
func (c *Client) Subscriptions() (all []SubscriptionStatus) {
	for _, member := range c.handlers.Members() {
		if s, ok := member.(*consume.Subscription); ok && s.Hooks != nil {
			all = append(all, SubscriptionStatus{s.Queue.Topic, s.Group, State(s.State()), s.Cause()})
		}
	}
	slices.SortFunc(all, func(a, b SubscriptionStatus) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Group, b.Group))
	})
	return all
}

type subscription struct{ *consume.Subscription }

func (s subscription) State() State { return State(s.Subscription.State()) }

// State is what a [Subscription] is doing.
type State int

const (
	// StateRunning means connected and taking messages.
	StateRunning State = iota
	// StatePaused follows [Subscription.Pause].
	StatePaused
	// StateBackingOff means that [WithBackoff] is waiting, or trying one message at a time.
	StateBackingOff
	// StateReconnecting means that the connection is lost.
	StateReconnecting
	// StateDraining means that Shutdown has begun.
	StateDraining
	// StateClosed means that Shutdown has ended.
	StateClosed
	// StateDegraded means running, but with some of the group's messages out of
	// reach, as when one broker of several is down. The log says why.
	StateDegraded
)

// String returns the state in lower case, such as "running".
func (s State) String() string {
	names := [...]string{"running", "paused", "backing off", "reconnecting", "draining", "closed", "degraded"}
	if s < 0 || int(s) >= len(names) {
		return fmt.Sprintf("State(%d)", int(s))
	}
	return names[s]
}

// SubscribeOption configures a [Subscription].
type SubscribeOption func(*consume.Config) error

// WithConcurrency sets how many handlers run at once. The default is 16.
func WithConcurrency(n int) SubscribeOption {
	return func(s *consume.Config) error {
		s.Concurrency = n
		return require(n > 0, "WithConcurrency needs 1 or more")
	}
}

// WithMaxInFlight caps the messages that are taken from the broker for the handlers,
// running or waiting. Below the cap, 2,048 by default, the subscription takes what
// its handlers can start soon. Handlers that answer after they have returned may
// have this many deliveries unanswered, or by default four times the concurrency.
func WithMaxInFlight(n int) SubscribeOption {
	return func(s *consume.Config) error {
		s.MaxInFlight = n
		return require(n > 0, "WithMaxInFlight needs 1 or more")
	}
}

// WithKeyConcurrency bounds the handlers that this member runs at once for one Key,
// such as a tenant's. The messages that wait behind it hold up no other key.
func WithKeyConcurrency(n int) SubscribeOption {
	return func(s *consume.Config) error {
		s.KeyConcurrency = n
		return require(n > 0, "WithKeyConcurrency needs 1 or more")
	}
}

// Limiter paces handlers. A *rate.Limiter of golang.org/x/time/rate is one.
type Limiter interface {
	// Wait returns nil when one more message may start.
	Wait(ctx context.Context) error
}

// WithLimiter starts each attempt only when l allows. The wait costs no attempt and
// none of the handler's time, and leaves the backlog to the other members. One
// Limiter may serve several subscriptions.
func WithLimiter(l Limiter) SubscribeOption {
	return func(s *consume.Config) error {
		s.Limiter = l
		return require(l != nil, "WithLimiter needs a limiter")
	}
}

// WithStartAt has a new group begin with the messages stored since start, as far as the
// broker has kept them. A group that exists goes on where it was: see [Client.Rewind].
// Without [Capabilities.History] it is [ErrUnsupported].
func WithStartAt(start time.Time) SubscribeOption {
	return func(s *consume.Config) error {
		s.StartAt = start
		return require(!start.IsZero(), "WithStartAt needs a time; time.Unix(0, 0) takes all that the broker has")
	}
}

// WithMaxAttempts sets after how many failures a message is dead-lettered. The
// default is 25, and 0 is unlimited.
func WithMaxAttempts(n int) SubscribeOption {
	return func(s *consume.Config) error {
		s.MaxAttempts = n
		return require(n >= 0, "WithMaxAttempts needs 0 (unlimited) or more")
	}
}

// WithRetryDelay sets the wait after a message has failed so many attempts. The
// default is 1 s, doubling to 15 minutes, with jitter.
func WithRetryDelay(delay func(attempts int) time.Duration) SubscribeOption {
	return func(s *consume.Config) error {
		s.RetryDelay = delay
		return require(delay != nil, "WithRetryDelay needs a function")
	}
}

// WithHandlerTimeout gives each attempt a deadline. Past it the handler's context
// ends and the attempt has failed, whatever the handler returns. The default is 0,
// for none. One over [Capabilities.MaxHandlerTime] is [ErrUnsupported].
func WithHandlerTimeout(d time.Duration) SubscribeOption {
	return func(s *consume.Config) error {
		s.Timeout = d
		return require(d >= 0, "WithHandlerTimeout needs 0 (none) or more")
	}
}

// WithTags handles only the messages that have one of the tags, and finishes the
// rest unseen. That settles them for the whole group, so its members must agree.
//
// A list such as "paid || refunded" or "paid,refunded" also stands for its parts, and
// "*" alone for every tag. There are no other patterns: "order.*" is [ErrInvalid].
func WithTags(tags ...string) SubscribeOption {
	return func(s *consume.Config) error {
		for _, tag := range tags {
			parts := []string{tag}
			if strings.ContainsAny(tag, "|,") {
				parts = strings.FieldsFunc(tag, func(c rune) bool { return c == '|' || c == ',' })
				for i, part := range parts {
					parts[i] = strings.TrimSpace(part)
				}
				s.Tags = append(s.Tags, tag)
			}
			for _, part := range parts {
				pattern := len(part) > 1 && (strings.Contains(part, "*") || strings.HasSuffix(part, ".#"))
				if err := cmp.Or(checkField("tag", part), require(!pattern, "WithTags takes no pattern such as "+strconv.Quote(part)+"; name each tag")); err != nil {
					return err
				}
			}
			s.Tags = append(s.Tags, parts...)
		}
		return require(len(tags) > 0, "WithTags needs a tag")
	}
}

// WithOrdering handles the messages of each Key one at a time, in the order they
// were published, while different keys run in parallel. A failed message is retried
// in place: it holds up its key, and no other. Order does not cover delayed or
// transactional messages, or those with no key.
//
// A group's first subscription fixes whether it is ordered. NSQ cannot keep order.
func WithOrdering() SubscribeOption { return withMode(driver.Ordered) }

// WithBroadcast gives this subscription every message published while it lives,
// through a queue of its own; the group is only a label. Retries wait in memory,
// and there are no dead letters. Give broadcasts a topic that no group uses.
func WithBroadcast() SubscribeOption { return withMode(driver.Private) }

// AsGuest is for tools, which must not decide anything for the application. The
// subscription is ordered if its group is, and leaves a new group's mode open. With
// [WithBroadcast] it only watches: a topic with no group still keeps its messages
// for the first, and where the broker cannot do that, Subscribe is [ErrUnsupported].
func AsGuest() SubscribeOption {
	return func(s *consume.Config) error {
		s.Guest = true
		return nil
	}
}

func withMode(mode driver.Mode) SubscribeOption {
	return func(s *consume.Config) error {
		earlier := s.Mode
		s.Mode = mode
		return require(earlier == driver.Shared || earlier == mode, "WithOrdering and WithBroadcast exclude each other")
	}
}

// WithBackoff slows the whole subscription while its handler keeps failing. After
// a failure it starts nothing for multiplier, doubling with each further failure
// up to maximum, and then tries one message at a time. Each success undoes one
// failure, until full speed returns.
func WithBackoff(multiplier, maximum time.Duration) SubscribeOption {
	return func(s *consume.Config) error {
		s.Backoff = backoff.Policy{First: multiplier, Max: maximum}
		return require(0 < multiplier && multiplier <= maximum, "WithBackoff needs a positive multiplier, and a maximum no smaller")
	}
}

// WithBatchSize sets the most deliveries in a batch of [Client.SubscribeBatch].
// The default is 100.
func WithBatchSize(n int) SubscribeOption {
	return func(s *consume.Config) error {
		s.BatchSize = n
		return require(n > 0, "WithBatchSize needs 1 or more")
	}
}

// WithBatchWait sets how long a message waits for others to fill its batch in
// [Client.SubscribeBatch]. The default is 20 ms.
func WithBatchWait(d time.Duration) SubscribeOption {
	return func(s *consume.Config) error {
		s.BatchWait = d
		return require(d > 0, "WithBatchWait needs a positive time")
	}
}
