package mqsql

import (
	"cmp"
	"context"
	"database/sql"
	"maps"
	"slices"
	"strings"
	"time"
)

const (
	// busyKeyRows is how many rows of one page make a key worth looking past.
	busyKeyRows = 50

	// A round reads up to maxPages, and stops once it has looked past maxPassed keys and topics.
	maxPages  = 8
	maxPassed = 64

	// maxExtraRows is how much longer a page may be, to see past the rows of keys in flight.
	maxExtraRows = 8 * maxBatchRows

	// workPerScan is how many times as long the relay works between two scans as the first took.
	workPerScan = 4
)

// throttle spaces out a query that may read a whole backlog.
type throttle struct{ next time.Time }

// run calls scan, unless the last call was too recent.
func (t *throttle) run(scan func() error) error {
	began := time.Now()
	if began.Before(t.next) {
		return nil
	}
	defer func() { t.next = time.Now().Add(workPerScan * time.Since(began)) }()
	return scan()
}

// candidate is a row without its body, which is fetched only if there is room.
type candidate struct {
	seq                  int64
	topic, key, orderKey string
	size                 int
	place                int // from 0, among the rows that share its turn at the room
}

// exclusion is the rows that a page leaves out.
type exclusion struct {
	keys   map[string]candidate
	topics map[string]bool
}

func (e exclusion) len() int { return len(e.keys) + len(e.topics) }

func (e exclusion) covers(c candidate) bool {
	_, found := e.keys[c.orderKey]
	return found || e.topics[c.topic]
}

// choose returns the new rows of a batch: of each key the first few, in order. The
// keys take turns at the room, so that one key's backlog does not shut out the rest.
func (t *term) choose(ctx context.Context) ([]candidate, error) {
	if len(t.inFlight.keys) == 0 {
		t.rowsInFlight = 0
	}
	limit := maxBatchRows + min(t.rowsInFlight, maxExtraRows)
	page, err := t.oldest(ctx, exclusion{}, limit)
	if err == nil && len(page) == limit {
		err = t.lookingPast.run(func() (err error) {
			page, err = t.lookPast(ctx, page, limit)
			return err
		})
	}
	if err != nil {
		return nil, err
	}
	seen := len(page)
	page = slices.DeleteFunc(page, func(c candidate) bool { return t.inFlight.has(c.orderKey) })
	t.rowsInFlight = seen - len(page)
	page = slices.DeleteFunc(page, func(c candidate) bool { return t.inFlight.saturated(c.topic) })

	slices.SortFunc(page, func(a, b candidate) int { return cmp.Or(cmp.Compare(a.place, b.place), cmp.Compare(a.seq, b.seq)) })
	taken := 0
	for room := maxBatchBytes; taken < min(len(page), maxBatchRows) && room > 0; taken++ {
		room -= page[taken].size
	}
	return page[:taken], nil
}

// lookPast adds the rows that a full page's busy keys, and its failing or stalled
// topics, hide. Each page starts from the oldest row again, and a key's rows all come
// from one page: going on from the last could skip a row that has committed meanwhile,
// and take its successor.
func (t *term) lookPast(ctx context.Context, page []candidate, limit int) (_ []candidate, err error) {
	var passed []candidate
	except := exclusion{map[string]candidate{}, map[string]bool{}}
	for pages := 1; len(page) == limit && pages < maxPages && except.len() < maxPassed; pages++ {
		if !t.widen(except, page) {
			break
		}
		places := map[string]int{} // such a topic takes one turn, as a key does
		for _, c := range page {
			if except.topics[c.topic] && !t.inFlight.has(c.orderKey) {
				c.place = places[c.topic]
				places[c.topic]++
			}
			if except.covers(c) {
				passed = append(passed, c)
			}
		}
		if page, err = t.oldest(ctx, except, limit); err != nil {
			return nil, err
		}
	}
	return append(passed, page...), nil
}

// widen adds to except what is in the way on a page, and reports whether anything
// was. It takes one kind at a time, as a topic's own later rows are passed with it.
func (t *term) widen(except exclusion, page []candidate) bool {
	known := except.len()
	for _, c := range page {
		if c.place == busyKeyRows-1 {
			except.keys[c.orderKey] = c
		}
	}
	for _, inTheWay := range []func(candidate) bool{
		func(c candidate) bool { return t.inFlight.saturated(c.topic) },
		func(c candidate) bool { return t.failing[c.topic] },
		func(c candidate) bool { return t.rowsInFlight > maxExtraRows && t.inFlight.has(c.orderKey) },
	} {
		if except.len() > known {
			break
		}
		for _, c := range page {
			if inTheWay(c) {
				except.topics[c.topic] = true
			}
		}
	}
	return except.len() > known
}

// oldest returns a page of the rows that are not held.
func (s *Store) oldest(ctx context.Context, except exclusion, limit int) (page []candidate, err error) {
	var args []any
	condition := "hold = 0" + strings.Repeat(" AND ({topic} <> ? OR message_key <> ?)", len(except.keys))
	for _, c := range except.keys {
		args = append(args, c.topic, []byte(c.key))
	}
	if len(except.topics) > 0 {
		among, topics := amongTopics(slices.Collect(maps.Keys(except.topics)))
		condition, args = condition+" AND NOT ("+among+")", append(args, topics...)
	}
	lengths := map[string]int{}
	err = s.query(ctx, func(rows *sql.Rows) error {
		var c candidate
		if err := rows.Scan(&c.seq, &c.topic, &c.key, &c.size); err != nil {
			return err
		}
		if c.orderKey = orderKeyOf(c.seq, c.topic, c.key); !except.covers(c) { // SQLite does not match a key that was edited into text
			c.place = lengths[c.orderKey]
			lengths[c.orderKey]++
			page = append(page, c)
		}
		return nil
	}, "SELECT seq, topic, message_key, LENGTH(headers) + LENGTH(body) FROM {outbox} WHERE "+condition+" ORDER BY seq LIMIT ?", append(args, limit)...)
	return page, err
}
