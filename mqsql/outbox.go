package mqsql

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/origin"
	"github.com/mq/mq/internal/stored"
)

// One insert stays within every database's limits on parameters and packets.
const (
	maxInsertRows  = 100
	maxInsertBytes = 1 << 20
)

// Enqueue writes msg to the outbox in tx, and returns its ID. Once tx has committed,
// a [Store.Relay] publishes it, at least once. No broker is needed until then. Its
// timestamp and any delay are from this call. msg is not changed.
//
// Messages of one topic and key are published in the order of their enqueueing,
// unless their transactions overlap. To order those too, lock the row that the key
// stands for before this call, as an UPDATE of it does.
func (s *Store) Enqueue(ctx context.Context, tx Execer, topic string, msg mq.Message) (id string, err error) {
	ids, err := s.enqueue(ctx, tx, topic, []mq.Message{msg}, func(_ int, err error) error { return err })
	if err != nil {
		return "", err
	}
	return ids[0], nil
}

// EnqueueBatch is [Store.Enqueue] for many messages, in few statements. If one is
// invalid none is written, and the error gives its index. After any other error,
// roll tx back.
func (s *Store) EnqueueBatch(ctx context.Context, tx Execer, topic string, msgs []mq.Message) (ids []string, err error) {
	return s.enqueue(ctx, tx, topic, msgs, func(i int, err error) error { return fmt.Errorf("message %d: %w", i, err) })
}

// enqueue has blame word the error of a bad message.
func (s *Store) enqueue(ctx context.Context, tx Execer, topic string, msgs []mq.Message, blame func(int, error) error) (ids []string, err error) {
	var waiting []func(error)
	defer func() {
		for _, done := range slices.Backward(waiting) {
			done(err)
		}
	}()
	now := time.Now()
	rows := make([]row, len(msgs))
	for i, msg := range msgs {
		rows[i] = row{topic: topic, msg: msg}
		if waiting, err = s.compose(ctx, &rows[i], waiting); err != nil {
			return nil, blame(i, err)
		}
		ids = append(ids, rows[i].msg.ID)
	}
	for len(rows) > 0 {
		written, err := s.insert(ctx, tx, rows, now)
		if err != nil {
			return nil, fmt.Errorf("mqsql: enqueue: %w", err)
		}
		rows = rows[written:]
	}
	return ids, nil
}

// compose gives r's message its ID, passes it through the middleware and checks it.
// It adds to waiting those that want to hear the result.
func (s *Store) compose(ctx context.Context, r *row, waiting []func(error)) ([]func(error), error) {
	topic, msg, generated := r.topic, &r.msg, ""
	if msg.ID == "" {
		generated = mq.NewID()
		msg.ID = generated
	}
	if len(s.middleware) > 0 {
		headers := map[string]string{}
		maps.Copy(headers, msg.Headers)
		msg.Headers = headers
	}
	for _, middleware := range s.middleware {
		done, err := middleware(ctx, topic, msg)
		if done != nil {
			waiting = append(waiting, done)
		}
		if err != nil {
			return waiting, err
		}
	}
	r.generatedID = msg.ID == generated
	return waiting, msg.Validate(topic)
}

// insert writes as many of rows as suit one statement.
func (s *Store) insert(ctx context.Context, tx Execer, rows []row, now time.Time) (written int, err error) {
	var args []any
	size := 0
	for _, r := range rows[:min(len(rows), maxInsertRows)] {
		values, bytes, err := r.encode()
		if err != nil {
			return 0, err
		}
		if size += bytes; size > maxInsertBytes && written > 0 {
			break
		}
		args = append(append(args, deliverAt(&r.msg, now)), values...)
		written++
	}
	values := strings.Repeat(", ({now}, ?, ?, ?, ?, ?, ?, ?)", written)[len(", "):]
	_, err = s.exec(ctx, tx, "INSERT INTO {outbox} (enqueued_at, deliver_at, "+messageColumns+") VALUES "+values, args...)
	return written, err
}

