package nsq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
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
	nodes := c.members()
	if len(nodes) == 0 {
		return terms{}, fmt.Errorf("%w: no nsqd has registered with nsqlookupd", driver.ErrUnavailable)
	}
	failures := make([]error, len(nodes))
	answers, err := driverkit.AskAll(ctx, nodes, stragglerWait, func(ctx context.Context, n *node) (terms, error) {
		t, err := c.askTerms(ctx, n)
		failures[slices.Index(nodes, n)] = err
		return t, err
	})
	if len(answers) == 0 {
		return terms{}, err
	}
	for i, err := range failures {
		switch {
		case err == nil:
			c.publishing.CompareAndSwap(nil, nodes[i])
		case errors.Is(err, driver.ErrUnavailable), errors.Is(err, context.Canceled):
			nodes[i].down.Store(true)
			c.Logger.Warn("mq: an nsqd does not answer; starting without it", "error", err)
		default:
			return terms{}, err // a mistake, which waiting will not mend
		}
	}
	agreed := answers[0]
	for _, t := range answers {
		agreed.maxMsgSize, agreed.maxReady = min(agreed.maxMsgSize, t.maxMsgSize), min(agreed.maxReady, t.maxReady)
		agreed.lease, agreed.maxHold = min(agreed.lease, t.lease), min(agreed.maxHold, t.maxHold)
	}
	if agreed.lease > agreed.maxHold {
		return terms{}, fmt.Errorf("%w: msg_timeout is past nsqd's max-msg-timeout of %v", driver.ErrUnsupported, agreed.maxHold)
	}
	if len(c.lookupds) > 0 {
		c.tasks.Go(c.poll)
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
