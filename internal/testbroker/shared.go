package testbroker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
)

// Shared manages the servers that outlive a test, for scripts/brokers.
type Shared interface {
	// Start returns when the server is ready, and is quick if it already runs.
	Start(ctx context.Context, name Name) error
	// Stop shuts the server down cleanly, and keeps its address and data.
	Stop(ctx context.Context, name Name) error
	// Kill is Stop by kill -9.
	Kill(ctx context.Context, name Name) error
	// Remove ends the server and deletes its data.
	Remove(ctx context.Context, name Name) error
	// Running reports whether all of the server's processes are alive.
	Running(ctx context.Context, name Name) (bool, error)
	// URL is the server's address from Start until Remove, and otherwise empty.
	URL(ctx context.Context, name Name) (string, error)
}

// OpenShared uses docker-compose.yml if a Docker engine on this machine answers
// and MQ_BROKERS_DIR is not set. Otherwise it runs local processes, with their
// data in that directory or a temporary one.
func OpenShared(ctx context.Context) (Shared, error) {
	dir := os.Getenv("MQ_BROKERS_DIR")
	if dir == "" && dockerAnswers(ctx) {
		return compose{}, nil
	}
	dir, err := filepath.Abs(cmp.Or(dir, filepath.Join(os.TempDir(), fmt.Sprint("mq-brokers-", os.Geteuid()))))
	if err != nil {
		return nil, err
	}
	// Others may pass through, since PostgreSQL can run under another account.
	if err := os.MkdirAll(dir, 0o711); err != nil {
		return nil, err
	}
	info, err := os.Lstat(dir)
	if err != nil {
		return nil, err
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); !ok || int(stat.Uid) != os.Geteuid() {
		return nil, fmt.Errorf("%s belongs to another user: set MQ_BROKERS_DIR to a directory of yours", dir)
	}
	for variable, product := range map[string]string{"RABBITMQ_VERSION": "RabbitMQ", "ROCKETMQ_VERSION": "RocketMQ"} {
		if version := askedVersion(variable); version != "" {
			if err := checkVersion(product, version); err != nil {
				return nil, fmt.Errorf("%s: %w", variable, err)
			}
		}
	}
	return local{dir}, nil
}

// local keeps each server in a directory, with one beneath it for each process.
type local struct{ dir string }

// home includes the version, so that two can run side by side and none meets another's data.
func (l local) home(name Name) string {
	switch name {
	case Rabbit:
		return filepath.Join(l.dir, "rabbit-"+cmp.Or(askedVersion("RABBITMQ_VERSION"), defaultRabbitVersion))
	case Rocket:
		return filepath.Join(l.dir, "rocket-"+cmp.Or(askedVersion("ROCKETMQ_VERSION"), defaultRocketVersion))
	default:
		return filepath.Join(l.dir, string(name))
	}
}

// describe returns a server's processes in the order in which they start. The
// last is the server proper.
func (l local) describe(ctx context.Context, name Name) (nodes []*Node, url string, err error) {
	place := func(node string) (site, error) { return lastingSite(filepath.Join(l.home(name), node)) }
	switch name {
	case NSQ:
		n, err := newNSQD(place)
		if err != nil {
			return nil, "", err
		}
		return []*Node{n.Node}, n.URL + "?nsqd_http=" + n.HTTPAddr, nil
	case Rabbit:
		epmd, rabbits, err := newRabbits(ctx, place, 1, RabbitOptions{Management: true})
		if err != nil {
			return nil, "", err
		}
		return []*Node{epmd, rabbits[0].Node}, rabbits[0].URL + "?management=" + rabbits[0].ManagementAddr, nil
	case Rocket:
		if version := askedVersion("ROCKETMQ_VERSION"); isRocket4(version) {
			progressf("notice: RocketMQ %s listens on every network interface when it is run as shipped; "+
				"this script patches it to stay on loopback", version)
		}
		c, err := newRocket(ctx, place, RocketOptions{FullSpeed: true})
		if err != nil {
			return nil, "", err
		}
		return c.nodes(), c.URL, nil
	case Kafka:
		c, err := newKafka(ctx, place, KafkaOptions{})
		if err != nil {
			return nil, "", err
		}
		return c.Nodes, c.URL, nil
	case NATS:
		servers, err := newNATS(place, 1, NATSOptions{})
		if err != nil {
			return nil, "", err
		}
		return []*Node{servers[0].Node}, servers[0].URL, nil
	default:
		describe := map[Name]func(context.Context, placer) (*Database, error){Postgres: newPostgres, MariaDB: newMariaDB}[name]
		db, err := describe(ctx, place)
		if err != nil {
			return nil, "", err
		}
		return []*Node{db.Node}, db.URL, nil
	}
}

