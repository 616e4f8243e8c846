package rabbit

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/wait"
	"github.com/mq/mq/rabbit/internal/wire"
)

// upkeep spaces out a member's looks at its bindings and its topic's backlog.
var upkeep = driverkit.Backoff{First: 250 * time.Millisecond, Max: 5 * time.Second}

// rebindEvery is how many of those looks pass before a member with no marker
// binds again. That is a write to the cluster's metadata, even if nothing changes.
const rebindEvery = 10

// priorityEpoch keeps a priority that is taken from the clock small.
const priorityEpoch = 1_750_000_000

// member is what every receiver has, whatever its mode.
type member struct {
	client *conn
	wire   *wire.Conn
	inbox  driver.Inbox

	ordered      bool
	soleConsumer bool // its queue is known to be an [orderedQueue]
	queue        string
	backlog      string      // the topic's, unless the member may not take it
	bindings     []resource  // to the topic, unless the member may not make them
	marker       exchange    // exists for as long as the bindings do; zero if there is none such
	keyedBy      string      // the exchange whose routing keys handlers get, if any
	attached     bool        // the queue is another application's, so they get those of every exchange
	disinherited atomic.Bool // the backlog is another group's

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
	m.life, m.leave = context.WithCancel(c.tasks.Context())
	return m, nil
}

