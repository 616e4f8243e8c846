// Package wire gives an amqp091 connection what it lacks: contexts, timeouts, a socket
// that merges writes, and one result for each published message. It uses only that
// library's public API.
package wire

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/mq/mq/driver/driverkit"
)

// closeTimeout is all that Close gives the broker to agree.
const closeTimeout = 50 * time.Millisecond

var (
	// ErrTimeout means that the broker took longer than [Options.Timeout].
	ErrTimeout = errors.New("RabbitMQ did not answer in time")

	errClosed = errors.New("connection closed")
)

// Options say how to log in, and how long to wait.
type Options struct {
	Login       amqp.Authentication
	User, Vhost string
	// Name is shown by the broker's tools.
	Name string
	// ChannelMax and FrameMax, unless 0, may lower the broker's limits.
	ChannelMax, FrameMax int
	// Heartbeat is rounded up to whole seconds.
	Heartbeat time.Duration
	// Timeout bounds each write and each reply, unless an alarm blocks the connection.
	Timeout time.Duration
	// OnAlarm is told when the broker blocks the connection, and when it relents.
	OnAlarm func(blocked bool, reason string)
}

// Conn is one connection. It is safe for concurrent use.
type Conn struct {
	options Options
	client  *amqp.Connection
	socket  *socket
	life    context.Context // its cause is why the connection ended
	fail    context.CancelCauseFunc
	tasks   *driverkit.Tasks

	alarm    atomic.Pointer[amqp.Blocking]
	progress atomic.Uint64 // rises with each confirm, and as a long write goes on

	turns      chan struct{}
	unanswered atomic.Int32
	idle       chan *amqp.Channel
}

// Open logs in over stream, which is raw or TLS on top of it. It closes raw if it fails.
func Open(ctx context.Context, raw, stream net.Conn, o Options) (_ *Conn, err error) {
	c := &Conn{options: o, turns: make(chan struct{}, maxRequests), idle: make(chan *amqp.Channel, maxIdleChannels)}
	c.life, c.fail = context.WithCancelCause(context.Background())
	c.tasks = driverkit.NewTasks(c.life)
	s := newSocket(c, raw, stream)
	c.socket = s

	heartbeat := min((o.Heartbeat + time.Second - 1).Truncate(time.Second), math.MaxUint16*time.Second)
	properties := amqp.NewConnectionProperties()
	properties.SetClientConnectionName(o.Name)
	defer context.AfterFunc(ctx, func() { c.fail(ctx.Err()) })()
	c.client, err = amqp.Open(s, amqp.Config{
		SASL:  []amqp.Authentication{frankLogin{o.Login, properties}},
		Vhost: o.Vhost, Heartbeat: heartbeat, Locale: "en_US", Properties: properties,
		ChannelMax: uint16(o.ChannelMax), FrameSize: min(cmp.Or(o.FrameMax, maxFrame), maxFrame),
	})
	if err == nil {
		s.loggedIn(c.client.Config.FrameSize, heartbeat*5/2)
		closes, alarms := c.client.NotifyClose(make(chan *amqp.Error, 1)), c.client.NotifyBlocked(make(chan amqp.Blocking, 1))
		if c.tasks.Go(func() { c.watch(closes, alarms) }) {
			return c, nil
		}
	}
	err = asRefusal(err)
	if code, _ := Refusal(err); code == 0 && s.readErr.Load() != nil { // amqp091 blames the password for any lost socket
		err = *s.readErr.Load()
	}
	c.fail(err)
	_ = c.client.Close()
	c.tasks.Close()
	return nil, c.Err()
}

func (c *Conn) watch(closes <-chan *amqp.Error, alarms <-chan amqp.Blocking) {
	for !c.Broken() {
		select {
		case e := <-closes:
			c.fail(closeCause(e))
		case b, open := <-alarms:
			if !open {
				alarms = nil
				continue
			}
			c.alarm.Store(&b)
			c.options.OnAlarm(b.Active, b.Reason)
		case <-c.life.Done():
		}
	}
	_ = c.client.Close() // frees its goroutines, even one that waits to pass on an unrequested reply
}

func closeCause(e *amqp.Error) error {
	if e == nil {
		return errClosed
	}
	return asRefusal(e)
}

// frankLogin asks the broker to say so when it refuses a login. Otherwise it
// hangs up three seconds later, as a broken network might. amqp091 overwrites
// the client's capabilities just before it asks for the response.
type frankLogin struct {
	amqp.Authentication
	properties amqp.Table
}

func (l frankLogin) Response() string {
	if capabilities, ok := l.properties["capabilities"].(amqp.Table); ok {
		capabilities["authentication_failure_close"] = true
	}
	return l.Authentication.Response()
}

// Server returns the broker's name and version.
func (c *Conn) Server() (product, version string) {
	product, _ = c.client.Properties["product"].(string)
	version, _ = c.client.Properties["version"].(string)
	return product, version
}

// User is the name under which the connection logged in, or "" if it gave none.
func (c *Conn) User() string { return c.options.User }

// Alarm returns an error while the broker blocks the connection.
func (c *Conn) Alarm() error {
	if b := c.alarm.Load(); b != nil && b.Active {
		return fmt.Errorf("RabbitMQ blocks publishers: %s", b.Reason)
	}
	return nil
}

// UpdateSecret replaces the token that the connection logged in with.
func (c *Conn) UpdateSecret(ctx context.Context, secret string) error {
	_, err := await(ctx, c, func() (struct{}, error) { return struct{}{}, c.client.UpdateSecret(secret, "renewed") }, func(struct{}) {})
	return err
}

// Context ends with the connection.
func (c *Conn) Context() context.Context { return c.life }

// Broken reports whether the connection has ended.
func (c *Conn) Broken() bool { return c.life.Err() != nil }

// Err is why the connection ended, or nil.
func (c *Conn) Err() error { return context.Cause(c.life) }

// Close drops the connection, after a moment's try at parting in a way that
// leaves no warning in the broker's log.
func (c *Conn) Close() error {
	defer time.AfterFunc(closeTimeout, func() { c.fail(errClosed) }).Stop()
	c.tasks.Go(func() { _ = c.client.Close() })
	<-c.life.Done()
	c.tasks.Close()
	return nil
}
