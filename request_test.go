package mq_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/mem"
)

func (r *rig) respond(f mq.Responder, opts ...mq.SubscribeOption) mq.Subscription {
	r.t.Helper()
	return r.started(r.Respond(r.t.Context(), "jobs", "workers", f, opts...))
}

// ask returns the reply's body, or the error's text.
func (r *rig) ask(client *mq.Client, body string, patience time.Duration) string {
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	reply, err := client.Request(ctx, "jobs", mq.Message{ID: "same", Body: []byte(body)})
	if err != nil {
		return err.Error()
	}
	return string(reply.Body)
}

func echoRequest(_ context.Context, d *mq.Delivery) (mq.Message, error) { return d.Message, nil }

const noReplyInTime = "mq: no reply from jobs: context deadline exceeded"

func TestRequestsGetTheirOwnReplies(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.respond(echoRequest)
		clients := []*mq.Client{r.Client, r.open(), r.open()}
		var wg sync.WaitGroup
		for i := range 300 {
			wg.Go(func() {
				if got := r.ask(clients[i%3], fmt.Sprint(i), time.Second); got != fmt.Sprint(i) {
					t.Errorf("request %d got %q", i, got)
				}
			})
		}
		wg.Wait()

		reply, err := r.Request(t.Context(), "jobs", mq.Message{ID: "i", Key: "k", Tag: "t", Headers: map[string]string{"h": "v"}})
		r.ok(err)
		r.same([]string{reply.ID, reply.Key, reply.Tag, fmt.Sprint(reply.Headers)}, "i", "k", "t", "map[h:v]")
	})
}

func TestResponderOutcomes(t *testing.T) {
	const failed = "mq: the responder failed: "
	no := errors.New("no")
	for name, c := range map[string]struct {
		first       func(d *mq.Delivery) (mq.Message, error) // later attempts reply "again"
		maxAttempts int
		want        string
		dead        []string
	}{
		"error":     {first: replyError(no), want: failed + "no"},
		"empty":     {first: replyError(errors.New("")), want: failed},
		"long":      {first: replyError(errors.New(strings.Repeat("é", 9000))), want: failed + strings.Repeat("é", 512)},
		"permanent": {first: replyError(mq.Permanent(no)), want: failed + "no", dead: []string{"same: no"}},
		"retry":     {first: replyError(mq.RetryAfter(time.Second, no)), want: "again"},
		"too late":  {first: replyError(mq.RetryAfter(time.Hour, no)), want: failed + "no"},
		"last try":  {first: replyError(mq.RetryAfter(time.Second, no)), maxAttempts: 1, want: failed + "no"},
		"snooze":    {first: replyError(mq.Snooze(time.Second)), want: "again"},
		"panic":     {first: func(*mq.Delivery) (mq.Message, error) { panic("boom") }, want: failed + "panic: boom"},
		"finished":  {first: func(d *mq.Delivery) (mq.Message, error) { return d.Message, d.Finish() }, want: "?"},
		"requeued":  {first: func(d *mq.Delivery) (mq.Message, error) { return d.Message, d.Requeue(mq.DefaultDelay) }, want: "again"},
		"rejected":  {first: func(d *mq.Delivery) (mq.Message, error) { return d.Message, d.Reject(no) }, want: failed + "no", dead: []string{"same: no"}},
		"bad reply": {
			first: func(*mq.Delivery) (mq.Message, error) { return mq.Message{Delay: time.Second}, nil },
			want:  failed + "its reply was refused: " + mq.ErrInvalid.Error() + ": a reply cannot be delayed",
		},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(_ *testing.T, r *rig) {
				var tried atomic.Bool
				r.respond(func(_ context.Context, d *mq.Delivery) (mq.Message, error) {
					if !tried.Swap(true) {
						return c.first(d)
					}
					if c.want != "again" {
						r.note("tried again")
					}
					return mq.Message{Body: []byte("again")}, nil
				}, mq.WithMaxAttempts(c.maxAttempts))
				r.same([]string{r.ask(r.open(), "?", time.Minute)}, c.want)
				r.same(r.after(2 * time.Hour))
				r.same(r.dead(), c.dead...)
			})
		})
	}
}

func replyError(err error) func(*mq.Delivery) (mq.Message, error) {
	return func(*mq.Delivery) (mq.Message, error) { return mq.Message{}, err }
}

func TestExpiredRequestIsNotWorkedOn(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.same([]string{r.ask(r.Client, "expired", time.Second)}, noReplyInTime)
		r.respond(func(ctx context.Context, d *mq.Delivery) (mq.Message, error) {
			start := time.Now()
			<-ctx.Done()
			r.note(fmt.Sprint(string(d.Body), " ", time.Since(start)))
			return mq.Message{}, ctx.Err()
		})
		r.same([]string{r.ask(r.Client, "slow", 3*time.Second)}, noReplyInTime)
		r.same(r.after(time.Hour), "slow 3s")
		r.same(r.dead())
	})
}

func TestRepliesThatNobodyAwaitsAreNotKept(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.respond(func(context.Context, *mq.Delivery) (mq.Message, error) {
			time.Sleep(2 * time.Second)
			r.note("replied")
			return mq.Message{}, nil
		})
		requester := r.open()
		time.AfterFunc(time.Second, func() { _ = requester.Close() })
		_, err := requester.Request(t.Context(), "jobs", mq.Message{})
		r.fails(err, mq.ErrClosed)
		r.same(r.after(5*time.Second), "replied")
		_, err = requester.Request(t.Context(), "jobs", mq.Message{})
		r.fails(err, mq.ErrClosed)
		r.same([]string{r.keptReplies(0)}, "0")
	})
}

