package nsq_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

func TestEachMessageOfABrokenPipelineGetsItsOwnVerdict(t *testing.T) {
	t.Parallel()
	refuse := func(text string) func(standIn) { return func(s standIn) { s.refuse(text) } }
	for name, c := range map[string]struct {
		atSecond      func(standIn)
		second, third error
	}{
		"hang-up":        {func(standIn) {}, driver.ErrUnconfirmed, driver.ErrUnconfirmed},
		"no permission":  {refuse(`E_UNAUTHORIZED AUTH failed for MPUB on "b" ""`), driver.ErrDenied, nil},
		"bad name":       {refuse("E_BAD_TOPIC MPUB topic name is not valid"), driver.ErrInvalid, nil},
		"exiting":        {refuse("E_PUB_FAILED PUB failed exiting"), driver.ErrUnavailable, driver.ErrUnavailable},
		"partly stored":  {refuse("E_MPUB_FAILED MPUB failed no space left on device"), driver.ErrUnconfirmed, driver.ErrUnavailable},
		"unknown error":  {refuse("E_NEW something"), driver.ErrUnconfirmed, driver.ErrUnconfirmed},
		"strange reply":  {func(s standIn) { s.reply("CLOSE_WAIT") }, driver.ErrUnconfirmed, driver.ErrUnconfirmed},
		"stray message":  {func(s standIn) { s.deliver("0123456789abcdef", "OK") }, driver.ErrUnconfirmed, driver.ErrUnconfirmed},
		"limit, forever": {refuse("E_BAD_BODY MPUB body too big 9000001 > 9000000"), driver.ErrUnavailable, driver.ErrUnavailable},
	} {
		t.Run(name, func(t *testing.T) {
			conn := openDriver(t, startStandIn(t, func(s standIn, command string) bool {
				if command == "MPUB b" {
					c.atSecond(s)
					return false
				}
				if command != "NOP" {
					s.reply("_heartbeat_")
					s.reply("OK")
				}
				return true
			}))
			batch := []*driver.Outgoing{outgoing("c", 1), outgoing("b", 1), outgoing("a", 1), outgoing("b", 1)}
			conn.Publish(t.Context(), batch)
			for i, want := range []error{c.third, c.second, nil, c.second} {
				got := batch[i].Err
				if !errors.Is(got, want) || errors.Is(got, driver.ErrUnconfirmed) != errors.Is(want, driver.ErrUnconfirmed) {
					t.Errorf("message %d, to %s: %v; want %v", i, batch[i].To.Topic, got, want)
				}
			}
		})
	}
}

func TestWhatNeverLeftTheClientIsNotInDoubt(t *testing.T) {
	t.Parallel()
	ctx, interrupt := context.WithCancel(t.Context())
	returned := make(chan struct{})
	conn := openDriver(t, startStandIn(t, func(standIn, string) bool {
		interrupt()
		<-returned // and reads no more
		return false
	}))
	batch := []*driver.Outgoing{outgoing("a", 1), outgoing("b", 64<<20), outgoing("c", 1)}
	conn.Publish(ctx, batch)
	close(returned)
	wantError(t, batch[0].Err, driver.ErrUnconfirmed, "")
	wantError(t, batch[1].Err, driver.ErrUnavailable, "")
	wantError(t, batch[2].Err, driver.ErrUnavailable, "")
}

func TestAnUnrequestedReplyConfirmsNothing(t *testing.T) {
	t.Parallel()
	dropped := make(chan struct{})
	conn := openDriver(t, startStandIn(t, func(s standIn, command string) bool {
		if command == "PUB first" {
			s.reply("OK")
			s.reply("OK")
			_, _ = io.Copy(io.Discard, s.in)
			close(dropped)
		}
		return false
	}))
	first, second := outgoing("first", 1), outgoing("second", 1)
	conn.Publish(t.Context(), []*driver.Outgoing{first})
	must(t, first.Err)
	next(t, dropped)
	conn.Publish(t.Context(), []*driver.Outgoing{second})
	wantError(t, second.Err, driver.ErrUnconfirmed, "")
}

func TestPublishersOutliveAServerThatRepeatsItself(t *testing.T) {
	t.Parallel()
	client := open(t, "nsq://"+startStandIn(t, func(s standIn, _ string) bool {
		s.reply("OK")
		s.reply("OK")
		return true
	}))
	var publishers sync.WaitGroup
	for range 50 {
		publishers.Go(func() {
			for range 5 {
				if _, err := client.Publish(t.Context(), "t", mq.Message{}); err != nil {
					t.Error(err)
				}
			}
		})
	}
	publishers.Wait()
}

func TestLimitsComeFromNSQD(t *testing.T) {
	t.Parallel()
	n := testbroker.StartNSQD(t, func(o *nsqd.Options) {
		o.MaxMsgSize, o.MaxBodySize, o.MaxRdyCount, o.MaxMsgTimeout = 8000, 20_000, 50, 10*time.Second
	})
	client := open(t, n.URL)
	caps := client.Capabilities()
	if caps.Version != "1.3.0" || caps.MaxInFlight != 50 || caps.MaxHandlerTime > 10*time.Second || caps.MaxMessageSize < 4000 || caps.MaxMessageSize > 8000 {
		t.Errorf("capabilities: %+v", caps)
	}
	_, err := tryOpen(t, n.URL+"?msg_timeout=11s")
	wantError(t, err, mq.ErrUnsupported, "max-msg-timeout of 10s")

	t.Run("a batch past max-body-size is split", func(t *testing.T) {
		got := subscribe(t, client, "split", "g")
		bodies := numbered(strings.Repeat("x", 1000), 200)
		publish(t, client, "split", bodies...)
		got.expect(t, bodies...)
	})

	t.Run("a message past max-msg-size fails alone", func(t *testing.T) {
		conn := openDriver(t, n.Addr, "max_msg_size=1000000") // which is wrong
		must(t, conn.Declare(t.Context(), driver.Address{Topic: "big", Group: "g"}))
		batch := []*driver.Outgoing{outgoing("big", 10), outgoing("big", 9000), outgoing("big", 10)}
		conn.Publish(t.Context(), batch)
		must(t, errors.Join(batch[0].Err, batch[2].Err))
		wantError(t, batch[1].Err, driver.ErrTooLarge, "is 8000")
		count := counter(t, n)
		eventually(t, "the other two are stored once", func() bool { return count("big", "g").Ready == 2 })
	})
}

