package mq_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mem"
)

// plainClient is mem as if a plain client had sent each new message, and asked for a reply.
type plainClient struct {
	driver.Conn
	rig *rig
}

type priority int

func (priority) Size() int { return 1 }

func (*plainClient) Keys() []string { return nil }

func (p *plainClient) Open(ctx context.Context, cfg driver.Config) (_ driver.Conn, err error) {
	p.Conn, err = mem.Driver.Open(ctx, cfg)
	return p, err
}

func (p *plainClient) Publish(ctx context.Context, batch []*driver.Outgoing) {
	for _, out := range batch {
		if out.To.Group == "" {
			out.Native = priority(9)
		} else if out.Native != priority(9) {
			p.rig.note("lost on the way to " + out.To.Topic)
		}
	}
	p.Conn.Publish(ctx, batch)
}

func (*plainClient) WantsReply(request *driver.Message) bool { return request.ID != "event" }

func (p *plainClient) Reply(_ context.Context, request, reply *driver.Message) error {
	p.rig.note(request.ID + ": " + string(reply.Body) + reply.Headers["mq-reply-error"])
	return nil
}

func (r *rig) openPlain() *mq.Client {
	client, err := mq.OpenDriver(r.t.Context(), &plainClient{rig: r}, r.url, mq.WithLogger(quiet))
	r.ok(err)
	r.t.Cleanup(func() { r.ok(client.Close()) })
	return client
}

func TestCopiesKeepWhatIsNative(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.Client = r.openPlain()
		r.started(r.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
			r.note("ran")
			return errors.New("no")
		}), mq.WithMaxAttempts(2), retryEachSecond))
		r.send("a")
		r.same(r.after(time.Minute), "ran", "ran")
		_, err := r.Redrive(t.Context(), "jobs", "workers", mq.RedriveEdit(func(*mq.Message) error { return nil }))
		r.ok(err)
		r.same(r.after(time.Minute), "ran", "ran")
	})
}

func TestRespondAnswersAPlainClient(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.Client = r.openPlain()
		r.respond(func(_ context.Context, d *mq.Delivery) (mq.Message, error) {
			switch {
			case d.ID == "bad":
				return mq.Message{}, errors.New("no")
			case d.ID == "slow" && d.Attempts == 1:
				return mq.Message{}, mq.RetryAfter(time.Hour, errors.New("later"))
			}
			return mq.Message{Body: []byte("yes")}, nil
		})
		r.send("good", "bad", "slow", "event")
		r.sameSet(r.after(2*time.Hour), "good: yes", "bad: no", "slow: yes")
	})
}
