package work

import (
	"context"
	"time"

	"github.com/mq/mq/bench/internal/contender"
)

func (r *run) request(ctx context.Context) error {
	responding := r.Config
	responding.Clients = 0
	return with(ctx, r.Kind, responding, func(responder contender.Client) error {
		if err := responder.Subscribe(ctx, r.count); err != nil {
			return err
		}
		return r.withClient(ctx, func(c contender.Client) error {
			r.timeCalls(ctx, c)
			return r.await(ctx)
		})
	})
}

func (r *run) idle(ctx context.Context) error {
	r.Publishers = 0
	return r.withClient(ctx, func(c contender.Client) error {
		if err := c.Subscribe(ctx, r.count); err != nil {
			return err
		}
		time.Sleep(settling)
		r.meter.idle(r.Duration)
		// The subscriptions must still be alive.
		return r.withLoader(ctx, 1, func(loader contender.Client) error {
			sender{run: r, client: loader, goroutines: 1, count: len(r.Topics)}.send(ctx)
			return r.await(ctx)
		})
	})
}

// busyKey times the one job of another key, behind Count jobs of a busy one.
func (r *run) busyKey(ctx context.Context) error {
	return r.withClient(ctx, func(c contender.Client) error {
		started := make(chan time.Duration, 1)
		err := c.Subscribe(ctx, func(body []byte) bool {
			if number, _, _ := r.read(body); number < int64(r.Count) {
				time.Sleep(r.JobTime)
			} else if r.tick(number) > 0 {
				started <- r.now()
			}
			return true
		})
		if err != nil {
			return err
		}
		time.Sleep(settling)
		sender{run: r, client: c, goroutines: 1, count: r.Count, batch: r.Count}.send(ctx)
		other, began := contender.Message{Key: "other", Body: r.newBody()}, r.now()
		stamp(other.Body, r.issue(1), 0)
		if err := c.Publish(ctx, r.Topics[0], other); err != nil {
			return err
		}
		select {
		case at := <-started:
			r.latencies.add(at - began)
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}
