package mq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
)

// SubscribeOption configures a [Subscription].
type SubscribeOption func(*subscribeSettings) error

type subscribeSettings struct {
	concurrency int
	maxInFlight int // 0 until the defaults are filled in
	maxAttempts int
	retryDelay  func(attempts int) time.Duration
	timeout     time.Duration
	tags        []string
	mode        driver.Mode
	brake       backoff.Policy // zero without WithBackoff
	batch       batchSettings
	guest       bool

	// internal subscriptions are the library's own, and call no hooks.
	internal bool
	// verbatim ones hand over every message as it comes, due or not.
	verbatim bool
}

var defaultRetryDelay = backoff.Policy{First: time.Second, Max: 15 * time.Minute}

func newSubscribeSettings(opts []SubscribeOption) (subscribeSettings, error) {
	s := subscribeSettings{concurrency: 16, maxAttempts: 25, retryDelay: defaultRetryDelay.After}
	err := apply(&s, opts...)
	if slices.Equal(s.tags, []string{"*"}) {
		s.tags = nil
	}
	return s, err
}

// internalSettings are the defaults for one of the library's own subscriptions.
func internalSettings() subscribeSettings {
	s, _ := newSubscribeSettings(nil)
	s.internal = true
	return s
}

// WithConcurrency sets how many handlers run at once. The default is 16.
func WithConcurrency(n int) SubscribeOption {
	return func(s *subscribeSettings) error {
		s.concurrency = n
		return require(n > 0, "WithConcurrency needs 1 or more")
	}
}

// WithMaxInFlight bounds the messages that are taken from the broker and not yet
// answered, running or waiting. The default is four times the concurrency.
func WithMaxInFlight(n int) SubscribeOption {
	return func(s *subscribeSettings) error {
		s.maxInFlight = n
		return require(n > 0, "WithMaxInFlight needs 1 or more")
	}
}

// WithMaxAttempts sets after how many failures a message is dead-lettered. The
// default is 25, and 0 is unlimited.
func WithMaxAttempts(n int) SubscribeOption {
	return func(s *subscribeSettings) error {
		s.maxAttempts = n
		return require(n >= 0, "WithMaxAttempts needs 0 (unlimited) or more")
	}
}

// WithRetryDelay sets the wait after a message has failed so many attempts. The
// default is 1 s, doubling to 15 minutes, with jitter.
func WithRetryDelay(delay func(attempts int) time.Duration) SubscribeOption {
	return func(s *subscribeSettings) error {
		s.retryDelay = delay
		return require(delay != nil, "WithRetryDelay needs a function")
	}
}

// WithHandlerTimeout gives each attempt a deadline. Past it the handler's context
// ends and the attempt has failed, whatever the handler returns. The default is 0,
// for none. One over [Capabilities.MaxHandlerTime] is [ErrUnsupported].
func WithHandlerTimeout(d time.Duration) SubscribeOption {
	return func(s *subscribeSettings) error {
		s.timeout = d
		return require(d >= 0, "WithHandlerTimeout needs 0 (none) or more")
	}
}

// WithTags handles only the messages that have one of the tags, and finishes the
// rest unseen. That settles them for the whole group, so its members must agree.
//
// A list such as "paid || refunded" or "paid,refunded" also stands for its parts, and
// "*" alone for every tag. There are no other patterns: "order.*" is [ErrInvalid].
func WithTags(tags ...string) SubscribeOption {
	return func(s *subscribeSettings) error {
		for _, tag := range tags {
			parts := []string{tag}
			if strings.ContainsAny(tag, "|,") {
				parts = strings.FieldsFunc(tag, func(c rune) bool { return c == '|' || c == ',' })
				for i, part := range parts {
					parts[i] = strings.TrimSpace(part)
				}
				s.tags = append(s.tags, tag)
			}
			for _, part := range parts {
				pattern := len(part) > 1 && (strings.Contains(part, "*") || strings.HasSuffix(part, ".#"))
				if err := cmp.Or(checkField("tag", part), require(!pattern, "WithTags takes no pattern such as "+strconv.Quote(part)+"; name each tag")); err != nil {
					return err
				}
			}
			s.tags = append(s.tags, parts...)
		}
		return require(len(tags) > 0, "WithTags needs a tag")
	}
}

// WithOrdering handles the messages of each Key one at a time, in the order they
// were published, while different keys run in parallel. A failed message is retried
// in place: it holds up its key, and others once the in-flight limit fills. Order
// does not cover delayed or transactional messages, or those with no key.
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
	return func(s *subscribeSettings) error {
		s.guest = true
		return nil
	}
}

