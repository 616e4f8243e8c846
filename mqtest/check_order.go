package mqtest

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/mq/mq"
)

const orderedKeys = 24

// ordered runs a check where the broker can order, and elsewhere wants a refusal.
func ordered(run func(*trial)) func(*trial) {
	return func(t *trial) {
		c := t.open()
		if !c.Capabilities().Ordering {
			t.wantError(c.trySubscribe(uniqueName(), billing, mq.WithOrdering()), mq.ErrUnsupported, "WithOrdering")
			return
		}
		t.shutDown(c)
		run(t)
	}
}

// sequence publishes numbered steps under many keys, and referees their handling.
type sequence struct {
	t *trial
	// faulty allows what a fault may cause: a step repeated, beside its lost handler.
	faulty bool
	// fails says whether an attempt at a step is to fail.
	fails func(step, attempts int) bool

	published int
	ids       []string

	mu       sync.Mutex
	finished map[string]int // steps, by key
	running  map[string]bool
	broken   bool
}

func (t *trial) newSequence() *sequence {
	return &sequence{t: t, finished: map[string]int{}, running: map[string]bool{}, fails: func(int, int) bool { return false }}
}

// extend publishes further steps, each confirmed before the next of its key.
func (s *sequence) extend(c *client, topic string, steps int) {
	s.t.Helper()
	for range steps {
		msgs := numbered(fmt.Sprint("step-", s.published), orderedKeys)
		for key := range msgs {
			msgs[key].Key, msgs[key].Body = fmt.Sprint("key-", key), fmt.Append(nil, s.published)
		}
		s.ids = append(s.ids, c.publish(topic, msgs...)...)
		s.published++
	}
}

func (s *sequence) handle(ctx context.Context, d *mq.Delivery) error {
	step, _ := strconv.Atoi(string(d.Body))
	s.begin(d.Key, step)
	_ = pace(ctx, d)

	s.mu.Lock()
	defer s.mu.Unlock()
	s.running[d.Key] = false
	if s.fails(step, d.Attempts) {
		return errDeclined
	}
	s.finished[d.Key] = max(s.finished[d.Key], step+1)
	return nil
}

func (s *sequence) begin(key string, step int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	repeats := step < s.finished[key] || s.running[key]
	if !s.broken && (step > s.finished[key] || repeats && !s.faulty) {
		s.broken = true
		s.t.Errorf("out of order: %s began step %d with %d finished (one running: %t)", key, step, s.finished[key], s.running[key])
	}
	s.running[key] = true
}

func (s *sequence) awaitEnd() {
	s.t.Helper()
	progress := func() (steps int) {
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, n := range s.finished {
			steps += n
		}
		return steps
	}
	if !s.t.reaches(len(s.ids), progress) {
		s.t.Fatalf("%d of %d steps were finished", progress(), len(s.ids))
	}
}

func everyFifthFailsTwice(step, attempts int) bool { return step%5 == 1 && attempts < 3 }

// Half of the steps wait in a group that was made before its mode was known.
func orderHoldsThroughRetries(t *trial) {
	c := t.open()
	topic := c.newTopic(billing)
	s := t.newSequence()
	s.fails = everyFifthFailsTwice
	s.extend(c, topic, 10)
	g := c.consume(topic, billing, s.handle, mq.WithOrdering(), retryAfter(20*time.Millisecond))
	s.extend(c, topic, 10)
	s.awaitEnd()
	g.expectAttempts("step-1-0", 1, 2, 3)
}

func orderHoldsAsMembersChange(t *trial) {
	publisher := t.open()
	s := t.newSequence()
	g := t.open().consume(uniqueName(), billing, s.handle, mq.WithOrdering())
	for range 4 {
		leaving, handled := g.client, g.total()
		s.extend(publisher, g.topic, 10)
		g.join(t.open(), mq.WithOrdering())
		s.extend(publisher, g.topic, 10)
		g.awaitTotal(handled + 1)
		t.shutDown(leaving)
	}
	s.awaitEnd()
	g.expect(s.ids...)
}

