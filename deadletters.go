package mq

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/scan"
	"github.com/mq/mq/internal/stored"
)

// DeadLetterTopic names the topic that holds a group's dead letters. Subscribe to
// it under any group: it has one queue, which all its readers share. A message
// that fails there as well stays there.
func DeadLetterTopic(topic, group string) string {
	return stored.DeadLetters(driver.Address{Topic: topic, Group: group}).Topic
}

// copyConcurrency lets the copies of a redrive or a move share writes.
const copyConcurrency = 128

// RedriveOption configures [Client.Redrive].
type RedriveOption func(*scan.Scan) error

// RedriveIDs redrives only the dead letters with these IDs.
func RedriveIDs(ids ...string) RedriveOption {
	chosen := make(map[string]bool, len(ids))
	for _, id := range ids {
		chosen[id] = true
	}
	return func(sc *scan.Scan) error {
		earlier := sc.Wanted
		sc.Wanted = func(m *driver.Message) bool { return chosen[m.ID] || earlier != nil && earlier(m) }
		return nil
	}
}

// RedriveProgress has report called with the count so far, after each message.
func RedriveProgress(report func(redriven int)) RedriveOption {
	return func(sc *scan.Scan) error { sc.Progress = report; return nil }
}

// RedriveEach has report called with the ID of each message that is redriven, one
// call at a time. Several dead letters may share an ID.
func RedriveEach(report func(id string)) RedriveOption {
	return func(sc *scan.Scan) error { sc.Took = report; return nil }
}

// Redrive returns a group's dead letters to that group alone, with their attempts
// starting again and no expiry, and says how many. It takes those that are there when it starts
// and that no other reader holds. Each leaves the dead letters only once its copy
// is confirmed, so it is safe to interrupt: the copies under way then get up to
// 10 s. If an outage may have cut it short it returns an error, and can be repeated.
//
// topic may also be a [DeadLetterTopic] or a [ParkedTopic], with any group.
func (c *Client) Redrive(ctx context.Context, topic, group string, opts ...RedriveOption) (int, error) {
	queue, err := stored.Queue(topic, group)
	if err != nil {
		return 0, err
	}
	sc := c.scanOf(stored.DeadLetters(queue), copyConcurrency)
	sc.Visit = func(ctx context.Context, m *driver.Message) (bool, error) {
		out := &driver.Outgoing{Message: *m, To: queue, Salvage: true}
		if from, known := m.Headers[stored.DeadTopic]; known {
			out.To = driver.Address{Topic: from, Group: m.Headers[stored.DeadGroup]}
		}
		if stored.DeadLetters(out.To) != sc.Queue || out.To == sc.Queue {
			return false, nil // a plain client put it here, and it has no group to return to
		}
		out.Headers, out.Attempts, out.DueAt = stored.Without(out.Headers, stored.DeadPrefix), 0, time.Time{}
		delete(out.Headers, stored.Expires)
		return sc.Copy(ctx, c.publisher, out)
	}
	if err := apply(sc, opts...); err != nil {
		return 0, err
	}
	return sc.Run(ctx)
}

// DeadLetters lists a group's dead letters and leaves them where they are. Other
// readers do not see those listed until the loop ends, and answering one is
// [ErrLeaseLost]. An error is the last item.
func (c *Client) DeadLetters(ctx context.Context, topic, group string) iter.Seq2[*Delivery, error] {
	return func(yield func(*Delivery, error) bool) {
		queue, err := stored.Queue(topic, group)
		if err != nil {
			yield(nil, err)
			return
		}
		ctx, stop := context.WithCancel(ctx)
		found, ended := make(chan *Delivery), make(chan struct{})
		defer func() { stop(); <-ended }()

		sc := c.scanOf(stored.DeadLetters(queue), 1)
		reader := consume.NewConfig(sc.Queue, nil)
		sc.Visit = func(_ context.Context, m *driver.Message) (bool, error) {
			select {
			case found <- newDelivery(&reader, consume.Detached(true), m):
			case <-ctx.Done():
			}
			return false, nil
		}
		go func() {
			defer close(ended)
			_, err = sc.Run(ctx)
		}()
		for {
			select {
			case d := <-found:
				if !yield(d, nil) {
					return
				}
			case <-ended:
				if err != nil {
					yield(nil, err)
				}
				return
			}
		}
	}
}

// MoveOption configures [Client.Move].
type MoveOption func(*scan.Scan) error

// MoveProgress has report called with the count so far, after each message.
func MoveProgress(report func(moved int)) MoveOption {
	return func(sc *scan.Scan) error { sc.Progress = report; return nil }
}

// MoveFollow keeps moving messages as they come, until the context ends.
func MoveFollow() MoveOption {
	return func(sc *scan.Scan) error { sc.Follow = true; return nil }
}

// Move drains a group into the same group on another client's broker, and says how
// many messages went. They keep their IDs, headers, attempts and due times. Each
// leaves only once its copy is confirmed, so it is safe to interrupt: the copies
// under way then get up to 10 s.
//
// It ends when no message is ready, or with an error if an outage may have cut it
// short. Brokers do not give out a delayed message until it is due, or nearly:
// [MoveFollow] waits for those. Where the broker can list groups, one that it does
// not have is [ErrInvalid].
func (c *Client) Move(ctx context.Context, to *Client, topic, group string, opts ...MoveOption) (int, error) {
	queue, err := stored.Queue(topic, group)
	if err := cmp.Or(err, require(to != nil && to != c, "Move needs another client to move to")); err != nil {
		return 0, err
	}
	sc := c.scanOf(queue, copyConcurrency)
	sc.Visit = func(ctx context.Context, m *driver.Message) (bool, error) {
		return sc.Copy(ctx, to.publisher, &driver.Outgoing{Message: *m, To: queue})
	}
	if err := apply(sc, opts...); err != nil {
		return 0, err
	}
	if err := c.refuseUnknown(ctx, queue); err != nil {
		return 0, err
	}
	return sc.Run(ctx)
}

// refuseUnknown returns an error if the broker says that it has no such group.
func (c *Client) refuseUnknown(ctx context.Context, queue driver.Address) error {
	if stored.IsDeadLetterTopic(queue.Topic) { // its queue may come only with the first dead letter
		return nil
	}
	groups, err := c.groupsOf(ctx, queue.Topic)
	if err != nil || slices.Contains(groups, queue.Group) {
		return nil
	}
	// Messages can wait for a group that has not subscribed yet.
	if stats, err := c.statsOf(ctx, queue); err != nil || stats.Ready > 0 || stats.Delayed > 0 {
		return nil
	}
	return fmt.Errorf("%w: topic %q has no group %q; it has %s", ErrInvalid, queue.Topic, queue.Group, cmp.Or(strings.Join(groups, ", "), "none"))
}

func (c *Client) scanOf(queue driver.Address, concurrency int) *scan.Scan {
	return &scan.Scan{Caps: c.caps, Subscribe: c.subscribeIn(&c.handlers), Ping: c.Ping, Stats: c.statsOf, Queue: queue, Concurrency: concurrency}
}
