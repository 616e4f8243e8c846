package mqsql

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq/internal/backoff"
)

const (
	maxErrorSize = 1 << 10

	// A message that a full queue rejected has reached the other groups, and each retry
	// reaches them again. So its wait starts longer, and grows fourfold.
	rejectedWait    = 10 * time.Second
	maxRejectedWait = 24 * time.Hour
)

var holdBackoff = backoff.Policy{First: time.Second, Max: 5 * time.Minute}

// hold stops a key whose first row failed. The key's rows are marked with its id,
// which takes them out of the relay's way however many they are, and only the first
// is tried again. When that is confirmed, or none is left, the hold is lifted.
type hold struct {
	id       int64 // the seq of the row that first failed
	attempts int
}

// updateHolds places, prolongs or lifts the holds on keys, as their publishing went.
// It takes few statements, since a whole batch may have failed.
func (t *term) updateHolds(ctx context.Context, tx Execer, ended []*keyBatch) error {
	var outdated []int64
	var placed [][]any
	holdOf := map[int64]int64{} // by seq
	for _, k := range ended {
		h := k.hold
		switch {
		case k.retry && k.confirmed == len(k.rows):
			outdated = append(outdated, h.id)
			if k.confirmed == 1 && k.orderKey == orderKeyOf(k.rows[0].seq, "", "") {
				continue // no row is behind one with no key
			}
			if _, err := t.exec(ctx, tx, "UPDATE {outbox} {by hold} SET hold = 0 WHERE hold = ?", h.id); err != nil {
				return err
			}
			continue
		case k.failed():
			seq := k.rows[k.confirmed].seq
			if h.id == 0 {
				h.id, holdOf[seq] = seq, seq
			}
			attempts, wait := t.backOff(k)
			reason := k.failure.Error()
			reason = strings.ToValidUTF8(reason[:min(len(reason), maxErrorSize)], "")
			outdated = append(outdated, h.id)
			placed = append(placed, []any{h.id, []byte(k.orderKey), seq, attempts, wait.Milliseconds(), []byte(reason)})
		}
		for _, seq := range k.waiting {
			holdOf[seq] = h.id
		}
	}

	if err := deleteRows(ctx, t.Store, tx, "{holds}", "id", outdated); err != nil {
		return err
	}
	for part := range slices.Chunk(placed, maxInsertRows) {
		values := strings.Repeat(", (?, ?, ?, ?, {now} + ?, ?)", len(part))[len(", "):]
		if _, err := t.exec(ctx, tx, "INSERT INTO {holds} (id, lane, seq, attempts, retry_at, last_error) VALUES "+values, slices.Concat(part...)...); err != nil {
			return err
		}
	}
	if len(holdOf) == 0 {
		return nil
	}
	template, args := t.sql.setHolds(holdOf)
	_, err := t.exec(ctx, tx, template, args...)
	return err
}

// backOff returns how many attempts a failed key has used, and the wait for its next.
func (t *term) backOff(k *keyBatch) (attempts int, wait time.Duration) {
	switch attempts = k.hold.attempts; {
	case t.metOutage(k): // which is no fault of this message, and must not delay it afterwards
		return attempts, holdBackoff.First
	case k.rejected():
		return attempts + 1, min(rejectedWait<<(2*min(attempts, 7)), maxRejectedWait)
	}
	return attempts + 1, holdBackoff.After(attempts + 1)
}
