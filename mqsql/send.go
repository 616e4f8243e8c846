package mqsql

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/origin"
)

// FenceHeader is added by [Store.Send] to a message whose ID the caller chose. Such
// an ID may repeat, so the header names the transaction in its place.
const FenceHeader = "mqsql-fence"

const (
	// maxCheckWait is how long a check waits for a transaction that is still open.
	maxCheckWait = 2 * time.Second

	// claimWindow is how long after Send began its transaction may still claim the
	// ID. Being well inside any retention, it lets a checker's fence be pruned.
	claimWindow = minRetention / 2

	outcomeCommit   = "commit"
	outcomeRollback = "rollback"
)

// fence names one transaction. The transaction and its checker each try to insert
// the row of that name, and the database lets only one of them.
type fence struct {
	id        string
	createdAt int64 // also in the id, so that both agree on it whatever their clocks say
}

// fencePattern is stored in brokers, and must never change.
var fencePattern = regexp.MustCompile(`^sql-(\d{1,18})-([0-9a-f]{32})$`)

// A fence whose digits begin with topicMark is for one topic, whose checksum follows.
// A delivery that is forwarded keeps its ID and headers, and must not pass for the
// transaction that first sent it. Both are stored in brokers, and must never change.
const topicMark = "00000001"

// A fence that begins with tokenMark is also its transaction's token, which a forward
// does not keep even on the same topic. It is stored in brokers, and must never change.
const tokenMark = "sql-0"

func topicDigits(topic string) string {
	return fmt.Sprintf("%s%08x", topicMark, crc32.ChecksumIEEE([]byte(topic)))
}

func newFence(now time.Time, topic string) fence {
	return fence{fmt.Sprintf("%s%d-%s%.16s", tokenMark, now.UnixMilli(), topicDigits(topic), mq.NewID()), now.UnixMilli()}
}

func fenceOf(p *mq.Prepared) (fence, error) {
	id := cmp.Or(p.Headers[FenceHeader], p.ID)
	if fencePattern.MatchString(p.Token) && strings.HasPrefix(p.Token, tokenMark) {
		id = p.Token // a middleware may have replaced the ID
	}
	match := fencePattern.FindStringSubmatch(id)
	if match == nil || strings.HasPrefix(match[2], topicMark) && !strings.HasPrefix(match[2], topicDigits(p.Topic)) ||
		strings.HasPrefix(id, tokenMark) && p.Token != "" && p.Token != id {
		return fence{}, errors.New("mqsql: the message did not come from Store.Send, so its outcome is not recorded here")
	}
	createdAt, err := strconv.ParseInt(match[1], 10, 64)
	return fence{match[0], createdAt}, err
}

// mark has msg carry f, and leaves the caller's headers as they were.
func (f fence) mark(msg *mq.Message) {
	if msg.ID == "" {
		msg.ID = f.id
	}
	if _, forwarded := msg.Headers[FenceHeader]; forwarded || msg.ID != f.id {
		headers := map[string]string{}
		maps.Copy(headers, msg.Headers)
		headers[FenceHeader] = f.id
		msg.Headers = headers
	}
}

// Send publishes msg if and only if work commits. It prepares the message, runs
// work in a new transaction, and commits first that and then the message. producer
// must have [Store.Check] as its checker. work neither commits nor rolls back tx.
//
// Nil means that the transaction committed and the message will be delivered. An
// error from work rolls both back, and is returned as it is. [mq.ErrTxAborted]
// means that the checker got there before work began. After [mq.ErrUnconfirmed]
// the transaction may have committed, and the message will do as it did.
func (s *Store) Send(ctx context.Context, producer mq.TxProducer, topic string, msg mq.Message,
	work func(ctx context.Context, tx *sql.Tx, id string) error,
) (id string, err error) {
	if err := require(producer != nil && work != nil, "Send needs a producer and the work"); err != nil {
		return "", err
	}
	f := newFence(time.Now(), topic)
	f.mark(&msg)
	sending := origin.With(ctx, origin.Origin{ID: msg.ID, Generated: msg.ID == f.id, Token: f.id})

	var failure error
	id, err = producer.Send(sending, topic, msg, func(ctx context.Context, id string) error {
		ctx = origin.With(ctx, origin.Origin{}) // the work may send another message of this ID
		var state mq.TxState
		state, failure = s.runFenced(ctx, f, func(tx *sql.Tx) error { return work(ctx, tx, id) })
		switch state {
		case mq.TxCommit:
			return nil
		case mq.TxRollback:
			return mq.Permanent(failure)
		default:
			return mq.ErrUnconfirmed // not the failure, which may itself be Permanent
		}
	})
	if err != nil {
		// Without our Permanent, which would dead-letter the message of a handler that returned it.
		return id, cmp.Or(failure, err)
	}
	s.pruneIfDue(ctx, &s.fencePruning, s.pruneFences)
	return id, nil
}