// lastingSite is a site that has the same ports each time.
func lastingSite(dir string) (site, error) {
	s := site{dir: dir}
	if err := os.MkdirAll(dir, 0o711); err != nil {
		return s, err
	}
	if text, err := os.ReadFile(s.path("ports")); err == nil {
		_, err = fmt.Sscan(string(text), &s.basePort)
		return s, err
	}
	// Nothing holds these ports until the server starts, so the choices of this
	// process stay reserved until it exits.
	basePort, reservation, err := reservePorts(firstSharedPort, firstPrivatePort)
	if err != nil {
		return s, err
	}
	go func() { _, _ = reservation.Accept() }()
	s.basePort = basePort
	return s, s.write("ports", strconv.Itoa(basePort))
}

// locked runs f while no other command works on the same server.
func (l local) locked(name Name, f func() error) error {
	lock, err := lockFile(l.home(name) + ".lock")
	if err != nil {
		return err
	}
	return errors.Join(f(), lock.Close())
}

func (l local) Start(ctx context.Context, name Name) error {
	return l.locked(name, func() error {
		nodes, url, err := l.describe(ctx, name)
		if err != nil {
			return err
		}
		for _, n := range nodes {
			if err := n.start(ctx); err != nil {
				return err
			}
		}
		return os.WriteFile(filepath.Join(l.home(name), "url"), []byte(url), 0o600)
	})
}

func (l local) Stop(ctx context.Context, name Name) error { return l.end(ctx, name, (*Node).Stop) }

func (l local) Kill(ctx context.Context, name Name) error { return l.end(ctx, name, (*Node).Kill) }

func (l local) end(ctx context.Context, name Name, how func(*Node) error) error {
	return l.locked(name, func() error {
		if !exists(l.home(name)) {
			return errors.New("it is not up")
		}
		nodes, _, err := l.describe(ctx, name)
		if err != nil {
			return err
		}
		return how(nodes[len(nodes)-1])
	})
}

func (l local) Remove(_ context.Context, name Name) error {
	return l.locked(name, func() error {
		for _, n := range l.processes(name) {
			if err := n.Kill(); err != nil {
				return err
			}
		}
		return os.RemoveAll(l.home(name))
	})
}

func (l local) URL(_ context.Context, name Name) (string, error) {
	url, err := os.ReadFile(filepath.Join(l.home(name), "url"))
	if errors.Is(err, os.ErrNotExist) {
		return "", nil
	}
	return string(url), err
}

func (l local) Running(_ context.Context, name Name) (bool, error) {
	nodes := l.processes(name)
	return len(nodes) > 0 && !slices.ContainsFunc(nodes, func(n *Node) bool { return !n.running() }), nil
}

// processes finds a server's nodes without installing anything. They cannot be started.
func (l local) processes(name Name) []*Node {
	entries, _ := os.ReadDir(l.home(name)) // absent if it is not up
	var nodes []*Node
	for _, entry := range entries {
		if entry.IsDir() {
			nodes = append(nodes, &Node{dir: filepath.Join(l.home(name), entry.Name())})
		}
	}
	return nodes
}
