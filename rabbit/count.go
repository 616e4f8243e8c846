package rabbit

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rabbit/internal/wire"
)

// The broker reports no messages and no consumers for a quorum queue that has no
// leader, or that does not answer within statTimeout. Any other count is true.
// The clock rules out the stall. Only a consumer of our own, which a true count
// must include, rules out the missing leader.
const (
	statTimeout  = 250 * time.Millisecond
	pollInterval = 20 * time.Millisecond
)

func isBlank(state amqp.Queue) bool { return state.Messages == 0 && state.Consumers == 0 }

// inspect counts a queue's ready messages and its consumers, and outwaits a stall.
func (c *conn) inspect(ctx context.Context, w *wire.Conn, queue string) (amqp.Queue, error) {
	for deadline := time.Now().Add(c.WriteTimeout); ; {
		began := time.Now()
		state, err := w.Inspect(ctx, queue)
		took := time.Since(began)
		if err != nil || !isBlank(state) || took < statTimeout {
			return state, err
		}
		began = time.Now()
		if err := ping(ctx, w); err != nil {
			return state, err
		}
		if roundTrip := time.Since(began); took < roundTrip+statTimeout/2 { // the link is slow, not the queue
			return state, nil
		}
		if time.Now().After(deadline) {
			return state, errUncounted(queue)
		}
	}
}

// inspectUntil looks at a queue until its state is the wanted one, for so long at most.
func (c *conn) inspectUntil(ctx context.Context, w *wire.Conn, queue string, limit time.Duration, wanted func(amqp.Queue) bool) (amqp.Queue, error) {
	for deadline := time.Now().Add(limit); ; {
		state, err := c.inspect(ctx, w, queue)
		if err != nil || wanted(state) || time.Now().After(deadline) {
			return state, err
		}
		if err := driverkit.Sleep(ctx, pollInterval); err != nil {
			return state, err
		}
	}
}

func errUncounted(queue string) error {
	return fmt.Errorf("%w: queue %q gives no count; it may be stalled or have no leader", driver.ErrUnavailable, queue)
}

func (c *conn) Stats(ctx context.Context, group driver.Address) (driver.Stats, error) {
	w, err := c.control.Get(ctx)
	if err != nil {
		return driver.Stats{}, err
	}
	p := c.place(group)
	state, err := c.inspect(ctx, w, p.queue)
	if missing(err) {
		return driver.Stats{}, errNoGroup(group)
	}
	if err == nil && p.theirs {
		err = c.vetQueue(ctx, w, p.queue)
	}
	consumers := state.Consumers                   // before a recount adds its own
	if err == nil && isBlank(state) && !p.theirs { // a passing consumer could disturb theirs
		state, err = c.recount(ctx, w, p.queue)
	}
	var inherited int
	if err == nil {
		inherited, err = c.countInheritance(ctx, w, group)
	}
	stats := driver.Stats{Ready: int64(state.Messages + inherited), InFlight: -1, Members: int64(consumers)}
	if consumers > 1 { // a member may have several
		stats.Members = -1
	}
	if err == nil {
		stats.Delayed, err = c.countDelayed(ctx, w, group)
	}
	if err == nil && c.management != nil {
		err = c.refine(ctx, p.queue, &stats)
	}
	if err == nil && !p.theirs {
		stats.Members = cmp.Or(c.countMembers(ctx, w, p), stats.Members)
	}
	if stats.Members == 0 && !p.theirs { // and so what the plugin still shows has gone back
		stats.InFlight = 0
	}
	return stats, classify(err)
}

// countMembers counts those that show their presence or, in an ordered group, wait for its token.
func (c *conn) countMembers(ctx context.Context, w *wire.Conn, group place) int64 {
	for _, name := range []string{presenceQueue(group).name, tokenName(group.queue)} {
		if state, _ := c.inspect(ctx, w, name); state.Consumers > 0 {
			return int64(state.Consumers)
		}
	}
	return 0
}

// recount replaces a blank count by a true one.
func (c *conn) recount(ctx context.Context, w *wire.Conn, queue string) (state amqp.Queue, err error) {
	// A consumer beside an ordered member would take messages out of turn, and
	// that member's own shows soon enough.
	if token, err := c.inspect(ctx, w, tokenName(queue)); err == nil && token.Consumers > 0 {
		state, err = c.inspectUntil(ctx, w, queue, vacancyWait, func(state amqp.Queue) bool { return !isBlank(state) })
		if err != nil || !isBlank(state) {
			return state, err
		}
		if token, err = c.inspect(ctx, w, tokenName(queue)); err != nil || token.Consumers > 0 {
			return state, errUncounted(queue)
		}
	}
	var delivered bool
	err = c.auxiliary.use(ctx, func(w *wire.Conn) (err error) { // a queue with no leader may cost the connection
		state, delivered, err = c.inspectAsConsumer(ctx, w, queue)
		return err
	})
	switch {
	case refused(err, amqp.AccessRefused): // a user who may not read has only the clock
		return amqp.Queue{}, nil
	case err != nil || !delivered:
		return state, err
	}
	state, err = c.inspectUntil(ctx, w, queue, c.WriteTimeout, func(now amqp.Queue) bool {
		return now.Messages > state.Messages || !isBlank(now) && now.Consumers != state.Consumers
	})
	if err == nil && isBlank(state) {
		err = errUncounted(queue)
	}
	return state, err
}

// inspectAsConsumer reports also whether the consumer was sent anything. It takes
// all that it can, since only that hands messages back in their order.
func (c *conn) inspectAsConsumer(ctx context.Context, w *wire.Conn, queue string) (state amqp.Queue, delivered bool, err error) {
	const name = "mq-count"
	channel, err := w.NewConsumer(ctx, ignoring{})
	if err != nil {
		return state, false, err
	}
	defer func() { _ = wait.For(ctx, c.spawn(channel.Close)) }()
	if err := channel.Consume(ctx, queue, name, math.MaxUint16, amqp.Table{priorityArg: int32(-1)}); err != nil {
		return state, false, err
	}
	state, err = c.inspectUntil(ctx, w, queue, c.WriteTimeout, func(state amqp.Queue) bool { return state.Consumers > 0 })
	switch {
	case err != nil:
	case state.Consumers == 0:
		err = errUncounted(queue)
	case !channel.HasDelivered():
		err = channel.Cancel(ctx, name) // its answer follows any delivery
	}
	return state, channel.HasDelivered(), err
}

// ignoring is a [wire.Handler] that leaves deliveries to go back with their channel.
type ignoring struct{}

func (ignoring) Deliver(*amqp.Delivery) {}
func (ignoring) Flush()                 {}
