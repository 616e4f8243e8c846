package mqsql

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"

	"github.com/mq/mq"
)

// TxHandler handles a delivery inside a transaction, which it neither commits nor
// rolls back. It answers by what it returns, as an [mq.Handler] does.
type TxHandler func(ctx context.Context, tx *sql.Tx, d *mq.Delivery) error

// Inbox returns a handler whose effects in the database happen once for each
// topic, group and message ID, however often the message arrives within
// [WithRetention]. A duplicate is finished without a call to handle; one that
// arrives while the first is being handled waits for its outcome.
//
// The transaction commits if handle returns nil, and has not requeued or rejected
// the delivery. A Finish is sent only after the commit. To publish as part of the
// transaction, [Store.Enqueue] in tx.
func (s *Store) Inbox(handle TxHandler) mq.Handler {
	return mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		release := d.HoldFinish()
		defer release() // after a panic
		err := s.handleOnce(ctx, d, handle)
		if finished := release(); err != nil && d.IsAutoResponseDisabled() {
			fail(d, err) // the result will be ignored, and a later Finish must not count
		} else if err == nil && finished {
			_ = d.Finish()
		}
		if err != nil {
			return err
		}
		s.pruneIfDue(ctx, &s.inboxPruning, s.pruneInbox)
		return nil
	})
}

func fail(d *mq.Delivery, err error) {
	if r := mq.ResponseTo(err); r.Action == mq.ActionReject {
		_ = d.Reject(err)
	} else {
		_ = d.Requeue(r.Delay)
	}
}

func (s *Store) handleOnce(ctx context.Context, d *mq.Delivery, handle TxHandler) error {
	if d.ID == "" {
		return mq.Permanent(errors.New("mqsql: the inbox needs a message ID to tell duplicates by"))
	}
	tx, err := s.db.BeginTx(ctx, &sql.TxOptions{Isolation: s.isolation})
	if err != nil {
		return fmt.Errorf("mqsql: begin: %w", err)
	}
	defer tx.Rollback() //nolint:errcheck // it fails after a commit

	inserted, err := s.exec(ctx, tx, "{insert new} INTO {inbox} (id, created_at) VALUES (?, {now}) {unless present}", inboxID(d))
	if err != nil {
		return fmt.Errorf("mqsql: record the message: %w", err)
	}
	if inserted == 0 {
		return nil
	}
	if err := handle(ctx, tx, d); err != nil {
		return err
	}
	if response, answered := d.Response(); answered && response.Action != mq.ActionFinish {
		return nil // it is to come again, and must not be taken for a duplicate
	}
	if err := tx.Commit(); err != nil {
		return fmt.Errorf("mqsql: commit: %w", err)
	}
	return nil
}

// inboxID is part of the stored format. No topic or group has a slash or a colon.
func inboxID(d *mq.Delivery) []byte {
	if len(d.ID) > mq.MaxFieldSize { // from another client
		return fmt.Appendf(nil, "%s/%s:%x", d.Topic, d.Group, sha256.Sum256([]byte(d.ID)))
	}
	return []byte(d.Topic + "/" + d.Group + "/" + d.ID)
}
