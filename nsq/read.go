package nsq

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/driver/driverkit/envelope"
	"github.com/mq/mq/nsq/internal/wire"
)

const (
	// maxArrivals bounds a batch, so that handlers start while the rest is decoded.
	maxArrivals = 256

	// crowdBytes is a connection's part of the memory that mq has for early messages.
	crowdBytes = 2 << 20
)

// reader is the goroutine that reads a source.
type reader struct {
	*source
	batch   []driver.Delivery
	stamps  []stamp  // of each in batch
	old     [][]byte // the whole of each in batch that is to be saved
	refused int
}

// stamp is what nsqd put on a message.
type stamp struct {
	id   gonsq.MessageID
	time int64
}

// run returns when the connection ends.
func (r *reader) run() error {
	for {
		frame, err := r.socket.Next()
		if err == nil {
			err = r.handle(frame)
		}
		if err != nil {
			return err
		}
		if len(r.batch) > 0 && (len(r.batch) == maxArrivals || !r.socket.Ready()) {
			r.deliver()
		}
	}
}

func (r *reader) handle(frame wire.Frame) error {
	switch {
	case frame.Type == gonsq.FrameTypeMessage:
		message, err := gonsq.DecodeMessage(frame.Data)
		if err != nil {
			return fmt.Errorf("%w: %w", wire.ErrProtocol, err)
		}
		r.batch = append(r.batch, unpack(message, frame.Owned))
		r.stamps = append(r.stamps, stamp{message.ID, message.Timestamp})
		if r.saver != nil && message.Timestamp < r.saver.before {
			r.old = append(r.old, bytes.Clone(message.Body))
		}
	case frame.Type == gonsq.FrameTypeError:
		return r.handleRefusal(wire.Refusal(frame.Data))
	case frame.IsHeartbeat():
		r.send(gonsq.Nop())
	case frame.Is("CLOSE_WAIT"):
		r.reply()
	}
	return nil // any other reply answers nothing that we asked
}

func (r *reader) handleRefusal(refusal wire.Refusal) error {
	switch refusal.Code() {
	case "E_FIN_FAILED", "E_REQ_FAILED", "E_TOUCH_FAILED":
	default:
		return refusal
	}
	if strings.Contains(string(refusal), string(fenceID[:])) {
		r.reply()
	} else if r.refused++; driverkit.WorthLogging(r.refused) {
		r.node.settings.Logger.Warn("mq: nsqd had taken a message back before our answer came",
			"topic", r.queue.topic, "channel", r.queue.channel, "times", r.refused, "error", refusal)
	}
	return nil
}

// reply wakes [source.leave], once all that came before has been handed back.
func (r *reader) reply() {
	if len(r.batch) > 0 {
		r.deliver()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.leaving || r.drainingLocked() {
		select {
		case r.replies <- struct{}{}:
		default:
		}
	}
}

// unpack reads a message, with or without an envelope.
func unpack(message *gonsq.Message, owned bool) driver.Delivery {
	d := driver.Delivery{Redeliveries: max(int(message.Attempts)-1, 0)}
	var err error
	if d.Message, err = envelope.Open(message.Body); err != nil {
		d.Message = driver.Message{ID: string(message.ID[:]), Timestamp: time.Unix(0, message.Timestamp), Body: message.Body}
		if !errors.Is(err, envelope.ErrBare) {
			d.Unreadable = err
		}
	}
	if !owned {
		d.Body = bytes.Clone(d.Body)
	}
	return d
}

func (r *reader) deliver() {
	now, kept := time.Now(), 0
	r.mu.Lock()
	for i := range r.batch {
		if d := &r.batch[i]; !r.turnAwayLocked(d, &r.stamps[i], now) {
			d.Receipt = driver.Receipt{Source: r.id, Tag: r.inFlight.add(r.stamps[i].id)}
			if kept != i {
				r.batch[kept] = *d
			}
			kept++
		}
	}
	r.lastArrival = now
	r.pace.arrived(len(r.batch))
	r.window.arrived(&r.share)
	r.mu.Unlock()

	if kept > 0 {
		r.inbox.Deliver(r.batch[:kept])
	}
	clear(r.batch)
	r.batch, r.stamps, r.old = r.batch[:0], r.stamps[:0], nil
	r.rebalance()
}

// turnAwayLocked answers a message that mq is not to see, and reports whether it did.
func (r *reader) turnAwayLocked(d *driver.Delivery, from *stamp, now time.Time) bool {
	if r.saver != nil && from.time < r.saver.before {
		delivered := from.time >= r.cutoff && !r.saver.draining
		r.saver.addLocked(oldMessage{from.id, r.old[0], delivered})
		r.old = r.old[1:]
		return !delivered
	}
	switch {
	case r.leaving:
		r.stragglers++
		r.enqueueLocked(gonsq.Requeue(from.id, 0))
	case from.time < r.cutoff, r.drainingLocked():
		r.queued = wire.AppendFinish(r.queued, &from.id)
	case r.wouldCrowdLocked(d, now):
		r.enqueueLocked(gonsq.Requeue(from.id, r.node.brokerWait(d.DueAt.Sub(now), shortLead)))
	default:
		return false
	}
	return true
}

func (r *reader) drainingLocked() bool { return r.saver != nil && r.saver.draining }

// wouldCrowdLocked reports whether a message that mq would hold for its last seconds
// had better spend them in nsqd. RDY and mq's memory have caps, and due messages
// need room. Those that are held already are taken to be of the same size.
func (r *reader) wouldCrowdLocked(d *driver.Delivery, now time.Time) bool {
	if d.DueAt.IsZero() || r.inFlight.count() < min(r.socket.Server.MaxReady/2, crowdBytes/(len(d.Body)+1)) {
		return false
	}
	wait := d.DueAt.Sub(now)
	return 2*shortLead < wait && wait <= delayMargin && d.DueAt.Sub(r.joined) > unscanned
}
