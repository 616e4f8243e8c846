package rocket

import (
	"context"
	"encoding/binary"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/internal/testbroker"
)

// traffic counts a client's open sockets, and the frames that it writes.
type traffic struct{ sockets, frames atomic.Int64 }

type countedSocket struct {
	net.Conn
	*traffic
}

func (c countedSocket) Write(b []byte) (int, error) {
	for at := 0; at+4 <= len(b); at += 4 + int(binary.BigEndian.Uint32(b[at:])) {
		c.frames.Add(1)
	}
	return c.Conn.Write(b)
}

func (c countedSocket) Close() error {
	c.sockets.Add(-1)
	return c.Conn.Close()
}

func (tr *traffic) dial(ctx context.Context, network, address string) (net.Conn, error) {
	socket, err := new(net.Dialer).DialContext(ctx, network, address)
	if err == nil {
		tr.sockets.Add(1)
	}
	return countedSocket{socket, tr}, err
}

func TestIdleSubscriptionsAreCheap(t *testing.T) {
	t.Parallel()
	const n, span = 12, 10 * time.Second
	url, sent := testbroker.URL(t, testbroker.Rocket), new(traffic)
	cfg := testConfig(t, url)
	cfg.Dial = sent.dial
	c, topic := openDriver(t, cfg), unique("idle")
	receivers, inboxes := make([]*receiver, n), make([]inbox, n)
	for i := range receivers {
		r, err := c.Receive(t.Context(), driver.Intake{Address: driver.Address{Topic: topic, Group: unique("g")}, Window: 1}, &inboxes[i])
		must(t, err)
		receivers[i] = r.(*receiver)
	}
	if open := sent.sockets.Load(); open > pooledSockets+2 {
		t.Errorf("%d sockets are open", open)
	}
	eventually(t, "each sends less than a request in two seconds", func() bool {
		time.Sleep(3 * time.Second)
		before := sent.frames.Load()
		time.Sleep(span)
		return sent.frames.Load()-before < int64(n*span/time.Second/2)
	})

	// One leaves in good order and one is dropped, from sockets that stay open.
	expired, cancel := context.WithCancel(t.Context())
	cancel()
	for i, ctx := range []context.Context{t.Context(), expired} {
		_ = receivers[i].Close(ctx)
		eventually(t, "the member is off the list", func() bool {
			clients, err := firstSession(t, c).clients(t.Context(), receivers[i].members)
			return err == nil && len(clients) == 0
		})
	}
	publish(t, open(t, url), topic, text("m"))
	for i := 2; i < n; i++ {
		inboxes[i].await(t, 1)
	}
}
