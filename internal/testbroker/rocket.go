package testbroker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
)

const defaultRocketVersion = "5.5.1"

// FaultIP is a second loopback address, on which a fault proxy can use the same
// port as the broker behind it. macOS needs `ifconfig lo0 alias 127.0.0.2` first.
const FaultIP = "127.0.0.2"

// RocketOptions sets up a private RocketMQ. The zero value is one name server
// and one broker, configured like the shared one.
type RocketOptions struct {
	// Version defaults to $ROCKETMQ_VERSION, then to 5.5.1.
	Version string
	// NameServers is how many to start; the default is one.
	NameServers int
	// Brokers has an entry for each broker; the default is one.
	Brokers []BrokerOptions
	// TLS makes every server accept TLS, beside plaintext on the same port.
	// Without it they refuse TLS, unless FullSpeed is set.
	TLS *CA
	// JVMArgs go to every server, after ours, which they override.
	JVMArgs []string
	// FullSpeed runs the servers as the shared ones run, for measuring. Otherwise
	// they give up Java's optimising compiler, and more, to start sooner.
	FullSpeed bool
}

// BrokerOptions sets up one RocketMQ broker.
type BrokerOptions struct {
	// Version defaults to the cluster's.
	Version string
	// Properties holds further key=value lines, which override earlier ones.
	Properties []string
	// ACL demands signed requests, with [User] as the administrator. It needs 5.x.
	ACL bool
	// PlainACL is the text of plain_acl.yml, and turns on the older ACL that reads it. It needs 4.x.
	PlainACL string
	// NoAutoCreate turns off the automatic creation of topics and groups.
	NoAutoCreate bool
	// DefaultTiming leaves out config/rocketmq-quick.properties.
	DefaultTiming bool
	// BehindProxy makes the broker advertise [FaultIP]. Clients reach it only
	// through a proxy of yours, from [RocketBroker.Advertised] to its Addr.
	BehindProxy bool
	// Replica gives the broker a [RocketBroker.Replica]. To have sends wait for it,
	// put brokerRole=SYNC_MASTER in Properties.
	Replica bool
}

// RocketCluster is a set of name servers and the brokers registered with them.
// A name server that restarts hears from the brokers again within 10 s, or 30 s
// on default timing.
type RocketCluster struct {
	URL         string // for mq.Open: every name server, and no credentials
	NameServers []*Node
	Brokers     []*RocketBroker

	options RocketOptions
}

// RocketBroker is one RocketMQ broker, in the cluster DefaultCluster.
type RocketBroker struct {
	*Node
	Name       string // b0, b1 and so on
	Advertised string // the address that name servers give to clients
	// Replica is nil unless it was asked for. It copies messages at once, and
	// topics, groups and offsets every few seconds.
	Replica *Node
}

// StartRocket starts a private RocketMQ.
func StartRocket(t T, o RocketOptions) *RocketCluster {
	t.Helper()
	gate(t, Rocket)
	c, err := newRocket(t.Context(), private(t), o)
	check(t, err)
	startAll(t, c.nodes()...)
	return c
}

// AddBroker starts one more broker in a running cluster. It has no topics until
// someone creates them, as [RocketBroker.CreateTopic] does.
func (c *RocketCluster) AddBroker(t T, o BrokerOptions) *RocketBroker {
	t.Helper()
	check(t, c.addBroker(t.Context(), private(t), o))
	b := c.Brokers[len(c.Brokers)-1]
	startAll(t, b.nodes()...)
	return b
}

func (b *RocketBroker) nodes() []*Node {
	if b.Replica == nil {
		return []*Node{b.Node}
	}
	return []*Node{b.Node, b.Replica}
}

func newRocket(ctx context.Context, place placer, o RocketOptions) (*RocketCluster, error) {
	o.Version = cmp.Or(o.Version, askedVersion("ROCKETMQ_VERSION"), defaultRocketVersion)
	if len(o.Brokers) == 0 {
		o.Brokers = []BrokerOptions{{}}
	}
	c := &RocketCluster{options: o}
	for range max(1, o.NameServers) {
		if err := c.addNameServer(ctx, place); err != nil {
			return nil, err
		}
	}
	for _, b := range o.Brokers {
		if err := c.addBroker(ctx, place, b); err != nil {
			return nil, err
		}
	}
	c.URL = "rocketmq://" + c.nameServerList(",")
	return c, nil
}

