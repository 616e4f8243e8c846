package mq

import (
	"cmp"
	"context"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/origin"
	"github.com/mq/mq/internal/running"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/txn"
)

// TxProducer joins a producer group, whose members resolve one another's undecided
// messages with check. Start one when the process starts, even if it may send
// nothing, so that what an earlier process left is resolved. ctx bounds this call alone.
func (c *Client) TxProducer(ctx context.Context, group string, check Checker, opts ...TxOption) (TxProducer, error) {
	cfg := txn.Config{
		Group: group, Check: check.ask, CheckAfter: 30 * time.Second, ParkAfter: 24 * time.Hour,
		Conn: c.conn, Caps: c.caps, Publisher: c.publisher, Subscribe: c.broker.Subscribe, Log: c.settings.Logger,
		OnClosed: func(p *txn.Producer) { c.services.Remove(p) },
	}
	err := cmp.Or(driver.CheckName("producer group", group), require(check != nil, "TxProducer needs a checker"), apply(&cfg, opts...))
	if err != nil {
		return nil, err
	}
	p, err := running.Start(ctx, &c.services, func() (*txn.Producer, error) { return txn.Join(ctx, cfg) })
	if err != nil {
		return nil, err
	}
	return txProducer{p, c}, nil
}

// TxProducer publishes a message if and only if some local work commits.
type TxProducer interface {
	// Prepare stores a message that no consumer sees until it is committed. If
	// it is left undecided, the group's [Checker] decides.
	Prepare(ctx context.Context, topic string, msg Message) (Tx, error)

	// Send prepares a message, runs local with its ID, and commits if that returns
	// nil. local records [TxToken] for the checker. An error from local leaves the
	// decision to the checker, since a database commit that reported failure may
	// have happened; [Permanent] rolls back at once.
	//
	// Once local has returned nil, Send returns nil, or [ErrTxAborted] if it knows
	// that the checker rolled back. It never invites a repeat of committed work.
	Send(ctx context.Context, topic string, msg Message, local func(ctx context.Context, id string) error) (id string, err error)

	// Shutdown waits for the calls under way and leaves the group. Undecided
	// transactions are left to the group's other members, present or future.
	Shutdown(ctx context.Context) error
}

// Tx is a prepared message. The first decision on it stands.
type Tx interface {
	// ID is the message's ID.
	ID() string

	// Commit publishes the message; nil means that the broker confirmed it. After
	// [ErrTxAborted] it is never delivered. After any other error, call Commit
	// again or leave it to the checker.
	Commit(ctx context.Context) error

	// Rollback discards the message. Call it only when the local work certainly
	// did not commit.
	Rollback(ctx context.Context, reason string) error
}

// Checker says what became of the local work behind a message that was left
// undecided, perhaps by another process. It must answer [TxUnknown] while that
// work could still commit. An error or a panic counts as TxUnknown.
type Checker func(ctx context.Context, p *Prepared) (TxState, error)

// Prepared is an undecided message.
type Prepared struct {
	Message
	Topic string
	// Token is what [TxToken] gave the local work.
	Token      string
	PreparedAt time.Time
}

type txTokenKey struct{}

// TxToken returns, for the context of [TxProducer.Send]'s local work, what names that
// one call. The work records it, and the [Checker] looks for [Prepared.Token]. It is
// the message's ID if mq chose that; an ID of your own may be sent twice.
func TxToken(ctx context.Context) string {
	token, _ := ctx.Value(txTokenKey{}).(string)
	return token
}

// TxTokenOf is [TxToken] for the result of [TxProducer.Prepare].
func TxTokenOf(t Tx) string {
	if x, ours := t.(*txn.Tx); ours {
		return x.Token()
	}
	return t.ID()
}

// TxState is a [Checker]'s answer.
type TxState int

const (
	// TxUnknown means ask again later.
	TxUnknown TxState = iota
	// TxCommit means that the local work committed: deliver the message.
	TxCommit
	// TxRollback means that the local work did not commit and never will.
	TxRollback
)

// String returns "unknown", "commit" or "rollback".
func (s TxState) String() string {
	switch s {
	case TxCommit:
		return "commit"
	case TxRollback:
		return "rollback"
	default:
		return "unknown"
	}
}

// TxOption configures a [TxProducer].
type TxOption func(*txn.Config) error

// WithCheckAfter sets how old an undecided message must be before this producer's
// checker is asked about it. The default is 30 s.
func WithCheckAfter(d time.Duration) TxOption {
	return func(s *txn.Config) error {
		s.CheckAfter = d
		return require(0 < d && d <= MaxDelay, "WithCheckAfter needs a positive time of at most a year")
	}
}

// WithParkAfter sets the age at which a message whose outcome the checker still
// does not know is logged and moved to the [ParkedTopic]. The default is 24 hours.
func WithParkAfter(d time.Duration) TxOption {
	return func(s *txn.Config) error {
		s.ParkAfter = d
		return require(d > 0, "WithParkAfter needs a positive time")
	}
}

// ParkedTopic names the dead-letter topic that holds the messages of a producer
// group whose outcome stayed unknown past [WithParkAfter]. [Client.DeadLetters]
// lists them, and [Client.Redrive] has the checker asked again.
func ParkedTopic(producerGroup string) string {
	return stored.DeadLetters(stored.Halves(producerGroup)).Topic
}

func (check Checker) ask(ctx context.Context, half *driver.Message, topic, token string) (txn.Verdict, error) {
	state, err := check(ctx, &Prepared{Message: fromWire(half), Topic: topic, Token: token, PreparedAt: half.Timestamp})
	return txn.Verdict(state), err
}

type txProducer struct {
	*txn.Producer
	client *Client
}

func (p txProducer) compose(ctx context.Context, topic string, msg *Message) txn.Compose {
	return func(out *driver.Outgoing) (token string, report func(error), err error) {
		token = origin.Of(ctx, msg.ID).Token
		report, err = p.client.compose(ctx, topic, msg, time.Now(), out)
		return token, report, err
	}
}

func (p txProducer) Prepare(ctx context.Context, topic string, msg Message) (Tx, error) {
	x, err := p.Producer.Prepare(ctx, p.compose(ctx, topic, &msg))
	if err != nil {
		return nil, err
	}
	return x, nil
}

func (p txProducer) Send(ctx context.Context, topic string, msg Message, local func(ctx context.Context, id string) error) (string, error) {
	if err := require(local != nil, "Send needs the local work"); err != nil {
		return "", err
	}
	var failure error
	err := p.Producer.Send(ctx, p.compose(ctx, topic, &msg), func(x *txn.Tx) txn.Verdict {
		switch failure = local(context.WithValue(ctx, txTokenKey{}, x.Token()), x.ID()); ResponseTo(failure).Action {
		case ActionFinish:
			return txn.Commit
		case ActionReject:
			return txn.Rollback
		}
		return txn.Unknown
	})
	return msg.ID, cmp.Or(failure, err)
}
