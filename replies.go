package mq

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
)

// replyLinger is how long a client goes on receiving replies that it has no use
// for, to spare its next request the wait for a new subscription.
const replyLinger = time.Minute

// repliesOf is where all the replies of a topic go. A topic for each client would
// be left behind by every process that dies.
func repliesOf(topic string) driver.Address {
	return driver.Address{Topic: driver.Derive("reply", topic), Group: "requesters"}
}

// replyInboxes are a client's subscriptions to replies, by the topic of the requests.
type replyInboxes struct {
	mu      sync.Mutex
	byTopic map[string]*replyInbox
}

// replyInbox matches the replies of one topic with this client's requests.
type replyInbox struct {
	topic   string
	opening chan struct{} // held to set sub, which then never changes
	sub     *subscription
	waiting sync.Map // of request IDs to chan replyResult

	// These are guarded by the mutex of replyInboxes.
	users int
	idle  *time.Timer
}

type replyResult struct {
	reply Message
	err   error
}

// acquire returns a topic's inbox, which is open until it is released. patient
// waits out an outage, as a publish does.
func (r *replyInboxes) acquire(ctx context.Context, c *Client, topic string, patient bool) (_ *replyInbox, err error) {
	r.mu.Lock()
	in := r.byTopic[topic]
	if in == nil {
		if r.byTopic == nil {
			r.byTopic = map[string]*replyInbox{}
		}
		in = &replyInbox{topic: topic, opening: make(chan struct{}, 1)}
		r.byTopic[topic] = in
	}
	in.users++
	stopTimer(&in.idle)
	r.mu.Unlock()

	if patient {
		err = in.awaitOpen(ctx, c)
	} else {
		err = in.open(ctx, c)
	}
	if err != nil {
		r.release(in)
		return nil, fmt.Errorf("receive the replies of %s: %w", topic, err)
	}
	return in, nil
}

func (r *replyInboxes) release(in *replyInbox) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if in.users--; in.users > 0 {
		return
	}
	if in.sub == nil || isClosed(in.sub.done) {
		delete(r.byTopic, in.topic)
		return
	}
	var idle *time.Timer
	idle = time.AfterFunc(replyLinger, func() {
		r.mu.Lock()
		unused := in.idle == idle
		if unused {
			delete(r.byTopic, in.topic)
		}
		r.mu.Unlock()
		if unused {
			ctx, cancel := bounded(context.Background())
			defer cancel()
			_ = in.sub.Shutdown(ctx) // a private queue goes with its connection anyway
		}
	})
	in.idle = idle
}

func (in *replyInbox) open(ctx context.Context, c *Client) (err error) {
	select {
	case in.opening <- struct{}{}:
		defer func() { <-in.opening }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if in.sub == nil {
		queue, settings := repliesOf(in.topic), internalSettings()
		settings.mode, settings.concurrency, settings.maxInFlight = driver.Private, 1, withinWindow(c.caps, 256)
		in.sub, err = c.subscribeAt(ctx, serviceStage, queue, queue.Group, in, settings)
	}
	return err
}

// awaitOpen returns once a reply would reach the inbox.
func (in *replyInbox) awaitOpen(ctx context.Context, c *Client) error {
	for try := 1; ; try++ {
		err := in.open(ctx, c)
		if err == nil {
			switch in.sub.State() {
			case StateReconnecting:
				err = ErrUnavailable
			case StateDraining, StateClosed:
				err = ErrClosed
			}
		}
		if !transient(err) {
			return err
		}
		if ended := backoff.Sleep(ctx, backoff.Reconnect.After(try)); ended != nil {
			return fmt.Errorf("%w: %w", ended, err)
		}
	}
}

func (in *replyInbox) expect(id string) <-chan replyResult {
	answer := make(chan replyResult, 1)
	in.waiting.Store(id, answer)
	return answer
}

func (in *replyInbox) forget(id string) { in.waiting.Delete(id) }

// HandleMessage drops a reply that is late, a duplicate or another client's.
func (in *replyInbox) HandleMessage(_ context.Context, d *Delivery) error {
	stored, _ := d.stored()
	waiter, _ := in.waiting.LoadAndDelete(stored.Headers[headerRequestID])
	answer, expected := waiter.(chan replyResult)
	if !expected {
		return nil
	}
	if text, failed := stored.Headers[headerReplyError]; failed {
		answer <- replyResult{err: &ResponderError{Text: text}}
	} else {
		answer <- replyResult{reply: d.Message}
	}
	return nil
}
