package nsq_test

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

// inbox takes deliveries and answers none.
type inbox chan driver.Delivery

func (in inbox) Deliver(batch []driver.Delivery) {
	for _, d := range batch {
		in <- d
	}
}
func (inbox) Withdraw(driver.Source) <-chan struct{} { return nil }
func (inbox) Degraded(error)                         {}
func (inbox) Lost(driver.Source)                     {}
func (inbox) Fail(error)                             {}

func receive(t *testing.T, conn driver.Conn, topic string, window int) (driver.Receiver, inbox) {
	t.Helper()
	in := make(inbox, 10_000)
	r, err := conn.Receive(t.Context(), driver.Intake{Address: driver.Address{Topic: topic, Group: "g"}, Window: window}, in)
	must(t, err)
	return r, in
}

func TestNoMessageWaitsForNSQDsFlushTick(t *testing.T) {
	t.Parallel()
	// With this tick and heartbeat, a message left in the buffer would fail the test.
	n := testbroker.StartNSQD(t, func(o *nsqd.Options) { o.OutputBufferTimeout = time.Hour })
	client := open(t, n.URL+"?heartbeat=60s&msg_timeout=5m")
	got := subscribe(t, client, "t", "g", mq.WithMaxInFlight(256))
	for _, burst := range slices.Repeat([]int{1, 1, 1, 2, 1, 3, 17, 1, 300, 1000, 1}, 5) {
		bodies := numbered("m", burst)
		publish(t, client, "t", bodies...)
		got.expect(t, bodies...)
	}
}

func TestCloseHandsBackWhatWasSentAndKeepsWhatWasFinished(t *testing.T) {
	t.Parallel()
	n := testbroker.StartNSQD(t)
	conn, count := openDriver(t, n.Addr), counter(t, n)
	must(t, conn.Declare(t.Context(), driver.Address{Topic: "t", Group: "g"}))
	publish(t, open(t, n.URL), "t", numbered("m", 3000)...)
	eventually(t, "all are ready", func() bool { return count("t", "g").Ready == 3000 })
	for left := int64(2999); left > 2990; left-- {
		r, in := receive(t, conn, "t", 2500)
		r.Ack([]driver.Receipt{next(t, in).Receipt})
		must(t, r.Close(t.Context())) // with nsqd in full flow
		if got := count("t", "g"); got.InFlight != 0 || got.Ready != left {
			t.Fatalf("after Close: %+v; want %d ready", got, left)
		}
	}
}

func TestCloseHandsBackALastMessage(t *testing.T) {
	t.Parallel()
	const id = "0123456789abcdef"
	for name, comesBeforeReplyTo := range map[string]string{"during CLS": "CLS", "after the grace": "TOUCH"} {
		t.Run(name, func(t *testing.T) {
			var sent, requeued atomic.Bool
			conn := openDriver(t, startStandIn(t, func(s standIn, command string) bool {
				verb, argument, _ := strings.Cut(command, " ")
				if verb == "SUB" && strings.Contains(argument, "_backlog") {
					s.refuse("E_UNAUTHORIZED AUTH failed for SUB")
					return false
				}
				if verb == comesBeforeReplyTo && !sent.Swap(true) {
					s.deliver(id, "last")
				}
				switch verb {
				case "SUB":
					s.reply("OK")
					s.reply("OK")
					s.reply("CLOSE_WAIT") // unrequested, so it must not count later
					s.refuse("E_FIN_FAILED FIN " + id + " failed ID not in flight")
					s.deliver("fedcba9876543210", "first")
				case "CLS":
					s.reply("CLOSE_WAIT")
				case "REQ":
					requeued.CompareAndSwap(false, argument == id+" 0")
				case "TOUCH":
					s.refuse("E_TOUCH_FAILED TOUCH " + argument + " failed ID not in flight")
				}
				return true
			}))
			r, in := receive(t, conn, mq.DeadLetterTopic("t", "g"), 10) // which then takes one connection
			next(t, in)
			must(t, r.Close(t.Context()))
			if !requeued.Load() || len(in) > 0 {
				t.Errorf("requeued: %v; delivered: %d", requeued.Load(), len(in))
			}
		})
	}
}

func TestAStaleReceiptSettlesNothing(t *testing.T) {
	t.Parallel()
	n := testbroker.StartNSQD(t)
	r, in := receive(t, openDriver(t, n.Addr), "t", 1)
	publish(t, open(t, n.URL), "t", "a", "b")
	first := []driver.Receipt{next(t, in).Receipt}
	r.Ack(first)
	next(t, in)
	r.Ack(first)
	must(t, r.Close(t.Context()))
	if got := counter(t, n)("t", "g"); got.Ready != 1 {
		t.Errorf("left %+v; want the second message", got)
	}
}

func TestStatsCoverRetriesAndDeadLetters(t *testing.T) {
	t.Parallel()
	n := testbroker.StartNSQD(t)
	client, count := open(t, n.URL), counter(t, n)
	must(t, client.EnsureGroup(t.Context(), "t", "offline"))
	finish := make(chan struct{})
	defer close(finish)
	_, err := client.Subscribe(t.Context(), "t", "g", mq.HandlerFunc(func(_ context.Context, d *mq.Delivery) error {
		switch string(d.Body) {
		case "later":
			return mq.Snooze(time.Hour)
		case "never":
			return mq.Permanent(context.Canceled)
		}
		<-finish
		return nil
	}))
	must(t, err)
	publish(t, client, "t", "later", "later", "never", "slow")
	eventually(t, "the counts are right", func() bool {
		return count("t", "g") == driver.Stats{InFlight: 1, Delayed: 2, Members: 1} &&
			count("t", "offline") == driver.Stats{Ready: 4} &&
			count(mq.DeadLetterTopic("t", "g"), "readers") == driver.Stats{Ready: 1}
	})
	_, err = open(t, n.URL+"?nsqd_http="+n.HTTPAddr).Purge(t.Context(), "t", "g")
	wantError(t, err, mq.ErrUnsupported, "members hold")

	groups, err := openDriver(t, n.Addr, "nsqd_http=http://"+n.HTTPAddr+"/").(driver.Inspector).Groups(t.Context(), "t")
	if err != nil || !slices.Equal(groups, []string{"g", "offline"}) {
		t.Errorf("groups: %v, %v", groups, err)
	}
	_, err = openDriver(t, n.Addr).(driver.Inspector).Groups(t.Context(), "t")
	wantError(t, err, driver.ErrUnsupported, "nsqd_http")
}
