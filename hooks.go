package mq

import (
	"context"
	"slices"
)

// Middleware wraps a handler.
type Middleware func(next Handler) Handler

// PublishMiddleware sees each message of Publish, PublishAsync, PublishBatch,
// Request and Prepare before it is checked. msg is a copy that has its ID and a
// header map of its own; the middleware may change it, but must replace Body rather
// than write to it. An error stops the publish. done, if not nil, is called with
// the result.
type PublishMiddleware func(ctx context.Context, topic string, msg *Message) (done func(error), err error)

// Hooks observe a client. Each may be nil, is called concurrently, and must be quick.
type Hooks struct {
	// Responded is called once for each delivery that was answered, with what
	// the answer came to: the real delay, and [ActionReject] after the last
	// attempt. The handler may still be running, so it reads only d's Topic,
	// Group and Attempts.
	Responded func(d *Delivery, r Response)

	// Reconnected is called when a lost connection has been restored.
	Reconnected func()

	// Degraded is called with the cause when a subscription enters [StateDegraded],
	// and with nil when that is over, also by a reconnect or a shutdown.
	Degraded func(topic, group string, cause error)
}

// WithMiddleware wraps the handler of every subscription, the first outermost.
func WithMiddleware(middleware ...Middleware) Option {
	return func(s *settings) error {
		s.middleware = append(s.middleware, middleware...)
		return require(!slices.ContainsFunc(middleware, func(m Middleware) bool { return m == nil }), "WithMiddleware was given nil")
	}
}

// WithPublishMiddleware passes every message through middleware, in order.
func WithPublishMiddleware(middleware ...PublishMiddleware) Option {
	return func(s *settings) error {
		s.publishMiddleware = append(s.publishMiddleware, middleware...)
		return require(!slices.ContainsFunc(middleware, func(m PublishMiddleware) bool { return m == nil }), "WithPublishMiddleware was given nil")
	}
}

// WithHooks adds hooks to those already set.
func WithHooks(hooks Hooks) Option {
	return func(s *settings) error {
		s.hooks = append(s.hooks, hooks)
		return nil
	}
}

type hookList []Hooks

func (hooks hookList) responded(d *Delivery, r Response) {
	for _, h := range hooks {
		if h.Responded != nil {
			h.Responded(d, r)
		}
	}
}

func (hooks hookList) reconnected() {
	for _, h := range hooks {
		if h.Reconnected != nil {
			h.Reconnected()
		}
	}
}

func (hooks hookList) degraded(topic, group string, cause error) {
	for _, h := range hooks {
		if h.Degraded != nil {
			h.Degraded(topic, group, cause)
		}
	}
}

func (s *settings) wrap(h Handler) Handler {
	for _, middleware := range slices.Backward(s.middleware) {
		h = middleware(h)
	}
	return h
}

// intercept runs the publish middleware. report is due even after an error.
func (s *settings) intercept(ctx context.Context, topic string, msg Message) (_ Message, report func(error), err error) {
	msg.Headers = with(msg.Headers, nil)

	var waiting []func(error)
	for _, middleware := range s.publishMiddleware {
		var done func(error)
		if done, err = middleware(ctx, topic, &msg); done != nil {
			waiting = append(waiting, done)
		}
		if err != nil {
			break
		}
	}
	if len(waiting) == 0 {
		return msg, nil, err
	}
	return msg, func(err error) {
		for _, done := range slices.Backward(waiting) {
			done(err)
		}
	}, err
}
