package nsq

import (
	"context"
	"errors"
	"fmt"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/nsq/internal/wire"
)

const (
	// backlogQuiet is the silence after which a backlog is taken to have ended, since
	// nsqd does not say so. It is longer while HTTP has shown more than has come.
	backlogQuiet, backlogQuietIfShort = 250 * time.Millisecond, 2 * time.Second

	// backlogBytes is about the most of a backlog that is in memory at once.
	backlogBytes = 16 << 20

	saveTries = 8
)

// saver copies what a topic kept for its first group from a broadcast's channel to the
// backlog topic. Its fields are guarded by the receiver's mutex.
type saver struct {
	before   int64 // what nsqd stamped earlier is backlog
	expected int64 // how many HTTP showed, or -1
	wake     chan struct{}

	pending    []oldMessage
	seen       int64
	unsaved    int
	unfinished int       // of those, the ones that mq did not get, and that count against RDY
	room       int       // the RDY that the backlog gets, whatever the window
	lastSign   time.Time // when one last came, or could not for want of room
	full       bool
	draining   bool // the source is about to leave
}

type oldMessage struct {
	id        gonsq.MessageID
	body      []byte
	delivered bool // its age is in doubt, so mq has it too, and will answer it
}

func newSaver(before, expected int64) *saver {
	return &saver{before: before, expected: expected, wake: make(chan struct{}, 1), room: 1, lastSign: time.Now()}
}

func (v *saver) addLocked(m oldMessage) {
	v.pending, v.seen, v.unsaved = append(v.pending, m), v.seen+1, v.unsaved+1
	if !m.delivered {
		v.unfinished++
	}
	v.room, v.lastSign = max(1, backlogBytes/(len(m.body)+1)), time.Now()
	select {
	case v.wake <- struct{}{}:
	default:
	}
}

// noteRoomLocked keeps the silence of a source that is full from counting.
func (v *saver) noteRoomLocked(full bool) {
	if full || v.full {
		v.lastSign = time.Now()
	}
	v.full = full && !v.draining
}

// quietInLocked returns how long from now more backlog may still come.
func (v *saver) quietInLocked() time.Duration {
	if v.seen < v.expected {
		return backlogQuietIfShort - time.Since(v.lastSign)
	}
	return backlogQuiet - time.Since(v.lastSign)
}

// limitLocked widens a source's share of the window by what the backlog needs.
func (v *saver) limitLocked(share int) int {
	const whileDraining = 64
	if v.draining {
		return max(v.room, whileDraining)
	}
	if v.quietInLocked() <= 0 && v.unsaved == 0 {
		v.room = 0
	}
	return max(share+v.unfinished, v.room)
}

// saveBacklog returns when the source has ended, and all that it read has been stored.
func (s *source) saveBacklog(ctx context.Context) {
	log := s.conn.Logger.With("topic", s.queue.topic, "on", s.node.String())
	var saved, failures int
	for ended := false; !ended; {
		select {
		case <-s.saver.wake:
		case <-s.ended:
			ended = true
		}
		s.mu.Lock()
		batch := s.saver.pending
		s.saver.pending = nil
		s.mu.Unlock()
		if len(batch) == 0 {
			continue
		}

		err := s.node.store(ctx, backlogTopic(s.queue.topic), batch)
		s.answerSaved(batch, err)
		if err != nil {
			if failures++; driverkit.WorthLogging(failures) {
				log.Error("mq: a broadcast cannot save what its topic kept for the first group, which may lose it; "+
					"it must be able to publish to "+backlogTopic(s.queue.topic), "messages", len(batch), "error", err)
			}
			continue
		}
		if saved == 0 {
			log.Info("mq: a broadcast is saving what its topic kept for the first group", "to", backlogTopic(s.queue.topic))
		}
		if safe := safeBacklog(stockMemQueueSize); s.saver.expected < 0 && int64(saved) <= safe && int64(saved+len(batch)) > safe {
			log.Error("mq: messages may be lost: a broadcast found a backlog as large as nsqd's usual --mem-queue-size, and nsqd drops what is past that; " +
				"with the URL key " + keyNSQDHTTP + ", such a broadcast is refused")
		}
		saved += len(batch)
	}
}

// answerSaved finishes a batch, or has it come again if another try could store it.
func (s *source) answerSaved(batch []oldMessage, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.saver.unsaved -= len(batch)
	for _, m := range batch {
		if m.delivered {
			continue
		}
		if s.saver.unfinished--; driver.Retryable(err) {
			s.enqueueLocked(gonsq.Requeue(m.id, time.Second))
		} else {
			s.queued = wire.AppendFinish(s.queued, &m.id)
		}
	}
	s.flushLocked()
}

// drain reads the channel until no backlog is left in it, and drops what is newer.
// It calls alive while that goes on.
func (s *source) drain(ctx context.Context, alive func()) error {
	s.mu.Lock()
	s.saver.draining = true
	s.saver.noteRoomLocked(false)
	for _, id := range s.inFlight.takeAll() {
		s.queued = wire.AppendFinish(s.queued, &id)
	}
	unsure := s.saver.quietInLocked() > 0
	s.flushLocked()
	s.mu.Unlock()

	if unsure { // silence says nothing until nsqd is known to be running
		if err := s.call(ctx, gonsq.Touch(fenceID)); err != nil {
			return err
		}
		s.mu.Lock()
		s.saver.lastSign = time.Now()
		s.mu.Unlock()
	}
	for {
		alive()
		s.mu.Lock()
		over := s.saver.quietInLocked() <= 0 && s.saver.unsaved == 0
		s.mu.Unlock()
		if over {
			return nil
		}
		select {
		case <-time.After(backlogQuiet / 10):
		case <-s.ended:
			return fmt.Errorf("%w: %v: the connection ended while a backlog was being saved: %w", driver.ErrUnavailable, s.node, s.close(nil))
		}
	}
}

// store publishes bodies as they are, and returns when nsqd has confirmed them.
func (n *node) store(ctx context.Context, topic string, batch []oldMessage) error {
	return driverkit.Retry(ctx, saveTries, func(ctx context.Context) error {
		publisher, err := n.publisher.Get(ctx)
		if err != nil {
			return err
		}
		var p plan
		for _, m := range batch {
			p.entries = append(p.entries, entry{topic: topic, message: &driver.Outgoing{Message: driver.Message{Body: m.body}}})
		}
		p.encode(n)
		result := publisher.Do(ctx, &p.request)
		if result.Err == nil {
			return nil
		}
		batch = batch[p.commands[result.Confirmed]:]
		if result.Refusal != "" && !n.learn(result.Refusal) {
			return result.Refusal.Explained()
		}
		return driverkit.Reclassify(result.Err, driver.ErrUnavailable)
	})
}

// safeBacklog is how many messages a broadcast's channel surely holds, beside new ones.
func safeBacklog(memQueueSize int64) int64 { return memQueueSize - memQueueSize/10 }

// isDenied reports whether nsqd refused this account a topic.
func isDenied(err error) bool { return isRefusal(err) && errors.Is(err, driver.ErrDenied) }
