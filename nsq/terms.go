package nsq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/nsq/internal/wire"
)

const (
	// defaultLease is how long a dead consumer's messages stay with it. mq renews
	// the leases of a live one, so nsqd's minute would only slow recovery.
	defaultLease = 15 * time.Second

	// stragglerWait is how long a silent node delays a call that others have answered.
	stragglerWait = time.Second
)

// terms are the limits that hold on every node which answered at Open.
type terms struct {
	version        string
	maxMsgSize     int64
	maxReady       int
	lease, maxHold time.Duration
}

// open finds the nodes, logs in to each, and starts watching for more.
func (c *cluster) open(ctx context.Context) (terms, error) {
	if err := c.discover(ctx); err != nil {
		if len(c.nsqds) == 0 || errors.Is(err, driver.ErrDenied) {
			return terms{}, err
		}
		c.Logger.Warn("mq: no nsqlookupd answers; starting with the nsqd in the URL", "error", err)
	}
	answers, err := survey(ctx, c.members(), stragglerWait, c.askTerms)
	if err != nil {
		return terms{}, err
	}
	agreed := terms{maxMsgSize: math.MaxInt32, maxReady: math.MaxInt, lease: math.MaxInt64, maxHold: math.MaxInt64}
	for _, a := range answers {
		if a.err != nil {
			if !errors.Is(a.err, driver.ErrUnavailable) && !errors.Is(a.err, context.Canceled) {
				return terms{}, a.err // a mistake, which waiting will not mend
			}
			a.server.down.Store(true)
			c.Logger.Warn("mq: an nsqd does not answer; starting without it", "error", a.err)
			continue
		}
		c.publishing.CompareAndSwap(nil, a.server)
		agreed = terms{
			version:    cmp.Or(agreed.version, a.value.version),
			maxMsgSize: min(agreed.maxMsgSize, a.value.maxMsgSize),
			maxReady:   min(agreed.maxReady, a.value.maxReady),
			lease:      min(agreed.lease, a.value.lease),
			maxHold:    min(agreed.maxHold, a.value.maxHold),
		}
	}
	if agreed.lease > agreed.maxHold {
		return terms{}, fmt.Errorf("%w: msg_timeout is past nsqd's max-msg-timeout of %v", driver.ErrUnsupported, agreed.maxHold)
	}
	if len(c.lookupds) > 0 {
		c.polling.Go(c.poll)
	}
	return agreed, nil
}

func (c *cluster) askTerms(ctx context.Context, n *node) (terms, error) {
	socket, err := n.dial(ctx, c.login())
	if err != nil {
		return terms{}, err
	}
	defer socket.Close()
	t := terms{
		version:    socket.Server.Version,
		maxMsgSize: int64(c.maxMsgSize),
		maxReady:   socket.Server.MaxReady,
		maxHold:    cmp.Or(time.Duration(socket.Server.MaxMsgTimeoutMillis)*time.Millisecond, math.MaxInt64),
	}
	theirs := cmp.Or(time.Duration(socket.Server.MsgTimeoutMillis)*time.Millisecond, defaultLease)
	t.lease = cmp.Or(c.MessageTimeout, max(time.Second, min(defaultLease, theirs, t.maxHold)))
	if t.maxMsgSize == 0 {
		t.maxMsgSize, err = askMaxMsgSize(ctx, socket)
	}
	return t, err
}

func askMaxMsgSize(ctx context.Context, socket *wire.Conn) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	size, err := socket.AskMaxMsgSize(ctx, sizeQuestionTopic)
	switch {
	case errors.Is(err, driver.ErrDenied):
		return 0, err
	case err != nil: // something stands between us and nsqd
		return stockMaxMsgSize, nil
	}
	return size, nil
}
