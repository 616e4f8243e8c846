package nsq

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/mq/mq/driver/driverkit"
)

// cluster is the nodes in the URL and those that nsqlookupd lists.
type cluster struct {
	*settings
	web *web

	tasks *driverkit.Tasks

	// publishing is the node that takes all publishes until it fails.
	publishing  atomic.Pointer[node]
	lookupdDown atomic.Bool
	labels      labels

	mu      sync.Mutex
	nodes   []*node                    // replaced, never changed; those of the URL come first
	changed chan struct{}              // closed and replaced with nodes
	groups  map[string]map[string]bool // by topic, those that this client declared
}

func newCluster(s *settings) *cluster {
	c := &cluster{settings: s, web: newWeb(s.Config), tasks: driverkit.NewTasks(context.Background()), changed: make(chan struct{}), groups: map[string]map[string]bool{}}
	for _, address := range s.nsqds {
		c.nodes = append(c.nodes, newNode(s, address))
	}
	return c
}

func (c *cluster) members() []*node {
	nodes, _ := c.watch()
	return nodes
}

func (c *cluster) watch() (nodes []*node, changed <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.nodes, c.changed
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
	if c.tasks.Context().Err() != nil {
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
			i, nodes = len(nodes), append(nodes, newNode(c.settings, address))
		}
		nodes[i].mu.Lock()
		nodes[i].http = listing.http
		nodes[i].mu.Unlock()
	}
	// Each client publishes to its first, so this spreads the load.
	fresh := nodes[known:]
	rand.Shuffle(len(fresh), func(i, j int) { fresh[i], fresh[j] = fresh[j], fresh[i] })
	if len(fresh)+len(left) > 0 {
		close(c.changed)
		c.changed = make(chan struct{})
	}
	c.nodes = nodes
	return left
}

func (c *cluster) poll() {
	ctx := c.tasks.Context()
	for failures := 0; driverkit.Sleep(ctx, c.lookupdPoll) == nil; {
		err := c.discover(ctx)
		if err == nil || ctx.Err() != nil {
			failures = 0
		} else if failures++; driverkit.WorthLogging(failures) {
			c.Logger.Warn("mq: no nsqlookupd answers; keeping the nsqd that are known", "tries", failures, "error", err)
		}
	}
}

// failOver moves publishing from a node to the next, unless it has moved on already.
func (c *cluster) failOver(from *node) {
	nodes := c.members()
	c.publishing.CompareAndSwap(from, nodes[(slices.Index(nodes, from)+1)%len(nodes)])
}

func (c *cluster) Close() error {
	c.mu.Lock() // no node joins from here on
	c.tasks.Stop()
	c.mu.Unlock()
	for _, n := range c.members() {
		n.close()
	}
	c.tasks.Close()
	c.web.close()
	return nil
}
