package mqsql

import (
	"cmp"
	"context"
	"database/sql"
	"slices"
	"strings"
	"time"
)

const (
	// longLane is how many rows of one page make a lane worth looking past.
	longLane = 50

	// A round reads up to maxPages, and stops once it has looked past maxLongLanes.
	maxPages     = 8
	maxLongLanes = 64

	// Looking past a lane reads its whole backlog, so the relay then works for this
	// many times as long before it looks again.
	workPerLook = 4
)

// candidate is a row without its body, which is fetched only if there is room.
type candidate struct {
	seq              int64
	topic, key, lane string
	size             int
	place            int // in its lane, from 0
}

// choose returns the new rows of a batch: of each lane the first few, in order. The
// lanes take turns at the room, so that one key's backlog does not shut out the rest.
func (t *term) choose(ctx context.Context) ([]candidate, error) {
	page, err := t.oldest(ctx, nil)
	if err == nil && !time.Now().Before(t.nextLook) {
		began := time.Now()
		page, err = t.lookPastLongLanes(ctx, page)
		t.nextLook = time.Now().Add(workPerLook * time.Since(began))
	}
	if err != nil {
		return nil, err
	}
	slices.SortFunc(page, func(a, b candidate) int { return cmp.Or(cmp.Compare(a.place, b.place), cmp.Compare(a.seq, b.seq)) })
	taken := 0
	for room := maxBatchBytes; taken < min(len(page), maxBatchRows) && room > 0; taken++ {
		room -= page[taken].size
	}
	return page[:taken], nil
}

// lookPastLongLanes adds the rows that the long lanes of a full page hide. Each page
// starts from the oldest row again, and a lane's rows all come from one page: going
// on from the last could skip a row that has committed meanwhile, and take its successor.
func (s *Store) lookPastLongLanes(ctx context.Context, page []candidate) (_ []candidate, err error) {
	var passed []candidate
	long := map[string]candidate{}
	for pages := 1; len(page) == maxBatchRows && pages < maxPages && len(long) < maxLongLanes; pages++ {
		known := len(long)
		for _, c := range page {
			if c.place == longLane-1 {
				long[c.lane] = c
			}
		}
		if len(long) == known {
			break
		}
		for _, c := range page {
			if _, isLong := long[c.lane]; isLong {
				passed = append(passed, c)
			}
		}
		if page, err = s.oldest(ctx, long); err != nil {
			return nil, err
		}
	}
	return append(passed, page...), nil
}

// oldest returns a page of the rows that are not held, without the lanes in except.
func (s *Store) oldest(ctx context.Context, except map[string]candidate) (page []candidate, err error) {
	var args []any
	for _, c := range except {
		args = append(args, c.topic, []byte(c.key))
	}
	lengths := map[string]int{}
	err = s.query(ctx, func(rows *sql.Rows) error {
		var c candidate
		if err := rows.Scan(&c.seq, &c.topic, &c.key, &c.size); err != nil {
			return err
		}
		c.lane = laneName(c.seq, c.topic, c.key)
		if _, excepted := except[c.lane]; !excepted { // SQLite does not match a key that was edited into text
			c.place = lengths[c.lane]
			lengths[c.lane]++
			page = append(page, c)
		}
		return nil
	}, "SELECT seq, topic, message_key, LENGTH(headers) + LENGTH(body) FROM {outbox} WHERE hold = 0"+
		strings.Repeat(" AND (topic <> ? OR message_key <> ?)", len(except))+" ORDER BY seq LIMIT ?", append(args, maxBatchRows)...)
	return page, err
}