func TestIdleConnectionsAnswerHeartbeats(t *testing.T) {
	t.Parallel()
	var wire, log tap
	client := open(t, testbroker.URL(t, testbroker.NSQ), mq.WithHeartbeat(time.Second), wire.option(), log.logger())
	topic := "idle-" + mq.NewID()
	got := subscribe(t, client, topic, "g")
	publish(t, client, topic, "before")
	eventually(t, "four connections have each answered four", func() bool { return wire.count("NOP\n") >= 16 })
	publish(t, client, topic, "after")
	got.expect(t, "before", "after")
	if lost := log.count("connection lost"); lost > 0 {
		t.Errorf("%d connections were replaced", lost)
	}
}

func TestASalvagedCopyKeepsWhatFits(t *testing.T) {
	t.Parallel()
	const most = 4096
	n := testbroker.StartNSQD(t, func(o *nsqd.Options) { o.MaxMsgSize = most })
	conn := openDriver(t, n.Addr)
	_, in := receive(t, conn, "t", 10)
	for _, c := range []struct {
		room, headers int
		id            bool
	}{{1000, 2, true}, {300, 1, true}, {100, 0, true}, {0, 0, false}} {
		m := outgoing("t", most-c.room)
		m.Salvage, m.Headers = true, map[string]string{driver.ReservedPrefix + "why": strings.Repeat("x", 500), "own": strings.Repeat("x", 100)}
		conn.Publish(t.Context(), []*driver.Outgoing{m})
		must(t, m.Err)
		if d := next(t, in); len(d.Body) != len(m.Body) || len(d.Headers) != c.headers || (d.ID == m.ID) != c.id {
			t.Errorf("%+v: got %d bytes, %d headers and the ID %s", c, len(d.Body), len(d.Headers), d.ID)
		}
	}
	m := outgoing("t", most+1)
	m.Salvage = true
	conn.Publish(t.Context(), []*driver.Outgoing{m})
	wantError(t, m.Err, driver.ErrTooLarge, "max-msg-size")
}

// slowLink passes 640 kbit/s to address, behind buffers as large as loopback's.
func slowLink(t *testing.T, address string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", address)
			if err != nil {
				_ = near.Close()
				continue
			}
			go func() {
				_, _ = io.Copy(near, far)
				_ = near.Close()
			}()
			go func() {
				defer func() { _ = far.Close() }()
				for part := make([]byte, 8000); ; {
					n, err := near.Read(part)
					time.Sleep(time.Duration(n) * time.Second / 80_000)
					if _, failed := far.Write(part[:n]); err != nil || failed != nil {
						return
					}
				}
			}()
		}
	}()
	return listener.Addr().String()
}

func TestASlowLinkThatMakesProgressDoesNotTimeOut(t *testing.T) {
	t.Parallel()
	n := testbroker.StartNSQD(t)
	for name, bodies := range map[string][]string{"many": numbered(strings.Repeat("x", 1500), 400), "large": {strings.Repeat("x", 500_000)}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var wire tap
			publish(t, open(t, "nsq://"+slowLink(t, n.Addr)+"?write_timeout=4s", wire.option()), name, bodies...)
			if logins := wire.count("IDENTIFY\n"); logins != 2 {
				t.Errorf("%d connections; want one for Open and one to publish", logins)
			}
		})
	}
}

type completions chan error

func (c completions) Complete(err error) { c <- err }

func TestASlowTopicHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	n, done := testbroker.StartNSQD(t), make(completions, 2)
	silent := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	defer silent.Close()
	conn := openDriver(t, n.Addr, "nsqd_http="+n.HTTPAddr+","+silent.URL)
	conn.Publish(t.Context(), []*driver.Outgoing{outgoing("known", 1)})

	slow, known := outgoing("new", 1), outgoing("known", 1)
	known.Completer = done
	conn.Publish(t.Context(), []*driver.Outgoing{slow, known})
	must(t, errors.Join(slow.Err, next(t, done)))
}

func TestAFrozenNodeHoldsUpOnlyWhatWasSentToIt(t *testing.T) {
	t.Parallel()
	n, reached, thaw := testbroker.StartNSQD(t), make(chan struct{}, 1000), make(chan struct{})
	conn := openDriver(t, startStandIn(t, func(standIn, string) bool {
		reached <- struct{}{}
		<-thaw
		return false
	})+","+n.Addr)
	var calls sync.WaitGroup
	defer calls.Wait()
	defer close(thaw)
	results := make(chan error, 10_000)
	send := func() {
		calls.Go(func() {
			m := outgoing("t", 1)
			conn.Publish(t.Context(), []*driver.Outgoing{m})
			results <- m.Err
		})
	}
	send()
	next(t, reached)
	eventually(t, "a later message is answered", func() bool {
		send()
		return len(results) > 0
	})
	must(t, next(t, results))
}
