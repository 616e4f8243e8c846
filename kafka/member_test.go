package kafka

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/mq/mq"
	"github.com/mq/mq/internal/testbroker"
)

// joinDropper is a connection that loses JoinGroup requests, while the heartbeats
// of its member go on over another.
type joinDropper struct {
	net.Conn
	left *atomic.Int64
}

func (c joinDropper) Write(request []byte) (int, error) {
	if len(request) >= 6 && kmsg.Key(binary.BigEndian.Uint16(request[4:])) == kmsg.JoinGroup && c.left.Add(-1) >= 0 {
		return len(request), nil
	}
	return c.Conn.Write(request)
}

// The coordinator gives up a member that does not join a rebalance, however well it heartbeats.
func TestMemberWhoseJoinIsLostSharesNoPartition(t *testing.T) {
	t.Parallel()
	for name, lost := range map[string]int64{"once": 1, "always": 1000} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := testbroker.URL(t, testbroker.Kafka)
			r, toLose := newRig(t, url), new(atomic.Int64)
			var mu sync.Mutex
			handledBy, byNewcomer := map[string]int{}, 0
			member := func(isNewcomer bool, opts ...mq.Option) {
				client := r.open(url, append(opts, mq.WithParam("session_timeout", "6s"))...)
				r.consume(client, "g", func(_ context.Context, d *mq.Delivery) error {
					mu.Lock()
					defer mu.Unlock()
					if handledBy[d.ID]++; isNewcomer {
						byNewcomer++
					}
					return nil
				}, mq.WithOrdering())
			}
			round := func(name string) (repeats, newcomers int) {
				r.publish(name, 16)
				r.until(name+" is handled", func() bool {
					mu.Lock()
					defer mu.Unlock()
					return handledBy[name+"-0"] > 0
				})
				time.Sleep(100 * time.Millisecond)
				mu.Lock()
				defer mu.Unlock()
				for i := range 16 {
					repeats += max(handledBy[fmt.Sprint(name, "-", i)]-1, 0)
				}
				return repeats, byNewcomer
			}

			member(false, mq.WithDialer(func(ctx context.Context, network, address string) (net.Conn, error) {
				conn, err := new(net.Dialer).DialContext(ctx, network, address)
				return joinDropper{conn, toLose}, err
			}))
			round("first")
			toLose.Store(lost)
			member(true)
			for n, newcomers := 0, 0; newcomers == 0; n++ {
				_, newcomers = round(fmt.Sprint("before", n))
			}
			for n := range 10 {
				if repeats, _ := round(fmt.Sprint("after", n)); repeats > 0 {
					t.Fatalf("both members handled %d of 16 messages", repeats)
				}
			}
		})
	}
}