func (c *conn) Declare(ctx context.Context, group driver.Address) error {
	m, err := c.newMember(ctx, nil)
	if err != nil {
		return err
	}
	defer m.leave()
	if err = m.declareGroup(ctx, group, nil); err == nil {
		_, err = m.reserveBacklog(ctx)
	}
	return classify(err)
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
	if refusesTimeout(err) {
		r, err = m.join(ctx, intake)
	}
	if err != nil {
		m.leave()
		return nil, classify(err)
	}
	if c.hasPresence(intake) {
		m.showPresence(ctx, presenceQueue(c.place(intake.Address)))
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
	if err := m.declareGroup(ctx, intake.Address, &intake); err != nil {
		return nil, err
	}
	if intake.Mode == driver.Ordered {
		return m.joinOrdered(ctx, intake.Window)
	}
	return m.joinShared(ctx, intake.Window, false)
}

// declareGroup also fixes the group's mode, if a member is joining.
func (m *member) declareGroup(ctx context.Context, group driver.Address, joining *driver.Intake) error {
	p := m.client.place(group)
	backlog, needs := m.client.backlog(group.Topic)
	needs = append(needs, p.needs...)
	topic := m.client.topic(group.Topic)
	bindings := topic.bind(p.queue)
	m.queue, m.backlog, m.attached = p.queue, backlog, p.theirs
	if topic.theirs {
		m.keyedBy = topic.exchange
	}

	if i := slices.IndexFunc(needs, isQueue(p.queue)); joining != nil && !p.theirs {
		needs[i] = m.queueFor(ctx, *joining, needs[i].(queue))
	}
	restricted, err := ensure(ctx, m.wire, needs[:len(needs)-len(bindings)]...)
	if err == nil && p.theirs {
		err = m.client.vetQueue(ctx, m.wire, p.queue)
	}
	if err == nil && joining != nil {
		err = classify(m.fixMode(ctx, *joining))
	}
	if err != nil {
		return err
	}
	if _, err = ensure(ctx, m.wire, bindings...); restricted && refused(err, amqp.AccessRefused) {
		return nil // provisioned with the queue
	}
	if m.bindings = bindings; err != nil {
		return err
	}
	for tries := 1; ; tries++ {
		switch _, err = ensure(ctx, m.wire, enrolment(topic, p.queue)...); {
		case errors.Is(err, driver.ErrDenied): // only guests need it
			return nil
		case !missing(err) || tries == 2: // it may have gone with another group just then
			return err
		}
	}
}

func isQueue(name string) func(resource) bool {
	return func(r resource) bool {
		q, is := r.(queue)
		return is && q.name == name
	}
}

// queueFor suits a group's queue to a member's mode. The marker goes first, so that an
// ordered member which loses to a shared one creates no queue that the other cannot use.
func (m *member) queueFor(ctx context.Context, intake driver.Intake, plain queue) queue {
	plain.shared = intake.Mode == driver.Shared
	marker, _ := m.client.modeMarker(intake)
	if plain.shared || intake.Guest && m.wire.Do(ctx, marker.find) != nil || m.wire.Do(ctx, marker.declare) != nil {
		return plain
	}
	q := orderedQueue(plain)
	if q.otherwise == nil || m.wire.Do(ctx, q.declare) != nil {
		return plain
	}
	m.soleConsumer = true
	return q
}

// fixMode records the group's mode, or fails if it has the other one. A guest only checks.
func (m *member) fixMode(ctx context.Context, intake driver.Intake) error {
	if m.client.place(intake.Address).theirs {
		return nil
	}
	ordered := intake.Mode == driver.Ordered
	marker, anchor := m.client.modeMarker(intake)
	token := m.client.tokenQueue(m.queue)
	if intake.Guest && missing(m.wire.Do(ctx, marker.find)) {
		if !ordered {
			return nil
		}
		_, err := ensure(ctx, m.wire, token)
		return err
	}
	err := m.wire.Do(ctx, marker.declare)
	conflict := refused(err, amqp.PreconditionFailed)
	if err == nil && anchor.toExchange {
		m.marker = marker
	}
	switch {
	case err == nil && ordered:
		_, err = ensure(ctx, m.wire, anchor, token)
	case err == nil:
		_, err = ensure(ctx, m.wire, anchor)
	case refused(err, amqp.AccessRefused):
		conflict, err = m.inferMode(ctx, ordered, marker, token)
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

// inferMode is for a user who cannot see the marker's type, and reports a
// conflict. Only an ordered group has both a marker and a token.
func (m *member) inferMode(ctx context.Context, ordered bool, marker exchange, token queue) (bool, error) {
	switch err := m.wire.Do(ctx, token.find); {
	case err == nil:
		return !ordered && !missing(m.wire.Do(ctx, marker.find)), nil
	case missing(err) && ordered:
		return false, fmt.Errorf("%w: %w: the group's mode is not ordered, and this user may not set it; have an administrator run Provision with WithOrdering",
			driver.ErrInvalid, driver.ErrDenied)
	case missing(err), refused(err, amqp.AccessRefused):
		return false, nil
	default:
		return false, err
	}
}

// consume starts a consumer. AMQP does not tell a queue's type, so one that takes
// no timeout is known by its refusal, which is the end of the channel.
func (m *member) consume(ctx context.Context, channel *wire.Consumer, queue, name string, prefetch int) error {
	args := amqp.Table{priorityArg: int32(0)} // the default, which only a stream refuses
	if _, untimed := m.client.untimed.Load(queue); !untimed && m.client.queueType == quorum && !strings.HasPrefix(queue, privateStem) {
		maps.Copy(args, m.client.consumerArgs())
	}
	if m.ordered && queue == m.queue { // ahead of the consumer of any earlier member
		args[priorityArg] = time.Now().Unix() - priorityEpoch
	}
	err := channel.Consume(ctx, queue, name, prefetch, args)
	if refusesTimeout(err) {
		m.client.untimed.Store(queue, true)
	}
	if isStream(err) {
		return errStream(queue)
	}
	return err
}

func refusesTimeout(err error) bool {
	code, text := wire.Refusal(err)
	return code == amqp.PreconditionFailed && strings.Contains(text, "invalid arg '"+consumerTimeoutArg)
}

var (
	consumerLimitText   = regexp.MustCompile(`reached maximum \((\d+)\) of consumers per channel`)
	consumerTimeoutText = regexp.MustCompile(`Timeout value used: (\d+) ms`)
)

// diagnose learns from, or gives the remedy for, a limit that the broker tells only by enforcing it.
func (c *conn) diagnose(err error) error {
	_, text := wire.Refusal(err)
	if match := consumerLimitText.FindStringSubmatch(text); match != nil {
		limit, _ := strconv.ParseInt(match[1], 10, 64)
		c.maxConsumers.Store(max(limit, 1))
	}
	if match := consumerTimeoutText.FindStringSubmatch(text); match != nil {
		return fmt.Errorf("%w: the broker's consumer timeout is below msg_timeout; raise it, or set msg_timeout=%sms: %w", driver.ErrUnavailable, match[1], err)
	}
	return classify(err)
}

// start runs a task until the member leaves. Its failure is the member's.
func (m *member) start(task func(context.Context) error) {
	m.tasks = append(m.tasks, m.client.spawn(func() {
		err := task(m.life)
		m.failing.Lock()
		defer m.failing.Unlock()
		if err != nil && m.life.Err() == nil {
			m.leave()
			m.inbox.Fail(m.client.diagnose(err))
		}
	}))
}

// keepUp watches for what the broker does not announce: that the topic's
// exchange was deleted, and with it our bindings, and that messages have reached
// the backlog since. mayTake says whether they can be moved now.
func (m *member) keepUp(ctx context.Context, mayTake func() bool) error {
	for round, failures := 1, 0; driverkit.Sleep(ctx, upkeep.After(round)) == nil; round++ {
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
		switch err := m.takeBacklog(ctx); {
		case missing(err):
			return err
		case err == nil, ctx.Err() != nil, m.wire.Broken():
			failures = 0
		default:
			if failures++; driverkit.WorthLogging(failures) {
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
	err := wait.For(ctx, m.client.spawn(func() {
		for _, done := range m.tasks {
			<-done
		}
		failure = farewell(m.client.tasks.Context())
	}))
	if err != nil {
		return err
	}
	return classify(failure)
}
