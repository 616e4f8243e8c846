package rabbit

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/backoff"
	"github.com/mq/mq/rabbit/internal/wire"
)

// upkeep spaces out a member's looks at its bindings and its topic's backlog.
var upkeep = backoff.Policy{First: 250 * time.Millisecond, Max: 5 * time.Second}

// rebindEvery is how many of those looks pass before a member with no marker
// binds again. That is a write to the cluster's metadata, even if nothing changes.
const rebindEvery = 10

// member is what every receiver has, whatever its mode.
type member struct {
	client *conn
	wire   *wire.Conn
	inbox  driver.Inbox

	queue    string
	backlog  string     // the topic's, unless the member may not take it
	bindings []resource // to the topic, unless the member may not make them
	marker   exchange   // exists for as long as the bindings do; zero if there is none such

	life  context.Context
	leave context.CancelFunc
	tasks []<-chan struct{}

	failing sync.Mutex // orders fail and leave
}

func (c *conn) newMember(ctx context.Context, inbox driver.Inbox) (*member, error) {
	w, err := c.control.Get(ctx)
	if err != nil {
		return nil, err
	}
	m := &member{client: c, wire: w, inbox: inbox}
	m.life, m.leave = context.WithCancel(c.life)
	return m, nil
}

func (c *conn) Declare(ctx context.Context, group driver.Address) error {
	m, err := c.newMember(ctx, nil)
	if err != nil {
		return err
	}
	defer m.leave()
	// What waits in the backlog is older than what the bindings will bring, so
	// it goes first, in case the group turns out to be ordered.
	var inherits bool
	err = m.declareGroup(ctx, group, func() (err error) {
		if inherits, err = m.inheritsBacklog(ctx, group); inherits {
			err = m.takeBacklog(ctx, true)
		}
		return err
	})
	if err != nil || !inherits {
		return err
	}
	return classify(m.takeBacklog(ctx, false))
}

// inheritsBacklog reports whether there is a backlog, and the group is so new
// that it would land ahead of all else. An older group's members take it themselves.
func (m *member) inheritsBacklog(ctx context.Context, group driver.Address) (bool, error) {
	if m.backlog == "" {
		return false, nil
	}
	backlog, err := m.wire.Inspect(ctx, m.backlog)
	if err != nil || backlog.Messages+backlog.Consumers == 0 {
		return false, err
	}
	marker, _ := m.client.modeMarker(driver.Intake{Address: group})
	if err := m.wire.Do(ctx, marker.find); err == nil || refused(err, amqp.AccessRefused) {
		return false, nil
	} else if !missing(err) {
		return false, err
	}
	if _, err := m.awaitVacancy(ctx, m.backlog); err != nil { // another replica may be declaring the group too
		return false, err
	}
	own, err := m.wire.Inspect(ctx, m.queue)
	return err == nil && own.Messages == 0, err
}

func (c *conn) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	if err := c.supports(intake); err != nil {
		return nil, err
	}
	m, err := c.newMember(ctx, inbox)
	if err != nil {
		return nil, err
	}
	r, err := m.join(ctx, intake)
	if err != nil {
		m.leave()
		return nil, classify(err)
	}
	return r, nil
}

func (l *layout) supports(intake driver.Intake) error {
	if _, theirs := l.theirQueues[intake.Topic]; theirs && intake.Mode != driver.Shared {
		return fmt.Errorf("%w: topic %q is an existing queue, which gives neither order nor broadcast", driver.ErrUnsupported, intake.Topic)
	}
	return nil
}

func (m *member) join(ctx context.Context, intake driver.Intake) (driver.Receiver, error) {
	if intake.Mode == driver.Private {
		return m.joinPrivate(ctx, intake)
	}
	if err := m.declareGroup(ctx, intake.Address, func() error { return m.fixMode(ctx, intake) }); err != nil {
		return nil, err
	}
	if intake.Mode == driver.Ordered {
		return m.joinOrdered(ctx, intake.Window)
	}
	return m.joinShared(ctx, intake.Window, false)
}

// declareGroup calls beforeBinding when only the topic's bindings are left to make.
func (m *member) declareGroup(ctx context.Context, group driver.Address, beforeBinding func() error) error {
	p := m.client.place(group)
	backlog, needs := m.client.backlog(group.Topic)
	needs = append(needs, p.needs...)
	bindings := m.client.topic(group.Topic).bind(p.queue)
	m.queue, m.backlog = p.queue, backlog

	restricted, err := ensure(ctx, m.wire, needs[:len(needs)-len(bindings)]...)
	if err == nil {
		err = classify(beforeBinding())
	}
	if err != nil {
		return err
	}
	if _, err = ensure(ctx, m.wire, bindings...); restricted && refused(err, amqp.AccessRefused) {
		return nil // provisioned with the queue
	}
	m.bindings = bindings
	return err
}

