package rabbit

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rabbit/internal/wire"
)

// resource is an exchange, a queue or a binding.
type resource interface {
	// ensure creates the resource if it is missing. It reports whether the user
	// may not, and had to make do with finding it.
	ensure(ctx context.Context, w *wire.Conn, restricted bool) (bool, error)
	describe() driver.Resource
}

// ensure makes sure of resources in order. It reports whether any had to be
// provisioned beforehand, as the user may not declare it.
func ensure(ctx context.Context, w *wire.Conn, resources ...resource) (restricted bool, err error) {
	for _, r := range resources {
		denied, err := r.ensure(ctx, w, restricted)
		if err != nil {
			d := r.describe()
			return false, classify(fmt.Errorf("%s %q: %w", d.Kind, d.Name, err))
		}
		restricted = restricted || denied
	}
	return restricted, nil
}

// declareOrFind falls back on looking for what the user may not declare. What
// they may not look for either is taken on trust, unless it must be seen.
func declareOrFind(ctx context.Context, w *wire.Conn, theirs, mustBeSeen bool, declare, find func(*amqp.Channel) error) (denied bool, err error) {
	if !theirs {
		if err = w.Do(ctx, declare); !refused(err, amqp.AccessRefused) {
			return false, err
		}
	}
	switch err = w.Do(ctx, find); {
	case missing(err) && theirs:
		return false, fmt.Errorf("%w: the URL says that it exists, but it does not", driver.ErrInvalid)
	case refused(err, amqp.ResourceLocked) && theirs:
		return false, fmt.Errorf("%w: it is exclusive to another connection", driver.ErrUnsupported)
	case missing(err):
		return false, fmt.Errorf("%w: it does not exist, and this user may not create it; have an administrator run Provision", driver.ErrDenied)
	case refused(err, amqp.AccessRefused) && !mustBeSeen: // some versions want a permission even to look
		return !theirs, nil
	default:
		return !theirs, err
	}
}

type exchange struct {
	name, kind, alternate                   string
	internal, autoDelete, transient, theirs bool
}

func (e exchange) args() amqp.Table {
	if e.alternate == "" {
		return nil
	}
	return amqp.Table{"alternate-exchange": e.alternate}
}

func (e exchange) declare(ch *amqp.Channel) error {
	return ch.ExchangeDeclare(e.name, e.kind, !e.transient, e.autoDelete, e.internal, false, e.args())
}

func (e exchange) find(ch *amqp.Channel) error {
	return ch.ExchangeDeclarePassive(e.name, amqp.ExchangeDirect, true, false, false, false, nil)
}

func (e exchange) ensure(ctx context.Context, w *wire.Conn, _ bool) (bool, error) {
	denied, err := declareOrFind(ctx, w, e.theirs, false, e.declare, e.find)
	if refused(err, amqp.PreconditionFailed) && !strings.HasPrefix(e.name, ownPrefix) {
		err = fmt.Errorf("another application has declared it; to attach to it, use the URL key exchange: %w", err)
	}
	return denied, err
}

func (e exchange) describe() driver.Resource {
	traits := []string{e.kind, "durable"}
	if e.internal {
		traits = append(traits, "internal")
	}
	if e.autoDelete {
		traits = append(traits, "auto-delete")
	}
	return describe("exchange", e.name, e.theirs, traits, e.args())
}

// vitalArgs are those in which a queue of ours may not differ, or it would lose
// messages or their order as a matter of course.
var vitalArgs = []string{"durable", "auto_delete", "x-expires", "x-single-active-consumer"}

// timeoutArgs are those in which one may differ at no cost in messages. RabbitMQ
// compares them from 4.3, when queues that an earlier release made have others.
var timeoutArgs = []string{consumerTimeoutArg, disconnectedTimeoutArg}

type queue struct {
	name string
	args amqp.Table
	// differences, if set, is told of a queue that an operator, or a client with
	// another queue_type, declared with other arguments. That one is then used.
	differences       *slog.Logger
	exclusive, theirs bool
	// mustBeSeen is for a queue that there is a way round, and that the account may have been provisioned without.
	mustBeSeen bool
	// otherwise, if set, is what an existing queue with other arguments is compared with.
	otherwise *queue
	// shared refuses an [orderedQueue], where only one consumer would be served.
	shared bool
}

func (q queue) declare(ch *amqp.Channel) error {
	_, err := ch.QueueDeclare(q.name, !q.exclusive, false, q.exclusive, false, q.args)
	return err
}

func (q queue) find(ch *amqp.Channel) error {
	_, err := ch.QueueDeclarePassive(q.name, true, false, false, false, nil)
	return err
}

func (q queue) ensure(ctx context.Context, w *wire.Conn, _ bool) (bool, error) {
	if q.exclusive { // nobody can make it beforehand
		return false, w.Do(ctx, q.declare)
	}
	denied, err := declareOrFind(ctx, w, q.theirs, q.mustBeSeen, q.declare, q.find)
	_, text := wire.Refusal(err)
	switch arg := differingArg(err); {
	case slices.Contains(timeoutArgs, arg):
	case arg != "" && q.otherwise != nil:
		return q.otherwise.ensure(ctx, w, false)
	case arg == "x-max-length" && strings.Contains(text, fmt.Sprint(orderedLength)):
		if q.shared {
			return false, fmt.Errorf("%w: the group is ordered, and a group cannot change mode", driver.ErrInvalid)
		}
	case arg == "" || q.differences == nil || slices.Contains(vitalArgs, arg):
		return denied, err
	default:
		q.differences.Warn("mq: using a queue that was declared with other arguments; any that drop messages still will", "queue", q.name, "difference", text)
	}
	return false, nil
}

// differingArg names the first argument in which a declaration differs from the queue.
func differingArg(err error) string {
	_, text := wire.Refusal(err)
	_, rest, _ := strings.Cut(text, "inequivalent arg '")
	arg, _, _ := strings.Cut(rest, "'")
	return arg
}

func (q queue) describe() driver.Resource {
	return describe("queue", q.name, q.theirs, []string{"durable"}, q.args)
}

type binding struct {
	from, to, key string
	toExchange    bool
}

// ensure trusts whoever provisioned the two ends to have bound them, since AMQP
// cannot look for a binding.
func (b binding) ensure(ctx context.Context, w *wire.Conn, restricted bool) (bool, error) {
	err := w.Do(ctx, func(ch *amqp.Channel) error {
		if b.toExchange {
			return ch.ExchangeBind(b.to, b.key, b.from, false, nil)
		}
		return ch.QueueBind(b.to, b.key, b.from, false, nil)
	})
	if restricted && refused(err, amqp.AccessRefused) {
		return true, nil
	}
	return false, err
}

func (b binding) describe() driver.Resource {
	kind := "queue"
	if b.toExchange {
		kind = "exchange"
	}
	return driver.Resource{Kind: "binding", Name: b.from + " -> " + b.to, Detail: fmt.Sprintf("to the %s, routing key %q", kind, b.key)}
}

func describe(kind, name string, theirs bool, traits []string, args amqp.Table) driver.Resource {
	if theirs {
		return driver.Resource{Kind: kind, Name: name, Detail: "exists already, and is left as it is"}
	}
	for _, key := range slices.Sorted(maps.Keys(args)) {
		traits = append(traits, fmt.Sprintf("%s=%v", key, args[key]))
	}
	return driver.Resource{Kind: kind, Name: name, Detail: strings.Join(traits, ", ")}
}
