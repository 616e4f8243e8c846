package work

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mq/mq/bench/internal/contender"
	"github.com/mq/mq/internal/faultnet"
)

func (r *run) publish(ctx context.Context) error {
	return r.withClient(ctx, func(c contender.Client) error {
		r.timeCalls(ctx, c)
		return r.countStored(ctx) // while the client can still answer for a commit that was lost
	})
}

// timeCalls warms up every topic and client first.
func (r *run) timeCalls(ctx context.Context, c contender.Client) {
	s := sender{run: r, client: c, goroutines: r.Publishers, batch: r.Batch, count: max(len(r.Topics), r.Clients), duration: r.Duration / 10}
	s.send(ctx)
	s.count, s.duration, s.timed = max(1, r.Count), r.Duration, true
	r.meter.begin(&r.issued)
	s.send(ctx)
	r.meter.end(&r.issued, 0)
}

// countStored checks that all that was published can be consumed.
func (r *run) countStored(ctx context.Context) error {
	return r.withLoader(ctx, 0, func(c contender.Client) error { return r.receive(ctx, c, r.count) })
}

func (r *run) receive(ctx context.Context, c contender.Client, h contender.Handler) error {
	if err := c.Subscribe(ctx, h); err != nil {
		return err
	}
	return r.await(ctx)
}

func (r *run) consume(ctx context.Context) error {
	// Enough batches to reach every queue, and none too large for a broker.
	fill := sender{run: r, goroutines: 4, count: r.Count, batch: max(1, min(500, (1<<20)/r.Size, r.Count/len(r.Topics)/8))}
	if r.Ordered {
		// A key's next message must wait for the confirm of its last.
		fill.goroutines, fill.batch = 1, min(fill.batch, r.Keys)
	}
	err := r.withLoader(ctx, fill.goroutines, func(c contender.Client) error {
		fill.client = c
		fill.send(ctx)
		return nil
	})
	if err != nil {
		return err
	}
	if strings.HasPrefix(r.URL, "rocketmq:") {
		// It confirms a message before it puts it in its queue, and falls behind in that.
		time.Sleep(time.Duration(r.Count) * 5 * time.Microsecond)
	}
	r.Publishers = 0
	return r.withClient(ctx, func(c contender.Client) error {
		// Otherwise the first topics would be drained before the last were joined.
		var subscribing sync.WaitGroup
		subscribing.Add(1)
		ended := make(chan struct{})
		drain := r.drainer(ended)
		err := c.Subscribe(ctx, func(body []byte) bool {
			subscribing.Wait()
			return drain(body)
		})
		subscribing.Done()
		if err == nil {
			err = r.await(ctx)
		}
		if err == nil && r.fault() == nil {
			<-ended
		}
		return err
	})
}

// drainer returns the handler of a backlog. It leaves out the first and last
// tenths, in which a client starts and a broker's buffers wait to be flushed.
func (r *run) drainer(ended chan<- struct{}) contender.Handler {
	total := r.issued.Load()
	latest := make([]atomic.Int64, r.Keys)
	begun := make(chan struct{})
	var sleeping atomic.Bool
	return func(body []byte) bool {
		number, _, ok := r.read(body)
		if !ok {
			return true
		}
		if r.FailOnce && failed.add(number) {
			return false
		}
		if r.Ordered {
			if before := latest[number%int64(r.Keys)].Swap(number); before > number {
				r.fail(fmt.Errorf("message %d was handled after message %d of the same key", number, before))
			}
		}
		switch r.tick(number) {
		case total/10 + 1:
			r.meter.begin(&r.arrived)
			close(begun)
		case total - total/10:
			<-begun
			r.meter.end(&r.arrived, 0)
			close(ended)
		}
		if r.JobTime > 0 {
			time.Sleep(r.JobTime)
		}
		if r.Slow > 0 && sleeping.CompareAndSwap(false, true) {
			time.Sleep(r.Slow)
			sleeping.Store(false)
		}
		return true
	}
}

