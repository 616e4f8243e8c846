package rocket

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq"
	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/rocket/internal/remoting"
)

const halvesTopic = "pay.ments"

// offers records the halves that a driver hands to mq.
type offers struct {
	mu  sync.Mutex
	got []driver.Outgoing
}

// adopt fails the first time for a body that starts with "flaky", and always for "hopeless".
func (o *offers) adopt(_ context.Context, half *driver.Outgoing) error {
	first := o.count(string(half.Body)) == 0
	o.mu.Lock()
	defer o.mu.Unlock()
	o.got = append(o.got, *half)
	if string(half.Body) == "hopeless" {
		return driver.ErrTooLarge
	}
	if first && strings.HasPrefix(string(half.Body), "flaky") {
		return errors.New("not stored")
	}
	return nil
}

func (o *offers) of(body string) (halves []driver.Outgoing) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, half := range o.got {
		if string(half.Body) == body {
			halves = append(halves, half)
		}
	}
	return halves
}

func (o *offers) count(body string) int { return len(o.of(body)) }

func joinProducers(t *testing.T, c *conn, group string) (driver.Producers, *offers) {
	t.Helper()
	o := &offers{}
	p, err := transactor{c}.JoinProducers(t.Context(), group, o.adopt)
	must(t, err)
	return p, o
}

func halfMessage(body string) *driver.Outgoing {
	return &driver.Outgoing{To: driver.Address{Topic: halvesTopic}, Message: driver.Message{
		ID: "the same ID", Key: "k", Headers: map[string]string{"PGROUP": "mine", "plain": "v"},
		Body: []byte(body), Timestamp: time.UnixMilli(1_700_000_000_000),
	}}
}

func prepare(t *testing.T, p driver.Producers, body string) driver.Half {
	t.Helper()
	h, err := p.Prepare(t.Context(), halfMessage(body))
	must(t, err)
	return h
}

// deafConn breaks at the first thing that it reads while losing is set.
type deafConn struct {
	net.Conn
	losing *atomic.Bool
}

func (c deafConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if c.losing.Load() {
		return 0, net.ErrClosed
	}
	return n, err
}

func TestHalfMessages(t *testing.T) {
	t.Parallel()
	url := testbroker.StartRocket(t, testbroker.RocketOptions{
		Brokers: []testbroker.BrokerOptions{{Properties: []string{"transactionCheckMax=4"}}},
	}).URL
	c, client := openDriver(t, testConfig(t, url)), open(t, url)
	got := subscribe(t, client, halvesTopic, "g", nil)
	s := firstSession(t, c)
	stranded := func() int64 {
		n, err := s.bound(t.Context(), remoting.GetMaxOffset, queueID{strandedTopic, 0}, "")
		must(t, err)
		return n
	}
	// strand leaves halves with no producer online, until the broker has given up on them.
	strand := func(group string, bodies ...string) (last driver.Half) {
		p, _ := joinProducers(t, c, group)
		must(t, p.Close(t.Context()))
		want := stranded() + int64(len(bodies))
		for _, body := range bodies {
			last = prepare(t, p, body)
		}
		eventually(t, "the broker gives up", func() bool { return stranded() >= want })
		return last
	}

	live, asked := joinProducers(t, c, "live")
	late := prepare(t, live, "undecided")
	prepare(t, live, "flaky check")
	must(t, prepare(t, live, "rolled back").Rollback(t.Context()))
	lost := []string{"hopeless", "flaky sweep"}
	for i := range 2 * pullCount {
		lost = append(lost, fmt.Sprint("lost", i))
	}
	// Once a check has copied a half, its commit leaves the copy pending.
	must(t, strand("crashed", append(lost, "lost99")...).Commit(t.Context()))
	got.await(t, "lost99")
	strand("another", "not ours")

	// The broker has had time for every check that it would make.
	if n := stranded(); asked.count("undecided") != 1 || asked.count("flaky check") != 2 || n != int64(len(lost))+2 {
		t.Fatalf("offered %+v, with %d stranded", asked.got, n)
	}
	half, want := asked.of("undecided")[0], halfMessage("undecided")
	if want.Headers[headerOrigin] = half.Headers[headerOrigin]; !reflect.DeepEqual(&half, want) {
		t.Errorf("offered %+v, want %+v", half, want)
	}
	hasCommitted := func() bool {
		committed, err := live.(driver.CommitFinder).HasCommitted(t.Context(), &half.Message)
		must(t, err)
		return committed
	}
	before := hasCommitted()
	must(t, late.Commit(t.Context()))
	if after := hasCommitted(); before || !after {
		t.Errorf("HasCommitted was %v before the commit, and %v after it", before, after)
	}
	if m := got.await(t, "undecided"); got.distinct() != 2 || len(m.Headers) != 2 {
		t.Errorf("%d messages arrived, with %+v; want the committed ones alone", got.distinct(), m)
	}

	// A commit whose answer was lost is not made again.
	var losing atomic.Bool
	cfg := testConfig(t, url)
	cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		socket, err := new(net.Dialer).DialContext(ctx, network, address)
		return deafConn{socket, &losing}, err
	}
	unlucky, _ := joinProducers(t, openDriver(t, cfg), "unlucky")
	must(t, unlucky.Close(t.Context()))
	unanswered := prepare(t, unlucky, "unanswered")
	losing.Store(true)
	wantError(t, unanswered.Commit(t.Context()), driver.ErrUnconfirmed)
	losing.Store(false)
	got.await(t, "unanswered")
	eventually(t, "the commit is confirmed", func() bool { return unanswered.Commit(t.Context()) == nil })
	publish(t, client, halvesTopic, mq.Message{Key: "k", Body: []byte("behind it")})
	got.await(t, "behind it")
	if reply, err := s.search(t.Context(), c.namespace.topic(halvesTopic), "the same ID", mostNamesakes); err != nil || bytes.Count(reply.Body, []byte("unanswered")) != 1 {
		t.Errorf("the commit was not stored exactly once: %v", err)
	}

	heir, recovered := joinProducers(t, c, "crashed")
	eventually(t, "every stranded half is offered", func() bool {
		return recovered.count(lost[len(lost)-1]) > 0 && recovered.count("flaky sweep") > 1
	})
	eventually(t, "the sweep is recorded", func() bool {
		offset, _, err := s.offset(t.Context(), queueID{strandedTopic, 0}, sweepersOf("crashed"))
		return err == nil && offset == stranded()
	})
	must(t, heir.Close(t.Context()))
	if len(recovered.got)-recovered.count("hopeless") != len(lost) {
		t.Errorf("%d offers, want one for each of %d halves and one repeat", len(recovered.got), len(lost))
	}
	strand("crashed", "lost later")
	_, again := joinProducers(t, c, "crashed")
	eventually(t, "the later half is offered", func() bool { return again.count("lost later") > 0 })
	if n := again.count(lost[2]); n != 0 {
		t.Errorf("a recovered half was offered %d more times", n)
	}
}