func withMode(mode driver.Mode) SubscribeOption {
	return func(s *subscribeSettings) error {
		earlier := s.mode
		s.mode = mode
		return require(earlier == driver.Shared || earlier == mode, "WithOrdering and WithBroadcast exclude each other")
	}
}

// WithBackoff slows the whole subscription while its handler keeps failing. After
// a failure it starts nothing for multiplier, doubling with each further failure
// up to maximum, and then tries one message at a time. Each success undoes one
// failure, until full speed returns.
func WithBackoff(multiplier, maximum time.Duration) SubscribeOption {
	return func(s *subscribeSettings) error {
		s.brake = backoff.Policy{First: multiplier, Max: maximum}
		return require(0 < multiplier && multiplier <= maximum, "WithBackoff needs a positive multiplier, and a maximum no smaller")
	}
}

// Subscribe joins a group of a topic, creating both if need be, and hands its
// messages to h. The group gets every message published after its first Subscribe
// has returned, also while it has no member. ctx bounds this call alone.
func (c *Client) Subscribe(ctx context.Context, topic, group string, h Handler, opts ...SubscribeOption) (Subscription, error) {
	queue, settings, err := resolveSubscription(topic, group, opts)
	if err := cmp.Or(err, settings.refuseBatches()); err != nil {
		return nil, err
	}
	if f, isFunc := h.(HandlerFunc); h == nil || isFunc && f == nil {
		return nil, fmt.Errorf("%w: Subscribe needs a handler", ErrInvalid)
	}
	return c.subscribeUser(ctx, queue, group, c.settings.wrap(h), settings)
}

// subscribeUser starts a subscription that runs a user's code.
func (c *Client) subscribeUser(ctx context.Context, queue driver.Address, group string, h Handler, settings subscribeSettings) (Subscription, error) {
	s, err := c.subscribeAt(ctx, handlerStage, queue, group, h, settings)
	if err != nil {
		return nil, fmt.Errorf("subscribe to %s as %s: %w", queue.Topic, group, err)
	}
	return s, nil
}

func resolveSubscription(topic, group string, opts []SubscribeOption) (driver.Address, subscribeSettings, error) {
	queue, nameErr := queueOf(topic, group)
	s, optionErr := newSubscribeSettings(opts)
	return queue, s, cmp.Or(nameErr, optionErr, require(!isDeadLetterTopic(topic) || s.mode == driver.Shared && s.tags == nil,
		"a dead-letter topic has one queue for all its readers, so it takes no ordering, broadcast or tags"))
}

// subscribeAt starts a subscription that the client's Shutdown stops at a stage.
func (c *Client) subscribeAt(ctx context.Context, at stage, queue driver.Address, group string, h Handler, settings subscribeSettings) (*subscription, error) {
	if !c.admits(at) {
		return nil, ErrClosed
	}
	s, err := c.subscribe(ctx, queue, group, h, settings)
	if errors.Is(err, ErrInvalid) && settings.guest && settings.mode == driver.Shared && c.caps.Ordering {
		settings.mode = driver.Ordered // the group's own
		s, err = c.subscribe(ctx, queue, group, h, settings)
	}
	if err != nil {
		return nil, err
	}
	return s, c.enlist(ctx, at, s)
}

// fit fills in the defaults that depend on the broker, and refuses what it cannot do.
func (s *subscribeSettings) fit(caps driver.Capabilities) error {
	wanted := cmp.Or(s.maxInFlight, s.concurrency)
	longest := termsOf(caps, 0).maxHandlerTime()
	switch {
	case s.mode == driver.Ordered && !caps.Ordering:
		return fmt.Errorf("%w: %s cannot keep messages in order", ErrUnsupported, caps.Broker)
	case caps.MaxWindow > 0 && wanted > caps.MaxWindow:
		return fmt.Errorf("%w: %d messages in flight; this %s broker allows %d", ErrUnsupported, wanted, caps.Broker, caps.MaxWindow)
	case longest > 0 && s.timeout > longest:
		return fmt.Errorf("%w: a handler timeout of %v; this %s broker can hold %v", ErrUnsupported, s.timeout, caps.Broker, longest)
	}
	s.maxInFlight = cmp.Or(s.maxInFlight, withinWindow(caps, 4*min(s.concurrency, 1<<24)))
	return nil
}

func withinWindow(caps driver.Capabilities, n int) int {
	return min(n, cmp.Or(caps.MaxWindow, n))
}

// intake is what the driver is asked for.
func (s *subscribeSettings) intake(queue driver.Address) driver.Intake {
	intake := driver.Intake{Address: queue, Mode: s.mode, Guest: s.guest, Window: max(s.maxInFlight, 1), Tags: s.tags}
	if s.mode != driver.Private {
		intake.DeadLetters = deadLettersOf(queue)
	}
	return intake
}
