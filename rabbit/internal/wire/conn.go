// Package wire is an amqp091 connection whose messages take a short cut.
//
// amqp091 logs in, sends heartbeats, and makes every request that has a reply.
// Messages, confirms and acknowledgements are framed here, on the same socket.
// Package rabbit gives the reasons.
package wire

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	readBuffer = 64 << 10
	// writeChunk is how much must be written in each timeout.
	writeChunk = 256 << 10
	// maxFrame is RabbitMQ's default, and the most that we agree to.
	maxFrame = 128 << 10
	// farewellTimeout is all that Close gives the broker to agree.
	farewellTimeout = 50 * time.Millisecond
)

var (
	// ErrTimeout means that the broker took longer than [Options.Timeout].
	ErrTimeout = errors.New("RabbitMQ did not answer in time")

	errClosed = errors.New("connection closed")
	errSilent = errors.New("RabbitMQ missed its heartbeats")
	errStuck  = errors.New("RabbitMQ stopped reading")
)

// Options say how to log in, and how long to wait.
type Options struct {
	Login amqp.Authentication
	Vhost string
	// Name is shown by the broker's tools.
	Name string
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
	socket  net.Conn // closing it breaks a write, which closing TLS would wait for
	stream  net.Conn
	client  *amqp.Connection
	alarm   atomic.Pointer[string]
	tasks   sync.WaitGroup

	writing sync.Mutex
	stuck   *time.Timer

	opening    sync.Mutex
	lastOpened atomic.Uint32 // amqp091 does not tell a channel's number
	turns      chan struct{}
	unanswered atomic.Int32
	idle       chan *amqp.Channel

	mu       sync.Mutex
	channels map[uint16]*Channel
	farewell error // what the broker said as it closed the connection
	err      error
	done     chan struct{}
}

// Open logs in over stream, which is socket or TLS on top of it. It closes the
// socket if it fails.
func Open(ctx context.Context, socket, stream net.Conn, o Options) (*Conn, error) {
	c := &Conn{
		options: o, socket: socket, stream: stream,
		turns:    make(chan struct{}, maxRequests),
		idle:     make(chan *amqp.Channel, maxIdleChannels),
		channels: map[uint16]*Channel{},
		done:     make(chan struct{}),
	}
	c.stuck = time.AfterFunc(math.MaxInt64, c.giveUpWriting)
	heartbeat := min((o.Heartbeat + time.Second - 1).Truncate(time.Second), math.MaxUint16*time.Second)
	t := &tap{conn: c}
	t.patience.Store(math.MaxInt64) // ctx bounds the login
	t.silent = time.AfterFunc(math.MaxInt64, func() { c.fail(errSilent) })
	t.frames = bufio.NewReaderSize(watched{t}, readBuffer)

	properties := amqp.NewConnectionProperties()
	properties.SetClientConnectionName(o.Name)
	stop := context.AfterFunc(ctx, func() { c.fail(ctx.Err()) })
	client, err := amqp.Open(t, amqp.Config{
		SASL:  []amqp.Authentication{frankLogin{o.Login, properties}},
		Vhost: o.Vhost, Heartbeat: heartbeat, FrameSize: maxFrame, Locale: "en_US", Properties: properties,
	})
	stop()
	c.client = client
	t.patience.Store(int64(heartbeat * 5 / 2))
	t.silent.Reset(heartbeat * 5 / 2)
	c.tasks.Go(func() {
		<-c.done
		_ = client.Close() // frees its goroutines, even one that waits to pass on an unrequested reply
		t.silent.Stop()
		c.stuck.Stop()
	})
	if err != nil {
		c.fail(err) // amqp091 blames the password for any lost socket; the first cause is the true one
		c.tasks.Wait()
		return nil, c.Err()
	}
	return c, nil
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

// Alarm returns an error while the broker blocks the connection.
func (c *Conn) Alarm() error {
	if reason := c.alarm.Load(); reason != nil {
		return fmt.Errorf("RabbitMQ blocks publishers: %s", *reason)
	}
	return nil
}

// Broken reports whether the connection has ended.
func (c *Conn) Broken() bool { return isClosed(c.done) }

// Err is why the connection ended, or nil.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// Close drops the connection, after a moment's try at parting in a way that
// leaves no warning in the broker's log.
func (c *Conn) Close() error {
	impatience := time.AfterFunc(farewellTimeout, func() { c.fail(errClosed) })
	defer impatience.Stop()
	_ = c.write(appendConnectionClose(nil), c.done)
	<-c.done
	c.tasks.Wait()
	return nil
}

func (c *Conn) fail(cause error) {
	c.mu.Lock()
	if c.err != nil {
		c.mu.Unlock()
		return
	}
	if c.farewell != nil {
		cause = c.farewell
	}
	c.err = cause
	close(c.done)
	for _, ch := range c.channels {
		ch.end(cause)
	}
	c.mu.Unlock()
	_ = c.socket.Close()
}

// spawn runs task on a goroutine that Close waits for, unless the connection has ended.
func (c *Conn) spawn(task func()) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.tasks.Go(task)
	}
	return c.err
}

// write sends whole frames, unless over is closed. That is checked under the
// lock, because the number of a channel that has ended may already be another's.
func (c *Conn) write(frames []byte, over <-chan struct{}) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	if isClosed(over) {
		return errClosed
	}
	defer c.stuck.Stop()
	for len(frames) > 0 {
		c.stuck.Reset(c.options.Timeout)
		n, err := c.stream.Write(frames[:min(len(frames), writeChunk)])
		if err != nil {
			c.fail(err)
			return err
		}
		frames = frames[n:]
	}
	return nil
}

// giveUpWriting outwaits an alarm: a new connection would be blocked too, and
// what this one has sent would be stored twice.
func (c *Conn) giveUpWriting() {
	if c.Alarm() == nil {
		c.fail(errStuck)
	}
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
