package nsq

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	gonsq "github.com/nsqio/go-nsq"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/nsq/internal/wire"
)

const (
	// clockDoubt is how far behind ours a node's clock is taken to be when it cannot be read.
	clockDoubt = time.Second

	// balancerProbes is how many connections an address is tried with.
	balancerProbes = 6
)

var errBalancer = fmt.Errorf("%w: the address leads to several nsqd, and a group would miss the messages on all but one; list each nsqd in the URL, or add the key %s",
	driver.ErrUnsupported, keyLookupd)

// probeQueue returns a queue that nobody else uses, and that goes with its connection.
func probeQueue() queue { return queue{ephemeralName("clock"), "clock" + ephemeral} }

// echo publishes a message to itself, and returns it as nsqd stamped it. There is
// none without the right to, or if nsqd has no memory queue and drops it.
func (n *node) echo(ctx context.Context) (_ stamp, ok bool, _ error) {
	q := probeQueue()
	socket, err := n.subscribe(ctx, n.settings.login(), q)
	if isRefusal(err) {
		return stamp{}, false, nil
	}
	if err != nil {
		return stamp{}, false, err
	}
	defer socket.Close()
	ctx, cancel := context.WithTimeout(ctx, stragglerWait)
	defer cancel()
	request := wire.Append(wire.Append(nil, gonsq.Ready(1)), gonsq.Publish(q.topic, []byte("?")))
	for ; ; request = nil {
		frame, err := socket.Call(ctx, request)
		if err != nil {
			return stamp{}, false, nil
		}
		if frame.Type == gonsq.FrameTypeMessage {
			message, err := gonsq.DecodeMessage(frame.Data)
			if err != nil {
				return stamp{}, false, nil
			}
			return stamp{message.ID, message.Timestamp}, true, nil
		}
	}
}

// recentStamp returns a time that has just passed on n's clock, and how much later it
// may really be. Going by our own would drop new messages if nsqd's were behind.
func (n *node) recentStamp(ctx context.Context) (_ int64, doubt time.Duration, _ error) {
	echoed, ok, err := n.echo(ctx)
	if !ok {
		return time.Now().Add(-clockDoubt).UnixNano(), clockDoubt, err
	}
	return echoed.time, 0, nil
}

// refuseBalancer fails if connections to n's address end at different nsqd. A
// member would read one of them, and leave the group's messages on the others.
// With lookupd it reads them all under their own addresses.
func (n *node) refuseBalancer(ctx context.Context) error {
	if len(n.settings.lookupds) > 0 || n.single.Load() {
		return nil
	}
	first, ok, err := n.echo(ctx)
	if err != nil {
		return err
	}
	if ok {
		err = driverkit.Each(make([]struct{}, balancerProbes-1), func(int, struct{}) error {
			another, ok, err := n.echo(ctx)
			if ok && nodeIDIn(another.id) != nodeIDIn(first.id) {
				err = errBalancer
			}
			return err
		})
	}
	if errors.Is(err, errBalancer) {
		return fmt.Errorf("%v: %w", n, errBalancer)
	}
	n.single.Store(err == nil)
	return err
}

// nodeIDIn returns the --node-id that nsqd puts in bits 12 to 21 of a message's ID.
func nodeIDIn(id gonsq.MessageID) int {
	number, _ := strconv.ParseUint(string(id[:]), 16, 64) // IDs of another kind all give 0
	return int(number >> 12 & 1023)
}