func (c *RocketCluster) nodes() []*Node {
	nodes := slices.Clone(c.NameServers)
	for _, b := range c.Brokers {
		nodes = append(nodes, b.nodes()...)
	}
	return nodes
}

func (c *RocketCluster) nameServerList(separator string) string {
	var addrs []string
	for _, n := range c.NameServers {
		addrs = append(addrs, n.Addr)
	}
	return strings.Join(addrs, separator)
}

func (c *RocketCluster) addNameServer(ctx context.Context, place placer) error {
	s, err := place("namesrv")
	if err != nil {
		return err
	}
	node, err := c.newServer(ctx, s, c.options.Version, "namesrv", nil, "-Xmx128m")
	c.NameServers = append(c.NameServers, node)
	return err
}

func (c *RocketCluster) addBroker(ctx context.Context, place placer, o BrokerOptions) error {
	version := cmp.Or(o.Version, c.options.Version)
	if isRocket4(version) && o.ACL {
		return fmt.Errorf("BrokerOptions.ACL needs RocketMQ 5, not %s", version)
	}
	b := &RocketBroker{Name: fmt.Sprint("b", len(c.Brokers))}
	c.Brokers = append(c.Brokers, b)
	var err error
	if b.Node, b.Advertised, err = c.newBroker(ctx, place, b.Name, version, o); err == nil && o.Replica {
		o.Properties = append(slices.Clone(o.Properties), "brokerId=1", "brokerRole=SLAVE")
		b.Replica, _, err = c.newBroker(ctx, place, b.Name, version, o)
	}
	return err
}

// newBroker describes a master or a replica.
func (c *RocketCluster) newBroker(ctx context.Context, place placer, name, version string, o BrokerOptions) (node *Node, advertised string, err error) {
	s, err := place("broker")
	if err == nil && o.PlainACL != "" {
		err = s.write("conf/plain_acl.yml", o.PlainACL)
	}
	if err != nil {
		return nil, "", err
	}
	ip := loopback
	if o.BehindProxy {
		ip = FaultIP
	}
	properties := slices.Concat([]string{
		configFile("rocketmq.properties"),
		"brokerName=" + name,
		"namesrvAddr=" + c.nameServerList(";"),
		"brokerIP1=" + ip,
		"brokerIP2=" + loopback,
		"storePathRootDir=" + s.path("store"),
	}, o.properties())
	args := []string{"-Xmx1g", fmt.Sprint("-Dtestbroker.replicated=", o.Replica)}
	if !c.options.FullSpeed {
		args = append(args, "-Dtestbroker.stall="+s.path(stallFile))
	}
	node, err = c.newServer(ctx, s, version, "broker", properties, args...)
	return node, net.JoinHostPort(ip, s.port(0)), err
}

func (o BrokerOptions) properties() []string {
	var lines []string
	if !o.DefaultTiming {
		lines = append(lines, configFile("rocketmq-quick.properties"))
	}
	if o.NoAutoCreate {
		lines = append(lines, "autoCreateTopicEnable=false", "autoCreateSubscriptionGroup=false")
	}
	if o.PlainACL != "" {
		lines = append(lines, "aclEnable=true")
	}
	if o.ACL {
		lines = append(lines,
			"authenticationEnabled=true",
			"authorizationEnabled=true",
			"authenticationMetadataProvider=org.apache.rocketmq.auth.authentication.provider.LocalAuthenticationMetadataProvider",
			"authorizationMetadataProvider=org.apache.rocketmq.auth.authorization.provider.LocalAuthorizationMetadataProvider",
			fmt.Sprintf(`initAuthenticationUser={"username":%q,"password":%q}`, User, Password),
			fmt.Sprintf(`innerClientAuthenticationCredentials={"accessKey":%q,"secretKey":%q}`, User, Password))
	}
	return append(lines, o.Properties...)
}

