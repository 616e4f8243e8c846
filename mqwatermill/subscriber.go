package mqwatermill

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/mq/mq"
)

// closeGrace bounds the wait for a broker to take a subscription's last answers.
const closeGrace = 25 * time.Second

var errNacked = errors.New("mqwatermill: the message was nacked")

// Subscriber is a [message.Subscriber] and a [message.SubscribeInitializer].
type Subscriber struct {
	client *mq.Client
	group  string
	opts   []mq.SubscribeOption

	open    context.Context // ends with Close
	close   context.CancelFunc
	running sync.WaitGroup

	mu  sync.Mutex // orders Subscribe and Close
	err error      // of the subscriptions' shutdowns
}

// NewSubscriber returns a subscriber that joins group on each topic. An Ack finishes
// a message. A Nack is a failed attempt, which is retried and at last dead-lettered as
// opts say. A subscription has one unanswered message at a time, unless opts have
// [mq.WithConcurrency].
func NewSubscriber(client *mq.Client, group string, opts ...mq.SubscribeOption) *Subscriber {
	s := &Subscriber{client: client, group: group, opts: append([]mq.SubscribeOption{mq.WithConcurrency(1)}, opts...)}
	s.open, s.close = context.WithCancel(context.Background())
	return s
}

// SubscribeInitialize creates the group, which from then on keeps the topic's messages.
func (s *Subscriber) SubscribeInitialize(topic string) error {
	return s.client.EnsureGroup(s.open, topic, s.group)
}

// Subscribe returns the topic's messages, until ctx ends or the subscriber or its
// client is closed. Those that are unanswered then go back, at no cost in attempts.
func (s *Subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	s.mu.Lock()
	if s.open.Err() != nil {
		s.mu.Unlock()
		return nil, fmt.Errorf("mqwatermill: subscribe: %w", mq.ErrClosed)
	}
	s.running.Add(1)
	s.mu.Unlock()

	ctx, cancel := context.WithCancel(ctx)
	unlink := context.AfterFunc(s.open, cancel)
	out := &output{ctx: ctx, messages: make(chan *message.Message)}
	end := func() {
		unlink()
		cancel()
		out.close()
		s.running.Done()
	}
	sub, err := s.client.Subscribe(ctx, topic, s.group, out, s.opts...)
	if err != nil {
		end()
		return nil, err
	}
	go func() {
		defer end()
		select {
		case <-sub.Done():
		case <-ctx.Done():
			s.shutDown(sub)
		}
	}()
	return out.messages, nil
}

func (s *Subscriber) shutDown(sub mq.Subscription) {
	ctx, cancel := context.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	err := sub.Shutdown(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = errors.Join(s.err, err)
}

// Close ends every subscription, and returns once their channels are closed.
func (s *Subscriber) Close() error {
	s.mu.Lock()
	s.close()
	s.mu.Unlock()
	s.running.Wait()
	return s.err
}

// output is the handler of one subscription.
type output struct {
	ctx      context.Context
	messages chan *message.Message
	sending  sync.RWMutex // a handler may outlive a shutdown that ran out of time
}

func (o *output) HandleMessage(attempt context.Context, d *mq.Delivery) error {
	ctx, cancel := context.WithCancel(messageContext{attempt, o.ctx})
	defer cancel()
	defer context.AfterFunc(o.ctx, cancel)()

	m := message.NewMessageWithContext(ctx, d.ID, d.Body)
	maps.Copy(m.Metadata, d.Headers)
	if d.Key != "" {
		m.Metadata[MetadataKey] = d.Key
	}
	if d.Tag != "" {
		m.Metadata[MetadataTag] = d.Tag
	}
	if o.send(ctx, mq.Draining(attempt), m) {
		select {
		case <-m.Acked():
		case <-m.Nacked():
		case <-ctx.Done():
		}
	}
	select {
	case <-m.Acked():
		return nil
	case <-m.Nacked():
		if ctx.Err() == nil && o.ctx.Err() == nil { // else it failed because it was cancelled
			return errNacked
		}
	default:
	}
	return mq.Snooze(0)
}

// messageContext is the handler's, which has its deadline and what middleware has
// added, such as a span. It also has the values of the call to Subscribe.
type messageContext struct {
	context.Context
	subscribe context.Context
}

func (c messageContext) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.subscribe.Value(key)
}

func (o *output) send(ctx context.Context, draining <-chan struct{}, m *message.Message) bool {
	o.sending.RLock()
	defer o.sending.RUnlock()
	if o.ctx.Err() != nil {
		return false
	}
	select {
	case o.messages <- m:
		return true
	case <-ctx.Done():
	case <-draining:
	}
	return false
}

// close is for after o.ctx has ended.
func (o *output) close() {
	o.sending.Lock()
	defer o.sending.Unlock()
	close(o.messages)
}
