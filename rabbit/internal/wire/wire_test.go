package wire

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	timeout   = 10 * time.Second
	heartbeat = time.Minute
)

// standIn plays the broker, to say things at moments when a real one seldom does.
type standIn struct {
	net.Conn
	published chan struct{}
	mute      atomic.Bool
}

// method is a class and a method of it.
type method uint32

const (
	connectionBlocked   method = 10<<16 | 60
	connectionUnblocked method = 10<<16 | 61
	channelOpen         method = 20<<16 | 10
	channelClose        method = 20<<16 | 40
	basicReturn         method = 60<<16 | 50
	basicDeliver        method = 60<<16 | 60
	basicAck            method = 60<<16 | 80
	basicNack           method = 60<<16 | 120

	frameMethod, frameBody = 1, 3
)

func frame(kind byte, channel uint16, payload string) []byte {
	head := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint16([]byte{kind}, channel), uint32(len(payload)))
	return append(append(head, payload...), 0xCE)
}

func methodFrame(channel uint16, id method, args string) []byte {
	return frame(frameMethod, channel, string(binary.BigEndian.AppendUint32(nil, uint32(id)))+args)
}

func (s *standIn) say(frames ...[]byte) { _, _ = s.Write(slices.Concat(frames...)) }

func confirm(id method, tag uint64, multiple byte) []byte {
	return methodFrame(1, id, string(append(binary.BigEndian.AppendUint64(nil, tag), multiple)))
}

// content returns the frames of a message that follow its method. It has one header, n.
func content(body string, n byte) []byte {
	size := string(binary.BigEndian.AppendUint64(nil, uint64(len(body))))
	return append(frame(frameHeader, 1, "\x00\x3c\x00\x00"+size+"\x20\x00\x00\x00\x00\x04\x01nB"+string([]byte{n})), frame(frameBody, 1, body)...)
}

func returnOf(body string, n byte) []byte {
	return append(methodFrame(1, basicReturn, "\x01\x38\x00\x00\x00"), content(body, n)...)
}

func (s *standIn) serve() {
	replies := map[method]string{
		10<<16 | 11: "\x00\x00\x00\x02\x00\x00\x00\x00", 10<<16 | 40: "\x00", channelOpen: "\x00\x00\x00\x00", channelClose: "",
		85<<16 | 10: "", 60<<16 | 10: "", 60<<16 | 20: "\x00",
	}
	_, _ = io.CopyN(io.Discard, s, 8)
	s.say(methodFrame(0, 10<<16|10, "\x00\x09\x00\x00\x00\x00\x00\x00\x00\x08EXTERNAL\x00\x00\x00\x05en_US"))
	for head := make([]byte, frameHead); ; {
		if _, err := io.ReadFull(s, head); err != nil {
			return
		}
		payload := make([]byte, binary.BigEndian.Uint32(head[3:])+1)
		if _, err := io.ReadFull(s, payload); err != nil {
			return
		}
		switch head[0] {
		case frameHeader:
			s.published <- struct{}{}
		case frameMethod:
			id := method(binary.BigEndian.Uint32(payload))
			args, known := replies[id]
			if id == 10<<16|11 {
				id = 10<<16 | 29
			}
			if known && !s.mute.Load() {
				s.say(methodFrame(binary.BigEndian.Uint16(head[1:]), id+1, args))
			}
		}
	}
}

func connect(t *testing.T) (*Conn, *standIn) {
	near, far := net.Pipe()
	s := &standIn{Conn: far, published: make(chan struct{}, 16)}
	go s.serve()
	c, err := Open(t.Context(), near, near, Options{Login: &amqp.ExternalAuth{}, Heartbeat: heartbeat, Timeout: timeout, OnAlarm: func(bool, string) {}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = c.Close()
		for synctest.Wait(); len(s.published) > 0; synctest.Wait() {
			<-s.published
		}
	})
	return c, s
}

// publish returns once the stand-in has all that it will take, with a way to await the results.
func publish(t *testing.T, c *Conn, messages ...Message) (results func() []error) {
	p, err := c.NewPublisher(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	batch := make([]Publication, len(messages))
	for i, m := range messages {
		batch[i].Message = m
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		p.Publish(batch, func() {})
	}()
	synctest.Wait()
	return func() (errs []error) {
		<-done
		for _, m := range batch {
			errs = append(errs, m.Err)
		}
		return errs
	}
}

func expect(t *testing.T, got []error, want ...error) {
	t.Helper()
	if !slices.EqualFunc(got, want, errors.Is) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestEachResultGoesToItsMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, broker := connect(t)
		twin := func(body string, n byte) Message {
			return Message{Publishing: amqp.Publishing{Body: []byte(body), Headers: amqp.Table{"n": n}}}
		}
		oversize := Message{Publishing: amqp.Publishing{Headers: amqp.Table{"h": strings.Repeat("h", maxFrame)}}}
		results := publish(t, c, twin("a", 1), oversize, twin("a", 2), twin("b", 1), twin("c", 1), twin("d", 1), twin("d", 1))
		broker.say(
			returnOf("a", 2),
			confirm(basicNack, 4, 0), // out of order, and then covered by a multiple-ack
			returnOf("d", 9),         // the broker has changed its headers
			returnOf("d", 1),
			confirm(basicAck, 6, 1),
		)
		expect(t, results(), nil, ErrOversize, ErrReturned, nil, ErrNacked, ErrReturned, ErrReturned)
	})
}