// newServer describes a name server or a broker; role is RocketMQ's word for it.
func (c *RocketCluster) newServer(ctx context.Context, s site, version, role string, properties []string, jvmArgs ...string) (*Node, error) {
	r, err := installRocket(ctx, version)
	if err != nil {
		return nil, err
	}
	argv := append([]string{r.program("java"), "-cp", r.classPath}, jvmArgs...)
	if !c.options.FullSpeed {
		archive, err := r.classArchive(ctx)
		if err != nil {
			return nil, err
		}
		argv = append(argv, "-XX:SharedArchiveFile="+archive)
	}
	argv = slices.Concat(argv, c.jvmArgs(s, role), []string{r.launcher, role, "-c", s.path("server.properties")})
	properties = append([]string{"bindAddress=" + loopback, "listenPort=" + s.port(0)}, properties...)
	return newNode(s, "boot success", argv...), errors.Join(
		s.write("server.properties", properties...),
		s.write("logback.xml", configFile("logback.xml")),
		s.write("conf/logback_"+role+".xml", "<configuration/>")) // RocketMQ 4 insists on one
}

// noTLS spares a server from generating a certificate of its own as it starts.
const noTLS = "-Dtls.server.mode=disabled"

func (c *RocketCluster) jvmArgs(s site, role string) []string {
	args := []string{
		"--add-opens=java.base/java.nio=ALL-UNNAMED",
		"--add-opens=java.base/java.util=ALL-UNNAMED",
		"--add-opens=java.base/jdk.internal.ref=ALL-UNNAMED",
		"--add-exports=java.base/sun.nio.ch=ALL-UNNAMED",
		"-XX:+UseSerialGC",
		"-XX:-UsePerfData",
		"-Djava.net.preferIPv4Stack=true",
		"-Djava.io.tmpdir=" + s.dir,
		"-Duser.home=" + s.dir,
		"-Drocketmq.home.dir=" + s.dir,
	}
	if c.options.FullSpeed {
		args = append(args, "-Drmq.logback.configurationFile=rmq."+role+".logback.xml")
	} else {
		args = append(args, "-Drmq.logback.configurationFile="+s.path("logback.xml"), "-XX:TieredStopAtLevel=1", noTLS)
	}
	if ca := c.options.TLS; ca != nil {
		args = append(args,
			"-Dtls.server.mode=permissive",
			"-Dtls.test.mode.enable=false",
			"-Dtls.server.certPath="+ca.Server.CertFile,
			"-Dtls.server.keyPath="+ca.Server.KeyFile,
			"-Dtls.server.trustCertPath="+ca.File)
	}
	return append(args, c.options.JVMArgs...)
}

// RocketProxy is a rocketmq-proxy. Addr is its remoting port.
type RocketProxy struct {
	*Node
	URL string // for mq.Open
}

// StartProxy starts rocketmq-proxy 5.5.1 before the cluster. Mind that it listens
// on every interface. Each setting is a member of its JSON configuration, such as
// `"enableTopicMessageTypeCheck": false`, and overrides ours.
func (c *RocketCluster) StartProxy(t T, settings ...string) *RocketProxy {
	t.Helper()
	j, err := findJDK(t.Context())
	check(t, err)
	classPath, err := j.fetchJars(t.Context(), defaultRocketVersion, "proxy")
	check(t, err)
	s, err := private(t)("proxy")
	check(t, err)

	var config map[string]json.RawMessage
	check(t, json.Unmarshal([]byte("{"+strings.Join(append([]string{
		`"proxyMode": "cluster"`,
		`"rocketMQClusterName": "DefaultCluster"`,
		fmt.Sprintf(`"namesrvAddr": %q`, c.nameServerList(";")),
		fmt.Sprintf(`"remotingAccessAddr": %q, "localServeAddr": %[1]q`, loopback),
		fmt.Sprintf(`"remotingListenPort": %s, "grpcServerPort": %s`, s.port(0), s.port(1)),
	}, settings...), ",")+"}"), &config))
	text, err := json.Marshal(config)
	check(t, errors.Join(err, s.write("proxy.json", string(text)), s.write("logback.xml", configFile("logback.xml"))))

	node := newNode(s, "startup successfully", slices.Concat(
		[]string{j.program("java"), "-Xmx512m"},
		c.jvmArgs(s, "proxy"),
		[]string{"-cp", classPath, "org.apache.rocketmq.proxy.ProxyStartup", "-pc", s.path("proxy.json")})...)
	t.Logf("notice: rocketmq-proxy listens on every network interface")
	startAll(t, node)
	return &RocketProxy{Node: node, URL: "rocketmq://" + node.Addr}
}
