package mq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/consume"
	"github.com/mq/mq/internal/scan"
	"github.com/mq/mq/internal/stored"
	"github.com/mq/mq/internal/wait"
)

// DeadLetterTopic names the topic that holds a group's dead letters. Subscribe to
// it under any group: it has one queue, which all its readers share. A message
// that fails there as well stays there.
func DeadLetterTopic(topic, group string) string {
	return stored.DeadLetters(driver.Address{Topic: topic, Group: group}).Topic
}

// RedriveOption configures [Client.Redrive] and [Client.Discard].
type RedriveOption func(*redriveSettings) error

type redriveSettings struct {
	*scan.Scan
	ids        map[string]bool
	conditions []func(*Delivery) bool
	edits      []func(*Message) error
}

func (s *redriveSettings) wants(m *driver.Message) bool {
	if s.ids != nil && !s.ids[m.ID] {
		return false
	}
	return !slices.ContainsFunc(s.conditions, func(wanted func(*Delivery) bool) bool { return !wanted(listed(s.Queue, m)) })
}

// RedriveIDs takes only the dead letters with these IDs.
func RedriveIDs(ids ...string) RedriveOption {
	return func(s *redriveSettings) error {
		if s.ids == nil {
			s.ids = map[string]bool{}
		}
		for _, id := range ids {
			s.ids[id] = true
		}
		return nil
	}
}

// RedriveIf takes only the dead letters for which wanted is true. It is called one at a
// time, with those that earlier options have left, so it can also count or pace them.
func RedriveIf(wanted func(*Delivery) bool) RedriveOption {
	return func(s *redriveSettings) error {
		s.conditions = append(s.conditions, wanted)
		return require(wanted != nil, "RedriveIf needs a function")
	}
}

// RedriveEdit changes each message on its way back, one call at a time. An error leaves
// that dead letter as it was, and ends the redrive.
func RedriveEdit(edit func(*Message) error) RedriveOption {
	return func(s *redriveSettings) error {
		s.edits = append(s.edits, edit)
		return require(edit != nil, "RedriveEdit needs a function")
	}
}

// RedriveProgress has report called with the count so far, after each message.
func RedriveProgress(report func(redriven int)) RedriveOption {
	return func(s *redriveSettings) error { s.Progress = report; return nil }
}

// RedriveEach has report called with the ID of each message that is redriven, one
// call at a time. Several dead letters may share an ID.
func RedriveEach(report func(id string)) RedriveOption {
	return func(s *redriveSettings) error { s.Took = report; return nil }
}

// Redrive returns a group's dead letters to that group alone, with their attempts
// starting again and no expiry, and says how many. Where the broker has order, those of
// a key keep theirs. It takes those that are there when it starts and that no other
// reader holds. Each leaves the dead letters only once its copy is confirmed, so it is
// safe to interrupt: the copies under way then get up to 10 s. If an outage may have
// cut it short it returns an error, and can be repeated.
//
// topic may also be a [DeadLetterTopic] or a [ParkedTopic], with any group.
func (c *Client) Redrive(ctx context.Context, topic, group string, opts ...RedriveOption) (int, error) {
	queue, s, err := c.selectDeadLetters(ctx, topic, group, opts)
	if err != nil {
		return 0, err
	}
	s.To = c.publisher
	s.Visit = func(out *driver.Outgoing) (bool, error) {
		out.To, out.Salvage = queue, true
		if from, known := out.Headers[stored.DeadTopic]; known {
			out.To = driver.Address{Topic: from, Group: out.Headers[stored.DeadGroup]}
		}
		// One that a plain client put here has no group to return to.
		if stored.DeadLetters(out.To) != s.Queue || out.To == s.Queue || !s.wants(&out.Message) {
			return false, nil
		}
		out.Headers, out.Attempts, out.DueAt = stored.Without(out.Headers, stored.DeadPrefix), 0, time.Time{}
		delete(out.Headers, stored.Expires)
		if err := c.edit(&out.Message, s.edits); err != nil {
			return false, fmt.Errorf("edit message %q: %w", out.ID, err)
		}
		return true, nil
	}
	return s.Run(ctx)
}

// edit changes what a user sees of m, and keeps the rest.
func (c *Client) edit(m *driver.Message, edits []func(*Message) error) error {
	if len(edits) == 0 {
		return nil
	}
	msg, kept := fromWire(m), stored.With(m.Headers, nil)
	maps.DeleteFunc(kept, func(name, _ string) bool { return !strings.HasPrefix(name, driver.ReservedPrefix) })
	msg.Headers = stored.With(msg.Headers, nil)
	for _, edit := range edits {
		if err := edit(&msg); err != nil {
			return err
		}
	}
	var edited driver.Outgoing
	if err := c.toWire("edited", &msg, time.Now(), &edited); err != nil {
		return err
	}
	edited.ID, edited.Timestamp, edited.Headers = cmp.Or(edited.ID, m.ID), m.Timestamp, stored.With(kept, edited.Headers)
	edited.Native = m.Native
	*m = edited.Message
	return nil
}

