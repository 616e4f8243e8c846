package testbroker

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const defaultRabbitVersion = "4.2.5"

// RabbitOptions sets up a private RabbitMQ. The zero value is like the shared one.
type RabbitOptions struct {
	// Version defaults to $RABBITMQ_VERSION, then to 4.2.5.
	Version string
	// Config holds further lines for rabbitmq.conf, which override earlier ones.
	Config []string
	// DeadLetterRetry replaces the 3 minutes after which the broker tries again to
	// pass on a dead letter, as from a rung of the ladder.
	DeadLetterRetry time.Duration
	// TLS adds a listener, which verifies a client's certificate if it has one.
	TLS *CA
	// ClientCerts makes that listener demand a certificate, and enables SASL
	// EXTERNAL, which logs in under the certificate's common name.
	ClientCerts bool
	// Management enables the management plugin.
	Management bool
	// Plugins are further ones to enable.
	Plugins []string
}

// RabbitNode is one RabbitMQ server.
type RabbitNode struct {
	*Node
	URL             string // for mq.Open, as [User]
	TLSAddr, TLSURL string // set if [RabbitOptions.TLS] was
	Name            string // the Erlang node, as rabbitmqctl prints it
	ManagementAddr  string // set if [RabbitOptions.Management] was

	scripts string
}

// StartRabbit starts a private RabbitMQ.
func StartRabbit(t T, o RabbitOptions) *RabbitNode {
	t.Helper()
	return startRabbits(t, 1, o)[0]
}

// StartRabbitCluster starts three private RabbitMQ nodes that form a cluster.
// With two of them down, Start may wait for another: call those side by side.
func StartRabbitCluster(t T, o RabbitOptions) []*RabbitNode {
	t.Helper()
	return startRabbits(t, 3, o)
}

func startRabbits(t T, count int, o RabbitOptions) []*RabbitNode {
	t.Helper()
	gate(t, Rabbit)
	epmd, nodes, err := newRabbits(t.Context(), private(t), count, o)
	check(t, err)
	startAll(t, epmd)
	for _, n := range nodes {
		startAll(t, n.Node)
	}
	return nodes
}

// Ctl runs rabbitmqctl against this node and returns its output. It takes a second or two.
func (r *RabbitNode) Ctl(ctx context.Context, args ...string) (string, error) {
	return r.Tool(ctx, "rabbitmqctl", args...)
}

// Tool is like [RabbitNode.Ctl] for its siblings, such as rabbitmq-queues.
func (r *RabbitNode) Tool(ctx context.Context, tool string, args ...string) (string, error) {
	return output(r.command(ctx, filepath.Join(r.scripts, tool), append([]string{"--quiet"}, args...)...))
}

// newRabbits describes a cluster and its own Erlang port mapper. Left to
// itself, Erlang would start one that listens everywhere and never exits.
func newRabbits(ctx context.Context, place placer, count int, o RabbitOptions) (epmd *Node, nodes []*RabbitNode, err error) {
	if o.ClientCerts && o.TLS == nil {
		return nil, nil, errors.New("RabbitOptions.ClientCerts needs TLS")
	}
	scripts, path, err := installRabbit(ctx, cmp.Or(o.Version, askedVersion("RABBITMQ_VERSION")))
	if err != nil {
		return nil, nil, err
	}
	s, err := place("epmd")
	if err != nil {
		return nil, nil, err
	}
	epmd = newNode(s, "", "epmd")
	epmd.env = []string{"PATH=" + path, "ERL_EPMD_ADDRESS=" + loopback, "ERL_EPMD_PORT=" + s.port(0)}
	cookie := rand.Text()
	for range count {
		if s, err = place("rabbitmq"); err != nil {
			return nil, nil, err
		}
		n := &RabbitNode{
			Node:    newNode(s, "Server startup complete", filepath.Join(scripts, "rabbitmq-server")),
			URL:     rabbitURL("amqp", s.addr(0)),
			Name:    "rabbit" + s.port(0) + "@localhost",
			scripts: scripts,
		}
		n.env = slices.Concat(epmd.env, rabbitEnv(s, n.Name))
		if o.TLS != nil {
			n.TLSAddr, n.TLSURL = s.addr(1), rabbitURL("amqps", s.addr(1))
		}
		if o.Management {
			n.ManagementAddr = s.addr(3)
		}
		nodes = append(nodes, n)
		if err := writeRabbitFiles(s, o, nodes, cookie); err != nil {
			return nil, nil, err
		}
	}
	return epmd, nodes, nil
}

func rabbitURL(scheme, addr string) string {
	return fmt.Sprintf("%s://%s:%s@%s/", scheme, User, Password, addr)
}