func orderHoldsThroughReconnects(t *trial) {
	publisher := t.open()
	s := t.newSequence()
	s.faulty, s.fails = true, everyFifthFailsTwice
	g := t.newGroup(uniqueName(), billing, s.handle)
	members := []*client{t.openFaulty(), t.openFaulty()}
	for _, member := range members {
		g.join(member, mq.WithOrdering(), retryAfter(20*time.Millisecond))
	}
	for _, member := range slices.Repeat(members, 2) {
		handled := g.total()
		s.extend(publisher, g.topic, 8)
		g.awaitTotal(handled + orderedKeys)
		member.cut()
	}
	s.awaitEnd()
}

// One key is held up, and then dead-lettered, which lets its next message go.
func orderedKeysRunInParallel(t *trial) {
	c := t.open()
	release := make(chan struct{})
	g := c.consume(uniqueName(), billing, func(ctx context.Context, d *mq.Delivery) error {
		if d.ID != "first" {
			return nil
		}
		_ = t.hold(ctx, release)
		return errDeclined
	}, mq.WithOrdering(), mq.WithMaxAttempts(2), retryAfter(0))
	c.publish(g.topic, mq.Message{ID: "first", Key: "slow"})
	c.publish(g.topic, mq.Message{ID: "second", Key: "slow"})
	g.expect("first")

	close(release)
	g.expect("first", "first", "second")
	c.consumeDead(g).await("first")
}

func groupCannotChangeMode(t *trial) {
	c := t.open()
	shared := c.consume(uniqueName(), billing, nil)
	inOrder := c.consume(shared.topic, audit, nil, mq.WithOrdering())
	for _, when := range []string{"beside its member", "after its member left"} {
		other := t.open()
		t.wantError(other.trySubscribe(shared.topic, billing, mq.WithOrdering()), mq.ErrInvalid, "ordering a shared group "+when)
		t.wantError(other.trySubscribe(shared.topic, audit), mq.ErrInvalid, "sharing an ordered group "+when)
		t.shutDown(shared.sub)
		t.shutDown(inOrder.sub)
	}
	ids := c.publish(shared.topic, numbered("order", 10)...)
	shared.join(c)
	inOrder.join(c, mq.WithOrdering())
	shared.expect(ids...)
	inOrder.expect(ids...)
}

// burst returns further steps of a few keys, to be published without waiting.
func (s *sequence) burst(steps int) (msgs []mq.Message) {
	for range steps {
		for key := range 4 {
			id := fmt.Sprint("step-", s.published, "-", key)
			msgs = append(msgs, mq.Message{ID: id, Key: fmt.Sprint("key-", key), Body: fmt.Append(nil, s.published)})
			s.ids = append(s.ids, id)
		}
		s.published++
	}
	return msgs
}

// note is handle with no work to do.
func (s *sequence) note(_ context.Context, d *mq.Delivery) error {
	step, _ := strconv.Atoi(string(d.Body))
	s.begin(d.Key, step)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running[d.Key], s.finished[d.Key] = false, max(s.finished[d.Key], step+1)
	return nil
}

// Each way of publishing follows another whose messages are not confirmed yet.
func keysAreStoredInOrder(t *trial) {
	c, s := t.open(), t.newSequence()
	g := c.consume(uniqueName(), billing, s.note, mq.WithOrdering())
	for _, last := range []int{scaled(600), 1} {
		for _, msg := range s.burst(scaled(300)) {
			c.PublishAsync(t.ctx, g.topic, msg)
		}
		if msgs := s.burst(last); last > 1 {
			c.publish(g.topic, msgs...)
		} else {
			for _, msg := range msgs {
				c.publish(g.topic, msg)
			}
		}
	}
	t.must(c.Flush(t.ctx), "Flush")
	s.awaitEnd()
}

func resendingKeepsKeysInOrder(t *trial) {
	publisher, s := t.openFaulty(), t.newSequence()
	s.faulty = true
	g := t.open().consume(uniqueName(), billing, s.note, mq.WithOrdering())
	for range 4 {
		publisher.publish(g.topic, s.burst(1)...)
		for i, msg := range s.burst(100) {
			if publisher.PublishAsync(t.ctx, g.topic, msg); i == 200 {
				publisher.cut()
			}
		}
	}
	t.must(publisher.Flush(t.ctx), "Flush")
	s.awaitEnd()
}
