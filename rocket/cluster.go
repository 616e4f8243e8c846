package rocket

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	// unlistedLife is how long a broker is still dialled after the name servers drop it.
	unlistedLife = time.Hour

	masterID            = "0"
	permRead, permWrite = 4, 2
	// maxListedQueues guards against a route that would have us allocate without end.
	maxListedQueues = 1 << 13
)

// brokerData is how a name server lists a broker.
type brokerData struct {
	Cluster, BrokerName string
	BrokerAddrs         map[string]string
}

// addresses returns the master's, which may be empty, and the replicas'.
func (d brokerData) addresses() (master string, replicas []string) {
	for _, id := range slices.Sorted(maps.Keys(d.BrokerAddrs)) {
		addr := d.BrokerAddrs[id]
		// A broker joins its address and port with a colon, even if that is IPv6.
		if i := strings.LastIndexByte(addr, ':'); i >= 0 {
			addr = net.JoinHostPort(strings.Trim(addr[:i], "[]"), addr[i+1:])
		}
		if id == masterID {
			master = addr
		} else if addr != "" {
			replicas = append(replicas, addr)
		}
	}
	return master, replicas
}

// share is one broker's part of a topic.
type share struct {
	broker *broker
	// Of so many queues, the first reads may be read and the first writes written.
	queues, reads, writes int
	stamp                 stamp
	listed                time.Time
}

// target is a queue that can be sent to.
type target struct {
	broker *broker
	queue  int
}

// route says where a topic's queues are. It never changes once made.
type route struct {
	shares  []share // sorted by the broker's name
	targets []target

	layout layout
	homes  []home // by the hash of a key
	// absent names the brokers of the layout that have no share, being away.
	absent []string
	// garbled is why there is no layout, if its record is at fault.
	garbled error
	// unrecorded says that the layout is only what this client has seen.
	unrecorded bool
}

