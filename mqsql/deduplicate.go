package mqsql

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/backoff"
)

var errClaimLost = fmt.Errorf("%w: mqsql could not renew its claim on the message", mq.ErrLeaseLost)

// Deduplicate is an [mq.Middleware] that finishes a message without a call to next
// if next has handled its topic, group and ID with success within [WithRetention]. A
// duplicate that arrives while next runs is snoozed until the outcome is known.
//
// Unlike [Store.Inbox] it holds no transaction or connection while next runs, so a
// crash just after the work repeats that work. An attempt that fails, or whose
// context ends before next returns, is never recorded as done.
func (s *Store) Deduplicate(next mq.Handler) mq.Handler {
	return mq.HandlerFunc(func(ctx context.Context, d *mq.Delivery) error {
		if d.ID == "" {
			return mq.Permanent(errors.New("mqsql: Deduplicate needs a message ID to tell duplicates by"))
		}
		c := claim{Store: s, id: inboxID(d), holder: mq.NewID()}
		switch holder, err := c.take(ctx); {
		case err != nil:
			return s.failedInVersion2("claim the message", err)
		case holder == c.holder:
			return c.handle(ctx, next, d)
		case holder == holderDone:
			return nil
		}
		return mq.Snooze(s.lease / 4)
	})
}

// claim is one attempt's right to handle a message. Its created_at is its last renewal.
type claim struct {
	*Store
	id     []byte
	holder string
}

const (
	holderDone    = "" // part of the stored format
	holderUnknown = "?"

	insertClaim = "{insert new} INTO {claims} (id, created_at, holder) VALUES (?, {now}, ?) {unless present}"
	updateClaim = "UPDATE {claims} SET created_at = {now}, holder = ? WHERE id = ?"
)

// take claims the message unless it is done or another's, and returns its holder.
func (c claim) take(ctx context.Context) (holder string, err error) {
	taken, err := c.exec(ctx, c.db, insertClaim, c.id, c.holder)
	if err == nil && taken == 0 {
		taken, err = c.exec(ctx, c.db, updateClaim+" AND holder <> '' AND created_at < {now} - ?", c.holder, c.id, c.lease.Milliseconds())
	}
	if err != nil || taken > 0 {
		return c.holder, err
	}
	err = c.queryRow(ctx, "SELECT holder FROM {claims} WHERE id = ?", c.id).Scan(&holder)
	if errors.Is(err, sql.ErrNoRows) { // its holder has just failed
		return holderUnknown, nil
	}
	return holder, err
}

func (c claim) handle(ctx context.Context, next mq.Handler, d *mq.Delivery) error {
	ctx, end := context.WithCancelCause(ctx)
	go c.renew(ctx, end)
	succeeded := false
	settle := func() {
		end(nil)
		c.release(ctx, succeeded)
	}
	defer func() { settle() }() // after a panic too

	err := next.HandleMessage(ctx, d)
	if d.IsAutoResponseDisabled() && !d.HasResponded() { // the context ends with the answer
		later := settle
		settle = func() {}
		context.AfterFunc(ctx, func() {
			response, answered := d.Response()
			succeeded = answered && response.Action == mq.ActionFinish
			later()
		})
		return err
	}
	if response, answered := d.Response(); answered {
		succeeded = err == nil && response.Action == mq.ActionFinish
		return err
	}
	err = cmp.Or(err, context.Cause(ctx))
	succeeded = err == nil
	return err
}

// renew keeps the claim until ctx ends, and ends it if the claim may have lapsed.
func (c claim) renew(ctx context.Context, end context.CancelCauseFunc) {
	lapse := time.AfterFunc(c.lease, func() { end(errClaimLost) })
	defer lapse.Stop()
	for backoff.Sleep(ctx, c.lease/4) == nil {
		began := time.Now()
		brief, cancel := context.WithTimeout(ctx, c.lease/2)
		held, err := c.exec(brief, c.db, updateClaim+" AND holder = ?", c.holder, c.id, c.holder)
		cancel()
		if err == nil && held == 0 {
			end(errClaimLost)
		} else if err == nil {
			lapse.Reset(c.lease - time.Since(began))
		}
	}
}

// release records the work as done, or frees the message for another attempt. A failure
// is only logged: the claim lapses, and an error would repeat work that has succeeded.
func (c claim) release(ctx context.Context, succeeded bool) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.lease)
	defer cancel()
	err := c.persist(ctx, func(ctx context.Context) error {
		if !succeeded {
			_, err := c.exec(ctx, c.db, "DELETE FROM {claims} WHERE id = ? AND holder = ?", c.id, c.holder)
			return err
		}
		marked, err := c.exec(ctx, c.db, updateClaim, holderDone, c.id)
		if err == nil && marked == 0 {
			_, err = c.exec(ctx, c.db, insertClaim, c.id, holderDone)
		}
		return err
	})
	if err != nil {
		c.log.Warn("mqsql: the outcome of a message was not recorded; a duplicate will be handled", "message", string(c.id), "error", err)
		return
	}
	c.pruneIfDue(ctx, &c.claimPruning, c.pruneClaims)
}
