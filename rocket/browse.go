package rocket

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/rocket/internal/remoting"
)

// browseTries covers a lost socket. Unlike other calls, mq does not repeat this one.
const browseTries = 3

// renewedMeanwhile is more of a queue's first dead letters than a [renewer] can copy to its
// end between the readings of its checkpoint and of that end. Each is shown once.
const renewedMeanwhile = 8 * pullCount

// cursor reads one queue's backlog, a page at a time.
type cursor struct {
	groupQueue
	backlog
	// records have been read and not yet shown.
	records []remoting.Record
	sends   recentSends
	shown   int
}

// Browse merges the group's queues by the time of storing. It holds a page of each.
func (c *conn) Browse(ctx context.Context, address driver.Address, yield func(*driver.Message) bool) error {
	g := c.groupAt(address)
	var cursors []*cursor
	err := driverkit.Retry(ctx, browseTries, func(ctx context.Context) error {
		queues, backlogs, err := g.backlogs(ctx)
		cursors = nil
		for i, b := range backlogs {
			cursors = append(cursors, &cursor{groupQueue: queues[i], backlog: b})
		}
		return err
	})
	earliest := map[string]bool{}
	for err == nil {
		for _, at := range cursors {
			if err := g.fill(ctx, at); err != nil {
				return explain(err, fmt.Sprintf("reading topic %q", at.topic))
			}
		}
		if cursors = slices.DeleteFunc(cursors, func(at *cursor) bool { return len(at.records) == 0 }); len(cursors) == 0 {
			break
		}
		oldest := slices.MinFunc(cursors, func(a, b *cursor) int { return cmp.Compare(a.records[0].Stored, b.records[0].Stored) })
		d := decode(&oldest.records[0])
		oldest.records = oldest.records[1:]
		if nonce := d.Headers[stored.DeadNonce]; nonce != "" && g.topic.DeadLetters {
			if earliest[d.ID+nonce] {
				continue
			}
			if oldest.shown++; oldest.shown <= renewedMeanwhile {
				earliest[d.ID+nonce] = true
			}
		}
		if !yield(&d.Message) {
			break
		}
		err = ctx.Err()
	}
	return err
}

// backlogs returns what the group has not finished in each of its queues, with all that
// was confirmed before the call.
func (g *group) backlogs(ctx context.Context) ([]groupQueue, []backlog, error) {
	queues, err := g.queues(ctx)
	if err == nil {
		err = driverkit.Each(sessionsOf(queues), func(_ int, s *session) error { return s.awaitDispatch(ctx) })
	}
	backlogs := make([]backlog, len(queues))
	if err == nil {
		err = driverkit.Each(queues, func(i int, q groupQueue) (err error) {
			backlogs[i], err = g.backlogOf(ctx, q)
			return err
		})
	}
	return queues, backlogs, explain(err, fmt.Sprintf("reading group %q", g.name))
}

// awaitDispatch returns once the broker has entered in its queues all that it has confirmed
// so far. Where it does not tell this client, that is taken to be after the StatsLag.
func (s *session) awaitDispatch(ctx context.Context) error {
	c, began := s.broker.client, time.Now()
	for try, goal := 1, int64(0); time.Since(began) < c.cfg.WriteTimeout; try++ {
		reply, err := s.ask(ctx, remoting.GetRuntimeInfo)
		if reply == nil {
			return err
		}
		info, _ := decodeJSON[struct {
			Table struct{ CommitLogMaxOffset, DispatchBehindBytes string }
		}](reply.Body)
		if info.Table.DispatchBehindBytes == "" {
			return driverkit.Sleep(ctx, c.capabilities.StatsLag)
		}
		end := number(info.Table.CommitLogMaxOffset)
		if goal = cmp.Or(goal, end); end-number(info.Table.DispatchBehindBytes) >= goal {
			return nil
		}
		if err := driverkit.Sleep(ctx, driverkit.Backoff{First: 5 * time.Millisecond, Max: 200 * time.Millisecond}.After(try)); err != nil {
			return err
		}
	}
	return fmt.Errorf("%w: broker %s has yet to enter its latest messages in their queues", driver.ErrUnavailable, s.broker.name)
}

// fill reads on until the cursor has a record, or has come to the end of the backlog.
func (g *group) fill(ctx context.Context, at *cursor) error {
	for len(at.records) == 0 {
		if at.first = at.next(at.first, span.finished); at.first >= at.end {
			return nil
		}
		s, err := at.broker.session(ctx)
		if err != nil {
			return err
		}
		got, err := g.look(ctx, s, at.queueID, at.first, pullCount)
		if err != nil {
			return err
		}
		if got.next <= at.first {
			return fmt.Errorf("queue %d on broker %s no longer reaches offset %d", at.index, s.broker.name, at.first)
		}
		at.records = slices.DeleteFunc(got.records, func(r remoting.Record) bool {
			send := sendOf(&r)
			return r.QueueOffset >= at.end || at.unfinished(r.QueueOffset, r.QueueOffset+1) == 0 || send != 0 && at.sends.repeats(send, r.QueueOffset)
		})
		at.first = got.next
	}
	return nil
}
