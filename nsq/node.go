package nsq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/url"
	"sync"
	"sync/atomic"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/nsq/internal/wire"
)

// node is one nsqd.
type node struct {
	address  string
	settings *settings

	publisher *driverkit.Link[*wire.Publisher]
	limits    [wire.Limits]atomic.Int64 // each is lowered by a refusal that names it
	sockets   atomic.Int64
	down      atomic.Bool             // the last dial failed
	single    atomic.Bool             // its address is not a balancer's
	listing   atomic.Pointer[listing] // nil unless nsqlookupd listed it when last asked

	mu        sync.RWMutex
	http      *url.URL                   // as advertised, if it was
	channels  map[string]map[string]bool // by topic, those that we have been in here
	furnished map[string]bool            // the topics that have all their groups here
	dials     int                        // of the publisher
	cutOff    map[driver.Address]bool    // the broadcasts that have lost this node
}

func newNode(s *settings, address string) *node {
	n := &node{address: address, settings: s, channels: map[string]map[string]bool{}, furnished: map[string]bool{}, cutOff: map[driver.Address]bool{}}
	n.publisher = driverkit.NewLink(n.dialPublisher)
	n.limits[wire.MaxMsgSize].Store(int64(cmp.Or(s.maxMsgSize, math.MaxInt32)))
	n.limits[wire.MaxBodySize].Store(int64(s.maxBodySize))
	n.limits[wire.MaxReqTimeout].Store(s.maxReqTimeout.Milliseconds())
	return n
}

func (n *node) String() string { return "nsqd " + n.address }

func (n *node) dial(ctx context.Context, login wire.Login) (*wire.Conn, error) {
	login.OnClose = func() { n.sockets.Add(-1) }
	socket, err := wire.Dial(ctx, n.address, login)
	if err == nil || ctx.Err() == nil {
		n.down.Store(err != nil)
	}
	if err != nil {
		return nil, fmt.Errorf("%v: %w", n, err)
	}
	n.sockets.Add(1)
	return socket, nil
}

func (n *node) dialPublisher(ctx context.Context) (*wire.Publisher, error) {
	socket, err := n.dial(ctx, n.settings.login())
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	clear(n.furnished) // groups may have been declared while it was away
	n.dials++
	n.mu.Unlock()

	return wire.NewPublisher(socket, func(cause error) {
		if !isRefusal(cause) { // which its publisher hears of
			n.settings.Logger.Warn("mq: connection lost; the next publish reconnects", "to", n.String(), "error", cause)
		}
	}), nil
}

// reachPublisher returns the publishing connection. In a hurry, it fails soon if the
// node is silent.
func (n *node) reachPublisher(ctx context.Context, hurry bool) (*wire.Publisher, error) {
	if !hurry {
		return n.publisher.Get(ctx)
	}
	publisher, ready := n.publisher.Current()
	if !ready {
		soon, cancel := context.WithTimeout(ctx, stragglerWait)
		defer cancel()
		return n.publisher.Get(soon)
	}
	if publisher.Overdue() > stragglerWait {
		return nil, fmt.Errorf("%v has stopped answering", n)
	}
	return publisher, nil
}

// subscribe returns a connection that has joined q, with RDY 0.
func (n *node) subscribe(ctx context.Context, login wire.Login, q queue) (*wire.Conn, error) {
	socket, err := n.dial(ctx, login)
	if err != nil {
		return nil, err
	}
	if err := socket.Subscribe(ctx, n.settings.topics.Native(q.topic), q.channel); err != nil {
		socket.Close()
		return nil, fmt.Errorf("%v: subscribe to topic %s, channel %s: %w", n, q.topic, q.channel, err)
	}
	if !isEphemeral(q.channel) {
		n.noteChannel(q)
	}
	return socket, nil
}

// create makes a channel in the only way that the TCP protocol has.
func (n *node) create(ctx context.Context, q queue) error {
	socket, err := n.subscribe(ctx, n.settings.login(), q)
	if err == nil {
		socket.Close()
	} else if refusal, ok := errors.AsType[wire.Refusal](err); ok && refusal.ChannelIsFull() {
		n.noteChannel(q)
		return nil
	}
	return err
}

func (n *node) noteChannel(q queue) {
	n.mu.Lock()
	defer n.mu.Unlock()
	addChannel(n.channels, q)
}

// surelyHas is false once the node may have restarted, perhaps on an empty disk.
func (n *node) surelyHas(q queue) bool {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.dials <= 1 && n.channels[q.topic][q.channel]
}

func (n *node) hasAnyChannel(topic string) bool {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return len(n.channels[topic]) > 0
}

// learn takes note of the limit that a refusal names, and reports whether it named one.
func (n *node) learn(refusal wire.Refusal) bool {
	limit, value, named := refusal.Limit()
	if named && value < n.limits[limit].Load() {
		n.limits[limit].Store(value)
	}
	return named
}

func (n *node) close() {
	_ = n.publisher.Close() // a Publisher's Close cannot fail
}

func addChannel(byTopic map[string]map[string]bool, q queue) {
	if byTopic[q.topic] == nil {
		byTopic[q.topic] = map[string]bool{}
	}
	byTopic[q.topic][q.channel] = true
}

func removeChannel(byTopic map[string]map[string]bool, q queue) {
	if delete(byTopic[q.topic], q.channel); q.channel == "" {
		delete(byTopic, q.topic)
	}
}