// Discard removes dead letters for good, and says how many. It takes the same ones as
// [Client.Redrive] would with these options.
func (c *Client) Discard(ctx context.Context, topic, group string, opts ...RedriveOption) (int, error) {
	_, s, err := c.selectDeadLetters(ctx, topic, group, opts)
	if err := cmp.Or(err, require(len(s.edits) == 0, "Discard takes no RedriveEdit")); err != nil {
		return 0, err
	}
	s.Visit = func(m *driver.Outgoing) (bool, error) { return s.wants(&m.Message), nil }
	return s.Run(ctx)
}

func (c *Client) selectDeadLetters(ctx context.Context, topic, group string, opts []RedriveOption) (driver.Address, *redriveSettings, error) {
	queue, err := stored.Queue(topic, group)
	s := &redriveSettings{Scan: c.scanOf(stored.DeadLetters(queue))}
	if err := cmp.Or(err, apply(s, opts...)); err != nil {
		return queue, s, err
	}
	return queue, s, c.refuseUnknownDeadLetters(ctx, queue)
}

// refuseUnknownDeadLetters lets through those that have outlived their group.
func (c *Client) refuseUnknownDeadLetters(ctx context.Context, queue driver.Address) error {
	_, err := c.statsOf(ctx, queue)
	if !errors.Is(err, ErrNotFound) {
		return nil
	}
	if dead, deadErr := c.statsOf(ctx, stored.DeadLetters(queue)); deadErr != nil || dead.Ready > 0 {
		return nil
	}
	return c.suggest(ctx, queue, err)
}

// DeadLetters lists a group's dead letters and leaves them where they are. Other
// readers may not see those listed until the loop ends, and answering one is
// [ErrLeaseLost]. An error is the last item.
func (c *Client) DeadLetters(ctx context.Context, topic, group string) iter.Seq2[*Delivery, error] {
	return func(yield func(*Delivery, error) bool) {
		queue, err := stored.Queue(topic, group)
		if err == nil {
			err = c.refuseUnknownDeadLetters(ctx, queue)
		}
		if err != nil {
			yield(nil, err)
			return
		}
		c.list(ctx, stored.DeadLetters(queue), 0)(yield)
	}
}

// list shows up to limit messages of a queue, or with 0 all.
func (c *Client) list(ctx context.Context, queue driver.Address, limit int) iter.Seq2[*Delivery, error] {
	return func(yield func(*Delivery, error) bool) {
		count, open := 0, true
		show := func(m *driver.Message) bool {
			count++
			open = yield(listed(queue, m), nil)
			return open && count != limit
		}
		err := ErrUnsupported
		if browser, ok := c.conn.(driver.Browser); wait.Closed(c.closed) {
			err = ErrClosed
		} else if ok {
			err = ifFound(browser.Browse(ctx, queue, show))
		}
		if errors.Is(err, ErrUnsupported) && count == 0 {
			err = c.scanOf(queue).List(ctx, limit, show)
		}
		if err != nil && open {
			yield(nil, err)
		}
	}
}

func listed(queue driver.Address, m *driver.Message) *Delivery {
	return newDelivery(&consume.Config{Queue: queue, Group: queue.Group}, consume.Detached(true), m)
}

// MoveOption configures [Client.Move].
type MoveOption func(*moveSettings) error

type moveSettings struct {
	*scan.Scan
	group string
}

// MoveProgress has report called with the count so far, after each message.
func MoveProgress(report func(moved int)) MoveOption {
	return func(s *moveSettings) error { s.Progress = report; return nil }
}

// MoveFollow keeps moving messages as they come, until the context ends.
func MoveFollow() MoveOption {
	return func(s *moveSettings) error { s.Follow = true; return nil }
}

// MoveToGroup moves into a group of another name, which may be on the same client.
func MoveToGroup(group string) MoveOption {
	return func(s *moveSettings) error { s.group = group; return driver.CheckName("group", group) }
}

// Move drains a group into the same group on another client's broker, and says how
// many messages went. They keep their IDs, headers, attempts and due times. Each
// leaves only once its copy is confirmed, so it is safe to interrupt: the copies
// under way then get up to 10 s.
//
// It ends when no message is ready, or with an error if an outage may have cut it
// short. Brokers do not give out a delayed message until it is due, or nearly:
// [MoveFollow] waits for those. Where the broker can list groups, one that it does
// not have is [ErrNotFound], and [ErrInvalid] too.
func (c *Client) Move(ctx context.Context, to *Client, topic, group string, opts ...MoveOption) (int, error) {
	queue, err := stored.Queue(topic, group)
	s := &moveSettings{c.scanOf(queue), queue.Group}
	if err := cmp.Or(err, apply(s, opts...)); err != nil {
		return 0, err
	}
	target, err := stored.Queue(topic, s.group)
	if err := cmp.Or(err, require(to != nil && (to != c || target != queue), "Move needs another client or group to move to")); err != nil {
		return 0, err
	}
	if _, err := c.statsOf(ctx, queue); errors.Is(err, ErrNotFound) {
		return 0, fmt.Errorf("%w: %w", ErrInvalid, c.suggest(ctx, queue, ErrNotFound))
	}
	s.To = to.publisher
	s.Visit = func(out *driver.Outgoing) (bool, error) {
		out.To = target
		return true, nil
	}
	return s.Run(ctx)
}

func (c *Client) scanOf(queue driver.Address) *scan.Scan {
	return &scan.Scan{Caps: c.caps, Subscribe: c.subscribeIn(&c.handlers), Ping: c.Ping, Stats: c.statsOf, Queue: queue}
}
