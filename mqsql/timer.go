package mqsql

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/origin"
)

// maxTimerName leaves room for a time in the ID of a periodic job's message.
const maxTimerName = 200

// SetTimer has a [Store.Relay] publish msg after its Delay or at its DeliverAt, which
// may be more than a year away, provided that tx commits. It replaces any timer of
// the same name, which is 1 to 200 bytes of UTF-8.
func (s *Store) SetTimer(ctx context.Context, tx Execer, name, topic string, msg mq.Message) error {
	if err := cmp.Or(
		require(msg.Delay >= 0, "a timer's delay must not be negative"),
		require(msg.Delay == 0 || msg.DeliverAt.IsZero(), "a message has Delay or DeliverAt, not both"),
	); err != nil {
		return err
	}
	t := timer{name: name, due: msg.DeliverAt, delay: msg.Delay}
	msg.Delay, msg.DeliverAt = 0, time.Time{}
	return s.setTimer(ctx, tx, t, row{topic: topic, msg: msg})
}

// SetPeriodic has a [Store.Relay] publish msg at each time of a cron expression, once
// among all processes, until [Store.CancelTimer]. Each message's ID is the name, "@"
// and that time. Occurrences that are missed while no relay runs fire as one.
//
// The expression has five fields, or six with seconds first, or is a word such as
// "@daily" or "@every 90m". It is in UTC unless it begins as "CRON_TZ=Europe/Berlin ".
//
// Every process may call it as it starts: that replaces the message, and keeps the
// next occurrence unless the expression has changed.
func (s *Store) SetPeriodic(ctx context.Context, tx Execer, name, expression, topic string, msg mq.Message) error {
	if err := require(msg.ID == "" && msg.Delay == 0 && msg.DeliverAt.IsZero() && msg.ExpiresAt.IsZero(),
		"the message of a periodic job has no ID, Delay, DeliverAt or ExpiresAt"); err != nil {
		return err
	}
	t := timer{name: name, cron: normalCron(expression)}
	var err error
	if t.due, err = nextOccurrence(t.cron, time.Now()); err != nil {
		return fmt.Errorf("%w: the cron expression %q: %w", mq.ErrInvalid, expression, err)
	}
	msg.ID = mq.NewID() // for the middleware alone
	return s.setTimer(origin.With(ctx, origin.Origin{ID: msg.ID, Periodic: true}), tx, t, row{topic: topic, msg: msg})
}

// MoveTimer changes when a timer, or a periodic job's next occurrence, is due. It
// reports false, and does nothing, if the timer has fired or was never set.
func (s *Store) MoveTimer(ctx context.Context, tx Execer, name string, at time.Time) (pending bool, err error) {
	if err := checkTimerName(name); err != nil {
		return false, err
	}
	// The time is one that it cannot have already, as MySQL counts only changed rows.
	due := ceilMilli(at)
	moved, err := s.exec(ctx, tx, "UPDATE {timers} SET due_at = CASE due_at WHEN ? THEN due_at + 1 ELSE ? END WHERE name = ?", due, due, []byte(name))
	return moved > 0, s.failedInVersion2("move a timer", err)
}

// CancelTimer removes a timer or a periodic job. If it reports true and tx commits,
// the timer never fires. False means that it has fired or was never set.
func (s *Store) CancelTimer(ctx context.Context, tx Execer, name string) (pending bool, err error) {
	if err := checkTimerName(name); err != nil {
		return false, err
	}
	deleted, err := s.exec(ctx, tx, "DELETE FROM {timers} WHERE name = ?", []byte(name))
	return deleted > 0, s.failedInVersion2("cancel a timer", err)
}

// timer is a row of the timers, without its message.
type timer struct {
	name  string
	cron  string // empty unless it is periodic
	due   time.Time
	delay time.Duration // by the database's clock, where due is zero
}

func (s *Store) setTimer(ctx context.Context, tx Execer, t timer, r row) (err error) {
	if err := checkTimerName(t.name); err != nil {
		return err
	}
	waiting, err := s.compose(ctx, &r, nil)
	defer func() {
		for _, done := range slices.Backward(waiting) {
			done(err)
		}
	}()
	if err != nil {
		return err
	}
	message, _, err := r.encode()
	if err != nil {
		return err
	}
	due, millis := "?", ceilMilli(t.due)
	if t.due.IsZero() {
		due, millis = "{now} + ?", t.delay.Milliseconds()+2 // both are rounded down
	}
	_, err = s.exec(ctx, tx, "INSERT INTO {timers} (name, due_at, cron, "+messageColumns+") VALUES (?, "+due+", ?, ?, ?, ?, ?, ?, ?) "+s.sql.replaceTimer(),
		append([]any{[]byte(t.name), millis, []byte(t.cron)}, message...)...)
	return s.failedInVersion2("set a timer", err)
}

// replaceTimer assigns due_at first, since MySQL's later assignments see the earlier ones.
func (s statements) replaceTimer() string {
	inserted := func(column string) string { return fmt.Sprintf(s.inserted, column) }
	clause := s.replaceByName + " due_at = CASE WHEN LENGTH({timers}.cron) > 0 AND {timers}.cron = " + inserted("cron") +
		" THEN {timers}.due_at ELSE " + inserted("due_at") + " END"
	for column := range strings.SplitSeq("cron, "+messageColumns, ", ") {
		clause += ", " + column + " = " + inserted(column)
	}
	return clause
}

func checkTimerName(name string) error {
	return require(name != "" && len(name) <= maxTimerName && utf8.ValidString(name), "a timer's name is 1 to 200 bytes of UTF-8")
}

func ceilMilli(t time.Time) int64 { return max(t.Add(time.Millisecond-1).UnixMilli(), 0) }