// messageColumns are the same in the outbox and in the timers.
const messageColumns = "topic, message_id, message_key, tag, headers, body"

// encode returns the values of messageColumns, and roughly their size.
func (r *row) encode() (values []any, size int, err error) {
	msg, headers := r.msg, []byte{}
	if !msg.ExpiresAt.IsZero() {
		msg.Headers = stored.With(msg.Headers, map[string]string{stored.Expires: stored.FormatTime(msg.ExpiresAt)})
	}
	if len(msg.Headers) > 0 {
		if headers, err = json.Marshal(msg.Headers); err != nil {
			return nil, 0, err
		}
	} else if !r.generatedID && looksGenerated(msg.ID) {
		headers = []byte("{}")
	}
	if msg.Body == nil {
		msg.Body = []byte{} // nil would be NULL
	}
	return []any{r.topic, []byte(msg.ID), []byte(msg.Key), []byte(msg.Tag), headers, msg.Body}, len(headers) + len(msg.Body), nil
}

// deliverAt is 0 for no delay. It rounds up, so that a message is never early.
func deliverAt(msg *mq.Message, now time.Time) int64 {
	due := msg.DeliverAt
	if due.IsZero() {
		due = now.Add(msg.Delay)
	}
	if !due.After(now) {
		return 0
	}
	return ceilMilli(due)
}

// row is a message in the outbox.
type row struct {
	seq         int64
	topic       string
	msg         mq.Message
	enqueuedAt  time.Time
	generatedID bool
	size        int   // in memory, roughly
	broken      error // why it cannot be read, after an edit by hand
}

// rowOverhead is what a row takes in memory besides its headers and body.
const rowOverhead = 256

// looksGenerated reports whether id has the form of [mq.NewID]. Such an ID is the
// library's own in a row whose headers are empty. For a user's they are at least {}.
func looksGenerated(id string) bool {
	return len(id) == 32 && strings.Trim(id, "0123456789abcdef") == ""
}

// withOrigin returns the context to publish r in.
func (r *row) withOrigin(ctx context.Context, chain *origin.Chain) context.Context {
	return origin.With(ctx, origin.Origin{ID: r.msg.ID, Generated: r.generatedID, Timestamp: r.enqueuedAt, Chain: chain})
}

// load returns those of the rows that still exist.
func (s *Store) load(ctx context.Context, seqs []int64) (map[int64]*row, error) {
	loaded := make(map[int64]*row, len(seqs))
	if len(seqs) == 0 {
		return loaded, nil
	}
	condition, args := among(s.sql, "seq", seqs)
	return loaded, s.query(ctx, func(rows *sql.Rows) error {
		var r row
		var enqueued, due int64
		var headers []byte
		if err := rows.Scan(&r.seq, &enqueued, &due, &r.topic, &r.msg.ID, &r.msg.Key, &r.msg.Tag, &headers, &r.msg.Body); err != nil {
			return err
		}
		r.enqueuedAt, r.size = time.UnixMilli(enqueued), rowOverhead+len(headers)+len(r.msg.Body)
		r.generatedID = len(headers) == 0 && looksGenerated(r.msg.ID)
		if due != 0 {
			r.msg.DeliverAt = time.UnixMilli(due)
		}
		if len(headers) > 0 {
			if err := json.Unmarshal(headers, &r.msg.Headers); err != nil {
				r.broken = fmt.Errorf("%w: the stored headers: %w", mq.ErrInvalid, err)
			}
		}
		if text, expires := r.msg.Headers[stored.Expires]; expires {
			r.msg.ExpiresAt = stored.ParseTime(text)
			delete(r.msg.Headers, stored.Expires)
		}
		loaded[r.seq] = &r
		return nil
	}, "SELECT seq, enqueued_at, deliver_at, topic, message_id, message_key, tag, headers, body FROM {outbox} WHERE "+condition, args...)
}