func TestClosedChannelSparesWhatWasConfirmed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, broker := connect(t)
		results := publish(t, c, Message{}, Message{})
		broker.say(confirm(basicAck, 2, 0), methodFrame(1, channelClose, "\x01\x94\x04gone\x00\x00\x00\x00"))
		errs := results()
		if code, text := Refusal(errs[0]); code != amqp.NotFound || text != "gone" || errs[1] != nil || c.Broken() {
			t.Errorf("got %v, and the connection's error is %v", errs, c.Err())
		}
	})
}

func TestSilenceEndsAPublish(t *testing.T) {
	for _, mute := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			c, broker := connect(t)
			began, results := time.Now(), publish(t, c, Message{}, Message{})
			broker.mute.Store(mute)
			expect(t, results(), ErrTimeout, ErrTimeout)
			if took := time.Since(began); took < timeout || took > timeout*5/4 || c.Broken() != mute {
				t.Errorf("mute %v: gave up after %v, and the connection's error is %v", mute, took, c.Err())
			}
		})
	}
}

func TestBrokerThatStopsReadingEndsAPublish(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := connect(t)
		errs := publish(t, c, make([]Message, 100)...)()
		expect(t, errs, slices.Repeat([]error{errStuck}, 100)...)
	})
}

func TestSlowConfirmsAreNoTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, broker := connect(t)
		earlier, later := publish(t, c, make([]Message, 5)...), publish(t, c, Message{})
		broker.mute.Store(true) // as if its request were behind the messages
		for tag := range uint64(5) {
			time.Sleep(timeout / 2)
			broker.say(confirm(basicAck, tag+1, 0))
		}
		broker.say(methodFrame(2, basicAck, "\x00\x00\x00\x00\x00\x00\x00\x01\x00"))
		expect(t, append(earlier(), later()...), make([]error, 6)...)
	})
}

func TestAlarmIsOutwaited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, broker := connect(t)
		results := publish(t, c, Message{})
		broker.say(methodFrame(0, connectionBlocked, "\x03low"))
		time.Sleep(5*timeout - time.Millisecond)
		if c.Alarm() == nil {
			t.Error("no alarm is reported")
		}
		broker.say(methodFrame(0, connectionUnblocked, ""))
		time.Sleep(time.Second)
		broker.say(confirm(basicAck, 1, 0))
		expect(t, append(results(), c.Alarm()), nil, nil)
	})
}

func TestUnrequestedReplyEndsOnlyTheConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, broker := connect(t)
		results := publish(t, c, Message{})
		broker.say(methodFrame(1, 60<<16|11, ""))
		expect(t, results(), ErrTimeout)
	})
}

func TestMissedHeartbeatsEndTheConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, broker := connect(t)
		time.Sleep(2 * heartbeat)
		broker.say(frame(frameHeartbeat, 0, ""))
		time.Sleep(2 * heartbeat)
		alive := c.Err()
		time.Sleep(heartbeat)
		expect(t, []error{alive, c.Err()}, nil, errSilent)
	})
}

type collector struct{ tags []uint64 }

func (c *collector) Deliver(d *amqp.Delivery) { c.tags = append(c.tags, d.DeliveryTag) }
func (*collector) Flush()                     {}

func TestConsumersOfAChannelDeliverByRisingTag(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, broker := connect(t)
		var inbox collector
		channel, err := c.NewConsumer(t.Context(), &inbox)
		expect(t, []error{err, channel.Consume(t.Context(), "q", "a", 100, nil), channel.Consume(t.Context(), "q", "b", 100, nil)}, nil, nil, nil)
		var frames [][]byte
		for i := range byte(100) {
			frames = append(frames, methodFrame(1, basicDeliver, string([]byte{1, 'a' + i%2, 0, 0, 0, 0, 0, 0, 0, i + 1, 0, 0, 0})), content("body", 0))
		}
		broker.say(frames...)
		if synctest.Wait(); len(inbox.tags) != 100 || !slices.IsSorted(inbox.tags) {
			t.Errorf("got %v", inbox.tags)
		}
	})
}

func FuzzMakeReadable(f *testing.F) {
	f.Add("\x00\x00\x00\x04\x01nB\x01")
	f.Add("\x00\x00\x00\x0c\x01nF\x00\x00\x00\x05\x00A\xff\xff\xff")
	f.Add("\xff\xff\xff\xff")
	f.Fuzz(func(t *testing.T, table string) {
		got := makeReadable(frame(frameHeader, 1, strings.Repeat("\x00", 12)+"\x20\x00"+table), 64)
		if int(binary.BigEndian.Uint32(got[3:])) != len(got)-frameHead-1 || got[len(got)-1] != 0xCE {
			t.Fatalf("%q became %q", table, got)
		}
	})
}
