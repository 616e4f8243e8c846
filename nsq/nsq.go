// Package nsq connects mq to NSQ. Importing it registers nsq:// URLs:
//
//	nsq://localhost:4150
//	nsq://:secret@nsqd-1,nsqd-2?tls=true
//	nsq://?lookupd=lookupd-1:4161,lookupd-2:4161
//
// docs/nsq.md has the URL keys, the topology and the format of the envelope in
// which IDs, headers and due times travel.
//
// The package uses go-nsq's commands and message codec over sockets of its own,
// because go-nsq's Producer and Consumer cannot keep mq's promises. They take no
// context, go on in plaintext when nsqd offers no TLS, do not wait for SUB to
// succeed, do not say which publishes a broken connection may have carried, and
// panic on an unrequested reply. They also flush every command by itself, where
// shared writes are what makes mq fast.
package nsq

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/driver/driverkit/envelope"
)

// Driver is the driver for nsq:// URLs.
var Driver driver.Driver = nsqDriver{}

func init() { driver.Register("nsq", Driver) }

const (
	// pipeline spares a batch the wait for a distant nsqd to answer the last. Any
	// deeper, and batches to a near one grow small.
	pipeline = 4

	pingHeadStart = 100 * time.Millisecond
)

var errClosed = fmt.Errorf("%w: NSQ connection", driver.ErrClosed)

type nsqDriver struct{}

func (nsqDriver) Keys() []string { return slices.Clone(keys) }

func (nsqDriver) Open(ctx context.Context, cfg driver.Config) (driver.Conn, error) {
	settings, err := readSettings(cfg)
	if err != nil {
		return nil, err
	}
	c := &conn{cluster: newCluster(settings)}
	if c.terms, err = c.open(ctx); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

// conn is one client's access to a set of nsqd.
type conn struct {
	*cluster
	terms terms
}

func (c *conn) Capabilities() driver.Capabilities {
	return driver.Capabilities{
		Broker:      "NSQ",
		Version:     c.terms.version,
		MaxSize:     int(c.terms.maxMsgSize) - envelope.Overhead,
		Pipeline:    pipeline,
		MaxWindow:   c.terms.maxReady,
		Lease:       c.terms.lease,
		MaxHold:     c.terms.maxHold,
		DelayMargin: delayMargin,
		NoStats:     !c.knowsHTTP(),
	}
}

// Ping logs in afresh, since no harmless command has a reply. Any node will do,
// but the others are troubled only if the one that we publish to is slow or down.
func (c *conn) Ping(ctx context.Context) error {
	ctx, cancel := c.tasks.Bind(ctx)
	defer cancel()
	first := c.publishing.Load()
	answers, err := driverkit.AskAll(ctx, c.members(), 0, func(ctx context.Context, n *node) (struct{}, error) {
		if n != first {
			if err := driverkit.Sleep(ctx, pingHeadStart); err != nil {
				return struct{}{}, err
			}
		}
		socket, err := n.dial(ctx, c.login())
		if err == nil {
			socket.Close()
		}
		return struct{}{}, err
	})
	if len(answers) > 0 {
		return nil
	}
	return err
}
