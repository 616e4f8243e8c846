package testbroker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	kafkaVersion   = "4.4.0"
	kafkaClusterID = "bXEtdGVzdC1jbHVzdGVyLQ"
	kafkaReady     = "Kafka Server started"
)

// KafkaOptions sets up a private Kafka. The zero value is one node, configured like
// the shared one.
type KafkaOptions struct {
	// Nodes is how many to start, each a broker and a controller; the default is one.
	Nodes int
	// Stock leaves out config/kafka-quick.properties.
	Stock bool
	// FullSpeed keeps Java's optimising compiler, for measuring.
	FullSpeed bool
	// TLS adds the listener of [KafkaCluster.TLSAddr].
	TLS *CA
	// SASL has that listener demand a login, and enforces ACLs on it. It takes PLAIN,
	// OAUTHBEARER with unsigned tokens, and SCRAM once an account has been made. [User]
	// may do everything, and [KafkaGuest], who has the same password, only what is granted.
	SASL bool
	// Properties holds further key=value lines, which override earlier ones.
	Properties []string
}

// KafkaCluster is a set of nodes, whose Addr takes plaintext and asks for no login.
type KafkaCluster struct {
	URL   string // for mq.Open: every node
	Nodes []*Node
	// TLSAddr is the first node's, if it was asked for.
	TLSAddr string
	// BehindProxy is a further listener of the first node, which advertises ProxyAddr.
	// Clients reach it only through a proxy of yours from there.
	BehindProxy, ProxyAddr string
}

// KafkaGuest is an account that starts with no rights.
const KafkaGuest = "shop"

// StartKafka starts a private Kafka.
func StartKafka(t T, o KafkaOptions) *KafkaCluster {
	t.Helper()
	gate(t, Kafka)
	c, err := newKafka(t.Context(), private(t), o)
	check(t, err)
	for _, n := range c.Nodes { // none is ready without a majority
		check(t, n.spawn())
	}
	startAll(t, c.Nodes...)
	return c
}

func newKafka(ctx context.Context, place placer, o KafkaOptions) (*KafkaCluster, error) {
	j, err := findJDK(ctx)
	if err != nil {
		return nil, err
	}
	classPath, err := j.fetchMaven(ctx, "kafka-"+kafkaVersion,
		"org.apache.kafka:kafka_2.13:"+kafkaVersion, "org.apache.logging.log4j:log4j-slf4j-impl:2.25.5")
	if err != nil {
		return nil, err
	}
	sites := make([]site, max(o.Nodes, 1))
	var voters, addrs []string
	for id := range sites {
		if sites[id], err = place("kafka"); err != nil {
			return nil, err
		}
		voters, addrs = append(voters, fmt.Sprint(id, "@", sites[id].addr(1))), append(addrs, sites[id].addr(0))
	}

	c := &KafkaCluster{URL: "kafka://" + strings.Join(addrs, ","), TLSAddr: sites[0].addr(2), BehindProxy: sites[0].addr(3), ProxyAddr: sites[0].addr(4)}
	for id, s := range sites {
		java := []string{
			j.program("java"), "-cp", classPath, "-Xmx1g", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Djava.net.preferIPv4Stack=true",
			"-Djava.io.tmpdir=" + s.dir, "-Dlog4j2.configurationFile=" + s.path("log4j2.properties"),
		}
		if !o.FullSpeed {
			java = append(java, "-XX:TieredStopAtLevel=1")
		}
		n := newNode(s, kafkaReady, append(java, "kafka.Kafka", s.path("server.properties"))...)
		c.Nodes = append(c.Nodes, n)
		if err := o.configure(s, id, voters); err != nil {
			return nil, err
		}
		if !exists(s.path(filepath.Join("data", "meta.properties"))) {
			format := slices.Concat(java[1:], []string{"kafka.tools.StorageTool", "format", "-t", kafkaClusterID, "-c", s.path("server.properties")})
			if err := run(n.command(ctx, java[0], format...)); err != nil {
				return nil, err
			}
		}
	}
	return c, nil
}

func (o KafkaOptions) configure(s site, id int, voters []string) error {
	listeners, secure := "PLAINTEXT://"+s.addr(0), "SSL"
	if o.SASL {
		secure = "SASL_SSL"
	}
	lines := []string{
		fmt.Sprint("node.id=", id),
		"process.roles=broker,controller",
		"controller.quorum.voters=" + strings.Join(voters, ","),
		"controller.listener.names=CONTROLLER",
		"listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,PROXIED:PLAINTEXT,SECURE:" + secure,
		"log.dirs=" + s.path("data"),
	}
	if len(voters) < 3 {
		lines = append(lines, "offsets.topic.replication.factor=1", "transaction.state.log.replication.factor=1", "transaction.state.log.min.isr=1")
	}
	if !o.Stock {
		lines = append(lines, configFile("kafka-quick.properties"))
	}
	if ca := o.TLS; ca != nil {
		key, keyErr := os.ReadFile(ca.Server.KeyFile)
		cert, certErr := os.ReadFile(ca.Server.CertFile)
		if err := errors.Join(keyErr, certErr, s.write("server.pem", string(key), string(cert))); err != nil {
			return err
		}
		listeners += ",SECURE://" + s.addr(2)
		lines = append(lines, "ssl.keystore.type=PEM", "ssl.keystore.location="+s.path("server.pem"))
	}
	if o.SASL {
		const jaas = "listener.name.secure.%s.sasl.jaas.config=org.apache.kafka.common.security.%s required %s;"
		lines = append(lines,
			"sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
			fmt.Sprintf(jaas, "plain", "plain.PlainLoginModule", fmt.Sprintf(`user_%s=%q user_%s=%[2]q`, User, Password, KafkaGuest)),
			fmt.Sprintf(jaas, "scram-sha-256", "scram.ScramLoginModule", ""),
			fmt.Sprintf(jaas, "scram-sha-512", "scram.ScramLoginModule", ""),
			fmt.Sprintf(jaas, "oauthbearer", "oauthbearer.OAuthBearerLoginModule", `unsecuredLoginStringClaim_sub="broker"`),
			"authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
			"super.users=User:ANONYMOUS;User:"+User)
	}
	lines = append(lines, "advertised.listeners="+listeners+",PROXIED://"+s.addr(4),
		"listeners="+listeners+",PROXIED://"+s.addr(3)+",CONTROLLER://"+s.addr(1))
	return errors.Join(
		s.write("server.properties", append(lines, o.Properties...)...),
		s.write("log4j2.properties", configFile("kafka-log4j2.properties")))
}
