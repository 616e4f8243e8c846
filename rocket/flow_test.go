package rocket

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
	"github.com/mq/mq/rocket/internal/remoting"
)

type completions chan error

func (c completions) Complete(err error) { c <- err }

func TestAFrozenBrokerHoldsUpOnlyItsOwnMessages(t *testing.T) {
	routes := map[string]string{}
	for name, answers := range map[string]map[remoting.Code]answer{"frozen": {remoting.Send: raw("")}, "healthy": nil} {
		routes[name] = fmt.Sprintf(`{"brokerDatas":[{"brokerName":%q,"brokerAddrs":{0:%q}}],"queueDatas":[{"brokerName":%[1]q,"perm":6,"writeQueueNums":1}]}`,
			name, strings.TrimPrefix(fake(t, answers), "rocketmq://"))
	}
	cfg := testConfig(t, fake(t, map[remoting.Code]answer{remoting.GetRoute: func(request *remoting.Command) []byte {
		return replying(remoting.Command{Body: []byte(routes[request.Text("topic")])})(request)
	}}))
	cfg.WriteTimeout = time.Hour
	c := openDriver(t, cfg)
	for _, topics := range []string{"unknown", "known"} {
		done, returned := make(completions, 2), make(chan struct{})
		stuck, free := outgoing("frozen", "", []byte("m")), outgoing("healthy", "", []byte("m"))
		free.Completer = done
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			defer close(returned)
			c.Publish(ctx, []*driver.Outgoing{stuck, free})
		}()
		select {
		case err := <-done:
			must(t, err)
		case <-time.After(longWait):
			t.Errorf("with %s topics, the healthy broker's message waits", topics)
		}
		cancel()
		if <-returned; stuck.Err == nil {
			t.Error("the frozen broker's message counts as confirmed")
		}
	}
}

// slowLink carries a megabyte a second.
type slowLink struct{ net.Conn }

func (l slowLink) Write(b []byte) (int, error) {
	time.Sleep(time.Duration(len(b)) * time.Microsecond)
	return l.Conn.Write(b)
}

func TestASendThatMakesProgressDoesNotTimeOut(t *testing.T) {
	t.Parallel()
	cfg := testConfig(t, fake(t, nil))
	cfg.WriteTimeout = 3 * time.Second
	cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		socket, err := new(net.Dialer).DialContext(ctx, network, address)
		return slowLink{socket}, err
	}
	c := openDriver(t, cfg)
	batch := []*driver.Outgoing{outgoing("t", "", make([]byte, 4_000_000)), outgoing("t", "", make([]byte, 2_000_000))}
	_, err := c.resolve(t.Context(), batch[0].To)
	must(t, err)
	c.Publish(t.Context(), batch)
	for _, m := range batch {
		must(t, m.Err)
	}
}

func TestOnlyABurstIsSpreadMessageByMessage(t *testing.T) {
	var quiet topic
	now := time.Now()
	if run := quiet.runLength(now, 5000); run != 1 {
		t.Errorf("a burst goes in runs of %d", run)
	}
	for range 1000 {
		if now = now.Add(10 * time.Millisecond); quiet.runLength(now, 32) != busyRun {
			t.Fatal("sustained traffic is split")
		}
	}
	if run := quiet.runLength(now.Add(time.Second), 16); run != 1 {
		t.Errorf("a burst after a lull goes in runs of %d", run)
	}
}

// The messages meet parked pulls, and later wait as a backlog.
func TestReadAheadIsBoundedOverAllQueues(t *testing.T) {
	t.Parallel()
	const n, size = 12, 3 << 20
	url, in := testbroker.URL(t, testbroker.Rocket), &inbox{}
	intake := driver.Intake{Address: driver.Address{Topic: unique("large"), Group: "g"}, Window: 1}
	member, err := openDriver(t, testConfig(t, url)).Receive(t.Context(), intake, in)
	must(t, err)
	r, c := member.(*receiver), open(t, url)
	for i := range n {
		publish(t, c, intake.Topic, text(fmt.Sprintf("%02d", i)+strings.Repeat(" ", size)))
	}
	seen := map[string]bool{}
	for i := range n {
		d := in.await(t, i+1)[i]
		seen[string(d.Body[:2])] = true
		eventually(t, "it has read ahead", func() bool {
			r.mu.Lock()
			defer r.mu.Unlock()
			waiting := 0
			for _, q := range r.sources {
				waiting += len(q.waiting)
			}
			if waiting*size > readAhead {
				t.Errorf("%d messages wait beyond the window", waiting)
			}
			return waiting >= min(n-1-i, 2)
		})
		r.Ack([]driver.Receipt{d.Receipt})
	}
	if len(seen) != n {
		t.Errorf("got %d of %d messages", len(seen), n)
	}
}

// cutCopies breaks the connection under the next send.
type cutCopies struct {
	net.Conn
	armed *atomic.Bool
}

func (c cutCopies) Write(b []byte) (int, error) {
	if strings.Contains(string(b), "RECONSUME_TIME") && c.armed.Swap(false) {
		_ = c.Close()
	}
	return c.Conn.Write(b)
}

func TestAReleaseIsCountedThoughItsCopyFails(t *testing.T) {
	t.Parallel()
	o, in := newOneQueue(t, testbroker.URL(t, testbroker.Rocket), driver.Shared, 1), &inbox{}
	cfg, armed := testConfig(t, o.url), new(atomic.Bool)
	cfg.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		socket, err := new(net.Dialer).DialContext(ctx, network, address)
		return cutCopies{socket, armed}, err
	}
	r, err := openDriver(t, cfg).Receive(t.Context(), o.intake, in)
	must(t, err)
	armed.Store(true)
	for releases := range 3 {
		d := in.await(t, releases+1)[releases]
		if d.Redeliveries != releases {
			t.Fatalf("%d redeliveries after %d releases", d.Redeliveries, releases)
		}
		r.Release([]driver.Receipt{d.Receipt})
	}
}

// A private receiver has no topic to copy to.
func TestReleasedMessagesKeepToTheReadAhead(t *testing.T) {
	t.Parallel()
	const n, size = 6, 3 << 20
	url, in := testbroker.URL(t, testbroker.Rocket), &inbox{}
	intake := driver.Intake{Address: driver.Address{Topic: unique("large"), Group: "g"}, Mode: driver.Private, Window: n}
	member, err := openDriver(t, testConfig(t, url)).Receive(t.Context(), intake, in)
	must(t, err)
	r, c := member.(*receiver), open(t, url)
	for i := range n {
		publish(t, c, intake.Topic, text(fmt.Sprint(i)+strings.Repeat(" ", size)))
	}
	first := in.await(t, n)
	r.SetWindow(0)
	for _, d := range first {
		r.Release([]driver.Receipt{d.Receipt})
	}
	waiting := func() int {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.waitingBytes
	}
	eventually(t, "some are read again", func() bool { return waiting() > size })
	time.Sleep(3 * releaseGrace)
	if bytes := waiting(); bytes > readAhead {
		t.Errorf("%d bytes wait beyond the window", bytes)
	}
	r.SetWindow(n)
	seen := map[byte]bool{}
	for _, d := range in.await(t, 2*n)[n:] {
		seen[d.Body[0]] = true
	}
	if len(seen) != n {
		t.Errorf("%d of %d messages came again", len(seen), n)
	}
}
