package testbroker

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
)

// NATSOptions are how a private nats-server differs from a stock one with JetStream.
type NATSOptions struct {
	// TLS makes it insist on TLS, with this authority's server certificate.
	TLS *CA
	// Config is further lines of its configuration file, such as accounts.
	Config []string
}

// NATSServer is a nats-server in a process of its own.
type NATSServer struct {
	*Node
	URL string // for mq.Open
}

// StartNATS starts a private nats-server, of the version that tools/go.mod names.
func StartNATS(t T, o NATSOptions) *NATSServer {
	t.Helper()
	return startNATS(t, 1, o)[0]
}

// StartNATSCluster starts three private servers that form one cluster. They may still
// be electing a leader when it returns.
func StartNATSCluster(t T, o NATSOptions) []*NATSServer {
	t.Helper()
	return startNATS(t, 3, o)
}

func startNATS(t T, count int, o NATSOptions) []*NATSServer {
	t.Helper()
	gate(t, NATS)
	servers, err := newNATS(private(t), count, o)
	check(t, err)
	for _, server := range servers {
		startAll(t, server.Node)
	}
	return servers
}

func newNATS(place placer, count int, o NATSOptions) ([]*NATSServer, error) {
	program, err := buildNATS()
	if err != nil {
		return nil, err
	}
	sites, routes := make([]site, count), make([]string, count)
	for i := range sites {
		if sites[i], err = place(fmt.Sprint("nats-", i)); err != nil {
			return nil, err
		}
		routes[i] = fmt.Sprintf("%q", "nats://"+sites[i].addr(1))
	}
	var servers []*NATSServer
	for i, s := range sites {
		lines := []string{fmt.Sprintf("server_name: n%d\nlisten: %q\njetstream { store_dir: %q }", i, s.addr(0), s.path("data"))}
		if count > 1 {
			lines = append(lines, fmt.Sprintf("cluster { name: mq, listen: %q, routes: [%s] }", s.addr(1), strings.Join(routes, ", ")))
		}
		if ca := o.TLS; ca != nil {
			lines = append(lines, fmt.Sprintf("tls { cert_file: %q, key_file: %q, ca_file: %q }", ca.Server.CertFile, ca.Server.KeyFile, ca.File))
		}
		if err := s.write("nats.conf", append(lines, o.Config...)...); err != nil {
			return nil, err
		}
		node := newNode(s, "Server is ready", program, "--config", s.path("nats.conf"))
		servers = append(servers, &NATSServer{Node: node, URL: "nats://" + node.Addr})
	}
	return servers, nil
}

// buildNATS builds the server in tools/, so that no user of the library depends on it.
var buildNATS = sync.OnceValues(func() (string, error) {
	tools := filepath.Join(sourceDir(), "..", "..", "tools")
	versions, err := os.ReadFile(filepath.Join(tools, "go.mod"))
	if err != nil {
		return "", err
	}
	dir, err := cached("nats-"+fingerprint(string(versions)), func(dir string) error {
		return run(exec.CommandContext(context.Background(), "go", "build", "-C", tools, "-o", filepath.Join(dir, "nats-server"), "github.com/nats-io/nats-server/v2"))
	})
	return filepath.Join(dir, "nats-server"), err
})
