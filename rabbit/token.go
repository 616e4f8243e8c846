package rabbit

import (
	"context"
	"errors"
	"math"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rabbit/internal/header"
	"github.com/mq/mq/rabbit/internal/wire"
)

const (
	tokenInterval = 10 * time.Second
	tokenPrefetch = 256
	// unnumbered is what a token that names no number stands for.
	unnumbered = 256

	// announceWait is how long a member waits for the broker to store a token or
	// counter before it goes on without, as it must to help end an alarm.
	announceWait = 2 * time.Second

	// counterType tells a counter from a token. Each has a number as its body.
	counterType = "crashes"
)

var errTurnLost = errors.New("RabbitMQ has given the ordered group's turn to another member")

// turns is a member's place in the line of an ordered group.
//
// The group's own queue may have no single active consumer, as it can be
// declared before its mode is known. A second queue has one, and holds
// two messages unacknowledged, for the next member to get.
//
// The token tells that member that it is the active one, and how many of the
// group's messages the last one may have handed back.
//
// The counter counts crashes since the group's oldest message was last settled.
// The broker's count on the messages themselves also rises when a member leaves
// or rewinds. A member that lives to do so acknowledges its counter, so only a
// crash adds a delivery to that.
type turns struct {
	*member
	queue   string
	channel *wire.Consumer
	arrived chan amqp.Delivery
	come    chan struct{} // closed when the member's turn has come
	renew   chan struct{}
	crashes atomic.Int64
	unseen  atomic.Int64 // counters that the member has sent, and not yet been sent back

	mu             sync.Mutex
	latest         uint64 // the tag of the last token to arrive
	token, counter uint64 // the tags of those held, or 0
	tokenPrefetch  int    // what the one held says
	prefetch       int    // what the member's own tokens say
	started        bool   // the member has begun its turn
}

func (m *member) joinTurns(ctx context.Context, prefetch int) (t *turns, err error) {
	t = &turns{
		member: m, queue: tokenName(m.queue), prefetch: prefetch,
		arrived: make(chan amqp.Delivery, tokenPrefetch), come: make(chan struct{}), renew: make(chan struct{}, 1),
	}
	if t.channel, err = m.wire.NewConsumer(ctx, t); err != nil {
		return nil, err
	}
	if err := m.consume(ctx, t.channel, t.queue, "mq-token", tokenPrefetch); err != nil {
		m.client.tasks.Go(t.channel.Close)
		return nil, err
	}
	m.start(t.hold)
	m.start(t.supply)
	return t, nil
}

// Deliver implements [wire.Handler]. The prefetch keeps it from blocking.
func (t *turns) Deliver(d *amqp.Delivery) { t.arrived <- *d }

// Flush implements [wire.Handler].
func (*turns) Flush() {}

// hold keeps one token and one counter, and acknowledges the others.
func (t *turns) hold(ctx context.Context) error {
	for {
		select {
		case d := <-t.arrived:
			t.take(&d)
		case <-t.channel.Done():
			return t.channel.Err()
		case <-ctx.Done():
			return nil
		}
		if len(t.arrived) == 0 && !wait.Closed(t.come) {
			close(t.come)
		}
	}
}

func (t *turns) take(in *amqp.Delivery) {
	number, err := strconv.Atoi(string(in.Body))
	if err != nil {
		number = unnumbered
	}
	number = min(max(number, 0), math.MaxUint16)
	t.mu.Lock()
	defer t.mu.Unlock()
	spare := in.DeliveryTag
	if in.Type == counterType {
		if !t.started || in.Redelivered {
			var d driver.Delivery
			header.Decode(in, &d)
			t.crashes.Store(int64(number + d.Redeliveries))
		} else {
			t.unseen.Add(-1)
		}
		if int64(number) <= t.crashes.Load() { // or it was on its way when the count was cleared
			spare, t.counter = t.counter, in.DeliveryTag
		}
	} else if t.latest = in.DeliveryTag; number >= t.tokenPrefetch || t.started && number >= t.prefetch {
		spare, t.token, t.tokenPrefetch = t.token, in.DeliveryTag, number
	}
	t.acknowledgeLocked(spare)
}

func (t *turns) acknowledgeLocked(tag uint64) {
	if tag != 0 {
		t.channel.Settle(wire.Settlement{Tag: tag})
	}
}