// keptReplies publishes some replies, and counts what the reply topic has kept for
// want of a receiver.
func (r *rig) keptReplies(publish int) string {
	ctx, group := r.t.Context(), driver.Address{Topic: driver.Derive("reply", "jobs"), Group: "probe"}
	conn, err := mem.Driver.Open(ctx, driver.Config{Hosts: []string{strings.TrimPrefix(r.url, "mem://")}})
	r.ok(err)
	defer func() { r.ok(conn.Close()) }()
	for range publish {
		conn.Publish(ctx, []*driver.Outgoing{{To: driver.Address{Topic: group.Topic}}})
	}
	r.ok(conn.Declare(ctx, group))
	stats, err := conn.(driver.Inspector).Stats(ctx, group)
	r.ok(err)
	return fmt.Sprint(stats.Ready)
}

func TestIdleClientsStopReceivingReplies(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		sub, requester := r.respond(echoRequest), r.open()
		for _, idle := range []time.Duration{0, time.Minute, time.Hour} {
			r.after(idle)
			r.same([]string{r.ask(requester, "hello", time.Second)}, "hello")
		}
		r.ok(sub.Shutdown(t.Context()))
		r.after(2 * time.Minute)
		r.same([]string{r.keptReplies(1)}, "1")
	})
}

func TestDrainingHandlerCanRequest(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.respond(echoRequest)
		client := r.open()
		r.started(client.Subscribe(t.Context(), "other", "workers", mq.HandlerFunc(func(ctx context.Context, _ *mq.Delivery) error {
			<-mq.Draining(ctx)
			r.note(r.ask(client, "last words", time.Second))
			return nil
		})))
		_, err := client.Publish(t.Context(), "other", mq.Message{})
		r.ok(err)
		r.same(r.after(0))
		r.ok(client.Close())
		r.same(r.after(0), "last words")
	})
}

func TestRespondMiddlewareAndPlainMessages(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.Client = r.open(mq.WithMiddleware(func(next mq.Handler) mq.Handler {
			return mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
				if string(d.Body) != "password" {
					return errors.New("who is there?")
				}
				return next.HandleMessage(ctx, d)
			})
		}))
		r.respond(echoRequest, mq.WithMaxAttempts(2))
		r.same([]string{r.ask(r.Client, "password", time.Second)}, "password")
		_, err := r.Request(t.Context(), "jobs", mq.Message{})
		if failure, ok := errors.AsType[*mq.ResponderError](err); !ok || failure.Text != "who is there?" {
			t.Errorf("got %v", err)
		}
		r.send("plain")
		r.after(time.Hour)
		r.same(r.dead(), "plain: who is there?")
	})
}

func TestRequestRefusals(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		_, err := r.Request(t.Context(), "no spaces", mq.Message{})
		r.fails(err, mq.ErrInvalid)
		_, err = r.Request(t.Context(), "jobs", mq.Message{Delay: time.Hour})
		r.fails(err, mq.ErrInvalid)
		_, err = r.Respond(t.Context(), "jobs", "workers", nil)
		r.fails(err, mq.ErrInvalid)
		_, err = r.Respond(t.Context(), mq.DeadLetterTopic("jobs", "workers"), "workers", echoRequest)
		r.fails(err, mq.ErrInvalid)
	})
}

// usagePlanner is a broker whose plan is the usage that it was given.
type usagePlanner struct{ *stub }

func (p usagePlanner) Open(context.Context, driver.Config) (driver.Conn, error) { return p, nil }
func (p usagePlanner) Provision(context.Context, driver.Usage) error            { return nil }

func (p usagePlanner) Plan(_ context.Context, usage driver.Usage) (plan []driver.Resource, _ error) {
	for _, to := range usage.Publishes {
		plan = append(plan, driver.Resource{Kind: "publish", Name: to.Topic})
	}
	for _, intake := range usage.Receives {
		plan = append(plan, driver.Resource{Kind: map[bool]string{true: "listen", false: "join"}[intake.Mode == driver.Private], Name: intake.Topic})
	}
	return plan, nil
}

func TestNeedsOfRequestAndRespond(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		client, err := mq.OpenDriver(t.Context(), usagePlanner{&stub{}}, "stub://")
		r.ok(err)
		defer func() { r.ok(client.Close()) }()
		plan := func(needs mq.Needs) (lines []string) {
			resources, err := client.Plan(t.Context(), needs)
			r.ok(err)
			for _, resource := range resources {
				lines = append(lines, resource.Kind+" "+resource.Name)
			}
			return lines
		}
		r.sameSet(plan(mq.Needs{Request: []string{"jobs"}}), "publish jobs", "listen jobs__mq_reply")
		r.sameSet(plan(mq.Needs{Respond: []mq.SubscriptionNeeds{{Topic: "jobs", Group: "g"}}}),
			"join jobs", "publish jobs.g__mq_dead", "join jobs.g__mq_dead", "publish jobs__mq_reply", "listen jobs__mq_reply")
	})
}

func TestExpiredRequestsUseNoneOfALimiter(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		for range 20 {
			r.ask(r.Client, "expired", time.Second)
		}
		limiter := everyTick{time.NewTicker(time.Second)}
		defer limiter.Stop()
		r.respond(echoRequest, mq.WithLimiter(limiter))
		r.same([]string{r.ask(r.Client, "fresh", 3*time.Second)}, "fresh")
	})
}
