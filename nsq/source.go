package nsq

import (
	"cmp"
	"context"
	"fmt"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/nsq/internal/wire"
)

// source is one subscribed connection. Commands queue up under its receiver's mutex,
// and whoever finds no write under way sends them all.
type source struct {
	*receiver
	endpoint
	id     driver.Source
	socket *wire.Conn
	joined time.Time
	cutoff int64  // what nsqd stamped earlier is not for us
	saver  *saver // nil unless that must be saved

	replies chan struct{} // CLS or a fence has been answered
	ended   chan struct{} // closed when the reader has

	inFlight    inFlight
	pace        pace
	share       share
	ready       int // the last RDY
	queued      []byte
	sending     []byte
	writing     bool
	err         error // why the socket was closed
	lullTimer   *time.Timer
	lullWatched bool
	lastArrival time.Time
	leaving     bool
	stragglers  int // handed back since leaving
}

func newSource(r *receiver, e endpoint, socket *wire.Conn, cutoff int64) *source {
	return &source{
		receiver: r, endpoint: e, socket: socket, joined: time.Now(), cutoff: cutoff,
		replies: make(chan struct{}, 1), ended: make(chan struct{}),
	}
}

// verb answers one delivery.
type verb func(s *source, tag uint64)

func finishLocked(s *source, tag uint64) {
	if id := s.inFlight.take(tag); id != nil {
		s.queued = wire.AppendFinish(s.queued, id)
	}
}

func touchLocked(s *source, tag uint64) {
	if id := s.inFlight.find(tag); id != nil {
		s.enqueueLocked(gonsq.Touch(*id))
	}
}

func requeueLocked(wait time.Duration) verb {
	return func(s *source, tag uint64) {
		if id := s.inFlight.take(tag); id != nil {
			s.enqueueLocked(gonsq.Requeue(*id, s.node.brokerWait(wait, lead)))
		}
	}
}

func (s *source) enqueueLocked(command *gonsq.Command) { s.queued = wire.Append(s.queued, command) }

func (s *source) send(command *gonsq.Command) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.enqueueLocked(command)
	s.flushLocked()
}

// readyLocked returns the RDY that nsqd should have now.
func (s *source) readyLocked() int {
	if s.leaving {
		return 0
	}
	limit := s.share.limit
	if s.saver != nil {
		limit = s.saver.limitLocked(limit)
	}
	return min(s.pace.ready(s.heldLocked(), limit), s.socket.Server.MaxReady)
}

// heldLocked returns how many messages count against RDY.
func (s *source) heldLocked() int {
	if s.saver != nil {
		return s.inFlight.count() + s.saver.unfinished
	}
	return s.inFlight.count()
}

// flushLocked writes the queued commands and any new RDY. It lets go of mu meanwhile.
func (s *source) flushLocked() {
	for !s.writing && s.err == nil {
		// RDY goes first: a FIN before it would make room that is not meant to be there.
		s.sending = s.sending[:0]
		if ready := s.readyLocked(); ready != s.ready {
			s.ready, s.sending = ready, wire.Append(s.sending, gonsq.Ready(ready))
		}
		s.sending, s.queued = append(s.sending, s.queued...), s.queued[:0]
		if len(s.sending) == 0 {
			s.watchForLullLocked(lull)
			return
		}
		s.writing = true
		s.mu.Unlock()
		err := s.socket.Write(s.sending)
		s.mu.Lock()
		s.writing = false
		if err != nil {
			s.closeLocked(err)
		}
	}
}

// mayBufferLocked reports whether nsqd could be sitting on a message for us.
func (s *source) mayBufferLocked() bool { return s.ready > s.heldLocked()+1 && s.pace.streaming }

func (s *source) watchForLullLocked(wait time.Duration) {
	if s.lullWatched || !s.mayBufferLocked() {
		return
	}
	s.lullWatched = true
	if s.lullTimer == nil {
		s.lullTimer = time.AfterFunc(wait, s.checkLull)
	} else {
		s.lullTimer.Reset(wait)
	}
}

func (s *source) checkLull() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lullWatched = false
	if quiet := time.Since(s.lastArrival); quiet < lull {
		s.watchForLullLocked(lull - quiet)
	} else if s.mayBufferLocked() {
		s.pace.lulled()
		s.flushLocked()
	}
}

// leave hands everything back, and returns when nsqd has acted on all our
// commands. Closing the socket alone would leave messages to time out.
func (s *source) leave(ctx context.Context) error {
	s.mu.Lock()
	s.leaving = true
	for _, id := range s.inFlight.takeAll() {
		s.enqueueLocked(gonsq.Requeue(id, 0))
	}
	// nsqd sends messages and replies from different goroutines, so a last message
	// can follow CLOSE_WAIT, and nothing says when none will.
	grace := 5 * time.Millisecond
	if time.Since(s.lastArrival) < time.Second {
		grace = 50 * time.Millisecond
	}
	// It may be on its way still when the grace ends. A fence waits for that, but
	// puts a line in nsqd's log, which an unused connection is not worth.
	fenced := 0
	if !s.lastArrival.IsZero() {
		fenced = -1
	}
	s.mu.Unlock()

	if err := s.call(ctx, gonsq.StartClose()); err != nil {
		return err
	}
	select {
	case <-time.After(grace):
	case <-ctx.Done():
	}
	for {
		s.mu.Lock()
		stragglers := s.stragglers
		s.mu.Unlock()
		if stragglers == fenced {
			return nil
		}
		// After CLS only a mistake gets a reply.
		if err := s.call(ctx, gonsq.Touch(fenceID)); err != nil {
			return err
		}
		fenced = stragglers
	}
}

// fenceID is no message's ID.
var fenceID = gonsq.MessageID([]byte("mq-leaving-fence"))

func (s *source) call(ctx context.Context, command *gonsq.Command) error {
	s.send(command)
	select {
	case <-s.replies:
		return nil
	case <-s.ended:
		return fmt.Errorf("%w: %v: the connection ended before it was closed: %w", driver.ErrUnavailable, s.node, cmp.Or(ctx.Err(), s.close(nil)))
	}
}

// close drops the socket, and returns the first cause that anyone gave.
func (s *source) close(cause error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeLocked(cause)
	return s.err
}

func (s *source) closeLocked(cause error) {
	s.err = cmp.Or(s.err, cause)
	s.socket.Close()
	if s.lullTimer != nil {
		s.lullTimer.Stop()
	}
}
