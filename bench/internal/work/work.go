// Package work takes one measurement of one contender, and checks that every
// message arrived. A run needs a process to itself, and Linux.
package work

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/mq/mq/bench/internal/contender"
)

// Shape says which part of a message's way is timed.
type Shape string

// The shapes of work.
const (
	// Publish times publishing for a Duration, with no consumer. Latency is a call's.
	Publish Shape = "publish"
	// Consume times the middle four fifths of a backlog of Count.
	Consume Shape = "consume"
	// Flow times Count messages from publish to handler, less their delay.
	Flow Shape = "flow"
	// Start times a new client up to its first message, Count times.
	Start Shape = "start"
	// Jobs times one batch of Count slow jobs over several members.
	Jobs Shape = "jobs"
	// BusyKey times how long one job waits behind Count of another key.
	BusyKey Shape = "busy-key"
	// Request times requests for a Duration, with one responder. Latency is a call's.
	Request Shape = "request"
	// Idle watches subscriptions that get nothing for a Duration.
	Idle Shape = "idle"
	// Outage publishes for a Duration to a broker that cannot be reached.
	Outage Shape = "outage"
)

// Spec describes a run.
type Spec struct {
	contender.Config
	Kind  contender.Kind
	Shape Shape

	Duration time.Duration
	Count    int

	Size       int // of a body, at least 16 bytes
	TopicCount int
	Keys       int // how many there are; 0 for none
	Batch      int // messages in a call; 0 publishes singly
	Async      bool
	PerSecond  int // 0 is as fast as possible
	Window     int // bounds what is published and not yet handled

	Delay   time.Duration
	Jitter  time.Duration // up to this much is added to each delay
	Pending int           // long delays that wait in the broker meanwhile

	FailOnce bool          // every message's first attempt fails
	Slow     time.Duration // at any moment, one handler is taking this long

	Members, Latecomers int // who join before the jobs are published, and after
	JobTime             time.Duration
	LongEvery           int // one job in so many takes 25 times as long

	CPUProfile string // a file for the timed part's profile
}

// Sample is what a run found. Zero means not measured.
type Sample struct {
	Rate     float64 `json:"rate,omitempty"`      // messages a second
	P50      float64 `json:"p50,omitempty"`       // milliseconds
	P99      float64 `json:"p99,omitempty"`       // milliseconds
	CPU      float64 `json:"cpu,omitempty"`       // the client's microseconds a message
	OtherCPU float64 `json:"other_cpu,omitempty"` // the rest of the machine's, chiefly the broker's
	Allocs   float64 `json:"allocs,omitempty"`    // a message
	Slowdown float64 `json:"slowdown,omitempty"`  // the time taken, over the ideal
	Resident float64 `json:"resident,omitempty"`  // the process's peak, in MiB
	Load     float64 `json:"load,omitempty"`      // the client's percentage of a core

	Duplicates int64 `json:"duplicates,omitempty"`
	Early      int64 `json:"early,omitempty"` // handled before they were due
}

type run struct {
	Spec
	*ledger
	meter     meter
	latencies latencies
}

// Run takes the measurement, and deletes what it made on the broker.
func Run(ctx context.Context, spec Spec) (Sample, error) {
	spec.Name = "b" + rand.Text()[:8]
	for i := range max(1, spec.TopicCount) {
		spec.Topics = append(spec.Topics, spec.Name+"-"+strconv.Itoa(i))
	}
	spec.Quiet = spec.FailOnce || spec.DeadLetter || spec.Shape == Outage
	r := &run{Spec: spec, ledger: newLedger(spec), meter: meter{profile: spec.CPUProfile}}
	shapes := map[Shape]func(context.Context) error{
		Publish: r.publish, Consume: r.consume, Flow: r.flow, Start: r.start, Outage: r.outage, Jobs: r.jobs,
		BusyKey: r.busyKey, Request: r.request, Idle: r.idle,
	}
	err := r.withLoader(ctx, 0, func(c contender.Client) error { return c.Declare(ctx) })
	if err == nil {
		err = shapes[spec.Shape](ctx)
	}
	if swept := contender.Sweep(context.WithoutCancel(ctx), spec.Config); swept != nil {
		err = errors.Join(err, fmt.Errorf("clean up: %w", swept))
	}
	s := r.meter.sample
	if spec.Kind == contender.CLI {
		s = Sample{Rate: s.Rate} // the work was another process's
	}
	s.P50, s.P99 = r.latencies.percentiles()
	s.Duplicates, s.Early = r.duplicates.Load(), r.early.Load()
	return s, errors.Join(err, r.meter.err, r.fault())
}

// withClient lends f the contender that is being measured.
func (r *run) withClient(ctx context.Context, f func(contender.Client) error) error {
	return with(ctx, r.Kind, r.Config, f)
}

// withLoader lends f a client for untimed work.
func (r *run) withLoader(ctx context.Context, publishers int, f func(contender.Client) error) error {
	return with(ctx, r.Kind.Loader(), contender.Config{
		Endpoint: r.Endpoint, Name: r.Name, Topics: r.Topics, Broadcast: r.Broadcast,
		Publishers: publishers, Handlers: 4, InFlight: 2048,
	}, f)
}

func with(ctx context.Context, kind contender.Kind, cfg contender.Config, f func(contender.Client) error) error {
	c, err := contender.Open(ctx, kind, cfg)
	if err != nil {
		return fmt.Errorf("open %s: %w", kind, err)
	}
	err = f(c)
	return errors.Join(err, c.Close())
}
