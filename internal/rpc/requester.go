// Package rpc matches requests with their replies.
package rpc

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/publish"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

// linger is how long a client goes on receiving replies that it has no use for, to
// spare its next request the wait for a new subscription.
const linger = time.Minute

// Requester has a client's subscriptions to replies.
type Requester struct {
	Publisher *publish.Publisher
	Subscribe consume.SubscribeFunc

	mu      sync.Mutex
	byTopic map[string]*inbox // of the requests
}

// inbox matches the replies of one topic with this client's requests.
type inbox struct {
	topic   string
	label   string        // to which replies are addressed
	opening chan struct{} // held to set sub, which then never changes
	sub     *consume.Subscription
	waiting sync.Map // of request IDs to chan driver.Message

	// These are guarded by the Requester's mutex.
	users int
	idle  *time.Timer
}

// Request publishes out, tells published how that went, and waits for the reply until
// the deadline of ctx, which must have one.
func (r *Requester) Request(ctx context.Context, out *driver.Outgoing, published func(error)) (driver.Message, error) {
	deadline, _ := ctx.Deadline()
	id, reply, in := stored.NewID(), make(chan driver.Message, 1), r.acquire(out.To.Topic)
	defer r.release(in)
	in.waiting.Store(id, reply)
	defer in.waiting.Delete(id)

	err := driverkit.Retry(ctx, 0, func(ctx context.Context) error { return r.open(ctx, in) })
	if err == nil {
		out.Headers = stored.With(out.Headers, map[string]string{stored.RequestID: id, stored.RequestDeadline: stored.FormatTime(deadline)})
		if in.sub.Addressable() {
			out.Headers[stored.RequestFrom] = in.label
		}
		err = r.Publisher.Publish(ctx, out)
	}
	if published(err); err != nil {
		return driver.Message{}, err
	}
	select {
	case m := <-reply:
		return m, nil
	case <-ctx.Done():
		err = ctx.Err()
	case <-in.sub.Done():
		err = driver.ErrClosed
	}
	return driver.Message{}, fmt.Errorf("mq: no reply from %s: %w", out.To.Topic, err)
}

func (r *Requester) acquire(topic string) *inbox {
	r.mu.Lock()
	defer r.mu.Unlock()
	in := r.byTopic[topic]
	if in == nil {
		if r.byTopic == nil {
			r.byTopic = map[string]*inbox{}
		}
		in = &inbox{topic: topic, label: stored.NewID()[:20], opening: make(chan struct{}, 1)}
		r.byTopic[topic] = in
	}
	in.users++
	wait.StopTimer(&in.idle)
	return in
}

func (r *Requester) release(in *inbox) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if in.users--; in.users > 0 {
		return
	}
	if in.sub == nil || wait.Closed(in.sub.Done()) {
		delete(r.byTopic, in.topic)
		return
	}
	var idle *time.Timer
	idle = time.AfterFunc(linger, func() {
		r.mu.Lock()
		unused := in.idle == idle
		if unused {
			delete(r.byTopic, in.topic)
		}
		r.mu.Unlock()
		if unused {
			ctx, cancel := wait.Bounded(context.Background())
			defer cancel()
			_ = in.sub.Shutdown(ctx) // a private queue goes with its connection anyway
		}
	})
	in.idle = idle
}

// open returns nil if a reply would reach the inbox now.
func (r *Requester) open(ctx context.Context, in *inbox) (err error) {
	select {
	case in.opening <- struct{}{}:
		defer func() { <-in.opening }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if in.sub == nil {
		cfg := consume.NewConfig(driver.Address{Topic: stored.Replies(in.topic).Topic, Group: in.label}, in.handle)
		cfg.Mode, cfg.Concurrency = driver.Private, consume.WithinWindow(r.Publisher.Caps, 64)
		in.sub, err = r.Subscribe(ctx, cfg)
	}
	if err == nil {
		switch in.sub.State() {
		case consume.Reconnecting:
			err = driver.ErrUnavailable
		case consume.Draining, consume.Closed:
			err = driver.ErrClosed
		default:
			return nil
		}
	}
	return fmt.Errorf("receive the replies of %s: %w", in.topic, err)
}

// handle drops a reply that is late, a duplicate or another client's.
func (in *inbox) handle(_ *consume.Attempt, m *driver.Message) consume.Outcome {
	waiter, _ := in.waiting.LoadAndDelete(m.Headers[stored.RequestID])
	if reply, expected := waiter.(chan driver.Message); expected {
		reply <- *m
	}
	return consume.Outcome{}
}
