package mq_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/mq/mq"
)

func TestMiddlewareOrder(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		named := func(name string) mq.Option {
			return mq.WithOptions(
				mq.WithPublishMiddleware(func(context.Context, string, *mq.Message) (func(error), error) {
					r.note("send " + name)
					return func(error) { r.note("sent " + name) }, nil
				}),
				mq.WithMiddleware(func(next mq.Handler) mq.Handler {
					return mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
						r.note("enter " + name)
						defer r.note("leave " + name)
						return next.HandleMessage(ctx, d)
					})
				}))
		}
		r.Client = r.open(named("a"), named("b"))
		r.send("m")
		r.same(r.after(0), "send a", "send b", "sent b", "sent a")
		r.started(r.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(func(context.Context, *mq.Delivery) error { return nil })))
		r.same(r.after(0), "enter a", "enter b", "leave b", "leave a")
	})
}

func TestPublishMiddlewareSeesEveryWayToSend(t *testing.T) {
	type send func(ctx context.Context, c *mq.Client, msg mq.Message) error
	for name, send := range map[string]send{
		"Publish": func(ctx context.Context, c *mq.Client, msg mq.Message) error {
			_, err := c.Publish(ctx, "jobs", msg)
			return err
		},
		"PublishAsync": func(ctx context.Context, c *mq.Client, msg mq.Message) error {
			return c.PublishAsync(ctx, "jobs", msg).Wait(ctx)
		},
		"PublishBatch": func(ctx context.Context, c *mq.Client, msg mq.Message) error {
			_, err := c.PublishBatch(ctx, "jobs", []mq.Message{msg})
			return err
		},
		"Request": func(ctx context.Context, c *mq.Client, msg mq.Message) error {
			_, err := c.Request(ctx, "jobs", msg)
			return err
		},
		"Send": func(ctx context.Context, c *mq.Client, msg mq.Message) error {
			producer, err := c.TxProducer(ctx, "senders", func(context.Context, *mq.Prepared) (mq.TxState, error) { return mq.TxUnknown, nil })
			if err == nil {
				_, err = producer.Send(ctx, "jobs", msg, func(context.Context, string) error { return nil })
			}
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				r.respond(func(_ context.Context, d *mq.Delivery) (mq.Message, error) {
					r.note(fmt.Sprint("got ", d.Headers["stamp"] == d.ID, " ", d.Headers["own"]))
					return mq.Message{}, nil
				})
				vetoed := errors.New("vetoed")
				client := r.open(mq.WithPublishMiddleware(
					func(_ context.Context, _ string, msg *mq.Message) (func(error), error) {
						msg.Headers["stamp"] = msg.ID
						return func(err error) { r.note(fmt.Sprint("done ", err)) }, nil
					},
					func(_ context.Context, _ string, msg *mq.Message) (func(error), error) {
						if msg.Tag == "veto" {
							return nil, vetoed
						}
						return nil, nil
					}))

				headers := map[string]string{"own": "kept"}
				r.ok(send(t.Context(), client, mq.Message{Headers: headers}))
				r.sameSet(r.after(time.Minute), "done <nil>", "got true kept")
				r.same([]string{fmt.Sprint(headers)}, "map[own:kept]")
				r.fails(send(t.Context(), client, mq.Message{Tag: "veto"}), vetoed)
				r.same(r.after(time.Minute), "done vetoed")
			})
		})
	}
}

func TestRespondedHookSeesWhatAnswersCameTo(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.Client = r.open(mq.WithHooks(mq.Hooks{}), mq.WithHooks(mq.Hooks{Responded: func(d *mq.Delivery, response mq.Response) {
			r.note(fmt.Sprint(d.Attempts, " ", response.Action, " ", response.Delay, " ", response.Err))
		}}))
		r.started(r.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(func(context.Context, *mq.Delivery) error {
			return errors.New("no")
		}), mq.WithMaxAttempts(2), retryEachSecond))
		r.send("m")
		r.same(r.after(time.Hour), "1 requeue 1s no", "2 reject 0s no")
	})
}

func TestReconnectedHook(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		broker := &stub{}
		client := broker.open(t, mq.WithOptionsFor(func(scheme string) mq.Option {
			return mq.WithHooks(mq.Hooks{Reconnected: func() { r.note(scheme) }})
		}))
		r.started(client.Subscribe(t.Context(), "jobs", "workers", mq.HandlerFunc(work)))
		r.same(r.after(time.Minute))
		broker.current().Fail(errors.New("cut"))
		r.same(r.after(time.Minute), "stub")
	})
}