// runFenced runs work in a transaction that claims f, and says what became of it.
func (s *Store) runFenced(ctx context.Context, f fence, work func(*sql.Tx) error) (mq.TxState, error) {
	tx, err := s.db.BeginTx(ctx, &sql.TxOptions{Isolation: s.isolation})
	if err != nil {
		return mq.TxRollback, fmt.Errorf("mqsql: begin: %w", err)
	}
	defer tx.Rollback() //nolint:errcheck // it fails after a commit

	claimed, err := s.claim(ctx, tx, f, outcomeCommit)
	if err != nil {
		return mq.TxRollback, fmt.Errorf("mqsql: record the transaction: %w", err)
	}
	if !claimed || time.Since(time.UnixMilli(f.createdAt)) > claimWindow {
		return mq.TxRollback, fmt.Errorf("%w: it was too slow to begin", mq.ErrTxAborted)
	}
	if err = work(tx); err == nil {
		if err = tx.Commit(); err == nil {
			return mq.TxCommit, nil
		}
		err = fmt.Errorf("mqsql: commit: %w", err)
	} else if tx.Rollback() == nil {
		return mq.TxRollback, err
	}

	// A commit that reported failure may have happened, and only the database knows.
	state, _ := s.outcome(context.WithoutCancel(ctx), f)
	if state == mq.TxUnknown {
		err = fmt.Errorf("%w: %w", mq.ErrUnconfirmed, err)
	}
	return state, err
}

func (s *Store) claim(ctx context.Context, on Execer, f fence, outcome string) (bool, error) {
	inserted, err := s.exec(ctx, on, "{insert new} INTO {fences} (id, created_at, outcome) VALUES (?, ?, ?) {unless present}",
		[]byte(f.id), f.createdAt, outcome)
	return inserted == 1, err
}

// Check is the [mq.Checker] for the messages of [Store.Send]. It answers
// TxRollback only once it has made sure that the transaction can never commit,
// and TxUnknown while that is still open.
//
// It does not guess. For a message that was prepared in any other way, or whose
// record may have been pruned, it returns an error, and the message ends up in
// the [mq.ParkedTopic].
func (s *Store) Check(ctx context.Context, p *mq.Prepared) (mq.TxState, error) {
	f, err := fenceOf(p)
	if err != nil {
		return mq.TxUnknown, err
	}
	return s.outcome(ctx, f)
}

func (s *Store) outcome(ctx context.Context, f fence) (mq.TxState, error) {
	brief, cancel := context.WithTimeout(ctx, maxCheckWait)
	defer cancel()
	if _, err := s.claim(brief, s.db, f, outcomeRollback); err != nil {
		if brief.Err() != nil {
			return mq.TxUnknown, ctx.Err()
		}
		return mq.TxUnknown, fmt.Errorf("mqsql: fence the transaction: %w", err)
	}

	// Pruning raises the horizon before it deletes, so a fence that took the place
	// of a pruned commit is always seen to lie behind it.
	var outcome string
	var horizon int64
	err := s.queryRow(brief, "SELECT f.outcome, s.pruned_before FROM {fences} f, {state} s WHERE f.id = ?", []byte(f.id)).Scan(&outcome, &horizon)
	switch {
	case err != nil:
		return mq.TxUnknown, fmt.Errorf("mqsql: read the transaction's outcome: %w", err)
	case outcome == outcomeCommit:
		return mq.TxCommit, nil
	case f.createdAt < horizon:
		return mq.TxUnknown, errors.New("mqsql: the transaction is older than the retention, so its record may have been pruned")
	}
	return mq.TxRollback, nil
}