// begin records that the member is about to consume, and returns how many of the
// ready messages may have been handed back. It must take all of those at once, as a
// quorum queue lines returned messages up behind those returned earlier.
func (t *turns) begin(ctx context.Context, ready int) int {
	t.mu.Lock()
	first := !t.started
	if first {
		t.started, t.prefetch = true, max(t.prefetch, t.tokenPrefetch)
	}
	t.mu.Unlock()
	if first {
		t.tryAnnounce(ctx)
	}
	return min(t.left(), ready)
}

// left is the most messages that this member, or the one before it, has handed back.
func (t *turns) left() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.prefetch
}

// record says how many messages the member may come to hold, before it does.
func (t *turns) record(ctx context.Context, count int) {
	t.mu.Lock()
	more := count > t.prefetch
	t.prefetch = count
	t.mu.Unlock()
	if more {
		t.tryAnnounce(ctx)
	}
}

func (t *turns) tryAnnounce(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, announceWait)
	defer cancel()
	_ = t.announce(ctx) // supply tries again, and reports
}

func (t *turns) announce(ctx context.Context) error {
	t.mu.Lock()
	messages := []wire.Message{numberMessage("", int64(t.prefetch))}
	if t.started {
		messages = append(messages, numberMessage(counterType, t.crashes.Load()))
	}
	t.mu.Unlock()
	counters := int64(len(messages) - 1)
	t.unseen.Add(counters)
	_, err := t.client.forward(ctx, t.queue, messages...)
	if err != nil && ctx.Err() == nil {
		t.unseen.Add(-counters)
	}
	return err
}

func numberMessage(kind string, number int64) wire.Message {
	return wire.Message{Publishing: amqp.Publishing{Type: kind, Body: strconv.AppendInt(nil, number, 10)}}
}

// dropCounter leaves the broker with no count of crashes, and returns what it was.
func (t *turns) dropCounter() int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.acknowledgeLocked(t.counter)
	t.counter = 0
	return t.crashes.Swap(0)
}

// clearCrashes starts the count afresh.
func (t *turns) clearCrashes() {
	t.dropCounter()
	wait.Notify(t.renew)
}

// supply sends a token at once, in case there is none, and then fresh ones, so
// that nothing is held for as long as the broker's consumer timeout. They also
// show whether the turn is still ours: a partition can move it unannounced.
func (t *turns) supply(ctx context.Context) error {
	var held uint64     // when the last one was sent
	var dueBy time.Time // when that one must have come back
	for failures := 0; ; {
		t.mu.Lock()
		latest := t.latest
		t.mu.Unlock()
		if held > 0 && latest == held && time.Now().After(dueBy) {
			return errTurnLost
		}
		pause := min(t.client.consumerTimeout/4, tokenInterval)
		if err := t.announce(ctx); err == nil {
			if failures = 0; latest != held {
				held, dueBy = latest, time.Now().Add(t.client.WriteTimeout)
			}
		} else if ctx.Err() == nil {
			failures++
			pause = driverkit.ReconnectWait(failures)
			if driverkit.WorthLogging(failures) {
				t.client.Logger.Warn("mq: cannot renew an ordered group's token", "queue", t.queue, "error", err)
			}
		}
		select {
		case <-time.After(pause):
		case <-t.renew:
		case <-ctx.Done():
			return nil
		}
	}
}

// pass gives up the turn once the member's tasks have ended, leaving the next
// one so many crashes.
func (t *turns) pass(ctx context.Context, crashes int64) {
	defer t.channel.Close()
	waiting, cancel := context.WithTimeout(ctx, announceWait)
	defer cancel()
	for len(t.arrived) > 0 || t.unseen.Load() > 0 && waiting.Err() == nil && t.channel.Err() == nil {
		select {
		case d := <-t.arrived:
			t.take(&d)
		case <-t.channel.Done():
		case <-waiting.Done():
		}
	}
	if crashes = max(crashes, t.dropCounter()); crashes > 1 && t.channel.Err() == nil {
		ctx, cancel := context.WithTimeout(ctx, announceWait)
		defer cancel()
		_, _ = t.client.forward(ctx, t.queue, numberMessage(counterType, crashes-1)) // it comes to us, and going back adds one
	}
}