func rabbitEnv(s site, nodeName string) []string {
	return []string{
		"RABBITMQ_NODENAME=" + nodeName,
		"RABBITMQ_DIST_PORT=" + s.port(2),
		"RABBITMQ_CONFIG_FILE=" + s.path("rabbitmq.conf"),
		"RABBITMQ_ENABLED_PLUGINS_FILE=" + s.path("enabled_plugins"),
		"RABBITMQ_MNESIA_BASE=" + s.path("data"),
		"RABBITMQ_LOG_BASE=" + s.path("logs"),
		// Even if they do not exist, these two keep an installed server's files out.
		"RABBITMQ_CONF_ENV_FILE=" + s.path("rabbitmq-env.conf"),
		"RABBITMQ_ADVANCED_CONFIG_FILE=" + s.path("advanced.config"),
		// The start script then becomes the server, instead of its parent.
		"RUNNING_UNDER_SYSTEMD=true",
		// For the tools too: stay on loopback, and do not spin while idle.
		"ERL_FLAGS=-kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none",
		// conda-forge's 3.10 misreads the limit as 1024, and takes no connection past 160 quorum queues.
		"RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=-rabbit file_handles_high_watermark 16000",
		"ERL_CRASH_DUMP_SECONDS=0",
	}
}

// writeRabbitFiles configures the last of nodes, which joins those before it.
func writeRabbitFiles(s site, o RabbitOptions, nodes []*RabbitNode, cookie string) error {
	config := []string{
		configFile("rabbitmq.conf"),
		"listeners.tcp.1 = " + s.addr(0),
		"distribution.listener.interface = " + loopback,
	}
	if len(nodes) > 1 {
		config = append(config, "cluster_formation.peer_discovery_backend = classic_config")
		for i, n := range nodes {
			config = append(config, fmt.Sprintf("cluster_formation.classic_config.nodes.%d = %s", i+1, n.Name))
		}
	}
	if o.TLS != nil {
		config = append(config,
			"listeners.ssl.1 = "+s.addr(1),
			"ssl_options.cacertfile = "+o.TLS.File,
			"ssl_options.certfile = "+o.TLS.Server.CertFile,
			"ssl_options.keyfile = "+o.TLS.Server.KeyFile,
			"ssl_options.verify = verify_peer",
			fmt.Sprint("ssl_options.fail_if_no_peer_cert = ", o.ClientCerts))
	}
	plugins := slices.Clone(o.Plugins)
	if o.Management {
		plugins = append(plugins, "rabbitmq_management")
		config = append(config, "management.tcp.ip = "+loopback, "management.tcp.port = "+s.port(3))
	}
	if o.ClientCerts {
		plugins = append(plugins, "rabbitmq_auth_mechanism_ssl")
		config = append(config, "auth_mechanisms.1 = PLAIN", "auth_mechanisms.2 = EXTERNAL", "ssl_cert_login_from = common_name")
	}
	if o.DeadLetterRetry > 0 {
		advanced := fmt.Sprintf("[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, %d}]}].", o.DeadLetterRetry.Milliseconds())
		if err := s.write("advanced.config", advanced); err != nil {
			return err
		}
	}
	if !exists(s.path(".erlang.cookie")) { // a running server has read it
		if err := s.write(".erlang.cookie", cookie); err != nil {
			return err
		}
	}
	return errors.Join(s.write("rabbitmq.conf", slices.Concat(config, o.Config)...), s.write("enabled_plugins", "["+strings.Join(plugins, ",")+"]."))
}

// installRabbit returns the directory of the server's scripts, and a PATH with
// its Erlang. Where nothing can be fetched an installed server will do, unless
// another version is asked for.
func installRabbit(ctx context.Context, version string) (scripts, path string, err error) {
	path = os.Getenv("PATH")
	if !onPath("micromamba") {
		// Debian's script on PATH insists on the system's own account and data.
		server := findProgram("/usr/lib/rabbitmq/bin/rabbitmq-server", "rabbitmq-server")
		scripts = filepath.Dir(server)
		if server != "" && (version == "" || exists(filepath.Join(scripts, "..", "plugins", "rabbit-"+version))) {
			return scripts, path, nil
		}
	}
	version = cmp.Or(version, defaultRabbitVersion)
	if err := checkVersion("RabbitMQ", version); err != nil {
		return "", "", err
	}
	prefix, err := cached("rabbitmq-server-"+version, conda(ctx, "rabbitmq-server="+version))
	path = strings.Join([]string{filepath.Join(prefix, "bin"), path}, string(os.PathListSeparator))
	return filepath.Join(prefix, "lib", "rabbitmq", "sbin"), path, err
}
