package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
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
	published chan Message // with only its properties
}

func methodFrame(channel uint16, id method, args string) []byte {
	return endFrame(append(beginMethod(nil, channel, id), args...), 0)
}

func (s *standIn) say(frames ...[]byte) { _, _ = s.Write(slices.Concat(frames...)) }

func confirm(id method, tag uint64, multiple byte) []byte {
	return methodFrame(1, id, string(append(binary.BigEndian.AppendUint64(nil, tag), multiple)))
}

// content returns the frames of a message that follow its method.
func content(m Message) []byte {
	frames, _ := appendPublish(nil, 1, &m, maxFrame)
	return frames[binary.BigEndian.Uint32(frames[3:])+frameOverhead:]
}

func returnOf(m Message) []byte {
	return append(methodFrame(1, basicReturn, "\x01\x38\x00\x00\x00"), content(m)...)
}

func (s *standIn) serve() {
	replies := map[method][]byte{
		10<<16 | 11: methodFrame(0, 10<<16|30, "\x00\x00\x00\x02\x00\x00\x00\x00"),
		10<<16 | 40: methodFrame(0, 10<<16|41, "\x00"),
		20<<16 | 10: methodFrame(1, channelOpenOK, "\x00\x00\x00\x00"),
		85<<16 | 10: methodFrame(1, 85<<16|11, ""),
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
			s.published <- Message{Properties: readProperties(string(payload[12:]))}
		case frameMethod:
			if reply := replies[method(binary.BigEndian.Uint32(payload))]; reply != nil {
				s.say(reply)
			}
		}
	}
}

func connect(t *testing.T) (*Conn, *standIn) {
	near, far := net.Pipe()
	s := &standIn{Conn: far, published: make(chan Message, 16)}
	go s.serve()
	c, err := Open(t.Context(), near, near, Options{Login: &amqp.ExternalAuth{}, Heartbeat: heartbeat, Timeout: timeout, OnAlarm: func(bool, string) {}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = c.Close()
		for len(s.published) > 0 {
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
		p.Publish(batch)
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
		twin := func(body string, attempt int64) Message {
			return Message{Body: []byte(body), Properties: Properties{MessageID: "same", Headers: Table(AppendInt(nil, "n", attempt))}}
		}
		oversize := Message{Properties: Properties{Headers: Table(strings.Repeat("h", maxFrame))}}
		results := publish(t, c, twin("a", 1), oversize, twin("a", 2), twin("b", 1), twin("c", 1), twin("d", 1), twin("d", 1))
		broker.say(
			returnOf(twin("a", 2)),
			confirm(basicNack, 4, 0), // out of order, and then covered by a multiple-ack
			returnOf(twin("d", 9)),   // the broker has changed its headers
			returnOf(twin("d", 1)),
			confirm(basicAck, 99, 1), // unrequested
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
	for cause, count := range map[error]int{ErrTimeout: 1, errStuck: 100} {
		synctest.Test(t, func(t *testing.T) {
			c, _ := connect(t)
			began := time.Now()
			errs := publish(t, c, make([]Message, count)...)()
			expect(t, errs, slices.Repeat([]error{cause}, count)...)
			if took := time.Since(began); took != timeout || !c.Broken() {
				t.Errorf("gave up after %v, and the connection's error is %v", took, c.Err())
			}
		})
	}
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
		broker.say(methodFrame(1, classBasic<<16|11, ""))
		expect(t, results(), ErrTimeout)
	})
}

func TestMissedHeartbeatsEndTheConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, broker := connect(t)
		time.Sleep(2 * heartbeat)
		broker.say(endFrame(beginFrame(nil, frameHeartbeat, 0), 0))
		time.Sleep(2 * heartbeat)
		alive := c.Err()
		time.Sleep(heartbeat)
		expect(t, []error{alive, c.Err()}, nil, errSilent)
	})
}

type collector struct{ got []Delivery }

func (c *collector) Deliver(d *Delivery) { c.got = append(c.got, *d) }
func (*collector) Flush()                {}

func deliveryOf(m Message) []byte {
	return append(methodFrame(1, basicDeliver, "\x01c\x00\x00\x00\x00\x00\x00\x00\x07\x01\x01e\x01k"), content(m)...)
}

// receive returns what a consumer makes of a stream, and why the connection ended.
func receive(t *testing.T, stream []byte) (deliveries []Delivery, err error) {
	synctest.Test(t, func(t *testing.T) {
		c, broker := connect(t)
		var inbox collector
		if _, err := c.NewConsumer(t.Context(), &inbox); err != nil {
			t.Fatal(err)
		}
		broker.say(stream)
		_ = broker.Close()
		<-c.done
		synctest.Wait()
		deliveries, err = inbox.got, c.Err()
	})
	return deliveries, err
}

func TestBodiesOfAnySizeArrive(t *testing.T) {
	for _, size := range []int{0, 1, readBuffer, maxFrame - frameOverhead, maxFrame, trustedSize + 1} {
		sent := Message{Body: bytes.Repeat([]byte{frameEnd}, size), Properties: Properties{MessageID: "id", Timestamp: 1, AppID: "app"}}
		got, err := receive(t, deliveryOf(sent))
		if len(got) != 1 || got[0].Tag != 7 || !got[0].Redelivered || got[0].Properties != sent.Properties || !bytes.Equal(got[0].Body, sent.Body) {
			t.Errorf("%d bytes: %d deliveries, then %v", size, len(got), err)
		}
	}
}

func TestLengthsAreNotTrusted(t *testing.T) {
	hugeBody := deliveryOf(Message{Body: []byte("x")})
	header := binary.BigEndian.Uint32(hugeBody[3:]) + frameOverhead
	binary.BigEndian.PutUint64(hugeBody[header+frameHead+4:], 1<<62)
	_, bodyErr := receive(t, hugeBody)
	_, frameErr := receive(t, []byte("\x01\x00\x01\xff\xff\xff\xff"))
	_, webErr := receive(t, []byte("HTTP/1.1 400 Bad Request\r\n"))
	expect(t, []error{bodyErr, frameErr, webErr}, io.EOF, errFraming, errFraming)
}

func FuzzFrames(f *testing.F) {
	f.Add(deliveryOf(Message{Body: []byte("body"), Properties: Properties{Headers: Table(AppendInt(nil, "n", 1))}}))
	f.Add(slices.Concat(returnOf(Message{}), confirm(basicNack, 1, 1), methodFrame(0, connectionBlocked, "\x03low")))
	f.Fuzz(func(t *testing.T, stream []byte) {
		deliveries, _ := receive(t, stream)
		for _, d := range deliveries {
			if len(d.Body)+len(d.Headers) > len(stream) {
				t.Fatalf("%d bytes became %+v", len(stream), d)
			}
		}
	})
}