func newRoute(shares map[string]share, l layout) *route {
	r := &route{layout: l, homes: l.homes(shares)}
	for _, s := range l.serving() {
		if _, listed := shares[s.broker]; !listed {
			r.absent = append(r.absent, cmp.Or(s.broker, "(unnamed)"))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(shares)) {
		s := shares[name]
		r.shares = append(r.shares, s)
		for queue := range s.writes {
			r.targets = append(r.targets, target{s.broker, queue})
		}
	}
	return r
}

func (r *route) brokers() []*broker {
	var brokers []*broker
	for _, s := range r.shares {
		brokers = append(brokers, s.broker)
	}
	return brokers
}

// isAllIn reports whether there is a session with every broker that has the topic.
func (r *route) isAllIn(sessions []*session) bool {
	return len(r.absent) == 0 && len(sessions) == len(r.shares)
}

// shareOf is the zero value for a broker that does not have the topic.
func (r *route) shareOf(b *broker) share {
	for _, s := range r.shares {
		if s.broker == b {
			return s
		}
	}
	return share{}
}

var bareKey = regexp.MustCompile(`([{,]\s*)(-?\d+)\s*:`)

// decodeJSON also takes the unquoted integer keys that RocketMQ writes.
func decodeJSON[T any](body []byte) (T, error) {
	var value T
	if !json.Valid(body) {
		body = bareKey.ReplaceAll(body, []byte(`$1"$2":`))
	}
	if err := json.Unmarshal(body, &value); err != nil {
		return value, fmt.Errorf("%w: %w", remoting.ErrMalformed, err)
	}
	return value, nil
}

// listings returns each name server's listing of each broker, by name.
func (c *conn) listings(ctx context.Context) (map[string][]brokerData, error) {
	const doing = "asking the name servers for their brokers"
	replies, err := c.askNameServers(ctx, &remoting.Request{Code: remoting.GetCluster})
	if err != nil {
		return nil, explain(err, doing)
	}
	listings := map[string][]brokerData{}
	for _, reply := range replies {
		info, err := decodeJSON[struct{ BrokerAddrTable map[string]brokerData }](reply.Body)
		if err != nil {
			return nil, explain(err, doing)
		}
		for name, listing := range info.BrokerAddrTable {
			listings[name] = append(listings[name], listing)
		}
	}
	return listings, nil
}

// allBrokers names those that are up, in any cluster.
func (c *conn) allBrokers(ctx context.Context) ([]string, error) {
	listings, err := c.listings(ctx)
	return slices.Collect(maps.Keys(listings)), err
}

// listBrokers returns the brokers of the chosen cluster, or else of all, and
// the names of their clusters.
func (c *conn) listBrokers(ctx context.Context) (brokers []*broker, clusters []string, err error) {
	listings, err := c.listings(ctx)
	if err != nil {
		return nil, nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(listings)) {
		cluster := listings[name][0].Cluster
		clusters = append(clusters, cluster)
		if c.cluster == "" || c.cluster == cluster {
			b, err := c.brokerAt(name, listings[name])
			if err != nil {
				return nil, nil, err
			}
			if b != nil {
				brokers = append(brokers, b)
			}
		}
	}
	clusters = slices.Compact(slices.Sorted(slices.Values(clusters)))
	switch {
	case len(listings) == 0:
		return nil, nil, fmt.Errorf("%w: no broker has registered with the name servers", driver.ErrUnavailable)
	case len(brokers) == 0:
		return nil, nil, fmt.Errorf("%w: no broker is in the cluster that URL key cluster names; there are brokers in %q",
			driver.ErrUnavailable, strings.Join(clusters, ", "))
	case c.cluster != "":
		clusters = []string{c.cluster}
	}
	return brokers, clusters, nil
}

// listShares returns what the name servers know of a topic, by broker.
func (c *conn) listShares(ctx context.Context, topic string) (map[string]share, error) {
	doing := fmt.Sprintf("asking for the route of topic %q", topic)
	replies, err := c.askNameServers(ctx, &remoting.Request{Code: remoting.GetRoute, Fields: []remoting.Field{remoting.Text("topic", topic)}}, remoting.NoSuchTopic)
	if err != nil {
		return nil, explain(err, doing)
	}
	shares, listings := map[string]share{}, map[string][]brokerData{}
	for _, reply := range replies {
		if err := readRoute(reply.Body, shares, listings); err != nil && reply.Status() == remoting.OK {
			return nil, explain(err, doing)
		}
	}
	for name, s := range shares {
		if s.broker, err = c.brokerAt(name, listings[name]); err != nil {
			return nil, err
		}
		if shares[name] = s; s.broker == nil {
			delete(shares, name)
		}
	}
	return shares, nil
}

// readRoute adds one name server's answer to those of the others.
func readRoute(body []byte, shares map[string]share, listings map[string][]brokerData) error {
	data, err := decodeJSON[struct {
		BrokerDatas []brokerData
		QueueDatas  []struct {
			BrokerName                                        string
			ReadQueueNums, WriteQueueNums, Perm, TopicSysFlag int
		}
	}](body)
	if err != nil {
		return err
	}
	for _, listing := range data.BrokerDatas {
		listings[listing.BrokerName] = append(listings[listing.BrokerName], listing)
	}
	for _, queues := range data.QueueDatas {
		s := share{reads: queues.ReadQueueNums, writes: queues.WriteQueueNums, stamp: readStamp(queues.TopicSysFlag), listed: time.Now()}
		s.queues = max(s.reads, s.writes)
		if min(s.reads, s.writes) < 0 || s.queues > maxListedQueues {
			return fmt.Errorf("%w: a route with %d and %d queues", remoting.ErrMalformed, s.reads, s.writes)
		}
		if queues.Perm&permRead == 0 {
			s.reads = 0
		}
		if queues.Perm&permWrite == 0 {
			s.writes = 0
		}
		if _, known := shares[queues.BrokerName]; !known {
			shares[queues.BrokerName] = s
		}
	}
	return nil
}