func (r *run) flow(ctx context.Context) error {
	if err := r.addPending(ctx); err != nil {
		return err
	}
	var window chan struct{}
	if r.Window > 0 {
		window = make(chan struct{}, r.Window)
	}
	// Enough to reach every topic, or every queue of one.
	warmUp := max(16, len(r.Topics))
	untimed := int64(warmUp)
	if r.Delay > 0 {
		untimed *= 2
	}
	return r.withClient(ctx, func(c contender.Client) error {
		var last atomic.Int64
		err := c.Subscribe(ctx, func(body []byte) bool {
			number, due, ok := r.read(body)
			if !ok {
				return true
			}
			if now := r.now(); number >= untimed {
				r.latencies.add(now - due)
				last.Store(int64(now))
				if now < due {
					r.early.Add(1)
				}
			}
			if r.tick(number) > untimed && window != nil {
				<-window
			}
			return true
		})
		if err != nil {
			return err
		}
		sender{run: r, client: c, goroutines: 1, count: warmUp}.send(ctx)
		if err := r.await(ctx); err != nil {
			return err
		}
		if r.Delay > 0 {
			// These make the broker's delay queues. Waiting for them would double the run.
			sender{run: r, client: c, goroutines: 1, count: warmUp, delay: r.Delay, jitter: r.Jitter}.send(ctx)
		}
		r.meter.begin(&r.arrived)
		sender{
			run: r, client: c, goroutines: r.Publishers, batch: r.Batch, count: r.Count,
			perSecond: r.PerSecond, delay: r.Delay, jitter: r.Jitter, window: window,
		}.send(ctx)
		err = r.await(ctx)
		r.meter.end(&r.arrived, r.Delay+r.now()-time.Duration(last.Load()))
		if r.PerSecond > 0 {
			r.meter.sample.Rate = 0
		}
		return err
	})
}

// addPending publishes messages that have no number, so that one is a fault if it arrives.
func (r *run) addPending(ctx context.Context) error {
	if r.Pending == 0 {
		return nil
	}
	m := contender.Message{Body: r.newBody(), Delay: time.Hour}
	stamp(m.Body, maxMessages-1, 0)
	batch := slices.Repeat([]contender.Message{m}, 2000)
	return r.withLoader(ctx, 1, func(c contender.Client) (err error) {
		for left := r.Pending; left > 0 && err == nil; left -= len(batch) {
			err = c.(contender.Batcher).PublishBatch(ctx, r.Topics[0], batch[:min(left, len(batch))])
		}
		return err
	})
}

func (r *run) start(ctx context.Context) error {
	r.Publishers = 0
	return r.withLoader(ctx, 1, func(loader contender.Client) (err error) {
		r.meter.begin(&r.arrived)
		for i := 0; i < r.Count && err == nil; i++ {
			sender{run: r, client: loader, goroutines: 1, count: 1}.send(ctx)
			began := r.now()
			err = r.withClient(ctx, func(c contender.Client) error {
				return r.receive(ctx, c, func(body []byte) bool {
					if number, _, ok := r.read(body); ok && r.tick(number) > 0 {
						r.latencies.add(r.now() - began)
					}
					return true
				})
			})
		}
		r.meter.end(&r.arrived, 0)
		r.meter.sample.Rate = 0
		return err
	})
}

// outage publishes as fast as the client admits, never waiting for a confirm.
func (r *run) outage(ctx context.Context) error {
	network := faultnet.New(new(net.Dialer).DialContext)
	r.Dial = network.Dial
	err := r.withClient(ctx, func(c contender.Client) error {
		sender{run: r, client: c, goroutines: 1, count: 1}.send(ctx)
		r.meter.begin(&r.issued)
		network.Inject(faultnet.Refuse)
		var over atomic.Bool
		var wg sync.WaitGroup
		for range r.Publishers {
			wg.Go(func() {
				for body := r.newBody(); !over.Load(); {
					stamp(body, r.issue(1), 0)
					c.(contender.Pipeliner).PublishAsync(ctx, r.Topics[0], contender.Message{Body: body}, r.fail)
				}
			})
		}
		time.Sleep(r.Duration)
		over.Store(true)
		network.Heal()
		wg.Wait()
		r.meter.end(&r.issued, 0)
		r.meter.sample = Sample{Resident: r.meter.sample.Resident}
		return nil
	})
	if err != nil {
		return err
	}
	return r.countStored(ctx)
}
