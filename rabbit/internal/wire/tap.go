package wire

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"sync/atomic"
	"time"
)

// frameLimit is generous, as the broker adds headers to a frame that was full.
const frameLimit = 8 * maxFrame

var errFraming = errors.New("the server does not speak AMQP 0-9-1; check the port, and whether it wants amqps://")

// tap is the socket as amqp091 sees it. Read keeps back the frames of messages
// and confirms, and hands over the rest one at a time, so that everything takes
// effect in the order in which it was sent.
type tap struct {
	conn     *Conn
	frames   *bufio.Reader
	silent   *time.Timer
	patience atomic.Int64

	large  []byte     // holds a frame that the read buffer cannot
	unread []byte     // of the frame that is being handed over
	last   *Channel   // saves a look-up
	busy   []*Channel // have had deliveries since their last Flush
}

// watched reads the socket on behalf of a tap.
type watched struct{ *tap }

func (w watched) Read(p []byte) (int, error) {
	w.flush()
	n, err := w.conn.stream.Read(p)
	if err == nil {
		w.silent.Reset(time.Duration(w.patience.Load()))
	}
	return n, err
}

func (t *tap) Write(p []byte) (int, error) {
	if err := t.conn.write(p, t.conn.done); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (t *tap) Close() error {
	t.conn.fail(errClosed)
	return nil
}

func (t *tap) Read(p []byte) (int, error) {
	for len(t.unread) == 0 {
		frame, err := t.next()
		if err == nil {
			err = t.sift(frame)
		}
		if err != nil {
			t.conn.fail(err)
			return 0, err
		}
	}
	n := copy(p, t.unread)
	t.unread = t.unread[n:]
	return n, nil
}

// next returns a whole frame, which is valid until the next call.
func (t *tap) next() (frame []byte, err error) {
	head, err := t.frames.Peek(frameHead)
	if err != nil {
		return nil, err
	}
	payload := binary.BigEndian.Uint32(head[3:])
	if payload > frameLimit || head[0] > frameHeartbeat {
		return nil, errFraming
	}
	if size := int(payload) + frameOverhead; size > t.frames.Size() {
		t.large = slices.Grow(t.large[:0], size)
		frame = t.large[:size]
		_, err = io.ReadFull(t.frames, frame)
	} else if frame, err = t.frames.Peek(size); err == nil {
		_, err = t.frames.Discard(size)
	}
	if err == nil && frame[len(frame)-1] != frameEnd {
		err = errFraming
	}
	return frame, err
}

func (t *tap) sift(frame []byte) error {
	number, payload := binary.BigEndian.Uint16(frame[1:]), frame[frameHead:len(frame)-1]
	kind, args := frame[0], cursor[[]byte]{rest: payload}
	var id method
	if kind == frameMethod {
		id = method(args.uint(4))
	}
	ch := t.channel(number)
	switch {
	case kind == frameHeader, kind == frameBody, id == basicDeliver, id == basicReturn, id == basicAck, id == basicNack:
		if ch == nil {
			return nil
		}
		if !ch.unflushed {
			ch.unflushed, t.busy = true, append(t.busy, ch)
		}
		return ch.receive(kind, id, &args)
	case id == channelOpenOK:
		t.conn.lastOpened.Store(uint32(number))
	case id == channelClose && ch != nil:
		ch.end(readClose(&args))
	case id == basicCancel && ch != nil:
		ch.end(ErrCancelled)
	case id == connectionClose:
		t.conn.mu.Lock()
		t.conn.farewell = readClose(&args)
		t.conn.mu.Unlock()
	case id == connectionCloseOK:
		return errClosed
	case id == connectionBlocked:
		reason := string(args.short())
		t.conn.alarm.Store(&reason)
		t.conn.options.OnAlarm(true, reason)
	case id == connectionUnblocked:
		t.conn.alarm.Store(nil)
		t.conn.options.OnAlarm(false, "")
	}
	t.flush()
	t.unread = frame
	return nil
}

// channel returns nil for a channel that has ended, or that amqp091 has to itself.
func (t *tap) channel(number uint16) *Channel {
	if t.last == nil || t.last.number != number || isClosed(t.last.done) {
		t.conn.mu.Lock()
		t.last = t.conn.channels[number]
		t.conn.mu.Unlock()
		if t.last != nil && isClosed(t.last.done) {
			t.last = nil
		}
	}
	return t.last
}

func (t *tap) flush() {
	for _, ch := range t.busy {
		ch.unflushed = false
		ch.listener.flush()
	}
	clear(t.busy)
	t.busy = t.busy[:0]
}

func readClose(args *cursor[[]byte]) error {
	return refusal{int(args.uint(2)), string(args.short())}
}
