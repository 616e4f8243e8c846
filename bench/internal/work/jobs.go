package work

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/mq/mq/bench/internal/contender"
)

// settling lets members divide a topic among themselves before the timing starts.
const settling = 2 * time.Second

func (r *run) jobTime(number int64) time.Duration {
	if r.LongEvery > 0 && number%int64(r.LongEvery) == int64(r.LongEvery/2) {
		return 25 * r.JobTime
	}
	return r.JobTime
}

// idealTime has a free handler always take the next job at once.
func (r *run) idealTime() time.Duration {
	free := make([]time.Duration, (r.Members+r.Latecomers)*r.Handlers)
	for number := range int64(r.Count) {
		free[slices.Index(free, slices.Min(free))] += r.jobTime(number)
	}
	return slices.Max(free)
}

// jobs times one batch of slow jobs, from its publish to the end of the last.
func (r *run) jobs(ctx context.Context) (err error) {
	var last atomic.Int64
	var members []contender.Client
	defer func() {
		for _, c := range members {
			err = errors.Join(err, c.Close())
		}
	}()
	join := func(n int) error {
		cfg := r.Config
		cfg.Publishers = 0
		for range n {
			c, err := contender.Open(ctx, r.Kind, cfg)
			if err != nil {
				return err
			}
			members = append(members, c)
			if err := c.Subscribe(ctx, func(body []byte) bool {
				if number, _, ok := r.read(body); ok {
					time.Sleep(r.jobTime(number))
					last.Store(int64(r.now()))
					r.tick(number)
				}
				return true
			}); err != nil {
				return err
			}
		}
		return nil
	}
	if err := join(r.Members); err != nil {
		return err
	}
	return r.withLoader(ctx, 1, func(loader contender.Client) error {
		time.Sleep(settling)
		began := r.now()
		sender{run: r, client: loader, goroutines: 1, count: r.Count, batch: r.Count}.send(ctx)
		if err := errors.Join(join(r.Latecomers), r.await(ctx)); err != nil {
			return err
		}
		took := time.Duration(last.Load()) - began
		r.meter.sample = Sample{Rate: float64(r.Count) / took.Seconds(), Slowdown: took.Seconds() / r.idealTime().Seconds()}
		return nil
	})
}
