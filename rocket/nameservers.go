package rocket

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	"github.com/mq/mq/driver"
	"github.com/mq/mq/driver/driverkit"
	"github.com/mq/mq/rocket/internal/remoting"
)

const (
	nameServerPort = 9876

	// nameServerGrace is how long the other name servers are waited for once one has answered.
	nameServerGrace = 100 * time.Millisecond

	// The address server is asked again after listLife, as the stock client does, and after
	// doubtedListLife while no name server answers.
	listLife, doubtedListLife = 2 * time.Minute, time.Second

	keyAddressServer = "address_server"
)

type nameServerLink = driverkit.Link[*remoting.Conn]

// nameServers are those of the URL, or those that an address server lists.
type nameServers struct {
	client        *conn
	addressServer *url.URL // nil unless the URL names one

	mu       sync.Mutex
	links    map[string]*nameServerLink // by address; nil once closed
	listedAt time.Time
}

func newNameServers(c *conn) (*nameServers, error) {
	n := &nameServers{client: c, links: map[string]*nameServerLink{}}
	var hosts []string
	for _, host := range c.cfg.Hosts {
		hosts = append(hosts, listItems(host)...)
	}
	switch text := c.cfg.Params.Text(keyAddressServer); {
	case text == "" && len(hosts) == 0:
		return nil, fmt.Errorf("%w: the URL names no name server or proxy, as in rocketmq://localhost:9876", driver.ErrInvalid)
	case text == "":
		n.use(hosts)
	case len(hosts) > 0:
		return nil, fmt.Errorf("%w: the URL has both hosts and %s; write rocketmq://?%[2]s=http://HOST/PATH", driver.ErrInvalid, keyAddressServer)
	default:
		server, err := url.Parse(text)
		if err != nil || server.Host == "" || server.Scheme != "http" && server.Scheme != "https" {
			return nil, fmt.Errorf("%w: URL key %s must be such as http://HOST:8080/rocketmq/nsaddr", driver.ErrInvalid, keyAddressServer)
		}
		n.addressServer = server
	}
	return n, nil
}

// use keeps the links to hosts, and closes the rest.
func (n *nameServers) use(hosts []string) {
	n.mu.Lock()
	old := n.links
	if old != nil {
		n.links = map[string]*nameServerLink{}
		for _, host := range hosts {
			addr, c := driver.WithPort(host, nameServerPort), n.client
			if n.links[addr] = old[addr]; old[addr] == nil {
				n.links[addr] = driverkit.NewLink(func(ctx context.Context) (*remoting.Conn, error) {
					return remoting.Dial(ctx, &c.cfg, addr, remoting.Options{Signer: c.signer, Timeout: c.cfg.WriteTimeout})
				})
			}
		}
		maps.DeleteFunc(old, func(addr string, _ *nameServerLink) bool { return n.links[addr] != nil })
	}
	n.mu.Unlock()
	_ = closeAll(old)
}

func (n *nameServers) close() error {
	n.mu.Lock()
	links := n.links
	n.links = nil
	n.mu.Unlock()
	return closeAll(links)
}

func closeAll(links map[string]*nameServerLink) (failures error) {
	for _, link := range links {
		failures = errors.Join(failures, link.Close())
	}
	return failures
}

// current returns the links, and renews the list in the background if it is older than life.
// The old one serves while the address server is away.
func (n *nameServers) current(life time.Duration) []*nameServerLink {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.addressServer != nil && time.Since(n.listedAt) > life {
		n.listedAt = time.Now()
		tasks := n.client.tasks
		tasks.Go(func() { _ = n.fetch(tasks.Context()) })
	}
	return slices.Collect(maps.Values(n.links))
}

// fetch asks the address server, if there is one. It follows no redirect and uses no
// proxy, either of which would be an address that nobody gave us.
func (n *nameServers) fetch(ctx context.Context) error {
	if n.addressServer == nil {
		return nil
	}
	cfg := &n.client.cfg
	ctx, cancel := context.WithTimeout(ctx, cfg.DialTimeout+cfg.WriteTimeout)
	defer cancel()
	transport := &http.Transport{DialContext: cfg.Dial, DisableKeepAlives: true}
	if cfg.TLS != nil {
		transport.DialTLSContext = cfg.DialTLS
	}
	doing := "asking the address server " + n.addressServer.Host
	response, err := transport.RoundTrip((&http.Request{URL: n.addressServer, Header: http.Header{}}).WithContext(ctx))
	if err != nil {
		return explain(err, doing)
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(io.LimitReader(response.Body, 64<<10))
	hosts := listItems(string(body))
	isNoAddress := func(host string) bool { _, _, err := net.SplitHostPort(host); return err != nil }
	if err == nil && (response.StatusCode != http.StatusOK || len(hosts) == 0 || slices.ContainsFunc(hosts, isNoAddress)) {
		err = fmt.Errorf("it answered %d with no list such as ns-1:9876;ns-2:9876", response.StatusCode)
	}
	if err != nil {
		return explain(err, doing)
	}
	n.use(hosts)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.listedAt = time.Now()
	return nil
}

// askNameServers returns the replies of all that give one, since each has its
// own view, and one that has just started knows only part of the cluster. A refusal
// with one of the statuses in expected is a reply too.
func (c *conn) askNameServers(ctx context.Context, req *remoting.Request, expected ...remoting.Status) ([]*remoting.Command, error) {
	links := c.nameServers.current(listLife)
	if len(links) == 0 {
		return nil, errClosed
	}
	replies, failures := driverkit.AskAll(ctx, links, nameServerGrace, func(ctx context.Context, link *nameServerLink) (*remoting.Command, error) {
		server, err := link.Get(ctx)
		if errors.Is(err, driver.ErrClosed) && c.tasks.Context().Err() == nil {
			return nil, fmt.Errorf("%w: the address server no longer lists a name server", driver.ErrUnavailable)
		}
		if err != nil {
			return nil, err
		}
		reply, err := server.Call(ctx, req)
		if slices.ContainsFunc(expected, func(status remoting.Status) bool { return remoting.Refused(err, status) }) {
			err = nil
		}
		return reply, err
	})
	if len(replies) == 0 {
		c.nameServers.current(doubtedListLife)
		return nil, failures
	}
	return replies, nil
}
