// Package faultnet is a dialer whose connections can be made to fail.
//
// Given to mq.WithDialer it stands between one client and every address that
// the client reaches, advertised ones included, and disturbs nobody else.
package faultnet

import (
	"context"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// poll is how often a call that a fault holds up looks whether it may go on.
const poll = 5 * time.Millisecond

// Fault is a state of a [Network].
type Fault int32

const (
	// None passes everything, and lets through what other faults held up.
	None Fault = iota
	// Refuse cuts every connection and refuses new ones.
	Refuse
	// BlackHole silences every connection for good: writes vanish, and nothing
	// arrives, not even a close. Dials hang while it lasts.
	BlackHole
	// StopReading blocks writes, as a peer does whose buffers are full.
	StopReading
	// WithholdReplies passes writes, and holds back what the peer sends.
	WithholdReplies
)

// DialFunc opens a connection.
type DialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// Network is one client's connections. It is safe for concurrent use.
type Network struct {
	dial  DialFunc
	fault atomic.Int32
	hits  atomic.Int64

	mu      sync.Mutex
	open    map[*conn]bool
	dialled map[string]bool
}

// New returns a healthy network on top of dial.
func New(dial DialFunc) *Network {
	return &Network{dial: dial, open: map[*conn]bool{}, dialled: map[string]bool{}}
}

// Dial is a [DialFunc].
func (n *Network) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	n.mu.Lock()
	n.dialled[address] = true
	n.mu.Unlock()

	if n.has(BlackHole) {
		n.hits.Add(1)
	}
	for n.has(BlackHole) {
		if err := ctx.Err(); err != nil {
			return nil, &net.OpError{Op: "dial", Net: network, Err: err}
		}
		time.Sleep(poll)
	}
	if n.has(Refuse) {
		n.hits.Add(1)
		return nil, &net.OpError{Op: "dial", Net: network, Err: syscall.ECONNREFUSED}
	}
	inner, err := n.dial(ctx, network, address)
	if err != nil {
		return nil, err
	}

	c := &conn{Conn: inner, network: n}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.open[c] = true
	n.afflict(c) // a fault may have begun during the dial
	return c, nil
}

// Inject replaces the current fault.
func (n *Network) Inject(f Fault) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.hits.Store(0)
	n.fault.Store(int32(f))
	for c := range n.open {
		n.afflict(c)
	}
}

// Heal ends the current fault.
func (n *Network) Heal() { n.Inject(None) }

// Cut resets every connection, and returns how many were alive.
func (n *Network) Cut() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	alive := 0
	for c := range n.open {
		if c.cut() {
			alive++
		}
	}
	return alive
}

// Hits counts the dials, reads and writes that the current fault has met.
func (n *Network) Hits() int { return int(n.hits.Load()) }

// Open counts the connections that the client has not closed, cut ones included.
func (n *Network) Open() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.open)
}

// Dialled lists every address that the client has tried.
func (n *Network) Dialled() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Sorted(maps.Keys(n.dialled))
}

func (n *Network) has(f Fault) bool { return Fault(n.fault.Load()) == f }

func (n *Network) afflict(c *conn) {
	switch {
	case n.has(Refuse):
		c.cut()
	case n.has(BlackHole):
		c.silenced.Store(true)
	}
}

func (n *Network) forget(c *conn) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.open, c)
}
