package nsq

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/mq/mq/internal/backoff"
)

// cluster is the nodes in the URL and those that nsqlookupd lists.
type cluster struct {
	*settings
	web *web

	life    context.Context
	stop    context.CancelFunc
	polling sync.WaitGroup

	// publishing is the node that takes all publishes until it fails.
	publishing  atomic.Pointer[node]
	lookupdDown atomic.Bool

	mu     sync.Mutex
	nodes  []*node                    // replaced, never changed; those of the URL come first
	joined chan struct{}              // closed and replaced when a node joins
	groups map[string]map[string]bool // by topic, those that this client declared
}

func newCluster(s *settings) *cluster {
	c := &cluster{settings: s, web: newWeb(s.Config), joined: make(chan struct{}), groups: map[string]map[string]bool{}}
	c.life, c.stop = context.WithCancel(context.Background())
	for _, address := range s.nsqds {
		c.nodes = append(c.nodes, newNode(c.life, s, address))
	}
	return c
}

func (c *cluster) members() []*node {
	nodes, _ := c.watch()
	return nodes
}

func (c *cluster) watch() (nodes []*node, joined <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.nodes, c.joined
}

// bind returns a context that Close also ends.
func (c *cluster) bind(ctx context.Context) (context.Context, context.CancelFunc) {
	return either(ctx, c.life)
}

// discover asks nsqlookupd which nodes there are. All of them count, not only
// those that have a topic already, so a new topic needs no finding.
func (c *cluster) discover(ctx context.Context) error {
	if len(c.lookupds) == 0 {
		return nil
	}
	listed, err := c.listNodes(ctx)
	if ctx.Err() == nil {
		c.lookupdDown.Store(err != nil)
	}
	if len(listed) > 0 { // a lookupd that has just restarted knows nobody
		for _, n := range c.update(listed) {
			c.Logger.Info("mq: an nsqd has left", "address", n.address)
			c.failOver(n)
			n.close()
		}
	}
	if ctx.Err() == nil {
		for _, n := range c.members() {
			n.listing.Store(listed[n.address])
		}
	}
	return err
}

// refresh is discover for a caller that can make do with the last list.
func (c *cluster) refresh(ctx context.Context) {
	if !c.lookupdDown.Load() {
		_ = c.discover(ctx) // poll reports it
	}
}

// update adds the listed nodes, and returns those that have left. One that we
// are still connected to has not, whatever nsqlookupd thinks.
func (c *cluster) update(listed map[string]*listing) (left []*node) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		return nil
	}
	var nodes []*node
	for _, n := range c.nodes {
		if listed[n.address] == nil && n.sockets.Load() == 0 && !slices.Contains(c.nsqds, n.address) {
			left = append(left, n)
		} else {
			nodes = append(nodes, n)
		}
	}
	known := len(nodes)
	for address, listing := range listed {
		i := slices.IndexFunc(nodes, func(n *node) bool { return n.address == address })
		if i < 0 {
			i, nodes = len(nodes), append(nodes, newNode(c.life, c.settings, address))
		}
		nodes[i].mu.Lock()
		nodes[i].http = listing.http
		nodes[i].mu.Unlock()
	}
	if fresh := nodes[known:]; len(fresh) > 0 {
		// Each client publishes to its first, so this spreads the load.
		rand.Shuffle(len(fresh), func(i, j int) { fresh[i], fresh[j] = fresh[j], fresh[i] })
		close(c.joined)
		c.joined = make(chan struct{})
	}
	c.nodes = nodes
	return left
}

func (c *cluster) poll() {
	for failures := 0; backoff.Sleep(c.life, c.lookupdPoll) == nil; {
		err := c.discover(c.life)
		if err == nil || c.life.Err() != nil {
			failures = 0
		} else if failures++; backoff.WorthLogging(failures) {
			c.Logger.Warn("mq: no nsqlookupd answers; keeping the nsqd that are known", "tries", failures, "error", err)
		}
	}
}

// failOver moves publishing from a node to the next, unless it has moved on already.
func (c *cluster) failOver(from *node) {
	nodes := c.members()
	c.publishing.CompareAndSwap(from, nodes[(slices.Index(nodes, from)+1)%len(nodes)])
}

func (c *cluster) close() {
	c.stop()
	c.polling.Wait()
	for _, n := range c.members() {
		n.close()
	}
	c.web.close()
}

// either returns a context that ends with ctx or with other.
func either(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	if other.Err() != nil {
		cancel()
	}
	stop := context.AfterFunc(other, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}
