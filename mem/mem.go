// Package mem is an in-memory broker that keeps every promise of package mq, for
// examples and unit tests. Importing it registers mem://NAME.
//
// Clients that open the same name in one process share a broker, which outlives
// them, so tests that must not meet use different names. The broker owns no
// goroutine or timer, so under [testing/synctest] a long delay passes at once.
//
// The URL key msg_timeout gives deliveries a time limit, as RabbitMQ has.
package mem

import (
	"context"
	"fmt"
	"path"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/mq/mq/driver"
)

// maxSize matches RabbitMQ's, the most generous of the real brokers.
const maxSize = 16 << 20

// Driver opens in-memory brokers. It is registered for mem://.
var Driver driver.Driver = opener{}

func init() { driver.Register("mem", Driver) }

var errOtherMode = fmt.Errorf("%w: the group's first subscription fixed whether it is ordered, and this one differs", driver.ErrInvalid)

type opener struct{}

var brokers = struct {
	sync.Mutex
	byName map[string]*broker
}{byName: map[string]*broker{}}

func (opener) Keys() []string { return nil }

func (opener) Open(_ context.Context, cfg driver.Config) (driver.Conn, error) {
	if cfg.TLS != nil || cfg.Username != "" || cfg.Password.Reveal() != "" {
		return nil, fmt.Errorf("%w: the in-memory broker has no TLS and no users", driver.ErrUnsupported)
	}
	name := path.Join(strings.Join(cfg.Hosts, ","), cfg.Path)
	brokers.Lock()
	defer brokers.Unlock()
	if brokers.byName[name] == nil {
		brokers.byName[name] = &broker{topics: map[string]*topic{}}
	}
	return &conn{broker: brokers.byName[name], cfg: cfg, members: map[*member]struct{}{}}, nil
}

type conn struct {
	*broker
	cfg     driver.Config
	closed  atomic.Bool
	members map[*member]struct{} // guarded by the broker's mutex
}

func (c *conn) Capabilities() driver.Capabilities {
	return driver.Capabilities{Broker: "mem", Version: "1", MaxSize: maxSize, Local: true, Ordering: true, MaxHold: c.cfg.MessageTimeout}
}

func (c *conn) Ping(context.Context) error {
	if c.closed.Load() {
		return driver.ErrClosed
	}
	return nil
}

// Publish takes the mutex once. On a busy machine each turn at it can take milliseconds.
func (c *conn) Publish(ctx context.Context, batch []*driver.Outgoing) {
	if err := c.Ping(ctx); err != nil {
		for _, out := range batch {
			out.Err = err
		}
		return
	}
	records := make([]*record, 0, 32) // on the stack
	for _, out := range batch {
		records = append(records, newRecord(&out.Message))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, out := range batch {
		c.storeLocked(out.To, c.cfg.TraitsOf(out.To.Topic).NoGroups, records[i])
	}
}

func (c *conn) Declare(ctx context.Context, group driver.Address) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.topic(group.Topic).group(group.Group)
	return c.Ping(ctx)
}

func (c *conn) Receive(ctx context.Context, intake driver.Intake, inbox driver.Inbox) (driver.Receiver, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.Ping(ctx); err != nil {
		return nil, err
	}
	t := c.topic(intake.Topic)
	var q *queue
	if intake.Mode == driver.Private {
		q = t.private()
		if q.label = intake.Group; intake.Guest {
			t.guests++
		}
	} else if q = t.group(intake.Group); q.joined && q.mode != intake.Mode {
		return nil, errOtherMode
	}
	m := &member{conn: c, topic: t, queue: q, inbox: inbox, guest: intake.Guest, window: intake.Window}
	c.members[m] = struct{}{}
	if q.joined = q.joined || !intake.Guest; q.joined || len(q.members) == 0 {
		q.mode = intake.Mode
	}
	q.members = append(q.members, m)
	q.dispatch()
	return m, nil
}

func (c *conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed.Store(true)
	for m := range c.members {
		m.window = 0
	}
	for m := range c.members {
		m.leave()
	}
	return nil
}