// fixMode records the group's mode, or fails if it has the other one.
func (m *member) fixMode(ctx context.Context, intake driver.Intake) error {
	if m.client.place(intake.Address).theirs {
		return nil
	}
	ordered := intake.Mode == driver.Ordered
	marker, anchor := m.client.modeMarker(intake)
	baton := m.client.batonQueue(m.queue)
	err := m.wire.Do(ctx, marker.declare)
	conflict := refused(err, amqp.PreconditionFailed)
	if err == nil && anchor.toExchange {
		m.marker = marker
	}
	switch {
	case err == nil && ordered:
		_, err = ensure(ctx, m.wire, anchor, baton)
	case err == nil:
		_, err = ensure(ctx, m.wire, anchor)
	case refused(err, amqp.AccessRefused):
		// This user cannot see the marker's type, but only an ordered group has a baton.
		err = m.wire.Do(ctx, baton.find)
		switch {
		case !ordered && (missing(err) || refused(err, amqp.AccessRefused)):
			err = nil
		case !ordered:
			conflict = err == nil
		case missing(err) && m.wire.Do(ctx, marker.find) == nil:
			conflict = true
		default:
			_, err = ensure(ctx, m.wire, baton)
		}
	}
	if !conflict {
		return err
	}
	has := "ordered"
	if ordered {
		has = "not ordered"
	}
	return fmt.Errorf("%w: group %q of topic %q is %s, and a group cannot change mode", driver.ErrInvalid, intake.Group, intake.Topic, has)
}

func (m *member) joinPrivate(ctx context.Context, intake driver.Intake) (r driver.Receiver, err error) {
	topic := m.client.topic(intake.Topic)
	m.queue = privatePrefix(topic) + rand.Text()
	m.bindings = topic.bind(m.queue)
	own := queue{name: m.queue, exclusive: true, args: m.client.withTimeout(amqp.Table{"x-queue-type": "classic"})}
	if _, err = ensure(ctx, m.wire, append(topic.needs, own)...); err == nil {
		_, err = ensure(ctx, m.wire, m.bindings...)
	}
	if err == nil {
		r, err = m.joinShared(ctx, intake.Window, true)
	}
	if err != nil && !refused(err, amqp.AccessRefused) {
		m.client.spawn(func() { _ = m.deleteQueue() })
	}
	return r, err
}

func (m *member) deleteQueue() error {
	return m.wire.Do(m.client.life, func(ch *amqp.Channel) error {
		_, err := ch.QueueDelete(m.queue, false, false, false)
		return err
	})
}

// start runs a task until the member leaves. Its failure is the member's.
func (m *member) start(task func(context.Context) error) {
	m.tasks = append(m.tasks, m.client.spawn(func() {
		err := task(m.life)
		m.failing.Lock()
		defer m.failing.Unlock()
		if err != nil && m.life.Err() == nil {
			m.leave()
			m.inbox.Fail(classify(err))
		}
	}))
}

// keepUp watches for what the broker does not announce: that the topic's
// exchange was deleted, and with it our bindings, and that messages have reached
// the backlog since. mayTake says whether they can be moved now.
func (m *member) keepUp(ctx context.Context, mayTake func() bool) error {
	for round, failures := 1, 0; backoff.Sleep(ctx, upkeep.After(round)) == nil; round++ {
		var err error
		if m.marker.name != "" {
			err = m.wire.Do(ctx, m.marker.find)
		} else if round%rebindEvery == 0 {
			_, err = ensure(ctx, m.wire, m.bindings...)
		}
		if missing(err) {
			return fmt.Errorf("the topic's exchange has been deleted: %w", err)
		}
		if !mayTake() {
			continue
		}
		switch err := m.takeBacklog(ctx, false); {
		case missing(err):
			return err
		case err == nil, ctx.Err() != nil, m.wire.Broken():
			failures = 0
		default:
			if failures++; backoff.WorthLogging(failures) {
				m.client.Logger.Warn("mq: cannot move a topic's backlog to its group yet", "from", m.backlog, "to", m.queue, "error", err)
			}
		}
	}
	return nil
}

// quit stops the member's tasks and then runs farewell, which goes on in the
// background if ctx ends first: the connection is shared, so it is not dropped.
func (m *member) quit(ctx context.Context, farewell func(context.Context) error) error {
	m.failing.Lock()
	m.leave()
	m.failing.Unlock()
	var failure error
	err := waitFor(ctx, m.client.spawn(func() {
		for _, done := range m.tasks {
			<-done
		}
		failure = farewell(m.client.life)
	}))
	if err != nil {
		return err
	}
	return classify(failure)
}

// nudge wakes the one goroutine that waits on c, now or when it next does.
func nudge(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
